"""A reproduction of Batch Normalization (Ioffe and Szegedy, 2015). Each name is imported when it is first used."""

from typing import TYPE_CHECKING

from bnrepro.lazy import exports

if TYPE_CHECKING:
    from bnrepro import batchnorm
    from bnrepro.analysis.compare import compare
    from bnrepro.api.checking import check_layer
    from bnrepro.api.reading import load_runs, plot, verify
    from bnrepro.api.training import train_inception, train_lstm, train_mnist
    from bnrepro.data.digits.loading import load_digits
    from bnrepro.errors import BadInput, BnreproError
    from bnrepro.yours.diagnosis import diagnose
    from bnrepro.yours.tracker import track

__version__ = "0.3.0"
__all__ = [
    "BadInput",
    "BnreproError",
    "batchnorm",
    "check_layer",
    "compare",
    "diagnose",
    "load_digits",
    "load_runs",
    "plot",
    "track",
    "train_inception",
    "train_lstm",
    "train_mnist",
    "verify",
]
__getattr__ = exports(
    __name__,
    batchnorm="bnrepro.batchnorm",
    check_layer="bnrepro.api.checking",
    compare="bnrepro.analysis.compare",
    diagnose="bnrepro.yours.diagnosis",
    load_digits="bnrepro.data.digits.loading",
    track="bnrepro.yours.tracker",
    **dict.fromkeys(["BadInput", "BnreproError"], "bnrepro.errors"),
    **dict.fromkeys(["load_runs", "plot", "verify"], "bnrepro.api.reading"),
    **dict.fromkeys(["train_inception", "train_lstm", "train_mnist"], "bnrepro.api.training"),
)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
