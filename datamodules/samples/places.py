"""The folders, archives and files that a manifest names. Each is opened and listed once."""

import contextlib
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from braceexpand import braceexpand

from datamodules.errors import DataNotFoundError, MediaError, SettingError, some
from datamodules.storage import archives, index_validity, parallel
from datamodules.storage.addresses import is_url, is_web, split_query, with_slashes
from datamodules.storage.archives import Archive
from datamodules.storage.opening import open_files, open_parent
from datamodules.storage.stores import FileSystem, Store

Listing = dict[str, list[str]]
"""The names of files, by their folder."""
File = tuple[FileSystem, str]
MOST_INDEXED_SHARDS, MOST_INDEXED_BYTES = 5000, 200 * 10**9
"""Of remote shards, which are all downloaded to be indexed."""
_FEW_SHARDS = 20


class Places:
    """A manifest holds no credentials, so a store that was opened with some is kept under its plain address."""

    def __init__(self, options: Mapping[str, Any], *, sharded: bool = False) -> None:
        self.options, self.sharded = options, sharded
        self._stores: dict[str, Any] = {}
        self._files: dict[str, tuple[Store, str]] = {}
        self._listings: dict[str, Listing] = {}

    def keep(self, store: Store) -> Any:
        """The store that now stands for its address. Each remote one may have a signature of its own."""
        if store.remote or store.root not in self._stores:
            self._stores[store.root] = store
        return self._stores[store.root]

    def keep_file(self, store: Store, key: str) -> str:
        self._files[store.locate(key)] = store, key
        return store.locate(key)

    def store(self, place: str) -> Store:
        return self._stores.get(place) or self.keep(open_root(place, self.options))

    def file(self, place: str) -> tuple[Store, str]:
        if place in self._files:
            return self._files[place]
        packed = re.match(r"(?is)(.+?\.(?:zip|tar))/(.+)", place)
        if packed and isinstance(store := self.store(packed[1]), Archive):
            return store, packed[2]
        return open_parent(place, self.options)

    def listing(self, store: Store) -> Listing:
        if store.root not in self._listings:
            self._listings[store.root] = dict(store.folders())
        return self._listings[store.root]

    def expand(self, place: str) -> list[str]:
        """The files that a pattern stands for. Any other place stands for itself."""
        is_known = place in self._stores or place in self._files
        if is_known or (found := by_pattern(place, self.options, sharded=self.sharded)) is None:
            return [place]
        if not found.keys:
            raise DataNotFoundError(f"No file fits {place}. Correct the pattern.")
        return [found.files.locate(key) + split_query(place)[1] for key in found.keys]


class Fitting(NamedTuple):
    files: FileSystem
    pattern: str
    keys: list[str]


def by_pattern(location: str, options: Mapping[str, Any], *, sharded: bool = False) -> Fitting | None:
    """The files that `shards/*.tar` or `{0..9}.tar` names, in the folder where the pattern starts."""
    path, query = split_query(location if is_url(location) else with_slashes(location))
    if not (start := re.search(r"(?:^|(?<=/))[^/]*[*{].*", path)):
        return None
    if not is_web(path) and _exists(location, options):
        return None
    files = open_files(path[: start.start()] + query or ".", options)
    return Fitting(files, start[0], fitting(files, start[0], sharded=sharded))


def _exists(location: str, options: Mapping[str, Any]) -> bool:
    files, name = open_parent(location, options)
    return files.kind(name) is not None


def fitting(files: FileSystem, pattern: str, *, sharded: bool = False) -> list[str]:
    keys = [key for each in braceexpand(pattern) for key in (files.glob(each) if "*" in each else [each])]
    if sharded and all(map(is_shard, keys)):  # counting them shows whether they are there
        return keys
    check_indexable([(files, key) for key in keys])
    if absent := [key for key, kind in zip(keys, parallel.each(files.kind, keys, "Finding files")) if kind != "file"]:
        raise DataNotFoundError(
            f"{files.locate(pattern)} names {some(absent)}, which is not a file. Correct the pattern."
        )
    return keys


def is_shard(name: str) -> bool:
    return name.lower().endswith((".tar", ".parquet"))


def check_indexable(files: list[File]) -> None:
    """The size of the first remote shard stands for that of all, so the refusal takes one request."""
    shards, size = [(folder, name) for folder, name in files if folder.remote and is_shard(name)], 0
    if len(shards) < _FEW_SHARDS:
        return
    folder, name = shards[0]
    with contextlib.suppress(MediaError), index_validity.unwatched():
        size = folder.extent(name).size * len(shards)
    if len(shards) > MOST_INDEXED_SHARDS or size > MOST_INDEXED_BYTES:
        raise SettingError(
            f"{folder.root} has {len(shards):,} shards of about {size / 1e9:,.0f} GB in all. To shuffle their samples "
            f"freely, all are read before the first batch, which is limited to {MOST_INDEXED_SHARDS:,} remote shards "
            f"and {MOST_INDEXED_BYTES // 10**9} GB. Set sampler=ShardSampler(), which reads each when its turn comes."
        )


def open_root(location: str, options: Mapping[str, Any]) -> Store:
    files, name = open_parent(location, options)
    packed = name.lower().endswith(archives.SUFFIXES)
    kind = files.kind(name) if packed or files.lists_all else "directory"
    if kind is None:
        check_link(files, name)
        raise DataNotFoundError(f"root={location!r} does not exist. Give the folder that holds the listed files.")
    return Archive(files, name) if packed and kind == "file" else open_files(location, options)


def check_link(files: FileSystem, name: str) -> None:
    """For a name that is neither a file nor a folder."""
    if not files.remote and os.path.islink(path := files.locate(name)):
        raise DataNotFoundError(
            f"{path} is a link to {os.readlink(path)}, which is missing or leads in a circle. Correct the link."
        )
