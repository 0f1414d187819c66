"""One pass over shards, in an order that needs only their counts and keeps each device to a few shards at a time.

The shuffled shards are laid end to end in a line, which is cut into equal lanes. A lane is shuffled one window of
shards after another. The pass takes a sample from each lane in turn, and a batch is then sorted by lane, so a device's
slice of it comes from the same few lanes at every step.
"""

import bisect
import functools

import numpy as np

from datamodules.samplers.plan import Runs
from datamodules.seeds import generator

_GOLDEN = 0.618


@functools.cache
def lane_turns(lanes: int) -> np.ndarray:
    """The lanes in the order in which they give a sample, as 0, 4, 2, 6, 1, 5, 3, 7.

    Any stretch of that is spread evenly over them, so the cuts between devices stay put whatever the batch size.
    """
    return np.argsort(np.argsort([f"{turn:032b}"[::-1] for turn in range(lanes)]))


class Lanes:
    def __init__(self, shards: Runs, lanes: int, window: int, key: tuple[int, ...]) -> None:
        self._window, self._key, self._turns = window, key, lane_turns(lanes)
        rng = generator(*key, "shards")
        self._firsts, self._counts = np.stack([shards.firsts, shards.counts])[:, rng.permutation(len(shards.counts))]
        self._starts = np.append(0, self._counts.cumsum())
        self._bounds = np.append(0, np.cumsum(-((np.argsort(self._turns) - self._starts[-1]) // lanes)))
        # A shard is walked in strides, so that a lane which has only a piece of it gets rows from all over it.
        self._shifts = np.asarray(rng.integers(self._counts))
        self._strides = np.ceil(self._counts * _GOLDEN).astype(np.int64)
        while (misses := np.gcd(self._strides, self._counts) > 1).any():
            self._strides += misses
        self._edges = [self._windows(lane) for lane in range(lanes)]
        # The batches that are loaded and those that are looked ahead to may each straddle two windows.
        self._shuffled = functools.lru_cache(3 * lanes)(self._shuffle)

    def _windows(self, lane: int) -> list[int]:
        """How far along the lane each window starts, and the last one ends."""
        first, stop = self._bounds[lane : lane + 2]
        cuts = self._starts[self._starts.searchsorted(first, "right") : self._starts.searchsorted(stop)]
        # Odd lanes run backwards, so two lanes that share a shard need it at the same time.
        cuts = stop - cuts[::-1] if lane % 2 else cuts - first
        # Lanes change windows at different times, which keeps the downloads steady.
        cuts = cuts[lane % self._window :: self._window] if len(cuts) >= self._window else cuts[:0]
        return [0, *cuts.tolist(), int(stop - first)]

    def _shuffle(self, lane: int, window: int) -> np.ndarray:
        first, stop = self._edges[lane][window : window + 2]
        order = generator(*self._key, "window", lane, window).permutation(stop - first)
        return order.astype(np.min_scalar_type(stop - first))

    def _along(self, lane: int, start: int, stop: int) -> np.ndarray:
        """The places in the line of a stretch of the lane's samples."""
        edges, parts = self._edges[lane], []
        for window in range(bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, stop)):
            first = edges[window]
            parts.append(self._shuffled(lane, window)[max(start - first, 0) : stop - first].astype(np.int64) + first)
        along = np.concatenate(parts)
        return self._bounds[lane + 1] - 1 - along if lane % 2 else self._bounds[lane] + along

    def take(self, start: int, stop: int) -> np.ndarray:
        """The rows between two positions of the pass."""
        places, lanes = np.empty(stop - start, np.int64), len(self._turns)
        for at in range(min(lanes, stop - start)):
            (done, turn), own = divmod(start + at, lanes), places[at::lanes]
            own[:] = self._along(int(self._turns[turn]), done, done + len(own))
        shards = self._starts.searchsorted(places, "right") - 1
        walked = (places - self._starts[shards]) * self._strides[shards] + self._shifts[shards]
        return self._firsts[shards] + walked % self._counts[shards]
