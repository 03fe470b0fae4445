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

BLANK_ROWS = 4
_EVALUATED_TOGETHER = 500


class LstmTrainer:
    @staticmethod
    def check(settings: LstmSettings, digits: Digits) -> DataRecord:
        if math.isqrt(digits.train.pixels) ** 2 != digits.train.pixels:
            raise BadInput(f"The LSTM reads square images row by row, but those of {digits.name} are not square.")
        BatchOrder(len(digits.train), settings.batch_size, settings.seed)
        check_norm(settings, (settings.batch_size, settings.width))
        if settings.statistics == "shared" and not settings.has_statistics:
            log.warning("--norm %s keeps no statistics, so --statistics makes no difference.", settings.norm)
        return DataRecord.of_digits(digits, len(digits.train), len(digits.test))

    stride = 10

    def __init__(self, settings: LstmSettings, digits: Digits) -> None:
        self.settings, self.digits, self.held = settings, digits, ExitStack()
        self.held.enter_context(on_one_thread())
        self.execution: dict[str, str | int] = {"device": "cpu", "precision": "fp32", "threads": 1}
        self.side = math.isqrt(digits.train.pixels)
        self.order = BatchOrder(len(digits.train), settings.batch_size, settings.seed)
        torch.default_generator.manual_seed(torch_seed(Purpose.WEIGHTS, settings.seed))
        self.network = Lstm(settings, self.side, digits.outputs)
        self.optimizer = make_optimizer("adam", self.network, settings.lr)

    def advance(self, step: int, count: int) -> np.ndarray:
        self.network.train()
        losses = []
        for now, members in enumerate(self.order.batches(step, count), start=step):
            torch.default_generator.manual_seed(torch_seed(Purpose.NOISE, self.settings.seed, now))
            rows, labels = self._as_rows(self.digits.train[members])
            loss = F.cross_entropy(self.network(rows), labels)
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            losses.append(loss.item())
        return np.array(losses)

    def measure(self, step: int) -> Measurement:
        """Also with blank rows before the digit, which shifts it to other time steps, and after it."""
        accuracy, loss = self._score(0, 0)
        others = {"shifted_accuracy": self._score(BLANK_ROWS, 0)[0], "longer_accuracy": self._score(0, BLANK_ROWS)[0]}
        return Measurement(accuracy, loss, others)

    @torch.no_grad()
    def _score(self, blank_before: int, blank_after: int) -> tuple[float, float]:
        rows, labels = self._as_rows(self.digits.test)
        parts = F.pad(rows, (0, 0, blank_before, blank_after)).split(_EVALUATED_TOGETHER)
        logits = torch.cat([self.network.eval()(part) for part in parts])
        return float((logits.argmax(dim=1) == labels).double().mean()), float(F.cross_entropy(logits, labels))

    def _as_rows(self, images: BinaryImages) -> tuple[Tensor, Tensor]:
        rows = torch.from_numpy(images.unpacked()).float().view(-1, self.side, self.side)
        return rows, torch.tensor(images.labels, dtype=torch.long)

    def state(self) -> State:
        tensors = dict(self.network.named_parameters()) | dict(self.network.named_buffers())
        tensors |= optimizer_tensors(self.optimizer, self.network)
        return {name: tensor.detach().numpy() for name, tensor in tensors.items()}

    def restore(self, state: State) -> None:
        for name, values in self.state().items():
            values[...] = state[name]

    def close(self) -> None:
        self.held.close()
