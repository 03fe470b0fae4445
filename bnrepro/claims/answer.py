"""Was the paper right? The answer in sentences, each of which appears only if its verdict supports it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from bnrepro.claims.questions import QUESTIONS, Finding, Question
from bnrepro.claims.verdicts import Judgement, Reading, judge
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.text import counted

_NARROW = 1.5  # the ratio of an interval's ends
_DEFAULT_PRESET = "preset=paper"


class Paragraph(NamedTuple):
    """A part of the answer."""

    opening: str  # the finding, or the question if the runs leave it open
    text: str


def answer(judgements: Sequence[Judgement]) -> list[Paragraph]:
    """Return the count of the verdicts, and then a paragraph for each question. It takes all claims' judgements."""
    by_claim = {judgement.claim.id: judgement for judgement in judgements}
    paragraphs = [Paragraph("Was the paper right?", _count_verdicts(judgements))]
    return paragraphs + [_answer_to(question, by_claim) for question in QUESTIONS]


def _count_verdicts(judgements: Sequence[Judgement]) -> str:
    """Say how many of the paper's own claims have each verdict."""
    verdicts = Counter(judgement.reading.verdict for judgement in judgements if judgement.claim.is_papers_result)
    tested = verdicts.total() - verdicts["not-run"]
    if tested == 0:
        return "There are no runs to tell."
    return (
        f"These runs test {tested} of its {counted(verdicts.total(), 'claim')}. They confirm {verdicts['holds']}, "
        f"go against {verdicts['does-not-hold']}, and leave {verdicts['inconclusive']} open."
    )


def _answer_to(question: Question, by_claim: Mapping[str, Judgement]) -> Paragraph:
    sentences = []
    deciding_verdicts = set()
    for finding in question.findings:
        reading = _reading_behind(finding, by_claim[finding.claim])
        if reading.verdict == "not-run":
            continue
        sentences.append(_sentence(finding, reading))
        if finding.decides:
            deciding_verdicts.add(reading.verdict)
    if not sentences:
        return Paragraph(question.asks, "There are no runs for this.")

    opening = question.asks
    if deciding_verdicts == {"holds"}:
        opening = question.yes
    elif deciding_verdicts == {"does-not-hold"}:
        opening = question.no
    return Paragraph(opening, " ".join([question.background, *sentences]).strip())


def _reading_behind(finding: Finding, judgement: Judgement) -> Reading:
    reading = judgement.reading if finding.control is None else judgement.control(finding.control)
    if finding.effect is None or reading.sample is None:
        return reading
    return judge(replace(reading.test, effect=finding.effect), reading.sample)


def _sentence(finding: Finding, reading: Reading) -> str:
    if reading.verdict == "inconclusive":
        template = finding.unsure if _is_narrow(reading) else ""
    else:
        template = finding.yes if reading.verdict == "holds" else finding.no
    if not template or reading.estimate is None:
        return f"The runs cannot tell whether {finding.whether}."
    # The template has words for the unit and for the sign of points.
    number = reading.text(reading.estimate).removesuffix("x")
    if reading.test.scale == "points":
        number = number.lstrip("+-")
    data = _name_of_data(reading)
    setup = data if reading.settings in ("", _DEFAULT_PRESET) else f"{data} ({reading.settings})"
    return template.format(number=number, data=data, setup=setup)


def _is_narrow(reading: Reading) -> bool:
    """Return whether a ratio's interval is narrow, and rests on no miss."""
    if reading.interval is None or reading.sample is None or reading.sample.counts_a_miss:
        return False
    low, high = reading.interval
    return high < _NARROW * low


def _name_of_data(reading: Reading) -> str:
    """Name the data. For Inception, also say whether the network was scaled down."""
    if reading.sample is None or not reading.sample.groups:
        return reading.data
    group = reading.sample.groups[0]
    data = str(group.facts["data"])
    if group.facts["command"] != InceptionSettings.command:
        return data
    size = "scaled-down" if group.settings.is_light else "full-size"
    if group.former_release:
        return f"photographs ({data}), in bnrepro {group.former_release}'s {size} copy of the paper's Inception network"
    return f"photographs ({data}), in a {size} copy of the paper's Inception network"
