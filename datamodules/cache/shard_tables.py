"""A shard's table of samples. One process of a node makes it when the shard has arrived, and all others map it."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import xxhash

from datamodules.cache import index_file
from datamodules.cache.index_file import IndexFile
from datamodules.cache.indexes import code_digest
from datamodules.cache.locks import turn
from datamodules.cache.shards import ShardFolder
from datamodules.errors import ChangedError, DataError
from datamodules.samples.shard_reader import ShardReader
from datamodules.samples.table import Samples
from datamodules.storage.atomic_files import replacing
from datamodules.storage.shards import Shard, how_to_exclude


class ShardTables:
    """
    Attributes:
        sidecars: For each shard that has one that counts, its location and version.
        stale: A file that tells the next start not to believe the stored counts unchecked.
    """

    def __init__(self, reader: ShardReader, folder: ShardFolder, stale: Path) -> None:
        self.reader, self.folder, self.stale = reader, folder, stale
        self.sidecars: dict[str, tuple[str, str | None]] = {}
        rules = {name: rule for name, rule in reader.source.items() if name not in ("root", "table")}
        request = replace(reader.request, excluded=frozenset(), storage_options={})
        self._about = code_digest() + repr((rules, request, [str(each.type) for each in reader.glance.cells.values()]))

    def table(self, shard: Shard, count: int) -> Samples:
        with self._doubting():
            if len(table := self.indexed(shard)[0]) != count:
                origin = self.sidecars.get(shard.location, ("its footer or an earlier count",))[0]
                raise ChangedError(
                    f"{shard.location} holds {len(table):,} samples, but the epoch was planned with the {count:,} that "
                    f"{origin} gave. Correct or remove that, and start again. {how_to_exclude(shard)}"
                )
        return table

    def wait(self, shard: Shard) -> None:
        with self._doubting():
            self.folder.wait(shard)

    def indexed(self, shard: Shard) -> tuple[Samples, int]:
        """The table, and the number of samples before `filters`."""
        about = self._about + repr((sorted(self.reader.excluded_in(shard)), self.sidecars.get(shard.location)))
        name, files = xxhash.xxh3_64_hexdigest(os.fsencode(about)), self.folder.files(shard)
        path = self.folder.index_path(shard, name)

        def stored() -> tuple[Samples, int] | None:
            # It is mapped without a copy or a descriptor, as a worker may have hundreds open.
            with contextlib.suppress(OSError, ValueError), pa.memory_map(os.fspath(path)) as file:
                return IndexFile(file.read_buffer()).read({}, files)
            return None

        if found := stored():
            return found
        with self.folder.holding(shard), turn(path.with_name(f"index-{path.name[:2]}.lock")):
            if found := stored():
                return found
            made = self.reader.read(shard, files)
            with contextlib.suppress(OSError, TypeError), replacing(path) as file:  # it only saves time
                index_file.write(file, made, None, files)
        return stored() or made

    @contextlib.contextmanager
    def _doubting(self) -> Iterator[None]:
        try:
            yield
        except DataError:
            with contextlib.suppress(OSError):
                self.stale.touch()
            raise
