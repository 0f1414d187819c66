"""Keeps what a scan of a long video has found, so that one process reads the file, once."""

import contextlib
import functools
import json
import os
import platform
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
import xxhash

from datamodules.cache.earlier import Unmoved
from datamodules.cache.index_folder import remove_unused
from datamodules.cache.locks import turn
from datamodules.decoding.decoder import Index
from datamodules.decoding.picture import Picture
from datamodules.decoding.timeline import LONG, Timeline
from datamodules.storage.atomic_files import replacing
from datamodules.storage.index_validity import without_inode
from datamodules.storage.names import suffix
from datamodules.storage.permissions import Readers, narrow, usable
from datamodules.storage.stores import Store

VERSION = 1
_LARGE_BYTES = 2**26
_ONCE_UNCHECKED = "mp4", "m4v", "mov", "qt", "f4v", "3gp", "3g2"
"""Earlier releases indexed these without a check of their tables."""
_tidy_once = functools.cache(remove_unused)


class StoredIndex:
    """An index that cannot be written or read only costs time."""

    def __init__(self, root: Path, store: Store, key: str, version: str) -> None:
        self._root, self._store, self._key, self._version = root, store, key, version
        self._name = self._name_for(f"{version}\0checked")
        self._path = usable(self._path_for(self._name))

    def _name_for(self, version: str) -> str:
        return xxhash.xxh3_128_hexdigest(os.fsencode(f"{self._store.locate(self._key)}\0{version}"))

    def _path_for(self, name: str) -> Path:
        return self._root / "indexes" / f"video{VERSION}-{name}.index"

    def _protect(self, path: str | Path) -> bool:
        return narrow(path, Readers(self._root).of(self._store, self._key))

    def load(self) -> Index | None:
        return self._read(self._path) or (None if suffix(self._key) in _ONCE_UNCHECKED else self._read_earlier())

    def _read_earlier(self) -> Index | None:
        """One that an earlier release has stored takes today's name."""
        with contextlib.suppress(OSError):
            path = self._path_for(self._name_for(without_inode(self._version)))
            if Unmoved(path.stat().st_mtime).holds(self._store, self._key) and (index := self._read(path)):
                with contextlib.suppress(OSError):
                    path.replace(self._path)
                return index
        return None

    def _read(self, path: Path) -> Index | None:
        try:
            header, _, body = zlib.decompress(path.read_bytes()).partition(b"\n")
            version, lengths, facts, (stored, size, *turning) = json.loads(header)
            stamps, keys, seeks, damaged = np.split(np.frombuffer(body, "<i8").cumsum(), np.cumsum(lengths)[:-1])
        except (OSError, ValueError, TypeError, zlib.error):
            return None
        self._protect(path)
        with contextlib.suppress(OSError):
            os.utime(path)
        timeline = Timeline(stamps, keys, seeks, *facts)._replace(damaged=damaged.reshape(-1, 2))
        return Index(timeline, Picture(tuple(stored), tuple(size), *turning)) if version == VERSION else None

    def save(self, index: Index, file_size: int) -> Index:
        timeline = index.timeline
        if len(timeline.stamps) > LONG or file_size > _LARGE_BYTES:
            arrays = timeline.stamps, timeline.keys, timeline.seeks, timeline.damaged.ravel()
            facts = timeline.tick, timeline.origin, timeline.end, timeline.known_by
            header = json.dumps([VERSION, list(map(len, arrays)), facts, index.picture]).encode()
            steps = np.diff(np.concatenate(arrays), prepend=0).astype("<i8")
            _tidy_once(self._root)
            with contextlib.suppress(OSError), replacing(self._path) as file:
                if not self._protect(file.name):
                    raise PermissionError(self._path)
                file.write(zlib.compress(header + b"\n" + steps.tobytes()))
        return index

    def make(self, scan: Callable[[], Index], file_size: int) -> Index:
        with turn(self._path.with_name(f"{platform.node()}-video-{self._name[:2]}.lock")):
            return self.load() or self.save(scan(), file_size)
