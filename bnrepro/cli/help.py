"""A command's --help: its flags under headings, with the few that a newcomer needs first."""

import re
from typing import Any

from typer.core import TyperCommand

# A flag that is not listed here stands under "More".
_HEADINGS = {
    "Start with": "bn preset steps seed lr data out reference suite claim require",
    "The network": "norm depth width activation placement affine init init_std init_gain initial_beta image_size "
    "per_activation_bn lrn statistics",
    "Training": "batch_size optimizer warmup dropout weight_decay fast_decay decay_steps thorough_shuffle distortion "
    "noise train_size holdout classes_per_batch",
    "What is logged or shown": "eval_every percentiles layer unit all_layers gradients tensorboard where paper overlay "
    "panel target column x by best",
    "The picture": "size font_scale caption ylim",
    "Where it runs": "jobs shard launcher slurm engine device precision threads workers",
    "For scripts": "force dry_run quiet as_json",
}


def _names_for(command: str | None) -> dict[str, list[tuple[str, str]]]:
    """Those that the command's argument takes. Finding them is slow, so it waits until help is asked for."""
    if command not in ("plot", "experiment"):
        return {}
    from bnrepro.claims.catalogue import by_heading
    from bnrepro.claims.needs import Experiment
    from bnrepro.plotting.drawing import Drawing

    if command == "plot":
        return {name: [(each.name, each.shows) for each in part] for name, part in by_heading(Drawing).items()}
    return {name: [(each.name, each.purpose) for each in part] for name, part in by_heading(Experiment).items()}


class Command(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        heading_of = {name: heading for heading, names in _HEADINGS.items() for name in names.split()}
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], **_names_for(self.name)}
        sections |= {heading: [] for heading in (*_HEADINGS, "More")}
        places = {name: place for place, name in enumerate(heading_of)}
        for each in sorted(self.get_params(ctx), key=lambda each: places.get(str(each.name), len(places))):
            if record := each.get_help_record(ctx):
                is_argument = each.param_type_name == "argument"
                sections["Arguments" if is_argument else heading_of.get(str(each.name), "More")].append(record)
        for heading, rows in sections.items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)

    def get_help(self, ctx: Any) -> str:
        """Without the Python types that typer puts after an argument."""
        return re.sub(r"<(str|path|list\[\w+\])>", lambda found: " " * len(found[0]), super().get_help(ctx))

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt as interrupt:  # typer would drop the message that says how to resume
            raise interrupt.__cause__ or interrupt from None
