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
    settings: type[NormalizedSettings]
    summary: str  # for --help
    data_help: str
    seconds_a_step: float  # roughly, on one core at the defaults; for forecasts alone
    execution_keys: tuple[str, ...] = ()  # those of Execution that it takes

    def check(self, settings: Any, data: Path | None, opened: Opened) -> DataRecord:
        """Refuse what training would refuse, without training."""
        raise NotImplementedError

    def prepared(self, settings: Any, data: Path | None, execution: "Execution") -> AbstractContextManager[Training]:
        raise NotImplementedError

    def device(self, settings: Any, execution: "Execution") -> str:
        """Such as cpu or cuda:0. It refuses what this machine cannot do."""
        return "cpu"


class _OnDigits(Kind):
    def trainer(self) -> Any:
        """A class that is made from the settings and the digits, and whose `check` takes the same."""
        raise NotImplementedError

    def check(self, settings: Any, data: Path | None, opened: Opened) -> DataRecord:
        from bnrepro.data.digits.loading import load_digits

        opened[data] = opened.get(data) or load_digits(data)
        return self.trainer().check(settings, opened[data])

    @contextmanager
    def prepared(self, settings: Any, data: Path | None, execution: "Execution") -> Iterator[Training]:
        opened: Opened = {}
        yield Training(self.check(settings, data, opened), lambda: self.trainer()(settings, opened[data]))


class _Mnist(_OnDigits):
    settings = MnistSettings
    summary = "Train the network of Figure 1, or one like it."
    data_help = "In place of the bundled MNIST: IDX files, an .npz, a CSV or folders of images."
    seconds_a_step = 0.0002

    def trainer(self) -> Any:
        from bnrepro.models.mnist.trainer import MnistTrainer

        return MnistTrainer


class _Lstm(_OnDigits):
    settings = LstmSettings
    summary = "Train an LSTM that reads a digit row by row."
    data_help = "Square digits of your own, in place of the bundled MNIST."
    seconds_a_step = 0.03

    def trainer(self) -> Any:
        from bnrepro.models.lstm.trainer import LstmTrainer

        return LstmTrainer


class _Inception(Kind):
    settings = InceptionSettings
    summary = "Train an Inception variant of Figures 2 and 3."
    data_help = "Holds train/ and val/. Default: Imagenette."
    seconds_a_step = 0.05  # with its share of the evaluations
    execution_keys = ("device", "engine", "precision", "workers", "threads")

    def check(self, settings: Any, data: Path | None, opened: Opened) -> DataRecord:
        from bnrepro.models.inception.preparing import check

        return check(settings, data, opened)

    def prepared(self, settings: Any, data: Path | None, execution: "Execution") -> AbstractContextManager[Training]:
        from bnrepro.models.inception.preparing import prepared

        return prepared(settings, data, execution)

    def device(self, settings: Any, execution: "Execution") -> str:
        from bnrepro.models.inception.backend import choose_backend

        return str(choose_backend(execution, settings).device)


KINDS = {kind.settings.command: kind for kind in (_Mnist(), _Inception(), _Lstm())}
