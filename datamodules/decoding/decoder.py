"""One place in a video, from which it goes on to the frames that are asked for, or seeks if that is shorter."""

import contextlib
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.frame import PictureType

from datamodules.decoding.blocks import Blocks
from datamodules.decoding.mp4 import Table, read_table
from datamodules.decoding.packets import Packets, TablePackets
from datamodules.decoding.picture import Picture, measure
from datamodules.decoding.timeline import LONG, Timeline, field_ticks, from_avi_index, scan, scan_stretch
from datamodules.errors import MediaError
from datamodules.out_of_resources import check_machine
from datamodules.storage.stores import Extent

KEPT_BYTES = 2**28
_DECODING_BYTES = 2**28
_REFRESHES = 3
"""An intra-refresh stream renews a strip of the picture in each frame, and its keyframes only begin such a sweep. One
sweep should do, but encoders let stale pixels leak across the strip, and FFmpeg then passes the frames as good."""
_LEADING_FRAMES = 3
"""A keyframe that is stamped as it is stored is shown after some B-frames that need the keyframe before it."""
_NEAR_SECONDS = 2
_TRIED_FRAMES = 32
_Begun = tuple[Packets, Iterator[Any], Picture, int | None]
"""An open file, all its packets, and the picture and the timestamp of its first frame."""


class Index(NamedTuple):
    """What is learnt of a file before its frames can be read. `whole` is false if it is of one stretch."""

    timeline: Timeline
    picture: Picture
    table: Table | None = None
    whole: bool = True


class Decoder:
    """Without an `index`, it must `consult` or `scan` the file first. A frame's label is its stamp, or its count."""

    index: Index

    def __init__(self, extent: Extent, index: Index | None = None) -> None:
        self._extent, self._blocks = extent, Blocks(extent)
        self._packets: Packets | None = None
        self._begun: _Begun | None = None
        self._run: Iterator[tuple[int, Any]] | None = None
        self._reached = self._given = self._sound_from = -math.inf
        self._needed: Collection[int] = ()
        self._kept: dict[int, Any] = {}
        self._is_spoilt = False
        self._back = 0
        """How many keyframes too early a seek has had to start."""
        if index is not None:
            self.index = index

    def fresh(self) -> "Decoder":
        return Decoder(self._extent, self.index)

    @contextlib.contextmanager
    def _named_faults(self) -> Iterator[None]:
        try:
            yield
            self._blocks.check()
        except Exception as error:
            self.close()
            self._blocks.check()  # a fault of the storage is not the file's
            if not isinstance(error, av.FFmpegError):
                raise
            check_machine(error, _DECODING_BYTES)
            raise MediaError(f"it is damaged, truncated or not a video ({error.strerror})") from None

    def close(self) -> None:
        self._run, self._begun, self._kept = None, None, {}
        if self._packets is not None:
            self._packets.close()
            self._packets = None

    def consult(self, stretch: tuple[float, float] | None = None) -> Index | None:
        """Go by the container's own index, if that says enough for the whole file or for these seconds of it."""
        with self._named_faults():
            if found := read_table(self._blocks):
                table, timeline = found
                packets, _, picture, first = self._begin(table)
                if not (picture.interlaced and (np.diff(timeline.stamps) < field_ticks(packets.stream)).any()):
                    self.index = Index(self._tried(timeline.starting_at(first), packets), picture, table)
                    return self.index
            self._begun = packets, _, picture, first = self._begin()
            container, stream, listed = packets.container, packets.stream, None
            if whole := container.format.name == "avi":
                listed = from_avi_index(stream, self._blocks.size)
            elif stretch and first is not None and container.format.name.startswith(("matroska", "mov")):
                self._begun = None
                with contextlib.suppress(av.FFmpegError):
                    listed = scan_stretch(container, stream, self._blocks, first, stretch, picture.interlaced)
                if listed and self._tried(listed, packets).known_by != "stamp":
                    listed = None
            if listed is not None:
                self.index = Index(listed, picture, whole=whole)
            return listed and self.index

    def scan(self) -> Index:
        """Read the whole file."""
        with self._named_faults():
            (packets, unread, picture, first), self._begun = self._begun or self._begin(), None
            timeline = scan(packets.container, packets.stream, unread, self._blocks, picture.interlaced)
            self.index = Index(self._tried(timeline.starting_at(first), packets), picture)
        return self.index

    def _tried(self, timeline: Timeline, packets: Packets) -> Timeline:
        """Some muxers stamp packets in the order in which they are stored, though B-frames are shown in another."""
        codec = packets.stream.codec_context
        doubtful = timeline.as_stored and codec.has_b_frames and codec.name in ("h264", "hevc", "mpeg4")
        if doubtful and timeline.known_by == "stamp":
            some = itertools.islice(packets.from_key(timeline, timeline.key_before(timeline.stamps[0])), _TRIED_FRAMES)
            stamps = [frame.pts or 0 for packet in some for frame in codec.decode(packet)]
            return timeline if stamps == sorted(stamps) else timeline._replace(known_by="delay")
        return timeline

    def _open(self, table: Table | None) -> Packets:
        self._packets = Packets(self._blocks) if table is None else TablePackets(self._blocks, table)
        return self._packets

    def _begin(self, table: Table | None = None) -> _Begun:
        """Open the file and decode its first frame, as only a frame shows how the picture is turned."""
        self.close()
        packets, used = self._open(table), list[Any]()
        rest, codec = packets.first(), packets.stream.codec_context
        for packet in itertools.islice(rest, LONG):
            if used or table or packet.is_keyframe or not packet.size:
                used.append(packet)
                frames = codec.decode(packet)
                if not frames and len(used) == 1 and packet.size:  # it would wait for frames that may be shown earlier
                    frames = [frame for frame in codec.decode(None) if not frame.is_corrupt]
                    codec.flush_buffers()
                    frames = frames or codec.decode(packet)
                for frame in frames:
                    return packets, itertools.chain(used, rest), measure(frame, packets.stream), frame.pts
        raise MediaError("none of its frames can be decoded")

    def labels(self, indices: Sequence[int]) -> list[int]:
        timeline = self.index.timeline
        return list(indices) if timeline.known_by == "count" else timeline.stamps[list(indices)].tolist()

    def frames(self, wanted: list[int], spare: Collection[int] = ()) -> Iterator[Any]:
        """The frames with these ascending labels. Those of `spare` that lie on the way are kept for the next call."""
        asked = set(wanted)
        self._needed = asked.union(spare)
        self._kept = {label: frame for label, frame in self._kept.items() if label in self._needed}
        route = sorted(label for label in self._needed if wanted and label <= wanted[-1])
        leaps = np.flatnonzero(np.diff(route, append=math.inf) * self.index.timeline.tick > _NEAR_SECONDS)
        with self._named_faults():
            for at, label in enumerate(route):
                goal, frame = route[leaps[leaps.searchsorted(at)]], self._kept.get(label)
                if label in asked:
                    frame = frame or self._fetch(label, goal)
                elif frame is None and self._has_room():
                    with contextlib.suppress(MediaError, av.FFmpegError):  # it is for the segment that needs it to fail
                        frame = self._fetch(label, goal)
                if label not in spare:
                    self._kept.pop(label, None)
                elif frame is not None and self._has_room():
                    self._kept[label] = frame
                if label in asked:
                    yield frame

    def _has_room(self) -> bool:
        frame = next(iter(self._kept.values()), None)
        return not frame or (len(self._kept) + 1) * sum(plane.buffer_size for plane in frame.planes) <= KEPT_BYTES

    def _fetch(self, label: int, goal: int) -> Any:
        timeline, packets = self.index.timeline, self._packets or self._open(self.index.table)
        packets.expect(goal)
        leading = _LEADING_FRAMES if timeline.known_by == "delay" else 0
        key = 0 if timeline.known_by == "count" else timeline.key_before(label - leading)
        start = max(key - self._back, 0)
        goes_on = self._run and self._reached < label and (start == 0 or timeline.keys[start] <= self._given)
        with contextlib.suppress(av.FFmpegError):  # the damage may lie before the keyframe
            if goes_on and (frame := self._advance(label)) is not None:
                return frame
        while True:
            self._run, self._sound_from = None, self._recovery(start) if self._is_midway(start) else -math.inf
            self._run = self._decode(packets, packets.from_key(timeline, start))
            if (frame := self._advance(label)) is not None:
                self._back = min(key - start, _REFRESHES) if self._sound_from == self._recovery(start) else 0
                return frame
            behind = np.diff(timeline.stamps.searchsorted(timeline.keys[[start, key]]))[0]
            if (
                start == 0
                or (self._reached == label and self._is_spoilt)
                or (key - start > _REFRESHES and behind > LONG)
            ):
                break
            start = max(start - max(key - start, _REFRESHES if timeline.known_by == "stamp" else 1), 0)
        stamp = timeline.stamps[label] if timeline.known_by == "count" else label
        fault = "is damaged" if self._is_spoilt else "cannot be decoded"
        raise MediaError(f"the frame at {timeline.seconds(stamp):.2f} s {fault}")

    def _is_midway(self, key: int) -> bool:
        return key > 0 or self.index.timeline.keys[0] > self.index.timeline.origin

    def _recovery(self, key: int) -> float:
        """From which label on the frames are right if decoding starts at this keyframe, and meets no whole picture."""
        keys = self.index.timeline.keys
        assert self._packets is not None
        refreshes = self._packets.stream.codec_context.name == "h264" and key + _REFRESHES < len(keys)
        return int(keys[key + _REFRESHES]) if refreshes else math.inf

    def _advance(self, label: int) -> Any:
        """Decode up to a frame. None if it does not come, or may be wrong."""
        run, self._run, self._is_spoilt = self._run or iter(()), None, False
        for self._reached, frame in run:
            if frame.is_corrupt and frame.pict_type != PictureType.B:  # those that are predicted from it do not say so
                self._sound_from, self._is_spoilt = self._recovery(self.index.timeline.key_before(self._reached)), True
            elif frame.pict_type in (PictureType.I, PictureType.NONE):
                self._sound_from, self._is_spoilt = -math.inf, False
            if self._reached >= label:
                self._run, self._is_spoilt = run, self._is_spoilt or frame.is_corrupt
                return frame if self._sound_from <= self._reached == label and not frame.is_corrupt else None
        return None

    def _decode(self, packets: Packets, stream: Iterator[Any]) -> Iterator[tuple[int, Any]]:
        """Frames with their labels. Those that are not needed, and that none depends on, are skipped."""
        timeline, codec = self.index.timeline, packets.stream.codec_context
        stamps, by_stamp, counts = timeline.stamps, timeline.known_by == "stamp", timeline.known_by == "count"
        skips, at, last = by_stamp and codec.name == "h264" and not self.index.picture.interlaced, -1, None
        self._given = -math.inf
        for packet in stream:
            self._blocks.check()
            if (stamp := packets.stamp(packet)) is not None:
                self._given = max(self._given, stamp)
            if skips:
                codec.skip_frame = "DEFAULT" if packet.pts in self._needed else "NONREF"
            for frame in codec.decode(packet):
                if by_stamp:
                    if frame.pts is not None:
                        yield frame.pts, frame
                    continue
                place = at + 1
                if not counts and stamp is not None:
                    place = max(place, int(stamps.searchsorted(stamp)) - codec.reorder_depth)
                # A placeholder packet may give no frame, and then the one before it stays on screen.
                for gap in range(at + 1 if last else place, min(place, len(stamps))):
                    yield int(stamps[gap]), last
                at, last = place, frame
                if at < len(stamps):
                    yield at if counts else int(stamps[at]), frame
        self._blocks.check()
        for gap in range(at + 1, len(stamps) if last else 0):
            yield gap if counts else int(stamps[gap]), last
