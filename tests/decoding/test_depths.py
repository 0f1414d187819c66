import functools
import zlib
from pathlib import Path

import cv2
import numpy as np
import pydicom
import pytest
import tifffile
import torch
from PIL import Image
from torchvision.transforms import v2

import datamodules as d
import kit
from datamodules.augment import kernels, policies
from datamodules.callables import fingerprint
from datamodules.previews.pixels import visible

SIZE = 20, 24
RNG = np.random.default_rng(0)
BANDS = RNG.integers(0, 4096, (*SIZE, 13)).astype(np.uint16)
GREY, RGB = BANDS[..., 0], BANDS[..., :3]
TWELVE = 0, 4095
WHOLE = {"crop": "center", "crop_pct": 1, "crop_mode": "squash", "hflip": 0}


def tiff(values, **options):
    return "tif", lambda path: tifffile.imwrite(path, values, **options)


def page_by_page(values):
    return "tif", lambda path: [tifffile.imwrite(path, page, append=True) for page in values.transpose(2, 0, 1)]


def pnm(values):
    header = b"P%d\n# a comment\n24 20\n4095\n" % (3 + values.ndim)
    return "ppm", lambda path: Path(path).write_bytes(header + values.astype(">u2").tobytes())


def png(values):
    order = [2, 1, 0, 3][: values.shape[-1]]
    return "png", lambda path: cv2.imwrite(path, values if values.ndim == 2 else values[..., order])


def npy(values):
    return "npy", lambda path: np.save(path, values)


def dicom(path):
    file = pydicom.Dataset()
    file.SOPClassUID, file.SOPInstanceUID = pydicom.uid.CTImageStorage, pydicom.uid.generate_uid()
    file.set_pixel_data(GREY, "MONOCHROME2", 12)
    file.save_as(path, enforce_file_format=True)


def read_dicom(file):
    return pydicom.dcmread(file).pixel_array


def make(file, size=SIZE, augment=None, count=2, **options):
    """Training and validation on copies of one file, which by default is left as it is."""
    suffix, write = file
    for name in "ab"[:count]:
        Path("data", name).mkdir(parents=True, exist_ok=True)
        if not (path := Path("data", name, f"0.{suffix}")).exists():
            write(str(path))
    options = {"normalize": False, "num_workers": 0, "batch_size": 2, "on_error": "raise"} | options
    augment = d.Augment(**WHOLE | (augment or {}))
    return d.ClassificationDataModule({"train": "data", "val": "data"}, image_size=size, augment=augment, **options)


def first(dm, split="val"):
    return next(iter(getattr(dm, f"{split}_dataloader")())).inputs[0].permute(1, 2, 0).numpy()


FILES = {
    "grey png": (png(GREY), 1, GREY[..., None]),
    "grey as rgb": (png(GREY), 3, BANDS[..., [0, 0, 0]]),
    "colour png": (png(RGB), 3, RGB),
    "colour as grey": (png(RGB), 1, np.rint(RGB @ [[0.299], [0.587], [0.114]])),
    "rgba png": (png(BANDS[..., :4]), "all", BANDS[..., :4]),
    "lzw tiff": (tiff(GREY, compression="lzw"), 1, GREY[..., None]),
    "big-endian tiff": (tiff(GREY, byteorder=">"), 1, GREY[..., None]),
    "colour tiff": (tiff(RGB, photometric="rgb"), 3, RGB),
    "interleaved": (tiff(BANDS, photometric="minisblack", planarconfig="contig", compression="lzw"), "all", BANDS),
    "planar": (tiff(BANDS.transpose(2, 0, 1), photometric="minisblack", planarconfig="separate"), "all", BANDS),
    "pages": (tiff(BANDS.transpose(2, 0, 1), metadata=None), "all", BANDS),
    "appended pages": (page_by_page(BANDS), "all", BANDS),
    "white is zero": (tiff(BANDS.transpose(2, 0, 1).astype(np.int16), photometric="miniswhite"), "all", BANDS),
    "big-endian bigtiff": (tiff(GREY, byteorder=">", bigtiff=True), 1, GREY[..., None]),
    "pgm": (pnm(GREY), 1, GREY[..., None]),
    "ppm": (pnm(RGB), 3, RGB),
    "array as tiff": (tiff(BANDS), "all", BANDS),
    "some bands": (tiff(BANDS.transpose(2, 0, 1)), [12, 0], BANDS[..., [12, 0]]),
    "turned": (tiff(np.rot90(RGB), photometric="rgb", extratags=[(274, "H", 1, 6)]), 3, RGB),
    "float tiff": (tiff(GREY.astype(np.float32)), 1, GREY[..., None]),
    "signed tiff": (tiff(GREY.astype(np.int16) - 9), 1, GREY[..., None].clip(9) - 9),
    "bands last": (npy(BANDS.astype(">f8")), "all", BANDS),
    "bands first": (npy(BANDS.transpose(2, 0, 1)), "all", BANDS),
    "dicom": (("dcm", dicom), 1, GREY[..., None]),
}


@pytest.mark.parametrize("name", FILES)
def test_every_value_arrives_also_through_the_cache(name, monkeypatch):
    file, channels, expected = FILES[name]
    pixels = d.Pixels(channels=channels, range=TWELVE, reader=read_dicom if name == "dicom" else None)
    dm = make(file, pixels=pixels)
    np.testing.assert_allclose(first(dm) * 4095, expected, atol=1.01 if name == "colour as grey" else 0.01)
    assert dm.num_channels == expected.shape[2]
    found, dm.cache, dm.cache_dir = first(dm), "raw", "cache"
    assert np.array_equal(first(dm), found)
    monkeypatch.delattr(d.Pixels, "open")
    assert np.array_equal(first(dm), found)
    assert visible(dm.planner.make_pipeline("val", training=False), torch.tensor(found).permute(2, 0, 1)).std() > 30


DRAWING = np.dstack([np.zeros((*SIZE, 3), np.uint8), (GREY >> 4).astype(np.uint8)])


@pytest.mark.parametrize(
    ("file", "pixels", "cause"),
    [
        (png(GREY), None, "dark or flat.*range="),
        (png(GREY + 30_000), None, "dark or flat.*range="),
        (png(RGB), None, "dark or flat.*range="),
        (tiff(RGB, photometric="rgb"), None, "dark or flat.*range="),
        (png(GREY), d.Pixels(channels=1), "dark or flat.*range="),
        (tiff(DRAWING, photometric="rgb", extrasamples=[0]), None, "further bands.*channels='all'"),
        (tiff(DRAWING.transpose(2, 0, 1), photometric="minisblack"), None, "further bands.*channels='all'"),
        (tiff(DRAWING, photometric="rgb", extrasamples=[2]), None, "further bands.*`background`"),
        (page_by_page(DRAWING), None, "further bands or pages"),
    ],
    ids=range(9),
)
def test_a_loss_is_refused_if_typical_and_else_named_once(file, pixels, cause):
    options = {"pixels": pixels, "cache": "raw", "cache_dir": "cache", "batch_size": 1}
    for _ in range(2):  # the second time from the cache
        with pytest.raises(d.DataError, match=f"(?s)data/a/0.*{cause}.*2 of the 2"):
            first(make(file, **options))
    with pytest.raises(d.DataError, match=cause):
        make(file, **options).eval_transform()(f"data/a/0.{file[0]}")
    for number in range(5):
        kit.save(f"data/b/{number}.jpg")
    with pytest.warns(d.DataWarning, match=f"(?s){cause}.*data/a/0") as caught:
        assert len(list(make(file, **options).val_dataloader())) == 7
    assert len([each for each in caught if each.category is d.DataWarning]) == 1


def test_a_stream_of_dark_scans_is_refused():
    class Scans(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ((Image.fromarray(GREY), 0) for _ in range(8))

    with pytest.raises(d.DataError, match="dark or flat"):
        first(d.ClassificationDataModule({"val": Scans()}, classes=["a"], num_workers=0))


@pytest.mark.parametrize("pixels", [None, d.Pixels(channels=1)])
@pytest.mark.parametrize(("inks", "ground"), [((0, 0), 255), ((255, 255), 0), ((0, 255), 128), ((128, 128), 255)])
def test_a_drawing_gets_a_ground_on_which_it_shows(inks, ground, pixels):
    drawing, expected = np.zeros((*SIZE, 4), np.uint8), np.full(SIZE, ground)
    for row, ink in zip((4, 12), inks):
        drawing[row, 3:20], expected[row, 3:20] = (ink, ink, ink, 255), ink
    found = first(make(png(drawing), pixels=pixels))[..., 0] * (255 if pixels else 1)
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_an_alpha_that_hides_everything_is_unused():
    photo = kit.picture(0, *SIZE)
    assert np.array_equal(first(make(png(np.dstack([photo, np.zeros(SIZE, np.uint8)])))), photo)


@pytest.mark.parametrize(("kind", "none"), [("f4", -3.40282e38), ("i2", -9999), ("u2", 65535), ("u2", 0)])
def test_no_data_is_left_out(kind, none):
    gaps = GREY < 1000
    file = tiff(np.where(gaps, none, GREY.astype(float)).astype(kind), extratags=[(42113, "s", 0, str(none))])
    low, high = GREY[~gaps].min(), GREY.max()
    for _ in range(2):  # the second time from the cache
        dm = make(file, pixels=d.Pixels(channels=1, range="image"), cache="raw", cache_dir="cache")
        np.testing.assert_allclose(first(dm)[..., 0], np.where(gaps, 0, (GREY - 1.0 * low) / (high - low)), atol=1e-5)
    if kind == "u2":
        dm.pixels = d.Pixels(channels=1)
        with pytest.warns(d.DataWarning, match="dark"):
            assert dm.mean_std()[0][0] * 65535 == pytest.approx(GREY[~gaps].mean(), abs=0.1)
        with pytest.raises(d.DataError, match="dark"):
            first(make(file))


@pytest.mark.filterwarnings("ignore:An image has 16 bits")
def test_white_at_zero_and_orientation_are_applied():
    file = tiff(GREY << 4, photometric="miniswhite")
    assert np.array_equal(first(make(file))[..., 0], 255 - (GREY >> 4))
    found = first(make(file, pixels=d.Pixels(channels=1, range=(0, 65520))))
    np.testing.assert_allclose(found[..., 0] * 4095, 4095 - GREY, atol=0.01)
    exif, plain = Image.Exif(), cv2.imencode(".png", np.rot90(RGB[..., ::-1]))[1].tobytes()
    exif[0x0112] = 6
    chunk = b"eXIf" + exif.tobytes()[6:]
    turned = plain[:33] + (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) + plain[33:]
    media = d.Pixels(channels="all").open(turned)
    assert np.array_equal(next(media.frames([0], media.whole)), RGB)


@pytest.mark.parametrize(
    ("file", "options", "cause"),
    [
        (tiff(BANDS), {}, "13 bands.*channels='all'"),
        (npy(BANDS), {}, "holds no images.*npy.*Pixels"),
        (npy(BANDS), {"pixels": d.Pixels(range=TWELVE)}, "13 bands.*channels='all'"),
        (npy(BANDS), {"pixels": d.Pixels(channels=[13])}, "13 bands, counted from 0"),
        (npy(GREY / 2), {"pixels": d.Pixels(channels=1)}, "0.npy has float64 values.*range="),
        (npy(np.zeros((20, 24, 28))), {"pixels": d.Pixels(channels="all")}, "first or last"),
        (npy(np.array([{}])), {"pixels": d.Pixels(channels=1)}, "allow_pickle"),
        (tiff(np.zeros((2, 5, 20, 24))), {"pixels": d.Pixels(channels="all")}, "stack.*reader"),
        (("dcm", lambda path: Path(path).touch()), {"pixels": d.Pixels(reader=read_dicom)}, "InvalidDicomError"),
        (("dcm", dicom), {"pixels": d.Pixels(reader=pydicom.dcmread)}, "returned FileDataset"),
        (("dcm", dicom), {"pixels": d.Pixels(reader=lambda path: open(path))}, "an open file, not a path"),  # noqa: SIM115
        (("dcm", dicom), {"pixels": d.Pixels(suffixes=["dcm"])}, "DICOM.*reader="),
        (tiff(GREY.astype(np.int8)), {}, "int8 pixels.*range="),
        (tiff(GREY / 2), {}, "float64 pixels.*range="),
        (png(GREY), {"classes": 2}, r"classes=range\(2\)"),
        (png(GREY), {"pixels": d.Pixels(channels=1), "cache": "compact"}, "cache='raw'"),
        *(
            (npy(BANDS), {"pixels": d.Pixels(channels="all", range=TWELVE), "augment": {name: value}}, name)
            for name, value in (
                ("color_jitter", 0.4),
                ("grayscale_prob", 0.1),
                ("auto_augment", "v0"),
                ("mean", (0, 1)),
            )
        ),
    ],
    ids=range(20),
)
def test_what_cannot_be_read_one_way_is_refused(file, options, cause):
    with pytest.raises(d.DataModulesError, match=cause):
        first(make(file, **options), "train")


def test_a_file_with_other_bands_is_bad():
    dm = make(npy(BANDS), pixels=d.Pixels(channels="all", range=TWELVE), on_error="skip")
    np.save("data/b/0.npy", RGB)
    with pytest.warns(d.DataWarning, match="b/0.npy: it has 3 bands, where the first file has 13"):
        assert kit.inputs(dm.val_dataloader()).shape == (1, 13, *SIZE)


@pytest.mark.parametrize("channels", [3, 1])
def test_a_background_shows_through(channels):
    found = first(make(png(DRAWING), pixels=d.Pixels(channels=channels, background="white")))
    np.testing.assert_allclose(found[..., 0] * (255 if channels == 1 else 1), 255 - DRAWING[..., 3], atol=1e-3)


def test_ranges_gaps_and_statistics_against_numpy():
    values = RNG.normal([0, 500], [1, 20], (*SIZE, 2)).astype(np.float32)
    values[3:6, 4:9, 0] = np.nan
    low, high = np.array([[-2, 450], [2, 550]])
    dm = make(npy(values), pixels=d.Pixels(channels="all", range=[(-2, 2), (450, 550)]), normalize=True)
    scaled = ((values - low) / (high - low)).clip(0, 1)
    mean, std = dm.augment.mean, dm.augment.std = dm.mean_std()
    np.testing.assert_allclose([mean, std], [np.nanmean(scaled, (0, 1)), np.nanstd(scaled, (0, 1))], rtol=1e-5)
    np.testing.assert_allclose(first(dm), (np.nan_to_num(scaled) - mean) / std, atol=1e-5)
    dm = make(npy(values), pixels=d.Pixels(channels=[0], range="image"))
    own = (values[..., :1] - np.nanmin(values[..., 0])) / np.ptp(values[..., 0][np.isfinite(values[..., 0])])
    np.testing.assert_allclose(first(dm), np.nan_to_num(own), atol=1e-6)


def test_statistics_of_photos_equal_numpys(images, videos):
    dm = d.ClassificationDataModule(images)
    values = np.concatenate([np.array(Image.open(path)).reshape(-1, 3) / 255 for path in dm.paths("train")])
    np.testing.assert_allclose(dm.mean_std(), [values.mean(0), values.std(0)], atol=1e-3)
    assert np.shape(d.VideoDataModule(videos).mean_std(3)) == (2, 3)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos"])
def test_resizing_keeps_depth_and_equals_pillows(interpolation):
    dm = make(npy(BANDS), (9, 31), {"interpolation": interpolation}, pixels=d.Pixels(channels="all", range=TWELVE))
    how = Image.Resampling[interpolation.upper()]
    expected = [Image.fromarray(band).resize((31, 9), how) for band in BANDS.astype(np.float32).transpose(2, 0, 1)]
    np.testing.assert_allclose(first(dm) * 4095, np.dstack(expected).clip(0, 4095), atol=0.05)


def test_float_operations_agree_with_the_8_bit_ones():
    clip = kit.picture(0)[None]
    ops = [("blur", 1.3), ("hue", 51 / 255), ("cutout", d.decoding.media.Box(2, 3, 9, 9), 127)]
    for name, (low, high) in policies.FIXMATCH.items():
        value = low if name == "posterize" else 0.3 * low + 0.7 * high
        if name != "identity":
            ops.append(policies.translate(getattr(policies.timm, name), (value,), (48, 64), "bicubic", (1, 2, 3)))
    for op in ops:
        exact, rounded = kernels.apply(clip.astype(np.float32), [op]), kernels.apply(clip, [op])
        assert exact.dtype == np.float32 and np.abs(exact - rounded).mean() < (6 if op[0] == "equalize" else 0.8), op


@pytest.mark.parametrize("policy", [None, "rand-m9-n3", "augmix-m5", "3a", "fixmatch"])
def test_augmentation_keeps_depth(policy):
    faint = 2048 + (GREY >> 8)  # all within one 8-bit level
    augment = {"crop": "resized", "hflip": 0.5, "quarter_turns": True, "rotate": 20, "blur_prob": 0.3}
    augment |= {"color_jitter": (0.4, 0.4, 0), "auto_augment": policy}
    loader = make(png(faint), 16, augment, pixels=d.Pixels(channels=1, range=TWELVE)).train_dataloader()
    levels = [len(image.unique()) for _ in range(8) for image in kit.inputs(loader)]
    assert np.median(levels) > 30


def test_erasing_and_mixing_are_the_same_when_left_to_a_device():
    for normalize in (True, False):
        options = {"pixels": d.Pixels(channels="all", range=TWELVE), "mixup": d.Mixup(), "normalize": normalize}
        dm = make(npy(BANDS), 16, {"crop": "resized", "erase_prob": 1, "erase_count": 2}, **options)
        pipeline, work = (
            dm.planner.make_pipeline("train", training=True),
            next(dm.planner.make_course().feed().works(0, 0)),
        )
        deferred = pipeline.changed()
        vars(deferred.image.stacker)["_defers"] = True
        torch.testing.assert_close(deferred.batch(deferred(work)).inputs, pipeline.load(work).inputs, atol=1e-5, rtol=0)


def test_own_transforms_and_steps_get_floats():
    albumentations = pytest.importorskip("albumentations")
    pixels = d.Pixels(channels="all", range=TWELVE)
    for transform in (v2.RandomVerticalFlip(1), albumentations.Compose([albumentations.VerticalFlip(p=1)])):
        dm = make(npy(BANDS), pixels=pixels)
        dm.add_transform(transform, position="decoded")
        np.testing.assert_allclose(first(dm) * 4095, BANDS[::-1], atol=0.01)
        np.testing.assert_allclose(
            first(make(npy(BANDS), pixels=pixels, transform=transform)) * 4095, BANDS[::-1], atol=0.01
        )


def test_arrays_in_memory_are_pixels_too():
    options = {"image_size": SIZE, "augment": d.Augment(**WHOLE), "normalize": False, "num_workers": 0}
    dm = d.ClassificationDataModule(
        {"val": (BANDS[None], [0])}, pixels=d.Pixels(channels="all", range=TWELVE), **options
    )
    np.testing.assert_allclose(first(dm) * 4095, BANDS, atol=0.01)
    with pytest.raises(d.DataError, match=r"channels='all'.*background"):
        first(d.ClassificationDataModule({"val": (DRAWING[None], [0])}, batch_size=1, **options))
    for images, pixels in ((DRAWING[None], d.Pixels(background="white")), ([Image.fromarray(DRAWING)], None)):
        found = first(d.ClassificationDataModule({"val": (images, [0])}, pixels=pixels, **options))
        assert np.array_equal(found[..., 0], 255 - DRAWING[..., 3])


@pytest.mark.parametrize("listing", [None, "file,label\n{0},a\n{1},b", "{0} 0\n{1} 1", "id;label\n{2};a\n{3};b"])
@pytest.mark.parametrize(("end", "suffixes"), [(".DCM", None), (".scan", ["scan"]), (".40.7", [""])])
def test_a_readers_files_are_found(listing, end, suffixes):
    paths = [f"a/first{end}", f"b/second{end}"]
    for path in paths:
        Path("data", path).parent.mkdir(parents=True)
        dicom(Path("data", path))
    Path("data/README").touch()
    Path("list.csv").write_text(
        (listing or "").format(*paths, *(path.removesuffix(end * (suffixes != [""])) for path in paths))
    )
    pixels = d.Pixels(channels=1, range="image", reader=read_dicom, suffixes=suffixes)
    where = {"data": "list.csv", "root": "data"} if listing else {"data": "data"}
    dm = d.ClassificationDataModule(**where, pixels=pixels, image_size=8, batch_size=2, num_workers=0, on_error="raise")
    assert dm.num_classes == 2 and kit.inputs(dm.train_dataloader()).shape == (2, 1, 8, 8)


def test_a_changed_reader_is_not_served_from_the_cache():
    def scaled(file, by):
        return np.load(file) // by

    readers = [functools.partial(scaled, by=2), functools.partial(scaled, by=4), lambda file: np.load(file) // 8]
    for reader, by in zip(readers, (2, 4, 8)):
        dm = make(npy(GREY), pixels=d.Pixels(channels=1, range=TWELVE, reader=reader), cache="raw", cache_dir="cache")
        np.testing.assert_allclose(first(dm)[..., 0] * 4095, GREY // by, atol=0.01)
    assert fingerprint(readers[0]) == fingerprint(functools.partial(scaled, by=2))


def test_public_pngs_against_opencv(real):
    paths = list((real / "formats/pngsuite").glob("basn*.png"))
    for path in paths:
        expected = np.atleast_3d(cv2.imread(str(path), cv2.IMREAD_UNCHANGED))
        media = d.Pixels(channels="all").open(path.read_bytes())
        (found,) = media.frames([0], media.whole)
        order = {1: [0], 2: [0, 3], 3: [2, 1, 0], 4: [2, 1, 0, 3]}[found.shape[2]]
        assert found.dtype == expected.dtype and np.array_equal(found, expected[..., order]), path
    assert len(paths) > 10


@pytest.mark.parametrize("options", [{"planarconfig": "separate"}, {"byteorder": ">", "bigtiff": True}])
def test_layouts_that_pillow_misreads_keep_their_top_bits(options):
    stored = RGB.transpose(2, 0, 1) if "planarconfig" in options else RGB
    with pytest.warns(d.DataWarning, match="16 bits"):
        assert np.array_equal(first(make(tiff(stored << 4, photometric="rgb", **options))), RGB >> 4)


def test_what_a_reader_masks_is_missing():
    filled = np.where(GREY < 1000, 1e36, GREY)
    pixels = d.Pixels(reader=lambda file: np.ma.masked_equal(np.load(file), 1e36), channels=1, range=TWELVE)
    dm = make(npy(filled), pixels=pixels)
    np.testing.assert_allclose(first(dm)[..., 0] * 4095, np.where(GREY < 1000, 0, GREY), atol=0.01)
    assert dm.mean_std()[0][0] * 4095 == pytest.approx(GREY[GREY >= 1000].mean(), abs=0.1)


@pytest.mark.parametrize("kind", [npy, tiff])
def test_masks_may_be_saved_as_numpy_has_them(kind):
    mask = (GREY > 2000).astype(np.int64)
    for folder, (suffix, write) in (("images", npy(BANDS)), ("masks", kind(mask))):
        Path("data", folder).mkdir(parents=True)
        write(f"data/{folder}/0.{suffix}")
    options = {"pixels": d.Pixels(channels="all", range=TWELVE), "augment": d.Augment(**WHOLE), "image_size": SIZE}
    dm = d.SegmentationDataModule("data", batch_size=1, num_workers=0, classes=["land", "sea"], **options)
    assert np.array_equal(next(iter(dm.train_dataloader())).targets[0], mask)


def test_a_transform_that_leaves_floats_on_another_scale_is_named():
    albumentations = pytest.importorskip("albumentations")

    def run(transform, normalize=True):
        pixels = d.Pixels(channels=1, range=TWELVE)
        return first(make(png(GREY), pixels=pixels, transform=transform, normalize=normalize))

    with pytest.warns(d.DataWarning, match="`mean` and `std` are not applied"):
        run(v2.CenterCrop(8))
    with pytest.raises(d.SettingError, match="max_pixel_value=1"):
        run(albumentations.Compose([albumentations.Normalize(0.5, 0.2)]))
    assert run(v2.CenterCrop(8), normalize=False).min() >= 0
    assert run(albumentations.Compose([albumentations.Normalize(0.5, 0.2, max_pixel_value=1)])).min() < -2


def test_a_preset_on_grey_pixels_names_its_way_out():
    dm = make(png(GREY), pixels=d.Pixels(channels=1, range=TWELVE))
    dm.augment, dm.views = None, "dino"
    with pytest.raises(d.SettingError, match=r"One of `views`.*Augment\.preset"):
        next(iter(dm.train_dataloader()))
    dm.views = d.Augment.preset("dino", 16)
    for view in dm.views:
        view.color_jitter, view.grayscale_prob = (0.4, 0.4, 0), 0
    assert [view.shape[1] for view in next(iter(dm.train_dataloader())).inputs] == [1] * 10
