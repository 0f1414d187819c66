"""A video's packets from any keyframe on: found by FFmpeg, or taken straight from where a table says they are."""

import io
import itertools
from collections.abc import Iterator
from typing import Any

import av
import numpy as np

from datamodules.decoding.blocks import Blocks
from datamodules.decoding.media import check_pixels
from datamodules.decoding.mp4 import Table
from datamodules.decoding.timeline import Timeline, aim
from datamodules.errors import MediaError

# Playlists and concat scripts would make FFmpeg open other files and URLs.
_FORMATS = "mov,avi,matroska,mpeg,mpegts,mpegvideo,flv,asf,ogg,h264,hevc,m4v,gif,mxf,ivf,dv,rm,nut,yuv4mpegpipe,mp3,wav"
# Before version 19, PyAV refuses a file whose tags are not UTF-8 unless told otherwise. 19 dropped the option.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
_LOOKAHEAD = 512


class Packets:
    """As FFmpeg finds them."""

    def __init__(self, blocks: Blocks) -> None:
        self.blocks = blocks
        self.container: Any = None
        self._open()

    def _file(self) -> Any:
        self.blocks.seek(0)
        return self.blocks

    def _open(self) -> None:
        self.close()
        self.container = av.open(self._file(), "r", container_options={"format_whitelist": _FORMATS}, **_ANY_TAGS)
        self._is_avi = self.container.format.name == "avi"
        self.stream = self.container.streams.best("video")
        if self.stream is None or self.stream.disposition & av.stream.Disposition.attached_pic:
            raise MediaError("it has no video stream")
        if (codec := self.stream.codec_context) is None:
            raise MediaError("its codec is not supported")
        check_pixels((codec.height, codec.width))
        codec.thread_count = 1  # the workers are the parallelism

    def close(self) -> None:
        if self.container is not None:
            self.container.close()
            self.container = None

    def first(self) -> Iterator[Any]:
        """All packets, of a file that has just been opened."""
        return self.container.demux(self.stream)

    def stamp(self, packet: Any) -> int | None:
        return packet.dts if self._is_avi else packet.pts

    def expect(self, stamp: int) -> None:
        """Frames will be needed up to this one."""
        aim(self.blocks, self.stream, stamp)

    def from_key(self, timeline: Timeline, key: int) -> Iterator[Any]:
        """Containers differ in where a seek lands, so it is checked."""
        name = self.container.format.name
        if timeline.known_by == "count" and name != "avi":
            self._open()
            return self.first()
        stamp, earlier = int(timeline.keys[key]), int(timeline.seeks[max(key - 1, 0)])
        # A stretch's timeline knows the keyframes before it only by the times at which they are decoded.
        limit = timeline.keys[key + 1] if key + 1 < len(timeline.keys) and stamp < timeline.stamps[0] else stamp + 1
        by_byte = name == "mpegts"  # it has no index, so a seek by time would be a search through the file
        for target in (int(timeline.seeks[key]) if by_byte else stamp, earlier, None):
            if target is None:
                self._open()
            else:
                try:
                    self.container.seek(target, stream=self.stream, unsupported_byte_offset=by_byte)
                except av.FFmpegError:
                    continue
            packets = self.container.demux(self.stream)
            for packet in packets:
                found = self.stamp(packet)
                if packet.is_keyframe and found is not None and found >= stamp:
                    if found < limit:
                        return itertools.chain([packet], packets)
                    break
            self.blocks.check()
        raise MediaError("a keyframe cannot be found again")


class TablePackets(Packets):
    """An MP4 file's. It reads nothing but the frames."""

    def __init__(self, blocks: Blocks, table: Table) -> None:
        self._table, self._goal = table, int(table.stamps[0])
        super().__init__(blocks)
        if self.stream.codec_context.name == "h264":  # its decoder would drop frames while it found this out
            self.stream.codec_context.reorder_depth = table.depth

    def _file(self) -> Any:
        return io.BytesIO(self._table.head)

    def first(self) -> Iterator[Any]:
        return self._from_row(0)

    def expect(self, stamp: int) -> None:
        self._goal = stamp

    def from_key(self, timeline: Timeline, key: int) -> Iterator[Any]:
        self.stream.codec_context.flush_buffers()
        return self._from_row(int(timeline.seeks[key]))

    def _from_row(self, first: int) -> Iterator[Any]:
        table, last, until = self._table, -1, 0
        for row in range(first, len(table.stamps)):
            if row > last:
                # The decoder gives a frame only once it has some packets more, and more still where it skips some.
                needed = np.flatnonzero(table.stamps[row : row + _LOOKAHEAD] <= self._goal).max(initial=0)
                last = min(row + int(needed) + 4 * table.depth, len(table.stamps) - 1)
                until = int(table.offsets[last] + table.sizes[last])
            start, size = int(table.offsets[row]), int(table.sizes[row])
            packet = av.Packet(size)  # with the padding that decoders read into
            packet.update(self.blocks.take(start, start + size, until).ljust(size, b"\0"))
            packet.pts = int(table.stamps[row])
            yield packet
        yield av.Packet()
