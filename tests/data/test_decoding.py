import hashlib
import io
import json
import struct
import warnings
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, PngImagePlugin, features

from bnrepro.data.photos.decoding import BadImage, decode, inspect_image
from bnrepro.data.photos.image_folder import list_images
from bnrepro.data.photos.image_set import check_images
from bnrepro.errors import BadInput
from bnrepro.machine import cache_folder
from bnrepro.models.inception.dataset import open_images
from bnrepro.models.inception.settings import InceptionSettings

GREY = np.arange(256, dtype=np.uint8).reshape(8, 32)
WIDE = GREY.astype(np.uint16) * 257
SETTINGS = InceptionSettings(variant="bn-x5")


def saved(image, kind, **options):
    content = io.BytesIO()
    image.save(content, kind, **options)
    return content.getvalue()


def tiff(pixels, bits, white_is_zero=False, order="<"):
    """Written by hand, since Pillow cannot write all of these."""
    tags = {256: 32, 257: 8, 258: bits, 259: 1, 262: int(not white_is_zero), 273: 8, 278: 8, 279: len(pixels)}
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(pixels))
    return start + pixels + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


def twelve_bits():
    values = np.ceil(GREY.ravel() * (4095 / 255) - 1e-9).astype(int)
    return bytes.fromhex("".join(f"{value:03x}" for value in values))


DEEP = {
    "png": saved(Image.fromarray(WIDE), "PNG"),
    "jpeg 2000": saved(Image.fromarray(WIDE), "JPEG2000"),
    "tiff": tiff(WIDE.astype("<u2").tobytes(), 16),
    "big-endian tiff": tiff(WIDE.astype(">u2").tobytes(), 16, order=">"),
    "inverted tiff": tiff((65535 - WIDE).astype("<u2").tobytes(), 16, white_is_zero=True),
    "12-bit tiff": tiff(twelve_bits(), 12),
    "pgm": b"P5 32 8 65535\n" + WIDE.astype(">u2").tobytes(),
    "10-bit pgm": b"P5 32 8 1020\n" + (GREY.astype(int) * 4).astype(">u2").tobytes(),
}


@pytest.mark.parametrize("kind", DEEP)
def test_deep_grey_is_its_eight_bit_twin(kind):
    np.testing.assert_array_equal(decode(DEEP[kind]), np.dstack([GREY] * 3))


@pytest.mark.parametrize(("number", "kind"), [("f4", "TIFF"), ("i4", "TIFF"), ("f4", "PPM")])
def test_a_range_that_cannot_be_known_is_refused(number, kind):
    with pytest.raises(BadImage, match="white is unknown"):
        decode(saved(Image.fromarray(WIDE.astype(number)), kind))


def test_a_photograph_with_odd_metadata_is_still_turned_upright():
    turn_and_gps = struct.pack("<IH", 8, 2) + struct.pack("<HHIIHHII", 274, 3, 1, 6, 34853, 4, 1, 38) + bytes(4)
    zero_over_zero = struct.pack("<HHHII", 1, 5, 5, 1, 56) + bytes(12)
    image = Image.fromarray(GREY)
    plain = np.asarray(decode(saved(image, "JPEG")))
    odd = saved(image, "JPEG", exif=b"Exif\0\0II*\0" + turn_and_gps + zero_over_zero)
    np.testing.assert_array_equal(decode(odd), np.rot90(plain, -1))
    np.testing.assert_array_equal(decode(saved(image, "PNG", exif=b"Exif\0\0garbage")).convert("L"), GREY)


def test_long_metadata_does_not_condemn_a_png(photos):
    notes = PngImagePlugin.PngInfo()
    notes.add_text("history", "x" * 2**21, zip=True)
    Image.fromarray(GREY).save(photos / "train/red/edited.png", pnginfo=notes)
    assert open_images(photos, SETTINGS, 0)[1].training_images == 37


def test_whatever_pillow_opens_is_used_and_the_rest_is_counted(photos, caplog):
    caplog.set_level("INFO")
    kinds = {"a.jfif": "JPEG", "no-suffix": "PNG", "c.jp2": "JPEG2000", "d.tga": "TGA", "e.jpg": "PCX"}
    if "avif" in features.get_supported_modules():
        kinds["f.avif"] = "AVIF"
    (photos / "train/violet").mkdir()
    for name, kind in kinds.items():
        Image.fromarray(GREY).convert("P" if kind == "PNG" else "RGB").save(photos / "train/violet" / name, kind)
    (photos / "train/yellow").mkdir()
    (photos / "train/red/film.mov").write_bytes(bytes(99))
    (photos / "train/red/boxes.txt").write_text("1 2 3 4")
    _, record = open_images(photos, SETTINGS, 0)
    assert (record.classes, record.training_images) == (4, 36 + len(kinds))
    assert (record.skipped_images, record.skipped) == (1, ["train/red/film.mov"])
    for said in ("film.mov", "boxes.txt", "yellow", "1 in mode P"):
        assert said in caplog.text


def test_a_class_is_not_lost_because_its_photographs_cannot_be_opened(photos):
    (photos / "train/yellow").mkdir()
    (photos / "train/yellow/phone.heic").write_bytes(b"\0\0\0\x18ftypheic" + bytes(99))
    with pytest.raises(BadInput, match=r"phone\.heic"):
        list_images(photos)


def test_a_huge_image_is_used_without_pillows_warning(photos, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 3000)
    Image.new("RGB", (60, 60)).save(photos / "train/red/huge.jpg")
    with warnings.catch_warnings(record=True) as raw:
        warnings.simplefilter("always")
        train, _ = open_images(photos, SETTINGS, 2)[0].squares(8, 2)
    assert not raw and len(train.rows) == 37


@pytest.mark.parametrize(("ink", "seen"), [(0, 255 - GREY), (255, GREY)])
@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_ink_on_a_transparent_ground_stays_visible(ink, seen, mode):
    drawn = Image.fromarray(np.dstack([np.full_like(GREY, ink)] * 3 + [GREY])).convert(mode)
    np.testing.assert_array_equal(decode(saved(drawn, "PNG")), np.dstack([seen] * 3))


@pytest.mark.parametrize(("alpha", "as_the_file"), [(255, True), (0, False)])
def test_only_transparent_images_are_other_data_than_their_files(alpha, as_the_file):
    Image.new("RGBA", (4, 4), (9, 9, 9, alpha)).save("a.png")
    digest, _ = inspect_image(Path("a.png"))
    assert (digest == hashlib.sha256(Path("a.png").read_bytes()).digest()) == as_the_file


def test_sound_data_keeps_the_fingerprint_that_it_was_released_with():
    for name in ("train/a/0.pgm", "train/a/1.pgm", "train/b/0.pgm", "val/a/0.pgm"):
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).write_bytes(b"P5 13 1 255\n" + name.encode().ljust(13))
    Path("data/train/b/1.tif").write_bytes(DEEP["tiff"])
    assert check_images(list_images(Path("data")), 0).fingerprint == "94902228119f7f7b"


def test_old_caches_do_not_hide_a_corrected_reading():
    for name in ("train/a/0.tif", "train/b/0.tif", "val/a/0.tif"):
        Path("data", name).parent.mkdir(parents=True)
        Path("data", name).write_bytes(DEEP["big-endian tiff"])
    listing, clipped = (
        list_images(Path("data")),
        "aca45eb7b8452968",
    )  # the fingerprint that version 1 of the reader gave
    (cache_folder() / "images").mkdir(parents=True)
    findings = json.dumps({"fingerprint": clipped, "faults": [[], []]})
    (cache_folder() / f"images/{listing.stamp}.json").write_text(findings)
    np.save(cache_folder() / f"images/{clipped}-train-8.npy", np.full((2, 8, 8, 3), 255, np.uint8))
    images = check_images(listing, 0)
    assert images.fingerprint != clipped
    np.testing.assert_array_equal(images.decoded(images.train, 8, 0)[0, ..., 0], GREY[:, 12:20])
