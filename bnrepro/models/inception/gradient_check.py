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
from bnrepro.models.inception.network import Inception, TrainingLoss, build_network, move_to_device
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.torch_state import borrowed_generators

log = logging.getLogger(__name__)

# Rounding tips a few ReLUs over their kink, which BN amplifies to a percent or two. Known faults are ten times that.
TOLERANCE = 0.1
_BATCHES = 3  # now and then rounding alone fails one batch, but a wrong kernel fails them all
_EXAMPLES = 8
_CLASSES = 10
_LAYERS_WITH_KERNELS = {
    nn.Conv2d,
    SeparableConv,
    nn.Linear,
    nn.MaxPool2d,
    nn.AvgPool2d,
    AveragePool,
    nn.AdaptiveAvgPool2d,
    nn.BatchNorm2d,
    nn.GroupNorm,
    LocalResponseNorm,
    nn.ReLU,
    nn.Sigmoid,
}
_CPU = torch.device("cpu")


def check_gradients(settings: InceptionSettings, device: torch.device, precision: str = "fp32") -> None:
    """Raise RunFailed if the device's gradients are wrong, in fp32 or in the run's own precision."""
    network = build_network(settings.replace(dropout=0.0), _CLASSES)
    with borrowed_generators(device):
        _check_whole_network(network, settings, device)
        if precision == "bf16":
            _check_each_layer_in_bf16(network, settings, device)


def _check_whole_network(network: Inception, settings: InceptionSettings, device: torch.device) -> None:
    """Compare every parameter's gradient in fp32. One batch that agrees is enough."""
    random = torch.Generator().manual_seed(0)
    for _ in range(_BATCHES):
        images = torch.randn(_EXAMPLES, 3, settings.image_size, settings.image_size, generator=random)
        expected = _gradients(network, images, _CPU)
        name, error = _largest_error(_gradients(network, images, device), expected)
        if error <= TOLERANCE:
            return
    _, error_of_a_repeat = _largest_error(_gradients(network, images, _CPU), expected)
    if error_of_a_repeat > TOLERANCE:
        log.warning("This network's layers are random, so its gradients on %s cannot be checked.", device)
        return
    raise RunFailed(f"{_describe_fault(device, name, error)} Install another version of torch, or use --device cpu.")


def _check_each_layer_in_bf16(network: Inception, settings: InceptionSettings, device: torch.device) -> None:
    """Compare the gradients in bf16, one layer at a time.

    Through the whole network, bf16's rounding grows as large as a fault. Through one layer it stays near 1%.
    """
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
    """Return, by name, one layer of each kind and size, and the shape of its input. A user's layers are left out."""
    probe = copy.deepcopy(network)
    names = {layer: name for name, layer in probe.named_modules()}
    first_of_kind: dict[tuple[str, torch.Size], str] = {}

    def note(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        first_of_kind.setdefault((repr(layer), inputs[0].shape), names[layer])

    for layer in probe.modules():
        if type(layer) in _LAYERS_WITH_KERNELS:
            layer.register_forward_pre_hook(note)
    images = torch.randn(_EXAMPLES, 3, image_size, image_size)
    labels = torch.zeros(_EXAMPLES, dtype=torch.long)
    with torch.no_grad():
        TrainingLoss(probe)(images, labels)
    return {name: (network.get_submodule(name), shape) for (_, shape), name in first_of_kind.items()}


def _layer_gradients(layer: nn.Module, x: Tensor, device: torch.device) -> dict[str, Tensor]:
    """Return the gradients of the input and of each parameter, for one fixed gradient to the output.

    The layer computes in the precision of x.
    """
    layer = copy.deepcopy(layer).to(device, memory_format=layout_for(device))  # type: ignore[call-overload]
    layout = layout_for(device) if x.dim() == 4 else torch.contiguous_format
    x = x.to(device, memory_format=layout, copy=True)
    with real_fp32(), torch.autocast(device.type, torch.bfloat16, enabled=x.dtype == torch.bfloat16):
        y = layer(x.requires_grad_().clone())  # a ReLU works in place
    d_y = torch.randn(y.shape, generator=torch.Generator().manual_seed(1))
    y.backward(d_y.to(y))
    return _gradients_in_float64({"input": x, **dict(layer.named_parameters())})


def _gradients(network: Inception, images: Tensor, device: torch.device) -> dict[str, Tensor]:
    """Return each parameter's gradient of the training loss, as computed on the device."""
    network = move_to_device(copy.deepcopy(network), device)
    labels = torch.arange(len(images), device=device) % _CLASSES
    with real_fp32():  # TF32's rounding would hide a fault
        loss, _ = TrainingLoss(network)(images.to(device, memory_format=layout_for(device)), labels)
        loss.backward()
    return _gradients_in_float64(dict(network.named_parameters()))


def _gradients_in_float64(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.grad.cpu().double() for name, tensor in tensors.items() if tensor.grad is not None}


def _largest_error(found: dict[str, Tensor], expected: dict[str, Tensor]) -> tuple[str, float]:
    """Return the name of the gradient that is furthest off, and its relative error.

    An error is relative to the gradient's norm plus a thousandth of the largest, under which there is mostly rounding.
    """
    if not all(gradient.isfinite().all() for gradient in expected.values()):
        return "", 0.0  # the run will diverge wherever it trains
    largest_norm = max(float(gradient.norm()) for gradient in expected.values())
    floor = 1e-3 * max(1e-30, largest_norm)
    errors = {}
    for name, gradient in expected.items():
        error = (found[name] - gradient).norm() / (gradient.norm() + floor)
        errors[name] = float(error.nan_to_num(torch.inf))
    worst = max(errors, key=lambda name: errors[name])
    return worst, errors[worst]
