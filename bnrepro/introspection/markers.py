"""Base classes by which this package recognises the layers of `bnrepro.batchnorm`, which it must not import."""

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm


class OwnBatchNorm(_BatchNorm):
    """Marks `batchnorm.BatchNorm`, its only direct subclass, which normalizes without calling torch's kernel.

    The layer's `features_last` says whether its features are the last dimension, or those that follow the batch.
    """


class OwnAffine(nn.Module):
    """Marks `batchnorm.Affine`, which is a BN whose statistics are fixed."""
