"""The distributions of drawn parameters against timm's, by two-sample Kolmogorov-Smirnov tests."""

import random

import numpy as np
import pytest
import timm.data
import torch
from PIL import Image
from scipy.stats import ks_2samp
from timm.data.random_erasing import RandomErasing

import datamodules as d
import kit
from datamodules.augment import drawing
from datamodules.augment.rendering import render
from datamodules.decoding.media import Box, Decoded
from datamodules.seeds import kept_globals, seed_globals


@pytest.fixture(autouse=True)
def seeded():
    with kept_globals():
        seed_globals(0)
        yield


def assert_alike(ours, theirs):
    for at, columns in enumerate(zip(np.array(ours, float).T, np.array(theirs, float).T, strict=True)):
        assert ks_2samp(*columns, method="asymp").pvalue > 0.001, at


@pytest.mark.parametrize(
    ("size", "scale", "ratio"), [((375, 500), (0.08, 1), (3 / 4, 4 / 3)), ((100, 600), (0.3, 0.9), (0.5, 2))]
)
def test_crops(size, scale, ratio):
    augment, rng, image = (
        d.Augment(scale=scale, ratio=ratio, hflip=0.3, vflip=0.1),
        random.Random(1),
        Image.new("L", size[::-1]),
    )
    views = [drawing.training_view(augment, Box(0, 0, *size), (8, 8), rng) for _ in range(4000)]
    assert_alike(
        [view.box for view in views],
        [timm.data.RandomResizedCropAndInterpolation.get_params(image, scale, ratio) for _ in views],
    )
    assert np.mean([[(flip,) in view.moves for flip in ("hflip", "vflip")] for view in views], 0) == pytest.approx(
        [0.3, 0.1], abs=0.02
    )


@pytest.mark.parametrize(
    "options",
    [
        *(
            {"auto_augment": policy}
            for policy in ("rand-m9-mstd0.5-inc1", "rand-m6-n3-mstd101-p0.8", "rand-m12-mmax15-t3aw")
        ),
        *({"auto_augment": policy} for policy in ("original", "v0r-mstd1", "augmix-m5-w2")),
        {"auto_augment": "3a", "color_jitter": 0.3},
        {"color_jitter": (0.4, 0.4, 0.2, 0.1), "color_jitter_prob": 0.8, "grayscale_prob": 0.2, "blur_prob": 0.5},
    ],
    ids=str,
)
def test_whole_policies(options):
    """Statistics of the output cover the choice of operations, their probabilities and their magnitudes."""
    pixels, augment = kit.picture(3, 32, 32), d.Augment(scale=(0.5, 1), **options)
    renamed = {"color_jitter": None} | {name.replace("blur", "gaussian_blur"): value for name, value in options.items()}
    transform = timm.data.create_transform(
        32, True, scale=(0.5, 1), interpolation="bicubic", normalize=False, **renamed
    )

    def statistics(x):
        x = np.asarray(x, float)
        return (
            x.mean(),
            x.std(),
            x.std(2).mean(),
            np.abs(np.diff(x, axis=0)).mean(),
            (x == (124, 116, 104)).all(2).mean().round(1),
        )

    media = Decoded([pixels])
    jobs = [
        (media, [drawing.training_view(augment, media.whole, (32, 32), random.Random(seed))], None)
        for seed in range(700)
    ]
    ours = [statistics(output.clip[0]) for (output,) in render(jobs, "cpu")]
    assert_alike(ours, [statistics(transform(Image.fromarray(pixels)).permute(1, 2, 0)) for _ in ours])


@pytest.mark.parametrize(("mode", "count"), [("pixel", 1), ("rand", 3), ("const", 2)])
def test_erasing(mode, count):
    def statistics(x):
        erased = x[0] != 9
        return (
            erased.float().mean(),
            erased.any(0).sum(),
            erased.any(1).float().argmax(),
            x[0][erased].sum(),
            len(x[0].unique()) > 9,
        )

    augment, rng, ours = d.Augment(erase_prob=0.7, erase_mode=mode, erase_count=count), random.Random(2), []
    for _ in range(1000):
        x = torch.full((3, 24, 40), 9.0)
        for box, fill, _ in drawing.erasures(augment, (24, 40), 1, rng):
            x[:, box.top : box.top + box.height, box.left : box.left + box.width] = torch.from_numpy(fill[0])
        ours.append(statistics(x))
    theirs = RandomErasing(0.7, mode=mode, max_count=count, device="cpu")
    assert_alike(ours, [statistics(theirs(torch.full((3, 24, 40), 9.0))) for _ in ours])


@pytest.mark.parametrize(
    "options",
    [
        {"mixup_alpha": 0.8, "cutmix_alpha": 1.0},
        {"mixup_alpha": 0.2, "cutmix_alpha": 2.0, "prob": 0.6, "switch_prob": 0.8},
        {"mixup_alpha": 0, "cutmix_alpha": 1.0, "correct_lam": False},
        {"mixup_alpha": 0, "cutmix_minmax": (0.2, 0.8)},
    ],
    ids=str,
)
def test_mixing_weights(options):
    mixup, theirs, weights = d.Mixup(**options), timm.data.Mixup(num_classes=2, label_smoothing=0, **options), []
    for _ in range(1500):
        weights.append([theirs(torch.zeros(2, 1, 100, 120), torch.arange(2))[1][0, 0]])
    assert_alike([[mixup.draw(seed, 0, 0, 2, (100, 120))[0].weight] for seed in range(1500)], weights)
