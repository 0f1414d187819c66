"""What each sample has, by its source's rules: a label, masks, further columns and facts such as its camera."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError, some
from datamodules.samples import rules
from datamodules.samples.captions import regrouped
from datamodules.samples.files import check_lengths
from datamodules.samples.formats import BOX
from datamodules.samples.label_files import objects_rule
from datamodules.samples.masks import MASK
from datamodules.samples.request import Request
from datamodules.samples.rules import Rows
from datamodules.samples.schema import Rule, Source, as_list
from datamodules.samples.table import CAPTIONS, Note, Samples, iter_keys, unused
from datamodules.samples.times import KEYS
from datamodules.seeds import derive
from datamodules.storage.stores import hash_keys
from datamodules.tables.annotations.columns import OUTLINE
from datamodules.tables.cells import MAX_LABEL, MISSING, as_flag, as_numbers, as_text, each_value, matching, text


def _fitting(role: str, rule: Rule, rows: Rows, request: Request) -> Any:
    """The rule's values. Only an excluded file may fail to fit it."""
    cells = rules.value(rule, rows.table, rows.files)
    if cells.null_count and {"pattern", "folder"} & rules.steps_of(rule).keys():
        files, lacking = rows.files, np.flatnonzero(cells.is_null()).tolist()
        if odd := [files.key(row) for row in lacking if not request.excludes(files.store(row), files.key(row))]:
            raise DataError(
                f"The rule {rule} finds no {role} for {some(odd)} in {files.stores[0].root}. Rename those files, or "
                "name them in `exclude`."
            )
    return cells


def takes_cells(label: Rule | list[str]) -> bool:
    """Whether a target must say what the labels mean. Parts of a path are class names as they stand."""
    usual = "cells" if rules.columns_in(label) else "names"
    return (label.get("as", usual) if isinstance(label, dict) else usual) == "cells"


def with_label(samples: Samples, rule: Rule | list[str], rows: Rows, request: Request) -> Samples:
    table, names = rows.table, rules.columns_in(rule)
    check_lengths(table, names, "label", MAX_LABEL)
    if isinstance(rule, list):
        columns = {name: rules.column(table, name) for name in rule}
    elif not takes_cells(rule):
        labels, names = rules.as_names(_fitting("label", rule, rows, request))
        return replace(samples, labels=labels, names=names)
    else:
        columns = {next(iter(names), "label"): rules.as_cells(_fitting("label", rule, rows, request))}
    if len(names) == 1 and (classes := table.classes.get(names[0])):
        samples = replace(samples, names=classes, naming="given")
    return samples.with_written(columns, table.where, table.separator)


def _camera(name: str) -> int:
    """A camera's name as a number that is the same in every list."""
    if re.fullmatch(r"\d{1,9}(\.0+)?", name):
        return int(float(name))
    return derive(name) >> 1 if name else -1


def group_hashes(cells: Any) -> np.ndarray:
    """A hash of each group's name, which is the same in every source. 0 is no group."""
    encoded = rules.as_bytes(cells).fill_null(b"").dictionary_encode()
    hashes = hash_keys(iter_keys(encoded.dictionary)).view(np.int64)
    return np.where(matching(encoded.dictionary, MISSING), 0, hashes)[encoded.indices.to_numpy()]


def _counts(cells: Any) -> np.ndarray:
    return each_value(cells, lambda cell: min(int(cell.removesuffix(".0") or -1), 2**40)).astype(np.int64)


def _flags(cells: Any) -> np.ndarray:
    return each_value(cells, as_flag).astype(bool)


_FACTS: dict[str, tuple[Callable[[Any], np.ndarray], str]] = {
    "camera": (lambda cells: each_value(cells, _camera).astype(np.int64), "a camera"),
    "query": (_flags, "true or false"),
    "gallery": (_flags, "true or false"),
    "fold": (_counts, "a whole number"),
    "first_frame": (_counts, "a whole number"),
    "frame_count": (_counts, "a whole number"),
}


def facts(source: Source, rows: Rows, request: Request) -> dict[str, Any]:
    """For `Samples.columns`."""
    table, found = rows.table, dict[str, Any]()
    for role, (parse, expected) in _FACTS.items():
        if role in source:
            # A file whose name has no camera is scored as having none.
            own = rules.value(source[role], table, rows.files)
            cells = rules.as_cells(own if role == "camera" else _fitting(role, source[role], rows, request))
            found[role] = rules.converted(table, role, source[role], cells, parse, expected)
    for key, name in (("group", "group"), ("image_id", "image")):
        if key in source:
            found[name] = group_hashes(rules.value(source[key], table, rows.files))
    if isinstance(rate := source.get("frame_rate"), dict):
        cells = rules.as_cells(rules.value(rate, table, rows.files))
        found["frame_rate"] = rules.converted(table, "frame_rate", rate, cells, as_numbers, "a number")
    elif rate is not None:
        found["frame_rate"] = float(rate)
    if "box" in source:
        found["box"] = _boxes(source, rows)
    if "truth" in source:
        grades = {grade: rules.column(table, grade).to_pylist() for grade in source["truth"]}
        found["truth"] = np.empty(len(table), object)
        found["truth"][:] = [
            {grade: [re.sub(r"\.jpe?g$", "", name) for name in names[row]] for grade, names in grades.items()}
            for row in range(len(table))
        ]
    return found


def _boxes(source: Source, rows: Rows) -> np.ndarray:
    table, names = rows.table, source["box"]
    if len(names) != len(BOX):
        raise DataError(f"`box` names {names} of {table.where}. Give four columns.")
    corners = [
        rules.converted(table, at, n, rules.column(table, n), as_numbers, "a number") for at, n in zip(BOX, names)
    ]
    box = np.stack(corners, axis=1)
    if len(partial := np.flatnonzero(np.isnan(box).sum(1) % 4)):
        raise table.fault(partial[0], "its box lacks a corner. Give all of x1, y1, x2 and y2, or none")
    return np.hstack([box[:, :2], box[:, :2] + box[:, 2:]]) if source.get("box_format") == "xywh" else box


def further_columns(source: Source, rows: Rows, names: tuple[str, ...]) -> dict[str, str]:
    """The column behind each of the names that a task asks for, where the table has one."""
    behind = {name: source.get("columns", {}).get(name, name) for name in names}
    return {name: column for name, column in behind.items() if isinstance(column, str) and column in rows.table.columns}


def joined_repeats(samples: Samples) -> Samples:
    """One sample for each file, with the labels, masks and captions of all its rows."""
    codes = samples.keys.combine_chunks().dictionary_encode().indices.to_numpy()
    if len(samples.stores) > 1:
        codes = np.unique(codes.astype(np.int64) * len(samples.stores) + samples.column("store"), return_inverse=True)[
            1
        ]
    order, counts = np.argsort(codes, kind="stable"), np.bincount(codes)
    starts = counts.cumsum() - counts
    joined = samples.take(order[starts])

    def listed(cells: Any) -> Any:
        return pa.LargeListArray.from_arrays(np.append(0, counts.cumsum()), as_text(cells).take(order))

    if samples.written is not None:
        written = {name: listed(samples.written[name]) for name in samples.written.column_names}
        joined = replace(joined, written=pa.table(written, metadata=samples.written.schema.metadata))
    if CAPTIONS in samples.cells:
        joined = replace(joined, cells=joined.cells | {CAPTIONS: regrouped(samples.cells[CAPTIONS], codes)})
    if MASK in samples.cells:
        runs = pc.utf8_trim_whitespace(pc.binary_join(listed(samples.cells[MASK]), text(" ")))
        joined = replace(joined, cells=joined.cells | {MASK: pa.chunked_array([runs])})
    for name, files in samples.linked.items():
        for at in range(1, counts.max(initial=1)):
            layer = files.take(order[starts + np.minimum(at, counts - 1)])
            keys = pc.if_else(counts > at, layer.keys, pa.scalar(b"", pa.large_binary()))
            joined = replace(joined, linked=joined.linked | {f"{name} {at + 1}": replace(layer, keys=keys)})
    return joined


def notes(source: Source, rows: Rows, request: Request) -> list[Note]:
    """What the summary says of a source."""
    table, said, used = rows.table, [], []
    named = {"path": source.get("path", "path")} if "table" in source or "object" in source else {}
    named |= {"split": source["rows"]} if "rows" in source else {}
    named |= {
        role: source[role]
        for role in ("label", "mask", "caption", *KEYS, *_FACTS, "group", "image_id", "box", "truth")
        if role in source
    }
    for role, rule in named.items():
        used += (names := rules.columns_in(rule))
        if role == "label" and "folder" in rule and not names:
            said.append("a class for each folder")
        elif role == "caption" and isinstance(rule, dict) and rule.get("as") == "lines":
            said.append(f"a caption from each line of {names[0]}")
        else:
            said.append(role if names == [role] else f"{role} from {some(names, 8) or 'the names of files'}")
    if request.objects and (objects := objects_rule(source)) is not None:
        used += [OUTLINE, *(name for names in objects.values() for name in as_list(names))]
        where = (
            f"in the {source['format']} format" if "format" in source else f"from {some(as_list(objects.get('box')))}"
        )
        said.append(f"boxes {where}, as {objects.get('box_format')} in {objects.get('unit', 'pixels')}")
        said += [f"classes from {objects['label']}"] if "label" in objects and "format" not in source else []
    kept = list(further_columns(source, rows, (*request.kept, *request.linked)).values())
    used += request.filters.columns
    told = (", ".join(said) or "files alone") + (f"; also kept: {some(kept, 20)}" if kept else "")
    where = table.where if table.columns else rows.files.stores[0].locate(re.sub(r"/?\*.*", "", _first_pattern(source)))
    found = [Note("read", f"{where}: {told}"), *(unused(each) for each in table.unused)]
    if spare := [name for name in table.columns if name not in (*used, *kept, "label")]:
        found.append(unused(f"The columns {some(spare, 20)} of {table.where}."))
    return found


def _first_pattern(source: Source) -> str:
    files = source.get("files") or ""
    return files if isinstance(files, str) else files[0]
