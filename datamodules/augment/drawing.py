"""Draws one training view from an Augment's settings."""

import math
import random
from collections.abc import Callable

import numpy as np

from datamodules.augment import crops, erasing, kernels, policies
from datamodules.augment.options import Augment
from datamodules.augment.views import Erasure, Op, View
from datamodules.augment.warping import rotation
from datamodules.decoding.media import Box
from datamodules.settings import Size

Share = tuple[float, float]
"""How much of a tile's height and width an image covers."""
ALL: Share = 1, 1
_QUARTER_TURNS = (), (("transpose",), ("vflip",)), (("hflip",), ("vflip",)), (("transpose",), ("hflip",))
_SOLARIZED = np.minimum(np.arange(256), 255 - np.arange(256))


def training_view(
    augment: Augment, box: Box, size: Size, rng: random.Random, *, may_flip: bool = True, share: Share = ALL
) -> View:
    chosen = interpolation(augment, rng)
    view = mirrored(augment, lambda to: cropped(augment, box, to, chosen, rng, share), size, rng, may_flip=may_flip)
    view.ops = operations(augment, size, chosen, rng)
    return view


def interpolation(augment: Augment, rng: random.Random) -> str:
    return rng.choice(("bilinear", "bicubic")) if augment.interpolation == "random" else str(augment.interpolation)


def mirrored(augment: Augment, crop: Callable[[Size], View], size: Size, rng: random.Random, *, may_flip: bool) -> View:
    """A crop with its flips and quarter turns, which has this size after them."""
    turns = rng.randrange(4) * may_flip if augment.quarter_turns else 0
    view = crop(size[::-1] if turns % 2 else size)
    if rng.random() < (augment.hflip or 0) and may_flip:
        view.moves += (("hflip",),)
    if rng.random() < augment.vflip and may_flip:
        view.moves += (("vflip",),)
    view.moves += _QUARTER_TURNS[turns]
    return view


def operations(augment: Augment, size: Size, interpolation: str, rng: random.Random) -> tuple[Op, ...]:
    ops: list[Op] = []
    if augment.rotate:
        ops = [("affine", rotation(rng.uniform(-augment.rotate, augment.rotate), size), interpolation, augment.fill)]
    return *ops, *_colour_ops(augment, size, rng)


def cropped(augment: Augment, box: Box, size: Size, interpolation: str, rng: random.Random, share: Share = ALL) -> View:
    if share != ALL:
        return crops.filling(share, size, augment.fill, lambda part: cropped(augment, box, part, interpolation, rng))
    if augment.crop == "resized":
        inner = crops.random_box(box[2:], augment.scale, augment.ratio, rng)
        return View(Box(box.top + inner.top, box.left + inner.left, *inner[2:]), size, interpolation)
    if augment.crop == "padded":
        top, left = rng.randint(-augment.padding, augment.padding), rng.randint(-augment.padding, augment.padding)
        fill = (0, 0, 0) if augment.padding_mode == "black" else None
        return View(box, size, interpolation, (("window", Box(top, left, *size), fill),))
    if augment.crop == "letterbox":
        return crops.evaluation_view(box, size, size, "border", interpolation, augment.fill)
    if augment.crop == "center":
        return augment.evaluation_view(box, size)
    if augment.short_side:
        scale = round(rng.uniform(*augment.short_side)) / min(box[2:])
    elif augment.crop == "jittered":  # enlarging is as likely as shrinking by the same factor
        base = 1 if augment.crop_mode == "own" else min(size[0] / box.height, size[1] / box.width)
        scale = base * math.exp(rng.uniform(*map(math.log, augment.rescale)))
    else:
        base = 1 if augment.crop_mode == "own" else max(size[0] / box.height, size[1] / box.width)
        scale = base * rng.uniform(*augment.rescale)
    return crops.rescaled_view(box, size, scale, interpolation, augment.fill, rng)


def _colour_ops(augment: Augment, size: Size, rng: random.Random) -> list[Op]:
    ops: list[Op] = []
    if augment.auto_augment:
        ops += policies.draw(
            policies.parse(augment.auto_augment, size, augment.fill, str(augment.interpolation)), size, rng
        )
    if augment.jitter and rng.random() < augment.color_jitter_prob:
        factors = [rng.uniform(max(1 - strength, 0), 1 + strength) for strength in augment.jitter[:3]]
        jitter: list[Op] = [
            ("lookup", kernels.blend_table(0, factors[0])),
            ("contrast", factors[1]),
            ("saturation", factors[2]),
        ]
        jitter += [("hue", rng.uniform(-turn, turn)) for turn in augment.jitter[3:] if turn]
        ops += rng.sample(jitter, len(jitter))
    if rng.random() < augment.grayscale_prob:
        ops.append(("saturation", 0.0))
    if rng.random() < augment.blur_prob:
        ops.append(("blur", rng.uniform(0.1, 2.0)))
    if augment.solarize_prob and rng.random() < augment.solarize_prob:
        ops.append(("lookup", _SOLARIZED))
    return ops


def erasures(augment: Augment, size: Size, frames: int, rng: random.Random, channels: int = 3) -> list[Erasure]:
    if rng.random() >= augment.erase_prob:
        return []
    return erasing.draw((frames, channels, *size), augment.erase_mode, augment.erase_count, rng)
