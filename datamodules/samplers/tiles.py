"""How training thins out empty tiles, and how evaluation keeps an image's tiles together."""

import functools
import heapq
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from datamodules.errors import DataError, SettingError
from datamodules.samplers.base import Wrapper
from datamodules.samplers.chain import ChainSampler
from datamodules.samplers.feeds import Feed, Work
from datamodules.samplers.plan import Job, Plan, Schedule, Shape
from datamodules.samples.tiles import EMPTY
from datamodules.seeds import derive_each, generator
from datamodules.settings import settings
from datamodules.world import World


@settings
class FewerEmptyTiles(Wrapper):
    """Any sampler plans as if the data had only this share of its empty tiles. Each pass draws them anew."""

    empty: float = 1.0

    def make_plan(self, job: Job) -> Plan:
        if not isinstance(self.sampler, ChainSampler):
            return super().make_plan(job)
        own = dict.fromkeys(job.sources) | dict(self.sampler.samplers or {})
        return replace(self.sampler, samplers={name: replace(self, sampler=own[name]) for name in own}).make_plan(job)

    def make_schedule(self, job: Job) -> Schedule:
        assert job.table is not None
        if getattr(self.sampler, "sample_weights", None) is not None:
            raise SettingError(
                f"`sample_weights` and Tiles(empty={self.empty}) each say how often a tile comes. Give one."
            )
        is_empty = job.table.columns[EMPTY][job.rows]
        empty = job.rows[is_empty]
        places = empty[np.linspace(0, len(empty), round(self.empty * len(empty)), endpoint=False).astype(int)]
        if not len(rows := np.union1d(job.rows[~is_empty], places)):
            raise DataError(
                f"All {len(empty):,} training tiles are empty, so empty={self.empty} leaves none. Raise it."
            )
        schedule = super().make_schedule(replace(job, rows=rows))

        @functools.lru_cache(maxsize=2)
        def drawn(number: int) -> np.ndarray:
            return np.sort(generator(job.seed, "empty tiles", number).choice(empty, len(places), replace=False))

        def take(start: int, stop: int) -> np.ndarray:
            taken = schedule.stream.take(start, stop).copy()
            passes, is_place = np.arange(start, stop) // schedule.stream.length, job.table.columns[EMPTY][taken]  # type: ignore[union-attr]
            for number in np.unique(passes).tolist():
                at = is_place & (passes == number)
                taken[at] = drawn(number)[places.searchsorted(taken[at])]
            return taken

        return replace(schedule, stream=replace(schedule.stream, take=take))


class TileFeed(Feed):
    """Gives each rank whole images, so that it can merge their tiles by itself, one image after another.

    `images` are their rows, and the rest is as in `EvaluationFeed`.
    """

    def __init__(
        self, images: list[range], batch_size: int, shape: Shape, seed: int, world: World, *, full: bool
    ) -> None:
        loads, own = [(0, rank) for rank in range(world.devices)], []
        for rows in sorted(images, key=len, reverse=True):
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + len(rows), rank))
            if rank == world.rank:
                own.append(np.arange(rows.start, rows.stop))
        self._rows = np.sort(np.concatenate([np.zeros(0, int), *own]))
        self._shape, self._seed, self._size = shape, seed, batch_size if full else 1
        self.length = math.ceil(max(loads)[0] / batch_size)
        self.samples, self.own_size = len(images), batch_size

    def works(self, epoch: int, step: int) -> Iterator[Work]:
        steps, count = self.length or 0, len(self._rows)

        def start(index: int) -> int:
            # Earlier steps give up tiles where a later one would otherwise have none.
            return min(index * self.own_size, max(count - (steps - index), min(index, count)))

        for index in range(step, steps):
            rows = self._rows[start(index) : start(index + 1)].tolist()
            yield Work(rows, derive_each(self._seed, "evaluation", numbers=rows), self._shape, size=self._size)
