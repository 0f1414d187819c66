"""Boxes and instance masks, against what is painted in the images and against pycocotools."""

import json
import os
import pickle
import random
import warnings
from pathlib import Path

import cv2
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from PIL import Image
from pycocotools import mask as coco
from torchvision.transforms import v2

import cases
import datamodules as d
import kit
from datamodules.loading import block
from painted import NAMES, PAINT

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")


def outline(rng, cell):
    """A star-shaped polygon in a (left, top, width, height) cell."""
    angles = (np.arange(7) + rng.uniform(-0.25, 0.25, 7)) * 2 * np.pi / 7
    unit = np.column_stack([np.cos(angles), np.sin(angles)]) * rng.uniform(0.36, 0.45, (7, 1))
    return [((unit + 0.5) * cell[2:] + cell[:2]).round(2).ravel().tolist()]


def as_runs(mask, *, text):
    if text:
        return {"size": list(mask.shape), "counts": coco.encode(np.asfortranarray(mask))["counts"].decode()}
    ends = np.flatnonzero(np.diff(np.r_[0, mask.ravel("F"), 2]))
    return {"size": list(mask.shape), "counts": np.diff(ends, prepend=0).tolist()}


def write(folder, images, names=NAMES, suffix="png"):
    """`images` has each one's pixels and annotations."""
    listed, objects = [], []
    for number, (pixels, own) in enumerate(images):
        kit.save(f"{folder}/{number}.{suffix}", pixels, quality=98, subsampling=0)
        listed.append({"id": number, "file_name": f"{number}.{suffix}", "height": len(pixels), "width": len(pixels[0])})
        objects += [each | {"id": len(objects) + at + 1, "image_id": number} for at, each in enumerate(own)]
    categories = [{"id": at + 1, "name": name} for at, name in enumerate(names)]
    content = {"images": listed, "annotations": objects, "categories": categories}
    Path(folder, "_annotations.coco.json").write_text(json.dumps(content))


def scene(seed, *, shapes=True):
    """One object of each paint, as a polygon and as both kinds of run lengths. Without `shapes` they are rectangles."""
    rng = np.random.default_rng(seed)
    height, width = rng.integers(90, 140, 2).tolist()
    pixels, objects, masks = np.zeros((height, width, 3), np.uint8), [], []
    for label, cell in enumerate(rng.permutation(4)[:3]):
        polygon = outline(rng, np.array([cell % 2, cell // 2, 1, 1]) * (width, height, width, height) / 2)
        runs = coco.merge(coco.frPyObjects(polygon, height, width))
        mask, (x, y, across, down) = coco.decode(runs), coco.toBbox(runs).astype(int).tolist()
        pixels[mask > 0 if shapes else np.s_[y : y + down, x : x + across]] = PAINT[label]
        shape = [polygon, as_runs(mask, text=True), as_runs(mask, text=False)][(seed + label) % 3]
        objects.append(
            {"category_id": label + 1, "bbox": [x, y, across, down]} | ({"segmentation": shape} if shapes else {})
        )
        masks.append(mask > 0)
    return pixels, objects, np.array(masks)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    root = tmp_path_factory.mktemp("scenes")
    for split in ("train", "val"):
        write(
            root / "shapes" / split, [scene(seed)[:2] for seed in range(6)], suffix="png" if split == "val" else "jpg"
        )
        write(root / "boxes" / split, [scene(seed, shapes=False)[:2] for seed in range(6)])
    return root


def make(data, **options):
    return d.DetectionDataModule(data, **{"batch_size": 3, "image_size": (96, 124), "num_workers": 0} | options)


def extent(mask):
    left, top, width, height = cv2.boundingRect(mask.astype(np.uint8))
    return np.array([left, top, left + width, top + height])


def near(mask):
    return cv2.dilate(mask.astype(np.uint8), np.ones((3, 3))) > 0


GEOMETRY = {
    "crop": [None, None, "resized", "rescaled", "padded", "center", "letterbox"],
    "vflip": [0, 0.5],
    "quarter_turns": [False, True],
    "rotate": [0, 0, 10, 180],
    "mosaic": [0, 0, 0.5, 1],
    "auto_augment": [None, None, "rand-m7-n3-p1"],
}


@pytest.mark.parametrize("seed", range(45))
def test_painted_objects_fit_their_boxes_and_masks(scenes, seed):
    rng, known = random.Random(seed), ["boxes", "shapes", "masks"][seed % 3]
    augment = d.Augment(interpolation="bilinear", **{name: rng.choice(values) for name, values in GEOMETRY.items()})
    dm = make(scenes / known.replace("masks", "shapes"), augment=augment, instance_masks=known == "masks", seed=seed)
    with pytest.MonkeyPatch.context() as patch:  # only the policy's geometry, so that the paints stay
        apply = d.augment.kernels.apply
        patch.setattr(d.augment.kernels, "apply", lambda clip, ops: apply(clip, [o for o in ops if o[0] == "affine"]))
        batch = next(iter(dm.train_dataloader()))
    turned = augment.rotate or augment.auto_augment
    tight = known == "masks" or (known == "boxes" and not turned) or (known == "shapes" and augment.rotate)
    for image, target in zip(*batch):
        paints, boxed = image.numpy() > 0.5, np.zeros(image.shape, bool)
        for at, (box, label) in enumerate(zip(target["boxes"].numpy(), target["labels"] - 1)):
            assert 0 <= box[0] < box[2] <= 124 and 0 <= box[1] < box[3] <= 96
            left, top, right, bottom = np.rint(box + (-1, -1, 1, 1)).clip(0).astype(int)
            inside = np.zeros((96, 124), bool)
            inside[top:bottom, left:right] = boxed[label, top:bottom, left:right] = True
            assert (inside & paints[label]).any()
            if tight:
                assert np.abs(extent(inside & paints[label]) - box).max() <= 3
            if known == "masks":
                mask = target["masks"][at].numpy()
                assert np.abs(extent(mask) - box).max() <= 2.5 and (mask & ~near(near(paints[label]))).sum() == 0
                own = (
                    inside & paints[label] & ~near(near(target["masks"][target["labels"] == label + 1].any(0).numpy()))
                )
                assert own.sum() == 0 or augment.mosaic
        # What has no box was cut, so it reaches an edge. No other test of that holds across seams and padding.
        if augment.crop == "letterbox" and not (turned or augment.mosaic):
            assert len(target["boxes"]) == 3 and not (paints & ~boxed).any()


def test_masks_at_the_files_size_are_pycocotools_own(scenes):
    dm = make(
        scenes / "shapes", instance_masks=True, augment=d.Augment(crop_mode="own"), eval_batch_size=2, style="detr"
    )
    for batch in dm.val_dataloader():
        for index, target in zip(batch.indices.tolist(), batch.targets):
            _, objects, masks = scene(index)
            assert target["masks"].dtype == torch.bool and target["masks"].shape[1:] == batch.inputs.shape[2:]
            assert np.array_equal(target["masks"][:, : masks.shape[1], : masks.shape[2]], masks)
            assert target["masks"].sum() == masks.sum()
            boxes = np.array([each["bbox"] for each in objects], float)  # the smaller image is padded to the larger
            boxes[:, :2] += boxes[:, 2:] / 2
            assert np.allclose(target["boxes"].numpy() * (batch.inputs.shape[:1:-1] * 2), boxes, atol=1e-4)


@pytest.mark.parametrize("text", [True, False])
def test_run_lengths_of_any_pattern_are_read(text):
    rng = np.random.default_rng(0)
    masks = [(rng.random((40, 50)) < share).astype(np.uint8) for share in (0.001, 0.02, 0.5, 0.99, 1)]
    box = {"category_id": 1, "bbox": [0, 0, 50, 40]}
    write("data", [(kit.picture(0, 40, 50), [box | {"segmentation": as_runs(mask, text=text)} for mask in masks])])
    (batch,) = make({"val": "data"}, instance_masks=True, image_size=(80, 100)).val_dataloader()
    assert np.array_equal(batch.targets[0]["masks"], np.array(masks).repeat(2, 1).repeat(2, 2))


def wide(*objects, names=NAMES):
    """A white image of 200 x 100 pixels with these objects, and one with none."""
    for split in ("train", "val"):
        images = [(np.full((100, 200, 3), 255, np.uint8), list(own)) for own in (objects, ())]
        write(f"data/{split}", images, names)
    return "data"


def box(label, *xywh, **more):
    return {"category_id": label, "bbox": list(xywh)} | more


def in_order(data, **options):
    return make(data, **{"batch_size": 2, "image_size": 100, "sampler": d.ShuffleSampler(shuffle=False)} | options)


@pytest.mark.parametrize("style", ["torchvision", "detr", "plain"])
def test_the_styles(style):
    data = wide(box(2, 20, 10, 40, 60, area=1000), box(1, 100, 0, 100, 100, iscrowd=1))
    dm = in_order(data, style=style, augment=d.Augment(crop="letterbox", hflip=0))
    first, (train,), (val,) = int(style == "torchvision"), dm.train_dataloader(), dm.val_dataloader()
    assert dm.classes == ["background"] * first + NAMES and dm.num_classes == 3 + first
    assert dm.class_counts == [0] * first + [1, 1, 0]
    assert train.inputs[0, 0, 50, 50] == pytest.approx(1 if first else (1 - 0.485) / 0.229)
    assert train.inputs[0, 0, 0, 0] == pytest.approx(0, abs=0.01)
    corners = [0.2, 0.45, 0.2, 0.3] if style == "detr" else [10, 30, 30, 60]
    keys = {"boxes", "labels"} | ({"class_labels"} if style == "detr" else set())
    assert train.targets[0].keys() == keys and val.targets[0].keys() == keys | {"iscrowd", "area"}
    assert train.targets[0]["boxes"].tolist() == [pytest.approx(corners)] == val.targets[0]["boxes"][:1].tolist()
    assert all(train.targets[0][key].tolist() == [1 + first] for key in keys - {"boxes"})
    assert val.targets[0]["labels"].tolist() == [1 + first, first] and val.targets[0]["iscrowd"].tolist() == [0, 1]
    assert val.targets[0]["area"].tolist() == [250, 2500]
    for empty in (train.targets[1], val.targets[1]):
        assert empty["boxes"].shape == (0, 4) and empty["boxes"].dtype == torch.float32
        assert empty["labels"].shape == (0,) and empty["labels"].dtype == torch.int64
    original = val.originals[0]
    assert original.size == (100, 200) and original.to_file(np.array([[10, 30, 30, 60]])).tolist() == [[20, 10, 60, 70]]
    assert in_order(data, style=style, classes=dm.classes).classes == dm.classes


def test_what_is_mostly_cut_away_is_dropped_in_training_alone():
    """The middle 100 columns are in sight."""
    boxes = box(1, 10, 0, 50, 20), box(2, 30, 30, 40, 20), box(3, 0, 60, 20, 20), box(1, 149, 0, 50, 20)
    dm = in_order(wide(*boxes), augment=d.Augment(crop="center", crop_mode="center", hflip=0))
    (train,), (val,) = dm.train_dataloader(), dm.val_dataloader()
    assert train.targets[0]["boxes"].tolist() == [[0, 30, 20, 50]]
    assert val.targets[0]["boxes"].tolist() == [[0, 0, 10, 20], [0, 30, 20, 50], [99, 0, 100, 20]]


def test_an_object_that_fills_the_crop_is_kept():
    dm = in_order(wide(box(1, 0, 0, 200, 100)), augment=d.Augment(rescale=(8, 8)))
    assert next(iter(dm.train_dataloader())).targets[0]["boxes"].tolist() == [[0, 0, 100, 100]]


def test_classes_with_a_side():
    names = ["left eye", "right eye", "nose"]
    images = [(kit.picture(0, 100, 100), [box(label, 0, 0, 10, 10) for label in own]) for own in ([1, 3], [3])]
    write("data", images, names)

    def flipped(**options):
        (batch,) = in_order(
            {"train": "data"}, augment=d.Augment(crop="letterbox", hflip=1), **options
        ).train_dataloader()
        return [(each["boxes"][0, 0].item() == 90, each["labels"].tolist()) for each in batch.targets]

    assert flipped() == [(False, [1, 3]), (True, [3])]
    assert flipped(flip_labels=True) == [(True, [2, 3]), (True, [3])]
    assert flipped(flip_labels=True, no_flip=["nose"]) == [(False, [1, 3]), (False, [3])]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mixup": d.Mixup(cutmix_alpha=1)}, "`mixup` hides objects"),
        ({"augment": d.Augment(erase_prob=0.1)}, "`erase_prob` hides objects"),
        ({"augment": d.Augment(auto_augment="fixmatch")}, "'fixmatch' hides objects"),
        ({"augment": d.Augment(auto_augment="augmix-m5")}, "cannot know where AugMix moves it"),
        ({"augment": d.Augment(crop="padded", padding_mode="reflect")}, "repeats objects"),
        ({"augment": d.Augment(mean=0.5, std=0.5)}, "normalise their inputs themselves"),
        ({"transform": v2.Resize(32)}, "cannot know where `transform` moves it"),
        ({"step": v2.RandomHorizontalFlip()}, "moves pixels"),
        ({"step": v2.RandomHorizontalFlip(), "mosaic": 1}, "moves pixels"),
        ({"style": "yolo"}, "style='yolo' is not known"),
        ({"mosaic": 2}, "mosaic=2 must be a number"),
    ],
)
def test_what_boxes_cannot_follow_is_refused(scenes, options, message):
    with pytest.raises(d.SettingError, match=message):
        dm = make(scenes / "boxes", **{name: value for name, value in options.items() if name != "step"})
        dm.add_transform(options.get("step", v2.Identity()))
        next(iter(dm.train_dataloader()))


def test_padding_has_no_objects_and_unread_files_keep_theirs():
    dm = in_order(
        wide(box(2, 20, 10, 40, 60, segmentation=[[20, 10, 60, 10, 60, 70]])), instance_masks=True, pad_label=-1
    )
    os.truncate(dm.paths("val")[0], 40)
    Image.new("RGB", (50, 50)).save(dm.paths("val")[1])
    with pytest.warns(d.DataWarning):
        (batch,) = dm.val_dataloader()
    assert "it has 50 x 50 pixels, but its boxes are for 200 x 100" in dm.failures[dm.paths("val")[1]]
    assert not batch.valid.any() and [each["masks"].shape for each in batch.targets] == [(0, 100, 100)] * 2
    assert [each.objects.boxes.tolist() for each in batch.unread.originals] == [[[20, 10, 60, 70]], []]


def test_targets_are_the_same_through_a_devices_block_and_its_decoder(scenes):
    dm = make(scenes / "shapes", instance_masks=True, style="detr")
    pipeline = dm.planner.make_pipeline("train", training=True)
    work = next(dm.planner.make_course().feed().works(0, 0))
    expected, parcel = pipeline.load(work), pipeline(work)
    parcel.values, parcel.block = block.pack(parcel.values | parcel.facts)
    torch.save(found := pipeline.batch(pickle.loads(pickle.dumps(parcel))).to("cpu").targets, "targets.pt")
    torch.testing.assert_close(found, expected.targets)
    pytest.importorskip("torchcodec")
    dm.decode = "device"
    batch = next(iter(dm.train_dataloader()))
    torch.testing.assert_close(batch.targets, expected.targets)
    assert (batch.inputs - expected.inputs).abs().mean() < 0.03


class Logging(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.kinds = torch.nn.Parameter(torch.zeros(1)), set()

    def training_step(self, batch, index):
        self.kinds.add((batch.inputs.dtype, batch.targets[0]["boxes"].dtype))
        self.log("rows", float(len(batch.inputs)), on_epoch=True, on_step=False)
        return self.weight.sum()

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


@pytest.mark.parametrize("style", ["torchvision", "detr"])
def test_a_trainer_in_half_precision_and_its_checkpoint(scenes, style):
    model, trainer = Logging(), cases.trainer(max_epochs=1, precision="bf16-true")
    dm = make(scenes / "boxes", style=style, eval_batch_size=4, classes=NAMES[::-1], mosaic=0.5)
    with warnings.catch_warnings(record=True, action="always") as caught:
        trainer.fit(model, dm)
    assert model.kinds == {(torch.bfloat16, torch.float32)} and not [
        w for w in caught if "batch_size" in str(w.message)
    ]
    (scores,) = cases.trainer().validate(Logging(), dm, verbose=False)
    assert scores["rows"] == pytest.approx((4 * 4 + 2 * 2) / 6)
    trainer.save_checkpoint("last.ckpt")

    expected, loaded = (
        next(iter(dm.val_dataloader())),
        d.DetectionDataModule.load_from_checkpoint("last.ckpt", num_workers=0),
    )
    fresh = d.DetectionDataModule(scenes / "boxes", eval_batch_size=4, num_workers=0)
    cases.trainer().validate(Logging(), fresh, ckpt_path="last.ckpt", verbose=False)
    for other in (loaded, fresh):
        assert (other.style, other.classes) == (style, dm.classes)
        torch.testing.assert_close(tuple(next(iter(other.val_dataloader()))), tuple(expected))
    serve = loaded.eval_transform()
    assert serve.classes == dm.classes and torch.equal(serve(dm.paths("val")[0]), expected.inputs[0])


def test_torchvisions_mask_rcnn_takes_the_batches(scenes):
    from torchvision.models.detection import MaskRCNN
    from torchvision.models.detection.anchor_utils import AnchorGenerator

    backbone, dm = torch.nn.Conv2d(3, 4, 8, 8), make(scenes / "shapes", instance_masks=True, mosaic=0.5)
    backbone.out_channels, anchors = 4, AnchorGenerator(((32, 64),), ((1.0,),))
    small = {"min_size": 96, "max_size": 124, "rpn_post_nms_top_n_train": 8, "box_batch_size_per_image": 4}
    losses = MaskRCNN(backbone, dm.num_classes, rpn_anchor_generator=anchors, **small)(
        *next(iter(dm.train_dataloader()))
    )
    assert all(loss.isfinite() for loss in losses.values()) and losses["loss_box_reg"] > 0 < losses["loss_mask"]


@pytest.mark.parametrize(
    "shape",
    [{"size": [100, 200], "counts": counts} for counts in ([5, 10**9], [-5, 20005], "0o")] + [[[0, 0, 9, 0, 9, 1e12]]],
)
def test_a_shape_that_cannot_be_right_is_refused(shape):
    with pytest.raises(d.DataError, match=r"0\.png.* (run lengths|polygon)"):
        list(make(wide(box(1, 0, 0, 9, 9, segmentation=shape)), instance_masks=True).val_dataloader())
