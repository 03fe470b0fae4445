"""What a figure is, and how it is saved in the format that its file's suffix asks for."""

import io
import logging
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from bnrepro.errors import BadInput
from bnrepro.files import write_whole
from bnrepro.plotting import style
from bnrepro.plotting.choice import NothingToDraw
from bnrepro.plotting.options import PlotOptions
from bnrepro.plotting.table import Table
from bnrepro.runs.discovery import Found, Need
from bnrepro.runs.evidence import NotRun
from bnrepro.runs.folder import refuse_to_overwrite_run_file
from bnrepro.settings import dashed
from bnrepro.text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

DEFAULT_FIGURES = Path("results/figures")

_PICTURE_OPTIONS = ("size", "font_scale", "caption", "ylim")
_TABLE_FORMATS = {".csv": Table.csv, ".md": Table.markdown, ".tex": Table.latex}
# Without a date, the same runs give the same bytes.
_PICTURE_FORMATS: dict[str, dict[str, None]] = {".png": {}, ".svg": {"Date": None}, ".pdf": {"CreationDate": None}}
_MATPLOTLIBS_WARNINGS = {
    "missing from font": "The font lacks some letters of a name, so they show as boxes. A .csv keeps the name.",
    "collapsed to zero": "The figure is too small for its text. Raise --size, or lower --font-scale.",
}
_DEFAULTS = PlotOptions()

Drawn: TypeAlias = "Figure | Table"
Draw = Callable[[Found, PlotOptions], Drawn]


@dataclass(frozen=True)
class Drawing:
    """A figure or a table that `bnrepro plot NAME` offers."""

    name: str
    shows: str  # for --help
    draw: Draw
    takes: Collection[str] = ()  # its options, besides those of every picture
    needs: Sequence[Need] = ()  # the runs that it is drawn from


def figure(name: str, shows: str, takes: Collection[str] = (), needs: Sequence[Need] = ()) -> Callable[[Draw], Drawing]:
    """Return a decorator that turns a drawing function into a Drawing."""
    return lambda draw: Drawing(name, shows, draw, takes, needs)


def draw_from(drawing: Drawing, found: Found, options: PlotOptions) -> Drawn:
    """Draw in our style, and warn of the options that do not apply.

    Raises:
        NothingToDraw: If runs or measurements are missing. It has the commands that make them.
    """
    asked = options.given.keys() - _PICTURE_OPTIONS
    if options.paper and "paper" in drawing.takes:
        warn_of_unused(asked - {"paper"}, f"{drawing.name} --paper")
    else:
        warn_of_unused(asked - set(drawing.takes), drawing.name)

    with style.styled(options):
        try:
            drawn = drawing.draw(found, options)
        except NotRun:
            raise NothingToDraw("measurements for this figure", *_remedies(drawing, found)) from None
        except NothingToDraw as lack:
            commands = lack.commands or _remedies(drawing, found)
            raise NothingToDraw(lack.what, *commands) from None

    if isinstance(drawn, Table):
        warn_of_unused(options.given.keys() & {"ylim"}, "a table")
    elif options.ylim:
        low, high = options.ylim.split(",")
        drawn.axes[0].set_ylim(float(low), float(high))
    return drawn


def _remedies(drawing: Drawing, found: Found) -> list[str]:
    """Return the commands that make the runs which a drawing needs."""
    return [need.remedy(found) for need in drawing.needs]


def warn_of_unused(options: Collection[str], where: str) -> None:
    """Warn that these options, if there are any, do not apply to `where`."""
    if options:
        flags = ", ".join(f"--{dashed(key)}" for key in sorted(options))
        verb = "does" if len(options) == 1 else "do"
        log.warning("%s %s not apply to %s.", flags, verb, where)


def as_figure(drawn: Drawn, options: PlotOptions = _DEFAULTS) -> "Figure":
    """Return a figure as it is, and a table as a picture of it."""
    with style.styled(options):
        return style.draw_table(drawn, options) if isinstance(drawn, Table) else drawn


def as_table(drawn: Drawn) -> Table:
    """Return a table as it is, and a figure as the table of its numbers."""
    from bnrepro.plotting.chart import numbers

    return drawn if isinstance(drawn, Table) else numbers(drawn)


def render(drawn: Drawn, suffix: str, options: PlotOptions = _DEFAULTS) -> bytes:
    """Return the content of a file with this suffix: a picture, or the numbers as text."""
    if suffix in _TABLE_FORMATS:
        warn_of_unused(options.given.keys() & set(_PICTURE_OPTIONS), f"a {suffix} file")
        to_text = _TABLE_FORMATS[suffix]
        return to_text(as_table(drawn)).encode()
    if suffix not in _PICTURE_FORMATS:
        formats = ", ".join([*_PICTURE_FORMATS, *_TABLE_FORMATS])
        raise BadInput(f"This cannot be saved as '{suffix}'. End --out with one of: {formats}.")
    from matplotlib.text import Text

    picture = io.BytesIO()
    with style.styled(options), _warnings_in_plain_words():
        chart = as_figure(drawn, options)
        for text in chart.findobj(Text):
            text.set_text(printable(text.get_text()))
        chart.savefig(picture, format=suffix.removeprefix("."), metadata=_PICTURE_FORMATS[suffix])
    return picture.getvalue()


@contextmanager
def _warnings_in_plain_words() -> Iterator[None]:
    """Log each warning that matplotlib gives within the block as one line, and only once."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield
    lines = [_reworded(str(warning.message)) for warning in caught]
    for line in dict.fromkeys(lines):
        log.warning("%s", line)


def _reworded(warning: str) -> str:
    """Return our wording of one of matplotlib's warnings, or its own if we have none."""
    for phrase, ours in _MATPLOTLIBS_WARNINGS.items():
        if phrase in warning:
            return ours
    return warning


def save(path: Path, content: bytes | str) -> Path:
    """Write a figure or a report, and return its path. It never takes the place of a run's own file."""
    if path.is_dir():
        raise BadInput(f"{path} is a folder. --out takes the name of a file.")
    refuse_to_overwrite_run_file(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, content)
    except OSError as error:
        raise BadInput(f"Cannot write {path}: {error.strerror}. Choose another --out.") from None
    return path


def table_to_show(drawn: Drawn) -> Table | None:
    """Return the table that a command prints for this drawing, if there is one."""
    if isinstance(drawn, Table):
        return drawn
    from bnrepro.plotting.chart import Chart

    if isinstance(drawn, Chart) and drawn.prints_table:
        return drawn.table
    return None
