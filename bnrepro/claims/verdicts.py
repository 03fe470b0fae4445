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
_FORMATS = {"ratio": "{:.3g}x", "number": "{:z.3g}", "share": "{:.0%}", "percent": "{:z.1%}", "error": "{:.0e}"}


@dataclass(frozen=True)
class Test:
    measure: str
    sample: Callable[[Evidence], Sample]
    scale: Scale
    effect: float | None  # the measure must be above it, or an error below. None only describes.
    needs: Sequence[Need] = ()  # a control that names none has those of its claim
    ceiling: float | None = None  # for a predicted value: the measure must also be below it
    short_name: str = ""  # gives a control a line of its own in the summary


@dataclass
class Claim:
    id: str
    section: str
    says: str
    test: Test
    paper: str = ""  # the paper's own numbers
    controls: Sequence[Test] = ()
    figures: Sequence[Drawing] = ()
    is_papers_result: bool = True

    def __post_init__(self) -> None:
        self.controls = [replace(control, needs=control.needs or self.test.needs) for control in self.controls]

    @property
    def needs(self) -> list[Need]:
        of_tests = [need for test in (self.test, *self.controls) for need in test.needs]
        return of_tests + [need for drawing in self.figures for need in drawing.needs]


@dataclass
class Reading:
    test: Test
    verdict: Verdict | None
    estimate: float | None = None
    interval: tuple[float, float] | None = None
    sample: Sample | None = None
    notes: list[str] = field(default_factory=list)
    p_value: float | None = None
    fails_holm: bool = False  # it is decided, but would not be after Holm's correction
    commands: Sequence[str] = ()  # that make the test's needs, in the folders that were searched

    @property
    def marked_verdict(self) -> str:
        return f"{self.verdict or ''}{HOLM_MARK * self.fails_holm}"

    @property
    def settings(self) -> str:
        """Those that are not at their defaults."""
        return describe_changes(self.sample.groups) if self.sample else ""

    @property
    def data(self) -> str:
        return self.sample.data or describe_data(self.sample.groups) if self.sample else ""

    @property
    def count(self) -> str:
        if self.sample is None:
            return ""
        return "one seed" if len(self.sample.values) == 1 else f"{len(self.sample.values):,} {self.sample.paired_on}"

    @property
    def basis(self) -> str:
        return "; ".join(filter(None, [self.count, self.data, self.settings]))

    @property
    def measured(self) -> str:
        return self._measured(" points" if self.test.scale == "points" else "")

    @property
    def measured_without_unit(self) -> str:
        return self._measured("")

    def _measured(self, unit: str) -> str:
        if self.estimate is None:
            return ""
        bounds = f" [{self.text(self.interval[0])}, {self.text(self.interval[1])}]" if self.interval else ""
        miss = ", with a miss" if self.sample and self.sample.counts_a_miss else ""
        return self.text(self.estimate) + unit + bounds + miss

    @property
    def needed(self) -> str:
        effect, scale = self.test.effect, self.test.scale
        if effect is None:
            return ""
        if self.test.ceiling is not None:
            return f"{self.text(effect)} to {self.text(self.test.ceiling)}"
        return f"> {100 * effect:g}" if scale == "points" else f"{'<' if scale == 'error' else '>'} {self.text(effect)}"

    def text(self, value: float) -> str:
        if self.test.scale == "points":
            return f"{100 * value:+z.{1 if abs(value) >= 0.1 else 2}f}"
        if self.test.scale == "ratio" and value >= 1000:
            return f"{float(f'{value:.3g}'):,.0f}x"
        return _FORMATS[self.test.scale].format(value)

    def as_json(self) -> dict[str, Any]:
        def finite(value: float | None) -> float | None:
            return value if value is not None and math.isfinite(value) else None

        sample = self.sample or Sample(np.empty(0))
        return {
            "verdict": self.verdict,
            "measure": self.test.measure,
            "scale": self.test.scale,
            "effect": self.test.effect,
            "estimate": finite(self.estimate),
            "interval": self.interval and [finite(bound) for bound in self.interval],
            "n": len(sample.values),
            "paired_on": sample.paired_on,
            "values": [finite(value) for value in sample.values.tolist()] if sample.paired_on == "seeds" else None,
            "ours": sample.ours,
            "data": self.data,
            "groups": [group.label for group in sample.groups],
            "settings": self.settings,
            "p_value": self.p_value,
            "fails_holm": self.fails_holm,
            "notes": self.notes,
            "command": " && ".join(self.commands),
        }


def read(test: Test, evidence: Evidence) -> Reading:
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
    reading = Reading(test, None if test.effect is None else "inconclusive", sample=sample, notes=list(sample.notes))
    if test.scale == "error":
        reading.estimate = float(sample.values.max())
        reading.verdict = "holds" if reading.estimate < (test.effect or 0) else "does-not-hold"
        return reading

    values, restore = (np.log(sample.values), np.exp) if test.scale == "ratio" else (sample.values, float)
    if not np.isfinite(values).all():
        reading.notes.append("The measure is undefined for some of the runs.")
        return reading
    reading.estimate = float(restore(values.mean()))
    if len(values) < FEWEST_SEEDS:
        if test.effect is not None:
            reading.notes.append(f"An interval needs {FEWEST_SEEDS} {sample.paired_on}.")
        return reading

    bounds = binomial_interval(values) if test.scale == "share" else t_interval(values)
    # Rounded, so that a measure that always equals the effect cannot clear it by a rounding error.
    low, high = reading.interval = tuple(round(float(restore(bound)), 12) for bound in bounds)  # type: ignore[assignment]
    if low == high:
        reading.notes.append("Every value is the same, so the interval has no width and overstates the certainty.")
    if test.effect is None:
        return reading

    floor, ceiling = test.effect, math.inf if test.ceiling is None else test.ceiling
    p_value = binomial_p_value if test.scale == "share" else t_p_value
    nulls = [math.log(bound) if test.scale == "ratio" else bound for bound in (floor, ceiling) if bound < math.inf]
    reading.p_value = max(p_value(values, null) for null in nulls)
    if sample.doubt:
        reading.notes.append(sample.doubt)
    elif floor < low and high < ceiling and sample.counts_a_miss:
        reading.notes.append("The interval clears the effect, but a run missed the claim's own target.")
    elif floor < low and high < ceiling:
        reading.verdict = "holds"
    elif high <= floor or low >= ceiling:
        reading.verdict = "does-not-hold"
    return reading


@dataclass
class Judgement:
    claim: Claim
    reading: Reading
    controls: list[Reading]

    @property
    def caveats(self) -> list[Reading]:
        """The controls that contradict the verdict. A summary that left them out would say too much."""
        if self.reading.verdict == "does-not-hold":  # those without a name may only check that the test worked
            return [control for control in self.controls if control.verdict == "holds" and control.test.short_name]
        failed = [control for control in self.controls if control.verdict == "does-not-hold"]
        return failed if self.reading.verdict == "holds" else []

    @property
    def caveat(self) -> str:
        verb = "fail" if self.reading.verdict == "holds" else "hold"
        count = len(self.caveats)
        return {0: "", 1: f"but a control {verb}s"}.get(count, f"but {count} controls {verb}")

    @property
    def summary(self) -> str:
        """The verdict, with what must not be quoted without it."""
        return ", ".join(filter(None, [self.reading.marked_verdict, self.caveat]))

    def as_json(self) -> dict[str, Any]:
        claim = self.claim
        about = {"section": claim.section, "says": claim.says, "paper": claim.paper}
        controls = [control.as_json() for control in self.controls]
        return {
            "id": claim.id,
            **self.reading.as_json(),
            **about,
            "papers_result": claim.is_papers_result,
            "controls": controls,
        }
