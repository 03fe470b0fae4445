"""What folders from earlier releases need. No other file knows of one.

A run from 0.1 also lacks its checkpoint's checksum, timing.csv and quantiles.csv, which every reader does without.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from bnrepro.settings import Settings, is_other_norm

# The releases whose Inception had other defaults than today's, from the newest, and settings that tell them apart.
FORMER_RELEASES = ("0.3", "0.2")
TELLING_SETTINGS = ("side_tower", "warmup")

_NETWORK_UNTIL_0_3 = {"side_tower": False, "lrn_alpha": 1e-4, "pixel_unit": 63.75}
_MNIST_UNTIL_0_2 = {"lr": 0.1, "init_std": 0.1, "percentiles": "test"}
_RATES_OF_0_2 = {"bn-x5": 0.0075, "bn-x30": 0.045, "bn-x5-sigmoid": 0.0075, "inception-x5": 0.0075}
_STEPS_OF_0_2 = {"inception": 30_000, "bn-baseline": 15_000}


def former_defaults(values: Mapping[str, Any], release: str) -> dict[str, Any]:
    """The defaults that a release gave this Inception variant, where they are not today's. Other runs have none."""
    if "variant" not in values:
        return {}
    if release == "0.3" or values.get("preset", "small") != "small":
        return dict(_NETWORK_UNTIL_0_3)
    variant = str(values["variant"])
    return _NETWORK_UNTIL_0_3 | {
        "lr": _RATES_OF_0_2.get(variant, 0.0015),
        "init": "xavier",
        "warmup": 0,
        "steps": _STEPS_OF_0_2.get(variant, 5_000),
        "eval_every": 500,
    }


def former_names(settings: Settings, fingerprint: str) -> list[str]:
    """The names that earlier releases derived for this run's folder. A name lists what differs from the defaults."""
    data_tag = settings.data_tag(fingerprint)
    if settings.command == "train-mnist":
        base_name = f"mnist-{settings.variant_name}"
        at_the_optimizers_rate = _MNIST_UNTIL_0_2 | {"lr": settings.defaults()["lr"]}
        return [
            settings.folder_name(data_tag, defaults, base_name)
            for defaults in (_MNIST_UNTIL_0_2, at_the_optimizers_rate)
        ]
    values = settings.model_dump()
    return [settings.folder_name(data_tag, former_defaults(values, release)) for release in FORMER_RELEASES]


def settings_added_since_0_3(command: str) -> list[str]:
    """They were no part of the digest with which 0.3 told two folders of one name apart."""
    return [*_NETWORK_UNTIL_0_3, "staleness"] if command == "imagenet-variant" else []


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
    oldest = {"preset": "plain"} if command == "train-mnist" else former_defaults(stored, FORMER_RELEASES[-1])
    run["settings"] = oldest | stored
