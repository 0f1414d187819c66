"""The image: the field that opens a sample and draws the views that the others follow."""

import functools
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from torch import Tensor

from datamodules.augment import crops, drawing, mosaic
from datamodules.augment.array_rendering import render_together, three_channels
from datamodules.augment.device_rendering import Encoded
from datamodules.augment.finish import Finish
from datamodules.augment.flips import Flips
from datamodules.augment.generators import Caller
from datamodules.augment.multiview import Views
from datamodules.augment.options import Augment
from datamodules.augment.recipe import Recipe
from datamodules.augment.rendering import Rendered, coloured, place, render
from datamodules.augment.transform_check import check_counterpart
from datamodules.augment.user_steps import as_clip
from datamodules.augment.view_steps import ViewSteps, bgr_statistics
from datamodules.augment.views import View
from datamodules.decoding.images import bands_lost
from datamodules.decoding.media import Box, Decoded, Loss, Media
from datamodules.decoding.pixels import LOSSES
from datamodules.decoding.scenes import Region, open_scene
from datamodules.errors import MediaError, SettingError
from datamodules.fields.base import Field, Sample, Share, Source
from datamodules.fields.lost_content import Losses
from datamodules.fields.stacking import Axes, Room, Stack, Stacker
from datamodules.fields.user_code import UserCode
from datamodules.samplers.feeds import Work
from datamodules.samplers.plan import Shape
from datamodules.samples.table import Samples
from datamodules.samples.tiles import REGION, tile_of
from datamodules.seeds import derive
from datamodules.settings import Size
from datamodules.storage.stores import Store

_Output = tuple[list[int], Augment, Size]
"""The frames, recipe and size of one view."""


class Image(Field):
    """`views` are drawn independently in training. `steps` make the evaluation views, in place of the centre crop."""

    video = time_second = False
    stacker: Stacker
    notices: dict[object, str]
    """What this process has to tell the user, once for each kind."""
    _recipes: list[tuple[Augment, Size | None]]
    _caller: Caller
    _losses: Losses
    _checked: set[int]
    _is_matched: bool
    _changed: dict[object, Any]
    """By a class's name and by its index: what a flip makes of it, or None if it is not to be flipped."""

    def __init__(self, views: Views | None = None, steps: ViewSteps | None = None, flips: Flips | None = None) -> None:
        self.views, self.steps, self.flips = views or Views(), steps, flips or Flips()

    def bound(self, recipe: Recipe) -> Self:
        other, augment, floats = super().bound(recipe), recipe.augment, not recipe.pixels.plain
        other.steps = steps = None if recipe.training else self.steps
        if augment.backend == "timm" and (self.video or steps or floats or not recipe.normalize):
            raise SettingError("backend='timm' gives normalised single 8-bit RGB images. Use backend='fast' here.")
        if steps and steps.own and recipe.followed:
            raise SettingError("Masks and other fields cannot follow a function in `eval_views`. Use its named steps.")
        if steps and recipe.transform is not None:
            raise SettingError("`eval_views` and `transform` both prepare evaluation images. Give one.")
        if recipe.mosaic and (self.video or not recipe.followed):
            raise SettingError("`mosaic` is for images with targets that follow them, such as masks or boxes. Drop it.")
        if self.video and recipe.pixels.edition():
            raise SettingError(
                f"pixels={recipe.pixels!r} is for images. Videos are read as 8-bit RGB, so leave it unset."
            )
        bgr = bool(steps and steps.has("bgr"))
        mean, std = bgr_statistics(augment.given("mean"), augment.given("std")) if bgr else (augment.mean, augment.std)
        finish = Finish(mean or (), std or (), unnormalized=not recipe.normalize, bgr=bgr, floats=floats)
        other.stacker = Stacker(recipe, Axes(self.video, self.time_second, recipe.channels_last), finish)
        other.notices, other._recipes, other._checked = {}, self.views.recipes(recipe), set()
        other._caller = Caller(other.notices)
        # Dark floats have all their levels, and the data's own deviation spreads them out.
        refused = Loss.BANDS if floats and augment.given("std") else Loss.BANDS | Loss.DARK
        other._losses = Losses(recipe.pixels, refused)
        other._changed = other._changed_by_flips() if recipe.training else {}
        other._is_matched = recipe.counterpart is None
        if recipe.pixels.count is not None:
            other._check_channels(recipe.pixels.count)
        return other

    def _changed_by_flips(self) -> dict[object, Any]:
        recipe, ((augment, _), *more) = self.recipe, self._recipes
        changed: dict[Any, Any] = self.flips.by_class(recipe.classes)
        # A sample has one label, so it can follow only one view, and only a flip of ours from left to right.
        others = augment.vflip or augment.quarter_turns or augment.backend == "timm"
        if more or others or any(hook.with_label for hook in recipe.hooks):
            changed = dict.fromkeys(changed)
        position = {name: at for at, name in enumerate(recipe.classes if changed else ())}
        return {position[name]: position.get(to) for name, to in changed.items()} | changed

    def _match(self, channels: int, shape: Shape) -> None:
        """It waits for the first pixels, as inputs that a dataset has finished are on no scale of ours."""
        if not self._is_matched:
            sized = not (self.recipe.training or self.steps)
            check_counterpart(self.recipe, self.stacker.normalizing.for_channels(channels), shape, self.video, sized)
            self._is_matched = True

    def _check_channels(self, count: int) -> None:
        if count not in self._checked:
            training = self.recipe.training and self.recipe.transform is None
            for augment, _ in self._recipes:
                augment.check_channels(count, training=training, view=self.views.has_recipes)
            if self.stacker.normalizing.bgr and count != 3:
                raise SettingError(f"The step 'bgr' needs RGB, but the pixels have {count} channels. Leave it out.")
            self._checked.add(count)

    def source(self, store: Store, key: str, table: Samples | None = None, row: int = 0) -> Source:
        if table is not None and REGION in table.columns:
            return lambda: open_scene(store, key, self.recipe.pixels, in_order=not self.recipe.training), [key], ""
        return lambda: self.from_bytes(store.read(key)), [key], ""

    def from_bytes(self, data: bytes) -> Media:
        return self.recipe.pixels.open(data)

    def from_value(self, value: Any) -> Media | None:
        """For a Pillow image or an array. None if the value is a finished input."""
        if not self.video:
            return self.recipe.pixels.take(value)
        return None if (clip := as_clip(value, video=True)) is None else Decoded(clip)

    def note(self, loss: Loss, where: str) -> None:
        for kind in loss:
            self.notices.setdefault(kind, f"An image {LOSSES[kind]}\nOne such is {where}.")

    def render(self, samples: list[Sample]) -> list[list[Any]]:
        for sample in samples:
            if isinstance(sample.media, Media) and (sample.media.bands or sample.media.loss):
                sample.media = self.recipe.pixels.scaled(sample.media, sample.path)
                self.note(sample.media.loss, sample.path)
                self._check_channels(sample.media.bands or 3)
            self._losses.check(sample, getattr(sample.media, "loss", 0))
        if isinstance(samples[0].media, Media):
            self._match(samples[0].media.bands or 3, samples[0].shape)
        if self.recipe.is_ours and isinstance(samples[0].media, Media) and not (self.steps and self.steps.own):
            for sample in samples:
                rng = random.Random(sample.seed)
                sample.views = self._draw(sample, sample.media, self._outputs(sample, rng), rng)
            # Pieces are pasted together in the worker.
            decode = self.recipe.decode.replace("device", "cpu") if self.recipe.mosaic else self.recipe.decode
            outputs = render([(each.media, each.views, (each.piece or each).room) for each in samples], decode)
        else:
            outputs = [self._with_user_code(sample) for sample in samples]
        for sample, made in zip(samples, outputs):
            several = self.recipe.training or self.recipe.transform is not None  # and not evaluation's crops
            sample.rows = 1 if not self.video else min(sample.shape.clips, len(made)) if several else len(made)
            sample.size = _size_of(made[0])
            if self._changed and sample.views and ("hflip",) in sample.views[0].moves:
                self._swap_label(sample)
            if sample.piece is not None:
                sample.views, sample.size = list(map(sample.piece.in_whole, sample.views)), sample.shape.size
        return outputs

    def pieces(self, sample: Sample, partners: Sequence[int]) -> list[Sample]:
        """The samples to load for this one: itself, and if it is drawn to be a mosaic, its partners after it."""
        rng = random.Random(derive(sample.seed, "mosaic"))
        if not (drawn := mosaic.draw_pieces(self.recipe.augment, sample.shape.size, rng)):
            return [sample]
        if self.recipe.pixels.plain:
            canvas = np.empty((1, *sample.shape.size, 3), np.uint8) if sample.room is None else sample.room
            drawn = [piece._replace(canvas=canvas) for piece in drawn]
        sample.piece = drawn[0]
        return [sample] + [
            Sample(sample.table, row, rng.getrandbits(64), sample.shape, piece=piece)
            for row, piece in zip(partners, drawn[1:], strict=True)
        ]

    def compose(self, samples: list[Sample], outputs: list[Rendered]) -> list[Any]:
        """A mosaic's output from its pieces', with all that comes after cropping and flipping."""
        own, pieces = samples[0], [sample.piece for sample in samples if sample.piece]
        clip, view = mosaic.pasted(pieces, [output.clip for output in outputs]), pieces[0].whole
        rng = random.Random(derive(own.seed, "erasures"))
        view.erasures = drawing.erasures(self.recipe.augment, view.size, 1, rng, clip.shape[3])
        if self.recipe.is_ours:
            return [coloured(clip, view, own.room, None)]
        user = self._user_code(replace(own, seed=derive(own.seed, "whole")))
        return user.normalized([coloured(clip, view, None, user.hooked)])

    def may_flip(self, sample: Sample) -> bool:
        if not self._changed or (self.recipe.followed and not isinstance(sample.label, list)):
            return not self._changed  # a mask may show any of the classes
        changes = [self._changed[label] for label in np.ravel(sample.label).tolist() if label in self._changed]
        return not changes or (None not in changes and sample.shape.clips == 1)

    def _swap_label(self, sample: Sample) -> None:
        swapped = [self._changed.get(label, label) for label in np.ravel(sample.label).tolist()]
        sample.label = swapped if np.ndim(sample.label) else swapped[0]

    def make_room(self, work: Work) -> Room | None:
        """For a batch whose samples each have one output of the planned shape."""
        recipe, shape = self.recipe, work.shape
        several = self.steps or shape.clips > 1 or not self._is_single
        if several or not work.rows or not recipe.is_ours or recipe.augment.crop_mode == "own" or work.items:
            return None
        return self.stacker.make_room(len(work.rows), shape.frames, shape.size)

    def can_gather(self, table: Samples) -> bool:
        usual = self._is_single and not (self.video or self.steps or self.recipe.hooks or self._changed)
        return usual and self.recipe.augment.crop_mode != "own" and not self.recipe.pixels.edition()

    @property
    def _is_single(self) -> bool:
        """Whether `augment` makes one 8-bit output."""
        return self._recipes == [(self.recipe.augment, None)] and self.recipe.pixels.plain

    def render_array(
        self, images: np.ndarray, table: Samples, work: Work
    ) -> tuple[Callable[[Share], Any], Callable[[], Size]]:
        """Render a work's `[N, H, W, C]` images. It gives the ways to join them, and to tell their size."""
        for row, image in zip(work.rows, images) if images.shape[3] in (2, 4) else ():
            self.note(loss := Loss(bands_lost(image)), table.path(row))
            self._losses.check(Sample(table, row, 0, work.shape), loss)
        images, recipe, size = three_channels(images), self.recipe, work.shape.size
        self._match(3, work.shape)
        if not recipe.is_ours:
            samples = [Sample(table, row, seed, work.shape) for row, seed in zip(work.rows, work.seeds)]
            outputs = [self._user_code(sample).transformed([clip]) for sample, clip in zip(samples, images[:, None])]
            samples[0].size = _size_of(outputs[0][0])
            return functools.partial(self.join, outputs), samples[0].image_size
        whole, erasures, rng = Box(0, 0, *images.shape[1:3]), {}, random.Random(0)
        views = [] if recipe.training else [recipe.augment.evaluation_view(whole, size)]
        for at, seed in enumerate(work.seeds if recipe.training else ()):
            rng.seed(seed)
            views.append(drawing.training_view(recipe.augment, whole, size, rng))
            if boxes := drawing.erasures(recipe.augment, size, 1, rng):
                erasures[at, 0] = boxes
        clips = render_together(images, views)[:, None, None]
        return lambda share: [self.stacker.stack_clips(clips, erasures, share)], lambda: size

    def frames(self, sample: Sample, rng: random.Random | None) -> list[list[int]]:
        """The frames of each clip."""
        return [[0]]

    def _outputs(self, sample: Sample, rng: random.Random | None) -> list[_Output]:
        picks = self.frames(sample, rng)
        return [(frames, augment, size or sample.shape.size) for frames in picks for augment, size in self._recipes]

    def evaluation_views(self, sample: Sample, box: Box) -> list[View]:
        augment = self.recipe.augment
        if self.steps is None:
            crop = functools.partial(augment.evaluation_view, box)
            return [crops.filling(_share(sample, augment), sample.shape.size, augment.fill, crop)]
        return self._stepped(self.steps, sample, box)

    def _stepped(self, steps: ViewSteps, sample: Sample, box: Box) -> list[View]:
        listed = _listed_box(sample) if steps.has("box") else None
        interpolation, landmark = self.recipe.augment.steady_interpolation, "truth" in sample.table.columns
        return steps.views(box, sample.shape.size, interpolation, listed, landmark=landmark)

    def _draw(self, sample: Sample, media: Media, outputs: Sequence[_Output], rng: random.Random) -> list[View]:
        views, region = [], media.whole if REGION in sample.table.columns else None
        for frames, augment, size in outputs:
            how: dict[str, Any] = {"may_flip": self.may_flip(sample), "share": _share(sample, augment)}
            if sample.piece is not None:
                drawn = [sample.piece.view(augment, media.whole, rng, **how)]
            elif self.recipe.training:
                drawn = [drawing.training_view(augment, media.whole, size, rng, **how)]
                drawn[0].erasures = drawing.erasures(augment, size, len(frames), rng, media.bands or 3)
            else:
                drawn = self.evaluation_views(sample, media.whole)
            for view in drawn:
                view.frames, view.source, view.region = frames, media.size, region
            views += drawn
        return views

    def _user_code(self, sample: Sample) -> UserCode:
        return UserCode(self.recipe, self.stacker, self._caller, sample, may_flip=self.may_flip(sample))

    def _with_user_code(self, sample: Sample) -> list[Any]:
        """One sample from start to end, as users' code draws from the global generators."""
        user, media = self._user_code(sample), sample.media
        if not isinstance(media, Media):
            return user.take_prepared(media)
        wanted, plain = self._outputs(sample, user.rng if self.video else None), media.bands is None
        picks = [frames for frames, *_ in wanted]
        if user.transform is not None:
            return user.transformed(_whole(media, picks))
        sources = [(media, wanted)]
        if user.hooks("decoded"):
            clips = [user.hooked("decoded", clip) for clip in _whole(media, picks)]
            sources = [(Decoded(c, plain=plain), [(list(range(len(c))), *how[1:])]) for c, how in zip(clips, wanted)]
            if REGION in sample.table.columns:  # views are still drawn in the whole file
                sources = [(Region(clips[0][0], media.whole, media), wanted)]
        for step in self.steps.own if self.steps else ():
            clips = [c for each, _ in sources for c in place(each, self._stepped(step.before, sample, each.whole))]
            made = [new for clip in clips for new in step(clip, user.rng.getrandbits(32))]
            sources = [(Decoded(clip, plain=plain), wanted) for clip in made]
        outputs = []
        for source, chosen in sources:
            views = self._draw(sample, source, chosen, user.rng)
            sample.views += views
            hooked = user.hooked if sample.piece is None else lambda stage, clip: clip  # `compose` runs those steps
            outputs += render([(source, views, None)], self.recipe.decode, hooked)[0]
        return user.normalized(outputs) if sample.piece is None else outputs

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


def _share(sample: Sample, augment: Augment) -> drawing.Share:
    tile = tile_of(sample.table, sample.row)
    return drawing.ALL if tile is None or augment.crop_mode == "own" else tile.share


def _size_of(output: Any) -> Any:
    return tuple(shape[-2:]) if len(shape := getattr(output, "shape", ())) >= 2 else None


def _whole(media: Media, picks: list[list[int]]) -> list[np.ndarray]:
    if isinstance(media, Decoded) and picks == [[0]]:
        return [next(media.frames([0], media.whole))[None]]
    return place(media, [View(media.whole, media.whole[2:], "bicubic", frames=pick) for pick in picks])


def _listed_box(sample: Sample) -> Box | None:
    corners, size = sample.table.get("box", sample.row), sample.media.size
    if sample.row < 0 or np.isnan(corners).any():
        return None
    left, top, right, bottom = np.clip(corners, 0, size[::-1] * 2).astype(int).tolist()
    if right <= left or bottom <= top:
        raise MediaError(f"its box {list(map(float, corners))} is empty or outside its {size[::-1]} pixels")
    return Box(top, left, bottom - top, right - left)
