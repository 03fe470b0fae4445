"""What the first steps do inside the race's Inception with BN, at a rate of 0.045."""

from collections.abc import Iterator
from contextlib import closing
from statistics import geometric_mean
from typing import NamedTuple

from torch import Tensor

from bnrepro.claims.trained import Measure, OwnNetworks
from bnrepro.data.photos.image_set import ImageSet
from bnrepro.models.inception.backend import choose_backend
from bnrepro.models.inception.network import weighted_layers
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.models.inception.trainer import InceptionTrainer
from bnrepro.models.trainer import ProcessGroup
from bnrepro.runs.execution import Execution
from bnrepro.runs.measurements import Finding

_TRIAL = InceptionSettings(
    variant="bn-x5",
    warmup=0,
    lr=0.045,
    dropout=0.2,
    weight_decay=2e-4,
    steps=20_000,
    decay_steps=20_000,
    side_tower=False,
)
NETWORKS = {
    "bn": _TRIAL,
    "bn-sigmoid": _TRIAL.replace(variant="bn-x5-sigmoid", activation="sigmoid"),
    "bn-warm-up": _TRIAL.replace(warmup=300),
    "bn-beta-1": _TRIAL.replace(initial_beta=1.0),
}
_EARLY_STEPS = (0, 10, 100)


class StepSnapshot(NamedTuple):
    """The convolutions' weights just after a step, while they still hold its gradients."""

    step: int
    weights_by_block: dict[str, list[Tensor]]  # the stem, and each module
    norms_before: dict[Tensor, float]  # of each weight, before the step


def _snapshots(images: ImageSet, network: str, seed: int, last_step: int) -> Iterator[StepSnapshot]:
    """Train one of NETWORKS, and pause after a few early steps and after the last."""
    settings = NETWORKS[network].replace(seed=seed)
    backend = choose_backend(Execution(device="cpu", precision="fp32", threads=1), settings)
    early_steps = [step for step in _EARLY_STEPS if step < last_step]
    with closing(InceptionTrainer(settings, images, backend, ProcessGroup())) as trainer:
        weights_by_block: dict[str, list[Tensor]] = {}
        all_weights = []
        for name, block in trainer.network.get_submodule("body").named_children():
            weights_by_block[name] = [layer.weight for _, layer in weighted_layers(block)]
            all_weights += weights_by_block[name]

        steps_done = 0
        for step in [*early_steps, last_step]:
            if step > steps_done:
                trainer.advance(steps_done, step - steps_done)
            norms_before = {weight: weight.norm().item() for weight in all_weights}
            trainer.advance(step, 1)
            steps_done = step + 1
            yield StepSnapshot(step, weights_by_block, norms_before)


def gradient_ratio(images: ImageSet, network: str, seed: int, steps: int) -> Iterator[Finding]:
    """Measure |gradient| / |W| of the weights W, as a geometric mean in each block.

    A step changes the weights by about the rate times this share of their size.
    """
    for step, weights_by_block, norms_before in _snapshots(images, network, seed, steps):
        for block, weights in weights_by_block.items():
            ratios = [weight.grad.norm().item() / norms_before[weight] for weight in weights if weight.grad is not None]
            yield Finding(step, "gradient-ratio", f"{network} seed={seed}", block, geometric_mean(ratios))


def weight_norms(images: ImageSet, network: str, seed: int, steps: int) -> Iterator[Finding]:
    """Measure the weights' norms, as a geometric mean in each block."""
    for step, weights_by_block, norms_before in _snapshots(images, network, seed, steps):
        for block, weights in weights_by_block.items():
            norms = [norms_before[weight] for weight in weights]
            yield Finding(step, "weight-norms", f"{network} seed={seed}", block, geometric_mean(norms))


MEASURES: dict[str, Measure] = {
    "gradient-ratio": OwnNetworks(gradient_ratio, networks=("bn", "bn-sigmoid"), steps=1000),
    "weight-norms": OwnNetworks(weight_norms, networks=tuple(NETWORKS), steps=500),
}
