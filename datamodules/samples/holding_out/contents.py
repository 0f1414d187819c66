"""Telling samples apart wherever they are mounted: by their names, and by their bytes."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import xxhash

from datamodules.errors import MediaError
from datamodules.samples.arrays import images_of
from datamodules.samples.datasets import Arrays, Items
from datamodules.samples.table import Paths, Samples, Splits, iter_keys, no_labels
from datamodules.storage import index_validity, parallel
from datamodules.storage.stores import Extent, Store, hash_keys

Stored = Callable[[str, Callable[[], Splits]], Splits]
"""Gives what its function does, or what that gave for the same request before."""

_HALF = np.uint64(32)
PARTS = "start", "start_frame", "first_frame"
"""The columns that tell the samples of one video apart."""
_GLIMPSE = 4096
_CHUNK = 2**24
_LOOKS = 256


def sample_names(table: Samples, parts: int = 0) -> np.ndarray:
    """A hash of each row's path in its store, or of its last `parts`. A dataset's items have only their positions."""
    if any(map(_lists_paths, table.stores)):
        return hash_keys(os.fsencode("/".join(path.split(os.sep)[-2:])) for path in Paths(table))
    keys = iter_keys(table.keys)
    return hash_keys((b"/".join(key.split(b"/")[-parts:]) for key in keys) if parts else keys)


def _lists_paths(store: Store) -> bool:
    inputs: Any = store.dataset.inputs if isinstance(store, Items) and isinstance(store.dataset, Arrays) else ()
    return len(inputs) > 0 and isinstance(inputs[0], str | os.PathLike)


def store_ranks(table: Samples) -> np.ndarray:
    """Each row's store, numbered by location. It tells equal names apart."""
    places = [
        f"{store.root} {at:09}" if isinstance(store, Items) else store.root for at, store in enumerate(table.stores)
    ]
    return np.unique(places, return_inverse=True)[1].astype(np.uint64)[table.column("store")]


def _is_near(store: Store) -> bool:
    return not store.remote and not isinstance(store, Items)


def _extent(table: Samples, row: int) -> Extent | None:
    """Of a file that can be read here at little cost, and has something in it."""
    with contextlib.suppress(MediaError):
        if _is_near(store := table.store(row)) and (extent := store.extent(table.key(row))).size:
            return extent
    return None


def _digest(table: Samples, row: int, *, whole: bool = False) -> int:
    """Of a file's size and its bytes, or only those in its middle. 0 if it cannot be read."""
    with contextlib.suppress(MediaError):
        if extent := _extent(table, row):
            read = extent.read or (lambda start, stop: bytes(table.store(row).read(table.key(row))[start:stop]))
            digest, first = xxhash.xxh3_64(seed=extent.size), 0 if whole else max(extent.size - _GLIMPSE, 0) // 2
            last = extent.size if whole else min(first + _GLIMPSE, extent.size)
            for start in range(first, last, _CHUNK):
                digest.update(read(start, min(start + _CHUNK, last)))
            return digest.intdigest()
    return 0


def _size(table: Samples, row: int) -> int:
    return extent.size if (extent := _extent(table, row)) else 0


def first_copies(table: Samples, stored: Stored) -> np.ndarray:
    """For each row, the first that has the same bytes. Only local files are compared, and only those of equal size."""
    if not any(map(_is_near, table.stores)):
        return np.arange(len(table))
    files = sample_names(table) + store_ranks(table)

    def compared() -> Splits:
        with index_validity.unwatched():  # a stored result is checked by a few of the files, not by all
            firsts = _compare(table, files)
        for row in range(0, len(table), len(table) // _LOOKS + 1):
            _extent(table, row)
        found = {name: column for name, column in table.columns.items() if name == "store"} | {"first": firsts}
        return {"train": {"train": Samples(table.stores, table.keys, no_labels(len(table)), columns=found)}}

    request = f"copies in {xxhash.xxh3_128_hexdigest(files.tobytes())} of {[store.root for store in table.stores]}"
    return stored(request, compared)["train"]["train"].columns["first"]


def _compare(table: Samples, files: np.ndarray) -> np.ndarray:
    """Each step reads more, of the files that are still alike."""
    _, rows, file_of = np.unique(files, return_index=True, return_inverse=True)
    firsts, alike = rows.copy(), np.arange(len(rows))
    for look in (_size, _digest, functools.partial(_digest, whole=True)):
        seen = parallel.each(functools.partial(look, table), rows[alike].tolist(), "Looking for copies")
        values, first, same, counts = np.unique(np.fromiter(seen, np.uint64), True, True, True)
        kept = ((counts > 1) & (values > 0))[same]
        alike, originals = alike[kept], alike[first[same]][kept]
    firsts[alike] = rows[originals]
    return firsts[file_of]


class Marks(NamedTuple):
    """Each row's name and content, as 32 bits each. The content is read only for the rows that are asked for."""

    table: Samples
    names: np.ndarray

    @staticmethod
    def of(table: Samples) -> "Marks":
        """Only the last part of a path counts, since the same file may be reached from another root."""
        paths = map(os.fsencode, Paths(table)) if any(map(_lists_paths, table.stores)) else iter_keys(table.keys)
        return Marks(table, hash_keys(path.rpartition(b"/")[2] for path in paths) >> _HALF)

    def at(self, rows: np.ndarray) -> np.ndarray:
        """0 for a sample whose content cannot be told, such as a dataset's item."""
        images = images_of(self.table)

        def content(row: int) -> int:
            table, store = self.table, self.table.store(row)
            if images is not None:
                return xxhash.xxh32_intdigest(images[0][images[1][row]].tobytes())
            if isinstance(store, Items) and not _lists_paths(store):
                return 0
            part = [] if "window" in table.columns else [table.get(name, row) for name in PARTS]
            whole = _digest(table, row) or table.path(row)  # what cannot be read cheaply is known by its place
            return xxhash.xxh32_intdigest(os.fsencode(f"{whole} {[float(each) for each in part]}"))

        contents = np.fromiter(parallel.each(content, rows.tolist(), "Noting the training files"), np.uint64)
        return np.where(contents, self.names[rows] << _HALF | contents, np.uint64(0))

    def among(self, marks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows that have one of these marks, and those marks."""
        rows = np.flatnonzero(np.isin(self.names, marks >> _HALF))
        known = np.isin(own := self.at(rows), marks)
        return rows[known], own[known]
