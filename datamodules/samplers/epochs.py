"""Samplers that set how much of the data an epoch holds."""

from dataclasses import replace

import numpy as np

from datamodules.errors import SettingError
from datamodules.samplers.base import Wrapper
from datamodules.samplers.plan import Job, Runs, Schedule
from datamodules.seeds import generator
from datamodules.settings import check_count, check_number, settings


@settings
class EpochSampler(Wrapper):
    """Sets the length of an epoch. Give one of the two.

    Args:
        steps: This many steps. Each epoch goes on where the last one stopped, so no sample is passed over.
        passes: This many passes over the data.
    """

    steps: int | None = None
    passes: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.steps is None) == (self.passes is None):
            raise SettingError(f"EpochSampler got steps={self.steps} and passes={self.passes}. Give exactly one.")
        check_count("steps", self.steps, optional=True)
        check_count("passes", self.passes, optional=True)

    def make_schedule(self, job: Job) -> Schedule:
        inner = super().make_schedule(job)
        return replace(inner, passes=self.passes) if self.passes else replace(inner, steps=self.steps, runs_on=True)


@settings
class SubsetSampler(Wrapper):
    """Trains on a fixed part of the data. A larger subset contains a smaller one. Give one of the first three.

    Args:
        count: This many samples, with the classes in proportion. Of a stream, the first so many, and of
            shards, whole ones but for the last.
        share: This share of the samples, with the classes in proportion.
        per_class: This many of each class, or all of a smaller class.
        seed: Chooses the subset. It is apart from the DataModule's seed, so that runs can share a subset.
    """

    count: int | None = None
    share: float | None = None
    per_class: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if [self.count, self.share, self.per_class].count(None) != 2:
            raise SettingError(f"{self!r} needs exactly one of `count`, `share` and `per_class`.")
        check_count("count", self.count, optional=True)
        check_count("per_class", self.per_class, optional=True)
        check_number("share", 1 if self.share is None else self.share, 1e-9, 1)

    def make_schedule(self, job: Job) -> Schedule:
        if self.count and self.count > len(job.rows):
            raise SettingError(f"count={self.count} is more than the {len(job.rows)} training samples. Lower it.")
        if isinstance(job.rows, Runs):
            return super().make_schedule(replace(job, rows=self._of_shards(job.rows)))
        rows = generator(self.seed, "subset").permutation(job.rows)
        rows = rows[np.argsort(job.labels[rows], kind="stable")]
        sizes = np.unique(job.labels[rows], return_counts=True)[1]
        rank = np.arange(len(rows)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        if self.per_class:
            rows = rows[rank < self.per_class]
        else:
            count = self.count or max(round(len(rows) * (self.share or 1)), 1)
            rows = rows[np.argsort(rank / np.repeat(sizes, sizes), kind="stable")[:count]]
        return super().make_schedule(replace(job, rows=np.sort(rows)))

    def _of_shards(self, shards: Runs) -> Runs:
        if self.per_class:
            raise SettingError(
                "`per_class` needs every label, which ShardSampler does not read. Give `count` or `share`."
            )
        order = generator(self.seed, "subset").permutation(len(shards.counts))
        count = self.count or max(round(len(shards) * (self.share or 1)), 1)
        counts = np.diff(np.minimum(shards.counts[order].cumsum(), count), prepend=0)
        return Runs(shards.firsts[order][counts > 0], counts[counts > 0])
