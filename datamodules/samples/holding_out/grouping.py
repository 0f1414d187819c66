"""Which samples belong together, and so stay on one side of a split."""

import re
from collections.abc import Callable, Iterable

import numpy as np

from datamodules.errors import DataError, SettingError
from datamodules.samples.table import Paths, Samples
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


def group_names(table: Samples, group_by: GroupBy) -> list[object]:
    """Each row's group. Text names a column if the table has one, and is else a pattern for paths."""
    if callable(group_by):
        return list(map(group_by, Paths(table)))
    if group_by in table.cells:
        cells = as_text(table.cells[group_by]).to_pylist()
        if "" in cells:
            path = table.path(cells.index(""))
            raise DataError(f"group_by={group_by!r} is empty for {path}. Fill it, or `exclude` the file.")
        return cells

    def key(path: str) -> object:
        if (match := re.search(group_by, path)) is None:
            raise SettingError(
                f"group_by={group_by!r} does not match {path}, and is not a column of the data. Name a column, or make "
                "it match every path."
            )
        return match.groups() or match[0]

    return list(map(key, Paths(table)))


def joined(first: np.ndarray, *others: np.ndarray) -> np.ndarray:
    """The smallest groups that keep every kind of group whole."""
    kinds = [np.unique(kind, return_inverse=True)[1] for kind in (first, *others)]
    groups, kinds = kinds[0], [kind for kind in kinds if kind.max() + 1 < len(kind)]
    while True:
        before = groups
        for kind in kinds:
            groups = lowest(kind, groups)[kind]
        if np.array_equal(before, groups):
            return groups


def lowest(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Each group's lowest value."""
    found = np.full(groups.max() + 1, values.max())
    np.minimum.at(found, groups, values)
    return found
