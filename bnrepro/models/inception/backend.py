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
    """Where and how a run is computed, with every `auto` settled."""

    device: torch.device
    engine: str
    precision: str
    threads: int
    workers: int
    note: str = ""  # for the user, when training starts

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Set torch up for this backend.

        Afterwards the caller has its threads, generators, GPU and cuDNN's settings back.
        """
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
        """Return the context in which a forward pass computes in this precision."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bf16")

    def describe(self) -> dict[str, str | int]:
        """Return what a run's record says about its execution."""
        device_name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else processor_name()
        return {
            "device": str(self.device),
            "engine": self.engine,
            "precision": self.precision,
            "threads": self.threads,
            "workers": self.workers,
            "device_name": device_name,
        }


@contextmanager
def real_fp32() -> Iterator[None]:
    """Have convolutions and matrix products in fp32 keep all their bits.

    By default cuDNN rounds fp32 to TF32's 10 bits on Ampere and later. A caller may allow rounding elsewhere too.
    """
    backends: Any = torch.backends
    operations = backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.conv, backends.mkldnn.matmul
    precisions = [(operation, operation.fp32_precision) for operation in operations]
    rounding = [(operation, precision) for operation, precision in precisions if precision in ("tf32", "bf16")]
    for operation, _ in rounding:
        operation.fp32_precision = "ieee"
    try:
        yield
    finally:
        for operation, precision in rounding:
            operation.fp32_precision = precision


def choose_backend(execution: "Execution", settings: InceptionSettings) -> Backend:
    """Settle whatever `execution` leaves open. Raises BadInput if what it asks for cannot be had."""
    allows_fused = execution.engine != "torch"
    unmet = unmet_needs(settings)
    device_name = execution.device
    if execution.engine == "fused" and device_name == "auto":
        device_name = "cpu"
    device = choose_device(device_name, fused_applies=allows_fused and not unmet)

    if device.type != "cpu":
        unmet.append("the CPU")
    if allows_fused and not unmet and (fault := why_kernels_fail()):
        unmet.append(f"kernels that cannot be compiled here ({fault})")
    if allows_fused and not unmet:
        from bnrepro.models.simd.vector import HAS_BF16

        native_bf16 = HAS_BF16
        if execution.precision == "bf16" and not HAS_BF16:
            unmet.append("fp32 on this CPU")
    else:
        native_bf16 = has_native_bf16(device)
    if execution.engine == "fused" and unmet:
        raise BadInput(f"The fused engine needs {' and '.join(unmet)}. Use --engine torch.")
    engine = "fused" if allows_fused and not unmet else "torch"

    precision = execution.precision
    if precision == "auto":
        precision = "bf16" if native_bf16 else "fp32"
    threads = execution.threads or _default_threads(engine)
    note = ""
    expects_fused = execution.engine == "auto" and device.type == "cpu" and settings.preset == "small"
    if expects_fused and unmet:
        note = f"The fused engine needs {' and '.join(unmet)}, so torch trains this run."
    return Backend(device, engine, precision, threads, decoding_workers(execution.workers), note)


def _default_threads(engine: str) -> int:
    if engine == "fused":
        return 1
    allowed = torch.get_num_threads() if "OMP_NUM_THREADS" in os.environ else usable_cores()
    return min(allowed, share_of_cores())


def choose_device(name: str, fused_applies: bool = False) -> torch.device:
    """Return the device of this name, after trying it. Raises BadInput if it is missing or does not work.

    `auto` takes a CUDA GPU that works. Failing that, the fused CPU engine comes before Apple's GPU.
    """
    present = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    if name == "auto":
        is_alone = "WORLD_SIZE" not in os.environ  # torch.distributed does not support mps
        if present["cuda"]:
            gpu = torch.device("cuda", local_rank % present["cuda"])
        elif present["mps"] and is_alone and not fused_applies:
            gpu = torch.device("mps")
        else:
            return torch.device("cpu")
        if fault := gpu_fault(gpu):
            _warn_once(f"There is a GPU, but torch cannot use it: {fault}. Taking the CPU.")
            return torch.device("cpu")
        name = gpu.type

    kind, _, number = name.partition(":")
    default_index = local_rank if kind == "cuda" else 0
    index = int(number) if number else default_index
    if index >= present[kind]:
        raise BadInput(f"There is no device {name} here: torch finds {present[kind]} of that kind. Use --device cpu.")
    device = torch.device(kind, index) if kind == "cuda" else torch.device(kind)
    if kind != "cpu" and (fault := gpu_fault(device)):
        raise BadInput(f"torch cannot use {name}: {fault}. Install a torch that suits this GPU, or use --device cpu.")
    return device


def gpu_fault(device: torch.device) -> str | None:
    """Return why torch cannot compute on the device, or None if it can. Only computing shows that.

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
    """Return whether the device computes in bf16 itself. Emulated bf16 is many times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
