"""The smallest kernel that goes through our vectors, our compiler pipeline and our cache."""

import numba
import numpy as np

from bnrepro.models.simd.jit import kernel
from bnrepro.models.simd.pipeline import optimised_once
from bnrepro.models.simd.vector import LANES, load, sigmoid, store


def try_a_kernel() -> None:
    """Compile and run a tiny kernel, and raise whatever goes wrong."""
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        raise RuntimeError("NUMBA_DISABLE_JIT is set")
    compiled = optimised_once(kernel(_apply_sigmoid))
    compiled(np.zeros(LANES, np.float32))


def _apply_sigmoid(values: np.ndarray) -> None:
    store(values, (0,), sigmoid(load(values, (0,))))
