"""Object storage, and any other file system that fsspec knows."""

import contextlib
import copy
import functools
import os
import posixpath
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any

import fsspec.asyn

from datamodules.errors import AccessError, MediaError
from datamodules.storage import index_validity, parallel
from datamodules.storage.faults import status_of
from datamodules.storage.network import NetworkFiles, is_dated, receive, stated_version, version_of
from datamodules.storage.stores import ByKey, Listing, Receiver, by_folder, check_file_size, hash_keys

_LEVELS_APART = 2
_WORTH_A_REQUEST = 100
_WORTH_A_LISTING = 4
_FLAT = ("s3", "s3a", "gs", "gcs", "az", "abfs")
"""Storage that lists all that is below a prefix at once."""


class _Inventory:
    """One listing's files and versions."""

    def __init__(self, versions: dict[str, str]) -> None:
        dated = {key: version for key, version in versions.items() if is_dated(version)}
        self.versions = ByKey(hash_keys(map(os.fsencode, dated)), dated.values())
        self.folders = {folder: "\0".join(names) for folder, names in by_folder(versions)}
        self.digest = _digest(versions)
        self.changed: dict[str, str] = {}
        """The versions of files that a read has shown to be newer than the listing."""


def _digest(versions: dict[str, str]) -> str:
    return index_validity.digest(map("".join, versions.items()))


class RemoteFiles(NetworkFiles):
    replaces_whole = True
    _inventory: _Inventory | None = None

    def _connect(self, key: str) -> tuple[Any, str]:
        system, path = self.connect(self.url)
        return system, posixpath.join(path, key) if key else path

    @property
    def _is_flat(self) -> bool:
        return self.root.partition(":")[0] in _FLAT

    @property
    def is_anonymous(self) -> bool:
        return self.is_public and (self.options.get("anon") is True or self.options.get("token") == "anon")

    def client_options(self) -> dict[str, Any]:
        # A client that remembers listings takes a folder for the empty object that has its name.
        return ({"use_listings_cache": False} if self._is_flat else {}) | self.options

    def read(self, key: str) -> bytes:
        self.witness(key)
        data, facts = self.guarded(key, lambda: self._get(key))
        if self._inventory and "ETag" in facts and facts["ETag"].strip('"') not in self.version(key):
            self._inventory.changed[key] = version_of(facts)
        if not self._inventory and stated_version(facts):
            self.arrived(key, facts)
        return data

    def facts(self, key: str) -> Mapping[str, Any]:
        system, path = self._connect(key)
        system.invalidate_cache(posixpath.dirname(path))
        info = system.info(path)
        if self._is_flat and info["type"] == "file" and not info["size"]:  # some tools mark a folder so
            inside = (name.startswith(f"{path}/") for name in system.ls(path, detail=False))
            return {"type": "directory", "size": 0} if any(inside) else info
        return info

    def fetch(self, key: str, start: int, stop: int) -> tuple[bytes, Mapping[str, Any]]:
        try:
            return self._get(key, start=start, end=stop)
        except Exception as error:
            if status_of(error) != 416:  # the range lies past the end
                raise
            return b"", {}

    def _get(self, key: str, **span: int) -> tuple[bytes, Mapping[str, Any]]:
        system, path = self._connect(key)
        if not hasattr(type(system), "call_s3"):
            return system.cat_file(path, **span), {}
        reply, facts = fsspec.asyn.sync(system.loop, _get_object, system, path, **span)
        return fsspec.asyn.sync(system.loop, _body, reply), facts

    def send(self, key: str, start: int, stop: int, receiver: Receiver) -> None:
        system, path = self._connect(key)

        async def transfer() -> None:
            reply, facts = await _get_object(system, path, **({"start": start, "end": stop} if start else {}))
            with contextlib.closing(reply["Body"]) as body:
                receiver.begin(start if "ContentRange" in reply else 0, stated_version(facts))
                while piece := await body.read(2**20):
                    receiver.write(piece)

        if hasattr(type(system), "call_s3"):
            receive(system, transfer(), receiver)
        else:
            super().send(key, start, stop, receiver)

    def states(self, keys: list[str]) -> Iterator[tuple[int, str] | None]:
        """A folder's listing tells of a thousand files in one request."""
        listed: dict[str, tuple[int, str]] = {}
        for folder, count in Counter(map(posixpath.dirname, keys)).items():
            with contextlib.suppress(AccessError):  # a bucket may give its files, and no listing
                listed |= self._listed(folder) if self._is_flat and count >= _WORTH_A_LISTING else {}
        others = super().states([key for key in keys if key not in listed])
        for key in keys:
            if key in listed and not self.is_vouched_for():
                self.saw("version", key, listed[key][1])
            yield listed.get(key) or next(others)

    def _listed(self, folder: str) -> dict[str, tuple[int, str]]:
        infos = self._infos(folder, flat=False, listed=False)
        states = [(info.get("size"), version_of(info)) for info in infos]
        named = zip(self._relative(info["name"] for info in infos), states)
        return {key: (size, version) for key, (size, version) in named if size and is_dated(version)}

    def version(self, key: str) -> str:
        listed = self._inventory
        return (listed and (listed.changed.get(key) or listed.versions.get(key))) or super().version(key)

    def _relative(self, paths: Iterable[str]) -> list[str]:
        base = self._connect("")[1]
        return [path.removeprefix(base).lstrip("/") for path in paths]

    def folders(self, only: Collection[str] | None = None) -> Listing:
        if self._inventory is not None:
            known = self._inventory.folders
            return ((name, known[name].split("\0")) for name in (known if only is None else only) if name in known)
        if only is not None and len(only) == 1:
            (folder,) = only
            self.saw("names", folder, index_validity.digest(names := self.entries(folder)))
            return by_folder(posixpath.join(folder, name) for name in names if name[-1] != "/")
        versions = self._all_versions()
        if index_validity.is_watched():  # one with versions vouches for every file below the root as well
            self.saw("dated_listing" if all(map(is_dated, versions.values())) else "listing", "", _digest(versions))
        return by_folder(versions)

    def entries(self, folder: str) -> list[str]:
        self._connect("")[0].invalidate_cache()
        found = self._find(folder.rstrip("/"), whole=False, listed=folder.endswith("/"))
        return sorted(posixpath.basename(key) + "/" * (version is None) for key, version in found)

    def listing(self, _: str) -> str:
        return _digest(self._all_versions())

    dated_listing = listing

    def _all_versions(self) -> dict[str, str]:
        """A listing comes page after page, so the folders near the top are listed side by side."""
        self._connect("")[0].invalidate_cache()
        entries: dict[str, str | None] = {}
        above = level = [""]
        for _ in range(_LEVELS_APART):
            if 0 < len(level) < parallel.THREADS:
                entries |= (found := self._find_all(level, whole=False))
                above, level = level, sorted({key for key, version in found.items() if version is None} - set(level))
        if len(level) >= parallel.THREADS and len(self._find(level[0], whole=True)) < _WORTH_A_REQUEST:
            level = above
        entries |= self._find_all(level, whole=True)
        return {key: version for key, version in sorted(entries.items()) if version is not None}

    def _find_all(self, folders: list[str], *, whole: bool) -> dict[str, str | None]:
        found = parallel.each(functools.partial(self._find, whole=whole), folders, f"Listing {self.root}")
        return dict(entry for part in found for entry in part)

    def _infos(self, folder: str, *, flat: bool, listed: bool) -> list[Any]:
        system, path = self._connect(folder)

        def attempt() -> list[Any]:
            try:  # wherever fsspec's `find` goes folder by folder, it takes one that it fails to list for an empty one
                return list(system.find(path, detail=True).values() if flat else system.ls(path, detail=True))
            except FileNotFoundError:  # which a later page may give too
                if (listed and folder) or self.facts(folder)["type"] == "directory":
                    raise ConnectionError("its listing broke off") from None
                raise

        with contextlib.suppress(MediaError):
            return self.guarded(folder, attempt)
        return []

    def _find(self, folder: str, *, whole: bool, listed: bool = True) -> list[tuple[str, str | None]]:
        """Files with their versions, and folders with None. A folder that its parent has `listed` must be there."""
        infos = self._infos(folder, flat=(flat := whole and self._is_flat), listed=listed)
        named = list(zip(self._relative(info["name"] for info in infos), infos))
        folders = {key.rstrip("/") for key, info in named if info["type"] == "directory" or key.endswith("/")}
        files = {key: info for key, info in named if info["type"] != "directory" and not key.endswith("/")}
        if empty := {key for key, info in files.items() if not info.get("size")}:  # some tools mark a folder so
            parents = {posixpath.dirname(key) for key, _ in named}
            folders |= empty & {str(above) for each in parents for above in PurePosixPath(each, "_").parents}
        found: list[tuple[str, str | None]] = [(key, None) for key in sorted(folders - {folder})]
        found += [(key, version_of(info)) for key, info in files.items() if key != folder and key not in folders]
        below = [key for key, version in found if version is None] if whole and not flat else []
        return found + [entry for key in below for entry in self._find(key, whole=True)]

    def for_caching(self, made: dict[object, Any]) -> "RemoteFiles":
        other = copy.copy(self)
        if self.root not in made:
            made[self.root] = _Inventory(self._all_versions())
        other._inventory = made[self.root]
        return other

    @property
    def edition(self) -> object:
        return self._inventory and self._inventory.digest


async def _get_object(system: Any, path: str, **span: int) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """S3's reply, and the facts in it. It says which version it is from, which saves a second request."""
    bucket, name, version = system.split_path(path)
    options = system.req_kw | ({"VersionId": version} if version else {})
    options |= {"Range": f"bytes={span['start']}-{span['end'] - 1}"} if span else {}
    reply = await system._call_s3("get_object", Bucket=bucket, Key=name, **options)  # fsspec names coroutines so
    size = reply.get("ContentRange", "").rpartition("/")[2] if span else str(reply.get("ContentLength"))
    return reply, reply | {"size": int(size)} if size.isdecimal() else {}


async def _body(reply: Mapping[str, Any]) -> bytes:
    try:
        check_file_size(reply.get("ContentLength", 0))
        return await reply["Body"].read()
    finally:
        reply["Body"].close()
