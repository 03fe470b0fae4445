"""The curves read from the paper's figures."""

from importlib.resources import files

import pandas as pd

PAPERS_STEPS = 50_000


def papers_curve(figure: str, variant: str) -> pd.DataFrame:
    """From fig1a, fig1bc or fig2, indexed by step. Panels (b) and (c) are taken to span the whole of training."""
    with (files("bnrepro.paper") / f"{figure}.csv").open() as file:
        table = pd.read_csv(file)
    if "progress" in table:
        table["step"] = (table.pop("progress") * PAPERS_STEPS).round()
    return table[table.pop("variant") == variant].set_index("step")
