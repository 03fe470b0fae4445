"""Cut a network's inputs out of one image. The results are uint8 arrays of [row, column, colour]."""

import math

import numpy as np
from PIL import Image

_BILINEAR = Image.Resampling.BILINEAR
_GOOGLENET_SIDES = (256, 288, 320, 352)  # for crops of 224


def framing_side(size: int) -> int:
    """Return the side of the square whose central 87.5% is a crop of this size."""
    return round(size / 0.875)


def _square(image: Image.Image, side: int, along: float) -> Image.Image:
    """Cut out a largest square, and scale it to `side`. `along` places it on the image's longer side, from 0 to 1."""
    short = min(image.size)
    left = along * (image.width - short)
    top = along * (image.height - short)
    return image.resize((side, side), _BILINEAR, (left, top, left + short, top + short))


def central_square(image: Image.Image, side: int) -> np.ndarray:
    """Return the largest square in the middle of the image, scaled to `side`."""
    return np.asarray(_square(image, side, 0.5))


def centre(squares: np.ndarray, size: int) -> np.ndarray:
    """Return the central size x size pixels of one square, or of each in a batch."""
    margin = (squares.shape[-2] - size) // 2
    return squares[..., margin : margin + size, margin : margin + size, :]


def evaluation_crops(image: Image.Image, size: int, count: int) -> np.ndarray:
    """Return `count` crops of the image, as [crop, row, column, colour].

    1 is the central crop. 10 are that and the four corners, each also mirrored. 144 are GoogLeNet's: at 4 scales and
    for 3 squares, those five and the whole square, each also mirrored.
    """
    if count == 1:
        return centre(central_square(image, framing_side(size)), size)[None]
    from torchvision.transforms.functional import five_crop, hflip  # it is slow to import, and training needs neither

    def corners_and_centre(side: int, along: float) -> list[Image.Image]:
        square = _square(image, side, along)
        *corners, _ = five_crop(square, [size, size])  # torchvision rounds some odd margins up, so its centre is off
        return [*corners, Image.fromarray(centre(np.asarray(square), size))]

    crops = []
    if count == 10:
        crops += corners_and_centre(framing_side(size), along=0.5)
    elif count == 144:
        for along in (0.0, 0.5, 1.0):
            whole = _square(image, size, along)
            for side in _GOOGLENET_SIDES:
                crops += corners_and_centre(round(side * size / 224), along)
                crops.append(whole)
    return np.array([*crops, *map(hflip, crops)])


def random_crop(image: Image.Image, size: int, random: np.random.Generator) -> np.ndarray:
    """Return GoogLeNet's random crop, scaled to `size`: 8% to 100% of the area, with an aspect of 3/4 to 4/3.

    If ten draws do not fit into the image, it is the central square.
    """
    for _ in range(10):
        area = image.width * image.height * random.uniform(0.08, 1)
        aspect = (4 / 3) ** random.uniform(-1, 1)
        width = math.sqrt(area * aspect)
        height = math.sqrt(area / aspect)
        if width <= image.width and height <= image.height:
            left = random.uniform(0, image.width - width)
            top = random.uniform(0, image.height - height)
            return np.asarray(image.resize((size, size), _BILINEAR, (left, top, left + width, top + height)))
    return central_square(image, size)
