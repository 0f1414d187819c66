"""The clip: an image with frames."""

import functools
import itertools
import math
import posixpath
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from datamodules.augment.clips import ClipSampling
from datamodules.augment.flips import Flips
from datamodules.augment.multiview import Views
from datamodules.augment.recipe import Recipe
from datamodules.augment.views import View
from datamodules.cache.videos import open_video
from datamodules.decoding.frames import FrameFolder, Numbered, frame_names, frames_between
from datamodules.decoding.media import Box, Media
from datamodules.decoding.video import Video
from datamodules.errors import MediaError, SettingError
from datamodules.fields.base import Sample, Source
from datamodules.fields.image import Image
from datamodules.fields.timing import is_folder
from datamodules.samples.table import Samples
from datamodules.storage.names import VIDEO_SUFFIXES
from datamodules.storage.stores import Store

_MOST_LATER = 64
_LONG_FOLDER = 500
"""Frames from which a worker remembers a folder, as listing it again would take longer than reading a clip."""


class Clip(Image):
    """
    Args:
        crops: They are taken along the longer side in evaluation.
        root: The cache folder.
        alpha: For SlowFast, how many times fewer frames its slow pathway has.
    """

    video = True
    _listings: dict[str, Sequence[str]]

    def __init__(
        self,
        sampling: ClipSampling,
        views: Views,
        flips: Flips,
        *,
        crops: int,
        root: Path,
        alpha: int | None,
        time_second: bool,
    ) -> None:
        super().__init__(views, flips=flips)
        self.sampling, self.crops, self.root = sampling, crops, root
        self.alpha, self.time_second = alpha, time_second

    def bound(self, recipe: Recipe) -> Self:
        if recipe.transform is not None and self.crops > 1 and not recipe.training:
            raise SettingError("eval_crops=3 is part of `augment`, which `transform` replaces. Set eval_crops=1.")
        other = super().bound(recipe)
        other._listings = {}
        return other

    def source(self, store: Store, key: str, table: Samples | None = None, row: int = 0) -> Source:
        if table is None:
            return functools.partial(open_video, store, key, root=self.root), [key], "#nan-nan"
        start, end, in_frames = _segment(table, row)
        if is_folder(key):
            return self._folder(store, key, table, row)
        pick = functools.partial(self._pick, _window_seconds(table, row))
        ahead: dict[str, Any] = {} if self.recipe.training else {"later": _later(table, row), "pick": pick}
        opener = functools.partial(open_video, store, key, start, end, in_frames=in_frames, root=self.root, **ahead)
        return opener, [key], f"#{start}-{end}{'_frame' * in_frames}"

    def _pick(self, seconds: float, media: Media) -> list[int]:
        frames, clips = self.sampling.evaluated
        try:
            return list(itertools.chain(*self.sampling.draw(media, frames, clips, None, seconds)))
        except MediaError:  # it is refused when its turn comes
            return []

    def _folder(self, store: Store, key: str, table: Samples, row: int) -> Source:
        names = self._listings.get(table.path(row)) or frame_names(store, key)
        if not names:
            raise MediaError(f"it is no folder of frames, and only these are videos: {', '.join(VIDEO_SUFFIXES)}")
        if isinstance(names, Numbered) and len(names) > _LONG_FOLDER:
            self._listings[table.path(row)] = names
        (start, end, in_frames), rate = _segment(table, row), float(table.get("frame_rate", row))
        first, count = (int(table.get(name, row)) for name in ("first_frame", "frame_count"))
        if not (math.isnan(start) and math.isnan(end)):
            part = frames_between(len(names), start, end, *((1, "frames") if in_frames else (rate, "s")))
            first, count = part.start, part.stop - part.start
        if first + max(count, 1) > len(names):
            raise MediaError(f"it has {len(names)} frames, but {first + max(count, 1)} are listed")
        names = names[first:] if count < 0 else names[first : first + count]
        keys = [posixpath.join(key, name) for name in sorted(names)]
        timed = "" if math.isnan(rate) else f"@{rate}"
        return functools.partial(FrameFolder, store, key, names, rate), keys, f"#{first}+{count}{timed}"

    def from_bytes(self, data: bytes) -> Media:
        return Video(data)

    def frames(self, sample: Sample, rng: random.Random | None) -> list[list[int]]:
        shape = sample.shape
        if sample.row < 0:  # a blank
            return [[0] * shape.frames] * shape.clips
        rng, seconds = rng if self.recipe.training else None, _window_seconds(sample.table, sample.row)
        return self.sampling.draw(sample.media, shape.frames, shape.clips, rng, seconds)

    def finish(self, joined: Any) -> Any:
        fast, axis = super().finish(joined), 1 if self.time_second else 2
        if self.alpha is None:
            return fast
        if not isinstance(fast, Tensor) or fast.ndim != 5:
            raise SettingError("`slowfast_alpha` needs clips, but the transform or dataset gave something else.")
        count = fast.shape[axis]
        slow = fast.index_select(axis, torch.linspace(0, count - 1, max(count // self.alpha, 1)).long().to(fast.device))
        if not fast.is_contiguous():
            slow = slow.movedim(3 - axis, -1).contiguous().movedim(-1, 3 - axis)
        return [slow, fast]

    def evaluation_views(self, sample: Sample, box: Box) -> list[View]:
        places = (0.5,) if self.crops == 1 else (0, 0.5, 1)
        return [self.recipe.augment.evaluation_view(box, sample.shape.size, along) for along in places]


def _segment(table: Samples, row: int) -> tuple[float, float, bool]:
    """Its start and end, and whether they count frames."""
    unit = "" if math.isnan(table.get("start_frame", row)) else "_frame"
    return float(table.get(f"start{unit}", row)), float(table.get(f"end{unit}", row)), bool(unit)


def _window_seconds(table: Samples, row: int) -> float:
    """0 for a segment, which unlike a window may reach past its video's end."""
    return float(table.get("end", row) - table.get("start", row)) if "window" in table.columns else 0


def _later(table: Samples, row: int) -> list[tuple[float, float]]:
    """The next rows that go on in the same file: those that overlap this one, and one more."""
    (start, end, in_frames), path, found = _segment(table, row), table.path(row), []
    for other in range(row + 1, min(row + 1 + _MOST_LATER, len(table))):
        begins, ends, unit = _segment(table, other)
        if not begins >= start or unit != in_frames or table.path(other) != path:
            break
        found.append((begins, ends))
        if begins >= end:
            break
    return found
