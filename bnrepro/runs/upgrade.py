"""What earlier releases wrote, and how their folders are read today.

`upgraded` brings a JSON file up to date as it is read. The rest cannot be mended in that way, so other files ask the
functions here, and know no release themselves:

- 0.1 wrote no checksum into its checkpoints, and no timing.csv or quantiles.csv.
- 0.2 and 0.3 had other defaults, and so gave a run's folder another name.
- 0.2 had another target in Figures 2 and 3.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from bnrepro.settings import Settings, is_other_norm

# The releases whose Inception had other defaults than today's, from the newest, and settings that tell them apart.
FORMER_RELEASES = ("0.3", "0.2")
TELLING_SETTINGS = ("side_tower", "warmup")

# Whose defaults a run can start from.
TODAY = "today"
_OTHER_PRESETS = "other presets"  # of MNIST, among them its former default
DEFAULTS_BY_PREFERENCE = (TODAY, *FORMER_RELEASES, _OTHER_PRESETS)

_NETWORK_UNTIL_0_3 = {"side_tower": False, "lrn_alpha": 1e-4, "pixel_unit": 63.75}
_MNIST_UNTIL_0_2 = {"lr": 0.1, "init_std": 0.1, "percentiles": "test"}
_RATES_OF_0_2 = {"bn-x5": 0.0075, "bn-x30": 0.045, "bn-x5-sigmoid": 0.0075, "inception-x5": 0.0075}
_STEPS_OF_0_2 = {"inception": 30_000, "bn-baseline": 15_000}
_LOGS_ADDED_IN_0_2 = ("timing.csv", "quantiles.csv")


def upgraded(content: Any) -> Any:
    """Return the content of one of our JSON files, as this release would have written it."""
    with suppress(AttributeError, KeyError, TypeError):  # reading goes on, and names what is wrong with the file
        _upgrade_data(content["data"])
        if "command" in content and "runs" in content:  # a sweep
            for run in content["runs"]:
                _upgrade_settings(run, content["command"])
        elif "command" in content:  # a run
            _upgrade_settings(content, content["command"])
            _upgrade_timings(content)
        elif "experiment" in content:  # a result, such as an ensemble's
            for member in content.get("members", []):
                _upgrade_settings(member, "imagenet-variant")
        else:
            _upgrade_race(content)
    return content


def _upgrade_data(data: dict[str, Any] | list[dict[str, Any]]) -> None:
    """Say of each data set whether it is Imagenette. 0.2 did not look at the classes, so only the name can tell."""
    records = data if isinstance(data, list) else [data]
    for record in records:
        record.setdefault("is_imagenette", "imagenette" in record["name"].lower() and record["classes"] == 10)


def _upgrade_settings(run: dict[str, Any], command: str) -> None:
    """Give each setting that a run lacks the value that its release used."""
    stored = run["settings"]
    if "bn" in stored and not is_other_norm(stored.get("norm", "none")):  # between none and batch, bn decided
        stored.pop("norm", None)
    if command == "train-mnist":
        run["settings"] = {"preset": "plain"} | stored
    else:
        run["settings"] = former_defaults(stored, FORMER_RELEASES[-1]) | stored


def _upgrade_timings(run: dict[str, Any]) -> None:
    """Take a run's whole time as its time of training, where that is missing. 0.1 did not count the two apart."""
    timings = run["timings"]
    if "training_seconds" in timings:
        # Later releases set it at every checkpoint. It stayed null if they took up a 0.1 run, and stopped before one.
        has_checkpoint = run["steps_done"] > 0 and run["status"] != "diverged" and run["command"] != "track"
        is_missing = has_checkpoint and timings["training_seconds"] is None
    else:
        is_missing = True
    if is_missing:
        timings["training_seconds"] = timings["seconds"]


def _upgrade_race(race: dict[str, Any]) -> None:
    """Give a race from 0.2 the rules that it was run by."""
    if "stopping" not in race:
        race["precision"] = "auto"
        race["stopping"] = "at-the-budget"
        race["settings"].setdefault("warmup", 0)


def predates_checksums(checkpoint_metadata: Mapping[str, Any]) -> bool:
    """Return whether a checkpoint is from 0.1, which stored no checksum. It must then be taken as it is."""
    return checkpoint_metadata.get("checksum") is None


def may_start_late(log_name: str) -> bool:
    """Return whether this log may lack its first rows. In a run from 0.1, it starts where the run was continued."""
    return log_name in _LOGS_ADDED_IN_0_2


def aimed_at_inceptions_best(release: str | None) -> bool:
    """Return whether that release took Inception's own best accuracy as the target of Figures 2 and 3."""
    return release == "0.2"


def former_defaults(values: Mapping[str, Any], release: str) -> dict[str, Any]:
    """Return the defaults that a release gave this Inception variant, where not today's. Other runs have none."""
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


def nearest_defaults(settings: Settings, values: Mapping[str, Any]) -> list[str]:
    """Return those of DEFAULTS_BY_PREFERENCE that the settings change least. `values` are the settings by name."""
    if settings.preset_name in ("plain", "tuned"):
        return [_OTHER_PRESETS]
    if not former_defaults(values, FORMER_RELEASES[0]):
        return [TODAY]
    changes = {TODAY: len(settings.changes())}
    for release in FORMER_RELEASES:
        changes[release] = len(settings.changes(former_defaults(values, release)))
    fewest = min(changes.values())
    return [name for name, count in changes.items() if count == fewest]


def describe_former_defaults(values: Mapping[str, Any], release: str) -> str:
    """Return the words by which a caption says that an Inception has that release's defaults."""
    if values["side_tower"]:
        return f"the defaults of bnrepro {release}"
    return f"no side tower, the defaults of bnrepro {release}"


def is_derived_name(name: str, settings: Settings, fingerprint: str) -> bool:
    """Return whether this release, or an earlier one, derives that name for the run's folder, but for any tag."""
    derived_names = [settings.run_name(fingerprint), *_former_names(settings, fingerprint)]
    # Releases have listed the same settings in different orders.
    parts = sorted(name.split("_"))
    return any(parts == sorted(derived.split("_")) for derived in derived_names)


def _former_names(settings: Settings, fingerprint: str) -> list[str]:
    """Return the names that earlier releases derived for a run's folder. A name lists what is not at its default."""
    data_tag = settings.data_tag(fingerprint)
    if settings.command == "train-mnist":
        base_name = f"mnist-{settings.variant_name}"
        at_the_optimizers_rate = _MNIST_UNTIL_0_2 | {"lr": settings.defaults()["lr"]}
        return [
            settings.folder_name(data_tag, _MNIST_UNTIL_0_2, base_name),
            settings.folder_name(data_tag, at_the_optimizers_rate, base_name),
        ]
    values = settings.model_dump()
    return [settings.folder_name(data_tag, former_defaults(values, release)) for release in FORMER_RELEASES]


def settings_not_in_former_tags(command: str) -> list[str]:
    """Return the settings added since 0.3. They were no part of the tag by which it told two folders apart."""
    if command == "imagenet-variant":
        return [*_NETWORK_UNTIL_0_3, "staleness"]
    if command == "train-mnist":
        return ["init", "weight_decay"]
    return []
