"""Draw a figure by name, and save it in the format that its file's suffix asks for."""

import io
import logging
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from bnrepro.analysis.discovery import Found, find
from bnrepro.errors import BadInput
from bnrepro.figures import (
    activations,
    bias_growth,
    curves,
    drift,
    fig1,
    fig2,
    fig3,
    fig4,
    fit,
    gradients,
    histogram,
    jacobian,
    noise,
    recurrent,
    style,
    sweep,
    tracked,
)
from bnrepro.figures.chart import numbers
from bnrepro.figures.table import Table
from bnrepro.files import write_whole
from bnrepro.race import figures as race
from bnrepro.race import speed_up
from bnrepro.runs.folder import refuse_to_overwrite_run_file
from bnrepro.settings import MnistSettings
from bnrepro.settings.base import dashed, suggest
from bnrepro.settings.plot import PlotOptions

log = logging.getLogger(__name__)

DEFAULT_FIGURES = Path("results/figures")


class Drawing(NamedTuple):
    draw: Callable[[Found, PlotOptions], Figure | Table]
    takes: Collection[str] = ()  # its options, besides those of every picture


FIGURES = {
    "fig1": Drawing(fig1.draw, ("layer", "unit", "paper", "overlay")),
    "fig2": Drawing(fig2.draw, ("target", "paper", "overlay")),
    "fig3": Drawing(fig3.draw, ("target", "paper")),
    "fig4": Drawing(fig4.draw, ("paper",)),
    "race": Drawing(race.draw),
    "speed-up": Drawing(speed_up.draw),
    "fit": Drawing(fit.draw),
    "activations": Drawing(activations.draw, ("layer", "unit")),
    "histogram": Drawing(histogram.draw, ("layer", "unit")),
    "drift": Drawing(drift.draw),
    "gradients": Drawing(gradients.draw),
    "curves": Drawing(curves.draw, ("column", "x")),
    "sweep": Drawing(sweep.draw, ("column", "x", "by", "best")),
    "learning-rate": Drawing(sweep.against("lr", "learning-rate"), ("best",)),
    "initialisation": Drawing(sweep.against("init_std", "initialisation"), ("best",)),
    "batch-size": Drawing(sweep.against("batch_size", "batch-size"), ("best",)),
    "dropout": Drawing(sweep.against("dropout", "dropout"), ("best",)),
    "depth": Drawing(sweep.against("depth", "depth"), ("best",)),
    "norms": Drawing(sweep.draw_norms, ("best",)),
    "recurrent": Drawing(recurrent.draw),
    "noise": Drawing(noise.draw),
    "bias-growth": Drawing(bias_growth.draw),
    "jacobian": Drawing(jacobian.draw),
}
_TRACKED = Drawing(tracked.draw, ("layer", "unit"))

_OF_EVERY_PICTURE = ("size", "font_scale", "caption", "ylim")
_TABLE_FORMATS = {".csv": Table.csv, ".md": Table.markdown, ".tex": Table.latex}
# Without a date, the same runs give the same bytes.
_PICTURE_FORMATS: dict[str, dict[str, None]] = {".png": {}, ".svg": {"Date": None}, ".pdf": {"CreationDate": None}}
_MATPLOTLIBS_WARNINGS = {
    "missing from font": "The font lacks some letters of a name, so they show as boxes. A .csv keeps the name.",
    "collapsed to zero": "The figure is too small for its text. Raise --size, or lower --font-scale.",
}
_DEFAULTS = PlotOptions()


def draw(name: str, found: Found, options: PlotOptions = _DEFAULTS) -> Figure | Table:
    drawing = FIGURES[name]
    if name in ("fig1", "activations") and found.of("track") and not (found.of(MnistSettings.command) or options.paper):
        drawing = _TRACKED
    alone = options.paper and "paper" in drawing.takes
    _warn_of_unused(
        options.given.keys() - {*_OF_EVERY_PICTURE, *(["paper"] if alone else drawing.takes)}, name + " --paper" * alone
    )
    with style.styled(options):
        drawn = drawing.draw(found, options)
    if options.ylim and isinstance(drawn, Table):
        _warn_of_unused({"ylim"}, "a table")
    elif options.ylim and isinstance(drawn, Figure):
        drawn.axes[0].set_ylim(*map(float, options.ylim.split(",")))
    return drawn


def _warn_of_unused(options: Collection[str], where: str) -> None:
    if options:
        flags = ", ".join(f"--{dashed(key)}" for key in sorted(options))
        log.warning("%s %s not apply to %s.", flags, "does" if len(options) == 1 else "do", where)


def as_figure(drawn: Figure | Table, options: PlotOptions = _DEFAULTS) -> Figure:
    with style.styled(options):
        return drawn.figure(options) if isinstance(drawn, Table) else drawn


def render(drawn: Figure | Table, suffix: str, options: PlotOptions = _DEFAULTS) -> bytes:
    if suffix in _TABLE_FORMATS:
        _warn_of_unused(options.given.keys() & set(_OF_EVERY_PICTURE), f"a {suffix} file")
        return _TABLE_FORMATS[suffix](drawn if isinstance(drawn, Table) else numbers(drawn)).encode()
    if suffix not in _PICTURE_FORMATS:
        formats = ", ".join([*_PICTURE_FORMATS, *_TABLE_FORMATS])
        raise BadInput(f"This cannot be saved as '{suffix}'. End --out with one of: {formats}.")
    picture = io.BytesIO()
    with style.styled(options), _in_plain_words():
        as_figure(drawn, options).savefig(picture, format=suffix[1:], metadata=_PICTURE_FORMATS[suffix])
    return picture.getvalue()


@contextmanager
def _in_plain_words() -> Iterator[None]:
    """Each of matplotlib's warnings becomes one line, said once."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield
    texts = [str(each.message) for each in caught]
    plain = (next((line for key, line in _MATPLOTLIBS_WARNINGS.items() if key in text), text) for text in texts)
    for line in dict.fromkeys(plain):
        log.warning("%s", line)


def save(path: Path, content: bytes | str) -> Path:
    if path.is_dir():
        raise BadInput(f"{path} is a folder. --out takes the name of a file.")
    refuse_to_overwrite_run_file(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, content)
    except OSError as error:
        raise BadInput(f"Cannot write {path}: {error.strerror}. Choose another --out.") from None
    return path


def plot(
    name: str,
    folders: Sequence[Path] = (),
    out: Path | None = None,
    where: Sequence[str] = (),
    options: PlotOptions = _DEFAULTS,
    reference: bool = False,
) -> tuple[Path, Figure | Table]:
    """Draw from the runs under the folders, save, and return the file with what was drawn."""
    drawn = find_and_draw(name, folders, where, options, reference)
    out = Path(out or DEFAULT_FIGURES / f"{name}.png")
    return save(out, render(drawn, out.suffix.lower(), options)), drawn


def find_and_draw(
    name: str, folders: Sequence[Path], where: Sequence[str], options: PlotOptions, reference: bool
) -> Figure | Table:
    if name not in FIGURES:
        raise BadInput(f"There is no figure '{name}'. {suggest(name, FIGURES)}")
    if options.paper and "paper" in FIGURES[name].takes:
        _warn_of_unused(["where"] if where else [], "--paper")
        return draw(name, Found(), options)
    found = find(folders, where, reference)
    found.warn_of_absent()
    if where and not found.runs:
        raise BadInput(f"No run matches --where {' '.join(where)}. `bnrepro runs` lists the runs and their settings.")
    return draw(name, found, options)
