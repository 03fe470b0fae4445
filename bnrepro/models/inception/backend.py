"""Settle where and how a run is computed: device, engine, precision and threads."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from bnrepro.errors import BadInput
from bnrepro.machine import processor_name, usable_cores
from bnrepro.models.cores import share_of_cores
from bnrepro.models.inception.dataset import decoding_workers
from bnrepro.models.inception.devices import choose_device, has_native_bf16
from bnrepro.models.inception.fused import unmet_needs
from bnrepro.models.inception.settings import Execution, InceptionSettings
from bnrepro.models.simd import why_kernels_fail


@dataclass(frozen=True)
class Backend:
    device: torch.device
    engine: str
    precision: str
    threads: int
    workers: int
    note: str = ""  # for the user, when training starts

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The caller gets back its threads, its random generator, its subnormal numbers and cuDNN's settings."""
        threads, benchmark = torch.get_num_threads(), torch.backends.cudnn.benchmark
        torch.set_num_threads(self.threads)
        # A network that does not learn has gradients small enough to be subnormal, and those are very slow.
        torch.set_flush_denormal(True)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            torch.backends.cudnn.benchmark = True
        try:
            with torch.random.fork_rng(devices=[]), real_fp32():
                yield
        finally:
            torch.backends.cudnn.benchmark = benchmark
            torch.set_flush_denormal(False)
            torch.set_num_threads(threads)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bf16")

    def describe(self) -> dict[str, str | int]:
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else processor_name()
        return {key: value for key, value in vars(self).items() if key != "note"} | {
            "device": str(self.device),
            "device_name": name,
        }


@contextmanager
def real_fp32() -> Iterator[None]:
    """By default cuDNN rounds fp32 to TF32's 10 bits on Ampere and later. A caller may allow it elsewhere too."""
    backends: Any = torch.backends
    operations = backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.conv, backends.mkldnn.matmul
    rounding = [(each, each.fp32_precision) for each in operations if each.fp32_precision in ("tf32", "bf16")]
    for operation, _ in rounding:
        operation.fp32_precision = "ieee"
    try:
        yield
    finally:
        for operation, precision in rounding:
            operation.fp32_precision = precision


def choose_backend(execution: Execution, settings: InceptionSettings) -> Backend:
    unmet = unmet_needs(settings)
    wanted = "cpu" if (execution.engine, execution.device) == ("fused", "auto") else execution.device
    device = choose_device(wanted, fused_applies=execution.engine != "torch" and not unmet)
    unmet += [] if device.type == "cpu" else ["the CPU"]
    if execution.engine != "torch" and not unmet and (fault := why_kernels_fail()):
        unmet += [f"kernels that cannot be compiled here ({fault})"]
    if execution.engine != "torch" and not unmet:
        from bnrepro.models.simd.vector import HAS_BF16

        native_bf16 = HAS_BF16
        unmet += ["fp32 on this CPU"] if execution.precision == "bf16" and not HAS_BF16 else []
    else:
        native_bf16 = has_native_bf16(device)
    if execution.engine == "fused" and unmet:
        raise BadInput(f"The fused engine needs {' and '.join(unmet)}. Use --engine torch.")
    fused = execution.engine != "torch" and not unmet
    precision = ("bf16" if native_bf16 else "fp32") if execution.precision == "auto" else execution.precision
    allowed = torch.get_num_threads() if "OMP_NUM_THREADS" in os.environ else usable_cores()
    threads = execution.threads or (1 if fused else min(allowed, share_of_cores()))
    # Nobody expects the fused engine on a GPU or at full size.
    surprise = execution.engine == "auto" and device.type == "cpu" and settings.preset == "small" and unmet
    note = f"The fused engine needs {' and '.join(unmet)}, so torch trains this run." if surprise else ""
    return Backend(device, "fused" if fused else "torch", precision, threads, decoding_workers(execution), note)
