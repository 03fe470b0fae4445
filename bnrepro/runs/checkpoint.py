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


@dataclass
class Position:
    """The loop's own state, taken before the step's row is logged."""

    step: int = 0
    loss_sum: float = 0.0  # of the training steps since the last row
    loss_count: int = 0
    logs: dict[str, tuple[int, str]] = field(default_factory=dict)  # each log's size and SHA-256


def save_checkpoint(path: Path, position: Position, state: State) -> None:
    arrays = {name: np.asarray(array, order="C") for name, array in state.items()}
    described = vars(position) | {"checksum": _checksum(position, arrays)}
    write_whole(path, safetensors.numpy.save(arrays, metadata={"position": json.dumps(described)}))


def load_checkpoint(path: Path) -> tuple[Position, State]:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            names = file.keys()
            described = json.loads(file.metadata()["position"])
            checksum = described.pop("checksum", None)
            position, state = Position(**described), {name: file.get_tensor(name) for name in names}
        if checksum not in (None, _checksum(position, state)):
            raise ValueError("it is damaged, since its content does not match its checksum")
        return position, state
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError, AttributeError) as error:
        raise BadInput(f"Cannot read {path}: {error}. Train the run again with --force.") from None


def _checksum(position: Position, state: State) -> int:
    checksum = zlib.crc32(json.dumps(vars(position)).encode())
    for name in sorted(state):
        checksum = zlib.crc32(state[name].ravel().data, zlib.crc32(name.encode(), checksum))
    return checksum
