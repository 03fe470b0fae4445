"""How the library refuses, and how it names the layers that it could not treat in full."""

import warnings
from collections import defaultdict

from torch import nn

from bnrepro.errors import BadInput


class BadArgument(BadInput, ValueError):
    """A model, a batch or a function that cannot be used."""


class BatchNormWarning(UserWarning):
    """Part of a model, or of its data, was left out."""


class Notices:
    """Gathers what one call has to say, for a single warning."""

    def __init__(self, model: nn.Module) -> None:
        self._names = {layer: name or "the model itself" for name, layer in model.named_modules()}
        self._layers: dict[str, list[str]] = defaultdict(list)
        self._sentences: list[str] = []

    def about(self, layer: nn.Module, what_and_why: str) -> None:
        """Note something about one layer. Layers with the same note share a line."""
        self._layers[what_and_why].append(self._names[layer])

    def add(self, sentence: str) -> None:
        """Note something about the model or the data as a whole."""
        self._sentences.append(sentence)

    def lines(self) -> list[str]:
        """Return the general notes, and then those about layers."""
        about_layers = [f"{what}: {', '.join(names)}." for what, names in self._layers.items()]
        return self._sentences + about_layers

    def warn(self) -> None:
        """Warn of all that was noted. Call it from the public function, so that it points at the user's line."""
        if lines := self.lines():
            warnings.warn("\n".join(lines), BatchNormWarning, stacklevel=3)
