"""A view is everything that was drawn for one output image or clip. Rendering it draws nothing more."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from datamodules.decoding.media import Box, Media
from datamodules.settings import Size
from datamodules.transforms import kernels

Op = tuple[Any, ...]
"""A kernel's name, then its arguments."""


class Erasure(NamedTuple):
    box: Box
    fill: np.ndarray
    """In normalised units; broadcasts over `[T, 3, height, width]`."""


@dataclass(slots=True)
class View:
    """Cut `box`, resize it to `size`, apply `moves` to each frame, then `ops` to the whole clip."""

    box: Box
    size: Size
    interpolation: str
    moves: tuple[Op, ...] = ()
    ops: tuple[Op, ...] = ()
    frames: Sequence[int] = (0,)
    erasures: Sequence[Erasure] = ()

    @property
    def output_size(self) -> Size:
        return next((tuple(move[1][-2:]) for move in reversed(self.moves) if len(move) > 1), self.size)


def render(media: Media, views: Sequence[View], *, reduced: bool = False) -> list[np.ndarray]:
    """Each view before its `ops`, as `[T, H, W, 3]` uint8, from one pass through the media and one frame at a time."""
    if len(views) == 1:
        views = [_trimmed(views[0])]
    box = views[0].box if all(view.box == views[0].box for view in views) else media.whole
    enough = None
    if reduced:  # with a margin, so that the resize still does the filtering
        scale = 1.25 * max(view.size[axis] / view.box[axis + 2] for view in views for axis in (0, 1))
        enough = round(box.height * scale), round(box.width * scale)
    indices = sorted({index for view in views for index in view.frames})
    done: list[dict[int, np.ndarray]] = [{} for _ in views]
    for index, frame in zip(indices, media.frames(indices, box, enough), strict=True):
        resized: dict[tuple[Box, Size], np.ndarray] = {}
        for view, frames in zip(views, done):
            if index not in view.frames:
                continue
            if (view.box, view.size) not in resized:
                part = frame if view.box == box else view.box.scaled(media.size, frame.shape[:2]).cut(frame)
                resized[view.box, view.size] = kernels.resize(part, view.size, view.interpolation)
            pixels = resized[view.box, view.size]
            for name, *args in view.moves:
                pixels = kernels.MOVES[name](pixels, *args)
            frames[index] = kernels.as_rgb(pixels)
    clips = []
    for view, frames in zip(views, done):
        chosen = [frames[index] for index in view.frames]
        clips.append(chosen[0][None] if len(chosen) == 1 else np.stack(chosen))
        frames.clear()
    return clips


def _trimmed(view: View) -> View:
    """The same pixels, without decoding and resizing what lies below and to the right of a centre crop."""
    if not view.moves or view.moves[0][0] != "window" or view.interpolation not in kernels.TORCH_INTERPOLATIONS:
        return view
    window, kept, size = view.moves[0][1], list(view.box[2:]), list(view.size)
    for axis, side in enumerate(view.box[2:]):
        needed = math.ceil((window[axis] + window[axis + 2] + 2) * side / size[axis])  # the filter reaches 2 further
        if size[axis] < side and 0 < needed < side:
            kept[axis], size[axis] = needed, size[axis] * needed / side  # type: ignore[call-overload]
    return replace(view, box=Box(*view.box[:2], *kept), size=(size[0], size[1]))
