"""Video files through PyAV. Only the frames that are asked for are converted or kept."""

import contextlib
import copy
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from datamodules.decoding.blocks import in_memory
from datamodules.decoding.colour import Colours
from datamodules.decoding.decoder import Decoder
from datamodules.decoding.media import Box, Media
from datamodules.errors import MediaError
from datamodules.settings import Size
from datamodules.storage.stores import LocalFiles

Segment = tuple[float, float]
_waiting: dict[int, Decoder] = {}
"""The decoder that was last left open for a later segment, by the identity of its index. It changes no pixel."""


class Video(Media):
    """The part of a video from `start` to `end`, in seconds or `in_frames`.

    `later` are the segments that will be opened next, and `pick` tells which of their frames will be asked for.
    """

    times: np.ndarray

    def __init__(
        self,
        source: Decoder | bytes | str,
        start: float = math.nan,
        end: float = math.nan,
        *,
        in_frames: bool = False,
        later: Sequence[Segment] = (),
        pick: Callable[[Media], Iterable[int]] | None = None,
    ) -> None:
        if not isinstance(source, Decoder):
            folder, name = os.path.split(source) if isinstance(source, str) else ("", "")
            source = Decoder(in_memory(source) if isinstance(source, bytes) else LocalFiles(folder).extent(name))
            source.consult() or source.scan()
        self._decoder, self._index, self._colours = source, source.index, Colours()
        self._in_frames, self._later, self._pick = in_frames, later, pick
        self.size, self._goes_on = self._index.picture.size, False
        try:
            self._cut(start, end)
        except BaseException:
            self.close()
            raise

    def _cut(self, start: float, end: float) -> None:
        timeline = self._index.timeline
        total = len(timeline.stamps)
        length, unit = (total, "frames") if self._in_frames else (timeline.seconds(timeline.end), "s")
        first, stop = (
            default
            if math.isnan(at)
            else math.ceil(np.clip(at, 0, total))
            if self._in_frames
            else timeline.frame_at(at)
            for at, default in ((start, 0), (end, total))
        )
        if first == stop > 0 and start < length - 1e-6 and not end <= start:
            first -= 1  # no frame begins in it, as in a pause of a screen recording, so it has the one on screen
        if first >= stop:
            raise MediaError(f"it has no frames from {start} {unit} to {end} {unit}; it is {length:.1f} {unit} long")
        stamps, damaged = timeline.stamps[first:stop], timeline.damaged
        since = timeline.origin if self._in_frames else stamps[0]  # frames cannot be counted past a loss
        until = timeline.stamps[stop] if stop < total else timeline.end
        if len(hit := damaged[(damaged[:, 0] < until) & (damaged[:, 1] >= since)]):
            raise MediaError(
                "it is damaged: packets of its transport stream are lost, which spoils the frames from "
                f"{max(timeline.seconds(hit[0, 0]), 0):.2f} s to {timeline.seconds(hit[0, 1]):.2f} s"
            )
        self._first, self.count, self.times = first, stop - first, (stamps - stamps[0]) * timeline.tick

    def frames(self, indices: Sequence[int], box: Box, enough: Size | None = None) -> Iterator[np.ndarray]:
        if (waiting := _waiting.pop(id(self._index), None)) is not None:
            self._decoder.close()
            self._decoder = waiting
        decoder, picture, self._goes_on = self._decoder, self._index.picture, False
        part = box.scaled(self.size, picture.stored[:: -1 if picture.turns % 2 else 1])
        wanted = decoder.labels([self._first + index for index in indices])
        spare = set(decoder.labels(self._later_frames(everything=len(wanted) == self.count)))
        for at, frame in enumerate(decoder.frames(wanted, spare), 1):
            self._goes_on = bool(self._later) and at == len(wanted)
            yield self._colours.rgb(frame, picture.stored, lambda pixels: part.cut(picture.upright(pixels)))

    def _later_frames(self, *, everything: bool) -> list[int]:
        """A cache that is being filled takes `everything`."""
        found: list[int] = []
        for segment in self._later:
            with contextlib.suppress(MediaError):  # it is for that segment to fail
                (other := copy.copy(self))._cut(*segment)
                picked = range(min(other.count, self.count + 32)) if everything or not self._pick else self._pick(other)
                found += (other._first + index for index in picked)
        return found

    def close(self) -> None:
        if self._goes_on:
            self._goes_on, waiting, self._decoder = False, self._decoder, self._decoder.fresh()
            _waiting.clear()
            _waiting[id(self._index)] = waiting
        self._decoder.close()
