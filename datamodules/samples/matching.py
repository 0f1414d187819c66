"""Finding the files that a list names."""

import contextlib
import itertools
import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import AccessError, DataError, MissingFilesError, some
from datamodules.samples import patterns
from datamodules.samples.exclusions import clean_path
from datamodules.samples.places import Places
from datamodules.samples.request import Request
from datamodules.samples.schema import Source, as_list
from datamodules.samples.table import Samples, iter_keys, pack_keys
from datamodules.storage import parallel
from datamodules.storage.addresses import has_drives
from datamodules.storage.names import IMAGE_SUFFIXES, MEDIA_SUFFIXES, suffix
from datamodules.storage.stores import FileSystem, Store, hash_keys
from datamodules.tables.cells import TEXT, text
from datamodules.tables.table import Table

_BLOCK = 65_536
_ASKED = 8


class AmbiguousPathError(DataError):
    """A listed path fits all of `matches`."""

    matches: list[str]


def as_keys(paths: Any, folder: str = "") -> Any:
    """`clean_path` for a whole column of paths that are relative to `folder`."""
    if folder or pc.match_substring_regex(paths, r"\\|^\./").true_count:
        paths = pc.replace_substring_regex(pc.replace_substring(paths, "\\", "/"), r"^\./", "")
    if folder:
        joined = pc.binary_join_element_wise(text(folder), paths, text("/"))
        paths = pc.if_else(pc.match_substring_regex(paths, "^(/|[a-zA-Z]:/)" if has_drives() else "^/"), paths, joined)
    if (odd := pc.match_substring_regex(paths, "[./]/")).true_count:
        paths = pc.replace_with_mask(paths, odd, pa.array(map(clean_path, paths.filter(odd).to_pylist()), TEXT))
    return pa.chunked_array([paths.cast(pa.large_binary())])


class Finder:
    """A path names the one file that it fits: as written, or else whatever its letter case and extension.

    Where no path of a list fits as written, folders may also be left off either the path or the file.
    """

    def __init__(self, places: Places, request: Request) -> None:
        self.places, self.request = places, request
        self._present: dict[object, np.ndarray] = {}
        self._by_name: dict[object, dict[str, list[str]]] = {}
        self._suffixes = {*MEDIA_SUFFIXES, *request.suffixes}

    def match(self, samples: Samples, table: Table, source: Source, *, listed: bool = True) -> Samples:
        """Point every row at a real file, or report all that are missing. Excluded or filtered rows may be missing.

        With `missing: skip`, those get an empty key. A store that is not `listed` is only asked for some files.
        """
        store, absent = samples.stores[0], np.arange(len(samples))
        unlistable = () if store.lists_all else (AccessError,)  # a web server may refuse to list what it gives
        with contextlib.suppress(*unlistable):
            absent = np.flatnonzero(~self._exist(samples, store)) if listed else absent
        if not len(absent) or self._are_unlisted(samples, absent, store):
            return samples
        index: dict[str, list[str]] = {}
        with contextlib.suppress(*unlistable):
            index = (
                self._index(store, as_list(source.get("avoid")), folders=source.get("folders", False)) if listed else {}
            )
        keys, missing = [os.fsdecode(key) for key in iter_keys(samples.keys)], {}
        root, search, under = self._parts(store.root), len(absent) == len(samples), source.get("under")
        unwanted, found = self.request.filters.leave_out(table), {}
        for row in absent.tolist():
            if self.request.excluded & {store.locate(keys[row]), keys[row]}:
                continue
            found[row] = self._find(index, root, keys[row], search=search)
            if under and search and not found[row]:
                matches = self._find(index, root, keys[row].removeprefix(f"{under}/"), search=True)
                found[row] = [key for key in matches if key.startswith(f"{under}/")] or matches
        rivals = _passed_over(found.values(), set(as_list(source.get("prefer"))))
        for row, fitting in found.items():
            if not (matches := [key for key in fitting if posixpath.dirname(key) not in rivals]) and fitting:
                folder, name = posixpath.split(fitting[0])
                keys[row] = posixpath.join(rivals[folder], name)  # a namesake never stands in for a missing file
                if self.request.excludes(store, keys[row]):
                    continue
            if len(matches) > 1 and len(matches := self._preferred(matches, store)) > 1:
                error = AmbiguousPathError(
                    f"{table.where}, row {table.numbers[row]}: {keys[row]!r} could be {some(sorted(matches))} in "
                    f"{store.root}. Set `root` to the folder that the list describes, or write the path in full."
                )
                error.matches = matches
                raise error
            if not matches and unwanted[row]:
                continue
            if not matches:
                missing[table.numbers[row]] = keys[row]
            keys[row] = next(iter(matches), "")
        if missing and source.get("missing") != "skip":
            raise _missing(missing, int((~unwanted).sum()), table.where, store)
        return replace(samples, keys=pack_keys(keys))

    def _preferred(self, keys: list[str], store: Store) -> list[str]:
        """A file goes before a folder of its frames."""
        keys = [key for key in keys if not self.request.excludes(store, key)] or keys[:1]
        return list(filter(self.request.is_media, keys)) or keys

    def _are_unlisted(self, samples: Samples, rows: np.ndarray, store: Store) -> bool:
        """Whether a web server has files that it does not list. A few stand for all, as each is a request."""
        if store.lists_all or not isinstance(store, FileSystem):
            return False
        keys = map(samples.key, rows[:: -(-len(rows) // _ASKED)])
        wanted = [key for key in keys if not self.request.excludes(store, key)]
        return "file" in list(parallel.each(store.kind, wanted, "Finding files"))

    def _exist(self, samples: Samples, store: Store) -> np.ndarray:
        """One listing a folder costs far less than one look-up a file, above all over a network."""
        folders = set()
        for start in range(0, len(samples), _BLOCK):
            parts = pc.split_pattern(samples.keys[start : start + _BLOCK], "/", max_splits=1, reverse=True)
            nested = pc.equal(pc.list_value_length(parts), 2)
            tops = pc.list_element(parts, 0).filter(nested).unique().to_pylist()
            folders |= {os.fsdecode(name) or "/" for name in tops} | (set() if pc.all(nested).as_py() else {""})
        if (asked := (store.root, frozenset(folders))) not in self._present:
            keys = (
                os.fsencode(prefix + f"\0{prefix}".join(files)).split(b"\0")
                for folder, files in store.folders(folders)
                for prefix in [posixpath.join(folder, "")]
                if files
            )
            self._present[asked] = np.sort(hash_keys(itertools.chain.from_iterable(keys)))
        if not len(present := self._present[asked]):
            return np.zeros(len(samples), bool)
        wanted = hash_keys(iter_keys(samples.keys))
        return present.take(np.searchsorted(present, wanted), mode="clip") == wanted

    def _index(self, store: Store, avoided: Sequence[str], *, folders: bool) -> dict[str, list[str]]:
        """The store's samples, or the `folders` that hold them, by their plain names."""
        if (asked := (store.root, folders, *avoided)) not in self._by_name:
            index = defaultdict(list)
            for folder, files in patterns.without(self.places.listing(store), avoided).items():
                keys = [posixpath.join(folder, name) for name in files if self.request.is_media(name)]
                only_gifs = all(suffix(key) == "gif" for key in keys)  # which may be frames as well as videos
                if self.request.video and folder and only_gifs and any(suffix(n) in IMAGE_SUFFIXES for n in files):
                    keys = [*keys, folder]
                for key in [folder] * bool(keys) if folders else keys:
                    index[self._parts(key)[-1]].append(key)
            self._by_name[asked] = index
        return self._by_name[asked]

    def _find(self, index: dict[str, list[str]], root: list[str], key: str, *, search: bool) -> list[str]:
        wanted = self._parts(key)
        absolute = bool(re.match(r"/|[a-zA-Z]:/", key))
        exact, loose = [], []
        for candidate in index.get(wanted[-1], ()):
            if self._ending(key) not in ("", self._ending(candidate)):
                continue
            real = self._parts(candidate)
            if wanted in (real, root + real):
                exact.append(candidate)
            elif search and (
                (root + real)[-len(wanted) :] == wanted
                or (wanted[-len(real) :] == real and (absolute or len(real) > 1))
            ):
                loose.append(candidate)
        return exact or loose

    def _parts(self, key: str) -> list[str]:
        key = unicodedata.normalize("NFC", key).casefold()
        return key.removesuffix(self._ending(key)).strip("/").split("/")

    def _ending(self, key: str) -> str:
        found = (f".{end}" for end in (suffix(key), "nii.gz") if end and end in self._suffixes)
        return next((end for end in found if key.lower().endswith(end)), "")


def _passed_over(found: Iterable[list[str]], preferred: set[str]) -> dict[str, str]:
    """The folders that hold namesakes of files in `preferred` ones, each with such a preferred folder."""
    rivals: dict[str, str] = {}
    for folders in ([posixpath.dirname(key) for key in keys] for keys in found if len(keys) > 1):
        if own := [folder for folder in folders if not preferred.isdisjoint(folder.split("/"))]:
            rivals |= {folder: own[0] for folder in folders if folder not in own}
    return rivals


def _missing(missing: dict[int, str], count: int, where: str, store: Store) -> MissingFilesError:
    rows = some([f"row {number}: {key}" for number, key in missing.items()], 20)
    error = MissingFilesError(
        f"{len(missing):,} of the {count:,} files in {where} are not in {store.root}: {rows}. "
        "Set `root` to the folder that holds them, remove their rows, or name them in `exclude`."
    )
    named = missing.items() if len(missing) < count else ()  # with every file missing, the fault is the root's
    error.files = {store.locate(key): f"it is missing ({where}, row {number})" for number, key in named}
    return error
