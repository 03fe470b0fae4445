"""Run a network's body as a list of stages, and its classifiers in torch."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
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
from bnrepro.models.inception.fused.stages import Nonlinearity, Pool, ResponseNorm
from bnrepro.models.inception.layers import Branches, LocalResponseNorm, SeparableConv
from bnrepro.models.inception.network import Inception
from bnrepro.models.simd.tiles import enable_tiles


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

        self.head = network.head
        self.side_tower = network.side_tower
        (_, stem), *modules = network.body.named_children()
        separable, *rest_of_stem = stem.children()
        assert isinstance(separable, SeparableConv)
        self.first = make_first_convolution(image_size, separable)
        self.stages: list[Stage] = [self.first]
        self.output = self._add(rest_of_stem, self.first.y, separable.pointwise.bias)
        for name, module in modules:
            self.output = self._add([module], self.output)
            if name == TOWER_READS:
                self.tower_input = self.output
                self.stages_below_tower = len(self.stages)

    def set_gradients(self, images: Tensor, labels: Tensor) -> Tensor:
        """Give each parameter its gradient on this batch, and return the main classifier's loss."""
        self._forward(images, training=True)
        loss, gradient = _classify(self.head, self.output, labels, weight=1.0)
        self.output.gradient[:] = gradient
        for stage in reversed(self.stages[self.stages_below_tower :]):
            stage.backward()
        if self.side_tower is not None:
            _, gradient = _classify(self.side_tower, self.tower_input, labels, TOWER_LOSS_WEIGHT)
            self.tower_input.gradient += gradient
        for stage in reversed(self.stages[: self.stages_below_tower]):
            stage.backward()
        return loss

    @torch.no_grad()
    def predict(self, images: Tensor) -> Tensor:
        """Return the logits for any number of images. BN uses its stored statistics."""
        self.head.eval()
        logits = []
        for part in images.split(BATCH):
            self._forward(part, training=False)
            logits.append(self.head(_as_tensor(self.output))[: len(part)])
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
                case nn.ReLU() | nn.Sigmoid() if before_nonlinearity is not None:
                    stage = Nonlinearity(x, before_nonlinearity, relu=isinstance(layer, nn.ReLU))
                case nn.MaxPool2d() | nn.AvgPool2d():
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


def _as_tensor(features: Map) -> Tensor:
    """Return the map's values as [example, channel, row, column], in the same memory."""
    return torch.from_numpy(features.values).permute(2, 1, 0).unflatten(2, (features.side, features.side))


def _classify(classifier: nn.Module, features: Map, labels: Tensor, weight: float) -> tuple[Tensor, np.ndarray]:
    """Set the classifier's gradients of `weight` times its loss. Return the loss, and the gradient to the map."""
    inputs = _as_tensor(features).requires_grad_()
    classifier.train().zero_grad(set_to_none=False)
    loss = F.cross_entropy(classifier(inputs), labels)
    (weight * loss).backward()
    assert inputs.grad is not None
    return loss.detach(), inputs.grad.flatten(2).permute(2, 1, 0).numpy()
