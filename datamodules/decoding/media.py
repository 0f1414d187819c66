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

    @abstractmethod
    def frames(self, indices: Sequence[int], box: Box, enough: Size | None = None) -> Iterator[np.ndarray]:
        """`box` of each frame, as `[H, W, 3]` uint8 RGB. `indices` ascend.

        A decoder may add a fourth channel, which means nothing but saves the resize from adding one.
        The pixels may be stored, and so returned, at another scale than `size`. With `enough`, a decoder may
        also lower the scale as long as the box stays that large.
        """

    def close(self) -> None:  # noqa: B027
        """Release any open file."""

    @property
    def whole(self) -> Box:
        return Box(0, 0, *self.size)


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
