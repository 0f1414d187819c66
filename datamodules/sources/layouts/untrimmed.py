"""EPIC-KITCHENS, Charades and ActivityNet: long videos, with tables of segments that name them by an id."""

import posixpath
import re
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError, DataNotFoundError, some
from datamodules.sources.cells import TEXT, all_match, filled
from datamodules.sources.layouts.common import files_beside
from datamodules.sources.lists.reading import open_table, read_table, with_columns
from datamodules.sources.lists.tables import Table
from datamodules.sources.names import IMAGE_SUFFIXES, stem, suffix
from datamodules.sources.request import Found, Layout, Request
from datamodules.sources.samples import concatenate, noting, passed_over
from datamodules.sources.stores import Store
from datamodules.sources.text import read_fields

_CHARADES_RATE = 24


class _Videos:
    """The videos anywhere in a store, by their ids. A file goes before a folder of its frames."""

    def __init__(self, store: Store, request: Request) -> None:
        self.store, self._request = request.root or store, request
        files, folders = defaultdict(list), defaultdict(list)
        for folder, names in self.store.folders():
            for name in filter(request.is_media, names):
                files[stem(name)].append(posixpath.join(folder, name))
            if folder and "flow" not in folder.lower() and any(suffix(name) in IMAGE_SUFFIXES for name in names):
                folders[posixpath.basename(folder)].append(folder)
        self._found, self._missing = (files, folders), dict[str, None]()

    def _key(self, name: str, where: str) -> str:
        for found in self._found:
            keys = found.get(name, []) + found.get(f"v_{name}", [])  # ActivityNet's files have this prefix
            if len(wanted := [key for key in keys if not self._request.excludes(self.store, key)]) > 1:
                raise DataError(
                    f"{name!r} in {where} could be {some(sorted(wanted))} in {self.store.root}. Set `root` to the "
                    "folder of one version, or `exclude` the others."
                )
            if wanted:
                return wanted[0]
        self._missing |= {} if any(name in f or f"v_{name}" in f for f in self._found) else {name: None}
        return ""

    def read(self, table: Table, ids: str, request: Request, split: str | None = None) -> Found:
        """Few have every video of these datasets, so the rows of absent ones are left out, and named by `noted`."""
        if ids not in table.columns:
            raise DataError(f"{table.where} has no column {ids!r}. Use the published file, or rename this one.")
        names = table.text(ids).dictionary_encode()
        keys = pa.array([self._key(name, table.where) for name in names.dictionary.to_pylist()], TEXT)
        columns, rows = table.columns | {"file": keys.take(names.indices)}, filled(keys.take(names.indices))
        if not rows.any():
            return {}
        table = replace(table, columns={n: c.filter(rows) for n, c in columns.items()}, numbers=table.numbers[rows])
        found = read_table(table, self.store, replace(request, columns={**request.columns, "path": "file"}))
        return {name or split: samples for name, samples in found.items()}

    def noted(self, parts: list[Found], where: str) -> Found:
        missing = list(self._missing)
        if not any(parts):
            raise DataNotFoundError(
                f"None of the videos in {where}, such as {some(missing, 3)}, is in {self.store.root}. Set `root` to "
                "the folder that holds them."
            )
        splits = dict.fromkeys(split for part in parts for split in part)
        found = {split: concatenate([part[split] for part in parts if split in part]) for split in splits}
        text = (
            f"Leaving out {len(missing):,} videos of {where} that are not in {self.store.root}: {some(missing)}. "
            "Scores then differ from published ones. Add them, or set `root` to a folder that holds them all."
        )
        return noting(found, [passed_over(text)] * bool(missing))


def _open(store: Store, key: str, request: Request) -> Table:
    """With its columns named as published, whatever a spreadsheet has made of them."""
    if not len(table := open_table(store, key, request)):
        raise DataNotFoundError(f"{table.where} lists no videos. Download it again.")
    return replace(table, columns={name.lower().replace(" ", "_"): column for name, column in table.columns.items()})


def _with_names(table: Table, column: str, store: Store, key: str, request: Request) -> Table:
    """EPIC's classes are numbers, and a table beside it starts each row with a number and its name."""
    kind = re.fullmatch("(verb|noun)_class", column)
    prefix = "epic_100_" if "epic_100" in key.lower() else "epic_"
    index = kind and files_beside(store, key).get(f"{prefix}{kind[1]}_classes.csv")
    if not index or request.classes or not all_match(table.text(column), r"\d{1,9}"):
        return table
    listed = open_table(store, index, replace(request, columns={"path": 1, "label": 0}))
    rows = zip(*(listed.text(name).to_pylist() for name in list(listed.columns)[:2]))
    names = {int(number): name for number, name in rows if number.isdecimal()}
    if sorted(names) != list(range(len(set(names.values())))):
        raise DataError(f"{listed.where} does not give one name to each number from 0. Use the published file.")
    columns = table.columns | {column: table.text(column).cast(pa.int64())}
    return replace(table, columns=columns, classes={column: [names[number] for number in sorted(names)]})


def _epic_kitchens(store: Store, keys: list[str], request: Request) -> Found:
    videos, parts = _Videos(store, request), []
    for key in [key for key in keys if "epic_100" in key.lower()] or keys:
        table = _open(store, key, request)
        labelled = "verb_class" in table.columns
        asked = with_columns(request, label="verb_class", start="start_timestamp", end="stop_timestamp")
        asked = asked if labelled else replace(asked, split="predict", columns={**asked.columns, "label": None})
        if (label := asked.columns["label"]) in list(table.columns):
            table = _with_names(table, label, store, key, request)
        parts.append(videos.read(table, "video_id", asked, request.split_in(stem(key)) if labelled else "predict"))
    # The frames of videos with a number of three digits were extracted at 50 a second, and the others at 60.
    return {
        split: table.with_columns(frame_rate=np.where(pc.match_substring_regex(table.keys, r"_\d{3}[^/]*$"), 50.0, 60))
        for split, table in videos.noted(parts, store.locate(keys[0])).items()
    }


def _charades(store: Store, keys: list[str], request: Request) -> Found:
    videos, parts = _Videos(store, request), []
    asked = with_columns(replace(request, target=request.target or "multilabel"), label="actions", start=None)
    index = files_beside(store, keys[0]).get("charades_v1_classes.txt")
    lines = read_fields(store, index, r"(c\d{3})[\s,]+([^;|]+)", "c000 Its name") if index else []
    names = {code: name for code, name in lines}  # noqa: C416
    for key in keys:
        table = _open(store, key, request)
        if names and asked.columns["label"] == "actions" and "actions" in table.columns and not request.classes:
            cells = table.text("actions").to_pylist()
            for row, cell in enumerate(cells):
                if unknown := [code for code in re.findall(r"\bc\d+", cell) if code not in names]:
                    raise table.fault(row, f"{unknown[0]} is not in {store.locate(index or '')}. Correct it")
                cells[row] = re.sub(r"\bc\d+", lambda code: names[code[0]], cell)
            columns = table.columns | {"actions": pa.array(cells, TEXT)}
            table = replace(table, columns=columns, classes={"actions": list(names.values())})
        parts.append(videos.read(table, "id", asked, "train" if "train" in stem(key).lower() else "val"))
    found = videos.noted(parts, store.locate(keys[0]))
    return {split: table.with_columns(frame_rate=float(_CHARADES_RATE)) for split, table in found.items()}


def _activitynet(store: Store, keys: list[str], request: Request) -> Found:
    key = max(keys, key=posixpath.basename)  # version 1.3 holds all of 1.2
    videos, table = _Videos(store, request), _open(store, key, request)
    if "label" in table.columns:
        table = replace(table, classes={"label": sorted(set(table.text("label").to_pylist()) - {""})})
    else:
        request = with_columns(request, label=None)
    return videos.noted([videos.read(table, "id", request)], table.where)


LAYOUTS = {
    "epic_kitchens": Layout(
        r"EPIC_(100_(train|validation|test_timestamps)|train_action_labels|test_s[12]_timestamps)\.csv", _epic_kitchens
    ),
    "charades": Layout(r"Charades_v1_(train|test)\.csv", _charades),
    "activitynet": Layout(r"activity_net\.v1-[23](\.min)?\.json", _activitynet),
}
