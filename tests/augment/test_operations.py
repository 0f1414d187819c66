"""Each operation against timm's or torchvision's, on the CPU kernels and on the tensor kernels."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from timm.data import auto_augment as timm
from torchvision.transforms import functional as vision

import kit
from datamodules.augment import kernels, policies, resizing, tensor_kernels
from datamodules.loading import block
from datamodules.seeds import kept_globals

FILL = (124, 116, 104)
PIXELS = kit.picture(1, 96, 128) // 4 * 3 + 20
ROUNDED = ("Color", "Sharpness", "Desaturate", "Contrast")
GEOMETRIC = ("Rotate", "Shear", "Translate")


def by_tensor_kernels(ops):
    images = torch.from_numpy(np.stack([PIXELS[::-1], PIXELS, 255 - PIXELS])).permute(0, 3, 1, 2)
    tensor_kernels.apply(images, block.as_tensors(tensor_kernels.make_stages([ops] * 3, PIXELS.shape[:2])))
    return images[1].permute(1, 2, 0).numpy()


def ours(ops):
    yield kernels.apply(PIXELS[None], ops)[0]
    if ops[0][0] in tensor_kernels.KERNELS:
        yield by_tensor_kernels(ops)


def difference(found, expected):
    return np.abs(found.astype(int) - np.asarray(expected)).mean()


@pytest.mark.parametrize("name", timm.NAME_TO_OP)
def test_each_of_timms_operations(name):
    geometric = name.startswith(GEOMETRIC)
    for interpolation in ("bicubic", "bilinear", "nearest") if geometric else ("bicubic",):
        options = {"translate_const": 43, "img_mean": FILL, "interpolation": Image.Resampling[interpolation.upper()]}
        for seed, magnitude in enumerate((0, 1, 3.3, 5, 7.7, 9, 10)):
            op = timm.AugmentOp(name, 1, magnitude, options)
            with kept_globals():
                random.seed(seed)
                arguments = op.level_fn(magnitude, op.hparams) if op.level_fn else ()
                random.seed(seed)
                expected = op.aug_fn(Image.fromarray(PIXELS), *arguments, **op.kwargs)
                random.seed(seed)
                translated = policies.translate(op.aug_fn, arguments, (96, 128), interpolation, FILL)
                on_cpu, *on_device = ours([translated])
            limit = 0.75 if geometric else 0.1 if name.startswith(ROUNDED) else 0
            assert difference(on_cpu, expected) <= limit, (interpolation, magnitude)
            assert all(difference(found, expected) <= 1 for found in on_device), (interpolation, magnitude)


@pytest.mark.parametrize("turn", [-0.4, -0.05, 0.1, 0.5])
def test_hue(turn):
    assert all(difference(x, vision.adjust_hue(Image.fromarray(PIXELS), turn)) < 1.2 for x in ours([("hue", turn)]))


@pytest.mark.parametrize("sigma", [0.1, 0.8, 2.0])
def test_blur(sigma):
    assert all(
        difference(x, vision.gaussian_blur(Image.fromarray(PIXELS), 23, sigma)) < 0.2 for x in ours([("blur", sigma)])
    )


@pytest.mark.parametrize("interpolation", resizing.INTERPOLATIONS)
@pytest.mark.parametrize("size", [(24, 24), (61, 200), (96, 50), (1, 1)])
def test_resizing_is_antialiased_as_pillows_is(interpolation, size):
    noise = np.random.default_rng(0).integers(0, 256, (96, 128, 3), np.uint8)
    expected = Image.fromarray(noise).resize(size[::-1], Image.Resampling[interpolation.upper()])
    assert difference(resizing.resize(noise, size, interpolation), expected) < 0.4


def test_a_clip_gets_one_table_for_all_frames():
    clip = np.stack([PIXELS, PIXELS // 2])
    clip[1, :8] = PIXELS[:8]
    for op in (("equalize",), ("auto_contrast",), ("contrast", 1.6)):
        first, second = kernels.apply(clip, [op])
        assert np.array_equal(first[:8], second[:8]) and not np.array_equal(first, PIXELS)
