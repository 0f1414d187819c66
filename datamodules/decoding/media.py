"""An opened image or video. An image is a video of one frame."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from datamodules.errors import MediaError
from datamodules.settings import Size

T = TypeVar("T")
MAX_PIXELS = 256_000_000
DECODING_BYTES = 12
"""About the most that a decoder holds for each pixel."""


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    def cut(self, pixels: np.ndarray) -> np.ndarray:
        return pixels[self.top : self.top + self.height, self.left : self.left + self.width]

    def region(self, planes: T) -> T:
        """`cut`, for an array or tensor whose last two axes are height and width."""
        return planes[..., self.top : self.top + self.height, self.left : self.left + self.width]  # type: ignore[index]

    def within(self, outer: "Box") -> "Box":
        """This box, counted from the corner of `outer`."""
        return Box(self.top - outer.top, self.left - outer.left, self.height, self.width)

    def shared(self, other: "Box") -> "Box":
        """What lies in both. If nothing does, a side is 0 or less."""
        top, left = max(self.top, other.top), max(self.left, other.left)
        bottom, right = (min(self[axis] + self[axis + 2], other[axis] + other[axis + 2]) for axis in (0, 1))
        return Box(top, left, bottom - top, right - left)

    def unturned(self, size: Size, turn: Sequence[int]) -> "Box":
        """This box of an upright picture of `size`, in the pixels as they are stored. `turn` is one of `jpeg.TURNS`."""
        transposed, flip_rows, flip_columns = turn
        top = size[0] - self.top - self.height if flip_rows else self.top
        left = size[1] - self.left - self.width if flip_columns else self.left
        return Box(left, top, self.width, self.height) if transposed else Box(top, left, self.height, self.width)

    def scaled(self, size: Size, to: Sequence[int]) -> "Box":
        """This box of a `size` picture, in a copy of it whose size is `to`."""
        if size == to:
            return self
        top, left = (min(round(self[axis] * to[axis] / size[axis]), to[axis] - 1) for axis in (0, 1))
        bottom, right = (round((self[axis] + self[axis + 2]) * to[axis] / size[axis]) for axis in (0, 1))
        return Box(top, left, max(bottom - top, 1), max(right - left, 1))


class Loss(enum.IntFlag):
    """What of a file does not reach the model. Cache entries store these numbers."""

    DEPTH = 1
    BANDS = 2
    ALPHA = 4
    """Only in the entries of earlier releases, which dropped transparency."""
    DARK = 8
    # The rest is what stored values cannot say themselves, and is made up for when they are scaled.
    UINT8 = 16
    UINT16 = 32
    """They had this type, and became floats to hold NaN."""
    INVERTED = 64


class Media(ABC):
    size: Size
    """As displayed: upright and with square pixels."""
    count: int = 1
    times: np.ndarray | None = None
    """Seconds from the first frame, where that is known."""
    bands: int | None = None
    """None for 8-bit RGB. Otherwise a frame is `[H, W, bands]` of any number type, and every channel counts."""
    loss = Loss(0)
    has_jpegs = False
    """Whether `as_jpeg` is worth asking."""
    is_cached = False

    @abstractmethod
    def frames(self, indices: Sequence[int], box: Box, enough: Size | None = None) -> Iterator[np.ndarray]:
        """`box` of each frame, as `[H, W, 3]` uint8 RGB. `indices` ascend.

        A decoder may add a fourth channel, which means nothing but saves the resize from adding one.
        The pixels may be stored, and so returned, at another scale than `size`. With `enough`, a decoder may
        also lower the scale as long as the box stays that large.
        """

    def as_jpeg(self, index: int, box: Box, enough: Size | None = None) -> tuple[bytes, Box] | None:
        """A JPEG and the box in it that `frames` would decode, or None if there is more to it than that."""
        return None

    @property
    def weight(self) -> int:
        """About the bytes that it holds while it waits for others."""
        return self.size[0] * self.size[1] * (self.bands or 3)

    def close(self) -> None:  # noqa: B027
        """Release any open file."""

    @property
    def whole(self) -> Box:
        """All that can be asked for. Of a tile, that is its region."""
        return Box(0, 0, *self.size)

    def levels(self) -> np.ndarray:
        """Values that show the image's number type, and its least and greatest."""
        return next(self.frames([0], self.whole))


class Decoded(Media):
    """Frames that are already decoded."""

    def __init__(self, frames: Sequence[np.ndarray] | np.ndarray, *, plain: bool = True, loss: int = 0) -> None:
        self._frames, self.bands, self.loss = frames, None if plain else frames[0].shape[2], Loss(loss)
        self.size, self.count = frames[0].shape[:2], len(frames)

    def frames(self, indices: Sequence[int], box: Box, enough: Size | None = None) -> Iterator[np.ndarray]:
        return (box.cut(self._frames[index]) for index in indices)


def check_pixels(size: Size) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise MediaError(f"it has {size[1]:,} x {size[0]:,} pixels, past the limit of {MAX_PIXELS:,}; shrink it")
