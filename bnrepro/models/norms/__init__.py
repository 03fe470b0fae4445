"""The names that --norm takes."""

import ast
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple, Self

from pydantic import AfterValidator, Field

from bnrepro.text import suggest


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
}
NORM_TITLES = {name: norm.title for name, norm in NORMS.items()}


class OwnLayer(NamedTuple):
    """The parts of `module:Name(alpha=2)`. Reading them imports nothing and executes nothing."""

    module: str
    name: str
    arguments: dict[str, str]  # the source of each keyword's literal

    @classmethod
    def parse(cls, text: str) -> Self:
        path, bracket, rest = text.partition("(")
        module, colon, name = path.strip().partition(":")
        if not (colon and all(part.isidentifier() for part in (*module.split("."), name))):
            hint = "Leave out any folder and the .py." if colon else suggest(module, NORMS)
            raise ValueError(f"should be a normalization's name, or module:Name for your own. {hint.rstrip('.')}")
        return cls(module, name, _literal_keywords(bracket + rest) if bracket else {})

    def keywords(self) -> dict[str, Any]:
        return {key: ast.literal_eval(source) for key, source in self.arguments.items()}

    def __str__(self) -> str:
        """One spelling, whatever the spaces, the quotes and the order, so that the same layer finds the same run."""
        arguments = ", ".join(f"{key}={source}" for key, source in sorted(self.arguments.items()))
        return f"{self.module}:{self.name}" + (f"({arguments})" if arguments else "")


def _literal_keywords(brackets: str) -> dict[str, str]:
    try:
        match ast.parse(f"layer{brackets}", mode="eval").body:
            case ast.Call(func=ast.Name(), args=[], keywords=keywords):
                arguments = {each.arg: ast.unparse(each.value) for each in keywords if each.arg}
                for source in arguments.values():
                    ast.literal_eval(source)
                if len(arguments) == len(keywords):
                    return arguments
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):  # all that literal_eval documents
        pass
    raise ValueError("its arguments should be keywords with literal values, each given once, as in (alpha=2, mode='a')")


Norm = Annotated[
    str,
    AfterValidator(lambda name: name if name in NORMS else str(OwnLayer.parse(name))),
    Field(description=f"{', '.join(NORMS)}, or your own module:Name or 'module:Name(alpha=2)'. --bn is --norm batch."),
]
