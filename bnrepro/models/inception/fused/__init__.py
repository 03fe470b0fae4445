"""A CPU engine for small Inceptions, where torch spends more time around its operators than in them.

A feature map is stored as [position, channel, example], with the paper's 32 examples side by side in vector
registers. So any channel count fills the registers, padding is skipped instead of multiplied, and
concatenation is free. The weights stay torch's own tensors, and so do the classifier and the optimizer.
"""

from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.settings import is_other_norm

BATCH = 32


def unmet_needs(settings: InceptionSettings) -> list[str]:
    """What the kernels need that these settings do not give."""
    needs = {
        "the small preset": settings.preset == "small",
        f"a batch-size of {BATCH}": settings.batch_size == BATCH,
        "a single process": settings.processes == 1,
        "convolutional BN or no normalization": not (settings.per_activation_bn or is_other_norm(settings.norm)),
    }
    return [need for need, met in needs.items() if not met]
