"""Views of ordinary JPEGs, which the C decoder decodes several at a time and resizes as their rows appear."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from datamodules import compiled
from datamodules.augment.cutting import enough_for, in_one_pass, make_clips, trimmed
from datamodules.augment.resizing import TORCH_INTERPOLATIONS, native_resize
from datamodules.augment.views import View
from datamodules.decoding.media import Media
from datamodules.decoding.watchdog import progress


def place_jpegs(jobs: Sequence[tuple[Media, Sequence[View], Any]], reduced: bool) -> list[list[np.ndarray] | None]:
    """What `place` would give for each job, or None for one that is left to it."""
    planned = [_planned(*job, reduced) if compiled.native and job[0].has_jpegs else None for job in jobs]
    crops = [crop for plan in planned if plan for crop in plan[1]]
    done = iter(compiled.native.decode(*crops) if crops else ())
    return [plan[0] if plan and sum(next(done) for _ in plan[1]) == len(plan[1]) else None for plan in planned]


def _planned(media: Media, views: Sequence[View], room: Any, reduced: bool) -> tuple[list[np.ndarray], list] | None:
    if len(views) != 1 or views[0].interpolation not in TORCH_INTERPOLATIONS:
        return None
    progress()
    view = trimmed(views[0])
    enough = enough_for([view], view.box) if reduced else None
    files = {index: media.as_jpeg(index, view.box, enough) for index in sorted(set(view.frames))}
    clips, crops = make_clips(media, views, room), []
    for index, out in zip(view.frames, clips[0]):
        if (file := files[index]) is None or (last := in_one_pass(view, out)) is None:
            return None
        crops.append((*file, last[0], native_resize(file[1][2:], view.size, view.interpolation, *last[1:])))
    return clips, crops
