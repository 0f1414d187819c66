"""One shard as a store, so that archives and Parquet files are read from the node's copy as from any other file."""

import time
from collections.abc import Callable, Collection
from typing import IO, TYPE_CHECKING

from datamodules.cache import cells
from datamodules.errors import ChangedError, MediaError
from datamodules.storage.shards import Shard, changed
from datamodules.storage.stores import Listing, Sleep, T, by_folder, check_file_size
from datamodules.tables.parquet import Unpacking

if TYPE_CHECKING:
    from datamodules.cache.shards import ShardFolder


class ShardFiles(Unpacking):
    """Its one key is the shard's name. It keeps no file open, and fetches the shard if the folder lacks it."""

    def __init__(self, folder: "ShardFolder", shard: Shard) -> None:
        self.root, self._folder, self._shard = shard.files.root, folder, shard

    def open(self, key: str, ahead: int = 0) -> IO[bytes]:
        (file := self._folder.open(self._shard)).seek(0)
        return file

    def read(self, key: str) -> bytes:
        check_file_size(self._shard.size)
        return self.read_range(key, 0, self._shard.size)

    def read_range(self, key: str, start: int, stop: int) -> bytes:
        return self.read_unchanged(key, start, min(stop, self._shard.size), self._shard.version)

    def read_unchanged(self, key: str, start: int, stop: int, version: str) -> bytes:
        if version != self._shard.version:
            raise self.changed(key)
        if not self._folder.copies(self._shard):
            try:
                return self._shard.files.read_unchanged(key, start, stop, version)
            except ChangedError:
                raise self.changed(key) from None
        with self._folder.open(self._shard) as file:
            file.seek(start)
            return file.read(max(stop - start, 0))

    def read_cell(self, key: str, column: str, row: int) -> bytes | None:
        with self._folder.open_cells(self._shard) as file:
            return cells.read_cell(file, column, row)

    def version(self, key: str) -> str:
        """A copy stays as it is, whatever becomes of its source."""
        try:
            if self._folder.copies(self._shard) or self._shard.files.version(key) == self._shard.version:
                return self._shard.version
        except MediaError:
            pass
        raise self.changed(key)

    def changed(self, key: str, cause: object = None) -> ChangedError:
        return changed(self._shard)

    def guarded(self, key: str, action: Callable[[], T], sleep: Sleep = time.sleep) -> T:
        return action() if self._folder.copies(self._shard) else self._shard.files.guarded(key, action, sleep)

    def kind(self, key: str) -> str | None:
        return "file" if key == self._shard.name else None

    def entries(self, folder: str) -> list[str]:
        return self._shard.files.entries(folder)

    def folders(self, only: Collection[str] | None = None) -> Listing:
        return by_folder([self._shard.name])

    def holder(self, key: str) -> str | None:
        return self._shard.files.holder(key)

    @property
    def is_anonymous(self) -> bool:
        return self._shard.files.is_anonymous
