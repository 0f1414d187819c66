"""A tile has the pixels that reading the whole file gives there, and little else is read."""

import os
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tifffile

import datamodules as d
import kit
import serving
from datamodules.decoding import media, scenes
from datamodules.decoding.masks import stored_values
from datamodules.decoding.media import Box
from datamodules.errors import MediaError
from datamodules.samples.masks import from_run_lengths
from datamodules.storage import stores

RGB = kit.picture(1, 70, 90)
DEEP = RGB.astype(np.uint16) * 257
BANDS = np.dstack([DEEP, DEEP[::-1, :, :2]])
CUT_OUT = np.dstack([RGB, (kit.regions(1, 70, 90, 1) * 255)])
TILED, GREY = {"tile": (16, 32), "compression": "zlib"}, {"photometric": "minisblack", "planarconfig": "contig"}
ALL, NO_DATA = d.Pixels(channels="all"), [(42113, "s", 0, "7", True)]
FILES = {
    "tiled": (RGB, TILED, None),
    "tiled and uncompressed": (RGB, {"tile": (32, 16)}, None),
    "one uncompressed strip": (RGB, {}, None),
    "uncompressed strips": (DEEP, {"rowsperstrip": 9, "byteorder": ">"}, ALL),
    "strips with a predictor": (RGB, {"rowsperstrip": 8, "compression": "lzw", "predictor": True}, None),
    "jpeg": (RGB, TILED | {"compression": "jpeg"}, None),
    "big": (RGB, TILED | {"bigtiff": True, "byteorder": ">"}, None),
    "planes": (RGB.transpose(2, 0, 1), TILED | {"photometric": "rgb", "planarconfig": "separate"}, None),
    "grey": (RGB[..., 0], TILED, None),
    "palette": (RGB[..., 0], TILED | {"colormap": DEEP.reshape(-1, 3)[:256].T}, None),
    "palette as grey": (RGB[..., 0], TILED | {"colormap": DEEP.reshape(-1, 3)[:256].T}, d.Pixels(channels=1)),
    "16 bits as 8": (DEEP, TILED, None),
    "bands": (BANDS, TILED | GREY, ALL),
    "some bands": (BANDS, TILED | GREY, d.Pixels(channels=[4, 0], range=(100, 60000))),
    "pages": (BANDS.transpose(2, 0, 1), TILED | {"photometric": "minisblack"}, ALL),
    "own range": (RGB * np.float32(-3), TILED | GREY | {"predictor": True}, d.Pixels(channels="all", range="image")),
    "transparent": (CUT_OUT, TILED | {"extrasamples": ["unassalpha"]}, None),
    "transparent and deep": (CUT_OUT, TILED | {"extrasamples": ["unassalpha"]}, d.Pixels(range=(0, 200))),
    "unused alpha": (CUT_OUT * np.uint8([1, 1, 1, 0]), TILED | {"extrasamples": ["unassalpha"]}, None),
    "gaps": (np.where(CUT_OUT[..., 3:], DEEP, 7), TILED | {"extratags": NO_DATA}, ALL),
    "gaps in RGB": (np.where(CUT_OUT[..., 3:], RGB, 7), TILED | {"extratags": NO_DATA}, None),
    **{f"turned {turn}": (RGB, TILED | {"extratags": [(274, "H", 1, turn, True)]}, None) for turn in range(2, 9)},
}


def boxes(size, count=12):
    rng = np.random.default_rng(0)
    for _ in range(count):
        (top, bottom), (left, right) = (np.sort(rng.choice(side + 1, 2, replace=False)).tolist() for side in size)
        yield Box(top, left, bottom - top, right - left)
    yield Box(0, 0, *size)


@pytest.fixture
def fetched(monkeypatch):
    """The length of each read from a local file."""
    lengths, read = [], stores._read
    monkeypatch.setattr(
        stores, "_read", lambda path, start, stop: lengths.append(stop - start) or read(path, start, stop)
    )
    return lengths


@pytest.mark.parametrize("kind", FILES)
def test_any_part_of_a_tiff_is_as_in_the_whole(kind, monkeypatch):
    values, options, pixels = FILES[kind]
    tifffile.imwrite("a.tif", values, **options)
    pixels = pixels or d.Pixels()
    whole = pixels.scaled(pixels.open(Path("a.tif").read_bytes()), "")
    monkeypatch.delattr(stores.LocalFiles, "read")
    scene = scenes.Scene(scenes.open_scene(stores.LocalFiles("."), "a.tif", pixels, in_order=True), pixels)
    for box in boxes(whole.size):
        part = pixels.scaled(scene.cut(box), "")
        assert (part.size, part.whole, part.loss) == (whole.size, box, whole.loss)
        assert np.array_equal(next(part.frames([0], box)), next(whole.frames([0], box)))


@pytest.mark.parametrize("colours", [False, True])
@pytest.mark.parametrize("kind", ["indices", "wide", "bits", "palette", "colours", "white is zero"])
def test_any_part_of_a_mask_is_as_in_the_whole(kind, colours):
    mask, palette = kit.regions(2, 70, 90), DEEP.reshape(-1, 3)[:256].T
    values, options = {
        "indices": (mask, {}),
        "wide": (mask.astype(np.int32) * 1000, {}),
        "bits": (mask > 1, {"photometric": "minisblack"}),
        "palette": (mask, {"colormap": palette}),
        "colours": (RGB[0][mask * 20], {}),
        "white is zero": (mask > 1, {"photometric": "miniswhite"}),
    }[kind]
    tifffile.imwrite("a.tif", values, **TILED, **options)
    whole = stored_values(Path("a.tif").read_bytes(), colours=colours)
    scene = scenes.Scene(scenes.open_mask_scene(stores.LocalFiles("."), "a.tif", colours=colours))
    assert all(np.array_equal(scene.cut(box).pixels[..., 0], box.cut(whole)) for box in boxes(whole.shape))


@pytest.mark.parametrize("down", [False, True])
def test_any_part_of_run_lengths(down):
    mask = kit.regions(3, 70, 90, 1)
    edges = np.flatnonzero(np.diff(mask.ravel("F" if down else "C"), prepend=0, append=0)).reshape(-1, 2)
    runs = " ".join(f"{start + 1} {stop - start}" for start, stop in edges[::-1])
    assert all(
        np.array_equal(from_run_lengths(runs, (70, 90), box, down=down), box.cut(mask)) for box in boxes((70, 90))
    )


def test_damage_is_named():
    tifffile.imwrite("a.tif", RGB, **TILED)
    data, files = bytearray(Path("a.tif").read_bytes()), stores.LocalFiles(".")
    data[-20:] = bytes(20)
    Path("a.tif").write_bytes(data)
    scene = scenes.Scene(scenes.open_scene(files, "a.tif", d.Pixels(), in_order=True))
    assert np.array_equal(scene.cut(Box(0, 0, 40, 40)).pixels, RGB[:40, :40])
    with pytest.raises(MediaError):
        scene.cut(Box(60, 80, 10, 10))
    os.truncate("a.tif", len(data) - 1)
    with pytest.raises(MediaError, match="truncated"):
        scenes.open_scene(files, "a.tif", d.Pixels(), in_order=True)


NOISE = np.random.default_rng(0).integers(0, 256, (1024, 1024, 3), np.uint8)
PLAIN = {"normalize": False, "num_workers": 0, "batch_size": 1, "augment": d.Augment(crop="center", hflip=0)}
PLAIN |= {"mask_values": {value: value % 4 for value in range(256)}}


def write_noise(root, suffix="tif", **options):
    for name, values in ("images", NOISE), ("masks", NOISE[..., 0]):
        Path(root, name).mkdir(parents=True)
        path = Path(root, name, f"a.{suffix}")
        tifffile.imwrite(path, values, **options) if suffix == "tif" else kit.save(path, values, compress_level=0)


def check(batch):
    box = Box(*batch.regions[0].tolist())
    assert np.array_equal(batch.inputs[0].permute(1, 2, 0), box.cut(NOISE))
    assert np.array_equal(batch.targets[0], box.cut(NOISE)[..., 0] % 4)


@pytest.mark.parametrize(
    ("place", "options", "share"),
    [("data", {"tile": (64, 64)}, 1 / 40), ("data", {"rowsperstrip": 8, "compression": "zlib"}, 1 / 12)]
    + [(place, {"tile": (64, 64), "compression": "zlib"}, 1 / 40) for place in ("data.zip", "data.tar")],
)
def test_only_the_tile_is_read(place, options, share, fetched):
    write_noise("data", **options)
    with zipfile.ZipFile("data.zip", "w") as zipped, tarfile.open("data.tar", "w") as tarred:
        for name in "images/a.tif", "masks/a.tif":
            zipped.write(f"data/{name}", name)
            tarred.add(f"data/{name}", name)
    loader = d.SegmentationDataModule(place, tiles=d.Tiles(64, 50), **PLAIN).train_dataloader()
    fetched.clear()
    check(next(iter(loader)))
    assert 0 < sum(fetched) < share * 4 * 1024**2


def test_only_the_tile_is_fetched():
    write_noise("bucket", tile=(64, 64), compression="zlib")
    server = serving.Server()
    try:
        dm = d.SegmentationDataModule(f"{server.url}/bucket/", tiles=d.Tiles(64), **PLAIN)
        batches = iter(dm.train_dataloader())
        check(next(batches))
        server.requests.clear()
        check(next(batches))
    finally:
        server.close()
    spans = [list(map(int, span.removeprefix("bytes=").split("-"))) for _, _, span in server.requests]
    assert len(spans) == 2 and sum(last - first for first, last in spans) < 1.1 * 4 * 64**2


def test_only_the_tile_is_read_from_the_raw_cache(fetched, monkeypatch):
    from datamodules.cache.files import SharedFile

    write_noise("data", "png")
    dm = d.SegmentationDataModule("data", tiles=d.Tiles(100), cache="raw", cache_dir="cache", **PLAIN)
    check(next(iter(dm.train_dataloader())))
    read = SharedFile.read_at
    monkeypatch.setattr(
        SharedFile, "read_at", lambda file, start, size: fetched.append(size) or read(file, start, size)
    )
    fetched.clear()
    for _, batch in zip(range(10), dm.train_dataloader()):
        check(batch)
    assert 0 < sum(fetched) / 10 < 4 * 256 * 128
    for pack in Path("cache").glob("*/*.pack"):  # damage is repaired
        with open(pack, "r+b") as file:
            file.write(bytes(2**21))
    for _, batch in zip(range(10), dm.train_dataloader()):
        check(batch)


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif"])
def test_evaluation_decodes_a_file_once(suffix, fetched, monkeypatch):
    from datamodules.decoding.jpeg import Jpeg
    from datamodules.loading import open_scenes

    monkeypatch.setattr(open_scenes, "HELD_BYTES", 0)
    decoded, frames = [], Jpeg.frames
    monkeypatch.setattr(Jpeg, "frames", lambda *how: decoded.append(1) or frames(*how))
    one_strip = {"compression": "tiff_adobe_deflate", "strip_size": 2**30} if suffix == "tif" else {}
    paths = [kit.save(f"data/{name}.{suffix}", NOISE[:200, :300], **one_strip) for name in "ab"]
    loader = d.SegmentationDataModule({"predict": "data"}, tiles=d.Tiles(50), **PLAIN).predict_dataloader()
    fetched.clear()
    assert len(list(loader)) == 48
    assert len(decoded) == 2 * (suffix == "jpg") and sum(fetched) < 1.5 * sum(path.stat().st_size for path in paths)


def test_a_scene_past_the_limit_is_read_in_tiles():
    side, empty = 17 * 1024, tifffile.TIFF.COMPRESSORS[8]
    assert side**2 > media.MAX_PIXELS
    for name, values in ("images", NOISE), ("masks", NOISE[..., 0] % 2):
        Path("data", name).mkdir(parents=True)
        # All tiles but the last are left out of the file, as GDAL does where there is no data.
        parts = iter([*[b""] * (17**2 - 1), empty(values.tobytes(), level=1)])
        shape = side, side, *values.shape[2:]
        tifffile.imwrite(f"data/{name}/a.tif", parts, shape=shape, dtype="u1", tile=(1024, 1024), compression="zlib")
    settings = PLAIN | {"mask_values": None, "sampler": d.WeightedSampler(sample_weights=[0] * (34**2 - 1) + [1])}
    dm = d.SegmentationDataModule("data", tiles=d.Tiles(512), **settings)
    batch = next(iter(dm.train_dataloader()))
    assert dm.num_classes == 2 and batch.regions.tolist() == [[side - 512, side - 512, 512, 512]]
    assert np.array_equal(batch.inputs[0].permute(1, 2, 0), NOISE[512:, 512:])
    assert np.array_equal(batch.targets[0], NOISE[512:, 512:, 0] % 2)
