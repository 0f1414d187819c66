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

from datamodules.cache.files import remove_unused, replacing, turn
from datamodules.decoding.decoder import Index
from datamodules.decoding.picture import Picture
from datamodules.decoding.timeline import LONG, Timeline

VERSION = 1
_LARGE_BYTES = 2**26
_tidy_once = functools.cache(remove_unused)


class StoredIndex:
    """`identity` is the file's location and version. An index that cannot be written or read only costs time."""

    def __init__(self, root: Path, identity: str) -> None:
        self._name = xxhash.xxh3_128_hexdigest(os.fsencode(identity))
        self._path = root / "indexes" / f"video{VERSION}-{self._name}.index"

    def load(self) -> Index | None:
        try:
            header, _, body = zlib.decompress(self._path.read_bytes()).partition(b"\n")
            version, lengths, facts, (stored, size, *turning) = json.loads(header)
            stamps, keys, seeks, damaged = np.split(np.frombuffer(body, "<i8").cumsum(), np.cumsum(lengths)[:-1])
        except (OSError, ValueError, TypeError, zlib.error):
            return None
        with contextlib.suppress(OSError):
            os.utime(self._path)
        timeline = Timeline(stamps, keys, seeks, *facts)._replace(damaged=damaged.reshape(-1, 2))
        return Index(timeline, Picture(tuple(stored), tuple(size), *turning)) if version == VERSION else None

    def save(self, index: Index, file_size: int) -> Index:
        timeline = index.timeline
        if len(timeline.stamps) > LONG or file_size > _LARGE_BYTES:
            arrays = timeline.stamps, timeline.keys, timeline.seeks, timeline.damaged.ravel()
            facts = timeline.tick, timeline.origin, timeline.end, timeline.known_by
            header = json.dumps([VERSION, list(map(len, arrays)), facts, index.picture]).encode()
            steps = np.diff(np.concatenate(arrays), prepend=0).astype("<i8")
            _tidy_once(self._path.parent)
            with contextlib.suppress(OSError), replacing(self._path) as file:
                file.write(zlib.compress(header + b"\n" + steps.tobytes()))
        return index

    def make(self, scan: Callable[[], Index], file_size: int) -> Index:
        with turn(self._path.with_name(f"{platform.node()}-video-{self._name[:2]}.lock")):
            return self.load() or self.save(scan(), file_size)
