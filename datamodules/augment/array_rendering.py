"""Renders images that lie in one array. Views that only shift and flip them are done for the whole batch at once."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from datamodules.augment import kernels
from datamodules.augment.rendering import place
from datamodules.augment.views import View
from datamodules.decoding.media import Box, Decoded


def three_channels(images: np.ndarray) -> np.ndarray:
    """`[N, H, W, 3]` from `[N, H, W, 1 to 4]`."""
    if images.shape[3] >= 3:
        return np.ascontiguousarray(images[..., :3])
    grey = np.ascontiguousarray(images[..., 0])
    return cv2.cvtColor(grey.reshape(-1, grey.shape[2]), cv2.COLOR_GRAY2RGB).reshape(*grey.shape, 3)


def render_together(images: np.ndarray, views: Sequence[View]) -> np.ndarray:
    """`views` are one for each of the `[N, H, W, 3]` images, or one for all. They come from one recipe.

    It may change `images`.
    """
    size = images.shape[1:3]
    if all(view.size == size == view.box[2:] for view in views) and (shifts := _shifts(views)) is not None:
        out = _shifted(images, np.broadcast_to(shifts, (len(images), 4)), views[0].output_size)
    else:
        out = np.empty((len(images), *views[0].output_size, 3), np.uint8)
        for at in range(len(images)):
            place(Decoded(images[at : at + 1]), [views[at % len(views)]], out[at : at + 1])
    for at, view in enumerate(views):
        if view.ops:
            out[at] = kernels.apply(out[at : at + 1], view.ops)
    return out


def _shifts(views: Sequence[View]) -> np.ndarray | None:
    """Each view's top, left, and whether it is flipped either way. None if one does more."""
    found = []
    for view in views:
        corner, moves = Box(0, 0, 0, 0), view.moves
        if moves and moves[0][0] == "window" and moves[0][2] == (0, 0, 0):
            corner, moves = moves[0][1], moves[1:]
        across, down = ("hflip",) in moves, ("vflip",) in moves
        if len(moves) > across + down:
            return None
        found.append((corner.top, corner.left, across, down))
    return np.array(found)


def _shifted(images: np.ndarray, shifts: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    (count, height, width, _), (top, left, across, down) = images.shape, shifts.T
    if size != (height, width) or top.any() or left.any():
        margin = max(np.abs(shifts[:, :2]).max(), top.max() + size[0] - height, left.max() + size[1] - width)
        padded = np.zeros((count, height + 2 * margin, width + 2 * margin, 3), np.uint8)
        padded[:, margin : margin + height, margin : margin + width] = images
        windows = sliding_window_view(padded, (*size, 3), (1, 2, 3))  # type: ignore[call-overload]
        images = windows[np.arange(count), top + margin, left + margin, 0]
    if len(rows := np.flatnonzero(across)):
        images[rows] = cv2.flip(images[rows].reshape(-1, size[1], 3), 1).reshape(-1, *size, 3)
    if len(rows := np.flatnonzero(down)):
        images[rows] = images[rows, ::-1]
    return images
