"""Cut a network's inputs out of one image. The results are uint8 arrays of [row, column, colour]."""

import math

import numpy as np
from PIL import Image

_BILINEAR = Image.Resampling.BILINEAR
_GOOGLENET_SIDES = (256, 288, 320, 352)  # for crops of 224


def framing_side(size: int) -> int:
    """The square whose central 87.5% is a crop of this size."""
    return round(size / 0.875)


def _square(image: Image.Image, side: int, along: float) -> Image.Image:
    short = min(image.size)
    left, top = along * (image.width - short), along * (image.height - short)
    return image.resize((side, side), _BILINEAR, (left, top, left + short, top + short))


def central_square(image: Image.Image, side: int) -> np.ndarray:
    return np.asarray(_square(image, side, 0.5))


def centre(squares: np.ndarray, size: int) -> np.ndarray:
    margin = (squares.shape[-2] - size) // 2
    return squares[..., margin : margin + size, margin : margin + size, :]


def evaluation_crops(image: Image.Image, size: int, count: int) -> np.ndarray:
    """The central crop; or with the corners, mirrored (10); or GoogLeNet's 4 scales x 3 squares x 6 x 2 (144)."""
    if count == 1:
        return centre(central_square(image, framing_side(size)), size)[None]
    from torchvision.transforms.functional import five_crop, hflip  # it is slow to import, and training needs neither

    def corners_and_centre(side: int, along: float) -> list[Image.Image]:
        square = _square(image, side, along)  # torchvision rounds some odd margins up, so its centre is another
        return [*five_crop(square, [size, size])[:4], Image.fromarray(centre(np.asarray(square), size))]

    crops = corners_and_centre(framing_side(size), 0.5) if count == 10 else []
    for along in (0.0, 0.5, 1.0) if count == 144 else ():
        whole = _square(image, size, along)
        for side in _GOOGLENET_SIDES:
            crops += [*corners_and_centre(round(side * size / 224), along), whole]
    return np.array([*crops, *map(hflip, crops)])


def random_crop(image: Image.Image, size: int, random: np.random.Generator) -> np.ndarray:
    """GoogLeNet's: 8% to 100% of the area, with an aspect of 3/4 to 4/3."""
    for _ in range(10):
        area = image.width * image.height * random.uniform(0.08, 1)
        aspect = (4 / 3) ** random.uniform(-1, 1)
        width, height = math.sqrt(area * aspect), math.sqrt(area / aspect)
        if width <= image.width and height <= image.height:
            left, top = random.uniform(0, image.width - width), random.uniform(0, image.height - height)
            return np.asarray(image.resize((size, size), _BILINEAR, (left, top, left + width, top + height)))
    return central_square(image, size)
