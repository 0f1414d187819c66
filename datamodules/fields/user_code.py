"""Runs the user's transform and added steps on one sample."""

import functools
import operator
import random
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from datamodules.augment import user_steps
from datamodules.augment.generators import Caller, name_of
from datamodules.augment.movement_check import moves_pixels, size_of
from datamodules.augment.recipe import Recipe
from datamodules.augment.rendering import Rendered
from datamodules.augment.timm_backend import check_timm_can_resize, timm_transform
from datamodules.augment.user_steps import Hook
from datamodules.errors import SettingError
from datamodules.fields.base import Sample
from datamodules.fields.stacking import Stacker
from datamodules.seeds import seed_globals


class UserCode:
    """It seeds the global generators, so use it inside `kept_globals`."""

    def __init__(self, recipe: Recipe, stacker: Stacker, caller: Caller, sample: Sample, *, may_flip: bool) -> None:
        self._caller = caller
        self._recipe, self._stacker, self._sample, self._video = recipe, stacker, sample, stacker.axes.video
        self._labels_given: dict[int, Any] = {}
        self.transform = recipe.transform
        if self.transform is None and recipe.augment.backend == "timm":
            self.transform = timm_transform(
                recipe.augment, sample.shape.size, training=recipe.training, may_flip=may_flip
            )
        if recipe.draws_from_torch_alone:  # seeding the other two takes longer than a small image's transform
            torch.default_generator.manual_seed(sample.seed)
        elif not recipe.is_ours:
            seed_globals(sample.seed)

    @functools.cached_property
    def rng(self) -> random.Random:
        return random.Random(self._sample.seed)

    def hooks(self, stage: str) -> list[Hook]:
        return [hook for hook in self._recipe.hooks if hook.stage == stage]

    def hooked(self, stage: str, clip: np.ndarray) -> np.ndarray:
        for hook in self.hooks(stage):
            result = self._call(hook, user_steps.offer(clip, video=self._video))
            pixels = user_steps.as_clip(result, video=self._video, like=clip)
            if pixels is None:
                kind = getattr(result, "dtype", type(result).__name__)
                wanted = (
                    "an image with 8-bit pixels"
                    if clip.dtype == np.uint8
                    else f"a [{clip.shape[3]}, H, W] float tensor"
                )
                raise SettingError(
                    f"The transform added at position={stage!r} returned {kind}. "
                    f"Return {wanted}, or add it at position='normalized'."
                )
            clip = pixels
        return clip

    def transformed(self, clips: list[np.ndarray]) -> list[Any]:
        if self._recipe.transform is None and not self._recipe.training:
            check_timm_can_resize(clips[0].shape[1:3], self._sample.shape.size, self._recipe.augment.crop_mode)
        values = []
        for clip in clips:
            if self._recipe.draws_from_torch_alone:
                result = self.transform(offered := user_steps.offer(clip, video=self._video))  # type: ignore[misc]
                if type(result) is Tensor and result.ndim == 3:
                    values.append(result)
                    continue
            else:
                offered = user_steps.offer(self.hooked("decoded", clip), video=self._video)
                result = self._run(self.transform, offered, self.rng.getrandbits(32))
            if result is None:
                raise SettingError("`transform` returned None. Let it return the image.")
            values += [user_steps.in_order(view, offered) for view in user_steps.as_views(result, video=self._video)]
        if not self._caller.has_seen_output:
            self._caller.has_seen_output = True
            self._check_scale(values[0])
        return values if all(type(v) is Tensor for v in values) and not self._recipe.hooks else self._take(values)

    def _check_scale(self, output: Any) -> None:
        """Floats are final, so a transform that only crops float pixels leaves them on another scale than we do."""
        recipe, floats = self._recipe, not self._recipe.pixels.plain
        if not (isinstance(output, Tensor) and output.is_floating_point() and output.numel()):
            return
        expected = recipe.normalize and not self.hooks("normalized") and (floats or recipe.augment.given("mean"))
        if floats and user_steps.divides_by_255(self.transform):
            raise SettingError(
                "Albumentations' Normalize divides by 255, but with `pixels` a transform gets floats from 0 to 1, so "
                "every image comes out almost flat. Give it max_pixel_value=1."
            )
        if expected and 0 <= output.min() < output.max() <= 1:
            self._caller.notices["scale"] = (
                "`transform` returns floats from 0 to 1. They are final, so `mean` and `std` are not applied. "
                "End it with a Normalize, use `add_transform` in its place, or set normalize=False to keep that scale."
            )

    def take_prepared(self, value: Any) -> list[Any]:
        """For an input that the dataset has transformed itself."""
        if self._recipe.needs_pixels:
            raise SettingError(
                f"The dataset gives {getattr(value, 'dtype', type(value).__name__)} inputs, which `augment` and "
                "size-changing samplers cannot work on. "
                "Remove the dataset's own transform so that it gives images, or leave those unset."
            )
        transform = self._recipe.transform
        if transform is None:
            return self._take([value])
        return self._take(user_steps.as_views(self._run(transform, value, self._sample.seed), video=self._video))

    def normalized(self, outputs: list[Rendered]) -> list[Any]:
        """Without a step that needs them, normalising is left for the whole batch."""
        if not self.hooks("normalized"):
            return outputs
        return self._through(["normalized"], [self._stacker.finish_one(output) for output in outputs])

    def _take(self, values: list[Any]) -> list[Any]:
        """A tensor is final. Pillow images and uint8 arrays still get normalised."""
        clips: list[Any] = [
            None if isinstance(v, Tensor | list) else user_steps.as_clip(v, video=self._video) for v in values
        ]
        if any(clip is None for clip in clips):
            if any(isinstance(value, Image.Image) for value in values) and self._recipe.collate is None:
                raise SettingError(
                    "`transform` returned some views as Pillow images, which are still to be normalised, and others "
                    "as tensors or floats, which are final. Return them all in one form."
                )
            return self._through(["cropped", "augmented", "normalized"], values)
        for stage in ("cropped", "augmented"):
            clips = [self.hooked(stage, clip) for clip in clips]
        return self.normalized([Rendered(clip) for clip in clips])

    def _through(self, stages: list[str], values: list[Any]) -> list[Any]:
        for hook in (hook for stage in stages for hook in self.hooks(stage)):
            values = [self._call(hook, value) for value in values]
        return values

    def _call(self, hook: Hook, value: Any) -> Any:
        sample, size = self._sample, size_of(value)
        if hook.with_label and sample.row < 0:  # a blank has no label to offer
            return value
        # Every view starts from the sample's own label, so that a change is not made once for each.
        label = self._labels_given.setdefault(id(hook), sample.label)
        if self._recipe.followed and id(hook) not in self._caller.in_place:
            if moves_pixels(hook, value, label):
                raise _unfollowed(hook, "moves pixels")
            self._caller.in_place.add(id(hook))
        if hook.with_label:
            result, sample.label = self._caller(hook.function, operator.call, (value, label), sample.seed)
        else:
            result = self._run(hook.function, value, self.rng.getrandbits(32))
        if self._recipe.followed and size and size_of(result) not in (None, size):
            raise _unfollowed(hook, "changed the image's size")
        return result

    def _run(self, function: Any, value: Any, seed: int) -> Any:
        return self._caller(function, user_steps.call, (value, seed), seed)


def _unfollowed(hook: Hook, fault: str) -> SettingError:
    return SettingError(
        f"The transform {name_of(hook.function)}, added at position={hook.stage!r}, {fault}, which a mask or other "
        "field cannot follow. Add only steps that leave every pixel in its place, and crop, flip or rotate with "
        "`augment`."
    )
