"""The iterables that a DataModule hands out. They are not DataLoaders, because Lightning would rebuild those."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import SequentialSampler

from datamodules.loading import lightning
from datamodules.loading.cursor import Cursor
from datamodules.loading.failures import Ledger
from datamodules.loading.feeds import Feed, Work
from datamodules.loading.parcel import Parcel
from datamodules.loading.workers import Pool, PoolOptions, attempt
from datamodules.loading.world import current_world, is_distributed


class Supplier(ABC):
    """What a loader needs from its owner. It is asked at each epoch, so later changes to settings take effect."""

    failures: dict[str, str]

    @abstractmethod
    def pool_options(self) -> PoolOptions: ...

    @abstractmethod
    def revision(self) -> object:
        """Changes when running workers are out of date."""

    @abstractmethod
    def builder(self, feed: Feed) -> Callable[[Work], Parcel]: ...

    @abstractmethod
    def deliver(self, results: Iterator[Any], builder: Any) -> Iterator[tuple[Any, Any]]:
        """Pair each worker's result with the batch to yield for it."""

    @abstractmethod
    def state(self, cursor: Cursor) -> dict[str, Any]: ...

    @abstractmethod
    def restore(self, cursor: Cursor, state: Mapping[str, Any]) -> None: ...

    @abstractmethod
    def dataset(self) -> Any: ...

    def trainer(self) -> Any:
        """The Trainer that is running the owner, if any."""
        return None


class BaseLoader(ABC):
    batch_sampler: Any = None  # Lightning looks for it when it predicts

    def __init__(self, supplier: Supplier) -> None:
        self._supplier = supplier
        self._idle: tuple[object, Pool, Any] | None = None
        self._busy: set[Pool] = set()
        self._noticed: set[str] = set()

    @abstractmethod
    def _feed(self) -> Feed: ...

    @abstractmethod
    def _batches(self, by_trainer: bool) -> Iterator[Any]:
        """A generator, as Lightning makes iterators that it never reads and before its counters are restored."""

    def __iter__(self) -> Iterator[Any]:
        return self._batches(lightning.called_from("utilities.combined_loader", depth=1))

    def __len__(self) -> int:
        length = self._feed().length
        if length is None:
            raise TypeError("This stream does not say how long it is.")
        return length

    def close(self) -> None:
        """Stop the workers. Iterating again starts new ones."""
        for pool in [*self._busy, *([self._idle[1]] if self._idle else [])]:
            pool.close()
        self._idle, self._busy = None, set()

    def _run(
        self, feed: Feed, epoch: int, step: int, *, training: bool, by_trainer: bool
    ) -> Generator[Any, None, None]:
        supplier, options = self._supplier, self._supplier.pool_options()
        revision = supplier.revision(), options
        idle, self._idle = self._idle, None
        if idle is None or idle[0] != revision:
            if idle is not None:
                idle[1].close()
            builder = supplier.builder(feed)
            idle = revision, Pool(builder, options), builder
        _, pool, builder = idle
        self._busy.add(pool)
        # Only the Trainer is known to keep all ranks in step. A user may look at a batch on one rank alone.
        shared = is_distributed() and (feed.uneven or (by_trainer and current_world(supplier.trainer()).devices > 1))
        ledger = Ledger(supplier.failures, self._noticed, training=training, shared=shared)
        keep = False
        try:
            deliveries = supplier.deliver(pool.run(feed.works(epoch, step)), builder)
            while True:
                result, batch = next(deliveries, (None, None))
                ended = ledger.enter(result)
                if ended and (training or not feed.uneven or ended == torch.distributed.get_world_size()):
                    break
                if result is None:  # other ranks' shards go on
                    result, batch = next(supplier.deliver(iter([attempt(builder, feed.padding())]), builder))
                    ledger.record(result)
                self._seen(result)
                yield batch
            keep = True
        except GeneratorExit:
            keep = True
            raise
        finally:
            if keep and options.persistent and self._idle is None and pool in self._busy:
                self._idle = idle
            else:
                pool.close()
            self._busy.discard(pool)

    def _seen(self, parcel: Parcel) -> None:  # noqa: B027
        """Called before each batch is yielded."""


class EvaluationLoader(BaseLoader):
    def __init__(self, supplier: Supplier, make_feed: Callable[[], Feed]) -> None:
        super().__init__(supplier)
        self._make_feed = make_feed

    def _feed(self) -> Feed:
        return self._make_feed()

    def _batches(self, by_trainer: bool) -> Iterator[Any]:
        self.batch_sampler = lightning.index_record(self._supplier.trainer()) if by_trainer else None
        yield from self._run(self._feed(), 0, 0, training=False, by_trainer=by_trainer)

    def _seen(self, parcel: Parcel) -> None:
        if self.batch_sampler is not None:
            self.batch_sampler.seen_batch_indices.append(parcel.fields["indices"].repeat(parcel.views).tolist())


class _Epoch(SequentialSampler):
    """Lightning sets the epoch on `loader.sampler`, and under `overfit_batches` warns unless that is sequential."""

    def __init__(self) -> None:
        self.number: int | None = None

    def set_epoch(self, epoch: int) -> None:
        self.number = epoch


class TrainingLoader(BaseLoader):
    """Each pass over it is the next epoch."""

    def __init__(self, supplier: Supplier, cursor: Cursor, fit_cursor: Cursor | None = None) -> None:
        super().__init__(supplier)
        self._cursor, self._fit_cursor = cursor, fit_cursor
        self.sampler = _Epoch()

    @property
    def dataset(self) -> Any:
        """What it draws from. Lightning's batch-size tuner stops at its length."""
        return self._supplier.dataset()

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that the next pass gives. A Trainer that has the DataModule counts epochs itself."""
        self.sampler.set_epoch(epoch)

    def _fitting(self) -> Cursor | None:
        return self._fit_cursor if self._supplier.trainer() is not None else None

    def _feed(self) -> Feed:
        return (self._fitting() or self._cursor).feed

    def _batches(self, by_trainer: bool) -> Iterator[Any]:
        if by_trainer and (cursor := self._fitting()):
            epoch, step = cursor.begin_fit_epoch(self._supplier.trainer())
            yield from self._run(cursor.feed, epoch, step, training=True, by_trainer=True)
            return
        cursor = self._cursor
        epoch, step = cursor.begin_epoch(self.sampler.number)
        feed = cursor.feed
        self.sampler.number = epoch + 1
        with contextlib.closing(self._run(feed, epoch, step, training=True, by_trainer=by_trainer)) as batches:
            for batch in batches:
                cursor.epoch, cursor.step = epoch, (step := step + 1)
                if step == feed.length:  # now, as a caller who knows the length never asks for more
                    cursor.end_epoch()
                yield batch
        if step != feed.length:
            cursor.end_epoch()

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out. Empty under a Trainer, which saves the DataModule's."""
        return {} if self._fitting() else self._supplier.state(self._cursor)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position."""
        if state and not self._fitting():
            self._supplier.restore(self._cursor, state)
            self.sampler.number = None
