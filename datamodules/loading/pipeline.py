"""A split as it stood when a pass began: all that turns a piece of work into a batch."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from datamodules.augment.recipe import Recipe
from datamodules.batch import Batch, Original, Unread, upload
from datamodules.decoding.media import Box
from datamodules.errors import MediaError, warn
from datamodules.fields.base import Sample, Share
from datamodules.fields.labels import Label
from datamodules.fields.seeding import seeded
from datamodules.loading import block
from datamodules.loading.device import one_ahead
from datamodules.loading.reading import PADDING, Reader
from datamodules.samplers.feeds import Work
from datamodules.samplers.plan import Shape
from datamodules.samples.arrays import images_of
from datamodules.samples.epochs import Epochs
from datamodules.seeds import derive, kept_globals, seed_globals
from datamodules.settings import Size
from datamodules.workers.pool import PoolOptions, attempt

EXTRA = "extras."
"""Starts the name of a user's column, which may be called `source` or `labels` too."""
_TINY = 64
_OWN_PLACES = {each.name for each in fields(Batch)} - {"unread", "originals", "padded", "soft"}


@dataclass
class Parcel:
    """What a worker sends back.

    Attributes:
        values: What each field has joined.
        notices: Warnings. Of those with the same first line, only one is shown.
        facts: The batch's indices, padding and mixing weights.
        block: For a device, the arrays of both, which `values` then points into.
        collated: What a collate function made, to be yielded in place of a Batch.
        seed: For what the user's code draws for the batch as a whole.
    """

    work: Work
    values: dict[str, Any] = field(default_factory=dict)
    facts: dict[str, np.ndarray] = field(default_factory=dict)
    block: Any = None
    collated: Any = None
    seed: int = 0
    padded: bool = False
    unread: Unread | None = None
    originals: list[Original | None] | None = None
    failures: dict[str, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)

    def pin_memory(self) -> "Parcel":
        parts = self.values, None if self.block is None else torch.from_numpy(self.block), self.collated
        values, pinned, collated = tree_map(lambda x: x.pin_memory() if hasattr(x, "pin_memory") else x, parts)
        return replace(self, values=values, block=pinned, collated=collated)


@dataclass(frozen=True, eq=False)
class Pipeline(Reader):
    """Calling it is all that a worker does. `key` differs whenever a batch could, so running workers can be kept."""

    recipe: Recipe
    pool: PoolOptions
    key: object
    epochs: Epochs

    def changed(self, **changes: Any) -> "Pipeline":
        recipe = replace(self.recipe, **changes)
        return replace(self, recipe=recipe, fields={name: each.bound(recipe) for name, each in self.fields.items()})

    def __call__(self, work: Work) -> Parcel:
        # The items come back only where the work may have to be done again.
        parcel = Parcel(work if self.recipe.decode == "device" else replace(work, items=None, seeds=[]))
        parcel.seed = work.seed or next(iter(work.seeds), 0)  # evaluation's steps have none of their own
        self.epochs.tell(work.epoch)
        if self._images is not None and len(work.rows) >= work.size:
            self._gather(work, parcel)
        else:
            self._assemble(work, parcel)
        parcel.notices += self.image.notices.values()
        if self.cache is not None and self.cache.notice:
            parcel.notices.append(
                f"The cache in {self.cache.folder} {self.cache.notice}. The rest is read from the source."
            )
        if self.recipe.device.type != "cpu":
            parcel.values, parcel.block = block.pack(parcel.values | parcel.facts)
        return parcel

    @functools.cached_property
    def _images(self) -> tuple[np.ndarray, np.ndarray] | None:
        """If every field can do without single samples: the array that holds the images, and each row's place in it."""
        usable = self.recipe.collate is None and all(each.can_gather(self.table) for each in self.fields.values())
        return images_of(self.table) if usable and not self.epochs else None

    def only_copies(self, shape: Shape) -> bool:
        """Whether batches are so little work that fetching them from a worker would take longer."""
        if self.recipe.training or not self.recipe.is_ours or self._images is None:
            return False
        size = self._images[0].shape[1:3]
        return self.recipe.augment.evaluation_view(Box(0, 0, *size), shape.size).size == size and max(size) <= _TINY

    def _gather(self, work: Work, parcel: Parcel) -> None:
        assert self._images is not None
        (images, places), rows = self._images, np.array(work.rows)
        with kept_globals() if self.recipe.training or not self.recipe.is_ours else contextlib.nullcontext():
            join, size = self.image.render_array(images[places[rows]], self.table, work)
        share = self._share(work, parcel, rows, size, slice(*work.keep), 1)
        for name, each in self.fields.items():
            with seeded(each, parcel.seed, "join", name):
                parcel.values[name] = join(share) if each is self.image else each.gather(self.table, rows, share)

    def _assemble(self, work: Work, parcel: Parcel) -> None:
        room, left_out, keep = self.image.make_room(work), list[Sample](), slice(*work.keep)
        samples = self.read(work, parcel.failures, room.slots if room else None, left_out)
        parcel.unread = self.unread(left_out) if left_out else None
        if not samples and self.recipe.pad_label is None:
            parcel.notices.append(
                "A device had no sample for a step, so it got one padding row (valid=False, and no label). "
                "Metrics leave it out; for sums of your own, take only the rows where `batch.valid` is true."
            )
        if len(samples) < work.size:
            samples, keep, parcel.padded = samples + self._padding(samples, work, parcel.seed), slice(None), True
        outputs = [next(iter(sample.values.values())) for sample in samples]
        indices = np.array([sample.row for sample in samples])
        share = self._share(work, parcel, indices, samples[0].image_size, keep, samples[0].rows)._replace(room=room)
        for name, each in self.fields.items():
            with seeded(each, parcel.seed, "join", name):
                parcel.values[name] = each.join([sample.values[name] for sample in samples], share)
        if any(sample.original for sample in samples):
            parcel.originals = [sample.original for sample in samples]
        if self.recipe.collate is not None:
            items = self._items(self.batch(parcel), outputs[keep])
            with kept_globals():
                seed_globals(derive(parcel.seed, "collate", work.first))
                parcel.collated = self.recipe.collate(items)

    def _share(
        self, work: Work, parcel: Parcel, indices: np.ndarray, size: Callable[[], Size], keep: slice, repeats: int
    ) -> Share:
        """Draw the mixes, and note the batch's facts."""
        mixes, facts = [], {"indices": indices, "valid": indices != PADDING}
        if self.recipe.mixup is not None:
            mixes = self.recipe.mixup.draw(work.seed, work.epoch, work.first, len(indices), size())
            facts["mix_weights"] = np.array([mix.weight for mix in mixes], np.float32)
        parcel.facts = {name: values[keep].repeat(repeats) for name, values in facts.items()}
        return Share(mixes, keep, repeats, seeds=work.seeds or [parcel.seed])

    def _padding(self, samples: list[Sample], work: Work, seed: int) -> list[Sample]:
        like, values = samples[0] if samples else self.filler(work), {}
        for name, each in self.fields.items():
            with seeded(each, seed, "pad", name):
                values[name] = list(map(each.pad, like.values[name]))
        return [replace(like, row=PADDING, values=values, original=None)] * (work.size - len(samples))

    def _items(self, batch: Batch, outputs: list[list[Any]]) -> list[tuple[Any, Any]]:
        """What a user's collate function takes."""
        inputs = batch.inputs
        if not isinstance(inputs, Tensor) and not self.image.made(outputs[0][0]):
            inputs = [each[0] if len(each) == 1 else each for each in outputs]
        elif isinstance(inputs, list):
            inputs = [list(views) for views in zip(*inputs)]
        return [(x, y.item() if getattr(y, "ndim", None) == 0 else y) for x, y in zip(inputs, batch.targets)]

    def batch(self, parcel: Parcel) -> Batch:
        """Finish a parcel. It gives up its pixels, so that only the batch keeps their memory."""
        values: dict[str, Any] = parcel.facts | parcel.values
        parcel.values = {}
        if parcel.block is None:
            uploaded, values = None, block.as_tensors(values)
        else:
            uploaded = upload(torch.as_tensor(parcel.block), self.recipe.device)
            values = block.unpack(values, uploaded)
        for name, each in self.fields.items():
            with seeded(each, parcel.seed, "finish", name):
                values[name] = each.finish(values[name])
        values = values if uploaded is None else block.apart_from(values, uploaded)
        extras = {name.removeprefix(EXTRA): values.pop(name) for name in list(values) if name not in _OWN_PLACES}
        values |= {"unread": parcel.unread, "originals": parcel.originals, "padded": parcel.padded}
        values["soft"] = isinstance(self.fields["targets"], Label)
        batch = Batch(**{"labels": values["targets"]} | values, source=parcel.work.source, extras=extras)
        return batch if self.recipe.device.type == "cpu" else batch.to(self.recipe.device, non_blocking=True)

    def load(self, work: Work) -> Batch:
        """One batch, made here and on the CPU, apart from any loader and its position."""
        pipeline = self.changed(
            collate=None, device=torch.device("cpu"), decode=self.recipe.decode.replace("device", "cpu")
        )
        parcel = pipeline(work)
        for notice in pipeline.image.notices.values():
            warn(notice)
        return pipeline.batch(parcel)

    def deliver(self, results: Iterator[Any]) -> Iterator[tuple[Any, Any]]:
        """Each parcel, or the error in its place, with what the loader should yield for it."""
        return one_ahead(results, self._unpack, self.recipe.device)

    def _unpack(self, parcel: Any) -> tuple[Any, Any]:
        if not isinstance(parcel, Parcel) or self.recipe.collate is not None:
            return parcel, getattr(parcel, "collated", None)
        try:
            return parcel, self.batch(parcel)
        except MediaError as error:
            on_cpu = self.changed(decode="cpu")
            if isinstance(again := attempt(on_cpu, parcel.work), Parcel):
                again.notices.append(
                    f"The device's decoder refused a JPEG ({error}). Such batches are made on the CPU."
                )
            return on_cpu._unpack(again)
