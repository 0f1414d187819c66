"""Turns one piece of work into a parcel. This is what a worker runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import get_worker_info

from datamodules.batch import NO_LABEL, Batch
from datamodules.errors import SettingError
from datamodules.loading.buffers import Buffers
from datamodules.loading.collate import collate
from datamodules.loading.feeds import Work
from datamodules.loading.parcel import Layout, Parcel, Stack, to_batch
from datamodules.loading.reading import Reader
from datamodules.seeds import derive, kept_globals, seed_globals
from datamodules.transforms.masks import Masking
from datamodules.transforms.mixup import Mix, Mixup, mix_rows
from datamodules.transforms.recipe import Sample

PADDING = -1


@dataclass
class Builder:
    """
    Attributes:
        pad_label: The label of padding that the user asked for, if they did.
        finishes: Whether to normalise, erase and mix here. If not, the training device does.
        defers: Whether to leave JPEGs for the training device to decode.
    """

    reader: Reader
    layout: Layout
    mixup: Mixup | None = None
    masking: Masking | None = None
    collate: Callable[[list[tuple[Any, Any]]], Any] | None = None
    pad_label: int | None = None
    finishes: bool = True
    defers: bool = False
    _buffers: Buffers = field(default_factory=Buffers)

    @property
    def num_classes(self) -> int:
        return len(self.reader.opener.samples.names)

    def __call__(self, work: Work) -> Parcel:
        parcel = Parcel(replace(work, items=None))
        loaded = self.reader.read(work, parcel.failures, defer=self.defers)
        if not loaded:
            parcel.work.keep = 0, None
            if self.pad_label is None:
                parcel.notices.append(
                    f"A device had no sample for a step, so it got one padding row (valid=False, label {NO_LABEL}). "
                    "The metrics in datamodules.metrics ignore it; give others only the rows where `batch.valid` is "
                    "true."
                )
        if len(loaded) < work.size:
            loaded += [(PADDING, loaded[0][1] if loaded else self.reader.filler(work))] * (work.size - len(loaded))
            parcel.work.keep = 0, None
        rows, samples = np.array([row for row, _ in loaded]), [sample for _, sample in loaded]
        mixes = self._mixes(work, samples)
        parcel.fields = self._fields(work, rows, samples, mixes)
        parcel.views = max(len(samples[0].outputs), 1) if self.layout.video else 1
        if samples[0].ready:
            parcel.inputs = self._join_ready(samples, mixes, slice(*parcel.work.keep))
        else:
            views = range(max(len(samples[0].outputs), 1))
            parcel.stacks = [
                self._stack(samples, part, mixes) for part in ([views] if self.layout.video else [[v] for v in views])
            ]
        if self.collate is not None:
            self._run_collate(parcel, samples, self.collate)
        cache = self.reader.opener.cache
        if cache is not None and cache.notice:
            parcel.notices.append(f"The cache in {cache.folder} {cache.notice}. The rest is read from the source.")
        return parcel

    def batch(self, parcel: Parcel) -> Batch:
        return to_batch(parcel, self.layout, self.mixup, self.num_classes)

    def _mixes(self, work: Work, samples: list[Sample]) -> list[Mix]:
        if self.mixup is None:
            return []
        size = work.shape.size if samples[0].deferred else _size_of(samples[0])
        return self.mixup._draw(work.seed, work.epoch, work.first, len(samples), size)

    def _fields(self, work: Work, rows: np.ndarray, samples: list[Sample], mixes: list[Mix]) -> dict[str, np.ndarray]:
        valid, table = rows != PADDING, self.reader.opener.samples
        labels = [self.reader.encode(sample.label) for sample in samples]
        if table.labels.ndim == 2 or any(isinstance(label, list) for label in labels):
            encoded = np.zeros((len(rows), self.num_classes), np.float32)
            for row, label in zip(encoded, labels):
                row[[each for each in np.ravel(label).tolist() if each >= 0]] = 1
        else:
            encoded = np.array([label if label >= 0 else NO_LABEL for label in labels], np.int64)
        encoded[~valid] = NO_LABEL if self.pad_label is None else self.pad_label
        fields = {"labels": encoded, "indices": rows, "valid": valid}
        if mixes:
            fields["mix_weights"] = np.array([mix.weight for mix in mixes], np.float32)
        if "camera" in table.columns:
            fields["cameras"] = np.where(valid, table.columns["camera"][rows], -1)
        if self.masking is not None:
            size = work.shape.size if samples[0].deferred else _size_of(samples[0])
            seeds = (work.seeds + [0] * len(rows))[: len(rows)]
            fields["masks"] = np.stack([self.masking._draw(size, derive(seed, "mask")) for seed in seeds])
        return fields

    def _stack(self, samples: list[Sample], views: Sequence[int], mixes: list[Mix]) -> Stack:
        shapes = {s.outputs[view].shape[:3] for s in samples if s.outputs for view in views}
        stack = Stack(None, None)
        for row, sample in enumerate(samples):
            if sample.deferred is not None:
                jpeg, (view,) = sample.deferred
                stack.deferred.append((row, jpeg.data, view))
                shapes.add((1, *view.output_size))
        if len(shapes) > 1:
            raise SettingError(
                f"One batch has images of the sizes {sorted(shape[1:] for shape in shapes)[:3]}. "
                "End with a crop or an exact resize, or set eval_batch_size=1."
            )
        frames, height, width = shapes.pop()
        shape, order = (len(samples), len(views), frames, 3, height, width), self.layout.memory_order
        finish = self.reader.recipe.finish()
        finish.mixes = mixes
        finish.erasures = {
            (row, at): sample.erasures[view]
            for row, sample in enumerate(samples)
            for at, view in enumerate(views)
            if sample.erasures and sample.erasures[view]
        }
        here = self.finishes and finish.needed
        dtype = torch.float32 if here and not finish.as_uint8 else torch.uint8
        if get_worker_info() is not None and self.collate is None:
            stack.pixels = self._buffers.lease(shape, order, dtype)
            out = stack.pixels.tensor
        else:
            stack.pixels = out = torch.empty_permuted(shape, order, dtype=dtype)
        pixels = self._buffers.scratch(shape, order) if here else out
        self._fill(pixels.numpy(), samples, views)
        if here:
            finish(pixels, out)
        elif finish.needed:
            stack.finish = finish
        return stack

    def _fill(self, target: np.ndarray, samples: list[Sample], views: Sequence[int]) -> None:
        for slots, sample in zip(target, samples):
            for slot, view in zip(slots, views if sample.outputs else ()):
                for planes, frame in zip(slot, sample.outputs[view]):
                    if self.layout.channels_last:
                        planes.transpose(1, 2, 0)[...] = frame
                    else:
                        cv2.split(frame, list(planes))

    def _join_ready(self, samples: list[Sample], mixes: list[Mix], keep: slice) -> Any:
        """Batch what the user's own code made."""
        views = [collate([sample.outputs[view] for sample in samples]) for view in range(len(samples[0].outputs))]
        for view in views if mixes else ():
            if not isinstance(view, Tensor) or not view.is_floating_point():
                raise SettingError("`mixup` needs the transform to give float tensors of one size, or Pillow images.")
            mix_rows(view, mixes)
        if keep.stop is not None and keep.stop - keep.start < len(samples):
            views = [view[keep] for view in views]
        if self.layout.video and all(isinstance(view, Tensor) and view.ndim == 5 for view in views):
            return self.layout.rows(torch.stack(views, 1)).contiguous()
        if self.layout.channels_last:
            views = tree_map_only(
                Tensor, lambda x: x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x, views
            )
        return views[0] if len(views) == 1 else views

    def _run_collate(self, parcel: Parcel, samples: list[Sample], function: Callable[..., Any]) -> None:
        batch = self.batch(parcel)
        inputs = batch.inputs
        if samples[0].ready and not isinstance(inputs, Tensor):
            inputs = [s.outputs[0] if len(s.outputs) == 1 else s.outputs for s in samples[slice(*parcel.work.keep)]]
        elif isinstance(inputs, list):
            inputs = [list(views) for views in zip(*inputs)]
        with kept_globals():
            seed_globals(derive(parcel.work.seed, "collate", parcel.work.first))
            parcel.value = function([(x, y.item() if y.ndim == 0 else y) for x, y in zip(inputs, batch.targets)])
        parcel.stacks, parcel.inputs = [], None


def _size_of(sample: Sample) -> tuple[int, int]:
    output = sample.outputs[0]
    if sample.ready and getattr(output, "ndim", 0) < 2:
        raise SettingError(f"`mixup` and `masking` need images, but the transform gave {type(output).__name__}.")
    return tuple(output.shape[-2:] if sample.ready else output.shape[1:3])
