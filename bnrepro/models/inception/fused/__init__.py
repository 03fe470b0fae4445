"""A CPU engine for small Inceptions, where torch spends more time around its operators than in them.

A feature map is stored as [position, channel, example], with the paper's 32 examples side by side in vector
registers. So any channel count fills the registers, padding is skipped instead of multiplied, and
concatenation is free. The weights stay torch's own tensors, and torch runs the output layers and the optimizer.

In the kernels, p is a position of the output and q one of the input. o and i are an output and an input channel, and
c is a channel of both. `lane` is the first example in a vector. A tap is one position of a convolution's window, and
`starts` and `pairs` list the windows: see `maps.Windows`. A name that starts with d_ is a gradient of the loss.
"""

from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.settings import is_other_norm

BATCH = 32


def unmet_needs(settings: InceptionSettings) -> list[str]:
    """Return what the kernels need that these settings do not give, as phrases for a message."""
    needs = {
        "the small preset": settings.preset == "small",
        f"a batch-size of {BATCH}": settings.batch_size == BATCH,
        "a single process": settings.processes == 1,
        "convolutional BN or no normalization": not (settings.per_activation_bn or is_other_norm(settings.norm)),
    }
    return [need for need, met in needs.items() if not met]
