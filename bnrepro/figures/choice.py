"""Pick a figure's runs, and say how to make those that are missing."""

import logging
from collections.abc import Sequence

from bnrepro.analysis.groups import Group, choose_each, group_runs
from bnrepro.analysis.run import Run
from bnrepro.errors import BadInput
from bnrepro.paper import VARIANT_TITLES
from bnrepro.settings import InceptionSettings, MnistSettings

log = logging.getLogger(__name__)

MNIST_PAIR = ("no-bn", "bn")


class NothingToDraw(BadInput):
    def __init__(self, what: str, *commands: str) -> None:
        super().__init__(f"Found no {what}. To make them:" + "".join(f"\n  {command}" for command in commands))


def logged(runs: Sequence[Run]) -> list[Group]:
    """The groups of those runs that have logged something."""
    return group_runs(run for run in runs if len(run.metrics) or run.diverged)


def logged_mnist(runs: Sequence[Run]) -> list[Group]:
    return logged([run for run in runs if isinstance(run.settings, MnistSettings)])


def choose_variants(runs: Sequence[Run], needed: Sequence[str], optional: Sequence[str] = ()) -> dict[str, Group]:
    variants = [*needed, *optional]
    chosen = choose_each(logged([run for run in runs if run.settings.variant_name in variants]), variants)
    beside = next(iter(chosen.values()), None)
    missing = [variant for variant in needed if variant not in chosen]
    commands = [_command(variant, beside) for variant in missing]
    if not chosen:
        raise NothingToDraw("runs for this figure", *commands)
    if missing:
        titles = ", ".join(VARIANT_TITLES[variant] for variant in missing)
        log.warning("Drawn without: %s. To add:%s", titles, "".join(f"\n  {command}" for command in commands))
    return chosen


def _command(variant: str, beside: Group | None) -> str:
    data = beside.runs[0].record.data.path if beside else None
    if variant in MNIST_PAIR:
        alike = beside.settings if beside else MnistSettings()
        return alike.model_copy(update={"bn": variant == "bn", "noise": 0.0}).command_line(data)
    return InceptionSettings(variant=variant, preset=beside.facts["preset"] if beside else "small").command_line(data)
