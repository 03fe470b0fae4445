"""A reproduction of Batch Normalization (Ioffe and Szegedy, 2015)."""

__version__ = "0.1.0"
