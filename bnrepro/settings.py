"""What the settings of all experiments share: checking, comparing and naming."""

import hashlib
import re
import shlex
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.fields import FieldInfo

from bnrepro.errors import BadInput
from bnrepro.paper import VARIANT_TITLES
from bnrepro.text import suggest

Seed = Annotated[int, Field(ge=0, lt=2**32, description="Decides the initial weights and the batches.")]
Steps = Annotated[int, Field(gt=0, le=10**9, description="Updates to train for. A larger number continues a run.")]
EvalEvery = Annotated[int, Field(gt=0, description="Steps between rows of metrics.csv.")]

T = TypeVar("T")

_LONGEST_NAME = 120
# --bn is the short way to say one of two norms. It is translated where users type or read it.
NORM_OF_BN = {False: "none", True: "batch"}


def dashed(key: str) -> str:
    return key.replace("_", "-")


def spell(value: object) -> str:
    """A value as it is typed in a flag or a sweep file."""
    if isinstance(value, bool):
        return str(value).lower()
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)


def is_other_norm(norm: object) -> bool:
    """Whether it takes --norm to say it."""
    return norm not in NORM_OF_BN.values()


def as_typed(values: Mapping[str, Any]) -> dict[str, Any]:
    """With `bn` in the place of a norm that it can say."""
    return dict(
        ("bn", value == "batch") if key == "norm" and not is_other_norm(value) else (key, value)
        for key, value in values.items()
    )


def spell_all(values: Mapping[str, object]) -> str:
    return " ".join(f"{dashed(key)}={spell(value)}" for key, value in as_typed(values).items())


def spell_flags(values: Mapping[str, object]) -> list[str]:
    """Quoted for a shell. A value of None is left out."""
    return [
        f"--{'' if value else 'no-'}{dashed(key)}"
        if isinstance(value, bool)
        else f"--{dashed(key)} {shlex.quote(spell(value))}"
        for key, value in as_typed(values).items()
        if value is not None
    ]


def named(what: str, name: str, known: Mapping[str, T]) -> T:
    if name not in known:
        raise BadInput(f"There is no {what} '{name}'. {suggest(name, known)}")
    return known[name]


def explain(error: ValidationError) -> str:
    problems = []
    for problem in error.errors():
        reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        key = dashed(".".join(map(str, problem["loc"])))
        if problem["type"] == "missing":
            problems.append(f"{key} is missing")
        else:
            problems.append(f"{key} is {problem['input']!r:.60}, but {reason}" if key else reason)
    return "; ".join(problems)


class Checked(BaseModel):
    """Frozen values, strictly typed so that `true` never passes for 1."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def user_fields(cls) -> dict[str, FieldInfo]:
        """What users can give, as flags, keywords or the keys of a sweep."""
        return dict(cls.model_fields)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Like the constructor, but takes dashed keys too, and refuses with a message for users."""
        given = {key.replace("-", "_"): value for key, value in values.items()}
        for key in given:
            if key not in cls.model_fields and key not in cls.user_fields():
                hint = suggest(dashed(key), map(dashed, cls.user_fields()))
                raise BadInput(f"There is no setting '{dashed(key)}'. {hint}")
        try:
            return cls(**given)
        except ValidationError as error:
            raise BadInput(f"{explain(error)}.") from None


class Settings(Checked):
    """Everything that decides what a run computes."""

    command: ClassVar[str]
    # Raise it when a seed comes to compute something else, beyond rounding.
    numerics_version: ClassVar[int]
    # The settings that choose among the paper's networks; the rest have defaults that follow from them.
    variant_keys: ClassVar[tuple[str, ...]]
    # Settings that change what is logged, or how it is computed. Runs that differ only in these are one experiment.
    incidental_keys: ClassVar[tuple[str, ...]] = ()
    # Of the data that a run has unless told otherwise, if that is always the same.
    default_fingerprint: ClassVar[str | None] = None

    steps: Steps
    seed: Seed
    eval_every: EvalEvery

    @property
    def variant_name(self) -> str:
        raise NotImplementedError

    @property
    def base_name(self) -> str:
        raise NotImplementedError

    def base_command(self) -> str:
        raise NotImplementedError

    @property
    def title(self) -> str:
        """The variant, for a legend."""
        return VARIANT_TITLES[self.variant_name]

    @property
    def step_size(self) -> float:
        """What one update counts for, on an axis of steps."""
        return 1

    @property
    def is_light(self) -> bool:
        """Whether one core suits it, so that a sweep can train one on each."""
        return True

    @property
    def relative_cost(self) -> float:
        """Of a step, roughly, against one at the defaults. For forecasts alone."""
        return 1

    @property
    def preset_name(self) -> str:
        return ""

    def has_preset(self, name: str) -> bool:
        return name == self.preset_name

    def keys_that_follow(self, varied: Collection[str]) -> list[str]:
        """The settings whose values merely follow from those that an experiment varies."""
        return []

    def describe_data(self, name: str, classes: int) -> str:
        return name

    @classmethod
    def from_user(cls, values: Mapping[str, Any]) -> Self:
        """`parse`, for a run that is about to be trained."""
        return cls.parse(values)

    def replace(self, **changes: Any) -> Self:
        return self.parse(self.model_dump() | changes)

    def listed(self) -> dict[str, Any]:
        """The values as files and tables show them."""
        return self.model_dump()

    def defaults(self) -> dict[str, Any]:
        """Those of this variant, at this seed."""
        return type(self)(**self.model_dump(include={*self.variant_keys, "seed"})).model_dump()

    def changes(self, defaults: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The settings that differ from the defaults. Any that are given here take the place of today's."""
        values, defaults = self.model_dump(), {**self.defaults(), **(defaults or {})}
        return {key: value for key, value in values.items() if value != defaults[key]}

    def folder_name(self, data_tag: str = "", defaults: Mapping[str, Any] | None = None, base_name: str = "") -> str:
        """Readable, and different for different settings. It leaves out `steps`, so that a run can grow.

        With other `defaults` or another `base_name`, it is the name that a release with those gave.
        """
        changes = as_typed(self.changes(defaults))
        changed = [f"{dashed(key)}-{spell(value)}" for key, value in changes.items() if key != "steps"]
        name = "_".join([base_name or self.base_name, *changed]).replace(":", "-")  # Windows allows no colon
        safe = "-".join(re.findall(r"[\w.+-]+", name))  # a layer's arguments may hold any character
        if safe != name or len(name) > _LONGEST_NAME:
            name = f"{safe[: _LONGEST_NAME - 13]}~{hashlib.sha256(name.encode()).hexdigest()[:12]}"
        return "_".join([name, *([f"data-{data_tag}"] if data_tag else []), f"seed-{self.seed}"])

    def data_tag(self, fingerprint: str) -> str:
        """What a folder's name says of the data."""
        return "" if fingerprint == self.default_fingerprint else fingerprint[:6]

    def run_name(self, fingerprint: str) -> str:
        """The folder's name for a run on that data."""
        return self.folder_name(self.data_tag(fingerprint))

    def command_line(self, data: Path | str | None = None, **more: object) -> str:
        """The command that trains this run, ready for a shell. `more` holds flags that are not settings."""
        program = "bnrepro"
        flags = self.changes() | ({"seed": self.seed} if self.seed else {}) | {"data": data} | more
        if processes := flags.pop("processes", None):
            program = f"torchrun --nproc-per-node {processes} -m bnrepro"
        return " ".join([program, self.base_command(), *spell_flags(flags)])
