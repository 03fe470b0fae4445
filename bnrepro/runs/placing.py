"""Find a run by its settings, so that a command never meets another run under the name that it derives."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from bnrepro.errors import BadInput
from bnrepro.runs.folder import RECORD, RESULT
from bnrepro.runs.record import ResultRecord, RunRecord
from bnrepro.runs.upgrade import is_derived_name, settings_not_in_former_tags
from bnrepro.settings import Settings

_TAG_LENGTH = 6  # of the digest that tells a run from another with the same name


def _digest(settings: Settings, fingerprint: str, numerics_version: int, leave_out: Collection[str] = ()) -> str:
    """Hash all that tells one run from another. A run can grow, so its steps are left out."""
    values = settings.model_dump(exclude={"steps", *leave_out})
    identity = [settings.command, values, fingerprint, numerics_version]
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()


def _digest_in(folder: Path) -> str | None:
    """Return the digest of the run in that folder, or None if there is no readable run."""
    with suppress(BadInput):  # training names any damage, if it comes to this folder
        record = RunRecord.read(folder / RECORD)
        return _digest(record.settings, record.data.fingerprint, record.numerics_version)
    return None


def _could_be_derived(name: str, settings: Settings, fingerprint: str) -> bool:
    """Return whether bnrepro could have given the run that name, with or without a tag. Any other is the user's."""
    for leave_out in ((), settings_not_in_former_tags(settings.command)):
        tag = _digest(settings, fingerprint, settings.numerics_version, leave_out)[:_TAG_LENGTH]
        name = name.removesuffix(f"_{tag}")
    return is_derived_name(name, settings, fingerprint)


class RunsDirectory:
    """A folder in which commands name the runs themselves. It is read once."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def _folders_by_digest(self) -> dict[str | None, list[Path]]:
        folders = defaultdict(list)
        for folder in sorted(self.path.glob("*_seed-*")):
            folders[_digest_in(folder)].append(folder)
        return folders

    def folder_for(self, settings: Settings, fingerprint: str) -> Path:
        """Return where this run is, or where it is to go. A copy that the user has renamed is never taken."""
        digest = _digest(settings, fingerprint, settings.numerics_version)
        named = self.path / settings.run_name(fingerprint)
        digest_there = _digest_in(named)
        if digest_there == digest:
            return named
        for folder in self._folders_by_digest.get(digest, []):
            if _could_be_derived(folder.name, settings, fingerprint):
                return folder
        # The name does not show a layer's code, and a sweep may have planned it for another version.
        has_own_layer = bool(getattr(settings, "layer_digest", ""))
        if digest_there or has_own_layer:
            return named.with_name(f"{named.name}_{digest[:_TAG_LENGTH]}")
        return named

    def ensemble_folder(self, ensemble: ResultRecord) -> Path:
        """Return where this ensemble's results are, or where they are to go."""
        for file in sorted(self.path.glob(f"ensemble-of-*/{RESULT}")):
            is_derived = re.fullmatch(r"ensemble-of-\d+_[0-9a-f]{8}", file.parent.name)
            if is_derived and ResultRecord.read(file).subject == ensemble.subject:
                return file.parent
        digest = hashlib.sha256(repr(ensemble.subject).encode()).hexdigest()
        return self.path / f"ensemble-of-{len(ensemble.members)}_{digest[:8]}"
