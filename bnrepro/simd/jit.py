"""Compile kernels with Numba, once for each version of their source."""

import gc
import hashlib
import importlib
import logging
import math
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import event

from bnrepro.machine import cache_folder
from bnrepro.simd.pipeline import Pipeline

log = logging.getLogger(__name__)

# Kernels never allocate, so reference counting (_nrt) is pure overhead. NaN and infinity keep their
# meaning, because divergence is a result.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_OPTIONS["pipeline_class"] = Pipeline
_INTERNAL: dict[str, Any] = _OPTIONS | {"no_cpython_wrapper": True}


def _load_numba_without_scipy() -> None:
    """Numba looks for SciPy's BLAS, which takes a third of a second. Without it, only its np.convolve is slower."""
    if (blas := "scipy.linalg.cython_blas") not in sys.modules:
        sys.modules[blas] = None  # type: ignore[assignment]  # which makes importing it fail
        try:
            importlib.import_module("numba.np.arraymath")
        finally:
            del sys.modules[blas]


@cache
def _cache_for(package: Path) -> Path | None:
    """A folder named after all the source that a kernel may inline. Numba itself watches one file only."""
    sources = sorted([*package.glob("*.py"), *Path(__file__).parent.glob("*.py")])
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
    folder = Path(os.environ.get("NUMBA_CACHE_DIR") or cache_folder() / "kernels") / digest
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else None


def kernel(function: Callable[..., Any]) -> Any:
    """A compiled function that Python calls. It is cached on disk where the cache folder is writable."""
    compiled = numba.njit(**_OPTIONS)(function)
    if folder := _cache_for(Path(function.__code__.co_filename).parent):
        users_folder, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)  # type: ignore[attr-defined]
        compiled.enable_caching()
        numba.config.CACHE_DIR = users_folder  # type: ignore[attr-defined]
        _load_or_compile_again(compiled._cache)
    return compiled


def _load_or_compile_again(kept: Any) -> None:
    """A full disk or a killed copy can leave a cache file cut off, and Numba would raise whatever pickle does.

    Its own `load_overload` also spends a quarter of a second on loading its library, which finished kernels never call.
    """

    def load_or_forget(*arguments: Any) -> Any:
        try:
            return kept._load_overload(*arguments)
        except Exception:
            kept.flush()
            return None

    kept.load_overload = load_or_forget


def subroutine(function: Callable[..., Any]) -> Any:
    """A compiled function that only kernels call."""
    return numba.njit(**_INTERNAL)(function)


def inline(function: Callable[..., Any]) -> Any:
    """A subroutine small enough to live in its caller's registers."""
    return numba.njit(forceinline=True, **_INTERNAL)(function)


class _Arena(threading.local):
    """Small arrays are cut from large ones, for which NumPy asks Linux for huge pages.

    A step sweeps through more small pages than the CPU can keep track of. No piece is given out twice.
    """

    FLOATS = 2**23
    free = np.zeros(0, np.float32)

    def take(self, size: int) -> np.ndarray:
        rounded = -(-size // 16) * 16
        if len(self.free) < rounded:
            block = np.zeros(max(rounded, self.FLOATS) + 16, np.float32)
            self.free = block[-block.ctypes.data % 64 // 4 :]
        taken, self.free = self.free[:size], self.free[rounded:]
        return taken


_ARENA = _Arena()


def aligned_zeros(*shape: int) -> np.ndarray:
    """A float32 array that starts on a cache line, so that no vector straddles two. For buffers that last."""
    return _ARENA.take(math.prod(shape)).reshape(shape)


class _WhileCompiling(event.Listener):
    """Says so, and holds off Python's garbage collector, which would take a sixth of the time and find little.

    Numba raises its compile event only when the cache misses.
    """

    announced = False
    outermost: object = None

    def on_start(self, started: event.Event) -> None:
        function = started.data["dispatcher"].py_func
        if not str(function.__module__).startswith("bnrepro."):
            return
        _load_numba_without_scipy()
        if gc.isenabled():
            self.outermost = started.data["dispatcher"]
            gc.disable()
        if not self.announced:
            self.announced = True
            kept = _cache_for(Path(function.__code__.co_filename).parent)
            again = "This happens once" if kept else "Set BNREPRO_CACHE to a writable folder to keep them"
            log.info("Compiling the fused engine's kernels for this CPU. %s.", again)

    def on_end(self, ended: event.Event) -> None:
        if ended.data["dispatcher"] is self.outermost:
            self.outermost = None
            gc.enable()


event.register("numba:compile", _WhileCompiling())
