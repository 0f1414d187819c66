"""The sample table of an MP4 or QuickTime file (ISO/IEC 14496-12), which says when and where each frame is.

FFmpeg reads it too, but shows no display times, and reads all of it again each time that a file is opened.
"""

import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from datamodules.decoding.blocks import Blocks
from datamodules.decoding.timeline import DEEPEST_REORDERING, Timeline, check_frames, end_of
from datamodules.errors import MediaError

# Each sample of these is one whole frame, which needs nothing else from the container.
_CODECS = b"avc1 avc3 hvc1 hev1 av01 vp09 mp4v apch apcn apcs apco ap4h ap4x".split()
_FIRST_BOXES = b"ftyp moov mdat wide free skip".split()
_LARGEST_HEADER = 2**29
_MOST_BOXES = 256


class Table(NamedTuple):
    """The samples in decoding order.

    Attributes:
        head: A file with the same video track but no samples, from which FFmpeg makes the decoder.
        depth: The most frames that are decoded before a frame and shown after it.
    """

    head: bytes
    stamps: np.ndarray
    offsets: np.ndarray
    sizes: np.ndarray
    depth: int


def read_table(blocks: Blocks) -> tuple[Table, Timeline] | None:
    """None for another format, and for what is left to FFmpeg: fragments, cuts, several video tracks, bad tables."""
    if blocks.take(0, 8)[4:] not in _FIRST_BOXES:
        return None
    try:
        start, stop = next(span for kind, *span in _boxes(blocks.take, blocks.size) if kind == b"moov")
        _require(stop - start <= _LARGEST_HEADER)
        return _read_movie(memoryview(blocks.take(start, stop, stop)), blocks.size)
    except (StopIteration, LookupError, ValueError, ArithmeticError, struct.error):
        return None


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def _boxes(take: Callable[[int, int], bytes | memoryview], end: int) -> Iterator[tuple[bytes, int, int]]:
    at = 0
    for _ in range(_MOST_BOXES):
        if at + 8 > end:
            return
        size, kind, large = struct.unpack(">I4sQ", bytes(take(at, at + 16)).ljust(16))
        start, stop = (at + 16, at + large) if size == 1 else (at + 8, at + size if size else end)
        _require(start <= stop <= end)
        yield kind, start, stop
        at = stop
    raise ValueError


def _children(box: memoryview) -> list[tuple[bytes, memoryview]]:
    return [(kind, box[start:stop]) for kind, start, stop in _boxes(lambda a, b: box[a:b], len(box))]


def _inside(box: memoryview, *path: bytes) -> dict[bytes, memoryview]:
    return _inside(dict(_children(box))[path[0]], *path[1:]) if path else dict(_children(box))


def _rows(box: memoryview, kind: str, at: int = 4) -> np.ndarray:
    """A list that follows its length."""
    (count,) = struct.unpack_from(">I", box, at)
    return np.frombuffer(box, kind, count, at + 4).astype(np.int64)


def _runs(box: memoryview, count: int) -> np.ndarray:
    lengths, values = _rows(box, ">2i4").T
    _require(lengths.sum() == count and lengths.min() >= 0)
    return values.repeat(lengths)


def _timescale(header: memoryview) -> int:
    return struct.unpack_from(">I", header, 20 if header[0] == 1 else 12)[0]


def _read_movie(box: memoryview, file_size: int) -> tuple[Table, Timeline]:
    tracks = [child for kind, child in _children(box) if kind == b"trak"]
    (track,) = (each for each in tracks if _inside(each, b"mdia")[b"hdlr"][8:12] == b"vide")
    movie, tables = _inside(box), _inside(track, b"mdia", b"minf", b"stbl")
    references, description = _inside(track, b"mdia", b"minf", b"dinf")[b"dref"], tables[b"stsd"]
    _require(b"mvex" not in movie and references[7] == description[7] == 1 and references[19] & 1)
    _require(bytes(description[12:16]) in _CODECS)

    same_size, count = struct.unpack_from(">II", tables[b"stsz"], 4)
    check_frames(count)
    sizes = np.full(count, same_size) if same_size else _rows(tables[b"stsz"], ">u4", 8)
    offsets, durations = _offsets(tables, sizes), _runs(tables[b"stts"], count)
    _require(sizes.min() > 0 and durations.min() >= 0 and offsets.min() >= 0)
    stamps = durations.cumsum() - durations + (_runs(tables[b"ctts"], count) if b"ctts" in tables else 0)
    keys = _rows(tables[b"stss"], ">u4") - 1 if b"stss" in tables else np.arange(count)
    _require(keys[0] == 0 and (np.diff(keys) > 0).all() and (np.diff(stamps[keys]) > 0).all())
    if (needed := (offsets + sizes).max()) > file_size:
        raise MediaError(f"the video is truncated: it has {file_size:,} of {needed:,} bytes")

    scale, shown = _timescale(_inside(track, b"mdia")[b"mdhd"]), np.sort(stamps, kind="stable")
    start, stop = _edit(track, scale / _timescale(movie[b"mvhd"]))
    shown = shown[(shown >= max(start, stamps[0])) & (shown < stop)]
    _require((np.diff(shown) > 0).all())
    end = end_of(shown, int(durations[-1]) if shown[-1] == stamps.max() else 0)
    head = _box(b"moov", _box(b"mvhd", movie[b"mvhd"]) + _emptied(b"trak", track))
    table = Table(_box(b"ftyp", b"isom" + bytes(4)) + head, stamps, offsets, sizes.astype(np.uint32), _depth(stamps))
    return table, Timeline(shown, stamps[keys], keys, 1 / scale, int(shown[0]), end, as_stored=not table.depth)


def _offsets(tables: dict[bytes, memoryview], sizes: np.ndarray) -> np.ndarray:
    """Samples lie one after another in chunks."""
    chunks = _rows(tables[b"co64"], ">u8") if b"co64" in tables else _rows(tables[b"stco"], ">u4")
    firsts, lengths, _ = _rows(tables[b"stsc"], ">3u4").T
    _require(firsts[0] == 1 and firsts.max() <= len(chunks))
    lengths = lengths.repeat(np.diff(firsts, append=len(chunks) + 1))
    _require(lengths.sum() == len(sizes))
    before = sizes.cumsum() - sizes
    return (chunks - before[lengths.cumsum() - lengths]).repeat(lengths) + before


def _edit(track: memoryview, ticks: float) -> tuple[float, float]:
    """The stamps between which frames are shown. A trim that did not encode again leaves others in the file."""
    if b"edts" not in _inside(track):
        return -np.inf, np.inf
    box = _inside(track, b"edts")[b"elst"]
    edits = list(struct.iter_unpack(">QqI" if box[0] else ">IiI", box[8:]))
    ((length, start, rate),) = edits[edits[0][1] == -1 :]  # a first, empty edit only delays the track
    _require(length and start >= 0 and rate == 2**16)
    return start, start + int(length * ticks + 0.5)


def _depth(stamps: np.ndarray) -> int:
    later = np.zeros(len(stamps), np.uint8)
    for back in range(1, DEEPEST_REORDERING + 1):
        later[back:] += stamps[:-back] > stamps[back:]
    return int(later.max())


def _box(kind: bytes, content: bytes | memoryview) -> bytes:
    return struct.pack(">I4s", len(content) + 8, kind) + content


def _emptied(kind: bytes, box: memoryview) -> bytes:
    if kind in (b"trak", b"mdia", b"minf", b"stbl"):
        return _box(kind, b"".join(_emptied(*child) for child in _children(box)))
    return _box(kind, box) if kind in (b"tkhd", b"mdhd", b"hdlr", b"stsd") else b""
