"""Turn a batch of uint8 crops into the network's input, distorted for training."""

import numpy as np
import torch
from torch import Tensor

_MIDDLE = 127.5  # a pixel becomes (value - _MIDDLE) / unit
_LUMA = np.array([0.299, 0.587, 0.114])


def normalized(pixels: np.ndarray, unit: float, device: torch.device) -> Tensor:
    """From [image, row, column, colour] to torch's order of dimensions, which leaves it channels-last."""
    images = torch.tensor(pixels, device=device).float()
    return images.sub_(_MIDDLE).div_(unit).permute(0, 3, 1, 2)


def shifted(squares: np.ndarray, indices: np.ndarray, size: int, random: np.random.Generator) -> np.ndarray:
    corners = random.integers(0, squares.shape[1] - size + 1, (len(indices), 2))
    return np.stack([squares[i, y : y + size, x : x + size] for i, (y, x) in zip(indices, corners, strict=True)])


def distorted(
    pixels: np.ndarray, strength: float, unit: float, random: np.random.Generator, device: torch.device
) -> Tensor:
    """Mirror half the images, and change brightness by up to 32/255, and saturation and contrast by up to half.

    Together those three are one affine map of an image's colours, so the batch takes a single product.
    """
    count = len(pixels)
    mirrored = random.random(count) < 0.5
    brightness, saturation, contrast = strength * random.uniform(-1, 1, (3, count, 1, 1))
    saturation, contrast = 1 + saturation / 2, 1 + contrast / 2
    mixing = contrast * (saturation * np.eye(3) + (1 - saturation) * _LUMA) / unit

    def on_device(array: np.ndarray) -> Tensor:
        return torch.tensor(array, dtype=torch.float32, device=device)

    # Planes of [image, colour, pixel] make every operation below run along a long row.
    planes = np.empty((count, 3, *pixels.shape[1:3]), pixels.dtype)
    for plane, image, mirror in zip(planes, pixels.transpose(0, 3, 1, 2), mirrored, strict=True):
        plane[:] = image[..., ::-1] if mirror else image
    colours = torch.from_numpy(planes).to(device).flatten(2).float()
    grey = (colours.mean(2) @ on_device(_LUMA)).view(-1, 1, 1)
    offset = grey * on_device((1 - contrast) / unit) + on_device((32 * brightness - _MIDDLE) / unit)
    images = torch.baddbmm(offset, on_device(mixing), colours)
    return images.clamp_(-_MIDDLE / unit, _MIDDLE / unit).view(planes.shape)
