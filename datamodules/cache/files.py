"""Files that many threads and processes read at once, and files that appear whole."""

import contextlib
import functools
import io
import os
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import platformdirs
from filelock import FileLock, Timeout

from datamodules.cache.permissions import copy_permissions
from datamodules.decoding.watchdog import progress

_UNUSED_SECONDS = 30 * 86_400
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


@contextlib.contextmanager
def replacing(path: Path, mode: str = "wb", **options: Any) -> Iterator[IO[Any]]:
    """A file that takes the place of `path` only once it is complete, and has its permissions from the start."""
    unfinished = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    path.parent.mkdir(parents=True, exist_ok=True)
    replaces = path.is_file()
    opener = functools.partial(os.open, mode=0o600 if replaces else 0o666)
    try:
        with open(unfinished, mode, opener=opener, **options) as file:
            if replaces:
                copy_permissions(path, unfinished)
            yield file
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


@contextlib.contextmanager
def turn(path: Path) -> Iterator[bool]:
    """True for the process that came first. The others wait for it, and then go on side by side."""
    with contextlib.ExitStack() as held:
        first, lock = True, FileLock(path)
        with contextlib.suppress(OSError, NotImplementedError):  # a folder that cannot be written, or locked
            try:
                held.enter_context(lock.acquire(timeout=0))
            except Timeout:
                first = False
            while not first:
                progress()  # the one that has the lock watches for a stall
                with contextlib.suppress(Timeout), lock.acquire(timeout=0.2):
                    break
        yield first


def remove_unused(folder: Path) -> None:
    for path in [*folder.glob("*.index"), *folder.glob(".*.index.*")]:
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > _UNUSED_SECONDS:
                path.unlink()
