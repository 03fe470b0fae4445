"""A reader's questions, and the sentences from which answer.py chooses."""

from collections.abc import Sequence
from typing import NamedTuple

from bnrepro import paper


class Finding(NamedTuple):
    """The sentence that one test gives, for each of its verdicts. It must read well whichever others are missing.

    A sentence may have {number}, which is the test's estimate, and {data}. {setup} adds any settings that were changed.
    """

    claim: str  # its id
    yes: str
    no: str
    whether: str  # completes "The runs cannot tell whether ..."
    unsure: str = ""  # in place of that, where a narrow interval takes in the effect and so says something
    control: str | None = None  # its id. Without one, the claim's own test
    effect: float | None = None  # in place of the test's own, where the question asks less than the claim
    decides: bool = False  # the paragraph opens with a yes or a no only if all such findings agree


class Question(NamedTuple):
    """A paragraph of the answer, with the three ways in which it can open."""

    asks: str
    yes: str
    no: str
    findings: Sequence[Finding]
    background: str = ""


_PAPERS_LEAD = f"the paper's {paper.speed_up('bn-x5'):.1f} times on ImageNet"
_BOTH_TUNED = "once both have their best learning rate and initial weights"
_LATE_UPDATES = "updates that arrive late, as the paper's did,"

_SPEED = Question(
    asks="Does BN need fewer steps?",
    yes="BN needs fewer steps.",
    no="BN does not need fewer steps.",
    findings=[
        Finding(
            "mnist-faster",
            yes="On {setup}, a network needs {number} times as many steps without it.",
            no="On {setup}, a network needs only {number} times as many steps without it.",
            whether="BN is faster in Figure 1's network",
            decides=True,
        ),
        Finding(
            "mnist-faster",
            control="tuned",
            yes=f"The lead is {{number}} times {_BOTH_TUNED}.",
            unsure=f"That becomes {{number}} times, and perhaps no lead, {_BOTH_TUNED}.",
            no=f"BN has no lead {_BOTH_TUNED}.",
            whether=f"BN is faster {_BOTH_TUNED}",
        ),
        Finding(
            "x5-faster",
            effect=1,
            yes="On {setup}, BN with the paper's faster settings leads by {number} times.",
            no="On {setup}, BN with the paper's faster settings has no lead.",
            whether="BN with the paper's faster settings has a lead on photographs",
            decides=True,
        ),
        Finding(
            "x5-faster",
            control="papers-speed-up",
            yes=f"That matches {_PAPERS_LEAD}.",
            no=f"That falls short of {_PAPERS_LEAD}.",
            whether=f"it matches {_PAPERS_LEAD}",
        ),
        Finding(
            "asynchrony",
            yes=f"At the same rates, {_LATE_UPDATES} make the lead {{number}} times as large.",
            no=f"At the same rates, {_LATE_UPDATES} do not widen the lead.",
            whether=f"{_LATE_UPDATES} widen the lead",
        ),
    ],
)

_FORGIVENESS = Question(
    asks="Does BN forgive bad settings?",
    yes="BN forgives bad settings.",
    no="BN does not forgive bad settings.",
    findings=[
        Finding(
            "learning-rate",
            control="highest-rate",
            yes="Among the learning rates that we tried on {data}, the highest that works is {number} times as high "
            "with BN.",
            no="On {data}, BN works at no higher learning rates.",
            whether="BN works at higher learning rates",
            decides=True,
        ),
        Finding(
            "initialisation",
            yes="From tiny initial weights to huge ones, its accuracy varies by {number} percentage points less.",
            no="Its accuracy depends no less on the size of the initial weights.",
            whether="it depends less on the size of the initial weights",
            decides=True,
        ),
        Finding(
            "self-tuning-rate",
            yes="A high rate lengthens the weights, which then turn more slowly. If their lengths are held, BN loses "
            "{number} points at such rates.",
            no="It fares about as well at high rates if the weights cannot grow.",
            whether="it needs growing weights to bear a high rate",
        ),
    ],
)

_ACCURACY = Question(
    asks="Does BN end more accurate?",
    yes="BN can end more accurate.",
    no="BN does not end more accurate.",
    findings=[
        Finding(
            "mnist-higher",
            yes="On {setup}, it gains {number} points.",
            no="On {setup}, it loses {number} points.",
            whether="BN ends higher in Figure 1's network",
            decides=True,
        ),
        Finding(
            "mnist-higher",
            control="tuned",
            yes="With both networks tuned, it gains {number} points.",
            no="With both networks tuned, it loses {number} points.",
            whether="it ends higher with both networks tuned",
        ),
        Finding(
            "x30-higher",
            yes="As in the paper, Inception ends highest with BN at thirty times the rate, by {number} points.",
            no="In the paper, Inception ends highest with BN at thirty times the rate. Here that variant ends "
            "{number} points under the best one.",
            whether="Inception ends highest with BN at thirty times the rate",
        ),
    ],
)

_RESCALING = Question(
    asks="Is BN faster because it rescales?",
    yes="BN is faster because it rescales.",
    no="Rescaling once does not explain BN's speed.",
    background="It shifts and scales each neuron's input, by measuring every batch.",
    findings=[
        Finding(
            "scale-is-cause",
            yes="On {data}, measuring just once, before training, gives {number} of BN's gain in speed.",
            no="On {data}, measuring just once, before training, gives only {number} of BN's gain in speed.",
            whether="measuring just once, before training, would do",
            decides=True,
        )
    ],
)

_DRIFT = Question(
    asks="Is less drift why BN is faster?",
    yes="Less drift is why BN is faster.",
    no="Less drift is not why BN is faster.",
    background="The paper credits BN with keeping each neuron's input from drifting during training.",
    findings=[
        Finding(
            "mnist-stable",
            yes="On {setup}, it does drift {number} times as much without BN.",
            no="On {setup}, it drifts no less with BN.",
            whether="it drifts less",
        ),
        Finding(
            "shift-is-cause",
            yes="When noise puts the drift back, BN loses {number} of its lead.",
            no="When noise puts the drift back, BN loses only {number} of its lead.",
            whether="BN loses its lead when noise puts the drift back",
            decides=True,
        ),
    ],
)

_LIMITS = Question(
    asks="Does BN suffer from poor batches?",
    yes="BN suffers from poor batches.",
    no="BN does not suffer from poor batches.",
    findings=[
        Finding(
            "small-batch",
            yes="With batches of 2 on {data}, it loses {number} points more than a network without it.",
            no="With batches of 2 on {data}, it loses no more than a network without it.",
            whether="it suffers more from batches of 2",
            decides=True,
        ),
        Finding(
            "batch-dependence",
            yes="With only two classes in each batch, it loses {number} points more.",
            no="With only two classes in each batch, it loses no more.",
            whether="it suffers more from batches of two classes",
            decides=True,
        ),
    ],
)

QUESTIONS = [_SPEED, _RESCALING, _DRIFT, _FORGIVENESS, _ACCURACY, _LIMITS]
