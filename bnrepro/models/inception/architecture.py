"""Figure 5 of the paper, as a table, and the side tower that its conference version describes.

The printed table gives 128 for the pool projections of 4c and 4d, which would make 608 output channels where
it says 576. Like TF-Slim's inception_v2 we use 96.
"""

import math
from typing import Literal, NamedTuple


class ModuleRow(NamedTuple):
    """One Inception module: the channels of its four branches, its kind of pool and its stride."""

    name: str
    one: int  # 1x1
    three_reduce: int
    three: int  # 3x3
    double_reduce: int
    double: int  # two 3x3s, in place of GoogLeNet's 5x5
    pool: Literal["avg", "max"]
    projection: int  # 0 passes the pooled input through
    stride: int


DEPTH_MULTIPLIER = 8  # of the separable 7x7 convolution
STEM_CHANNELS = (64, 64, 192)  # 7x7, 1x1, 3x3

# fmt: off
MODULES = (
    #          name  1x1  reduce 3x3  reduce double pool   proj. stride
    ModuleRow("3a",   64,   64,   64,   64,   96,  "avg",   32,  1),
    ModuleRow("3b",   64,   64,   96,   64,   96,  "avg",   64,  1),
    ModuleRow("3c",    0,  128,  160,   64,   96,  "max",    0,  2),
    ModuleRow("4a",  224,   64,   96,   96,  128,  "avg",  128,  1),
    ModuleRow("4b",  192,   96,  128,   96,  128,  "avg",  128,  1),
    ModuleRow("4c",  160,  128,  160,  128,  160,  "avg",   96,  1),
    ModuleRow("4d",   96,  128,  192,  160,  192,  "avg",   96,  1),
    ModuleRow("4e",    0,  128,  192,  192,  256,  "max",    0,  2),
    ModuleRow("5a",  352,  192,  320,  160,  224,  "avg",  128,  1),
    ModuleRow("5b",  352,  192,  320,  192,  224,  "max",  128,  1),
)
# fmt: on

TOWER_READS = "4c"
TOWER_FILTERS = 128  # of its 1x1 convolution
TOWER_UNITS = 768  # of its fully connected layer
TOWER_LOSS_WEIGHT = 0.4  # the main classifier's is 1


class TowerPool(NamedTuple):
    """The shape of the side tower's average pool."""

    window: int
    stride: int
    output_side: int


def tower_pool(image_size: int) -> TowerPool:
    """Return the side tower's average pool for images of this size.

    It is the paper's 5x5 of stride 3 at 224 pixels, and 2x2 of stride 2 at 64.
    """
    input_side = math.ceil(image_size / 16)
    output_side = min(4, math.ceil(input_side / 2))
    stride = input_side // output_side
    window = input_side - (output_side - 1) * stride
    return TowerPool(window, stride, output_side)


def scaled(channels: int, width: float) -> int:
    """Return a channel count at a fraction of the paper's width, kept a multiple of four for the vector kernels."""
    if not channels:
        return 0
    return 4 * max(1, round(channels * width / 4))
