"""The names that --norm takes, and the constants that both engines' norms share."""

import ast
import math
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple, Self

from pydantic import AfterValidator, Field

from bnrepro.text import suggest

# BN's constants, which are torch's.
EPS = 1e-5
MOMENTUM = 0.1

LARGEST_GHOST_BATCH = 16

# Batch Renorm's. Its bounds on r and d start as plain BN's, and relax to the largest.
RENORM_MOMENTUM = 0.01
LARGEST_R = 3
LARGEST_D = 5
# Its schedule, in updates. These are a tenth of that paper's.
PLAIN_UNTIL = 500
R_RELAXED_AT = 4000
D_RELAXED_AT = 2500


@dataclass(frozen=True)
class BuiltIn:
    """A built-in norm. Its layer is in layers.py, which needs torch and so is not imported here."""

    title: str
    uses_batch: bool = field(default=False, kw_only=True)


NORMS = {
    "none": BuiltIn("Without BN"),
    "batch": BuiltIn("With BN", uses_batch=True),
    "layer": BuiltIn("LayerNorm"),
    "group": BuiltIn("GroupNorm"),
    "renorm": BuiltIn("Batch Renorm", uses_batch=True),
    "ghost": BuiltIn("Ghost BN", uses_batch=True),
    "centre": BuiltIn("BN's mean only", uses_batch=True),
    "scale": BuiltIn("BN's scale only", uses_batch=True),
    "fixed": BuiltIn("Fixed statistics"),
}
NORM_TITLES = {name: norm.title for name, norm in NORMS.items()}


def count_ghost_batches(batch_size: int) -> int:
    """Return the number of slices that Ghost BN cuts a batch into."""
    return math.ceil(batch_size / LARGEST_GHOST_BATCH)


def renorm_limits(updates: Any) -> tuple[Any, Any]:
    """Return Batch Renorm's r_max and d_max after so many updates, which are an array or a tensor."""
    since_plain = updates - PLAIN_UNTIL
    r_relaxation = (since_plain / (R_RELAXED_AT - PLAIN_UNTIL)).clip(0, 1)
    d_relaxation = (since_plain / (D_RELAXED_AT - PLAIN_UNTIL)).clip(0, 1)
    return 1 + (LARGEST_R - 1) * r_relaxation, LARGEST_D * d_relaxation


class OwnLayer(NamedTuple):
    """The parts of `module:Name(alpha=2)`. Reading them imports nothing and executes nothing."""

    module: str
    name: str
    arguments: dict[str, str]  # the source of each keyword's literal

    @classmethod
    def parse(cls, text: str) -> Self:
        """Split the text into its parts, or raise a ValueError whose message can follow "norm is ..., but"."""
        path, bracket, after_bracket = text.partition("(")
        module, colon, name = path.strip().partition(":")
        identifiers = [*module.split("."), name]
        if not colon or not all(part.isidentifier() for part in identifiers):
            hint = "Leave out any folder and the .py." if colon else suggest(module, NORMS)
            raise ValueError(f"should be a normalization's name, or module:Name for your own. {hint.rstrip('.')}")
        arguments = _literal_keywords(bracket + after_bracket) if bracket else {}
        return cls(module, name, arguments)

    def keywords(self) -> dict[str, Any]:
        """Return the arguments as Python values."""
        return {key: ast.literal_eval(source) for key, source in self.arguments.items()}

    def __str__(self) -> str:
        """Return one spelling, whatever the spaces, quotes and order, so that the same layer finds the same run."""
        path = f"{self.module}:{self.name}"
        if not self.arguments:
            return path
        arguments = ", ".join(f"{key}={source}" for key, source in sorted(self.arguments.items()))
        return f"{path}({arguments})"


def _literal_keywords(brackets: str) -> dict[str, str]:
    """Return the source of each keyword's value in `(alpha=2, mode='a')`. Refuse any other kind of argument."""
    try:
        match ast.parse(f"layer{brackets}", mode="eval").body:
            case ast.Call(func=ast.Name(), args=[], keywords=keywords):
                arguments = {keyword.arg: ast.unparse(keyword.value) for keyword in keywords if keyword.arg}
                for source in arguments.values():
                    ast.literal_eval(source)  # raises unless it is a literal
                if len(arguments) == len(keywords):  # none was repeated, and none was a **mapping
                    return arguments
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):  # all that literal_eval documents
        pass
    raise ValueError("its arguments should be keywords with literal values, each given once, as in (alpha=2, mode='a')")


def _canonical_spelling(norm: str) -> str:
    if norm in NORMS:
        return norm
    return str(OwnLayer.parse(norm))


Norm = Annotated[
    str,
    AfterValidator(_canonical_spelling),
    Field(description=f"{', '.join(NORMS)}, or your own module:Name or 'module:Name(alpha=2)'. --bn is --norm batch."),
]
