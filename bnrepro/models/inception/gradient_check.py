"""Before a run starts on an accelerator, check one step's gradients there against the CPU's.

Wrong backward kernels have been released for both CUDA and MPS, and nothing else would show them.
"""

import copy
import logging

import torch
from torch import Tensor, nn

from bnrepro.errors import RunFailed
from bnrepro.models.inception.backend import real_fp32
from bnrepro.models.inception.layers import AveragePool, LocalResponseNorm, SeparableConv, layout_for
from bnrepro.models.inception.network import Inception, TrainingLoss, build_network, moved
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.torch_state import borrowed_generators

log = logging.getLogger(__name__)

# Rounding tips a few ReLUs over their kink, which BN amplifies to a percent or two. Known faults are ten times that.
TOLERANCE = 0.1
_BATCHES = 3  # now and then rounding alone fails one batch, but a wrong kernel fails them all
_EXAMPLES, _CLASSES = 8, 10
_LAYERS_WITH_KERNELS = {
    *(nn.Conv2d, SeparableConv, nn.Linear),
    *(nn.MaxPool2d, nn.AvgPool2d, AveragePool, nn.AdaptiveAvgPool2d),
    *(nn.BatchNorm2d, nn.GroupNorm, LocalResponseNorm, nn.ReLU, nn.Sigmoid),
}
_CPU = torch.device("cpu")


def check_gradients(settings: InceptionSettings, device: torch.device, precision: str = "fp32") -> None:
    """Raises RunFailed if the device's gradients are wrong, in fp32 or in the run's own precision."""
    network = build_network(settings.replace(dropout=0.0), _CLASSES)
    with borrowed_generators(device):
        _check_whole_network(network, settings, device)
        if precision == "bf16":
            _check_each_layer_in_bf16(network, settings, device)


def _check_whole_network(network: Inception, settings: InceptionSettings, device: torch.device) -> None:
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
    raise RunFailed(f"{_describe_fault(device, name, error)} Install another version of torch, or use --device cpu.")


def _check_each_layer_in_bf16(network: Inception, settings: InceptionSettings, device: torch.device) -> None:
    """Through the whole network, bf16's rounding grows as large as a fault. Through one layer it stays near 1%."""
    random = torch.Generator().manual_seed(0)
    for name, (layer, shape) in _kinds_of_layer(network, settings.image_size).items():
        x = torch.randn(shape, generator=random).bfloat16()
        expected = _layer_gradients(layer, x.float(), _CPU)
        part, error = _largest_error(_layer_gradients(layer, x, device), expected)
        if error > TOLERANCE:
            fault = _describe_fault(device, f"{name}'s {part}, in bf16,", error)
            raise RunFailed(f"{fault} Use --precision fp32, or install another version of torch.")


def _describe_fault(device: torch.device, name: str, error: float) -> str:
    return (
        f"On {device}, torch {torch.__version__} computes wrong gradients: that of {name} is {error:.0%} off "
        "the CPU's. Nothing was trained."
    )


def _kinds_of_layer(network: Inception, image_size: int) -> dict[str, tuple[nn.Module, torch.Size]]:
    """By name, one layer for each kind and size of torch's and ours, and the shape of its input."""
    probe = copy.deepcopy(network)
    names = {layer: name for name, layer in probe.named_modules()}
    first_of_kind: dict[tuple[str, torch.Size], str] = {}

    def note(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        first_of_kind.setdefault((repr(layer), inputs[0].shape), names[layer])

    for layer in probe.modules():
        if type(layer) in _LAYERS_WITH_KERNELS:
            layer.register_forward_pre_hook(note)
    with torch.no_grad():
        TrainingLoss(probe)(torch.randn(_EXAMPLES, 3, image_size, image_size), torch.zeros(_EXAMPLES, dtype=torch.long))
    return {name: (network.get_submodule(name), shape) for (_, shape), name in first_of_kind.items()}


def _layer_gradients(layer: nn.Module, x: Tensor, device: torch.device) -> dict[str, Tensor]:
    """Of the input and each parameter, for one fixed gradient to the output. It computes in the precision of x."""
    layer = copy.deepcopy(layer).to(device, memory_format=layout_for(device))  # type: ignore[call-overload]
    x = x.to(device, memory_format=layout_for(device) if x.dim() == 4 else torch.contiguous_format, copy=True)
    with real_fp32(), torch.autocast(device.type, torch.bfloat16, enabled=x.dtype == torch.bfloat16):
        y = layer(x.requires_grad_().clone())  # a ReLU works in place
    y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y))
    tensors = {"input": x, **dict(layer.named_parameters())}
    return {name: tensor.grad.cpu().double() for name, tensor in tensors.items() if tensor.grad is not None}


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
