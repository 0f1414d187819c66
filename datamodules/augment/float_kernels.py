"""The operations of `kernels` for `[T, H, W, C]` float32 pixels from 0 to 255. Nothing is rounded to 8 bits."""

from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np

from datamodules.augment.warping import Matrix, warp
from datamodules.decoding.pixels import LUMA

SMOOTH = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13


def fitted(values: Sequence[float], channels: int) -> Sequence[float]:
    """A colour or statistic of other channels, such as ImageNet's mean, is averaged."""
    return values if len(values) == channels else [sum(values) / len(values)] * channels


def _by_band(clip: np.ndarray, function: Callable[[np.ndarray, int], np.ndarray]) -> np.ndarray:
    """OpenCV takes few channels at once."""
    bands = range(clip.shape[3])
    return np.stack([np.dstack([function(np.ascontiguousarray(frame[..., at]), at) for at in bands]) for frame in clip])


def _lookup(clip: np.ndarray, table: np.ndarray, parts: Sequence[np.ndarray] = ()) -> np.ndarray:
    """Values between two levels land between their entries."""
    for each in parts or [table]:
        entries, levels = np.append(each, each[-1]).astype(np.float32), clip.astype(np.uint8)
        clip = entries.take(levels) + (clip - levels) * np.diff(entries).take(levels)
    return clip


def _blend(base: Any, clip: np.ndarray, factor: float) -> np.ndarray:
    return base + np.float32(factor) * (clip - base)


def _grey(clip: np.ndarray) -> np.ndarray:
    return clip @ LUMA[:, None] if clip.shape[3] == 3 else clip


def _auto_contrast(clip: np.ndarray) -> np.ndarray:
    low, high = clip.min((0, 1, 2)), clip.max((0, 1, 2))
    return np.where(high > low, (clip - low) * (255 / np.maximum(high - low, 1e-6)), clip)


def _equalize(band: np.ndarray) -> np.ndarray:
    _, places, counts = np.unique(band, return_inverse=True, return_counts=True)
    below = np.cumsum(counts) - counts
    return (255 * below / below[-1]).astype(np.float32)[places].reshape(band.shape) if len(counts) > 1 else band


def _sharpness(clip: np.ndarray, factor: float) -> np.ndarray:
    smooth = _by_band(clip, lambda band, _: cv2.filter2D(band, -1, SMOOTH))
    smooth[:, [0, -1]], smooth[:, :, [0, -1]] = clip[:, [0, -1]], clip[:, :, [0, -1]]
    return _blend(smooth, clip, factor)


def turn_hue(clip: np.ndarray, turn: float) -> np.ndarray:
    hsv: np.ndarray = cv2.cvtColor(clip.reshape(-1, *clip.shape[2:]), cv2.COLOR_RGB2HSV)
    hsv[..., 0] += turn * 360 % 360
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB).reshape(clip.shape)


def _affine(clip: np.ndarray, matrix: Matrix, interpolation: str, fill: Sequence[float]) -> np.ndarray:
    fills = fitted(fill, clip.shape[3])
    return _by_band(clip, lambda band, at: warp(band, matrix, interpolation, (fills[at],)))


def _blur(clip: np.ndarray, sigma: float) -> np.ndarray:
    return _by_band(clip, lambda band, _: cv2.GaussianBlur(band, (0, 0), sigma))


def cutout(clip: np.ndarray, box: Any, level: int) -> np.ndarray:
    clip = clip.copy()
    box.region(clip.transpose(0, 3, 1, 2))[:] = level
    return clip


OPS: dict[str, Callable[..., np.ndarray]] = {
    "lookup": _lookup,
    "auto_contrast": _auto_contrast,
    "equalize": lambda clip: _by_band(clip, lambda band, _: _equalize(band)),
    "contrast": lambda clip, factor: _blend(_grey(clip).mean((0, 1, 2)), clip, factor),
    "saturation": lambda clip, factor: _blend(_grey(clip), clip, factor),
    "sharpness": _sharpness,
    "hue": turn_hue,
    "blur": _blur,
    "affine": _affine,
    "cutout": cutout,
    "augmix": lambda clip, chains: np.sum([np.float32(weight) * apply(clip, ops) for weight, ops in chains], 0),
    "timm": lambda clip, name, radius: {"gaussian_blur": _blur}[name](clip, radius),
}


def apply(clip: np.ndarray, ops: Sequence[Any]) -> np.ndarray:
    for name, *args in ops:
        clip = OPS[name](clip, *args).clip(0, 255)
    return clip
