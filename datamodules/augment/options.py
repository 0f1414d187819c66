"""The timm recipe as settings: their defaults, their checks and the evaluation crop that they state."""

import copy
import dataclasses
import importlib
import math
from collections.abc import Sequence
from typing import Any

from datamodules.augment import crops, erasing, policies
from datamodules.augment.model_configs import model_config
from datamodules.augment.presets import PRESETS
from datamodules.augment.resizing import INTERPOLATIONS
from datamodules.augment.views import View
from datamodules.decoding.media import Box
from datamodules.errors import SettingError
from datamodules.settings import MAX_SIDE, Size, as_range, as_size, check_choice, check_count, check_number, settings

_TRAINING = {"crop": "resized", "hflip": 0.5}
_EVALUATION = {"interpolation": "bicubic", "crop_pct": 0.875, "crop_mode": "center"} | {
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
}
_USUAL = _TRAINING | _EVALUATION
_FOR_EVALUATION = {*_EVALUATION, "model", "backend", "size", "eval_size", "eval_short_side"}
_NOT_IN_TIMM = "quarter_turns", "rotate", "mosaic", "solarize_prob", "eval_short_side"


@settings
class Augment:
    """How pixels are prepared, in training and in evaluation. The default is a random resized crop and a flip.

    For numbers to regress, the default is the whole picture, resized and not flipped, in evaluation too.

    Args:
        size: Of the training crop, as an integer or (height, width). The DataModule's `image_size` by default.
        crop: In training: "resized" for a random resized crop, "padded" for CIFAR's random crop of the padded
            image, "rescaled" for a random crop of the randomly rescaled image, or "center" for the evaluation
            crop. "letterbox" fits the whole picture in and pads it, in evaluation too, and "jittered" does so at a
            random scale. "resized" by default, "rescaled" in segmentation and "jittered" in detection.
        scale: The range of a resized crop's share of the area.
        ratio: The range of a resized crop's width over its height.
        rescale: The range of a rescaled or jittered crop's factor. At 1, the image just covers a rescaled crop and
            just fits a jittered one, or with crop_mode="own" keeps its size.
        short_side: In place of `rescale`, the range of the rescaled image's shorter side in pixels, as in video
            recipes. It selects crop="rescaled".
        padding: Pixels on each side of a padded crop.
        padding_mode: "black", or "reflect" for a mirror image.
        hflip: The probability of a left-right flip: 0.5 by default, and 0 for regression.
        vflip: The probability of an upside-down flip.
        quarter_turns: Turn by 0, 90, 180 or 270 degrees at random, for data that has no up.
        rotate: Rotate by up to this many degrees either way; 180 gives any angle. Corners take the mean colour.
        mosaic: The probability of making an image from parts of four, where masks, boxes or the like follow it.
        auto_augment: A timm policy, such as "rand-m9-mstd0.5-inc1", "original", "v0", "3a" or "augmix-m5-w4", or
            "fixmatch" for that paper's RandAugment and Cutout.
        color_jitter: One strength for brightness, contrast and saturation, or those three and optionally hue.
            As in timm, a policy other than "3a" turns it off unless `force_color_jitter` is set.
        color_jitter_prob: The probability of colour jitter.
        force_color_jitter: Apply colour jitter together with a policy.
        grayscale_prob: The probability of removing colour.
        blur_prob: The probability of a Gaussian blur.
        solarize_prob: The probability of inverting all values in the brighter half.
        erase_prob: The probability of random erasing.
        erase_mode: "pixel" for noise, "rand" for one random colour, "const" for the mean colour.
        erase_count: The most boxes erased in one image.
        model: A timm model or its name. It supplies the five settings below, and the DataModule's `image_size`,
            where they are not given.
        interpolation: "bicubic" (the default), "bilinear", "nearest", "lanczos", "box", "hamming" or "random".
        mean: Per channel, for pixels from 0 to 1. ImageNet's by default, or their average for other channels.
        std: Likewise.
        crop_pct: The evaluation crop's share of the resized side: 0.875 by default, 1 with a padded crop.
            "swin" means 0.875 up to 224 pixels and 0.95 above.
        crop_mode: In evaluation: "center" (the default), "squash" or "border", as in timm, or "own" to leave
            each image as it is.
        eval_size: Of the evaluation crop. The DataModule's `image_size` by default.
        eval_short_side: In place of `crop_pct`, the shorter side that evaluation resizes to before it crops. By
            default the least of `short_side`, if that is given.
        backend: "timm" runs timm's own Pillow transform in place of the fast kernels.
    """

    size: int | Sequence[int] | None = None
    crop: str | None = None
    scale: Sequence[float] = (0.08, 1.0)
    ratio: Sequence[float] = (3 / 4, 4 / 3)
    rescale: Sequence[float] = (0.5, 2.0)
    short_side: Sequence[int] | None = None
    padding: int = 4
    padding_mode: str = "black"
    hflip: float | None = None
    vflip: float = 0.0
    quarter_turns: bool = False
    rotate: float = 0.0
    mosaic: float = 0.0
    auto_augment: str | None = None
    color_jitter: float | Sequence[float] | None = None
    color_jitter_prob: float = 1.0
    force_color_jitter: bool = False
    grayscale_prob: float = 0.0
    blur_prob: float = 0.0
    solarize_prob: float = 0.0
    erase_prob: float = 0.0
    erase_mode: str = "pixel"
    erase_count: int = 1
    model: Any = None
    interpolation: str | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    crop_pct: float | str | None = None
    crop_mode: str | None = None
    eval_size: int | Sequence[int] | None = None
    eval_short_side: int | None = None
    backend: str = "fast"

    @staticmethod
    def preset(name: str, size: int = 224) -> "list[Augment]":
        """A paper's views, to change and pass as `views`: "simclr", "dino" or "fixmatch", for images of this size."""
        check_choice("views", name, PRESETS)
        return [Augment(**dict(options, size=options.get("size", size))) for options in PRESETS[name](size)]

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self).update({name: value, "_filled": vars(self).get("_filled", frozenset()) - {name}})

    def __post_init__(self) -> None:
        self._fill_in({})

    def with_defaults(self, **defaults: Any) -> "Augment":
        """A copy with a task's own `crop`, `hflip`, `crop_pct` or `crop_mode`, wherever the user has left them open."""
        other = copy.copy(self)
        other._fill_in(vars(self)["_task"] | defaults)
        return other

    def for_regression(self) -> "Augment":
        # A crop or a flip may change the number, so there is only what the user chose.
        other = self.with_defaults(hflip=0.0, crop="center" if self.backend == "fast" else "resized")
        whole = other.crop == "center" and not (self.given("crop_pct") or self.eval_short_side)
        return other.with_defaults(crop_pct=1.0, crop_mode="squash") if whole else other

    def given(self, name: str) -> Any:
        # A setting as the user gave it, or None if it was filled in.
        return None if name in vars(self)["_filled"] else getattr(self, name)

    def changes(self, *, training: bool) -> list[str]:
        # The settings that differ from their defaults: those that only training uses, or the others.
        chosen = (each for each in dataclasses.fields(self) if (each.name in _FOR_EVALUATION) != training)
        return [
            each.name for each in chosen if self.given(each.name) not in (None, _TRAINING.get(each.name, each.default))
        ]

    def _fill_in(self, task: dict[str, Any]) -> None:
        """It can run again, so that what was filled in follows a later change of `model` or `crop`."""
        known = vars(self)
        if "_config" not in known or self.model != known["_config"].get("architecture"):
            known["_config"] = model_config(self.model)
            self.model = known["_config"].get("architecture")
        shaped = tuple(as_range("scale", self.scale)) + tuple(as_range("ratio", self.ratio)) != (0.08, 1, 3 / 4, 4 / 3)
        usual = _USUAL | {name: known["_config"][name] for name in _USUAL if known["_config"].get(name)} | task
        usual |= ({"crop": "resized"} if shaped else {}) | ({"crop_pct": 1.0} if self.crop == "padded" else {})
        usual |= {"crop": "rescaled"} if self.short_side else {}
        usual |= {"crop_pct": 1.0, "crop_mode": "border"} if self.crop in ("letterbox", "jittered") else {}
        filled = {name for name in _USUAL if known[name] is None or name in known.get("_filled", ())}
        known.update({name: usual[name] for name in filled}, _filled=frozenset(filled), _task=task)
        known.update(mean=_per_channel("mean", self.mean, -255), std=_per_channel("std", self.std, 1e-6))
        self._check()

    def _check(self) -> None:
        check_choice("crop", self.crop, ("resized", "padded", "rescaled", "jittered", "center", "letterbox"))
        check_choice("padding_mode", self.padding_mode, ("black", "reflect"))
        check_choice("quarter_turns", self.quarter_turns, (False, True))
        check_number("rotate", self.rotate, 0, 180)
        self._check_sizes()
        check_choice("interpolation", self.interpolation, (*INTERPOLATIONS, "random"))
        check_choice("crop_mode", self.crop_mode, ("center", "squash", "border", "own"))
        check_choice("erase_mode", self.erase_mode, erasing.MODES)
        check_choice("backend", self.backend, ("fast", "timm"))
        check_count("padding", self.padding, 0)
        check_count("erase_count", self.erase_count)
        for name in (
            "hflip",
            "vflip",
            "mosaic",
            "color_jitter_prob",
            "grayscale_prob",
            "blur_prob",
            "solarize_prob",
            "erase_prob",
        ):
            check_number(name, getattr(self, name), 0, 1)
        if self.crop_pct != "swin":
            check_number("crop_pct", self.crop_pct, 0.1, 2)
        self.scale, self.ratio = as_range("scale", self.scale, 0, 1), as_range("ratio", self.ratio, 1e-3)
        self.rescale = as_range("rescale", self.rescale, 0.01, 100)
        self.fill = tuple(min(max(round(255 * value), 0), 255) for value in self.mean or ())
        if isinstance(self.color_jitter, Sequence):
            self.color_jitter = tuple(self.color_jitter)
        jitter = self.color_jitter or ()
        self.jitter = tuple(jitter) if isinstance(jitter, Sequence) else (jitter,) * 3
        if len(self.jitter) not in (0, 3, 4):
            raise SettingError(
                f"color_jitter={jitter!r} must be one number, or (brightness, contrast, saturation[, hue])."
            )
        for strength, most in zip(self.jitter, (10, 10, 10, 0.5)):
            check_number("color_jitter", strength, 0, most)
        if self.auto_augment:
            policies.parse(str(self.auto_augment), (224, 224), self.fill, str(self.interpolation))
            if not (self.force_color_jitter or "3a" in self.auto_augment):
                self.jitter = ()
        if self.backend == "timm" and (self.crop != "resized" or self.crop_mode == "own"):
            raise SettingError(f"timm has no crop={self.crop!r} with crop_mode={self.crop_mode!r}. Use backend='fast'.")
        if self.backend == "timm":
            for name in (name for name in _NOT_IN_TIMM if getattr(self, name)):
                raise SettingError(f"timm has no `{name}`. Use backend='fast'.")
            if self.auto_augment == "fixmatch":
                raise SettingError("timm has no auto_augment='fixmatch'. Use backend='fast'.")
            importlib.import_module("timm")  # once, and not in each forked worker

    def _check_sizes(self) -> None:
        for name in (name for name in ("size", "eval_size", "eval_short_side") if getattr(self, name) is not None):
            as_size(name, getattr(self, name))
        check_count("eval_short_side", self.eval_short_side, optional=True)
        if self.eval_short_side and (self.given("crop_pct") or self.crop_mode != "center"):
            raise SettingError("`eval_short_side` takes the place of `crop_pct` and `crop_mode`. Give it alone.")
        if self.short_side is not None:
            self.short_side = as_range("short_side", self.short_side, 1, MAX_SIDE)  # type: ignore[assignment]
            if self.crop != "rescaled":
                raise SettingError(f"`short_side` is for crop='rescaled', but crop={self.crop!r}. Drop one.")

    def check_channels(self, count: int, *, training: bool, view: bool = False) -> None:
        for name in ("mean", "std"):
            if len(values := self.given(name) or ()) != count and len(set(values)) > 1:
                raise SettingError(
                    f"`{name}` has {len(values)} values, but the pixels have {count} channel{'s' * (count > 1)}. "
                    "Give one for each, as `dm.mean_std()` does, or one for all."
                )
        needing = {
            f"color_jitter={self.color_jitter!r}, whose saturation and hue": any(self.jitter[2:]),
            f"grayscale_prob={self.grayscale_prob}, whose grey values": self.grayscale_prob,
            f"auto_augment={self.auto_augment!r}, whose colour operations": self.auto_augment and count != 1,
        }
        for setting in (setting for setting, used in needing.items() if used and training and count != 3):
            preset = " `Augment.preset` gives a preset's views as a list, for you to change." if view else ""
            raise SettingError(
                f"{'One of `views`' if view else '`augment`'} has {setting} need RGB, but the pixels have "
                f"{count} channel{'s' * (count > 1)}. Leave it out. color_jitter=(0.4, 0.4, 0) changes only brightness "
                f"and contrast, and suits any.{preset}"
            )

    @property
    def model_size(self) -> Size | None:
        if self.size is not None:
            return as_size("size", self.size)
        return tuple(vars(self)["_config"].get("input_size", ())[1:]) or None

    def share(self, size: Size) -> float:
        # `crop_pct` as a number.
        return (0.875 if max(size) <= 224 else 0.95) if self.crop_pct == "swin" else float(self.crop_pct or 1)

    @property
    def steady_interpolation(self) -> str:
        return "bilinear" if self.interpolation == "random" else str(self.interpolation)

    def short_side_for(self, size: Size) -> int | None:
        # What evaluation resizes the shorter side to, if that takes the place of `crop_pct`.
        implied = self.short_side if self.crop_mode == "center" and not self.given("crop_pct") else None
        return self.eval_short_side or (max(int(implied[0]), *size) if implied else None)

    def evaluation_view(self, box: Box, size: Size, along: float = 0.5) -> View:
        if self.crop_mode == "own":
            return View(box, box[2:], self.steady_interpolation)
        fill = self.fill if self.crop_mode == "border" else (0, 0, 0)
        outer = math.floor(size[0] / self.share(size)), math.floor(size[1] / self.share(size))
        outer = (side, side) if (side := self.short_side_for(size)) else outer
        return crops.evaluation_view(box, size, outer, str(self.crop_mode), self.steady_interpolation, fill, along)


def _per_channel(name: str, given: Any, low: float) -> tuple[float, ...]:
    values = tuple(given) if hasattr(given, "__len__") else (given,)
    values = tuple(value.item() if hasattr(value, "item") else value for value in values)
    if not values:
        raise SettingError(f"{name}={given!r} must be one number, or one for each channel.")
    for value in values:
        check_number(name, value, low)
    return tuple(float(value) for value in values) * (3 if len(values) == 1 else 1)
