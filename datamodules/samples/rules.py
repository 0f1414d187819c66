"""A manifest's rule gives a value for each sample: from a column or the sample's path, through a few steps."""

import contextlib
import os
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError, suggest
from datamodules.samples.schema import Rule, as_list
from datamodules.samples.table import Samples
from datamodules.tables.cells import TEXT, as_numbers, as_text, whole
from datamodules.tables.table import Table

_BYTES = pa.large_binary()
_SLOT = r"\{([^{}:]+)(?::(\d{1,2}))?\}"


@dataclass(frozen=True)
class Rows:
    """A source's table and its files, row for row. Files that no table lists have a table without columns."""

    table: Table
    files: Samples

    def take(self, rows: np.ndarray) -> "Rows":
        return Rows(take(self.table, rows), self.files.take(rows))


def take(table: Table, rows: np.ndarray) -> Table:
    if rows.dtype == bool and rows.all():
        return table
    rows = np.flatnonzero(rows) if rows.dtype == bool else rows
    return replace(
        table, columns={name: c.take(rows) for name, c in table.columns.items()}, numbers=table.numbers[rows]
    )


def steps_of(rule: Rule) -> Mapping[str, Any]:
    return {"column": rule} if isinstance(rule, str) else rule


def columns_in(rule: Rule | list[str]) -> list[str]:
    if isinstance(rule, list):
        return rule
    steps = steps_of(rule)
    return [*as_list(steps.get("column")), *(name for name, _ in re.findall(_SLOT, steps.get("text", "")))]


def column(table: Table, name: str, files: Samples | None = None) -> Any:
    """`<table>` and `<root>` are the names of the table's file and of the folder or archive."""
    if name == "<table>" or (name == "<root>" and files is not None):
        place = table.where if name == "<table>" or files is None else files.stores[0].root
        return pa.repeat(pa.scalar(posixpath.basename(place), TEXT), len(table))
    if name not in table.columns:
        raise DataError(
            f"{table.where} has no column {name!r}.{suggest(name, table.columns)} It has {list(table.columns)}."
        )
    return table.columns[name]


def value(rule: Rule, table: Table, files: Samples | None = None) -> Any:
    """A column as it is, or else bytes, as paths are. They are null where a path or cell does not fit the rule."""
    steps = steps_of(rule)
    if "text" in steps:
        cells = _filled_in(steps["text"], table, files)
    elif "column" in steps:
        cells = column(table, steps["column"], files)
    elif files is not None:
        cells = whole(files.keys)
    else:
        raise DataError(f"The rule {dict(steps)} for {table.where} needs a `column` or a `text`.")
    if "folder" in steps:
        cells = _folder(as_bytes(cells), steps["folder"])
    if "pattern" in steps:
        parts = extract(as_bytes(cells), steps["pattern"])
        if (name := steps.get("part", next(iter(parts)))) not in parts:
            raise DataError(f"The pattern {steps['pattern']!r} has no part called {name!r}. Correct the manifest.")
        cells = parts[name]
    if "then" in steps:
        cells = pc.if_else(cells.is_valid(), pa.scalar(os.fsencode(steps["then"]), _BYTES), None)
    if "else" in steps:
        cells = as_bytes(cells).fill_null(os.fsencode(steps["else"]))
    if "replace" in steps:
        try:
            cells = pc.replace_substring_regex(as_bytes(cells), *steps["replace"])
        except (pa.ArrowInvalid, TypeError) as error:
            raise DataError(f"replace={steps['replace']} is not a pattern and its replacement ({error}).") from None
    return cells


def as_bytes(cells: Any) -> Any:
    return cells if cells.type == _BYTES else as_text(cells).cast(_BYTES)


def as_cells(cells: Any) -> Any:
    """The result of a rule, as a table would hold it."""
    return as_text(cells.cast(TEXT)) if cells.type == _BYTES else cells


def as_names(cells: Any) -> tuple[np.ndarray, list[str]]:
    """Each row's position among the sorted names, or -1 where it has none."""
    encoded = as_bytes(cells).fill_null(b"").dictionary_encode()
    found = list(map(os.fsdecode, encoded.dictionary.to_pylist()))
    position = {name: at for at, name in enumerate(sorted(filter(None, found)))}
    return np.array([position.get(name, -1) for name in found], np.int32)[encoded.indices.to_numpy()], list(position)


def extract(cells: Any, pattern: str) -> dict[str, Any]:
    """The named groups of a search in each cell, or else the first group or the whole match."""
    search = re.compile(pattern)
    with contextlib.suppress(pa.ArrowInvalid):  # Arrow is much faster, but lacks some of Python's patterns
        if search.groupindex and pc.string_is_ascii(cells.cast(TEXT)).false_count == 0:
            return dict(zip(search.groupindex, pc.extract_regex(cells, pattern).flatten()))
    found = [None if cell is None else search.search(os.fsdecode(cell)) for cell in cells.to_pylist()]
    return {
        name: pa.array([match and os.fsencode(match[at] or "") for match in found], _BYTES)
        for name, at in (search.groupindex or {"": min(search.groups, 1)}).items()
    }


def _folder(paths: Any, level: int) -> Any:
    """1 is the top folder, and -1 the one that holds the file."""
    parts = pc.split_pattern(paths, "/", max_splits=abs(level) + (level < 0), reverse=level < 0)
    ends = parts.offsets.to_numpy()
    at = ends[:-1] + level - 1 if level > 0 else ends[1:] + level - 1
    return parts.values.take(pa.array(at, mask=(at < ends[:-1]) | (at >= ends[1:] - 1)))


def _filled_in(text: str, table: Table, files: Samples | None) -> Any:
    """`{name}` is a column's cell, and `{name:4}` the same with zeros before it."""
    pieces, parts = re.split(_SLOT, text), [pa.repeat(pa.scalar(b"", _BYTES), len(table))]
    for at in range(0, len(pieces), 3):
        parts.append(pa.scalar(os.fsencode(pieces[at]), _BYTES))
        if at + 1 < len(pieces):
            cells = as_text(column(table, pieces[at + 1], files))
            parts.append(pc.utf8_lpad(cells, int(pieces[at + 2] or 0), "0").cast(_BYTES))
    return pc.binary_join_element_wise(*parts, pa.scalar(b"", _BYTES))


def chosen(rule: Mapping[str, Any], table: Table, files: Samples | None = None) -> np.ndarray:
    """The rows whose value `is` one of those listed, lies `from` one number `to` another, or else is not empty."""
    cells = value(rule, table, files)
    if "is" in rule:
        return np.asarray(pc.is_in(as_bytes(cells), pa.array(map(os.fsencode, as_list(rule["is"])), _BYTES)))
    if {"from", "to"} & rule.keys():
        numbers = converted(table, "rows", rule, as_cells(cells), as_numbers, "a number")
        return (numbers >= rule.get("from", -np.inf)) & (numbers <= rule.get("to", np.inf))
    return np.asarray(pc.binary_length(as_bytes(cells).fill_null(b""))) > 0


def converted(table: Table, role: str, rule: Rule, cells: Any, parse: Any, expected: str) -> np.ndarray:
    """`parse` of a rule's cells, with an error that names the row."""
    name = steps_of(rule).get("column", role)
    return replace(table, columns={name: cells}).convert(name, role, parse, expected)
