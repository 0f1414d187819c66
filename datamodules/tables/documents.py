"""JSON files as tables: records, mappings, lists by class or split, and COCO's linked lists."""

import contextlib
import functools
import io
import itertools
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from datamodules.errors import DataError
from datamodules.tables.cells import TEXT, as_text, cell_text, filled, joined
from datamodules.tables.table import Dialect, Table
from datamodules.tables.text import parse_json

_DEEPEST = 6
_BLOCK_ROWS = 8192
_MOST_FIELDS = 200
_MOST_COLUMNS = 10_000


def read_json_lines(data: bytes, where: str, dialect: Dialect) -> Table:
    lines = ((number, line) for number, line in enumerate(io.BytesIO(data), 1) if not line.isspace())
    return _table(((number, parse_json(line.decode(), where, number)) for number, line in lines), where, dialect)


def read_document(document: Any, where: str, dialect: Dialect) -> Table:
    """`document` is a parsed JSON file."""
    try:
        if dialect.format == "coco":
            return replace(_coco(document, where), dialect=dialect)
        rows = functools.reduce(operator.getitem, dialect.records, document)
        table = _table(enumerate(_rows(rows, dialect.keys, where), 1), where, dialect)
        if dialect.classes is None or "label" not in table.columns:
            return table
        return replace(table, classes={"label": list(map(str.strip, document[dialect.classes]))})
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        if dialect.format != "coco":
            raise DataError(f"{where} has no such `records`, `keys` or `classes` ({error!r}). Correct them.") from None
        raise DataError(
            f"{where} is not in COCO's form ({error!r}). Give `images` an id and a file_name, `annotations` an "
            "image_id and a category_id, and `categories` an id and a name."
        ) from None


def _rows(rows: Any, keys: str | None, where: str) -> Iterable[Any]:
    if keys == "split":
        lists = {name: value for name, value in rows.items() if isinstance(value, list)}
        return (_record(row, at, where) | {"split": name} for name in lists for at, row in enumerate(lists[name], 1))
    if keys == "label":
        return ((file, name) for name, files in rows.items() for file in files)
    if keys == "id":
        return ({"id": name} | record for name, record in rows.items())
    return rows.items() if keys == "path" else rows if isinstance(rows, list) else [rows]


def _table(rows: Iterator[tuple[int, Any]], where: str, dialect: Dialect) -> Table:
    return replace(from_records(_by_segment(rows) if dialect.segments else rows, where), dialect=dialect)


def _by_segment(rows: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    """A video's record may list its segments, as ActivityNet's do. Each becomes a row."""

    def is_timed(part: Any) -> bool:
        return isinstance(part, dict) and any(re.match("(?i)segment$|start|begin|onset", name) for name in part)

    for number, record in rows:
        lists = [n for n, v in record.items() if isinstance(v, list) and v] if isinstance(record, dict) else []
        if len(timed := [name for name in lists if all(map(is_timed, record[name]))]) != 1:
            yield number, record
            continue
        video = {"video_duration" if n == "duration" else n: v for n, v in record.items() if n != timed[0]}
        for part in record[timed[0]]:
            fields = {f"{timed[0]}.{n}" if n in video and n != "label" else n: v for n, v in part.items()}
            if isinstance(span := fields.get("segment"), list) and len(span) == 2:
                fields["start"], fields["end"] = fields.pop("segment")
            yield number, video | fields


def _record(value: Any, number: int, where: str) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, str):
        value = [value]
    if isinstance(value, list | tuple) and 1 <= len(value) <= 2:
        return dict(zip(("path", "label"), value))
    raise DataError(f"{where}, record {number}: {str(value)[:120]} is neither an object nor [path, label]. Correct it.")


def _flat(record: dict[str, Any], depth: int = 0) -> dict[str, Any]:
    """Inner fields become columns such as `data.image`. Those of several inner records are joined into lists."""
    if {dict, list}.isdisjoint(map(type, record.values())):
        return record
    flat: dict[str, Any] = {}
    for name, value in record.items():
        inner = value if type(value) is list else [value]
        if not inner or type(inner[0]) is not dict or depth == _DEEPEST or not all(type(v) is dict for v in inner):
            flat[name] = value
            continue
        found: dict[str, list[Any]] = defaultdict(list)
        for each in inner:
            for field, cell in _flat(each, depth + 1).items():
                found[f"{name}.{field}"] += cell if type(cell) is list else [cell]
        if len(found) > _MOST_FIELDS:  # a mapping from ids, not a record
            flat[name] = value
        else:
            flat |= {field: cells[0] if len(cells) == 1 else cells for field, cells in found.items()}
    return flat


def _column(values: list[Any]) -> Any:
    """Beside a list, a single value is a list of one. Values of mixed kinds become text, and none is rounded."""
    kinds = set(map(type, values)) - {type(None)}
    if kinds & {list, tuple}:
        lists = [
            value if isinstance(value, list | tuple) else [] if value in (None, "") else [value] for value in values
        ]
        ends, absent = np.cumsum([0, *map(len, lists)]), pa.array([value is None for value in values])
        inner = [cell_text(each) if isinstance(each, list | tuple) else each for cell in lists for each in cell]
        return pa.LargeListArray.from_arrays(ends, _column(inner), mask=absent)
    if kinds <= {int, float} or kinds in ({str}, {bool}):
        with contextlib.suppress(pa.ArrowInvalid, OverflowError):
            return pa.array(values, TEXT if str in kinds else None)
    return pa.array(map(cell_text, values), TEXT)


def from_records(rows: Iterator[tuple[int, Any]], where: str) -> Table:
    """Packed block by block, so that the records of a JSON Lines file are never all held as Python objects."""
    blocks, numbers = [], [np.zeros(0, np.int32)]
    while batch := list(itertools.islice(rows, _BLOCK_ROWS)):
        records = [_flat(_record(value, number, where)) for number, value in batch]
        names = dict.fromkeys(name for record in records for name in record)
        if len(names) > _MOST_COLUMNS:
            raise DataError(f"{where} has over {_MOST_COLUMNS:,} fields. Give every record the same few fields.")
        try:
            blocks.append({name: _column([record.get(name) for record in records]) for name in names})
        except RecursionError:
            raise DataError(f"{where} has a value that is nested too deeply. Save a flat list of records.") from None
        except UnicodeEncodeError as error:
            raise DataError(f"{where} has a value that is not plain text ({error}). Correct it.") from None
        numbers.append(np.array([number for number, _ in batch], np.int32))
    columns = {
        name: joined([block.get(name, pa.nulls(len(rows))) for block, rows in zip(blocks, numbers[1:])])
        for name in dict.fromkeys(name for block in blocks for name in block)
    }
    return Table(where, _unwrapped(columns), np.concatenate(numbers))


def _unwrapped(columns: dict[str, Any]) -> dict[str, Any]:
    """A field that is a value in some records, and in others an object that only wraps one, is one column."""
    inside = defaultdict(list)
    for name in columns:
        inside[name.rpartition(".")[0]].append(name)
    for outer, (inner, *others) in inside.items():
        if others or outer not in columns:
            continue
        plain, wrapped = filled(as_text(columns[outer])), filled(as_text(columns[inner]))
        if plain.any() and not (plain & wrapped).any():
            rows = np.arange(len(plain)) + len(plain) * wrapped
            columns[outer] = joined([columns[outer], columns.pop(inner)]).take(rows)
    return columns


def category_ids(categories: list[dict[str, Any]], used: set[Any]) -> dict[str, Any]:
    """Each class's id, in their order. Roboflow adds a parent of all categories, which is no class unless used."""
    parents = {category.get("supercategory") for category in categories}
    real = [
        (category["id"], cell_text(category["name"]))
        for category in categories
        if category["id"] in used or category.get("supercategory") != "none" or category["name"] not in parents
    ]
    counts = Counter(name for _, name in set(real))
    return {name if counts[name] == 1 else f"{name} ({key})": key for key, name in sorted(real)}


def _coco(document: dict[str, Any], where: str) -> Table:
    annotations = document.get("annotations") or []
    ids = category_ids(document.get("categories") or [], {annotation["category_id"] for annotation in annotations})
    names = {key: name for name, key in ids.items()}
    known = {image["id"] for image in document["images"]}
    labels: dict[Any, dict[Any, None]] = defaultdict(dict)
    for at, annotation in enumerate(annotations, 1):
        image, category = annotation["image_id"], annotation["category_id"]
        if image not in known or (names and category not in names):
            field = "category_id" if image in known else "image_id"
            raise DataError(f"{where}, annotation {at}: {field}={annotation[field]!r} is not listed. Correct it.")
        labels[image][names.get(category, category)] = None
    several = any(len(found) > 1 for found in labels.values())

    def records() -> Iterator[dict[str, Any]]:
        for image in document["images"]:
            found = list(labels.get(image["id"], ()))
            yield image | {"label": found if several else next(iter(found), None)}

    table = from_records(enumerate(records(), 1), where)
    boxed = any(annotation.get("bbox") or annotation.get("segmentation") for annotation in annotations)
    note = f"The boxes and outlines in {where} are not used: each label is for its whole image."
    return replace(table, classes={"label": list(names.values())} if names else {}, unused=(note,) * boxed)
