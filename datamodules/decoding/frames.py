"""A folder of extracted frames as a video."""

import math
import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from datamodules.decoding.images import open_image
from datamodules.decoding.media import Box, Media
from datamodules.errors import MediaError
from datamodules.settings import Size
from datamodules.storage.names import IMAGE_SUFFIXES, suffix
from datamodules.storage.stores import Store


class Numbered(Sequence[str]):
    """Names that differ only in a running number. However many they are, they take no room."""

    def __init__(self, head: str, digits: int, numbers: range, tail: str) -> None:
        self._head, self._digits, self._numbers, self._tail = head, digits, numbers, tail

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Numbered(self._head, self._digits, self._numbers[index], self._tail)
        return f"{self._head}{self._numbers[index]:0{self._digits}}{self._tail}"


def frame_names(store: Store, folder: str) -> Sequence[str]:
    """In the order of their numbers. Optical flow is often stored alongside, and is left out."""
    files = dict(store.folders([folder])).get(folder, [])
    names = [name for name in files if suffix(name) in IMAGE_SUFFIXES and not name.startswith((".", "flow_"))]
    lowest = min(names, key=lambda name: (len(name), name), default="")
    if parts := re.fullmatch(r"(.*?)([0-9]{1,18})(\D*)", lowest):
        head, number, tail = parts.groups()
        run = Numbered(head, len(number), range(int(number), int(number) + len(names)), tail)
        if set(run) == set(names):
            return run
    return sorted(sorted(names), key=lambda name: [int(n) if n.isdecimal() else n for n in re.split(r"(\d+)", name)])


def frames_between(count: int, start: float, end: float, rate: float, unit: str) -> slice:
    """The frames that begin from `start` up to but not at `end`, or else the one that is shown then."""
    first, stop = np.ceil(np.clip([np.fmax(start * rate, 0), np.fmin(end * rate, count)], 0, count) - 1e-4)
    if end <= start or end <= 0 or start * rate >= count:
        raise MediaError(f"it has no frames from {start:g} to {end:g} {unit}; it is {count / rate:g} {unit} long")
    return slice(int(min(first, stop - 1)), int(stop))


class FrameFolder(Media):
    """`rate` is the frames in a second, where that is known."""

    def __init__(self, store: Store, folder: str, names: Sequence[str], rate: float = math.nan) -> None:
        self._store, self._folder, self._names = store, folder, names
        self.count, self.size = len(names), self._open(0).size
        self.times = None if math.isnan(rate) else np.arange(self.count) / rate

    def _open(self, index: int) -> Media:
        try:
            return open_image(self._store.read(posixpath.join(self._folder, self._names[index])))
        except MediaError as error:
            raise MediaError(f"{self._names[index]}: {error}") from None

    def frames(self, indices: Sequence[int], box: Box, enough: Size | None = None) -> Iterator[np.ndarray]:
        for image in map(self._open, indices):
            yield from image.frames([0], box.scaled(self.size, image.size), enough)
