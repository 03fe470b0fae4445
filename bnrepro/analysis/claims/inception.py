"""Section 4.2: Inception. Each verdict is about the data and the preset that it names."""

from functools import partial

from bnrepro import paper
from bnrepro.analysis.claims.measures import gain, per_seed, speed_up
from bnrepro.analysis.curves import best_accuracy
from bnrepro.analysis.discovery import some
from bnrepro.analysis.evaluations import Comparison, best_comparison
from bnrepro.analysis.evidence import Evidence, NotRun, Sample, Undecided
from bnrepro.analysis.groups import Group
from bnrepro.analysis.run import Run
from bnrepro.analysis.verdicts import Claim, Test
from bnrepro.race.results import tuned_races
from bnrepro.settings import InceptionSettings

_VARIANTS = ["bnrepro sweep inception"]
_LOW_RATE = ["bnrepro sweep inception-low-rate", "bnrepro sweep inception-low-rate-x5"]
_MEMBERS = "results/runs/inception/bn-x30_*"
_EVALUATE = [*_VARIANTS, *(f"bnrepro evaluate {_MEMBERS} --limit 1000 --crops {crops}" for crops in (1, 144))]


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
    sample, best = per_seed(groups, lambda run: run.diverged), per_seed(groups, best_accuracy).values.mean()
    sample.values = sample.values.ravel()
    sample.ours = (
        f"{sample.values.sum():g} of {len(sample.values)} diverged within {groups[0].settings.steps:,} steps. "
        f"Their best accuracy is {best:.1%}."
    )
    return sample


def _thorough_shuffling(evidence: Evidence) -> Sample:
    return gain(_x5_without_and_with("thorough_shuffle", evidence), best_accuracy)


def _evaluated(evidence: Evidence, *crops: int) -> Comparison:
    comparison = best_comparison(evidence.found)
    if comparison is None or not comparison.single.keys() >= set(crops):
        raise NotRun
    return comparison


def _multicrop(evidence: Evidence) -> Sample:
    comparison = _evaluated(evidence, 1, 144)
    one, many = comparison.mean_correct(1), comparison.mean_correct(144)
    ours = f"Top-1 error: {1 - one.mean():.1%} with one crop and {1 - many.mean():.1%} with 144."
    return Sample(many - one, comparison.groups, ours, paired_on="images")


def _ensemble(evidence: Evidence) -> Sample:
    comparison = _evaluated(evidence)
    shared = comparison.single.keys() & comparison.ensemble.keys()
    if not shared:
        raise NotRun
    crops = max(shared)
    alone, together = comparison.mean_correct(crops), comparison.ensemble[crops].correct
    ours = (
        f"Top-1 error at {crops} crops: {1 - alone.mean():.1%} for a member and "
        f"{1 - together.mean():.1%} for the {len(comparison.members)} together."
    )
    return Sample(together - alone, comparison.groups, ours, paired_on="images")


def _tuned(effect: float) -> Test:
    measure = "In the tuned race, where both get the same care: steps without BN / with BN"
    return Test(measure, _tuned_speed_up, "ratio", effect, ["bnrepro race"])


def _tuned_speed_up(evidence: Evidence) -> Sample:
    """On the data of the paper's own protocol, if there is a race on it."""
    races = [race for race in tuned_races(evidence.found) if race.finals]
    data = {group.facts["fingerprint"] for group in evidence.groups}
    races = [race for race in races if race.record.data.fingerprint in data] or races
    races = [race for race in races if race.record.settings.warmup] or races
    if not races:
        raise NotRun
    if len(races) > 1:
        raise Undecided(f"There are several races: {some([str(race.folder) for race in races])}. Give one's folder.")
    return races[0].speed_up("bn")


def _published_steps(variant: str) -> str:
    steps, baseline = (paper.FIGURE_3[name].steps_to_target for name in (variant, "inception"))
    return f"{steps:,} steps to {paper.TARGET_ACCURACY:.1%}, against Inception's {baseline:,}."


def _published_best(*variants: str) -> str:
    return (
        "; ".join(f"{paper.VARIANT_TITLES[name]} {paper.FIGURE_3[name].best_accuracy:.1%}" for name in variants) + "."
    )


def _published_errors(*rows: str) -> str:
    errors = (f"{row} {paper.as_printed(paper.FIGURE_4[row].top1_error)}" for row in rows)
    return f"Top-1 error: {'; '.join(errors)}."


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
            [*_VARIANTS, "bnrepro sweep inception-shuffling"],
        ),
        paper="About 1% better.",
    ),
    Claim(
        "baseline-faster",
        "4.2.2",
        "BN alone matches Inception in under half the steps.",
        Test("Inception's steps to the target / BN-Baseline's", partial(_faster, "bn-baseline"), "ratio", 2, _VARIANTS),
        paper=_published_steps("bn-baseline"),
        controls=[_tuned(2)],
        figure="fig2",
    ),
    Claim(
        "x5-faster",
        "4.2.2",
        "BN-x5 matches Inception in far fewer steps.",
        # "Far fewer" is taken as more than its five times higher rate would explain.
        Test("Inception's steps to the target / BN-x5's", partial(_faster, "bn-x5"), "ratio", 5, _VARIANTS),
        paper=_published_steps("bn-x5"),
        controls=[
            Test("Against the paper's own 14 times", partial(_faster, "bn-x5"), "ratio", 14, _VARIANTS),
            Test("From a base rate of 0.005", _faster_from_low_rate, "ratio", 5, _LOW_RATE),
            _tuned(5),
        ],
        figure="fig3",
        more_figures=("race", "speed-up"),
    ),
    Claim(
        "x30-higher",
        "4.2.2",
        "BN-x30 starts slower than BN-x5, and ends highest.",
        Test("BN-x30's best accuracy minus the best of the other four variants'", _x30_lead, "points", 0, _VARIANTS),
        paper=_published_best(*paper.FIGURE_3),
        controls=[
            Test(
                "It starts slower: BN-x5's lead over the first fifth of training",
                lambda evidence: gain(evidence.variants("bn-x30", "bn-x5"), _early_accuracy),
                "points",
                0,
                _VARIANTS,
            )
        ],
        figure="fig2",
    ),
    Claim(
        "x5-diverges",
        "4.2.2",
        "Without BN, five times the rate diverges.",
        Test("The share of Inception-x5 runs that diverge", _diverged, "share", 0.5, ["bnrepro sweep inception-x5"]),
        paper="The parameters overflowed.",
        figure="fig2",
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
            _VARIANTS,
        ),
        paper=f"{_published_best('bn-x5-sigmoid')} Without BN, chance.",
        figure="fig2",
    ),
    Claim(
        "multicrop",
        "4.2.3",
        "Averaging over 144 crops lowers the error.",
        Test("Top-1 accuracy with 144 crops minus with one", _multicrop, "points", 0, _EVALUATE),
        paper=_published_errors("single crop", "multicrop"),
        figure="fig4",
    ),
    Claim(
        "ensemble",
        "4.2.3",
        "An ensemble lowers the error further.",
        Test("The ensemble's top-1 accuracy minus its members' mean", _ensemble, "points", 0, _EVALUATE),
        paper=_published_errors("multicrop", "ensemble"),
        figure="fig4",
    ),
]
