"""Renders a batch of views. It draws nothing, so a back end is free to order and group the work."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from datamodules.augment import kernels
from datamodules.augment.device_rendering import Encoded, suits_device
from datamodules.augment.resizing import TORCH_INTERPOLATIONS, resize, resize_into
from datamodules.augment.views import Erasure, View
from datamodules.decoding.media import Box, Media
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
    on_device = decode == "device" and hooked is None
    placed = [
        None if on_device and suits_device(media, views) else place(media, views, room, decode == "reduced")
        for media, views, room in jobs
    ]
    return [
        [Encoded(media.data, views[0])]  # type: ignore[attr-defined]
        if clips is None
        else [_coloured(clips.pop(0), view, room, hooked) for view in views]
        for (media, views, room), clips in zip(jobs, placed)
    ]


def _coloured(clip: np.ndarray, view: View, room: np.ndarray | None, hooked: _Hooked | None) -> Rendered:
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
    shapes = [(len(view.frames), *view.output_size, media.bands or 3) for view in views]
    kind = np.float32 if media.bands else np.uint8
    clips = [room] if room is not None and shapes == [room.shape] else [np.empty(shape, kind) for shape in shapes]
    if len(views) == 1 == len(views[0].frames) and not reduced:  # the usual case, with no more Python than it needs
        view = _trimmed(views[0])
        (frame,) = media.frames(view.frames, view.box)
        _move(clips[0][0], frame, view)
        return clips
    if len(views) == 1:
        views = [_trimmed(views[0])]
    box = views[0].box if all(view.box == views[0].box for view in views) else media.whole
    enough = None
    if reduced:  # with a margin, so that the resize still does the filtering
        scale = 1.25 * max(view.size[axis] / view.box[axis + 2] for view in views for axis in (0, 1))
        enough = round(box.height * scale), round(box.width * scale)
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
    moves, corner = view.moves, (0, 0)
    if moves and moves[0][0] == "window":
        top, left, height, width = moves[0][1]
        if 0 <= top <= view.size[0] - height and 0 <= left <= view.size[1] - width:
            moves, corner = moves[1:], (top, left)
    if not moves or moves == (("hflip",),):
        return resize_into(out, frame, view.size, view.interpolation, corner, bool(moves))
    pixels = np.empty((int(view.size[0]), int(view.size[1]), out.shape[2]), out.dtype)
    resize_into(pixels, frame, view.size, view.interpolation)
    for name, *args in view.moves:
        pixels = kernels.MOVES[name](pixels, *args)
    out[:] = pixels


def _trimmed(view: View) -> View:
    """The same pixels, without decoding and resizing what lies below and to the right of a centre crop."""
    if not view.moves or view.moves[0][0] != "window" or view.interpolation not in TORCH_INTERPOLATIONS:
        return view
    window, kept, size = view.moves[0][1], list(view.box[2:]), list(view.size)
    for axis, side in enumerate(view.box[2:]):
        needed = math.ceil((window[axis] + window[axis + 2] + 2) * side / size[axis])  # the filter reaches 2 further
        if size[axis] < side and 0 < needed < side:
            kept[axis], size[axis] = needed, size[axis] * needed / side  # type: ignore[call-overload]
    return View(Box(*view.box[:2], *kept), (size[0], size[1]), view.interpolation, view.moves, view.ops, view.frames)
