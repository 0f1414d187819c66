"""RandAugment, AutoAugment and AugMix. timm parses the policy; its operations are drawn here and run on our kernels."""

import functools
import math
import random
import re
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from datamodules.augment import kernels
from datamodules.augment.kernels import Colour
from datamodules.augment.timm_policies import auto_augment as timm
from datamodules.augment.views import Op
from datamodules.augment.warping import Matrix, rotation
from datamodules.decoding.media import Box
from datamodules.errors import SettingError
from datamodules.settings import Size

_LEVELS = np.arange(256)
_EXAMPLES = (
    "Use a timm policy such as 'rand-m9-mstd0.5-inc1', 'original', 'v0', '3a' or 'augmix-m5-w4-d2', or 'fixmatch'."
)

FIXMATCH = {
    **dict.fromkeys(("identity", "auto_contrast", "equalize"), (0, 0)),
    **dict.fromkeys(("brightness", "color", "contrast", "sharpness"), (0.05, 0.95)),
    **dict.fromkeys(("shear_x", "shear_y", "translate_x_rel", "translate_y_rel"), (-0.3, 0.3)),
    **{"posterize": (4, 8), "rotate": (-30, 30), "solarize": (0, 256)},
}
"""The operations and their ranges in Table 12 of Sohn et al., 2020."""


class FixMatch(NamedTuple):
    """Two operations at random strengths, then Cutout of a grey square of half the side."""

    interpolation: str

    def draw(self, size: Size, rng: random.Random) -> list[Op]:
        ops: list[Op] = []
        for name in rng.choices(list(FIXMATCH), k=2):
            value = (rng.randint if name == "posterize" else rng.uniform)(*FIXMATCH[name])  # type: ignore[arg-type]
            if name != "identity":
                ops.append(translate(getattr(timm, name), (value,), size, self.interpolation, (128, 128, 128)))
        side = min(size) // 2
        top, left = (rng.randrange(length) - side // 2 for length in size)
        return [*ops, ("cutout", Box(max(top, 0), max(left, 0), side + min(top, 0), side + min(left, 0)), 127)]


@functools.lru_cache(maxsize=64)
def parse(policy: str, size: Size, fill: Colour, interpolation: str) -> Any:
    if policy == "fixmatch":
        return FixMatch("bilinear" if interpolation == "random" else interpolation)
    # timm passes over sections that it does not understand, which would hide a typing mistake.
    for section in policy.split("-")[1:]:
        if not re.fullmatch(r"[a-z]+[\d.]+|t(weights|3aw?)", section):
            raise SettingError(f"auto_augment={policy!r} has the unknown section {section!r}. {_EXAMPLES}")
    options: dict[str, Any] = {"translate_const": int(min(size) * 0.45), "img_mean": fill}
    if interpolation != "random":
        options["interpolation"] = Image.Resampling[interpolation.upper()]
    try:
        if policy.startswith("rand"):
            return timm.rand_augment_transform(policy, options)
        if policy.startswith("augmix"):
            return timm.augment_and_mix_transform(policy, options | {"translate_pct": 0.3})
        return timm.auto_augment_transform(policy, options)
    except (AssertionError, ValueError) as error:
        raise SettingError(f"auto_augment={policy!r} is not valid ({error}). {_EXAMPLES}") from None


def draw(policy: Any, size: Size, rng: random.Random) -> list[Op]:
    """Call inside `kept_globals`: timm draws an operation's sign from the global generator."""
    if isinstance(policy, FixMatch):
        return policy.draw(size, rng)
    if isinstance(policy, timm.AugMixAugment):
        weights = [rng.gammavariate(policy.alpha, 1) for _ in range(policy.width)]
        share = rng.betavariate(policy.alpha, policy.alpha)
        chains: list[tuple[float, list[Op]]] = [(1 - share, [])]
        for weight in weights:
            depth = policy.depth if policy.depth > 0 else rng.randint(1, 3)
            chains.append((share * weight / sum(weights), _draw_ops(rng.choices(policy.ops, k=depth), size, rng)))
        return [("augmix", chains)]
    if isinstance(policy, timm.AutoAugment):
        return _draw_ops(rng.choice(policy.policy), size, rng)
    if policy.choice_weights is None:
        return _draw_ops(rng.choices(policy.ops, k=policy.num_layers), size, rng)
    weighted = np.random.default_rng(rng.getrandbits(64))
    return _draw_ops(weighted.choice(policy.ops, policy.num_layers, replace=False, p=policy.choice_weights), size, rng)


def _draw_ops(chosen: Any, size: Size, rng: random.Random) -> list[Op]:
    ops: list[Op] = []
    for op in chosen:
        if rng.random() > op.prob:
            continue
        magnitude = op.magnitude
        if op.magnitude_std == math.inf:
            magnitude = rng.uniform(0, magnitude)
        elif op.magnitude_std > 0:
            magnitude = rng.gauss(magnitude, op.magnitude_std)
        random.seed(rng.getrandbits(32))
        args: Any = op.level_fn(min(max(magnitude, 0), op.magnitude_max or 10), op.hparams) if op.level_fn else ()
        if op.aug_fn is timm.gaussian_blur_rand:  # it would draw while it runs
            ops.append(translate(timm.gaussian_blur, (rng.uniform(0.1, 2 * args[0]),), size, "", ()))
            continue
        resample = op.kwargs["resample"]
        resample = rng.choice(resample) if isinstance(resample, tuple | list) else resample
        new = translate(op.aug_fn, args, size, resample.name.lower(), op.kwargs["fillcolor"])
        if ops and ops[-1][0] == new[0] == "lookup":  # two tables make one, but deeper pixels take them in turn
            last = ops.pop()
            new = "lookup", new[1][last[1].astype(np.uint8)], [*(last[2] if len(last) > 2 else [last[1]]), new[1]]
        ops.append(new)
    return ops


def translate(function: Any, args: tuple[Any, ...], size: Size, interpolation: str, fill: Colour) -> Op:
    """Our operation for one of timm's."""
    value, (height, width) = args[0] if args else 0, size
    matrix: Matrix
    match function.__name__:
        case "auto_contrast" | "equalize":
            return (function.__name__,)
        case "invert":
            return "lookup", 255 - _LEVELS
        case "solarize":
            return "lookup", np.where(value > _LEVELS, _LEVELS, 255 - _LEVELS)
        case "solarize_add":
            return "lookup", np.where(_LEVELS < 128, np.minimum(_LEVELS + value, 255), _LEVELS)
        case "posterize":
            return "lookup", _LEVELS & -(1 << min(max(8 - value, 0), 8))
        case "brightness":
            return "lookup", kernels.blend_table(0, value)
        case "contrast" | "sharpness":
            return function.__name__, value
        case "color":
            return "saturation", value
        case "desaturate":
            return "saturation", min(max(1 - value, 0), 1)
        case "shear_x":
            matrix = 1, value, 0, 0, 1, 0
        case "shear_y":
            matrix = 1, 0, 0, value, 1, 0
        case "translate_x_rel" | "translate_x_abs":
            matrix = 1, 0, value * (width if function.__name__.endswith("rel") else 1), 0, 1, 0
        case "translate_y_rel" | "translate_y_abs":
            matrix = 1, 0, 0, 0, 1, value * (height if function.__name__.endswith("rel") else 1)
        case "rotate":
            matrix = rotation(value, size)
        case _:
            return "timm", function.__name__, *args
    return "affine", matrix, interpolation, fill
