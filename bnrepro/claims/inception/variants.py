"""Sections 4.2.1 and 4.2.2: how the variants of Inception compare."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from bnrepro import paper
from bnrepro.claims.inception.figures import fig2_figure, fig3_figure
from bnrepro.claims.measures import alone, gain, per_seed, speed_up
from bnrepro.claims.needs import SEEDS, Experiment
from bnrepro.claims.verdicts import Claim, Test
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.race.figures import Race, race_figure, speed_up_figure
from bnrepro.race.results import TunedRace, tuned_races
from bnrepro.runs.curves import best_accuracy
from bnrepro.runs.evidence import Evidence, NotRun, Sample, Undecided
from bnrepro.runs.groups import Group
from bnrepro.runs.run import Run
from bnrepro.sweeps.grid import Sweep
from bnrepro.text import first_few


def _sweep(name: str, purpose: str, grid: Mapping[str, Sequence[Any]], **settings: Any) -> Sweep:
    """In fp32, which every machine has."""
    return Sweep(name, purpose, settings | {"precision": "fp32"}, grid, InceptionSettings.command)


_THREE_SEEDS = {"seed": range(3)}
FIG3 = _sweep("fig3", "Figure 3's five variants, on one seed.", {"variant": list(paper.FIGURE_3)})
INCEPTION = _sweep(
    "inception",
    "The paper's five variants, and Inception with sigmoids.",
    {"seed": SEEDS, "variant": [*paper.FIGURE_3, "inception-sigmoid"]},
)
INCEPTION_X5 = _sweep(
    "inception-x5",
    "Inception at five times its rate, for as long as Inception trains: does it diverge?",
    {"seed": range(6)},
    variant="inception-x5",
)
INCEPTION_SHUFFLING = _sweep(
    "inception-shuffling",
    "BN-x5 with batches that keep their members.",
    _THREE_SEEDS,
    variant="bn-x5",
    thorough_shuffle=False,
)
INCEPTION_LOW_RATE = _sweep(
    "inception-low-rate",
    "Inception at a base rate of 0.005, where it does about as well.",
    _THREE_SEEDS,
    variant="inception",
    lr=0.005,
)
INCEPTION_LOW_RATE_X5 = _sweep(
    "inception-low-rate-x5", "BN-x5 at five times a base rate of 0.005.", _THREE_SEEDS, variant="bn-x5", lr=0.025
)
WEIGHT_NORMS = Experiment("weight-norms", "How far the first steps inflate Inception's weights.", on_photographs=True)
GRADIENT_RATIO = Experiment("gradient-ratio", "Whether one rate suits all of Inception's layers.", on_photographs=True)


def _faster(variant: str, evidence: Evidence) -> Sample:
    return speed_up(evidence.variants("inception", variant))


def _faster_from_low_rate(evidence: Evidence) -> Sample:
    """Inception does about as well at a third of its rate, and the variants follow from that."""
    rates = {"inception": 0.005, "bn-x5": 0.025}
    return speed_up([evidence.narrowed(lr=lr).variants(variant)[0] for variant, lr in rates.items()])


def _x5_without_and_with(setting: str, evidence: Evidence) -> list[Group]:
    return evidence.groups_at(
        *({"variant": "bn-x5", setting: on} for on in (False, True)), command=InceptionSettings.command
    )


def _x30_lead(evidence: Evidence) -> Sample:
    groups = evidence.variants("bn-x30", "inception", "bn-baseline", "bn-x5", "bn-x5-sigmoid")
    sample = per_seed(groups, best_accuracy)
    means = sample.values.mean(axis=0)
    sample.ours = "; ".join(f"{group.label} {mean:.1%}" for group, mean in zip(groups, means, strict=True)) + "."
    sample.values = sample.values[:, 0] - sample.values[:, 1:].max(axis=1)
    return sample


def _early_accuracy(run: Run) -> float:
    """The mean over the first fifth of training."""
    accuracy = run.metrics["accuracy"]
    return float(accuracy[(accuracy.index > 0) & (accuracy.index <= run.settings.steps / 5)].mean())


def _diverged(evidence: Evidence) -> Sample:
    """Among the longest runs, since a network can diverge late."""
    lengths = [group.settings.steps for group in evidence.groups if group.variant == "inception-x5"]
    groups = evidence.narrowed(steps=max(lengths, default=0)).variants("inception-x5")
    sample, best = alone(groups, lambda run: run.diverged), alone(groups, best_accuracy).values.mean()
    sample.ours = (
        f"{sample.values.sum():g} of {len(sample.values)} diverged within {groups[0].settings.steps:,} steps. "
        f"Their best accuracy is {best:.1%}."
    )
    return sample


def _thorough_shuffling(evidence: Evidence) -> Sample:
    return gain(_x5_without_and_with("thorough_shuffle", evidence), best_accuracy)


def _tuned(effect: float) -> Test:
    measure = "In the tuned race, where both get the same care: steps without BN / with BN"
    return Test(measure, lambda evidence: _race(evidence).speed_up("bn"), "ratio", effect, [Race()])


def _race(evidence: Evidence) -> TunedRace:
    """On the data of the paper's own protocol, if there is a race on it."""
    races = [race for race in tuned_races(evidence.found) if race.finals]
    data = {group.facts["fingerprint"] for group in evidence.groups}
    races = [race for race in races if race.record.data.fingerprint in data] or races
    races = [race for race in races if race.record.settings.warmup] or races
    if not races:
        raise NotRun
    if len(races) > 1:
        raise Undecided(
            f"There are several races: {first_few([str(race.folder) for race in races])}. Give one's folder."
        )
    return races[0]


def _published_steps(variant: str) -> str:
    steps, baseline = (paper.FIGURE_3[name].steps_to_target for name in (variant, "inception"))
    return f"{steps:,} steps to {paper.TARGET_ACCURACY:.1%}, against Inception's {baseline:,}."


def _published_best(*variants: str) -> str:
    return (
        "; ".join(f"{paper.VARIANT_TITLES[name]} {paper.FIGURE_3[name].best_accuracy:.1%}" for name in variants) + "."
    )


CLAIMS = [
    Claim(
        "shuffling",
        "4.2.1",
        "Thorough shuffling raises accuracy.",
        Test(
            "BN-x5's best accuracy, with thorough shuffling minus without",
            _thorough_shuffling,
            "points",
            0,
            [INCEPTION, INCEPTION_SHUFFLING],
        ),
        paper="About 1% better.",
    ),
    Claim(
        "baseline-faster",
        "4.2.2",
        "BN alone matches Inception in under half the steps.",
        Test(
            "Inception's steps to the target / BN-Baseline's", partial(_faster, "bn-baseline"), "ratio", 2, [INCEPTION]
        ),
        paper=_published_steps("bn-baseline"),
        controls=[_tuned(2)],
        figures=[fig2_figure],
    ),
    Claim(
        "x5-faster",
        "4.2.2",
        "BN-x5 matches Inception in far fewer steps.",
        # "Far fewer" is taken as more than its five times higher rate would explain.
        Test("Inception's steps to the target / BN-x5's", partial(_faster, "bn-x5"), "ratio", 5, [INCEPTION]),
        paper=_published_steps("bn-x5"),
        controls=[
            Test("Against the paper's own 14 times", partial(_faster, "bn-x5"), "ratio", 14),
            Test(
                "From a base rate of 0.005",
                _faster_from_low_rate,
                "ratio",
                5,
                [INCEPTION_LOW_RATE, INCEPTION_LOW_RATE_X5],
            ),
            _tuned(5),
        ],
        figures=[fig3_figure, race_figure, speed_up_figure],
    ),
    Claim(
        "x30-higher",
        "4.2.2",
        "BN-x30 starts slower than BN-x5, and ends highest.",
        Test("BN-x30's best accuracy minus the best of the other four variants'", _x30_lead, "points", 0, [INCEPTION]),
        paper=_published_best(*paper.FIGURE_3),
        controls=[
            Test(
                "It starts slower: BN-x5's lead over the first fifth of training",
                lambda evidence: gain(evidence.variants("bn-x30", "bn-x5"), _early_accuracy),
                "points",
                0,
            ),
            Test(
                "BN-x30's best accuracy minus Inception's",
                lambda evidence: gain(evidence.variants("inception", "bn-x30"), best_accuracy),
                "points",
                0,
            ),
        ],
        figures=[fig2_figure],
    ),
    Claim(
        "x5-diverges",
        "4.2.2",
        "Without BN, five times the rate diverges.",
        Test("The share of Inception-x5 runs that diverge", _diverged, "share", 0.5, [INCEPTION_X5]),
        paper="The parameters overflowed.",
        figures=[fig2_figure],
    ),
    Claim(
        "sigmoid",
        "4.2.2",
        "A sigmoid Inception trains with BN, and stays at chance without.",
        Test(
            "BN-x5-Sigmoid's best accuracy minus Inception-Sigmoid's",
            lambda evidence: gain(evidence.variants("inception-sigmoid", "bn-x5-sigmoid"), best_accuracy),
            "points",
            0.5,
            [INCEPTION],
        ),
        paper=f"{_published_best('bn-x5-sigmoid')} Without BN, chance.",
        figures=[fig2_figure],
    ),
]
