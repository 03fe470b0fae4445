import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from bnrepro.data.photos import label_csv
from bnrepro.data.photos.image_folder import list_images
from bnrepro.data.photos.image_set import check_images
from bnrepro.errors import BadInput
from bnrepro.models.inception.dataset import most_images_in_memory, open_images
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.models.trainer import DataRecord
from tests.helpers import ROOT, write_photos

SETTINGS = InceptionSettings(variant="bn-x5")


def fingerprint(root):
    return check_images(list_images(Path(root)), 0).fingerprint


def flatten(split, folder):
    """Copy a split's images into one folder, and return each one's name and class."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    return [(Path(shutil.copy(path, folder)).name, path.parent.name) for path in sorted(split.glob("*/*"))]


def write_table(path, header, row, pairs):
    lines = [row.format(file=file, stem=Path(file).stem, label=label) for file, label in pairs]
    Path(path).write_bytes((header + "".join(lines)).encode())


def test_a_tenth_of_each_class_is_set_aside_and_said(caplog):
    caplog.set_level("INFO")
    root = write_photos(Path("classes"), train=30, val=0) / "train"
    for path in sorted(root.glob("red/*"))[4:]:
        path.unlink()
    first, second = (open_images(root, SETTINGS.replace(seed=seed), 0)[0] for seed in (0, 1))
    assert np.bincount(first.validation.labels).tolist() == [3, 3, 1]
    assert len({*first.train.files, *first.validation.files}) == len(first.train) + 7 == 64
    assert first.validation.files.tolist() == second.validation.files.tolist()
    assert "a tenth of each class is set aside: 7 of 64" in caplog.text


def test_train_alone_or_beside_an_unlabelled_test_is_split_like_class_folders(photos, caplog):
    expected = fingerprint(photos / "train")
    flatten(photos / "val", photos / "test")
    shutil.rmtree(photos / "val")
    assert fingerprint(photos) == expected and "Ignoring 15 images" in caplog.text
    shutil.rmtree(photos / "test")
    assert fingerprint(photos) == expected


def test_a_class_may_be_called_train(photos):
    (photos / "train/red").rename(photos / "train/train")
    assert list_images(photos / "train").classes == ["blue", "green", "train"]


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("seg_train/{label}", "seg_test/{label}"),
        ("seg_train/seg_train/{label}", "seg_test/seg_test/{label}"),
        ("train/train/{label}", "test/test/{label}"),
        ("download/data/Training/{label}", "download/data/Validation/{label}"),
        ("train/images/{label}", "val/images/{label}"),
        ("{label}", "test/{label}"),
    ],
)
def test_splits_are_found_however_they_were_unpacked(photos, train, val):
    for split, place in (("train", train), ("val", val)):
        for folder in (photos / split).iterdir():
            shutil.copytree(folder, Path("data", place.format(label=folder.name)))
    assert fingerprint("data") == fingerprint(photos)


@pytest.mark.parametrize("folder", ["test", "Test_Images", "test1/test1"])
def test_unlabelled_images_to_test_on_are_no_class(photos, folder):
    expected = fingerprint(photos / "train")
    flatten(photos / "val", (photos / "train").rename("data") / folder)
    assert fingerprint("data") == expected


@pytest.mark.parametrize(
    ("places", "cause"),
    [
        (["a", "b", "mnist_test"], "mnist_test"),
        (["a", "b", "val"], "no label"),
        (["a/train", "a/test", "b/train", "b/test"], "both hold"),
        (["train/a", "train/b", "train/train/a", "train/train/b", "val/a"], "other classes again"),
        (["train1", "train2", "test"], "train1"),
        (["train", "test"], "no label"),
    ],
)
def test_folders_that_could_be_splits_or_classes_are_refused(photos, places, cause):
    for place in places:
        shutil.copytree(photos / "val/red", Path("data", place))
    with pytest.raises(BadInput, match=cause):
        list_images(Path("data"))


def test_within_train_any_name_is_a_class(photos):
    (photos / "train/red").rename(photos / "train/test_tube")
    shutil.rmtree(photos / "val")
    assert list_images(photos).classes == ["blue", "green", "test_tube"]


def test_one_bad_image_in_a_hundred_is_skipped_wherever_it_falls():
    root = write_photos(Path("classes"), train=34, val=0) / "train"
    list_images(root).validation.path(0).write_bytes(b"")
    assert open_images(root, SETTINGS, 0)[1].skipped_images == 1


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("filename,label\n", "{file},{label}\n"),
        ("\ufeffLABEL;File Name;Notes\r\n", '{label};"images\\{file}";"a; b"\r\n;;\r\n'),
        ("id\tbreed\n", "{stem}\t{label}\n"),
        (",picture,Class\n", "7,/home/someone/flat/images/{file}, {label} ,,\n"),
        ("", "{file}, {label}\n"),
        ("My labels\n\nphoto,species,camera\n", "{file},{label},north\n"),
        ("My labels\n", "{file},{label}\n"),
    ],
)
def test_a_csv_of_names_and_labels_is_the_same_as_class_folders(photos, header, row):
    write_table("labels.csv", header, row, flatten(photos / "train", "flat/images")[::-1])
    shutil.move("labels.csv", "flat")
    assert fingerprint("flat") == fingerprint("flat/labels.csv") == fingerprint(photos / "train")
    assert open_images(Path("flat/labels.csv"), SETTINGS, 0)[1].name == "flat"


def test_a_csv_may_give_the_split(photos):
    splits = {split: flatten(photos / split, f"flat/{split}") for split in ("train", "val")}
    for split, pairs in splits.items():
        write_table(f"flat/{split}.csv", "image,class\n", "{file},{label}\n", pairs)
    write_table("flat/sample_submission.csv", "image,class\n", "{file},red\n", splits["val"])
    assert fingerprint("flat") == fingerprint(photos)

    shutil.copytree("flat", "mixed", ignore=shutil.ignore_patterns("train*"))
    shutil.copytree(photos / "train", "mixed/train")
    assert fingerprint("mixed") == fingerprint(photos)

    rows = [f"{file},{label},{split}\n" for split, pairs in splits.items() for file, label in pairs]
    Path("flat/all.csv").write_text("file,label,split\n" + "".join(rows))
    assert fingerprint("flat/all.csv") == fingerprint(photos)
    with pytest.raises(BadInput, match="second list"):
        list_images(Path("flat"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text + "gone.png,red\n", "Line 38 .* gone.png, which is missing"),
        (lambda text: text + "red000.png,blue\n", "Line 38 .* second class"),
        (lambda text: text.replace("blue000.png,blue", "blue000.png,"), "Line 2 .* needs both"),
        (lambda text: text.replace(",blue\n", ",blue,sky\n"), "Line 2 .* 3 cells for 2"),
        (lambda text: text.replace("blue000.png,blue", "blue000.png,NA"), "Line 2 .* needs both"),
        (lambda text: text.replace("red\n", "r\udce9d\n"), "not UTF-8"),
        (lambda text: text + "\n" * 2000, "over the limit of 2,000"),
    ],
)
def test_a_wrong_csv_is_refused_with_its_cause(photos, change, cause, monkeypatch):
    monkeypatch.setattr(label_csv, "MOST_BYTES", 2000)
    text = "file,label\n" + "".join(f"{file},{label}\n" for file, label in flatten(photos / "train", "flat/images"))
    Path("flat/labels.csv").write_bytes(change(text).encode(errors="surrogateescape"))
    with pytest.raises(BadInput, match=cause):
        list_images(Path("flat"))


def test_images_that_a_csv_leaves_out_are_counted(photos, caplog):
    pairs = flatten(photos / "train", "flat")
    write_table("flat/labels.csv", "file,label\n", "{file},{label}\n", pairs[2:])
    listing = list_images(Path("flat"))
    assert len(listing.train) + len(listing.validation) == 34 and "Ignoring 2 images" in caplog.text


@pytest.mark.parametrize(
    ("typed", "classes"),
    [
        (
            {"blue": ["blue", "blue", "Blue.", "\uff42lue\u200b"], "green": ["sea green", "sea green", "Sea_Green"]},
            ["blue", "sea green"],
        ),
        ({"blue": ["1", "1.0", "01"], "green": ["2.0"]}, ["1", "2"]),
        ({"blue": ["A"], "green": ["a"]}, ["A", "a"]),
    ],
)
def test_a_label_typed_in_two_ways_is_one_class(photos, typed, classes):
    shutil.rmtree(photos / "train/red")
    pairs = enumerate(flatten(photos / "train", "flat"))
    pairs = [(file, typed[label][number % len(typed[label])]) for number, (file, label) in pairs]
    write_table("flat/labels.csv", "file,label\n", "{file},{label}\n", pairs)
    assert list_images(Path("flat")).classes == classes and fingerprint("flat") == fingerprint(photos / "train")


@pytest.mark.parametrize("one_hot", [False, True])
def test_each_split_may_have_its_own_csv(photos, one_hot):
    marks = {"blue": "1, 0, 0", "green": "0, 1, 0", "red": "0, 0, 1"}
    for split, folder in (("train", "train"), ("val", "valid"), ("val", "test")):
        pairs = [(file, marks[label] if one_hot else label) for file, label in flatten(photos / split, f"d/{folder}")]
        header = "filename, blue, green, red\n" if one_hot else "file_name,label\n"
        write_table(f"d/{folder}/metadata.csv", header, "{file}, {label}\n", pairs)
    assert fingerprint("d") == fingerprint(photos)


def test_an_image_that_is_marked_for_two_classes_is_refused(photos):
    pairs = [(file, "1,1" if label == "red" else "0,1") for file, label in flatten(photos / "train", "flat")]
    write_table("flat/_classes.csv", "filename,a,b\n", "{file},{label}\n", pairs)
    with pytest.raises(BadInput, match="Line 26"):
        list_images(Path("flat"))


def test_one_csv_at_the_top_keeps_the_splits_apart(photos):
    pairs = [(f"{s}/{file}", label) for s in ("train", "val") for file, label in flatten(photos / s, f"flat/{s}")]
    write_table("flat/labels.csv", "file,label\n", "{file},{label}\n", pairs)
    assert fingerprint("flat") == fingerprint("flat/labels.csv") == fingerprint(photos)


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("labels.csv", "photo,colour,camera\n", "{file},{label},north\n"),
        ("labels.csv", "id,label\n", "no {stem},{label}\n"),
        ("labels.xlsx", "PK", ""),
        ("metadata.jsonl", "", '{{"file_name": "{file}", "label": "{label}"}}\n'),
    ],
)
def test_folders_never_stand_in_for_a_table_that_cannot_be_read(photos, name, header, row):
    pairs = flatten(photos / "train", "days/day1")
    shutil.copytree("days/day1", "days/day2")
    write_table(f"days/{name}", header, row, pairs)
    with pytest.raises(BadInput, match=name):
        list_images(Path("days"))


def test_tables_that_say_nothing_against_the_folders_leave_them_the_labels(photos):
    expected = fingerprint(photos), fingerprint(photos / "train")
    pairs = [(path.relative_to(photos).as_posix(), path.parent.name) for path in sorted(photos.glob("*/*/*"))]
    write_table(photos / "noisy.csv", "path,noisy_labels_0,noisy_labels_5,is_valid\n", "{file},{label},red,1\n", pairs)
    write_table(photos / "all.csv", "path,class\n", "{file},kind {label}\n", pairs)
    (photos / "train/names.csv").write_text("ClassId,Name\n0,blue\n1,green\n2,red\n")
    (photos / "train/labels.json").write_text('["blue", "green", "red"]')
    assert (fingerprint(photos), fingerprint(photos / "train")) == expected
    write_table(photos / "all.csv", "path,class\n", "{file},{stem}\n", pairs)
    with pytest.raises(BadInput, match=r"all\.csv"):
        list_images(photos)


@pytest.fixture
def tiny(photos):
    for folder in (photos / "train").iterdir():
        shutil.copytree(folder, Path("tiny/train", folder.name, "images"))
        Path("tiny/train", folder.name, "boxes.txt").write_text("0 0 63 63")
    pairs = flatten(photos / "val", "tiny/val/images")
    write_table("tiny/val/val_annotations.txt", "", "{file}\t{label}\t0\t0\t63\t63\n", pairs[::-1])
    flatten(photos / "val", "tiny/test/images")
    return Path("tiny/val/val_annotations.txt")


def test_tiny_imagenet_is_read_as_it_is_downloaded(photos, tiny):
    assert fingerprint("tiny") == fingerprint(photos)
    tiny.write_text(tiny.read_text().replace("red000.png\tred", "red000.png\tblue"))
    assert fingerprint("tiny") != fingerprint(photos)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("red004.png\tpink", "red004.png .* class 'pink'"),
        ("gone.png\tred", "Line 1 .*gone.png, which is missing"),
        ("red003.png\tblue", "Line 2 .* second class"),
        ("red004.png", "val_annotations.txt"),
        ("", "red004.png has no label"),
    ],
)
def test_wrong_annotations_are_refused_by_line(tiny, line, cause):
    tiny.write_text("\n".join([line, *tiny.read_text().splitlines()[1:]]))
    with pytest.raises(BadInput, match=cause):
        list_images(Path("tiny"))


def test_a_holdout_is_even_across_classes_and_never_trained_on(photos):
    for path in sorted(photos.glob("train/red/*"))[5:]:
        path.unlink()
    images, record = open_images(photos, SETTINGS.replace(holdout=10), 0)
    assert np.bincount(images.validation.labels).tolist() == [4, 3, 3]
    assert (record.training_images, record.evaluated_images) == (19, 10)
    assert not {*images.train.files} & {*images.validation.files}
    other_seed = open_images(photos, SETTINGS.replace(holdout=10, seed=5), 0)[0]
    assert other_seed.validation.files.tolist() == images.validation.files.tolist()
    for squares, split in zip(images.squares(8, 0), (images.train, images.validation), strict=True):
        strongest_colour = squares[np.arange(len(split))].mean(axis=(1, 2)).argmax(axis=1)
        assert strongest_colour.tolist() == (2 - split.labels).tolist()
    with pytest.raises(BadInput, match=r"--holdout 13 is too large.* at most 12"):
        open_images(photos, SETTINGS.replace(holdout=13), 0)


def test_tiny_imagenet_fits_the_small_preset_and_imagenet_does_not():
    assert 110_000 < most_images_in_memory(SETTINGS.image_size) < 1_281_167


@pytest.mark.skipif(sys.platform != "linux", reason="other systems' file names are always Unicode")
def test_a_folder_named_in_latin_1_has_a_printable_name_and_a_path_that_reopens(photos, caplog):
    caplog.set_level("CRITICAL", "bnrepro")  # pytest-xdist cannot pass on a log that holds such a name
    root = photos.rename(os.fsdecode(b"caf\xe9"))
    (root / os.fsdecode(b"train/red/\xe9t\xe9.mov")).write_bytes(b"?")
    record = DataRecord(**open_images(root, SETTINGS, 0)[1].model_dump())
    assert (record.name, record.skipped) == ("caf\ufffd", ["train/red/\ufffdt\ufffd.mov"])
    assert fingerprint(record.path) == record.fingerprint


def test_reading_data_imports_neither_torch_nor_pandas():
    program = (
        "import sys, bnrepro.models.inception.dataset, bnrepro.data.digits.loading as mnist; mnist.load_digits();"
        "sys.exit('torch' in sys.modules or 'pandas' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == 0
