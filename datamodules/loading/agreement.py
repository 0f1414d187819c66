"""Ranks take slices of one plan, which is right only if they have the same seed and the same data.

A Trainer asks its loaders on every rank, so they can gather. In a plain loop a rank may be the only one that iterates.
There they leave notes in the process group's store, and none waits long for another.
"""

import contextlib
import json
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch.distributed as dist

from datamodules import lightning
from datamodules.collectives import gather
from datamodules.errors import DataError
from datamodules.loading.identity import Identity, differences
from datamodules.world import World, is_distributed

PATIENCE = 5.0
"""The seconds that a rank waits for another's note."""


class Sharer(Protocol):
    shared_seed: Any

    def find_seed(self) -> int: ...

    def find_world(self) -> World: ...

    def identify(self, split: str) -> Identity | None:
        """None if the ranks do not share it."""


def _shared(owner: Sharer, split: str) -> Identity | None:
    return owner.identify(split) if is_distributed() and owner.find_world().processes > 1 else None


def _disagreement(split: str, own: Identity, rank: int, other: Identity) -> DataError:
    return DataError(
        f"The ranks do not load the same {split} data, so their shares would repeat some samples and miss others:\n  "
        + "\n  ".join(differences(own, other, (f"rank {dist.get_rank()} has", f"rank {rank} has")))
        + "\nGive every rank all the data and one seed. If each has data of its own, use Loader(shard=False), or "
        "sharded_stream=True for a stream."
    )


def agree_together(owner: Sharer, split: str) -> None:
    """Every rank calls it. They take the first one's seed, and all raise if their data differs."""
    if (identity := _shared(owner, split)) is None:
        return
    world = owner.find_world()
    seeds, identities = zip(*gather((owner.find_seed(), identity), World(dist.get_rank(), world.processes)))
    for rank, other in enumerate(identities):
        if differences(identity, other):
            raise _disagreement(split, identity, rank, other)
    if seeds[0] != owner.find_seed():
        owner.shared_seed = seeds[0]


@dataclass
class _Notes:
    """This rank's, about one split of one kind of owner.

    Attributes:
        seeds: For each size of data, the seed that the ranks use in place of each of its own.
        passes: The data and seed of its passes, with the latest last.
    """

    seeds: dict[object, dict[int, int]] = field(default_factory=dict)
    passes: list[Identity] = field(default_factory=list)


_notes: weakref.WeakKeyDictionary[Any, dict[str, _Notes]] = weakref.WeakKeyDictionary()


def _topic(owner: Sharer, split: str) -> tuple[str, _Notes]:
    topic = f"datamodules/agreement/{type(owner).__name__}/{split}"
    return topic, _notes.setdefault(dist.group.WORLD, {}).setdefault(topic, _Notes())


def _store() -> Any:
    return dist.distributed_c10d._get_default_store()


def _soon(condition: Callable[[], Any]) -> bool:
    end = time.monotonic() + PATIENCE
    while not (holds := condition()) and time.monotonic() < end:
        time.sleep(0.02)
    return bool(holds)


def agree_on_seed(owner: Sharer, split: str) -> Identity | None:
    """The n-th seed that a rank has for some data becomes rank 0's n-th, or if that is late, the earliest rank's."""
    if lightning.current(owner) or (identity := _shared(owner, split)) is None:  # a Trainer's ranks agree together
        return None
    (topic, notes), own = _topic(owner, split), owner.find_seed()
    seeds = notes.seeds.setdefault(identity["samples"], {})
    with contextlib.suppress(RuntimeError):  # the store ends with the rank that serves it
        if own not in seeds:
            key = f"{topic}/seed/{identity['samples']}/{len(set(seeds.values()))}"
            _soon(lambda: dist.get_rank() == 0 or _store().check([key]))
            agreed = int(_store().compare_set(key, "", str(own)))
            seeds |= {own: agreed, agreed: agreed}
        owner.shared_seed = seeds[own]
    return {**identity, "seed": owner.find_seed()}


def begin_pass(owner: Sharer, split: str) -> Callable[[], None]:
    """Agree on the seed, and tell of this pass. Gives a check that raises if another rank is on a different one."""
    if (own := agree_on_seed(owner, split)) is None:
        return lambda: None
    (topic, notes), other, is_proven = _topic(owner, split), int(dist.get_rank() == 0), False
    notes.passes = [*(each for each in notes.passes if each != own), own]
    with contextlib.suppress(RuntimeError):
        _store().set(f"{topic}/{dist.get_rank()}", json.dumps(notes.passes))

    def conflict() -> Identity | None:
        nonlocal is_proven
        theirs = json.loads(_store().get(key)) if _store().check([key := f"{topic}/{other}"]) else []
        is_proven = any(not differences(own, each) for each in theirs)
        if is_proven or not theirs:
            return None
        # If its last pass is one that this rank has made too, over other data, then this rank is iterating alone.
        last = theirs[-1]
        is_known = any(not differences(each, last) for each in notes.passes)
        return None if is_known and differences({**own, "seed": last["seed"]}, last) else last

    def check() -> None:
        with contextlib.suppress(RuntimeError):
            if not is_proven and not _soon(lambda: conflict() is None) and (last := conflict()):
                raise _disagreement(split, own, other, last)

    return check
