"""Keeps a model's held-out samples held out, and refuses to score it on those that it was trained on."""

import contextlib
import copy
import dataclasses
import warnings
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import numpy as np

from datamodules.errors import DataError, DataModulesError, SettingError, some
from datamodules.lightning.memory import Memory
from datamodules.lightning.plain_values import place_to_plain, spelt, to_plain
from datamodules.samples.catalog import Catalog
from datamodules.samples.holding_out import released_splits
from datamodules.samples.holding_out.division import Pool, by_shard
from datamodules.samples.holding_out.training_record import TrainingRecord
from datamodules.samples.places import is_shard
from datamodules.samples.table import Samples
from datamodules.settings import outline

if TYPE_CHECKING:
    from datamodules.tasks.base import DataModule

_SETTINGS = "val_split", "folds", "fold", "group_by", "val_split_by"
_USUAL_SHARES = 0.1, 0.2, 0.25, 0.3, 0.15, 0.05, 0.5
"""The first release did not store its `val_split`, so these are tried against its digest."""
_ON_PURPOSE = "To score trained samples on purpose, give them as training data, and ask for split='train'."


class CheckpointSplit:
    """That of the model which a DataModule serves."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self._migration: tuple[object, Memory] | None = None
        self._checked: dict[str, Catalog] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return CheckpointSplit, (self.memory,)

    def held_rows(self, dm: "DataModule", pool: Pool) -> np.ndarray | None:
        """None for other data, or where the user divides it otherwise."""
        memory = self._recorded(dm)
        was, now = _stored(dm, memory), _current(dm)
        if (record := memory.record) is None:
            return None
        if was | {"group_by": now["group_by"] and was["group_by"]} == now:
            return record.held_rows(pool, dm.make_division())
        if "group_by" in {*memory.unstored} - dm.checkpoint_memory.chosen and record.is_of(pool):
            raise SettingError(
                f"This data was divided with group_by={spelt(was['group_by'])}, but a checkpoint holds no code. To "
                "divide it another way, give `group_by` again, or assign None to do without."
            )
        return None

    def recall(self, dm: "DataModule", keep: Collection[str]) -> None:
        """If this is the model's own data, take over the settings that divided it, but for those in `keep`."""
        dm.read_catalog()
        memory, pool = self._recorded(dm), dm.catalog_reader.pool
        was = _stored(dm, memory)
        if any(name in keep and getattr(dm, name) != was[name] for name in ("val_split", "folds")):
            return
        if memory.record is not None and pool is not None and "val" not in pool.stated and memory.record.is_of(pool):
            was |= {"filters": memory.settings["filters"]} if "filters" in memory.settings else {}
            for name in was.keys() - {*keep, *memory.unstored}:
                setattr(dm, name, was[name])

    def check_held_out(self, dm: "DataModule", split: str) -> None:
        catalog, pool = dm.read_catalog(), dm.catalog_reader.pool
        if not len(table := by_shard(catalog.table(split))) or self._checked.get(split) is catalog:
            return
        memory = self._recorded(dm)
        divided = pool is not None and pool.held is not None and split == "val"
        was_sharded = "ShardSampler" in str(memory.settings.get("sampler"))
        if divided and was_sharded != dm.make_request().sharded and _is_in_place(dm, memory) and _has_shards(catalog):
            raise DataError(
                f"The model was trained {'with' if was_sharded else 'without'} ShardSampler, which holds out whole "
                f"shards where other samplers hold out samples, so val has trained samples now. Give its own "
                f"sampler={spelt(memory.settings.get('sampler'))}."
            )
        if memory.record is None:
            if (divided or split == "train") and memory.digest and _is_in_place(dm, memory):
                raise DataError(
                    "The data has changed since the model was trained on it, and a checkpoint of that release does "
                    f"not say which files it held out. Undo the change, or give only new files. {_ON_PURPOSE}"
                )
        elif not _is_meant(dm, split, memory.record) and len(
            rows := _scored(table, memory.record.trained_rows(table, pool if divided else None))
        ):
            own = [f"{name}={spelt(was)}" for name, was in _stored(dm, memory).items() if was and was != "class"]
            fix = f"Give its own {', '.join(own)} with the training data" if memory.record.held else "Give other files"
            raise DataError(
                f"The model was trained on at least {len(rows):,} of the {len(table):,} samples that are to be scored, "
                f"such as {some([table.path(row) for row in rows[:3]])}, so they are not held out. {fix}, or `exclude` "
                f"those. {_ON_PURPOSE}"
            )
        self._checked[split] = catalog

    def _recorded(self, dm: "DataModule") -> Memory:
        """The memory of an earlier release gains its record, if this is its data."""
        if self.memory.record is not None:
            return self.memory
        if self._migration is None or self._migration[0] != outline(dm.data):
            with warnings.catch_warnings(action="ignore"):
                self._migration = outline(dm.data), _migrated(dm, self.memory)
        return self._migration[1]


def _has_shards(catalog: Catalog) -> bool:
    return all(is_shard(store.root) for store in catalog.table("train").stores)


def _scored(table: Samples, rows: np.ndarray) -> np.ndarray:
    """In retrieval that is the queries. A gallery may well be the training images, as for k-NN."""
    return rows[table.columns["query"][rows]] if "query" in table.columns else rows


def _is_meant(dm: "DataModule", split: str, record: TrainingRecord) -> bool:
    """Whether the user has named the whole training set, of which nothing was held out, as this split."""
    named = split != "train" and (dm.catalog_reader.pool is None or split in dm.catalog_reader.pool.stated)
    return (
        named and not record.held and [table.digest() for table in dm.read_catalog().as_read(split)] == [record.digest]
    )


class _AsReleased(CheckpointSplit):
    def held_rows(self, dm: "DataModule", pool: Pool) -> np.ndarray:
        return released_splits.held_out(pool, dm.make_division(), dm.make_request())


def _migrated(dm: "DataModule", memory: Memory) -> Memory:
    other, stored = copy.copy(dm), _stored(dm, memory)
    other.catalog_reader.checkpoint_split = _AsReleased(memory)
    tries = [{name: value for name, value in stored.items() if name not in memory.unstored}]
    if not memory.preprocessing:
        tries = [{}, *tries, *({"val_split": share} for share in _USUAL_SHARES)] if memory.digest else []
    for settings in tries:
        vars(other).update(settings)
        with contextlib.suppress(DataModulesError):
            other.catalog_reader.adopt_classes(memory.classes, resuming=True)
            catalog = other.read_catalog()
            if other.catalog_reader.pool is None:
                break
            if catalog.digest("train") == memory.digest if memory.digest else _is_in_place(dm, memory):
                record = TrainingRecord.of(other.catalog_reader.pool, catalog)
                return dataclasses.replace(memory, settings=memory.settings | _current(other), record=record)
            if "val" in other.catalog_reader.pool.stated:
                break
    return memory


def _current(dm: "DataModule") -> dict[str, Any]:
    return {name: to_plain(getattr(dm, name), name, []) for name in _SETTINGS if hasattr(dm, name)}


def _stored(dm: "DataModule", memory: Memory) -> dict[str, Any]:
    usual = {each.name: each.default for each in dataclasses.fields(dm) if each.name in _SETTINGS}
    return {name: memory.settings.get(name, default) for name, default in usual.items()}


def _is_in_place(dm: "DataModule", memory: Memory) -> bool:
    return "data" not in memory.unstored and place_to_plain(dm.data, "data", []) == memory.settings.get("data")
