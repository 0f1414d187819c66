"""The `filters` setting: which filter is for which split, and what the user is told of each."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from datamodules.errors import DataNotFoundError, SettingError, some, suggest
from datamodules.tables.filters import Filter
from datamodules.tables.table import Table

Scope = tuple[str, ...]
"""Nothing for all the data, a split, or a split and one of its named sets."""


@dataclass(frozen=True)
class Filters:
    scoped: tuple[tuple[Scope, Filter], ...] = ()

    @staticmethod
    def of(given: Any, scope: Scope = ()) -> "Filters":
        if isinstance(given, Mapping) and len(scope) < 2:
            parts = (Filters.of(own, (*scope, str(name))) for name, own in given.items())
            return Filters(tuple(each for part in parts for each in part.scoped))
        is_empty = given is None or (isinstance(given, Collection) and not len(given))
        return Filters(() if is_empty else ((scope, Filter.of(given)),))

    def __bool__(self) -> bool:
        return bool(self.scoped)

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for _, each in self.scoped for name in each.columns))

    def check_scopes(self, sets: Iterable[tuple[str, str]]) -> None:
        """`sets` are the data's own, each after its split."""
        known = {(split, name)[:depth] for split, name in sets for depth in range(3)}
        for scope in (scope for scope, _ in self.scoped if scope not in known):
            names = sorted(other[-1] for other in known if len(other) == len(scope) and other[:-1] == scope[:-1])
            raise SettingError(
                f"`filters` has the key {'/'.join(scope)!r}, but the data has only {some(names) or 'other splits'}."
                f"{suggest(scope[-1], names)} What `val_split` or `folds` holds out is filtered as 'train'."
            )

    def of_set(self, split: str, name: str, columns: Collection[str], *, trains: bool) -> Filter | None:
        """The filter for a set that has these `columns`. The data `trains` if it has a training split.

        Beside training data, a benchmark seldom has the columns, and scoring all of it hides nothing.
        """
        scope, found = next(((s, each) for s, each in self.scoped if s == (split, name)[: len(s)]), ((), None))
        if found is None or scope or not trains or not set(columns).isdisjoint(found.columns):
            return found
        return found if split == "train" else None

    def leave_out(self, table: Table) -> np.ndarray:
        """The rows that some filter drops. Their files need not exist."""
        usable = [each for _, each in self.scoped if set(each.columns) <= table.columns.keys()]
        return ~np.all([np.ones(len(table), bool), *(each.mask(table.columns, table.where) for each in usable)], axis=0)

    def report(self, split: str, name: str, counts: tuple[int, int] | None) -> tuple[str, bool]:
        """A sentence on how many of a set's rows match, if it was filtered, and whether that may surprise the user."""
        title = split if name == split else f"{split}/{name}"
        if counts is None:
            return f"{title} is not filtered.", False
        (kept, total), for_all = counts, not self.scoped[0][0]
        apart = " To filter only the training data, write filters={'train': [...]}." * (for_all and split != "train")
        if not kept:
            raise DataNotFoundError(f"None of the {total:,} rows of {title} matches `filters`. Loosen them.{apart}")
        text = f"`filters` keeps {kept:,} of the {total:,} rows of {title}."
        if apart and kept < total:
            return f"{text} Results cover only those.{apart} If this is meant, name {split!r} there too.", True
        return text, False
