import io
import struct

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

import datamodules as d
import kit
from datamodules.decoding import jpeg_scans, tiled_jpeg
from datamodules.decoding.images import open_image
from datamodules.decoding.media import Box

needs_avif = pytest.mark.skipif(".avif" not in Image.registered_extensions(), reason="needs Pillow 11.3")


def encoded(image, kind="JPEG", orientation=1, **options):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation
    image.save(file, kind, exif=exif, **options)
    return file.getvalue()


def decoded(data, box=None, enough=None):
    media = open_image(data)
    return next(media.frames([0], box or media.whole, enough))[..., :3]


def by_pillow(data):
    return np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB"))


@st.composite
def boxes(draw, height, width):
    top, left = draw(st.integers(0, height - 1)), draw(st.integers(0, width - 1))
    return Box(top, left, draw(st.integers(1, height - top)), draw(st.integers(1, width - left)))


@pytest.mark.parametrize(
    "options",
    [{}, {"subsampling": 0}, {"subsampling": 1}, {"progressive": True}, {"restart_marker_blocks": 3}],
    ids=str,
)
@given(st.integers(1, 150), st.integers(1, 90), st.integers(1, 8), st.sampled_from(["RGB", "L"]), st.data())
def test_any_part_of_a_jpeg_equals_pillows(options, height, width, orientation, mode, data):
    file = encoded(Image.fromarray(kit.picture(0, height, width)).convert(mode), orientation=orientation, **options)
    expected = by_pillow(file)
    box = data.draw(boxes(*expected.shape[:2]))
    assert np.array_equal(decoded(file, box), box.cut(expected))


@given(st.integers(1, 300), st.integers(1, 300), st.data())
def test_tiles_cut_from_a_jpeg_equal_the_whole(height, width, data):
    stored = tiled_jpeg.encode(kit.picture(0, height, width))
    box = data.draw(boxes(height, width))
    found = tiled_jpeg.decode(np.frombuffer(stored, np.uint8), (height, width), box)[..., :3]
    assert np.array_equal(found, box.cut(by_pillow(stored[stored.index(b"\xff\xd8\xff") :])))


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF", pytest.param("AVIF", marks=needs_avif)])
def test_other_formats_are_upright(kind):
    pixels = kit.picture(0)
    found = decoded(
        encoded(Image.fromarray(np.rot90(pixels)), kind, 6, quality=100)
        if kind != "TIFF"
        else encoded(Image.fromarray(np.rot90(pixels)), kind, 6)
    )
    assert np.abs(found.astype(int) - pixels).mean() < 5


def test_16_bit_grey_is_scaled():
    levels = np.arange(256, dtype=np.uint16).reshape(16, 16)
    assert np.array_equal(decoded(encoded(Image.fromarray(levels * 257), "PNG"))[..., 1], levels)


def test_reduced_decoding_is_close(tmp_path):
    kit.save(tmp_path / "val/a/large.jpg", kit.picture(0, 1203, 1605), quality=90)
    exact, reduced = (
        kit.inputs(
            d.ClassificationDataModule(
                tmp_path, image_size=64, normalize=False, decode=how, num_workers=0
            ).val_dataloader()
        )
        for how in ("cpu", "reduced")
    )
    assert 0 < (exact.float() - reduced).abs().mean() < 1


JPEG = encoded(Image.fromarray(kit.picture(0, 200, 200)))
SIZE_AT = JPEG.index(b"\xff\xc0") + 5


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "not an image.*<html>"),
        (JPEG[:-2000], "truncated"),
        (JPEG[:300], "[Tt]runcated"),
        (JPEG[:-2000] + b"\xff\xd9", "premature end"),
        (encoded(Image.fromarray(kit.picture(0)), "PNG")[:-500], "truncated"),
        (JPEG[:SIZE_AT] + struct.pack(">HH", 60_000, 60_000) + JPEG[SIZE_AT + 4 :], "past the limit of 256,000,000"),
    ],
    ids=range(7),
)
def test_bad_files_name_their_cause(data, cause):
    with pytest.raises(d.DataModulesError, match=cause):
        decoded(data)


def spare_bytes(data):
    at = data.index(b"\xff\xd1", data.index(b"\xff\xda"))
    return data[:at] + bytes(12) + data[at:]


ODDITIES = {
    "before a restart": spare_bytes,
    "in the header": lambda data: data.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1),
    "unknown revision": lambda data: data.replace(b"JFIF\0\1", b"JFIF\0\3", 1),
}


@pytest.mark.parametrize("oddity", ODDITIES)
@pytest.mark.parametrize(("mode", "blocks"), [("RGB", 13), ("L", 40)])
def test_a_harmless_warning_hides_no_damage(oddity, mode, blocks, monkeypatch):
    sound = encoded(Image.fromarray(kit.picture(0, 200, 200)).convert(mode), quality=95, restart_marker_blocks=blocks)
    at, upper = sound.index(b"\xff\xd5", sound.index(b"\xff\xda")), Box(0, 0, 150, 200)
    for box in (None, upper):
        assert np.array_equal(decoded(ODDITIES[oddity](sound), box), decoded(sound, box))
        with pytest.raises(d.MediaError, match=r"premature end|[Hh]uffman"):
            decoded(ODDITIES[oddity](sound[: at + 40] + sound[at + 240 :]), box)
    monkeypatch.delattr(jpeg_scans, "check")  # a sound file is decoded once
    for rows in range(1, 200, 9):
        decoded(sound, Box(0, 0, rows, 200))


def test_the_content_counts_not_the_extension(tmp_path):
    kit.save(tmp_path / "val/a/really a png.JPG", kit.picture(0, 16, 16), format="PNG")
    dm = d.ClassificationDataModule(
        tmp_path, image_size=16, augment=d.Augment(crop_pct=1), normalize=False, num_workers=0
    )
    assert np.array_equal(kit.inputs(dm.val_dataloader())[0].permute(1, 2, 0), kit.picture(0, 16, 16))


@needs_avif
@pytest.mark.filterwarnings("ignore:An image has")
def test_public_format_files_against_opencv(real):
    dm = d.ClassificationDataModule({"predict": real / "formats"}, image_size=16, num_workers=0)
    with pytest.warns(d.DataWarning, match="monkey12.jpg.*12-bit") as caught:
        assert len(kit.inputs(dm.predict_dataloader())) == len(dm.paths("predict")) - 1 > 180
    assert any("16 bits" in str(each.message) for each in caught)
    for path in set(dm.paths("predict")) - set(dm.failures):
        found, expected = decoded((real / path).read_bytes()), cv2.imread(path, cv2.IMREAD_COLOR_RGB)
        if (image := Image.open(path)).has_transparency_data:  # OpenCV knows of no ground
            shown = np.asarray(image.convert("RGBA"))[..., 3] == 255
            found, expected = found * shown[..., None], expected * shown[..., None]
        assert found.dtype == np.uint8 and found.shape == expected.shape, path
        assert np.abs(found.astype(int) - expected).mean() < 1.5, path
