"""The image: the field that opens a sample and draws the views that the others follow."""

import functools
import random
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from torch import Tensor

from datamodules.decoding.images import open_image
from datamodules.decoding.media import Box, Decoded, Media
from datamodules.errors import MediaError, SettingError
from datamodules.fields.base import Field, Sample, Share
from datamodules.fields.stacking import Layout, Room, Stack, Stacker
from datamodules.fields.user_code import UserCode
from datamodules.pixels import kernels
from datamodules.pixels.device_rendering import Encoded
from datamodules.pixels.finish import Finish
from datamodules.pixels.gathering import as_rgb, render_together
from datamodules.pixels.recipe import Recipe
from datamodules.pixels.rendering import Rendered, place, render
from datamodules.pixels.view_steps import ViewSteps
from datamodules.pixels.views import View
from datamodules.samplers.feeds import Work
from datamodules.settings import Size
from datamodules.sources.samples import Samples
from datamodules.sources.stores import Store

Source = tuple[Callable[[], Media], list[str], str]
"""How to open a sample, the files that hold it, and which part of them it is."""


class Image(Field):
    """`views` are drawn independently in training. `steps` make the evaluation views, in place of the centre crop."""

    video = time_second = False

    def __init__(self, views: int = 1, steps: ViewSteps | None = None) -> None:
        self.views, self.steps = views, steps

    def bound(self, recipe: Recipe) -> Self:
        other, augment = super().bound(recipe), recipe.augment
        other.steps = steps = None if recipe.training else self.steps
        if augment.backend == "timm" and (self.video or steps or not recipe.normalize):
            raise SettingError("backend='timm' gives normalised single images. Use backend='fast' here.")
        usual = Finish(augment.mean or (), augment.std or (), as_uint8=not recipe.normalize)
        # Caffe's models take blue, green and red from 0 to 255, less the mean.
        caffe = Finish([104 / 255, 116 / 255, 124 / 255], [1 / 255] * 3, as_uint8=not recipe.normalize, bgr=True)
        layout = Layout(self.video, self.time_second, recipe.channels_last)
        other.stacker = Stacker(recipe, layout, caffe if steps and steps.has("bgr") else usual)
        return other

    stacker: Stacker

    def source(self, store: Store, key: str, table: Samples | None = None, row: int = 0) -> Source:
        return lambda: open_image(store.read(key)), [key], ""

    def from_bytes(self, data: bytes) -> Media:
        return open_image(data)

    def render(self, samples: list[Sample]) -> list[list[Any]]:
        if self.recipe.is_ours and isinstance(samples[0].media, Media):
            for sample in samples:
                rng = random.Random(sample.seed)
                sample.views = self._draw(sample, sample.media, self.frames(sample, rng), rng)
            outputs = render([(sample.media, sample.views, sample.room) for sample in samples], self.recipe.decode)
        else:
            outputs = [self._with_user_code(sample) for sample in samples]
        for sample, (first, *_) in zip(samples, outputs):
            sample.size = _size_of(first)
        return outputs

    def make_room(self, work: Work) -> Room | None:
        """For a batch whose samples each have one output of the planned shape."""
        recipe, shape = self.recipe, work.shape
        several = self.steps or shape.clips > 1 or (recipe.training and self.views > 1)
        if several or not work.rows or not recipe.is_ours or recipe.augment.crop_mode == "own" or work.items:
            return None
        return self.stacker.make_room(len(work.rows), shape.frames, shape.size)

    def can_gather(self, table: Samples) -> bool:
        one = self.views == 1 or not self.recipe.training
        return one and not (self.video or self.steps or self.recipe.hooks) and self.recipe.augment.crop_mode != "own"

    def render_array(
        self, images: np.ndarray, table: Samples, work: Work
    ) -> tuple[Callable[[Share], Any], Callable[[], Size]]:
        """Render a work's `[N, H, W, C]` images. It gives the ways to join them, and to tell their size."""
        images, recipe, size = as_rgb(images), self.recipe, work.shape.size
        if not recipe.is_ours:
            samples = [Sample(table, row, seed, work.shape) for row, seed in zip(work.rows, work.seeds)]
            outputs = [UserCode(recipe, self.stacker, s).transformed([c]) for s, c in zip(samples, images[:, None])]
            samples[0].size = _size_of(outputs[0][0])
            return functools.partial(self.join, outputs), samples[0].image_size
        whole, erasures, rng = Box(0, 0, *images.shape[1:3]), {}, random.Random(0)
        views = [] if recipe.training else [recipe.augment.evaluation_view(whole, size)]
        for at, seed in enumerate(work.seeds if recipe.training else ()):
            rng.seed(seed)
            views.append(recipe.augment.training_view(whole, size, rng))
            if boxes := recipe.augment.erasures(size, 1, rng, recipe.draws):
                erasures[at, 0] = boxes
        clips = render_together(images, views)[:, None, None]
        return lambda share: [self.stacker.stack_clips(clips, erasures, share)], lambda: size

    def frames(self, sample: Sample, rng: random.Random | None) -> list[list[int]]:
        """The frames of each output."""
        return [[0]] * (self.views if self.recipe.training else 1)

    def may_flip(self, sample: Sample) -> bool:
        return True

    def evaluation_views(self, sample: Sample, box: Box) -> list[View]:
        augment = self.recipe.augment
        if self.steps is None:
            return [augment.evaluation_view(box, sample.shape.size)]
        box = (_listed_box(sample) if self.steps.has("box") else None) or box
        return self.steps.views(box, sample.shape.size, augment.steady_interpolation)

    def _draw(self, sample: Sample, media: Media, picks: Sequence[list[int]], rng: random.Random) -> list[View]:
        augment, size, views = self.recipe.augment, sample.shape.size, []
        for frames in picks:
            if self.recipe.training:
                drawn = [augment.training_view(media.whole, size, rng, may_flip=self.may_flip(sample))]
                drawn[0].erasures = augment.erasures(size, len(frames), rng, self.recipe.draws)
            else:
                drawn = self.evaluation_views(sample, media.whole)
            for view in drawn:
                view.frames, view.source = frames, media.size
            views += drawn
        return views

    def _with_user_code(self, sample: Sample) -> list[Any]:
        """One sample from start to end, as users' code draws from the global generators."""
        user, media = UserCode(self.recipe, self.stacker, sample), sample.media
        if not isinstance(media, Media):
            return user.take_prepared(media)
        picks = self.frames(sample, user.rng if self.video else None)
        if user.transform is not None:
            return user.transformed(_whole(media, picks))
        sources: list[tuple[Media, list[list[int]]]] = [(media, picks)]
        if user.hooks("decoded"):
            clips = [user.hooked("decoded", clip) for clip in _whole(media, picks)]
            sources = [(Decoded(clip), [list(range(len(clip)))]) for clip in clips]
        outputs = []
        for source, chosen in sources:
            views = self._draw(sample, source, chosen, user.rng)
            sample.views += views
            for view, clip in zip(views, place(source, views, reduced=self.recipe.decode == "reduced")):
                clip = user.hooked("augmented", kernels.apply(user.hooked("cropped", clip), view.ops))
                outputs.append(Rendered(clip, view.erasures))
        return user.normalized(outputs)

    def made(self, output: Any) -> bool:
        """Whether an output is pixels of ours, and not something that the user's code has finished."""
        return isinstance(output, Rendered | Encoded)

    def join(self, values: list[list[Any]], share: Share) -> Any:
        if self.made(values[0][0]):
            return self.stacker.stack(values, share)
        if share.room is not None:
            share.room.lease.cancel()
        return self.stacker.collate(values, share)

    def finish(self, joined: Any) -> Any:
        if not (isinstance(joined, list) and isinstance(joined[0], Stack)):
            return joined
        views: list[Tensor] = [self.stacker.finish(stack) for stack in joined]
        return views[0] if len(views) == 1 else views


def _size_of(output: Any) -> Any:
    return tuple(shape[-2:]) if len(shape := getattr(output, "shape", ())) >= 2 else None


def _whole(media: Media, picks: list[list[int]]) -> list[np.ndarray]:
    if isinstance(media, Decoded) and picks == [[0]]:
        return [next(media.frames([0], media.whole))[None]]
    return place(media, [View(media.whole, media.size, "bicubic", frames=pick) for pick in picks])


def _listed_box(sample: Sample) -> Box | None:
    corners, size = sample.table.get("box", sample.row), sample.media.size
    if sample.row < 0 or np.isnan(corners).any():
        return None
    left, top, right, bottom = np.clip(corners, 0, size[::-1] * 2).astype(int).tolist()
    if right <= left or bottom <= top:
        raise MediaError(f"its box {list(map(float, corners))} is empty or outside its {size[::-1]} pixels")
    return Box(top, left, bottom - top, right - left)
