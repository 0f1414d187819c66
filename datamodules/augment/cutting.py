"""What of its source a view needs, and where its pixels go."""

import math
from collections.abc import Sequence

import numpy as np

from datamodules.augment.resizing import TORCH_INTERPOLATIONS
from datamodules.augment.views import View
from datamodules.decoding.media import Box, Media
from datamodules.settings import Size


def make_clips(media: Media, views: Sequence[View], room: np.ndarray | None) -> list[np.ndarray]:
    shapes = [(len(view.frames), *view.output_size, media.bands or 3) for view in views]
    kind = np.float32 if media.bands else np.uint8
    return [room] if room is not None and shapes == [room.shape] else [np.empty(shape, kind) for shape in shapes]


def enough_for(views: Sequence[View], box: Box) -> Size:
    """The least size to decode `box` at. It has a margin, so that the resize still does the filtering."""
    scale = 1.25 * max(view.size[axis] / view.box[axis + 2] for view in views for axis in (0, 1))
    return round(box.height * scale), round(box.width * scale)


def in_one_pass(view: View) -> tuple[Size, bool] | None:
    """The window's corner and whether it is flipped, if the resize can make all of the view's moves."""
    moves, corner = view.moves, (0, 0)
    if moves and moves[0][0] == "window":
        top, left, height, width = moves[0][1]
        if 0 <= top <= view.size[0] - height and 0 <= left <= view.size[1] - width:
            moves, corner = moves[1:], (top, left)
    return (corner, bool(moves)) if not moves or moves == (("hflip",),) else None


def trimmed(view: View) -> View:
    """The same pixels, without decoding and resizing what lies below and to the right of a centre crop."""
    if not view.moves or view.moves[0][0] != "window" or view.interpolation not in TORCH_INTERPOLATIONS:
        return view
    window, kept, size = view.moves[0][1], list(view.box[2:]), list(view.size)
    for axis, side in enumerate(view.box[2:]):
        needed = math.ceil((window[axis] + window[axis + 2] + 2) * side / size[axis])  # the filter reaches 2 further
        if size[axis] < side and 0 < needed < side:
            kept[axis], size[axis] = needed, size[axis] * needed / side  # type: ignore[call-overload]
    return View(Box(*view.box[:2], *kept), (size[0], size[1]), view.interpolation, view.moves, view.ops, view.frames)
