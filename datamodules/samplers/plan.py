"""Cuts a stream into the global batches of each epoch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from datamodules.errors import SettingError
from datamodules.samplers.streams import Stream
from datamodules.samples.table import Samples
from datamodules.seeds import generator
from datamodules.settings import Size

MOST_BATCH = 2**20


def check_batch_size(name: str, size: int) -> None:
    if size > MOST_BATCH:
        raise SettingError(f"{name}={size} is past the limit of {MOST_BATCH:,} samples in a batch. Lower it.")


@dataclass(frozen=True, order=True)
class Shape:
    size: Size
    frames: int = 1
    clips: int = 1


@dataclass(frozen=True, eq=False)
class Runs:
    """Rows that lie in shards: where each shard's begin, and how many it has. There are too many to list."""

    firsts: np.ndarray
    counts: np.ndarray

    def __len__(self) -> int:
        return int(self.counts.sum())


def rows_of(table: Samples, rows: range) -> Any:
    """Whole named sets of the table, as a sampler is given them."""
    if (shards := table.shards) is not None:
        first, last = shards.number(rows.start), shards.number(rows.stop - 1)
        if any(part.shard for part in shards.parts[first : last + 1]):
            starts = np.array(shards.starts[first : last + 2])
            return Runs(starts[:-1], np.diff(starts))
    return np.arange(rows.start, rows.stop, dtype=np.int32 if rows.stop < 2**31 else np.int64)


@dataclass(frozen=True)
class Job:
    """What a sampler is asked to plan. Nothing in it depends on the rank, so every rank makes the same plan."""

    labels: np.ndarray
    rows: Any
    """An array, or for shards their Runs."""
    batch_size: int
    """Over all devices."""
    shape: Shape
    seed: int
    classes: list[str] = field(default_factory=list)
    sources: dict[str, range] = field(default_factory=dict)
    batch_factor: int = 1
    """Turns a batch size, as the user counts it, into a global one."""
    devices: int = 1
    nodes: int = 1
    node: int = 0
    negatives: Callable[[], np.ndarray | None] = lambda: None
    """Gives the hard negatives that were mined for the epoch being read."""
    table: Samples | None = None
    """For what `labels` leaves out: a row's further labels, and its columns."""


@dataclass(frozen=True)
class Step:
    """One global batch. `position` counts the samples before it, and seeds it."""

    indices: np.ndarray
    position: int
    shape: Shape
    group: int = 1
    nodes: int = 1
    replicated: bool = False
    source: str | None = None
    stream: Stream | None = None
    """What it was taken from."""


@dataclass(frozen=True)
class Schedule:
    """What a sampler decides. One that wraps another replaces a field or two.

    Attributes:
        choices: For an epoch, the shapes that its steps draw from, each with its global batch size.
        steps: A fixed number of steps, in place of as many as `passes` passes hold.
        runs_on: Whether an epoch goes on where the last one stopped, instead of starting a new pass.
    """

    stream: Stream
    choices: Callable[[int], list[tuple[Shape, int]]]
    passes: int = 1
    steps: int | None = None
    runs_on: bool = False
    drop_last: bool = True
    replicated: bool = False


@dataclass(frozen=True)
class Place:
    """A point in training. For each source: steps taken in the epoch, out of how many, and its stream position."""

    epoch: int
    steps: list[int]
    lengths: list[int]
    positions: list[int]

    def source(self, at: int) -> "Place":
        return Place(self.epoch, [self.steps[at]], [self.lengths[at]], [self.positions[at]])


class Plan(ABC):
    rows: np.ndarray
    """The samples that may stand in for a bad file."""
    batch_sizes: list[int]
    """One for each source."""
    drop_last: bool
    replicated: bool
    most_open: int
    """About how many shards this node reads at a time."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def step(self, epoch: int, index: int) -> Step: ...

    @abstractmethod
    def place(self, epoch: int, index: int) -> Place:
        """Where training stands just before this step."""

    @abstractmethod
    def convert(self, place: Place) -> Place:
        """The same samples' place in this plan, given their place in one with another batch size."""

    @abstractmethod
    def resume(self, place: Place) -> None:
        """Go on from `place`, even if another batch size would not have led there."""


class StreamPlan(Plan):
    def __init__(self, schedule: Schedule, job: Job) -> None:
        self._schedule, self._seed = schedule, job.seed
        self.rows, self.batch_sizes = schedule.stream.rows, [job.batch_size]
        self._span = schedule.stream.length * schedule.passes
        counts = sorted((count for _, count in schedule.choices(0)), reverse=True)
        self.drop_last = schedule.drop_last or len(counts) != 1 or schedule.runs_on
        self.replicated, self.most_open = schedule.replicated, schedule.stream.most_open
        if schedule.steps:
            self._steps = schedule.steps
        elif not self.drop_last:
            self._steps = math.ceil(self._span / counts[0])
        else:
            # Whole rounds of every shape, then as many more steps as fit whichever shapes they draw.
            rounds, left = divmod(self._span, sum(counts))
            self._steps = rounds * len(counts) + int(np.sum(np.cumsum(counts) <= left))
        if not self._steps:
            scaled = f" (at the smallest size; {job.batch_size} at `image_size`)" if counts[0] != job.batch_size else ""
            raise SettingError(
                f"A batch of {counts[0]} over all devices{scaled} is larger than the {self._span} training samples. "
                "Lower `batch_size`, or keep the short batch with sampler=ShuffleSampler(drop_last=False)."
            )
        self.resume(Place(0, [0], [self._steps], [0]))

    def __len__(self) -> int:
        return self._steps

    def step(self, epoch: int, index: int) -> Step:
        shapes, bounds = self._epoch(epoch)
        start, stream = int(bounds[index]), self._schedule.stream
        indices = stream.batch(start, int(bounds[index + 1]))
        return Step(indices, start, shapes[index], stream.group, stream.nodes, self._schedule.replicated, stream=stream)

    def place(self, epoch: int, index: int) -> Place:
        return Place(epoch, [index], [self._steps], [int(self._epoch(epoch)[1][index])])

    def convert(self, place: Place) -> Place:
        first = round(place.steps[0] / place.lengths[0] * self._steps)
        if not self._schedule.runs_on:  # as many of the epoch's last steps as the rest of its pass can fill
            bounds = self._draw(place.epoch)[1]
            done = place.positions[0] - place.epoch * self._span
            if not self.drop_last:
                first = int(np.searchsorted(bounds, done, "right")) - 1
            else:
                first = int(np.searchsorted(bounds, bounds[-1] - (self._span - done)))
        return replace(place, steps=[first], lengths=[self._steps])

    def resume(self, place: Place) -> None:
        self._anchor = place.epoch, place.steps[0], place.positions[0]
        self._cached: tuple[int, list[Shape], np.ndarray] | None = None

    def _draw(self, epoch: int) -> tuple[list[Shape], np.ndarray]:
        """Each step's shape, and where it starts in the epoch. Shapes come up equally often."""
        choices = self._schedule.choices(epoch)
        if len(choices) == 1:  # an epoch of shards may have millions of steps
            shapes: Any = np.broadcast_to(np.array(choices[0][0], object), self._steps)
            bounds = np.arange(0, self._steps * choices[0][1] + 1, choices[0][1])
        else:
            rng = generator(self._seed, "shapes", epoch)
            picks = rng.permutation(np.resize(rng.permutation(len(choices)), self._steps))
            bounds = np.concatenate([[0], np.cumsum(np.array([count for _, count in choices])[picks])])
            shapes = [choices[pick][0] for pick in picks.tolist()]
        return shapes, bounds if self.drop_last else np.minimum(bounds, self._span)

    def _epoch(self, epoch: int) -> tuple[list[Shape], np.ndarray]:
        if self._cached is not None and self._cached[0] == epoch:
            return self._cached[1:]
        shapes, bounds = self._draw(epoch)
        anchored, first, position = self._anchor
        if not self._schedule.runs_on:
            bounds += epoch * self._span
        elif self._cached is not None and anchored <= self._cached[0] == epoch - 1:
            bounds = bounds + self._cached[2][-1]
        else:
            since = anchored if epoch > anchored else 0
            start = position - self._draw(since)[1][first] if epoch > anchored else 0
            bounds = bounds + start + sum(self._draw(earlier)[1][-1] for earlier in range(since, epoch))
        if epoch == anchored and not self.drop_last:
            bounds[first] = position
        elif epoch == anchored:
            bounds += position - bounds[first]
        self._cached = epoch, shapes, bounds
        return shapes, bounds
