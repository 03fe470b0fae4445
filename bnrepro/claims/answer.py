"""The answer to a reader's questions, as one table. Its figures and its words of verdict come from the judgements."""

import itertools
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from bnrepro import paper
from bnrepro.claims.verdicts import Judgement, Reading, judge
from bnrepro.models.inception.settings import RATE_MULTIPLES, InceptionSettings
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.runs.descriptions import presets_of
from bnrepro.runs.evidence import Sample
from bnrepro.text import counted

TITLES = ("Question", "The paper", "We find", "With both sides tuned")
_WIDTHS = (12, 9, 30, 23)  # with the gaps between them, a terminal's 80 columns
_GAP = "  "
_VERDICT_WORDS = {"holds": "yes", "does-not-hold": "no", "inconclusive": "unclear"}
_PRESET_TITLES = {"paper": "fitted to Figure 1", "plain": "plain preset", "tuned": "tuned preset"}
_UNITS = "The paper's numbers are on ImageNet. A sign means points of accuracy, and a % the share of speed explained."


class Source(NamedTuple):
    """The test from which one line of the answer is taken."""

    label: str
    claim: str  # its id
    control: str | None = None  # its id. Without one, the claim's own test
    effect: float | None = None  # in place of the test's own, where the question asks less than the claim
    is_cost: bool = False  # the measure is accuracy that BN loses, so it is shown with a minus


class Question(NamedTuple):
    """A row of the answer."""

    asks: str
    paper: str  # the paper's answer
    by_protocol: Sequence[Source]  # ours, by the paper's protocol
    tuned: Sequence[Source] = ()  # ours, with both sides tuned


_PAPERS_GAIN = paper.FIGURE_3["bn-x30"].best_accuracy - paper.FIGURE_3["inception"].best_accuracy
QUESTIONS = [
    Question(
        "Is it faster?",
        f"Yes, {paper.speed_up('bn-x5'):.1f}x",
        [Source("MNIST", "mnist-faster"), Source("BN-x5", "x5-faster", effect=1)],
        [Source("MNIST", "mnist-faster", control="tuned"), Source("Race", "x5-faster", control="tuned", effect=1)],
    ),
    Question(
        "Does it end higher?",
        f"Yes, {100 * _PAPERS_GAIN:+.1f}",
        [Source("MNIST", "mnist-higher"), Source("BN-x30", "x30-higher", control="above-inception")],
        [Source("MNIST", "mnist-higher", control="tuned")],
    ),
    Question(
        "Does it bear high rates?",
        f"Yes, {RATE_MULTIPLES['bn-x30']}x",
        [Source("MNIST", "learning-rate", control="highest-rate")],
    ),
    Question(
        "Does it regularise?",
        "Yes",
        [
            Source("Few images", "regulariser"),
            Source("Small weights", "regulariser", control="smaller-weights"),
            Source("At equal loss", "regulariser", control="equal-loss"),
        ],
    ),
    Question(
        "Is internal covariate shift why?",
        "Yes",
        [
            Source("BN has less", "mnist-stable"),
            Source("That is why", "shift-is-cause"),
            Source("Or slow shift", "shift-is-cause", control="slow-noise"),
        ],
        [Source("BN has less", "mnist-stable", control="tuned")],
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
            Source("Shifted input", "recurrent", control="shifted", is_cost=True),
        ],
    ),
]


class Answer:
    """The table that answers QUESTIONS from the judgements of all claims.

    `rows` has a cell for each of TITLES, and a cell is a list of lines. `note` is the text under the table.
    """

    def __init__(self, judgements: Sequence[Judgement]) -> None:
        self._judgements = {judgement.claim.id: judgement for judgement in judgements}
        self._footnotes: list[str] = []  # filled as the cells cite them
        self.rows = [self._row(question) for question in QUESTIONS]
        footnotes = [f"[{number}] {footnote}." for number, footnote in enumerate(self._footnotes, start=1)]
        self.note = " ".join([_UNITS, *footnotes])

    def text(self) -> str:
        """Lay the table out for a terminal."""
        width = sum(_WIDTHS) + len(_GAP) * (len(_WIDTHS) - 1)
        header = _row_as_text([[title] for title in TITLES])
        body = "\n\n".join(_row_as_text(row) for row in self.rows)
        return "\n".join([header, "-" * width, body, textwrap.fill(self.note, width)])

    def _row(self, question: Question) -> list[list[str]]:
        return [[question.asks], [question.paper], self._cell(question.by_protocol), self._cell(question.tuned)]

    def _cell(self, sources: Sequence[Source]) -> list[str]:
        """Return a line for each source that was run."""
        lines = [self._line(source) for source in sources if self._reading(source).verdict != "not-run"]
        if sources and not lines:
            return ["Not run"]
        return lines

    def _reading(self, source: Source) -> Reading:
        judgement = self._judgements[source.claim]
        return judgement.reading if source.control is None else judgement.control(source.control)

    def _line(self, source: Source) -> str:
        """Word one finding, such as "MNIST: yes, 2.9x [1]"."""
        reading = self._reading(source)
        sample = reading.sample
        if sample is None or reading.estimate is None:
            return f"{source.label}: {_VERDICT_WORDS['inconclusive']}"
        value = reading.text(-reading.estimate if source.is_cost else reading.estimate)
        if source.effect is not None:
            reading = judge(replace(reading.test, effect=source.effect), sample)
        verdict = _VERDICT_WORDS[str(reading.verdict)] if reading.interval else counted(len(sample.values), "seed")
        return f"{source.label}: {verdict}, {value} [{self._cite(_describe_setup(sample))}]"

    def _cite(self, footnote: str) -> int:
        """Add the footnote if it is new, and return its number."""
        if footnote not in self._footnotes:
            self._footnotes.append(footnote)
        return self._footnotes.index(footnote) + 1


def _row_as_text(cells: Sequence[Sequence[str]]) -> str:
    """Wrap each cell to its column's width, and set the cells side by side."""
    columns = []
    for cell, width in zip(cells, _WIDTHS, strict=True):
        wrapped = []
        for line in cell:
            wrapped += textwrap.wrap(line, width)
        columns.append(wrapped)
    lines = []
    for parts in itertools.zip_longest(*columns, fillvalue=""):
        padded = [part.ljust(width) for part, width in zip(parts, _WIDTHS, strict=True)]
        lines.append(_GAP.join(padded).rstrip())
    return "\n".join(lines)


def _describe_setup(sample: Sample) -> str:
    """Name the network, the data and the preset that a sample comes from."""
    if not sample.groups:  # an experiment that trains its own networks
        return f"{sample.data}, {_PRESET_TITLES['plain']}"
    group = sample.groups[0]
    data = group.facts["data"]
    if group.facts["command"] == MnistSettings.command:
        presets = " and ".join(_PRESET_TITLES[name] for name in presets_of(sample.groups))
        return f"{data}, {presets}"
    if group.facts["command"] != InceptionSettings.command:
        return f"An LSTM on {data}"
    size = "Scaled-down" if group.settings.is_light else "Full-size"
    setup = f"{size} Inception on {data}"
    if group.runs[0].in_race:
        return f"{setup}, tuned"
    if group.former_release:
        return f"{setup}, defaults of {group.former_release}"
    return setup
