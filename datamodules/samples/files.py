"""From a column of paths to files, wherever they are: in a folder, an archive or a table, or behind a URL."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError, DataNotFoundError, some
from datamodules.samples import rules
from datamodules.samples.matching import Finder, as_keys
from datamodules.samples.request import Request
from datamodules.samples.schema import Source
from datamodules.samples.table import Note, Samples, concatenate, from_names, no_labels
from datamodules.samples.urls import has_urls, remote_files, unsigned
from datamodules.storage.addresses import MAX_PATH, check_length, is_url, with_slashes
from datamodules.storage.opening import open_files
from datamodules.storage.stores import Store
from datamodules.tables.cells import as_text, filled, is_list, is_text
from datamodules.tables.parquet import read_parquet
from datamodules.tables.table import Table

_PACKED = r"(?is)^(?P<pack>.+?\.(?:zip|tar|parquet/[^/]+))/(?P<key>.+)$"


def check_lengths(table: Table, names: list[str], what: str, limit: int = MAX_PATH) -> None:
    for name in names:
        kind = table.columns[name].type if name in table.columns else pa.null()
        if len(table) and (is_text(kind) or is_list(kind)):
            sizes = np.asarray(pc.binary_length(table.text(name)))
            if sizes.max() > limit:
                raise table.fault(
                    sizes.argmax().item(),
                    f"the {what} in the column {name!r} has {sizes.max():,} bytes, past the limit of {limit:,}. "
                    "Correct it, or name another column in `columns`",
                )


def listed_files(paths: Any, name: str, table: Table, source: Source, finder: Finder) -> Samples:
    """`paths` came from the column `name`."""
    paths = as_text(paths)
    if not (named := filled(paths)).all():
        raise table.fault(named.argmin().item(), f"the column {name!r} is empty. Fill it or remove the row")
    if name in table.stores:
        if finder.request.video:
            raise DataError(f"{table.where} has files inside it, which works for images only. Save them as files.")
        return _in(table.stores[name], paths)
    store, under = finder.places.store(source["root"]), source.get("under", "")

    def plain(paths: Any, table: Table) -> Samples:
        if has_urls(paths):
            if source.get("urls") != "copies":
                return remote_files(paths, table, finder)
            paths = unsigned(paths, table.where)
        return finder.match(Samples((store,), as_keys(paths, under), no_labels(len(paths))), table, source)

    marks = [pc.match_substring(paths[:: len(paths) // 1000 + 1], f".{end}/") for end in ("zip", "tar", "parquet")]
    if not any(found.true_count for found in marks):
        return plain(paths, table)
    return _members(
        paths, table, lambda pack: pack if is_url(pack) else store.locate(os.path.join(under, pack)), finder, plain
    )


def listed_once(paths: Any, name: str, table: Table, source: Source, finder: Finder) -> Samples:
    """`listed_files`, for a table that may have many rows for a file."""
    codes = as_text(paths).dictionary_encode().indices.to_numpy()
    firsts = np.unique(codes, return_index=True)[1]
    named = replace(table, columns={}, numbers=table.numbers[firsts])
    return listed_files(paths.take(firsts), name, named, source, finder).take(codes)


def _in(store: Store, keys: Any) -> Samples:
    return Samples((store,), pa.chunked_array([keys.cast(pa.large_binary())]), no_labels(len(keys)))


def _members(paths: Any, table: Table, locate: Callable[[str], str], finder: Finder, plain: Any) -> Samples:
    """A path may lead into an archive, or into a Parquet file's column of images."""
    packs, keys = pc.extract_regex(paths, _PACKED).flatten()
    codes, names = rules.as_names(packs)
    order = np.argsort(codes, kind="stable")
    parts = []
    for rows in np.split(order, np.flatnonzero(np.diff(codes[order])) + 1):
        own, code = rules.take(table, rows), codes[rows[0]]
        if code < 0 or os.path.isdir(place := locate(names[code])):
            parts.append(plain(paths.take(rows), own))
        elif place.lower().endswith((".zip", ".tar")):
            parts.append(finder.match(_in(finder.places.store(place), keys.take(rows)), own, {}))
        else:
            file, _, column = place.rpartition("/")
            if (images := read_parquet(*finder.places.file(file)).stores.get(column)) is None:
                raise own.fault(0, f"{file} has no images in a column {column!r}. Correct the path")
            parts.append(_in(images, keys.take(rows)))
    return concatenate(parts).take(np.argsort(order))


def loose_files(paths: list[str], request: Request) -> Samples:
    """Each file's key is its own name, so the data is the same to a checkpoint wherever it is mounted."""
    check_length(max(paths, key=len))
    parts = [os.path.split(with_slashes(path)) for path in paths]
    slots = {folder: at for at, folder in enumerate(dict.fromkeys(folder for folder, _ in parts))}
    stores = [open_files(folder or ".", request.storage_options) for folder in slots]
    present = [set(dict(store.folders([""])).get("", ())) for store in stores]
    missing = [
        path
        for path, (folder, name) in zip(paths, parts)
        if name not in present[slots[folder]] and not request.excludes(stores[slots[folder]], name)
    ]
    if missing := [path for path in missing if "://" in path or not os.path.isfile(os.path.expanduser(path))]:
        raise DataNotFoundError(
            f"{len(missing):,} of the {len(paths):,} paths in `data` do not exist: {some(missing)}. "
            "Set `root` to the folder that holds them, remove them, or name them in `exclude`."
        )
    if other := [path for path in paths if not request.is_media(path)]:
        raise DataError(f"`data` names {some(other)}, but this task reads {request.noun}. Leave them out.")
    samples = from_names(stores[0], [name for _, name in parts], None).noting(Note("read", "a list of paths"))
    return replace(samples, stores=tuple(stores)).with_columns(store=[slots[folder] for folder, _ in parts])
