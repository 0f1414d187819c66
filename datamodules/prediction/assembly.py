"""Puts gathered outputs beside what the data says of each sample."""

import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.prediction.meaning import Meaning
from datamodules.prediction.progress import Piece
from datamodules.prediction.table import PredictionTable
from datamodules.samples.catalog import Catalog
from datamodules.samples.table import UNLABELLED, Samples
from datamodules.writing.signatures import unsigned, unsigned_column

NOT_REACHED = "not predicted"
_NOT_A_NUMBER = "the model gave NaN"


def assemble(
    catalog: Catalog, split: str, meaning: Meaning, pieces: Sequence[Piece], extras: Sequence[str]
) -> PredictionTable:
    """A row that several pieces have takes the last one's."""
    table = catalog.table(split).whole()
    failures = {path: unsigned(cause) for piece in pieces for path, cause in piece["failures"].items()}
    paths = _paths(table, pieces, failures)
    outputs = np.full((len(paths), pieces[0]["outputs"].shape[1]), np.nan, np.float32)
    answered, further = np.zeros(len(paths), bool), dict[str, list[Any]]()
    reading = "given" if all("given" in piece for piece in pieces) else "outputs"
    for piece in pieces:
        rows = piece["indices"].numpy()
        outputs[rows], answered[rows] = piece[reading].numpy(), True
        for name, cells in piece["further"].items():
            column = further.get(name) or further.setdefault(name, [None] * len(paths))
            for row, cell in zip(rows, cells):
                column[row] = cell
        for row, label in piece["unread"].items() if "" in further else ():
            further[""][row] = label
    faults = (_NOT_A_NUMBER if lost else None for lost in np.ravel(np.isnan(outputs).all(1)))
    errors = texts(
        fault if done else failures.get(path, NOT_REACHED) for path, done, fault in zip(paths, answered, faults)
    )
    places = {"path": texts(paths)}
    if len(sets := catalog.sets(split)) > 1:
        places["set"] = texts(name for name, rows in sets.items() for _ in rows)
    for name in ("start", "end", "start_frame", "end_frame"):
        if name in table.columns and not np.isnan(table.columns[name]).all():
            places[name] = pa.array(table.columns[name], from_pandas=True)
    cells = {name: _with_nulls(table.cells[name].combine_chunks()) for name in extras if name in table.cells}
    cells = {name: unsigned_column(column) for name, column in cells.items()}
    cells |= {name: _column(column) for name, column in further.items() if name}
    known = _streamed(table, further[""]) if "" in further else table.labels if table.values is None else table.values
    labels, truth = _truth(table, known, meaning) if known.dtype.kind != "f" else (None, _values(table, known, meaning))
    return PredictionTable(outputs, meaning.names, meaning.target, split, places, errors, labels, truth, cells)


def _paths(table: Samples, pieces: Sequence[Piece], failures: Mapping[str, str]) -> list[str]:
    if table.stream is None:
        return [table.path(row) for row in range(len(table))]
    count = 1 + max(row for piece in pieces for row in (*piece["tried"].tolist(), *piece["unread"]))
    names = enumerate(f"item {row} of the stream" for row in itertools.count())
    return [name for _, name in itertools.takewhile(lambda each: each[0] < count or each[1] in failures, names)]


def texts(cells: Iterable[str | None]) -> pa.Array:
    """A file's name need not be valid Unicode."""
    valid = [text and os.fsencode(text).decode(errors="backslashreplace") for text in cells]
    return pa.array(valid, pa.large_string())


def _with_nulls(column: pa.Array) -> pa.Array:
    return pc.if_else(pc.is_nan(column), None, column) if pa.types.is_floating(column.type) else column


def _column(cells: list[Any]) -> pa.Array:
    try:
        return pa.array(cells, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        return texts(None if cell is None else str(cell) for cell in cells)


def _streamed(table: Samples, labels: list[Any]) -> np.ndarray:
    """A stream's labels, as its batches gave them, in the form that a table has them in."""
    like = np.array(next(label for label in labels if label is not None))
    blank = np.full_like(like, np.nan if table.values is not None else UNLABELLED)
    stacked = np.array([blank if label is None else label for label in labels])
    if table.values is not None:
        return stacked.astype(np.float32)
    if stacked.ndim == 2:
        return -np.sort(-np.where(stacked > 0, np.arange(stacked.shape[1]), UNLABELLED))
    return stacked.astype(int).clip(UNLABELLED)


def _truth(table: Samples, labels: np.ndarray, meaning: Meaning) -> tuple[pa.Array | None, np.ndarray | None]:
    """The labels as text, and as positions among the model's classes, which may be numbered otherwise."""
    if not (labels >= 0).any():
        return None, None
    labels = labels.reshape(len(labels), -1)
    names = table.names or meaning.names or list(map(str, range(labels.max() + 1)))
    named = texts("|".join(names[each] for each in row if each >= 0) or None for row in labels.tolist())
    if meaning.target not in ("class", "multilabel"):
        return named, None
    position = {name: at for at, name in enumerate(meaning.names)}
    return named, np.array([*(position.get(name, UNLABELLED) for name in names), UNLABELLED])[labels]


def _values(table: Samples, values: np.ndarray, meaning: Meaning) -> np.ndarray | None:
    values = values[:, None] if values.ndim == 1 else values
    if meaning.target != "value" or np.isnan(values).all() or values.shape[1] != len(meaning.names):
        return None
    if sorted(table.value_names) == sorted(meaning.names):
        return values[:, [table.value_names.index(name) for name in meaning.names]]
    return values if values.shape[1] == 1 or not table.value_names else None
