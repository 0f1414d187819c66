"""What is in one shard: its samples, or where something else tells it, only how many there are."""

import contextlib
import functools
import json
import posixpath
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from datamodules.errors import AccessError, DataError, DataNotFoundError, MediaError, some
from datamodules.samples import rules
from datamodules.samples.places import is_shard
from datamodules.samples.reader import Reader
from datamodules.samples.request import Request
from datamodules.samples.schema import Source, as_list, from_plain
from datamodules.samples.splits import read_source
from datamodules.samples.table import Samples, from_names
from datamodules.samples.targets import Cells, Target, read_labels
from datamodules.storage.addresses import is_url
from datamodules.storage.archives import Archive
from datamodules.storage.shards import Shard, how_to_exclude
from datamodules.storage.stores import FileSystem
from datamodules.tables.cells import as_text, whole, with_one_type
from datamodules.tables.table import numbered

DOWNLOADED = {"column": "status", "is": ["success"]}
"""The rows of img2dataset's tables that have an image."""
COUNTED_BY = "files", "ignore", "frames", "rows", "path", "repeats", "filters"
"""The rules that say which of a shard's files or rows are samples."""


class Count(NamedTuple):
    """
    Attributes:
        total: The samples before `filters`.
        labels: The classes that the shard has, if they were looked at.
        sidecar: The file that gave the count, if another than the shard.
    """

    samples: int
    total: int
    labels: list[str] | None = None
    sidecar: str | None = None
    sidecar_version: str | None = None


@dataclass(frozen=True, eq=False)
class ShardReader:
    """`source` is the manifest's for any one of the shards, and `glance` has rows that were read by it."""

    source: Source
    request: Request
    glance: Samples

    @functools.cached_property
    def _exclusions(self) -> dict[str, frozenset[str]]:
        """The excluded members by their shard. Those under "" are given without one, and so may be in any."""
        found = defaultdict(set)
        for path in self.request.excluded:
            if pack := _holder(path):
                found[pack].add(path)
            elif not (is_url(path) or posixpath.isabs(path) or is_shard(path) or posixpath.lexists(path)):
                found[""].add(path)
        return {pack: frozenset(paths) for pack, paths in found.items()}

    def excluded_in(self, shard: Shard) -> frozenset[str]:
        if not self._exclusions:
            return frozenset()
        return self._exclusions.get("", frozenset()) | self._exclusions.get(shard.location, frozenset())

    def read(self, shard: Shard, files: FileSystem) -> tuple[Samples, int]:
        """Its samples from `files`, the node's copy, and how many it has before `filters`."""
        reader = Reader(replace(self.request, excluded=self.excluded_in(shard)))
        try:
            if "table" in self.source:
                reader.places.keep(shard.files)
                source = self.source | {"root": files.root, "table": reader.places.keep_file(files, shard.name)}
            else:
                source = self.source | {"root": reader.places.keep(Archive(files, shard.name)).root}
            try:
                total = len(reader.rows(source).files)
            except DataNotFoundError:  # as when all its downloads failed
                total = 0
            return self._like_glance(read_source(source, reader)) if total else from_names(files, [], None), total
        except DataError as error:
            raise error if "exclude=" in str(error) else type(error)(f"{error} {how_to_exclude(shard)}") from None

    def _like_glance(self, table: Samples) -> Samples:
        glance, where = self.glance, table.stores[0].root
        has, wanted = ({*each.columns, *each.cells, *each.linked} for each in (table, glance))
        if len(table) and (lacking := sorted(wanted - has - {"store"})):
            raise DataError(f"{where} has no {some(lacking)}, as the other shards have. Write it again.")
        if "members" in self.source and glance.has_target.all() and not table.has_target.all():
            bare = [table.key(row) for row in np.flatnonzero(~table.has_target).tolist()]
            raise DataError(f"{where} has no label for {some(bare)}. Add them, or `exclude` those.")
        cells = {name: with_one_type([glance.cells[name], table.cells[name]])[1] for name in has & glance.cells.keys()}
        return replace(table, cells=cells, notes=())

    def sidecar_of(self, shard: Shard) -> tuple[str | None, str | None]:
        """The name and version of the one whose columns the samples take, if any."""
        name = f"{posixpath.splitext(shard.name)[0]}.{self.source.get('sidecar')}"
        with contextlib.suppress(MediaError):  # reading the shard reports one that is missing
            return (name, shard.files.version(name)) if "sidecar" in self.source else (None, None)
        return None, None

    def stated_count(self, shard: Shard, *, labels: bool) -> Count | None:
        """From a Parquet file's footer and small columns, or from img2dataset's sidecars. None if those cannot tell."""
        source, is_table = self.source, "table" in self.source
        plain = source.get("rows", DOWNLOADED) == DOWNLOADED and source.get("files", "**") == "**"
        if not plain or source.keys() & {"ignore", "frames", "repeats"} or self.excluded_in(shard):
            return None
        stem = posixpath.splitext(shard.name)[0]
        if not labels and source.keys().isdisjoint({"filters", "sidecar"}) and (not is_table or "rows" in source):
            with contextlib.suppress(*_ABSENT, KeyError, TypeError):
                count = json.loads(shard.files.read(name := f"{stem}_stats.json"))["successes"]
                if type(count) is int and count >= 0:
                    return Count(count, count, None, name, shard.files.version_as_read(name))
        with contextlib.suppress(*_ABSENT, pa.ArrowException, OSError):
            if is_table and not shard.files.has_ranges(shard.name):
                return None
            if is_table:
                with shard.open() as file:  # only the footer, and the columns that are asked for
                    return self._by_rows(pyarrow.parquet.ParquetFile(file), shard.location, labels=labels)
            parquet = pyarrow.parquet.ParquetFile(pa.BufferReader(shard.files.read(name := f"{stem}.parquet")))
            if "key" in parquet.schema_arrow.names:
                count = self._by_rows(parquet, shard.files.locate(name), labels=labels)
                return count and count._replace(sidecar=name, sidecar_version=shard.files.version_as_read(name))
        return None

    def _by_rows(self, parquet: Any, where: str, *, labels: bool) -> Count | None:
        source, names = self.source, parquet.schema_arrow.names
        label = as_list(source.get("label")) if labels else []
        status = ["status"] * ("rows" in source if "table" in source else "status" in names)
        wanted = [*label, *status, *(source["filters"].columns if "filters" in source else ())]
        if (labels and not label) or not all(isinstance(name, str) and name in names for name in wanted):
            return None
        if not wanted:
            return Count(parquet.metadata.num_rows, parquet.metadata.num_rows)
        read = parquet.read(list(dict.fromkeys(wanted)), use_threads=False)
        table = numbered(where, {name: whole(read[name]) for name in read.column_names})
        table = rules.take(table, rules.chosen(DOWNLOADED, table)) if status else table
        kept = rules.take(table, source["filters"].mask(table.columns, where)) if "filters" in source else table
        if not labels or not len(kept):
            return Count(len(kept), len(table), [] if labels else None)
        cells = Cells(
            where, {name: as_text(kept.columns[name]) for name in label}, lambda at: f"row {kept.numbers[at]}"
        )
        found = read_labels(cells, from_plain(Target, source.get("target")))
        return Count(len(kept), len(table), [found.names[at] for at in np.unique(found.codes[found.codes >= 0])])


_ABSENT = MediaError, AccessError, json.JSONDecodeError, UnicodeDecodeError
"""A bucket may refuse what it lacks, and a web server may answer with its home page."""


def _holder(path: str) -> str | None:
    while path := path.rpartition("/")[0]:
        if is_shard(path):
            return path
    return None
