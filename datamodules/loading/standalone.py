"""The loader on its own, for any dataset."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from datamodules import lightning
from datamodules.errors import DataError, SettingError
from datamodules.fields.collate import collate as default_collate
from datamodules.loading.failures import Failures
from datamodules.loading.identity import Identity, differences
from datamodules.loading.items import ItemPipeline, Keys, evened
from datamodules.loading.loader import TrainingLoader
from datamodules.loading.position import Course, Cursor, State
from datamodules.loading.streams import StreamFeed
from datamodules.samplers.base import ShuffleSampler
from datamodules.samplers.feeds import Feed, ResumableFeed, TrainingFeed, Work
from datamodules.samplers.plan import Job, Shape
from datamodules.samples.datasets import is_stream
from datamodules.samples.epochs import Epochs, listeners
from datamodules.seeds import default_seed, derive, kept_globals, seed_globals
from datamodules.settings import check_count
from datamodules.workers.pool import PoolOptions
from datamodules.workers.tuning import AUTO, Choice, Tuning, check_workers, default_workers
from datamodules.world import World

_NO_SHAPE = Shape((0, 0))


def _setting(name: str, check: Callable[[str, Any], None] = lambda name, value: None) -> Any:
    def change(loader: "Loader", value: Any) -> None:
        check(name, value)
        setattr(loader._items, name, value)

    return property(lambda loader: getattr(loader._items, name), change)


class Loader(TrainingLoader):
    """Batches of any dataset, images or not, with or without a Trainer.

    It shards itself under `torch.distributed`, seeds each item's randomness, calls the dataset's `set_epoch`, and
    resumes through `state_dict` and `load_state_dict`. `batch_size`, `drop_last`, `shuffle`, `shard` and `num_workers`
    may be assigned between passes.

    Args:
        dataset: Map-style or iterable.
        batch_size: Per device.
        shuffle: A new order each pass. An iterable dataset must shuffle itself.
        drop_last: Drop the short last batch. If it is kept, all ranks still take equally many steps.
        collate: Takes the list of items. The default stacks arrays and numbers through any nesting of mappings
            and sequences, and leaves text and ragged values as lists.
        numpy: Make the default give NumPy arrays, not tensors.
        num_workers: Worker processes. 0 loads in this one, and "auto" tunes the number during the first steps.
        seed: By default the one given to `seed_everything`, else 0.
        shard: False gives every rank all the batches.
        sampler: A PyTorch sampler, or any iterable of indices. One that has `rank` is not sharded again.
        batch_sampler: An iterable of lists of indices. The ranks take its batches in turn.
        pin_memory: Give batches in pinned memory, if there is a GPU.
        collate_fn: PyTorch's name for `collate`.
        prefetch_factor: Batches that each worker keeps ready. 2 by default.
        persistent_workers: Keep workers between passes. They do not see later changes to the dataset.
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
        num_workers: int | str = 0,
        seed: int | None = None,
        shard: bool = True,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Iterable[Any]] | None = None,
        pin_memory: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        prefetch_factor: int | None = None,
        persistent_workers: bool = True,
    ) -> None:
        if not is_stream(dataset) and not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
            raise SettingError(f"dataset={dataset!r} is neither indexable nor iterable.")
        if collate is not None and collate_fn is not None:
            raise SettingError("`collate` and `collate_fn` are the same setting. Give one.")
        check_count("prefetch_factor", prefetch_factor, optional=True)
        join = collate or collate_fn or functools.partial(default_collate, numpy=numpy)
        pool = PoolOptions(0, prefetch_factor or 2, persistent_workers, pin_memory and torch.cuda.is_available())
        self._items = _Items(dataset, join, pool, sampler, batch_sampler, default_seed(seed), shuffle, drop_last, shard)
        self.batch_size, self.num_workers = batch_size, num_workers
        self._items.check()
        super().__init__(self._items)

    batch_size = _setting("batch_size", check_count)
    num_workers = _setting("num_workers", check_workers)
    drop_last, shuffle, shard = _setting("drop_last"), _setting("shuffle"), _setting("shard")

    @property
    def collate_fn(self) -> Callable[[list[Any]], Any]:
        return self._items.join

    def count(self) -> int:
        """The number of batches. An iterable without a length is read once for it, and `len(loader)` then works."""
        if self._items.make_course().feed().length is None:
            self._items.count()
        return len(self)

    def count_planned(self) -> int:
        if (keys := self._items.keys) is None:
            return super().count_planned()
        # Running the user's sampler could disturb the pass that is reading it.
        count = keys.length if self._items.batch_sampler is None else len(self._items.dataset)
        if count is None:
            raise TypeError("This sampler does not say how long it is.")
        return math.ceil(count / self._items.sharing_world().devices)

    def _samplers(self) -> list[Any]:
        return listeners(self._items.keys.nested()) if self._items.keys else []

    def _works(self, feed: Feed, epoch: int, step: int) -> Iterator[Work]:
        if self._items.sharing_world().devices == 1:
            return feed.works(epoch, step)
        # Under a Trainer, training keeps the batches of one device, and evaluation repeats nothing.
        run = lightning.asker(self._items)
        fits = run is not None and run.trainer.training
        return evened(feed, epoch, step, lends=not fits, repeats=fits or run is None)

    def join(self, device: torch.device | None, broadcast: Callable[[Any], Any], shards: bool) -> None:
        super().join(device, broadcast, shards)
        self.shard = self.shard and (shards or self._items.keys is None)


@dataclass(eq=False)
class _Items:
    """Stands in for the DataModule."""

    dataset: Any
    join: Callable[[list[Any]], Any]
    pool: PoolOptions
    sampler: Any
    batch_sampler: Any
    shared_seed: int
    shuffle: bool
    drop_last: bool
    shard: bool
    batch_size: int = 1
    num_workers: int | str = 0
    counted: int | None = None

    def __post_init__(self) -> None:
        self.bad_files, self.plain_cursor = Failures(), Cursor()
        self._course: Course | None = None
        self._tuning: Tuning | None = None
        given = self.sampler if self.batch_sampler is None else self.batch_sampler
        self.keys = None if given is None else Keys(given, batched=self.batch_sampler is not None)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_course": None}

    def check(self) -> None:
        given = {"shuffle": self.shuffle or None, "sampler": self.sampler, "batch_sampler": self.batch_sampler}
        orders = {name: value for name, value in given.items() if value is not None}
        for name, value in orders.items():
            if is_stream(self.dataset):
                raise SettingError(f"`{name}` cannot reorder an iterable dataset. Shuffle inside the dataset.")
            if name != "shuffle" and (not isinstance(value, Iterable) or isinstance(value, Iterator)):
                raise SettingError(f"{name}={value!r} must be a PyTorch sampler or a list, which each pass reads anew.")
        if len(orders) > 1:
            raise SettingError(f"{' and '.join(f'`{name}`' for name in orders)} each set the order. Give one.")
        if self.batch_sampler is not None and self.batch_size != 1:
            raise SettingError(f"batch_size={self.batch_size} and `batch_sampler` each set the size. Give one.")

    def dataset_of(self, *_: Any) -> Any:
        return self.dataset

    def find_seed(self) -> int:
        return self.shared_seed

    def find_world(self) -> World:
        return lightning.find_world(self)

    def sharing_world(self) -> World:
        """The ranks that divide the batches among them."""
        run = lightning.current(self)
        if self.keys and (self.keys.own_rank is not None or (run is not None and not run.shards_samplers)):
            return World()
        return self.find_world() if self.shard else World()

    def identify(self, split: str) -> Identity | None:
        if self.sharing_world().processes == 1:
            return None
        return {"samples": None if is_stream(self.dataset) else len(self.dataset)}

    def epoch_listeners(self) -> list[Any]:
        return listeners([self.dataset])

    def find_device(self, given: torch.device | None) -> torch.device:
        return given or torch.device("cpu")

    def count(self) -> None:
        source = self.keys or self.dataset
        if isinstance(source, Iterator):
            raise SettingError("Counting would use up this iterator. Pass an object that can be iterated again.")
        with kept_globals():
            seed_globals(self.shared_seed)
            self.counted = sum(1 for _ in source)

    def make_course(self) -> Course:
        self.check()
        count, seed = None if is_stream(self.dataset) else len(self.dataset), self.shared_seed
        if count == 0:
            raise DataError(f"{type(self.dataset).__name__} is empty.")
        rank, length = (self.keys.own_rank, self.keys.length) if self.keys else (None, None)
        world = self.sharing_world()
        if self.keys:
            self.keys.seed = seed if world.devices > 1 else None
        how = count, length or self.counted, self.batch_size * world.devices, self.shuffle, self.drop_last, world
        if self._course is None or self._course.key != (how, seed):
            facts = {"version": 1, "identity": {"samples": count, "seed": seed, "shuffle": self.shuffle}}
            plan = functools.partial(_plan, self.keys or self.dataset, *how)
            self._course = Course((how, seed), derive(seed, rank) if rank else seed, plan, lambda: facts)
        return self._course

    def accept_state(self, state: State) -> bool:
        if changed := differences(state["identity"], self.make_course().facts()["identity"]):
            raise DataError(f"The saved state is another loader's ({'; '.join(changed)}). Start afresh without it.")
        return False

    def make_pool_options(self, *_: Any) -> PoolOptions:
        if self.num_workers != AUTO:
            return replace(self.pool, workers=int(self.num_workers))
        self._tuning = self._tuning or Tuning(Choice(default_workers(self.find_world()), self.pool.prefetch))
        return replace(self.pool, workers=self._tuning.start.workers, tuning=self._tuning)

    def make_pipeline(self, *_: Any, **__: Any) -> ItemPipeline:
        dataset = None if is_stream(self.dataset) else self.dataset
        epochs, key = Epochs([dataset], self.shared_seed), (self.shared_seed, dataset is not None and len(dataset))
        return ItemPipeline(dataset, self.join, self.make_pool_options(), epochs, self.keys is not None, key)


def _plan(
    source: Any,
    count: int | None,
    length: int | None,
    size: int,
    shuffle: bool,
    drop_last: bool,
    world: World,
    seed: int,
) -> ResumableFeed:
    if count is None or isinstance(source, Keys):
        return StreamFeed(source, size, _NO_SHAPE, seed, world, drop_last, counted=length)
    job = Job(np.zeros(count, np.int8), np.arange(count), size, _NO_SHAPE, seed)
    return TrainingFeed(ShuffleSampler(shuffle=shuffle, drop_last=drop_last), job, world)
