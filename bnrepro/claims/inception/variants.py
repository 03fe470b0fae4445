"""Sections 4.2.1 and 4.2.2: how the variants of Inception compare."""

from functools import partial

from bnrepro import paper
from bnrepro.claims.inception.changes import changes_figure
from bnrepro.claims.inception.sweeps import (
    INCEPTION,
    INCEPTION_LOW_RATE,
    INCEPTION_LOW_RATE_X5,
    INCEPTION_SHUFFLING,
    INCEPTION_X5,
)
from bnrepro.claims.measures import alone, gain, per_seed
from bnrepro.claims.needs import Experiment
from bnrepro.claims.verdicts import Claim, Test
from bnrepro.figures.figure2 import fig2_figure
from bnrepro.figures.figure3 import fig3_figure
from bnrepro.figures.steps_table import choose_target
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.race.figures import Race, race_figure, speed_up_figure
from bnrepro.race.results import TunedRace, tuned_races
from bnrepro.runs.curves import best_accuracy
from bnrepro.runs.evidence import Evidence, NotRun, Sample, Undecided
from bnrepro.runs.groups import Group
from bnrepro.runs.run import Run
from bnrepro.runs.speed_up import speed_up
from bnrepro.text import first_few

WEIGHT_NORMS: Experiment = Experiment(
    "weight-norms", "How far the first steps inflate Inception's weights.", on_photographs=True
)
GRADIENT_RATIO: Experiment = Experiment(
    "gradient-ratio", "Whether one rate suits all of Inception's layers.", on_photographs=True
)


def _synchronous(evidence: Evidence, *variants: str) -> list[Group]:
    """The runs of Figure 3. Those with late gradients are another experiment."""
    return evidence.narrowed(staleness=0).variants(*variants)


def _speed_up_as_in_figure_3(inception: Group, variant: Group) -> Sample:
    target = choose_target({"inception": inception, variant.variant: variant})
    if target is None:
        raise Undecided("Inception logged nothing, so there is no target.")
    return speed_up(inception, variant, target.accuracy).as_sample()


def _faster(variant: str, evidence: Evidence) -> Sample:
    return _speed_up_as_in_figure_3(*_synchronous(evidence, "inception", variant))


def _faster_near_the_best(variant: str, evidence: Evidence) -> Sample:
    inception, contender = _synchronous(evidence, "inception", variant)
    return speed_up(inception, contender).as_sample()


def _near_the_best(variant: str, effect: float) -> Test:
    """Our Inception goes on past 72.2%, which the paper's did not. That makes 72.2% the kinder target for BN."""
    return Test("To a point under Inception's median best", partial(_faster_near_the_best, variant), "ratio", effect)


def _faster_from_low_rate(evidence: Evidence) -> Sample:
    (inception,) = _synchronous(evidence.narrowed(lr=0.005), "inception")
    (bn_x5,) = _synchronous(evidence.narrowed(lr=0.025), "bn-x5")
    return _speed_up_as_in_figure_3(inception, bn_x5)


def _x5_without_and_with(setting: str, evidence: Evidence) -> list[Group]:
    return evidence.groups_at(
        *({"variant": "bn-x5", setting: on} for on in (False, True)), command=InceptionSettings.command
    )


def _x30_lead(evidence: Evidence) -> Sample:
    groups = _synchronous(evidence, "bn-x30", "inception", "bn-baseline", "bn-x5", "bn-x5-sigmoid")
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
    evidence = evidence.narrowed(staleness=0)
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
    return Test(measure, lambda evidence: _race(evidence).speed_up("bn").as_sample(), "ratio", effect, [Race()])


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


CLAIMS: list[Claim] = [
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
        controls=[_tuned(2), _near_the_best("bn-baseline", 2)],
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
            _near_the_best("bn-x5", 5),
        ],
        figures=[fig3_figure, changes_figure, race_figure, speed_up_figure],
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
                lambda evidence: gain(_synchronous(evidence, "bn-x30", "bn-x5"), _early_accuracy),
                "points",
                0,
            ),
            Test(
                "BN-x30's best accuracy minus Inception's",
                lambda evidence: gain(_synchronous(evidence, "inception", "bn-x30"), best_accuracy),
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
            lambda evidence: gain(_synchronous(evidence, "inception-sigmoid", "bn-x5-sigmoid"), best_accuracy),
            "points",
            0.5,
            [INCEPTION],
        ),
        paper=f"{_published_best('bn-x5-sigmoid')} Without BN, chance.",
        figures=[fig2_figure],
    ),
]
