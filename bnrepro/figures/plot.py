"""Draw a figure by name, and save it in the format that its file's suffix asks for."""

import io
from collections.abc import Callable, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from bnrepro.analysis.discovery import Found, find
from bnrepro.errors import BadInput
from bnrepro.figures import activations, bias_growth, curves, fig1, fig2, fig3, fig4, jacobian, noise, style, sweep
from bnrepro.figures.table import Table
from bnrepro.files import write_whole
from bnrepro.settings.base import suggest
from bnrepro.settings.plot import PlotOptions

DEFAULT_FIGURES = Path("results/figures")

FIGURES: dict[str, Callable[[Found, PlotOptions], Figure | Table]] = {
    "fig1": fig1.draw,
    "fig2": fig2.draw,
    "fig3": fig3.draw,
    "fig4": fig4.draw,
    "activations": activations.draw,
    "curves": curves.draw,
    "sweep": sweep.draw,
    "learning-rate": sweep.against("lr", "learning-rate"),
    "initialisation": sweep.against("init_std", "initialisation"),
    "batch-size": sweep.against("batch_size", "batch-size"),
    "dropout": sweep.against("dropout", "dropout"),
    "noise": noise.draw,
    "bias-growth": bias_growth.draw,
    "jacobian": jacobian.draw,
}

_TABLE_FORMATS = {".csv": Table.csv, ".md": Table.markdown, ".tex": Table.latex}
# Without a date, the same runs give the same bytes.
_PICTURE_FORMATS: dict[str, dict[str, None]] = {".png": {}, ".svg": {"Date": None}, ".pdf": {"CreationDate": None}}
_DEFAULTS = PlotOptions()


def draw(name: str, found: Found, options: PlotOptions = _DEFAULTS) -> Figure | Table:
    with style.styled(options):
        return FIGURES[name](found, options)


def render(drawn: Figure | Table, suffix: str, options: PlotOptions = _DEFAULTS) -> bytes:
    if isinstance(drawn, Table) and suffix in _TABLE_FORMATS:
        return _TABLE_FORMATS[suffix](drawn).encode()
    if suffix not in _PICTURE_FORMATS:
        formats = [*_PICTURE_FORMATS, *(_TABLE_FORMATS if isinstance(drawn, Table) else [])]
        raise BadInput(f"This cannot be saved as '{suffix}'. End --out with one of: {', '.join(formats)}.")
    picture = io.BytesIO()
    with style.styled(options):
        figure = drawn.figure(options) if isinstance(drawn, Table) else drawn
        figure.savefig(picture, format=suffix[1:], metadata=_PICTURE_FORMATS[suffix])
    return picture.getvalue()


def save(path: Path, content: bytes | str) -> Path:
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
) -> tuple[Path, Figure | Table]:
    """Draw from the runs under the folders, save, and return the file with what was drawn."""
    if name not in FIGURES:
        raise BadInput(f"There is no figure '{name}'. {suggest(name, FIGURES)}")
    found = find(folders, where)
    found.warn_of_absent()
    if where and not found.runs and not options.paper:
        raise BadInput(f"No run matches --where {' '.join(where)}. `bnrepro runs` lists the runs and their settings.")
    drawn = draw(name, found, options)
    out = out or DEFAULT_FIGURES / f"{name}.png"
    return save(out, render(drawn, out.suffix.lower(), options)), drawn
