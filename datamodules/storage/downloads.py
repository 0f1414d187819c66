"""Copies of archives whose server gives only whole files."""

import functools
import mmap
import os
import tempfile
import threading
from collections.abc import Callable, Hashable, Mapping
from typing import IO, Any, NamedTuple

from datamodules.errors import StorageError
from datamodules.out_of_resources import check_machine


class Copy(NamedTuple):
    file: IO[bytes]
    start: int
    stop: int
    facts: Mapping[str, Any]

    def read(self, start: int, stop: int) -> bytes:
        if self.start == self.stop:
            return b""
        # A mapping has no position, which threads and forked workers would share.
        with mmap.mmap(self.file.fileno(), self.stop, access=mmap.ACCESS_READ) as mapped:
            return mapped[self.start + start : self.start + stop]


copies: dict[Hashable, Copy] = {}
"""Forked workers inherit them."""


@functools.cache
def _spool(process: int) -> tuple[IO[bytes], Any]:
    """One file for all copies, so that many shards take one descriptor. Without a name, it cannot be left over."""
    return tempfile.TemporaryFile(), threading.Lock()


def make_copy(name: Hashable, download: Callable[[Callable[[bytes], None]], Mapping[str, Any]]) -> Copy:
    """`download` hands the file to its argument piece by piece, and gives its facts."""
    file, lock = _spool(os.getpid())

    def write(data: bytes) -> None:
        try:
            file.write(data)
            file.flush()
        except OSError as error:
            check_machine(error)
            raise StorageError(
                f"The server has no range requests, and a copy of its file cannot be written in "
                f"{tempfile.gettempdir()} ({error.strerror}). Set TMPDIR to a larger disk, or download the file."
            ) from None

    with lock:
        if name not in copies:
            start = file.tell()
            try:
                facts = download(write)
            except BaseException:
                file.seek(start)
                raise
            copies[name] = Copy(file, start, file.tell(), facts)
    return copies[name]
