"""What is put behind transparent pixels."""

import cv2
import numpy as np

_GROUNDS = 255, 0, 128
_NEAR = 40
"""Levels within which a colour does not stand out from a ground."""
_MOST_HIDDEN = 0.2


def on_ground(values: np.ndarray, colour: tuple[int, ...] | None) -> np.ndarray:
    """`[H, W, C]` values whose last band is alpha, without it. `colour` is by default what `ground_for` gives."""
    picture, full = values[..., :-1], full_scale(values)
    if values[..., -1].min() >= full or not (colour := ground_for(values) if colour is None else colour):
        return picture
    opacity = values[..., -1] / np.float32(full)
    behind = np.array(colour[:1] if len(set(colour)) == 1 else colour, np.float32) * (full / 255)
    return like(behind + (picture - behind) * opacity[..., None], values)


def ground_for(values: np.ndarray) -> tuple[int, ...]:
    """White, unless that hides much of the drawing's outline. Then black, or else grey. Empty if alpha is unused."""
    picture, level = values[..., :-1], full_scale(values) / 255
    if not (opacity := values[..., -1] / np.float32(full_scale(values))).any():  # some programs leave it at zero
        return ()
    outline = (opacity > 0) & (cv2.erode(opacity, np.ones((3, 3), np.uint8)) < 1)
    colours, weights = picture[outline] / np.float32(level), opacity[outline]
    hidden = [weights[(np.abs(colours - ground) < _NEAR).all(1)].sum() for ground in _GROUNDS]
    return (_GROUNDS[np.argmin(np.maximum(hidden, _MOST_HIDDEN * weights.sum()))],)


def is_measured(alpha: np.ndarray) -> bool:
    """Whether a band is mostly neither clear nor opaque. GDAL calls any fourth band alpha, near infrared too."""
    return bool(((alpha > 0) & (alpha < full_scale(alpha))).mean() > 0.5)


def full_scale(values: np.ndarray) -> float:
    return 1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max


def like(values: np.ndarray, stored: np.ndarray) -> np.ndarray:
    """Computed values, in the number type of the stored ones."""
    if stored.dtype.kind != "f":
        values = np.rint(values).clip(np.iinfo(stored.dtype).min, np.iinfo(stored.dtype).max)
    return values.astype(stored.dtype)
