"""Sections 4.2.1 and 4.2.2: how the variants of Inception compare."""

from functools import partial

from bnrepro import paper
from bnrepro.claims.inception.asynchrony import lead_with_late_gradients
from bnrepro.claims.inception.changes import changes_figure
from bnrepro.claims.inception.sweeps import (
    INCEPTION,
    INCEPTION_LOW_RATE,
    INCEPTION_LOW_RATE_X5,
    INCEPTION_SHUFFLING,
    INCEPTION_X5,
    STALE_9,
    STALE_X5,
    STALEST,
)
from bnrepro.claims.measures import alone, difference, gain, per_seed
from bnrepro.claims.needs import Experiment
from bnrepro.claims.verdicts import Claim, Test
from bnrepro.figures.figure2 import fig2_figure
from bnrepro.figures.figure3 import fig3_figure
from bnrepro.figures.steps_table import choose_target
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.race.figures import RaceNeed, race_figure, speed_up_figure
from bnrepro.race.results import TunedRace, tuned_races
from bnrepro.runs.curves import beats_guessing, best_accuracy, final_accuracy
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
    """Return each variant's group for Figure 3. Runs with late gradients are another experiment."""
    return evidence.narrowed(staleness=0).variants(*variants)


def _speed_up_as_in_figure_3(inception: Group, variant: Group) -> Sample:
    """Return Inception's steps divided by the variant's, to the target that Figure 3 uses."""
    target = choose_target({"inception": inception, variant.variant: variant})
    if target is None:
        raise Undecided("Inception logged nothing, so there is no target.")
    return speed_up(inception, variant, target.accuracy).as_sample()


def _speed_up(variant: str, evidence: Evidence) -> Sample:
    inception, contender = _synchronous(evidence, "inception", variant)
    return _speed_up_as_in_figure_3(inception, contender)


def _speed_up_near_the_best(variant: str, evidence: Evidence) -> Sample:
    inception, contender = _synchronous(evidence, "inception", variant)
    return speed_up(inception, contender).as_sample()


def _near_best_control(variant: str, effect: float) -> Test:
    """Return the control whose target is a point under Inception's best.

    Our Inception goes on past 72.2%, which the paper's did not. That may make 72.2% the kinder target for BN.
    """
    return Test(
        "To a point under Inception's median best",
        partial(_speed_up_near_the_best, variant),
        id="near-best",
        scale="ratio",
        effect=effect,
    )


def _speed_up_from_low_rate(evidence: Evidence) -> Sample:
    (inception,) = _synchronous(evidence.narrowed(lr=0.005), "inception")
    (bn_x5,) = _synchronous(evidence.narrowed(lr=0.025), "bn-x5")
    return _speed_up_as_in_figure_3(inception, bn_x5)


def _x30_lead(evidence: Evidence) -> Sample:
    """Return BN-x30's best accuracy minus the highest of the other variants' on the same seed."""
    groups = evidence.variants("bn-x30", "inception", "bn-baseline", "bn-x5", "bn-x5-sigmoid")
    sample = per_seed(groups, best_accuracy)
    means = sample.values.mean(axis=0)
    listed = "; ".join(f"{group.title} {mean:.1%}" for group, mean in zip(groups, means, strict=True))
    bn_x30 = sample.values[:, 0]
    others = sample.values[:, 1:]
    sample.values = bn_x30 - others.max(axis=1)
    sample.ours = f"{listed}."
    return sample


def _early_accuracy(run: Run) -> float:
    """Return the mean accuracy over the first fifth of training."""
    accuracy = run.metrics["accuracy"]
    is_early = (accuracy.index > 0) & (accuracy.index <= run.settings.steps / 5)
    return float(accuracy[is_early].mean())


def _longest_inception_x5(staleness: int, evidence: Evidence) -> list[Group]:
    """Return the group of Inception-x5's longest runs, since a network can diverge late."""
    at_staleness = evidence.narrowed(staleness=staleness)
    lengths = [group.settings.steps for group in at_staleness.groups if group.variant == "inception-x5"]
    return at_staleness.narrowed(steps=max(lengths, default=0)).variants("inception-x5")


def _diverged(staleness: int, evidence: Evidence) -> Sample:
    """Return whether each seed of Inception-x5 overflowed."""
    groups = _longest_inception_x5(staleness, evidence)
    sample = alone(groups, lambda run: run.diverged)
    mean_best = alone(groups, best_accuracy).values.mean()
    sample.ours = (
        f"{sample.values.sum():g} of {len(sample.values)} diverged within {groups[0].settings.steps:,} steps. "
        f"Their best accuracy is {mean_best:.1%}."
    )
    return sample


def _has_collapsed(run: Run) -> bool:
    """Say whether the run ended at chance, without an overflow."""
    return not run.diverged and not beats_guessing(final_accuracy(run), run)


def _collapsed(evidence: Evidence) -> Sample:
    sample = alone(_longest_inception_x5(STALEST, evidence), _has_collapsed)
    sample.ours = f"{sample.values.sum():g} of {len(sample.values)} collapsed."
    return sample


def _gain_from_shuffling(evidence: Evidence) -> Sample:
    groups = evidence.groups_at(
        {"variant": "bn-x5", "thorough_shuffle": False},
        {"variant": "bn-x5", "thorough_shuffle": True},
        command=InceptionSettings.command,
    )
    return gain(groups, best_accuracy)


def _tuned_control(effect: float) -> Test:
    return Test(
        "In the tuned race, where both get the same care: steps without BN / with BN",
        lambda evidence: _race(evidence).speed_up("bn").as_sample(),
        id="tuned",
        scale="ratio",
        effect=effect,
        needs=[RaceNeed()],
    )


def _race(evidence: Evidence) -> TunedRace:
    """Choose among the races that have finals. One on the other runs' data comes first, and then one with a warm-up."""
    races = [race for race in tuned_races(evidence.found) if race.finals]
    if not races:
        raise NotRun
    fingerprints = {group.facts["fingerprint"] for group in evidence.groups}
    on_same_data = [race for race in races if race.record.data.fingerprint in fingerprints]
    if on_same_data:
        races = on_same_data
    with_warm_up = [race for race in races if race.record.settings.warmup]
    if with_warm_up:
        races = with_warm_up
    if len(races) > 1:
        folders = first_few([str(race.folder) for race in races])
        raise Undecided(f"There are several races: {folders}. Give one's folder.")
    return races[0]


def _published_steps(variant: str) -> str:
    """Quote the variant's steps to the target from the paper's Figure 3."""
    steps = paper.FIGURE_3[variant].steps_to_target
    inceptions_steps = paper.FIGURE_3["inception"].steps_to_target
    return f"{steps:,} steps to {paper.TARGET_ACCURACY:.1%}, against Inception's {inceptions_steps:,}."


def _published_best(*variants: str) -> str:
    """Quote the variants' best accuracies from the paper's Figure 3."""
    accuracies = [f"{paper.VARIANT_TITLES[name]} {paper.FIGURE_3[name].best_accuracy:.1%}" for name in variants]
    return "; ".join(accuracies) + "."


CLAIMS: list[Claim] = [
    Claim(
        id="shuffling",
        section="4.2.1",
        says="Thorough shuffling raises accuracy.",
        test=Test(
            "BN-x5's best accuracy, with thorough shuffling minus without",
            _gain_from_shuffling,
            scale="points",
            effect=0,
            needs=[INCEPTION, INCEPTION_SHUFFLING],
        ),
        paper="About 1% better.",
    ),
    Claim(
        id="baseline-faster",
        section="4.2.2",
        says="BN alone matches Inception in under half the steps.",
        test=Test(
            "Inception's steps to the target / BN-Baseline's",
            partial(_speed_up, "bn-baseline"),
            scale="ratio",
            effect=2,
            needs=[INCEPTION],
        ),
        paper=_published_steps("bn-baseline"),
        controls=[_tuned_control(effect=2), _near_best_control("bn-baseline", effect=2)],
        figures=[fig2_figure],
    ),
    Claim(
        id="x5-faster",
        section="4.2.2",
        says="BN-x5 matches Inception in far fewer steps.",
        # "Far fewer" is taken as more than its five times higher rate would explain.
        test=Test(
            "Inception's steps to the target / BN-x5's",
            partial(_speed_up, "bn-x5"),
            scale="ratio",
            effect=5,
            needs=[INCEPTION],
        ),
        paper=_published_steps("bn-x5"),
        controls=[
            Test(
                "Against the paper's own 14 times",
                partial(_speed_up, "bn-x5"),
                id="papers-speed-up",
                scale="ratio",
                effect=14,
            ),
            Test(
                "From a base rate of 0.005",
                _speed_up_from_low_rate,
                id="low-rate",
                scale="ratio",
                effect=5,
                needs=[INCEPTION_LOW_RATE, INCEPTION_LOW_RATE_X5],
            ),
            _tuned_control(effect=5),
            _near_best_control("bn-x5", effect=5),
            Test(
                f"With gradients {STALEST} updates late",
                lead_with_late_gradients,
                id="late-gradients",
                scale="ratio",
                effect=5,
                needs=[STALE_9],
                is_alternative=True,
            ),
        ],
        figures=[fig3_figure, changes_figure, race_figure, speed_up_figure],
    ),
    Claim(
        id="x30-higher",
        section="4.2.2",
        says="BN-x30 starts slower than BN-x5, and ends highest.",
        test=Test(
            "BN-x30's best accuracy minus the best of the other four variants'",
            lambda evidence: _x30_lead(evidence.narrowed(staleness=0)),
            scale="points",
            effect=0,
            needs=[INCEPTION],
        ),
        paper=_published_best(*paper.FIGURE_3),
        controls=[
            Test(
                "It starts slower: BN-x5's lead over the first fifth of training",
                lambda evidence: gain(_synchronous(evidence, "bn-x30", "bn-x5"), _early_accuracy),
                id="starts-slower",
                scale="points",
                effect=0,
            ),
            Test(
                "BN-x30's best accuracy minus Inception's",
                lambda evidence: gain(_synchronous(evidence, "inception", "bn-x30"), best_accuracy),
                id="above-inception",
                scale="points",
                effect=0,
            ),
            Test(
                f"With gradients {STALEST} updates late",
                lambda evidence: _x30_lead(evidence.narrowed(staleness=STALEST, holdout=0)),
                id="late-gradients",
                scale="points",
                effect=0,
                needs=[STALE_9],
                is_alternative=True,
            ),
        ],
        figures=[fig2_figure],
    ),
    Claim(
        id="x5-diverges",
        section="4.2.2",
        says="Without BN, five times the rate diverges.",
        test=Test(
            "The share of Inception-x5 runs that diverge",
            partial(_diverged, 0),
            scale="share",
            effect=0.5,
            needs=[INCEPTION_X5],
        ),
        paper="The parameters overflowed.",
        controls=[
            Test(
                f"With gradients {STALEST} updates late",
                partial(_diverged, STALEST),
                id="late-gradients",
                scale="share",
                effect=0.5,
                needs=[STALE_X5],
                is_alternative=True,
            ),
            Test(
                "The share of those runs that end at chance, without an overflow",
                _collapsed,
                id="collapses",
                scale="share",
                effect=None,
                needs=[STALE_X5],
            ),
        ],
        figures=[fig2_figure],
    ),
    Claim(
        id="sigmoid",
        section="4.2.2",
        says="A sigmoid Inception trains with BN, and stays at chance without.",
        test=Test(
            "BN-x5-Sigmoid's best accuracy minus Inception-Sigmoid's",
            lambda evidence: difference(_synchronous(evidence, "inception-sigmoid", "bn-x5-sigmoid"), best_accuracy),
            scale="points",
            effect=0.5,
            needs=[INCEPTION],
        ),
        paper=f"{_published_best('bn-x5-sigmoid')} Without BN, chance.",
        figures=[fig2_figure],
    ),
]
