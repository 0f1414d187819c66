import numpy as np
import pytest
import timm
import torch
from PIL import Image

import datamodules as d
import kit


def make(data, **options):
    return d.ClassificationDataModule(data, **{"batch_size": 8, "num_workers": 0} | options)


def by_timm(dm, split, **options):
    transform = timm.data.create_transform(**options)
    return torch.stack([transform(Image.open(path).convert("RGB")) for path in dm.paths(split)])


@pytest.mark.parametrize("size", [(24, 24), (33, 20), (80, 80)])
@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize(
    ("share", "interpolation"), [(0.875, "bicubic"), (0.95, "bilinear"), (1.0, "lanczos"), (1.15, "bicubic")]
)
def test_evaluation_pixels_are_timms(images, size, mode, share, interpolation):
    theirs = timm.data.create_transform((3, *size), crop_mode=mode, interpolation=interpolation).transforms[0]
    if "bilinear" in str(theirs.interpolation).lower() and interpolation != "bilinear":
        pytest.skip("older timm ignores the interpolation for sizes that are not square")
    options = {
        "crop_pct": share,
        "crop_mode": mode,
        "interpolation": interpolation,
        "mean": (0.5, 0.4, 0.3),
        "std": (0.2, 0.2, 0.2),
    }
    dm = make(images, image_size=size, augment=d.Augment(**options))
    assert (
        kit.inputs(dm.val_dataloader()) - by_timm(dm, "val", input_size=(3, *size), **options)
    ).abs().mean() * 0.2 * 255 < 0.1


def test_a_pretrained_model_sees_what_it_sees_through_timm(real):
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    dm = make({"predict": real / "imagenet-sample"}, augment=d.Augment(model=model))
    ours, theirs = (
        kit.inputs(dm.predict_dataloader()),
        by_timm(dm, "predict", **timm.data.resolve_model_data_config(model)),
    )
    assert (ours - theirs).abs().mean() * 0.229 * 255 < 0.5
    with torch.inference_mode():
        agreed = [model(a).argmax(1) == model(b).argmax(1) for a, b in zip(ours.split(16), theirs.split(16))]
    assert torch.cat(agreed).float().mean() >= 0.99


def test_preprocessing_from_a_model_name(images):
    name = "vit_base_patch16_384.augreg_in21k_ft_in1k"
    dm = make(images, augment=d.Augment(model=name))
    expected = by_timm(
        dm, "val", **timm.data.resolve_data_config(pretrained_cfg=timm.get_pretrained_cfg(name).to_dict())
    )
    assert (kit.inputs(dm.val_dataloader()) - expected).abs().mean() < 1e-3


@pytest.mark.parametrize(("size", "resized"), [(192, 219), (224, 256), (256, 269), (384, 404)])
def test_swins_crop_rule(size, resized):
    assert int(size / d.Augment(crop_pct="swin").share((size, size))) == resized


def test_the_timm_backend(images):
    augment = d.Augment(backend="timm", auto_augment="rand-m9", erase_prob=0.5)
    dm, parallel = (
        make(images, image_size=24, augment=augment, mixup=d.Mixup(), num_workers=workers) for workers in (0, 2)
    )
    assert kit.epoch(dm.train_dataloader()) == kit.epoch(parallel.train_dataloader())
    assert torch.equal(kit.inputs(dm.val_dataloader()), by_timm(dm, "val", input_size=24, interpolation="bicubic"))


def test_the_padded_crop_shifts_by_whole_pixels():
    pixels = kit.picture(0, 32, 32)
    padded = np.pad(pixels, ((2, 2), (2, 2), (0, 0)))
    data = (np.stack([pixels] * 400), np.arange(400) % 2)
    dm = make(
        {"train": data, "val": data},
        image_size=32,
        normalize=False,
        augment=d.Augment(crop="padded", padding=2, hflip=0),
    )
    found = {x.permute(1, 2, 0).numpy().tobytes() for x in kit.inputs(dm.train_dataloader())}
    assert found == {padded[top : top + 32, left : left + 32].tobytes() for top in range(5) for left in range(5)}
    assert np.array_equal(next(iter(dm.val_dataloader())).inputs[0].permute(1, 2, 0), pixels)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("normalize", [True, False])
def test_channels_last(images, workers, normalize):
    options = {
        "image_size": 16,
        "num_workers": workers,
        "normalize": normalize,
        "mixup": d.Mixup(),
        "augment": d.Augment(erase_prob=1),
    }
    usual, last = (
        next(iter(make(images, channels_last=flag, **options).train_dataloader())).inputs for flag in (False, True)
    )
    assert usual.is_contiguous() and last.is_contiguous(memory_format=torch.channels_last) and torch.equal(usual, last)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"auto_augment": "rand-m9-mstd0,5"}, "unknown section 'mstd0,5'"),
        ({"auto_augment": "rand-q9"}, "not valid"),
        ({"auto_augment": "randaugment9"}, "not valid"),
        ({"interpolation": "cubic"}, "'bicubic'"),
        ({"model": "resnet81"}, "Did you mean"),
        ({"hflip": 50}, "from 0 to 1"),
    ],
)
def test_augment_mistakes(options, message):
    with pytest.raises(d.DataModulesError, match=message):
        d.Augment(**options)
