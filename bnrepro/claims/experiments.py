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

    Those that train their own networks need no runs. Each gets a folder of its own inside the first one given.
    `rehearse` cuts them to one seed of that many steps.
    """
    measure = _MEASURES[experiment.name]
    if not isinstance(measure, OwnNetworks):
        return _measure_runs(experiment, measure, find(folders, where), data, progress)
    if where:
        log.warning("--where does not apply to %s, which trains its own networks.", experiment.name)
    images, record = _open_data(experiment, data)
    folder = (folders[0] if folders else DEFAULT_RUNS) / experiment.name
    cases = list(itertools.product(measure.networks, SEEDS[:1] if rehearse else SEEDS))
    with RunFolder(folder).locked(), on_one_thread():
        RunFolder(folder).claim_for(ResultRecord(experiment=experiment.name, data=record))
        if not (folder / MEASUREMENTS).exists():
            findings: list[Finding] = []
            for done, (network, seed) in enumerate(cases):
                progress(Progress(experiment.name, done, len(cases), "runs"))
                findings += measure.findings(images, network, seed, rehearse or measure.steps)
            save_findings(folder, findings)
    return [folder / MEASUREMENTS]


def _measure_runs(
    experiment: Experiment,
    measure: Callable[[Trained], Values],
    found: Found,
    data: Path | None,
    progress: ProgressCallback,
) -> list[Path]:
    name, needs = experiment.name, experiment.suits or {}
    suited = [run for run in found.of(MnistSettings.command) if all(run.facts[key] in needs[key] for key in needs)]
    runs = [run for run in suited if _has_measured(name, run) or _is_trained(run)]
    if not runs:
        to_make = OneRun(MnistSettings(preset="plain", bn=True)).remedy(found)
        raise BadInput(
            f"Found no finished MNIST run that suits {name} and has its checkpoint. To make one:\n  {to_make}"
        )
    if len(runs) < len(suited):
        left_out = [run.name for run in suited if run not in runs]
        log.warning("Left out as unfinished, or without a checkpoint: %s.", first_few(left_out))
    for done, run in enumerate(runs):
        progress(Progress(name, done, len(runs), "runs"))
        if not _has_measured(name, run):
            # The warnings would be about our own network, which users cannot change.
            about_our_network = warnings.catch_warnings(action="ignore", category=BatchNormWarning)
            with RunFolder(run.folder).locked(), on_one_thread(), about_our_network:
                trained = Trained.open(run.folder, data)
                save_findings(run.folder, [Finding(trained.step, name, *values) for values in measure(trained)])
    return [run.folder / MEASUREMENTS for run in runs]


def _has_measured(name: str, run: Run) -> bool:
    return any(finding.experiment == name for finding in run.findings)


def _is_trained(run: Run) -> bool:
    return run.status == "finished" and (run.folder / CHECKPOINT).exists()


def _open_data(experiment: Experiment, data: Path | None) -> tuple[object, DataRecord]:
    if experiment.on_photographs:
        return open_images(data, InceptionSettings(variant="bn-x5"), usable_cores())
    digits = load_digits(data)
    return digits, MnistTrainer.check(MnistSettings(), digits)
