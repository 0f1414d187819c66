"""Finds where an MPEG transport stream has lost packets. FFmpeg reports only some of those places."""

import numpy as np

from datamodules.decoding.blocks import Blocks

_SYNC, _PACKET = 0x47, 188
_STRIDES = (188, 192, 204)
"""Camcorders and Blu-ray put a time before each packet, and receivers leave parity bytes after it."""
_STEP = 2**20


class Losses:
    """Each of a stream's packets counts up by one, modulo 16. `places` are the bytes at which that fails."""

    def __init__(self, blocks: Blocks, stream_id: int) -> None:
        self._blocks, self._id = blocks, stream_id
        self._at = self._stride = 0
        self._counter: int | None = None
        self.places: list[int] = []

    def follow(self, stop: int) -> None:
        """Check up to about here. Just behind the demuxer, the bytes are still in memory."""
        while self._at + (_PACKET if stop >= self._blocks.size else _STEP) <= stop:
            data = np.frombuffer(self._blocks.take(self._at, self._at + _STEP), np.uint8)
            self._at += self._check(data) if self._stride and data[0] == _SYNC else self._find_start(data[:4096])

    def _find_start(self, data: np.ndarray) -> int:
        if self._counter is not None:
            self.places.append(self._at - _PACKET)  # the packet before this place was cut short, or has grown
        for start in np.flatnonzero(data == _SYNC).tolist():
            for stride in [self._stride] if self._stride else _STRIDES:
                if (data[start::stride][:5] == _SYNC).all():
                    self._stride = stride
                    return start
        return len(data)

    def _check(self, data: np.ndarray) -> int:
        starts = np.arange(0, len(data) - _PACKET + 1, self._stride)
        starts = starts[np.logical_and.accumulate(data[starts] == _SYNC)]
        high, low, flags, extra, signs = (data[starts + at].astype(int) for at in range(1, 6))
        ours = ((high & 31) << 8 | low == self._id) & (flags & 16 > 0)
        if ours.any():
            counters = flags[ours] & 15
            steps = np.diff(counters, prepend=counters[0] - 1 if self._counter is None else self._counter) % 16
            announced = (flags & 32 > 0) & (extra > 0) & (signs & 128 > 0)
            broken = (steps != 1) & ~announced[ours]
            marked = high[ours] & 128 > 0  # by a receiver that could not repair it
            self.places += [
                *(self._at + starts[ours][broken]).tolist(),
                *(self._at + starts[ours][marked] + 5).tolist(),
            ]
            self._counter = int(counters[-1])
        return len(starts) * self._stride
