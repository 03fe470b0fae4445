"""Check an Inception run, and set up its processes. Bad input is refused before torch's slow import."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from bnrepro.data.photos.image_folder import list_images
from bnrepro.errors import BadInput
from bnrepro.models.inception.architecture import STEM_CHANNELS, scaled
from bnrepro.models.inception.dataset import batch_order, decoding_workers, open_images
from bnrepro.models.inception.settings import Execution, InceptionSettings
from bnrepro.models.norms import NORM_TITLES
from bnrepro.models.trainer import DataRecord, Team, Training

_AUTOMATIC = Execution()


def launched_processes() -> int:
    """How many processes torchrun has started on this command."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1


def check(settings: InceptionSettings, data: Path | None, opened: dict[Any, Any]) -> DataRecord:
    if (key := (data, settings.preset, settings.image_size, settings.holdout)) not in opened:
        opened[key] = open_images(data, settings, decoding_workers(_AUTOMATIC))
    images, record = opened[key]
    batch_order(settings, images)
    _check_norm(settings)
    return record


def _check_norm(settings: InceptionSettings) -> None:
    if settings.norm not in NORM_TITLES:
        from bnrepro.models.torch_training import check_norm

        check_norm(settings, (settings.batch_size, scaled(STEM_CHANNELS[0], settings.width), 5, 5))


@contextmanager
def prepared(settings: InceptionSettings, data: Path | None, execution: Execution) -> Iterator[Training]:
    """Under torchrun, every process calls this."""
    if settings.processes != launched_processes():
        raise BadInput(
            f"The settings are for {settings.processes} processes, but {launched_processes()} were started. "
            "Start as many with torchrun."
        )
    workers = decoding_workers(execution)
    _check_norm(settings)
    with ExitStack() as held:
        from bnrepro.models.inception.backend import choose_backend
        from bnrepro.models.inception.distributed import joined
        from bnrepro.models.inception.trainer import InceptionTrainer

        backend, team = choose_backend(execution, settings), Team()
        if settings.processes > 1:
            team = held.enter_context(joined(backend.device))
            team.as_leader(lambda: open_images(data, settings, workers)[1])  # the rest then find it cached
        images, record = open_images(data, settings, workers)
        if record.fingerprint != team.as_leader(lambda: record.fingerprint):
            raise BadInput(f"{record.path} holds other images here than on the first machine. Copy them again.")
        batch_order(settings, images)
        yield Training(record, lambda: InceptionTrainer(settings, images, backend, team), team)


def network_size(settings: InceptionSettings, data: Path | None = None) -> tuple[int, int]:
    """The number of classes and of parameters. Without data, the classes are ImageNet's or Imagenette's."""
    from bnrepro.models.inception.network import build_network, count_parameters

    _check_norm(settings)
    classes = len(list_images(data).classes) if data else {"paper": 1000, "small": 10}[settings.preset]
    return classes, count_parameters(build_network(settings, classes))
