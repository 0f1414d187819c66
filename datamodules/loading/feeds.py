"""A feed tells one rank's workers what to load at each step."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from datamodules.errors import DataError, SettingError
from datamodules.loading.world import World
from datamodules.samplers.base import Sampler
from datamodules.samplers.plan import Job, Place, Shape, Step
from datamodules.samplers.sharding import evaluation_slice, evaluation_steps, training_slice
from datamodules.seeds import derive, kept_globals, seed_globals


@dataclass
class Work:
    """One rank's part of one step.

    Attributes:
        rows: The samples to load, each with its seed in `seeds`.
        first: The position of the first of them in the global batch, which has the seed `seed`.
        keep: The rows that are this rank's. Others are here only as Mixup partners.
        size: Pad the batch to this many rows.
        items: For a stream, the samples themselves, or one to shape the padding if there are no rows.
    """

    rows: list[int]
    seeds: list[int]
    shape: Shape
    epoch: int = 0
    seed: int = 0
    first: int = 0
    keep: tuple[int, int | None] = (0, None)
    size: int = 1
    source: str | None = None
    items: list[Any] | None = None


class Feed(ABC):
    length: int | None
    uneven = False
    """Whether ranks may run out at different steps."""
    substitutes: np.ndarray | None = None

    @abstractmethod
    def works(self, epoch: int, step: int) -> Iterator[Work]: ...

    def padding(self) -> Work:
        raise NotImplementedError


class ResumableFeed(Feed):
    batch_sizes: list[int]

    @abstractmethod
    def place(self, epoch: int, step: int) -> Place: ...

    @abstractmethod
    def convert(self, place: Place) -> Place: ...

    @abstractmethod
    def resume(self, place: Place) -> None: ...


def _sliced(step: Step, epoch: int, seed: int, world: World, *, pairs: bool) -> Work:
    own = training_slice(step, world.rank, world.devices)
    start, stop = own.start, own.stop
    if pairs and stop > start:  # a partner on another rank is loaded here too, so pixels never depend on the cut
        start, stop = start // 2 * 2, min(stop + stop % 2, len(step.indices))
    key = derive(seed, step.source or "")
    seeds = [derive(key, step.position + row) for row in range(start, stop)]
    keep = (own.start - start, own.stop - start) if stop > start else (0, None)
    rows = step.indices[start:stop].tolist()
    return Work(rows, seeds, step.shape, epoch, derive(key, "step", step.position), start, keep, source=step.source)


class TrainingFeed(ResumableFeed):
    def __init__(
        self,
        sampler: Sampler,
        job: Job,
        world: World,
        *,
        pairs: bool = False,
        negatives: Callable[[int], np.ndarray | None] = lambda epoch: None,
    ) -> None:
        self._seed, self._world, self._pairs, self._negatives = job.seed, world, pairs, negatives
        self._mined: np.ndarray | None = None
        self.plan = sampler._plan(replace(job, negatives=lambda: self._mined))
        self.length, self.substitutes, self.batch_sizes = len(self.plan), self.plan.rows, self.plan.batch_sizes

    def works(self, epoch: int, step: int) -> Iterator[Work]:
        self._mined = self._negatives(epoch)
        for index in range(step, len(self.plan)):
            yield _sliced(self.plan.step(epoch, index), epoch, self._seed, self._world, pairs=self._pairs)

    def place(self, epoch: int, step: int) -> Place:
        return self.plan.place(epoch, step)

    def convert(self, place: Place) -> Place:
        return self.plan.convert(place)

    def resume(self, place: Place) -> None:
        self.plan.resume(place)


class EvaluationFeed(Feed):
    def __init__(self, rows: range, batch_size: int, shape: Shape, seed: int, world: World, *, full: bool) -> None:
        """`batch_size` is per device. With `full`, every batch is padded to it."""
        self._rows, self._shape, self._seed, self._world = rows, shape, seed, world
        self._global, self._size = batch_size * world.devices, batch_size if full else 1
        self.length = evaluation_steps(len(rows), self._global)

    def works(self, epoch: int, step: int) -> Iterator[Work]:
        for index in range(step, self.length or 0):
            part = evaluation_slice(len(self._rows), self._global, index, self._world.rank, self._world.devices)
            rows = list(self._rows[part.start : part.stop])
            yield Work(rows, [derive(self._seed, "evaluation", row) for row in rows], self._shape, size=self._size)


@dataclass
class StreamFeed(ResumableFeed):
    """An iterable dataset, read in the main process, whose items go to the workers to be decoded and augmented.

    Every rank reads the whole stream and keeps its slice, unless the dataset shards itself (`sharded`).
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

    def __post_init__(self) -> None:
        self.uneven = self.sharded and self.world.devices > 1
        self.batch_sizes = [self.batch_size]
        self._read = self.batch_size // self.world.devices if self.uneven else self.batch_size
        self._stated = len(self.dataset) if isinstance(self.dataset, Sized) and not self.uneven else None
        rounding = math.floor if self.drop_last else math.ceil
        self.length = None if self._stated is None else rounding(self._stated / self.batch_size)
        if self.length == 0:
            raise SettingError(
                f"A batch of {self.batch_size} is larger than the stream's {self._stated} items. Lower `batch_size`."
            )
        self._anchor = Place(-1, [0], [0], [0])
        self._spare: list[Any] = []

    def place(self, epoch: int, step: int) -> Place:
        first, position = (self._anchor.steps[0], self._anchor.positions[0]) if epoch == self._anchor.epoch else (0, 0)
        return Place(epoch, [step], [self.length or 0], [position + (step - first) * self.batch_size])

    def convert(self, place: Place) -> Place:
        step = math.ceil(place.positions[0] / self.batch_size)
        if self.length is not None:
            rounding = math.floor if self.drop_last else math.ceil
            step = self.length - rounding(((self._stated or 0) - place.positions[0]) / self.batch_size)
        return replace(place, steps=[step], lengths=[self.length or 0])

    def resume(self, place: Place) -> None:
        self._anchor = place

    def _batches(self, epoch: int, skip: int) -> Iterator[list[Any]]:
        """The dataset's own randomness is seeded alike on every rank, or their slices would overlap."""
        if callable(getattr(self.dataset, "set_epoch", None)):
            self.dataset.set_epoch(epoch)

        def items() -> Iterator[Any]:
            yield from self.dataset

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
            if self._stated is not None and (count > self._stated or (not batch and count < self._stated)):
                raise DataError(
                    f"{type(self.dataset).__name__} says it has {self._stated} items but gave {count}. "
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
            work = _sliced(whole, epoch, seed, world, pairs=self.pairs)
            size = self.batch_size // self.world.devices if self.full else 1
            yield replace(work, items=[items[row - position] for row in work.rows] or self._spare, size=size)
            position += len(items)

    def padding(self) -> Work:
        return Work([], [], self.shape, items=self._spare, size=self._read if self.full else 1)
