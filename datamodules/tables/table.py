"""Rows and columns, whatever they were read from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from datamodules.errors import DataError
from datamodules.storage.stores import Store
from datamodules.tables.cells import BadCell, as_text, shown

REST = "rest of the line"
"""In a list without a header, the column of whatever follows the path."""


@dataclass(frozen=True)
class Dialect:
    """How a table's file is written.

    Attributes:
        format: "lines" are a path and whatever follows it, as the columns `path` and REST.
        encoding: Python's name for it. None is UTF-8 or UTF-16, as the file's first bytes say.
        separator: A space stands for any run of spaces and tabs.
        skip: The lines above the header, or above the first row if there is none.
        names: The columns of a file that has no header.
        ids: Whether a line's first word is its file, which then needs no extension.
        quoted: Whether all that follows a line's path is one cell in quotes.
        plain_quotes: Whether quotes are part of the text, so that every separator parts two cells.
        records: The keys that lead to a JSON document's rows.
        keys: What the keys are, if the rows are a mapping.
        classes: The key under which a JSON document lists the class names.
        segments: Whether each timed part that a record lists is a row of its own.
    """

    format: Literal["csv", "lines", "json", "jsonl", "coco", "coco_captions", "parquet"] = "csv"
    encoding: str | None = None
    separator: str = ","
    skip: int = 0
    names: Sequence[str] = ()
    ids: bool = False
    quoted: bool = False
    plain_quotes: bool = False
    records: Sequence[str] = ()
    keys: Literal["path", "id", "split", "label"] | None = None
    classes: str | None = None
    segments: bool = False


@dataclass(frozen=True)
class Table:
    """
    Attributes:
        where: For messages.
        columns: Arrow arrays. Those of a CSV file hold the cells as written, so `007` stays `007`.
        numbers: Each row's line or record number.
        classes: The class names in order, for each column whose source lists them.
        class_ids: The file's own id for each class of its objects.
        stores: For each column that holds the images themselves, where to read them. Its cells are then their keys.
        unused: Sentences about what the file holds besides the table.
    """

    where: str
    columns: dict[str, Any]
    numbers: np.ndarray
    classes: dict[str, list[str]] = field(default_factory=dict)
    class_ids: dict[str, Any] = field(default_factory=dict)
    stores: dict[str, Store] = field(default_factory=dict)
    dialect: Dialect = Dialect()
    unused: tuple[str, ...] = ()

    @property
    def separator(self) -> str:
        return "" if self.dialect.quoted else self.dialect.separator

    def __len__(self) -> int:
        return len(self.numbers)

    def text(self, name: str, rows: int | None = None) -> Any:
        return as_text(self.columns[name][:rows])

    def fault(self, row: int, message: str) -> DataError:
        return DataError(f"{self.where}, row {self.numbers[row]}: {message}.")

    def convert(self, name: str, role: str, parse: Callable[[Any], np.ndarray], expected: str) -> np.ndarray:
        try:
            return parse(self.columns[name])
        except BadCell as bad:
            fix = f"Correct it, or ignore the column with columns={{{role!r}: None}}"
            raise self.fault(bad.row, f"{name}={shown(self.text(name)[bad.row])} is not {expected}. {fix}") from None


def numbered(where: str, columns: dict[str, Any], **more: Any) -> Table:
    """A table whose rows are counted from 1."""
    count = max(map(len, columns.values()), default=0)
    return Table(where, columns, np.arange(1, count + 1, dtype=np.int32), **more)
