"""The sampler for data that is too large to index."""

import functools
import math
from dataclasses import replace
from typing import ClassVar

import numpy as np

from datamodules.errors import SettingError
from datamodules.samplers.base import Sampler
from datamodules.samplers.lanes import Lanes, lane_turns
from datamodules.samplers.plan import Job, Runs, Schedule
from datamodules.samplers.streams import Stream
from datamodules.settings import check_count, settings

MOST_LANES = 2**14


@settings
class ShardSampler(Sampler):
    """Every sample once an epoch, from tar or Parquet shards that are read whole, and only when their turn comes.

    The order is the same on any hardware. Data that is not in shards is shuffled as usual.

    Args:
        lanes: How many places in the data a batch draws from. Give at least as many as there will be nodes.
        window: How many shards are shuffled together in each lane. `lanes * window` shards are open at a time, divided
            among the nodes.
        drop_last: False keeps the short last batch.
    """

    reads_shards: ClassVar[bool] = True

    lanes: int = 64
    window: int = 4
    drop_last: bool = True

    def __post_init__(self) -> None:
        check_count("lanes", self.lanes)
        check_count("window", self.window)
        if self.lanes > MOST_LANES:
            raise SettingError(f"lanes={self.lanes} is past the limit of {MOST_LANES:,}. Lower it.")

    def make_stream(self, job: Job) -> Stream:
        if not isinstance(shards := job.rows, Runs):
            return super().make_stream(job)
        length, turns = len(shards), lane_turns(self.lanes)
        made = functools.lru_cache(2)(lambda number: Lanes(shards, self.lanes, self.window, (job.seed, number)))

        def take(start: int, stop: int) -> np.ndarray:
            passes = range(start // length, (stop - 1) // length + 1)
            spans = ((number, start - number * length, stop - number * length) for number in passes)
            return np.concatenate([made(n).take(max(first, 0), min(last, length)) for n, first, last in spans])

        def lanes(start: int, stop: int) -> np.ndarray:
            return turns[np.arange(start, stop) % length % len(turns)]

        own = math.ceil(self.lanes / min(job.nodes, job.devices))
        # A step at which a lane changes its window reads both, and one lane in `window` may do that at once.
        most_open = min((own + math.ceil(own / self.window)) * self.window, len(shards.counts))
        return Stream(take, length, np.zeros(0, int), lanes=lanes, most_open=most_open)

    def make_schedule(self, job: Job) -> Schedule:
        return replace(super().make_schedule(job), drop_last=self.drop_last)
