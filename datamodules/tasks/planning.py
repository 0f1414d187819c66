"""From a DataModule's settings to what one pass runs on: a course, a feed and a pipeline."""

import contextlib
import copy
import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch

from datamodules import trainer
from datamodules.cache.checked import CheckedJpegs
from datamodules.cache.entry import Codec
from datamodules.cache.files import cache_root
from datamodules.cache.folder import COMPACT_MAX_SIDE, Cache
from datamodules.decoding.pixels import Pixels
from datamodules.errors import DataError, DataModulesError, SettingError, some
from datamodules.fields.image import Image
from datamodules.fields.numbers import Extra
from datamodules.loading.failures import Failures
from datamodules.loading.identity import of_shards
from datamodules.loading.pipeline import EXTRA, Pipeline
from datamodules.loading.position import Course
from datamodules.loading.statistics import measure
from datamodules.loading.streams import StreamFeed, stream_choices
from datamodules.pixels import foreign
from datamodules.pixels.augment import Augment
from datamodules.pixels.device_rendering import jpeg_decoder
from datamodules.pixels.foreign import Hook
from datamodules.pixels.multiview import Views
from datamodules.pixels.recipe import Recipe
from datamodules.samplers.base import Sampler, ShuffleSampler
from datamodules.samplers.feeds import EvaluationFeed, Feed, ResumableFeed, TrainingFeed
from datamodules.samplers.nesting import changes_size, gives_whole_batches, uses_labels
from datamodules.samplers.plan import Job, Shape, check_batch_size
from datamodules.seeds import DRAWS, default_seed
from datamodules.settings import as_size, check_count, contents, describe, snapshot
from datamodules.sources.catalog import Catalog
from datamodules.sources.datasets import Items
from datamodules.sources.epochs import Epochs, listeners
from datamodules.sources.request import Request
from datamodules.sources.samples import Samples
from datamodules.tasks.data import Data
from datamodules.tasks.options import PerSplit, for_split
from datamodules.workers.pool import PoolOptions
from datamodules.workers.tuning import AUTO, Choice, Tuning, default_workers
from datamodules.world import World, numa_cores

Mined = dict[int, np.ndarray | None]
"""Hard negatives, by the first epoch that they apply to."""


class Planning(Data):
    """Whatever these methods return is a snapshot: it does not refer back to the DataModule."""

    added_steps: list[tuple[tuple[str, ...] | None, Hook]]
    hard_negatives: Mined
    shared_seed: int | None = None
    """Rank 0's, or the checkpoint's."""
    _course: Course | None = None
    bad_files: Failures
    tunings: dict[str, Tuning]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_course": None, "tunings": {}, "bad_files": copy.deepcopy(self.bad_files)}

    def make_augment(self) -> Augment:
        """The recipe for one pass. Override it to give a task its own defaults, through `Augment.with_defaults`."""
        augment = snapshot(self.augment) or self._views().first or Augment()
        return augment.for_regression() if self._regresses() else augment

    def _regresses(self) -> bool:
        if (target := self.make_request().target) is None and self.given_classes is None:
            with contextlib.suppress(DataModulesError):  # serving needs no data, and any other use reports the fault
                target = self.read_catalog().target
        return target == "value"

    def without_data(self, split: str, classes: list[str]) -> Self:
        other = super().without_data(split, classes)
        other.target = "value" if self._regresses() else self.target
        return other

    def _views(self) -> Views:
        image = self.make_fields()["inputs"]
        assert isinstance(image, Image)
        return image.views

    def make_pixels(self) -> Pixels:
        return snapshot(self.pixels) or Pixels()

    def make_request(self) -> Request:
        request = super().make_request()
        return request if self.pixels is None else replace(request, formats=self.make_pixels().formats)

    @property
    def num_channels(self) -> int:
        """The channels of the inputs, for a model's `in_chans`. With `Pixels(channels="all")`, a file is read."""
        if (count := self.make_pixels().count) is None:
            catalog = self.read_catalog()
            count = self.make_pipeline("train" if "train" in catalog else catalog.splits()[0], training=False).channels
        if count is None:
            raise DataError("No file shows how many bands the data has. Give `Pixels` a list of `channels`.")
        return count

    def measure_channels(self, samples: int | None) -> tuple[tuple[float, ...], tuple[float, ...]]:
        check_count("samples", samples, optional=True)
        return measure(self.make_pipeline("train", training=False), samples)

    def make_sampler(self) -> Sampler:
        return snapshot(self.sampler) or ShuffleSampler()

    def make_shape(self, *, training: bool) -> Shape:
        own = self.augment and (self.augment.size if training else self.augment.eval_size)
        return Shape(as_size("image_size", own or self.image_size))

    def needs_every_sample(self, split: str) -> bool:
        return self.on_error == "raise"

    def takes_step(self, split: str, chosen: tuple[str, ...]) -> bool:
        # Whether a step that was added for the `chosen` splits applies to this one.
        return split in chosen

    def find_world(self) -> World:
        return trainer.find_world(self)

    def find_seed(self) -> int:
        return default_seed(self.seed if self.shared_seed is None else self.shared_seed)

    def identify(self, split: str) -> dict[str, Any]:
        # What must be the same on all the ranks that share the split.
        catalog = self.read_catalog()
        table = catalog.table(split)
        return {"samples": len(table), "digest of their names and labels": catalog.digest(split), **of_shards(table)}

    def _global_size(self, world: World) -> int:
        return self.batch_size * world.devices if self.batch_size else self.global_batch_size or 0

    def make_course(self) -> Course:
        self.check_settings()
        catalog, world, sampler, seed = self.read_catalog(), self.find_world(), self.make_sampler(), self.find_seed()
        table = self.labelled_table("train") if uses_labels(sampler) else catalog.table("train")
        size, shape = self._global_size(world), self.make_shape(training=True)
        check_batch_size("batch_size" if self.batch_size else "global_batch_size", self.batch_size or size)
        how = world, size, shape, world.devices if self.batch_size else 1, self.mixup is not None, self.sharded_stream
        key = table, seed, how, contents(sampler) or id(self.sampler)
        if self._course is None or self._course.key != key:
            plan = functools.partial(_training_feed, table, catalog.sets("train"), sampler, self.hard_negatives, *how)
            facts = functools.partial(_facts, catalog, sampler, shape, seed, self.hard_negatives)
            self._course = Course(key, seed, plan, facts)
        return self._course

    def evaluation_batch_size(self, world: World) -> int:
        if self.eval_batch_size is None and self.make_augment().crop_mode == "own":
            return 1  # more would be padded to the largest, which changes what a model sees at the edges
        return self.eval_batch_size or max(self._global_size(world) // world.devices, 1)

    def make_evaluation_feed(self, split: str, name: str | None = None) -> Feed:
        self.check_settings()
        catalog, world, full = self.read_catalog(), self.find_world(), self.pad_label is not None
        table, size, shape = catalog.table(split), self.evaluation_batch_size(world), self.make_shape(training=False)
        if gives_whole_batches(self.sampler):
            if self.eval_batch_size is not None or self.make_augment().crop_mode != "own":
                size = self.eval_batch_size * world.devices if self.eval_batch_size else self._global_size(world)
            world = World()
        if full or table.stream is not None:
            check_batch_size("eval_batch_size" if self.eval_batch_size else "batch_size", size)
        if table.stream is not None:
            size *= world.devices
            return StreamFeed(
                table.stream, size, shape, self.find_seed(), world, full=full, sharded=self.sharded_stream
            )
        if name is not None and name not in catalog.sets(split):
            raise SettingError(f"The {split} split no longer has the set {name!r}. Ask for its loaders again.")
        rows = range(len(table)) if name is None else catalog.sets(split)[name]
        return EvaluationFeed(rows, size, shape, self.find_seed(), world, full=full)

    def find_device(self, given: torch.device | None = None) -> torch.device:
        # `given` is the device that Fabric chose for a loader.
        if (run := trainer.current(self)) is None:
            return given or torch.device(self.device or "cpu")
        chosen = run.trainer.strategy.root_device
        return chosen if chosen.type == "cuda" else torch.device("cpu")

    def make_pool_options(self, split: str = "train", device: torch.device | None = None) -> PoolOptions:
        world, device, tuning = self.find_world(), self.find_device(device), None
        workers = default_workers(world) if self.num_workers in (None, AUTO) else int(self.num_workers or 0)
        if self.num_workers == AUTO:
            start = Choice(workers, self.prefetch)
            if (tuning := self.tunings.get(split)) is None or tuning.start != start:
                tuning = self.tunings[split] = Tuning(start)
        pin = device.type == "cuda" if self.pin_memory is None else self.pin_memory and torch.cuda.is_available()
        cores = frozenset(numa_cores(world, device) if self.numa else ())
        return PoolOptions(workers, self.prefetch, self.persistent_workers, pin, self.start_method, cores, tuning)

    def make_pipeline(
        self, split: str, *, training: bool, substitutes: np.ndarray | None = None, device: torch.device | None = None
    ) -> Pipeline:
        self.check_settings()
        table = self.read_catalog().table(split)
        wanted = self.make_fields() | {EXTRA + name: Extra(name) for name in self.extras}
        fields = {name: suited for name, field in wanted.items() if (suited := field.for_table(table))}
        # Training images that are read for evaluation take the validation split's transforms.
        role = "val" if split == "train" and not training else split
        transform, collate = for_split(self.transform, role), for_split(self.collate, role)
        hooks = [hook for splits, hook in self.added_steps if splits is None or self.takes_step(role, splits)]
        resizes = training and changes_size(self.sampler)
        if resizes and transform is not None:
            raise SettingError(
                "`transform` fixes the size, so a multi-scale sampler cannot. Use `augment` with `add_transform`."
            )
        self._check_used(role, transform)
        recipe = Recipe(
            self.make_augment(),
            training,
            table.names,
            transform,
            hooks,
            mixup=snapshot(self.mixup) if training else None,
            collate=collate,
            pad_label=None if training else self.pad_label,
            normalize=self.normalize,
            channels_last=self.channels_last,
            decode="cpu" if collate and self.decode == "device" else self.decode,
            device=torch.device("cpu") if collate else self.find_device(device),
            needs_pixels=resizes or ((self.augment is not None or self._views().has_recipes) and transform is None),
            followed=any(field.follows for field in fields.values()),
            regression=self._regresses(),
            counterpart=_counterpart(self.transform, role),
            pixels=self.make_pixels(),
        )
        if self.decode == "device":
            jpeg_decoder()
        cache, raises = self._cache(training=training), self.needs_every_sample(split)
        source = table if cache is None else table.for_caching({})
        stored = cache and (cache.folder, self.cache_gb, [store.edition for store in source.all_stores])
        key = table, contents((recipe, fields, stored, raises, self.timeout, substitutes, self.find_seed())) or object()
        hooks = [replace(hook, function=foreign.in_mode(hook.function, training=training)) for hook in hooks]
        recipe = replace(recipe, transform=foreign.in_mode(transform, training=training), hooks=hooks)
        fields = {name: field.bound(recipe) for name, field in fields.items()}
        checked = CheckedJpegs(cache_root(self.cache_dir)) if recipe.decode == "device" else None
        pool, epochs = self.make_pool_options(split, device), Epochs(_datasets(source), self.find_seed())
        self.bad_files.share(self.read_catalog().location())
        pipeline = Pipeline(
            source, fields, cache, checked, raises, self.timeout, substitutes, recipe, pool, key, epochs
        )
        if self.num_workers in (None, AUTO) and pipeline.only_copies(self.make_shape(training=training)):
            return replace(pipeline, pool=replace(pool, workers=0, tuning=None))
        return pipeline

    def _check_used(self, split: str, transform: Any) -> None:
        """`transform` and `augment` each take the other's place, which is easily overlooked."""
        augment = snapshot(self.augment) or Augment()
        self._views().check_replaces(self.augment)
        if split != "train":
            return
        if transform is not None and (unused := augment.changes(training=True)):
            raise SettingError(
                f"`transform` takes the place of `augment` in training, so {some(unused)} of `augment` would not be "
                "used. Leave that out, or add your step to `augment` with `add_transform`."
            )
        if transform is None and augment.backend == "timm" and self._regresses() and not augment.given("crop"):
            raise SettingError(
                "backend='timm' crops at random, which may change the numbers to regress. Use backend='fast', or "
                "choose that with crop='resized'."
            )

    def epoch_listeners(self, **_: Any) -> list[Any]:
        return listeners(_datasets(self.read_catalog().table("train")))

    def _cache(self, *, training: bool) -> Cache | None:
        if self.cache is None:
            return None
        compact = self.cache == "compact"
        codec = Codec(compact, self.cache_max_side or (COMPACT_MAX_SIDE if compact else None))
        if training or self.cache_eval or codec == Codec(False, None):
            return Cache(
                cache_root(self.cache_dir),
                self.read_catalog().location() + self.make_pixels().edition(),
                codec,
                self.cache_gb,
            )
        return None


def _counterpart(transform: PerSplit, split: str) -> Any:
    """The other side's transform, where training or evaluation is not named at all."""
    if not isinstance(transform, Mapping):
        return None
    if split == "train":
        return None if "train" in transform else for_split(transform, "val")
    return transform.get("train") if transform.keys().isdisjoint((split, "eval", "test", "val")) else None


def _datasets(table: Samples) -> list[Any]:
    return [store.dataset for store in table.stores if isinstance(store, Items) and table.stream is None]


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
    sharded: bool,
    seed: int,
) -> ResumableFeed:
    if table.stream is not None:
        (drop_last, limit), world = stream_choices(sampler), World() if gives_whole_batches(sampler) else world
        return StreamFeed(table.stream, size, shape, seed, world, drop_last, pairs, sharded=sharded, limit=limit)
    if size < world.devices and not gives_whole_batches(sampler):
        raise SettingError(f"global_batch_size={size} is smaller than the {world.devices} devices. Raise it.")
    rows, place = np.arange(len(table), dtype=np.int32), (world.devices, world.nodes, world.rank // world.per_node)
    job = Job(table.first_labels, rows, size, shape, seed, table.names, dict(sources), batch_factor, *place)
    return TrainingFeed(
        sampler, replace(job, table=table), world, pairs=pairs, negatives=functools.partial(mined_for, mined)
    )


def _facts(catalog: Catalog, sampler: Sampler, shape: Shape, seed: int, mined: Mined) -> dict[str, Any]:
    """The "identity" is what must be the same for a saved position to mean anything."""
    identity = {
        "classes": some(catalog.classes),
        "training samples": len(catalog.table("train")),
        "digest of their names and labels": catalog.digest("train"),
        "sampler": describe(sampler),
        "image size": list(shape.size) if changes_size(sampler) else None,
        "seed": seed,
        **of_shards(catalog.table("train")),
    }
    negatives = {epoch: None if rows is None else torch.from_numpy(rows) for epoch, rows in mined.items()}
    return {"version": DRAWS, "classes": list(catalog.classes), "identity": identity, "negatives": negatives}
