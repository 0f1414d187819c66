"""A thousand shards that are read alike are one source, so that a manifest holds rules and not rows."""

import contextlib
import itertools
import os
import posixpath

from datamodules.errors import DataModulesError
from datamodules.samples.manifest import Manifest
from datamodules.samples.reader import Reader
from datamodules.samples.schema import Source
from datamodules.storage.addresses import is_web
from datamodules.storage.opening import open_files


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
        joined.append(first | {key: _as_pattern([each[key] for each in (first, *others)], reader)} if others else first)
    return joined


def _as_pattern(places: list[str], reader: Reader) -> str | list[str]:
    """A pattern that fits just these files, in this order, or else the list."""
    folder, names = posixpath.dirname(places[0]), [posixpath.basename(place) for place in places]
    start = os.path.commonprefix(names).rstrip("0123456789")  # noqa: RUF071
    end = os.path.commonprefix([name[len(start) :][::-1] for name in names])[::-1].lstrip("0123456789")  # noqa: RUF071
    if len(places) > 2 and not is_web(folder) and not set("*{") & set("".join(places)):
        with contextlib.suppress(DataModulesError):
            files = open_files(folder, reader.places.options)
            if (
                list(map(files.locate, keys := files.glob(f"{start}*{end}"))) == places
                and files.kind(keys[0]) == "file"
            ):
                return files.locate(f"{start}*{end}")
    return places
