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
_UNITS = {
    "frames": {"frame", "frames", "f"},
    "milliseconds": {"ms", "msec", "msecs", "millis", "millisecond", "milliseconds"},
    "microseconds": {"us", "usec", "micros", "microseconds"},
    "seconds": {"s", "sec", "secs", "second", "seconds"},
    "minutes": {"min", "mins", "minute", "minutes"},
}
_PER_SECOND = {"milliseconds": 1000, "microseconds": 1e6, "minutes": 1 / 60}
TIME_UNITS = tuple(_UNITS)
_LENGTHS = {"duration", "dur", "length", "len"}
_CLOCK = r"(?:0 days )?(?:(?P<h>\d+):)?(?P<m>\d+):(?P<s>\d+(?:[.,]\d*)?)"
_MOMENT = r"[\d:]+(?:\.\d*)?"
_RANGE = rf"^[\[(]?\s*(?P<start>{_MOMENT})(?:\s*[-,;{SEVERAL}]\s*|\s+)(?P<end>{_MOMENT})\s*[\]){SEVERAL}]?$"
_TIME_WORDS = {"time", "times", "timestamp", "timestamps", "segment", "segments", "interval", "span", "range"}
_TIME = rf"(?:0 days )?(?:\d+:)?\d+:\d+(?:[.,]\d*)?|{NUMBER}|\d+,\d+|"


def find_times(table: Table, named: dict[str, str], spare: list[str]) -> dict[str, str]:
    """The columns that are named for a start and an end, and hold times. Seconds come before frames."""
    timed = [name for name in spare if all_match(table.text(name), _TIME) and filled(table.text(name)).any()]
    # A bad cell in such a column must be named, and not make the whole column go unused.
    likely = [name for name in spare if name in timed or _is_mostly_times(table.text(name))]
    found = {
        role: [named[role]] if role in named else [name for name in likely if _speaks_of(name, role)] for role in _WORDS
    }
    if not found["end"]:
        found["end"] = [name for name in likely if found["start"] and _is_length(name)]
    for frames in (False, True):
        start, end = ([name for name in found[role] if _counts_frames(name) == frames] for role in _WORDS)
        if len(start) == len(end) == 1:
            return {"start": start[0], "end": end[0]}
    if len(found["start"]) == 1 and "start" in named and found["end"] and "end" not in named:
        raise DataError(
            f"{table.where} has the start {named['start']!r}, and {found['end']} may give the end or the duration. "
            f"Name one, as in columns={{'end': {found['end'][0]!r}}}, or pass columns={{'end': None}} to go without."
        )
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


def _is_mostly_times(cells: Any) -> bool:
    present = filled(cells)
    return bool((matching(cells, rf"{_TIME}|\d[\d.,\s\p{{Zs}}]*\s?(ms|s|sec)?") & present).sum() * 2 > present.sum())


def unused_times(table: Table, spare: list[str]) -> list[Note]:
    timed = [name for name in spare if all_match(table.text(name), _TIME)]
    ranges = [name for name in spare if name not in timed and _is_range(table, name)]
    moments = [name for name in spare if _TIME_WORDS & set(words(name)) or all_match(table.text(name), _CLOCK)]
    bounds = [name for name in spare if _speaks_of(name, "start") and matching(table.text(name, 100), r"\d.*").any()]
    bounds = bounds[:1] + [name for name in spare if bounds and _speaks_of(name, "end")][:1]
    found = _rising(table, timed) or ranges[:1] or bounds or [name for name in moments if not _is_length(name)][:2]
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
    counted = normal(name) in ("numframes", "nframes", "framecount", "frames")
    return (counted or not _LENGTHS.isdisjoint(words(name))) and {"video", "total"}.isdisjoint(words(name))


def _unit(name: str) -> str | None:
    named = next((unit for unit, spellings in _UNITS.items() if not spellings.isdisjoint(words(name))), None)
    return "frames" if "frame" in normal(name) else named


def _counts_frames(name: str) -> bool:
    return _unit(name) == "frames"


def _seconds(column: Any) -> np.ndarray:
    if pa.types.is_duration(column.type):
        return as_numbers(column.cast(pa.duration("ns")).cast(pa.int64())) / 1e9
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


def _units(table: Table, names: list[str], request: Request) -> list[str]:
    """Each column's. A clock time has its own, and otherwise `time_unit` goes before the column's name."""
    units = []
    for name in names:
        cells = table.text(name)
        clocks = pa.types.is_duration(table.columns[name].type) or matching(cells, ".*:.*").any()
        unit = request.time_unit or _unit(name)
        if clocks and unit not in (None, "seconds") and (bare := matching(cells, r"[\d.]*[1-9][\d.]*")).any():
            row = bare.argmax().item()
            raise table.fault(
                row, f"{name}={shown(cells[row])} among clock times could be seconds or {unit}. Write them all one way"
            )
        units.append("seconds" if clocks else unit)
    if units[:1] in (["milliseconds"], ["frames"]):
        cells = pa.concat_arrays([table.text(name) for name in names])
        dotted, bare = matching(cells, r"[1-9]\d{0,2}\.\d{3}"), matching(cells, r"\d{1,3}")
        if dotted.any() and bare.any() and (dotted | bare | ~filled(cells)).all():
            row = dotted.argmax().item()
            raise table.fault(row % len(table), f"the point in {shown(cells[row])} could mark thousands. Leave it out")
    counted = "frames" in units and len(set(units)) > 1
    if counted or (None in units and set(units) - {None, "seconds"}):
        raise DataError(
            f"{table.where}: {names} are in {[unit or 'no stated unit' for unit in units]}. Name two columns with one "
            "unit in `columns`, or set `time_unit` if they share one."
        )
    return [unit or "seconds" for unit in units]


def read_times(table: Table, named: dict[str, str], request: Request) -> dict[str, np.ndarray]:
    """Seconds, or frames where that is the unit. Frames count from 0, and the end is left out."""
    lasting = "duration" in named or _is_length(named.get("end", ""))
    named = named | ({"end": named["duration"]} if "duration" in named else {})
    names = {role: named[role] for role in _WORDS if role in named}
    ranged = len(names) == 2 and names["start"] == names["end"]
    parsers = {role: functools.partial(_bound, role) if ranged else _seconds for role in names}
    expected = "a range such as 1.5-4" if ranged else "a number or a time"
    times = {role: table.convert(name, role, parsers[role], expected) for role, name in names.items()}
    units = _units(table, list(names.values()), request)
    times = {role: values / _PER_SECOND.get(unit, 1) for (role, values), unit in zip(times.items(), units)}
    if len(times) == 2 and lasting:
        times["end"] += np.nan_to_num(times["start"])
    if "frames" not in units:
        return times
    start, end = (times.get(role, np.full(len(table), np.nan)) for role in _WORDS)
    if (odd := (start < 0) | (end < start) | (np.fmax(start % 1, end % 1) > 0) | (np.fmax(start, end) > 2**40)).any():
        raise table.fault(odd.argmax().item(), f"{list(names.values())} is not a range of frames. Correct it")
    start = np.nan_to_num(start)
    end = np.maximum(end, start + 1)
    counts = np.where(np.isnan(end), -1, end - start).astype(np.int64)
    return {"start_frame": start, "end_frame": end, "first_frame": start.astype(np.int64), "frame_count": counts}


def has_actions(table: Table, name: str) -> bool:
    """Whether the cells are like `sit 1.1 2.2;stand 0.0 1.6`."""
    cells = table.text(name)
    action = rf"[^;|]*[^;|\d\s.][^;|]*\s+{NUMBER}\s+{NUMBER}\s*"
    pattern, present = rf"({action}([;|]|$))*", filled(cells)
    if not present.any() or not matching(cells.filter(present)[:64], pattern).any():
        return False
    fits = matching(cells, pattern)
    if not fits.all() and (fits & matching(cells, ".*[;|].*")).any() and (~fits).sum() * 2 < present.sum():
        row = fits.argmin().item()
        raise table.fault(row, f"{name}={shown(cells[row])} is not `action start end` as the others are. Correct it")
    return bool(fits.all())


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
    bounds = {role: pc.struct_field(parts, role) for role in _WORDS}
    times = read_times(replace(table, columns=bounds, numbers=table.numbers[rows]), {r: r for r in _WORDS}, request)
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
