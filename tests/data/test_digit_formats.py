"""The same digits in each format that users have."""

import os
import re
import shutil
import struct
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from bnrepro.data.digits.loading import load_digits
from bnrepro.errors import BadInput
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.runs.folder import RunFolder
from bnrepro.runs.loop import train
from tests.helpers import idx_bytes

_random = np.random.default_rng(0)
SPLITS = {
    split: (_random.integers(0, 256, (count, 4, 4), dtype=np.uint8), _random.permutation(count) % 3 * 5 + 1)
    for split, count in (("train", 66), ("test", 12))
}
TRAIN = {"train": SPLITS["train"]}


def as_idx(folder, splits):
    for split, (images, labels) in splits.items():
        (folder / f"{split}-images-idx3-ubyte").write_bytes(idx_bytes(images))
        (folder / f"{split}-labels-idx1-ubyte").write_bytes(idx_bytes(labels))
    return folder


def as_qmnist(folder, splits):
    for split, (images, labels) in splits.items():
        columns = np.column_stack([labels, np.full((len(labels), 7), 70_000)]).astype(">i4")
        (folder / f"qmnist-{split}-images-idx3-ubyte").write_bytes(idx_bytes(images))
        header = struct.pack(">4B2I", 0, 0, 12, 2, *columns.shape)
        (folder / f"qmnist-{split}-labels-idx2-int").write_bytes(header + columns.tobytes())
    return folder


def as_npz(folder, splits, **changes):
    arrays = {
        f"{axis}_{split}": array for split, pair in splits.items() for axis, array in zip("xy", pair, strict=True)
    }
    np.savez_compressed(folder / "mnist.npz", **arrays | changes)
    return folder / "mnist.npz"


def frame(images, labels):
    table = pd.DataFrame(images.reshape(len(images), -1)).add_prefix("pixel")
    table.insert(0, "label", labels)
    return table


def as_csv(folder, splits):
    for split, pair in splits.items():
        frame(*pair).to_csv(folder / f"{split}.csv", index=False)
    return folder


def as_pngs(folder, splits):
    for split, pair in splits.items():
        for number, (image, label) in enumerate(zip(*pair, strict=True)):
            (folder / f"{split}ing/{label}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / f"{split}ing/{label}/{number}.png")
    return folder


def written(write, splits=SPLITS, **changes):
    Path(write.__name__).mkdir()
    return write(Path(write.__name__), splits, **changes)


def test_every_format_trains_to_the_same_metrics():
    logs = set()
    for write in (as_idx, as_qmnist, as_npz, as_csv, as_pngs):
        data = written(write)
        digits = load_digits(data)
        np.testing.assert_array_equal(digits.train.unpacked(), SPLITS["train"][0].reshape(-1, 16) > 127)
        assert digits.test.labels.tolist() == SPLITS["test"][1].tolist()
        folder = train(MnistSettings(bn=True, steps=5, batch_size=8), data, Path("runs", write.__name__))
        record = RunFolder(folder).read_record()
        assert (record.status, record.data.classes, digits.outputs) == ("finished", 3, 12)
        assert load_digits(Path(record.data.path)).fingerprint == record.data.fingerprint
        logs.add((folder / "metrics.csv").read_text())
    assert len(logs) == 1


def test_without_a_test_split_every_format_sets_the_same_tenth_aside(caplog):
    caplog.set_level("INFO")
    npz, table, pngs = (written(write, TRAIN) for write in (as_npz, as_csv, as_pngs))
    frame(*SPLITS["test"]).drop(columns="label").to_csv(table / "test.csv", index=False)
    (table / "sample_submission.csv").write_text("ImageId,Label\n1,0\n")
    sets = [load_digits(data) for data in (npz, npz.parent, table, table / "train.csv", pngs, pngs / "training")]
    assert len({digits.fingerprint for digits in sets}) == 1
    assert sorted(sets[0].test.labels) == [1, 1, 6, 6, 11, 11] and len(sets[0].train) == 60
    assert caplog.text.count("set aside: 6 of 66") == 6 and "test.csv, which has no labels" in caplog.text
    assert [digits.name for digits in sets[:4]] == ["mnist", "mnist", "as_csv", "as_csv"]


@pytest.mark.parametrize(
    "save",
    [
        lambda table: table.to_csv(index=False, sep=";", lineterminator="\r\n"),
        lambda table: table.to_csv(index=False, sep="\t"),
        lambda table: "\ufeff" + table.rename(columns=str.upper).to_csv(index=False, quoting=1),
        lambda table: table[sorted(table, reverse=True)].assign(notes="a, b").to_csv(),
        lambda table: "My digits\nExported by:,me\n\n" + table.to_csv(index=False),
        lambda table: table.astype(float).to_csv(index=False, sep=";", decimal=","),
        lambda table: table[[*table.columns[1:], "label"]].to_csv(index=False, header=False),
        lambda table: table[[*table.columns[1:], "label"]].to_csv(index=False, header=list(range(17))),
        lambda table: table.to_csv(header=[0, *range(16)]),
        lambda table: table.to_csv(index=False, header=[f"V{number}" for number in range(1, 18)]),
        lambda table: table.rename(columns={"label": "letter"}).to_csv(index_label="id"),
        lambda table: table.astype(float).to_csv(index=False, header=False),
        lambda table: "\n" + table.to_csv(index=False).replace(",", ", ").replace("\n", ",\n,,\n", 9),
    ],
)
def test_a_csv_reads_the_same_however_it_was_saved(save):
    Path("digits.csv").write_bytes(save(frame(*SPLITS["train"])).encode())
    assert load_digits(Path("digits.csv")).fingerprint == load_digits(written(as_npz, TRAIN)).fingerprint


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: re.sub("(?m)^.*?,", "", text), "which column"),
        (lambda text: re.sub(r"(?m)^\d+,", "7,", text), "has the label 7"),
        (lambda text: text + "1,0,0", "Line 68 .* nothing in cell 4"),
        (lambda text: text + "1" + ",0" * 17, "Line 68 .* cell 18"),
        (lambda text: text + "1" + ",256" * 16, "Line 68 .* '256'"),
        (lambda text: text + "Total" + ",0" * 16, "Line 68 .* 'Total'"),
        (lambda text: text + "1.5" + ",0" * 16, "Line 68 .* '1.5'"),
        (lambda text: "1,200,x" + ",0" * 14 + text[text.index("\n") :], "Line 1 .* 'x'"),
        (lambda text: text.splitlines()[0], "no images"),
        (lambda text: "", "no CSV file|has none"),
        (lambda text: "\udcff\udcfe" + text, "not UTF-8"),
    ],
)
def test_an_uncertain_csv_is_refused_with_its_cause(change, cause):
    text = frame(*SPLITS["train"]).to_csv(index=False, lineterminator="\n")
    Path("train.csv").write_bytes(change(text).encode(errors="surrogateescape"))
    for data in ("train.csv", "."):
        with pytest.raises(BadInput, match=cause):
            load_digits(Path(data))


def test_columns_that_are_missing_or_left_out_are_said(caplog):
    frame(*SPLITS["train"]).drop(columns="pixel3").assign(writer=7).to_csv("train.csv", index=False)
    assert load_digits(Path("train.csv")).train.pixels == 15
    assert "15 pixel columns" in caplog.text and "neither label nor pixel: writer" in caplog.text


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"x_train": SPLITS["train"][0] / 255}, "Scale it to 0-255"),
        ({"x_train": SPLITS["train"][0].astype(int) * 257}, "grey levels from 0 to 255"),
        ({"x_train": np.zeros((66, 4, 4, 3))}, r"shape \(66, 4, 4, 3\)"),
        ({"x_train": np.zeros((1, 129, 128), np.uint8)}, "over the limit of 16,384"),
        ({"x_train": np.array([{}])}, "file of numbers"),
        ({"x_test": SPLITS["test"][0][:, :3]}, "have 12 pixels, but the training images 16"),
        ({"y_train": np.ones((66, 3))}, "one of labels"),
        ({"y_train": np.full(66, "one")}, "one label an image"),
        ({"y_train": np.full(66, 257)}, "from 0 to 99"),
        ({"y_test": np.zeros(12)}, "class 0, which the training labels lack"),
    ],
)
def test_an_uncertain_npz_is_refused_with_its_cause(changes, cause):
    with pytest.raises(BadInput, match=cause):
        load_digits(written(as_npz, **changes))


@pytest.mark.parametrize(
    ("names", "shaped"),
    [
        (("a.npz:train_images", "a.npz:train_labels", "a.npz:val_images", "a.npz:val_labels"), lambda y: y[:, None]),
        (("a.npz:Xtrain", "a.npz:ytrain", "a.npz:testX", "a.npz:testY"), lambda y: np.eye(12)[y]),
        (("k-train-imgs.npz:a", "k-train-labels.npz:a", "k-test-imgs.npz:a", "k-test-labels.npz:a"), np.float32),
        (("x_train.npy:", "y_train.npy:", "x_test.npy:", "y_test.npy:"), np.asarray),
    ],
)
def test_arrays_read_the_same_under_other_names(names, shaped):
    files = {}
    arrays = [array for images, labels in SPLITS.values() for array in (images, shaped(labels))]
    for name, array in zip(names, arrays, strict=True):
        file, key = name.split(":")
        files.setdefault(file, {})[key] = array
    for file, named in files.items():
        np.savez(file, **named) if file.endswith("z") else np.save(file, named[""])
    assert load_digits(Path()).fingerprint == load_digits(written(as_npz)).fingerprint


def test_a_test_file_has_its_label_where_the_training_file_does():
    for split, rows in (("train", 66), ("test", 1)):
        frame(*SPLITS[split]).iloc[:rows, [*range(1, 17), 0]].to_csv(f"{split}.csv", index=False, header=False)
    assert load_digits(Path()).test.labels.tolist() == SPLITS["test"][1][:1].tolist()


def test_a_label_that_could_be_first_or_last_is_refused():
    frame(*SPLITS["train"]).assign(pixel15=np.arange(66) % 4).to_csv("a.csv", index=False, header=False)
    with pytest.raises(BadInput, match="which column"):
        load_digits(Path("a.csv"))


def test_test_images_that_are_also_trained_on_are_counted(caplog):
    images, labels = SPLITS["train"]
    test = np.concatenate([images[:5], SPLITS["test"][0][5:]])
    load_digits(written(as_npz, x_test=test, y_test=labels[:12]))
    assert "5 of the 12" in caplog.text


def test_other_files_are_refused_with_their_cause():
    np.savez("other.npz", images=np.zeros(3))
    Path("cut.npz").write_bytes(written(as_npz).read_bytes()[:-30])
    Path("train.zip").touch()
    shutil.copytree("as_npz", "two")
    shutil.copy("two/mnist.npz", "two/fashion.npz")
    causes = {"other.npz": "x_train", "cut.npz": "again", "train.zip": "Unpack", "gone": "Cannot read"}
    for name, cause in (causes | {"two": "one data set"}).items():
        with pytest.raises(BadInput, match=cause):
            load_digits(Path(name))


@pytest.mark.parametrize("write", [as_npz, as_csv, as_pngs])
def test_each_reader_refuses_past_its_limit(write, monkeypatch):
    monkeypatch.setattr("bnrepro.data.digits.images.MOST_BYTES", 1000)
    with pytest.raises(BadInput, match="over the limit of 1,000"):
        load_digits(written(write))


def test_named_classes_are_numbered_and_sizes_must_agree(photos):
    digits = load_digits(photos)
    assert (digits.train.labels.tolist(), digits.train.pixels) == ([0] * 12 + [1] * 12 + [2] * 12, 40 * 48)
    Image.new("L", (48, 41)).save(photos / "val/red/tall.png")
    with pytest.raises(BadInput, match=r"tall\.png is 48x41, but the first image is 48x40"):
        load_digits(photos)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems' file names are always Unicode")
def test_digits_in_a_folder_named_in_latin_1(idx, caplog):
    caplog.set_level("CRITICAL", "bnrepro")  # pytest-xdist cannot pass on a log that holds such a name
    digits = load_digits(idx.rename(os.fsdecode(b"caf\xe9")))
    assert digits.name == "caf\ufffd" and digits.folder.is_dir()
