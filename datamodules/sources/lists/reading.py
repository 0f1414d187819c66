"""From a table to samples."""

import posixpath
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError, DataNotFoundError, some
from datamodules.sources.addresses import MAX_PATH
from datamodules.sources.cameras import camera_number
from datamodules.sources.cells import (
    MAX_LABEL,
    SEVERAL,
    TEXT,
    all_match,
    as_flag,
    as_numbers,
    as_text,
    each_value,
    filled,
    is_list,
    is_text,
    matching,
    shown,
    whole,
)
from datamodules.sources.lists import segments
from datamodules.sources.lists.delimited import read_delimited
from datamodules.sources.lists.documents import looks_like_json, read_json_table
from datamodules.sources.lists.headerless import name_columns
from datamodules.sources.lists.parquet import read_parquet
from datamodules.sources.lists.roles import BOX, Roles, are_marks, by_position, find_roles, header_names, roles_of
from datamodules.sources.lists.tables import REST, Table
from datamodules.sources.lists.urls import find_urls, has_urls
from datamodules.sources.matching import as_keys, match_files
from datamodules.sources.names import MEDIA_ENDING, is_container, normal, suffix
from datamodules.sources.request import Found, Request
from datamodules.sources.samples import Note, Samples, iter_keys, no_labels, passed_over
from datamodules.sources.stores import Store, hash_keys
from datamodules.sources.text import read_utf8

SUFFIXES = ("csv", "tsv", "txt", "lst", "list", "json", "jsonl", "ndjson", "parquet")


def read_list(store: Store, key: str, request: Request) -> Found:
    """Paths are relative to `root`, or else to the list."""
    folder = "" if request.root else posixpath.dirname(key)
    named = request.split or request.split_of_file(key)
    return read_table(open_table(store, key, request), request.root or store, request, folder, named, downloaded=True)


def open_table(store: Store, key: str, request: Request) -> Table:
    if suffix(key) == "parquet":
        return read_parquet(store, key)
    content, where = read_utf8(store, key), store.locate(key)
    if suffix(key) in ("json", "jsonl", "ndjson") or looks_like_json(content):
        return read_json_table(content, where, request)
    return read_delimited(content, where, header_names(request), by_position=by_position(request))


def read_table(
    table: Table,
    store: Store,
    request: Request,
    folder: str = "",
    split: str | None = None,
    *,
    downloaded: bool = False,
) -> Found:
    """`split` is the one that the table is known to be for. The labels stay as written, for `targets.settle`.

    If the files may have been `downloaded` with the table, those that it names by URL are sought in `store` first.
    """
    if not len(table):
        raise DataNotFoundError(f"{table.where} lists no files. Add rows of `path label`, or a header and rows.")
    facts: dict[str, np.ndarray] = {}
    if REST in table.columns:
        _check_lengths(table, ["path"], [REST])
        table, facts = name_columns(table, request)
    roles = find_roles(table, request)
    _check_lengths(
        table, [roles.named["path"], *(roles.kept[n] for n in request.linked if n in roles.kept)], roles.label
    )
    if request.video and len(roles.label) == 1 and segments.has_actions(table, roles.label[0]):
        table, facts = segments.read_actions(table, roles.label[0], request)
    elif request.video:
        facts |= segments.read_times(table, roles.named, request)
    if request.retrieval:
        facts |= _retrieval_facts(table, roles.named)

    def files(name: str) -> Samples:
        paths = table.text(name)
        if not (named := filled(paths)).all():
            raise table.fault(named.argmin().item(), f"the column {name!r} is empty. Fill it or remove the row")
        if name in table.stores:
            if request.video:
                raise DataError(f"{table.where} has files inside it, which works for images only. Save them as files.")
            return Samples((table.stores[name],), pa.chunked_array([paths.cast(pa.large_binary())]), unlabelled)
        if normal(name) == "youtubeid" and facts.keys() >= {"start", "end"}:
            paths = segments.cut_clips(paths, facts, store, request)
        if not has_urls(paths):
            return beside(paths)
        sought = request.root is not None or (downloaded and store.lists_all)
        return find_urls(paths, table.where, table.numbers, request, beside if sought else None)

    def beside(paths: Any) -> Samples:
        listed = Samples((store,), as_keys(paths, folder), unlabelled)
        return match_files(listed, request, table.where, table.numbers, folder, split)

    unlabelled, groups = no_labels(len(table)), _splits(table, roles.named.get("split"), request)
    samples = replace(
        files(roles.named["path"]),
        columns=facts,
        cells={n: pa.chunked_array([table.columns[roles.kept[n]]]) for n in request.kept if n in roles.kept},
        linked={name: files(roles.kept[name]) for name in request.linked if name in roles.kept},
        notes=(*table.notes, *roles.notes, *_notes(table, roles, request, facts)),
    )
    if roles.label:
        _check_labels(table, roles, request)
        samples = _with_labels(samples, table, roles.label)
    elif "label" not in request.columns and request.target != "none" and request.split != "predict":
        in_split = request.split or split == "train" or None not in groups or samples.cells
        samples = _labelled_by_folder(samples) if in_split and not request.linked else samples
    return {name: _without_repeats(samples.take(rows), table.where, request) for name, rows in groups.items()}


def _check_lengths(table: Table, paths: list[str], labels: list[str]) -> None:
    for names, what, limit in ((paths, "path", MAX_PATH), (labels, "label", MAX_LABEL)):
        for name in names:
            kind = table.columns[name].type
            sizes = np.asarray(pc.binary_length(table.text(name))) if is_text(kind) or is_list(kind) else np.zeros(1)
            if sizes.max() > limit:
                raise table.fault(
                    sizes.argmax().item(),
                    f"the {what} in the column {name!r} has {sizes.max():,} bytes, past the limit of {limit:,}. "
                    "Correct it, or name another column in `columns`",
                )


def _splits(table: Table, name: str | None, request: Request) -> dict[str | None, np.ndarray]:
    if name is None:
        return {None: np.ones(len(table), bool)}
    flagged = request.split_in(name)  # as in `is_valid`

    def position(cell: str) -> int:
        split = request.split_named(cell) or request.split_in(cell)
        if split is None and flagged:
            split = flagged if as_flag(cell) else "test" if flagged == "train" else "train"
        return request.splits.index(split or "")

    codes = table.convert(name, "split", lambda c: each_value(c, position), f"one of {', '.join(request.splits)}")
    request.check_one_val(table.text(name).unique().to_pylist(), f"The column {name!r} in {table.where}")
    return {request.splits[code]: codes == code for code in np.unique(codes)}


def _retrieval_facts(table: Table, named: dict[str, str]) -> dict[str, np.ndarray]:
    facts: dict[str, np.ndarray] = {
        role: table.convert(named[role], role, lambda column: each_value(column, as_flag), "true or false")
        for role in ("query", "gallery")
        if role in named
    }
    if "camera" in named:
        facts["camera"] = each_value(table.columns[named["camera"]], camera_number)
    if all(role in named for role in BOX):
        facts["box"] = np.stack([table.convert(named[role], role, as_numbers, "a number") for role in BOX], axis=1)
        if len(partial := np.flatnonzero(np.isnan(facts["box"]).sum(1) % 4)):
            raise table.fault(partial[0], "its box lacks a corner. Give all of x1, y1, x2 and y2, or none")
    return facts


def _notes(table: Table, roles: Roles, request: Request, facts: dict[str, np.ndarray]) -> list[Note]:
    wanted = roles_of(request) - (set() if "box" in facts else set(BOX))
    used = {role: name for role, name in roles.named.items() if role in wanted}
    unused = [name for name in table.columns if name not in (*used.values(), *roles.label, *roles.kept.values())]
    if roles.label:
        used = {"path": used["path"], "label": some(roles.label, 8)} | used
    columns = ", ".join(role if role == name else f"{role} from {name}" for role, name in used.items())
    columns += f"; also kept: {some(list(roles.kept.values()), 20)}" if roles.kept else ""
    notes = [Note("read", f"{table.where}: {columns}")]
    if unused:
        notes.append(passed_over(f"The columns {some(unused, 20)} of {table.where}.", serious=False))
    if request.video and not {"start", "end", "duration"} & {*roles.named, *request.columns, *facts}:
        notes += segments.unused_times(table, unused)
    return notes


def _check_labels(table: Table, roles: Roles, request: Request) -> None:
    """Refuse cells that would pass for class names, and are not."""
    name, cells = roles.label[0], table.text(roles.label[0], 100)
    if name in table.stores:
        raise DataError(
            f"The column {name!r} in {table.where} holds images, not labels. For masks, use SegmentationDataModule. "
            "Or name another column with columns={'label': ...}."
        )
    if not (present := filled(cells)).any():
        return
    row, cells = present.argmax().item(), cells.filter(present)
    for pattern, what, fix in (
        (rf"(?s).+{MEDIA_ENDING}", "a file", "For masks, use SegmentationDataModule"),
        (r"(?s)\[?\{.*['\"]:.*", "a record", "Give the label a column of its own"),
    ):
        if request.target != "class" and all_match(cells, pattern):
            raise table.fault(
                row,
                f"the label {shown(cells[0])} looks like {what}. {fix}. Or name another column with "
                "columns={'label': ...}, or set target='class' if it is a class",
            )
    if request.target not in (None, "multilabel") or len(roles.label) > 1 or request.retrieval:
        return
    paths = table.text(roles.named["path"])
    for verdict in [each for each in roles.spare if are_marks(table, each) and "start" not in roles.named]:
        if len(paths.unique()) == len(paths):
            return
        pairs = pa.table({"path": paths, "mark": table.text(verdict)}).group_by(["path", "mark"]).aggregate([])
        labelled = pa.table({"path": paths, "label": table.text(name)}).group_by(["path", "label"]).aggregate([])
        if min(len(pairs), len(labelled)) > len(paths.unique()):
            raise DataError(
                f"{table.where} gives a file's labels one to a row, and the column {verdict!r} may say that a "
                f"row's {name} is absent. Pass a DataFrame with only the rows that count, or without that column."
            )


def _with_labels(samples: Samples, table: Table, names: list[str]) -> Samples:
    columns = {name: table.columns[name] for name in names}
    if normal(names[0]) == "predictionstring":  # Kaggle's ImageNet: a class and a box, once for each object
        columns[names[0]] = pc.replace_substring_regex(table.text(names[0]), r"\s.*", "")
    if len(names) == 1 and (classes := table.classes.get(names[0])):
        samples = replace(samples, names=classes, naming="given")
        columns[names[0]] = named_classes(columns[names[0]], classes, table.where)
    return samples.with_written(columns, table.where)


def named_classes(column: Any, classes: list[str], where: str) -> Any:
    """Class indices, or lists of them, as the names that they stand for."""
    if is_list(column.type):
        ends = np.cumsum(pc.list_value_length(column).fill_null(0).to_numpy(), dtype=np.int64)
        return pa.LargeListArray.from_arrays(np.append(0, ends), named_classes(column.flatten(), classes, where))
    if not pa.types.is_integer(column.type):
        return column
    indices = column.cast(pa.int64()).fill_null(-1).to_numpy()
    if indices.max(initial=0) >= len(classes):
        raise DataError(f"{where} has the label {indices.max()}, but names only {len(classes)} classes. Name them all.")
    return pa.array(["", *classes], TEXT).take(np.maximum(indices, -1) + 1)


def _labelled_by_folder(samples: Samples) -> Samples:
    """A list that only says which files are in a split leaves their classes to their folders."""
    found = pc.extract_regex(whole(samples.keys), r"(?P<folder>[^/]+)/[^/]*$")
    if found.null_count:
        return samples
    folders = found.field("folder").dictionary_encode()
    names = [name.decode(errors="surrogateescape") for name in folders.dictionary.to_pylist()]
    if all(map(is_container, names)):
        return samples
    return replace(samples, labels=folders.indices.to_numpy(), names=names, naming="implied")


def _without_repeats(samples: Samples, where: str, request: Request) -> Samples:
    """Some tables give a file's labels one to a row."""
    if samples.written is None or samples.written.num_columns > 1 or samples.columns:
        return samples
    if np.diff(np.sort(hash_keys(iter_keys(samples.keys)))).all():
        return samples
    (name,), codes = samples.written.column_names, whole(samples.keys).dictionary_encode().indices.to_numpy()
    cells, first = as_text(samples.written[name]), np.unique(codes, return_index=True)[1]
    if request.target == "multilabel":
        lists = pa.LargeListArray.from_arrays(
            np.append(0, np.bincount(codes).cumsum()), cells.take(np.argsort(codes, kind="stable"))
        )
        return samples.take(first).with_written({name: lists}, where)
    differs = np.asarray(pc.not_equal(cells, cells.take(first[codes])))
    if not differs.any() or matching(cells, rf"\d+( \d+)+|.*{SEVERAL}").any():  # a row that has all its labels
        return samples
    row = differs.argmax().item()
    return samples.noting(
        passed_over(
            f"{where} lists {samples.key(row)} as {shown(cells[first[codes[row]]])} and again as {shown(cells[row])}, "
            "and each row is a sample of its own. To join a file's rows, set target='multilabel'.",
            serious=request.target is None,
        )
    )


def with_columns(request: Request, **columns: str | None) -> Request:
    """A layout's column names, unless the user has chosen others."""
    return replace(request, columns=columns | dict(request.columns))
