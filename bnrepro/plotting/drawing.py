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


Drawn: TypeAlias = "Figure | Table"
Draw = Callable[[Found, PlotOptions], Drawn]


@dataclass(frozen=True)
class Drawing:
    name: str
    shows: str
    draw: Draw
    takes: Collection[str] = ()  # its options, besides those of every picture
    needs: Sequence[Need] = ()


def figure(name: str, shows: str, takes: Collection[str] = (), needs: Sequence[Need] = ()) -> Callable[[Draw], Drawing]:
    return lambda draw: Drawing(name, shows, draw, takes, needs)


_OF_EVERY_PICTURE = ("size", "font_scale", "caption", "ylim")
_TABLE_FORMATS = {".csv": Table.csv, ".md": Table.markdown, ".tex": Table.latex}
# Without a date, the same runs give the same bytes.
_PICTURE_FORMATS: dict[str, dict[str, None]] = {".png": {}, ".svg": {"Date": None}, ".pdf": {"CreationDate": None}}
_MATPLOTLIBS_WARNINGS = {
    "missing from font": "The font lacks some letters of a name, so they show as boxes. A .csv keeps the name.",
    "collapsed to zero": "The figure is too small for its text. Raise --size, or lower --font-scale.",
}
_DEFAULTS = PlotOptions()


def draw_from(drawing: Drawing, found: Found, options: PlotOptions) -> Drawn:
    alone = options.paper and "paper" in drawing.takes
    warn_of_unused(
        options.given.keys() - {*_OF_EVERY_PICTURE, *(["paper"] if alone else drawing.takes)},
        drawing.name + " --paper" * alone,
    )
    remedies = (need.remedy(found) for need in drawing.needs)
    with style.styled(options):
        try:
            drawn = drawing.draw(found, options)
        except NotRun:
            raise NothingToDraw("measurements for this figure", *remedies) from None
        except NothingToDraw as lack:
            raise NothingToDraw(lack.what, *(lack.commands or remedies)) from None
    if isinstance(drawn, Table):
        warn_of_unused(options.given.keys() & {"ylim"}, "a table")
    elif options.ylim:
        drawn.axes[0].set_ylim(*map(float, options.ylim.split(",")))
    return drawn


def warn_of_unused(options: Collection[str], where: str) -> None:
    if options:
        flags = ", ".join(f"--{dashed(key)}" for key in sorted(options))
        log.warning("%s %s not apply to %s.", flags, "does" if len(options) == 1 else "do", where)


def as_figure(drawn: Drawn, options: PlotOptions = _DEFAULTS) -> "Figure":
    with style.styled(options):
        return style.draw_table(drawn, options) if isinstance(drawn, Table) else drawn


def as_table(drawn: Drawn) -> Table:
    """The figure's numbers."""
    from bnrepro.plotting.chart import numbers

    return drawn if isinstance(drawn, Table) else numbers(drawn)


def render(drawn: Drawn, suffix: str, options: PlotOptions = _DEFAULTS) -> bytes:
    if suffix in _TABLE_FORMATS:
        warn_of_unused(options.given.keys() & set(_OF_EVERY_PICTURE), f"a {suffix} file")
        return _TABLE_FORMATS[suffix](as_table(drawn)).encode()
    if suffix not in _PICTURE_FORMATS:
        formats = ", ".join([*_PICTURE_FORMATS, *_TABLE_FORMATS])
        raise BadInput(f"This cannot be saved as '{suffix}'. End --out with one of: {formats}.")
    from matplotlib.text import Text

    picture = io.BytesIO()
    with style.styled(options), _in_plain_words():
        chart = as_figure(drawn, options)
        for text in chart.findobj(Text):
            text.set_text(printable(text.get_text()))
        chart.savefig(picture, format=suffix[1:], metadata=_PICTURE_FORMATS[suffix])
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


def table_to_show(drawn: Drawn) -> Table | None:
    if isinstance(drawn, Table):
        return drawn
    return getattr(drawn, "table", None) if getattr(drawn, "prints_table", False) else None
