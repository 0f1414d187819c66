"""A mosaic is one output from several samples. Each is loaded as a sample of its own, and fills one piece of it."""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from datamodules.augment import crops, drawing
from datamodules.augment.options import Augment
from datamodules.augment.views import View
from datamodules.decoding.media import Box
from datamodules.settings import Size

PARTNERS = 3


class Piece(NamedTuple):
    """
    Attributes:
        place: Its part of the output.
        whole: The output's own view, which turns and colours all pieces alike.
        canvas: The output's `[1, H, W, C]` memory, if that is known ahead.
    """

    place: Box
    whole: View
    canvas: np.ndarray | None = None

    @property
    def room(self) -> np.ndarray | None:
        return None if self.canvas is None else self.place.cut(self.canvas[0])[None]

    def view(self, augment: Augment, box: Box, rng: random.Random, *, may_flip: bool, share: drawing.Share) -> View:
        """A random part of `box`, at the scale that the picture would have had alone. Only that part is decoded."""
        alone = drawing.cropped(augment, box, self.whole.size, self.whole.interpolation, rng, share)
        scale = max(alone.size[0] / alone.box.height, alone.size[1] / alone.box.width)

        def crop(size: Size) -> View:
            return crops.rescaled_view(box, size, scale, alone.interpolation, augment.fill, rng)

        return drawing.mirrored(augment, crop, self.place[2:], rng, may_flip=may_flip)

    def in_whole(self, view: View) -> View:
        """What other fields follow: from the sample's image all the way to the output."""
        around = Box(-self.place.top, -self.place.left, *self.whole.size)
        return replace(view, moves=(*view.moves, ("window", around, None)), ops=self.whole.ops)


def draw_pieces(augment: Augment, size: Size, rng: random.Random) -> list[Piece]:
    """Four that meet at a point in the middle half of each side, in random order, or else none at all."""
    if rng.random() >= augment.mosaic or min(size) < 2:
        return []
    interpolation = drawing.interpolation(augment, rng)
    whole = View(Box(0, 0, *size), size, interpolation, ops=drawing.operations(augment, size, interpolation, rng))
    y, x = (min(max(round(side * rng.uniform(0.25, 0.75)), 1), side - 1) for side in size)
    rows, columns = ((0, y), (y, size[0] - y)), ((0, x), (x, size[1] - x))
    pieces = [Piece(Box(top, left, height, width), whole) for top, height in rows for left, width in columns]
    return rng.sample(pieces, len(pieces))


def pasted(pieces: Sequence[Piece], clips: Sequence[np.ndarray]) -> np.ndarray:
    if (out := pieces[0].canvas) is None:
        out = np.empty((1, *pieces[0].whole.size, clips[0].shape[3]), clips[0].dtype)
    for piece, clip in zip(pieces, clips):
        piece.place.cut(out[0])[:] = clip[0]  # NumPy skips this for a piece that was rendered in its place
    return out
