"""Section 3 of the paper as a library. Read transform.py, layers.py, insertion.py, population.py and inference.py."""

from bnrepro.backward_check.check import BackwardCheck, check_backward
from bnrepro.batchnorm.gap import statistics_gap
from bnrepro.batchnorm.inference import as_affine, fold_batch_norm
from bnrepro.batchnorm.insertion import Normalized, insert_batch_norm
from bnrepro.batchnorm.layers import Affine, BatchNorm, ConvBatchNorm, LinearBatchNorm, PerActivationBatchNorm
from bnrepro.batchnorm.population import with_population_statistics
from bnrepro.batchnorm.replacement import replace_batch_norm
from bnrepro.batchnorm.transform import batch_normalize
from bnrepro.introspection.exceptions import BatchNormWarning

__all__ = [
    "Affine",
    "BackwardCheck",
    "BatchNorm",
    "BatchNormWarning",
    "ConvBatchNorm",
    "LinearBatchNorm",
    "Normalized",
    "PerActivationBatchNorm",
    "as_affine",
    "batch_normalize",
    "check_backward",
    "fold_batch_norm",
    "insert_batch_norm",
    "replace_batch_norm",
    "statistics_gap",
    "with_population_statistics",
]
