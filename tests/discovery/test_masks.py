"""Which mask goes with which image."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch

import datamodules as d
import kit


def write(pairs):
    """Each mask is filled with its own position, which shows in the targets."""
    for number, (image, mask) in enumerate(pairs.items()):
        kit.save(image, kit.picture(number, 8, 8))
        if mask:
            kit.save(mask, np.full((8, 8), number, np.uint8))


def make(data, **options):
    return d.SegmentationDataModule(data, image_size=8, num_workers=0, **options)


def found(dm):
    """For each image, its split and the first value of its mask."""
    return {
        os.path.relpath(dm.paths(split)[index]): (split, int(mask[0, 0]))
        for split in dm.read_catalog().splits()
        for batch in dm.evaluation_loader(split)
        for index, mask in zip(batch.indices, batch.targets)
    }


@pytest.mark.parametrize(
    ("image", "mask", "call"),
    [
        ("d/images/{s}/{n}.jpg", "d/masks/{s}/{n}.png", {}),
        ("d/{s}/images/{n}.jpg", "d/{s}/Labels/{n}.png", {}),
        ("d/img_dir/{s}/{n}.jpg", "d/ann_dir/{s}/{n}.png", {}),
        ("d/{s}/{n}.png", "d/{s}annot/{n}.png", {}),
        ("d/{s}/{n}.png", "d/{s}_labels/{n}_L.png", {}),
        ("d/{s}/{n}_sat.jpg", "d/{s}/{n}_mask.png", {}),
        ("d/{s}/{n}.jpg", "d/{s}/{n}.png", {}),
        ("d/{s}/images/image_{n}.jpg", "d/{s}/masks/mask_{n}.png", {}),
        ("d/{s}/JPEGImages/walk{n}/0.jpg", "d/{s}/Annotations/walk{n}/0.png", {}),
        ("d/{s}/{n}.JPG", "elsewhere/{s}/{n}.png", {"masks": "elsewhere"}),
        ("d/{s}/{n}.jpg", "d/drawn/{s}/{n}_v2.png", {"masks": "d/drawn"}),
        ("d/{s}/{n}.jpg", "{s}-drawn/{n}.png", {"masks": {"train": "train-drawn", "val": "val-drawn"}}),
    ],
)
def test_folders(image, mask, call):
    places = [{"s": split, "n": number} for split in ("train", "val") for number in (1, 2, 10)]
    write({image.format(**at): mask.format(**at) for at in places})
    assert found(make("d", **call)) == {image.format(**at): (at["s"], value) for value, at in enumerate(places)}


@pytest.mark.parametrize(
    ("text", "call"),
    [
        ("image,mask\na/2.jpg,b/x.png\na/1.jpg,b/y.png", {}),
        ("Mask Path;Image Path\nb\\x.png;a\\2.jpg\nb\\y.png;a\\1.jpg", {}),
        ("a/2.jpg b/x.png\na/1.jpg b/y.png", {}),
        ("file,drawn\na/2.jpg,b/x.png\na/1.jpg,b/y.png", {"columns": {"mask": "drawn"}}),
    ],
)
def test_a_mask_column(text, call):
    write({"a/1.jpg": "b/y.png", "a/2.jpg": "b/x.png"})
    Path("list.csv").write_text(text)
    assert found(make("list.csv", **call)) == {"a/1.jpg": ("train", 0), "a/2.jpg": ("train", 1)}


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ({"d/images/1.jpg": None}, "Found no masks for images such as .*1.jpg"),
        ({"d/images/1.jpg": "d/masks/1.png", "x/1.jpg": "d/labels/1.png"}, "could be labels/1.png, masks/1.png"),
        ({"d/images/a/1.jpg": "d/masks/1.png", "d/images/b/1.jpg": None}, "could be the mask of .*a/1.jpg or of"),
        ({"d/train/1.jpg": "d/masks/train/1.png", "d/val/1.jpg": None}, "no mask of their name.*val/1.jpg"),
        ({"d/train/1.jpg": "d/masks/train/1.png", "d/test/2.jpg": "d/masks/test/3.png"}, "no mask .*test/2.jpg"),
    ],
)
def test_doubt_is_refused(pairs, message):
    write(pairs)
    with pytest.raises(d.DataError, match=message):
        make("d").summary()


def row(dm, split="val"):
    return next(iter(dm.evaluation_loader(split))).targets[0, 0].tolist()


def stripes(path, values):
    kit.save(path, np.tile(np.array(values, np.uint8), (8, 1, 1) if np.ndim(values) == 2 else (8, 1)))


def test_pascal_voc():
    top = Path("VOCdevkit/VOC2012")
    for name in ("2007_000032", "2007_000033", "2007_000099"):
        kit.save(top / f"JPEGImages/{name}.jpg", kit.picture(0, 8, 8))
    for name in ("2007_000032", "2007_000033"):
        stripes(top / f"SegmentationClass/{name}.png", [0, 1, 15, 20, 255, 0, 0, 0])
        stripes(top / f"SegmentationObject/{name}.png", [1] * 8)
        stripes(top / f"SegmentationClassAug/{name}.png", [2] * 8)
    (top / "ImageSets/Segmentation").mkdir(parents=True)
    for name, text in (
        ("train", "2007_000032\n"),
        ("val", "2007_000033\r\n"),
        ("trainval", "2007_000032\n2007_000033"),
    ):
        (top / f"ImageSets/Segmentation/{name}.txt").write_text(text)
    dm = make("VOCdevkit", ignore_index=-100)
    assert [Path(path).stem for split in ("train", "val") for path in dm.paths(split)] == ["2007_000032", "2007_000033"]
    assert row(dm) == [0, 1, 15, 20, -100, 0, 0, 0] and dm.num_classes == 21 and dm.classes[15] == "person"
    assert row(make(top, masks=top / "SegmentationClassAug")) == [2] * 8


def test_a_labelling_tools_export_in_the_voc_layout():
    kit.save("d/JPEGImages/a.jpg", kit.picture(0, 8, 8))
    stripes("d/SegmentationClass/a.png", [(0, 0, 0), (250, 50, 83)] * 4)
    Path("d/labelmap.txt").write_text("# label:color_rgb:parts:actions\nbackground:0,0,0::\nleaf:250,50,83::\n")
    dm = make("d")
    assert dm.classes == ["background", "leaf"] and row(dm, "train") == [0, 1] * 4


def test_ade20k():
    for folder, name in (("training", "ADE_train_00000001"), ("validation", "ADE_val_00000001")):
        kit.save(f"d/images/{folder}/{name}.jpg", kit.picture(0, 8, 8))
        stripes(f"d/annotations/{folder}/{name}.png", [0, 1, 3, 13, 150, 1, 1, 1])
    dm = make("d")
    assert row(dm) == [255, 0, 2, 12, 149, 0, 0, 0] and len(set(dm.classes)) == 150
    assert [dm.classes[at] for at in (0, 2, 12, 99, 149)] == ["wall", "sky", "person", "buffet", "flag"]


def test_cityscapes_is_mapped_as_torchvision_lists_it():
    from torchvision.datasets import Cityscapes

    for split in ("train", "val", "test"):
        name = f"{split}/bonn/bonn_000000_000019"
        kit.save(f"d/leftImg8bit/{name}_leftImg8bit.png", kit.picture(0, 8, 34))
        stripes(f"d/gtFine/{name}_gtFine_labelIds.png", range(34))
        stripes(f"d/gtFine/{name}_gtFine_instanceIds.png", [9] * 34)
        stripes(f"d/gtFine/{name}_gtFine_color.png", [(9, 8, 7)] * 34)
    dm = make("d", augment=d.Augment(crop_mode="own"))
    assert row(dm) == [each.train_id for each in Cityscapes.classes[:34]]
    assert dm.classes == [each.name for each in Cityscapes.classes if 0 <= each.train_id < 19]
    assert dm.read_catalog().splits() == ["train", "val", "predict"]
    assert torch.equal(next(iter(dm.predict_dataloader())).targets, torch.full((1, 8, 34), 255))
