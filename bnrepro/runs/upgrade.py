"""What folders from earlier releases need. No other file knows of one."""

from collections.abc import Mapping
from typing import Any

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


def stored_settings(command: str, stored: Mapping[str, Any]) -> dict[str, Any]:
    """A setting that a folder lacks takes the value that its release used."""
    return {**({"preset": "plain"} if command == "train-mnist" else former_defaults(stored)), **stored}


def stored_data(content: Any) -> Any:
    """0.2 did not look at the classes, so only the name can tell."""
    if not isinstance(content, dict):
        return content
    return {
        "is_imagenette": "imagenette" in str(content.get("name")).lower() and content.get("classes") == 10
    } | content


def stored_race(content: Any) -> Any:
    if not isinstance(content, dict) or "stopping" in content or not isinstance(content.get("settings"), dict):
        return content
    return content | {"precision": "auto", "stopping": "at-the-budget", "settings": {"warmup": 0} | content["settings"]}
