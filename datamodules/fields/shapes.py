"""An object's polygons or run lengths, drawn straight at the output's size and only where the object is."""

import math
from typing import Any, NamedTuple

import cv2
import numpy as np
from pycocotools import mask as coco_masks

from datamodules.augment import polygons
from datamodules.augment.views import View
from datamodules.decoding.media import Box
from datamodules.errors import DataError

_FARTHEST = 2_000_000
"""pycocotools takes memory for every pixel of an outline, even out of sight."""


class Patch(NamedTuple):
    """The part of an instance mask that lies in `box`, as ones and zeros. All else is empty."""

    box: Box
    pixels: np.ndarray

    @property
    def corners(self) -> tuple[int, int, int, int]:
        """Left, top, right and bottom of the pixels that are set."""
        left, top, width, height = cv2.boundingRect(self.pixels)
        left, top = left + self.box.left, top + self.box.top
        return left, top, left + width, top + height


EMPTY = Patch(Box(0, 0, 0, 0), np.zeros((0, 0), np.uint8))


class Painter:
    """Draws shapes, in the form that COCO has them, as one view shows them."""

    def __init__(self, view: View) -> None:
        self._matrix, self._size, sight = view.matrix, view.output_size, view.sight
        self._bounds = [round(edge) for edge in polygons.bounds(sight)]
        self._sight = np.zeros(self._size, np.uint8) if view.turned else None
        if self._sight is not None:
            box, pixels = self._filled([np.array(sight)])
            box.cut(self._sight)[:] = pixels

    def __call__(self, shape: Any) -> tuple[Patch, float]:
        """What is in sight, and how many of the output's pixels the whole shape would cover."""
        patch, area = self._runs(shape) if isinstance(shape, dict) else self._polygons(shape)
        if self._sight is not None:
            patch = Patch(patch.box, patch.pixels & patch.box.cut(self._sight))
        (a, b, _), (d, e, _) = self._matrix.tolist()
        return patch, area * abs(a * e - b * d)

    def _moved(self, points: np.ndarray) -> np.ndarray:
        return points @ self._matrix[:, :2].T + self._matrix[:, 2]

    def _in_sight(self, left: float, top: float, right: float, bottom: float) -> Box | None:
        left, top = max(math.floor(left), self._bounds[0]), max(math.floor(top), self._bounds[1])
        right, bottom = min(math.ceil(right), self._bounds[2]), min(math.ceil(bottom), self._bounds[3])
        return Box(top, left, bottom - top, right - left) if left < right and top < bottom else None

    def _polygons(self, shape: list[list[float]]) -> tuple[Patch, float]:
        parts = [np.array(part[: len(part) // 2 * 2], float).reshape(-1, 2) for part in shape if len(part) >= 6]
        area = sum(cv2.contourArea(part.astype(np.float32)) for part in parts)
        return self._filled(list(map(self._moved, parts))) if parts else EMPTY, area

    def _filled(self, parts: list[np.ndarray]) -> Patch:
        if not all(np.abs(part).max() < _FARTHEST for part in parts):
            raise DataError(f"an object's polygon reaches over {_FARTHEST:,} pixels past the input. Correct it.")
        runs = coco_masks.merge(coco_masks.frPyObjects([part.ravel().tolist() for part in parts], *self._size))
        box, columns = _unpacked(runs)
        if (window := self._in_sight(box.left, box.top, box.left + box.width, box.top + box.height)) is None:
            return EMPTY
        return Patch(window, cv2.transpose(window.within(box).cut(columns.T).T))

    def _runs(self, shape: dict[str, Any]) -> tuple[Patch, float]:
        (top, left, height, width), columns = _unpacked(shape)
        corners = self._moved(np.array([(x, y) for x in (left, left + width) for y in (top, top + height)]))
        if not columns.size or (window := self._in_sight(*corners.min(0), *corners.max(0))) is None:
            return EMPTY, 0
        # From a pixel of the window to its row and column. OpenCV has the pixels' centres at whole numbers.
        back = cv2.invertAffineTransform(self._matrix)
        back[:, 2] = back @ (window.left + 0.5, window.top + 0.5, 1) - (left + 0.5, top + 0.5)
        flags = cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP
        pixels = cv2.warpAffine(columns, back[::-1], (window.width, window.height), flags=flags)
        return Patch(window, pixels), int(np.count_nonzero(columns))


def _unpacked(runs: dict[str, Any]) -> tuple[Box, np.ndarray]:
    """The object's box, and its pixels column by column. pycocotools could only unpack the whole image."""
    (height, width), counts = runs["size"], _counts(runs["counts"])
    if not ((counts >= 0) & (counts <= height * width)).all() or counts.sum() != height * width:
        raise DataError(f"an object's run lengths do not add up to {width} x {height} pixels. Correct them.")
    edges = counts.cumsum()
    spans = edges[: len(edges) // 2 * 2].reshape(-1, 2)
    if not len(spans := spans[spans[:, 0] < spans[:, 1]]):
        return EMPTY
    columns, rows = np.divmod(spans - (0, 1), height)  # of each run's first and last pixel
    wraps = (columns[:, 0] != columns[:, 1]).any()
    top, bottom = (0, height) if wraps else (int(rows.min()), int(rows.max()) + 1)
    box = Box(top, int(columns[0, 0]), bottom - top, int(columns[-1, 1] - columns[0, 0]) + 1)
    places = (columns - box.left) * box.height + rows - top + (0, 1)
    lengths = np.diff(np.concatenate([[0], places.ravel(), [box.width * box.height]]))
    return box, np.repeat(np.arange(len(lengths), dtype=np.uint8) % 2, lengths).reshape(box.width, box.height)


def _counts(counts: str | bytes | list[int]) -> np.ndarray:
    """COCO's text has five bits of a number in each letter. From the fourth on, a number adds to the last but one."""
    if isinstance(counts, list):
        return np.array(counts, np.int64)
    letters = np.frombuffer(counts.encode() if isinstance(counts, str) else counts, np.uint8).astype(np.int64) - 48
    if not len(lasts := np.flatnonzero(letters < 32)) or letters[-1] >= 32:
        return np.zeros(0, np.int64)
    firsts = np.concatenate([[0], lasts[:-1] + 1])
    digits = letters & 31
    digits[lasts] -= 2 * (digits[lasts] & 16)  # the highest bit is the sign
    numbers = np.add.reduceat(digits << 5 * (np.arange(len(digits)) - firsts.repeat(lasts + 1 - firsts)), firsts)
    numbers[1::2], numbers[2::2] = numbers[1::2].cumsum(), numbers[2::2].cumsum()
    return numbers
