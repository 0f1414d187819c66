"""Which state of its source an entry is for."""

import contextlib
import os
import struct
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import xxhash

from datamodules.cache.slots import Slots
from datamodules.storage.index_validity import without_inode
from datamodules.storage.stores import Store

_ANSWER = struct.Struct("<dQ")
"""When a server was asked, and the stamp that its answer gave."""


class Origin(NamedTuple):
    """What is cached, and the files that it is made of. Without any, the `identity` says all."""

    identity: str
    store: Store | None = None
    keys: Sequence[str] = ()

    @property
    def key(self) -> bytes:
        return xxhash.xxh3_128_digest(os.fsencode(self.identity))

    def stamp(self, answers: Slots) -> int:
        """A server that must be asked for each file is asked once a job, by whichever process comes first."""
        if self.store is None or self.store.asks_since is None:
            return self._stamp(self.store.version if self.store else None)
        asked, stamp = _ANSWER.unpack(answers.get(self.key) or bytes(_ANSWER.size))
        return stamp if self.store.asks_since <= asked <= time.time() else self._ask(self.store, answers)

    def earlier_stamp(self) -> int | None:
        """As earlier releases made it, which differs only for local files."""
        if (store := self.store) is None or store.remote:
            return None
        return self._stamp(lambda key: without_inode(store.version(key)))

    def is_still(self, stamp: int, answers: Slots) -> bool:
        """Whether what was just read is from the state that `stamp` stands for."""
        if self.store is None or stamp == self._stamp(self.store.version_as_read):
            return True
        return self.store.asks_since is not None and stamp == self._ask(self.store, answers)

    def _ask(self, store: Store, answers: Slots) -> int:
        asked, stamp = time.time(), self._stamp(store.version)
        with contextlib.suppress(OSError):
            answers.put(self.key, _ANSWER.pack(asked, stamp))
        return stamp

    def _stamp(self, version: Callable[[str], str] | None) -> int:
        versions = "/".join(map(version, self.keys)) if version else ""
        return xxhash.xxh3_64_intdigest(os.fsencode(self.identity + versions))
