"""Keep a layer's meaning when torch's `convert_sync_batchnorm` replaces it.

That function takes the features to be dimension 1 alone, and has no way to be told otherwise.
"""

import warnings
from types import FrameType
from typing import Any

from torch import Tensor, nn

from bnrepro.introspection.exceptions import BatchNormWarning


class FeaturesLastSyncBatchNorm(nn.SyncBatchNorm):
    """A SyncBatchNorm whose features are the last dimension. Users' pickled models name this module."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(0, -2)).reshape(x.shape)


def mend_replacement(bn: Any, caller: FrameType) -> None:
    """Give the SyncBatchNorm that replaces `bn` the same features, if `caller` is `convert_sync_batchnorm`."""
    if caller.f_code.co_name != nn.SyncBatchNorm.convert_sync_batchnorm.__name__:
        return
    for replacement in caller.f_locals.values():
        if type(replacement) is not nn.SyncBatchNorm or replacement.weight is not bn.gamma:
            continue
        if len(bn.shape) > 1:
            message = f"Not synchronized, since torch has no per-activation BN: {bn}."
            warnings.warn(message, BatchNormWarning, stacklevel=3)
            replacement.__class__ = type(bn)
            replacement.__dict__ = dict(bn.__dict__)
        elif bn.features_last:
            replacement.__class__ = FeaturesLastSyncBatchNorm
