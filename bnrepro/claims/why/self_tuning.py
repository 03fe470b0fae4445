"""Section 3.3: under BN, a rate that is too high grows the weights, and so lowers itself."""

from collections.abc import Sequence
from functools import partial

import pandas as pd

from bnrepro.claims.measures import describe_standalone, standalone_log, standalone_sample
from bnrepro.claims.needs import Experiment
from bnrepro.claims.verdicts import Claim, Test
from bnrepro.plotting import style
from bnrepro.plotting.drawing import Drawn, figure
from bnrepro.plotting.options import PlotOptions
from bnrepro.runs.discovery import Found
from bnrepro.runs.evidence import Evidence, NotRun, Sample
from bnrepro.settings import spell

RATES_TRIED = (0.1, 0.3, 1, 3, 10, 30)
HIGH_RATES = (10, 30)
USUAL_RATE = 1
WEIGHT_DECAY = 0.0005  # a usual value, which no trial chose
SELF_TUNING = Experiment(
    "self-tuning", "Accuracy at high rates, with the weights' norms free, held fixed, and decayed."
)
_NETWORKS = {
    "no-bn": ("Without BN", style.variant_line("no-bn")),
    "bn": ("With BN", style.variant_line("bn")),
    "pinned": ("With BN, weight norms held", {"color": style.GREEN, "linestyle": "-."}),
    "decayed": (f"With BN, weight decay {WEIGHT_DECAY}", {"color": style.PURPLE, "linestyle": ":"}),
}


def _at_the_end(found: Found, quantity: str, network: str) -> pd.DataFrame:
    """Return a quantity's last values, with a row for each rate and a column for each seed.

    They are NaN for a network that the release which made the result did not try.
    """
    ends = standalone_log(found, SELF_TUNING.name)[quantity].groupby(["network", "seed"]).last()
    names = [f"{network}@{rate}" for rate in RATES_TRIED]
    return ends.unstack("seed").reindex(names).set_axis(RATES_TRIED)


def _mean_accuracy(evidence: Evidence, network: str, rates: Sequence[float]) -> pd.Series:
    """Return each seed's final accuracy, as a mean over these rates."""
    return _at_the_end(evidence.found, "accuracy", network).loc[list(rates)].mean()


def _lost_by_pinning(rates: Sequence[float], evidence: Evidence) -> Sample:
    """Return BN's accuracy minus that with its weight norms held, as a mean over these rates."""
    free = _mean_accuracy(evidence, "bn", rates)
    pinned = _mean_accuracy(evidence, "pinned", rates)
    ours = f"{free.mean():.1%} with free norms, and {pinned.mean():.1%} with fixed ones."
    return standalone_sample(evidence, SELF_TUNING.name, free - pinned, ours)


def _lost_by_decay(evidence: Evidence) -> Sample:
    """Return BN's accuracy minus that with weight decay, as a mean over the high rates."""
    free = _mean_accuracy(evidence, "bn", HIGH_RATES)
    decayed = _mean_accuracy(evidence, "decayed", HIGH_RATES)
    if decayed.isna().all():
        raise NotRun
    ours = f"{free.mean():.1%} without weight decay, and {decayed.mean():.1%} with it."
    return standalone_sample(evidence, SELF_TUNING.name, free - decayed, ours)


def _effective_rate_held_back(evidence: Evidence) -> Sample:
    """Return how many times less the effective rate grows than the rate, from the usual one to the highest."""
    effective_rates = _at_the_end(evidence.found, "effective-rate", "bn")
    highest_rate = max(HIGH_RATES)
    from_usual = effective_rates.loc[USUAL_RATE]
    from_highest = effective_rates.loc[highest_rate]
    held_back = highest_rate / USUAL_RATE * from_usual / from_highest
    ours = (
        f"It ends at {from_highest.mean():.2g} from a rate of {highest_rate}, "
        f"and at {from_usual.mean():.2g} from {USUAL_RATE}."
    )
    return standalone_sample(evidence, SELF_TUNING.name, held_back, ours)


@figure("effective-rate", "How BN lowers a rate that is too high, and what happens if it cannot.", needs=[SELF_TUNING])
def effective_rate_figure(found: Found, options: PlotOptions) -> Drawn:
    """Draw BN's effective rate over training, and each network's final accuracy against the rate."""
    logged = standalone_log(found, SELF_TUNING.name)
    chart = style.new_figure(options, 10.5, 4.4)
    effective, accuracy = chart.subplots(1, 2)
    lines = style.shades(style.variant_line("bn"), len(RATES_TRIED))
    for rate, line in zip(RATES_TRIED, lines, strict=True):
        style.draw_band(effective, logged["effective-rate"][f"bn@{rate}"].unstack("seed"), line, f"{rate:g}")
    effective.set_title("(a) With BN: the rate / a unit's squared weight norm")
    effective.legend(title="Rate", ncols=3, loc="upper right")
    effective.set_xscale("symlog", linthresh=10)  # most of the fall comes in the first steps
    effective.set(xlabel="Steps", xlim=(0, None))
    effective.xaxis.set_major_formatter(style.short_count)
    style.log_y_axis(effective)
    for network, (label, line) in _NETWORKS.items():
        final_accuracies = _at_the_end(found, "accuracy", network)
        if final_accuracies.isna().all(axis=None):
            continue
        style.draw_band(accuracy, final_accuracies, line | {"marker": "o", "markersize": 4}, label)
    accuracy.set(title="(b) Final test accuracy", xlabel="Learning rate", xscale="log", ylim=(0, 1))
    accuracy.set_xticks(RATES_TRIED, map(spell, RATES_TRIED))
    accuracy.minorticks_off()
    accuracy.legend(loc="lower left")
    about = "(a) is of the second hidden layer. A held norm is restored after every step."
    return style.add_caption(chart, options, describe_standalone(found, SELF_TUNING.name), about)


CLAIMS: list[Claim] = [
    Claim(
        id="self-tuning-rate",
        section="3.3",
        says="BN bears a high rate because that rate grows the weights, which lowers their effective rate.",
        test=Test(
            "At rates of 10 and 30, BN's accuracy minus that with each unit's weight norm held fixed",
            partial(_lost_by_pinning, HIGH_RATES),
            scale="points",
            effect=0.05,
            needs=[SELF_TUNING],
        ),
        controls=[
            Test(
                "The same at a rate of 0.1",
                partial(_lost_by_pinning, [0.1]),
                id="low-rate",
                scale="points",
                effect=None,
            ),
            Test(
                f"At rates of 10 and 30, BN's accuracy minus that with a weight decay of {WEIGHT_DECAY}, "
                "which resists the growth",
                _lost_by_decay,
                id="weight-decay",
                scale="points",
                effect=0,
            ),
            Test(
                "From a rate of 1 to 30: how many times less the effective rate grows than the rate",
                _effective_rate_held_back,
                id="effective-rate",
                scale="ratio",
                effect=10,
            ),
        ],
        figures=[effective_rate_figure],
    )
]
