"""Files that many threads and processes read at once."""

import io
import os
import threading
from pathlib import Path
from typing import NamedTuple

import platformdirs

_seeking = threading.Lock()


def cache_root(cache_dir: str | os.PathLike | None) -> Path:
    return (Path(cache_dir).expanduser() if cache_dir else platformdirs.user_cache_path("datamodules")).absolute()


class SharedFile(io.FileIO):
    """Read without a position, so it may stay open across threads and forks. It closes with its last reference."""

    def read_at(self, start: int, size: int) -> bytes:
        if hasattr(os, "pread"):
            return os.pread(self.fileno(), size, start)
        with _seeking:  # Windows
            self.seek(start)
            return self.read(size)

    def __del__(self) -> None:
        self.close()


class Record(NamedTuple):
    """A stretch of a file."""

    file: SharedFile
    start: int
    size: int

    def read(self, start: int, stop: int) -> bytes:
        """It may give less, if the file was cut short."""
        return self.file.read_at(self.start + start, stop - start) if 0 <= start <= stop <= self.size else b""
