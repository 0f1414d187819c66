"""The iterables that a DataModule hands out. They are not DataLoaders, because Lightning would rebuild those."""

import contextlib
import itertools
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
from lightning_fabric.utilities import move_data_to_device

from datamodules import lightning
from datamodules.collectives import count_ranks
from datamodules.errors import SettingError, warn
from datamodules.lightning import Run
from datamodules.lightning.fabric import SelfSharding
from datamodules.loading import agreement
from datamodules.loading.indices import IndexBatches, Indices
from datamodules.loading.look_ahead import fetched_ahead
from datamodules.loading.pipeline import Parcel
from datamodules.loading.position import State, fit_cursor
from datamodules.samplers.feeds import Feed, Work
from datamodules.samplers.nesting import gives_whole_batches
from datamodules.samples.datasets import is_stream
from datamodules.samples.epochs import ChosenEpoch, listeners
from datamodules.workers import shared_memory
from datamodules.workers.pool import Pool, PoolOptions, attempt
from datamodules.world import is_distributed


class BaseLoader(SelfSharding):
    """It asks its owner for a pipeline at each pass, so a changed setting takes effect at the next."""

    def __init__(self, owner: Any, split: str, name: str | None = None) -> None:
        self._owner, self._split, self._name = owner, split, name
        self._idle: tuple[Any, Pool] | None = None
        self._busy: set[Pool] = set()
        self._noticed: set[str] = set()
        self._device: torch.device | None = None
        self._epoch: int | None = None
        self._counted: tuple[Feed, int] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle": None, "_busy": set(), "_counted": None}

    def __iter__(self) -> Iterator[Any]:
        """A generator, as Lightning makes iterators that it never reads and before its counters are restored."""
        if run := self._joined():
            run.has_whole_batches = gives_whole_batches(self._owner.sampler)
            yield from self._pass(run)
            return
        check = agreement.begin_pass(self._owner, self._split)
        with contextlib.closing(self._pass(None)) as batches:
            for step, batch in enumerate(batches, 1):
                yield batch
                if step.bit_count() == 1:
                    check()
        check()

    @abstractmethod
    def _pass(self, run: Run | None) -> Generator[Any, None, None]:
        """`run` is the Trainer that is asking."""

    @abstractmethod
    def _feed(self) -> Feed: ...

    def _joined(self) -> Run | None:
        """The Trainer that is asking. It asks on every rank, so the first time the ranks compare their data."""
        run = lightning.asker(self._owner)
        if run and self._split not in run.agreed.setdefault(self._owner, set()):
            run.agreed[self._owner].add(self._split)
            agreement.agree_together(self._owner, self._split)
        return run

    def __len__(self) -> int:
        run, length = self._joined(), self._feed().length
        if run:
            run.recorded_length(self, length)
        if length is None:
            raise TypeError("This stream does not say how long it is.")
        return length

    # A DataLoader's attributes

    @property
    def dataset(self) -> Any:
        """What it draws from: the paths, or the dataset of a stream or a `Loader`."""
        run, dataset = lightning.current(self._owner), self._owner.dataset_of(self._split, self._name)
        # Lightning's batch-size tuner stops at the dataset's length, even where it should step back. And Lightning
        # warns that the workers will each repeat a stream, which ours do not.
        return None if run is not None and (run.trial_failed or (run.asking and is_stream(dataset))) else dataset

    @property
    def batch_size(self) -> int:
        """For this device. A sampler may vary it, and the last batch may be shorter."""
        return self._feed().own_size

    @property
    def drop_last(self) -> bool:
        return self._feed().drop_last

    @property
    def sampler(self) -> Indices:
        return Indices(self)

    @property
    def batch_sampler(self) -> Any:
        return IndexBatches(self)

    @property
    def num_workers(self) -> int:
        return self._pool_options().workers

    @property
    def prefetch_factor(self) -> int:
        return self._pool_options().prefetch

    @property
    def pin_memory(self) -> bool:
        return self._pool_options().pin

    @property
    def persistent_workers(self) -> bool:
        return self._pool_options().persistent

    @property
    def device(self) -> torch.device:
        return self._owner.find_device(self._device)

    def _pool_options(self) -> PoolOptions:
        return self._owner.make_pool_options(self._split, self._device).chosen()

    def planned(self) -> Iterator[list[Any]]:
        """The indices of this rank's batches."""
        if is_stream(self._owner.dataset_of(self._split, self._name)):
            raise TypeError("A stream has no indices.")
        agreement.agree_on_seed(self._owner, self._split)
        epoch = self._owner.plain_cursor.epoch if self._epoch is None else self._epoch
        return map(self._indices_in, self._works(self._feed(), epoch, 0))

    def _works(self, feed: Feed, epoch: int, step: int) -> Iterator[Work]:
        return feed.works(epoch, step)

    def _indices_in(self, work: Work) -> list[Any]:
        return (
            work.rows[slice(*work.keep)] if work.items is None else list(itertools.chain(*work.items[: len(work.rows)]))
        )

    def count_planned(self) -> int:
        """Kept, as training loops ask for `len(loader.sampler)` at every step."""
        feed = self._feed()
        if self._counted is None or self._counted[0] is not feed:
            self._counted = feed, sum(map(len, self.planned()))
        return self._counted[1]

    def set_epoch(self, epoch: int) -> None:
        """Evaluation is the same in every epoch."""

    def join(self, device: torch.device | None, broadcast: Callable[[Any], Any], shards: bool) -> None:
        self._device = device

    # Passes

    def close(self) -> None:
        """Stop the workers. Iterating again starts new ones."""
        for pool in [*self._busy, *([self._idle[1]] if self._idle else [])]:
            pool.close()
        self._idle, self._busy = None, set()

    def _check_length(self, run: Run, feed: Feed) -> None:
        if (counted := run.recorded_length(self, feed.length)) != feed.length and not run.tuning:
            raise SettingError(
                f"A changed setting has made the {self._split} loader {feed.length} batches long, but the Trainer "
                f"counts on {counted}. Change the batch size, sampler or data in on_train_epoch_end, and let the "
                "Trainer count again with Trainer(reload_dataloaders_every_n_epochs=1)."
            )

    def _run(self, feed: Feed, epoch: int, step: int, *, training: bool) -> Generator[tuple[Parcel, Any], None, None]:
        run, device = lightning.asker(self._owner), self.device
        ranks = self._owner.find_world().on_node[1]
        with self._pool(feed, training=training) as (pipeline, pool), contextlib.ExitStack() as ends:
            results = fetched_ahead(pool.run(self._works(feed, epoch, step)), pipeline, feed, epoch, step, ranks)
            deliveries = pipeline.deliver(ends.enter_context(contextlib.closing(results)))
            if feed.uneven and is_distributed():
                padding = None if training else lambda: next(pipeline.deliver([attempt(pipeline, feed.padding())]))
                deliveries = _in_step(deliveries, padding)
            for number, (parcel, batch) in enumerate(self._reported(deliveries, feed, training=training), step):
                if run is not None:
                    run.means.collated[training].append(
                        (number, parcel.facts["valid"].copy() if parcel.padded else None)
                    )
                elif parcel.collated is not None and device.type != "cpu":  # a Trainer moves it itself
                    batch = move_data_to_device(batch, device)
                yield parcel, batch

    @contextlib.contextmanager
    def _pool(self, feed: Feed, *, training: bool) -> Iterator[tuple[Any, Pool]]:
        """The pipeline for a pass, with the last pass's workers if nothing has changed."""
        pipeline = self._owner.make_pipeline(
            self._split, training=training, substitutes=feed.substitutes, device=self._device
        )
        idle, self._idle = self._idle, None
        if idle is not None and (idle[0].key, idle[0].pool) != (pipeline.key, pipeline.pool):
            idle = idle[1].close()  # type: ignore[func-returns-value]
        pipeline, pool = idle or (pipeline, Pool(pipeline, pipeline.pool))
        self._busy.add(pool)
        keep = False
        try:
            yield pipeline, pool
            keep = True
        except GeneratorExit:
            keep = True
            raise
        finally:
            keep = keep and pipeline.pool.persistent and pipeline.pool.workers > 0
            if keep and self._idle is None and pool in self._busy:
                self._idle = pipeline, pool
            else:
                pool.close()
            self._busy.discard(pool)

    def _reported(self, deliveries: Iterator[Any], feed: Feed, *, training: bool) -> Iterator[tuple[Parcel, Any]]:
        """Raise errors and give warnings. With too many bad files this rank raises, and the launcher stops the rest."""
        failures, part = self._owner.bad_files, f"{self._split}/{self._name}"
        failed: set[str] = set()
        read, ranks = 0, self._owner.find_world().devices
        for parcel, batch in deliveries:
            if isinstance(parcel, Exception):
                raise parcel
            while shared_memory.notices:
                parcel.notices.append(shared_memory.notices.pop())
            for notice in parcel.notices:
                if (kind := notice.partition("\n")[0]) not in self._noticed:
                    self._noticed.add(kind)
                    warn(notice)
            read += len(parcel.work.rows) * ranks
            if parcel.failures:
                consequence = "Another sample stands in" if training else "It gets no row, and counts as wrong"
                failed.update(parcel.failures, failures.add(part, parcel.failures, consequence))
                failures.check(failed, read, feed.samples)
            yield parcel, batch
        failures.check(failed, read, feed.samples or read)


def _in_step(deliveries: Iterator[Any], padding: Callable[[], Any] | None) -> Iterator[Any]:
    """For ranks that run out at different steps: all end with the first, or with `padding` go on until the last."""
    while True:
        delivery = next(deliveries, None)
        ended, ranks = count_ranks(delivery is None)
        if ended and (padding is None or ended == ranks):
            return
        yield delivery or padding()  # type: ignore[misc]


class EvaluationLoader(BaseLoader):
    """A split in order, or one of its named sets."""

    _record: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_record": None}

    def _feed(self) -> Feed:
        return self._owner.make_evaluation_feed(self._split, self._name)

    @property
    def batch_sampler(self) -> Any:
        run = lightning.current(self._owner)
        if run is None or not run.trainer.predicting:
            return super().batch_sampler
        if self._record is None or self._record[0] is not run:
            self._record = run, run.index_record(self.batch_size)
        return self._record[1]

    def _pass(self, run: Run | None) -> Generator[Any, None, None]:
        feed = self._feed()
        seen: list[list[int]] | None = None
        if run is not None:
            self._check_length(run, feed)
            if run.trainer.predicting:
                self.batch_sampler.seen_batch_indices = seen = []
        with contextlib.closing(self._run(feed, 0, 0, training=False)) as deliveries:
            for parcel, batch in deliveries:
                if seen is not None:
                    seen.append(parcel.facts["indices"].tolist())
                yield batch


class TrainingLoader(BaseLoader):
    """Each pass over it is the next epoch."""

    def __init__(self, owner: Any) -> None:
        super().__init__(owner, "train")
        self._chosen = False
        self._by_hand = ChosenEpoch(self._samplers(), self._datasets())

    def _samplers(self) -> list[Any]:
        """The user's own that have `set_epoch`."""
        return []

    def _datasets(self) -> list[Any]:
        dataset = self._owner.dataset_of("train")
        return listeners([dataset]) if is_stream(dataset) else self._owner.epoch_listeners()

    def _epoch_by_hand(self) -> int | None:
        return self._by_hand.take([*self._samplers(), *self._datasets()])

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that the next pass gives. A Trainer counts epochs itself."""
        self._epoch, self._chosen = epoch, True

    def join(self, device: torch.device | None, broadcast: Callable[[Any], Any], shards: bool) -> None:
        super().join(device, broadcast, shards)
        # Scripts often seed each rank differently, which would make their shares overlap.
        self._owner.shared_seed = broadcast(self._owner.find_seed())

    def _fitter(self) -> Run | None:
        run = lightning.asker(self._owner)
        return run if run is not None and run.trainer.training else None

    def _feed(self) -> Feed:
        cursor = fit_cursor(run, self._owner) if (run := self._fitter()) else self._owner.plain_cursor
        return self._owner.make_course().feed(cursor.anchor)

    def _pass(self, run: Run | None) -> Generator[Any, None, None]:
        return self._fit_pass(run) if run is not None and run.trainer.training else self._plain_pass()

    def _fit_pass(self, run: Run) -> Generator[Any, None, None]:
        cursor, (epoch, done) = fit_cursor(run, self._owner), run.point
        if done is None:
            return
        course = self._owner.make_course()
        cycle, step = cursor.begin(epoch, done, course)
        if cycle and not cursor.has_run_out:  # a resumed CombinedLoader has to see that this loader has ended once
            cursor.has_run_out = True
            return
        feed = course.feed(cursor.anchor, cycle)
        self._check_length(run, feed)
        if not run.tuning and (by_hand := self._epoch_by_hand()) is not None and not cycle and not step:
            cursor.ahead = by_hand - epoch
        epoch = 0 if run.trainer.overfit_batches else epoch + cursor.ahead
        with contextlib.closing(self._run(feed, epoch, step, training=True)) as deliveries:
            for _, batch in deliveries:
                step += 1
                yield batch
        if not run.tuning:  # a tuner goes through the same epoch again
            cursor.ran_out(cycle, step)

    def _plain_pass(self) -> Generator[Any, None, None]:
        cursor, by_hand = self._owner.plain_cursor, self._epoch_by_hand()
        if by_hand is not None and not self._chosen and not cursor.restored:
            self._epoch = by_hand
        feed, (epoch, step) = self._feed(), cursor.begin(self._epoch)
        self._epoch, self._chosen = epoch + 1, False
        with contextlib.closing(self._run(feed, epoch, step, training=True)) as deliveries:
            for _, batch in deliveries:
                cursor.epoch, cursor.step = epoch, (step := step + 1)
                if step == feed.length:  # now, as a caller who knows the length never asks for more
                    cursor.end()
                yield batch
        if step != feed.length:
            cursor.end()

    def _is_fitted(self) -> bool:
        run = lightning.current(self._owner)
        return run is not None and self._owner in run.cursors

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out. Empty under a Trainer, whose checkpoints hold it anyway."""
        return {} if self._is_fitted() else self._owner.plain_cursor.state(self._owner)

    def load_state_dict(self, state: State) -> None:
        """Make the next pass go on from a saved position."""
        if state and not self._is_fitted():
            self._owner.plain_cursor.restore(self._owner, state)
            self._epoch = None
