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
_NAME_DIGEST_LENGTH = 12
# --bn is the short way to say one of two norms. It is translated where users type or read it.
NORM_OF_BN = {False: "none", True: "batch"}


def dashed(key: str) -> str:
    """Return a setting's key as users type it: `init-std` for `init_std`."""
    return key.replace("_", "-")


def spell(value: object) -> str:
    """Return a value as it is typed in a flag or a sweep file."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return str(value)


def is_other_norm(norm: object) -> bool:
    """Return whether this norm needs --norm, because neither --bn nor --no-bn says it."""
    return norm not in NORM_OF_BN.values()


def as_typed(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values as users type them, with `bn` in the place of a norm that it can say."""
    typed: dict[str, Any] = {}
    for key, value in values.items():
        if key == "norm" and not is_other_norm(value):
            typed["bn"] = value == "batch"
        else:
            typed[key] = value
    return typed


def spell_all(values: Mapping[str, object]) -> str:
    """Return the values as one line of text, such as `bn=true init-std=0.1`."""
    return " ".join(f"{dashed(key)}={spell(value)}" for key, value in as_typed(values).items())


def spell_flags(values: Mapping[str, object]) -> list[str]:
    """Return a flag for each value that is not None, quoted for a shell."""
    flags = []
    for key, value in as_typed(values).items():
        if value is True:
            flags.append(f"--{dashed(key)}")
        elif value is False:
            flags.append(f"--no-{dashed(key)}")
        elif value is not None:
            flags.append(f"--{dashed(key)} {shlex.quote(spell(value))}")
    return flags


def look_up(what: str, name: str, known: Mapping[str, T]) -> T:
    """Return `known[name]`, or refuse the name and suggest another. `what` is the kind of thing, such as "figure"."""
    if name not in known:
        raise BadInput(f"There is no {what} '{name}'. {suggest(name, known)}")
    return known[name]


def describe_validation_error(error: ValidationError) -> str:
    """Return the problems that pydantic found, as one line for users."""
    problems = []
    for problem in error.errors():
        reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        key = dashed(".".join(map(str, problem["loc"])))
        if problem["type"] == "missing":
            problems.append(f"{key} is missing")
        elif key:
            problems.append(f"{key} is {problem['input']!r:.60}, but {reason}")
        else:  # it concerns several settings together
            problems.append(reason)
    return "; ".join(problems)


def _safe_folder_name(name: str) -> str:
    """Return a name that is short enough for a folder, and valid on every system.

    One that had to lose characters ends in a digest of the whole, so that different names stay different.
    """
    name = name.replace(":", "-")  # Windows allows no colon
    safe = "-".join(re.findall(r"[\w.+-]+", name))  # a layer's arguments may hold any character
    if safe == name and len(name) <= _LONGEST_NAME:
        return name
    ending = "~" + hashlib.sha256(name.encode()).hexdigest()[:_NAME_DIGEST_LENGTH]
    return safe[: _LONGEST_NAME - len(ending)] + ending


class Checked(BaseModel):
    """Frozen values, strictly typed so that `true` never passes for 1."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def user_fields(cls) -> dict[str, FieldInfo]:
        """Return the fields that users can give, as flags, keywords or the keys of a sweep."""
        return dict(cls.model_fields)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Build an instance from values whose keys may be dashed. Refuse bad ones with a message for users."""
        given = {key.replace("-", "_"): value for key, value in values.items()}
        for key in given:
            if key not in cls.model_fields and key not in cls.user_fields():
                hint = suggest(dashed(key), map(dashed, cls.user_fields()))
                raise BadInput(f"There is no setting '{dashed(key)}'. {hint}")
        try:
            return cls(**given)
        except ValidationError as error:
            raise BadInput(f"{describe_validation_error(error)}.") from None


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
        """The id of the network that is trained, such as `bn-x5`."""
        raise NotImplementedError

    @property
    def base_name(self) -> str:
        """The start of the folder's name, before any changed settings."""
        raise NotImplementedError

    def base_command(self) -> str:
        """Return the subcommand and the arguments that choose this variant, at its defaults."""
        raise NotImplementedError

    @property
    def title(self) -> str:
        """The variant's name in a legend."""
        return VARIANT_TITLES[self.variant_name]

    @property
    def step_size(self) -> float:
        """What one update counts for, on an axis of steps."""
        return 1

    @property
    def is_light(self) -> bool:
        """Whether one core suits this run, so that a sweep can train one on each core."""
        return True

    @property
    def relative_cost(self) -> float:
        """Roughly what a step costs, against one at the defaults. Only forecasts use it."""
        return 1

    @property
    def preset_name(self) -> str:
        """The preset that filled in the values, or "" for a model that has no presets."""
        return ""

    def has_preset(self, name: str) -> bool:
        """Return whether this run counts as one of the named preset."""
        return name == self.preset_name

    def keys_that_follow(self, varied: Collection[str]) -> list[str]:
        """Return the settings whose values merely follow from those that an experiment varies."""
        return []

    def describe_data(self, name: str, classes: int) -> str:
        """Return the words for this run's data in a caption."""
        return name

    @classmethod
    def from_user(cls, values: Mapping[str, Any]) -> Self:
        """Parse the settings of a run that is about to be trained."""
        return cls.parse(values)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with these changes, checked anew."""
        return self.parse(self.model_dump() | changes)

    def facts(self) -> dict[str, Any]:
        """Return the values that tell this run's training from another's."""
        return self.model_dump()

    def listed(self) -> dict[str, Any]:
        """Return the values as files and tables show them."""
        return self.model_dump()

    def defaults(self) -> dict[str, Any]:
        """Return the default values of this variant, at this seed."""
        variant_and_seed = self.model_dump(include={*self.variant_keys, "seed"})
        return type(self)(**variant_and_seed).model_dump()

    def changes(self, defaults: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Return the settings that differ from the defaults. Any `defaults` given take the place of today's."""
        usual = self.defaults()
        if defaults:
            usual = {**usual, **defaults}
        return {key: value for key, value in self.model_dump().items() if value != usual[key]}

    def folder_name(self, data_tag: str = "", defaults: Mapping[str, Any] | None = None, base_name: str = "") -> str:
        """Return a readable name that differs for different settings. It leaves out `steps`, so that a run can grow.

        With other `defaults` or another `base_name`, it is the name that a release with those gave.
        """
        parts = [base_name or self.base_name]
        for key, value in as_typed(self.changes(defaults)).items():
            if key != "steps":
                parts.append(f"{dashed(key)}-{spell(value)}")
        name = _safe_folder_name("_".join(parts))
        if data_tag:
            name += f"_data-{data_tag}"
        return f"{name}_seed-{self.seed}"

    def data_tag(self, fingerprint: str) -> str:
        """Return what a folder's name says of the data, which is nothing for the usual data."""
        return "" if fingerprint == self.default_fingerprint else fingerprint[:6]

    def run_name(self, fingerprint: str) -> str:
        """Return the folder's name for a run on the data with this fingerprint."""
        return self.folder_name(self.data_tag(fingerprint))

    def command_line(self, data: Path | str | None = None, **more: object) -> str:
        """Return the command that trains this run, ready for a shell. `more` holds flags that are not settings."""
        flags = self.changes()
        if self.seed:
            flags["seed"] = self.seed
        flags["data"] = data
        flags.update(more)
        processes = flags.pop("processes", None)
        program = f"torchrun --nproc-per-node {processes} -m bnrepro" if processes else "bnrepro"
        return " ".join([program, self.base_command(), *spell_flags(flags)])
