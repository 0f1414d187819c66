"""A file in any store, as FFmpeg reads it: in small pieces, which are served from few and larger requests."""

import os

from datamodules.decoding.watchdog import progress
from datamodules.errors import MediaError
from datamodules.storage.stores import Extent

SMALL_BYTES = 2**21
"""A file up to this size is read whole."""
_LARGEST_REQUEST = 2**23
_HELD_BYTES = 2**25


def in_memory(data: bytes) -> Extent:
    return Extent(len(data), "", lambda start, stop: data[start:stop])


class Blocks:
    """It holds no open file, so it may be left open, or be inherited by a fork."""

    def __init__(self, extent: Extent) -> None:
        assert extent.read is not None
        self.size, self.remote, self._fetch = extent.size, extent.remote, extent.read
        self.goal = 0
        """About how far FFmpeg is going to read, if that is known."""
        # A run of reads is taken to go on. Where a request costs little, it is not worth bytes that may be wasted.
        self._least, self._share = (2**18, 2) if extent.remote else (2**15, 8)
        self._least = self.size if self.size <= SMALL_BYTES else self._least
        self._held: dict[int, bytes] = {}
        self._at = self._run_start = self._run_stop = 0
        self._fault: BaseException | None = None

    def take(self, start: int, stop: int, until: int = 0) -> bytes:
        """A range, cut at the file's end. `until` is how far reading is known to go on."""
        parts, stop = [], min(stop, self.size)
        while start < stop:
            held = (at for at, block in reversed(self._held.items()) if at <= start < at + len(block))
            if (at := next(held, None)) is None:
                self._load(at := start, stop, until)
            parts.append(self._held[at][start - at : stop - at])
            start += len(parts[-1])
        return b"".join(parts)

    def _load(self, start: int, stop: int, until: int) -> None:
        if not 0 <= start - self._run_stop < self._least:
            self._run_start = start
        ahead = until - start if until >= stop else max(self._least, (start - self._run_start) // self._share)
        stop = max(stop, start + min(ahead, _LARGEST_REQUEST))
        self._run_stop = min(stop, self.size, *(at for at in self._held if at > start))
        if not (block := self._fetch(start, self._run_stop)):
            raise MediaError("the video is truncated")
        while self._held and sum(map(len, self._held.values())) + len(block) > _HELD_BYTES:
            del self._held[next(iter(self._held))]
        self._held[start] = block
        progress()

    def read(self, size: int) -> bytes:
        """FFmpeg would take a fault for the file's end, or for damage. So it is kept for `check`."""
        until = self.goal if self._least < self.goal - self._at <= _LARGEST_REQUEST else 0
        try:
            data = b"" if self._fault else self.take(self._at, self._at + size, until)
        except BaseException as fault:
            self._fault, data = fault, b""
        self._at += len(data)
        return data

    def check(self) -> None:
        if self._fault is not None:
            raise self._fault

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(offset + (0, self._at, self.size)[whence], 0)
        return self._at

    def tell(self) -> int:
        return self._at
