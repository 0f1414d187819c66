"""Which part of its video a row stands for."""

import contextlib
import functools
import itertools
import os
import posixpath
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError
from datamodules.sources.cells import (
    NUMBER,
    SEVERAL,
    TEXT,
    BadCell,
    all_match,
    as_numbers,
    as_text,
    filled,
    matching,
    shown,
)
from datamodules.sources.lists.tables import Table
from datamodules.sources.names import normal, words
from datamodules.sources.request import Request
from datamodules.sources.samples import Note, passed_over
from datamodules.sources.stores import Store

_WORDS = {
    "start": {"start", "starts", "begin", "beginning", "onset", "from", "first", "in"},
    "end": {"end", "ends", "stop", "finish", "offset", "to", "until", "last", "out"},
}
_SIZES = {"width", "height", "w", "h", "fps", "id", "index", "class", "size"}
_CLOCK = r"(?:(?P<h>\d+):)?(?P<m>\d+):(?P<s>\d+(?:[.,]\d*)?)"
_MOMENT = r"[\d:]+(?:\.\d*)?"
_RANGE = rf"^[\[(]?\s*(?P<start>{_MOMENT})(?:\s*[-,;{SEVERAL}]\s*|\s+)(?P<end>{_MOMENT})\s*[\]){SEVERAL}]?$"
_TIME_WORDS = {"time", "times", "timestamp", "timestamps", "segment", "segments", "interval", "span", "range"}
_TIME = rf"(?:\d+:)?\d+:\d+(?:[.,]\d*)?|{NUMBER}|\d+,\d+|"


def find_times(table: Table, named: dict[str, str], spare: list[str]) -> dict[str, str]:
    """The columns that are named for a start and an end, and hold times. Seconds come before frames."""
    timed = [name for name in spare if all_match(table.text(name), _TIME) and filled(table.text(name)).any()]
    found = {
        role: [named[role]] if role in named else [name for name in timed if _speaks_of(name, role)] for role in _WORDS
    }
    if not found["end"]:
        found["end"] = [name for name in timed if found["start"] and _is_length(name)]
    for frames in (False, True):
        start, end = ([name for name in found[role] if _counts_frames(name) == frames] for role in _WORDS)
        if len(start) == len(end) == 1:
            return {"start": start[0], "end": end[0]}
    doubtful = [name for names in found.values() for name in names if name not in named.values()]
    clocks = [name for name in timed if matching(table.text(name), _CLOCK).any()]
    paths = table.text(named["path"])
    repeats = not named.keys() & _WORDS.keys() and len(paths.unique()) < len(paths)
    if doubtful or (repeats and (doubtful := clocks or _rising(table, timed))):
        raise DataError(
            f"{table.where} may give a part of each video in the columns {doubtful}. Name them, as in "
            f"columns={dict(zip(_WORDS, doubtful))}, or pass columns={{'start': None}} for whole videos."
        )
    return {}


def unused_times(table: Table, spare: list[str]) -> list[Note]:
    timed = [name for name in spare if all_match(table.text(name), _TIME)]
    ranges = [name for name in spare if name not in timed and _is_range(table, name)]
    moments = [name for name in spare if _TIME_WORDS & set(words(name)) or all_match(table.text(name), _CLOCK)]
    found = _rising(table, timed) or ranges[:1] or [name for name in moments if not _is_length(name)][:2]
    if not found:
        return []
    chosen = dict(zip(_WORDS, found * 2 if found[0] in ranges else found))
    return [
        passed_over(
            f"Whole videos are read from {table.where}. If {found} give a part of each, pass columns={chosen}; if "
            "not, pass columns={'start': None}."
        )
    ]


def _is_range(table: Table, name: str) -> bool:
    """Whether the cells are like `1.5-4` or `[1.5, 4]`."""
    parts = pc.extract_regex(table.text(name, 100), _RANGE)
    if parts.null_count or not _SIZES.isdisjoint(words(name)):
        return False
    with contextlib.suppress(BadCell):
        return bool((_seconds(parts.field("start")) < _seconds(parts.field("end"))).all())
    return False


def _rising(table: Table, names: list[str]) -> list[str]:
    """Neighbouring columns of which the second is always the larger."""
    for pair in itertools.pairwise(table.columns):
        if all(name in names and _SIZES.isdisjoint(words(name)) for name in pair):
            try:
                first, second = (_seconds(table.columns[name]) for name in pair)
                if (first < second).all() and np.ptp(first) > 0:
                    return list(pair)
            except BadCell:
                continue
    return []


def _speaks_of(name: str, role: str) -> bool:
    starts = ("start", "begin") if role == "start" else ("endtime", "endframe", "endsec", "stop")
    if {"date", "year", "day"} & set(words(name)):
        return False
    return not _WORDS[role].isdisjoint(words(name)) or normal(name).removeprefix("t").startswith(starts)


def _is_length(name: str) -> bool:
    return "duration" in words(name) and "video" not in words(name)


def _counts_frames(name: str) -> bool:
    return "frame" in normal(name) or "f" in words(name)


def _seconds(column: Any) -> np.ndarray:
    column = as_text(column)
    clock = matching(column, _CLOCK)
    seconds = as_numbers(pc.if_else(clock, "", column))
    if clock.any():
        parts = pc.extract_regex(pc.replace_substring(column.filter(clock), ",", "."), _CLOCK)
        hours, minutes, rest = (np.nan_to_num(as_numbers(parts.field(unit))) for unit in "hms")
        seconds[clock] = hours * 3600 + minutes * 60 + rest
    return seconds


def _bound(role: str, column: Any) -> np.ndarray:
    """The start or the end of each range."""
    cells = as_text(column)
    if (bad := filled(cells) & ~matching(cells, _RANGE)).any():
        raise BadCell(bad.argmax().item())
    return _seconds(pc.struct_field(pc.extract_regex(cells, _RANGE), role))


def read_times(table: Table, named: dict[str, str]) -> dict[str, np.ndarray]:
    """Seconds, or frames where a column's name says so. Frames count from 0, and the end is left out."""
    names = {role: named[role] for role in _WORDS if role in named}
    ranged = len(names) == 2 and names["start"] == names["end"]
    parsers = {role: functools.partial(_bound, role) if ranged else _seconds for role in names}
    expected = "a range such as 1.5-4" if ranged else "a number or a time"
    times = {role: table.convert(name, role, parsers[role], expected) for role, name in names.items()}
    for role, name in names.items():
        if {"ms", "msec", "millis", "milliseconds"} & set(words(name)):
            times[role] /= 1000
    if len(times) == 2 and _is_length(names["end"]):
        times["end"] += times["start"]
    if len(units := set(map(_counts_frames, names.values()))) > 1:
        raise DataError(f"{table.where}: of {list(names.values())}, only one counts frames. Name two with one unit.")
    if units != {True}:
        return times
    start, end = (times.get(role, np.full(len(table), np.nan)) for role in _WORDS)
    if (odd := (start < 0) | (end < start)).any():
        raise table.fault(odd.argmax().item(), f"{list(names.values())} is not a range of frames. Correct it")
    start = np.nan_to_num(start)
    end = np.maximum(end, start + 1)
    counts = np.where(np.isnan(end), -1, end - start).astype(np.int64)
    return {"start_frame": start, "end_frame": end, "first_frame": start.astype(np.int64), "frame_count": counts}


def has_actions(table: Table, name: str) -> bool:
    """Whether the cells are like `sit 1.1 2.2;stand 0.0 1.6`."""
    cells = table.text(name)
    action = rf"[^;|]*[^;|\d\s.][^;|]*\s+{NUMBER}\s+{NUMBER}\s*"
    return all_match(cells, rf"({action}([;|]|$))*") and bool(filled(cells).any())


def read_actions(table: Table, name: str, request: Request) -> tuple[Table, dict[str, np.ndarray]]:
    """Each action as a row with its times, or each video with all its actions."""
    cells = table.text(name)
    if request.target not in ("class", "multilabel") and not request.windows:
        row = filled(cells).argmax().item()
        raise table.fault(
            row,
            f"{name}={shown(cells[row])} holds actions with their times. Set target='class' for one sample for each "
            "action, or target='multilabel' for whole videos with all their actions",
        )
    actions = pc.split_pattern_regex(cells, "[;|]")
    rows, flat = pc.list_parent_indices(actions).to_numpy(), actions.flatten()
    parts = pc.extract_regex(flat, rf"^\s*(?P<name>\S.*?)\s+(?P<start>{NUMBER})\s+(?P<end>{NUMBER})\s*$")
    if request.target == "multilabel" and not request.windows:
        names = pa.ListArray.from_arrays(actions.offsets, pc.struct_field(parts, "name"))
        return replace(table, columns=table.columns | {name: names}), {}
    kept = np.asarray(parts.is_valid()) | bool(request.windows)  # a video without actions still has windows
    rows, parts = rows[kept], parts.filter(kept)
    columns = {key: column.take(rows) for key, column in table.columns.items()}
    columns[name] = as_text(pc.struct_field(parts, "name"))
    times = {role: as_numbers(pc.struct_field(parts, role)) for role in _WORDS}
    return replace(table, columns=columns, numbers=table.numbers[rows]), times


def cut_clips(ids: Any, times: dict[str, np.ndarray], store: Store, request: Request) -> Any:
    """Downloaders cut each clip and name it `id_000010_000020`. Its `times` then apply no more, and are cleared."""
    names = itertools.chain.from_iterable([posixpath.basename(d), *files] for d, files in store.folders())
    on_disk = {name.rpartition(".")[0] if request.is_media(name) else name for name in names}
    whole = [pa.array(np.nan_to_num(times[role]).round().astype(np.int64)).cast(TEXT) for role in _WORDS]
    cut = pc.binary_join_element_wise(ids, *(pc.utf8_lpad(part, 6, "0") for part in whole), pa.scalar("_", TEXT))
    is_cut = np.asarray(pc.is_in(cut.cast(pa.large_binary()), pa.array(map(os.fsencode, on_disk), pa.large_binary())))
    times["start"][is_cut] = times["end"][is_cut] = np.nan
    return pc.if_else(is_cut, cut, ids)
