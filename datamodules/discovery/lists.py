"""From a list or table to its sources: one for each split that it names."""

import contextlib
import posixpath
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.discovery import dialects, times
from datamodules.discovery.caption_columns import caption_rules, with_caption_column, with_shared_images
from datamodules.discovery.detection.columns import OBJECT_ROLES, named_columns, object_columns, with_named_rest
from datamodules.discovery.drafts import Draft, Found, Search, doubt
from datamodules.discovery.headerless import rest_rules
from datamodules.discovery.roles import Roles, are_marks, by_position, find_roles, header_names, roles_of
from datamodules.errors import DataError, DataNotFoundError, MissingFilesError
from datamodules.samples import rules
from datamodules.samples.files import check_lengths
from datamodules.samples.formats import BOX
from datamodules.samples.masks import MASK, RUNS, is_run_lengths
from datamodules.samples.matching import AmbiguousPathError
from datamodules.samples.patterns import escape
from datamodules.samples.schema import Rule, Source, as_list, plain
from datamodules.samples.table import iter_keys
from datamodules.samples.urls import has_urls
from datamodules.storage.names import MEDIA_ENDING, is_container, is_for_companions, normal, words
from datamodules.storage.stores import Store, hash_keys
from datamodules.tables.cells import (
    MAX_LABEL,
    SEVERAL,
    all_match,
    as_flag,
    as_text,
    each_value,
    filled,
    matching,
    shown,
    whole,
)
from datamodules.tables.table import REST, Table


def table_source(store: Store, key: str, request: Search) -> Source:
    """The table's place and dialect. Its paths are relative to `root`, or else to the table."""
    table = dialects.open_table(
        store,
        key,
        known=header_names(request),
        by_position=by_position(request),
        video=request.video,
        captions=request.captions,
        is_split=request.split_named,
        is_media=request.is_media,
    )
    source: Source = {"root": (request.root or store).root, "table": request.reader.places.keep_file(store, key)}
    source |= {"dialect": dialect} if (dialect := plain(table.dialect)) else {}
    request.reader.table(source, table)
    return source | ({"under": posixpath.dirname(key)} if "/" in key and request.root is None else {})


def draft_list(store: Store, key: str, request: Search, avoid: list[str] | None = None) -> Found:
    """No path is taken for a file that fits `avoid`, unless it is written in full."""
    source = table_source(store, key, request) | ({"avoid": avoid} if avoid else {})
    return draft_table(source, request, request.split or request.split_of_file(key))


def draft_table(source: Source, request: Search, split: str | None = None) -> Found:
    """`split` is the one that the table is known to be for."""
    if not len(table := request.reader.table(source)):
        raise DataNotFoundError(f"{table.where} lists no files. Add rows of `path label`, or a header and rows.")
    if REST in table.columns:
        check_lengths(table, ["path"], "path")
        check_lengths(table, [REST], "label", MAX_LABEL)
        source = source | ((request.objects and with_named_rest(table)) or rest_rules(table, request))
    columns = request.reader.columns(source)
    if REST in table.columns:  # its other parts have their roles already
        wanted = ("path", "split", *request.linked, *["label"] * ("label" in source))
        columns = replace(columns, columns={name: c for name, c in columns.columns.items() if name in wanted})
    objects, doubts = object_columns(columns, request) if request.objects else (None, [])
    if objects is not None:
        source, taken = source | {"objects": objects}, named_columns(objects, columns)
        columns = replace(columns, columns={name: c for name, c in columns.columns.items() if name not in taken})
        request = replace(
            request, columns={role: c for role, c in request.columns.items() if role not in (*OBJECT_ROLES, *BOX)}
        )
    request = with_caption_column(columns, request)
    roles = find_roles(columns, request)
    if "path" not in roles.named:
        raise DataError(
            f"{table.where} has the columns {list(table.columns)}. Say which names the files: columns={{'path': ...}}."
        )
    draft = Draft(field_rules(roles, request) | source).remarking(*roles.doubts, *doubts)
    if request.video and not {"start", "end", "duration"} & {*roles.named, *request.columns, *draft.source}:
        draft = draft.remarking(*times.doubtful_times(roles.table, roles.spare) * ("frame_count" not in source))
    groups = split_cells(roles.table, roles.named.get("split"), request)
    unlabelled = "label" not in (*draft.source, *request.columns) and not draft.doubts and not request.linked
    unlabelled = unlabelled and request.target != "none" and request.split != "predict"
    found: Found = {}
    for name, cells in groups.items():
        own = draft.but(rows={"column": roles.named["split"], "is": cells}) if name else draft
        own = with_files_found(own, roles, request, split or name)
        in_split = request.split or split == "train" or name or roles.kept
        own = with_shared_images(own, request) if "caption" in own.source else own
        found[name] = [_with_repeats(_labelled_by_folder(own, request) if unlabelled and in_split else own, request)]
    return found


def field_rules(roles: Roles, request: Search) -> Source:
    table, named, wanted = roles.table, roles.named, roles_of(request)
    source: Source = {"path": named["path"]} if named.get("path", "path") != "path" else {}
    source |= {
        role: named[role] for role in ("query", "gallery", "camera", "group", "fold") if role in wanted & named.keys()
    }
    if "fold" in source and matching(table.text(named["fold"]), "(?i)fold.*").any():
        source["fold"] = {"column": named["fold"], "replace": ["(?i)fold[-_ ]?", ""]}
    if request.retrieval and all(role in named for role in BOX):
        source["box"] = [named[role] for role in BOX]
    if roles.label:
        check_lengths(table, roles.label, "label", MAX_LABEL)
        source["label"] = roles.label if len(roles.label) > 1 else roles.label[0]
    if request.video and len(roles.label) == 1 and times.has_actions(table, roles.label[0]):
        source |= times.action_rules(table, roles.label[0], request)
    elif request.video:
        source |= times.time_rules(table, named, request)
    if roles.label and "actions" not in source:
        _check_labels(table, roles, request)
        if normal(roles.label[0]) == "predictionstring":  # Kaggle's ImageNet: a class and a box, once for each object
            source["label"] = {"column": roles.label[0], "replace": [r"\s.*", ""]}
    if normal(named.get("path", "")) == "youtubeid" and "start" in source:
        source["cut_clips"] = True
    if request.captions:
        source |= caption_rules(roles, request)
    kept = dict(roles.kept)
    if MASK in request.linked and (name := kept.pop(MASK, None)):
        source[MASK] = _mask_rule(name, roles)
    if renamed := {name: column for name, column in kept.items() if name != column}:
        source["columns"] = renamed
    return source


def _mask_rule(name: str, roles: Roles) -> Rule:
    """Kaggle counts its `EncodedPixels` down the columns. Of other run lengths, nothing says which way they go."""
    table = roles.table
    if not all_match(table.text(name), RUNS) or not matching(table.text(name), r"\d+ .*").any():
        return name
    if classes := [
        n for n in table.columns if {"class", "category"} & set(words(n)) and len(table.text(n).unique()) > 1
    ]:
        raise DataError(
            f"{table.where} has run lengths for several classes in {classes[0]!r}, and only those of one class are "
            "read. Save the masks as images, or pass a DataFrame with one class's rows."
        )
    choices = [{"column": name, "as": way} for way in ("runs_down", "runs_across")]
    if normal(name) != "encodedpixels":
        text = f"The run lengths in the column {name!r} of {table.where} may go down the columns or along the rows."
        roles.doubts.append(doubt(MASK, choices, f"{text} If they go down, as Kaggle's do, call it EncodedPixels."))
    return choices[0]


def split_cells(table: Table, name: str | None, request: Search) -> dict[str | None, list[str]]:
    """The cells that stand for each split."""
    if name is None:
        return {None: []}
    flagged, cells = request.split_in(name), defaultdict(list)  # as in `is_valid`

    def place(cell: str) -> int:
        split = request.split_named(cell) or request.split_in(cell)
        if split is None and flagged:
            split = flagged if as_flag(cell) else "test" if flagged == "train" else "train"
        cells[split].append(cell)
        return request.splits.index(split or "")

    table.convert(name, "split", lambda column: each_value(column, place), f"one of {', '.join(request.splits)}")
    request.check_one_val(table.text(name).unique().to_pylist(), f"The column {name!r} in {table.where}")
    return {split: cells[split] for split in request.splits if split in cells}


def with_files_found(draft: Draft, roles: Roles, request: Search, split: str | None) -> Draft:
    """Files that a table names by URL may have been downloaded with it. A folder stands for its images."""
    paths = roles.table.text(roles.named["path"])
    if has_urls(paths):
        near = "table" in draft.source and request.reader.places.store(draft.source["root"]).lists_all
        if request.root is not None or (near and not matching(paths, r"(?s).*\?.*|[^/]*//[^/]*@.*").any()):
            try:
                return unambiguous(draft.but(urls="copies"), request, split)
            except MissingFilesError as error:
                if request.root is not None or (error.files and matching(paths, "(?s).*://.*").all()):
                    raise
    try:
        return unambiguous(draft, request, split)
    except MissingFilesError as error:
        if not error.files and not request.video and not request.is_media(paths[0].as_py()):  # none is a file
            with contextlib.suppress(MissingFilesError):
                return unambiguous(draft.but(folders=True), request, split)
        raise


def unambiguous(draft: Draft, request: Search, split: str | None) -> Draft:
    """Of several files that fit a path, a mask is not the sample, and one in the folder of the list's split is."""
    while True:
        try:
            request.reader.rows(draft.source)
            return draft
        except AmbiguousPathError as error:
            folders = [key.split("/")[:-1] for key in error.matches]
            apart = set().union(*folders) - set(folders[0]).intersection(*folders)
            masks = [f"**/{escape(name)}/**" for name in sorted(apart) if is_for_companions(name)]
            preferred = as_list(draft.source.get("prefer"))
            own = [
                name for name in sorted(apart) if split and request.split_in(name) == split and name not in preferred
            ]
            if masks and not all(is_for_companions("/".join(each)) for each in folders):
                draft = draft.but(avoid=[*as_list(draft.source.get("avoid")), *masks])
            elif own:
                draft = draft.but(prefer=preferred + own)
            else:
                raise


def _check_labels(table: Table, roles: Roles, request: Search) -> None:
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
    if (
        "path" not in roles.named
        or request.target not in (None, "multilabel")
        or len(roles.label) > 1
        or request.retrieval
    ):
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


def _labelled_by_folder(draft: Draft, request: Search) -> Draft:
    """A list that only says which files are in a split leaves their classes to their folders."""
    rows = request.reader.rows(draft.source)
    folders = rules.value({"folder": -1}, rows.table, rows.files)
    if folders.null_count or all(map(is_container, rules.as_names(folders)[1])):
        return draft
    return replace(draft.but(label={"folder": -1}), implied=True)


def _with_repeats(draft: Draft, request: Search) -> Draft:
    """Some tables give a file's labels, or its masks, one to a row."""
    source, rows = draft.source, request.reader.rows(draft.source)
    name = source[MASK]["column"] if is_run_lengths(source) else source.get(MASK) or source.get("label")
    parts = rows.files.columns.keys() - {"store"} or source.keys() & {
        "frame_count",
        "box",
        "query",
        "gallery",
        "camera",
    }
    if not isinstance(name, str) or parts or len(rows.files.stores) > 1:
        return draft
    if np.diff(np.sort(hash_keys(iter_keys(rows.files.keys)))).all():
        return draft
    if request.target == "multilabel" or is_run_lengths(source):
        return draft.but(repeats="join")
    codes, cells = whole(rows.files.keys).dictionary_encode().indices.to_numpy(), as_text(rows.table.columns[name])
    first = np.unique(codes, return_index=True)[1][codes]
    differs = np.asarray(pc.not_equal(cells, cells.take(first)))
    whole_rows = matching(cells, rf"\d+( \d+)+|.*{SEVERAL}").any()  # a row that has all its labels
    if not differs.any() or whole_rows or request.target in ("class", "value"):
        return draft
    row = differs.argmax().item()
    text = (
        f"{rows.table.where} lists {rows.files.key(row)} with {shown(cells[first[row]])} and with {shown(cells[row])}."
    )
    if MASK in source:
        fix = "Keep one row for each image, or make its masks one with `repeats: join` in the manifest."
    else:
        fix = "To join a file's rows, set target='multilabel'. If each row is a sample, set target='class'."
    return draft.remarking(doubt("repeats", ["join", "keep"], f"{text} {fix}"))
