"""From one opened sample to its outputs: draws its views, renders them and runs the user's code."""

import functools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from datamodules.decoding.jpeg import Jpeg
from datamodules.decoding.media import Box, Media, Pixels
from datamodules.errors import MediaError
from datamodules.seeds import seed_globals
from datamodules.settings import Size
from datamodules.transforms import foreign, kernels
from datamodules.transforms.augment import Augment
from datamodules.transforms.clips import ClipSampling
from datamodules.transforms.finish import Finish
from datamodules.transforms.foreign import Hook
from datamodules.transforms.turns import MOST_PIXELS, Stages
from datamodules.transforms.view_steps import ViewSteps
from datamodules.transforms.views import Erasure, View, render


@dataclass
class Sample:
    """One sample on its way to a batch.

    Attributes:
        outputs: One for each view: `[T, H, W, 3]` pixels, or with `ready` whatever the user's code made.
        deferred: In place of outputs, a JPEG and its views, for the training device to decode.
    """

    label: Any
    outputs: list[Any] = field(default_factory=list)
    erasures: list[Sequence[Erasure]] = field(default_factory=list)
    ready: bool = False
    deferred: tuple[Jpeg, list[View]] | None = None
    labels_given: dict[int, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Recipe:
    """
    Attributes:
        clips: How frames are chosen. None for images.
        views: Independent draws of each training image.
        crops: Evaluation crops along the longer side.
        steps: Evaluation views, in place of the centre crop.
        unflipped: Labels whose meaning a flip would change.
        reduced: Let large JPEGs be decoded at a lower scale.
    """

    augment: Augment
    training: bool
    transform: Callable[[Any], Any] | None = None
    hooks: Sequence[Hook] = ()
    clips: ClipSampling | None = None
    views: int = 1
    crops: int = 1
    steps: ViewSteps | None = None
    unflipped: frozenset[int] = frozenset()
    normalize: bool = True
    reduced: bool = False

    @property
    def video(self) -> bool:
        return self.clips is not None

    @property
    def is_ours(self) -> bool:
        return self.transform is None and not self.hooks and self.augment.backend == "fast"

    def finish(self) -> Finish:
        bgr = self.steps is not None and self.steps.has("bgr")
        if bgr:  # Caffe's models take blue, green and red from 0 to 255, less the mean
            return Finish([104 / 255, 116 / 255, 124 / 255], [1 / 255] * 3, as_uint8=not self.normalize, bgr=True)
        return Finish(self.augment._mean, self.augment._std, as_uint8=not self.normalize)

    def stages(
        self, media: Any, label: Any, box: Any, size: Size, frames: int, clips: int, seed: int, *, defer: bool = False
    ) -> Stages[Sample]:
        """`media` is a Media, or an input that a dataset has already prepared. Call inside `kept_globals`."""
        sample, rng = Sample(label), random.Random(seed)
        if not self.is_ours:
            seed_globals(seed)
        if not isinstance(media, Media):
            values = [media if self.transform is None else foreign.call(self.transform, media, seed)]
            return self._hand_over(sample, values, rng)
        # Users' code draws from the global generators, so nothing may come between its stages.
        turn = [None] if self.is_ours and not self.video and math.prod(media.size) <= MOST_PIXELS else []
        yield from turn
        picks = [[0]] * self.views
        if self.clips is not None:
            picks = self.clips.draw(media, frames, clips, rng if self.training else None)
        box = _as_box(box, media) if self.steps and self.steps.has("box") else None
        if self.transform is not None or self.augment.backend == "timm":
            transform = self.transform or _timm_transform(self.augment, size, self.training)
            decoded = (self._hooked(clip, "decoded", sample, rng) for clip in _decode(media, picks))
            offered = (foreign.offer(clip, video=self.video) for clip in decoded)
            return self._hand_over(sample, [foreign.call(transform, x, rng.getrandbits(32)) for x in offered], rng)
        sources: list[tuple[Media, list[list[int]]]] = [(media, picks)]
        if self._at("decoded"):
            hooked = [self._hooked(clip, "decoded", sample, rng) for clip in _decode(media, picks)]
            sources = [(Pixels(clip), [list(range(len(clip)))]) for clip in hooked]
        for source, chosen in sources:
            views = [view for pick in chosen for view in self._draw(box or source.whole, pick, size, sample, rng)]
            sample.erasures += [view.erasures for view in views]
            plain = self.is_ours and len(views) == 1 and self.steps is None
            if defer and plain and isinstance(source, Jpeg) and source.header.orientation == 1:
                sample.deferred = source, views
                continue
            yield from turn
            outputs = render(source, views, reduced=self.reduced)
            yield from turn
            sample.outputs += [kernels.apply(outputs.pop(0), view.ops) for view in views]
        if self._at("normalized"):
            return self._after_normalizing(
                sample, [self._normalized(*pair) for pair in zip(sample.outputs, sample.erasures)], rng
            )
        return sample

    def _draw(self, box: Box, frames: list[int], size: Size, sample: Sample, rng: random.Random) -> list[View]:
        augment = self.augment
        if self.training:
            may_flip = not self.unflipped or self.unflipped.isdisjoint(np.ravel(sample.label).tolist())
            views = [augment._training_view(box, size, rng, may_flip=may_flip)]
            views[0].erasures = augment._erasures(size, len(frames), rng)
        elif self.steps is not None:
            views = self.steps.views(box, size, augment._steady_interpolation)
        else:
            views = [
                augment._evaluation_view(box, size, along) for along in ((0.5,) if self.crops == 1 else (0, 0.5, 1))
            ]
        for view in views:
            view.frames = frames
            if self.hooks:
                before, after = (
                    ("call", functools.partial(self._hooked, stage=stage, sample=sample, rng=rng))
                    for stage in ("cropped", "augmented")
                )
                view.ops = (before, *view.ops, after)
        return views

    def _at(self, stage: str) -> list[Hook]:
        return [hook for hook in self.hooks if hook.stage == stage]

    def _call(self, hook: Hook, value: Any, sample: Sample, rng: random.Random) -> Any:
        if not hook.with_label:
            return foreign.call(hook.function, value, rng.getrandbits(32))
        # Every view starts from the sample's own label, so that a change is not made once for each.
        value, sample.label = hook.function(value, sample.labels_given.setdefault(id(hook), sample.label))
        return value

    def _hooked(self, clip: np.ndarray, stage: str, sample: Sample, rng: random.Random) -> np.ndarray:
        for hook in self._at(stage):
            result = self._call(hook, foreign.offer(clip, video=self.video), sample, rng)
            clip = foreign.require_clip(result, hook, video=self.video)
        return clip

    def _hand_over(self, sample: Sample, values: list[Any], rng: random.Random) -> Sample:
        """Take what the user's transform or dataset made. Pillow images and uint8 arrays still get normalised."""
        clips = [None if isinstance(v, Tensor | list) else foreign.as_clip(v, video=self.video) for v in values]
        if all(clip is not None for clip in clips):
            for stage in ("cropped", "augmented"):
                clips = [self._hooked(clip, stage, sample, rng) for clip in clips if clip is not None]
            if not self._at("normalized"):
                sample.outputs = clips
                return sample
            values = [self._normalized(clip, ()) for clip in clips if clip is not None]
        else:
            for hook in self._at("cropped") + self._at("augmented"):
                values = [self._call(hook, value, sample, rng) for value in values]
        return self._after_normalizing(sample, values, rng)

    def _normalized(self, clip: np.ndarray, erasures: Sequence[Erasure]) -> Tensor:
        pixels = torch.from_numpy(clip.copy()).permute(0, 3, 1, 2)[None, None]
        out, finish = torch.empty(pixels.shape, dtype=torch.float32 if self.normalize else torch.uint8), self.finish()
        finish.erasures = {(0, 0): erasures}
        finish(pixels, out)
        return out[0, 0] if self.video else out[0, 0, 0]

    def _after_normalizing(self, sample: Sample, values: list[Any], rng: random.Random) -> Sample:
        for hook in self._at("normalized"):
            values = [self._call(hook, value, sample, rng) for value in values]
        sample.outputs, sample.erasures, sample.ready = values, [], True
        return sample


def _decode(media: Media, picks: list[list[int]]) -> list[np.ndarray]:
    return render(media, [View(media.whole, media.size, "bicubic", frames=pick) for pick in picks])


def _as_box(corners: Any, media: Media) -> Box | None:
    if np.isnan(corners).any():
        return None
    left, top, right, bottom = np.clip(corners, 0, media.size[::-1] * 2).astype(int).tolist()
    if right <= left or bottom <= top:
        raise MediaError(f"its box {list(map(float, corners))} is empty or outside its {media.size[::-1]} pixels")
    return Box(top, left, bottom - top, right - left)


@functools.lru_cache(maxsize=64)
def _timm_transform(augment: Augment, size: Size, training: bool) -> Callable[[Any], Any]:
    return augment._timm_transform(size, training=training)
