"""Run an experiment on the runs that it applies to."""

import itertools
import logging
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from bnrepro.batchnorm import BatchNormWarning
from bnrepro.claims.inception import experiments as inception
from bnrepro.claims.limits import experiments as limits
from bnrepro.claims.method import experiments as method
from bnrepro.claims.needs import SEEDS, Experiment
from bnrepro.claims.trained import OwnNetworks, Trained, Values
from bnrepro.claims.why import experiments as why
from bnrepro.data.digits.loading import load_digits
from bnrepro.errors import BadInput
from bnrepro.machine import usable_cores
from bnrepro.models.inception.dataset import open_images
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.models.mnist.trainer import MnistTrainer
from bnrepro.models.torch_training import on_one_thread
from bnrepro.models.trainer import DataRecord
from bnrepro.plotting.choice import OneRun
from bnrepro.progress import Progress, ProgressCallback, no_progress
from bnrepro.runs.discovery import Found, find
from bnrepro.runs.folder import CHECKPOINT, DEFAULT_RUNS, MEASUREMENTS, RunFolder
from bnrepro.runs.measurements import Finding, save_findings
from bnrepro.runs.record import ResultRecord
from bnrepro.runs.run import Run
from bnrepro.text import first_few

log = logging.getLogger(__name__)

_MEASURES = method.MEASURES | why.MEASURES | inception.MEASURES | limits.MEASURES


def run_experiment(
    experiment: Experiment,
    folders: Sequence[Path] = (),
    where: Sequence[str] = (),
    data: Path | None = None,
    progress: ProgressCallback = no_progress,
    rehearse: int | None = None,
) -> list[Path]:
    """Measure what has not been measured yet, and return the files that hold the experiment's findings.

    An experiment that trains its own networks needs no runs. It gets a folder of its own inside the first one given,
    and `rehearse` cuts it to one seed of that many steps.
    """
    measure = _MEASURES[experiment.name]
    if not isinstance(measure, OwnNetworks):
        return _measure_runs(experiment, measure, find(folders, where), data, progress)
    if where:
        log.warning("--where does not apply to %s, which trains its own networks.", experiment.name)
    parent = folders[0] if folders else DEFAULT_RUNS
    return [_measure_own_networks(experiment, measure, parent / experiment.name, data, progress, rehearse)]


def _measure_own_networks(
    experiment: Experiment,
    measure: OwnNetworks,
    folder: Path,
    data: Path | None,
    progress: ProgressCallback,
    rehearse: int | None,
) -> Path:
    """Train and measure each network on each seed, unless `folder` has the findings already. Return their file."""
    images, data_record = _open_data(experiment, data)
    seeds = SEEDS[:1] if rehearse else SEEDS
    steps = rehearse if rehearse else measure.steps
    cases = list(itertools.product(measure.networks, seeds))
    with RunFolder(folder).locked(), on_one_thread():
        RunFolder(folder).claim_for(ResultRecord(experiment=experiment.name, data=data_record))
        if not (folder / MEASUREMENTS).exists():
            findings: list[Finding] = []
            for done, (network, seed) in enumerate(cases):
                progress(Progress(experiment.name, done, len(cases), "runs"))
                findings += measure.findings(images, network, seed, steps)
            save_findings(folder, findings)
    return folder / MEASUREMENTS


def _measure_runs(
    experiment: Experiment,
    measure: Callable[[Trained], Values],
    found: Found,
    data: Path | None,
    progress: ProgressCallback,
) -> list[Path]:
    """Measure each suitable run that lacks the experiment's findings, and return the files of all suitable runs."""
    runs = _runs_to_measure(experiment, found)
    for done, run in enumerate(runs):
        progress(Progress(experiment.name, done, len(runs), "runs"))
        if experiment.has_measured(run):
            continue
        # The warnings would be about our own network, which users cannot change.
        without_warnings = warnings.catch_warnings(action="ignore", category=BatchNormWarning)
        with RunFolder(run.folder).locked(), on_one_thread(), without_warnings:
            trained = Trained.open(run.folder, data)
            findings = [
                Finding(trained.step, experiment.name, condition, quantity, value)
                for condition, quantity, value in measure(trained)
            ]
            save_findings(run.folder, findings)
    return [run.folder / MEASUREMENTS for run in runs]


def _runs_to_measure(experiment: Experiment, found: Found) -> list[Run]:
    """Return the runs that suit the experiment and have its findings or a final checkpoint. Warn of the rest."""
    suited = [run for run in found.runs_of(MnistSettings.command) if experiment.applies_to(run)]
    runs = [run for run in suited if experiment.has_measured(run) or _has_final_checkpoint(run)]
    if not runs:
        command = OneRun(MnistSettings(preset="plain", bn=True)).remedy(found)
        raise BadInput(
            f"Found no finished MNIST run that suits {experiment.name} and has its checkpoint. "
            f"To make one:\n  {command}"
        )
    left_out = [run.name for run in suited if run not in runs]
    if left_out:
        log.warning("Left out as unfinished, or without a checkpoint: %s.", first_few(left_out))
    return runs


def _has_final_checkpoint(run: Run) -> bool:
    return run.status == "finished" and (run.folder / CHECKPOINT).exists()


def _open_data(experiment: Experiment, data: Path | None) -> tuple[object, DataRecord]:
    """Return the photographs or the digits that the experiment trains on, and the record that identifies them."""
    if experiment.on_photographs:
        return open_images(data, InceptionSettings(variant="bn-x5"), usable_cores())
    digits = load_digits(data)
    return digits, MnistTrainer.check(MnistSettings(), digits)
