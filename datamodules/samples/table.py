"""The table that every source becomes."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, overload

import numpy as np
import pyarrow as pa
import xxhash

from datamodules.errors import DataError, SettingError, some
from datamodules.storage import parallel
from datamodules.storage.stores import Store
from datamodules.tables.cells import as_text
from datamodules.tables.cells import joined as cells_joined

UNLABELLED = -1
CAPTIONS = "<captions>"
"""In `Samples.cells`, each image's list of texts. No column of the user's has this name."""
Codes = dict[int, int | str | None]
"""For each value or colour that masks store: a class index, a class name, or None for ignored pixels."""
COLOUR = 1 << 24
"""Added to a packed colour, so that black differs from the value 0."""
_BLOCK = 65_536
# What a row holds when it is joined with rows that have a column it lacks.
_ABSENT = {"store": 0, "first_frame": 0, "frame_count": -1, "camera": -1, "query": True, "gallery": True}
_ABSENT |= {"group": 0, "image": 0, "fold": -1}


class Note(NamedTuple):
    """Something that was understood, or left unused. It is `serious` if using it could have changed the result."""

    heading: str
    text: str
    serious: bool = False


def first_few(texts: list[str], most: int = 12) -> list[str]:
    """A thousand shards may each have something to say."""
    return texts[:most] + [f"And {len(texts) - most:,} more such notes."] * (len(texts) > most)


def unused(text: str) -> Note:
    """For what cannot change a label, a split or a group."""
    return Note("unused", text)


@dataclass(frozen=True, eq=False)
class Samples:
    """One split's samples, packed in arrays: workers that read Python objects would copy the pages that hold them.

    Attributes:
        stores: Where the samples live. The "store" column picks one; without it, the first.
        keys: Each sample's path in its store, as bytes.
        labels: Positions in `names`: `[N]`, or `[N, most]` for multi-label data, filled with UNLABELLED.
        naming: "sorted" for names found in the data, "given" where the data orders its classes itself,
            "indices" for whole numbers that are class indices.
        columns: Other facts by row: "start" and "end" in seconds, "start_frame" and "end_frame" of a video file,
            "first_frame" and "frame_count" of a folder of frames and its "frame_rate", "window" for a window's number
            in its video, "camera", "box", "query" and "gallery", "truth", the data's own "fold", and "group": a hash
            that related samples share, or 0, as "image" is for rows that show the same picture.
        cells: The columns that `Request.cells` and `Request.extras` ask for, as Arrow arrays.
        linked: For each of `Request.linked`, a table of those files, row for row. An empty key is no file, and an
            image's further masks are under "mask 2" and so on.
        codes: What the masks' values mean, if they are not class indices.
        class_ids: The data's own id for each class name, where it has such.
        stream: An iterable dataset, which has no rows.
        values: Numbers to regress: float32 `[N]` or `[N, K]`, with NaN where one is missing. There are then no labels.
        value_names: The columns that they came from.
        written: The label columns as an Arrow table, until a target says what their cells mean.
        notes: What the summary says of the source.
        shards: Under ShardSampler, those that hold the samples. The rows here are then only a glance at a few of them,
            until the catalog makes a `ShardedSamples` of it.
    """

    stores: tuple[Store, ...]
    keys: Any
    labels: np.ndarray
    names: list[str] = field(default_factory=list)
    naming: Literal["sorted", "given", "indices"] = "sorted"
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    cells: dict[str, Any] = field(default_factory=dict)
    linked: dict[str, "Samples"] = field(default_factory=dict)
    stream: Any = None
    values: np.ndarray | None = None
    value_names: tuple[str, ...] = ()
    written: Any = None
    notes: tuple[Note, ...] = ()
    codes: Codes | None = None
    shards: Any = None
    class_ids: dict[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def count(self) -> int:
        """The samples, with those that are still in their shards."""
        return len(self if self.shards is None else self.shards)

    def whole(self) -> "Samples":
        """With every row in memory, for which all shards are read."""
        return self if self.shards is None else self.shards.whole()

    def at_hand(self) -> "Samples":
        """The rows that are in memory: all, or of shards a glance."""
        return self if self.shards is None else self.shards.glance

    def surveyed_rows(self) -> Any:
        """Those among which a survey picks. Of shards, it reads only a few."""
        return range(len(self))

    def changed(self, step: Callable[["Samples"], "Samples"]) -> "Samples":
        """After a step that keeps the rows. A shard goes through it when it arrives, so it has to be picklable."""
        return step(self) if self.shards is None else replace(step(self), shards=self.shards.then(step))

    @property
    def first_labels(self) -> np.ndarray:
        return self.labels if self.labels.ndim == 1 else self.labels[:, 0]

    @property
    def has_target(self) -> np.ndarray:
        """Which rows have a label or a value."""
        if self.values is None:
            return self.first_labels != UNLABELLED
        return ~np.isnan(self.values if self.values.ndim == 2 else self.values[:, None]).all(1)

    def noting(self, *notes: Note) -> "Samples":
        return replace(self, notes=self.notes + notes)

    def unlabelled(self) -> "Samples":
        return replace(self, labels=no_labels(len(self)), names=[], naming="sorted", written=None)

    def with_written(self, columns: dict[str, Any], where: str, separator: str = "") -> "Samples":
        return replace(self, written=pa.table(columns, metadata={"where": os.fsencode(where), "separator": separator}))

    def key(self, row: int) -> str:
        return os.fsdecode(self.keys[row].as_py())

    def store(self, row: int) -> Store:
        return self.stores[self.columns["store"][row] if "store" in self.columns else 0]

    def path(self, row: int) -> str:
        return self.store(row).locate(self.key(row))

    def get(self, column: str, row: int) -> Any:
        return self.columns[column][row] if column in self.columns else _ABSENT.get(column, np.nan)

    def column(self, name: str) -> np.ndarray:
        return self.columns[name] if name in self.columns else np.full(len(self), _ABSENT.get(name, np.nan))

    def with_columns(self, **columns: Any) -> "Samples":
        filled = {name: np.full(len(self), v) if np.isscalar(v) else np.asarray(v) for name, v in columns.items()}
        return replace(self, columns=self.columns | filled)

    def take(self, rows: np.ndarray) -> "Samples":
        """The rows at these positions, or where this mask is true."""
        if self.shards is not None:
            raise unread_shards()
        if rows.dtype == bool:
            if rows.all():
                return self
            rows = np.flatnonzero(rows)
        return replace(
            self,
            keys=self.keys.take(rows),
            labels=self.labels[rows],
            columns={name: column[rows] for name, column in self.columns.items()},
            cells={name: column.take(rows) for name, column in self.cells.items()},
            linked={name: table.take(rows) for name, table in self.linked.items()},
            values=None if self.values is None else self.values[rows],
            written=None if self.written is None else self.written.take(rows),
        )

    def relabelled(self, names: list[str], mapping: Sequence[int] | np.ndarray) -> "Samples":
        """Move label `i` to `mapping[i]`."""
        table = np.append(np.asarray(mapping, np.int32), np.int32(UNLABELLED))
        return replace(self, labels=table[self.labels], names=names)

    def used_labels(self) -> np.ndarray:
        return np.flatnonzero(self.label_counts()) if self.shards is None else np.arange(len(self.names))

    def label_counts(self) -> np.ndarray:
        return np.bincount(self.labels[self.labels >= 0], minlength=len(self.names))

    def for_caching(self, made: dict[object, Any]) -> "Samples":
        """With each store as it stands now, for one cached pass."""
        stores = tuple(parallel.each(lambda store: store.for_caching(made), self.stores, "Checking sources"))
        return replace(self, stores=stores, linked={name: t.for_caching(made) for name, t in self.linked.items()})

    @property
    def all_stores(self) -> list[Store]:
        return [store for table in (self, *self.linked.values()) for store in table.stores]

    def digest(self) -> str:
        """Identifies the keys, their order and their labels, wherever the data is mounted."""
        digest = xxhash.xxh3_64(np.ascontiguousarray(self.labels, "<i4").tobytes())
        for start in range(0, len(self), _BLOCK):
            digest.update(b"\n".join([*self.keys[start : start + _BLOCK].to_pylist(), b""]))
        if self.values is not None:
            digest.update(np.where(np.isnan(self.values), np.nan, self.values).astype("<f4").tobytes())
        for start in range(0, len(self), _BLOCK) if CAPTIONS in self.cells else ():
            digest.update("\n".join(as_text(self.cells[CAPTIONS][start : start + _BLOCK]).to_pylist()).encode())
        if "window" in self.columns:
            digest.update(np.stack([self.columns["start"], self.columns["end"]]).round(3).astype("<f8").tobytes())
        return digest.hexdigest()


Splits = dict[str, dict[str, Samples]]
"""Each split's sets by name. A split with a single unnamed set has it under the split's own name."""


def unread_shards() -> SettingError:
    return SettingError(
        "This needs a fact about every sample at once, but under ShardSampler the samples stay in their shards until "
        "their turn comes. Use another sampler for it, which indexes all the data."
    )


def pack(red: Any, green: Any, blue: Any) -> Any:
    return COLOUR | red << 16 | green << 8 | blue


def no_labels(count: int) -> np.ndarray:
    return np.full(count, UNLABELLED, np.int32)


def pack_keys(keys: Sequence[str]) -> Any:
    return pa.chunked_array([pa.array(map(os.fsencode, keys), pa.large_binary(), size=len(keys))])


def iter_keys(keys: Any) -> Iterator[bytes]:
    for start in range(0, len(keys), _BLOCK):
        yield from keys[start : start + _BLOCK].to_pylist()


def from_names(store: Store, keys: Sequence[str], labels: Sequence[str] | None) -> Samples:
    """Samples with one label name each, or none."""
    if labels is None:
        return Samples((store,), pack_keys(keys), no_labels(len(keys)))
    names = sorted(set(labels))
    position = {name: index for index, name in enumerate(names)}
    return Samples((store,), pack_keys(keys), np.array([position[name] for name in labels], np.int32), names)


def concatenate(parts: Sequence[Samples]) -> Samples:
    """Join tables, matching their labels by name."""
    if len(parts) == 1:
        return parts[0]
    if any(part.shards is not None for part in parts):
        raise unread_shards()
    if any(part.stream is not None for part in parts):
        raise DataError("An iterable dataset cannot be joined with other sources. Chain them inside one dataset.")
    names = list(dict.fromkeys(name for part in parts for name in part.names))
    position = {name: index for index, name in enumerate(names)}
    labels = [part.relabelled(names, [position[name] for name in part.names]).labels for part in parts]
    stores = list({id(store): store for part in parts for store in part.stores}.values())
    slot = {id(store): index for index, store in enumerate(stores)}
    columns = {}
    for name in {name for part in parts for name in part.columns} - {"store"}:
        tail = next(part.columns[name].shape[1:] for part in parts if name in part.columns)
        columns[name] = np.concatenate(
            [part.columns.get(name, np.full((len(part), *tail), _ABSENT.get(name, np.nan))) for part in parts]
        )
    if len(stores) > 1:
        slots = [np.array([slot[id(store)] for store in part.stores], np.int32)[part.column("store")] for part in parts]
        columns["store"] = np.concatenate(slots)
    keys = pa.chunked_array([chunk for part in parts for chunk in part.keys.chunks], pa.large_binary())
    namings = {part.naming for part in parts if part.names}
    layers = dict.fromkeys(name for part in parts for name in part.linked if name.startswith("mask "))
    parts = [replace(p, linked=p.linked | {n: _no_files(p) for n in layers if n not in p.linked}) for p in parts]
    if len({frozenset([*part.cells, *part.linked]) for part in parts}) > 1:
        found = some([f"{part.stores[0].root} has {[*part.cells, *part.linked]}" for part in parts])
        raise DataError(f"The sources of one split differ in their columns: {found}. Give them all the same.")
    cells = {name: pa.chunked_array([cells_joined([part.cells[name] for part in parts])]) for name in parts[0].cells}
    linked = {name: concatenate([part.linked[name] for part in parts]) for name in parts[0].linked}
    naming = namings.pop() if len(namings) == 1 else "sorted"
    notes = tuple(dict.fromkeys(note for part in parts for note in part.notes))
    joined = Samples(tuple(stores), keys, stack_labels(labels), names, naming, columns, cells, linked, notes=notes)
    if any(part.codes != parts[0].codes for part in parts):
        raise DataError("The sources of one split number their masks differently. Give them as named sets instead.")
    ids = {name: own for part in reversed(parts) for name, own in part.class_ids.items()}
    joined = replace(joined, codes=parts[0].codes, class_ids=ids)
    valued = next((part for part in parts if part.values is not None), None)
    if valued is None:
        return joined
    values = np.concatenate([with_values_like(part, valued).values for part in parts])  # type: ignore[misc]
    return replace(joined, values=values, value_names=valued.value_names)


def _no_files(samples: Samples) -> Samples:
    return from_names(samples.stores[0], [""] * len(samples), None)


def with_values_like(samples: Samples, model: Samples) -> Samples:
    """`samples` with as many values a row as `model` has. Unlabelled ones get NaN."""
    assert model.values is not None
    if samples.values is None and samples.written is None and not samples.has_target.any():
        values = np.full((len(samples), *model.values.shape[1:]), np.nan, np.float32)
        return replace(samples.unlabelled(), values=values, value_names=model.value_names)
    if samples.values is not None and samples.values.ndim == model.values.ndim == 1:
        return samples
    if samples.values is None or sorted(samples.value_names) != sorted(model.value_names):
        found = "classes" if samples.values is None else f"the values {list(samples.value_names)}"
        raise DataError(
            f"{samples.stores[0].root} has {found}, but {model.stores[0].root} has the values "
            f"{list(model.value_names)}. Give every source the same kind of target, and set `target` to it."
        )
    order = [samples.value_names.index(name) for name in model.value_names]
    return replace(samples, values=samples.values[:, order], value_names=model.value_names)


def stack_labels(blocks: Sequence[np.ndarray]) -> np.ndarray:
    if all(block.ndim == 1 for block in blocks):
        return np.concatenate(blocks)
    wide = [block[:, None] if block.ndim == 1 else block for block in blocks]
    most = max(block.shape[1] for block in wide)
    return np.concatenate([np.pad(b, ((0, 0), (0, most - b.shape[1])), constant_values=UNLABELLED) for b in wide])


class Paths(Sequence[str]):
    """A split's paths. They are made on demand, as a list of millions of strings would be large."""

    def __init__(self, samples: Samples, rows: range | None = None) -> None:
        self._samples, self._rows = samples, range(len(samples)) if rows is None else rows

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        rows = self._rows[index]
        return [self._samples.path(row) for row in rows] if isinstance(rows, range) else self._samples.path(rows)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"Paths({len(self):,}: {self[:3]}{' ...' if len(self) > 3 else ''})"
