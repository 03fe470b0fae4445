"""The kinds of run. A kind imports its trainer only when asked, so that reading a run never loads torch."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.models.lstm.settings import LstmSettings
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.models.settings import NormalizedSettings
from bnrepro.models.trainer import DataRecord, Training

if TYPE_CHECKING:
    from bnrepro.runs.execution import Execution

Opened = dict[Any, Any]  # data that is loaded already, for the next run of a sweep


class Kind:
    """One training command: its settings, its help, and how to get a run of it ready."""

    settings: type[NormalizedSettings]
    summary: str  # for --help
    data_help: str
    seconds_a_step: float  # on one core of a middling CPU, at the defaults; for forecasts alone
    execution_keys: tuple[str, ...] = ()  # the fields of Execution that the command takes

    def check(self, settings: Any, data: Path | None, opened: Opened) -> DataRecord:
        """Refuse what training would refuse, without training. Return the record of the data."""
        raise NotImplementedError

    def prepared(self, settings: Any, data: Path | None, execution: "Execution") -> AbstractContextManager[Training]:
        """Return a context that checks the run, and holds what it needs while it trains."""
        raise NotImplementedError

    def device(self, settings: Any, execution: "Execution") -> str:
        """Return the device that would train the run, such as cpu or cuda:0. Refuse what this machine cannot do."""
        return "cpu"


class _DigitsKind(Kind):
    """A kind that trains on digits, on one core of the CPU."""

    def trainer_class(self) -> Any:
        """Import and return the trainer's class. Its constructor and its `check` take the settings and the digits."""
        raise NotImplementedError

    def check(self, settings: Any, data: Path | None, opened: Opened) -> DataRecord:
        from bnrepro.data.digits.loading import load_digits

        if data not in opened:
            opened[data] = load_digits(data)
        return self.trainer_class().check(settings, opened[data])

    @contextmanager
    def prepared(self, settings: Any, data: Path | None, execution: "Execution") -> Iterator[Training]:
        opened: Opened = {}
        record = self.check(settings, data, opened)
        digits = opened[data]
        yield Training(record, make_trainer=lambda: self.trainer_class()(settings, digits))


class _Mnist(_DigitsKind):
    settings = MnistSettings
    summary = "Train the network of Figure 1, or one like it."
    data_help = "In place of the bundled MNIST: IDX files, an .npz, a CSV or folders of images."
    seconds_a_step = 0.0001

    def trainer_class(self) -> Any:
        from bnrepro.models.mnist.trainer import MnistTrainer

        return MnistTrainer


class _Lstm(_DigitsKind):
    settings = LstmSettings
    summary = "Train an LSTM that reads a digit row by row."
    data_help = "Square digits of your own, in place of the bundled MNIST."
    seconds_a_step = 0.006

    def trainer_class(self) -> Any:
        from bnrepro.models.lstm.trainer import LstmTrainer

        return LstmTrainer


class _Inception(Kind):
    settings = InceptionSettings
    summary = "Train an Inception variant of Figures 2 and 3."
    data_help = "Holds train/ and val/. Default: Imagenette."
    seconds_a_step = 0.033  # with its share of the evaluations
    execution_keys = ("device", "engine", "precision", "workers", "threads")

    def check(self, settings: Any, data: Path | None, opened: Opened) -> DataRecord:
        from bnrepro.models.inception.preparing import check_run

        return check_run(settings, data, opened)

    def prepared(self, settings: Any, data: Path | None, execution: "Execution") -> AbstractContextManager[Training]:
        from bnrepro.models.inception.preparing import prepared

        return prepared(settings, data, execution)

    def device(self, settings: Any, execution: "Execution") -> str:
        from bnrepro.models.inception.backend import choose_backend

        return str(choose_backend(execution, settings).device)


KINDS = {kind.settings.command: kind for kind in (_Mnist(), _Inception(), _Lstm())}
