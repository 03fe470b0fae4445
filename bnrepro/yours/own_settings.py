"""Check the settings and the seed that a user gives to `track`."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from bnrepro.errors import BadInput

# Every run, or every Inception run, has these keys with a meaning of ours.
_TAKEN_KEYS = ("command", "data", "fingerprint", "name", "numerics_version", "preset", "status", "variant")


def recorded_training(settings: Mapping[str, Any] | None, seed: int | None) -> dict[str, Any]:
    """Return the `training` and the `seed` of a run's record. A seed may also stand among the settings."""
    training = None
    if settings is not None:
        if not isinstance(settings, Mapping):
            raise BadInput(f"settings must be a dict, and not a {type(settings).__name__}. Try vars() of it.")
        training = {}
        for key in sorted(settings, key=str):
            training[_checked_key(key)] = _plain_value(key, settings[key])
        listed_seed = training.pop("seed", seed)
        if seed is not None and listed_seed != seed:
            raise BadInput(f"The seed is {seed}, but settings has {listed_seed}. Keep one.")
        seed = listed_seed
    return {"training": training, "seed": 0 if seed is None else _plain_value("seed", seed)}


def _checked_key(key: object) -> str:
    name = str(key).replace("-", "_")
    if name in _TAKEN_KEYS:
        raise BadInput(f"settings cannot have the key '{name}', which bnrepro uses. Rename it, as to 'my_{name}'.")
    return name


def _plain_value(key: str, value: Any) -> Any:
    """Return the value as a number, a bool or text. Other objects are refused, since their text may vary by run."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, bool | int | float | str):
        return value
    if value is None:
        return "none"
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return ",".join(str(_plain_value(key, item)) for item in value)
    raise BadInput(f"settings takes numbers, text and lists of them, and {key} is a {type(value).__name__}.")
