"""One cached image or video: a memory-mapped file of checksummed chunks. `docs/caching.md` gives the format."""

import contextlib
import mmap
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO

import numpy as np
from xxhash import xxh3_64_intdigest as checksum

from datamodules.decoding import row_jpeg
from datamodules.decoding.media import Box, Media
from datamodules.settings import Size
from datamodules.transforms import kernels

VERSION = 1
_BAND = 32
_TRAILER = struct.Struct("<Q7I4sIQ")
_MAGIC = b"DMCE"


@dataclass(frozen=True)
class Codec:
    compact: bool
    max_side: int | None

    def shrink(self, frame: np.ndarray) -> np.ndarray:
        scale = min(self.max_side / max(frame.shape[:2]), 1) if self.max_side else 1
        size = max(round(frame.shape[0] * scale), 1), max(round(frame.shape[1] * scale), 1)
        return kernels.as_rgb(kernels.resize(frame, size, "bicubic"))


class Unstored(Media):
    """What the cache would have given for a sample that it does not hold, so that pixels never depend on fit."""

    def __init__(self, source: Media, codec: Codec) -> None:
        self._source, self._codec = source, codec
        self.size, self.count, self.times = source.size, source.count, source.times

    def frames(self, indices: Sequence[int], box: Box, enough: Size | None = None) -> Iterator[np.ndarray]:
        if self._codec == Codec(False, None):
            yield from self._source.frames(indices, box)
            return
        for frame in map(self._codec.shrink, self._source.frames(indices, self.whole)):
            part = box.scaled(self.size, frame.shape[:2])
            if self._codec.compact:
                yield row_jpeg.decode(np.frombuffer(row_jpeg.encode(frame), np.uint8), len(frame), part)
            else:
                yield part.cut(frame)

    def close(self) -> None:
        self._source.close()


def write(file: IO[bytes], source: Media, codec: Codec, stamp: int, room: int) -> bool:
    """False if the entry would outgrow `room`, or its frames differ in size."""
    table, stored = [], None
    for frame in map(codec.shrink, source.frames(range(source.count), source.whole)):
        stored = stored or frame.shape[:2]
        bands = (frame[top : top + _BAND].data for top in range(0, len(frame), _BAND))
        for chunk in [row_jpeg.encode(frame)] if codec.compact else bands:
            file.write(chunk)
            table.append((file.tell(), checksum(chunk)))
        # The frames so far show what the rest will need.
        done = len(table) if codec.compact else len(table) // -(-len(frame) // _BAND)
        if frame.shape[:2] != stored or file.tell() * source.count / done > room:
            return False
    assert stored is not None
    times = b"" if source.times is None else source.times.astype("<f8").tobytes()
    fields = stamp, *source.size, *stored, source.count, len(table), bool(times), _MAGIC, VERSION
    index = np.array(table, "<u8").tobytes() + times + _TRAILER.pack(*fields, 0)[:-8]
    file.write(index + checksum(index).to_bytes(8, "little"))
    return True


class Entry(Media):
    """Raises OSError or ValueError if the file is missing, stale or damaged. Later damage is handed to `repair`."""

    def __init__(self, path: str, codec: Codec, stamp: int, repair: Callable[[], Media]) -> None:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            self._data = data = np.frombuffer(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ), np.uint8)
        finally:
            os.close(descriptor)
        if len(data) < _TRAILER.size:
            raise ValueError(path)
        found, *sides, self.count, chunks, timed, magic, version, expected = _TRAILER.unpack(
            data[-_TRAILER.size :].data
        )
        index = data[-(_TRAILER.size + 16 * chunks + 8 * timed * self.count) : -8]
        if (found, magic, version) != (stamp, _MAGIC, VERSION) or checksum(index.data) != expected:
            raise ValueError(path)
        self.size, self._stored = (sides[0], sides[1]), (sides[2], sides[3])
        self._table = index[: 16 * chunks].view("<u8").reshape(-1, 2)
        self.times = index[16 * chunks :][: 8 * self.count].view("<f8").copy() if timed else None
        self._codec, self._repair = codec, repair

    def _chunks(self, first: int, stop: int) -> np.ndarray | None:
        start = at = int(self._table[first - 1, 0]) if first else 0
        memory = self._data.data
        for end, expected in self._table[first:stop].tolist():
            if checksum(memory[at:end]) != expected:
                return None
            at = end
        return self._data[start:at]

    def frames(self, indices: Sequence[int], box: Box, enough: Size | None = None) -> Iterator[np.ndarray]:
        part = box.scaled(self.size, self._stored)
        each = len(self._table) // self.count
        first, last = (0, 0) if self._codec.compact else (part.top // _BAND, (part.top + part.height - 1) // _BAND)
        for at, index in enumerate(indices):
            data = self._chunks(index * each + first, index * each + last + 1)
            if data is None:
                with contextlib.closing(self._repair()) as fresh:
                    yield from fresh.frames(indices[at:], box)
                return
            if self._codec.compact:
                yield row_jpeg.decode(data, self._stored[0], part)
            else:
                yield part._replace(top=part.top - first * _BAND).cut(data.reshape(-1, self._stored[1], 3))
