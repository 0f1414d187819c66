"""A stream is an endless order of samples, made of passes over the data, that can be read at any position."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Stream:
    """
    Attributes:
        take: The samples of the batch between two positions.
        length: Positions in one pass.
        rows: The samples that this node may read, from which a bad file's substitute is drawn.
        group: How many adjacent rows must stay on one device.
        nodes: How many equal parts a batch is made of.
        lanes: For shards, the lane of each sample that `take` gives. A batch is sorted by it.
        most_open: About how many shards this node reads at a time.
    """

    take: Callable[[int, int], np.ndarray]
    length: int
    rows: np.ndarray
    group: int = 1
    nodes: int = 1
    lanes: Callable[[int, int], np.ndarray] | None = None
    most_open: int = 0

    def batch(self, start: int, stop: int) -> np.ndarray:
        rows = self.take(start, stop)
        return rows if self.lanes is None else rows[np.argsort(self.lanes(start, stop), kind="stable")]

    def partner(self, position: int, node: int, draw: int) -> int:
        """A sample of this node from anywhere in the position's pass, so it is as likely as the sampler makes it."""
        unit = self.group * self.nodes
        draw, member = divmod(draw, self.group)
        start = position // self.length * self.length + draw % (self.length // unit) * unit
        return int(self.take(start, start + unit)[node * self.group + member])


def from_passes(order: Callable[[int], np.ndarray], rows: np.ndarray) -> Stream:
    """Join the passes `order(0)`, `order(1)` and so on, which must be equally long."""
    cached = functools.lru_cache(maxsize=2)(order)
    length = len(cached(0))

    def take(start: int, stop: int) -> np.ndarray:
        passes = range(start // length, (stop - 1) // length + 1)
        return np.concatenate([cached(n)[max(start - n * length, 0) : stop - n * length] for n in passes])

    return Stream(take, length, rows)
