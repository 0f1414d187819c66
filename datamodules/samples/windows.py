"""Cuts videos into windows, and labels each from the segments that it overlaps."""

import math
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from datamodules.errors import SettingError
from datamodules.samples.catalog import Catalog
from datamodules.samples.holding_out.grouping import numbered
from datamodules.samples.table import UNLABELLED, Note, Paths, Samples, Splits
from datamodules.settings import check_choice, check_number, settings
from datamodules.tables.cells import as_text

MOST_WINDOWS = 20_000_000
_ROUNDING = 0.0015
"""Many containers round their times to milliseconds."""
_TINY = 1e-6
_OF_THE_VIDEO = ("store", "frame_rate")


@settings
class Windows:
    """Makes every window of every video a sample. A video that is shorter than a window is one window.

    Args:
        seconds: The length of a window.
        hop: Seconds from one window's start to the next. By default `seconds`, so that windows do not overlap.
        last: Where the windows stop short of the video's end: "shift" adds a whole window that ends with the video,
            "keep" adds a shorter one at the next hop, and "drop" adds none.
        min_overlap: A window takes a class whose segments cover this share of it, or if it holds this share of one of
            those segments. With 0, any overlap counts.
        background: The class of a window that takes no other. It is added to the end of `classes` unless the data has
            it. With None, such a window has no label.
    """

    seconds: float
    hop: float | None = None
    last: str = "shift"
    min_overlap: float = 0.5
    background: str | None = "background"

    def __post_init__(self) -> None:
        check_number("seconds", self.seconds, 0.01, 1e6)
        check_number("hop", self.seconds if self.hop is None else self.hop, 0.001, 1e6)
        check_choice("last", self.last, ("shift", "keep", "drop"))
        check_number("min_overlap", self.min_overlap, 0, 1)
        if self.background is not None and not (isinstance(self.background, str) and self.background):
            raise SettingError(f"background={self.background!r} must be a class name, or None.")


def bounds(windows: Windows, length: float) -> np.ndarray:
    """`[N, 2]` starts and ends. A video whose length is NaN gets one window, which then counts as a bad file."""
    seconds, hop = windows.seconds, windows.hop or windows.seconds
    if not length > seconds:
        return np.array([[0, seconds if math.isnan(length) else length]], float)
    starts = np.arange(int((length - seconds + min(_ROUNDING, hop / 2)) / hop) + 1) * float(hop)
    following = starts[-1] + hop
    if windows.last != "drop" and max(following, starts[-1] + seconds) < length - _ROUNDING:
        starts = np.append(starts, following if windows.last == "keep" else length - seconds)
    return np.stack([starts, np.minimum(starts + seconds, length)], axis=1).round(9)


def videos_of(table: Samples) -> np.ndarray:
    """A number for each row's video, counted in the order that they first appear."""
    return numbered(Paths(table))


def rows_by_video(table: Samples) -> list[np.ndarray]:
    videos = videos_of(table)
    return np.split(np.argsort(videos, kind="stable"), np.bincount(videos).cumsum()[:-1]) if len(table) else []


def has_segments(table: Samples) -> bool:
    times = (table.column(name) for name in ("start", "end", "start_frame"))
    return any(not np.isnan(column).all() for column in times) or bool(table.column("first_frame").any())


def with_window_classes(splits: Splits, windows: Windows, given: list[str] | None, target: str | None) -> Splits:
    """Number the segments' classes, so that neither the cut nor a split changes them, and add the background."""
    tables = [table for sets in splits.values() for table in sets.values()]
    if not any(table.names and has_segments(table) for table in tables) or target in ("none", "value"):
        return splits
    catalog = Catalog(splits, given, target=target)
    classes = list(catalog.classes)
    if windows.background is not None and windows.background not in classes:
        if given is not None:
            raise SettingError(
                f"`classes` lacks {windows.background!r}, the class of windows outside every segment. Add it, or "
                "name another, or None, in Windows(background=...)."
            )
        classes.append(windows.background)

    def fixed(split: str, rows: range) -> Samples:
        table = catalog.table(split).take(np.array(rows))
        if not table.has_target.any():
            return table.unlabelled()
        table = replace(table, labels=table.labels[:, None]) if several and table.labels.ndim == 1 else table
        return replace(table, names=classes, naming="given")

    several = target is None and any(_classes_overlap(catalog.table(split)) for split in splits)
    return {split: {name: fixed(split, rows) for name, rows in catalog.sets(split).items()} for split in splits}


def _classes_overlap(table: Samples) -> bool:
    """Whether two segments of one video and of different classes share a moment."""
    for rows in rows_by_video(table):
        rows = rows[table.has_target[rows]]
        start, end = _spans(table, rows, math.inf)
        reach, label = -math.inf, UNLABELLED
        for at in np.argsort(start, kind="stable").tolist():
            if start[at] < reach - _TINY and table.first_labels[rows[at]] != label:
                return True
            if end[at] > reach:
                reach, label = end[at], table.first_labels[rows[at]]
    return False


def _spans(table: Samples, rows: np.ndarray, length: float) -> tuple[np.ndarray, np.ndarray]:
    start, end = (table.columns.get(name, np.broadcast_to(np.nan, len(table)))[rows] for name in ("start", "end"))
    end = np.where((start < 0) & (end <= 0), -math.inf, end)  # or one that ends at 0 would pass as an instant
    return np.fmax(start, 0), np.fmin(end, length)


def cut(table: Samples, windows: Windows) -> Samples:
    """A row for each window, video by video and in order of time. The column "length" has each row's video's."""
    videos, lengths, known = rows_by_video(table), table.columns["length"], table.has_target
    firsts, hop = np.array([rows[0] for rows in videos]), windows.hop or windows.seconds
    if (count := np.nansum(lengths[firsts]) / hop) > MOST_WINDOWS:
        raise SettingError(
            f"{windows!r} makes about {count:,.0f} windows, past the limit of {MOST_WINDOWS:,}. Raise `hop`."
        )
    # For numbers to regress, each row is a kind of its own.
    kinds = table.labels if table.values is None else np.where(known, np.arange(len(table)), UNLABELLED)
    kinds, times, found, done = kinds.reshape(len(table), -1), [], [], 0
    for rows in videos:
        times.append(bounds(windows, lengths[rows[0]]))
        spans = np.stack(_spans(table, rows, np.nan_to_num(lengths[rows[0]], nan=math.inf)), axis=1)
        found.append(_coverage(times[-1], _merged(kinds[rows], spans), windows.min_overlap))
        found[-1][:, 0] += done
        done += len(times[-1])
    labels, counts = _ranked(np.concatenate(found), done), list(map(len, times))
    start, end = np.concatenate(times).T
    result = _checked_cells(table, firsts).take(firsts.repeat(counts))
    columns = {name: result.columns[name] for name in _OF_THE_VIDEO if name in result.columns}
    numbers = np.concatenate([np.arange(count, dtype=np.int32) for count in counts])
    result = replace(result, columns=columns | {"start": start, "end": end, "window": numbers})
    text = f"{done:,} windows of {windows.seconds:g} s every {hop:g} s in {len(videos):,} videos"
    if table.values is not None:
        values = table.values[labels[:, 0]]
        values[labels[:, 0] < 0] = np.nan
        return replace(result, values=values).noting(Note("read", text))
    if windows.background in table.names:
        text += f", {(labels[:, 0] < 0).sum():,} of them outside every segment"
        labels[labels[:, 0] < 0, 0] = table.names.index(windows.background)
    return replace(result, labels=labels if table.labels.ndim == 2 else labels[:, 0]).noting(Note("read", text))


def _coverage(times: np.ndarray, segments: np.ndarray, share: float) -> np.ndarray:
    """A row of (window, less the seconds covered, class) for each class that a window takes."""
    (starts, ends), (kind, start, end) = times.T, segments.T
    end = np.maximum(end, start + _TINY / 2)  # an instant belongs to the windows that it lies in
    first = ends.searchsorted(start + _TINY / 10)
    counts = np.maximum(starts.searchsorted(end - _TINY / 10) - first, 0)
    segment = np.arange(len(segments)).repeat(counts)
    window = np.arange(len(segment)) + (first + counts - counts.cumsum())[segment]
    overlap = np.minimum(ends[window], end[segment]) - np.maximum(starts[window], start[segment])
    pairs, pair = np.unique(kind[segment].astype(np.int64) * len(times) + window, return_inverse=True)
    covered = np.bincount(pair, overlap)
    holds = np.bincount(pair, overlap >= share * (end - start)[segment] - _TINY) > 0
    kind, window = np.divmod(pairs, len(times))
    takes = holds | (covered >= share * (ends - starts)[window] - _TINY)
    return np.stack([window, -covered.round(6), kind], axis=1)[takes]


def _merged(kinds: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """Rows of (class, start, end), in which a class's segments no longer overlap."""
    rows, places = np.nonzero((kinds != UNLABELLED) & (spans[:, :1] <= spans[:, 1:]))
    merged: list[list[float]] = []
    for kind, start, end in sorted(np.column_stack([kinds[rows, places], spans[rows]]).tolist()):
        if merged and kind == merged[-1][0] and start < merged[-1][2]:
            merged[-1][2] = max(merged[-1][2], end)
        else:
            merged.append([kind, start, end])
    return np.array(merged).reshape(-1, 3)


def _ranked(found: np.ndarray, count: int) -> np.ndarray:
    """From rows of (window, rank, class), each window's classes in order."""
    window, _, kind = found[np.lexsort(found.T[::-1])].astype(np.int64).T
    place = np.arange(len(window)) - window.searchsorted(window)
    labels = np.full((count, place.max(initial=0) + 1), UNLABELLED, np.int32)
    labels[window, place] = kind
    return labels


def _checked_cells(table: Samples, firsts: np.ndarray) -> Samples:
    """A window has its video's cells, so they must not depend on the row."""
    for name, column in table.cells.items():
        cells = as_text(column)
        if (row := pc.index(pc.equal(cells, cells.take(firsts[videos_of(table)])), False).as_py()) >= 0:
            raise SettingError(
                f"The column {name!r} differs between the segments of {table.path(row)}, so its windows have no one "
                "value. With `windows`, use only columns that describe a whole video."
            )
    return table
