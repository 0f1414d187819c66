"""A feed tells one rank's workers what to load at each step."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from datamodules.samplers.base import Sampler
from datamodules.samplers.plan import Job, Place, Shape, Step
from datamodules.samplers.sharding import evaluation_run, evaluation_slice, evaluation_steps, training_slice
from datamodules.samples.tiles import REGION, first_rows
from datamodules.seeds import derive, derive_each
from datamodules.world import World


@dataclass
class Work:
    """One rank's part of one step.

    Attributes:
        rows: The samples to load, each with its seed in `seeds`.
        first: The position of the first of them in the global batch, which has the seed `seed`.
        keep: The rows that are this rank's. Others are here only as Mixup partners.
        size: Pad the batch to this many rows.
        items: For a stream, the samples themselves, or one to shape the padding if there are no rows.
        partners: For each row, the further rows that a mosaic would be made with.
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
    partners: Sequence[Sequence[int]] = ()


class Feed(ABC):
    length: int | None
    samples: int | None
    """How many all ranks draw from. An image's tiles count as one."""
    own_size: int
    """The rows of this rank's usual batch."""
    drop_last = False
    uneven = False
    """Whether ranks may run out at different steps."""
    substitutes: np.ndarray | None = None
    most_open = 0
    """In training, the most shards that this node reads at a time."""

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


def sliced(step: Step, epoch: int, seed: int, world: World, *, pairs: bool) -> Work:
    own = training_slice(step, world.rank, world.devices)
    start, stop = own.start, own.stop
    if pairs and stop > start:  # a partner on another rank is loaded here too, so pixels never depend on the cut
        start, stop = start // 2 * 2, min(stop + stop % 2, len(step.indices))
    key = derive(seed, step.source or "")
    seeds = derive_each(key, numbers=range(step.position + start, step.position + stop))
    keep = (own.start - start, own.stop - start) if stop > start else (0, None)
    rows = step.indices[start:stop].tolist()
    return Work(rows, seeds, step.shape, epoch, derive(key, "step", step.position), start, keep, source=step.source)


def _partners(step: Step, work: Work, count: int) -> list[list[int]]:
    assert step.stream is not None
    found = []
    for at, seed in enumerate(work.seeds, work.first):
        draws, node = derive_each(seed, "partner", numbers=range(count)), at * step.nodes // len(step.indices)
        found.append([step.stream.partner(step.position + at, node, draw) for draw in draws])
    return found


class TrainingFeed(ResumableFeed):
    def __init__(
        self,
        sampler: Sampler,
        job: Job,
        world: World,
        *,
        pairs: bool = False,
        partners: int = 0,
        negatives: Callable[[int], np.ndarray | None] = lambda epoch: None,
    ) -> None:
        self._seed, self._ranks, self._pairs, self._negatives = job.seed, world, pairs, negatives
        self._partners = partners
        self._mined: np.ndarray | None = None
        self.plan = sampler.make_plan(replace(job, negatives=lambda: self._mined))
        self.length, self.substitutes, self.batch_sizes = len(self.plan), self.plan.rows, self.plan.batch_sizes
        self.samples = len(first_rows(job.table) if job.table is not None and REGION in job.table.columns else job.rows)
        self.drop_last, self.most_open = self.plan.drop_last, self.plan.most_open
        self.own_size = math.ceil(job.batch_size / (1 if self.plan.replicated else world.devices))

    def works(self, epoch: int, step: int) -> Iterator[Work]:
        mined = self._negatives(epoch)
        for index in range(step, len(self.plan)):
            self._mined = mined  # at every step, as another pass may be reading this plan too
            work = sliced(planned := self.plan.step(epoch, index), epoch, self._seed, self._ranks, pairs=self._pairs)
            yield replace(work, partners=_partners(planned, work, self._partners)) if self._partners else work

    def place(self, epoch: int, step: int) -> Place:
        return self.plan.place(epoch, step)

    def convert(self, place: Place) -> Place:
        return self.plan.convert(place)

    def resume(self, place: Place) -> None:
        self.plan.resume(place)


class EvaluationFeed(Feed):
    _cut = staticmethod(evaluation_slice)

    def __init__(self, rows: range, batch_size: int, shape: Shape, seed: int, world: World, *, full: bool) -> None:
        """`batch_size` is per device. With `full`, every batch is padded to it."""
        self._rows, self._shape, self._seed, self._ranks = rows, shape, seed, world
        self._global, self._size = batch_size * world.devices, batch_size if full else 1
        self.length, self.samples, self.own_size = evaluation_steps(len(rows), self._global), len(rows), batch_size

    def works(self, epoch: int, step: int) -> Iterator[Work]:
        for index in range(step, self.length or 0):
            part = self._cut(len(self._rows), self._global, index, self._ranks.rank, self._ranks.devices)
            rows = list(self._rows[part.start : part.stop])
            yield Work(rows, derive_each(self._seed, "evaluation", numbers=rows), self._shape, size=self._size)


class ShardEvaluationFeed(EvaluationFeed):
    """Each rank goes through rows of its own, so that it reads few shards and those whole."""

    _cut = staticmethod(evaluation_run)
