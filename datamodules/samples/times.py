"""Which part of its video a row stands for."""

import functools
import itertools
import os
import posixpath
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError
from datamodules.samples import rules
from datamodules.samples.places import Listing
from datamodules.samples.request import Request
from datamodules.samples.schema import Source
from datamodules.tables.cells import NUMBER, SEVERAL, TEXT, BadCell, as_numbers, as_text, filled, matching
from datamodules.tables.table import Table

KEYS = ("start", "end", "duration", "span")
CLOCK = r"(?:0 days )?(?:(?P<h>\d+):)?(?P<m>\d+):(?P<s>\d+(?:[.,]\d*)?)"
_MOMENT = r"[\d:]+(?:\.\d*)?"
RANGE = rf"^[\[(]?\s*(?P<start>{_MOMENT})(?:\s*[-,;{SEVERAL}]\s*|\s+)(?P<end>{_MOMENT})\s*[\]){SEVERAL}]?$"
_PER_SECOND = {"milliseconds": 1000, "microseconds": 1e6, "minutes": 1 / 60}


def as_seconds(column: Any) -> np.ndarray:
    if pa.types.is_duration(column.type):
        return as_numbers(column.cast(pa.duration("ns")).cast(pa.int64())) / 1e9
    column = as_text(column)
    clock = matching(column, CLOCK)
    seconds = as_numbers(pc.if_else(clock, "", column))
    if clock.any():
        parts = pc.extract_regex(pc.replace_substring(column.filter(clock), ",", "."), CLOCK)
        hours, minutes, rest = (np.nan_to_num(as_numbers(parts.field(unit))) for unit in "hms")
        seconds[clock] = hours * 3600 + minutes * 60 + rest
    return seconds


def _bound(role: str, column: Any) -> np.ndarray:
    """The start or the end of each range."""
    cells = as_text(column)
    if (bad := filled(cells) & ~matching(cells, RANGE)).any():
        raise BadCell(bad.argmax().item())
    return as_seconds(pc.struct_field(pc.extract_regex(cells, RANGE), role))


def read_times(table: Table, source: Source) -> dict[str, np.ndarray]:
    """Seconds, or frames where that is the unit. Frames count from 0, and the end is left out."""
    times, units = {}, set()
    for key in [key for key in KEYS if key in source]:
        rule = source[key]
        cells, unit = rules.as_cells(rules.value(rule, table)), rules.steps_of(rule).get("unit", "seconds")
        units.add(unit)
        for role in ("start", "end") if key == "span" else (key,):
            parse = functools.partial(_bound, role) if key == "span" else as_seconds
            expected = "a range such as 1.5-4" if key == "span" else "a number or a time"
            times[role] = rules.converted(table, role, rule, cells, parse, expected) / _PER_SECOND.get(unit, 1)
    if "duration" in times:
        times["end"] = times.pop("duration") + np.nan_to_num(times.get("start", 0))
    if "frames" not in units:
        return times
    if len(units) > 1:
        raise DataError(f"The times of {table.where} count both frames and time. Give them one `unit`.")
    start, end = (times.get(role, np.full(len(table), np.nan)) for role in ("start", "end"))
    if (odd := (start < 0) | (end < start) | (np.fmax(start % 1, end % 1) > 0) | (np.fmax(start, end) > 2**40)).any():
        names = [name for key in KEYS if key in source for name in rules.columns_in(source[key])]
        raise table.fault(odd.argmax().item(), f"{names} is not a range of frames. Correct it")
    start = np.nan_to_num(start)
    end = np.maximum(end, start + 1)
    counts = np.where(np.isnan(end), -1, end - start).astype(np.int64)
    return {"start_frame": start, "end_frame": end, "first_frame": start.astype(np.int64), "frame_count": counts}


def with_actions(table: Table, rule: Mapping[str, Any], request: Request) -> Table:
    """For cells like `sit 1.1 2.2;stand 0.0 1.6`: a row for each action, or for each video with all its actions.

    The times are then in the columns `action start` and `action end`.
    """
    name = rule.get("column", "")
    actions = pc.split_pattern_regex(as_text(rules.column(table, name)), "[;|]")
    rows, flat = pc.list_parent_indices(actions).to_numpy(), actions.flatten()
    parts = pc.extract_regex(flat, rf"^\s*(?P<name>\S.*?)\s+(?P<start>{NUMBER})\s+(?P<end>{NUMBER})\s*$")
    if rule.get("sample") == "video":
        names = pa.ListArray.from_arrays(actions.offsets, pc.struct_field(parts, "name"))
        return replace(table, columns=table.columns | {name: names})
    kept = np.asarray(parts.is_valid()) | bool(request.windows)  # a video without actions still has windows
    table, found = rules.take(table, rows[kept]), map(as_text, parts.filter(kept).flatten())
    return replace(table, columns=table.columns | dict(zip((name, "action start", "action end"), found)))


def cut_clips(ids: Any, times: dict[str, np.ndarray], listing: Listing, request: Request) -> Any:
    """Downloaders cut each clip and name it `id_000010_000020`. Its `times` then apply no more, and are cleared."""
    names = itertools.chain.from_iterable([posixpath.basename(folder), *files] for folder, files in listing.items())
    on_disk = {name.rpartition(".")[0] if request.is_media(name) else name for name in names}
    whole = [pa.array(np.nan_to_num(times[role]).round().astype(np.int64)).cast(TEXT) for role in ("start", "end")]
    cut = pc.binary_join_element_wise(ids, *(pc.utf8_lpad(part, 6, "0") for part in whole), pa.scalar("_", TEXT))
    is_cut = np.asarray(pc.is_in(cut.cast(pa.large_binary()), pa.array(map(os.fsencode, on_disk), pa.large_binary())))
    times["start"][is_cut] = times["end"][is_cut] = np.nan
    return pc.if_else(is_cut, cut, ids)
