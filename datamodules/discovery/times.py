"""Which columns of a table say what part of its video a row stands for, and in which unit."""

import contextlib
import itertools
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.discovery.drafts import Doubt, Search, doubt
from datamodules.errors import DataError
from datamodules.samples.schema import Source
from datamodules.samples.times import CLOCK, RANGE, as_seconds
from datamodules.storage.names import normal, words
from datamodules.tables.cells import NUMBER, BadCell, all_match, filled, matching, shown
from datamodules.tables.table import Table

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
_LENGTHS = {"duration", "dur", "length", "len"}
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
    clocks = [name for name in timed if matching(table.text(name), CLOCK).any()]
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


def doubtful_times(table: Table, spare: list[str]) -> list[Doubt]:
    timed = [name for name in spare if all_match(table.text(name), _TIME)]
    ranges = [name for name in spare if name not in timed and _is_range(table, name)]
    bounds = [name for name in spare if _speaks_of(name, "start") and matching(table.text(name, 100), r"\d.*").any()]
    bounds = bounds[:1] + [name for name in spare if bounds and _speaks_of(name, "end")][:1]
    moments = [name for name in spare if _TIME_WORDS & set(words(name)) and name in timed and not _is_length(name)]
    moments = [name for name in moments if not matching(table.text(name, 100), r"\d{7,}.*").any()]  # or it is a date
    if not (found := _rising(table, timed) or ranges[:1] or bounds or moments[:2]):
        return []
    chosen = dict(zip(_WORDS, found * 2 if found[0] in ranges else found))
    text = (
        f"In {table.where}, {found} may give a part of each video. If so, pass columns={chosen}. For whole videos, "
        "pass columns={'start': None}."
    )
    return [
        doubt(key, [name, None], text) for key, name in ({"span": found[0]} if found[0] in ranges else chosen).items()
    ]


def _is_range(table: Table, name: str) -> bool:
    """Whether the cells are like `1.5-4` or `[1.5, 4]`."""
    parts = pc.extract_regex(table.text(name, 100), RANGE)
    if parts.null_count or not _SIZES.isdisjoint(words(name)):
        return False
    with contextlib.suppress(BadCell):
        return bool((as_seconds(parts.field("start")) < as_seconds(parts.field("end"))).all())
    return False


def _rising(table: Table, names: list[str]) -> list[str]:
    """Neighbouring columns of which the second is always the larger."""
    for pair in itertools.pairwise(table.columns):
        if all(name in names and _SIZES.isdisjoint(words(name)) for name in pair):
            try:
                first, second = (as_seconds(table.columns[name]) for name in pair)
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


def _units(table: Table, names: list[str], request: Search) -> list[str]:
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


def time_rules(table: Table, named: dict[str, str], request: Search) -> Source:
    names: dict[str, str] = {key: named[key] for key in ("start", "end", "duration") if key in named}
    if "end" in names and names["end"] == names.get("start"):
        names = {"span": names["start"]}
    elif "end" in names and "start" in names and ("duration" in names or _is_length(names["end"])):
        names = {"start": names["start"], "duration": names.get("duration", names["end"])}
    units = _units(table, list(names.values()), request)
    return {key: with_unit(name, unit) for (key, name), unit in zip(names.items(), units)}


def with_unit(name: str, unit: str | None) -> Any:
    return name if unit in (None, "seconds") else {"column": name, "unit": unit}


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


def action_rules(table: Table, name: str, request: Search) -> Source:
    """Each action as a sample with its times, or each video with all its actions."""
    cells = table.text(name)
    if request.target not in ("class", "multilabel") and not request.windows:
        row = filled(cells).argmax().item()
        raise table.fault(
            row,
            f"{name}={shown(cells[row])} holds actions with their times. Set target='class' for one sample for each "
            "action, or target='multilabel' for whole videos with all their actions",
        )
    if request.target == "multilabel" and not request.windows:
        return {"actions": {"column": name, "sample": "video"}}
    times = {key: with_unit(f"action {key}", request.time_unit) for key in _WORDS}
    return {"actions": {"column": name, "sample": "action"}} | times
