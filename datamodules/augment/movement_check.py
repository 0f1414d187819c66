"""Finds out whether a user's step moves pixels, by what it does to pictures of dots.

Two pictures differ only in which dots are lit, and go through the step under one seed. Noise, erasing and changes of
colour are then alike in both, so the results differ only where the dots have gone.
"""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from datamodules.augment import user_steps
from datamodules.augment.generators import trying
from datamodules.augment.user_steps import Hook
from datamodules.decoding.media import Box
from datamodules.decoding.watchdog import progress
from datamodules.settings import Size

_GROUND, _DOT = 60, 170
_SMALL, _LARGEST = 64, 1024
_SEEDS, _RESULTS = 500, 128
"""The most seeds that are tried on small pictures, and the most different results that are looked at."""
_FULL_SIZE_SEEDS = 8
_SHIFT, _SCATTER, _BLUR = 2.5, 0.9, 16
"""Squared pixels that all dots may move together, that each may move alone, and that a blur of variance 1 may add."""


def moves_pixels(hook: Hook, like: Any, label: Any) -> bool:
    """Many small pictures show a step that seldom acts, and a few of full size one that moves little."""
    if (size := size_of(like)) is None:
        return False

    def run(function: Any, value: Any, seed: int) -> Any:
        return function(value, copy.deepcopy(label))[0] if hook.with_label else user_steps.call(function, value, seed)

    with trying(hook.function, run) as attempt:
        if (found := _moves(attempt, like, (_SMALL, _SMALL), _SEEDS)) is None:  # it needs its own size
            return bool(_moves(attempt, like, size, _RESULTS))
        full = min(size[0], _LARGEST), min(size[1], _LARGEST)
        return found or (min(full) > _SMALL and bool(_moves(attempt, like, full, _FULL_SIZE_SEEDS)))


def size_of(image: Any) -> Size | None:
    """None for what is no image or clip."""
    if isinstance(image, Image.Image):
        return image.height, image.width
    if not isinstance(image, Tensor | np.ndarray) or image.ndim < 3:
        return None
    return (*image.shape[-3:-1],) if _channels_last(image) else (*image.shape[-2:],)  # type: ignore[return-value]


def _channels_last(image: Any) -> bool:
    return not isinstance(image, Tensor) and (image.shape[-1] <= 4 or image.shape[-1] < image.shape[-3])


def _moves(attempt: Callable[[Any, int], Any], like: Any, size: Size, seeds: int) -> bool | None:
    """None if the step gives no picture of this size."""
    dots, shift, blur = _Dots(size), 0.0, None
    for change in itertools.islice(_changes(attempt, dots, like, seeds), _RESULTS):
        (offsets, spreads), blur = dots.found_in(change), blur or 0.0
        if len(offsets) >= dots.enough:
            common = np.median(offsets, 0)
            if (np.square(offsets - common).sum(1) > _SCATTER + _BLUR * spreads).sum() >= dots.enough:
                return True
            shift, blur = max(shift, common @ common), max(blur, float(np.median(spreads)))
    # Motion blur shifts all dots alike, by about as much as it spreads them at its strongest.
    return None if blur is None else bool(shift > _SHIFT + _BLUR * blur)


def _changes(attempt: Callable[[Any, int], Any], dots: "_Dots", like: Any, seeds: int) -> Iterator[np.ndarray]:
    """Where the two pictures' results differ, for each seed that gives a new result."""
    seen = set()
    for seed in range(seeds):
        progress()
        with contextlib.suppress(Exception):  # the real call reports whatever is the step's own fault
            first = _planes(attempt(dots.picture(0, like), seed), dots.size)
            if (digest := hash(first.tobytes())) not in seen:
                seen.add(digest)
                yield np.abs(first - _planes(attempt(dots.picture(1, like), seed), dots.size)).max(0)


def _planes(result: Any, size: Size) -> np.ndarray:
    if size_of(result) != size:
        raise ValueError("not a picture of this size")
    values = np.atleast_3d(np.asarray(result.detach().float() if isinstance(result, Tensor) else result, np.float32))
    last = isinstance(result, Image.Image) or _channels_last(result)
    return (np.moveaxis(values, -1, 0) if last else values).reshape(-1, *size)


class _Dots:
    """One in each cell of a grid, in a pattern that no flip, turn or shift keeps. Each picture has every other one."""

    def __init__(self, size: Size) -> None:
        count, reach = 4 if min(size) >= _SMALL else 2, max(min(size) // 256, 1)
        height, width = size[0] // count, size[1] // count
        self.size, self.enough = size, max(count**2 // 3, 2)
        self._cells, self._variance = (count, height, count, width), 2 * reach * (reach + 1) / 3
        top, left = 0.2 + 0.6 * (np.arange(count**2) * np.array([[0.755], [0.57]]) % 1)[..., None, None]
        y, x = np.indices((height, width))
        self._y, self._x = y - (top * height).astype(int), x - (left * width).astype(int)
        self._dots = (abs(self._y) <= reach) & (abs(self._x) <= reach)
        self._levels = np.full((2, *size), _GROUND, np.uint8)
        for row, column in np.ndindex(count, count):
            cell = Box(row * height, column * width, height, width).cut(self._levels[(row + column) % 2])
            cell[self._dots[row * count + column]] = _DOT

    def picture(self, which: int, like: Any) -> Any:
        if isinstance(like, Image.Image):
            return Image.fromarray(self._levels[which]).convert(like.mode)
        levels = torch.from_numpy(self._levels[which]).repeat(*like.shape[:-2], 1, 1)
        return levels if like.dtype == torch.uint8 else levels / 255

    def found_in(self, change: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each dot that reaches past its place: where its centre has gone, and how much its variance has grown."""
        count, height, _, width = self._cells
        cells = change[: count * height, : count * width].reshape(self._cells).swapaxes(1, 2).reshape(self._y.shape)
        peaks = cells.max((1, 2), keepdims=True)
        marks = (cells > peaks / 2) & (peaks > peaks.max() / 4)
        shown = (marks & ~self._dots).any((1, 2))
        shares, y, x = marks[shown] / marks[shown].sum((1, 2), keepdims=True), self._y[shown], self._x[shown]
        down, across, squares = ((shares * each).sum((1, 2)) for each in (y, x, y**2 + x**2))
        return np.column_stack([down, across]), (squares - down**2 - across**2 - self._variance).clip(0)
