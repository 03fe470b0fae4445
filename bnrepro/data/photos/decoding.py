"""Turn files into RGB images, telling a bad image from a bad disk."""

import hashlib
import io
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin, TiffImagePlugin

from bnrepro.errors import RunFailed

T = TypeVar("T")
R = TypeVar("R")

# Pillow hands EPS to Ghostscript, and only recognises the others.
_NOT_DECODED_BY_PILLOW = ("EPS", "BUFR", "GRIB", "HDF5", "MPEG", "WMF")
_DEEP_MODES = ("I;16", "I;16L", "I;16B", "I;16N", "I", "F")


class BadImage(Exception):
    """A file's content is no image that can be used. The message says why."""


def read_file(path: Path) -> bytes:
    """Return the file's bytes. Raises RunFailed, since a failed read says nothing about the image."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise RunFailed(
            f"Cannot read {path}: {error.strerror}. When the data is back, the same command goes on."
        ) from error


def prepare_pillow() -> None:
    """Silence Pillow's warnings, and lift its limit on a PNG's metadata.

    The warnings name no file, and `inspect_image` finds the cases that matter.
    """
    warnings.filterwarnings("ignore", module=r"PIL\.")
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # or a large colour profile condemns its image


@cache
def _formats() -> list[str]:
    """Return the formats for Pillow to try, with JPEG first."""
    Image.init()
    formats = [name for name in Image.ID if name not in _NOT_DECODED_BY_PILLOW]
    return sorted(formats, key=lambda name: name != "JPEG")


def opens_as_image(path: Path) -> bool:
    """Return whether Pillow knows the file by its header. Raises OSError if the file cannot be opened."""
    with path.open("rb") as file:
        try:
            Image.open(file, formats=_formats())
        except Exception as error:
            return isinstance(error, Image.DecompressionBombError)
    return True


def decode(content: bytes, at_least: int | None = None) -> Image.Image:
    """Decode by content, upright and in RGB. A JPEG may come smaller, with sides of `at_least` or more."""
    with _opened(content) as image:
        return _upright_rgb(image, at_least)


def inspect_image(path: Path) -> tuple[bytes, str] | BadImage:
    """Return the image's digest and its mode, which is Pillow's name for how pixels are stored, or else its fault.

    It is decoded as cheaply as can be.
    """
    content = read_file(path)
    try:
        with _opened(content) as image:
            mode = image.mode
            is_rescaled = False
            if mode in _DEEP_MODES:
                is_rescaled = _black_and_white(image) != (0, 65535) or mode != "I;16"
            _upright_rgb(image, at_least=1)
            # Decoding changes these pixels, so the file alone does not say what is trained on.
            if is_rescaled:
                change = b"rescaled"
            elif _is_see_through(image):
                change = b"on a ground"
            else:
                change = b""
    except BadImage as fault:
        return BadImage(str(fault) if content else "empty")
    return hashlib.sha256(content + change).digest(), mode


@contextmanager
def _opened(content: bytes) -> Iterator[Image.Image]:
    """Open the image, and turn any error that arises while it is in use into BadImage."""
    try:
        yield Image.open(io.BytesIO(content), formats=_formats())
    except MemoryError:  # which says nothing about the image
        raise
    except Exception as error:  # Pillow's decoders raise all kinds, and no disk is involved here
        raise BadImage("not an image" if isinstance(error, Image.UnidentifiedImageError) else str(error)) from error


def _upright_rgb(image: Image.Image, at_least: int | None) -> Image.Image:
    """Load the pixels, turn them as the EXIF data says, and convert them to 8-bit RGB without transparency."""
    if at_least:
        image.draft(None, (at_least, at_least))
    image.load()
    with suppress(Exception):  # it turns the pixels first, and may then fail to write odd metadata back
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode in _DEEP_MODES:  # converting would clip all but the darkest to white
        black, white = _black_and_white(image)
        grey = (np.asarray(image, np.int32) - black) * 255 // (white - black)
        image = Image.fromarray(grey.astype(np.uint8))
    if _is_see_through(image):
        return _on_a_ground(image.convert("RGBA"))
    return image.convert("RGB")


def _is_see_through(image: Image.Image) -> bool:
    if not image.has_transparency_data:
        return False
    alpha = np.asarray(image.convert("RGBA"))[..., 3]
    return bool(alpha.min() < 255)


def _on_a_ground(image: Image.Image) -> Image.Image:
    """Lay an RGBA image on white, as a viewer shows it. Only light ink, which would vanish there, goes on black."""
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    has_dark_ink = np.asarray(on_white.convert("L")).min() < 128
    if has_dark_ink:
        return on_white.convert("RGB")
    on_black = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image)
    has_light_ink = np.asarray(on_black.convert("L")).max() >= 128
    return on_black.convert("RGB") if has_light_ink else on_white.convert("RGB")


def _black_and_white(image: Image.Image) -> tuple[int, int]:
    """Return the values of black and of white in a grey image of more than 8 bits. Raises ValueError if unknown."""
    if isinstance(image, TiffImagePlugin.TiffImageFile) and image.mode.startswith("I;16"):
        largest = 2 ** image.tag_v2[TiffImagePlugin.BITSPERSAMPLE][0] - 1
        white_is_zero = image.tag_v2.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0
        return (largest, 0) if white_is_zero else (0, largest)
    if image.format in ("PNG", "PPM", "JPEG2000") and image.mode != "F":  # Pillow stretches these to 16 bits
        return 0, 65535
    raise ValueError("its pixels are signed, 32-bit or floating-point, so white is unknown; save it in 8 or 16 bits")


def load_image(path: Path, at_least: int | None = None) -> Image.Image:
    """Decode an image that was sound when its folder was checked. Raises RunFailed if it no longer is."""
    try:
        return decode(read_file(path), at_least)
    except BadImage as error:
        raise RunFailed(f"{path} has changed since the data was checked: {error}. Restore it.") from error


def in_parallel(
    function: Callable[[T], R], items: Iterable[T], workers: int, ahead: int = 64
) -> Generator[R, None, None]:
    """Do `map` on threads, a bounded way ahead of the reader. Pillow releases the GIL while it works."""
    if not workers:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(workers)
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > max(ahead, 2 * workers):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
