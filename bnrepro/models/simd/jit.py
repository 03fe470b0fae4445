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

import llvmlite.binding
import numba
import numpy as np
from filelock import FileLock
from numba.core import event
from numba.core.codegen import get_host_cpu_features

from bnrepro.machine import cache_folder
from bnrepro.models.simd.pipeline import Pipeline

log = logging.getLogger(__name__)

_CONFIG: Any = numba.config
CPU = _CONFIG.CPU_NAME or llvmlite.binding.get_host_cpu_name()
FEATURES = get_host_cpu_features() if _CONFIG.CPU_FEATURES is None else _CONFIG.CPU_FEATURES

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
    """A folder named after the CPU, Numba and all the source that a kernel may inline.

    Numba itself watches one file only. And machines that share a home folder must not load each other's code.
    """
    sources = sorted([*package.glob("*.py"), *Path(__file__).parent.glob("*.py")])
    described = f"{FEATURES} {numba.__version__}".encode() + b"".join(path.read_bytes() for path in sources)
    name = f"{CPU}-{hashlib.sha256(described).hexdigest()[:16]}"
    folder = Path(os.environ.get("NUMBA_CACHE_DIR") or cache_folder() / "kernels") / name
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else None


def kernel(function: Callable[..., Any]) -> Any:
    """A compiled function that Python calls. It is cached on disk where the cache folder is writable."""
    compiled = numba.njit(**_OPTIONS)(function)
    if folder := _cache_for(Path(function.__code__.co_filename).parent):
        users_folder, _CONFIG.CACHE_DIR = _CONFIG.CACHE_DIR, str(folder)
        compiled.enable_caching()
        _CONFIG.CACHE_DIR = users_folder
        _load_or_compile_again(compiled._cache)
        _save_in_turn(compiled._cache, folder)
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


def _save_in_turn(kept: Any, folder: Path) -> None:
    """Numba's index has no lock, so two processes could give one file name to two different kernels."""
    save = kept.save_overload

    def save_if_possible(*arguments: Any) -> None:
        with suppress(OSError), FileLock(folder / ".lock", timeout=5):  # a timeout is an OSError too
            save(*arguments)

    kept.save_overload = save_if_possible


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
