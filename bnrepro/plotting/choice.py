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
_PAPERS_FLOOR = 0.7
_OPTIMIZERS = {"sgd": "SGD", "momentum": "SGD with momentum", "adagrad": "Adagrad", "adam": "Adam"}
_PRESETS = {
    "paper": "the paper preset (a fit to the paper's Figure 1)",
    "plain": "the plain preset",
    "tuned": "the tuned preset",
}


class NothingToDraw(BadInput):
    """Without commands, it gets those of the figure's needs."""

    def __init__(self, what: str, *commands: str) -> None:
        super().__init__(no_runs(what, *commands))
        self.what, self.commands = what, commands


@dataclass(frozen=True)
class OneRun:
    settings: Settings

    @property
    def id(self) -> Hashable:
        return "run", self.settings

    def remedy(self, found: Found) -> str:
        return command_for(self.settings, found)


DEFAULT_PAIR = [OneRun(MnistSettings(bn=bn)) for bn in (False, True)]


def logged(runs: Iterable[Run]) -> list[Group]:
    """The groups of those runs that have logged something. One whose log has gaps is named, and left out."""
    runs = list(runs)
    for run in runs:
        if run.damage:
            run.warn_once(("Left out: " if run.status == "damaged" else "") + run.damage)
    return group_runs(run for run in runs if (len(run.metrics) or run.diverged) and run.status != "damaged")


def logged_mnist(found: Found, having: Callable[[Run], object] = bool) -> list[Group]:
    return logged(filter(having, found.of(MnistSettings.command)))


def variants_to_draw(
    found: Found, needed: Sequence[str], optional: Sequence[str] = (), having: Callable[[Run], object] = bool
) -> dict[str, Group]:
    variants = [*needed, *optional]
    runs = [run for run in found.runs if run.settings.variant_name in variants and not run.in_race and having(run)]
    chosen = group_of_each_variant(groups := logged(runs), variants)
    beside = next(iter(chosen.values()), None)
    drawn_defaults = {group.nearest_defaults[0] for group in chosen.values()}
    if beside and (others := [group for group in groups if group.nearest_defaults[0] not in drawn_defaults]):
        _name_the_others(others, beside)
    missing = [variant for variant in needed if variant not in chosen]
    commands = [command_for(_like(variant, beside), found, beside) for variant in missing]
    if not chosen:
        raise NothingToDraw("runs for this figure", *commands)
    if missing:
        titles = ", ".join(VARIANT_TITLES.get(variant, variant) for variant in missing)
        log.warning("Drawn without: %s. To add:%s", titles, "".join(f"\n  {command}" for command in commands))
    return chosen


def name_left_out(groups: Sequence[Group], why: str) -> None:
    if groups:
        log.warning("Left out, %s: %s.", why, first_few(list(dict.fromkeys(group.label for group in groups))))


def _name_the_others(left_out: Sequence[Group], drawn: Group) -> None:
    presets = presets_of(left_out)
    if presets:
        values = {"preset": presets[0]}
    else:
        facts = left_out[0].facts
        values = {key: facts[key] for key in TELLING_SETTINGS if facts[key] != drawn.facts[key]}
    if values:
        log.info("There are also runs with %s. To draw those, add: %s", spell_all(values), where_flags(values))


def family_to_draw(groups: Sequence[Group], *varied: str, rank: Callable[[Group], Any] = lambda _: 0) -> list[Group]:
    """`choose` among the families of these groups, and say so if there are others.

    A family with something to compare comes first, and then one whose groups have the lowest `rank`.
    """
    candidates = families(groups, *varied)
    chosen = choose(candidates, "this figure", varied, lambda family: (len(family) < 2, rank(family[0])))
    if len(candidates) > 1:
        drawn = spell_all(chosen[0].changes) or "the default settings"
        log.warning("Drawn from the runs with %s. There are others: choose with --where KEY=VALUE.", drawn)
    return chosen


def command_for(settings: Settings, found: Found, beside: Group | None = None) -> str:
    """Trains on the data of the runs beside it, into a folder where the same search will find it."""
    data = beside.runs[0].record.data if beside else None
    fingerprint = data.fingerprint if data else settings.default_fingerprint or ""
    out = None if found.home == DEFAULT_RUNS else RunsDirectory(found.home).folder_for(settings, fingerprint)
    return settings.command_line(relative(data.path) if data and data.path else None, out=out and relative(out))


def _like(variant: str, beside: Group | None) -> Settings:
    if variant in MNIST_PAIR:
        alike = beside.settings if beside else MnistSettings()
        assert isinstance(alike, MnistSettings)
        return alike.replace(bn=True, batch_size=max(2, alike.batch_size)) if variant == "bn" else alike.without_norm()
    values = {"variant": variant}
    if beside:
        scale = ("steps", "eval_every", "batch_size", "width", "image_size", "holdout", "staleness", "side_tower")
        values["preset"] = beside.facts["preset"]
        if beside.former_release:
            values |= former_defaults(values, beside.former_release)
        values |= {key: value for key, value in beside.changes.items() if key in scale}
    return InceptionSettings(**values)


def spread_out(layers: list[int], most: int) -> list[int]:
    """As many as a figure has room for, from the first to the last."""
    if len(layers) <= most:
        return layers
    drawn = [layers[round(n * (len(layers) - 1) / (most - 1))] for n in range(most)]
    log.warning("Drawn: layers %s, of %s. --layer shows any other.", ", ".join(map(str, drawn)), len(layers))
    return drawn


def accuracy_floor(groups: Sequence[Group]) -> float:
    """The paper's axis, unless a run would be lost under it."""
    lowest = min(run.metrics["accuracy"].max() for group in groups for run in group.runs) if groups else 1
    return _PAPERS_FLOOR if lowest > _PAPERS_FLOOR + 0.05 else 0


def describe_mnist(groups: Sequence[Group], varied: Sequence[str] = ()) -> str:
    """The data and the settings: always those that the paper leaves open, and any other that was changed."""

    def settings_of(group: Group) -> str:
        keys = dict.fromkeys(["steps", "batch_size", "lr", "init_std", *group.changes])
        return spell_all({key: group.facts[key] for key in keys if key not in ("data", "optimizer", *varied)})

    described = {group.title: settings_of(group) for group in groups}
    optimizers = dict.fromkeys(_OPTIMIZERS[group.facts["optimizer"]] for group in groups)
    data = ", ".join([describe_data(groups), *(_PRESETS[name] for name in presets_of(groups)), *optimizers])
    if len(set(described.values())) == 1:
        return f"{data}, {settings_of(groups[0])}."
    return f"{data}. " + " ".join(f"{title}: {text}." for title, text in described.items())
