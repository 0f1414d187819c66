"""The base of all samplers, and the default one."""

from dataclasses import field, replace
from typing import ClassVar

import numpy as np

from datamodules.errors import SettingError
from datamodules.samplers.plan import Job, Plan, Runs, Schedule, StreamPlan
from datamodules.samplers.streams import Stream, from_passes
from datamodules.seeds import generator
from datamodules.settings import check_type, describe, settings


class Sampler:
    """Decides which samples training sees. Subclass it and write `order`; sharding and resume come with it."""

    reads_shards: ClassVar[bool] = False

    def order(self, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """One pass over the data, as positions in `labels`.

        Every pass must be equally long, and all its randomness must come from `rng`.
        """
        return rng.permutation(len(labels))

    def make_stream(self, job: Job) -> Stream:
        labels = job.labels if len(job.rows) == len(job.labels) else job.labels[job.rows]
        name, lengths = type(self).__name__, []

        def order(number: int) -> np.ndarray:
            found = np.asarray(self.order(labels, generator(job.seed, "order", number)))
            if found.ndim != 1 or found.dtype.kind not in "iu" or not len(found):
                raise SettingError(f"{name}.order gave {found.dtype}{list(found.shape)}. Return a list of integers.")
            if found.min() < 0 or found.max() >= len(labels):
                raise SettingError(f"{name}.order gave {found.min()} to {found.max()}. Stay in 0 to {len(labels) - 1}.")
            lengths.append(len(found))
            if len(found) != lengths[0]:
                raise SettingError(f"{name}.order gave {lengths[0]} samples, then {len(found)}. Keep the number fixed.")
            return job.rows[found]

        return from_passes(order, job.rows)

    def make_schedule(self, job: Job) -> Schedule:
        if isinstance(job.rows, Runs) and not self.reads_shards:
            raise SettingError(
                f"{self!r} needs every sample indexed, but beside a ShardSampler all tar and Parquet files are read as "
                "shards. Put ShardSampler() in its place."
            )
        return Schedule(self.make_stream(job), lambda epoch: [(job.shape, job.batch_size)])

    def make_plan(self, job: Job) -> Plan:
        return StreamPlan(self.make_schedule(job), job)

    def __repr__(self) -> str:
        return describe(self)


@settings
class ShuffleSampler(Sampler):
    """Every sample once an epoch. This is the default.

    Args:
        shuffle: False keeps the data's own order.
        drop_last: False keeps the short last batch.
    """

    shuffle: bool = True
    drop_last: bool = True

    def order(self, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return rng.permutation(len(labels)) if self.shuffle else np.arange(len(labels))

    def make_schedule(self, job: Job) -> Schedule:
        return replace(super().make_schedule(job), drop_last=self.drop_last)


@settings
class Wrapper(Sampler):
    """A sampler that changes one thing about another, which is its first argument."""

    sampler: Sampler | None = field(default=None, kw_only=False)

    def __post_init__(self) -> None:
        check_type("sampler", self.sampler, Sampler)

    def make_schedule(self, job: Job) -> Schedule:
        return (self.sampler or ShuffleSampler()).make_schedule(job)
