"""Run a network's body as a list of stages, and its head in torch."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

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
from bnrepro.models.simd.tiles import enable_tiles


class FusedEngine:
    def __init__(self, network: nn.Sequential, image_size: int, precision: str = "fp32") -> None:
        self.packer = Packer()
        self.convolution: Callable[[Map, Tensor, int], Stage] = Convolution
        first: Callable[[int, SeparableConv], FirstConvolution] = FirstConvolution
        if precision == "bf16":
            on_tiles = enable_tiles()
            self.convolution = partial(TiledConvolution if on_tiles else Bf16Convolution, packer=self.packer)
            first = partial(TiledFirstConvolution if on_tiles else Bf16FirstConvolution, packer=self.packer)
        body, self.head = network
        stem, *modules = body.children()
        separable, *layers = stem.children()
        assert isinstance(separable, SeparableConv)
        self.first = first(image_size, separable)
        self.stages: list[Stage] = [self.first]
        self.output = self._add([*layers, *modules], self.first.y, separable.pointwise.bias)

    def set_gradients(self, images: Tensor, labels: Tensor) -> Tensor:
        features = self._forward(images, training=True).requires_grad_()
        self.head.train().zero_grad(set_to_none=False)
        loss = F.cross_entropy(self.head(features), labels)
        loss.backward()
        assert features.grad is not None
        self.output.gradient[:] = features.grad.flatten(2).permute(2, 1, 0).numpy()
        for stage in reversed(self.stages):
            stage.backward()
        return loss.detach()

    @torch.no_grad()
    def predict(self, images: Tensor) -> Tensor:
        self.head.eval()
        return torch.cat([self.head(self._forward(part, training=False))[: len(part)] for part in images.split(BATCH)])

    def _forward(self, images: Tensor, training: bool) -> Tensor:
        self.packer.forget()
        put_examples_last(self.first.image, images.numpy())
        for stage in self.stages:
            stage.forward(training)
        side = self.output.side
        return torch.from_numpy(self.output.values).permute(2, 1, 0).unflatten(2, (side, side))

    def _add(
        self, layers: Iterable[nn.Module], x: Map, before_nonlinearity: nn.BatchNorm2d | Tensor | None = None
    ) -> Map:
        """Append the stages for a sequence of layers that reads x, and return the map that it writes."""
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
                    stage, before_nonlinearity = self.convolution(x, layer.weight, layer.stride[0]), layer.bias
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
        branches = []
        for layers in module.branches():
            first = len(self.stages)
            self._add(layers, x)
            branches.append(self.stages[first:])
        for stages in branches[:-1]:
            stages[0].accumulates = True

        # Concatenate by having each branch write straight into its channels of the output.
        ends = [stages[-1] for stages in branches]
        output, channel = Map.zeros(ends[0].y.side, sum(end.y.channels for end in ends)), 0
        for end in ends:
            end.y = output.part(channel, end.y.channels)
            if isinstance(end, Nonlinearity):
                end.x.gradient = end.y.gradient
            channel += end.y.channels
        return output
