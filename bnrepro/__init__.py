"""A reproduction of Batch Normalization (Ioffe and Szegedy, 2015). __init__.pyi lists its names."""

import lazy_loader

__version__ = "0.4.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
