"""What folders from earlier releases need. No other file knows of one.

A run from 0.1 also lacks its checkpoint's checksum, timing.csv and quantiles.csv, which every reader does without.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from bnrepro.settings import is_other_norm

FORMER_DEFAULTS = "the defaults of bnrepro 0.2"

_FORMER_RATES = {"bn-x5": 0.0075, "bn-x30": 0.045, "bn-x5-sigmoid": 0.0075, "inception-x5": 0.0075}
_FORMER_STEPS = {"inception": 30_000, "bn-baseline": 15_000}


def former_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults that 0.2 gave this Inception variant, where they are not today's."""
    if "variant" not in values or values.get("preset", "small") != "small":
        return {}
    variant = str(values["variant"])
    lr, steps = _FORMER_RATES.get(variant, 0.0015), _FORMER_STEPS.get(variant, 5_000)
    return {"lr": lr, "init": "xavier", "warmup": 0, "steps": steps, "eval_every": 500}


def upgraded(content: Any) -> Any:
    """The content of one of our JSON files, as this release would have written it."""
    with suppress(AttributeError, KeyError, TypeError):  # reading goes on, and names what is wrong with the file
        for data in content["data"] if isinstance(content["data"], list) else [content["data"]]:
            # 0.2 did not look at the classes, so only the name can tell.
            data.setdefault("is_imagenette", "imagenette" in data["name"].lower() and data["classes"] == 10)
        if "command" in content:  # a run, or a sweep
            for run in content.get("runs", [content]):
                _upgrade_settings(run, content["command"])
        elif "experiment" in content:
            for member in content.get("members", []):
                _upgrade_settings(member, "imagenet-variant")
        elif "stopping" not in content:  # a race
            content |= {"precision": "auto", "stopping": "at-the-budget"}
            content["settings"].setdefault("warmup", 0)
    return content


def _upgrade_settings(run: dict[str, Any], command: str) -> None:
    """A setting that a run lacks takes the value that its release used."""
    stored = run["settings"]
    if "bn" in stored and not is_other_norm(stored.get("norm", "none")):  # between none and batch, bn decided
        stored.pop("norm", None)
    run["settings"] = ({"preset": "plain"} if command == "train-mnist" else former_defaults(stored)) | stored
