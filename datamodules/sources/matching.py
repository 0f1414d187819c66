"""Finding the files that a list names."""

import contextlib
import itertools
import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import AccessError, DataError, MissingFilesError, some
from datamodules.sources import waiting
from datamodules.sources.addresses import has_drives
from datamodules.sources.cells import TEXT, text
from datamodules.sources.names import IMAGE_SUFFIXES, MEDIA_SUFFIXES, is_for_companions, suffix
from datamodules.sources.request import Request
from datamodules.sources.samples import Samples, iter_keys, pack_keys
from datamodules.sources.stores import FileSystem, Store, hash_keys

_BLOCK = 65_536
_ASKED = 8


def clean_path(path: str) -> str:
    path = path.replace("\\", "/")
    return posixpath.normpath(path) if "./" in path or "//" in path else path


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


def match_files(
    samples: Samples,
    request: Request,
    where: str,
    numbers: Sequence[int] | np.ndarray | None = None,
    folder: str = "",
    split: str | None = None,
    *,
    listed: bool = True,
) -> Samples:
    """Point every row at a real file, or report all that are missing. Excluded rows may be missing.

    The keys start with the list's own `folder`. That, and the list's `split`, choose among files of the same name.
    A store that is not `listed` is only asked for some of the files.
    """
    store = samples.stores[0]
    absent = np.arange(len(samples))
    unlistable = () if store.lists_all else (AccessError,)  # a web server may refuse to list what it gives
    with contextlib.suppress(*unlistable):
        absent = np.flatnonzero(~_exist(samples, store)) if listed else absent
    if not len(absent) or _are_unlisted(samples, absent, store, request):
        return samples
    index = _Index(store, search=len(absent) == len(samples))
    with contextlib.suppress(*unlistable):
        if listed:
            index.fill(request)
    keys = [os.fsdecode(key) for key in iter_keys(samples.keys)]
    missing = {}
    for row in absent.tolist():
        if request.excluded & {store.locate(keys[row]), keys[row]}:
            continue
        matches = index.find(keys[row])
        if folder and not matches and len(absent) == len(samples):
            matches = index.find(keys[row].removeprefix(f"{folder}/"))
            matches = [key for key in matches if key.startswith(f"{folder}/")] or matches
        if len(matches) > 1 and not request.linked:
            matches = [key for key in matches if not is_for_companions(posixpath.dirname(key))] or matches
        if split and len(matches) > 1:
            matches = [
                key for key in matches if request.split_of_file(f"{posixpath.dirname(key)}/") == split
            ] or matches
        number = row + 1 if numbers is None else numbers[row]
        if len(matches) > 1:
            raise DataError(
                f"{where}, row {number}: {keys[row]!r} could be {some(sorted(matches))} in {store.root}. "
                "Set `root` to the folder that the list describes, or write the path in full."
            )
        if matches:
            keys[row] = matches[0]
        else:
            missing[number] = keys[row]
    if missing:
        rows = some([f"row {number}: {key}" for number, key in missing.items()], 20)
        error = MissingFilesError(
            f"{len(missing):,} of the {len(keys):,} files in {where} are not in {store.root}: {rows}. "
            "Set `root` to the folder that holds them, remove their rows, or name them in `exclude`."
        )
        # With every file missing, the fault is the root's.
        named = missing.items() if len(missing) < len(keys) else ()
        error.files = {store.locate(key): f"it is missing ({where}, row {number})" for number, key in named}
        raise error
    return replace(samples, keys=pack_keys(keys))


def _are_unlisted(samples: Samples, rows: np.ndarray, store: Store, request: Request) -> bool:
    """Whether a web server has files that it does not list. A few stand for all, as asking for each would take long."""
    if store.lists_all or not isinstance(store, FileSystem):
        return False
    wanted = (key for row in rows[:: -(-len(rows) // _ASKED)] if not request.excludes(store, key := samples.key(row)))
    return "file" in list(waiting.each(store.kind, list(wanted), "Finding files"))


def _exist(samples: Samples, store: Store) -> np.ndarray:
    """One listing a folder costs far less than one look-up a file, above all over a network."""
    folders = set()
    for start in range(0, len(samples), _BLOCK):
        parts = pc.split_pattern(samples.keys[start : start + _BLOCK], "/", max_splits=1, reverse=True)
        nested = pc.equal(pc.list_value_length(parts), 2)
        folders |= {os.fsdecode(name) or "/" for name in pc.list_element(parts, 0).filter(nested).unique().to_pylist()}
        folders |= set() if pc.all(nested).as_py() else {""}
    present = hash_keys(
        itertools.chain.from_iterable(
            os.fsencode(prefix + f"\0{prefix}".join(files)).split(b"\0")
            for folder, files in store.folders(folders)
            for prefix in [posixpath.join(folder, "")]
            if files
        )
    )
    if not len(present):
        return np.zeros(len(samples), bool)
    present.sort()
    wanted = hash_keys(iter_keys(samples.keys))
    return present.take(np.searchsorted(present, wanted), mode="clip") == wanted


class _Index:
    """The store's samples by name, whatever their letter case and with or without an extension.

    With `search`, which is for lists where no row matched as written, folders may also be left off either path.
    """

    def __init__(self, store: Store, *, search: bool) -> None:
        self._store, self._search = store, search
        self._by_name: dict[str, list[str]] = defaultdict(list)
        self._suffixes = set(MEDIA_SUFFIXES)
        self._root = self._parts(store.root)

    def fill(self, request: Request) -> None:
        self._suffixes.update(request.suffixes)
        for folder, files in self._store.folders():
            keys = [posixpath.join(folder, name) for name in files if request.is_media(name)]
            only_gifs = all(suffix(key) == "gif" for key in keys)  # which may be frames as well as videos
            if request.video and folder and only_gifs and any(suffix(name) in IMAGE_SUFFIXES for name in files):
                keys = [*keys, folder]
            for key in keys:
                self._by_name[self._parts(key)[-1]].append(key)

    def find(self, key: str) -> list[str]:
        wanted = self._parts(key)
        absolute = bool(re.match(r"/|[a-zA-Z]:/", key))
        exact, loose = [], []
        for candidate in self._by_name.get(wanted[-1], ()):
            if self._ending(key) not in ("", self._ending(candidate)):
                continue
            real = self._parts(candidate)
            if wanted in (real, self._root + real):
                exact.append(candidate)
            elif self._search and (
                (self._root + real)[-len(wanted) :] == wanted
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
