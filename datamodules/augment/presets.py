"""The views of published self-supervised and semi-supervised methods, as options of `Augment`."""

from collections.abc import Callable
from typing import Any

_Options = list[dict[str, Any]]
_SMALL = 32
_CROP_AND_FLIP = {"crop": "resized", "hflip": 0.5}
"""Stated, so that no task's defaults take their place."""


def _simclr(size: int) -> _Options:
    """Chen et al., 2020, appendix A. For CIFAR, appendix B.9 halves the colour and drops the blur."""
    jitter, blur = ((0.4, 0.4, 0.4, 0.1), 0.0) if size <= _SMALL else ((0.8, 0.8, 0.8, 0.2), 0.5)
    return [
        _CROP_AND_FLIP | {"color_jitter": jitter, "color_jitter_prob": 0.8, "grayscale_prob": 0.2, "blur_prob": blur}
    ] * 2


def _dino(size: int) -> _Options:
    """Caron et al., 2021, with the defaults of their code: two global crops and eight local ones."""
    colour = _CROP_AND_FLIP | {"color_jitter": (0.4, 0.4, 0.2, 0.1), "color_jitter_prob": 0.8, "grayscale_prob": 0.2}
    return [
        colour | {"scale": (0.4, 1.0), "blur_prob": 1.0},
        colour | {"scale": (0.4, 1.0), "blur_prob": 0.1, "solarize_prob": 0.2},
        *[colour | {"scale": (0.05, 0.4), "blur_prob": 0.5, "size": max(round(size * 96 / 224), 1)}] * 8,
    ]


def _fixmatch(size: int) -> _Options:
    """Sohn et al., 2020, section 2.3: a flip and a shift of up to an eighth, and then RandAugment with Cutout."""
    weak = _CROP_AND_FLIP | {"crop": "padded", "padding": size // 8, "padding_mode": "reflect"}
    return [weak, weak | {"auto_augment": "fixmatch"}]


PRESETS: dict[str, Callable[[int], _Options]] = {"simclr": _simclr, "dino": _dino, "fixmatch": _fixmatch}
