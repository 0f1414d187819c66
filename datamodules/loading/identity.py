"""What tells one run's data from another's, for a saved position and between ranks."""

import weakref
from collections.abc import Mapping
from typing import Any

import xxhash

from datamodules.errors import DataModulesError
from datamodules.samples.table import Samples
from datamodules.storage import parallel
from datamodules.storage.stores import Inside

Identity = Mapping[str, Any]
_SHARDS = "digest of their shards"
"""It counts only where both sides have it: a state may be older than this entry, or its archive unpacked since."""
_END_BYTES = 2**15
_marks: weakref.WeakKeyDictionary[Inside, bytes] = weakref.WeakKeyDictionary()


def is_same_kind(one: Identity, other: Identity) -> bool:
    return one.keys() ^ other.keys() <= {_SHARDS}


def differences(one: Identity, other: Identity, names: tuple[str, str] = ("saved", "now")) -> list[str]:
    differing = [name for name in one if one[name] != other.get(name) and (name != _SHARDS or name in other)]
    return [f"{name}: {names[0]} {one[name]}, {names[1]} {other.get(name)}" for name in differing]


def of_shards(table: Samples) -> dict[str, str]:
    """An entry for the archives and Parquet files that hold the samples, whose names repeat from shard to shard."""
    shards = [store for store in table.stores if isinstance(store, Inside) and table.shards is None]
    try:
        marks = b"".join(parallel.each(_mark, shards, "Identifying shards"))
    except DataModulesError:  # a checkpoint has to be written even while the storage is down
        return {}
    return {_SHARDS: xxhash.xxh3_64_hexdigest(marks)} if shards else {}


def _mark(shard: Inside) -> bytes:
    """From its size and both its ends, which stay the same when it is moved or renamed."""
    if shard not in _marks:
        size, _, read, _ = shard.files.extent(shard.name)
        if read is None:
            raise DataModulesError(f"{shard.root} can only be read whole.")
        ends = read(0, min(_END_BYTES, size)) + read(max(size - _END_BYTES, 0), size)
        _marks[shard] = xxhash.xxh3_64_digest(ends, seed=size)
    return _marks[shard]
