"""A folder of extracted frames as a video."""

import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from datamodules.decoding.images import open_image
from datamodules.decoding.media import Box, Media
from datamodules.errors import MediaError
from datamodules.settings import Size


class FrameFolder(Media):
    """`first` and `count` pick a part; a `count` of -1 takes the rest."""

    def __init__(self, names: list[str], read: Callable[[str], bytes], first: int = 0, count: int = -1) -> None:
        colour = [name for name in names if not name.startswith("flow_")]  # optical flow is often stored alongside
        names = sorted(colour, key=lambda name: [int(n) if n.isdigit() else n for n in re.split(r"(\d+)", name)])
        if first + max(count, 1) > len(names):
            raise MediaError(f"it has {len(names)} frames, but {first + max(count, 1)} are listed")
        self._names, self._read = names[first:] if count < 0 else names[first : first + count], read
        self.count, self.size = len(self._names), self._open(0).size

    def _open(self, index: int) -> Media:
        try:
            return open_image(self._read(self._names[index]))
        except MediaError as error:
            raise MediaError(f"{self._names[index]}: {error}") from None

    def frames(self, indices: Sequence[int], box: Box, enough: Size | None = None) -> Iterator[np.ndarray]:
        for image in map(self._open, indices):
            yield from image.frames([0], box.scaled(self.size, image.size), enough)
