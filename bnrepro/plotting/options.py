"""What a figure can be asked for."""

import math
from contextlib import suppress
from typing import Any, Literal

from pydantic import Field, field_validator

from bnrepro.settings import Checked


class UnitChoice(Checked):
    """Which hidden layer and which unit to show."""

    layer: int | None = Field(default=None, ge=1, description="Only this hidden layer, counted from 1.")
    unit: int | None = Field(default=None, ge=0, description="This unit, from 0, instead of the median one.")


class PlotOptions(UnitChoice):
    """The flags of `bnrepro plot`. Each figure takes only some of them."""

    size: str | None = Field(default=None, description="Width and height in inches, such as 10x4.")
    font_scale: float = Field(default=1.0, ge=0.25, le=5, description="Multiplies the size of all text.")
    caption: bool = Field(default=True, description="Write the data and the settings under the figure.")
    column: str = Field(default="accuracy", description="curves, sweep: the column of metrics.csv to draw.")
    x: str | None = Field(default=None, description="sweep: the setting along the x axis. curves: step or seconds.")
    by: str | None = Field(default=None, description="sweep: the setting that gets a line for each value.")
    best: bool = Field(default=False, description="sweep: each run's best value instead of its last.")
    target: float | None = Field(
        default=None,
        gt=0,
        le=1,
        description="fig2, fig3, changes, staleness: the accuracy to reach. Default: 0.722 on Imagenette.",
    )
    baseline: str | None = Field(
        default=None, description="fig2, fig3 of tracked runs: KEY=VALUE of the baseline. Default: norm=none."
    )
    paper: bool = Field(default=False, description="fig1 to fig4: the paper's own alone, which needs no runs.")
    overlay: bool = Field(default=False, description="fig1, fig2: the paper's curves too, in grey.")
    panel: Literal["a", "b", "c"] | None = Field(default=None, description="fig1: only this panel, for a slide.")
    ylim: str | None = Field(default=None, description="LOW,HIGH of the first panel's y axis, such as 0.9,1.")

    @field_validator("ylim")
    @classmethod
    def _check_ylim(cls, text: str | None) -> str | None:
        if not text:
            return text
        with suppress(ValueError):
            low, high = map(float, text.split(","))
            if -math.inf < low < high < math.inf:
                return text
        raise ValueError("should be two numbers, the lower first, such as 0.9,1")

    @property
    def given(self) -> dict[str, Any]:
        """The options that differ from their defaults."""
        return self.model_dump(exclude_defaults=True)
