"""A shard, as it is known before it is read, and how its bytes travel."""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, NamedTuple

from datamodules.errors import ChangedError, DataError, DataModulesError, DataNotFoundError, MediaError, StorageError
from datamodules.storage.index_validity import file_system
from datamodules.storage.stores import Extent, FileSystem

_NETWORK = "nfs cifs smb lustre gpfs beegfs ceph wekafs panfs afs glusterfs fuse. 9p virtiofs vboxsf".split()  # noqa: SIM905
"""How their types begin."""


class Shard(NamedTuple):
    files: FileSystem
    name: str
    size: int
    version: str

    @property
    def location(self) -> str:
        return self.files.locate(self.name)

    def open(self) -> IO[bytes]:
        """Where it lies, for a few small reads. Each is a request."""
        read = functools.partial(self.files.read_unchanged, self.name, version=self.version)
        return Extent(self.size, self.version, read).open(1)


def find_shards(files: FileSystem, names: Iterable[str]) -> list[Shard]:
    shards, names = [], list(names)
    for name, state in zip(names, files.states(names)):
        if state is None:
            raise DataNotFoundError(
                f"The shard {files.locate(name)} is missing or cannot be opened. Restore it, or leave it out with "
                f"exclude=[{files.locate(name)!r}]."
            )
        shards.append(Shard(files, name, *state))
    return shards


def how_to_exclude(shard: Shard) -> str:
    return f"To go on without this shard, set exclude=[{shard.location!r}]."


def slowness(path: str | Path) -> int:
    """Of reads in random order: 2 over a network, 1 from a spinning disk, and otherwise 0."""
    device = next(os.stat(each).st_dev for each in (Path(path), *Path(path).parents) if os.path.exists(each))
    if f"{file_system(device)}.".startswith(tuple(_NETWORK)):
        return 2
    if sys.platform == "linux":
        block = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}").resolve()
        for disk in block, block.parent:  # the latter for a partition
            with contextlib.suppress(OSError):  # a virtual disk says that it spins, whatever it is
                return int((disk / "queue/rotational").read_text()) if "virtio" not in str(disk) else 0
    return 0


def transfer(shard: Shard, write: Callable[[int, bytes], None], pulse: Callable[[], None]) -> None:
    """Give `write` each piece of the shard with its offset. Any that arrives again is the same as before.

    `pulse` is called often, and ends the transfer by raising one of our errors.
    """
    receiver = _Receiver(shard, write, pulse)
    try:
        while receiver.reached < shard.size:  # only tries that bring nothing new count as failures
            shard.files.guarded(shard.name, receiver.attempt, receiver.sleep)
        if not (receiver.is_told and shard.files.replaces_whole):
            receiver.check()  # a server sends on from a file that is being written over
    except MediaError as error:
        raise DataError(f"Cannot read the shard {shard.location}: {error}. {how_to_exclude(shard)}") from None
    except StorageError as error:
        if type(error) is StorageError and receiver.fault is not error:
            raise StorageError(f"{error} {how_to_exclude(shard)}") from None
        raise


class _Receiver:
    def __init__(self, shard: Shard, write: Callable[[int, bytes], None], pulse: Callable[[], None]) -> None:
        self._shard, self._write, self.pulse = shard, write, pulse
        self._at = self.reached = 0
        self.is_told = True
        """Whether each reply has stated its version."""
        self.fault: StorageError | None = None
        """One of the receiving end, for which the shard is not to blame."""

    def attempt(self) -> None:
        shard, before = self._shard, self.reached
        try:
            shard.files.send(shard.name, before, shard.size, self)
        except DataModulesError:
            raise
        except Exception:
            if self.reached == before:
                raise
        if self.reached == before:
            self.check()
            raise ConnectionError(f"{before:,} of {shard.size:,} bytes arrived")

    def sleep(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            self.pulse()
            time.sleep(min(left, 0.05))

    def check(self) -> None:
        shard = self._shard
        if shard.files.version(shard.name) != shard.version:
            raise changed(shard)

    def begin(self, start: int, version: str | None) -> None:
        if version not in (None, self._shard.version):
            raise changed(self._shard)
        if start > self.reached:
            raise ConnectionError("the server sent another range than was asked for")
        self._at, self.is_told = start, self.is_told and version is not None

    def write(self, piece: bytes) -> None:
        self.pulse()
        if self._at + len(piece) > self._shard.size:
            raise changed(self._shard)
        try:
            self._write(self._at, piece)
        except StorageError as error:
            self.fault = error
            raise
        self._at += len(piece)
        self.reached = max(self.reached, self._at)


def changed(shard: Shard) -> ChangedError:
    return ChangedError(f"{shard.files.changed(shard.name)} {how_to_exclude(shard)}")
