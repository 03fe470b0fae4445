"""Which devices this machine has that torch can really use."""

import logging
import os
import warnings
from functools import cache

import torch

from bnrepro.errors import BadInput

log = logging.getLogger(__name__)


def choose_device(name: str, fused_applies: bool = False) -> torch.device:
    """`auto` takes a CUDA GPU that works. Failing that, the fused CPU engine comes before Apple's GPU."""
    present = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    if name == "auto":
        if present["cuda"] and (fault := cuda_fault(int(os.environ.get("LOCAL_RANK", 0)) % present["cuda"])):
            _warn_once(f"There is a GPU, but torch cannot use it: {fault}. Taking the CPU.")
            return torch.device("cpu")
        alone = "WORLD_SIZE" not in os.environ  # torch.distributed does not support mps
        name = "cuda" if present["cuda"] else "mps" if present["mps"] and alone and not fused_applies else "cpu"
    kind, _, number = name.partition(":")
    index = int(number or (os.environ.get("LOCAL_RANK", "0") if kind == "cuda" else "0"))
    if index >= present[kind]:
        raise BadInput(f"There is no device {name} here: torch finds {present[kind]} of that kind. Use --device cpu.")
    if kind == "cuda" and (fault := cuda_fault(index)):
        raise BadInput(f"torch cannot use {name}: {fault}. Install a torch that suits this GPU, or use --device cpu.")
    return torch.device(kind, index) if kind == "cuda" else torch.device(kind)


def cuda_fault(index: int) -> str | None:
    """An old driver still counts its GPU, and a wheel may lack kernels for an old one. Only computing shows it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            if not torch.cuda.is_available():
                return str(caught[0].message).partition(". ")[0] if caught else "its driver does not suit this torch"
            torch.ones(1, device=torch.device("cuda", index)).add_(1).item()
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
