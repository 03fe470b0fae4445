"""Run tasks on this machine, in long-lived workers that pay for imports and data only once."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait

from bnrepro.errors import RESUMES, BnreproError, Stopped
from bnrepro.signals import deferred_signals, exit_at_once
from bnrepro.sweeps.plan import Tally, Task

log = logging.getLogger(__name__)

_SECONDS_TO_SAVE = 30  # for a worker that is asked to stop
_MOST_JOBS_ON_WINDOWS = 61  # there, a process can wait for only so many pipes at once


class _Worker:
    def __init__(self, gpu: int) -> None:
        context, self.gpu = multiprocessing.get_context("spawn"), gpu
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs,), daemon=True)
        with _ctrl_c_held_back():
            self.process.start()
        theirs.close()

    def give(self, task: Task) -> None:
        self.task = task
        with suppress(OSError):  # if it has died, the next read says so
            self.connection.send(task.on_gpu(self.gpu))


@contextmanager
def _ctrl_c_held_back() -> Iterator[None]:
    """A process started meanwhile inherits that, so Ctrl-C cannot break into its imports."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    resource_tracker.ensure_running()  # starting it would lift the mask
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def run_locally(tally: Tally, jobs: int, gpus: int = 0) -> None:
    if sys.platform == "win32" and jobs > _MOST_JOBS_ON_WINDOWS:
        jobs = _MOST_JOBS_ON_WINDOWS
        log.info("Windows allows at most %s jobs at a time.", jobs)
    queue = deque(tally.pending)
    busy: dict[Connection, _Worker] = {}
    everyone: list[_Worker] = []

    def employ(worker: _Worker | None = None) -> None:
        if queue:
            if worker is None:
                in_use = [each.gpu for each in busy.values()]
                everyone.append(worker := _Worker(min(range(max(1, gpus)), key=in_use.count)))
            worker.give(queue.popleft())
            busy[worker.connection] = worker

    with deferred_signals() as stop:
        try:
            for _ in range(jobs):
                employ()
            while busy and not stop.signal_number:
                for worker in [busy[each] for each in wait(list(busy), timeout=0.2)]:  # type: ignore[index]
                    kind, content = _hear(worker)
                    if kind == "progress":
                        tally.advance(worker.task, int(content))
                    elif kind in ("message", "warning"):
                        log.log(logging.INFO if kind == "message" else logging.WARNING, "%s", content)
                    elif kind in ("ended", "died") and not stop.signal_number:
                        del busy[worker.connection]
                        tally.end(worker.task, content)
                        employ(worker if kind == "ended" else None)
        finally:
            _dismiss(everyone)


def _hear(worker: _Worker) -> tuple[str, str]:
    try:
        return worker.connection.recv()
    except (EOFError, OSError):
        worker.process.join()
        return "died", f"its worker ended with status {worker.process.exitcode}. {RESUMES}"


def _dismiss(workers: list[_Worker]) -> None:
    for worker in workers:
        worker.process.terminate()
    deadline = time.monotonic() + _SECONDS_TO_SAVE
    for worker in workers:
        worker.process.join(max(0, deadline - time.monotonic()))
        worker.process.kill()
        worker.process.join()


def _serve(connection: Connection) -> None:
    def tell(kind: str, content: object) -> None:
        with suppress(OSError):  # the sweep is gone, and _follow_parent is about to end this too
            connection.send((kind, content))

    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            tell("message" if record.levelno < logging.WARNING else "warning", record.getMessage())

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the sweep decides what Ctrl-C means
    signal.signal(signal.SIGTERM, exit_at_once)
    threading.Thread(target=_follow_parent, daemon=True).start()
    logging.getLogger("bnrepro").addHandler(Forward())
    logging.getLogger("bnrepro").setLevel(logging.INFO)
    with suppress(EOFError, OSError, Stopped, KeyboardInterrupt):
        while True:
            task, failure = connection.recv(), None
            try:
                task.train(lambda progress: tell("progress", progress.total - progress.done))
            except Exception as error:
                failure = str(error) if isinstance(error, BnreproError | OSError) else traceback.format_exc()
            tell("ended", failure)


def _follow_parent() -> None:
    """End at once if the sweep is killed, so that the next call finds the run's lock free."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
