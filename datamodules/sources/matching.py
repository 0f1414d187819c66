"""Finding the files that a list names."""

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from datamodules.errors import DataError, MissingFilesError, some
from datamodules.sources.request import IMAGE_SUFFIXES, VIDEO_SUFFIXES, Request, suffix
from datamodules.sources.samples import Samples, iter_keys, pack_keys
from datamodules.sources.stores import Store, hash_keys


def clean_path(path: str) -> str:
    path = path.replace("\\", "/")
    return posixpath.normpath(path) if "./" in path or "//" in path else path


def match_files(
    samples: Samples, request: Request, where: str, numbers: Sequence[int] | np.ndarray | None = None
) -> Samples:
    """Point every row at a real file, or report all that are missing. Excluded rows may be missing."""
    store = samples.stores[0]
    absent = np.flatnonzero(~_exist(samples, store))
    if not len(absent):
        return samples
    index = _Index(store, request, search=len(absent) == len(samples))
    keys = [os.fsdecode(key) for key in iter_keys(samples.keys)]
    missing = {}
    for row in absent.tolist():
        if request.excluded & {store.locate(keys[row]), keys[row]}:
            continue
        matches = index.find(keys[row])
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
        listed = missing.items() if len(missing) < len(keys) else ()
        error.files = {store.locate(key): f"it is missing ({where}, row {number})" for number, key in listed}
        raise error
    return replace(samples, keys=pack_keys(keys))


def _exist(samples: Samples, store: Store) -> np.ndarray:
    """One listing a folder costs far less than one look-up a file, above all over a network."""
    folders = {
        os.fsdecode(key[: key.rfind(b"/") + 1][:-1] or key[:1] * key.startswith(b"/"))
        for key in iter_keys(samples.keys)
    }
    present = hash_keys(
        os.fsencode(prefix + name)
        for folder, files in store.folders(folders)
        for prefix in [posixpath.join(folder, "")]
        for name in files
    )
    if not len(present):
        return np.zeros(len(samples), bool)
    present.sort()
    found = []
    for chunk in samples.keys.chunks:
        wanted = hash_keys(iter_keys(pa.chunked_array([chunk])))
        found.append(present.take(np.searchsorted(present, wanted), mode="clip") == wanted)
    return np.concatenate(found)


class _Index:
    """The store's samples by name, whatever their letter case and with or without an extension.

    With `search`, which is for lists where no row matched as written, folders may also be left off either path.
    """

    def __init__(self, store: Store, request: Request, *, search: bool) -> None:
        self._search = search
        self._by_name: dict[str, list[str]] = defaultdict(list)
        self._root = _parts(store.root)
        for folder, files in store.folders():
            keys = [posixpath.join(folder, name) for name in files if request.is_media(name)]
            if request.video and folder and not keys and any(suffix(name) in IMAGE_SUFFIXES for name in files):
                keys = [folder]
            for key in keys:
                self._by_name[_parts(key)[-1]].append(key)

    def find(self, key: str) -> list[str]:
        wanted = _parts(key)
        absolute = bool(re.match(r"/|[a-zA-Z]:/", key))
        exact, loose = [], []
        for candidate in self._by_name.get(wanted[-1], ()):
            if suffix(key) in IMAGE_SUFFIXES + VIDEO_SUFFIXES and suffix(key) != suffix(candidate):
                continue
            real = _parts(candidate)
            if wanted in (real, self._root + real):
                exact.append(candidate)
            elif self._search and (
                (self._root + real)[-len(wanted) :] == wanted
                or (wanted[-len(real) :] == real and (absolute or len(real) > 1))
            ):
                loose.append(candidate)
        return exact or loose


def _parts(key: str) -> list[str]:
    key = unicodedata.normalize("NFC", key).casefold()
    if suffix(key) in IMAGE_SUFFIXES + VIDEO_SUFFIXES:
        key = key.rpartition(".")[0]
    return key.strip("/").split("/")
