"""Each image's captions, as a list of texts."""

import ast
import contextlib
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError
from datamodules.samples import rules
from datamodules.samples.schema import Rule, as_list
from datamodules.storage.names import normal
from datamodules.tables.cells import TEXT, as_text, filled, is_list, is_text, shown, whole
from datamodules.tables.table import Table

_NAMES = (
    "caption captions text txt texts sentences.raw sentences sentence raw comment alt_text description title prompt"
)
"""What a column of captions is usually called, best first."""
_SURE = 4
_QUOTED = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""
IMAGE_IDS = ("imageid", "imgid", "cocoid")


def usual_columns(names: Iterable[str]) -> list[list[str]]:
    """The columns that could hold the captions. Numbered ones, such as `caption_0` to `caption_4`, go together."""
    names, found = list(names), []
    for rank, usual in enumerate(map(normal, _NAMES.split())):
        own = [name for name in names if normal(name) == usual]
        own = own[:1] or [name for name in names if re.fullmatch(rf"{usual}\d+", normal(name))]
        if own and rank < _SURE:
            return [own]
        found += [own] if own else []
    return found


def read_captions(rule: Rule | list[str], table: Table) -> Any:
    """A list for each row."""
    if isinstance(rule, list):
        columns = [rules.column(table, name) for name in rule]
    else:
        cells, form = rules.value(rule, table), rules.steps_of(rule).get("as")
        cells = cells.cast(TEXT) if cells.type == pa.large_binary() else cells
        if form == "lines":
            lines = pc.split_pattern(as_text(cells), "\n")
            cells = pa.LargeListArray.from_arrays(lines.offsets.cast(pa.int64()), as_text(lines.values))
        columns = [_parsed(cells, table) if form == "list" else cells]
    return from_columns(columns, table.where)


def from_columns(columns: list[Any], where: str) -> Any:
    rows, texts = zip(*(_texts(whole(cells), where) for cells in columns))
    return _lists(np.concatenate(rows), pa.concat_arrays(texts), len(columns[0]))


def regrouped(captions: Any, owners: np.ndarray) -> Any:
    """A list for each owner, with the captions of all its rows."""
    rows, texts = _texts(whole(captions), "")
    return _lists(owners[rows], texts, owners.max(initial=-1) + 1)


def _texts(cells: Any, where: str) -> tuple[np.ndarray, Any]:
    """Every text in the cells, however nested, after its row."""
    if is_list(cells.type):
        rows, texts = _texts(whole(cells.flatten()), where)
        return np.arange(len(cells)).repeat(pc.list_value_length(cells).fill_null(0).to_numpy())[rows], texts
    if not pa.types.is_struct(cells.type):
        return np.arange(len(cells)), cells.fill_null("") if is_text(cells.type) else as_text(cells)
    if not (found := usual_columns(parts := [part.name for part in cells.type])):
        raise DataError(f"The captions of {where} are records with the fields {parts}. Give the text a column.")
    return _texts(whole(pc.struct_field(cells, found[0][0])), where)


def _lists(rows: np.ndarray, texts: Any, count: int) -> Any:
    """A blank text is no caption."""
    kept = np.flatnonzero(filled(texts) & ~np.asarray(pc.utf8_is_space(texts)))
    kept = kept[np.argsort(rows[kept], kind="stable")]
    ends = np.append(0, np.bincount(rows[kept], minlength=count).cumsum())
    return pa.chunked_array([pa.LargeListArray.from_arrays(ends, texts.take(kept))])


def listed_in(cell: str) -> list[str] | None:
    """The texts of a list as JSON, Python or NumPy writes it, or None if the cell is no such list."""
    if not re.fullmatch(rf"\[\s*(?:(?:{_QUOTED}),?\s*)*+\]", cell):
        return None
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError):
            return list(map(parse, re.findall(_QUOTED, cell)))
    return None


def _parsed(cells: Any, table: Table) -> Any:
    lists = [listed_in(cell) if cell else [] for cell in as_text(cells).to_pylist()]
    if None in lists:
        row = lists.index(None)
        raise table.fault(row, f"{shown(cells[row])} is not a list of captions, as the other rows are. Correct it")
    return pa.array(lists, pa.large_list(TEXT))


def of_item(item: Any, columns: Mapping[str, Any]) -> list[str] | None:
    """The captions of a dataset's item: its second part, or a field. None if it has no such part."""
    if isinstance(item, Mapping):
        names = as_list(columns.get("caption")) or next(iter(usual_columns(map(str, item))), [])
        parts = [item[name] for name in names if name in item]
    else:
        parts = list(item[1:2]) if isinstance(item, tuple | list) else []
    texts = [text for part in parts for text in as_list(part)]
    texts = [text.decode(errors="replace") if isinstance(text, bytes) else text for text in texts]
    if not parts or not all(isinstance(text, str) for text in texts):
        return None
    return [text for text in texts if text.strip()]
