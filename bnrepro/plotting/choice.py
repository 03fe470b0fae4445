"""Pick a figure's runs, describe them, and say how to make those that are missing."""

import logging
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from bnrepro.errors import BadInput
from bnrepro.files import relative
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.paper import VARIANT_TITLES
from bnrepro.runs.choosing import choose, families, group_of_each_variant, where_flags
from bnrepro.runs.descriptions import describe_data, presets_of
from bnrepro.runs.discovery import Found, no_runs
from bnrepro.runs.folder import DEFAULT_RUNS
from bnrepro.runs.groups import Group, group_runs
from bnrepro.runs.placing import RunsDirectory
from bnrepro.runs.run import Run
from bnrepro.runs.upgrade import TELLING_SETTINGS, former_defaults
from bnrepro.settings import Settings, spell_all
from bnrepro.text import first_few

log = logging.getLogger(__name__)

MNIST_PAIR = ("no-bn", "bn")
_PAPERS_FLOOR = 0.7  # of the accuracy axis of Figure 1(a)
# What a missing Inception variant must share with the runs beside it.
_SCALE_SETTINGS = ("steps", "eval_every", "batch_size", "width", "image_size", "holdout", "staleness", "side_tower")
_OPTIMIZERS = {"sgd": "SGD", "momentum": "SGD with momentum", "adagrad": "Adagrad", "adam": "Adam"}
_PRESETS = {
    "paper": "the paper preset (a fit to the paper's Figure 1)",
    "plain": "the plain preset",
    "tuned": "the tuned preset",
}


class NothingToDraw(BadInput):
    """The runs for a figure are missing. Without `commands`, `draw_from` adds those of the figure's needs."""

    def __init__(self, what: str, *commands: str) -> None:
        super().__init__(no_runs(what, *commands))
        self.what = what
        self.commands = commands


@dataclass(frozen=True)
class OneRun:
    """A figure's or a claim's need for a single run with these settings."""

    settings: Settings

    @property
    def id(self) -> Hashable:
        return "run", self.settings

    def remedy(self, found: Found) -> str:
        return command_for(self.settings, found)


DEFAULT_PAIR = [OneRun(MnistSettings(bn=bn)) for bn in (False, True)]


def logged_groups(runs: Iterable[Run]) -> list[Group]:
    """Group the runs that have logged something. One whose log has gaps is named, and left out."""
    usable = []
    for run in runs:
        if run.status == "damaged":
            run.warn_once(f"Left out: {run.damage}")
            continue
        if run.damage:
            run.warn_once(run.damage)
        if len(run.metrics) or run.diverged:
            usable.append(run)
    return group_runs(usable)


def runs_of(groups: Iterable[Group]) -> list[Run]:
    """Return the runs of all these groups, in one list."""
    runs: list[Run] = []
    for group in groups:
        runs += group.runs
    return runs


def logged_mnist(found: Found, having: Callable[[Run], object] = bool) -> list[Group]:
    """Group the MNIST runs that have logged something, and for which `having` is true."""
    return logged_groups(filter(having, found.runs_of(MnistSettings.command)))


def variants_to_draw(
    found: Found, needed: Sequence[str], optional: Sequence[str] = (), having: Callable[[Run], object] = bool
) -> dict[str, Group]:
    """Choose a group of runs for each variant, and say how to train the needed ones that are missing.

    Args:
        found: The runs to choose from.
        needed: The variants that a whole figure has.
        optional: Those that are drawn only if they are there.
        having: Only the runs for which this is true count.

    Raises:
        NothingToDraw: If no variant has a run.
    """
    variants = [*needed, *optional]
    runs = [run for run in found.runs if run.settings.variant_name in variants and not run.in_race and having(run)]
    groups = logged_groups(runs)
    chosen = group_of_each_variant(groups, variants)
    first_drawn = next(iter(chosen.values()), None)

    drawn_defaults = {group.nearest_defaults[0] for group in chosen.values()}
    others = [group for group in groups if group.nearest_defaults[0] not in drawn_defaults]
    if first_drawn and others:
        _say_how_to_draw_others(others, first_drawn)

    missing = [variant for variant in needed if variant not in chosen]
    commands = [command_for(_matching_settings(variant, first_drawn), found, first_drawn) for variant in missing]
    if not chosen:
        raise NothingToDraw("runs for this figure", *commands)
    if missing:
        titles = ", ".join(VARIANT_TITLES.get(variant, variant) for variant in missing)
        log.warning("Drawn without: %s. To add:%s", titles, "".join(f"\n  {command}" for command in commands))
    return chosen


def name_left_out(groups: Sequence[Group], why: str) -> None:
    """Warn that a figure leaves these groups out, if there are any."""
    if groups:
        labels = list(dict.fromkeys(group.label for group in groups))
        log.warning("Left out, %s: %s.", why, first_few(labels))


def _say_how_to_draw_others(left_out: Sequence[Group], drawn: Group) -> None:
    """Name the --where that would draw the runs of another preset, or of another release's defaults."""
    presets = presets_of(left_out)
    if presets:
        values = {"preset": presets[0]}
    else:
        facts = left_out[0].facts
        values = {key: facts[key] for key in TELLING_SETTINGS if facts[key] != drawn.facts[key]}
    if values:
        log.info("There are also runs with %s. To draw those, add: %s", spell_all(values), where_flags(values))


def family_to_draw(groups: Sequence[Group], *varied: str, rank: Callable[[Group], Any] = lambda _: 0) -> list[Group]:
    """Choose one family of groups that differ only in the `varied` settings, and say so if there are others.

    A family with something to compare comes first, and then one whose groups have the lowest `rank`.
    """
    candidates = families(groups, *varied)
    chosen = choose(candidates, "this figure", varied, lambda family: (len(family) < 2, rank(family[0])))
    if len(candidates) > 1:
        drawn = spell_all(chosen[0].changes) or "the default settings"
        log.warning("Drawn from the runs with %s. There are others: choose with --where KEY=VALUE.", drawn)
    return chosen


def command_for(settings: Settings, found: Found, beside: Group | None = None) -> str:
    """Return the command that trains these settings.

    It trains on the data of the runs `beside` it, into a folder where the same search will find it.
    """
    data_path = None
    fingerprint = settings.default_fingerprint or ""
    data = beside.runs[0].record.data if beside else None
    if data:
        fingerprint = data.fingerprint
        if data.path:
            data_path = relative(data.path)
    out = None
    if found.home != DEFAULT_RUNS:
        out = relative(RunsDirectory(found.home).folder_for(settings, fingerprint))
    return settings.command_line(data_path, out=out)


def _matching_settings(variant: str, beside: Group | None) -> Settings:
    """Return the settings of a missing variant that can be compared with the runs `beside` it."""
    if variant in MNIST_PAIR:
        alike = beside.settings if beside else MnistSettings()
        assert isinstance(alike, MnistSettings)
        if variant == "bn":
            return alike.replace(bn=True, batch_size=max(2, alike.batch_size))
        return alike.without_norm()
    values = {"variant": variant}
    if beside:
        values["preset"] = beside.facts["preset"]
        if beside.former_release:
            values |= former_defaults(values, beside.former_release)
        values |= {key: value for key, value in beside.changes.items() if key in _SCALE_SETTINGS}
    return InceptionSettings(**values)


def spread_out(layers: list[int], most: int) -> list[int]:
    """Return at most so many of the layers, evenly spaced from the first to the last. Warn if any are left out."""
    if len(layers) <= most:
        return layers
    last = len(layers) - 1
    drawn = [layers[round(panel * last / (most - 1))] for panel in range(most)]
    log.warning("Drawn: layers %s, of %s. --layer shows any other.", ", ".join(map(str, drawn)), len(layers))
    return drawn


def accuracy_floor(groups: Sequence[Group]) -> float:
    """Return where an accuracy axis starts: where the paper's does, or at 0 if a run would be lost under that."""
    best_accuracies = [run.metrics["accuracy"].max() for run in runs_of(groups)]
    lowest = min(best_accuracies, default=1)
    return _PAPERS_FLOOR if lowest > _PAPERS_FLOOR + 0.05 else 0


def describe_mnist(groups: Sequence[Group], varied: Sequence[str] = ()) -> str:
    """Return a caption's sentences on the data and the settings.

    They name the settings that the paper leaves open and any other that was changed, but not the `varied` ones.
    """

    def settings_of(group: Group) -> str:
        keys = dict.fromkeys(["steps", "batch_size", "lr", "init_std", *group.changes])
        return spell_all({key: group.facts[key] for key in keys if key not in ("data", "optimizer", *varied)})

    described = {group.title: settings_of(group) for group in groups}
    presets = [_PRESETS[name] for name in presets_of(groups)]
    optimizers = dict.fromkeys(_OPTIMIZERS[group.facts["optimizer"]] for group in groups)
    shared = ", ".join([describe_data(groups), *presets, *optimizers])
    if len(set(described.values())) == 1:
        return f"{shared}, {settings_of(groups[0])}."
    return f"{shared}. " + " ".join(f"{title}: {text}." for title, text in described.items())
