"""Augmentation that nobody chose never changes what a sample shows of its target."""

import albumentations
import numpy as np
import pandas as pd
import pytest
import timm.data
import torch
from PIL import ImageOps
from torchvision.transforms import v2

import datamodules as d
import kit
from datamodules.synthetic import write_video
from datamodules.tasks.stored_settings import preprocessing

SMALL = {"image_size": 16, "batch_size": 4, "num_workers": 0}
PICTURE = kit.picture(0, 32, 64)


def angles(suffix):
    for at in range(4):
        write_video(f"{at}.mp4", [PICTURE] * 2) if suffix == "mp4" else kit.save(f"{at}.png", PICTURE)
    pd.DataFrame({"path": [f"{at}.{suffix}" for at in range(4)], "label": [0.1, 0.7, -0.3, 0.5]}).to_csv(
        "angles.csv", index=False
    )
    return {"train": "angles.csv", "val": "angles.csv"}


@pytest.mark.parametrize("how", ["plain", "jitter", "views", "video", "command", "command without"])
def test_regression_sees_whole_pictures_everywhere(how):
    data, options = angles("mp4" if how == "video" else "png"), SMALL | {"normalize": False}
    if how.startswith("command"):
        words = [f"datamodule.{name}={value}" for name, value in options.items()]
        dm = d.from_config([*words, "datamodule.data=x", *["augment=none"] * (how != "command")])
        dm.data = data
    elif how == "video":
        dm = d.VideoDataModule(data, num_frames=1, **options)
    else:
        more = {"jitter": {"augment": d.Augment(color_jitter=0.01)}, "views": {"views": [d.Augment()]}}
        dm = d.ClassificationDataModule(data, **options, **more.get(how, {}))
    whole = v2.functional.resize(torch.tensor(PICTURE).permute(2, 0, 1), [16, 16], 3).float()
    served = dm.eval_transform()(dm.paths("val")[0])
    for row in (*kit.inputs(dm.train_dataloader()), *kit.inputs(dm.val_dataloader()), served):
        assert (row.squeeze() - whole).abs().mean() < 4


def test_regression_takes_the_crop_and_flip_that_the_user_chose():
    dm = d.ClassificationDataModule(angles("png"), augment=d.Augment(hflip=1), **SMALL)
    assert torch.equal(kit.inputs(dm.train_dataloader()), kit.inputs(dm.val_dataloader()).flip(3))
    dm.augment = d.Augment(scale=(0.3, 1))
    assert len(kit.inputs(dm.train_dataloader()).unique(dim=0)) == 4
    assert preprocessing(dm)["augment.crop_mode"] == "center"
    dm.augment = d.Augment(backend="timm")
    with pytest.raises(d.SettingError, match="numbers to regress"):
        next(iter(dm.train_dataloader()))


def mirrored(dm):
    """For each training row, whether it is the mirror image of its evaluation, and its target."""
    batch, plain = next(iter(dm.train_dataloader())), next(iter(dm.val_dataloader())).inputs[0]
    order = batch.indices.argsort()
    return [bool((x.flip(2) - plain).abs().mean() < (x - plain).abs().mean()) for x in batch.inputs[order]], (
        batch.targets[order].tolist()
    )


def flipping(task, labels, augment=None, **options):
    data = np.stack([PICTURE[:16, :16]] * 4), labels
    augment = d.Augment(**{"crop": "center", "crop_pct": 1, "hflip": 1} | (augment or {}))
    return task({"train": data, "val": data}, augment=augment, **SMALL, **options)


@pytest.mark.parametrize("pair", [("turn_left", "turn_right"), ("l_eye", "r_eye"), ("LeftArm", "RightArm")])
def test_sides_are_not_mirrored_or_else_swapped(pair):
    task, classes = d.ClassificationDataModule, [*pair, "bright", "stop"]
    assert mirrored(flipping(task, [0, 1, 2, 3], classes=classes)) == ([False, False, True, True], [0, 1, 2, 3])
    swapped = flipping(task, [0, 1, 2, 3], classes=classes, flip_labels=True, no_flip="stop")
    assert mirrored(swapped) == ([True, True, True, False], [1, 0, 2, 3])
    by_timm = {"backend": "timm", "crop": "resized", "scale": (1, 1), "ratio": (1, 1)}
    assert mirrored(flipping(task, [0, 1, 2, 3], by_timm, classes=classes))[0] == [False, False, True, True]
    several = flipping(task, [[0, 2], [3, 1], [2, 3], [2]], classes=classes, target="multilabel")
    assert mirrored(several)[0] == [False, False, True, True]
    masks = np.stack([kit.regions(0, 16, 16)] * 4)
    assert mirrored(flipping(d.SegmentationDataModule, masks, classes=classes)) == ([False] * 4, masks.tolist())
    assert all(mirrored(flipping(d.SegmentationDataModule, masks, classes=list("abcd")))[0])


def with_step(step, **where):
    data = PICTURE[None, :, :32], kit.regions(0, 32, 32)[None]
    dm = d.SegmentationDataModule(data, classes=list("abcd"), image_size=32, batch_size=1, num_workers=0)
    dm.add_transform(step, **where)
    return next(iter(dm.train_dataloader()))


@pytest.mark.parametrize(
    ("step", "where"),
    [
        (v2.RandomHorizontalFlip(0.02), {"position": "decoded"}),
        (v2.RandomRotation(10), {"position": "normalized"}),
        (v2.RandomResizedCrop(32), {"position": "cropped"}),
        (v2.Resize(8), {"position": "normalized"}),
        (v2.RandAugment(), {}),
        (albumentations.Compose([albumentations.GaussianBlur(p=1), albumentations.Transpose()]), {}),
        (lambda image: np.roll(image, 3, 1), {}),
        (lambda image, label: (ImageOps.flip(image), label), {"with_label": True}),
    ],
    ids=range(8),
)
def test_a_step_that_moves_pixels_from_their_mask_is_refused(step, where):
    with pytest.raises(d.SettingError, match="cannot follow"):
        with_step(step, **where)


@pytest.mark.parametrize(
    ("step", "position"),
    [
        (v2.Compose([v2.ColorJitter(0.8, 0.8, 0.8, 0.2), v2.RandomSolarize(128), v2.RandomEqualize()]), "decoded"),
        (v2.Compose([v2.GaussianBlur(7), v2.GaussianNoise(), v2.RandomErasing(1, value="random")]), "normalized"),
        (albumentations.Compose([albumentations.MotionBlur(), albumentations.CoarseDropout()]), "augmented"),
    ],
    ids=range(3),
)
def test_colour_blur_noise_and_erasing_leave_a_mask_true(step, position):
    assert torch.equal(with_step(step, position=position).targets, with_step(lambda x: x, position=position).targets)


def test_a_transform_for_one_side_must_match_the_other(images):
    def read(transform, split="val", **options):
        dm = d.ClassificationDataModule(images, transform=transform, **SMALL, **options)
        return next(iter(getattr(dm, f"{split}_dataloader")())).inputs

    unit = v2.Compose([v2.ToImage(), v2.Resize((16, 16)), v2.ToDtype(torch.float32, scale=True)])
    for transform, split, cause in [
        ({"train": unit}, "val", "black into 0.00, where they have -2.12.*'eval': None"),
        ({"eval": unit}, "train", "black into 0.00.*'train': None"),
        ({"train": v2.RandomResizedCrop(24)}, "val", r"\(24, 24\) pixels"),
    ]:
        with pytest.raises(d.SettingError, match=cause):
            read(transform, split)
    usual = read(None)
    assert torch.equal(read({"train": timm.data.create_transform(16, True, auto_augment="rand-m9")}), usual)
    assert torch.equal(read({"train": v2.RandomResizedCrop(16)}), usual)
    assert torch.equal(read({"train": unit, "eval": None}), usual)
    assert read({"train": unit}, augment=d.Augment(mean=0, std=1)).min() >= 0
    with pytest.raises(d.SettingError, match="erase_prob of `augment` would not be used"):
        read(unit, "train", augment=d.Augment(erase_prob=1))
