"""Keep a layer's meaning when torch's `convert_sync_batchnorm` replaces it.

That function takes the features to be dimension 1 alone, and has no way to be told otherwise.
"""

import warnings
from types import FrameType
from typing import Any

from torch import Tensor, nn

from bnrepro.batchnorm.exceptions import BatchNormWarning


class FeaturesLastSyncBatchNorm(nn.SyncBatchNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(0, -2)).reshape(x.shape)


def mend_replacement(bn: Any, caller: FrameType) -> None:
    """If `caller` is that function, and has just made a SyncBatchNorm for `bn`, give that the same features."""
    if caller.f_code.co_name != nn.SyncBatchNorm.convert_sync_batchnorm.__name__:
        return
    for new in caller.f_locals.values():
        if type(new) is not nn.SyncBatchNorm or new.weight is not bn.gamma:
            continue
        if len(bn.shape) > 1:
            warnings.warn(f"Not synchronized, since torch has no per-activation BN: {bn}.", BatchNormWarning, 3)
            new.__class__, new.__dict__ = type(bn), dict(bn.__dict__)
        elif bn.features_last:
            new.__class__ = FeaturesLastSyncBatchNorm
