"""A thousand shards that are read alike are one source, so that a manifest holds rules and not rows."""

import contextlib
import itertools
import os
import posixpath
from typing import Any

from braceexpand import braceexpand

from datamodules.errors import DataModulesError
from datamodules.samples.manifest import Manifest
from datamodules.samples.places import is_shard
from datamodules.samples.reader import Reader
from datamodules.samples.schema import Source
from datamodules.storage.addresses import is_web
from datamodules.storage.opening import open_files

_MANY = 1000


def shortened(manifest: Manifest, reader: Reader) -> Manifest:
    splits = {
        split: _joined(_joined(sources, "table", reader), "root", reader)
        for split, sources in manifest.rules["splits"].items()
    }
    return Manifest.of(manifest.rules | {"splits": splits}, manifest.objects)


def _joined(sources: list[Source], key: str, reader: Reader) -> list[Source]:
    """Neighbours that differ only in `key`."""

    def rest(source: Source) -> object:
        return source | {key: None} if isinstance(source.get(key), str) and "object" not in source else object()

    joined = []
    for _, group in itertools.groupby(sources, rest):
        first, *others = group
        places: Any = [each[key] for each in (first, *others)] if others else first.get(key)
        is_long = others or (reader.request.sharded and isinstance(places, list) and all(map(is_shard, places)))
        joined.append(first | {key: _as_pattern(places, reader)} if is_long else first)
    return joined


def _as_pattern(places: list[str], reader: Reader) -> str | list[str]:
    """A pattern that fits just these files, in this order, or else the list."""
    folder, names = posixpath.dirname(places[0]), [posixpath.basename(place) for place in places]
    start = os.path.commonprefix(names).rstrip("0123456789")  # noqa: RUF071
    end = os.path.commonprefix([name[len(start) :][::-1] for name in names])[::-1].lstrip("0123456789")  # noqa: RUF071
    if len(places) <= 2 or set("*{") & set("".join(places)):
        return places
    # A range needs no listing, which a web server may not give, and which takes long where there are many shards.
    first, last = (name[len(start) : len(name) - len(end)] for name in (names[0], names[-1]))
    if reader.request.sharded and first.isdecimal() and last.isdecimal() and int(last) - int(first) < len(places):
        with_range = is_web(folder) or len(places) > _MANY
        if with_range and list(braceexpand(pattern := f"{folder}/{start}{{{first}..{last}}}{end}")) == places:
            return pattern
    if not is_web(folder):
        with contextlib.suppress(DataModulesError):
            files = open_files(folder, reader.places.options)
            if (
                list(map(files.locate, keys := files.glob(f"{start}*{end}"))) == places
                and files.kind(keys[0]) == "file"
            ):
                return files.locate(f"{start}*{end}")
    return places
