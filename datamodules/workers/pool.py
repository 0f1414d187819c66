"""PyTorch's DataLoader as a pool: work goes in through its sampler, so the workers hold no state."""

import contextlib
import gc
import itertools
import multiprocessing
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from datamodules.errors import DataModulesError
from datamodules.samplers.feeds import Work
from datamodules.workers import shared_memory, signals, starting
from datamodules.workers.buffers import free_buffers
from datamodules.workers.starting import Script, Sealed
from datamodules.workers.tuning import Timing, Tuning
from datamodules.workers.watching import Watched

Build = Callable[[Work], Any]


@dataclass(frozen=True)
class PoolOptions:
    workers: int
    prefetch: int = 2
    persistent: bool = True
    pin: bool = False
    start_method: str | None = None
    cores: frozenset[int] = frozenset()
    tuning: Tuning | None = None

    def chosen(self) -> "PoolOptions":
        """With the numbers that the tuning has come to."""
        return self if self.tuning is None else replace(self, tuning=None, **self.tuning.state()[0]._asdict())


def attempt(build: Build, work: Work) -> Any:
    """Our errors come back as values: they keep their place in line, and gain no worker's traceback."""
    try:
        return build(work)
    except DataModulesError as error:
        return error


class Pool:
    """Gives the results of works, in order. It keeps its workers from one run to the next."""

    def __init__(self, build: Build, options: PoolOptions) -> None:
        self._build, self._options = build, options
        self._loader: _Loader | None = None

    def run(self, works: Iterator[Work]) -> Iterator[Any]:
        tuning = self._options.tuning
        for first in works:
            wanted = None if tuning is None else tuning.state()[1]
            loader, rest = self._ready(), itertools.chain([first], works)
            if tuning is None or wanted is None:
                yield from loader.run(rest)
                return
            # A trial ends with nothing under way, so other workers can take over.
            early = loader.num_workers * loader.options.prefetch  # made while they start, so not timed
            results = loader.run(itertools.islice(rest, early + wanted))
            yield from itertools.islice(results, early)
            began = time.perf_counter()
            for result in results:
                waited = time.perf_counter() - began
                yield result
                tuning.record(Timing(time.perf_counter() - began, waited))
                began = time.perf_counter()

    def _ready(self) -> "_Loader":
        options = self._options.chosen()
        if self._loader is None or self._loader.options != options or self._loader.is_broken:
            self.close()
            self._loader = _Loader(self._build, options)
        return self._loader

    def close(self) -> None:
        if self._loader is not None:
            self._loader.close()
        self._loader = None


class _Task(Dataset):
    def __init__(self, build: Sealed, cores: frozenset[int]) -> None:
        self._build, self._cores = build, cores
        self._strategy = torch.multiprocessing.get_sharing_strategy()
        self._error: DataModulesError | None = None

    def start(self) -> None:
        torch.multiprocessing.set_sharing_strategy(self._strategy)
        shared_memory.take_over()
        starting.at_exit.append(free_buffers)
        threading.Thread(target=_end_with_parent, daemon=True).start()
        try:
            self._build.open()
        except DataModulesError as error:
            self._error = error
        cv2.setNumThreads(0)
        # Once glibc has freed a block this large, it keeps twice as much for use again. Otherwise it may hand back each
        # batch's memory, and the page faults then take up to a tenth of the time.
        np.empty(2**24, np.uint8)
        gc.freeze()  # a full collection would copy every page of objects that the fork shares
        if self._cores:
            os.sched_setaffinity(0, self._cores)

    def __getitem__(self, work: Work) -> Any:
        return self._error or attempt(self._build.open(), work)


def _start(worker: int) -> None:
    get_worker_info().dataset.start()  # type: ignore[union-attr]


def _end_with_parent() -> None:
    """PyTorch watches the process that forked the worker, which a fork server is, and outlives a killed job."""
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(0)


class _Queue:
    def __init__(self) -> None:
        self.works: Iterator[Work] = iter(())

    def __iter__(self) -> Iterator[Work]:
        return self.works


class _Loader(DataLoader):
    def __init__(self, build: Build, options: PoolOptions) -> None:
        self.options, self._queue, parallel = options, _Queue(), options.workers > 0
        context = starting.make_context(options.start_method) if parallel else None
        self._script = Script() if context and context.get_start_method() != "fork" else None
        super().__init__(
            _Task(Sealed(build, self._script, {torch.UntypedStorage: shared_memory.reduce_given}), options.cores),
            batch_size=None,
            sampler=self._queue,
            collate_fn=_as_it_is,
            num_workers=options.workers,
            pin_memory=options.pin,
            worker_init_fn=_start,
            multiprocessing_context=context,
            generator=torch.Generator(),  # or it would draw from the global one
            prefetch_factor=options.prefetch if parallel else None,
            persistent_workers=parallel,
        )

    def check_worker_number_rationality(self) -> None:
        """More workers than cores can be right, as they also wait for storage."""

    def _get_iterator(self) -> Any:
        if not self.num_workers:
            return super()._get_iterator()
        with signals.held_back(), self._script.hidden() if self._script else contextlib.nullcontext():
            iterator = Watched(self)
        # Held from outside, as the garbage collector would close its queues first and leave it waiting for workers.
        self._stop = weakref.finalize(self, iterator.stop)
        return iterator

    @property
    def is_broken(self) -> bool:
        return isinstance(self._iterator, Watched) and not self._iterator.is_usable

    def run(self, works: Iterator[Work]) -> Iterator[Any]:
        self._queue.works = works
        return iter(self)

    def close(self) -> None:
        if self._iterator is not None:
            self._stop()
        self._iterator = None


def _as_it_is(value: Any) -> Any:
    return value
