"""Notice segmentation masks among the pictures. A mask shares its name with a picture, and has few colours."""

import random
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bnrepro.data.photos.decoding import BadImage, decode, read_file
from bnrepro.errors import BadInput

_SAMPLED = 48  # images that are looked at
_NAMESAKES_TRIED = 4  # for each of them
_LEAST_MASKS = 3  # among them, to refuse
_MOST_COLOURS = 32  # of a mask, one for each kind of region
_FIRST_WORD = re.compile(r"^[a-z]+[ _.-]+")
_LAST_WORD = re.compile(r"[ _.-]+[a-z]+$")


class _Look(NamedTuple):
    """What tells a mask from a picture."""

    size: tuple[int, int]
    colours: int
    black_or_white: float  # the share of such pixels, which survives JPEG where the count of colours does not

    @property
    def is_flat(self) -> bool:
        return self.colours <= _MOST_COLOURS or self.black_or_white > 0.97

    def could_be_mask_of(self, picture: "_Look") -> bool:
        picture_is_rich = picture.colours > max(_MOST_COLOURS, 4 * min(self.colours, _MOST_COLOURS))
        return self.size == picture.size and self.is_flat and picture_is_rich and picture.black_or_white < 0.7


def refuse_masks(top: Path, images: Sequence[str]) -> None:
    """Raise BadInput if a good part of these images, whose paths are relative to `top`, are masks of the others."""
    sample = random.Random(0).sample(images, min(_SAMPLED, len(images)))
    wanted: set[str] = set()
    for image in sample:
        wanted |= _short_names(image)
    by_short_name: dict[str, list[str]] = defaultdict(list)
    for image in images:
        for name in _short_names(image) & wanted:
            by_short_name[name].append(image)

    pairs = []
    for image in sample:
        namesakes: set[str] = set()
        for name in _short_names(image):
            namesakes.update(by_short_name[name])
        namesakes.discard(image)
        if picture := _picture_masked_by(top, image, namesakes):
            pairs.append((image, picture))
    if len(pairs) >= max(_LEAST_MASKS, len(sample) // 10):
        mask, picture = min(pairs)
        raise BadInput(
            f"{top} seems to hold segmentation masks, which are no pictures to train on. One is {mask}, the mask of "
            f"{picture}. Move the masks away, or list the pictures and their labels in a CSV and give that as --data."
        )


def _short_names(image: str) -> set[str]:
    """Return the file's name without its suffix, and also without its first or last word, such as `mask` or `gt`."""
    file_name = image.rpartition("/")[2]
    stem = file_name.rsplit(".", 1)[0].lower()
    return {stem, _FIRST_WORD.sub("", stem), _LAST_WORD.sub("", stem)}


def _picture_masked_by(top: Path, image: str, namesakes: set[str]) -> str | None:
    """Return a namesake of which the image could be the mask, or None."""
    if not namesakes:
        return None
    look = _look_at(top / image)
    if look is None or not look.is_flat:
        return None
    outer_folder = image.partition("/")[0]
    nearest_first = sorted(namesakes, key=lambda other: (other.partition("/")[0] != outer_folder, other))
    for other in nearest_first[:_NAMESAKES_TRIED]:
        other_look = _look_at(top / other)
        if other_look and look.could_be_mask_of(other_look):
            return other
    return None


def _look_at(path: Path) -> _Look | None:
    """Measure an image. Return None for a damaged one, which the check of every image will name."""
    try:
        image = decode(read_file(path))
    except BadImage:
        return None
    most_counted = 4 * _MOST_COLOURS + 1
    counts = image.getcolors(most_counted)
    colours = len(counts) if counts else most_counted
    grey = np.asarray(image.convert("L"))
    black_or_white = float(np.mean((grey < 32) | (grey > 223)))
    return _Look(image.size, colours, black_or_white)
