"""What the fused engines are written in: a vector type for Numba, and a cached `kernel` decorator."""

from functools import cache


@cache
def why_kernels_fail() -> str | None:
    """None if they can be compiled here. They rest on Numba's internals, so only compiling one shows it."""
    try:
        from bnrepro.models.simd.probe import try_a_kernel

        try_a_kernel()
    except Exception as error:  # another version of Numba can raise anything
        return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return None
