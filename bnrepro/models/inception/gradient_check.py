"""Before a run starts on an accelerator, check one step's gradients there against the CPU's.

Wrong backward kernels have been released for both CUDA and MPS, and nothing else would show them.
"""

import copy
import logging

import torch
from torch import Tensor

from bnrepro.errors import RunFailed
from bnrepro.models.inception.backend import real_fp32
from bnrepro.models.inception.layers import layout_for
from bnrepro.models.inception.network import Inception, TrainingLoss, build_network, moved
from bnrepro.models.inception.settings import InceptionSettings

log = logging.getLogger(__name__)

# Rounding tips a few ReLUs over their kink, which BN amplifies to a percent or two. Known faults are ten times that.
TOLERANCE = 0.1
_BATCHES = 3  # now and then rounding alone fails one batch, but a wrong kernel fails them all
_EXAMPLES, _CLASSES = 8, 10
_CPU = torch.device("cpu")


def check_gradients(settings: InceptionSettings, device: torch.device) -> None:
    network = build_network(settings.replace(dropout=0.0), _CLASSES)
    random = torch.Generator().manual_seed(0)
    for _ in range(_BATCHES):
        images = torch.randn(_EXAMPLES, 3, settings.image_size, settings.image_size, generator=random)
        expected = _gradients(network, images, _CPU)
        name, error = _largest_error(_gradients(network, images, device), expected)
        if error <= TOLERANCE:
            return
    if _largest_error(_gradients(network, images, _CPU), expected)[1] > TOLERANCE:
        log.warning("This network's layers are random, so its gradients on %s cannot be checked.", device)
        return
    raise RunFailed(
        f"On {device}, torch {torch.__version__} computes wrong gradients: that of {name} is {error:.0%} off "
        "the CPU's. Nothing was trained. Install another version of torch, or use --device cpu."
    )


def _gradients(network: Inception, images: Tensor, device: torch.device) -> dict[str, Tensor]:
    network = moved(copy.deepcopy(network), device)
    labels = torch.arange(len(images), device=device) % _CLASSES
    with real_fp32():  # TF32's rounding would hide a fault
        loss, _ = TrainingLoss(network)(images.to(device, memory_format=layout_for(device)), labels)
        loss.backward()
    return {name: each.grad.cpu().double() for name, each in network.named_parameters() if each.grad is not None}


def _largest_error(found: dict[str, Tensor], expected: dict[str, Tensor]) -> tuple[str, float]:
    """Relative to each gradient's norm, or to a thousandth of the largest, under which there is mostly rounding."""
    if not all(gradient.isfinite().all() for gradient in expected.values()):
        return "", 0.0  # the run will diverge wherever it trains
    floor = 1e-3 * max(1e-30, *(float(gradient.norm()) for gradient in expected.values()))
    errors = {name: (found[name] - each).norm() / (each.norm() + floor) for name, each in expected.items()}
    return max(((name, float(error.nan_to_num(torch.inf))) for name, error in errors.items()), key=lambda pair: pair[1])
