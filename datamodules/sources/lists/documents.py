"""JSON files as tables: records, mappings, lists by class or split, and COCO's linked lists."""

import io
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError
from datamodules.sources.cells import TEXT, all_match, cell_text, filled
from datamodules.sources.lists.tables import Table
from datamodules.sources.names import MEDIA_SUFFIXES, suffix
from datamodules.sources.request import Request
from datamodules.sources.samples import passed_over
from datamodules.sources.text import parse_json

_WRAPPERS = ("labels", "annotations", "database", "data", "images", "videos", "samples", "files")
_DEEPEST = 6
_BLOCK_ROWS = 8192
_MOST_FIELDS = 200
_MOST_COLUMNS = 10_000


def looks_like_json(data: bytes) -> bool:
    return bool(re.match(rb'\s*(\[\s*[\[{]|\{\s*")', data))


def read_json_table(data: bytes, where: str, request: Request) -> Table:
    def table_of(rows: Iterator[tuple[int, Any]]) -> Table:
        return from_records(_by_segment(rows) if request.video else rows, where)

    lines = ((number, line.decode()) for number, line in enumerate(io.BytesIO(data), 1) if not line.isspace())
    head = list(itertools.islice(lines, 2))
    if head and re.fullmatch(r"\s*\{.*\}\s*", head[0][1]) and (len(head) == 2 or where.lower().endswith("l")):
        return table_of((n, parse_json(line, where, n)) for n, line in itertools.chain(head, lines))
    document = parse_json(data.decode(), where)
    if not isinstance(document, dict):
        return table_of(enumerate(document if isinstance(document, list) else [document], 1))
    if "images" in document and ("annotations" in document or "categories" in document):
        try:
            return _coco(document, where)
        except (KeyError, TypeError, AttributeError, RecursionError) as error:
            raise DataError(
                f"{where} is not in COCO's form ({error!r}). Give `images` an id and a file_name, `annotations` an "
                "image_id and a category_id, and `categories` an id and a name."
            ) from None
    # A mapping from files may be wrapped, with a version or the names of the classes beside it.
    wrapped = [name for name, value in document.items() if isinstance(value, dict) and name.lower() in _WRAPPERS]
    if len(wrapped) == 1:
        names = next((document[name] for name in ("classes", "categories") if document.get(name)), None)
        named = isinstance(names, list) and all(isinstance(name, str) for name in names)
        table = table_of(enumerate(_rows_of(document[wrapped[0]], where, request), 1))
        return _with_classes(table, names) if named and "label" in table.columns else table
    return table_of(enumerate(_rows_of(document, where, request), 1))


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


def _with_classes(table: Table, names: Any) -> Table:
    cells = table.columns["label"]
    if all_match(cells, r"(-?\d{1,9})?"):
        cells = pc.if_else(filled(cells), cells, None).cast(pa.int64())
    return replace(table, columns=table.columns | {"label": cells}, classes={"label": list(map(str.strip, names))})


def _rows_of(document: dict[str, Any], where: str, request: Request) -> Iterable[Any]:
    lists = {name: value for name, value in document.items() if isinstance(value, list)}
    if len(lists) > 1 and all(map(request.split_named, lists)):
        return (_record(row, at, where) | {"split": name} for name in lists for at, row in enumerate(lists[name], 1))
    tables = [rows for rows in lists.values() if rows and isinstance(rows[0], dict | list)]
    if len(tables) > 1:
        raise DataError(f"{where} holds several lists ({', '.join(document)}). Save one list of records a file.")
    if tables:
        return tables[0]
    if len(lists) == len(document) and not any(suffix(name) in MEDIA_SUFFIXES for name in lists):
        files = [(file, name) for name in lists for file in lists[name]]
        named = all(isinstance(file, str) and ("/" in file[1:] or request.is_media(file)) for file, _ in files)
        if named and len(dict(files)) == len(files):  # each class with its files
            return files
    if all(isinstance(value, dict) for value in document.values()):
        return ({"id": name} | record for name, record in document.items())
    return document.items()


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


def from_records(rows: Iterator[tuple[int, Any]], where: str) -> Table:
    """Packed block by block, so that the records of a JSON Lines file are never all held as Python objects."""
    blocks, numbers = [], [np.zeros(0, np.int32)]
    while batch := list(itertools.islice(rows, _BLOCK_ROWS)):
        records = [_flat(_record(value, number, where)) for number, value in batch]
        names = dict.fromkeys(name for record in records for name in record)
        if len(names) > _MOST_COLUMNS:
            raise DataError(f"{where} has over {_MOST_COLUMNS:,} fields. Give every record the same few fields.")
        try:
            blocks.append({name: pa.array([cell_text(r.get(name)) for r in records], TEXT) for name in names})
        except RecursionError:
            raise DataError(f"{where} has a value that is nested too deeply. Save a flat list of records.") from None
        except UnicodeEncodeError as error:
            raise DataError(f"{where} has a value that is not plain text ({error}). Correct it.") from None
        numbers.append(np.array([number for number, _ in batch], np.int32))
    blanks = [pa.repeat(pa.scalar("", TEXT), len(each)) for each in numbers[1:]]
    columns = {
        name: pa.concat_arrays([block.get(name, blank) for block, blank in zip(blocks, blanks)])
        for name in dict.fromkeys(name for block in blocks for name in block)
    }
    return Table(where, columns, np.concatenate(numbers))


def _coco(document: dict[str, Any], where: str) -> Table:
    annotations = document.get("annotations") or []
    categories = {category["id"]: cell_text(category["name"]) for category in document.get("categories") or []}
    counts = Counter(categories.values())
    names = {key: name if counts[name] == 1 else f"{name} ({key})" for key, name in sorted(categories.items())}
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
    note = passed_over(f"The boxes and outlines in {where} are not used: each label is for its whole image.")
    return replace(table, classes={"label": list(names.values())} if names else {}, notes=(note,) * boxed)
