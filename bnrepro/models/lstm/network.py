"""An LSTM, normalized where Recurrent BN puts it (Cooijmans et al., 2016)."""

import torch
from torch import Tensor, nn

from bnrepro.models.lstm.settings import LstmSettings
from bnrepro.models.norms import NORMS
from bnrepro.models.norms.layers import make_norm

INITIAL_GAMMA = 0.1  # that paper's: 1 saturates the gates
INITIAL_NOISE = 0.1  # in the first hidden state, since a digit's blank first rows have no variance of their own


class StepNorm(nn.Module):
    """One gamma and beta, with statistics for each time step. Past the last step, that one's serve."""

    def __init__(self, settings: LstmSettings, features: int, time_steps: int, beta: bool) -> None:
        super().__init__()
        sets = time_steps if settings.has_statistics and settings.statistics == "per-step" else 1
        self.by_step = nn.ModuleList(make_norm(settings.norm, features) for _ in range(sets))
        for name, parameter in self.by_step[0].named_parameters():
            owner, _, attribute = name.rpartition(".")
            if attribute == "weight" and settings.norm in NORMS and NORMS[settings.norm].uses_batch:
                nn.init.constant_(parameter, INITIAL_GAMMA)
            if attribute == "bias" and settings.norm in NORMS and not beta:
                parameter.requires_grad_(False)  # it stays 0
            for later in list(self.by_step)[1:]:
                setattr(later.get_submodule(owner), attribute, parameter)

    def forward(self, x: Tensor, time_step: int) -> Tensor:
        return self.by_step[min(time_step, len(self.by_step) - 1)](x)


class Lstm(nn.Module):
    def __init__(self, settings: LstmSettings, side: int, outputs: int) -> None:
        super().__init__()
        self.units = units = settings.width
        self.from_input = nn.Linear(side, 4 * units, bias=False)
        self.from_hidden = nn.Linear(units, 4 * units, bias=False)
        self.bias = nn.Parameter(torch.zeros(4 * units))
        self.classifier = nn.Linear(units, outputs)
        # The gates have their bias. With a beta in each of these two, it would move three times as fast.
        self.input_norm = StepNorm(settings, 4 * units, side, beta=False)
        self.hidden_norm = StepNorm(settings, 4 * units, side, beta=False)
        self.cell_norm = StepNorm(settings, units, side, beta=True)

    def forward(self, rows: Tensor) -> Tensor:
        """From [example, time step, pixel] to the logits."""
        c = rows.new_zeros(len(rows), self.units)
        h = INITIAL_NOISE * torch.randn_like(c) if self.training else c
        for t, row in enumerate(rows.unbind(1)):
            gates = self.input_norm(self.from_input(row), t) + self.hidden_norm(self.from_hidden(h), t) + self.bias
            i, f, g, o = gates.chunk(4, dim=1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()  # the cell's own recurrence is not normalized
            h = o.sigmoid() * self.cell_norm(c, t).tanh()
        return self.classifier(h)
