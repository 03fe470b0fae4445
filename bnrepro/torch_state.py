"""torch's random generators, which the whole process shares: borrow them, seed them, and give them back."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_CPU = torch.device("cpu")
_ONE_AT_A_TIME = threading.RLock()


@contextmanager
def borrowed_generators(*devices: torch.device) -> Iterator[None]:
    """Restore the CPU's generator, and those of these devices, when the block ends.

    Threads take turns, since each would draw from what another has seeded.
    """
    gpus = [device for device in devices if device.type in ("cuda", "mps")]
    device_type = gpus[0].type if gpus else "cuda"
    with _ONE_AT_A_TIME, torch.random.fork_rng(gpus, device_type=device_type):
        yield


def seed_generators(seed: int, device: torch.device = _CPU) -> None:
    """Seed the CPU's generator and this device's. `torch.manual_seed` would seed every GPU."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


def devices_of(model: torch.nn.Module) -> set[torch.device]:
    """Return the devices that hold the model's parameters and buffers."""
    return {tensor.device for tensor in (*model.parameters(), *model.buffers())}
