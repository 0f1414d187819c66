"""Samples take turns at each stage of their work.

Decoding an image pushes the interpreter out of the processor's caches. Opening all samples, then drawing for all, and
so on, keeps each stage's code warm, which saves a tenth of the full recipe's time.
"""

from collections.abc import Callable, Generator, Iterable
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
Stages = Generator[None, None, T]
"""Work that yields where others may take a turn, and returns its result."""

MOST_PIXELS = 2**20
"""A larger picture is finished in one turn. It would gain little, and hold much memory while it waited."""
_AT_ONCE = 32


def take_turns(jobs: Iterable[Stages[T]], before_turn: Callable[[], object] = lambda: None) -> list[T]:
    """The results, in the order of the jobs."""
    results: dict[int, T] = {}
    numbered = enumerate(jobs)
    while running := dict(islice(numbered, _AT_ONCE)):
        while running:
            for number, job in list(running.items()):
                before_turn()
                try:
                    next(job)
                except StopIteration as finished:
                    results[number] = finished.value
                    del running[number]
    return [results[number] for number in range(len(results))]
