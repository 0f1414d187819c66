"""Ordered lists of steps that turn one image into its evaluation views, as retrieval benchmarks use them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from datamodules.augment import user_steps
from datamodules.augment.crops import cover, placed
from datamodules.augment.views import Op, View
from datamodules.decoding.media import Box
from datamodules.errors import SettingError, suggest
from datamodules.seeds import seed_globals
from datamodules.settings import MAX_SIDE, Size, as_size

_SIZED = ("resize", "shorter_side", "longer_side", "max_side", "pad_resize", "center_crop", "ten_crop")
_PLAIN = ("box", "two_flip", "bgr")
_GREY = (124, 116, 104)
_BLACK = (0, 0, 0)

_Partial = tuple[View, Size]
_Step = tuple[str, Size | tuple[float, ...] | None]


@dataclass(frozen=True)
class OwnStep:
    """A function of the user's, after the steps that make its input."""

    before: "ViewSteps"
    function: Callable[[Any], Any]

    def __call__(self, clip: np.ndarray, seed: int) -> list[np.ndarray]:
        """Call inside `kept_globals`."""
        seed_globals(seed)
        result = user_steps.call(self.function, user_steps.offer(clip, video=False), seed)
        images = result if isinstance(result, list | tuple) else [result]
        clips: list[Any] = [user_steps.as_clip(image, video=False, like=clip) for image in images]
        odd = [getattr(image, "dtype", type(image).__name__) for image, new in zip(images, clips) if new is None]
        if odd or not clips:
            raise SettingError(
                f"The step {getattr(self.function, '__name__', self.function)} in eval_views returned "
                f"{odd[0] if odd else 'no image'}. Return a Pillow image or a list of them. To work on tensors, use "
                "add_transform(position='normalized')."
            )
        return clips


@dataclass(frozen=True)
class ViewSteps:
    """Steps such as "shorter_side:256", "ten_crop:224", "resize:256x128" and "scales:1,0.7".

    Attributes:
        steps: Those after the user's last function, which are plain geometry.
        own: The user's functions. They need pixels, so the caller runs them first.
    """

    steps: tuple[_Step, ...]
    own: tuple[OwnStep, ...] = ()

    @staticmethod
    def parse(given: Sequence[Any]) -> "ViewSteps":
        steps: list[_Step] = []
        own: list[OwnStep] = []
        for each in [given] if isinstance(given, str) or callable(given) else given:
            if callable(each):
                own.append(OwnStep(ViewSteps(tuple(steps)), user_steps.in_mode(each, training=False)))
                steps = []
                continue
            steps.append(_parsed(each))
            if steps[-1][0] == "box" and (own or len(steps) > 1):
                raise SettingError("In eval_views, 'box' is in the original image's pixels. Put it first.")
        return ViewSteps(tuple(steps), tuple(own))

    def has(self, name: str) -> bool:
        return any(step == name for step, _ in self.steps) or any(step.before.has(name) for step in self.own)

    def views(
        self, box: Box, default: Size, interpolation: str, listed: Box | None = None, *, landmark: bool = False
    ) -> list[View]:
        """`box` is the whole image, and `listed` what the step "box" cuts from it.

        A `landmark` query must show its building at the size that it has in the gallery's images.
        """
        cut = listed if listed and self.steps[:1] == (("box", None),) else box
        views = [(View(cut, cut[2:], interpolation), cut[2:])]
        for name, value in self.steps:
            sides: Any = value or default
            if name == "max_side" or (name == "longer_side" and landmark and cut != box):
                views = [
                    _by_whole(name, sides, view, size, box[2:] if size == cut[2:] else size) for view, size in views
                ]
            else:
                views = [new for view, size in views for new in _step(name, sides, view, size)]
        return [view for view, _ in views]


def bgr_statistics(mean: Sequence[float] | None, std: Sequence[float] | None) -> tuple[list[float], list[float]]:
    """The user's red, green and blue values in the order of "bgr". Caffe's models take 0 to 255, less the mean."""
    return list(mean or [value / 255 for value in _GREY])[::-1], list(std or [1 / 255] * 3)[::-1]


def _parsed(text: Any) -> _Step:
    name, _, value = str(text).replace(" ", "").partition(":")
    known = (*_SIZED, *_PLAIN, "scales")
    if name not in known:
        raise SettingError(
            f"eval_views has the step {text!r}.{suggest(name, known)} The steps are {', '.join(known)}, or a function."
        )
    try:
        if name == "scales":
            scales = tuple(float(scale) for scale in value.replace("/", ",").split(","))
            if not all(0 < scale <= 8 for scale in scales):
                raise ValueError
            return name, scales
        if value and name in _PLAIN:
            raise ValueError
        sides = [int(side) for side in value.split("x")] if value else None
        return name, (sides and as_size(name, sides if len(sides) > 1 else sides[0])) or None
    except ValueError:
        raise SettingError(
            f"eval_views has the step {text!r}. Write it like 'resize:224', 'resize:256x128', 'scales:1,0.7' or 'box'."
        ) from None


def _by_whole(name: str, sides: Size, view: View, size: Size, whole: Size) -> _Partial:
    """Resize a view by as much as fits the whole image into `sides`."""
    scale = min(sides[0] / whole[0], sides[1] / whole[1], 1 if name == "max_side" else MAX_SIDE)
    return _resized(view, (round(size[0] * scale), round(size[1] * scale)))


def _step(name: str, value: tuple, view: View, size: Size) -> list[_Partial]:
    match name:
        case "resize":
            return [_resized(view, value)]
        case "shorter_side":
            return [_resized(view, cover(size, value))]
        case "scales":
            return [_resized(view, (round(size[0] * scale), round(size[1] * scale))) for scale in value]
        case "longer_side" | "pad_resize":
            tall = size[0] * value[1] >= size[1] * value[0]
            fitted = (value[0], size[1] * value[0] // size[0]) if tall else (size[0] * value[1] // size[1], value[1])
            view, size = _resized(view, fitted)
            return [(view, size) if name == "longer_side" else _cut(view, placed(size, value), _GREY)]
        case "center_crop":
            return [_cut(view, placed(size, value), _BLACK)]
        case "two_flip":
            return [(view, size), (_then(view, ("hflip",)), size)]
        case "ten_crop":
            corners = [Box(top, left, *value) for top in (0, size[0] - value[0]) for left in (0, size[1] - value[1])]
            sides = view, _then(view, ("hflip",))
            return [_cut(side, box, _BLACK) for side in sides for box in (*corners, placed(size, value))]
    return [(view, size)]


def _then(view: View, move: Op) -> View:
    return replace(view, moves=(*view.moves, move))


def _cut(view: View, box: Box, fill: tuple[int, ...]) -> _Partial:
    return _then(view, ("window", box, fill)), (box.height, box.width)


def _resized(view: View, size: Size) -> _Partial:
    size = min(max(size[0], 1), MAX_SIDE), min(max(size[1], 1), MAX_SIDE)
    if view.moves or view.size != view.box[2:]:
        return _then(view, ("resize", size, view.interpolation)), size
    return replace(view, size=size), size
