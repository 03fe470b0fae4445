"""Settle where and how a run is computed: device, engine, precision and threads."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

import torch

from bnrepro.errors import BadInput
from bnrepro.machine import processor_name, share_of_cores, usable_cores
from bnrepro.models.inception.dataset import decoding_workers
from bnrepro.models.inception.fused import unmet_needs
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.models.simd import why_kernels_fail
from bnrepro.torch_state import borrowed_generators

if TYPE_CHECKING:
    from bnrepro.runs.execution import Execution

log = logging.getLogger(__name__)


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
        """Afterwards the caller has its threads, generators, subnormal numbers, GPU and cuDNN's settings back."""
        with borrowed_generators(self.device), real_fp32(), ExitStack() as undo:
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(self.threads)
            # A network that does not learn has gradients small enough to be subnormal, and those are very slow.
            undo.callback(torch.set_flush_denormal, False)
            torch.set_flush_denormal(True)
            if self.device.type == "cuda":
                undo.enter_context(torch.cuda.device(self.device))
                undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
                torch.backends.cudnn.benchmark = True
            yield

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


def choose_backend(execution: "Execution", settings: InceptionSettings) -> Backend:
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
    return Backend(device, "fused" if fused else "torch", precision, threads, decoding_workers(execution.workers), note)


def choose_device(name: str, fused_applies: bool = False) -> torch.device:
    """`auto` takes a CUDA GPU that works. Failing that, the fused CPU engine comes before Apple's GPU."""
    present = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    if name == "auto":
        is_alone = "WORLD_SIZE" not in os.environ  # torch.distributed does not support mps
        if present["cuda"]:
            name, gpu = "cuda", torch.device("cuda", local_rank % present["cuda"])
        elif present["mps"] and is_alone and not fused_applies:
            name, gpu = "mps", torch.device("mps")
        else:
            return torch.device("cpu")
        if fault := gpu_fault(gpu):
            _warn_once(f"There is a GPU, but torch cannot use it: {fault}. Taking the CPU.")
            return torch.device("cpu")

    kind, _, number = name.partition(":")
    index = int(number) if number else local_rank if kind == "cuda" else 0
    if index >= present[kind]:
        raise BadInput(f"There is no device {name} here: torch finds {present[kind]} of that kind. Use --device cpu.")
    device = torch.device(kind, index) if kind == "cuda" else torch.device(kind)
    if kind != "cpu" and (fault := gpu_fault(device)):
        raise BadInput(f"torch cannot use {name}: {fault}. Install a torch that suits this GPU, or use --device cpu.")
    return device


def gpu_fault(device: torch.device) -> str | None:
    """Why torch cannot compute there, which only computing shows.

    An old driver still counts its GPU, a wheel may lack kernels for an old one, and a virtual Mac may report MPS and
    have no memory for it.
    """
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            if device.type == "cuda" and not torch.cuda.is_available():
                return str(caught[0].message).partition(". ")[0] if caught else "its driver does not suit this torch"
            torch.ones(1, device=device).add_(1).item()
        except (RuntimeError, AssertionError) as error:
            return str(error).partition("\n")[0]
    return None


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def has_native_bf16(device: torch.device) -> bool:
    """Emulated bf16 is many times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
