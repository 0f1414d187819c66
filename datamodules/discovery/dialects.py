"""How a table's file is written: its format, header and separator, or where a JSON document has its rows."""

import functools
import io
import itertools
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from datamodules.discovery.caption_dialects import read_caption_table
from datamodules.errors import DataError
from datamodules.storage.names import MEDIA_ENDING, MEDIA_SUFFIXES, may_name_files, normal, suffix
from datamodules.storage.stores import Store
from datamodules.tables.cells import TEXT, all_match, matching
from datamodules.tables.coco_captions import read_coco_captions
from datamodules.tables.delimited import (
    WITH_SUFFIX,
    check_lines,
    filled_lines,
    first_lines,
    read_delimited,
    split_line,
    width,
)
from datamodules.tables.documents import read_document, read_json_lines
from datamodules.tables.parquet import read_parquet
from datamodules.tables.table import Dialect, Table
from datamodules.tables.text import parse_json, read_utf8

Test = Callable[[str], object]
_WRAPPERS = ("labels", "annotations", "database", "data", "images", "videos", "samples", "files")
_HEADER_SEARCH = 50
_LONGEST_NAME = 1000
_BLANK = ",;\t| "


def open_table(
    store: Store,
    key: str,
    *,
    known: Collection[str] = (),
    by_position: bool = False,
    video: bool = False,
    captions: bool = False,
    is_split: Test = lambda name: False,
    is_media: Test = lambda name: suffix(name) in MEDIA_SUFFIXES,
) -> Table:
    """The table with its dialect, as `read_table` would give it for that dialect.

    A header holds one of the `known` names. Without one, `by_position` numbers the columns from 0.
    """
    if suffix(key) == "parquet":
        return read_parquet(store, key)
    data, where = read_utf8(store, key), store.locate(key)
    if suffix(key) not in ("json", "jsonl", "ndjson") and not re.match(rb'\s*(\[\s*[\[{]|\{\s*")', data):
        check_lines(data, where)
        usual = _text_dialect(data, known, by_position=by_position)
        if captions:
            return read_caption_table(data, where, usual, by_position=by_position)
        return read_delimited(data, where, usual)
    head = list(itertools.islice(filter(None, map(bytes.strip, io.BytesIO(data))), 2))
    if head and head[0][:1] + head[0][-1:] == b"{}" and (len(head) == 2 or suffix(key) == "jsonl"):
        return read_json_lines(data, where, Dialect("jsonl", segments=video))
    document = parse_json(data.decode(), where)
    if captions and isinstance(document, dict) and {"images", "annotations"} <= document.keys():
        return read_coco_captions(document, where)
    if isinstance(document, dict) and "images" in document and document.keys() & {"annotations", "categories"}:
        return read_document(document, where, Dialect("coco"))
    shape = _shape(document, where, is_split, is_media) if isinstance(document, dict) else {}
    return read_document(document, where, Dialect("json", segments=video, **shape))


# JSON


def _shape(document: dict[str, Any], where: str, is_split: Test, is_media: Test) -> dict[str, Any]:
    """Where the rows are. A mapping from files may be wrapped, with a version or the class names beside it."""
    wrapped = [name for name, value in document.items() if isinstance(value, dict) and name.lower() in _WRAPPERS]
    records, rows = (tuple(wrapped), document[wrapped[0]]) if len(wrapped) == 1 else ((), document)
    lists = {name: value for name, value in rows.items() if isinstance(value, list)}
    tables = [name for name, value in lists.items() if value and isinstance(value[0], dict | list)]
    keys: str | None
    if len(lists) > 1 and all(map(is_split, lists)):
        keys = "split"
    elif len(tables) > 1:
        raise DataError(f"{where} holds several lists ({', '.join(rows)}). Save one list of records a file.")
    elif tables:
        records, keys = (*records, tables[0]), None
    elif len(lists) == len(rows) and _are_classes(lists, is_media):
        keys = "label"
    else:
        keys = "id" if all(isinstance(value, dict) for value in rows.values()) else "path"
    classes = next((name for name in ("classes", "categories") if records and document.get(name)), None)
    named = classes and isinstance(document[classes], list) and all(isinstance(n, str) for n in document[classes])
    return {"records": records, "keys": keys, "classes": classes if named else None}


def _are_classes(lists: dict[str, list[Any]], is_media: Test) -> bool:
    """Whether each key has a list of its own files, and is no file with its labels."""
    files = [file for each in lists.values() for file in each]
    named = all(isinstance(file, str) and ("/" in file[1:] or is_media(file)) for file in files)
    return named and len(set(files)) == len(files) and not any(suffix(name) in MEDIA_SUFFIXES for name in lists)


# Delimited text


def _text_dialect(data: bytes, known: Collection[str], *, by_position: bool) -> Dialect:
    head = first_lines(data, _HEADER_SEARCH) or [""]
    if header := _find_header(head, set(map(normal, known))):
        return Dialect(skip=header[0], separator=header[1])
    start = _first_row(head)
    if start and (names := _names_without_path(head[start - 1], head[start])):
        return Dialect(skip=start, separator=" ", names=("path", *names))
    if not by_position:
        return _lines_dialect(data, head, start)
    separator = next((each for each in "\t,;|" if each in head[start].strip(_BLANK)), " ")
    count = max(len(split_line(head[start], separator)), 1)
    return Dialect(skip=start, separator=separator, names=tuple(map(str, range(count))))


def _lines_dialect(data: bytes, head: list[str], start: int) -> Dialect:
    """The separator is what follows the first extension, or else what every line has."""
    after = rf"""{MEDIA_ENDING}["']? *(?P<separator>[,;\t| ])"""
    lines, _ = filled_lines("\n".join(head).encode(), start)
    if b'"' in data or not pc.extract_regex(lines, after).drop_null():  # else the first lines settle it
        lines, _ = filled_lines(data, start)
    separator, ids = " ", False
    if found := pc.extract_regex(lines, after).drop_null():
        separator = found[0]["separator"].as_py()
    elif all_match(lines, rf""".+{MEDIA_ENDING}["']?"""):
        separator = ""
    elif shared := next((each for each in "\t;,|" if all_match(lines, f".*[{each}].*")), None):
        separator = shared
    elif len(lines) > 1 and all_match(lines, r"\S*\d\s+\S.*"):
        # `1025794 Boeing 707`: a first word that ends in a number, and differs on every line, is the file.
        ids = len(pc.list_element(pc.utf8_split_whitespace(lines, max_splits=1), 0).unique()) == len(lines)
    quoted = b'"' in data and matching(lines, rf'[^"]*("[^"]*")?[{separator} ]+"([^"]|"")*"').any()
    return Dialect("lines", separator=separator, skip=start, ids=ids, quoted=bool(quoted))


def _find_header(head: list[str], known: set[str]) -> tuple[int, str] | None:
    """The header's line and separator: the last line above the data that names a known column."""
    data = next((at for at, line in enumerate(head) if re.search(rf"{MEDIA_ENDING}\b", line)), None)
    above = [at for at in range(len(head) if data is None else data) if head[at].strip(_BLANK)]
    found: list[tuple[int, int, int, str]] = []
    split = functools.cache(split_line)
    for at, delimiter in itertools.product(above, ",;\t| "):
        if delimiter == " " and any(rank == 3 for rank, *_ in found):  # it cannot win, and long text has many words
            continue
        names = split(head[at], delimiter)
        below = next((split(line, delimiter) for line in head[at + 1 :] if line.strip(_BLANK)), names)
        count = len(list(filter(None, names)))
        if len(below) < count and (delimiter == " " or len(below) == 1):
            continue  # a title, or not this file's separator
        if known & set(map(normal, _short(names))) and not _is_title(names, delimiter, head[at + 1 :]):
            found.append((2 + (delimiter != " " and count > 1), count, -at, delimiter))
            continue
        # Unknown names still make a header if they stand right above a column of file names.
        fits = at == above[-1] and delimiter != " " and count > 1 and width(below) <= width(names) <= len(below)
        if data is None:
            rows = (split(line, delimiter) for line in head[at + 1 :] if line.strip(_BLANK))
            fits = delimiter != " " and _heads_ids(names, rows)
        else:
            fits = fits and any(re.search(f"{MEDIA_ENDING}$", cell) for cell in below)
        if fits:
            found.append((1, count, -at, delimiter))
    if not found:
        return None
    _, _, at, delimiter = max(found, key=lambda candidate: candidate[:3])
    return -at, delimiter


def _short(cells: list[str]) -> list[str]:
    """Those that could be a column's name."""
    return [cell for cell in dict.fromkeys(cells) if len(cell) <= _LONGEST_NAME]


def _heads_ids(names: list[str], below: Iterable[list[str]]) -> bool:
    """Whether a name such as `id_code` stands above a column of ids, which have digits as it has not."""
    at = next(map(names.index, filter(may_name_files, _short(names))), None)
    rows = [] if at is None else list(below)
    if at is None or not rows or any(width(row) > width(names) or len(row) <= at for row in rows):
        return False
    if width(names) == 1:  # and not a title, or a line with another separator
        return bool(re.fullmatch(r"\w+", names[0])) and all(re.fullmatch(r"[\w-]*\d[\w-]*", row[0]) for row in rows)
    return all(re.search(r"\d", row[at]) for row in rows)


def _is_title(names: list[str], delimiter: str, below: list[str]) -> bool:
    """Whether a line such as "Image list" has a known word in it, but not the separator of the rows below."""
    row = next((line.strip(_BLANK) for line in below if line.strip(_BLANK)), "")
    return delimiter == " " and len(names) > 1 and bool(re.search(rf"{MEDIA_ENDING}[\"']?\s*[,;|]", row))


def _names_without_path(line: str, below: str) -> list[str]:
    """Some headers name only the columns of ones and zeros, and not the path before them."""
    names = line.split()
    return names if len(names) > 1 and re.fullmatch(rf"\s*\S+(\s+-?[01]){{{len(names)}}}\s*", below) else []


def _first_row(head: list[str]) -> int:
    """Whatever stands above the first file name is a title."""
    start = next((at for at, line in enumerate(head) if re.match(WITH_SUFFIX, line.strip())), 0)
    if any(matching(pa.array(head[:start], TEXT), r".*[\\/]\S+[\s,;]+\d+\s*")):  # `re` could take quadratic time
        start = 0
    rows = [at for at in range(start, len(head)) if head[at].strip(_BLANK)]
    if rows and not re.match(WITH_SUFFIX, head[rows[0]].strip()):
        # Above ids, a title is a phrase that lacks the separator of the rows.
        separator = next((each for each in "\t;,|" if each in head[rows[-1]].strip(_BLANK)), None)
        lines = {at: head[at].strip(_BLANK) for at in rows}
        rows = [at for at in rows if not separator or separator in lines[at] or not re.search("[ =]", lines[at])]
    return rows[0] if rows else 0
