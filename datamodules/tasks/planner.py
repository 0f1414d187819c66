"""From a DataModule's settings to the steps of each pass, and to its position in them."""

import contextlib
import copy
import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from datamodules.augment.mosaic import PARTNERS
from datamodules.errors import (
    DataError,
    SettingError,
    some,
)
from datamodules.lightning import Run, current, find_world
from datamodules.lightning.memory import DIGEST, Memory
from datamodules.loading.failures import Failures
from datamodules.loading.identity import of_shards
from datamodules.loading.pipeline import Pipeline
from datamodules.loading.position import VERSION, Course, Cursor, State, differences
from datamodules.loading.streams import StreamFeed, stream_choices
from datamodules.prediction.gatherer import Gatherer
from datamodules.samplers.base import Sampler
from datamodules.samplers.feeds import EvaluationFeed, Feed, ResumableFeed, ShardEvaluationFeed, TrainingFeed
from datamodules.samplers.nesting import changes_size, gives_whole_batches, uses_labels
from datamodules.samplers.plan import Job, Shape, check_batch_size, rows_of
from datamodules.samplers.tiles import TileFeed
from datamodules.samples.catalog import Catalog
from datamodules.samples.epochs import listeners
from datamodules.samples.table import Paths, Samples
from datamodules.samples.tiles import REGION, rows_by_image
from datamodules.seeds import default_seed
from datamodules.settings import contents, describe
from datamodules.tasks.pipelines import datasets_of, make_pipeline
from datamodules.workers.pool import PoolOptions
from datamodules.workers.tuning import AUTO, Choice, Tuning, default_workers
from datamodules.world import World, numa_cores

if TYPE_CHECKING:
    from datamodules.tasks.base import DataModule

Mined = dict[int, np.ndarray | None]
"""Hard negatives, by the first epoch that they apply to."""


class Planner:
    """What a DataModule's loaders ask. Whatever it gives them is a snapshot, which later changes do not reach.

    Attributes:
        shared_seed: Rank 0's, or the checkpoint's.
        gatherer: While `predict` runs, what knows the steps that are left.
    """

    def __init__(self, dm: "DataModule") -> None:
        self.dm, self.plain_cursor, self.bad_files = dm, Cursor(), Failures()
        self.hard_negatives: Mined = {}
        self.tunings: dict[str, Tuning] = {}
        self.shared_seed: int | None = None
        self.gatherer: Gatherer | None = None
        self._course: Course | None = None
        self._was_fitted = False

    def __getstate__(self) -> dict[str, Any]:
        own = {name: copy.deepcopy(vars(self)[name]) for name in ("plain_cursor", "bad_files")}
        return vars(self) | own | {"hard_negatives": dict(self.hard_negatives), "_course": None, "tunings": {}}

    # The job

    @property
    def trainer(self) -> Any:
        return self.dm.trainer

    @property
    def sampler(self) -> Sampler | None:
        return self.dm.sampler

    @property
    def run(self) -> Run | None:
        return current(self)

    def begin_run(self, stage: str | None) -> None:
        if (run := self.run) is not None and (stage == "fit" or self.shared_seed is None):
            self.shared_seed = run.trainer.strategy.broadcast(default_seed(self.dm.seed))
        if run is not None and stage == "fit":
            if self._was_fitted and run.is_fresh:
                self.hard_negatives.clear()
            self._was_fitted = True

    def find_world(self) -> World:
        return find_world(self)

    def find_seed(self) -> int:
        return default_seed(self.dm.seed if self.shared_seed is None else self.shared_seed)

    def find_device(self, given: torch.device | None = None) -> torch.device:
        # `given` is the device that Fabric chose for a loader.
        if (run := self.run) is None:
            return given or torch.device(self.dm.device or "cpu")
        chosen = run.trainer.strategy.root_device
        return chosen if chosen.type == "cuda" else torch.device("cpu")

    def make_pool_options(self, split: str = "train", device: torch.device | None = None) -> PoolOptions:
        world, device, tuning = self.find_world(), self.find_device(device), None
        workers = default_workers(world) if self.dm.num_workers in (None, AUTO) else int(self.dm.num_workers or 0)
        if self.dm.num_workers == AUTO:
            start = Choice(workers, self.dm.prefetch)
            if (tuning := self.tunings.get(split)) is None or tuning.start != start:
                tuning = self.tunings[split] = Tuning(start)
        pin = device.type == "cuda" if self.dm.pin_memory is None else self.dm.pin_memory and torch.cuda.is_available()
        cores = frozenset(numa_cores(world, device) if self.dm.numa else ())
        return PoolOptions(
            workers, self.dm.prefetch, self.dm.persistent_workers, pin, self.dm.start_method, cores, tuning
        )

    def identify(self, split: str) -> dict[str, Any]:
        # What must be the same on all the ranks that share the split.
        catalog = self.dm.read_catalog()
        table = catalog.table(split)
        return {"samples": len(table), DIGEST: catalog.digest(split), **of_shards(table)}

    def dataset_of(self, split: str, name: str | None = None) -> Any:
        catalog = self.dm.read_catalog()
        if catalog.is_stream(split):
            return catalog.table(split).stream
        return Paths(catalog.table(split), None if name is None else catalog.sets(split).get(name))

    def epoch_listeners(self, **_: Any) -> list[Any]:
        return listeners(datasets_of(self.dm.read_catalog().table("train")))

    # Passes

    def make_course(self) -> Course:
        self.dm.check_settings()
        catalog, world, sampler, seed = (
            self.dm.read_catalog(),
            self.find_world(),
            self.dm.make_sampler(),
            self.find_seed(),
        )
        by_label = uses_labels(sampler) and not catalog.is_sharded("train")
        table = self.dm.catalog_reader.labelled("train") if by_label else catalog.table("train")
        size, shape = self._global_size(world), self.dm.make_shape(training=True)
        check_batch_size("batch_size" if self.dm.batch_size else "global_batch_size", self.dm.batch_size or size)
        how = (
            world,
            size,
            shape,
            world.devices if self.dm.batch_size else 1,
            self.dm.mixup is not None,
            PARTNERS if self.dm.make_augment().mosaic else 0,
            self.dm.sharded_stream,
        )
        key = table, seed, how, contents(sampler) or id(self.dm.sampler)
        if self._course is None or self._course.key != key:
            plan = functools.partial(_training_feed, table, catalog.sets("train"), sampler, self.hard_negatives, *how)
            facts = functools.partial(_facts, catalog, sampler, shape, seed, self.hard_negatives)
            self._course = Course(key, seed, plan, facts)
        return self._course

    def make_evaluation_feed(self, split: str, name: str | None = None) -> Feed:
        feed, gatherer = self.make_whole_feed(split, name), self.gatherer
        return gatherer.remaining(feed) if gatherer is not None and gatherer.split == split else feed

    def make_whole_feed(self, split: str, name: str | None = None) -> Feed:
        self.dm.checkpoint_memory.suit_model()
        self.dm.check_settings()
        catalog, world, full = self.dm.read_catalog(), self.find_world(), self.dm.pad_label is not None
        table, size, shape = (
            catalog.table(split),
            self._evaluation_batch_size(world),
            self.dm.make_shape(training=False),
        )
        if gives_whole_batches(self.dm.sampler):
            if self.dm.eval_batch_size is not None or self.dm.make_augment().crop_mode != "own":
                size = self.dm.eval_batch_size * world.devices if self.dm.eval_batch_size else self._global_size(world)
            world = World()
        if full or table.stream is not None:
            check_batch_size("eval_batch_size" if self.dm.eval_batch_size else "batch_size", size)
        if table.stream is not None:
            size *= world.devices
            return StreamFeed(
                table.stream, size, shape, self.find_seed(), world, full=full, sharded=self.dm.sharded_stream
            )
        if name is not None and name not in catalog.sets(split):
            raise SettingError(f"The {split} split no longer has the set {name!r}. Ask for its loaders again.")
        rows = range(len(table)) if name is None else catalog.sets(split)[name]
        if REGION in table.columns:
            images = [own for own in rows_by_image(table) if own.start in rows]
            return TileFeed(images, size, shape, self.find_seed(), world, full=full)
        kind = EvaluationFeed if table.shards is None else ShardEvaluationFeed
        return kind(rows, size, shape, self.find_seed(), world, full=full)

    def _evaluation_batch_size(self, world: World) -> int:
        if self.dm.eval_batch_size is None and self.dm.make_augment().crop_mode == "own":
            return 1  # more would be padded to the largest, which changes what a model sees at the edges
        return self.dm.eval_batch_size or max(self._global_size(world) // world.devices, 1)

    def _global_size(self, world: World) -> int:
        return self.dm.batch_size * world.devices if self.dm.batch_size else self.dm.global_batch_size or 0

    def make_pipeline(
        self, split: str, *, training: bool, substitutes: np.ndarray | None = None, device: torch.device | None = None
    ) -> Pipeline:
        if not training:
            self.dm.checkpoint_memory.check_evaluation(split)
        return make_pipeline(self.dm, split, training=training, substitutes=substitutes, device=device)

    # The position

    def position(self) -> dict[str, Any]:
        run = self.run
        if run is not None and self in run.cursors:
            return run.cursors[self].state_at(self, run.applied)
        if run is None and "train" in self.dm.read_catalog():
            with contextlib.suppress(SettingError):  # settings that cannot train have no position
                return self.plain_cursor.state(self)
        return {"version": 1}

    def accept_state(self, state: State) -> bool:
        self.dm.catalog_reader.adopt_classes(list(state["classes"]), resuming=True)
        reader = self.dm.catalog_reader
        if reader.checkpoint_split is None and not reader.was_trained_on(state):  # it may be of an earlier split
            self.dm.checkpoint_memory.follow(Memory.of(state))
        if self.dm.seed is None:
            self.shared_seed = state["identity"]["seed"]
        changed = differences(state["identity"], self.make_course().facts()["identity"])
        if changed and self.dm.on_changed_data == "raise":
            raise DataError(
                "Cannot resume exactly, because this is not what the checkpoint was trained on:\n  "
                + "\n  ".join(changed)
                + "\nUndo the change, or set on_changed_data='restart' to begin the saved epoch afresh."
            )
        self.hard_negatives.clear()
        for epoch, rows in () if changed else state["negatives"].items():
            self.hard_negatives[epoch] = None if rows is None else rows.cpu().numpy()
        return bool(changed)


def mined_for(mined: Mined, epoch: int) -> np.ndarray | None:
    return mined.get(max((first for first in mined if first <= epoch), default=-1))


def _training_feed(
    table: Samples,
    sources: Mapping[str, range],
    sampler: Sampler,
    mined: Mined,
    world: World,
    size: int,
    shape: Shape,
    batch_factor: int,
    pairs: bool,
    partners: int,
    sharded: bool,
    seed: int,
) -> ResumableFeed:
    if table.stream is not None and partners:
        raise SettingError("`mosaic` draws further samples from anywhere in the data, which a stream cannot give.")
    if table.stream is not None:
        (drop_last, limit), world = stream_choices(sampler), World() if gives_whole_batches(sampler) else world
        return StreamFeed(table.stream, size, shape, seed, world, drop_last, pairs, sharded=sharded, limit=limit)
    if size < world.devices and not gives_whole_batches(sampler):
        raise SettingError(f"global_batch_size={size} is smaller than the {world.devices} devices. Raise it.")
    if table.shards is not None and partners:
        raise SettingError("`mosaic` draws further samples from anywhere in the data, which ShardSampler cannot give.")
    rows, place = rows_of(table, range(len(table))), (world.devices, world.nodes, world.rank // world.per_node)
    job = Job(table.first_labels, rows, size, shape, seed, table.names, dict(sources), batch_factor, *place)
    negatives = functools.partial(mined_for, mined)
    return TrainingFeed(sampler, replace(job, table=table), world, pairs=pairs, partners=partners, negatives=negatives)


def _facts(catalog: Catalog, sampler: Sampler, shape: Shape, seed: int, mined: Mined) -> dict[str, Any]:
    """The "identity" is what must be the same for a saved position to mean anything."""
    identity = {
        "classes": some(catalog.classes),
        "training samples": len(catalog.table("train")),
        DIGEST: catalog.digest("train"),
        "sampler": describe(sampler),
        "image size": list(shape.size) if changes_size(sampler) else None,
        "seed": seed,
        **of_shards(catalog.table("train")),
    }
    negatives = {epoch: None if rows is None else torch.from_numpy(rows) for epoch, rows in mined.items()}
    return {"version": VERSION, "classes": list(catalog.classes), "identity": identity, "negatives": negatives}
