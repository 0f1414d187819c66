"""Keeps large indexes in the cache folder, so that one process of a node makes each and all others map it."""

import contextlib
import functools
import os
import platform
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import xxhash

from datamodules.cache import index_file
from datamodules.cache.index_file import IndexFile
from datamodules.cache.index_folder import remove_unused, tidy
from datamodules.cache.index_folder import stored_indexes as stored_indexes
from datamodules.cache.locks import turn
from datamodules.cache.mapping import mapped
from datamodules.errors import DataModulesError
from datamodules.samples.table import Splits
from datamodules.storage import index_validity, parallel
from datamodules.storage.atomic_files import replacing
from datamodules.storage.opening import open_files
from datamodules.storage.permissions import Readers, common, narrow, usable

LARGE_ROWS = 50_000
SLOW_SECONDS = 2.0
_QUESTIONS = ("kind", "link", "glob", "stamp", "names", "version", "listing", "dated_listing")


@functools.cache
def code_digest() -> str:
    """Another release may read the same files differently."""
    folders = ("storage", "tables", "samples", "discovery")
    files = sorted(path for folder in folders for path in (Path(__file__).parents[1] / folder).rglob("*.py"))
    return xxhash.xxh3_64_hexdigest(b"".join(path.read_bytes() for path in files))


def indexed(
    root: Path,
    options: Mapping[str, Any],
    request: str,
    make: Callable[[], Any],
    splits_in: Callable[[Any], Splits] = lambda made: made,
    is_costly: Callable[[Any], bool] = lambda made: False,
) -> Any:
    """What `make` gives. `request` spells out all that it depends on, other than the storage."""
    name = xxhash.xxh3_128_hexdigest(os.fsencode(code_digest() + request))
    path = usable(root / "indexes" / f"samples-{name}.index")
    tidy(root)
    if (splits := _load(path, options)) is not None:
        return splits
    with turn(path.with_name(f"{platform.node()}-{name[:2]}.lock")) as first:
        if (splits := _load(path, options) if not first else None) is not None:
            return splits
        began = time.perf_counter()
        with index_validity.watching() as answers:
            splits = make()
        rows = sum(len(table) for sets in splits_in(splits).values() for table in sets.values())
        is_worth = rows >= LARGE_ROWS or time.perf_counter() - began >= SLOW_SECONDS or is_costly(splits)
        if is_worth and None not in answers.values():
            with contextlib.suppress(OSError, TypeError, ValueError):  # it only saves time
                remove_unused(root)
                seen = [[*question, answer] for question, answer in answers.items()]
                with replacing(path) as file:
                    if not narrow(file.name, _readers(root, seen, options)):
                        raise PermissionError(path)
                    index_file.write(file, splits, seen)
                return IndexFile(mapped(path)).read(options)
    return splits


def _readers(root: Path, seen: list[Any], options: Mapping[str, Any]) -> int:
    """Those who could have seen all that the index tells."""
    readers, store = Readers(root), functools.cache(lambda place: open_files(place, options))
    return common(
        (readers.of if method in ("stamp", "names") else readers.at_most)(store(place), key)
        for place, method, key, _ in seen
    )


def _load(path: Path, options: Mapping[str, Any]) -> Splits | None:
    store = functools.cache(lambda root: open_files(root, options))

    def holds(witness: list[str]) -> bool:
        root, method, argument, answer = witness
        return method in _QUESTIONS and str(getattr(store(root), method)(argument)) == answer

    with contextlib.suppress(OSError, ValueError, DataModulesError):
        file = IndexFile(mapped(path))
        narrow(path, _readers(path.parents[1], file.about, options))
        if all(parallel.each(holds, file.about, "Checking the index")):
            with contextlib.suppress(OSError):
                os.utime(path)
            return file.read(options)
    return None
