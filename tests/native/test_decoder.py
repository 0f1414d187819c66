"""The C decoder against libjpeg-turbo: the same bytes, the same verdicts, and no harm to a bad file's neighbours."""

import io
import random
import runpy
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import simplejpeg
import torch
from PIL import Image

import datamodules as d
import kit
from datamodules import compiled
from datamodules.augment.resizing import native_resize, resize_into
from datamodules.decoding import jpeg_scans
from datamodules.decoding.images import open_image
from datamodules.decoding.media import Box
from datamodules.errors import MediaError
from jpegs import box_in, jpeg, picture

pytestmark = pytest.mark.skipif(compiled.native is None, reason="the C loops are not built")


def decoded(files_and_boxes):
    """All in one call. None for a file that the decoder gives up."""
    jobs = [(data, box, np.empty((*box[2:], 3), np.uint8), ()) for data, box in files_and_boxes]
    return [job[2] if done else None for job, done in zip(jobs, compiled.native.decode(*jobs))]


def without_c(data, box):
    with mock.patch.object(compiled, "native", None):
        return next(open_image(data).frames([0], Box(*box)))[..., :3]


def saved(image, **options):
    image.save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


def test_every_size_quality_and_crop_gives_the_librarys_bytes():
    rng = random.Random(0)
    files = [jpeg(rng, 400 if number % 50 == 0 else 80) for number in range(800)]
    crops = [(data, box_in(rng, size)) for data, size in files for _ in range(3)]
    for (data, box), found in zip(crops, decoded(crops)):
        assert np.array_equal(found, Box(*box).cut(simplejpeg.decode_jpeg(data))), box


def test_a_resized_crop_is_pytorchs_resize_of_the_librarys_and_stays_in_its_array():
    rng, jobs, expected = random.Random(1), [], []
    for _ in range(300):
        data, size = jpeg(rng, 150)
        box, to = Box(*box_in(rng, size)), (rng.randint(1, 70), rng.randint(1, 70))
        *corner, height, width = box_in(rng, to)
        how = to, rng.choice(("bicubic", "bilinear")), corner, rng.random() < 0.5
        with mock.patch.object(compiled, "native", None):
            resize_into(part := np.empty((height, width, 3), np.uint8), box.cut(simplejpeg.decode_jpeg(data)), *how)
        expected.append(np.pad(part, ((1, 1), (20, 20), (0, 0))))
        jobs.append((data, box, np.zeros_like(expected[-1])[1:-1, 20:-20], native_resize(box[2:], *how)))
    assert all(compiled.native.decode(*jobs))
    assert all(np.array_equal(job[2].base, each) for job, each in zip(jobs, expected))


def damaged(rng, data):
    at = rng.randrange(2, len(data)) if rng.random() < 0.3 else rng.randrange(data.index(b"\xff\xda"), len(data))
    new = rng.choice((rng.randbytes(1), rng.randbytes(1), b"", b"\xff", b"\xff\xd9", b"\xff\xd1", b"\xff\0" * 3))
    return data[:at] + new + data[at + rng.choice((0, 1, 1, 20)) :]


def test_a_damaged_file_is_given_up_or_read_as_the_library_reads_it_and_spoils_no_neighbour():
    rng, crops = random.Random(2), []
    for data, size in (jpeg(rng) for _ in range(300)):
        crops += [(each, box_in(rng, size)) for each in (data, *(damaged(rng, data) for _ in range(7)))]
    found = decoded(crops)
    taken = [(crop, pixels) for crop, pixels in zip(crops, found) if pixels is not None]
    assert all(pixels is not None for pixels in found[::8]) and 600 < len(taken) < 1800
    for crop, pixels in taken:
        assert np.array_equal(pixels, without_c(*crop))


def test_damage_below_the_crop_counts_exactly_where_it_does_for_the_library():
    data = saved(picture(random.Random(0), 96, 32), subsampling=0)
    short, verdicts = data[: len(data) * 3 // 4] + b"\xff\xd9", []
    for height in range(1, 97):
        try:
            verdicts.append(without_c(short, (0, 0, height, 8)) is not None)
        except MediaError:
            verdicts.append(False)
    assert [each is not None for each in decoded((short, (0, 0, n, 8)) for n in range(1, 97))] == verdicts
    assert set(verdicts) == {True, False}


def test_what_is_not_ordinary_is_left_to_the_library():
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8))
    plain, at = (data := saved(image, quality=100)), data.index(b"\xff\xdb") + 5
    others = [
        saved(image, progressive=True),
        saved(image.convert("CMYK")),
        saved(image, keep_rgb=True),
        saved(image.resize((4, 32))),
        plain[:at] + b"\xff" * 64 + plain[at + 64 :],  # the library's own versions disagree on such large values
        plain[:-2],
        b"",
    ]
    assert [each is None for each in decoded((data, (0, 0, 4, 4)) for data in [plain, *others])] == [False] + [True] * 7
    outside = (-1, 0, 4, 4), (0, 29, 4, 4), (29, 0, 4, 4), (2**62, 0, 4, 4)
    assert decoded((plain, box) for box in outside) == [None] * 4


@pytest.mark.parametrize(
    ("out", "resize"),
    [
        (np.empty((4, 5, 3), np.uint8), ()),
        (np.empty((4, 4, 4), np.uint8), ()),
        (np.empty((4, 4, 3), np.float32), ()),
        (np.empty((4, 4, 3), np.uint8), ((3, 1.0, 0), (4, 1.0, 0), True, False)),
        (np.empty((4, 4, 3), np.uint8), ((4, float("nan"), 0), (4, 1.0, 0), True, False)),
    ],
)
def test_an_output_that_does_not_fit_is_refused(out, resize):
    data = saved(Image.new("RGB", (8, 8)))
    with pytest.raises(ValueError, match="needs"):
        compiled.native.decode(
            (data, (0, 0, 4, 4), np.empty((4, 4, 3), np.uint8), ()), (data, (0, 0, 4, 4), out, resize)
        )


def mixed_folder():
    rng, exif = random.Random(3), Image.Exif()
    exif[274] = 6
    image = picture(rng, 60, 90)
    odd = [saved(image, progressive=True), saved(image, exif=exif), saved(image)[:900] + b"\xff\xd9"]
    for number, data in enumerate([jpeg(rng)[0] for _ in range(13)] + odd):
        Path(f"data/{number % 2}").mkdir(parents=True, exist_ok=True)
        Path(f"data/{number % 2}/{number * 7 % 16}.jpg").write_bytes(data)
    return {"train": "data", "val": "data"}


@pytest.mark.filterwarnings("ignore:Cannot read")
@pytest.mark.parametrize(
    "options",
    [{}, {"cache": "compact"}, {"decode": "reduced"}, {"views": 2}, {"augment": d.Augment(vflip=0.5)}],
    ids=str,
)
def test_batches_of_mixed_files_are_the_same_without_the_decoder(options, monkeypatch):
    def batches():
        dm = d.ClassificationDataModule(data, image_size=16, batch_size=8, num_workers=0, pad_label=-1, **options)
        return [
            (batch.indices, batch.inputs) for each in (dm.train_dataloader(), dm.val_dataloader()) for batch in each
        ]

    data = mixed_folder()
    expected = batches()
    monkeypatch.setattr(compiled, "native", None)
    torch.testing.assert_close(batches(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("cache", [None, "compact"])
@pytest.mark.parametrize("video", [False, True])
def test_files_frame_folders_and_the_compact_cache_are_decoded_together(cache, video, monkeypatch):
    for number in range(8):
        kit.save(Path(f"data/{number % 2}/{'clip/' * video}{number}.jpg"), kit.picture(number))
    task, more = (d.VideoDataModule, {"num_frames": 4}) if video else (d.ClassificationDataModule, {})
    loader = task({"train": "data"}, image_size=16, batch_size=2 if video else 8, num_workers=0, cache=cache, **more)
    monkeypatch.setattr(jpeg_scans.simplejpeg, "decode_jpeg", None)
    monkeypatch.setattr(compiled, "native", mock.Mock(wraps=compiled.native))
    next(iter(loader.train_dataloader()))
    assert max(len(call.args) for call in compiled.native.decode.call_args_list) == (4 if video else 8)


def test_a_bad_code_is_noticed_wherever_a_round_of_tokens_ends():
    """Each block has 64 tokens, but for one that lacks its last. The next DC code is no AC code."""

    def segment(marker, *content):
        return bytes([0xFF, marker, 0, len(content) + 2, *content])

    def file(short):
        bits = "".join("10" + "01" * (62 if block == short else 63) for block in range(10))
        return b"".join([
            b"\xff\xd8" + segment(0xDB, 0, *[1] * 64) + segment(0xC0, 8, 0, 8, 0, 80, 1, 1, 0x11, 0),
            segment(0xC4, 0x00, 1, 1, *[0] * 14, 1, 0) + segment(0xC4, 0x10, 1, *[0] * 15, 1),
            segment(0xDA, 1, 1, 0, 0, 63, 0) + int(bits.ljust(1280, "1"), 2).to_bytes(160) + b"\xff\xd9",
        ])  # fmt: skip

    found = decoded((file(short), (0, 0, 8, 80)) for short in (None, *range(10)))
    assert [each is None for each in found] == [False] + [True] * 10


@pytest.mark.parametrize(
    ("found", "cause"),
    [(ModuleNotFoundError(), "not built"), (ImportError("no AVX2"), "no AVX2"), ([object()], "earlier checkout")],
)
def test_an_install_without_the_c_loops_says_why(found, cause):
    with mock.patch("importlib.import_module", side_effect=found):
        other = runpy.run_path(compiled.__file__)
    assert other["native"] is None and cause in other["describe"]() and "our C decoder" in compiled.describe()
