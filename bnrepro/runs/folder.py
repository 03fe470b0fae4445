"""A run's folder: its files, its lock, and whether a command may train in it."""

import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from bnrepro.errors import BadInput, Busy
from bnrepro.files import relative
from bnrepro.models.kinds import KINDS
from bnrepro.models.trainer import DataRecord, State, rows_until
from bnrepro.runs.checkpoint import load_checkpoint
from bnrepro.runs.record import COMPLETE, ResultRecord, RunRecord
from bnrepro.runs.tables import read_cells, unreadable_log
from bnrepro.settings import Settings, dashed, spell
from bnrepro.signals import cleaned_up_at_a_stop

DEFAULT_RUNS = Path("results/runs")

RECORD = "run.json"
RESULT = "result.json"
METRICS = "metrics.csv"
ACTIVATIONS = "activations.csv"
QUANTILES = "quantiles.csv"
GRADIENTS = "gradients.csv"
TIMING = "timing.csv"
MEASUREMENTS = "measurements.csv"
CHECKPOINT = "checkpoint.safetensors"
BOARD = "tensorboard"
MANIFEST = "sweep.json"
SUMMARY = "summary.csv"
RACE = "race.json"
# The folders of a race's runs.
TRIALS = "trials"
FINALS = "finals"

_OWN_FILES = (CHECKPOINT, METRICS, ACTIVATIONS, f"{ACTIVATIONS}.gz", QUANTILES, GRADIENTS, TIMING, MEASUREMENTS, RECORD)
_LOCK = ".lock"
_SECONDS_OF_SILENCE = 120  # twice the longest time between a live run's checkpoints

_REMEDY = "Choose another --out, or replace that run with --force."


@dataclass(frozen=True)
class RunFolder:
    """The folder of one run, which need not exist yet."""

    path: Path

    def read_record(self) -> RunRecord:
        """Return the content of run.json. Raises BadInput if it is missing or damaged."""
        return RunRecord.read(self.path / RECORD)

    def read_trained(self) -> tuple[RunRecord, int, State]:
        """Return the record, and the step and weights of the latest checkpoint."""
        if not (self.path / RECORD).is_file():
            raise BadInput(f"{self.path} is not a run: it has no {RECORD}. `bnrepro runs` lists the runs.")
        record = self.read_record()
        if record.status == "diverged":
            raise BadInput(f"{self.path} diverged, so it has no network to measure. Choose another run.")
        if not (self.path / CHECKPOINT).is_file():
            raise BadInput(f"{self.path} has no checkpoint. Train it again:\n  {self.command_to_train_again(record)}")
        position, state = load_checkpoint(self.path / CHECKPOINT)
        return record, position.step, state

    def claim_for(self, result: ResultRecord) -> None:
        """Make this the result's folder. Raises BadInput if it holds a run, or another result."""
        file = self.path / RESULT
        holds_another_result = file.exists() and ResultRecord.read(file).subject != result.subject
        if holds_another_result or (self.path / RECORD).exists():
            raise BadInput(f"{self.path} holds something else. Choose another --out.")
        result.write(file)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Make the folder if need be, and hold its lock. Raises Busy if another process has it."""
        # The wait outlasts another process's look at whether the run is live.
        lock = FileLock(self.path / _LOCK, timeout=1)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            self._refuse_if_abandoned()
            raise Busy(f"Another process is working in {self.path}. Wait for it, or stop it.") from None
        except OSError as error:
            raise BadInput(f"Cannot write to {self.path}: {error.strerror}. Choose another --out.") from None
        try:
            with cleaned_up_at_a_stop(lock.release):
                yield
        finally:
            lock.release()

    def is_live(self) -> bool:
        """Return whether a process holds the lock. In a read-only folder we cannot look, and assume so."""
        if not (self.path / _LOCK).exists():
            return False
        with suppress(Timeout, OSError), FileLock(self.path / _LOCK, timeout=0):
            return False
        return True

    def wait_until_free(self) -> None:
        """Wait until no process holds the lock. Raises BadInput if the lock seems abandoned."""
        while self.is_live():
            self._refuse_if_abandoned()
            time.sleep(0.2)

    def _refuse_if_abandoned(self) -> None:
        """Raise BadInput if the folder is marked as in use, but nothing has been written there for long.

        Without flock, the lock is a marker that names its holder, and it outlives a job killed on another node.
        """
        with suppress(OSError):  # a file that vanishes is a sign of life
            now = time.time()
            last_written = max((path.stat().st_mtime for path in self.path.iterdir()), default=now)
            silence = now - last_written
            is_marker = (self.path / _LOCK).stat().st_size > 0
            if is_marker and silence > _SECONDS_OF_SILENCE:
                raise BadInput(
                    f"{self.path} is marked as in use, but nothing was written there for {silence / 60:.0f} minutes. "
                    f"If no job on any machine is training it, remove {self.path / _LOCK} and try again."
                )

    def own_files(self) -> list[str]:
        """Return the names of those of a run's files that are in the folder."""
        return [name for name in _OWN_FILES if (self.path / name).exists()]

    def stored_run(self) -> RunRecord | None:
        """Return the record of the run in the folder, or None if the folder is free.

        Raises:
            BadInput: If it has files under our names, but not our record. Those are another tool's.
        """
        if (self.path / RECORD).is_file():
            return self.read_record()
        if strays := self.own_files():
            raise BadInput(f"{self.path} holds a {strays[0]} but no {RECORD}. Move it, or choose another --out.")
        return None

    def remove_run(self) -> None:
        """Remove the run. Only our own files go, and only where our record shows that they are ours."""
        self.stored_run()
        for name in _OWN_FILES:
            (self.path / name).unlink(missing_ok=True)
        self.remove_events()

    def remove_events(self) -> None:
        """Remove the files that were written for TensorBoard."""
        for events in (self.path / BOARD).glob("events.out.tfevents.*"):
            events.unlink()

    def command_to_train_again(self, record: RunRecord) -> str:
        """Return the command that replaces this run with one of the same settings, engine and precision."""
        accepted = KINDS[record.command].execution_keys
        execution = {key: record.execution.get(key) for key in ("engine", "precision") if key in accepted}
        data = relative(record.data.path) if record.data.path else None
        return record.settings.command_line(data, **execution, out=relative(self.path), force=True)

    def describe_damage(self, record: RunRecord, logged: Collection[int]) -> str | None:
        """Say what a complete run's metrics.csv lacks, given its steps, and the remedy. None if it is whole."""
        missing = missing_rows(record, logged)
        if not missing:
            return None
        rows = f"the row of step {missing[0]:,}"
        if len(missing) > 1:
            rows += f", and {len(missing) - 1:,} more"
        return (
            f"{relative(self.path / METRICS)} lacks {rows}. Restore the file, or train the run again:\n"
            f"  {self.command_to_train_again(record)}"
        )

    def refuse_lack_of_room(self, state: State) -> None:
        """Raise BadInput unless the disk can hold two checkpoints. A new one is written beside the old one."""
        checkpoint_bytes = sum(array.nbytes for array in state.values())
        needed = checkpoint_bytes if (self.path / CHECKPOINT).exists() else 2 * checkpoint_bytes
        usage = shutil.disk_usage(self.path)
        if usage.total and needed > usage.free:  # some network file systems report no size
            raise BadInput(
                f"This run's checkpoints need {needed / 1e6:,.0f} MB, but {usage.free / 1e6:,.0f} MB are free for "
                f"{self.path}. Free some space, or choose another --out."
            )

    def remove_partial_files(self) -> None:
        """Remove the temporary files that a process has left, if it was killed while it wrote."""
        eight_hex_digits = "[0-9a-f]" * 8
        for partial in self.path.glob(f".*{eight_hex_digits}.partial"):
            partial.unlink()

    def earlier_run(self, settings: Settings, data: DataRecord) -> RunRecord | None:
        """Return the record of this very run if the folder holds it, or None if the folder is free.

        Raises:
            BadInput: If it holds another run, or one that is damaged or cannot be brought to `settings.steps`.
        """
        record = self.stored_run()
        if record is None:
            return None
        if differences := _differences(record, settings, data):
            raise BadInput(f"{self.path} holds another run: {'; '.join(differences)}. {_REMEDY}")
        if not needs_training(record, settings):
            if damage := self.describe_damage(record, _logged_steps(self.path / METRICS)):
                raise BadInput(damage)
            return record
        if record.steps_done > settings.steps:
            raise BadInput(f"{self.path} is already at step {record.steps_done:,}. Ask for more --steps. {_REMEDY}")
        if record.steps_done and not (self.path / CHECKPOINT).exists():
            raise BadInput(f"{self.path} has no checkpoint to continue from. {_REMEDY}")
        return record


def require_removable(folders: Collection[RunFolder]) -> None:
    """Refuse unless every one of them can be removed, so that a refusal comes before anything is lost."""
    for folder in folders:
        folder.stored_run()
        with folder.locked():
            pass


def remove_runs(folders: Collection[RunFolder]) -> None:
    """Remove all these runs before any trains again, so that a stopped command can be resumed without --force."""
    require_removable(folders)
    for folder in folders:
        with folder.locked():
            folder.remove_run()


def refuse_to_overwrite_run_file(path: Path) -> None:
    """Raise BadInput if the path names a file of a run, a sweep or a race. Only their own commands touch those."""
    real = path.resolve()
    folder = real.parent
    protected: set[str] = set()
    if (folder / RECORD).exists() or (folder / RESULT).exists():
        protected |= {*_OWN_FILES, RESULT}
    if (folder / MANIFEST).exists():
        protected |= {MANIFEST, SUMMARY}
    if (folder / RACE).exists():
        protected.add(RACE)
    if real.name.lower() in protected:
        raise BadInput(f"{path} is the name of a file of the runs in that folder. Choose another --out.")


def needs_training(record: RunRecord | None, settings: Settings) -> bool:
    """Return whether the run has steps left to take. One that diverged has none."""
    if record is None or record.status not in COMPLETE:
        return True
    return record.status == "finished" and record.steps_done < settings.steps


def missing_rows(record: RunRecord, logged: Collection[int]) -> list[int]:
    """Return the steps that a complete run's metrics.csv should have, and does not."""
    if not record.is_trained_by_us:
        return []
    # The loop of every release logs the early rows, and records when it started. Another program need do neither.
    written_by_our_loop = bool(record.timings.started)
    expected = rows_until(record.steps_done - 1, record.settings, early=written_by_our_loop)
    if record.status == "finished":
        expected.add(record.steps_done)
    return sorted(expected.difference(logged))


def _logged_steps(path: Path) -> list[int]:
    if not path.exists():
        return []
    header, rows, _ = read_cells(path, ["step"])
    try:
        return [int(float(row[header.index("step")])) for row in rows]
    except (ValueError, OverflowError):
        raise unreadable_log(path, "its steps are not all plain numbers") from None


def _differences(record: RunRecord, settings: Settings, data: DataRecord) -> list[str]:
    """Return a phrase for each way in which the stored run is not the one asked for. Its steps may differ."""
    if record.command != settings.command:
        return [f"it was made by {record.command}"]
    stored = record.settings.model_dump()
    differences = []
    for key, wanted in settings.model_dump().items():
        if key != "steps" and stored[key] != wanted:
            differences.append(f"{dashed(key)} is {spell(stored[key])} there and {spell(wanted)} here")
    if record.numerics_version != settings.numerics_version:
        differences.append(f"numerics_version is {record.numerics_version} there and {settings.numerics_version} here")
    if record.data.fingerprint != data.fingerprint:
        differences.append(
            f"the data is {record.data.name} ({record.data.fingerprint[:8]}) there "
            f"and {data.name} ({data.fingerprint[:8]}) here"
        )
    return differences
