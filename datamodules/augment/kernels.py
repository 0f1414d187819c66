"""Pixel operations on the CPU. Each matches Pillow's, and so timm's, to within rounding or the stated filter.

Moves take one `[H, W, 3 or 4]` frame. Operations take a `[T, H, W, 3]` clip, and those that depend on
statistics take them over the whole clip, so that it does not flicker. None changes its input.
"""

from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np
from PIL import Image

from datamodules import compiled
from datamodules.augment import float_kernels
from datamodules.augment.resizing import resize
from datamodules.augment.timm_policies import auto_augment
from datamodules.augment.warping import warp
from datamodules.decoding.media import Box

Colour = tuple[int, ...]

_LEVELS = np.arange(256, dtype=np.float32)


def window(frame: np.ndarray, box: Box, fill: Colour | None) -> np.ndarray:
    """Cut a box that may reach past the edges. Without a `fill`, the picture is mirrored there."""
    above, before = max(-box.top, 0), max(-box.left, 0)
    below, after = max(box.top + box.height - frame.shape[0], 0), max(box.left + box.width - frame.shape[1], 0)
    if not (above or before or below or after):
        return box.cut(frame)
    if fill is None:
        padded = np.pad(frame, ((above, below), (before, after), (0, 0)), "reflect")
    elif frame.dtype == np.uint8:
        padded = cv2.copyMakeBorder(frame, above, below, before, after, cv2.BORDER_CONSTANT, value=fill)
    else:
        shape = frame.shape[0] + above + below, frame.shape[1] + before + after, frame.shape[2]
        padded = np.full(shape, float_kernels.fitted(fill, shape[2]), np.float32)
        Box(above, before, *frame.shape[:2]).cut(padded)[:] = frame
    return Box(box.top + above, box.left + before, box.height, box.width).cut(padded)


MOVES: dict[str, Callable[..., np.ndarray]] = {
    "resize": resize,
    "window": window,
    "hflip": lambda frame: cv2.flip(frame, 1) if frame.dtype == np.uint8 else frame[:, ::-1],
    "vflip": lambda frame: frame[::-1],
    "transpose": lambda frame: cv2.transpose(frame) if frame.dtype == np.uint8 else frame.swapaxes(0, 1),
}


def _tall(clip: np.ndarray) -> np.ndarray:
    return clip.reshape(-1, *clip.shape[2:])


def _each(clip: np.ndarray, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    return function(clip[0])[None] if len(clip) == 1 else np.stack([function(frame) for frame in clip])


def lookup(clip: np.ndarray, table: np.ndarray) -> np.ndarray:
    """`table` is `[256]`, or `[256, 3]` for one a channel."""
    table = np.ascontiguousarray(table, np.uint8).reshape(256, 1, -1)
    if compiled.native is not None:
        compiled.native.lookup(np.ascontiguousarray(clip), out := np.empty(clip.shape, np.uint8), table)
        return out
    return cv2.LUT(clip.reshape(-1, clip.shape[2] * 3 // table.shape[2], table.shape[2]), table).reshape(clip.shape)


def blend_table(base: float, factor: float) -> np.ndarray:
    return np.clip(np.float32(base) + np.float32(factor) * (_LEVELS - np.float32(base)), 0, 255)


def _blend(base: np.ndarray, clip: np.ndarray, factor: float) -> np.ndarray:
    # The offset makes OpenCV round down, as Pillow does.
    return cv2.addWeighted(_tall(clip), factor, _tall(base), 1 - factor, -0.499).reshape(clip.shape)


def auto_contrast(clip: np.ndarray) -> np.ndarray:
    rows = clip.reshape(-1, 3 * clip.shape[2])  # long rows are reduced far more quickly than pixels
    low, high = rows.min(0).reshape(-1, 3).min(0), rows.max(0).reshape(-1, 3).max(0)
    scale, levels = 255 / np.maximum(high - low, 1).astype(float), np.arange(256)[:, None]
    return lookup(clip, np.where(low == high, levels, np.clip(levels * scale - low * scale, 0, 255)))


def equalize_table(counts: np.ndarray) -> np.ndarray:
    step = (counts.sum() - counts[counts > 0][-1]) // 255
    return np.minimum((step // 2 + np.cumsum(counts) - counts) // step, 255) if step else _LEVELS


def equalize(clip: np.ndarray) -> np.ndarray:
    counts = (cv2.calcHist([_tall(clip)], [channel], None, [256], [0, 256]) for channel in range(3))
    return lookup(clip, np.stack([equalize_table(each.ravel().astype(int)) for each in counts], axis=1))


def contrast(clip: np.ndarray, factor: float) -> np.ndarray:
    mean = cv2.mean(cv2.cvtColor(_tall(clip), cv2.COLOR_RGB2GRAY))[0]
    return lookup(clip, blend_table(int(mean + 0.5), factor))


def saturation(clip: np.ndarray, factor: float) -> np.ndarray:
    grey = cv2.cvtColor(cv2.cvtColor(_tall(clip), cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    return _blend(grey.reshape(clip.shape), clip, factor)


def _smoothed(frame: np.ndarray) -> np.ndarray:
    smooth = frame.copy()
    if compiled.native is not None:
        compiled.native.smooth(np.ascontiguousarray(frame), smooth, frame.shape[1])
    else:
        smooth[1:-1, 1:-1] = cv2.filter2D(frame, -1, float_kernels.SMOOTH)[1:-1, 1:-1]
    return smooth


def sharpness(clip: np.ndarray, factor: float) -> np.ndarray:
    return _blend(_each(clip, _smoothed), clip, factor)


def hue(clip: np.ndarray, turn: float) -> np.ndarray:
    if compiled.native is not None:
        compiled.native.hue(np.ascontiguousarray(clip), out := np.empty(clip.shape, np.uint8), int(turn * 255) % 255)
        return out
    # In float, as OpenCV's 8-bit hue is too coarse.
    turned = float_kernels.turn_hue(clip.astype(np.float32), int(turn * 255) / 255)
    return cv2.convertScaleAbs(_tall(turned)).reshape(clip.shape)


def blur(clip: np.ndarray, sigma: float) -> np.ndarray:
    return _each(clip, lambda frame: cv2.GaussianBlur(frame, (0, 0), sigma))


def augmix(clip: np.ndarray, chains: Sequence[tuple[float, Sequence[Any]]]) -> np.ndarray:
    mixed = np.zeros(clip.shape, np.float32)
    for weight, ops in chains:
        mixed += np.float32(weight) * apply(clip, ops)
    return (mixed + 1e-3).astype(np.uint8)


def through_timm(clip: np.ndarray, name: str, *args: Any) -> np.ndarray:
    """One of timm's operations that has no kernel here."""
    return _each(clip, lambda frame: np.array(getattr(auto_augment, name)(Image.fromarray(frame), *args)))


OPS: dict[str, Callable[..., np.ndarray]] = {
    "lookup": lambda clip, table, parts=(): lookup(clip, table),
    "auto_contrast": auto_contrast,
    "equalize": equalize,
    "contrast": contrast,
    "saturation": saturation,
    "sharpness": sharpness,
    "hue": hue,
    "blur": blur,
    "affine": lambda clip, *args: _each(clip, lambda frame: warp(frame, *args)),
    "cutout": float_kernels.cutout,
    "augmix": augmix,
    "timm": through_timm,
}


def apply(clip: np.ndarray, ops: Sequence[Any]) -> np.ndarray:
    if clip.dtype != np.uint8:
        return float_kernels.apply(clip, ops)
    for name, *args in ops:
        if name not in ("contrast", "saturation") or args[0] != 1:  # which jitter draws for a strength of 0
            clip = OPS[name](clip, *args)
    return clip
