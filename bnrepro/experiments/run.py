"""Run an experiment by name, on the runs that it applies to."""

import importlib
import itertools
import logging
from collections.abc import Container, Sequence
from pathlib import Path

from bnrepro.analysis.discovery import find, some
from bnrepro.analysis.run import Run
from bnrepro.data.digits.loading import load_digits
from bnrepro.errors import BadInput
from bnrepro.lazy import load
from bnrepro.machine import usable_cores
from bnrepro.mnist.train import check_mnist
from bnrepro.runs.folder import CHECKPOINT, DEFAULT_RUNS, MEASUREMENTS, RunFolder
from bnrepro.runs.measurements import Finding, save_findings
from bnrepro.runs.record import DataRecord, ResultRecord
from bnrepro.runs.trainer import Progress, ProgressCallback, no_progress
from bnrepro.settings import InceptionSettings, MnistSettings
from bnrepro.settings.base import suggest

log = logging.getLogger(__name__)

_SEEDS = 5
# These train their own networks. Each module has NETWORKS, and `findings(images, network, seed)`.
_STANDALONE = {"bias-growth": "bias_growth", "gradient-shift": "gradient_shift", "gradient-ratio": "gradient_ratio"}
_ON_PHOTOGRAPHS = {"gradient-ratio"}  # the others take digits
# These measure a trained network. Each has its function, and the values that a run's settings must have.
_ON_RUNS: dict[str, tuple[str, dict[str, Container[object]]]] = {
    "algebra": ("algebra:measure", {"bn": [True], "placement": ["before"], "affine": [True]}),
    "jacobian": ("jacobian:measure", {"norm": ["none", "batch"], "placement": ["before"], "depth": range(2, 101)}),
    "adaptation": ("statistics:adaptation", {"bn": [True]}),
    "moving-average": ("statistics:moving_average", {"bn": [True]}),
    "own-batch": ("statistics:own_batch", {"bn": [True]}),
}
EXPERIMENTS = (*_STANDALONE, *_ON_RUNS)


def run_experiment(
    name: str,
    folders: Sequence[Path] = (),
    where: Sequence[str] = (),
    data: Path | None = None,
    progress: ProgressCallback = no_progress,
) -> list[Path]:
    """Measure what has not been measured yet, and return the files that hold the experiment's findings.

    Those that train their own networks need no runs. Each gets a folder of its own inside the first one given.
    """
    if name not in EXPERIMENTS:
        raise BadInput(f"There is no experiment '{name}'. {suggest(name, EXPERIMENTS)}")
    if name in _STANDALONE:
        if where:
            log.warning("--where does not apply to %s, which trains its own networks.", name)
        return [_train_and_measure(name, Path(folders[0] if folders else DEFAULT_RUNS) / name, data, progress)]
    found = find(folders, where)
    needs = _ON_RUNS[name][1]
    suited = [run for run in found.of(MnistSettings.command) if all(run.facts[key] in needs[key] for key in needs)]
    runs = [run for run in suited if _has_measured(name, run) or _is_trained(run)]
    if not runs:
        settings = MnistSettings(preset="plain", bn=True)
        out = None if found.home == DEFAULT_RUNS else found.home / settings.folder_name()
        raise BadInput(
            f"Found no finished MNIST run {'with BN ' * ('bn' in needs)}that suits this experiment and has its "
            f"checkpoint. To make one:\n  {settings.command_line(data, out=out)}"
        )
    if len(runs) < len(suited):
        left_out = [run.name for run in suited if run not in runs]
        log.warning("Left out as unfinished, or without a checkpoint: %s.", some(left_out))
    for done, run in enumerate(runs):
        progress(Progress(name, done, len(runs), "runs"))
        if not _has_measured(name, run):
            _measure(name, run.folder, data)
    return [run.folder / MEASUREMENTS for run in runs]


def _has_measured(name: str, run: Run) -> bool:
    return any(finding.experiment == name for finding in run.findings)


def _is_trained(run: Run) -> bool:
    return run.status == "finished" and (run.folder / CHECKPOINT).exists()


def _measure(name: str, folder: Path, data: Path | None) -> None:
    from bnrepro.experiments.trained import Trained
    from bnrepro.torch_training import on_one_thread

    measure = load(f"{__package__}.{_ON_RUNS[name][0]}")
    with RunFolder(folder).locked(), on_one_thread():
        trained = Trained.open(folder, data)
        save_findings(folder, [Finding(trained.step, name, *values) for values in measure(trained)])


def _open_data(name: str, data: Path | None) -> tuple[object, DataRecord]:
    if name in _ON_PHOTOGRAPHS:
        from bnrepro.inception.dataset import open_images

        return open_images(data, InceptionSettings(variant="bn-x5"), usable_cores())
    digits = load_digits(data)
    return digits, check_mnist(MnistSettings(), digits)


def _train_and_measure(name: str, folder: Path, data: Path | None, progress: ProgressCallback) -> Path:
    images, data_record = _open_data(name, data)
    with RunFolder(folder).locked():
        RunFolder(folder).claim_for(ResultRecord(experiment=name, data=data_record))
        if not (folder / MEASUREMENTS).exists():
            from bnrepro.torch_training import on_one_thread

            experiment = importlib.import_module(f"{__package__}.{_STANDALONE[name]}")
            cases = list(itertools.product(experiment.NETWORKS, range(_SEEDS)))
            findings: list[Finding] = []
            with on_one_thread():
                for done, (network, seed) in enumerate(cases):
                    progress(Progress(name, done, len(cases), "runs"))
                    findings += experiment.findings(images, network, seed)
            save_findings(folder, findings)
    return folder / MEASUREMENTS
