"""From rendered views to a batch's inputs: stacked in a worker, and finished there or on the training device."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import get_worker_info

from datamodules.augment import device_rendering
from datamodules.augment.device_finish import Orders, carry_out, make_orders
from datamodules.augment.device_rendering import Decoding, Encoded, make_decoding
from datamodules.augment.finish import Clips, Finish
from datamodules.augment.mixup import mix_rows
from datamodules.augment.recipe import Recipe
from datamodules.augment.rendering import Rendered
from datamodules.batch import upload
from datamodules.errors import SettingError
from datamodules.fields.base import Share
from datamodules.fields.collate import collate
from datamodules.settings import Size
from datamodules.workers.buffers import Buffers, Lease, laid_out

_ALIGNMENT = 64
_RENDERED = 0, 1, 2, 4, 5, 3
"""The order in memory in which pixels are rendered: channels last."""


@dataclass(frozen=True)
class Axes:
    """How a batch's axes are ordered."""

    video: bool
    time_second: bool
    channels_last: bool

    @property
    def memory_order(self) -> tuple[int, ...]:
        if self.channels_last:
            return _RENDERED
        return (0, 1, 3, 2, 4, 5) if self.video and not self.time_second else (0, 1, 2, 3, 4, 5)

    def rows(self, pixels: Tensor) -> Tensor:
        rows = pixels.flatten(0, 1)
        if not self.video:
            return rows[:, 0]
        return rows if self.time_second else rows.transpose(1, 2)


class Stack(NamedTuple):
    """Pixels shaped `[samples, views, T, C, H, W]`, or just that shape if the device renders them all."""

    pixels: Any
    keep: slice
    orders: Orders | None = None
    decodings: Sequence[Decoding] = ()


@dataclass
class Room:
    """A batch's memory, taken ahead so that each sample can be rendered straight into its slot."""

    lease: Lease
    slots: list[np.ndarray]


@dataclass
class Stacker:
    recipe: Recipe
    axes: Axes
    normalizing: Finish
    _buffers: dict[int, Buffers] = field(default_factory=lambda: defaultdict(Buffers))
    """By view, as one pool would drop the small views' buffers whenever a large one is asked for."""
    _files: Buffers = field(default_factory=Buffers)

    @functools.cached_property
    def _defers(self) -> bool:
        """Whether batches travel as they were rendered, to be finished on the device."""
        return self.recipe.device.type != "cpu" or self.recipe.decode == "device"

    def make_room(self, count: int, frames: int, size: Size) -> Room | None:
        recipe = self.recipe
        final = self.axes.channels_last and not (recipe.normalize or recipe.mixup or recipe.augment.erase_prob)
        if not (self._defers or final) or recipe.decode == "device" or not self._shares():
            return None
        lease = self._buffers[0].lease((count, 1, frames, 3, *size), _RENDERED, torch.uint8)
        return Room(lease, list(lease.tensor.permute(_RENDERED).numpy()[:, 0]))

    def _shares(self) -> bool:
        return get_worker_info() is not None and self.recipe.collate is None

    def _memory(self, buffers: Buffers, shape: Sequence[int], order: tuple[int, ...], dtype: Any) -> tuple[Any, Tensor]:
        """What to send, and the tensor to fill."""
        if self._shares():
            return (lease := buffers.lease(shape, order, dtype)), lease.tensor
        # While a metric keeps small blocks, glibc cannot reuse PyTorch's aligned ones, and every batch stays.
        memory = np.empty((size := math.prod(shape) * dtype.itemsize) + _ALIGNMENT, np.uint8)
        aligned = torch.from_numpy(memory[-memory.ctypes.data % _ALIGNMENT :][:size])
        return (tensor := laid_out(aligned, shape, order, dtype)), tensor

    def stack(self, values: list[list[Rendered | Encoded]], share: Share) -> list[Stack]:
        """One stack for each view, with all of a video's clips and crops."""
        views = _count(values) // share.rows
        return [self._stack([each[view::views] for each in values], share, view) for view in range(views)]

    def _stack(self, values: Sequence[Sequence[Rendered | Encoded]], share: Share, view: int) -> Stack:
        recipe, shapes = self.recipe, {output.shape for each in values for output in each}
        if len(shapes) > 1 and (recipe.training or recipe.augment.crop_mode != "own"):
            raise SettingError(
                f"One batch has images of the sizes {sorted(shape[1:] for shape in shapes)[:3]}. "
                "End with a crop or an exact resize, or set eval_batch_size=1."
            )
        first = values[0][0]
        shape = (*map(max, zip(*shapes)), first.clip.shape[3] if isinstance(first, Rendered) else 3)
        erasures = {(row, at): o.erasures for row, each in enumerate(values) for at, o in enumerate(each) if o.erasures}
        clips = [[_padded(output, shape) for output in each] for each in values]
        stack = self.stack_clips(clips, erasures, share, view)
        encoded: dict[object, dict[int, Encoded]] = {}
        for row, (output, *_) in enumerate(values):
            if isinstance(output, Encoded):
                encoded.setdefault(output.shape, {})[row] = output
        return stack._replace(decodings=[self._decoding(files) for files in encoded.values()]) if encoded else stack

    def stack_clips(self, clips: Clips, erasures: dict[tuple[int, int], Any], share: Share, view: int = 0) -> Stack:
        frames, height, width, channels = clips[0][0].shape
        shape, room = (len(clips), len(clips[0]), frames, channels, height, width), share.room
        finish = replace(self.normalizing.for_channels(channels), mixes=share.mixes, erasures=erasures)
        orders = make_orders(finish, shape[1], (height, width)) if finish.needed and self._defers else None
        in_place = room and len(room.slots) == len(clips) and all(a[0] is b for a, b in zip(clips, room.slots))
        if room is not None and in_place and (self._defers or not finish.needed):
            return Stack(room.lease, share.keep, orders)
        if self.recipe.decode == "device" and len(clips[0]) == 1 and not any(any(clip.strides) for (clip,) in clips):
            return Stack(shape, share.keep, orders)
        dtype = torch.uint8 if (self._defers and not finish.floats) or finish.as_uint8 else torch.float32
        sent, out = self._memory(
            self._buffers[view], shape, _RENDERED if self._defers else self.axes.memory_order, dtype
        )
        if finish.needed and not self._defers:
            finish(clips, out)
        else:
            _write(clips, out.permute(_RENDERED).numpy())
        if room is not None:
            room.lease.cancel()
        return Stack(sent, share.keep, orders)

    def _decoding(self, files: dict[int, Encoded]) -> Decoding:
        parts = [np.frombuffer(each.data, np.uint8) for each in files.values()]
        size = 1 << sum(map(len, parts)).bit_length()  # rounded up, so that a buffer fits the next batch too
        sent, data = self._memory(self._files, (size,), (0,), torch.uint8)
        np.concatenate(parts, out=data.numpy()[: sum(map(len, parts))])
        return make_decoding(files, sent)

    def finish(self, stack: Stack) -> Tensor:
        """Raises MediaError if the device's decoder refuses one of the JPEGs."""
        device, order = self.recipe.device, self.axes.memory_order
        if isinstance(stack.pixels, Tensor):
            pixels = upload(stack.pixels, device)
        else:
            pixels = torch.zeros(stack.pixels, dtype=torch.uint8, device=device)
        for decoding in stack.decodings:
            rendered = device_rendering.run(decoding)
            pixels[:, 0, 0, :, : rendered.shape[2], : rendered.shape[3]][decoding.rows] = rendered
        if stack.orders is not None:
            pixels = carry_out(stack.orders, pixels, order)
        elif not pixels.permute(order).is_contiguous():
            pixels = torch.empty_permuted(pixels.shape, order, dtype=torch.uint8, device=device).copy_(pixels)
        return self.axes.rows(pixels[stack.keep])

    def finish_one(self, output: Rendered) -> Tensor:
        frames, height, width, channels = output.clip.shape
        finish = replace(self.normalizing.for_channels(channels), erasures={(0, 0): output.erasures})
        out = torch.empty(
            (1, 1, frames, channels, height, width), dtype=torch.uint8 if finish.as_uint8 else torch.float32
        )
        finish([[output.clip]], out)
        return out[0, 0] if self.axes.video else out[0, 0, 0]

    def collate(self, values: list[list[Any]], share: Share) -> Any:
        """Batch what the user's own code made."""
        count = _count(values) // share.rows
        views = [collate(view) for view in zip(*values)]
        if share.mixes:
            if not all(isinstance(view, Tensor) and view.is_floating_point() for view in views):
                raise SettingError("`mixup` needs the transform to give float tensors of one size, or Pillow images.")
            for view in views:
                mix_rows(view, share.mixes)
            views = [view[share.keep] for view in views]
        if self.axes.video and all(isinstance(view, Tensor) and view.ndim == 5 for view in views):
            views = [self.axes.rows(torch.stack(views[at::count], 1)).contiguous() for at in range(count)]
        elif self.axes.channels_last:
            views = tree_map_only(
                Tensor, lambda x: x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x, views
            )
        return views[0] if len(views) == 1 else views


def _count(values: Sequence[Sequence[Any]]) -> int:
    if len(counts := sorted(set(map(len, values)))) > 1:
        raise SettingError(f"The samples of one batch have {counts} views. Let the transform always return as many.")
    return counts[0]


def _padded(output: Rendered | Encoded, shape: tuple[int, ...]) -> np.ndarray:
    """A JPEG that the device will render is blank for now, and takes no memory."""
    if isinstance(output, Encoded):
        return np.broadcast_to(np.uint8(0), shape)
    if output.clip.shape == shape:
        return output.clip
    return np.pad(output.clip, [(0, wanted - side) for wanted, side in zip(shape, output.clip.shape)])


def _write(clips: Clips, target: np.ndarray) -> None:
    if isinstance(clips, np.ndarray):
        target[:] = clips
        return
    for views, places in zip(clips, target):
        for clip, frames in zip(views, places):
            if frames.flags.c_contiguous:
                frames[:] = clip
                continue
            for frame, planes in zip(clip, frames.transpose(0, 3, 1, 2)):
                cv2.split(frame, list(planes))
