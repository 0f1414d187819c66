"""Several training sources in one epoch."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import field, replace
from typing import NoReturn

import numpy as np

from datamodules.errors import SettingError, some
from datamodules.samplers.base import Sampler, ShuffleSampler
from datamodules.samplers.plan import Job, Place, Plan, Runs, Schedule, Step, StreamPlan, check_batch_size, rows_of
from datamodules.samplers.shards import ShardSampler
from datamodules.seeds import derive, generator
from datamodules.settings import check_choice, check_count, check_number, check_type, settings

MOST_STEPS = 50_000_000
Turns = Callable[[int, int, int], np.ndarray]
"""For an epoch, a source's number and its count of steps: when each of those is due, in rising order."""


@settings
class ChainSampler(Sampler):
    """Draws each batch from one of the named sources in `data={"train": {name: source}}`; `batch.source` says which.

    Args:
        samplers: A sampler for any of the sources. The others are shuffled.
        batch_sizes: A batch size for any of the sources, counted like the DataModule's: per device, unless that
            was given `global_batch_size`.
        mode: "sequential" finishes one source before the next. "interleave" takes turns until each runs out.
        weights: In place of `mode`, every source's share of the steps, which then come in a random order. An epoch
            is one pass over the largest source. The others go on from epoch to epoch, and start again when they end.
    """

    samplers: Mapping[str, Sampler | None] | None = field(default=None, kw_only=False)
    batch_sizes: Mapping[str, int] | None = None
    mode: str = "sequential"
    weights: Mapping[str, float] | None = None

    def __post_init__(self) -> None:
        check_choice("mode", self.mode, ("sequential", "interleave"))
        for name, sampler in (self.samplers or {}).items():
            check_type(f"samplers[{name!r}]", sampler, Sampler)
        for name, size in (self.batch_sizes or {}).items():
            check_count(f"batch_sizes[{name!r}]", size)
            check_batch_size(f"batch_sizes[{name!r}]", size)
        if self.weights is not None:
            self._check_weights()

    def _check_weights(self) -> None:
        check_type("weights", self.weights, Mapping)
        for name, weight in (weights := self.weights or {}).items():
            check_number(f"weights[{name!r}]", weight, 0, 1e15)
        if not any(weights.values()):
            raise SettingError(f"weights={self.weights!r} draws from no source. Give one a weight above 0.")
        if self.mode != "sequential":
            raise SettingError(f"`weights` and mode={self.mode!r} both say whose turn it is. Give one.")

    def make_schedule(self, job: Job) -> NoReturn:
        raise SettingError("A ChainSampler cannot be wrapped. Wrap the samplers inside it instead.")

    def make_plan(self, job: Job) -> Plan:
        samplers, sizes = self.samplers or {}, self.batch_sizes or {}
        if unknown := [name for name in (*samplers, *sizes, *(self.weights or ())) if name not in job.sources]:
            raise SettingError(
                f"ChainSampler names {some(unknown)}, but the training sources are {some(list(job.sources))}. "
                "Name them in data={'train': {name: source}}."
            )
        if self.weights and (lacking := [name for name in job.sources if name not in self.weights]):
            raise SettingError(f"`weights` lacks {some(lacking)}. Give every source one, or 0 to leave it out.")
        parts: dict[str, tuple[Schedule, Job]] = {}
        for name, rows in job.sources.items():
            if self.weights and not self.weights[name]:
                continue
            size = sizes[name] * job.batch_factor if name in sizes else job.batch_size
            own = np.arange(rows.start, rows.stop) if job.table is None else rows_of(job.table, rows)
            part = replace(job, rows=own, batch_size=size, seed=derive(job.seed, name))
            usual = ShardSampler() if isinstance(own, Runs) else ShuffleSampler()
            parts[name] = (samplers.get(name) or usual).make_schedule(part), part
        if self.weights:
            return _ChainPlan(_weighted(parts, self.weights), functools.partial(_at_random, job.seed))
        plans = {name: StreamPlan(*part) for name, part in parts.items()}
        return _ChainPlan(plans, _in_turns if self.mode == "interleave" else _in_sequence)


def _weighted(parts: dict[str, tuple[Schedule, Job]], weights: Mapping[str, float]) -> dict[str, StreamPlan]:
    """Each source has the same number of steps in every epoch, so that the length is exact."""
    largest = max(parts, key=lambda name: len(parts[name][1].rows))
    leading = StreamPlan(*parts[largest])
    counts = {name: len(leading) * weights[name] / weights[largest] for name in parts}
    if (total := sum(counts.values())) > MOST_STEPS:
        raise SettingError(
            f"With these `weights`, one pass over {largest!r} takes {total:,.0f} steps, past the limit of "
            f"{MOST_STEPS:,}. Raise its weight, or shorten the epoch with samplers={{{largest!r}: EpochSampler(...)}}."
        )

    def cycled(name: str) -> StreamPlan:
        schedule, job = parts[name]
        return StreamPlan(replace(schedule, steps=max(round(counts[name]), 1), runs_on=True), job)

    return {name: leading if name == largest else cycled(name) for name in parts}


def _in_sequence(epoch: int, source: int, count: int) -> np.ndarray:
    return np.full(count, source)


def _in_turns(epoch: int, source: int, count: int) -> np.ndarray:
    return np.arange(count)


def _at_random(seed: int, epoch: int, source: int, count: int) -> np.ndarray:
    return np.sort(generator(seed, "turns", epoch, source).random(count))


class _ChainPlan(Plan):
    """Several plans' steps in one epoch, in the order in which they are due."""

    def __init__(self, plans: Mapping[str, Plan], turns: Turns) -> None:
        self._names, self._plans, self._turns = list(plans), list(plans.values()), turns
        self.rows = np.concatenate([plan.rows for plan in self._plans])
        self.batch_sizes = [plan.batch_sizes[0] for plan in self._plans]
        self.drop_last = all(plan.drop_last for plan in self._plans)
        self.replicated = all(plan.replicated for plan in self._plans)
        self.most_open = sum(plan.most_open for plan in self._plans)
        self._resumed: Place | None = None
        self._cached: tuple[int, np.ndarray] | None = None

    def __len__(self) -> int:
        return sum(map(len, self._plans))

    def _steps(self, epoch: int) -> np.ndarray:
        """Rows of (plan, its step). In the epoch that was resumed, the steps already taken come first."""
        if (cached := self._cached) is None or cached[0] != epoch:
            counts = list(map(len, self._plans))
            sources, inner = np.arange(len(counts)).repeat(counts), np.concatenate(list(map(np.arange, counts)))
            due = np.concatenate([self._turns(epoch, at, count) for at, count in enumerate(counts)])
            taken = self._resumed.steps if self._resumed and self._resumed.epoch == epoch else [0] * len(counts)
            order = np.lexsort((due, inner >= np.array(taken)[sources]))
            cached = self._cached = epoch, np.stack([sources, inner], axis=1)[order]
        return cached[1]

    def step(self, epoch: int, index: int) -> Step:
        at, inner = self._steps(epoch)[index].tolist()
        return replace(self._plans[at].step(epoch, inner), source=self._names[at])

    def place(self, epoch: int, index: int) -> Place:
        taken = np.bincount(self._steps(epoch)[:index, 0], minlength=len(self._plans)).tolist()
        return _joined([plan.place(epoch, count) for plan, count in zip(self._plans, taken)])

    def convert(self, place: Place) -> Place:
        return _joined([plan.convert(place.source(at)) for at, plan in enumerate(self._plans)])

    def resume(self, place: Place) -> None:
        for at, plan in enumerate(self._plans):
            plan.resume(place.source(at))
        self._resumed, self._cached = place, None


def _joined(places: list[Place]) -> Place:
    steps, lengths, positions = zip(*((p.steps[0], p.lengths[0], p.positions[0]) for p in places))
    return Place(places[0].epoch, list(steps), list(lengths), list(positions))
