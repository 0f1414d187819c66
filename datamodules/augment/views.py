"""A view is everything that was drawn for one output image or clip, as plain data."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from datamodules.augment import polygons
from datamodules.augment.warping import Matrix
from datamodules.decoding.media import Box
from datamodules.errors import DataError
from datamodules.settings import Size

Op = tuple[Any, ...]
"""A kernel's name, then its arguments."""


class Erasure(NamedTuple):
    box: Box
    fill: np.ndarray
    """In normalised units; broadcasts over `[T, C, height, width]`."""
    start: int | None = None
    """For noise, where the whole output's stretch of `erasing.noise` begins."""


@dataclass(slots=True)
class View:
    """What was drawn for one output of a sample. A `Field` follows its geometry through the members below."""

    # Cut `box`, resize it to `size`, apply `moves` to each frame, then `ops` to the whole clip. `ops` are colour,
    # but for a policy's "affine" ones, which keep their place because later colour changes their fill.
    box: Box
    size: Size
    interpolation: str
    moves: tuple[Op, ...] = ()
    ops: tuple[Op, ...] = ()
    frames: Sequence[int] = (0,)
    erasures: Sequence[Erasure] = ()
    source: Size | None = None
    region: Box | None = None

    @property
    def output_size(self) -> Size:
        """The output's height and width."""
        size = self.size
        for move in self.moves:
            size = move[1][-2:] if len(move) > 1 else size[::-1] if move[0] == "transpose" else size
        return size

    @property
    def flipped(self) -> bool:
        """Whether the output is a mirror image, in which left and right have changed places."""
        return sum(move[0] in ("hflip", "vflip", "transpose") for move in self.moves) % 2 == 1

    def points(self, xy: Any) -> tuple[np.ndarray, np.ndarray]:
        """Where `[N, 2]` points of the image land, and which of them are still in sight.

        Points are (x, y) in pixels from the top left corner, so the first pixel's centre is (0.5, 0.5).
        """
        points, visible = np.array(xy, float).reshape(-1, 2), True
        for back, size in self._geometry():
            matrix = np.array(back, float).reshape(2, 3)
            points = (points - matrix[:, 2]) @ np.linalg.inv(matrix[:, :2]).T
            visible = visible & ((points >= 0) & (points <= size[::-1])).all(1)
        return points, np.asarray(visible)

    def boxes(self, xyxy: Any) -> tuple[np.ndarray, np.ndarray]:
        """The upright box around what is in sight of each of `[N, 4]` boxes, and what share of its area that is.

        Boxes are (left, top, right, bottom), in the coordinates of `points`.
        """
        given, (forward, sight) = np.asarray(xyxy, float).reshape(-1, 2, 2), self._course()
        source, matrix = polygons.moved(sight, polygons.inverse(forward)), np.array(forward).reshape(2, 3)
        low, high = np.array(polygons.bounds(source)).reshape(2, 2)
        seen = np.minimum(np.maximum(given, low), high)
        areas, corners = _areas(seen), seen @ matrix[:, :2].T + matrix[:, 2]
        corners.sort(1)
        for at in np.flatnonzero(areas) if self.turned else ():
            part = polygons.clipped(source, given[at].ravel().tolist())
            corners[at].flat, areas[at] = polygons.bounds(polygons.moved(part, forward)), polygons.area(part)
        boxes = np.minimum(np.maximum(corners, 0), self.output_size[::-1]).reshape(-1, 4)
        return boxes, areas / np.maximum(_areas(given), 1e-12)

    @property
    def turned(self) -> bool:
        """Whether a step rotates, shears or shifts the output, so that what is in sight may be no upright box."""
        return any(op[0] == "affine" for op in self.ops)

    @property
    def matrix(self) -> np.ndarray:
        """The `[2, 3]` affine map from the image's (x, y, 1) to the output's (x, y)."""
        return np.array(self._course()[0]).reshape(2, 3)

    @property
    def sight(self) -> list[tuple[float, float]]:
        """The corners of the part of the output that shows the image. The rest is padding."""
        return self._course()[1]

    def _course(self) -> tuple[Matrix, polygons.Polygon]:
        top, left, height, width = self.box
        sight = polygons.moved([(0, 0), (1, 0), (1, 1), (0, 1)], (width, 0, left, 0, height, top))
        whole: Matrix = 1, 0, 0, 0, 1, 0
        for back, (height, width) in self._geometry():
            whole = polygons.product(step := polygons.inverse(back), whole)
            sight = polygons.clipped(polygons.moved(sight, step), (0, 0, width, height))
        return whole, sight

    def in_region(self) -> "View":
        # For a tile, the same view as if its region were all of the image.
        if self.region is None:
            return self
        return replace(self, box=self.box.within(self.region), source=self.region[2:], region=None)

    def mask(self, values: np.ndarray, fill: Any) -> np.ndarray:
        """An `[H, W, ...]` array of the image's size, moved as the image is by taking each nearest value.

        Whatever is padded or rotated in gets `fill`. For a tile, an array of only its region will do.
        """
        if self.region is not None and values.shape[:2] == self.region[2:]:
            return self.in_region().mask(values, fill)
        if self.source not in (None, values.shape[:2]):
            raise DataError(
                f"view.mask got the shape {values.shape}, but the image is {self.source}. Resize it to that."
            )
        for (a, b, c, d, e, f), (height, width) in self._geometry():
            y, x = np.arange(height)[:, None] + 0.5, np.arange(width) + 0.5
            columns, rows = (a * x + b * y + c, d * x + e * y + f) if b or d else (a * x + c, e * y + f)
            # The nudge sends a centre that falls on an edge the way that it goes in the image.
            columns, rows = (np.floor(at + 1e-4).astype(np.intp) for at in (columns, rows))
            inside = rows.clip(0, values.shape[0] - 1), columns.clip(0, values.shape[1] - 1)
            values = values[inside] if b or d else values.take(inside[0][:, 0], 0).take(inside[1], 1)
            values[(inside[0] != rows) | (inside[1] != columns)] = fill
        return values

    def _geometry(self) -> Iterator[tuple[Matrix, Size]]:
        """For each step, the map from its output back to its input, and the size of its output."""
        back: Matrix
        size = self.box[2:]
        for name, *args in (("window", self.box), ("resize", self.size), *self.moves, *self.ops):
            match name:
                case "window":
                    back, size = (1, 0, args[0].left, 0, 1, args[0].top), args[0][2:]
                case "resize":
                    back, size = (size[1] / args[0][1], 0, 0, 0, size[0] / args[0][0], 0), args[0]
                case "hflip":
                    back = -1, 0, size[1], 0, 1, 0
                case "vflip":
                    back = 1, 0, 0, 0, -1, size[0]
                case "transpose":
                    back, size = (0, 1, 0, 1, 0, 0), size[::-1]
                case "affine":
                    back = args[0]
                case _:
                    continue
            yield back, size


def _areas(corners: np.ndarray) -> np.ndarray:
    sides = corners[:, 1] - corners[:, 0]
    return sides[:, 0] * sides[:, 1]
