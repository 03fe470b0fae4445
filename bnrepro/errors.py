"""The failures that users are told about, each with its exit status."""

import signal


class BnreproError(Exception):
    """The message names the cause and the remedy, so it is shown without a traceback."""

    exit_status = 1


class BadInput(BnreproError):
    exit_status = 2


class RunFailed(BnreproError):
    """Training could not go on. What was done is kept, and the same call resumes it."""


class Stopped(BnreproError):
    """A signal asked us to stop, and the work so far is saved."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number
        self.exit_status = 128 + signal_number

    def __str__(self) -> str:
        return f"Stopped by {signal.Signals(self.signal_number).name}. The same command resumes."
