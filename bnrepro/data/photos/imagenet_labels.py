"""The files in which Kaggle's ImageNet and Tiny-ImageNet label their flat folders of validation images."""

from collections.abc import Collection
from pathlib import Path

from bnrepro.data.delimited import find_column, read_rows
from bnrepro.data.names import composed
from bnrepro.data.photos.label_csv import MOST_BYTES
from bnrepro.errors import BadInput

KAGGLE_IMAGES = Path("ILSVRC/Data/CLS-LOC")
KAGGLE_LABELS = "LOC_val_solution.csv"
TINY_LABELS = "val_annotations.txt"


def kaggle_labels(images: Path) -> dict[str, str]:
    """Classes by the images' names, without their suffixes. Empty if there is no such file."""
    tops = [images, *images.resolve().parents[: len(KAGGLE_IMAGES.parts)]]
    path = next((top / KAGGLE_LABELS for top in tops if (top / KAGGLE_LABELS).is_file()), None)
    if path is None:
        return {}
    rows = read_rows(path, MOST_BYTES)
    _, header = next(rows, (0, []))
    name, boxes = find_column(header, ["imageid"]), find_column(header, ["predictionstring"])
    if name is None or boxes is None:
        raise BadInput(f"{path} must start with the line ImageId,PredictionString. Download it again.")
    padded = (row + [""] * len(header) for _, row in rows)
    return {row[name].strip(): row[boxes].split()[0] for row in padded if row[boxes].strip()}


def tiny_labels(path: Path, images: list[str], classes: Collection[str]) -> dict[str, str]:
    """The class of each of the `images` in images/. The file has a line for each: its name, its class, then a box."""
    present = set(images)
    labels: dict[str, str] = {}
    for number, row in read_rows(path, MOST_BYTES):
        words = row[0].split() if len(row) == 1 else [cell.strip() for cell in row]
        if len(words) < 2 or not words[1]:
            raise BadInput(f"Line {number} of {path} needs a file's name and its class, separated by a tab.")
        file, name = f"images/{words[0]}", composed(words[1])
        if name not in classes:
            raise BadInput(f"Line {number} of {path} names the class {name!r}, which train/ lacks. Correct the line.")
        if file not in present:
            raise BadInput(f"Line {number} of {path} lists {file}, which is missing. Restore it, or remove the line.")
        if labels.setdefault(file, name) != name:
            raise BadInput(f"Line {number} of {path} gives {file} a second class. Keep one.")
    if unlisted := [file for file in images if file not in labels]:
        raise BadInput(f"{path.parent / unlisted[0]} has no label. List it in {path}, or remove it.")
    return {file: labels[file] for file in images}
