"""Which samples belong together, and so stay on one side of a split."""

import re
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow.compute as pc

from datamodules.errors import DataError, SettingError
from datamodules.sources.samples import Paths, Samples
from datamodules.tables.cells import as_text

GroupBy = str | Callable[[str], object]


def check_group_by(group_by: GroupBy | None) -> None:
    try:
        if group_by is not None and not callable(group_by):
            re.compile(group_by)
    except (re.error, TypeError) as error:
        raise SettingError(f"group_by={group_by!r} is not a regular expression: {error}.") from None


def as_column(group_by: GroupBy | None) -> list[str]:
    """The column to ask the sources for, unless it is plainly a pattern."""
    return [group_by] if isinstance(group_by, str) and not re.search(r"[\\[*+?^$|]", group_by) else []


def numbered(keys: Iterable[object]) -> np.ndarray:
    numbers: dict[object, int] = {}
    return np.fromiter((numbers.setdefault(key, len(numbers)) for key in keys), np.int64)


def groups_by(table: Samples, group_by: GroupBy) -> np.ndarray:
    """A number for each row's group. Text names a column if the table has one, and is else a pattern for paths."""
    if callable(group_by):
        return numbered(map(group_by, Paths(table)))
    if group_by in table.cells:
        cells = as_text(table.cells[group_by])
        if (empty := pc.index(cells, "").as_py()) >= 0:
            raise DataError(f"group_by={group_by!r} is empty for {table.path(empty)}. Fill it, or `exclude` the file.")
        return np.asarray(pc.index_in(cells, cells.unique()), np.int64)

    def key(path: str) -> object:
        if (match := re.search(group_by, path)) is None:
            raise SettingError(
                f"group_by={group_by!r} does not match {path}, and is not a column of the data. Name a column, or make "
                "it match every path."
            )
        return match.groups() or match[0]

    return numbered(map(key, Paths(table)))


def joined(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The smallest groups that keep both kinds of group whole."""
    groups = np.unique(first, return_inverse=True)[1]
    kinds = groups, np.unique(second, return_inverse=True)[1]
    while True:
        before = groups
        for kind in kinds:
            lowest = np.full(kind.max() + 1, len(groups))
            np.minimum.at(lowest, kind, groups)
            groups = lowest[kind]
        if np.array_equal(before, groups):
            return groups
