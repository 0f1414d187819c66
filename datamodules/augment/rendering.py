"""Renders a batch of views. It draws nothing, so a back end is free to order and group the work."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from datamodules.augment import kernels
from datamodules.augment.cutting import enough_for, in_one_pass, make_clips, trimmed
from datamodules.augment.device_rendering import Encoded, suits_device
from datamodules.augment.lockstep import place_jpegs
from datamodules.augment.resizing import resize, resize_into
from datamodules.augment.views import Erasure, View
from datamodules.decoding.media import Media
from datamodules.decoding.watchdog import progress

_Hooked = Callable[[str, np.ndarray], np.ndarray]


@dataclass(slots=True)
class Rendered:
    """A view's `[T, H, W, C]` pixels, which are still to be normalised and erased."""

    clip: np.ndarray
    erasures: Sequence[Erasure] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.clip.shape[:3]


def render(
    jobs: Sequence[tuple[Media, Sequence[View], Any]], decode: str, hooked: _Hooked | None = None
) -> list[list[Any]]:
    """Each job's views. All geometry comes before any colour, which keeps each stage's code in the CPU's caches.

    A job's third part is None, or memory in the batch that a single view of that shape is written to.
    `hooked` runs the user's steps for a stage, which no device can do.
    """
    on_device, reduced = decode == "device" and hooked is None, decode == "reduced"
    here = [not (on_device and suits_device(media, views)) for media, views, _ in jobs]
    made = iter(place_jpegs(list(itertools.compress(jobs, here)), reduced))
    placed = [next(made) or place(*job, reduced) if is_here else None for job, is_here in zip(jobs, here)]
    return [
        [Encoded(media.data, views[0])]  # type: ignore[attr-defined]
        if clips is None
        else [coloured(clips.pop(0), view, room, hooked) for view in views]
        for (media, views, room), clips in zip(jobs, placed)
    ]


def coloured(clip: np.ndarray, view: View, room: np.ndarray | None, hooked: _Hooked | None) -> Rendered:
    if hooked is not None:
        clip = hooked("augmented", kernels.apply(hooked("cropped", clip), view.ops))
    elif view.ops and clip is room:
        clip[:] = kernels.apply(clip, view.ops)
    elif view.ops:
        clip = kernels.apply(clip, view.ops)
    return Rendered(clip, view.erasures)


def place(
    media: Media, views: Sequence[View], room: np.ndarray | None = None, reduced: bool = False
) -> list[np.ndarray]:
    """Each view before its `ops`, as `[T, H, W, C]`, from one pass through the media and one frame at a time."""
    progress()
    clips = make_clips(media, views, room)
    if len(views) == 1 == len(views[0].frames) and not reduced:  # the usual case, with no more Python than it needs
        view = trimmed(views[0])
        (frame,) = media.frames(view.frames, view.box)
        _move(clips[0][0], frame, view)
        return clips
    if len(views) == 1:
        views = [trimmed(views[0])]
    box = views[0].box if all(view.box == views[0].box for view in views) else media.whole
    enough = enough_for(views, box) if reduced else None
    indices = sorted({index for view in views for index in view.frames})
    cuts = [(view.box, view.size, view.interpolation) for view in views]
    for index, frame in zip(indices, media.frames(indices, box, enough), strict=True):
        resized: dict[object, np.ndarray] = {}
        for view, clip, cut in zip(views, clips, cuts):
            if index not in view.frames:
                continue
            part = frame if view.box == box else view.box.scaled(media.size, frame.shape[:2]).cut(frame)
            if cuts.count(cut) > 1:
                if cut not in resized:
                    resized[cut] = resize(part, view.size, view.interpolation)
                part = resized[cut]
            first, *repeats = (at for at, wanted in enumerate(view.frames) if wanted == index)
            _move(clip[first], part, view)
            for at in repeats:
                clip[at] = clip[first]
    return clips


def _move(out: np.ndarray, frame: np.ndarray, view: View) -> None:
    if (last := in_one_pass(view, out)) is not None:
        return resize_into(last[0], frame, view.size, view.interpolation, *last[1:])
    pixels = np.empty((int(view.size[0]), int(view.size[1]), out.shape[2]), out.dtype)
    resize_into(pixels, frame, view.size, view.interpolation)
    for name, *args in view.moves:
        pixels = kernels.MOVES[name](pixels, *args)
    out[:] = pixels
