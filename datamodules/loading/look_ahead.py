"""Fetches the shards that a pass will read next, while it runs."""

import atexit
import contextlib
import heapq
import os
import threading
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from datamodules.cache.shard_plans import PlanFile
from datamodules.cache.shards import ShardFolder, gigabytes
from datamodules.errors import DataModulesError, SettingError, StorageError
from datamodules.loading.pipeline import Pipeline
from datamodules.samplers.feeds import Feed
from datamodules.samples.sharded import ShardedSamples
from datamodules.storage.shards import Shard

TRANSFERS = 8
"""At once, on a node."""
_LEAST_AHEAD = 4
_FILLED = 0.9
"""The rest of the room is for the shards' indexes."""
_SCANNED_A_STEP = 8
_RECURRENCE = 16
"""A shard is finished if it does not come up in this many rows for each shard that does."""
_MOST_ROWS_AT_ONCE = 2**16
_PARTING_SECONDS = 5.0


def fetched_ahead(
    results: Iterator[Any], pipeline: Any, feed: Feed, epoch: int, step: int, ranks: int
) -> Generator[Any, None, None]:
    """The workers' results from this step on, with their shards fetched before they are needed."""
    if not isinstance(pipeline, Pipeline) or not isinstance(table := pipeline.table, ShardedSamples):
        yield from results
        return
    folder, pool = table.folder, pipeline.pool.chosen()
    _check_room(folder, (part.shard for part in table.shards.parts if part.shard), feed.most_open)
    steps = ((len(work.rows), table.shards_of(work.rows)) for work in feed.works(epoch, step))
    ahead = LookAhead(folder, steps, lead=pool.workers * pool.prefetch, room=folder.budget(), ranks=ranks)
    with contextlib.closing(ahead):
        ahead.advance(0)
        for done, result in enumerate(results, 1):
            ahead.advance(done)
            yield result


def _check_room(folder: ShardFolder, shards: Iterable[Shard], most_open: int) -> None:
    needed = sum(heapq.nlargest(most_open, map(folder.room_for, shards)))
    if needed > folder.budget():
        raise SettingError(
            f"The shards that this node reads at one time take up to {gigabytes(needed)}, but "
            f"{folder.describe_budget()}. Raise `cache_gb`, set `cache_dir` to a larger disk, or read fewer at a time "
            "with a lower `lanes` or `window` of ShardSampler."
        )


@dataclass
class _Span:
    first: int
    last: int
    room: int
    tries: int = 0


class _Unwanted(DataModulesError):
    """Ends a transfer."""


class LookAhead:
    """It only saves time. A worker fetches whatever it misses, and so meets any fault at that shard's own step."""

    def __init__(
        self, folder: ShardFolder, steps: Iterator[tuple[int, list[Shard]]], *, lead: int, room: float, ranks: int
    ) -> None:
        """
        Args:
            steps: The number of this rank's rows at each, and their shards.
            lead: How many steps the workers are ahead of the batch that is handed out.
            room: The bytes for all `ranks` of the node.
        """
        self._folder, self._steps, self._lead = folder, steps, lead
        self._room, self._most_threads = _FILLED * room / ranks, max(TRANSFERS // ranks, 2)
        self._step, self._counts, self._rows = 0, deque[int](), 0
        """The number of rows at each step that has been scanned, from this one on, and their sum."""
        self._spans: dict[Shard, _Span] = {}
        """In the order of need."""
        self._plan: PlanFile | None = None
        self._announced: set[Shard] = set()
        self._lock, self._waiting = threading.Lock(), deque[Shard]()
        self._threads: list[threading.Thread] = []
        self._fetching, self._process = 0, os.getpid()
        atexit.register(self.close)

    def advance(self, step: int) -> None:
        """All steps before this one have been read."""
        while self._step < step:
            self._step, self._rows = self._step + 1, self._rows - (self._counts.popleft() if self._counts else 0)
        self._scan()
        self._spans = {shard: span for shard, span in self._spans.items() if span.last >= step}
        self._announce()
        self._start(self._wanted())

    def _due(self) -> int:
        """How many shards the workers may be reading."""
        return sum(span.first <= self._step + self._lead for span in self._spans.values())

    def _scan(self) -> None:
        """Far enough to know which shards are finished, and a little further each time until it knows the next."""
        enough, spare = (due := self._due()) + max(due, _LEAST_AHEAD), _SCANNED_A_STEP
        while True:
            rows = min(_RECURRENCE * len(self._spans), _MOST_ROWS_AT_ONCE)
            if len(self._counts) > self._lead and self._rows >= rows:
                if not spare or len(self._spans) >= enough:
                    return
                spare -= 1
            if (scanned := next(self._steps, None)) is None:
                return
            step, (count, shards) = self._step + len(self._counts), scanned
            self._counts.append(count)
            self._rows += count
            for shard in shards:
                if shard not in self._spans:
                    self._spans[shard] = _Span(step, step, self._folder.room_for(shard))
                self._spans[shard].last = step

    def _announce(self) -> None:
        plan = self._plan
        if plan is not None and self._announced == self._spans.keys() and plan.advance(self._step):
            return
        self._plan, self._announced = None, set(self._spans)
        with contextlib.suppress(StorageError):  # a worker that needs the folder says what is wrong with it
            if self._spans:
                firsts = {shard: span.first for shard, span in self._spans.items()}
                self._plan = self._folder.announce(firsts, self._step)
        if plan is not None:
            plan.close()

    def _wanted(self) -> list[Shard]:
        """Those in use, and as many again as far as there is room."""
        due, taken, wanted = self._due(), 0, []
        for number, (shard, span) in enumerate(self._spans.items()):
            taken += span.room
            if number >= due and (taken > self._room or number >= due + max(due, _LEAST_AHEAD)):
                break
            tries = 1 + (number < due)  # again when it is due, in case it has failed or had to make room
            if span.room and span.tries < tries:
                span.tries = tries
                wanted.append(shard)
        return wanted

    def _start(self, shards: list[Shard]) -> None:
        """A thread lasts only while it has work, as nobody may ever come back to a pass that is left early."""
        with self._lock:
            self._waiting += shards
            more = min(len(shards), self._most_threads - self._fetching)
            self._fetching += more
        self._threads = list(filter(threading.Thread.is_alive, self._threads))
        for _ in range(more):
            (thread := threading.Thread(target=self._fetch_all, name="datamodules-fetch", daemon=True)).start()
            self._threads.append(thread)

    def _fetch_all(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._fetching -= 1
                    return
                shard = self._waiting.popleft()

            def pulse(shard: Shard = shard) -> None:
                if shard not in self._spans:
                    raise _Unwanted

            with contextlib.suppress(Exception):
                self._folder.fetch(shard, pulse)

    def close(self) -> None:
        if self._process != os.getpid():  # a forked copy must leave the plan to its parent
            return
        atexit.unregister(self.close)
        self._spans, self._steps = {}, iter(())
        end = time.monotonic() + _PARTING_SECONDS  # only a read from a disk that hangs cannot be ended
        for thread in set(self._threads) - {threading.current_thread()}:  # the garbage collector runs in any
            thread.join(max(end - time.monotonic(), 0))
        self._announce()
