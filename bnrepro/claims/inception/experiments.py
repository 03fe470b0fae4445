"""What the first steps do inside the race's Inception with BN, at a rate of 0.045."""

from collections.abc import Iterator
from contextlib import closing
from statistics import geometric_mean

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

Blocks = dict[str, list[Tensor]]


def _steps_to_look_at(
    images: ImageSet, network: str, seed: int, last: int
) -> Iterator[tuple[int, Blocks, dict[Tensor, float]]]:
    """Just after each: the convolutions' weights in the stem and in each module, and their norms before that step."""
    settings, done = NETWORKS[network].replace(seed=seed), 0
    backend = choose_backend(Execution(device="cpu", precision="fp32", threads=1), settings)
    with closing(InceptionTrainer(settings, images, backend, ProcessGroup())) as trainer:
        body = trainer.network.get_submodule("body").named_children()
        blocks: Blocks = {name: [layer.weight for _, layer in weighted_layers(block)] for name, block in body}
        for step in (*(early for early in _EARLY_STEPS if early < last), last):
            if step > done:
                trainer.advance(done, step - done)
            norms = {weight: weight.norm().item() for weights in blocks.values() for weight in weights}
            trainer.advance(step, 1)
            done = step + 1
            yield step, blocks, norms


def gradient_ratio(images: ImageSet, network: str, seed: int, steps: int) -> Iterator[Finding]:
    """A step changes weights W by about lr * |gradient| / |W| of their size. This is that ratio."""
    for step, blocks, norms in _steps_to_look_at(images, network, seed, steps):
        for name, weights in blocks.items():
            ratios = (weight.grad.norm().item() / norms[weight] for weight in weights if weight.grad is not None)
            yield Finding(step, "gradient-ratio", f"{network} seed={seed}", name, geometric_mean(ratios))


def weight_norms(images: ImageSet, network: str, seed: int, steps: int) -> Iterator[Finding]:
    for step, blocks, norms in _steps_to_look_at(images, network, seed, steps):
        for name, weights in blocks.items():
            yield Finding(
                step, "weight-norms", f"{network} seed={seed}", name, geometric_mean(map(norms.__getitem__, weights))
            )


MEASURES: dict[str, Measure] = {
    "gradient-ratio": OwnNetworks(gradient_ratio, ("bn", "bn-sigmoid"), 1000),
    "weight-norms": OwnNetworks(weight_norms, tuple(NETWORKS), 500),
}
