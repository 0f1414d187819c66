"""Iterable datasets, which have no table to plan from."""

import itertools
import math
from collections.abc import Iterator, Sized
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from datamodules.errors import DataError, SettingError
from datamodules.samplers.base import Sampler, ShuffleSampler
from datamodules.samplers.epochs import SubsetSampler
from datamodules.samplers.feeds import ResumableFeed, Work, sliced
from datamodules.samplers.nesting import samplers_in
from datamodules.samplers.placement import FullBatchSampler
from datamodules.samplers.plan import Place, Shape, Step
from datamodules.samples.epochs import listeners, tell
from datamodules.seeds import derive, kept_globals, seed_globals
from datamodules.world import World


@dataclass
class StreamFeed(ResumableFeed):
    """An iterable dataset, read in the main process, whose items go to the workers to be decoded and augmented.

    Every rank reads the whole stream and keeps its slice, unless the dataset shards itself (`sharded`).

    Attributes:
        counted: The number of its items, as far as it is known by other means than `len`. It may be off.
        limit: Stop after this many items over all ranks.
    """

    dataset: Any
    batch_size: int
    shape: Shape
    seed: int
    world: World
    drop_last: bool = False
    pairs: bool = False
    full: bool = False
    sharded: bool = False
    counted: int | None = None
    limit: int | None = None

    def __post_init__(self) -> None:
        self.uneven = self.sharded and self.world.devices > 1
        self.batch_sizes = [self.batch_size]
        self._read = self.batch_size // self.world.devices if self.uneven else self.batch_size
        self.own_size = math.ceil(self.batch_size / self.world.devices)
        stated = len(self.dataset) if isinstance(self.dataset, Sized) else self.counted
        self.samples = None if self.uneven else self.limit or stated
        if self.samples is not None and stated is not None and stated < self.samples:
            raise self._too_few(stated)
        rounding = math.floor if self.drop_last else math.ceil
        self.length = None if self.samples is None else rounding(self.samples / self.batch_size)
        if self.length == 0:
            raise SettingError(
                f"A batch of {self.batch_size} is larger than the stream's {self.samples} items. Lower `batch_size`."
            )
        self._anchor = Place(-1, [0], [0], [0])
        self._spare: list[Any] = []

    def _too_few(self, count: int) -> SettingError:
        return SettingError(f"count={self.limit} is more than the stream's {count} items. Lower it.")

    def place(self, epoch: int, step: int) -> Place:
        first, position = (self._anchor.steps[0], self._anchor.positions[0]) if epoch == self._anchor.epoch else (0, 0)
        return Place(epoch, [step], [self.length or 0], [position + (step - first) * self.batch_size])

    def convert(self, place: Place) -> Place:
        step = math.ceil(place.positions[0] / self.batch_size)
        if self.length is not None:
            rounding = math.floor if self.drop_last else math.ceil
            step = self.length - rounding(((self.samples or 0) - place.positions[0]) / self.batch_size)
        return replace(place, steps=[step], lengths=[self.length or 0])

    def resume(self, place: Place) -> None:
        self._anchor = place

    def _batches(self, epoch: int, skip: int) -> Iterator[list[Any]]:
        """The dataset's own randomness is seeded alike on every rank, or their slices would overlap."""
        for listener in listeners([self.dataset]):
            tell(listener, epoch)

        def items() -> Iterator[Any]:
            yield from itertools.islice(self.dataset, self.limit and self.limit * self._read // self.batch_size)

        source, count = items(), 0
        while True:
            with kept_globals():
                seed_globals(derive(self.seed, "stream", epoch, count))
                batch = list(itertools.islice(source, min(self._read, skip - count) if count < skip else self._read))
            count += len(batch)
            if count == 0:
                raise DataError(
                    f"{type(self.dataset).__name__} gave no items. Pass an object that can be iterated again."
                )
            exact = self.limit or isinstance(self.dataset, Sized)
            if exact and self.samples is not None and (count > self.samples or (not batch and count < self.samples)):
                if self.limit:
                    raise self._too_few(count)
                raise DataError(
                    f"{type(self.dataset).__name__} says it has {self.samples} items but gave {count}. "
                    "Correct or remove its __len__."
                )
            if not batch:
                return
            if count > skip:
                yield batch

    def works(self, epoch: int, step: int) -> Iterator[Work]:
        position = self.place(epoch, step).positions[0] * self._read // self.batch_size
        world, seed = self.world, derive(self.seed, epoch)
        if self.uneven:
            world, seed = World(), derive(seed, world.rank)
        for items in self._batches(epoch, position):
            if self.drop_last and len(items) < self._read:
                return
            self._spare = items[:1]
            whole = Step(np.arange(position, position + len(items)), position, self.shape)
            work = sliced(whole, epoch, seed, world, pairs=self.pairs)
            size = self.batch_size // self.world.devices if self.full else 1
            yield replace(work, items=[items[row - position] for row in work.rows] or self._spare, size=size)
            position += len(items)

    def padding(self) -> Work:
        return Work([], [], self.shape, items=self._spare, size=self._read if self.full else 1)


def stream_choices(sampler: Sampler) -> tuple[bool, int | None]:
    """All that a sampler can decide for a stream: whether to drop the last batch, and after how many items to stop."""
    drop_last, counts = True, []
    for each in samplers_in(sampler):
        if type(each) is ShuffleSampler:
            drop_last = each.drop_last
        elif type(each) is SubsetSampler and each.count:
            counts.append(each.count)
        elif type(each) is not FullBatchSampler:
            raise SettingError(
                f"{each!r} cannot reorder a stream. Use ShuffleSampler(drop_last=...), SubsetSampler(count=...) or "
                "FullBatchSampler."
            )
    return drop_last, min(counts, default=None)
