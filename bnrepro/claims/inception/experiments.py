"""Does one rate suit all of Inception? A step changes weights W by about lr * |gradient| / |W| of their size."""

from collections.abc import Iterator
from contextlib import closing
from statistics import geometric_mean

from bnrepro.claims.trained import Measure, OwnNetworks
from bnrepro.data.photos.image_set import ImageSet
from bnrepro.models.inception.backend import choose_backend
from bnrepro.models.inception.network import weighted_layers
from bnrepro.models.inception.settings import Execution, InceptionSettings
from bnrepro.models.inception.trainer import InceptionTrainer
from bnrepro.models.trainer import Team
from bnrepro.runs.measurements import Finding

# The tuned race's two entrants with BN, as in their first trials at BN-x5's rate.
NETWORKS = {
    name: InceptionSettings(
        variant=variant, warmup=0, lr=0.045, dropout=0.2, weight_decay=2e-4, steps=20_000, decay_steps=20_000
    )
    for name, variant in (("bn", "bn-x5"), ("bn-sigmoid", "bn-x5-sigmoid"))
}
_EARLY_STEPS = (0, 10, 100)


def ratios_in_step(trainer: InceptionTrainer, step: int) -> dict[str, float]:
    """Take the step. For the stem and each module, the geometric mean of the ratio over its convolutions."""
    blocks = {
        name: [layer.weight for _, layer in weighted_layers(block)]
        for name, block in trainer.network.get_submodule("body").named_children()
    }
    sizes = {weight: weight.norm().item() for weights in blocks.values() for weight in weights}
    trainer.advance(step, 1)
    return {
        name: geometric_mean(weight.grad.norm().item() / sizes[weight] for weight in weights if weight.grad is not None)
        for name, weights in blocks.items()
    }


def gradient_ratio(images: ImageSet, network: str, seed: int, steps: int) -> Iterator[Finding]:
    settings, done = NETWORKS[network].replace(seed=seed), 0
    backend = choose_backend(Execution(device="cpu", precision="fp32", threads=1), settings)
    with closing(InceptionTrainer(settings, images, backend, Team())) as trainer:
        for step in (*(early for early in _EARLY_STEPS if early < steps), steps):
            if step > done:
                trainer.advance(done, step - done)
            for block, ratio in ratios_in_step(trainer, step).items():
                yield Finding(step, "gradient-ratio", f"{network} seed={seed}", block, ratio)
            done = step + 1


MEASURES: dict[str, Measure] = {"gradient-ratio": OwnNetworks(gradient_ratio, tuple(NETWORKS), 1000)}
