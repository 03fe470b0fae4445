"""Train one Inception variant."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from bnrepro.data.photos.image_folder import list_images
from bnrepro.errors import BadInput
from bnrepro.inception.architecture import STEM_CHANNELS, scaled
from bnrepro.inception.dataset import batch_order, decoding_workers, open_images
from bnrepro.runs.cores import using_a_core
from bnrepro.runs.folder import DEFAULT_RUNS
from bnrepro.runs.loop import train_run
from bnrepro.runs.placing import Parent
from bnrepro.runs.record import DataRecord
from bnrepro.runs.trainer import ProgressCallback, Team, no_progress
from bnrepro.settings import Execution, InceptionSettings
from bnrepro.settings.norms import NORM_TITLES

_AUTOMATIC = Execution()


def launched_processes() -> int:
    """How many processes torchrun has started on this command."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1


def check_run(settings: InceptionSettings, data: Path | None, opened: dict[Any, Any]) -> DataRecord:
    if (key := (data, settings.preset, settings.image_size, settings.holdout)) not in opened:
        opened[key] = open_images(data, settings, decoding_workers(_AUTOMATIC))
    images, record = opened[key]
    batch_order(settings, images)
    _check_norm(settings)
    return record


def _check_norm(settings: InceptionSettings) -> None:
    if settings.norm not in NORM_TITLES:
        from bnrepro.norms import check_norm

        check_norm(settings, (settings.batch_size, scaled(STEM_CHANNELS[0], settings.width), 5, 5))


def train_inception(
    settings: InceptionSettings,
    data: Path | None = None,
    out: Path | None = None,
    execution: Execution = _AUTOMATIC,
    force: bool = False,
    progress: ProgressCallback = no_progress,
    tensorboard: bool = False,
    until: float | None = None,
) -> Path:
    """Train, resume or continue a run, and return its folder. Under torchrun, every process calls this."""
    if settings.processes != launched_processes():
        raise BadInput(
            f"The settings are for {settings.processes} processes, but {launched_processes()} were started. "
            "Start as many with torchrun."
        )
    workers = decoding_workers(execution)
    _check_norm(settings)
    with ExitStack() as held:
        held.enter_context(using_a_core())  # before torch's slow import, so that runs started together see each other
        from bnrepro.inception.backend import choose_backend
        from bnrepro.inception.distributed import joined
        from bnrepro.inception.trainer import InceptionTrainer

        backend, team = choose_backend(execution, settings), Team()
        if settings.processes > 1:
            team = held.enter_context(joined(backend.device))
            team.as_leader(lambda: open_images(data, settings, workers)[1])  # the rest then find it cached
        images, record = open_images(data, settings, workers)
        if record.fingerprint != team.as_leader(lambda: record.fingerprint):
            raise BadInput(f"{record.path} holds other images here than on the first machine. Copy them again.")
        batch_order(settings, images)
        folder = out or team.as_leader(lambda: Parent(DEFAULT_RUNS).folder_for(settings, record.fingerprint))
        train_run(
            folder,
            settings,
            record,
            lambda: InceptionTrainer(settings, images, backend, team),
            force,
            progress,
            team,
            tensorboard,
            until,
        )
    return folder


def network_size(settings: InceptionSettings, data: Path | None = None) -> tuple[int, int]:
    """The number of classes and of parameters. Without data, the classes are ImageNet's or Imagenette's."""
    from bnrepro.inception.network import build_network, count_parameters

    _check_norm(settings)
    classes = len(list_images(data).classes) if data else {"paper": 1000, "small": 10}[settings.preset]
    return classes, count_parameters(build_network(settings, classes))
