"""The loader on its own, for any dataset."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from datamodules.errors import DataError, SettingError
from datamodules.loading.collate import collate as default_collate
from datamodules.loading.cursor import STATE_VERSION, Cursor, check_version, differences, warn_if_resized
from datamodules.loading.feeds import Feed, ResumableFeed, StreamFeed, TrainingFeed, Work
from datamodules.loading.loader import Supplier, TrainingLoader
from datamodules.loading.parcel import Parcel
from datamodules.loading.workers import PoolOptions
from datamodules.loading.world import current_world
from datamodules.samplers.base import ShuffleSampler
from datamodules.samplers.plan import Job, Shape
from datamodules.seeds import default_seed, kept_globals, seed_globals
from datamodules.settings import check_count
from datamodules.sources.datasets import is_stream

_NO_SHAPE = Shape((0, 0))


class Loader(TrainingLoader):
    """Batches of any dataset, images or not, without a Trainer.

    It shards itself under `torch.distributed`, seeds each item's randomness, and resumes through `state_dict`
    and `load_state_dict`. The batch size may be changed between passes: `loader.batch_size = 8`.

    Args:
        dataset: Map-style or iterable.
        batch_size: Per device.
        shuffle: A new order each pass. An iterable dataset must shuffle itself.
        drop_last: Drop the short last batch. If it is kept and a rank gets no part of it, that rank has a step less.
        collate: Takes the list of items. The default stacks arrays and numbers through any nesting of mappings
            and sequences, and leaves text and ragged values as lists.
        numpy: Make the default give NumPy arrays, not tensors.
        num_workers: Worker processes. 0 loads in this one.
        seed: By default the one given to `seed_everything`, else 0.
    """

    def __init__(
        self,
        dataset: Any,
        *,
        batch_size: int = 1,
        shuffle: bool = False,
        drop_last: bool = False,
        collate: Callable[[list[Any]], Any] | None = None,
        numpy: bool = False,
        num_workers: int = 0,
        seed: int | None = None,
    ) -> None:
        if not is_stream(dataset) and not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
            raise SettingError(f"dataset={dataset!r} is neither indexable nor iterable.")
        if shuffle and is_stream(dataset):
            raise SettingError("shuffle=True cannot reorder an iterable dataset. Shuffle inside the dataset.")
        check_count("num_workers", num_workers, 0)
        join = collate or functools.partial(default_collate, numpy=numpy)
        self._items = _ItemSupplier(_ItemBuilder(dataset, join), shuffle, drop_last, num_workers, default_seed(seed))
        self.batch_size = batch_size
        super().__init__(self._items, Cursor(self._items.make_feed, self._items.feed_settings))

    @property
    def batch_size(self) -> int:
        return self._items.batch_size

    @batch_size.setter
    def batch_size(self, value: int) -> None:
        check_count("batch_size", value)
        self._items.batch_size = value


@dataclass
class _ItemBuilder:
    dataset: Any
    join: Callable[[list[Any]], Any]

    def __call__(self, work: Work) -> Parcel:
        items = work.items or []
        with kept_globals():
            for row, seed in zip(work.rows, work.seeds) if work.items is None else ():
                seed_globals(seed)
                items.append(self.dataset[row])
            seed_globals(work.seed)
            return Parcel(replace(work, items=None), value=self.join(items) if work.rows else None)


@dataclass
class _ItemSupplier(Supplier):
    build: _ItemBuilder
    shuffle: bool
    drop_last: bool
    workers: int
    seed: int
    batch_size: int = 1
    failures: dict[str, str] = field(default_factory=dict)

    def dataset(self) -> Any:
        return self.build.dataset

    def feed_settings(self) -> object:
        return self.batch_size, current_world(None)

    def make_feed(self) -> ResumableFeed:
        dataset, world = self.build.dataset, current_world(None)
        size = self.batch_size * world.devices
        if is_stream(dataset):
            return StreamFeed(dataset, size, _NO_SHAPE, self.seed, world, drop_last=self.drop_last)
        if not len(dataset):
            raise DataError(f"{type(dataset).__name__} is empty.")
        job = Job(np.zeros(len(dataset), np.int8), np.arange(len(dataset)), size, _NO_SHAPE, self.seed)
        return TrainingFeed(ShuffleSampler(shuffle=self.shuffle, drop_last=self.drop_last), job, world)

    def pool_options(self) -> PoolOptions:
        return PoolOptions(self.workers)

    def revision(self) -> object:
        return None

    def builder(self, feed: Feed) -> _ItemBuilder:
        return self.build

    def deliver(self, results: Iterator[Any], builder: Any) -> Iterator[tuple[Any, Any]]:
        # Items of unknown kinds cannot be marked as padding, so an empty part is passed over.
        parts = (result for result in results if not isinstance(result, Parcel) or result.work.rows)
        return ((result, getattr(result, "value", None)) for result in parts)

    def _identity(self) -> dict[str, Any]:
        dataset = self.build.dataset
        return {"samples": None if is_stream(dataset) else len(dataset), "seed": self.seed, "shuffle": self.shuffle}

    def state(self, cursor: Cursor) -> dict[str, Any]:
        return {"version": STATE_VERSION, "identity": self._identity(), **cursor.save(None)}

    def restore(self, cursor: Cursor, state: Mapping[str, Any]) -> None:
        check_version(state)
        if changed := differences(state["identity"], self._identity()):
            raise DataError(f"The saved state is another loader's ({'; '.join(changed)}). Start afresh without it.")
        cursor.restore(state, None)
        warn_if_resized(state, cursor.feed.batch_sizes)
