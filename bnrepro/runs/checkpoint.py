"""A run's state between two steps. It is stored as safetensors, so opening it executes nothing."""

import json
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from bnrepro.errors import BadInput
from bnrepro.files import write_whole
from bnrepro.models.trainer import State
from bnrepro.runs.upgrade import predates_checksums

LogMark = tuple[int, str]  # a log's size in bytes, and its SHA-256


@dataclass
class Position:
    """The loop's own state, taken before the step's row is logged."""

    step: int = 0
    loss_sum: float = 0.0  # of the training steps since the last row
    loss_count: int = 0
    logs: dict[str, LogMark] = field(default_factory=dict)  # by file name


def save_checkpoint(path: Path, position: Position, state: State) -> None:
    """Write the trainer's arrays, with the loop's position and a checksum as their metadata."""
    arrays = {name: np.asarray(array, order="C") for name, array in state.items()}
    metadata = vars(position) | {"checksum": _checksum(position, arrays)}
    write_whole(path, safetensors.numpy.save(arrays, metadata={"position": json.dumps(metadata)}))


def load_checkpoint(path: Path) -> tuple[Position, State]:
    """Return the loop's position and the trainer's arrays. Raises BadInput if the file is damaged."""
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            names = file.keys()
            metadata = json.loads(file.metadata()["position"])
            state = {name: file.get_tensor(name) for name in names}
        position = Position(**{key: value for key, value in metadata.items() if key != "checksum"})
        if not predates_checksums(metadata) and metadata["checksum"] != _checksum(position, state):
            raise ValueError("it is damaged, since its content does not match its checksum")
        return position, state
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError, AttributeError) as error:
        raise BadInput(f"Cannot read {path}: {error}. Train the run again with --force.") from None


def _checksum(position: Position, state: State) -> int:
    checksum = zlib.crc32(json.dumps(vars(position)).encode())
    for name in sorted(state):
        checksum = zlib.crc32(name.encode(), checksum)
        checksum = zlib.crc32(state[name].ravel().data, checksum)
    return checksum
