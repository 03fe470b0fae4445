"""Turn a batch of uint8 crops into the network's input, distorted for training."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_MIDDLE = 127.5  # a pixel becomes (value - _MIDDLE) / unit
_LUMA = np.array([0.299, 0.587, 0.114])


def upload(arrays: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
    """Return the arrays as tensors on the device. They travel as one block, and the host does not wait for it."""
    tensors = [torch.from_numpy(np.require(array, requirements=["C", "W"])) for array in arrays]
    if device.type == "cpu":
        return tensors
    # The widest items go first, so that every array starts at a multiple of its item's size.
    order = sorted(range(len(tensors)), key=lambda place: -tensors[place].itemsize)
    block = torch.cat([tensors[place].flatten().view(torch.uint8) for place in order])
    if device.type == "cuda":
        block = block.pin_memory()
    # MPS has no pinned memory, and could read the block after it has been freed.
    block = block.to(device, non_blocking=device.type != "mps")
    parts = block.split([tensors[place].nbytes for place in order])
    for place, part in zip(order, parts, strict=True):
        tensors[place] = part.view(tensors[place].dtype).view(tensors[place].shape)
    return tensors


def normalized(pixels: Tensor, unit: float) -> Tensor:
    """Centre and scale pixels of [image, row, column, colour], and return them as torch's channels-last images."""
    return pixels.float().sub_(_MIDDLE).div_(unit).permute(0, 3, 1, 2)


def random_shifts(squares: np.ndarray, indices: np.ndarray, size: int, random: np.random.Generator) -> np.ndarray:
    """Cut a random square of that size from each of the chosen images."""
    corners = random.integers(0, squares.shape[1] - size + 1, (len(indices), 2))
    crops = []
    for index, (top, left) in zip(indices, corners, strict=True):
        crops.append(squares[index, top : top + size, left : left + size])
    return np.stack(crops)


class Distortion(NamedTuple):
    """A mirrored batch, and for each image the affine map of its colours that is still to be applied."""

    planes: np.ndarray  # [image, colour, row, column], so that every operation runs along a long row
    luma: np.ndarray  # each colour's share in the grey level
    mixing: np.ndarray  # [image, new colour, old colour]
    pull_to_grey: np.ndarray  # multiplies the image's mean grey level
    shift: np.ndarray


def draw_distortion(pixels: np.ndarray, strength: float, unit: float, random: np.random.Generator) -> Distortion:
    """Mirror half the images, and draw each one's change of colour.

    At a strength of 1, brightness changes by up to 32/255, and saturation and contrast by up to half.
    """
    count = len(pixels)
    mirrored = random.random(count) < 0.5
    brightness, saturation, contrast = strength * random.uniform(-1, 1, (3, count, 1, 1))
    saturation = 1 + saturation / 2
    contrast = 1 + contrast / 2

    planes = np.empty((count, 3, *pixels.shape[1:3]), pixels.dtype)
    for plane, image, mirror in zip(planes, pixels.transpose(0, 3, 1, 2), mirrored, strict=True):
        plane[:] = image[..., ::-1] if mirror else image
    mixing = contrast * (saturation * np.eye(3) + (1 - saturation) * _LUMA) / unit
    pull_to_grey = (1 - contrast) / unit
    shift = (32 * brightness - _MIDDLE) / unit
    return Distortion(
        planes=planes,
        luma=_LUMA.astype(np.float32),
        mixing=mixing.astype(np.float32),
        pull_to_grey=pull_to_grey.astype(np.float32),
        shift=shift.astype(np.float32),
    )


def distorted(distortion: Sequence[Tensor], unit: float) -> Tensor:
    """Apply a `Distortion` that has been uploaded. It takes a single product for the whole batch."""
    planes, luma, mixing, pull_to_grey, shift = distortion
    colours = planes.flatten(2).float()
    grey = (colours.mean(2) @ luma).view(-1, 1, 1)
    images = torch.baddbmm(grey * pull_to_grey + shift, mixing, colours)
    return images.clamp_(-_MIDDLE / unit, _MIDDLE / unit).view(planes.shape)
