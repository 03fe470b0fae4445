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
# What the kernels are compiled for: this machine, unless NUMBA_CPU_NAME or NUMBA_CPU_FEATURES say otherwise.
CPU = _CONFIG.CPU_NAME if _CONFIG.CPU_NAME else llvmlite.binding.get_host_cpu_name()
FEATURES = get_host_cpu_features() if _CONFIG.CPU_FEATURES is None else _CONFIG.CPU_FEATURES

_KERNEL_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",  # NaN and infinity keep their meaning, because divergence is a result
    "_nrt": False,  # kernels never allocate, so reference counting is pure overhead
    "no_cfunc_wrapper": True,
    "pipeline_class": Pipeline,
}
_SUBROUTINE_OPTIONS: dict[str, Any] = _KERNEL_OPTIONS | {"no_cpython_wrapper": True}

_FLOAT_BYTES = 4
_CACHE_LINE_BYTES = 64
_CACHE_LINE_FLOATS = _CACHE_LINE_BYTES // _FLOAT_BYTES


def _load_numba_without_scipy() -> None:
    """Import Numba's array functions while SciPy's BLAS is hidden.

    Looking for it takes a third of a second. Without it, only Numba's np.convolve is slower.
    """
    blas = "scipy.linalg.cython_blas"
    if blas in sys.modules:
        return
    sys.modules[blas] = None  # type: ignore[assignment]  # which makes importing it fail
    try:
        importlib.import_module("numba.np.arraymath")
    finally:
        del sys.modules[blas]


@cache
def _cache_for(package: Path) -> Path | None:
    """Return the folder that keeps a package's compiled kernels, or None if it is not writable.

    It is named after the CPU, Numba's version and all the source that a kernel may inline. Numba itself watches one
    file only, and machines that share a home folder must not load each other's code.
    """
    digest = hashlib.sha256(f"{FEATURES} {numba.__version__}".encode())
    for source in sorted([*package.glob("*.py"), *Path(__file__).parent.glob("*.py")]):
        digest.update(source.read_bytes())
    users_choice = os.environ.get("NUMBA_CACHE_DIR")
    parent = Path(users_choice) if users_choice else cache_folder() / "kernels"
    folder = parent / f"{CPU}-{digest.hexdigest()[:16]}"
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else None


def _package_of(function: Callable[..., Any]) -> Path:
    return Path(function.__code__.co_filename).parent


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls. It is cached on disk where the cache folder is writable."""
    compiled = numba.njit(**_KERNEL_OPTIONS)(function)
    folder = _cache_for(_package_of(function))
    if folder is not None:
        users_folder = _CONFIG.CACHE_DIR
        _CONFIG.CACHE_DIR = str(folder)
        compiled.enable_caching()
        _CONFIG.CACHE_DIR = users_folder
        _forget_damaged_files(compiled._cache)
        _save_under_a_lock(compiled._cache, folder)
    return compiled


def _forget_damaged_files(numba_cache: Any) -> None:
    """Make a kernel's cache treat a file that it cannot load as a miss, so that the kernel is compiled again.

    A full disk or a killed copy can leave a file cut off, and Numba would raise whatever pickle does. Its own
    `load_overload` also spends a quarter of a second on loading its library, which finished kernels never call.
    """

    def load_or_forget(*arguments: Any) -> Any:
        try:
            return numba_cache._load_overload(*arguments)
        except Exception:
            numba_cache.flush()
            return None

    numba_cache.load_overload = load_or_forget


def _save_under_a_lock(numba_cache: Any, folder: Path) -> None:
    """Make a kernel's cache lock its folder while it saves.

    Numba's index has no lock, so two processes could give one file name to two different kernels.
    """
    save = numba_cache.save_overload

    def save_if_possible(*arguments: Any) -> None:
        with suppress(OSError), FileLock(folder / ".lock", timeout=5):  # a timeout is an OSError too
            save(*arguments)

    numba_cache.save_overload = save_if_possible


def subroutine(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call."""
    return numba.njit(**_SUBROUTINE_OPTIONS)(function)


def inline(function: Callable[..., Any]) -> Any:
    """Compile a subroutine that is small enough to live in its caller's registers."""
    return numba.njit(forceinline=True, **_SUBROUTINE_OPTIONS)(function)


class _Arena(threading.local):
    """Cuts small arrays from large blocks, for which NumPy asks Linux for huge pages.

    A step sweeps through more small pages than the CPU can keep track of. No piece is given out twice.
    """

    BLOCK_FLOATS = 2**23
    free = np.zeros(0, np.float32)

    def take(self, size: int) -> np.ndarray:
        """Return `size` zeroed floats that start on a cache line."""
        padded_size = math.ceil(size / _CACHE_LINE_FLOATS) * _CACHE_LINE_FLOATS
        if len(self.free) < padded_size:
            block = np.zeros(max(padded_size, self.BLOCK_FLOATS) + _CACHE_LINE_FLOATS, np.float32)
            bytes_to_next_line = -block.ctypes.data % _CACHE_LINE_BYTES
            self.free = block[bytes_to_next_line // _FLOAT_BYTES :]
        taken = self.free[:size]
        self.free = self.free[padded_size:]
        return taken


_ARENA = _Arena()


def aligned_zeros(*shape: int) -> np.ndarray:
    """Return a float32 array that starts on a cache line, so that no vector straddles two. For buffers that last."""
    return _ARENA.take(math.prod(shape)).reshape(shape)


class _CompileListener(event.Listener):
    """Tells the user that kernels are being compiled, and holds off Python's garbage collector meanwhile.

    The collector would take a sixth of the time and find little. Numba raises this event only when the cache misses.
    """

    announced = False
    outermost: object = None  # the function whose compilation switched the collector off

    def on_start(self, started: event.Event) -> None:
        dispatcher = started.data["dispatcher"]
        function = dispatcher.py_func
        if not str(function.__module__).startswith("bnrepro."):
            return
        _load_numba_without_scipy()
        if gc.isenabled():
            self.outermost = dispatcher
            gc.disable()
        if not self.announced:
            self.announced = True
            is_cached = _cache_for(_package_of(function)) is not None
            advice = "This happens once" if is_cached else "Set BNREPRO_CACHE to a writable folder to keep them"
            log.info("Compiling the fused engine's kernels for this CPU. %s.", advice)

    def on_end(self, ended: event.Event) -> None:
        if ended.data["dispatcher"] is self.outermost:
            self.outermost = None
            gc.enable()


event.register("numba:compile", _CompileListener())
