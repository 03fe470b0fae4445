"""The network of section 4.1 in torch, on our own BN layers."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

from bnrepro.batchnorm import insert_batch_norm
from bnrepro.data.mnist import BinaryImages
from bnrepro.runs.checkpoint import State
from bnrepro.settings.mnist import HIDDEN_LAYERS, HIDDEN_UNITS


class WatchedSigmoid(nn.Sigmoid):
    """A sigmoid that remembers its input, and can be given a step's noise and dropout."""

    noise: Tensor | None = None
    keep: Tensor | None = None
    last_input: Tensor

    def forward(self, x: Tensor) -> Tensor:
        if self.noise is not None:
            x = x * self.noise[0] + self.noise[1]
        self.last_input = x.detach()
        return torch.sigmoid(x) if self.keep is None else torch.sigmoid(x) * self.keep


def build_network(state: State) -> nn.Sequential:
    """The network that has these weights, from `initial_state` or from either engine's checkpoint."""
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    inputs = state["linear1.weight"].shape[1]
    for layer in range(1, HIDDEN_LAYERS + 1):
        layers[f"linear{layer}"] = nn.Linear(inputs, HIDDEN_UNITS)
        layers[f"sigmoid{layer}"] = WatchedSigmoid()
        inputs = HIDDEN_UNITS
    last = f"linear{HIDDEN_LAYERS + 1}"
    layers[last] = nn.Linear(inputs, len(state[f"{last}.bias"]))

    network = nn.Sequential(layers)
    if "linear1_bn.gamma" in state:
        network = insert_batch_norm(network)
    network.load_state_dict({name: torch.tensor(values) for name, values in state.items()})
    return network


def as_tensors(images: BinaryImages) -> tuple[Tensor, Tensor]:
    return torch.from_numpy(images.unpacked()).float(), torch.tensor(images.labels, dtype=torch.long)
