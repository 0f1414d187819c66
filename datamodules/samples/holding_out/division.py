"""Dividing the training data by `val_split` or `folds`.

Related samples form a unit. Each class's units are put in an order that follows from their names alone, and that order
is cut. So neither `seed` nor the order of the rows counts, and a new file moves only what lies beside a cut.
"""

import functools
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from datamodules.errors import SettingError, some, warn
from datamodules.samples.class_map import fixed_classes
from datamodules.samples.holding_out.contents import Stored, first_copies, sample_names, store_ranks
from datamodules.samples.holding_out.grouping import GroupBy, group_names, joined, lowest, numbered
from datamodules.samples.sharded import joined_shards
from datamodules.samples.table import Samples, Splits, concatenate
from datamodules.storage.stores import hash_keys

_VALUE_BINS = 4
"""Between the first and last decile."""
_RELATED = "Copies of a file, its rows, a group that the data names and `group_by` each count as one."


@dataclass(frozen=True)
class Division:
    """The settings that divide the data. `labelled` gives a table the labels that folds share out, such as a mask's."""

    share: float
    folds: int | None
    fold: int
    group_by: GroupBy | None
    whole_classes: bool = False
    labelled: Callable[[Samples], Samples] = field(default=lambda table: table, compare=False)

    def __bool__(self) -> bool:
        return bool(self.share or self.folds)

    def __str__(self) -> str:
        return f"folds={self.folds}" if self.folds else f"val_split={self.share}"


@dataclass(eq=False)
class Pool:
    """The training data before it is divided.

    Attributes:
        stated: The data's own splits.
        held: The rows that were then held out, if any.
    """

    sets: dict[str, Samples]
    stated: list[str]
    stored: Stored
    held: np.ndarray | None = None

    @functools.cached_property
    def table(self) -> Samples:
        """A group may reach across named sets, so they are divided together."""
        return concatenate(list(self.sets.values()))

    @functools.cached_property
    def names(self) -> np.ndarray:
        return sample_names(self.table)

    @functools.cached_property
    def digest(self) -> str:
        return self.table.digest()

    @property
    def set_numbers(self) -> np.ndarray:
        return np.arange(len(self.sets)).repeat([len(table) for table in self.sets.values()])

    def units(self, division: Division) -> tuple[np.ndarray, np.ndarray]:
        """Each row's unit, and each unit's place in the order. That follows from the widest group that it has."""
        table, names = self.table, self.names
        kinds = [names + store_ranks(table), first_copies(table, self.stored)]
        if "group" in table.columns and not division.group_by:
            names = np.where(table.columns["group"], table.columns["group"].view(np.uint64), names)
            kinds.append(np.where(table.columns["group"], names, kinds[0]))
        if division.group_by:
            kinds.append(groups := numbered(found := group_names(table, division.group_by)))
            names = _hashes(list(dict.fromkeys(found)), table)[groups]
        if division.whole_classes:
            kinds.append(table.first_labels)
            names = _hashes([*table.names, ""])[table.first_labels]
        units = np.unique(joined(*kinds), return_inverse=True)[1]
        order = np.lexsort([lowest(units, store_ranks(table)), lowest(units, self.names), _mixed(lowest(units, names))])
        return units, np.argsort(order)


def by_shard(table: Samples) -> Samples:
    """Shards are held out whole, so each counts as one sample without a label."""
    return table if table.shards is None else table.shards.as_rows()


def check_divisible(sets: dict[str, Samples], division: Division) -> None:
    if not (sharded := [table for table in sets.values() if table.shards is not None]):
        return
    causes = {
        "`group_by` could tie samples of any two together": division.group_by,
        "val_split_by='class' would divide each": division.whole_classes,
        "the data gives each sample a fold": division.folds and any("fold" in table.columns for table in sharded),
        "some training sets are not shards": len(sharded) < len(sets),
        "there is only one": all(len(table.shards.parts) == 1 for table in sharded),
    }
    if cause := next((cause for cause, holds in causes.items() if holds), None):
        raise SettingError(
            f"Under ShardSampler, {division} holds out whole shards, but {cause}. "
            "Pass data={'train': ..., 'val': ...}."
        )


def held_out(pool: Pool, division: Division) -> np.ndarray:
    if division.folds and "fold" in pool.table.columns and not division.group_by:
        return _in_stated_fold(pool.table, division.folds, division.fold)
    units, places = pool.units(division)
    return (_in_fold if division.folds else _in_share)(pool, division, units, places)[units]


def _in_stated_fold(table: Samples, count: int, fold: int) -> np.ndarray:
    """The rows that the data's own folds put in this one. Those in none, as -1 says, always train."""
    folds = np.unique(table.columns["fold"][table.columns["fold"] >= 0])
    if len(folds) != count:
        raise SettingError(
            f"folds={count}, but the data's fold column has {len(folds)} folds. Set folds={len(folds)}, or divide "
            "it anew with columns={'fold': None}."
        )
    return table.columns["fold"] == folds[fold]


def _in_share(pool: Pool, division: Division, units: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Each class gives at least one unit, and keeps at least one."""
    table, whole = pool.table, division.whole_classes
    if whole and (count := len(table.used_labels())) < 4:
        raise SettingError(
            f"{division} holds out whole classes, which needs two for validation and two for training, "
            f"but the data has {count}. Set val_split_by='sample' to split within classes."
        )
    classes = table.has_target.astype(np.uint64) if whole else _classes(table)
    classes ^= pool.set_numbers.astype(np.uint64) << np.uint64(1)
    strata, several = _stratified(table, units, classes, 1 / division.share)
    before, counts = _counted(strata, places, np.ones(len(places)))
    least = 2 if whole and len(places) >= 4 else 1
    held = before < np.minimum(np.maximum(np.floor(counts * division.share + 0.5), least), counts - least)
    if not held.any():
        cause = "all classes are tied together" if whole else "every class has a single sample"
        fix = "val_split_by='sample'" if whole else "val_split=0"
        raise SettingError(f"{division} can hold nothing out: {cause}. {_RELATED} Set {fix}.")
    if not whole and not several and (alone := np.setdiff1d(table.used_labels(), table.labels[held[units]]).tolist()):
        warn(f"Not validating {some([table.names[at] for at in alone])}: too few samples are there to hold one out.")
    return held


def _in_fold(pool: Pool, division: Division, units: np.ndarray, places: np.ndarray) -> np.ndarray:
    count = division.folds or 1
    if len(places) < count:
        raise SettingError(
            f"{division} needs as many samples or groups, but there are {len(places)}. {_RELATED} Lower it."
        )

    def cut(strata: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        before, totals = _counted(strata, places, sizes)
        # Each class is cut a little apart from the others, so that their remainders go to different folds.
        offsets = np.where(sizes > 1, 0.5, (_mixed(strata & np.uint64(2**48 - 1)) >> np.uint64(44)) / 2**20)
        return ((before + offsets * sizes) * count // totals).astype(np.int64)

    alike = np.zeros(len(places), np.uint64)
    table = pool.table if division.whole_classes else division.labelled(pool.table)
    strata = alike if division.whole_classes else _stratified(table, units, _strata(table), count)[0]
    folds = cut(strata, np.bincount(units))
    return (folds if len(np.unique(folds)) == count else cut(alike, np.ones(len(places)))) == division.fold


def _counted(strata: np.ndarray, places: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each unit, the size of those before it in its stratum, and of the whole stratum."""
    strata = np.unique(strata, return_inverse=True)[1]
    order, totals, before = np.argsort(strata * len(places) + places), np.bincount(strata, sizes), np.zeros(len(places))
    before[order] = sizes[order].cumsum() - sizes[order]
    return before - (totals.cumsum() - totals)[strata], totals[strata]


def _stratified(table: Samples, units: np.ndarray, strata: np.ndarray, enough: float) -> tuple[np.ndarray, bool]:
    """Of each unit's strata, the one of which it holds the greatest share; and whether any unit has several.

    Such units would make many small strata, which cannot be cut evenly. Those without `enough` units become one.
    """
    kinds, strata = np.unique(strata, return_inverse=True)
    pairs, counts = np.unique(units * len(kinds) + strata, return_counts=True)
    units, strata = pairs // len(kinds), pairs % len(kinds)
    order = np.lexsort([(kinds[strata] >> np.uint64(48)) - np.log2(counts), units])
    strata = strata[order[np.diff(units, prepend=-1) > 0]]
    several = (np.bincount(units) > 1) | (table.labels.ndim == 2)
    return np.where(several & (np.bincount(strata)[strata] < enough), np.uint64(0), kinds[strata]), bool(several.any())


def _classes(table: Samples) -> np.ndarray:
    """A number for each row's rarest class, whose top bits say how often that doubled. So it seldom changes."""
    rarity = np.append(np.log2(table.label_counts() + 1), 63).astype(np.uint64)
    found = ((rarity << np.uint64(48)) + (_hashes([*table.names, ""]) >> np.uint64(16)))[table.labels]
    return found if found.ndim == 1 else found.min(1)


def _strata(table: Samples) -> np.ndarray:
    """Values are put in bins whose width is a power of two, so that a new row seldom moves their edges."""
    if table.values is None or not table.has_target.any():
        return _classes(table)
    values = table.values.reshape(len(table), -1)[:, 0].astype(np.float64)
    spread = np.ptp(np.quantile(np.nan_to_num(values, nan=0), (0.1, 0.9))) or 1
    return _mixed(np.floor(values / 2 ** np.floor(np.log2(spread / _VALUE_BINS))).view(np.uint64)) >> np.uint64(16)


def _hashes(names: list, table: Samples | None = None) -> np.ndarray:
    """A function may name a group by its folder, or by an object. Where either lies must not count."""
    roots = [re.escape(store.root) for store in table.stores] if table else []
    places = re.compile("|".join([*dict.fromkeys(roots), r" at 0x\w+"]))
    return hash_keys(os.fsencode(places.sub("", str(name))) for name in names)


def _mixed(hashes: np.ndarray) -> np.ndarray:
    """SplitMix64's last step. The lowest hash of a large unit is low, which would put it first."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        hashes = (hashes ^ hashes >> np.uint64(shift)) * np.uint64(factor)
    return hashes ^ hashes >> np.uint64(31)


def divided(splits: Splits, held: np.ndarray, *, open_classes: bool) -> Splits:
    """With these rows of the training sets as the validation split."""
    sets = splits["train"]
    marks = np.split(held, np.cumsum([len(by_shard(table)) for table in sets.values()])[:-1])
    if any(table.shards is not None for table in sets.values()):
        own = list(zip(sets.items(), marks))
        val = joined_shards([replace(t, shards=t.shards.only(rows)) for (_, t), rows in own])
        train = {name: replace(t, shards=t.shards.only(~rows)) for (name, t), rows in own}
        return splits | {"train": train, "val": {"val": val}}
    lost = any(len(t.take(~rows).used_labels()) < len(t.used_labels()) for t, rows in zip(sets.values(), marks))
    tables = fixed_classes(list(sets.values())) if lost and not open_classes else list(sets.values())
    val = concatenate([table.take(rows) for table, rows in zip(tables, marks)])
    return splits | {"train": {name: t.take(~rows) for name, t, rows in zip(sets, tables, marks)}, "val": {"val": val}}
