"""From a claim's sample to its verdict: a paired 95% t-interval against the effect that the claim must show."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from bnrepro.plotting.drawing import Drawing
from bnrepro.runs.choosing import Ambiguous
from bnrepro.runs.descriptions import describe_changes, describe_data
from bnrepro.runs.discovery import Need
from bnrepro.runs.evidence import Evidence, NotRun, Sample, Undecided
from bnrepro.runs.intervals import FEWEST_SEEDS, binomial_interval, binomial_p_value, t_interval, t_p_value

Verdict = Literal["holds", "does-not-hold", "inconclusive", "not-run"]
# A ratio is averaged as its logarithm. An error is exact, so it gets a tolerance instead of an interval.
# A share counts runs that say yes or no, and a percent is a fraction that each run has.
Scale = Literal["ratio", "points", "number", "share", "percent", "error"]

HOLM_MARK = " (H)"
HOLM_NOTE = "(H) This verdict would not survive Holm's correction for all the intervals judged."
_FORMATS = {
    "ratio": "{:.3g}x",
    "number": "{:z.3g}",
    "share": "{:.0%}",
    "percent": "{:z.1%}",
    "error": "{:.0e}",
}


@dataclass(frozen=True)
class Test:
    """A measure, and the effect that it must show. A claim has one test, and each of its controls is another."""

    measure: str  # in words, for the reader alone
    sample: Callable[[Evidence], Sample]  # takes the measure from the runs
    scale: Scale
    effect: float | None  # the measure must be above it, or an error below. None only describes.
    needs: Sequence[Need] = ()  # a control that names none has those of its claim
    ceiling: float | None = None  # for a predicted value: the measure must also be below it
    is_alternative: bool = False  # a control that tests the claim itself in another way
    id: str = field(default="", kw_only=True)  # of a control: dashed, unique within its claim, and never changed


@dataclass
class Claim:
    """A statement about BN, with the test that decides it, its controls and its figures."""

    id: str
    section: str  # of the paper
    says: str
    test: Test
    paper: str = ""  # the paper's own numbers
    controls: Sequence[Test] = ()
    figures: Sequence[Drawing] = ()
    is_papers_result: bool = True

    def __post_init__(self) -> None:
        self.controls = [
            control if control.needs else replace(control, needs=self.test.needs) for control in self.controls
        ]

    @property
    def needs(self) -> list[Need]:
        """Everything that its test, its controls and its figures rest on, with repeats."""
        needs = list(self.test.needs)
        for control in self.controls:
            needs += control.needs
        for drawing in self.figures:
            needs += drawing.needs
        return needs


@dataclass
class Reading:
    """The outcome of one test: its estimate, its interval and its verdict."""

    test: Test
    verdict: Verdict | None  # None for a test that only describes
    estimate: float | None = None
    interval: tuple[float, float] | None = None
    sample: Sample | None = None
    notes: list[str] = field(default_factory=list)
    p_value: float | None = None
    fails_holm: bool = False  # it is decided, but would not be after Holm's correction
    commands: Sequence[str] = ()  # that make the test's needs, in the folders that were searched

    @property
    def marked_verdict(self) -> str:
        """The verdict, with a mark if it would not survive Holm's correction."""
        if self.verdict is None:
            return ""
        return self.verdict + HOLM_MARK if self.fails_holm else self.verdict

    @property
    def settings(self) -> str:
        """The runs' settings that are not at their defaults."""
        return describe_changes(self.sample.groups) if self.sample else ""

    @property
    def data(self) -> str:
        """The name of the data that the sample comes from."""
        if self.sample is None:
            return ""
        if self.sample.data:
            return self.sample.data
        return describe_data(self.sample.groups)

    @property
    def count(self) -> str:
        """The sample's size in words, such as "5 seeds"."""
        if self.sample is None:
            return ""
        size = len(self.sample.values)
        return "one seed" if size == 1 else f"{size:,} {self.sample.paired_on}"

    @property
    def basis(self) -> str:
        """What the reading rests on: the sample's size, its data and its settings."""
        parts = [self.count, self.data, self.settings]
        return "; ".join(part for part in parts if part)

    @property
    def estimate_with_unit(self) -> str:
        """The estimate alone, such as "+0.52 points"."""
        if self.estimate is None:
            return ""
        unit = " points" if self.test.scale == "points" else ""
        return self.text(self.estimate) + unit

    @property
    def measured(self) -> str:
        """The estimate and its interval, such as "+0.52 points [+0.41, +0.63]"."""
        if self.estimate is None:
            return ""
        text = self.estimate_with_unit
        if self.interval:
            low, high = self.interval
            text += f" [{self.text(low)}, {self.text(high)}]"
        if self.sample and self.sample.counts_a_miss:
            text += ", with a miss"
        return text

    @property
    def needed(self) -> str:
        """What the measure must be for the test to hold, such as "> 2x"."""
        test = self.test
        if test.effect is None:
            return ""
        if test.ceiling is not None:
            return f"{self.text(test.effect)} to {self.text(test.ceiling)}"
        if test.scale == "points":
            return f"> {100 * test.effect:g}"
        if test.scale == "error":
            return f"< {self.text(test.effect)}"
        return f"> {self.text(test.effect)}"

    def text(self, value: float) -> str:
        """Format a value on the test's scale."""
        if self.test.scale == "points":
            decimals = 1 if abs(value) >= 0.1 else 2
            return f"{100 * value:+z.{decimals}f}"
        if self.test.scale == "ratio" and value >= 1000:
            to_three_digits = float(f"{value:.3g}")
            return f"{to_three_digits:,.0f}x"
        return _FORMATS[self.test.scale].format(value)

    def as_json(self) -> dict[str, Any]:
        """Return the fields that `verify --json` prints for a test."""
        sample = self.sample or Sample(np.empty(0))
        interval = None
        if self.interval:
            interval = [_finite_or_none(bound) for bound in self.interval]
        values = None
        if sample.paired_on == "seeds":
            values = [_finite_or_none(value) for value in sample.values.tolist()]
        return {
            "verdict": self.verdict,
            "measure": self.test.measure,
            "scale": self.test.scale,
            "effect": self.test.effect,
            "estimate": _finite_or_none(self.estimate),
            "interval": interval,
            "n": len(sample.values),
            "paired_on": sample.paired_on,
            "values": values,
            "ours": sample.ours,
            "data": self.data,
            "groups": [group.label for group in sample.groups],
            "settings": self.settings,
            "p_value": self.p_value,
            "fails_holm": self.fails_holm,
            "notes": self.notes,
            "command": " && ".join(self.commands),
        }


def _finite_or_none(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def read(test: Test, evidence: Evidence) -> Reading:
    """Take the test's sample from the runs, and judge it. Where there is no sample, the reading says why."""
    try:
        reading = judge(test, test.sample(evidence))
    except NotRun:
        reading = Reading(test, "not-run")
    except (Undecided, Ambiguous) as reason:
        reading = Reading(test, "inconclusive", notes=[str(reason)])
    reading.commands = [need.remedy(evidence.found) for need in test.needs]
    return reading


@np.errstate(all="ignore")
def judge(test: Test, sample: Sample) -> Reading:
    """Estimate the measure from the sample, and compare its 95% interval with the test's effect."""
    undecided: Verdict | None = None if test.effect is None else "inconclusive"
    reading = Reading(test, undecided, sample=sample, notes=list(sample.notes))
    if test.scale == "error":
        reading.estimate = float(sample.values.max())
        is_within_tolerance = test.effect is not None and reading.estimate < test.effect
        reading.verdict = "holds" if is_within_tolerance else "does-not-hold"
        return reading

    values = np.log(sample.values) if test.scale == "ratio" else sample.values
    if not np.isfinite(values).all():
        reading.notes.append("The measure is undefined for some of the runs.")
        return reading
    reading.estimate = _undo_logarithm(values.mean(), test.scale)
    if len(values) < FEWEST_SEEDS:
        if test.effect is not None:
            reading.notes.append(f"An interval needs {FEWEST_SEEDS} {sample.paired_on}.")
        return reading

    low, high = _interval(values, test.scale)
    reading.interval = low, high
    if low == high:
        reading.notes.append("Every value is the same, so the interval has no width and overstates the certainty.")
    if test.effect is None:
        return reading

    reading.p_value = _p_value(values, test.effect, test.scale)
    if test.ceiling is not None:
        reading.p_value = max(reading.p_value, _p_value(values, test.ceiling, test.scale))

    ceiling = math.inf if test.ceiling is None else test.ceiling
    clears_effect = test.effect < low and high < ceiling
    if sample.doubt:
        reading.notes.append(sample.doubt)
    elif clears_effect and sample.counts_a_miss:
        reading.notes.append("The interval clears the effect, but a run missed the claim's own target.")
    elif clears_effect:
        reading.verdict = "holds"
    elif high <= test.effect or low >= ceiling:
        reading.verdict = "does-not-hold"
    return reading


def _undo_logarithm(value: float, scale: Scale) -> float:
    """Bring an average back to the measure's own scale. Only ratios are averaged as logarithms."""
    return float(np.exp(value)) if scale == "ratio" else float(value)


def _interval(values: np.ndarray, scale: Scale) -> tuple[float, float]:
    """Return the 95% interval on the measure's own scale. A ratio's `values` are logarithms."""
    low, high = binomial_interval(values) if scale == "share" else t_interval(values)
    # Rounded, so that a measure that always equals the effect cannot clear it by a rounding error.
    return round(_undo_logarithm(low, scale), 12), round(_undo_logarithm(high, scale), 12)


def _p_value(values: np.ndarray, null: float, scale: Scale) -> float:
    """Test whether the measure equals `null`, which is on its own scale. A ratio's `values` are logarithms."""
    if scale == "share":
        return binomial_p_value(values, null)
    if scale == "ratio":
        return t_p_value(values, math.log(null))
    return t_p_value(values, null)


@dataclass
class Judgement:
    """A claim, with the readings of its test and of its controls."""

    claim: Claim
    reading: Reading
    controls: list[Reading]

    @property
    def readings(self) -> list[Reading]:
        """The claim's own reading, and then its controls'."""
        return [self.reading, *self.controls]

    def control(self, control_id: str) -> Reading:
        """Return the reading of the control with this id."""
        for control in self.controls:
            if control.test.id == control_id:
                return control
        raise KeyError(f"The claim {self.claim.id} has no control {control_id}.")

    @property
    def caveats(self) -> list[Reading]:
        """The controls that contradict the verdict. A summary that left them out would say too much."""
        if self.reading.verdict == "holds":
            return [control for control in self.controls if control.verdict == "does-not-hold"]
        if self.reading.verdict == "does-not-hold":
            # Any other control may only check that the test worked.
            return [control for control in self.controls if control.verdict == "holds" and control.test.is_alternative]
        return []

    @property
    def caveat(self) -> str:
        """The caveats in a few words, such as "but 2 controls fail"."""
        count = len(self.caveats)
        if count == 0:
            return ""
        verb = "fail" if self.reading.verdict == "holds" else "hold"
        if count == 1:
            return f"but a control {verb}s"
        return f"but {count} controls {verb}"

    def as_json(self) -> dict[str, Any]:
        """Return what `verify --json` prints for a claim."""
        return {
            "id": self.claim.id,
            **self.reading.as_json(),
            "section": self.claim.section,
            "says": self.claim.says,
            "paper": self.claim.paper,
            "papers_result": self.claim.is_papers_result,
            "controls": [{"id": control.test.id, **control.as_json()} for control in self.controls],
        }
