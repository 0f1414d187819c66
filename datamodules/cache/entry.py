"""One cached image or video: a record of checksummed chunks. `__init__.py` gives the format.

Chunks are read from the page cache, which all processes share. Mapping the file instead costs more in page faults
than the copy does, and kills the process if the file is cut short.
"""

import contextlib
import functools
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from xxhash import xxh3_64_intdigest as checksum

from datamodules.augment.resizing import as_rgb, resize, resize_floats
from datamodules.cache.files import Record
from datamodules.decoding import tiled_jpeg
from datamodules.decoding.media import Box, Loss, Media
from datamodules.decoding.pixels import like
from datamodules.settings import Size

VERSION = 3
BLOCKS_VERSION = 4
"""Of an entry whose bands are cut into blocks."""
_BAND, _BLOCK = 32, 128
_TRAILER = struct.Struct("<Q7I4sIQ")
_CHUNK = struct.Struct("<2Q")
_MAGIC = b"DMCE"
_USUAL_TAIL = 1024
_loss = functools.cache(Loss)
_TYPES = "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8", "b1"


@dataclass(frozen=True)
class Codec:
    compact: bool
    max_side: int | None
    in_blocks: bool = False
    """For tiles, which need only a few columns of each band."""

    @property
    def is_lossless(self) -> bool:
        return not self.compact and self.max_side is None

    def chunks(self, frame: np.ndarray) -> Iterator[Any]:
        if self.compact:
            return iter([tiled_jpeg.encode(frame)])
        (height, width), step = frame.shape[:2], _BLOCK if self.in_blocks else frame.shape[1]
        corners = itertools.product(range(0, height, _BAND), range(0, width, step))
        return (np.ascontiguousarray(Box(*corner, _BAND, step).cut(frame)).data for corner in corners)

    def frames(self, source: Media, indices: Sequence[int]) -> Iterator[np.ndarray]:
        """Whole frames, as they are to be stored."""
        return (self._shrink(frame, source.bands is None) for frame in source.frames(indices, source.whole))

    def _shrink(self, frame: np.ndarray, plain: bool) -> np.ndarray:
        scale = min(self.max_side / max(frame.shape[:2]), 1) if self.max_side else 1
        size = max(round(frame.shape[0] * scale), 1), max(round(frame.shape[1] * scale), 1)
        if plain:
            return as_rgb(resize(frame, size, "bicubic"))
        return np.ascontiguousarray(frame if scale == 1 else like(resize_floats(frame, size, "bicubic"), frame))


class Unstored(Media):
    """What the cache would have given for a sample that it does not hold, so that pixels never depend on fit."""

    def __init__(self, source: Media, codec: Codec) -> None:
        self._source, self._codec = source, codec
        self.size, self.count, self.times = source.size, source.count, source.times
        self.bands, self.loss = source.bands, source.loss

    @property
    def weight(self) -> int:
        return self._source.weight

    def frames(self, indices: Sequence[int], box: Box, enough: Size | None = None) -> Iterator[np.ndarray]:
        if self._codec.is_lossless:
            yield from self._source.frames(indices, box)
            return
        for frame in self._codec.frames(self._source, indices):
            part = box.scaled(self.size, frame.shape[:2])
            if self._codec.compact:
                tiles = np.frombuffer(tiled_jpeg.encode(frame), np.uint8)
                yield tiled_jpeg.decode(*tiled_jpeg.cut(tiles, frame.shape[:2], part))
            else:
                yield part.cut(frame)

    def close(self) -> None:
        self._source.close()


def write(file: IO[bytes], source: Media, codec: Codec, stamp: int, room: int) -> bool:
    """False if the entry would outgrow `room`, or its frames differ in size."""
    table, stored = [], None
    for done, frame in enumerate(codec.frames(source, range(source.count)), 1):
        stored = stored or frame.shape[:2]
        for chunk in codec.chunks(frame):
            file.write(chunk)
            table.append((file.tell(), checksum(chunk)))
        # The frames so far show what the rest will need.
        if frame.shape[:2] != stored or file.tell() * source.count / done > room:
            return False
    assert stored is not None
    times = b"" if source.times is None else source.times.astype("<f8").tobytes()
    kind = bool(times) | source.loss << 1 | _TYPES.index(frame.dtype.str[1:]) << 8 | (source.bands or 0) << 16
    version = BLOCKS_VERSION if codec.in_blocks else VERSION
    fields = stamp, *source.size, *stored, source.count, len(table), kind, _MAGIC, version
    index = np.array(table, "<u8").tobytes() + times + _TRAILER.pack(*fields, 0)[:-8]
    file.write(index + checksum(index).to_bytes(8, "little"))
    return True


class Entry(Media):
    """Raises OSError or ValueError if the record is stale or damaged. Later damage is handed to `repair`."""

    is_cached = True

    def __init__(self, record: Record, codec: Codec, stamp: int, repair: Callable[[], Media]) -> None:
        self._record, self._codec, self._repair, end = record, codec, repair, record.size
        tail = record.read(max(end - _USUAL_TAIL, 0), end).rjust(_TRAILER.size)
        found, *sides, self.count, chunks, kind, magic, self.version, expected = _TRAILER.unpack(tail[-_TRAILER.size :])
        if (found, magic) != (stamp, _MAGIC) or self.version > (BLOCKS_VERSION if codec.in_blocks else VERSION):
            raise ValueError("stale")
        timed, self.loss, self.bands = kind & 1, _loss(kind >> 1 & 127), kind >> 16 or None
        length = _TRAILER.size + 16 * chunks + 8 * timed * self.count
        index = tail[-length:-8] if length <= len(tail) else record.read(end - length, end - 8)
        if checksum(index) != expected:
            raise ValueError("damaged")
        self.size, self._stored = (sides[0], sides[1]), (sides[2], sides[3])
        self._index, self._each, self._type = index, chunks // self.count, _TYPES[kind >> 8 & 255]
        self.times = np.frombuffer(index, "<f8", self.count, 16 * chunks) if timed else None
        self.has_jpegs = codec.compact

    @property
    def weight(self) -> int:
        if self.version == BLOCKS_VERSION:
            return len(self._index)
        return self._record.size if self.has_jpegs else super().weight

    def as_jpeg(self, index: int, box: Box, enough: Size | None = None) -> tuple[bytes, Box] | None:
        data, part = self._chunks(index, index + 1), box.scaled(self.size, self._stored)
        return None if data is None else tiled_jpeg.cut(data, self._stored, part, whole_rows=self.version == 1)

    def _chunks(self, first: int, stop: int) -> np.ndarray | None:
        start = at = int.from_bytes(self._index[16 * first - 16 : 16 * first - 8], "little") if first else 0
        table = list(_CHUNK.iter_unpack(self._index[16 * first : 16 * stop]))
        try:
            data = memoryview(self._record.read(start, table[-1][0]))
        except OSError:
            return None
        for end, expected in table:
            if checksum(data[at - start : end - start]) != expected:
                return None
            at = end
        return np.frombuffer(data, np.uint8)

    def frames(self, indices: Sequence[int], box: Box, enough: Size | None = None) -> Iterator[np.ndarray]:
        part = box.scaled(self.size, self._stored)
        read = self._decoded if self._codec.compact else self._blocks if self.version == BLOCKS_VERSION else self._bands
        for at, index in enumerate(indices):
            if (pixels := read(index * self._each, part)) is None:
                with contextlib.closing(self._repair()) as fresh:
                    yield from fresh.frames(indices[at:], box)
                return
            yield pixels

    # Each of these reads a box of the frame that begins with the chunk `first`, and gives None for damage.

    def _decoded(self, first: int, box: Box) -> np.ndarray | None:
        if (data := self._chunks(first, first + 1)) is None:
            return None
        return tiled_jpeg.decode(*tiled_jpeg.cut(data, self._stored, box, whole_rows=self.version == 1))

    def _bands(self, first: int, box: Box) -> np.ndarray | None:
        top, left, height, width = box
        if (data := self._chunks(first + top // _BAND, first + (top + height - 1) // _BAND + 1)) is None:
            return None
        rows = data.view(self._type).reshape(-1, self._stored[1], self.bands or 3)
        return rows[top % _BAND :][:height, left : left + width]

    def _blocks(self, first: int, box: Box) -> np.ndarray | None:
        (height, width), channels = self._stored, self.bands or 3
        start, stop = box.left // _BLOCK, (box.left + box.width - 1) // _BLOCK + 1
        bands = []
        for band in range(box.top // _BAND, (box.top + box.height - 1) // _BAND + 1):
            before, rows = first + band * -(-width // _BLOCK), min(_BAND, height - band * _BAND)
            if (data := self._chunks(before + start, before + stop)) is None:
                return None
            values, step = data.view(self._type), rows * _BLOCK * channels
            bands.append(np.hstack([values[at : at + step].reshape(rows, -1) for at in range(0, len(values), step)]))
        pixels = np.vstack(bands).reshape(sum(map(len, bands)), -1, channels)
        return Box(box.top % _BAND, box.left % _BLOCK, box.height, box.width).cut(pixels)
