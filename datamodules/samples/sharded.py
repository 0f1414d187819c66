"""A table whose rows stay in their shards. It knows their counts, and reads one when a row of it is asked for."""

import bisect
import functools
import itertools
import numbers
import posixpath
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np
import xxhash
from torch.utils.data import get_worker_info

from datamodules.errors import SettingError
from datamodules.samples.table import Samples, concatenate, no_labels, pack_keys, unread_shards
from datamodules.storage import parallel
from datamodules.storage.shards import Shard
from datamodules.storage.stores import Store

MOST_ROWS = 5_000_000
"""Of a split whose rows are all asked for at once."""
_SURVEYED = 8
_FORGOTTEN_AFTER = 2**15
"""Looks at other shards' rows. One that is in a window is looked at far more often."""

Step = Callable[[Samples], Samples]


class Tables(Protocol):
    """Where a source's shards are read."""

    folder: Any

    def table(self, shard: Shard, count: int) -> Samples: ...

    def wait(self, shard: Shard) -> None:
        """Until its bytes are at hand."""


class Part(NamedTuple):
    """A shard, with the `steps` that make its table like the split's. Or a named set whose `rows` are in memory."""

    length: int
    shard: Shard | None = None
    tables: Tables | None = None
    steps: tuple[Step, ...] = ()
    rows: Samples | None = None

    def read(self) -> Samples:
        if self.rows is not None:
            return self.rows
        assert self.tables is not None and self.shard is not None
        return functools.reduce(lambda table, step: step(table), self.steps, self.tables.table(self.shard, self.length))


class Shards:
    """
    Attributes:
        glance: The few rows that stand for all, as they were read.
        mark: Tells the data from other data whose shards have the same names, sizes and counts.
        starts: Each part's first row, and the number of rows.
    """

    def __init__(self, parts: Iterable[Part], glance: Samples, mark: str) -> None:
        self.parts, self.glance, self.mark = list(parts), glance, mark
        self.starts = [0, *itertools.accumulate(part.length for part in self.parts)]
        self._open: dict[int, list[Any]] = {}
        self._looks = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open": {}}

    def __len__(self) -> int:
        return self.starts[-1]

    def then(self, step: Step) -> "Shards":
        return Shards((part._replace(steps=(*part.steps, step)) for part in self.parts), self.glance, self.mark)

    def only(self, chosen: np.ndarray) -> "Shards":
        return Shards(itertools.compress(self.parts, chosen), self.glance, self.mark)

    def number(self, row: int) -> int:
        if not 0 <= row < self.starts[-1]:
            raise IndexError(row)
        return bisect.bisect_right(self.starts, row) - 1

    def numbers(self, rows: Any) -> list[int]:
        return sorted({bisect.bisect_right(self.starts, row) - 1 for row in np.asarray(rows).tolist()})

    def rows(self, number: int) -> range:
        return range(self.starts[number], self.starts[number + 1])

    def table(self, number: int) -> Samples:
        self._looks += 1
        if (kept := self._open.get(number)) is None:
            recent = {at: each for at, each in list(self._open.items()) if self._looks - each[1] < _FORGOTTEN_AFTER}
            self._open = recent | {number: (kept := [self.parts[number].read(), 0])}
        kept[1] = self._looks
        return kept[0]

    def prepare(self, rows: Sequence[int]) -> None:
        """Wait for these rows' shards, and index them. Workers first take turns along the order of arrival."""
        wanted, worker = self.numbers(rows), get_worker_info()
        for number in dict.fromkeys(wanted[worker.id :: worker.num_workers] + wanted if worker else wanted):
            self.table(number)
            if (part := self.parts[number]).tables is not None and part.shard is not None:
                part.tables.wait(part.shard)

    def check_listable(self) -> None:
        if len(self) > MOST_ROWS:
            raise SettingError(
                f"This needs all of a split's rows at once, but its shards hold {len(self):,}, past the limit of "
                f"{MOST_ROWS:,}. Give fewer shards at a time, as in 'shards/{{00000..00099}}.tar'."
            )

    def whole(self) -> Samples:
        self.check_listable()
        return concatenate(list(parallel.each(Part.read, self.parts, "Reading every shard")))

    def as_rows(self) -> Samples:
        """A table with a row for each shard, which is what holding out goes by."""
        tables = []
        for files, parts in itertools.groupby(self.parts, lambda part: part.shard and part.shard.files):
            if files is None:
                tables += [replace(part.read().unlabelled(), cells={}, linked={}, values=None) for part in parts]
            else:
                names = [part.shard.name for part in parts if part.shard]
                tables.append(Samples((files,), pack_keys(names), no_labels(len(names))))
        return concatenate(tables)

    def digest(self) -> str:
        facts = (
            (posixpath.basename(shard.name), shard.size, length) if shard else rows and rows.digest()
            for length, shard, _, _, rows in self.parts
        )
        return xxhash.xxh3_64_hexdigest(ascii((self.mark, *facts)).encode())


def joined_shards(glances: Sequence[Samples]) -> Samples:
    """One glance for the shards of several."""
    for glance in glances:
        _check_as_read(glance, glance.shards.glance)
    table = concatenate([replace(glance, shards=None) for glance in glances])
    parts = [part for glance in glances for part in glance.shards.parts]
    return replace(table, shards=Shards(parts, table, "".join(glance.shards.mark for glance in glances)))


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise unread_shards()


def _follow(value: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        value = value[name] if isinstance(value, dict) else getattr(value, name)
    return value


class _Column:
    """It gives one row at a time. Anything else is refused, as it would download every shard."""

    def __init__(self, shards: Shards, path: tuple[str, ...], model: Samples) -> None:
        self._shards, self._path, self._like = shards, path, _follow(model, path)
        vars(self).update({name: getattr(self._like, name, None) for name in ("ndim", "dtype", "type")})

    def __len__(self) -> int:
        return len(self._shards)

    def __getitem__(self, row: Any) -> Any:
        shards = self._shards
        if type(row) is int or isinstance(row, numbers.Integral):
            if int(row) < 0:  # padding, which needs only the right kind of value
                return self._like[row]
            number = shards.number(int(row))
            return _follow(shards.table(number), self._path)[int(row) - shards.starts[number]]
        if isinstance(row, slice) and row == slice(0):
            return self._like[row]
        if isinstance(row, np.ndarray) and row.dtype.kind in "iu":
            number = shards.number(row.min())
            if shards.parts[number].shard is None and row.max() < shards.starts[number + 1]:
                return _follow(shards.table(number), self._path)[row - shards.starts[number]]
        _refuse()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        _refuse()

    __array__ = __iter__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse  # type: ignore[assignment]


@dataclass(frozen=True, eq=False)
class ShardedSamples(Samples):
    """A split, or with a `route` its linked files. Fields read it by row as they do any other table."""

    route: tuple[str, ...] = ()

    @staticmethod
    def of(sets: Sequence[Samples]) -> "ShardedSamples":
        """From a split's sets, each of which is a glance at shards or an ordinary table."""
        model, parts, marks = concatenate([replace(table, shards=None) for table in sets]), list[Part](), ""
        for table, end in zip(sets, itertools.accumulate(map(len, sets))):
            if table.shards is None:
                parts.append(Part(len(table), rows=model.take(np.arange(end - len(table), end))))
                continue
            _check_as_read(table, table.shards.glance)
            parts, marks = parts + table.shards.parts, marks + table.shards.mark
        return _over(Shards(parts, model, marks), ())

    @property
    def folder(self) -> Any:
        return next(part.tables.folder for part in self.shards.parts if part.tables)

    @functools.cached_property
    def first_labels(self) -> Any:  # type: ignore[override]
        return _Column(self.shards, (*self.route, "first_labels"), self.shards.glance)

    def store(self, row: int) -> Store:
        if row < 0:
            return self.stores[0]
        number = self.shards.number(row)
        return _follow(self.shards.table(number), self.route).store(row - self.shards.starts[number])

    def shards_of(self, rows: Any) -> list[Shard]:
        return [shard for number in self.shards.numbers(rows) if (shard := self.shards.parts[number].shard)]

    def surveyed_rows(self) -> Any:
        chosen = np.unique(np.linspace(0, len(self.shards.parts) - 1, _SURVEYED).astype(int))
        return np.concatenate([np.arange(rows.start, rows.stop) for rows in map(self.shards.rows, chosen)])

    def whole(self) -> Samples:
        return self._whole

    @functools.cached_property
    def _whole(self) -> Samples:
        return _follow(self.shards.whole(), self.route)

    def digest(self) -> str:
        return self.shards.digest()

    def for_caching(self, made: dict[object, Any]) -> Samples:
        return self  # a member's version is its shard's, which is known


def _over(shards: Shards, route: tuple[str, ...]) -> ShardedSamples:
    like = _follow(shards.glance, route)

    def column(*path: str) -> Any:
        return _Column(shards, (*route, *path), shards.glance)

    lazy = {
        "keys": column("keys"),
        "labels": column("labels"),
        "values": None if like.values is None else column("values"),
        "columns": {name: column("columns", name) for name in like.columns if name != "store"},
        "cells": {name: column("cells", name) for name in like.cells},
        "linked": {name: _over(shards, (*route, "linked", name)) for name in like.linked},
    }
    return ShardedSamples(**vars(like) | lazy | {"shards": shards, "route": route})


def _check_as_read(table: Samples, read: Samples) -> None:
    """What a task does to the glance's rows would not reach those of the other shards."""
    now, then = ({"path": each.keys} | each.columns | each.cells for each in (table, read))
    if changed := [name for name in now if now[name] is not then.get(name)]:
        raise SettingError(
            f"This task makes or changes the samples' {changed[0]!r} from all of the data, which ShardSampler does not "
            "read ahead. Use another sampler."
        )
