"""A shard's store, with the node's copy in the shard's place. Archives and Parquet files are read through it."""

import contextlib
import time
from collections.abc import Callable, Collection
from typing import IO, TYPE_CHECKING

from datamodules.cache import cells
from datamodules.errors import ChangedError, MediaError
from datamodules.storage.shards import Shard, changed
from datamodules.storage.stores import Listing, Sleep, T, check_file_size
from datamodules.tables.parquet import Unpacking

if TYPE_CHECKING:
    from datamodules.cache.shards import ShardFolder


class ShardFiles(Unpacking):
    """It keeps no file open, and fetches the shard if the folder lacks it. Any other file comes from `source`."""

    def __init__(self, folder: "ShardFolder", shard: Shard) -> None:
        self.root, self.source, self._folder, self._shard = shard.files.root, shard.files, folder, shard
        self._copy = ""
        """The path at which the folder last had it."""

    def _is_copied(self, key: str) -> bool:
        return key == self._shard.name and self._folder.copies(self._shard)

    def open(self, key: str, ahead: int = 2**20) -> IO[bytes]:
        return self._folder.open(self._shard) if self._is_copied(key) else self.source.open(key, ahead)

    def read(self, key: str) -> bytes:
        if key != self._shard.name:
            return self.source.read(key)
        check_file_size(self._shard.size)
        return self.read_unchanged(key, 0, self._shard.size, self._shard.version)

    def read_range(self, key: str, start: int, stop: int) -> bytes:
        if not self._is_copied(key):
            return self.source.read_range(key, start, stop)
        # Asking the folder would cost several times as much as reading a caption.
        with contextlib.suppress(OSError), open(self._copy, "rb", buffering=0) as file:
            file.seek(start)
            if len(data := file.read(max(stop - start, 0))) == stop - start:
                return data
        with self._folder.open(self._shard) as file:
            self._copy = file.name
            file.seek(start)
            return file.read(max(stop - start, 0))

    def read_unchanged(self, key: str, start: int, stop: int, version: str) -> bytes:
        if not self._is_copied(key):
            with contextlib.suppress(ChangedError):
                return self.source.read_unchanged(key, start, stop, version)
        elif version == self._shard.version:
            return self.read_range(key, start, stop)
        raise self.changed(key)

    def read_cell(self, key: str, column: str, row: int) -> bytes | None:
        with self._folder.open_cells(self._shard) as file:
            return cells.read_cell(file, column, row)

    def version(self, key: str) -> str:
        """A copy stays as it is, whatever becomes of its source."""
        if key != self._shard.name:
            return self.source.version(key)
        with contextlib.suppress(MediaError):
            if self._is_copied(key) or self.source.version(key) == self._shard.version:
                return self._shard.version
        raise self.changed(key)

    def changed(self, key: str, cause: object = None) -> ChangedError:
        return changed(self._shard) if key == self._shard.name else super().changed(key, cause)

    def guarded(self, key: str, action: Callable[[], T], sleep: Sleep = time.sleep) -> T:
        return action() if self._is_copied(key) else self.source.guarded(key, action, sleep)

    def kind(self, key: str) -> str | None:
        return "file" if key == self._shard.name else self.source.kind(key)

    def offers(self, key: str) -> bool:
        return key == self._shard.name or self.source.offers(key)

    def entries(self, folder: str) -> list[str]:
        return self.source.entries(folder)

    def folders(self, only: Collection[str] | None = None) -> Listing:
        return self.source.folders(only)

    def holder(self, key: str) -> str | None:
        return self.source.holder(key)

    @property
    def is_anonymous(self) -> bool:
        return self.source.is_anonymous
