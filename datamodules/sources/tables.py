"""Lists and tables as people save them, read into blocks of text columns."""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from datamodules.errors import DataError
from datamodules.sources.request import IMAGE_SUFFIXES, VIDEO_SUFFIXES, suffix
from datamodules.sources.stores import FileSystem, Store

SUFFIXES = ("csv", "tsv", "txt", "lst", "list", "json", "jsonl", "ndjson", "parquet")
SEVERAL = "\x1f"
"""Joins the values of a cell that holds a list."""
REST = "<rest of the line>"
"""In a list without a header, the column of whatever follows the path."""

_BLOCK_ROWS = 65_536
_HEADER_SEARCH = 50
_MEDIA = "|".join(IMAGE_SUFFIXES + VIDEO_SUFFIXES)
_FILE_NAME = re.compile(rf"\.(?:{_MEDIA})$", re.I)
_WITH_SUFFIX = re.compile(rf"""["']?(.+?\.(?:{_MEDIA}))["']?(?:[\s,;|]+(.*))?""", re.I)
_WITHOUT_SUFFIX = re.compile(r""""?(.+?)"?(?:[\s,;|]+(-?\d+(?:[\s,;|]+-?\d+)*))?""")

_Records = Iterator[tuple[int, dict[str, Any]]]


@dataclass
class Block:
    """Some rows of a table, and their line or record numbers. Cells are text as written, so `007` stays `007`."""

    numbers: np.ndarray
    cells: dict[str, list[str]]


def normal(name: str) -> str:
    """A column name without regard to case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", name.lower())


def read_blocks(store: Store, key: str, path_names: list[str]) -> Iterator[Block]:
    """Read a table whose header, if it has one, holds one of `path_names`."""
    where = store.locate(key)
    with _open(store, key) as file:
        try:
            if suffix(key) == "parquet":
                yield from _blocks(_parquet_records(file))
            elif suffix(key) in ("json", "jsonl", "ndjson") or re.match(r'\s*(\[\s*[\[{]|\{\s*")', _start(file)):
                yield from _blocks(_json_records(_as_text(file), where))
            else:
                yield from _text_blocks(_as_text(file), where, {normal(name) for name in path_names})
        except UnicodeDecodeError as error:
            raise _not_unicode(where, error) from None
        except (csv.Error, pa.ArrowInvalid) as error:
            raise DataError(f"Cannot read {where}: {error}. Check its quotes, or save it again.") from None


def read_text(store: Store, key: str) -> str:
    with _open(store, key) as file:
        try:
            return _as_text(file).read()
        except UnicodeDecodeError as error:
            raise _not_unicode(store.locate(key), error) from None


def read_lines(store: Store, key: str) -> list[tuple[int, str]]:
    """The lines that hold something, with their numbers."""
    return list(_filled(io.StringIO(read_text(store, key), newline=None)))


def read_fields(store: Store, key: str, pattern: str, expected: str) -> list[tuple[str, ...]]:
    """The groups of `pattern` on each line of a file in a fixed format."""
    rows = []
    for number, line in read_lines(store, key):
        if not (match := re.fullmatch(pattern, line)):
            raise DataError(
                f"{store.locate(key)}, line {number}: expected `{expected}` but found {line!r}. Correct it."
            )
        rows.append(match.groups())
    return rows


def _open(store: Store, key: str) -> IO[bytes]:
    return store.open(key) if isinstance(store, FileSystem) and not store.remote else io.BytesIO(store.read(key))


def _as_text(file: IO[bytes]) -> TextIO:
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    return io.TextIOWrapper(file, encoding, newline="")


def _start(file: IO[bytes]) -> str:
    start = file.read(64)
    file.seek(0)
    return start.decode(json.detect_encoding(start), "ignore")


def _not_unicode(where: str, error: UnicodeDecodeError) -> DataError:
    near = error.object[max(error.start - 20, 0) : error.start + 10]
    return DataError(f"{where} is not UTF-8 text, near {near!r}. Save it as UTF-8 (in Excel, as 'CSV UTF-8').")


def _filled(lines: Iterator[str], first: int = 1) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(lines, first):
        if line := line.strip().rstrip(",;\t "):
            yield number, line


def _batched(items: Iterator[Any]) -> Iterator[list[Any]]:
    return iter(lambda: list(itertools.islice(items, _BLOCK_ROWS)), [])


def _blocks(records: _Records) -> Iterator[Block]:
    for batch in _batched(records):
        names = dict.fromkeys(name for _, record in batch for name in record)
        cells = {name: [_cell(record.get(name)) for _, record in batch] for name in names}
        yield Block(np.array([number for number, _ in batch], np.int32), cells)


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return SEVERAL.join(map(_cell, value)) + SEVERAL
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None else str(value).strip()


def _parquet_records(file: IO[bytes]) -> _Records:
    table = pyarrow.parquet.ParquetFile(file)
    plain = [column.name for column in table.schema_arrow if "binary" not in str(column.type)]
    if len(plain) < len(table.schema_arrow) and any(name in table.schema_arrow.names for name in ("image", "img")):
        raise pa.ArrowInvalid("it embeds its images; load it with `datasets.load_dataset` and pass that as `data`")
    return enumerate((row for batch in table.iter_batches(columns=plain) for row in batch.to_pylist()), 1)


def _json_records(text: TextIO, where: str) -> _Records:
    def parse(source: str, line: int) -> Any:
        try:
            return json.loads(source)
        except json.JSONDecodeError as error:
            raise DataError(
                f"{where}, line {line + error.lineno - 1}: not valid JSON ({error.msg}). Correct it."
            ) from None

    lines = ((number, line) for number, line in enumerate(text, 1) if line.strip())
    head = list(itertools.islice(lines, 2))
    values: Iterator[tuple[int, Any]]
    if head and re.fullmatch(r"\s*\{.*\}\s*", head[0][1]) and (len(head) == 2 or where.lower().endswith("l")):
        values = ((number, parse(line, number)) for number, line in itertools.chain(head, lines))
    else:
        text.seek(0)
        document = parse(text.read(), 1)
        if isinstance(document, dict):
            tables = [v for v in document.values() if isinstance(v, list) and v and isinstance(v[0], dict | list)]
            if len(tables) > 1:
                raise DataError(
                    f"{where} holds several lists ({', '.join(document)}). Save one list of records a file."
                )
            document = tables[0] if tables else list(document.items())
        values = enumerate(document if isinstance(document, list) else [document], 1)
    for number, value in values:
        if isinstance(value, str):
            value = [value]
        if isinstance(value, list | tuple) and 1 <= len(value) <= 2:
            value = dict(zip(("path", "label"), value))
        if not isinstance(value, dict):
            raise DataError(f"{where}, record {number}: {value!r} is neither an object nor [path, label]. Correct it.")
        yield number, value


def _text_blocks(text: TextIO, where: str, path_names: set[str]) -> Iterator[Block]:
    head = list(itertools.islice(text, _HEADER_SEARCH))
    header = _find_header(head, path_names)
    if header is None:
        # Whatever stands above the first file name is a title.
        start = next((at for at, line in enumerate(head) if _WITH_SUFFIX.fullmatch(line.strip())), 0)
        if start and any(re.search(r"[\\/]\S+[\s,;]+\d+\s*$", line) for line in head[:start]):
            start = 0
        yield from _list_blocks(_filled(itertools.chain(head[start:], text), start + 1))
        return
    at, delimiter = header
    names = _splitter(delimiter)(head[at])
    if len(set(filter(None, names))) < len(list(filter(None, names))):
        raise DataError(f"{where}, line {at + 1}: the header {names} names a column twice. Rename one.")
    for batch in _batched(_rows(itertools.chain(head[at + 1 :], text), at + 2, delimiter, names, where)):
        numbers, rows = zip(*batch)
        yield Block(np.array(numbers, np.int32), {n: list(column) for n, column in zip(names, zip(*rows)) if n})


def _rows(
    lines: Iterator[str], first: int, delimiter: str, names: list[str], where: str
) -> Iterator[tuple[int, list[str]]]:
    rows: Iterator[tuple[int, list[str]]]
    if delimiter == " ":
        # Only a path can hold spaces, so the fields on either side of it are split off first.
        at = next((index for index, name in enumerate(names) if re.search("path|name|file", name, re.I)), 0)
        rows = ((number, _split_around(line, at, len(names))) for number, line in _filled(lines, first))
    else:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        rows = ((first + reader.line_num - 1, [cell.strip() for cell in row]) for row in reader)
    for number, row in rows:
        if len(row) != len(names):
            if any(row[len(names) :]):
                raise DataError(
                    f"{where}, line {number}: {len(row)} values {row} under {len(names)} columns {names}. "
                    f"Put quotes around a value that holds {delimiter!r}."
                )
            row = (row + [""] * len(names))[: len(names)]
        if any(row) and row != names:
            yield number, row


def _split_around(line: str, at: int, count: int) -> list[str]:
    *before, rest = line.split(maxsplit=at)
    return before + rest.rsplit(maxsplit=count - at - 1)


def _splitter(delimiter: str) -> Callable[[str], list[str]]:
    if delimiter == " ":
        return str.split
    return lambda line: [
        cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    ]


def _find_header(head: list[str], path_names: set[str]) -> tuple[int, str] | None:
    """The header's line and separator: the last line above the data that names a path column."""
    data = next((at for at, line in enumerate(head) if re.search(rf"\.({_MEDIA})\b", line, re.I)), None)
    above = [at for at in range(len(head) if data is None else data) if head[at].strip(",;\t\r\n ")]
    found = []
    for at, delimiter in itertools.product(above, ",;\t| "):
        split = _splitter(delimiter)
        names = split(head[at])
        below = next((split(line) for line in head[at + 1 :] if line.strip(",;\t\r\n ")), names)
        width = len(list(filter(None, names)))
        if len(below) < width and (delimiter == " " or len(below) == 1):
            continue  # a title, or not this file's separator
        if path_names & set(map(normal, names)):
            found.append((2 + (delimiter != " " and width > 1), width, -at, delimiter))
            continue
        # Unknown names still make a header if they stand right above a column of file names.
        fits = at == above[-1] and delimiter != " " and 1 < width == len(names) == len(below)
        if fits and data is not None and any(_FILE_NAME.search(cell) for cell in below):
            found.append((1, width, -at, delimiter))
    if not found:
        return None
    _, _, at, delimiter = max(found, key=lambda candidate: candidate[:3])
    return -at, delimiter


def _list_blocks(lines: Iterator[tuple[int, str]]) -> Iterator[Block]:
    """`path label` lines. A path may hold spaces: it ends at its extension, or else before the numbers."""
    for batch in _batched(lines):
        matches: list[Any] = [_WITH_SUFFIX.fullmatch(line) or _WITHOUT_SUFFIX.fullmatch(line) for _, line in batch]
        cells = {"path": [match[1] for match in matches], REST: [(match[2] or "").strip("\"' ") for match in matches]}
        yield Block(np.array([number for number, _ in batch], np.int32), cells)
