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
        KINDS[settings.command].prepared(settings, data, execution) as (record, make_trainer, processes),
    ):
        folder = out or processes.as_leader(
            lambda: RunsDirectory(DEFAULT_RUNS).folder_for(settings, record.fingerprint)
        )
        train_run(folder, settings, record, make_trainer, force, progress, processes, tensorboard, until)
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

        def look() -> RunRecord | None:
            if not force:
                return folder.earlier_run(settings, data)
            folder.stored_run()  # refuses what is not ours to replace
            return None

        def claim() -> RunRecord | None:
            if not needs_training(earlier := look(), settings):  # needs no lock, so works where read-only
                return earlier
            held.enter_context(folder.locked())
            return look()

        earlier = processes.as_leader(claim)
        if not needs_training(earlier, settings):
            processes.as_leader(lambda: _revisit(folder, settings, tensorboard))
            return

        trainer = held.enter_context(closing(make_trainer()))
        processes.as_leader(lambda: folder.refuse_lack_of_room(trainer.state()))
        position, state = processes.as_leader(lambda: _saved(folder) if earlier else (Position(), None))
        if state is not None:
            _restore(trainer, state, folder)
            log.info("Resuming %s from step %s.", path, f"{position.step:,}")
        record = RunRecord(
            command=settings.command,
            numerics_version=settings.numerics_version,
            status="running",
            settings=settings,
            data=data,
            accuracy=earlier.accuracy if earlier else None,
            execution=trainer.execution | _other_precision(earlier, trainer),
            timings=earlier.timings if earlier else Timings(),
        )
        writer = Writer()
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
                status = _train(trainer, settings, position, writer, processes, progress, path.name, until, stop)
                writer.mark(status, position.step)
            except BaseException as error:
                failed = isinstance(error, Exception)
                with suppress(OSError):  # the disk may be the very thing that failed
                    writer.mark("failed" if failed else "interrupted", error=str(error) if failed else None)
                if failed and finished_run and record.steps_done <= first_step:
                    with suppress(OSError):
                        finished_run.put_back()
                if isinstance(error, OSError):
                    raise RunFailed(f"{path} stopped: {error}. Mend that. {RESUMES}") from error
                raise
            processes.maximum(0)  # no process returns before the record is complete


def _other_precision(earlier: RunRecord | None, trainer: Trainer) -> dict[str, str | int]:
    """A run that goes on in another precision has had both, and figures say so."""
    before = earlier.precisions - {trainer.execution.get("precision")} if earlier and earlier.steps_done else set()
    return {"earlier_precision": before.pop()} if before else {}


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


def _saved(folder: RunFolder) -> tuple[Position, State | None]:
    checkpoint = folder.path / CHECKPOINT
    return load_checkpoint(checkpoint) if checkpoint.exists() else (Position(), None)


def _restore(trainer: Trainer, state: State, folder: RunFolder) -> None:
    stored = {name: array.shape for name, array in state.items() if not name.startswith(POOLED)}
    if stored != {name: array.shape for name, array in trainer.state().items()}:
        raise BadInput(f"{folder.path / CHECKPOINT} belongs to another network. Start again with --force.")
    trainer.restore(state)


def _train(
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
    """A checkpoint precedes its step's row. So a run that is continued logs just what a longer one would."""
    note = ""
    while True:
        if position.step == 0 or position.step == next_row(position.step - 1, settings):
            measurement = trainer.measure(position.step)
            if not math.isfinite(measurement.loss):
                return "diverged"
            if until and writer.would_reach(until, measurement):
                settings = settings.replace(steps=position.step)
                writer.shorten(settings)
                writer.checkpoint(position, trainer)
            writer.log(position, measurement)
            position.loss_sum, position.loss_count = 0.0, 0
            note = f"accuracy {measurement.accuracy:.2%}"
        progress(Progress(name, position.step, settings.steps, note))
        if position.step >= settings.steps:
            return "finished"

        count = min(trainer.stride, next_row(position.step, settings) - position.step)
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

        signal_number = processes.maximum(stop.signal_number)
        writer.checkpoint(position, trainer, if_due=not signal_number and position.step < settings.steps)
        if signal_number:
            raise Stopped(signal_number)
