"""Train the LSTM."""

import logging
import math
from pathlib import Path
from typing import Any

from bnrepro.data.digits.loading import load_digits
from bnrepro.data.order import BatchOrder
from bnrepro.errors import BadInput
from bnrepro.lstm.settings import LstmSettings
from bnrepro.lstm.trainer import LstmTrainer
from bnrepro.norms import check_norm
from bnrepro.runs.cores import using_a_core
from bnrepro.runs.folder import DEFAULT_RUNS
from bnrepro.runs.loop import train_run
from bnrepro.runs.placing import Parent
from bnrepro.runs.record import DataRecord
from bnrepro.runs.trainer import ProgressCallback, no_progress

log = logging.getLogger(__name__)


def check_run(settings: LstmSettings, data: Path | None, opened: dict[Any, Any]) -> DataRecord:
    digits = opened[data] = opened.get(data) or load_digits(data)
    if math.isqrt(digits.train.pixels) ** 2 != digits.train.pixels:
        raise BadInput(f"The LSTM reads square images row by row, but those of {digits.name} are not square.")
    BatchOrder(len(digits.train), settings.batch_size, settings.seed)
    check_norm(settings, (settings.batch_size, settings.width))
    return DataRecord.of_digits(digits, len(digits.train), len(digits.test))


def train_lstm(
    settings: LstmSettings,
    data: Path | None = None,
    out: Path | None = None,
    force: bool = False,
    progress: ProgressCallback = no_progress,
    tensorboard: bool = False,
) -> Path:
    """Train, resume or continue a run, and return its folder."""
    record = check_run(settings, data, opened := dict[Any, Any]())
    if settings.statistics == "shared" and not settings.has_statistics:
        log.warning("--norm %s keeps no statistics, so --statistics makes no difference.", settings.norm)
    folder = out or Parent(DEFAULT_RUNS).folder_for(settings, record.fingerprint)
    with using_a_core():
        train_run(
            folder,
            settings,
            record,
            lambda: LstmTrainer(settings, opened[data]),
            force,
            progress,
            tensorboard=tensorboard,
        )
    return folder
