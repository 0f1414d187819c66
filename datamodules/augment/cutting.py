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


def in_one_pass(view: View, out: np.ndarray) -> tuple[np.ndarray, Size, bool] | None:
    """If the resize can make all of the view's moves: the part of `out` that it is to write, the corner at which that
    starts in the resized picture, and whether it is flipped. The rest of `out` is padded here.
    """
    moves, window, fill = view.moves, Box(0, 0, *out.shape[:2]), None
    if moves and moves[0][0] == "window":
        (_, window, fill), moves = moves[0], moves[1:]
    if moves and moves != (("hflip",),):
        return None
    top, left = max(window.top, 0), max(window.left, 0)
    bottom, right = (min(window[axis] + window[axis + 2], int(view.size[axis])) for axis in (0, 1))
    inner = Box(top - window.top, left - window.left, bottom - top, right - left)
    if inner[2:] == window[2:]:
        return out, (top, left), bool(moves)
    if fill is None or out.dtype != np.uint8 or min(inner[2:]) <= 0:
        return None
    inner = inner._replace(left=window.width - inner.left - inner.width) if moves else inner
    row = np.full(out.shape[1:], fill, np.uint8)  # whole rows are copied far more quickly than pixels
    out[: inner.top] = out[inner.top + inner.height :] = row
    beside = out[inner.top : inner.top + inner.height]
    beside[:, : inner.left], beside[:, inner.left + inner.width :] = row[: inner.left], row[inner.left + inner.width :]
    return inner.cut(out), (top, left), bool(moves)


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
