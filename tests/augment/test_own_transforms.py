import functools
import random

import albumentations
import numpy as np
import pytest
import timm.data
import torch
from albumentations.pytorch import ToTensorV2
from PIL import ImageOps
from torchvision.models.video import R3D_18_Weights
from torchvision.transforms import v2

import datamodules as d
import kit


def crop_and_normalize():
    return albumentations.Compose([albumentations.RandomCrop(16, 16), albumentations.Normalize()])


HIDDEN = crop_and_normalize()


class Wrapper:
    def __init__(self, late=False):
        self.steps = None if late else {"all": crop_and_normalize()}

    def __call__(self, image):
        self.steps = self.steps or {"all": crop_and_normalize()}
        return self.steps["all"](image=np.array(image))["image"]


def noise(numpys, pythons, torchs, image):
    return torch.rand((3, 16, 16), generator=torchs) + numpys.random() + pythons.random()


TRANSFORMS = {
    "torchvision": v2.Compose([v2.ToImage(), v2.RandomResizedCrop(16), v2.ToDtype(torch.float32, scale=True)]),
    "torchvision_pillow": v2.RandomResizedCrop(16),
    "timm": timm.data.create_transform(16, True, auto_augment="rand-m9", re_prob=0.5),
    "albumentations": albumentations.Compose(
        [albumentations.RandomResizedCrop((16, 16)), albumentations.Normalize(), ToTensorV2()]
    ),
    "albumentations_array": albumentations.Compose([albumentations.RandomCrop(16, 16), albumentations.GaussNoise(p=1)]),
    "albumentations_in_a_lambda": lambda image: HIDDEN(image=np.array(image))["image"],
    "albumentations_in_a_class": Wrapper(),
    "made_when_first_called": Wrapper(late=True),
    "own_generators": functools.partial(noise, np.random.default_rng(), random.Random(), torch.Generator()),
    "function": lambda image: torch.full((3, 16, 16), random.random() + np.random.rand()),
}


def make(images, **options):
    return d.ClassificationDataModule(images, **{"batch_size": 8, "image_size": 16, "num_workers": 0} | options)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_other_libraries_are_seeded_per_sample(images, name):
    options = {"transform": TRANSFORMS[name], "mixup": d.Mixup(), "sampler": d.ShuffleSampler(shuffle=False)}
    loader = make(images, **options).train_dataloader()
    first = kit.epoch(loader)
    assert first == kit.epoch(make(images, num_workers=2, **options).train_dataloader())
    assert not set(first[0]) & set(kit.epoch(loader)[0])
    inputs = next(iter(loader)).inputs
    assert inputs.shape == (8, 3, 16, 16) and inputs.dtype == torch.float32


def test_a_transform_for_each_split(images):
    dm = make(images, transform={"train": lambda image: torch.ones(2), "eval": lambda image: torch.zeros(3)})
    assert kit.inputs(dm.train_dataloader()).tolist() == [[1, 1]] * 24
    assert kit.inputs(dm.val_dataloader()).tolist() == [[0, 0, 0]] * 11


def test_hooks_run_in_place_and_order_even_when_added_late(images):
    dm, calls = make(images, normalize=False), []
    train, val = dm.train_dataloader(), dm.val_dataloader()
    before = kit.inputs(val)
    dm.add_transform(ImageOps.invert, splits="val")
    assert torch.equal(kit.inputs(val), 255 - before)
    for name, position, index in (
        ("d", "normalized", None),
        ("c", "cropped", None),
        ("b", "cropped", 0),
        ("a", "decoded", None),
    ):
        dm.add_transform(lambda x, name=name: calls.append((name, np.shape(x))) or x, position=position, index=index)
    next(iter(train))
    assert [name for name, _ in calls] == list("abcd") * 8
    assert calls[0][1][0] >= 40 and [shape for _, shape in calls[1:4]] == [(16, 16, 3), (16, 16, 3), (3, 16, 16)]


def test_a_hook_with_modes_may_change_labels(images):
    class Relabel:
        def set_train(self):
            self.label = "dog"

        def set_eval(self):
            self.label = 1

        def __call__(self, image, label):
            return image, self.label

    dm = make(images)
    dm.add_transform(Relabel(), with_label=True)
    train, val = iter(dm.train_dataloader()), iter(dm.val_dataloader())
    assert [next(each).labels.unique().item() for each in (train, val, train)] == [3, 1, 3]


def test_collate_for_one_split(images):
    dm = make(
        images,
        collate={"val": lambda items: {"labels": [y for _, y in items], "shape": items[0][0].shape}},
        num_workers=1,
    )
    assert isinstance(next(iter(dm.train_dataloader())), d.Batch)
    assert next(iter(dm.val_dataloader())) == {"labels": [0, 0, 0, 1, 1, 1, 2, 2], "shape": (3, 16, 16)}


def test_video_transforms_get_whole_clips(videos):
    transform = v2.Compose([v2.RandomCrop(12), v2.ToDtype(torch.float32, scale=True)])
    dm = d.VideoDataModule(videos, batch_size=2, num_frames=3, train_clips=2, transform=transform, num_workers=0)
    assert next(iter(dm.train_dataloader())).inputs.shape == (4, 3, 3, 12, 12)


def test_a_hook_that_returns_floats_too_early_is_refused(images):
    dm = make(images)
    dm.add_transform(lambda image: torch.zeros(3, 16, 16))
    with pytest.raises(d.DataModulesError, match="position='normalized'"):
        next(iter(dm.train_dataloader()))


def test_a_generator_that_is_seeded_for_a_sample_is_put_back(images):
    rng = np.random.default_rng(5)
    next(iter(make(images, transform=lambda image: torch.tensor(rng.random())).train_dataloader()))
    assert rng.random() == np.random.default_rng(5).random()


def test_randomness_that_cannot_be_seeded_is_named(images):
    def fresh(image):
        return crop_and_normalize()(image=np.array(image))["image"]

    with pytest.warns(d.DataWarning, match="fresh gave two results"):
        next(iter(make(images, transform=fresh, num_workers=1).train_dataloader()))


def test_a_transform_may_return_views(images):
    def two(image):
        return [image.resize((16, 16)), image.resize((8, 8))]

    batch = next(iter(make(images, transform=two).val_dataloader()))
    for view, side in zip(batch.inputs, (16, 8), strict=True):
        alone = make(images, transform=lambda image, side=side: image.resize((side, side)))
        assert torch.equal(view, next(iter(alone.val_dataloader())).inputs)
    with pytest.raises(d.SettingError, match="returned None"):
        next(iter(make(images, transform=lambda image: None).val_dataloader()))
    with pytest.raises(d.SettingError, match=r"\[2, 3\] views"):
        next(iter(make(images, transform=lambda image: [image] * random.randint(2, 3)).val_dataloader()))


@pytest.mark.parametrize("frames", [3, 4])
def test_clips_get_their_axes_whatever_a_transform_returns(videos, frames):
    def clips(transform, **options):
        dm = d.VideoDataModule(videos, num_frames=frames, frame_stride=1, transform=transform, num_workers=0, **options)
        return next(iter(dm.val_dataloader())).inputs

    raw = clips(lambda clip: clip / 255)
    assert raw.shape == (11, 3, frames, 32, 48)
    normalised = v2.functional.normalize(raw.transpose(1, 2), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    torch.testing.assert_close(clips(albumentations.Compose([albumentations.Normalize()])), normalised.transpose(1, 2))
    weights = R3D_18_Weights.KINETICS400_V1.transforms(crop_size=(16, 16), resize_size=(20, 24))
    torch.testing.assert_close(clips(weights), weights(raw.transpose(1, 2).contiguous()), atol=0.02, rtol=0)
    first, second = clips(lambda clip: [clip / 255, clip[..., :8] / 255], eval_clips=1)
    assert torch.equal(first, raw) and torch.equal(second, raw[..., :8])
    if frames != 3:
        assert torch.equal(clips(lambda clip: clip.transpose(0, 1) / 255), raw)


def test_no_pillow_image_is_left_in_a_batch(images):
    crop = v2.CenterCrop(8)
    alone = kit.inputs(make(images, transform=crop).val_dataloader())
    assert torch.equal(kit.inputs(make(images, transform=lambda image: [crop(image)]).val_dataloader()), alone)
    for order in (1, -1):
        dm = make(images, transform=lambda image, order=order: [crop(image), torch.zeros(3, 8, 8)][::order])
        with pytest.raises(d.SettingError, match="in one form"):
            kit.inputs(dm.val_dataloader())
