"""From a glance at a few shards to all of them, counted."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import xxhash

from datamodules.cache.shard_counts import ShardCounts
from datamodules.cache.shards import ShardFolder
from datamodules.discovery.glances import Listed
from datamodules.errors import DataNotFoundError, redact
from datamodules.samples.request import Request
from datamodules.samples.shard_reader import ShardReader
from datamodules.samples.sharded import Part, Shards
from datamodules.samples.table import Note, Samples, Splits
from datamodules.storage.addresses import absolute, is_url

_KEPT_ROWS = 100


def folder_name(places: Iterable[str]) -> str:
    """What the folders of these files, folders and patterns have in common."""
    whole = (redact(place) if is_url(place) else absolute(place) for place in places)
    folders = [re.sub(r"(?is)/[^/]*([*{].*|\.(tar|parquet))$|/$", "", place).split("/") for place in whole]
    return "/".join(os.path.commonprefix(folders))  # noqa: RUF071 (it compares lists of names here)


def with_few_rows(splits: Splits, listed: list[Listed], request: Request) -> Splits:
    """A glance needs few rows, unless masks are to show the classes. It keeps the names of the classes that all had."""

    def few(table: Samples) -> Samples:
        return table if request.linked else table.take(np.arange(0, len(table), len(table) // _KEPT_ROWS + 1))

    glances = {(each.split, each.name) for each in listed}
    return {
        split: {n: few(t) if (split, n) in glances else t for n, t in sets.items()} for split, sets in splits.items()
    }


def with_shards(splits: Splits, listed: list[Listed], request: Request, cache: Path, folder: ShardFolder) -> Splits:
    sets = defaultdict(list)
    for each in listed:
        sets[each.split, each.name].append(each)
    found = {split: dict(own) for split, own in splits.items()}
    for (split, name), own in sets.items():
        found[split][name] = _counted(splits[split][name], own, request, cache, folder, trains="train" in splits)
    return found


def _counted(
    glance: Samples, listed: list[Listed], request: Request, cache: Path, folder: ShardFolder, *, trains: bool
) -> Samples:
    split, name = listed[0].split, listed[0].name
    chosen = request.filters.of_set(split, name, {column for each in listed for column in each.columns}, trains=trains)
    # The classes have to be known before the first batch, from the user, from a schema or else from every shard.
    labels = bool(glance.names) and glance.naming != "given" and not request.classes
    parts, names, total = [], set[str](), 0
    for each in listed:
        source = each.source | ({"filters": chosen} if chosen else {})
        reader = ShardReader(source, replace(request, layouts={}), glance)
        counts = ShardCounts(cache, reader, folder, each.files[0][0].root, labels=labels)
        for shard, count in counts.of([file for file in each.files if not request.excludes(*file)]):
            parts += [Part(count.samples, shard, counts.tables)] * bool(count.samples)
            names.update(count.labels or ())
            total += count.total
    kept = sum(part.length for part in parts)
    if request.filters:
        glance = glance.noting(Note("filters", *request.filters.report(split, name, (kept, total) if chosen else None)))
    if not kept:
        raise DataNotFoundError(f"The shards of data[{name!r}] hold no samples, or `exclude` names them all.")
    mark = xxhash.xxh3_64_hexdigest(ascii((glance.digest(), chosen)).encode())
    if labels:
        position = {label: at for at, label in enumerate(sorted(names))}
        glance = glance.relabelled(list(position), [position.get(label, -1) for label in glance.names])
    told = Note("read", f"{len(parts):,} shards for {name}, by the rules that the first and last of them showed")
    return replace(glance.noting(told), shards=Shards(parts, glance, mark))
