"""What the workers of a `Loader` run, and its view of PyTorch's samplers."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from datamodules.errors import DataError
from datamodules.loading.pipeline import Parcel
from datamodules.samplers.feeds import Feed, Work
from datamodules.samples.epochs import Epochs, listeners, tell
from datamodules.seeds import derive, derive_each, kept_globals, seed_globals
from datamodules.workers.pool import PoolOptions

_SHARDING = "num_replicas", "world_size", "rank"


@dataclass(eq=False)
class ItemPipeline:
    """`dataset` is None for a stream, whose items come with the work. With `keyed`, their keys come with it."""

    dataset: Any
    join: Callable[[list[Any]], Any]
    pool: PoolOptions
    epochs: Epochs
    keyed: bool
    key: object

    def __call__(self, work: Work) -> Parcel:
        self.epochs.tell(work.epoch)
        with kept_globals():
            items = work.items if self.dataset is None else [self._item(*pair) for pair in self._keys(work)]
            seed_globals(work.seed)
            return Parcel(replace(work, items=None), collated=self.join(items or []))

    def _item(self, key: Any, seed: int) -> Any:
        seed_globals(seed)
        return self.dataset[key]

    def _keys(self, work: Work) -> Iterable[tuple[Any, int]]:
        if not self.keyed:
            return zip(work.rows, work.seeds)
        pairs = zip(work.items or (), work.seeds)
        return (pair for keys, seed in pairs for pair in zip(keys, derive_each(seed, numbers=range(len(keys)))))

    def deliver(self, results: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
        return ((result, getattr(result, "collated", None)) for result in results)


def evened(feed: Feed, epoch: int, step: int, *, lends: bool, repeats: bool) -> Iterator[Work]:
    """The works, where this rank may have no part of the last batch. Items of unknown kinds cannot be padding.

    If it `lends`, the batch before holds one of its items back. Failing that, it `repeats` one or has a step less.
    """
    before = None
    for work in feed.works(epoch, step):
        # A pass that is resumed at its last step has not seen the one before.
        lender = (before or next(feed.works(epoch, step - 1))) if lends and not work.rows and (before or step) else None
        if lender and len(lender.rows) > 1:
            before, work = before and _part(lender, slice(-1)), replace(_part(lender, slice(-1, None)), seed=work.seed)
        if before:
            yield before
        if not work.rows and repeats:
            work = replace(work, rows=[0 if work.items else work.seed % (feed.samples or 1)], seeds=[work.seed])
        before = work if work.rows else None
    if before:
        yield before


def _part(work: Work, part: slice) -> Work:
    items = work.items and work.items[part]
    return replace(work, rows=work.rows[part], seeds=work.seeds[part], items=items, keep=(0, None))


class Keys:
    """A sampler or batch sampler as a stream of lists of keys, which depends on the epoch and not on earlier passes."""

    def __init__(self, sampler: Any, *, batched: bool) -> None:
        self._sampler, self._batched, self._epoch = sampler, batched, 0
        self.seed: int | None = None
        """Takes the place of the sampler's own, where ranks must agree on its order."""

    def nested(self) -> Iterator[Any]:
        sampler = self._sampler
        while sampler is not None:
            yield sampler
            sampler = getattr(sampler, "sampler", None)

    @property
    def own_rank(self) -> int | None:
        """That of a sampler which shards itself, as DistributedSampler does."""
        sharded = (each for each in self.nested() if any(hasattr(each, name) for name in _SHARDING))
        return next((getattr(each, "rank", None) or 0 for each in sharded), None)

    @property
    def length(self) -> int | None:
        with contextlib.suppress(TypeError, NotImplementedError):
            return len(self._sampler)
        return None

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        for each in listeners(self.nested()):
            tell(each, epoch)

    def _reseeded(self, sampler: Any) -> Any:
        """A generator of its own would go on from the last pass, which a resumed run has not made."""
        own, inner = getattr(sampler, "generator", None), getattr(sampler, "sampler", None)
        changes = {} if inner is None or (other := self._reseeded(inner)) is inner else {"sampler": other}
        if isinstance(own, torch.Generator):
            seed = own.initial_seed() if self.seed is None else self.seed
            changes["generator"] = torch.Generator(own.device).manual_seed(derive(seed, self._epoch))
        if changes:
            vars(sampler := copy.copy(sampler)).update(changes)
        return sampler

    def __iter__(self) -> Iterator[list[Any]]:
        for keys in self._reseeded(self._sampler):
            if self._batched and not (isinstance(keys, Iterable) and (keys := list(keys))):
                raise DataError(
                    f"`batch_sampler` gave {keys!r}. Let it give lists of indices, or pass it as `sampler`."
                )
            yield keys if self._batched else [keys]
