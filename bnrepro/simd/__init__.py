"""What the fused engines are written in: a vector type for Numba, and a cached `kernel` decorator."""
