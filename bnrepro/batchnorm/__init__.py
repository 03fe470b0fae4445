"""Section 3 of the paper as a library. Read transform.py, layers.py, insertion.py and inference.py in turn."""

from bnrepro.batchnorm.inference import as_affine, fold_batch_norm, with_population_statistics
from bnrepro.batchnorm.insertion import insert_batch_norm
from bnrepro.batchnorm.layers import Affine, BatchNorm, ConvBatchNorm, LinearBatchNorm, PerActivationBatchNorm
from bnrepro.batchnorm.transform import batch_normalize

__all__ = [
    "Affine",
    "BatchNorm",
    "ConvBatchNorm",
    "LinearBatchNorm",
    "PerActivationBatchNorm",
    "as_affine",
    "batch_normalize",
    "fold_batch_norm",
    "insert_batch_norm",
    "with_population_statistics",
]
