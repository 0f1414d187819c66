"""Files that are not samples, samples that cannot be read, and splits in the names of files and folders."""

import json
import sys

import numpy as np
import pytest
from PIL import Image

import datamodules as d
import kit
from miniature import IN_FOLDERS, C, V, column, labels, shard, sizes, touch, values


def paths(dm):
    return [path for path, _ in kit.listed(dm, "train")]


@pytest.mark.parametrize(
    "pattern",
    ["{0}/{1}_mask.png", "{0}/{1}.depth.png", "{0}/thumb_{1}.jpg", "{0}/thumbs/{1}.jpg", "segmentations/{0}/{1}.png"],
)
def test_masks_and_thumbnails_are_no_samples(pattern):
    others = [pattern.format(*path.removesuffix(".jpg").split("/")) for path in IN_FOLDERS]
    touch(IN_FOLDERS, others)
    assert paths(C(".")) == IN_FOLDERS and "6 masks, depth maps" in C(".", batch_size=2).summary()
    assert len(C(".").manifest.rules["splits"]["train"][0]["ignore"]) == 1
    assert paths(C(".", exclude=others)) == IN_FOLDERS and len(paths(C(".", layout="folders"))) == 12


@pytest.mark.parametrize("folder", ["annotations/trimaps", "TR-Mask"])
def test_photos_and_their_masks_are_not_two_classes(folder):
    for number in range(3):
        kit.save(f"images/{number}.jpg")
        kit.save(f"{folder}/{number}.png", np.ones((48, 64), np.uint8))
    with pytest.raises(d.DataError, match=f"{folder}/0.png"):
        sizes(C("."))


def test_pixels_tell_a_mask_from_a_photo_of_the_same_name():
    for path in IN_FOLDERS:
        kit.save(path)
        kit.save(path.replace(".jpg", ".png"), np.ones((48, 64), np.uint8) if "cat" in path else None)
    assert C(".").class_counts == [3, 6]


def test_one_grey_twin_among_many_photos_is_a_sample():
    for path in IN_FOLDERS:
        kit.save(path)
    kit.save("cat/cat0.png", kit.picture(0)[..., 0])
    assert C(".").class_counts == [4, 3]


def test_a_class_may_be_called_mask():
    for name in ("mask", "no_mask"):
        for number in range(3):
            kit.save(f"{name}/{number}.jpg")
    assert C(".").class_counts == [3, 3]


def test_other_versions_of_each_photo_are_one_group():
    touch(IN_FOLDERS, [path.replace(".", "-150x150.") for path in IN_FOLDERS])
    groups = column(C("."), "group")
    assert groups[::2] == groups[1::2] and len(set(groups)) == 6


def test_a_depth_map_in_a_shard():
    name = shard("s.tar", {f"{n}.{kind}": str(n) for n in range(3) for kind in ("jpg", "depth.png", "cls")})
    assert labels(C(name)) == ["0", "1", "2"]


def test_a_shards_records_are_a_table():
    members = {f"{n}.json": json.dumps({"label": "ab"[n], "meta": {"age": n + 0.5}, "w": 2}) for n in range(2)}
    name = shard("s.tar", members | {"0.jpg": "", "1.jpg": ""})
    dm = C(name, extras=["meta.age"])
    assert labels(dm) == ["a", "b"] and column(dm, "meta.age") == [0.5, 1.5]
    assert values(C(name, columns={"label": ["meta.age", "w"]})).tolist() == [[0.5, 2], [1.5, 2]]


@pytest.mark.parametrize("data", ["shards", "shards/*.tar", "shards/{train-0,train-1,val-0}.tar"])
def test_splits_in_the_names_of_shards(data):
    for name in ("train-0", "train-1", "val-0"):
        shard(f"shards/{name}.tar", {f"{name}-{n}.{kind}": str(n) for n in range(3) for kind in ("jpg", "cls")})
    assert sizes(C(data)) == {"train": 6, "val": 3}
    assert kit.listed(C(data), "val")[1] == ("shards/val-0.tar/val-0-1.jpg", "1")


@pytest.mark.parametrize("pattern", ["seg_{0}/seg_{0}/{1}", "images/{0}/{1}", "{0}_set/{1}", "{1}/{0}"])
def test_splits_in_the_names_of_folders(pattern):
    touch(f"{pattern.format(split, name)}/1.jpg" for split in ("train", "test") for name in ("cat", "dog"))
    assert labels(C(".")) == labels(C("."), "test") == ["cat", "dog"]


def test_folders_that_may_be_whole_datasets():
    touch(
        f"{domain}/{split}/{path}" for domain in ("art", "photo") for split in ("train", "test") for path in IN_FOLDERS
    )
    with pytest.raises(d.DataError, match="split folders inside art, photo"):
        sizes(C("."))


def test_two_levels_that_may_be_the_classes():
    touch(f"{domain}/{path}" for domain in ("art", "photo") for path in IN_FOLDERS)
    with pytest.raises(d.DataError, match="top folders art, photo, or the folders cat, dog"):
        sizes(C("."))
    assert C(".", classes=["dog", "cat"]).class_counts == [6, 6]
    assert C(".", layout="folders").classes == ["art", "photo"] and C(["art", "photo"]).classes == ["cat", "dog"]


@pytest.mark.parametrize(
    ("task", "files", "message"),
    [
        (C, [*IN_FOLDERS, "cat/a.CR2", "cat/b.cr2"], r"2 \.cr2 files"),
        (C, [*IN_FOLDERS, "owl/a.mp4"], r"1 \.mp4 file"),
        (C, [*IN_FOLDERS, "owl/1", "owl/2"], "2 files without an extension"),
        (V, ["run/a.mp4", "sit/a.mp4", "jump/a.xyz"], r"1 \.xyz file"),
    ],
)
def test_samples_in_another_format_are_refused(task, files, message):
    touch(files, ["README.md", "docs/paper.pdf"])
    with pytest.raises(d.DataError, match=message):
        sizes(task("."))


def test_twins_and_strays_in_another_format_are_only_counted():
    touch(IN_FOLDERS, ["cat/cat0.CR2", "cat/cat1.CR2", "cat/a.mp4", "docs/paper.pdf"])
    assert paths(C(".")) == IN_FOLDERS and "2 .cr2 files" in C(".", batch_size=2).summary()


def test_heic_is_read_upright():
    heif = pytest.importorskip("pillow_heif")
    pixels, turned = kit.picture(0, 64, 64), Image.Exif()
    turned[274] = 6
    touch(["owl/1.HEIC"])
    heif.from_pillow(Image.fromarray(np.rot90(pixels))).save("owl/1.HEIC", quality=95, exif=turned.tobytes())
    dm = C({"val": "."}, image_size=64, augment=d.Augment(crop_pct=1), normalize=False, num_workers=0)
    found = kit.inputs(dm.val_dataloader())[0].permute(1, 2, 0).numpy()
    assert dm.classes == ["owl"] and np.abs(found - pixels.astype(int)).mean() < 6


def test_heic_without_the_extra_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    touch(IN_FOLDERS, ["owl/1.heic"])
    with pytest.raises(d.DataError, match=r"owl/1\.heic.*datamodules\[heic\]"):
        sizes(C("."))
    assert C(".", exclude=["owl"]).classes == ["cat", "dog"]
