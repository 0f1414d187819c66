"""Opens the videos in a store, and reads as little of a long one as it can."""

import contextlib
import math
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from datamodules.cache.video_indexes import StoredIndex
from datamodules.decoding.blocks import SMALL_BYTES, in_memory
from datamodules.decoding.decoder import Decoder, Index
from datamodules.decoding.media import Media
from datamodules.decoding.timeline import LONG
from datamodules.decoding.video import Segment, Video
from datamodules.storage.stores import Extent, Store

REMEMBERED_BYTES = 2**26
_LONGEST_STRETCH = 30
"""A clip is drawn from a segment, so past these seconds it costs less to index the whole file once."""
_BYTES_A_FRAME = 32


class Length(NamedTuple):
    seconds: float
    """From the start of the first frame to the end of the last."""
    frames: float
    """NaN if they were not counted."""


class _Known(NamedTuple):
    found: Index
    content: Extent | None
    """The file itself, if it was read whole."""
    cost: int


_known: dict[str, _Known] = {}
"""The files that this process has opened last, oldest first."""
_turns: dict[int, threading.Lock] = {}
"""Threads that open segments of one file wait for the first."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_turns.clear)


def open_video(
    store: Store,
    key: str,
    start: float = math.nan,
    end: float = math.nan,
    *,
    in_frames: bool = False,
    root: Path | None = None,
    later: Sequence[Segment] = (),
    pick: Callable[[Media], Iterable[int]] | None = None,
) -> Video:
    """The frames that begin from `start` up to but not at `end`, in seconds from the first frame or `in_frames`.

    Args:
        root: The cache folder, for the index of a long file that has none of its own.
        later: The segments of this file that will be opened next. The decoder then stays open for them, and keeps
            those of their frames that it passes.
        pick: Which frames will be asked of such a segment. All, without it.
    """
    alone = not in_frames and not any(first <= end for first, _ in later)
    stretch = (start, end) if alone and 0 < end - start <= _LONGEST_STRETCH else None
    decoder = _decoder(store, key, root, stretch, again=bool(later))
    return Video(decoder, start, end, in_frames=in_frames, later=later if decoder.index.whole else (), pick=pick)


def video_length(store: Store, key: str, *, root: Path | None = None, count_frames: bool = True) -> Length:
    """The seconds alone can be had from the end of a file whose index does not list every frame."""
    stretch = None if count_frames else (math.inf, math.inf)
    with contextlib.closing(_decoder(store, key, root, stretch, again=False)) as decoder:
        timeline = decoder.index.timeline
        return Length(timeline.seconds(timeline.end), len(timeline.stamps) if decoder.index.whole else math.nan)


def _decoder(store: Store, key: str, root: Path | None, stretch: Segment | None, *, again: bool) -> Decoder:
    extent = store.extent(key)
    identity = f"{store.locate(key)}\0{extent.version}"
    with _turns.setdefault(hash(identity) % 1024, threading.Lock()):
        if known := _known.pop(identity, None):
            _known[identity] = known
            return Decoder(known.content or extent, known.found)
        content = None if extent.read and extent.size > SMALL_BYTES else in_memory(store.read(key))
        stored = StoredIndex(root, store, key, extent.version) if root and not content else None
        decoder = _indexed(content or extent, stored, stretch)
        frames = len(decoder.index.timeline.stamps)
        if decoder.index.whole and (again or frames > LONG):
            cost = _BYTES_A_FRAME * max(frames, LONG) + (content.size if content else 0)
            _remember(identity, _Known(decoder.index, content, cost))
        return decoder


def _indexed(extent: Extent, stored: StoredIndex | None, stretch: Segment | None) -> Decoder:
    if stored and (index := stored.load()):
        return Decoder(extent, index)
    decoder = Decoder(extent)
    if (index := decoder.consult(stretch)) is None:
        decoder.index = stored.make(decoder.scan, extent.size) if stored else decoder.scan()
    elif stored and index.whole and index.table is None:  # FFmpeg hands over an AVI file's index entry by entry
        stored.save(index, extent.size)
    return decoder


def _remember(identity: str, known: _Known) -> None:
    held = known.cost + sum(each.cost for each in list(_known.values()))
    for oldest in list(_known):
        if held <= REMEMBERED_BYTES:
            break
        held -= _known.pop(oldest, known._replace(cost=0)).cost
    _known[identity] = known
