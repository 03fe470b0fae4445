"""Turn files into RGB images, telling a bad image from a bad disk."""

import io
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from PIL import Image, ImageOps

from bnrepro.errors import RunFailed

T = TypeVar("T")
R = TypeVar("R")

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")


class BadImage(Exception):
    pass


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise RunFailed(
            f"Cannot read {path}: {error.strerror}. When the data is back, the same command goes on."
        ) from error


def decode(content: bytes, at_least: int | None = None) -> Image.Image:
    """Decode by content, upright and in RGB. A JPEG may come smaller, with sides of `at_least` or more."""
    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if at_least:
            image.draft(None, (at_least, at_least))
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode == "I;16":  # converting would clip all but the darkest to white
            image = image.point(lambda value: value / 257)
        return (image.convert("RGBA") if image.has_transparency_data else image).convert("RGB")
    except Exception as error:  # Pillow's decoders raise all kinds, and no disk is involved here
        raise BadImage("not an image" if isinstance(error, Image.UnidentifiedImageError) else str(error)) from error


def load_image(path: Path, at_least: int | None = None) -> Image.Image:
    """For an image that was sound when its folder was checked."""
    try:
        return decode(read_file(path), at_least)
    except BadImage as error:
        raise RunFailed(f"{path} has changed since the data was checked: {error}. Restore it.") from error


def in_parallel(
    function: Callable[[T], R], items: Iterable[T], workers: int, ahead: int = 64
) -> Generator[R, None, None]:
    """`map` on threads, a bounded way ahead of the reader. Pillow releases the GIL while it works."""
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
