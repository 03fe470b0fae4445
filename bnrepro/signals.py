"""What Ctrl-C and SIGTERM do. Training stops between two steps, after a checkpoint. Anything else stops at once.

A handler must not raise an exception into whatever happens to be running. Libraries catch it, or turn it into
another, and the stop would then pass for a damaged image or a failed compiler.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from bnrepro.errors import Stopped

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_cleanups: list[Callable[[], object]] = []


@contextmanager
def cleaned_up_at_a_stop(cleanup: Callable[[], object]) -> Iterator[None]:
    """Have `cleanup` called if a signal stops the process within the block. Such a stop skips every `finally`."""
    _cleanups.append(cleanup)
    try:
        yield
    finally:
        _cleanups.remove(cleanup)


def exit_at_once(signal_number: int, _frame: object = None) -> None:
    """Call the cleanups and end the process. This is a signal handler.

    No work is lost, because outside training every file is written whole or not at all.
    """
    for cleanup in reversed(_cleanups):
        with suppress(Exception):
            cleanup()
    os._exit(128 + signal_number)


def stop_at_once_on_signals() -> None:
    """Make Ctrl-C and SIGTERM end the command with a message. A signal that its caller ignores stays ignored."""

    def say_so_and_exit(signal_number: int, _frame: object) -> None:
        name = signal.Signals(signal_number).name
        with suppress(OSError):
            os.write(2, f"Stopped by {name}. To go on, give the same command again.\n".encode())
        exit_at_once(signal_number)

    for number in _STOP_SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, say_so_and_exit)


@dataclass
class StopRequest:
    """The first stop signal that has come, or 0 while there has been none."""

    signal_number: int = 0

    def receive(self, signal_number: int, _frame: object) -> None:
        """Note the signal. A second Ctrl-C does not wait."""
        if signal_number == signal.SIGINT and self.signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        if not self.signal_number:
            self.signal_number = signal_number


@contextmanager
def deferred_signals() -> Iterator[StopRequest]:
    """Only note a signal within the block, for the caller to look at. Raise Stopped at its end if one came."""
    request = StopRequest()
    earlier_handlers = {}
    if threading.current_thread() is threading.main_thread():  # no other thread may set a handler
        for number in _STOP_SIGNALS:
            earlier_handlers[number] = signal.signal(number, request.receive)
    try:
        yield request
    finally:
        for number, handler in earlier_handlers.items():
            signal.signal(number, handler)
    if request.signal_number:
        raise Stopped(request.signal_number)
