"""Run tasks on this machine, in long-lived workers that pay for imports and data only once.

A worker is sent one task at a time through a pipe. It answers with pairs of a kind and a content:

    "progress"             the steps that are left
    "message", "warning"   a line that it logged
    "ended"                why the task failed, or None
"""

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
from bnrepro.signals import StopRequest, deferred_signals, exit_at_once
from bnrepro.sweeps.plan import Tally, Task

log = logging.getLogger(__name__)

_SECONDS_TO_SAVE = 30  # for a worker that is asked to stop
_MOST_JOBS_ON_WINDOWS = 61  # there, a process can wait for only so many pipes at once


class _Worker:
    """A process that trains one task after another, and our end of the pipe to it."""

    def __init__(self, gpu: int) -> None:
        self.gpu = gpu
        context = multiprocessing.get_context("spawn")
        self.connection, workers_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(workers_end,), daemon=True)
        with _ctrl_c_held_back():
            self.process.start()
        workers_end.close()

    def give(self, task: Task) -> None:
        self.task = task
        with suppress(OSError):  # if it has died, the next read says so
            self.connection.send(task.on_gpu(self.gpu))


@contextmanager
def _ctrl_c_held_back() -> Iterator[None]:
    """Block Ctrl-C within the block. A process started there inherits that, so nothing breaks into its imports."""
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
    """Train the tally's pending tasks, `jobs` at a time, spread over so many GPUs."""
    if sys.platform == "win32" and jobs > _MOST_JOBS_ON_WINDOWS:
        jobs = _MOST_JOBS_ON_WINDOWS
        log.info("Windows allows at most %s jobs at a time.", jobs)
    pool = _WorkerPool(tally, gpus)
    with deferred_signals() as stop:
        try:
            for _ in range(jobs):
                pool.start_next_task()
            while pool.busy and not stop.signal_number:
                for worker in pool.workers_with_news():
                    pool.hear(worker, stop)
        finally:
            _dismiss(pool.started)


class _WorkerPool:
    """The workers of one sweep, and the tasks that wait for one."""

    def __init__(self, tally: Tally, gpus: int) -> None:
        self.tally = tally
        self.gpus = gpus
        self.queue = deque(tally.pending)
        self.started: list[_Worker] = []
        self.busy: dict[Connection, _Worker] = {}

    def start_next_task(self, worker: _Worker | None = None) -> None:
        """Give the next task, if there is one, to this worker or else to a new one."""
        if not self.queue:
            return
        if worker is None:
            worker = _Worker(self._least_used_gpu())
            self.started.append(worker)
        worker.give(self.queue.popleft())
        self.busy[worker.connection] = worker

    def _least_used_gpu(self) -> int:
        in_use = [worker.gpu for worker in self.busy.values()]
        return min(range(self.gpus), key=in_use.count, default=0)

    def workers_with_news(self) -> list[_Worker]:
        """Wait a moment, and return the workers that have sent something or have died."""
        ready = wait(list(self.busy), timeout=0.2)
        return [self.busy[connection] for connection in ready]  # type: ignore[index]

    def hear(self, worker: _Worker, stop: StopRequest) -> None:
        """Act on the next thing that a worker says. A task that ends once we are asked to stop is no failure."""
        kind, content = _receive(worker)
        if kind == "progress":
            self.tally.advance(worker.task, int(content))
        elif kind == "message":
            log.info("%s", content)
        elif kind == "warning":
            log.warning("%s", content)
        elif kind in ("ended", "died") and not stop.signal_number:
            del self.busy[worker.connection]
            self.tally.end(worker.task, content)
            self.start_next_task(worker if kind == "ended" else None)


def _receive(worker: _Worker) -> tuple[str, str]:
    """Return the kind and the content of what a worker has sent. The kind is "died" if its pipe has closed."""
    try:
        return worker.connection.recv()
    except (EOFError, OSError):
        worker.process.join()
        return "died", f"its worker ended with status {worker.process.exitcode}. {RESUMES}"


def _dismiss(workers: list[_Worker]) -> None:
    """Ask the workers to save and stop, and kill any that takes too long."""
    for worker in workers:
        worker.process.terminate()
    deadline = time.monotonic() + _SECONDS_TO_SAVE
    for worker in workers:
        worker.process.join(max(0, deadline - time.monotonic()))
        worker.process.kill()
        worker.process.join()


def _serve(connection: Connection) -> None:
    """Train each task that comes through the pipe, until it closes. This is a worker's main function."""

    def tell(kind: str, content: object) -> None:
        with suppress(OSError):  # the sweep is gone, and _follow_parent is about to end this too
            connection.send((kind, content))

    class ForwardingHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            tell("message" if record.levelno < logging.WARNING else "warning", record.getMessage())

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the sweep decides what Ctrl-C means
    signal.signal(signal.SIGTERM, exit_at_once)
    threading.Thread(target=_follow_parent, daemon=True).start()
    logging.getLogger("bnrepro").addHandler(ForwardingHandler())
    logging.getLogger("bnrepro").setLevel(logging.INFO)
    with suppress(EOFError, OSError, Stopped, KeyboardInterrupt):
        while True:
            task = connection.recv()
            failure = None
            try:
                task.train(lambda progress: tell("progress", progress.total - progress.done))
            except (BnreproError, OSError) as error:
                failure = str(error)
            except Exception:
                failure = traceback.format_exc()
            tell("ended", failure)


def _follow_parent() -> None:
    """End at once if the sweep is killed, so that the next call finds the run's lock free."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
