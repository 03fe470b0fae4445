"""Run a network's hidden layers as a list of stages, and its output layers in torch."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bnrepro.models.inception.architecture import TOWER_LOSS_WEIGHT, TOWER_READS
from bnrepro.models.inception.fused import BATCH
from bnrepro.models.inception.fused.convolution import put_examples_last
from bnrepro.models.inception.fused.convolution_stages import (
    Bf16Convolution,
    Bf16FirstConvolution,
    Convolution,
    FirstConvolution,
    Packer,
    TiledConvolution,
    TiledFirstConvolution,
)
from bnrepro.models.inception.fused.maps import Map, Stage
from bnrepro.models.inception.fused.stages import Flatten, Nonlinearity, Pool, ResponseNorm
from bnrepro.models.inception.layers import Branches, LocalResponseNorm, SeparableConv
from bnrepro.models.inception.network import Inception
from bnrepro.models.simd.tiles import enable_tiles


class Classifier:
    """The layers that turn a map of one position into logits. They run in torch, which draws dropout's mask."""

    def __init__(self, features: Map, layers: nn.Sequential) -> None:
        self.layers = layers
        # Both are [example, channel], in the map's own memory.
        self.features = torch.from_numpy(features.values[0]).T
        self.d_features = torch.from_numpy(features.gradient[0]).T

    def set_gradients(self, labels: Tensor, weight: float) -> Tensor:
        """Give the layers and the map their gradients of `weight` times the loss, and return the loss."""
        # Dropout's mask follows the order in memory, and must be the one that the torch engine draws.
        features = self.features.contiguous().requires_grad_()
        self.layers.train().zero_grad(set_to_none=False)
        loss = F.cross_entropy(self.layers(features), labels)
        (weight * loss).backward()
        assert features.grad is not None
        self.d_features.copy_(features.grad)
        return loss.detach()

    def predict(self) -> Tensor:
        """Return the logits, without dropout."""
        return self.layers.eval()(self.features)


class FusedInceptionEngine:
    """Computes a network's gradients and predictions with the kernels. It trains on batches of 32."""

    def __init__(self, network: Inception, image_size: int, precision: str = "fp32") -> None:
        self.packer = Packer()
        self.make_convolution: Callable[[Map, Tensor, int], Stage]
        make_first_convolution: Callable[[int, SeparableConv], FirstConvolution]
        if precision != "bf16":
            self.make_convolution = Convolution
            make_first_convolution = FirstConvolution
        elif enable_tiles():
            self.make_convolution = partial(TiledConvolution, packer=self.packer)
            make_first_convolution = partial(TiledFirstConvolution, packer=self.packer)
        else:
            self.make_convolution = partial(Bf16Convolution, packer=self.packer)
            make_first_convolution = partial(Bf16FirstConvolution, packer=self.packer)

        (_, stem), *modules = network.body.named_children()
        separable, *rest_of_stem = stem.children()
        assert isinstance(separable, SeparableConv)
        self.first = make_first_convolution(image_size, separable)
        self.stages: list[Stage] = [self.first]
        self.side_tower: Classifier | None = None
        x = self._add(rest_of_stem, self.first.y, separable.pointwise.bias)
        for name, module in modules:
            x = self._add([module], x)
            if name == TOWER_READS and network.side_tower is not None:
                first = len(self.stages)
                self.side_tower = self._add_classifier(network.side_tower, x)
                self.stages[first].accumulates = True  # the next module reads x too
        self.head = self._add_classifier(network.head, x)

    def set_gradients(self, images: Tensor, labels: Tensor) -> Tensor:
        """Give each parameter its gradient on this batch, and return the main classifier's loss."""
        self._forward(images, training=True)
        loss = self.head.set_gradients(labels, weight=1.0)
        if self.side_tower is not None:
            self.side_tower.set_gradients(labels, TOWER_LOSS_WEIGHT)
        for stage in reversed(self.stages):
            stage.backward()
        return loss

    @torch.no_grad()
    def predict(self, images: Tensor) -> Tensor:
        """Return the logits for any number of images. BN uses its stored statistics."""
        logits = []
        for part in images.split(BATCH):
            self._forward(part, training=False)
            logits.append(self.head.predict()[: len(part)])
        return torch.cat(logits)

    def _forward(self, images: Tensor, training: bool) -> None:
        self.packer.forget()
        put_examples_last(self.first.image, images.numpy())
        for stage in self.stages:
            stage.forward(training)

    def _add(
        self, layers: Iterable[nn.Module], x: Map, before_nonlinearity: nn.BatchNorm2d | Tensor | None = None
    ) -> Map:
        """Append the stages for a sequence of layers that reads x, and return the map that it writes.

        A BN or a bias has no stage of its own. It waits in `before_nonlinearity` for the nonlinearity that follows.
        """
        for layer in layers:
            stage: Stage
            match layer:
                case Branches():
                    x = self._add_branches(layer, x)
                    continue
                case nn.BatchNorm2d() if type(layer) is nn.BatchNorm2d:  # a subclass may do more
                    before_nonlinearity = layer
                    continue
                case nn.Conv2d():
                    stage = self.make_convolution(x, layer.weight, layer.stride[0])
                    before_nonlinearity = layer.bias
                case nn.Linear():
                    stage = self.make_convolution(x, layer.weight, 1)
                    before_nonlinearity = layer.bias
                case nn.Flatten() | nn.Unflatten() if x.side == 1:
                    continue
                case nn.Flatten():
                    stage = Flatten(x)
                case nn.ReLU() | nn.Sigmoid() if before_nonlinearity is not None:
                    stage = Nonlinearity(x, before_nonlinearity, relu=isinstance(layer, nn.ReLU))
                case nn.MaxPool2d() | nn.AvgPool2d() | nn.AdaptiveAvgPool2d():
                    stage = Pool(x, layer)
                case LocalResponseNorm():
                    stage = ResponseNorm(x, layer)
                case _:
                    raise TypeError(f"The fused engine has no kernel for {layer}")
            self.stages.append(stage)
            x = stage.y
        return x

    def _add_branches(self, module: Branches, x: Map) -> Map:
        """Append the stages of an Inception module that reads x, and return its concatenated output."""
        branches = []
        for layers in module.branches():
            first = len(self.stages)
            self._add(layers, x)
            branches.append(self.stages[first:])
        # The backward pass reaches the last branch first. That one sets x's gradient, and the others add to it.
        for stages in branches[:-1]:
            stages[0].accumulates = True

        # Concatenate by having each branch write straight into its channels of the output.
        ends = [stages[-1] for stages in branches]
        output = Map.zeros(ends[0].y.side, sum(end.y.channels for end in ends))
        channel = 0
        for end in ends:
            end.y = output.part(channel, end.y.channels)
            if isinstance(end, Nonlinearity):
                end.x.gradient = end.y.gradient
            channel += end.y.channels
        return output

    def _add_classifier(self, layers: nn.Sequential, x: Map) -> Classifier:
        """Append the stages for the layers before the last Flatten, and return those after it as a classifier."""
        flatten = max(place for place, layer in enumerate(layers) if isinstance(layer, nn.Flatten))
        features = self._add(layers[:flatten], x)
        return Classifier(features, layers[flatten + 1 :])
