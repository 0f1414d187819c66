"""Each shard's size, version and count, which is all that planning needs. They are found once, and kept.

The file is an index file that holds one Arrow table, with a row for each shard.
"""

import contextlib
import itertools
import os
import platform
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash

from datamodules.cache import index_file
from datamodules.cache.index_file import IndexFile
from datamodules.cache.locks import turn
from datamodules.cache.mapping import mapped
from datamodules.cache.shard_tables import ShardTables
from datamodules.cache.shards import ShardFolder
from datamodules.samples.places import File
from datamodules.samples.shard_reader import COUNTED_BY, Count, ShardReader
from datamodules.storage import parallel
from datamodules.storage.atomic_files import replacing
from datamodules.storage.permissions import Readers, common, narrow, usable
from datamodules.storage.shards import Shard, find_shards
from datamodules.storage.stores import T

VERSION = 1
SAVE_EVERY = 5.0
"""Seconds."""
_CHECKED = 64
"""Where each look at a shard is a request, so many are looked at again. The others are when they arrive."""

_Record = dict[str, Any]


class ShardCounts:
    """Of one source. With `labels`, they include the classes that each shard has."""

    def __init__(self, root: Path, reader: ShardReader, folder: ShardFolder, place: str, *, labels: bool) -> None:
        source, self._root, self._labels = reader.source, root, labels
        about = VERSION, place, [source.get(name) for name in COUNTED_BY], reader.request.suffixes
        self._path = usable(root / "indexes" / f"counts-{xxhash.xxh3_128_hexdigest(ascii(about).encode())}.index")
        self._label_rule = ascii([source.get(name) for name in ("label", "target", "classes")])
        self.tables = ShardTables(reader, folder, self._path.with_suffix(".stale"))

    def of(self, files: list[File]) -> list[tuple[Shard, Count]]:
        with turn(self._path.with_name(f"{platform.node()}-{self._path.stem}.lock")):
            records = self._load()
            known = {file: records[_location(file)] for file in files if self._serves(records, file)}
            if self.tables.stale.exists() or _changed(known, _to_check(list(known))):
                for file in _changed(known, list(known)):
                    del known[file], records[_location(file)]
                self._save(records, files)
                self.tables.stale.unlink(missing_ok=True)
            if new := _found([file for file in dict.fromkeys(files) if file not in known]):
                self._count(new, records, files)
        found = []
        for file in files:
            record = records[_location(file)]
            shard = Shard(*file, record["size"], record["version"])
            count = Count(**{name: record[name] for name in Count.__annotations__})
            self._note_sidecar(shard, count.sidecar, count.sidecar_version)
            found.append((shard, count))
        return found

    def _note_sidecar(self, shard: Shard, name: str | None, version: str | None) -> None:
        if name is not None:
            self.tables.sidecars[shard.location] = shard.files.locate(name), version

    def _serves(self, records: dict[str, _Record], file: File) -> bool:
        record = records.get(_location(file))
        if record is None or record["excluded"] != self._excluded(Shard(*file, 0, "")):
            return False
        return not self._labels or record["label_rule"] == self._label_rule

    def _excluded(self, shard: Shard) -> str:
        paths = self.tables.reader.excluded_in(shard)
        return xxhash.xxh3_64_hexdigest(ascii(sorted(paths)).encode()) if paths else ""

    def _count(self, shards: list[Shard], records: dict[str, _Record], files: list[File]) -> None:
        saved = time.monotonic()

        def count(shard: Shard) -> None:
            found = self.tables.reader.stated_count(shard, labels=self._labels) or self._read(shard)
            rule = None if found.labels is None else self._label_rule
            facts = {
                "size": shard.size,
                "version": shard.version,
                "excluded": self._excluded(shard),
                "label_rule": rule,
            }
            records[shard.location] = {"location": os.fsencode(shard.location)} | facts | found._asdict()

        try:
            title = "Counting the shards' samples, which is done once"
            for _ in parallel.each(count, shards, title, waits=shards[0].files.remote):
                if time.monotonic() - saved > SAVE_EVERY:
                    self._save(records, files)
                    saved = time.monotonic()
        finally:
            self._save(records, files)

    def _read(self, shard: Shard) -> Count:
        self._note_sidecar(shard, *(sidecar := self.tables.reader.sidecar_of(shard)))
        table, total = self.tables.indexed(shard)
        return Count(len(table), total, [table.names[label] for label in table.used_labels()], *sidecar)

    def _load(self) -> dict[str, _Record]:
        with contextlib.suppress(OSError, ValueError):
            rows = IndexFile(mapped(self._path)).read({}).to_pylist()
            with contextlib.suppress(OSError):
                os.utime(self._path)
            return {os.fsdecode(row["location"]): row for row in rows}
        return {}

    def _save(self, records: dict[str, _Record], files: list[File]) -> None:
        readers = Readers(self._root)
        with contextlib.suppress(OSError, ValueError), replacing(self._path) as file:  # it only saves time
            if not narrow(file.name, common(readers.of(*each) for each in _spread(files))):
                raise PermissionError(self._path)
            index_file.write(file, pa.Table.from_pylist(list(records.values())), VERSION)


def _location(file: File) -> str:
    return file[0].locate(file[1])


def _spread(files: list[File]) -> list[File]:
    return files[:: len(files) // _CHECKED + 1]


def _to_check(files: list[File]) -> list[File]:
    """A disk and a bucket's listing tell of all their files at little cost."""
    return [file for file in files if file[0].lists_all] + _spread([file for file in files if not file[0].lists_all])


def _by_folder(look: Callable[[Any, list[str]], T], files: list[File], title: str) -> Iterable[T]:
    """Either many folders are looked at side by side, or the files of each."""
    names = defaultdict(list)
    for folder, name in files:
        names[folder].append(name)
    if len(names) < parallel.THREADS:
        return itertools.starmap(look, names.items())
    return parallel.each(lambda each: look(*each), list(names.items()), title)


def _found(files: list[File]) -> list[Shard]:
    return [shard for shards in _by_folder(find_shards, files, "Finding shards") for shard in shards]


def _changed(known: dict[File, _Record], files: list[File]) -> list[File]:
    """Those of `files` that are no longer as they were counted, or whose sidecar is not."""
    sidecars = {file: (file[0], known[file]["sidecar"]) for file in files if known[file]["sidecar"]}

    def versions(folder: Any, names: list[str]) -> dict[File, str | None]:
        return {(folder, name): state and state[1] for name, state in zip(names, folder.states(names))}

    folders = _by_folder(versions, [*files, *sidecars.values()], "Checking shards")
    now = {file: version for found in folders for file, version in found.items()}
    return [
        file
        for file in files
        if now[file] != known[file]["version"] or now.get(sidecars.get(file)) != known[file]["sidecar_version"]  # type: ignore[arg-type]
    ]
