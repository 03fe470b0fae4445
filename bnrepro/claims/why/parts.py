"""BN taken apart: which part of it makes Figure 1's network fast? Trials of a few seeds came before this definition."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from bnrepro.claims.measures import steps_needed
from bnrepro.claims.mnist.speed_and_drift import FIG1
from bnrepro.claims.mnist.tuning import (
    CENTRE,
    FIXED,
    FROM_DATA,
    PARTS,
    SCALE,
    TUNED_FOR_SPEED,
    WITH_BN,
    WITHOUT_BN,
    Network,
    at_default_preset,
    fastest,
)
from bnrepro.claims.verdicts import Claim, Test
from bnrepro.claims.why.parts_figure import parts_figure
from bnrepro.runs.curves import fair_target, steps_to_target
from bnrepro.runs.evidence import Evidence, Sample, Undecided, paired
from bnrepro.runs.groups import Group


def _steps_beside_the_pair(groups: Sequence[Group]) -> Sample:
    """Return the steps to the target, as [seed, (without BN, with BN, with a part of it)]."""
    sample = steps_needed(groups)
    seeds, _notes = paired(groups)
    target = fair_target([without_bn for without_bn, _, _ in seeds])
    # A miss counts at its last step, which would flatter the part.
    sample.counts_a_miss = any(steps_to_target(with_part, target).missed for _, _, with_part in seeds)
    return sample


def _gain_kept(network: Network, evidence: Evidence) -> Sample:
    """Return the share of BN's gain in log steps that this network has too."""
    sample = _steps_beside_the_pair(at_default_preset(evidence, [WITHOUT_BN, WITH_BN, network]))
    without_bn, with_bn, with_part = np.log(sample.values.T)
    if (with_bn >= without_bn).any():
        raise Undecided("In some seed BN has no gain to keep.")
    sample.values = (without_bn - with_part) / (without_bn - with_bn)
    return sample


def _lead_over_halfway(evidence: Evidence) -> Sample:
    """Return the steps that would keep half of BN's gain, divided by those of `fixed`, with all three tuned.

    It asks what the claim asks. A share of the gain would not do here, where that gain may be near zero.
    """
    sample = _steps_beside_the_pair(fastest(evidence, [WITHOUT_BN, WITH_BN, FIXED]))
    without_bn, with_bn, fixed = sample.values.T
    sample.values = np.sqrt(without_bn * with_bn) / fixed
    return sample


def _share_of(network: Network, control_id: str) -> Test:
    return Test(
        f"The same for {network.title}", partial(_gain_kept, network), id=control_id, scale="percent", effect=None
    )


CLAIMS: list[Claim] = [
    Claim(
        id="scale-is-cause",
        section="2, 3",
        says="Statistics that are measured once, before training, keep at least half of BN's gain in steps.",
        is_papers_result=False,
        test=Test(
            "The share of BN's gain in log steps that --norm fixed keeps, at the default preset",
            partial(_gain_kept, FIXED),
            scale="percent",
            effect=0.5,
            needs=[FIG1, PARTS],
        ),
        controls=[
            Test(
                "All tuned: the geometric mean of the steps without BN and with / the steps of --norm fixed",
                _lead_over_halfway,
                id="tuned",
                scale="ratio",
                effect=1,
                needs=[TUNED_FOR_SPEED],
                is_alternative=True,
            ),
            _share_of(FROM_DATA, "init-data"),
            _share_of(CENTRE, "centre"),
            _share_of(SCALE, "scale"),
        ],
        figures=[parts_figure],
    )
]
