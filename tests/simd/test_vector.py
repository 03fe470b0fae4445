import importlib
import sys
from pathlib import Path

import numba
import numpy as np

from bnrepro.simd import jit
from bnrepro.simd.vector import LANES, exp, load, store


def test_exp_matches_numpy_and_keeps_nan():
    @numba.njit
    def apply(values):
        for first in range(0, len(values), LANES):
            store(values, (first,), exp(load(values, (first,))))

    x = np.linspace(-60, 60, 4096, dtype=np.float32)
    x[7] = np.nan
    expected = np.exp(x.astype(float))
    apply(x)
    np.testing.assert_allclose(x, expected, rtol=5e-7)


def run_toy_kernel():
    for name in ("toy_part", "toy_kernel"):
        sys.modules.pop(name, None)
    jit._cache_for.cache_clear()
    importlib.invalidate_caches()
    kernel = importlib.import_module("toy_kernel").answer
    return kernel(), sum(kernel.stats.cache_hits.values())


def test_cache_notices_an_edit_to_an_inlined_file_and_can_be_done_without(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setenv("NUMBA_CACHE_DIR", "kernels")
    part = "from bnrepro.simd.jit import inline\n@inline\ndef part():\n    return {}\n"
    Path("toy_part.py").write_text(part.format(1))
    Path("toy_kernel.py").write_text(
        "from bnrepro.simd.jit import kernel\nfrom toy_part import part\n@kernel\ndef answer():\n    return part()\n"
    )
    assert [run_toy_kernel(), run_toy_kernel()] == [(1, 0), (1, 1)]
    Path("toy_part.py").write_text(part.format(22))
    assert run_toy_kernel() == (22, 0)
    monkeypatch.setenv("NUMBA_CACHE_DIR", "toy_part.py/no-folder-can-be-here")
    assert run_toy_kernel() == (22, 0)
