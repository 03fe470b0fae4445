"""The one training loop: logging, checkpoints, resume, signals and progress, for any trainer."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from bnrepro.errors import RESUMES, BadInput, RunFailed, Stopped, explaining_lack_of_memory
from bnrepro.machine import using_a_core
from bnrepro.models.kinds import KINDS
from bnrepro.models.trainer import POOLED, DataRecord, ProcessGroup, State, Trainer, next_row
from bnrepro.progress import Progress, ProgressCallback, no_progress
from bnrepro.runs.board import Board, check_installed
from bnrepro.runs.checkpoint import Position, load_checkpoint
from bnrepro.runs.execution import AUTOMATIC, Execution
from bnrepro.runs.folder import CHECKPOINT, DEFAULT_RUNS, RECORD, RunFolder, needs_training
from bnrepro.runs.placing import RunsDirectory
from bnrepro.runs.record import RunRecord, Status, Timings
from bnrepro.runs.writer import FinishedRun, FolderWriter, Writer
from bnrepro.settings import Settings
from bnrepro.signals import StopRequest, deferred_signals

log = logging.getLogger(__name__)

_ALONE = ProcessGroup()


def train(
    settings: Settings,
    data: Path | None = None,
    out: Path | None = None,
    execution: Execution = AUTOMATIC,
    force: bool = False,
    progress: ProgressCallback = no_progress,
    tensorboard: bool = False,
    until: float | None = None,
) -> Path:
    """Train, resume or continue a run of any kind, and return its folder."""
    # The core is taken before torch's slow import, so that runs started together see each other.
    with (
        using_a_core(),
        KINDS[settings.command].prepared(settings, data, execution) as (data_record, make_trainer, processes),
    ):
        if out:
            folder = out
        else:
            runs = RunsDirectory(DEFAULT_RUNS)
            folder = processes.as_leader(lambda: runs.folder_for(settings, data_record.fingerprint))
        train_run(folder, settings, data_record, make_trainer, force, progress, processes, tensorboard, until)
    return folder


@explaining_lack_of_memory()
def train_run(
    path: Path,
    settings: Settings,
    data: DataRecord,
    make_trainer: Callable[[], Trainer],
    force: bool = False,
    progress: ProgressCallback = no_progress,
    processes: ProcessGroup = _ALONE,
    tensorboard: bool = False,
    until: float | None = None,
) -> None:
    """Bring the run in `path` to `settings.steps`: start it, resume it, or find it done.

    It ends sooner, as a shorter run, once its accuracy has reached `until`.
    """
    folder = RunFolder(path)
    if tensorboard:
        check_installed()
    with ExitStack() as held:
        earlier = processes.as_leader(lambda: _lock_unless_done(folder, settings, data, force, held))
        if not needs_training(earlier, settings):
            processes.as_leader(lambda: _revisit(folder, settings, tensorboard))
            return

        trainer = held.enter_context(closing(make_trainer()))
        processes.as_leader(lambda: folder.refuse_lack_of_room(trainer.state()))
        position, state = processes.as_leader(lambda: _starting_point(folder, earlier))
        if state is not None:
            _restore(trainer, state, folder)
            log.info("Resuming %s from step %s.", path, f"{position.step:,}")
        record = _running_record(settings, data, trainer, earlier)
        writer = Writer()  # which writes nothing. Only the leading process replaces it
        finished_run: FinishedRun | None = None
        first_step = position.step

        def begin_writing() -> None:
            nonlocal writer, finished_run
            if force:  # only now, when nothing about the new run can be refused any more
                folder.remove_run()
            if earlier and earlier.status == "finished":
                finished_run = FinishedRun(path, position)
            writer = FolderWriter(folder, record, position, tensorboard)

        with deferred_signals() as stop:
            try:
                processes.as_leader(begin_writing)
                status = _take_steps(trainer, settings, position, writer, processes, progress, path.name, until, stop)
                writer.mark(status, position.step)
            except BaseException as error:
                _record_early_end(writer, error)
                has_new_checkpoint = record.steps_done > first_step
                if isinstance(error, Exception) and finished_run and not has_new_checkpoint:
                    with suppress(OSError):
                        finished_run.put_back()
                if isinstance(error, OSError):
                    raise RunFailed(f"{path} stopped: {error}. Mend that. {RESUMES}") from error
                raise
            processes.maximum(0)  # no process returns before the record is complete


def _earlier_run(folder: RunFolder, settings: Settings, data: DataRecord, force: bool) -> RunRecord | None:
    """Return the record of the run to go on from, or None if the run starts afresh."""
    if force:
        folder.stored_run()  # refuses what is not ours to replace
        return None
    return folder.earlier_run(settings, data)


def _lock_unless_done(
    folder: RunFolder, settings: Settings, data: DataRecord, force: bool, held: ExitStack
) -> RunRecord | None:
    """Lock the folder for as long as `held` is open, and return the record of the run to go on from.

    A run that is done is not locked, so its folder may be read-only.
    """
    earlier = _earlier_run(folder, settings, data, force)
    if not needs_training(earlier, settings):
        return earlier
    held.enter_context(folder.locked())
    return _earlier_run(folder, settings, data, force)  # another process may have trained it meanwhile


def _running_record(settings: Settings, data: DataRecord, trainer: Trainer, earlier: RunRecord | None) -> RunRecord:
    """Return the record of a run that is about to train, with what it inherits from its `earlier` record."""
    execution = dict(trainer.execution)
    if earlier and earlier.steps_done:
        other_precisions = earlier.precisions - {execution.get("precision")}
        if other_precisions:  # the run has then had both, and figures say so
            execution["earlier_precision"] = other_precisions.pop()
    return RunRecord(
        command=settings.command,
        numerics_version=settings.numerics_version,
        status="running",
        settings=settings,
        data=data,
        accuracy=earlier.accuracy if earlier else None,
        execution=execution,
        timings=earlier.timings if earlier else Timings(),
    )


def _record_early_end(writer: Writer, error: BaseException) -> None:
    """Mark the run as failed after an error, or as interrupted after a signal."""
    with suppress(OSError):  # the disk may be the very thing that failed
        if isinstance(error, Exception):
            writer.mark("failed", error=str(error))
        else:
            writer.mark("interrupted")


def _revisit(folder: RunFolder, settings: Settings, tensorboard: bool) -> None:
    """Say that a run is complete, and bring up to date what needs no training."""
    record = folder.read_record()
    if record.status != "diverged":
        log.info("%s is already done. A larger --steps continues it, and --force replaces it.", folder.path)
    else:
        log.info("%s is already done: it diverged. --force replaces it.", folder.path)
        if settings.steps > record.settings.steps:  # a longer run would have ended there too
            with suppress(BadInput), folder.locked():
                record.model_copy(update={"settings": settings}).write(folder.path / RECORD)
    if tensorboard:
        Board(folder).close()


def _starting_point(folder: RunFolder, earlier: RunRecord | None) -> tuple[Position, State | None]:
    """Return the earlier run's checkpoint, or step 0 and no state if there is none."""
    checkpoint = folder.path / CHECKPOINT
    if earlier and checkpoint.exists():
        return load_checkpoint(checkpoint)
    return Position(), None


def _restore(trainer: Trainer, state: State, folder: RunFolder) -> None:
    """Load a checkpoint's state into the trainer. Raises BadInput if its arrays have other names or shapes."""
    stored_shapes = {name: array.shape for name, array in state.items() if not name.startswith(POOLED)}
    expected_shapes = {name: array.shape for name, array in trainer.state().items()}
    if stored_shapes != expected_shapes:
        raise BadInput(f"{folder.path / CHECKPOINT} belongs to another network. Start again with --force.")
    trainer.restore(state)


def _gets_a_row(step: int, settings: Settings) -> bool:
    return step == 0 or step == next_row(step - 1, settings)


def _take_steps(
    trainer: Trainer,
    settings: Settings,
    position: Position,
    writer: Writer,
    processes: ProcessGroup,
    progress: ProgressCallback,
    name: str,
    until: float | None,
    stop: StopRequest,
) -> Status:
    """Train from `position` until the run finishes or diverges, and return which it did.

    A checkpoint precedes its step's row. So a run that is continued logs just what a longer one would.

    Raises:
        Stopped: After a signal, once the checkpoint is saved.
    """
    note = ""
    while True:
        if _gets_a_row(position.step, settings):
            measurement = trainer.measure(position.step)
            if not math.isfinite(measurement.loss):
                return "diverged"
            if until and writer.would_reach(until, measurement):
                settings = settings.replace(steps=position.step)
                writer.shorten(settings)
                writer.checkpoint(position, trainer)
            writer.log(position, measurement)
            position.loss_sum = 0.0
            position.loss_count = 0
            note = f"accuracy {measurement.accuracy:.2%}"
        progress(Progress(name, position.step, settings.steps, note))
        if position.step >= settings.steps:
            return "finished"

        steps_to_next_row = next_row(position.step, settings) - position.step
        count = min(trainer.stride, steps_to_next_row)
        began = time.perf_counter()
        losses = trainer.advance(position.step, count).tolist()
        writer.count_training(time.perf_counter() - began)
        for loss in losses:
            # One at a time, so that the sum does not depend on where a run was stopped.
            position.step += 1
            position.loss_sum += loss
            position.loss_count += 1
            if not math.isfinite(loss):
                return "diverged"

        signal_number = processes.maximum(stop.signal_number)  # a signal to one process stops them all
        if signal_number or position.step >= settings.steps:
            writer.checkpoint(position, trainer)
        else:
            writer.checkpoint(position, trainer, if_due=True)
        if signal_number:
            raise Stopped(signal_number)
