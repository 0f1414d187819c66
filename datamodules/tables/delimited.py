"""CSV files and their kin, and lines of a path and whatever follows it."""

import collections
import importlib.util
import io
import itertools
import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from datamodules.errors import DataError
from datamodules.storage.names import MEDIA_ENDING
from datamodules.tables.cells import TEXT, all_match, as_numbers, as_text, filled, whole
from datamodules.tables.table import REST, Dialect, Table

MAX_LINE = 2**24
"""In bytes."""
WITH_SUFFIX = rf"""^["']?(?P<path>.+?{MEDIA_ENDING})["']?(?:[\s,;|]+(?P<rest>.*))?$"""
_BEFORE_NUMBERS = r"""^"?(?P<path>.+?)"?(?:[\s,;|]+(?P<rest>-?\d[\d.]*(?:[\s,;|]+-?\d[\d.]*)*))?$"""
_BLOCK = 2**22
_MOST_SPARE_CELLS = 1000


def _own_csv() -> Any:
    """The limit on a cell is a setting of the whole `csv` module, so we keep a module of our own."""
    spec: Any = importlib.util.find_spec("_csv")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    module.field_size_limit(MAX_LINE)
    return module


_csv = _own_csv()


def read_delimited(data: bytes, where: str, dialect: Dialect) -> Table:
    """Every cell is text as it was written, so `007` stays `007`."""
    check_lines(data, where)
    if len(dialect.separator.encode()) != 1 and (dialect.separator or dialect.format != "lines"):
        raise DataError(f"{where} cannot have the separator {dialect.separator!r}. Give one ASCII character.")
    try:
        columns, numbers = _paths_and_rest(data, dialect) if dialect.format == "lines" else _named(data, where, dialect)
    except (_csv.Error, pa.ArrowInvalid) as error:
        raise DataError(f"Cannot read {where}: {error}. Check its quotes, or save it again.") from None
    return Table(where, {name: _without_exponents(c) for name, c in columns.items()}, numbers, dialect=dialect)


def first_lines(data: bytes, count: int) -> list[str]:
    return [line.decode().rstrip("\n") for line in itertools.islice(io.BytesIO(data), count)]


def _long_line(data: bytes, limit: int) -> int | None:
    """Where the first line of more than `limit` bytes starts."""
    start = 0
    while len(data) - start > limit:
        if (end := data.rfind(b"\n", start, start + limit + 1)) < 0:
            return start
        start = end + 1
    return None


def check_lines(data: bytes, where: str) -> None:
    if (start := _long_line(data, MAX_LINE)) is not None:
        number, shown = data.count(b"\n", 0, start) + 1, data[start : start + 60].decode(errors="ignore")
        raise DataError(
            f"{where}, line {number}: {shown!r}... is past the limit of {MAX_LINE:,} bytes for a line. "
            "Shorten it, or save the table as Parquet."
        )


def split_line(line: str, delimiter: str, *, strict: bool = False) -> list[str]:
    if delimiter == " ":
        return line.split()
    cells: list[str] = next(_csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=strict), [])
    return [cell.strip() for cell in cells]


def width(cells: list[str]) -> int:
    """Without the empty cells at the end."""
    return max((at + 1 for at, cell in enumerate(cells) if cell), default=0)


def filled_lines(data: bytes, start: int) -> tuple[Any, np.ndarray]:
    """The lines from `start` on that hold something, and their numbers."""
    ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")) + 1
    offsets = np.concatenate([[0], ends, [len(data)]], dtype=np.int64)
    lines = pa.LargeStringArray.from_buffers(len(ends) + 1, pa.py_buffer(offsets), pa.py_buffer(data))[start:]
    lines = pc.utf8_rtrim(pc.utf8_trim_whitespace(lines), ",;\t ")
    kept = filled(lines)
    return lines.filter(kept), np.flatnonzero(kept).astype(np.int32) + start + 1


def _named(data: bytes, where: str, dialect: Dialect) -> tuple[dict[str, Any], np.ndarray]:
    start, delimiter = dialect.skip + (not dialect.names), dialect.separator
    head = first_lines(data, start + 1)
    names = list(map(str, dialect.names)) or split_line("".join(head[dialect.skip : start]), delimiter)
    names = names[: width(names)]
    if not names:
        raise DataError(f"{where}, line {start}: expected a header, but the line is empty. Correct `skip`.")
    if len(set(filter(None, names))) < len(list(filter(None, names))):
        raise DataError(f"{where}, line {start}: the header {names} names a column twice. Rename one.")
    if dialect.plain_quotes:  # without a header, the last column is the rest of the line
        columns, numbers = _unquoted(data, start, delimiter, len(names) + (not dialect.names))
    elif delimiter == " ":
        columns, numbers = _spaced(data, start, names)
    else:
        count = max([len(names), *(len(split_line(line, delimiter)) for line in head[start : start + 1])])
        count = count if count <= len(names) + _MOST_SPARE_CELLS else len(names)
        columns, numbers = _separated(data, start + len("".join(head[:start]).encode()), start, delimiter, count)
    if (beyond := np.any([np.zeros(len(numbers), bool), *map(filled, columns[len(names) :])], axis=0)).any():
        row = [column[beyond.argmax()].as_py() for column in columns]
        raise DataError(
            f"{where}, line {numbers[beyond.argmax()]}: {width(row)} values {row[: width(row)]} under {len(names)} "
            f"columns {names}. Put quotes around a value that holds {delimiter!r}."
        )
    repeated = np.all([pc.equal(column, name) for column, name in zip(columns, names)], axis=0)  # joined files
    kept = np.any([filled(column) for column in columns], axis=0) & ~repeated
    cells = {name: column if kept.all() else column.filter(kept) for name, column in zip(names, columns) if name}
    return cells, numbers[kept]


def _without_exponents(column: Any) -> Any:
    """NumPy saves the class 2 as `2.000e+00`."""
    return as_text(pa.array(as_numbers(column))) if all_match(column, r"-?\d(\.\d+)?[eE][-+]\d\d") else column


def _separated(data: bytes, offset: int, start: int, delimiter: str, count: int) -> tuple[list[Any], np.ndarray]:
    ragged: dict[int, str] = {}

    def set_aside(row: Any) -> str:
        ragged[row.number - 1] = row.text
        return "skip"

    names = [str(at) for at in range(count)]
    if offset >= len(data):
        return [pa.array([], TEXT)] * count, np.zeros(0, np.int32)
    block = _BLOCK if _long_line(data, _BLOCK - 1) is None else MAX_LINE + 1  # a row must fit in one
    table = pyarrow.csv.read_csv(
        pa.BufferReader(pa.py_buffer(data)[offset:]),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=block),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=set_aside
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, TEXT)),
    )
    columns, total = list(map(whole, table.columns)), len(table) + len(ragged)
    if b'"' in data:
        lines = data.count(b"\n", offset) + (not data.endswith(b"\n"))
        if total != lines or data[max(data.rstrip().rfind(b"\n"), offset) :].count(b'"') % 2:
            # A quote that is never closed would swallow the rows below it.
            body = (line.decode() for line in io.BytesIO(data[offset:]))
            collections.deque(_csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True), 0)
        columns = [pc.replace_substring_regex(column, r'^\s+"(.*)"\s*$', r"\1") for column in columns]
    if ragged:  # rows that end early, or with spare separators
        rows = [split_line(row.rstrip(f"{delimiter} "), delimiter, strict=True) for row in ragged.values()]
        for number, row in zip(ragged, rows):
            if len(row) > count + _MOST_SPARE_CELLS:  # each would become a whole column
                raise _csv.Error(f"line {start + number + 1} has {len(row):,} values under {count:,} columns")
        order = np.argsort(np.append(np.delete(np.arange(total), list(ragged)), list(ragged)))
        blank, late = (
            pa.repeat(pa.scalar("", TEXT), total - len(rows)),
            list(itertools.zip_longest(*rows, fillvalue="")),
        )
        columns = [
            pa.concat_arrays([blank if early is None else early, pa.array(cells or [""] * len(rows), TEXT)]).take(order)
            for early, cells in itertools.zip_longest(columns, late)
        ]
    return list(map(as_text, columns)), np.arange(start + 1, start + 1 + total, dtype=np.int32)


def _unquoted(data: bytes, start: int, delimiter: str, count: int) -> tuple[list[Any], np.ndarray]:
    lines = pc.split_pattern(pa.array([data], pa.large_binary()).cast(TEXT), "\n").values[start:]
    cells = _fields(pc.split_pattern(lines, delimiter, max_splits=count - 1), count)
    return list(map(as_text, cells)), np.arange(start + 1, start + 1 + len(lines), dtype=np.int32)


def _spaced(data: bytes, start: int, names: list[str]) -> tuple[list[Any], np.ndarray]:
    """Only a path can hold spaces, so the fields on either side of it are split off first."""
    lines, numbers = filled_lines(data, start)
    at = next((index for index, name in enumerate(names) if re.search("path|name|file", name, re.I)), 0)
    *before, rest = _fields(pc.utf8_split_whitespace(lines, max_splits=at), at + 1)
    after = len(names) - at
    return before + _fields(pc.utf8_split_whitespace(rest, max_splits=after - 1, reverse=True), after), numbers


def _fields(lists: Any, count: int) -> list[Any]:
    padded = pc.list_slice(lists, 0, count, return_fixed_size_list=True).flatten().fill_null("")
    return [padded[at::count] for at in range(count)]


def _paths_and_rest(data: bytes, dialect: Dialect) -> tuple[dict[str, Any], np.ndarray]:
    """A path may hold spaces. It ends at its extension, or else at the separator or before the numbers."""
    lines, numbers = filled_lines(data, dialect.skip)
    separator = "".join(rf"\x{ord(each):02x}" for each in dialect.separator)
    patterns = [WITH_SUFFIX, _BEFORE_NUMBERS]
    if dialect.ids or dialect.separator.strip(" "):
        patterns.insert(1, rf'^"?(?P<path>.*?)"?\s*[{separator}]\s*(?P<rest>.*)$')
    found = pc.extract_regex(lines, patterns.pop(0))
    while found.null_count and patterns:
        found = pc.coalesce(found, pc.extract_regex(lines, patterns.pop(0)))
    rest = pc.utf8_trim(found.field("rest"), "\"' ")
    if b'"' in data and separator and not dialect.quoted:
        rest = pc.replace_substring_regex(rest, rf'"\s*([{separator}])\s*"', r"\1")
    return {"path": found.field("path"), REST: rest}, numbers
