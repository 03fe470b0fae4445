"""The numbers and curves that Ioffe and Szegedy published. None of them was measured here."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import pandas as pd


CITATION = (
    "Sergey Ioffe and Christian Szegedy, Batch Normalization: Accelerating Deep Network Training by "
    "Reducing Internal Covariate Shift, 2015, arXiv:1502.03167"
)

TARGET_ACCURACY = 0.722
PAPERS_STEPS = 50_000  # of Figure 1's training


class Figure3Row(NamedTuple):
    """A network's result in the paper's Figure 3. Its steps are None if it never reached the target."""

    steps_to_target: int | None
    best_accuracy: float


FIGURE_3 = {
    "inception": Figure3Row(31_000_000, 0.722),
    "bn-baseline": Figure3Row(13_300_000, 0.727),
    "bn-x5": Figure3Row(2_100_000, 0.730),
    "bn-x30": Figure3Row(2_700_000, 0.748),
    "bn-x5-sigmoid": Figure3Row(None, 0.698),
}
CONTROLS = {"inception-x5": "diverged", "inception-sigmoid": "stayed at chance"}


class Figure4Row(NamedTuple):
    """A result of BN-Inception in the paper's Figure 4. The errors are fractions."""

    crops: int
    models: int
    top1_error: float
    top5_error: float


FIGURE_4 = {
    "single crop": Figure4Row(1, 1, 0.252, 0.0782),
    "multicrop": Figure4Row(144, 1, 0.2199, 0.0582),
    "ensemble": Figure4Row(144, 6, 0.201, 0.049),
}

VARIANT_TITLES = {
    "no-bn": "Without BN",
    "bn": "With BN",
    "inception": "Inception",
    "bn-baseline": "BN-Baseline",
    "bn-x5": "BN-x5",
    "bn-x30": "BN-x30",
    "bn-x5-sigmoid": "BN-x5-Sigmoid",
    "inception-x5": "Inception-x5",
    "inception-sigmoid": "Inception-Sigmoid",
}


def speed_up(variant: str) -> float | None:
    """Return how many times fewer steps than Inception a variant took to the target. None if it never got there."""
    baseline_steps = FIGURE_3["inception"].steps_to_target
    steps = FIGURE_3[variant].steps_to_target
    return baseline_steps / steps if baseline_steps and steps else None


def as_printed(fraction: float) -> str:
    """Return a percentage with the paper's own digits, which vary from row to row."""
    return f"{100 * fraction:g}%"


def papers_curve(figure: str, variant: str) -> "pd.DataFrame":
    """Return a variant's curve from fig1a, fig1bc or fig2, indexed by step.

    Panels (b) and (c) are taken to span the whole of training.
    """
    import pandas as pd  # it is slow to import, and every command needs the titles above

    table = pd.read_csv(Path(__file__).with_name(f"{figure}.csv"))
    if "progress" in table:
        table["step"] = (table.pop("progress") * PAPERS_STEPS).round()
    rows = table[table["variant"] == variant]
    return rows.drop(columns="variant").set_index("step")
