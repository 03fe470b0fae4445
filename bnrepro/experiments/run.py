"""Run an experiment by name, on the runs that it applies to."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from bnrepro.analysis.discovery import find
from bnrepro.analysis.run import Run
from bnrepro.data.mnist import load_digits
from bnrepro.errors import BadInput
from bnrepro.mnist.train import check_mnist
from bnrepro.runs.folder import CHECKPOINT, DEFAULT_RUNS, MEASUREMENTS, RunFolder
from bnrepro.runs.measurements import Finding, save_findings
from bnrepro.runs.record import ResultRecord
from bnrepro.runs.trainer import Progress, ProgressCallback, no_progress
from bnrepro.settings import MnistSettings
from bnrepro.settings.base import suggest

EXPERIMENTS = ("bias-growth", "algebra", "jacobian", "adaptation", "moving-average")


def run_experiment(
    name: str,
    folders: Sequence[Path] = (),
    where: Sequence[str] = (),
    data: Path | None = None,
    progress: ProgressCallback = no_progress,
) -> list[Path]:
    """Measure what has not been measured yet, and return the files that hold the experiment's findings.

    bias-growth needs no runs, and gets a folder of its own inside the first one given.
    """
    if name not in EXPERIMENTS:
        raise BadInput(f"There is no experiment '{name}'. {suggest(name, EXPERIMENTS)}")
    if name == "bias-growth":
        return [_bias_growth((folders[0] if folders else DEFAULT_RUNS) / name, data, progress)]
    runs = [run for run in find(folders, where).runs if _applies(name, run)]
    if not runs:
        raise BadInput(
            f"Found no finished MNIST run {'' if name == 'jacobian' else 'with BN '}that has its checkpoint. "
            "To make one:\n  bnrepro train-mnist --bn"
        )
    for done, run in enumerate(runs):
        progress(Progress(name, done, len(runs), "runs"))
        if not any(finding.experiment == name for finding in run.findings):
            _measure(name, run.folder, data)
    return [run.folder / MEASUREMENTS for run in runs]


def _applies(name: str, run: Run) -> bool:
    trained = run.status == "finished" and (run.folder / CHECKPOINT).exists()
    return trained and isinstance(run.settings, MnistSettings) and (run.settings.bn or name == "jacobian")


def _measure(name: str, folder: Path, data: Path | None) -> None:
    import torch

    from bnrepro.experiments import algebra, jacobian, statistics
    from bnrepro.experiments.trained import Trained

    torch.set_num_threads(1)
    measure = {
        "algebra": algebra.measure,
        "jacobian": jacobian.measure,
        "adaptation": statistics.adaptation,
        "moving-average": statistics.moving_average,
    }[name]
    with RunFolder(folder).locked():
        trained = Trained.open(folder, data)
        save_findings(folder, [Finding(trained.step, name, *values) for values in measure(trained)])


def _bias_growth(folder: Path, data: Path | None, progress: ProgressCallback) -> Path:
    digits = load_digits(data)
    data_record = check_mnist(MnistSettings(), digits)
    with RunFolder(folder).locked():
        RunFolder(folder).claim_for(ResultRecord(experiment="bias-growth", data=data_record))
        if not (folder / MEASUREMENTS).exists():
            import torch

            from bnrepro.experiments.bias_growth import NORMALIZATIONS, SEEDS, train_layer

            torch.set_num_threads(1)
            cases = list(itertools.product(NORMALIZATIONS, range(SEEDS)))
            findings: list[Finding] = []
            for done, (normalization, seed) in enumerate(cases):
                progress(Progress("bias-growth", done, len(cases), "runs"))
                findings += train_layer(digits, normalization, seed)
            save_findings(folder, findings)
    return folder / MEASUREMENTS
