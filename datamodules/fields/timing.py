"""Where rows lie in their videos: the videos' lengths, segments that do not fit, and `batch.times`."""

import contextlib
import math
from pathlib import Path

import numpy as np

from datamodules.cache.measures import stored_measures
from datamodules.cache.videos import open_video, video_length
from datamodules.decoding.frames import frame_names
from datamodules.errors import DataError, MediaError, SettingError, warn
from datamodules.fields.base import Field, Sample
from datamodules.samples.datasets import Items
from datamodules.samples.request import Request
from datamodules.samples.table import Note, Samples, Splits
from datamodules.samples.windows import Windows, rows_by_video, with_window_classes
from datamodules.storage import parallel
from datamodules.storage.names import VIDEO_SUFFIXES, suffix

CHECKED_VIDEOS = 1000
"""Without windows, nothing else needs a video's length before it is read, so only this many are measured."""
_OVERRUN_SECONDS = 2
"""Published tables round their ends upwards: those of Charades by well over a second."""


def is_folder(key: str) -> bool:
    return suffix(key) not in VIDEO_SUFFIXES


class Times(Field):
    """A window's start and end. `frame_rate` is that of folders of frames, and `root` the cache folder."""

    def __init__(self, windows: Windows | None, frame_rate: float | None, root: Path) -> None:
        self.windows, self.frame_rate, self.root = windows, frame_rate, root

    def for_table(self, table: Samples) -> Field | None:
        return self if self.windows else None

    def load(self, sample: Sample) -> np.ndarray:
        return np.array([sample.table.get(name, sample.row) for name in ("start", "end")], np.float32)

    def pad(self, value: np.ndarray) -> np.ndarray:
        return np.full_like(value, np.nan)

    def arrange(self, splits: Splits, request: Request, classes: list[str] | None) -> Splits:
        splits = {split: {n: self._measured(t, request) for n, t in sets.items()} for split, sets in splits.items()}
        return with_window_classes(splits, self.windows, classes, request.target) if self.windows else splits

    def _measured(self, table: Samples, request: Request) -> Samples:
        """With segments outside their video named. For windows, all are in seconds, and "length" is a column."""
        if table.stream is not None or any(isinstance(store, Items) for store in table.stores):
            if self.windows:
                raise SettingError(
                    f"`windows` needs video files or folders of frames, not {table.stores[0].root}. Pass their paths."
                )
            return table
        table = table.with_columns(frame_rate=float(self.frame_rate)) if self.frame_rate else table
        if not self.windows and all(np.isnan(table.column(name)).all() for name in ("start", "end", "start_frame")):
            return table
        videos = rows_by_video(table)
        self._check_rates(table, videos)
        videos = videos if self.windows else videos[:: -(-len(videos) // CHECKED_VIDEOS)]
        lengths, counts = np.full((len(table), 2), np.nan), not np.isnan(_frame_spans(table)).all()
        for rows, length in zip(
            videos, self._lengths(table.take(np.array([rows[0] for rows in videos])), request, counts)
        ):
            lengths[rows] = length
        table = _with_misfits_named(table, *lengths.T)
        return self._in_seconds(table, videos, *lengths.T) if self.windows else table

    def _check_rates(self, table: Samples, videos: list[np.ndarray]) -> None:
        timed = ~(np.isnan(table.column("start")) & np.isnan(table.column("end"))) & np.isnan(
            table.column("start_frame")
        )
        lacking = (timed | bool(self.windows)) & np.isnan(table.column("frame_rate"))
        for rows in videos:
            if lacking[rows].any() and is_folder(table.key(rows[0])):
                other = "" if self.windows else ", or name columns that count frames in `columns`"
                raise SettingError(
                    f"{table.path(rows[0])} is a folder of frames, which have no times to go by. Set `frame_rate` to "
                    f"the frames that were extracted for each second{other}."
                )

    def _lengths(self, videos: Samples, request: Request, count_frames: bool) -> np.ndarray:
        """Seconds and frames, or NaN for a bad file, which is reported when it is read."""

        def version(row: int) -> str | None:
            with contextlib.suppress(MediaError):
                return None if is_folder(videos.key(row)) else videos.store(row).version(videos.key(row))
            return ""

        def length(row: int) -> tuple[float, float]:
            store, key = videos.store(row), videos.key(row)
            with contextlib.suppress(MediaError):
                if not is_folder(key):
                    return video_length(store, key, root=self.root, count_frames=count_frames)
                count = len(frame_names(store, key)) or math.nan
                return count / videos.get("frame_rate", row), count
            return math.nan, math.nan

        def make() -> np.ndarray:
            return np.array(list(parallel.each(length, range(len(videos)), "Measuring videos")), float)

        versions = list(parallel.each(version, range(len(videos)), "Finding videos"))
        return stored_measures(self.root, request.storage_options, ("lengths", count_frames), videos, versions, make)

    def _in_seconds(self, table: Samples, videos: list[np.ndarray], seconds: np.ndarray, frames: np.ndarray) -> Samples:
        times, spans = np.stack([table.column("start"), table.column("end")], axis=1), _frame_spans(table)
        for rows in videos:
            first, rows = rows[0], rows[~np.isnan(spans[rows, 0])]
            if not len(rows) or math.isnan(seconds[first]):
                continue
            wanted = np.fmin(spans[rows], frames[first]).astype(np.int64)
            if is_folder(key := table.key(first)):
                times[rows] = wanted / table.get("frame_rate", first)
                continue
            with (
                contextlib.suppress(MediaError),
                contextlib.closing(open_video(table.store(first), key, root=self.root)) as video,
            ):
                times[rows] = np.append(np.asarray(video.times), seconds[first]).take(wanted, mode="clip")
        return table.with_columns(start=times[:, 0], end=times[:, 1], length=seconds)


def _frame_spans(table: Samples) -> np.ndarray:
    """`[N, 2]`, and NaN for rows that do not count frames."""
    first, count = table.column("first_frame"), table.column("frame_count")
    spans = np.stack([first, np.where(count < 0, np.nan, first + count)], axis=1)
    return np.where((~np.isnan(table.column("start_frame")) | (count >= 0))[:, None], spans, np.nan)


def _with_misfits_named(table: Samples, seconds: np.ndarray, frames: np.ndarray) -> Samples:
    spans = _frame_spans(table)
    counted = ~np.isnan(table.column("start_frame"))
    start, end = (np.where(counted, spans[:, at], table.column(name)) for at, name in enumerate(("start", "end")))
    length = np.where(counted, frames, seconds)
    slack = _OVERRUN_SECONDS * np.where(counted, np.nan_to_num(frames / seconds, nan=30), 1)
    overrun = end > length + slack
    outside = (start >= length) | (end < start) | ((start < 0) & (end <= 0))
    if not len(rows := np.flatnonzero(outside | (start < -slack) | overrun)):
        return table

    def told(row: int) -> str:
        unit = "frames" if counted[row] else "s"
        long = "" if math.isnan(length[row]) else f", which is {length[row]:g} {unit} long"
        return f"{start[row]:g} to {end[row]:g} {unit} of {table.path(row)}{long}"

    listed = "; ".join(map(told, rows[:5])) + f"; and {len(rows) - 5:,} more" * (len(rows) > 5)
    found = f"{len(rows):,} of {len(table):,} segments do not lie within their video: {listed}."
    fix = "Correct the times, or give their unit as `time_unit`."
    # Where most overrun, the times are in another unit, and even those that fit would give the wrong frames.
    measured = np.isfinite(end + length)
    if (measured & overrun).sum() > max(measured.sum() / 2, 1):
        raise DataError(f"{found} {fix}")
    warn(text := f"{found} Only a part inside the video is used. {fix}")
    return table.noting(Note("read", text, serious=True))
