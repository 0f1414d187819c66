"""`backend="timm"`: timm's own transform for an Augment's settings."""

import functools
from collections.abc import Callable
from typing import Any

from datamodules.augment.options import Augment
from datamodules.errors import MediaError
from datamodules.settings import Size

_MOST_PIXELS = 2**26


@functools.lru_cache(maxsize=64)
def timm_transform(augment: Augment, size: Size, *, training: bool, may_flip: bool) -> Callable[[Any], Any]:
    from timm.data.transforms_factory import transforms_imagenet_eval, transforms_imagenet_train

    shared: dict[str, Any] = {"img_size": size, "mean": augment.mean, "std": augment.std}
    if not training:
        return transforms_imagenet_eval(
            crop_pct=augment.share(size),
            crop_mode=str(augment.crop_mode),
            interpolation=augment.steady_interpolation,
            **shared,
        )
    shared |= {"scale": augment.scale, "ratio": augment.ratio}
    return transforms_imagenet_train(
        hflip=(augment.hflip or 0) * may_flip,
        vflip=augment.vflip * may_flip,
        color_jitter=augment.jitter or None,  # type: ignore[arg-type]
        color_jitter_prob=None if augment.color_jitter_prob == 1 else augment.color_jitter_prob,
        force_color_jitter=augment.force_color_jitter,
        grayscale_prob=augment.grayscale_prob,
        gaussian_blur_prob=augment.blur_prob,
        auto_augment=augment.auto_augment,
        interpolation=str(augment.interpolation),
        re_prob=augment.erase_prob,
        re_mode=augment.erase_mode,
        re_count=augment.erase_count,
        **shared,
    )


def check_timm_can_resize(source: Size, size: Size, crop_mode: str | None) -> None:
    """timm resizes the whole image before it crops, so a thin one grows huge, or loses its shorter side."""
    least, most = sorted(side / own for side, own in zip(size, source))
    huge = crop_mode == "center" and most**2 * source[0] * source[1] > _MOST_PIXELS
    if huge or (crop_mode == "border" and least * min(source) <= 0.5):
        raise MediaError(
            f"at {source[1]:,} x {source[0]:,} pixels it is too thin for backend='timm'; use backend='fast'"
        )
