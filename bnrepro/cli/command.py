"""What every command does alike: it shows its flags under headings, and ends with the right exit status."""

import os
import re
import sys
from typing import Any

from typer.core import TyperCommand

_STATUS_OF_A_CLOSED_PIPE = 141  # as a shell reports SIGPIPE
# A flag that is not listed here stands under "More".
_HEADINGS = {
    "Start with": "bn preset steps seed lr data out reference suite claim require",
    "The network": "norm depth width activation placement affine init init_std init_gain initial_beta image_size "
    "per_activation_bn side_tower lrn lrn_alpha pixel_unit statistics",
    "Training": "batch_size optimizer warmup dropout weight_decay fast_decay decay_steps thorough_shuffle distortion "
    "staleness noise train_size holdout classes_per_batch",
    "What is logged or shown": "eval_every percentiles layer unit all_layers gradients tensorboard where paper overlay "
    "panel target column x by best",
    "The picture": "size font_scale caption ylim",
    "Where it runs": "jobs shard launcher slurm engine device precision threads workers",
    "For scripts": "force dry_run quiet as_json",
}

HelpSections = dict[str, list[tuple[str, str]]]  # under each heading, names with their descriptions


class Command(TyperCommand):
    """A typer command with our layout of --help, and our handling of a closed pipe and of Ctrl-C."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for heading, rows in self._help_sections(ctx).items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)

    def _help_sections(self, ctx: Any) -> HelpSections:
        """Sort the arguments and flags under their headings, in the order of `_HEADINGS`."""
        sections: HelpSections = {"Arguments": [], **_names_taken_by(self.name)}
        heading_of: dict[str, str] = {}
        for heading, names in _HEADINGS.items():
            sections[heading] = []
            heading_of |= dict.fromkeys(names.split(), heading)
        sections["More"] = []

        place_of = {name: place for place, name in enumerate(heading_of)}
        last_place = len(place_of)
        parameters = sorted(self.get_params(ctx), key=lambda parameter: place_of.get(str(parameter.name), last_place))
        for parameter in parameters:
            row = parameter.get_help_record(ctx)
            if not row:
                continue
            if parameter.param_type_name == "argument":
                sections["Arguments"].append(row)
            else:
                sections[heading_of.get(str(parameter.name), "More")].append(row)
        return sections

    def get_help(self, ctx: Any) -> str:
        """Return the help, with blanks for the Python types that typer puts after an argument."""
        return re.sub(r"<(str|path|list\[\w+\])>", lambda match: " " * len(match[0]), super().get_help(ctx))

    def invoke(self, ctx: Any) -> Any:
        try:
            try:
                return super().invoke(ctx)
            finally:
                sys.stdout.flush()
        except BrokenPipeError:  # the reader has gone. typer would exit with 1, which says that a check failed
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(_STATUS_OF_A_CLOSED_PIPE)
        except KeyboardInterrupt as interrupt:  # typer would drop the message that says how to resume
            if interrupt.__cause__:
                raise interrupt.__cause__ from None
            raise


def _names_taken_by(command: str | None) -> HelpSections:
    """List the figures for `plot`, and the experiments for `experiment`.

    Importing them is slow, so it waits until help is asked for.
    """
    if command not in ("plot", "experiment"):
        return {}
    from bnrepro.claims.catalogue import by_heading
    from bnrepro.claims.needs import Experiment
    from bnrepro.plotting.drawing import Drawing

    sections: HelpSections = {}
    if command == "plot":
        for heading, drawings in by_heading(Drawing).items():
            sections[heading] = [(drawing.name, drawing.shows) for drawing in drawings]
    else:
        for heading, experiments in by_heading(Experiment).items():
            sections[heading] = [(experiment.name, experiment.purpose) for experiment in experiments]
    return sections
