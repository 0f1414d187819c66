"""The sample table of an MP4 or QuickTime file (ISO/IEC 14496-12), which says when and where each frame is.

FFmpeg reads it too, but shows no display times, and reads all of it again each time that a file is opened.
"""

import struct
from typing import NamedTuple

import numpy as np

from datamodules.decoding.blocks import Blocks
from datamodules.decoding.boxes import children, find_movie, inside, require
from datamodules.decoding.timeline import DEEPEST_REORDERING, Timeline, check_frames, end_of
from datamodules.errors import MediaError

# Each sample of these is one whole frame, which needs nothing else from the container.
_CODECS = b"avc1 avc3 hvc1 hev1 av01 vp09 mp4v apch apcn apcs apco ap4h ap4x".split()
_LARGEST_EDIT_LIST = 2**12
_USUAL_TIMESCALES = (600, 1000, 90000)
_FARTHEST_REORDERING = 64
"""No encoder shows a frame more than this many places from where it stores it."""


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


class _Edit(NamedTuple):
    """The stamps between which frames are shown. A trim that did not encode again leaves others in the file."""

    start: float
    stop: float
    is_plain: bool = True


def read_table(blocks: Blocks) -> tuple[Table, Timeline] | None:
    """None for another format, and for what is left to FFmpeg: fragments, cuts, several video tracks, odd boxes.

    Tables that disagree are an error even then, as FFmpeg would drop frames until they fit.
    """
    try:
        return _read_movie(find_movie(blocks), blocks.size)
    except (StopIteration, LookupError, ValueError, ArithmeticError, struct.error):
        return None


def _agree(condition: object, fault: str) -> None:
    if not condition:
        raise MediaError(f"it is damaged: its MP4 tables disagree, as {fault}")


def _rows(box: memoryview, kind: str, at: int = 4) -> np.ndarray:
    """A list that follows its length."""
    (count,) = struct.unpack_from(">I", box, at)
    _agree(at + 4 + count * np.dtype(kind).itemsize <= len(box), "one is longer than its box")
    return np.frombuffer(box, kind, count, at + 4).astype(np.int64)


def _runs(box: memoryview, count: int, what: str, spare: int = 0) -> np.ndarray:
    lengths, values = _rows(box, ">2i4").T
    _agree(
        abs(lengths.sum() - count) <= spare and (lengths >= 0).all(), f"{count:,} frames have {lengths.sum():,} {what}"
    )
    return np.pad(values.repeat(lengths)[:count], (0, max(count - lengths.sum(), 0)))


def _clock(header: memoryview, gap: int = 0) -> tuple[int, int]:
    """The timescale and the duration in a header. A track's has its number instead, and a `gap` after it."""
    return struct.unpack_from(f">20xI{gap}xQ" if header[0] == 1 else f">12xI{gap}xI", header)


def _read_movie(box: memoryview, file_size: int) -> tuple[Table, Timeline]:
    tracks = [child for kind, child in children(box) if kind == b"trak"]
    (track,) = (each for each in tracks if inside(each, b"mdia")[b"hdlr"][8:12] == b"vide")
    movie, tables = inside(box), inside(track, b"mdia", b"minf", b"stbl")
    same_size, count = struct.unpack_from(">II", tables[b"stsz"], 4)
    require(b"mvex" not in movie and count)
    check_frames(count)
    sizes = np.full(count, same_size) if same_size else _rows(tables[b"stsz"], ">u4", 8)
    durations = _runs(tables[b"stts"], count, "durations", spare=1)  # recorders may not know the last one
    delays = _runs(tables[b"ctts"], count, "display times") if b"ctts" in tables else np.zeros(count, np.int64)
    offsets, stamps = _offsets(tables, sizes), durations.cumsum() - durations + delays
    keys = _rows(tables[b"stss"], ">u4") - 1 if b"stss" in tables else np.arange(count)
    _agree((np.diff(keys) > 0).all() and (keys <= count).all(), "its keyframes are out of order")

    scale = _clock(inside(track, b"mdia")[b"mdhd"])[0]
    edits = _edits(track, ticks := scale / _clock(movie[b"mvhd"])[0])
    is_shown = np.zeros(count, bool)
    for edit in edits:
        is_shown |= (stamps >= max(edit.start, stamps[0])) & (stamps < edit.stop)
    if not is_shown.all():
        _check_hidden(track, ticks, edits, stamps, durations, keys[(keys >= 0) & (keys < count)], ~is_shown)

    references, description = inside(track, b"mdia", b"minf", b"dinf")[b"dref"], tables[b"stsd"]
    require(references[7] == description[7] == 1 and references[19] & 1 and bytes(description[12:16]) in _CODECS)
    require(len(edits) == 1 and edits[0].is_plain and sizes.min() > 0 and durations.min() >= 0 and offsets.min() >= 0)
    require(keys[0] == 0 and (np.diff(stamps[keys]) > 0).all())
    if (needed := (offsets + sizes).max()) > file_size:
        raise MediaError(f"the video is truncated: it has {file_size:,} of {needed:,} bytes")
    shown = np.sort(stamps[is_shown], kind="stable")
    require((np.diff(shown) > 0).all())
    end = end_of(shown, int(durations[-1]) if shown[-1] == stamps.max() else 0)
    head = _box(b"moov", _box(b"mvhd", movie[b"mvhd"]) + _emptied(b"trak", track))
    table = Table(_box(b"ftyp", b"isom" + bytes(4)) + head, stamps, offsets, sizes.astype(np.uint32), _depth(stamps))
    return table, Timeline(shown, stamps[keys], keys, 1 / scale, int(shown[0]), end, as_stored=not table.depth)


def _offsets(tables: dict[bytes, memoryview], sizes: np.ndarray) -> np.ndarray:
    """Samples lie one after another in chunks. The last chunk need not be full."""
    chunks = _rows(tables[b"co64"], ">u8") if b"co64" in tables else _rows(tables[b"stco"], ">u4")
    firsts, lengths, _ = _rows(tables[b"stsc"], ">3u4").T
    require(firsts[0] == 1 and firsts.max() <= len(chunks))
    lengths = lengths.repeat(np.diff(firsts, append=len(chunks) + 1))
    _agree(lengths.sum() >= len(sizes), f"its chunks hold {lengths.sum():,} of {len(sizes):,} frames")
    require(lengths.sum() == len(sizes))
    before = sizes.cumsum() - sizes
    return (chunks - before[lengths.cumsum() - lengths]).repeat(lengths) + before


def _edit_list(track: memoryview) -> list[tuple[int, int, int]]:
    box = inside(track, b"edts")[b"elst"]
    require(8 < len(box) <= _LARGEST_EDIT_LIST)
    return list(struct.iter_unpack(">QqI" if box[0] else ">IiI", box[8:]))


def _edits(track: memoryview, ticks: float) -> list[_Edit]:
    """An empty edit has the start -1. A first one only delays the track, and is left out."""
    if b"edts" not in inside(track):
        return [_Edit(-np.inf, np.inf)]
    edits = _edit_list(track)
    return [
        _Edit(
            start, start + int(length * ticks + 0.5) if length else np.inf, length > 0 and start >= 0 and rate == 2**16
        )
        for length, start, rate in edits[len(edits) > 1 and edits[0][1] == -1 :]
    ]


def _check_hidden(
    track: memoryview,
    ticks: float,
    edits: list[_Edit],
    stamps: np.ndarray,
    durations: np.ndarray,
    keys: np.ndarray,
    hidden: np.ndarray,
) -> None:
    """Editors hide frames on purpose, so that is believed unless the file also says otherwise.

    Sound files round and reckon their headers in many ways, so those are heard only where frames are at stake.
    """
    stored, frame = durations.cumsum() - durations, float(np.median(durations))
    delays = stamps - stored
    strays = np.abs(delays - np.median(delays)) > _FARTHEST_REORDERING * durations.max()
    strays |= stamps > np.append(stamps[keys], np.inf)[keys.searchsorted(np.arange(len(stamps)), "right")]
    _agree(not (strays & hidden).any() and durations.min() >= -frame, "some frames' times are far from their places")
    if len(edits) != 1:
        return
    (start, stop, _), slack = edits[0], frame + ticks
    if (stamps < start).any() and stop < np.inf:
        _agree(
            stop <= stamps.max() + max(durations[-1], frame) + 2 * slack, "its edit list reaches past its last frame"
        )
    if (stamps >= stop).any():
        (scale, of_media), of_track = _clock(inside(track, b"mdia")[b"mdhd"]), _clock(inside(track)[b"tkhd"], 4)[1]
        _agree(not of_media or stored[-1] <= of_media + start + slack, "its frames last longer than its header says")
        listed = sum(length for length, *_ in _edit_list(track)) * ticks + max(start - stamps.min(), 0)
        _agree(of_track * ticks <= listed + slack, "its edit list is shorter than its track")
        # No other box repeats the movie's timescale. But a trim would not be the whole track at just a usual one.
        fits = (abs(of_track * scale / usual - durations.sum()) < scale / usual for usual in _USUAL_TIMESCALES)
        _agree(round(scale / ticks) in _USUAL_TIMESCALES or not any(fits), "its timescale does not fit its frames")


def _depth(stamps: np.ndarray) -> int:
    later = np.zeros(len(stamps), np.uint8)
    for back in range(1, DEEPEST_REORDERING + 1):
        later[back:] += stamps[:-back] > stamps[back:]
    return int(later.max())


def _box(kind: bytes, content: bytes | memoryview) -> bytes:
    return struct.pack(">I4s", len(content) + 8, kind) + content


def _emptied(kind: bytes, box: memoryview) -> bytes:
    if kind in (b"trak", b"mdia", b"minf", b"stbl"):
        return _box(kind, b"".join(_emptied(*child) for child in children(box)))
    return _box(kind, box) if kind in (b"tkhd", b"mdhd", b"hdlr", b"stsd") else b""
