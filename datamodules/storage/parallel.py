"""Work that may wait on storage: in threads once it does, and with a progress bar once it takes long."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tqdm.auto import tqdm

T = TypeVar("T")
R = TypeVar("R")
THREADS = 16
_QUIET_SECONDS = 2
_PATIENCE_SECONDS = 0.05
_AHEAD = 64 * THREADS
_inside = threading.local()


def each(function: Callable[[T], R], items: Sequence[T], title: str, *, waits: bool = False) -> Iterator[R]:
    """`map`. A call from inside another's `function` is no more than that. `waits` starts the threads at once."""
    if len(items) < 2 or getattr(_inside, "busy", False):
        return map(function, items)
    results = _in_order(function, items, 0 if waits else _PATIENCE_SECONDS)
    return iter(tqdm(results, title, len(items), leave=False, mininterval=1, delay=_QUIET_SECONDS))


def _in_order(function: Callable[[T], R], items: Sequence[T], patience: float) -> Iterator[R]:
    def call(item: T) -> R:
        _inside.busy = True
        try:
            return function(item)
        finally:
            _inside.busy = False

    # Where the storage answers at once, threads would only fight over the interpreter.
    done, began, worked = 0, time.perf_counter(), time.thread_time()
    while patience and done < len(items) and time.perf_counter() - began < patience + 2 * (time.thread_time() - worked):
        yield call(items[done])
        done += 1
    with ThreadPoolExecutor(THREADS) as threads:
        for start in range(done, len(items), _AHEAD):
            yield from threads.map(call, items[start : start + _AHEAD])
