"""The user's own transforms and hooks.

Images reach them as Pillow images, clips as `[T, 3, H, W]` uint8 tensors, and other pixels as `[C, H, W]` floats.
"""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from datamodules.augment.generators import is_albumentations
from datamodules.decoding.images import as_pixels

STAGES = ("decoded", "cropped", "augmented", "normalized")
_NEED_CARE = ("Lambda", "RandomOrder", "RandomChoice", "VideoClassification")
_MODES = {True: ("set_train", "train"), False: ("set_eval", "eval")}


@dataclass(frozen=True)
class Hook:
    function: Callable[..., Any]
    stage: str
    with_label: bool = False


def in_mode(function: Any, *, training: bool) -> Any:
    """A callable with training and evaluation modes gets a copy in the right one."""
    method = next((name for name in _MODES[training] if callable(getattr(function, name, None))), None)
    if method is not None:
        function = copy.deepcopy(function)
        getattr(function, method)()
    return function


def draws_from_torch_alone(transform: Any) -> bool:
    """Whether it is made only of torchvision's own steps, which use no other generator."""
    kind = type(transform)
    if not kind.__module__.startswith("torchvision.transforms") or kind.__name__ in _NEED_CARE:
        return False
    steps = getattr(transform, "transforms", ())
    return isinstance(steps, Iterable) and all(map(draws_from_torch_alone, steps))


def offer(clip: np.ndarray, *, video: bool) -> Any:
    if clip.dtype != np.uint8:
        return torch.from_numpy(np.divide(clip[0].transpose(2, 0, 1), np.float32(255), order="C"))
    return torch.from_numpy(clip.transpose(0, 3, 1, 2).copy()) if video else Image.fromarray(clip[0])


def call(function: Any, value: Any, seed: int) -> Any:
    """Call a transform in the way its library expects. The global generators are already seeded."""
    if not is_albumentations(function):
        result = function(value)
        # torchvision's video weights put channels first, which a clip of three frames would not show.
        return result.transpose(0, 1) if type(function).__name__ == "VideoClassification" else result
    if hasattr(function, "set_random_seed"):  # it has generators of its own
        function.set_random_seed(seed % 2**32)
    if not isinstance(value, Tensor) or value.ndim < 3:
        return function(image=np.array(value))["image"]
    name = "images" if value.ndim == 4 else "image"
    return function(**{name: value.movedim(-3, -1).contiguous().numpy()})[name]


def as_views(result: Any, *, video: bool) -> list[Any]:
    """A list of several images or clips is that many views. A list of frames is one clip."""
    if not isinstance(result, list | tuple) or hasattr(result, "_fields"):
        return [result]
    kinds = {Image.Image if isinstance(each, Image.Image) else getattr(each, "ndim", None) for each in result}
    if not video and Image.Image in kinds and kinds <= {Image.Image, 3}:  # which no batch could hold as they are
        return list(result)
    return list(result) if len(result) > 1 and kinds == {3 + video} else [result]


def divides_by_255(transform: Any) -> bool:
    """Whether it has the `Normalize` of Albumentations with that default."""
    if not is_albumentations(transform):
        return False
    standard = getattr(transform, "normalization", "standard") == "standard"
    own = type(transform).__name__ == "Normalize" and standard and transform.max_pixel_value == 255
    return own or any(map(divides_by_255, getattr(transform, "transforms", ())))


def in_order(result: Any, offered: Any) -> Any:
    """A finished image or clip with the axes of what was `offered`: `[C, H, W]` or `[T, C, H, W]`."""
    video = getattr(offered, "ndim", None) == 4
    if video and isinstance(result, list) and result and all(getattr(each, "ndim", 0) == 3 for each in result):
        result = torch.stack(result) if isinstance(result[0], Tensor) else np.stack(result)
    if not isinstance(result, Tensor | np.ndarray) or result.ndim != 3 + video:
        return result
    if isinstance(result, np.ndarray):
        if result.dtype.kind != "f":  # still to be normalised
            return result
        result = torch.from_numpy(np.array(result, np.float32))
    counts = {1, 3, offered.shape[-3] if isinstance(offered, Tensor) else 3}
    if result.shape[-1] in counts and result.shape[-3] not in counts:
        return result.movedim(-1, -3)
    if video and len(result) in counts:  # frames first, or channels?
        swapped = result.shape[1] not in counts or len(result) != result.shape[1] == len(offered)
        return result.transpose(0, 1) if swapped else result
    return result


def as_clip(value: Any, *, video: bool, like: np.ndarray | None = None) -> np.ndarray | None:
    """`[T, H, W, C]` pixels, if that is what the value holds. They are 8-bit RGB, or `like` the given ones."""
    if like is not None and like.dtype != np.uint8:
        value = in_order(value, torch.from_numpy(like[0]).permute(2, 0, 1))
        fits = isinstance(value, Tensor) and value.is_floating_point() and value.shape[:-2] == like.shape[3:]
        return (
            (value.detach().float() * 255).clamp_(0, 255).permute(1, 2, 0).contiguous().numpy()[None] if fits else None
        )
    frames = value if video and isinstance(value, Tensor | np.ndarray | list) and len(value) else [value]
    if video and getattr(value, "ndim", 4) != 4:
        return None
    pixels = [as_pixels(frame) for frame in frames]
    return None if any(frame is None for frame in pixels) else np.stack(pixels)  # type: ignore[arg-type]
