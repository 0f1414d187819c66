"""Which frames a video really has. Headers mislead, so its packets are counted, without decoding them."""

import itertools
import math
import re
from array import array
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import av
import numpy as np

from datamodules.decoding.blocks import Blocks
from datamodules.decoding.boxes import fragment_samples
from datamodules.decoding.transport import Losses
from datamodules.errors import MediaError

MAX_FRAMES = 10_000_000
LONG = 3000
"""The frames past which it costs too much to start from the beginning of a file."""
_PLACEHOLDER_BYTES = 8
DEEPEST_REORDERING = 16
_EARLIER_KEYS = 32
_MARGIN_SECONDS = 1.5
_ENDING_SECONDS = 2
_KEY_SECONDS = 60
"""The last keyframe of a whole index is no further than this from the end."""


class Timeline(NamedTuple):
    """All of a video's frames, or those around one stretch.

    Attributes:
        stamps: The frames' timestamps, in display order.
        keys: The keyframes' timestamps, and `seeks` the times, bytes or samples by which they are sought.
        tick: The seconds of one step of the timestamps.
        origin: The timestamp of the file's first frame, and `end` that at which the last one here ends.
        known_by: How a decoded frame is told. By its "stamp", unless timestamps do not identify frames, as in raw
            streams and in AVI files with B-frames. Then by a "count" from the start, or, where the packets' stamps only
            give their order, by the decoder's "delay" behind the packet that it has just been given.
        damaged: Rows of a first and a last timestamp, between which frames depend on data that was lost.
        as_stored: Whether the timestamps say that frames are shown in the order in which they are stored.
    """

    stamps: np.ndarray
    keys: np.ndarray
    seeks: np.ndarray
    tick: float
    origin: int
    end: int
    known_by: str = "stamp"
    damaged: np.ndarray = np.empty((0, 2), np.int64)
    as_stored: bool = False

    def seconds(self, stamps: Any) -> Any:
        return (stamps - self.origin) * self.tick

    def frame_at(self, seconds: float) -> int:
        """The first frame that begins at this time or later."""
        return int(self.stamps.searchsorted(_stamp_at(seconds, self.tick, self.origin)))

    def key_before(self, stamp: int) -> int:
        return max(int(self.keys.searchsorted(stamp, "right")) - 1, 0)

    def starting_at(self, stamp: int | None) -> "Timeline":
        """Without the frames before the first that can be decoded, as where a recording began in a running stream."""
        if self.known_by != "stamp" or stamp is None or not self.origin < stamp <= self.stamps[-1]:
            return self
        return self._replace(stamps=self.stamps[self.stamps >= stamp], origin=stamp)


def _stamp_at(seconds: float, tick: float, origin: int) -> int:
    return origin + math.ceil(min(max((seconds - 1e-6) / tick, 0), 2**61))


def check_frames(count: int) -> None:
    if count > MAX_FRAMES:
        raise MediaError(f"it has over {MAX_FRAMES:,} frames")


def end_of(stamps: np.ndarray, last_duration: int) -> int:
    """Where the file gives the last frame no duration, it lasts as long as the one before it."""
    before = int(stamps[-1] - stamps[-2]) if len(stamps) > 1 else 1
    return int(stamps[-1]) + (last_duration if last_duration > 1 else before)


def field_ticks(stream: Any) -> float:
    """H.264 from camcorders and television may have a packet for each field. Such a one lasts less than this."""
    codec = stream.codec_context
    return 0.75 / float(codec.framerate * stream.time_base) if codec.name == "h264" and codec.framerate else 0


def _frames(stream: Any, packets: Iterable[Any], interlaced: bool) -> Iterator[Any]:
    """A packet for each frame."""
    limit, waiting = field_ticks(stream) if interlaced else 0, False
    for packet in packets:
        if packet.size:
            if is_field := limit > 0 and 0 < (packet.duration or 0) < limit:
                packet.duration *= 2
            if not (is_field and waiting):
                yield packet
            waiting = is_field and not waiting


def scan(container: Any, stream: Any, packets: Iterable[Any], blocks: Blocks, interlaced: bool) -> Timeline:
    """`packets` are all of the stream's."""
    stamps, places, keys, seeks = array("q"), array("q"), array("q"), array("q")
    avi = container.format.name == "avi"
    losses = Losses(blocks, stream.id) if container.format.name == "mpegts" else None
    counted = avi and bool(stream.codec_context.has_b_frames)
    count = end = place = 0
    last = (-math.inf, 0)
    for packet in itertools.islice(_frames(stream, packets, interlaced), MAX_FRAMES + 1):
        count += 1
        if losses is not None:
            losses.follow(place := packet.pos or place)
        elif packet.is_corrupt:
            raise MediaError("the video is truncated")
        stamp = packet.dts if avi else packet.pts
        if stamp is None or (avi and (packet.size <= _PLACEHOLDER_BYTES or packet.pts != stamp)):
            counted = True
        if stamp is None:
            stamp = end
        end = max(end, stamp + (packet.duration or 1))
        if packet.is_keyframe:
            keys.append(stamp)
            seeks.append(place if losses else stamp if packet.dts is None else packet.dts)
        if keys and not packet.is_discard and not (avi and packet.size == 1):
            stamps.append(stamp)
            places.append(place)
            if stamp > last[0]:
                last = stamp, packet.duration or 0
    blocks.check()
    check_frames(count)
    listed = fragment_samples(blocks, stream.id) if container.format.name.startswith("mov") else 0
    if listed > count * (1 + interlaced):
        raise MediaError(f"it is damaged: its fragments list {listed:,} frames, and only {count:,} can be found")
    shown = np.sort(stamps)
    if not stamps or not len(shown := shown[shown >= keys[0]]):  # earlier ones depend on frames that were cut off
        raise MediaError("it has no frames")
    _check_complete(container, stream, count, float((end - min(shown[0], 0)) * stream.time_base))
    counted = counted or bool((np.diff(shown) == 0).any())
    known_by = "delay" if avi and len(shown) > LONG else "count" if counted else "stamp"
    timeline = Timeline(
        shown, np.array(keys), np.array(seeks), float(stream.time_base), int(shown[0]), end_of(shown, last[1]), known_by
    )
    timeline = timeline._replace(as_stored=np.array_equal(shown, stamps))
    if losses is None:
        return timeline
    losses.follow(blocks.size)
    return timeline._replace(damaged=_damaged(np.array(stamps), np.array(places), timeline, losses.places))


def _damaged(stamps: np.ndarray, places: np.ndarray, timeline: Timeline, losses: list[int]) -> np.ndarray:
    """A loss spoils the frame that it is in, and all that are decoded or shown before the next keyframe."""
    spans = []
    for first in np.unique(places.searchsorted(losses) - 1).tolist():
        if first >= 0:
            key = timeline.seeks.searchsorted(places[first], "right")
            stop = timeline.keys[key] if key < len(timeline.keys) else timeline.end
            # A frame may be gone altogether, and have been shown just before those that are left.
            spoilt = timeline.stamps.searchsorted(stamps[first : first + DEEPEST_REORDERING + 1].min())
            spans.append((timeline.stamps[max(spoilt - 1, 0)] + bool(spoilt), max(stop - 1, stamps[first])))
    return np.array(spans, np.int64).reshape(-1, 2)


def _check_complete(container: Any, stream: Any, packets: int, seconds: float) -> None:
    if stream.frames and packets >= stream.frames - 1:
        return
    if container.format.name in ("avi", "ivf"):
        claimed = float(stream.frames * stream.time_base)
    elif stream.duration:
        claimed = float(stream.duration * stream.time_base)
    elif re.fullmatch(r"\d+:\d+:\d+(\.\d+)?", stream.metadata.get("DURATION", "")):  # Matroska
        claimed = sum(float(part) * 60**n for n, part in enumerate(reversed(stream.metadata["DURATION"].split(":"))))
    else:
        claimed = (container.duration or 0) / av.time_base if len(container.streams) == 1 else -math.inf
    if seconds < claimed - max(0.2, 3 * seconds / packets):
        raise MediaError(f"the video is truncated: it ends at {seconds:.1f} s of {claimed:.1f} s")


def from_avi_index(stream: Any, file_size: int) -> Timeline | None:
    """For a long file whose index is whole."""
    entries = stream.index_entries
    if len(entries) <= LONG or (last := entries[-1]).timestamp < stream.frames - 2 or last.pos + last.size > file_size:
        return None
    check_frames(len(entries))
    stamps, keys = array("q"), array("q")
    for entry in entries:
        if entry.is_keyframe:
            keys.append(entry.timestamp)
        if keys and entry.size > 1:
            stamps.append(entry.timestamp)
    if not stamps:
        return None
    starts = np.array(keys)
    return Timeline(np.array(stamps), starts, starts, float(stream.time_base), stamps[0], stamps[-1] + 1, "delay")


def aim(blocks: Blocks, stream: Any, stamp: int) -> None:
    """Let one request fetch all up to a frame. Its place is estimated from those of the keyframes around it."""
    if not blocks.remote:
        return
    entries, stamp = stream.index_entries, stamp + int(_MARGIN_SECONDS / float(stream.time_base))
    if 0 <= (at := entries.search_timestamp(stamp, any_frame=True)) < len(entries) - 1:
        near = entries[at : at + 2]
        blocks.goal = int(np.interp(stamp, [entry.timestamp for entry in near], [entry.pos for entry in near]))


def scan_stretch(
    container: Any, stream: Any, blocks: Blocks, origin: int, seconds: tuple[float, float], interlaced: bool
) -> Timeline | None:
    """The frames between two times, in a long file whose index lists only keyframes or only their order."""
    tick, entries, length = float(stream.time_base), stream.index_entries, (container.duration or 0) / av.time_base
    if length < 2 * _KEY_SECONDS:
        return None
    first, stop = (_stamp_at(at, tick, origin) for at in seconds)
    if container.format.name.startswith("matroska"):
        container.seek(origin, stream=stream)  # which loads the index. Without one, a seek reads all before its goal
        if not len(entries) or entries[-1].timestamp * tick < length - _KEY_SECONDS:
            return None
    aim(blocks, stream, stop)
    container.seek(min(first, origin + int(length / tick)), stream=stream)
    stamps, keys, beyond, last = [], [], 0, (-math.inf, 0)
    for packet in _frames(stream, container.demux(stream), interlaced):
        if packet.pts is None or packet.is_corrupt or packet.is_discard:
            return None
        if packet.is_keyframe:
            keys.append((packet.pts, packet.pts if packet.dts is None else packet.dts))
        if keys and packet.pts >= keys[0][0]:
            stamps.append(packet.pts)
            last = max(last, (packet.pts, packet.duration or 0))
        if (beyond := beyond + 1 if packet.pts >= stop else 0) > DEEPEST_REORDERING:
            break
    shown = np.sort(stamps)
    if not stamps or shown[0] > first or (np.diff(shown) == 0).any():
        return None
    if beyond <= DEEPEST_REORDERING and (shown[-1] - min(origin, 0)) * tick < length - _ENDING_SECONDS:
        return None  # a whole scan tells whether the file is truncated, or only its sound goes on
    # A keyframe that only begins a refresh of the picture needs those before it.
    while len(keys) < _EARLIER_KEYS and (at := entries.search_timestamp(min(keys[0]) - 1)) >= 0:
        keys.insert(0, (entries[at].timestamp,) * 2)
    starts, seeks = np.array(keys).T
    return Timeline(
        shown[shown >= origin], starts, seeks, tick, origin, end_of(shown, last[1]), as_stored=sorted(stamps) == stamps
    )
