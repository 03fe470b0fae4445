import importlib
import sys
from pathlib import Path

import numba
import numpy as np

from bnrepro.models.simd import jit, why_kernels_fail
from bnrepro.models.simd.vector import LANES, add_totals, bytes_with, exp, largest, load, sigmoid, store
from bnrepro.runs.folder import RunFolder
from tests.helpers import bnrepro


@numba.njit
def apply(function, values):
    for first in range(0, len(values), LANES):
        store(values, (first,), function(load(values, (first,))))


def test_exp_matches_numpy_and_keeps_nan():
    x = np.linspace(-60, 60, 4096, dtype=np.float32)
    x[7] = np.nan
    expected = np.exp(x.astype(float))
    apply(exp, x)
    np.testing.assert_allclose(x, expected, rtol=5e-7)


def test_sigmoid_matches_numpy_in_both_tails_and_never_passes_1():
    x = np.linspace(-100, 100, 4096, dtype=np.float32)
    x[[0, 7, -1]] = -np.inf, np.nan, np.inf
    expected = 1 / (1 + np.exp(-x.astype(float)))
    apply(sigmoid, x)
    np.testing.assert_allclose(x, expected, rtol=5e-7, atol=1e-26)
    assert np.nanmax(x) == 1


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
    part = "from bnrepro.models.simd.jit import inline\n@inline\ndef part():\n    return {}\n"
    Path("toy_part.py").write_text(part.format(1))
    Path("toy_kernel.py").write_text(
        "from bnrepro.models.simd.jit import kernel\n"
        "from toy_part import part\n@kernel\ndef answer():\n    return part()\n"
    )
    assert [run_toy_kernel(), run_toy_kernel()] == [(1, 0), (1, 1)]
    Path("toy_part.py").write_text(part.format(22))
    assert run_toy_kernel() == (22, 0)
    monkeypatch.setenv("NUMBA_CACHE_DIR", "toy_part.py/no-folder-can-be-here")
    assert run_toy_kernel() == (22, 0)


def test_another_cpu_gets_another_cache_folder(monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", "kernels")
    folders = set()
    for cpu, features in (("skylake", "+avx2"), ("skylake", "+avx2"), ("skylake", "-avx2"), ("znver4", "+avx2")):
        monkeypatch.setattr(jit, "CPU", cpu), monkeypatch.setattr(jit, "FEATURES", features)
        folders.add(jit._cache_for.__wrapped__(Path()))
    assert len(folders) == 3


def test_with_the_compiler_switched_off_torch_trains_the_run(idx):
    finished = bnrepro("train-mnist", "--steps", 2, "--data", idx, "--out", "run", NUMBA_DISABLE_JIT="1")
    assert finished.returncode == 0 and finished.stderr.count("NUMBA_DISABLE_JIT") == 1
    assert RunFolder(Path("run")).read_record().execution["engine"] == "torch"


def test_a_compiler_that_breaks_is_noticed(monkeypatch):
    assert why_kernels_fail.__wrapped__() is None
    monkeypatch.setenv("NUMBA_CACHE_DIR", "kernels")
    monkeypatch.setattr(jit, "_cache_for", jit._cache_for.__wrapped__)
    monkeypatch.setattr(jit.Pipeline, "define_pipelines", lambda self: self.renamed_in_a_later_version)
    assert "renamed_in_a_later_version" in why_kernels_fail.__wrapped__()


def test_four_totals_are_added_in_order_also_in_a_view():
    @numba.njit
    def add(out, rows):
        add_totals(out, (1, 2), load(rows, (0, 1)), load(rows, (1, 1)), load(rows, (2, 1)), load(rows, (3, 1)))

    rows = np.arange(8 * 40, dtype=np.float32).reshape(8, 40)[::2, 3:]
    out = np.ones((2, 8), np.float32)
    add(out, rows)
    assert out.tolist() == [[1] * 8, [1, 1, *(1 + rows[:, 1 : 1 + LANES].sum(axis=1)), 1, 1]]


def test_the_largest_lane_is_found_wherever_it_is_and_beside_nan():
    find = numba.njit(lambda values: largest(load(values, (0,))))
    values = np.array([-1, np.nan, *range(-LANES, -2)], np.float32)
    assert [find(np.roll(values, places)) for places in range(LANES)] == [-1] * LANES


def test_each_byte_gives_the_bit_at_its_own_place():
    gather = numba.njit(lambda rows, bit: bytes_with(rows, (1, 0), bit))
    rows = np.zeros((2, 64), np.uint8)
    rows[0], rows[1, [0, 5, 63]] = 0xFF, (0x81, 0x01, 0x80)
    assert [gather(rows, bit) for bit in (0x80, 0x01, 0x02)] == [2**0 + 2**63, 2**0 + 2**5, 0]
