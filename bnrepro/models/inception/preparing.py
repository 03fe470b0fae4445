"""Check an Inception run, and set up its processes. Bad input is refused before torch's slow import."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bnrepro.data.photos.image_folder import list_images
from bnrepro.errors import BadInput
from bnrepro.machine import usable_memory
from bnrepro.models.inception.architecture import STEM_CHANNELS, TOWER_UNITS, scaled
from bnrepro.models.inception.dataset import batch_order, decoding_workers, open_images
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.models.norms import NORM_TITLES
from bnrepro.models.trainer import DataRecord, ProcessGroup, Training

if TYPE_CHECKING:
    from bnrepro.runs.execution import Execution

_CLASSES_OF_PRESET = {"paper": 1000, "small": 10}
_BYTES_A_GRADIENT = 4
_COPIES_WHILE_SAVING = 4  # of the gradients in flight, while a checkpoint is written or read


def launched_processes() -> int:
    """Return how many processes torchrun has started on this command."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1


def check_run(settings: InceptionSettings, data: Path | None, opened: dict[Any, Any]) -> DataRecord:
    """Return the record of the run's data, or raise BadInput if the run cannot start.

    `opened` keeps the images from call to call, so that a sweep opens each data set once.
    """
    key = (data, settings.preset, settings.image_size, settings.holdout)
    if key not in opened:
        opened[key] = open_images(data, settings, decoding_workers())
    images, record = opened[key]
    batch_order(settings, images)  # which refuses a batch larger than the data
    _check_norm(settings)
    _check_memory(settings, record.classes)
    return record


def _check_norm(settings: InceptionSettings) -> None:
    """Try a user's own layer on the largest and the smallest maps that it will get."""
    if settings.norm in NORM_TITLES:
        return
    from bnrepro.models.torch_training import check_norm

    check_norm(settings, (settings.batch_size, scaled(STEM_CHANNELS[0], settings.width), 5, 5))
    if settings.side_tower:
        try:
            check_norm(settings, (settings.batch_size, scaled(TOWER_UNITS, settings.width), 1, 1), warn=False)
        except BadInput as error:
            raise BadInput(f"{error}\nThe side tower has maps of one position. Add --no-side-tower.") from error


def _check_memory(settings: InceptionSettings, classes: int) -> None:
    """Refuse a staleness whose gradients in flight cannot fit. Each process on this machine holds them all."""
    if not settings.staleness:
        return
    from bnrepro.models.inception.network import build_network, count_parameters

    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    parameters = count_parameters(build_network(settings, classes))
    bytes_a_step = parameters * _BYTES_A_GRADIENT * _COPIES_WHILE_SAVING * processes
    needed = settings.staleness * bytes_a_step
    if needed > usable_memory():
        raise BadInput(
            f"--staleness {settings.staleness} needs {needed / 1e9:.1f} GB of memory for the gradients on their way, "
            f"but there are {usable_memory() / 1e9:.1f} GB here. "
            f"Lower --width, or take a --staleness under {int(usable_memory() / bytes_a_step)}."
        )


@contextmanager
def prepared(settings: InceptionSettings, data: Path | None, execution: "Execution") -> Iterator[Training]:
    """Check the run, join its processes, and yield it ready to start. Under torchrun, every process calls this."""
    if settings.processes != launched_processes():
        raise BadInput(
            f"The settings are for {settings.processes} processes, but {launched_processes()} were started. "
            "Start as many with torchrun."
        )
    workers = decoding_workers(execution.workers)
    _check_norm(settings)
    with ExitStack() as held:
        from bnrepro.models.inception.backend import choose_backend
        from bnrepro.models.inception.distributed import joined
        from bnrepro.models.inception.trainer import InceptionTrainer

        backend = choose_backend(execution, settings)
        processes = ProcessGroup()
        if settings.processes > 1:
            processes = held.enter_context(joined(backend))
            processes.as_leader(lambda: open_images(data, settings, workers)[1])  # the rest then find it cached
        images, record = open_images(data, settings, workers)
        leaders_fingerprint = processes.as_leader(lambda: record.fingerprint)
        if record.fingerprint != leaders_fingerprint:
            raise BadInput(f"{record.path} holds other images here than on the first machine. Copy them again.")
        batch_order(settings, images)  # which refuses a batch larger than the data
        _check_memory(settings, record.classes)
        yield Training(record, lambda: InceptionTrainer(settings, images, backend, processes), processes)


def network_size(settings: InceptionSettings, data: Path | None = None) -> tuple[int, int]:
    """Return the numbers of classes and of parameters. Without data, the classes are ImageNet's or Imagenette's."""
    from bnrepro.models.inception.network import build_network, count_parameters

    _check_norm(settings)
    classes = len(list_images(data).classes) if data else _CLASSES_OF_PRESET[settings.preset]
    return classes, count_parameters(build_network(settings, classes))
