import io
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import functional as vision

from bnrepro.data.photos import augment, crops
from bnrepro.data.photos.decoding import decode
from bnrepro.data.photos.image_folder import list_images
from bnrepro.data.photos.image_set import check_images
from bnrepro.errors import BadInput, RunFailed
from bnrepro.models.inception import dataset
from bnrepro.models.inception.settings import InceptionSettings
from tests.helpers import write_photos

CPU = torch.device("cpu")


def checked(root):
    return check_images(list_images(root), workers=2)


@pytest.mark.parametrize("name", ["valid", "validation", "test", "Val"])
def test_fingerprint_ignores_paths_dates_and_litter(photos, name):
    copy = Path(shutil.copytree(photos, "mes photos d'été", copy_function=shutil.copy))
    (copy / "val").rename(copy / name)
    for litter in (
        ".DS_Store",
        "._red.JPEG",
        ".ipynb_checkpoints/a.png",
        "__MACOSX/b.png",
        "aaa/notes.txt",
        "red/._x.png",
    ):
        (copy / "train" / litter).parent.mkdir(exist_ok=True)
        (copy / "train" / litter).write_text("litter")
    (copy / "train/red/red011.png").rename(copy / "train/red/red011.PNG")
    (copy / "train/blue").rename(copy / "deeper")
    (copy / "train/blue").mkdir()
    (copy / "deeper").rename(copy / "train/blue/deeper")
    assert checked(copy).classes == ["blue", "green", "red"]
    assert checked(copy).fingerprint == checked(photos).fingerprint


def test_kaggles_layout_is_read_in_place(photos):
    images = Path(shutil.copytree(photos, "kaggle/ILSVRC/Data/CLS-LOC"))
    lines = ["\ufeffImageId,PredictionString"]
    for path in sorted(images.glob("val/*/*")):
        lines.append(f"{path.stem},{path.parent.name} 1 2 3 4")
        path.rename(images / "val" / path.name)
    with pytest.raises(BadInput, match=r"blue000\.png has no label"):
        checked(Path("kaggle"))
    Path("kaggle/LOC_val_solution.csv").write_bytes("\r\n".join(lines).encode())
    assert checked(Path("kaggle")).fingerprint == checked(images).fingerprint == checked(photos).fingerprint


def test_labels_follow_the_training_classes(photos):
    shutil.rmtree(photos / "val/blue")
    assert checked(photos).validation.labels.tolist() == [1] * 5 + [2] * 5
    (photos / "val/red").rename(photos / "val/crimson")
    with pytest.raises(BadInput, match="class 'crimson'"):
        checked(photos)


@pytest.mark.parametrize(
    ("mode", "kind"), [("L", "JPEG"), ("CMYK", "JPEG"), ("P", "PNG"), ("RGBA", "PNG"), ("I;16", "PNG")]
)
def test_any_mode_is_decoded_to_rgb(mode, kind):
    content, grey = io.BytesIO(), Image.new("L", (300, 7), 102)
    (Image.new(mode, grey.size, 102 * 257) if mode == "I;16" else grey.convert(mode)).save(content, kind)
    square = crops.central_square(decode(content.getvalue()), 8)
    assert square.shape == (8, 8, 3) and np.abs(square.astype(int) - 102).max() <= 2


def test_bad_images_are_named_skipped_and_counted_up_to_one_percent(caplog):
    root = write_photos(Path("many"), train=34, suffix="JPEG")
    cut = root / "train/red/red003.JPEG"
    cut.write_bytes(cut.read_bytes()[:-200])
    _, record = dataset.open_images(root, InceptionSettings(variant="bn-x5"), 0)
    assert (record.training_images, record.evaluated_images, record.skipped_images) == (101, 15, 1)
    assert record.skipped == ["train/red/red003.JPEG"] and "red003.JPEG" in caplog.text
    (root / "train/blue/blue000.JPEG").write_bytes(b"")
    with pytest.raises(BadInput, match=r"2 of the 102 .*blue000\.JPEG \(empty\)"):
        checked(root)


def test_a_read_error_is_never_taken_for_a_bad_image(photos):
    listing = list_images(photos)
    (photos / "train/red/red003.png").unlink()
    with pytest.raises(RunFailed, match="Cannot read"):
        check_images(listing, 0)


@pytest.mark.posix
def test_caches_notice_a_changed_image_of_the_same_size_and_date():
    root = write_photos(Path("bitmaps"), suffix="bmp")
    before, listed = checked(root), sorted(root.rglob("*"))
    assert before.decoded(before.train, 8, 0)[0].max() > 0
    date = before.train.path(0).stat().st_mtime_ns
    Image.new("RGB", (48, 40)).save(before.train.path(0))
    os.utime(before.train.path(0), ns=(date, date))
    after = checked(root)
    assert after.decoded(after.train, 8, 0)[0].max() == 0
    assert sorted(root.rglob("*")) == listed


def test_copies_in_both_splits_are_counted(photos, caplog):
    settings = InceptionSettings(variant="bn-x5")
    for number in range(3):
        shutil.copy(photos / f"train/red/red00{number}.png", photos / f"val/red/copy{number}.png")
    for _ in ("checked", "cached"):
        dataset.open_images(photos, settings, 0)
    assert caplog.text.count("3 of the 18 images") == 2
    for path in photos.glob("train/blue/*"):
        Image.new("RGB", (9, 9)).save(path)
    dataset.open_images(photos, settings.replace(holdout=6), 0)
    assert "2 of the 6 images" in caplog.text


def test_the_small_preset_refuses_what_would_not_fit_in_memory(photos, monkeypatch):
    monkeypatch.setattr(dataset, "_MOST_DECODED_BYTES", 50 * 3 * 73 * 73)
    with pytest.raises(BadInput, match=r"at most 50, but .* has 51"):
        dataset.open_images(photos, InceptionSettings(variant="bn-x5"), 0)


def test_ten_crops_are_torchvisions_and_144_are_googlenets():
    random = np.random.default_rng(0)
    square = Image.fromarray(random.integers(0, 256, (256, 256, 3), dtype=np.uint8))
    expected = {np.asarray(crop).tobytes() for crop in vision.ten_crop(square, [224, 224])}
    assert {crop.tobytes() for crop in crops.evaluation_crops(square, 224, 10)} == expected
    np.testing.assert_array_equal(crops.evaluation_crops(square, 224, 1)[0], vision.center_crop(square, [224, 224]))
    many = crops.evaluation_crops(square.resize((400, 300)), 224, 144)
    assert many.shape == (144, 224, 224, 3)
    assert len({crop.tobytes() for crop in many}) == 144 - 3 * 3 * 2  # a whole square is the same at every scale


def test_distortion_matches_torchvisions_adjustments():
    pixels = np.random.default_rng(1).integers(100, 150, (6, 5, 5, 3), dtype=np.uint8)
    distortion = augment.draw_distortion(pixels, 1.0, 63.75, np.random.default_rng(0))
    distorted = augment.distorted(augment.upload(distortion, CPU), 63.75)
    random = np.random.default_rng(0)
    mirrored, changes = random.random(6) < 0.5, random.uniform(-1, 1, (3, 6)).T
    assert 0 < mirrored.sum() < 6
    for actual, original, flip, (brightness, saturation, contrast) in zip(
        distorted, pixels, mirrored, changes, strict=True
    ):
        image = vision.to_tensor(original[:, ::-1].copy() if flip else original) + brightness * 32 / 255
        image = vision.adjust_contrast(vision.adjust_saturation(image, 1 + saturation / 2), 1 + contrast / 2)
        torch.testing.assert_close(actual, 4 * image - 2, atol=1e-3, rtol=0)
