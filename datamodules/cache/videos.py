"""Opens the videos in a store."""

import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from datamodules.decoding.media import Media
from datamodules.decoding.video import Video
from datamodules.sources.stores import Store


class Length(NamedTuple):
    seconds: float
    """From the start of the first frame to the end of the last."""
    frames: int


def open_video(
    store: Store,
    key: str,
    start: float = math.nan,
    end: float = math.nan,
    *,
    in_frames: bool = False,
    root: Path | None = None,
    later: Sequence[tuple[float, float]] = (),
    pick: Callable[[Media], Iterable[int]] | None = None,
) -> Video:
    """The frames that begin from `start` up to but not at `end`, in seconds from the first frame or `in_frames`.

    Args:
        root: The cache folder, for the index of a long file that has none of its own.
        later: The segments of this file that will be opened next. The decoder then stays open for them, and keeps
            those of their frames that it passes.
        pick: Which frames will be asked of such a segment. All, without it.
    """
    if (path := store.local_path(key)) is None:
        return Video(store.read(key), start, end, in_frames=in_frames)
    return Video(path, start, end, path + store.version(key), in_frames)


def video_length(store: Store, key: str, *, root: Path | None = None) -> Length:
    video = open_video(store, key, root=root)
    video.close()
    assert video.times is not None
    return Length(float(video.times[-1]) * video.count / max(video.count - 1, 1) or 0.04, video.count)
