"""Writes outputs."""

import contextlib
import csv
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from datamodules.errors import StorageError
from datamodules.storage.atomic_files import replacing
from datamodules.writing.guard import check_ours, check_output, seal

_CELLS = 1_000_000


@contextlib.contextmanager
def writing(path: Path, mode: str = "w", *, sealed: bool = True, checked: bool = False) -> Iterator[IO[Any]]:
    """An output, which appears whole or not at all, and never in place of a file of the user's.

    One that is not `sealed` has to be known by its format or its name, as one that grows afterwards. One that
    `check_outputs` has `checked` is not looked for among the inputs again.
    """
    text: dict[str, Any] = {} if "b" in mode else {"encoding": "utf-8", "errors": "backslashreplace", "newline": ""}
    try:
        check_ours(path) if checked else check_output(path)
        with replacing(real := Path(os.path.realpath(path)), mode, **text) as file:
            yield file
            if sealed:
                file.flush()
                seal(Path(file.name), real)
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None


def as_text(cell: str) -> str:
    """A spreadsheet would run these as formulas."""
    number = re.fullmatch(r"-?\d+(\.\d+)?(e[-+]\d+)?", cell)
    return f"'{cell}" if re.match(r"[=+\-@\t\r]", cell) and not number else cell


def write_csv(path: Path, table: pa.Table) -> None:
    with writing(path) as file:
        writer = csv.writer(file)
        writer.writerow(map(as_text, table.column_names))
        for part in table.to_batches(max(_CELLS // table.num_columns, 1)):
            writer.writerows(zip(*map(_cells, part.columns)))


def _cells(column: pa.Array) -> list[str | None]:
    if pa.types.is_floating(column.type):  # Arrow gives the shortest text that reads back as the same float
        return column.cast(pa.string()).to_pylist()
    return [None if cell is None else as_text(str(cell)) for cell in column.to_pylist()]
