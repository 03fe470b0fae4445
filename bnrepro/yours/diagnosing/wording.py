"""Scores and modules, as a diagnosis prints them."""

import math
from collections.abc import Sequence

from bnrepro.text import first_few
from bnrepro.yours.diagnosing.examination import Examination


def format_score(exam: Examination, score: float) -> str:
    """Format a share as a percentage, and the user's metric as a plain number."""
    if math.isnan(score):
        return "NaN"
    return f"{score:.1%}" if exam.testbed.measure.is_share else f"{score:.4g}"


def format_gap(exam: Examination, gap: float) -> str:
    """Format a difference between two scores."""
    return f"{100 * gap:.1f} points" if exam.testbed.measure.is_share else f"{gap:.2g}"


def list_modules(exam: Examination, names: Sequence[str]) -> str:
    """Name a few modules, each with its class. The model itself has the empty name."""
    modules = dict(exam.model.named_modules())
    described = []
    for name in names:
        shown_name = f"module {name}" if name.isdigit() else name
        described.append(f"{shown_name if name else 'the model itself'} ({type(modules[name]).__name__})")
    return first_few(described, most=3)
