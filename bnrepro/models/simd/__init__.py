"""What the fused engines are written in: a vector type for Numba, and a cached `kernel` decorator."""

from functools import cache


@cache
def why_kernels_fail() -> str | None:
    """Return the reason that kernels cannot be compiled here, or None if they can.

    They rest on Numba's internals, so only compiling one shows it.
    """
    try:
        from bnrepro.models.simd.probe import try_a_kernel

        try_a_kernel()
    except Exception as error:  # another version of Numba can raise anything
        first_line, _, _ = str(error).strip().partition("\n")
        reason = first_line.rstrip(".")
        return reason if reason else type(error).__name__
    return None
