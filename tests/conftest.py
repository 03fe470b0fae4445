import gc
import logging
import os
import sys
import textwrap
from pathlib import Path

import pytest
from hypothesis import settings

from bnrepro.machine import cache_folder
from tests.helpers import run_here, write_idx, write_photos

settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("seeded")

# Compiled kernels are shared with the user's cache. Everything else that tests cache is thrown away.
os.environ.setdefault("NUMBA_CACHE_DIR", str(cache_folder() / "kernels"))
os.environ["OMP_NUM_THREADS"] = "1"
if os.environ.get("BNREPRO_TEST_DEVICE") != "gpu":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_finish():
    """What the imports made lasts, and Python would look through it all again and again."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if sys.platform == "win32" and item.get_closest_marker("posix"):
        pytest.skip("needs POSIX signals, links or permissions")


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BNREPRO_CACHE", str(tmp_path / ".cache"))
    monkeypatch.setenv("COLUMNS", "80")  # whatever terminal the tests run in
    monkeypatch.setattr(os, "fsync", lambda _: None)  # no test cuts the power, and waiting for the disk is slow
    logging.getLogger("bnrepro").setLevel(logging.NOTSET)  # an earlier test may have given --quiet


@pytest.fixture
def idx():
    return write_idx(Path("idx"))


@pytest.fixture
def photos():
    return write_photos(Path("photos"))


@pytest.fixture
def no_workers(monkeypatch):
    """Sweeps train in this process, which saves starting others."""
    monkeypatch.setattr("bnrepro.sweeps.launch.run_locally", run_here)


@pytest.fixture
def own_module(monkeypatch):
    """Writes mine.py into the working folder."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield lambda source: Path("mine.py").write_text(f"import torch\nfrom torch import nn\n{textwrap.dedent(source)}")
    sys.modules.pop("mine", None)
