"""Compares a transform that was given for training or evaluation alone with what the other side gets from us."""

import contextlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from datamodules.augment import user_steps
from datamodules.augment.finish import Finish
from datamodules.augment.generators import trying
from datamodules.augment.movement_check import size_of
from datamodules.augment.recipe import Recipe
from datamodules.errors import SettingError
from datamodules.samplers.plan import Shape

_SEEDS = 16
_LEAST_SIDE = 384


def check_counterpart(recipe: Recipe, finish: Finish, shape: Shape, video: bool, sized: bool) -> None:
    """It tries black, which most draws of any augmentation leave black. With `sized`, the sizes must agree too."""
    side, fault = max(_LEAST_SIDE, 2 * max(shape.size)), "cannot be tried on a black picture"
    black = np.zeros((shape.frames, side, side, len(finish.mean)), np.float32 if finish.floats else np.uint8)
    sized = sized and recipe.augment.crop_mode != "own" and not recipe.augment.eval_size
    function = user_steps.in_mode(recipe.counterpart, training=not recipe.training)
    with trying(function, user_steps.call) as attempt:
        for seed in range(_SEEDS):
            with contextlib.suppress(Exception):  # its own split reports whatever is its fault
                offered = user_steps.offer(black, video=video)
                result = user_steps.in_order(user_steps.as_views(attempt(offered, seed), video=video)[0], offered)
                if sized and (size := size_of(result)) not in (None, shape.size, (side, side)):
                    fault = f"gives images of {size} pixels, where they have {shape.size}"
                elif not (fault := _other_scale(result, finish)):
                    return
    given, missing = ("evaluation", "train") if recipe.training else ("training", "eval")
    raise SettingError(
        f"`transform` is for {given} alone, and may not match what `augment` makes for the other splits: it {fault}. "
        f"Add a matching {missing!r} transform, or set `image_size` and `Augment(mean=, std=)` to match. To keep the "
        f"difference, add {missing!r}: None."
    )


def _other_scale(result: Any, finish: Finish) -> str:
    if not isinstance(result, Tensor) or result.ndim < 3:  # we normalise it, or it is no image
        return ""
    theirs = result.detach().float().movedim(-3, 0).flatten(1).median(1).values
    ours = torch.zeros(1) if finish.unnormalized else torch.from_numpy(finish.constants[1])
    if result.is_floating_point() == finish.as_uint8:
        return f"gives {result.dtype}, where they have {torch.uint8 if finish.as_uint8 else torch.float32}"
    if len(ours) in (1, len(theirs)) and torch.allclose(theirs, ours, atol=0.03):
        return ""
    return f"turns black into {theirs[0]:.2f}, where they have {ours[0]:.2f}"
