"""Rotation, shear and translation of one frame or band, as Pillow's affine transform does them."""

import math

import cv2
import numpy as np
from numpy.lib.stride_tricks import as_strided

from datamodules import compiled

Matrix = tuple[float, float, float, float, float, float]
"""Maps output to input coordinates, with pixel centres at halves, as Pillow's does."""

# Pillow's cubic weights for the pixels from -1 to 2, as polynomials in the fraction between pixels 0 and 1.
_CUBIC = np.array([[0, 1, 0, 0], [-1, 0, 1, 0], [2, -2, 1, -1], [-1, 1, -1, 1]])


def rotation(degrees: float, size: tuple[int, int]) -> Matrix:
    """Anticlockwise, about the centre."""
    cos, sin, y, x = math.cos(math.radians(degrees)), math.sin(math.radians(degrees)), size[0] / 2, size[1] / 2
    return cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y


def warp(frame: np.ndarray, matrix: Matrix, interpolation: str, fill: tuple[float, ...]) -> np.ndarray:
    """Pixels whose centre falls outside take `fill`; the others are not blended with it."""
    a, b, c, d, e, f = matrix
    height, width = frame.shape[:2]
    # The nudge makes a centre that falls on an edge go the way it does in Pillow.
    centred = np.array([[a, b, c + (a + b - 1) / 2 + 1e-4], [d, e, f + (d + e - 1) / 2 + 1e-4]])
    flag = {"nearest": cv2.INTER_NEAREST, "bilinear": cv2.INTER_LINEAR}.get(interpolation, cv2.INTER_CUBIC)
    size, inverse = (width, height), cv2.WARP_INVERSE_MAP
    simple = flag == cv2.INTER_CUBIC and frame.dtype == np.uint8
    if simple and (a, b, d, e) == (1, 0, 0, 1) and not (c and f):
        moved = _shift(frame, 1 if c else 0, c or f)
    elif simple and (a, d, e, f) == (1, 0, 1, 0):
        moved = _slide_rows(frame, b, c)
    elif simple and (a, b, c, e) == (1, 0, 0, 1):
        moved = cv2.transpose(_slide_rows(cv2.transpose(frame), d, f))
    else:
        moved = cv2.warpAffine(frame, centred, size, flags=flag | inverse, borderMode=cv2.BORDER_REPLICATE)
    blank = np.zeros((height, width), np.uint8)
    outside = cv2.warpAffine(blank, centred, size, flags=cv2.INTER_NEAREST | inverse, borderValue=(255,))
    filled_row = cv2.rectangle(np.empty_like(moved[:1]), (0, 0), size, fill, cv2.FILLED)
    return cv2.copyTo(filled_row.repeat(height, 0), outside, moved)


def _shift(frame: np.ndarray, axis: int, offset: float) -> np.ndarray:
    """A translation is one filter for all pixels. What lies outside is left unset, and takes the fill."""
    whole, fraction = divmod(offset, 1)
    weights = np.expand_dims(fraction ** np.arange(4) @ _CUBIC, 1 - axis)
    moved, whole, before = np.empty(frame.shape, np.uint8), int(whole), (slice(None),) * axis
    # The pixels that stay in sight, from -1 on, and one more before and two more after them for the filter.
    first, stop = max(whole, -1), frame.shape[axis] + min(whole, 0)
    if first < stop:
        part = frame[*before, max(first - 1, 0) : stop + 2]
        part = cv2.copyMakeBorder(part, 1 - axis, 0, axis, 0, cv2.BORDER_REPLICATE)
        # The offset makes OpenCV round down, as Pillow does.
        filtered = cv2.filter2D(part, -1, weights, None, (axis, 1 - axis), -0.499, cv2.BORDER_REPLICATE)
        moved[*before, first - whole : stop - whole] = filtered[*before, min(first + 1, 2) :][*before, : stop - first]
    return moved


def _slide_rows(frame: np.ndarray, slope: float, offset: float) -> np.ndarray:
    """A shear moves whole rows, which takes 4 weights a pixel where a rotation takes 16."""
    height, width = frame.shape[:2]
    whole, fraction = np.divmod(np.clip(slope * (np.arange(height) + 0.5) + offset, -width, width), 1)
    weights = (np.vander(fraction, 4, increasing=True) @ _CUBIC).astype(np.float32)
    if compiled.native is not None:
        out = np.empty(frame.shape, np.uint8)
        compiled.native.slide(np.ascontiguousarray(frame), out, whole.astype(np.int32), weights)
        return out
    margin = int(np.abs(whole).max()) + 2
    padded = cv2.copyMakeBorder(frame, 0, 0, margin, margin, cv2.BORDER_REPLICATE)
    starts = as_strided(padded, (height, 2 * margin - 2, 3 * (width + 3)), (padded.strides[0], 3, 1))
    rows = starts[np.arange(height), whole.astype(int) + margin - 1].astype(np.float32)
    taps = as_strided(rows, (height, 4, 3 * width), (rows.strides[0], 3 * rows.itemsize, rows.itemsize))
    moved = np.einsum("ykx,yk->yx", taps, weights)
    return moved.clip(0, 255, out=moved).astype(np.uint8).reshape(frame.shape)
