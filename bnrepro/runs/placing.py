"""Find a run by its settings, so that a command never meets another run under the name that it derives."""

import hashlib
import json
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from bnrepro.errors import BadInput
from bnrepro.runs.folder import RECORD, RESULT
from bnrepro.runs.record import ResultRecord, RunRecord
from bnrepro.settings import Settings


def _digest(settings: Settings, fingerprint: str, numerics_version: int) -> str:
    """Of all that tells one run from another. A run can grow, so its steps do not."""
    identity = [settings.command, settings.model_dump(exclude={"steps"}), fingerprint, numerics_version]
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()


def _digest_in(folder: Path) -> str | None:
    with suppress(BadInput):  # training names any damage, if it comes to this folder
        record = RunRecord.read(folder / RECORD)
        return _digest(record.settings, record.data.fingerprint, record.numerics_version)
    return None


class Parent:
    """A folder in which commands name the runs themselves. It is read once."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def _folders(self) -> dict[str | None, Path]:
        """By digest. A folder that the user named is the user's, and is found only by its name."""
        return {_digest_in(folder): folder for folder in sorted(self.path.glob("*_seed-*"))}

    def folder_for(self, settings: Settings, fingerprint: str) -> Path:
        """Where this run is, or where it is to go."""
        digest = _digest(settings, fingerprint, settings.numerics_version)
        named = self.path / settings.run_name(fingerprint)
        if (held := _digest_in(named)) == digest:
            return named
        return self._folders.get(digest, named.with_name(f"{named.name}_{digest[:6]}") if held else named)

    def ensemble_folder(self, ensemble: ResultRecord) -> Path:
        for file in sorted(self.path.glob(f"ensemble-of-*/{RESULT}")):
            if ResultRecord.read(file).subject == ensemble.subject:
                return file.parent
        digest = hashlib.sha256(repr(ensemble.subject).encode()).hexdigest()
        return self.path / f"ensemble-of-{len(ensemble.members)}_{digest[:8]}"
