"""Adam on the LSTM, for the one loop to drive."""

import logging
import math
from contextlib import ExitStack

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bnrepro.data.digits.images import BinaryImages, Digits
from bnrepro.data.order import BatchOrder
from bnrepro.data.randomness import Purpose, torch_seed
from bnrepro.errors import BadInput
from bnrepro.models.lstm.network import Lstm
from bnrepro.models.lstm.settings import LstmSettings
from bnrepro.models.torch_training import check_norm, make_optimizer, on_one_thread, optimizer_tensors
from bnrepro.models.trainer import DataRecord, Measurement, State

log = logging.getLogger(__name__)

BLANK_ROWS = 4  # added to the evaluated digits, to see how the network copes with other time steps
_EVALUATED_TOGETHER = 500


class LstmTrainer:
    """The `Trainer` of the LSTM."""

    stride = 10

    @staticmethod
    def check(settings: LstmSettings, digits: Digits) -> DataRecord:
        """Refuse what training would refuse, without training. Return the record of the data."""
        side = math.isqrt(digits.train.pixels)
        if side * side != digits.train.pixels:
            raise BadInput(f"The LSTM reads square images row by row, but those of {digits.name} are not square.")
        BatchOrder(len(digits.train), settings.batch_size, settings.seed)  # refuses a batch larger than the data
        check_norm(settings, (settings.batch_size, settings.width))
        if settings.statistics == "shared" and not settings.has_statistics:
            log.warning("--norm %s keeps no statistics, so --statistics makes no difference.", settings.norm)
        return DataRecord.of_digits(digits, len(digits.train), len(digits.test))

    def __init__(self, settings: LstmSettings, digits: Digits) -> None:
        self.settings = settings
        self.digits = digits
        self.cleanup = ExitStack()
        self.cleanup.enter_context(on_one_thread())
        self.execution: dict[str, str | int] = {"device": "cpu", "precision": "fp32", "threads": 1}
        self.side = math.isqrt(digits.train.pixels)
        self.order = BatchOrder(len(digits.train), settings.batch_size, settings.seed)
        torch.default_generator.manual_seed(torch_seed(Purpose.WEIGHTS, settings.seed))
        self.network = Lstm(settings, self.side, digits.outputs)
        self.optimizer = make_optimizer("adam", self.network, settings.lr)

    def advance(self, step: int, count: int) -> np.ndarray:
        self.network.train()
        losses = []
        for index, batch in enumerate(self.order.batches(step, count)):
            # Seeded for each step, so that a resumed run draws the same first hidden state.
            torch.default_generator.manual_seed(torch_seed(Purpose.NOISE, self.settings.seed, step + index))
            rows, labels = self._as_rows(self.digits.train[batch])
            loss = F.cross_entropy(self.network(rows), labels)
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            losses.append(loss.item())
        return np.array(losses)

    @torch.no_grad()
    def measure(self, step: int) -> Measurement:
        self.network.eval()
        rows, labels = self._as_rows(self.digits.test)
        by_batch = [self._test_logits(batch) for batch in rows.split(_EVALUATED_TOGETHER)]
        plain, shifted, longer = (torch.cat(logits) for logits in zip(*by_batch, strict=True))

        def accuracy(logits: Tensor) -> float:
            return float((logits.argmax(dim=1) == labels).double().mean())

        columns = {"shifted_accuracy": accuracy(shifted), "longer_accuracy": accuracy(longer)}
        return Measurement(accuracy(plain), float(F.cross_entropy(plain, labels)), columns)

    def _test_logits(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the logits for the images as they are, with blank rows before them, and with blank rows after them.

        Blank rows before a digit shift it to other time steps, and those after it make the sequence longer.
        """
        blank = rows.new_zeros(len(rows), BLANK_ROWS, self.side)
        plain = self.network.read(rows)
        shifted = self.network.read(rows, self.network.read(blank))
        longer = self.network.read(blank, plain)
        classifier = self.network.classifier
        return classifier(plain.hidden), classifier(shifted.hidden), classifier(longer.hidden)

    def _as_rows(self, images: BinaryImages) -> tuple[Tensor, Tensor]:
        """Return the pixels, as floats of [image, row, column], and the labels."""
        rows = torch.from_numpy(images.unpacked()).float().view(-1, self.side, self.side)
        labels = torch.tensor(images.labels, dtype=torch.long)
        return rows, labels

    def state(self) -> State:
        tensors = dict(self.network.named_parameters()) | dict(self.network.named_buffers())
        tensors |= optimizer_tensors(self.optimizer, self.network)
        return {name: tensor.detach().numpy() for name, tensor in tensors.items()}

    def restore(self, state: State) -> None:
        for name, values in self.state().items():
            values[...] = state[name]

    def close(self) -> None:
        self.cleanup.close()
