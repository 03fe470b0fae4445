"""Train the MNIST network: one run, or the pair that Figure 1 compares."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from bnrepro.data.digits.loading import Digits, load_digits
from bnrepro.data.splitting import report_copies
from bnrepro.mnist.trainer import MnistTrainer, batch_order, choose_images
from bnrepro.runs.cores import using_a_core
from bnrepro.runs.folder import DEFAULT_RUNS
from bnrepro.runs.loop import train_run
from bnrepro.runs.placing import Parent
from bnrepro.runs.record import DataRecord
from bnrepro.runs.trainer import ProgressCallback, no_progress
from bnrepro.settings.mnist import MnistSettings
from bnrepro.settings.norms import NORM_TITLES

log = logging.getLogger(__name__)


def check_mnist(settings: MnistSettings, digits: Digits) -> DataRecord:
    """Refuse what training would refuse, without training."""
    train, evaluated = choose_images(settings, digits)
    batch_order(settings, train)
    if (unseen := np.setdiff1d(evaluated.labels, train.labels)).size:
        log.warning("So few images of %s are trained on that the class %s has none.", digits.name, unseen[0])
    if settings.holdout and digits.folder:
        report_copies(train.contents(), evaluated.contents(), digits.folder)
    if settings.norm not in NORM_TITLES:
        from bnrepro.norms import check_norm

        check_norm(settings, (settings.batch_size, settings.width))
    return DataRecord.of_digits(digits.ordered_for(settings.train_size, settings.holdout), len(train), len(evaluated))


def check_run(settings: MnistSettings, data: Path | None, opened: dict[Any, Any]) -> DataRecord:
    opened[data] = opened.get(data) or load_digits(data)
    return check_mnist(settings, opened[data])


def train_mnist(
    settings: MnistSettings,
    data: Path | None = None,
    out: Path | None = None,
    force: bool = False,
    progress: ProgressCallback = no_progress,
    tensorboard: bool = False,
) -> Path:
    """Train, resume or continue a run, and return its folder."""
    digits = load_digits(data)
    record = check_mnist(settings, digits)
    folder = out or Parent(DEFAULT_RUNS).folder_for(settings, record.fingerprint)
    with using_a_core():
        train_run(
            folder, settings, record, lambda: MnistTrainer(settings, digits), force, progress, tensorboard=tensorboard
        )
    return folder


def track_activations(
    settings: MnistSettings,
    data: Path | None = None,
    out: Path | None = None,
    force: bool = False,
    progress: ProgressCallback = no_progress,
    tensorboard: bool = False,
) -> list[Path]:
    """Train both networks on the same weights and batches, logging every hidden layer. `out` is their parent."""
    normalized = settings.replace(all_layers=True, norm="batch" if settings.norm == "none" else settings.norm)
    fingerprint = check_mnist(normalized, load_digits(data)).fingerprint
    parent = Parent(out or DEFAULT_RUNS)

    def pair(unit: int) -> dict[Path, MnistSettings]:
        both = normalized.without_norm().replace(unit=unit), normalized.replace(unit=unit)
        return {parent.folder_for(each, fingerprint): each for each in both}

    # The logs hold every unit, so a pair that was trained to show another one will do.
    units = (settings.unit, *range(settings.width))
    runs = next((each for each in map(pair, units) if any(map(Path.exists, each))), pair(settings.unit))
    return [train_mnist(each, data, folder, force, progress, tensorboard) for folder, each in runs.items()]
