"""A table's objects as flat arrays, whether it has a row for each object or lists in a row for each image."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError
from datamodules.samples import rules
from datamodules.samples.targets import listed_in
from datamodules.tables.annotations.columns import LABEL_FILE
from datamodules.tables.cells import (
    SEVERAL,
    TEXT,
    BadCell,
    as_numbers,
    as_text,
    is_list,
    is_text,
    matching,
    shown,
)
from datamodules.tables.table import Table

_BETWEEN = rf"(array|tensor|np\.(float|int)\d+)\(|[\s,;|\[\](){SEVERAL}]"


class Boxes(NamedTuple):
    """Each object's row of the table, and its four numbers as they are written."""

    table: Table
    rows: np.ndarray
    numbers: np.ndarray

    def column(self, name: str | None) -> Any:
        """A value for each object, or None if there is no such column. A plain cell holds for all of its row's."""
        if name not in self.table.columns:
            return None
        column, counts = self.table.columns[name], np.bincount(self.rows, minlength=len(self.table))
        if is_text(column.type) and len(self.rows) and matching(column.take(self.rows), r"(?s)\[.*\]").all():
            column = pa.array(map(listed_in, as_text(column).to_pylist()), pa.large_list(TEXT))
        if not is_list(column.type):
            return column.take(self.rows)
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        if len(odd := np.flatnonzero((lengths != counts) & (counts > 0))):
            raise fault(self.table, odd[0], f"it has {counts[odd[0]]} boxes, but {lengths[odd[0]]} in {name!r}")
        return (column if (lengths == counts).all() else column.filter(counts > 0)).flatten()

    def values(self, name: str | None, parse: Any, expected: str, absent: Any) -> np.ndarray:
        if (column := self.column(name)) is None or not len(column):
            return np.full(len(self.rows), absent)
        return _parsed(self.table, str(name), column, self.rows, parse, expected)

    def shapes(self, name: str | None) -> Any:
        """As JSON, in a dictionary. A row's cell of text is one object's."""
        if name in self.table.columns and is_text((column := self.table.columns[name]).type):
            column = column.take(self.rows)
        elif (column := self.column(name)) is None:
            column = pa.nulls(len(self.rows), TEXT)
        if pa.types.is_nested(column.type):
            column = pa.array(map(json.dumps, column.to_pylist()), TEXT)
        return column if pa.types.is_dictionary(column.type) else as_text(column).dictionary_encode()


def place_of(table: Table, row: int) -> str:
    if LABEL_FILE in table.columns:
        return table.columns[LABEL_FILE][row].as_py()
    return f"{table.where}, row {table.numbers[row]}"


def fault(table: Table, row: int, message: str) -> DataError:
    return DataError(f"{place_of(table, row)}: {message}. Correct it.")


def read_boxes(table: Table, names: Sequence[str]) -> Boxes:
    """`names` are four columns, or one that has all the numbers. Empty cells mean no object."""
    if len(names) not in (1, 4):
        raise DataError(f"`box` names {list(names)} of {table.where}. Give one column or four.")
    parts = [_numbers(table, name, several=len(names) == 1) for name in names]
    counts = np.stack([np.bincount(rows, minlength=len(table)) for rows, _ in parts])
    if len(odd := np.flatnonzero((counts != counts[0]).any(0) | (counts.sum(0) % 4 > 0))):
        cells = ", ".join(f"{name}={shown(table.text(name)[odd[0]])}" for name in names)
        raise fault(table, odd[0], f"{cells} is not four numbers for each box")
    numbers = np.stack([values for _, values in parts], axis=1).reshape(-1, 4)
    return Boxes(table, parts[0][0][:: 4 // len(names)], numbers)


def numbers_by_row(table: Table, name: str | None) -> np.ndarray:
    """0 where there is none."""
    found = np.zeros(len(table))
    if name in table.columns:
        rows, numbers = _numbers(table, name, several=False)
        found[rows] = numbers
    return found


def _numbers(table: Table, name: str, *, several: bool) -> tuple[np.ndarray, np.ndarray]:
    """All that a column holds, however deep its lists are, each after its row."""
    column, rows = _flattened(rules.column(table, name), np.arange(len(table)))
    if is_text(column.type) and (several or matching(column[:64].fill_null(""), r"\[.*").any()):
        words = pc.ascii_split_whitespace(pc.replace_substring_regex(as_text(column), _BETWEEN, " "))
        column, rows = _flattened(words, rows)
    numbers = _parsed(table, name, column, rows, as_numbers, "a number")
    if np.isinf(numbers).any():
        raise fault(table, rows[np.isinf(numbers).argmax()], f"{name} is infinite")
    return rows[~np.isnan(numbers)], numbers[~np.isnan(numbers)]


def _flattened(column: Any, rows: np.ndarray) -> tuple[Any, np.ndarray]:
    while is_list(column.type):
        column, rows = column.flatten(), rows.repeat(pc.list_value_length(column).fill_null(0).to_numpy())
    return column, rows


def _parsed(table: Table, name: str, column: Any, rows: np.ndarray, parse: Any, expected: str) -> np.ndarray:
    try:
        return parse(column)
    except BadCell as bad:
        raise fault(table, rows[bad.row], f"{name}={shown(column[bad.row])} is not {expected}") from None
