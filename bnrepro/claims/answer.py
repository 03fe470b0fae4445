"""The answer to a reader's questions, as one table. Its figures and its words of verdict come from the judgements."""

import itertools
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from bnrepro import paper
from bnrepro.claims.verdicts import Judgement, judge
from bnrepro.models.inception.settings import RATE_MULTIPLES, InceptionSettings
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.runs.descriptions import presets_of
from bnrepro.runs.evidence import Sample
from bnrepro.text import counted

TITLES = ("Question", "The paper", "We find", "With both sides tuned")
_WIDTHS = (12, 9, 30, 23)  # with the gaps between them, a terminal's 80 columns
_WORDS = {"holds": "yes", "does-not-hold": "no", "inconclusive": "unclear"}
_PRESETS = {"paper": "fitted to Figure 1", "plain": "plain preset", "tuned": "tuned preset"}
_UNITS = "The paper's numbers are on ImageNet. A sign means points of accuracy, and a % the share of speed explained."


class Source(NamedTuple):
    label: str
    claim: str
    control: str = ""  # how its measure starts. Without that, the claim's own test
    effect: float | None = None  # in place of the test's own, where the question asks less than the claim
    is_cost: bool = False


class Question(NamedTuple):
    asks: str
    paper: str
    by_protocol: Sequence[Source]
    tuned: Sequence[Source] = ()


_PAPERS_GAIN = paper.FIGURE_3["bn-x30"].best_accuracy - paper.FIGURE_3["inception"].best_accuracy
QUESTIONS = [
    Question(
        "Is it faster?",
        f"Yes, {paper.speed_up('bn-x5'):.1f}x",
        [Source("MNIST", "mnist-faster"), Source("BN-x5", "x5-faster", effect=1)],
        [Source("MNIST", "mnist-faster", "Tuned"), Source("Race", "x5-faster", "In the tuned race", effect=1)],
    ),
    Question(
        "Does it end higher?",
        f"Yes, {100 * _PAPERS_GAIN:+.1f}",
        [Source("MNIST", "mnist-higher"), Source("BN-x30", "x30-higher", "BN-x30's best accuracy minus Inception")],
        [Source("MNIST", "mnist-higher", "Tuned")],
    ),
    Question(
        "Does it bear high rates?",
        f"Yes, {RATE_MULTIPLES['bn-x30']}x",
        [Source("MNIST", "learning-rate", "The highest rate")],
    ),
    Question(
        "Does it regularise?",
        "Yes",
        [
            Source("Few images", "regulariser"),
            Source("Small weights", "regulariser", "With moving averages, from"),
            Source("At equal loss", "regulariser", "From all the images"),
        ],
    ),
    Question(
        "Is internal covariate shift why?",
        "Yes",
        [
            Source("BN has less", "mnist-stable"),
            Source("That is why", "shift-is-cause"),
            Source("Or slow shift", "shift-is-cause", "The same with noise that drifts"),
        ],
        [Source("BN has less", "mnist-stable", "Tuned")],
    ),
    Question(
        "Then what is?",
        "Only the first",
        [
            Source("Self-set rate", "self-tuning-rate"),
            Source("Higher rank", "rank-collapse"),
            Source("Smoother loss", "smoother-loss"),
        ],
    ),
    Question(
        "Where does it fail?",
        "Not tested",
        [
            Source("Batches of 2", "small-batch", is_cost=True),
            Source("Two classes", "batch-dependence", is_cost=True),
            Source("Shifted input", "recurrent", "The drop when four blank", is_cost=True),
        ],
    ),
]


class Answer:
    def __init__(self, judgements: Sequence[Judgement]) -> None:
        self._judgements = {judgement.claim.id: judgement for judgement in judgements}
        self._settings: list[str] = []
        # As in TITLES. A cell is a list of lines.
        self.rows = [
            [[each.asks], [each.paper], self._cell(each.by_protocol), self._cell(each.tuned)] for each in QUESTIONS
        ]
        listed = (f"[{number}] {settings}." for number, settings in enumerate(self._settings, start=1))
        self.note = " ".join([_UNITS, *listed])

    def _cell(self, sources: Sequence[Source]) -> list[str]:
        return [line for source in sources if (line := self._finding(source))] or ["Not run"] * bool(sources)

    def _finding(self, source: Source) -> str | None:
        judgement = self._judgements[source.claim]
        readings = judgement.controls if source.control else [judgement.reading]
        reading = next(each for each in readings if each.test.measure.startswith(source.control))
        if not (sample := reading.sample) or reading.estimate is None:
            return None if reading.verdict == "not-run" else f"{source.label}: {_WORDS['inconclusive']}"
        if (settings := _settings_of(sample)) not in self._settings:
            self._settings.append(settings)
        value = reading.text(-reading.estimate if source.is_cost else reading.estimate)
        if source.effect is not None:
            reading = judge(replace(reading.test, effect=source.effect), sample)
        word = _WORDS[str(reading.verdict)] if reading.interval else counted(len(sample.values), "seed")
        return f"{source.label}: {word}, {value} [{self._settings.index(settings) + 1}]"

    def text(self) -> str:
        def lines_of(cells: Sequence[Sequence[str]]) -> str:
            columns = [
                [line.ljust(width) for text in cell for line in textwrap.wrap(text, width)]
                for cell, width in zip(cells, _WIDTHS, strict=True)
            ]
            rows = itertools.zip_longest(*columns, fillvalue="")
            return "\n".join("  ".join(map(str.ljust, row, _WIDTHS)).rstrip() for row in rows)

        rule = "-" * len("  ".join(" " * width for width in _WIDTHS))
        body = "\n\n".join(map(lines_of, self.rows))
        return "\n".join([lines_of([[title] for title in TITLES]), rule, body, textwrap.fill(self.note, len(rule))])


def _settings_of(sample: Sample) -> str:
    if not sample.groups:  # an experiment that trains its own networks
        return f"{sample.data}, {_PRESETS['plain']}"
    group = sample.groups[0]
    if group.facts["command"] == MnistSettings.command:
        return f"{group.facts['data']}, {' and '.join(_PRESETS[name] for name in presets_of(sample.groups))}"
    if group.facts["command"] != InceptionSettings.command:
        return f"An LSTM on {group.facts['data']}"
    size = "Scaled-down" if group.settings.is_light else "Full-size"
    origin = (
        ", tuned"
        if group.runs[0].in_race
        else (f", defaults of {group.former_release}" if group.former_release else "")
    )
    return f"{size} Inception on {group.facts['data']}{origin}"
