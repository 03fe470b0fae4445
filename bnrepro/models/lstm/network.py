"""An LSTM, normalized where Recurrent BN puts it (Cooijmans et al., 2016)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from bnrepro.models.lstm.settings import LstmSettings
from bnrepro.models.norms import NORMS
from bnrepro.models.norms.layers import make_norm

INITIAL_GAMMA = 0.1  # that paper's: 1 saturates the gates
INITIAL_NOISE = 0.1  # in the first hidden state, since a digit's blank first rows have no variance of their own


class Memory(NamedTuple):
    """What the LSTM holds after it has read so many time steps."""

    hidden: Tensor
    cell: Tensor
    time_steps: int


class StepNorm(nn.Module):
    """A normalization with one gamma and beta, and with statistics for each time step.

    Time steps past the last use that one's statistics. Without `beta`, a built-in norm's beta stays 0.
    """

    def __init__(self, settings: LstmSettings, features: int, time_steps: int, beta: bool) -> None:
        super().__init__()
        is_per_step = settings.has_statistics and settings.statistics == "per-step"
        copies = time_steps if is_per_step else 1
        first, *later = [make_norm(settings.norm, features) for _ in range(copies)]
        self.by_step = nn.ModuleList([first, *later])

        is_built_in = settings.norm in NORMS
        for name, parameter in first.named_parameters():
            submodule, _, attribute = name.rpartition(".")
            if attribute == "weight" and is_built_in and NORMS[settings.norm].uses_batch:
                nn.init.constant_(parameter, INITIAL_GAMMA)
            if attribute == "bias" and is_built_in and not beta:
                parameter.requires_grad_(False)
            for layer in later:  # they all share the first one's parameters
                setattr(layer.get_submodule(submodule), attribute, parameter)

    def forward(self, x: Tensor, time_step: int) -> Tensor:
        last_step = len(self.by_step) - 1
        layer = self.by_step[min(time_step, last_step)]
        return layer(x)


class Lstm(nn.Module):
    """One LSTM layer that reads a square image row by row, and a linear classifier on its last hidden state."""

    def __init__(self, settings: LstmSettings, side: int, outputs: int) -> None:
        super().__init__()
        self.units = settings.width
        self.is_normalized = settings.norm != "none"
        gate_units = 4 * self.units
        self.from_input = nn.Linear(side, gate_units, bias=False)
        self.from_hidden = nn.Linear(self.units, gate_units, bias=False)
        self.bias = nn.Parameter(torch.zeros(gate_units))
        self.classifier = nn.Linear(self.units, outputs)
        # The gates have their bias. With a beta in each of these two, it would move three times as fast.
        self.input_norm = StepNorm(settings, gate_units, time_steps=side, beta=False)
        self.hidden_norm = StepNorm(settings, gate_units, time_steps=side, beta=False)
        self.cell_norm = StepNorm(settings, self.units, time_steps=side, beta=True)

    def forward(self, rows: Tensor) -> Tensor:
        """Return the logits for rows of [example, time step, pixel]."""
        return self.classifier(self.read(rows).hidden)

    def read(self, rows: Tensor, memory: Memory | None = None) -> Memory:
        """Return the memory after these rows. With `memory`, go on from the rows that were read before."""
        if memory is None:
            cell = rows.new_zeros(len(rows), self.units)
            hidden = INITIAL_NOISE * torch.randn_like(cell) if self.training else torch.zeros_like(cell)
            memory = Memory(hidden, cell, time_steps=0)
        if self.is_normalized:
            return self._read_step_by_step(rows, memory)
        return self._read_with_torchs_kernel(rows, memory)

    def _read_step_by_step(self, rows: Tensor, memory: Memory) -> Memory:
        hidden, cell, time_step = memory
        input_products = self.from_input(rows.transpose(0, 1))  # for all time steps at once
        for input_product in input_products:
            input_term = self.input_norm(input_product.clone(), time_step)  # a user's layer may work in place
            hidden_term = self.hidden_norm(self.from_hidden(hidden), time_step)
            gates = input_term + hidden_term + self.bias
            input_gate, forget_gate, candidate, output_gate = gates.chunk(4, dim=1)
            # The cell's own recurrence is not normalized.
            cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
            hidden = output_gate.sigmoid() * self.cell_norm(cell, time_step).tanh()
            time_step += 1
        return Memory(hidden, cell, time_step)

    def _read_with_torchs_kernel(self, rows: Tensor, memory: Memory) -> Memory:
        """Do the same without a normalization, in the one call that nn.LSTM makes."""
        weights = [self.from_input.weight, self.from_hidden.weight, self.bias, torch.zeros_like(self.bias)]
        _, hidden, cell = torch.lstm(
            rows,
            [memory.hidden[None], memory.cell[None]],
            weights,
            has_biases=True,
            num_layers=1,
            dropout=0.0,
            train=self.training,
            bidirectional=False,
            batch_first=True,
        )
        return Memory(hidden[0], cell[0], memory.time_steps + rows.shape[1])
