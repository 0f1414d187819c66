"""Builds a split's workers from a DataModule's settings."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from datamodules import checkpoint
from datamodules.errors import SettingError
from datamodules.loading import device, lightning
from datamodules.loading.builder import Builder
from datamodules.loading.cache import COMPACT_MAX_SIDE, Cache, cache_root
from datamodules.loading.cache_entry import Codec
from datamodules.loading.cores import MOST_DEFAULT_WORKERS, numa_cores, usable_cores
from datamodules.loading.cursor import Cursor
from datamodules.loading.feeds import Feed
from datamodules.loading.loader import Supplier
from datamodules.loading.opening import Opener
from datamodules.loading.reading import Reader
from datamodules.loading.workers import PoolOptions
from datamodules.options import for_split
from datamodules.samplers.nesting import changes_size
from datamodules.sources.datasets import Items
from datamodules.transforms import foreign
from datamodules.transforms.augment import Augment
from datamodules.transforms.recipe import Recipe

if TYPE_CHECKING:
    from datamodules.base import DataModule


class SplitSupplier(Supplier):
    def __init__(self, dm: "DataModule", split: str, *, training: bool) -> None:
        self.dm, self.split, self.training, self.failures = dm, split, training, dm.failures
        # Training images that are read for evaluation take the validation split's transforms.
        self._treated_as = "val" if split == "train" and not training else split

    def trainer(self) -> Any:
        return lightning.running(self.dm.trainer)

    def dataset(self) -> Any:
        return None if self.dm._catalog.is_stream(self.split) else self.dm.paths(self.split)

    def device(self) -> torch.device:
        trainer = self.trainer()
        chosen = torch.device(self.dm.device or "cpu") if trainer is None else trainer.strategy.root_device
        return chosen if chosen.type == "cuda" or trainer is None else torch.device("cpu")

    def pool_options(self) -> PoolOptions:
        dm, world = self.dm, self.dm._world
        workers = min(usable_cores(world), MOST_DEFAULT_WORKERS) if dm.num_workers is None else dm.num_workers
        pin = self.device().type == "cuda" if dm.pin_memory is None else dm.pin_memory and torch.cuda.is_available()
        cores = frozenset(numa_cores(world, self.device()) if dm.numa else ())
        return PoolOptions(workers, dm.prefetch, dm.persistent_workers, pin, dm.start_method, cores)

    def revision(self) -> object:
        dm = self.dm
        objects = dm._catalog.classes, dm.augment, dm.mixup, dm.transform, dm.collate, dm.sampler
        return len(dm._hooks), self.device(), dm._world, dm.normalize, dm.cache, *objects

    def recipe(self) -> Recipe:
        dm, training = self.dm, self.training
        transform = for_split(dm.transform, self._treated_as)
        hooks = [
            replace(hook, function=foreign.for_split(hook.function, training=training))
            for splits, hook in dm._hooks
            if splits is None or self._treated_as in splits
        ]
        recipe = Recipe(dm.augment or Augment(), training, foreign.for_split(transform, training=training), hooks)
        return dm._adapt_recipe(replace(recipe, normalize=dm.normalize, reduced=dm.decode == "reduced"))

    def opener(self) -> Opener:
        dm, samples = self.dm, self.dm._table(self.split)
        opener = Opener(samples, dm._layout.video)
        if dm.cache is None:
            return opener
        for store in samples.stores:
            if isinstance(store, Items):
                raise SettingError(
                    f"`cache` cannot tell when a {store.root} changes. Give its files as `data`, or set cache=None."
                )
        compact = dm.cache == "compact"
        codec = Codec(compact, dm.cache_max_side or (COMPACT_MAX_SIDE if compact else None))
        if self.training or dm.cache_eval or codec == Codec(False, None):
            opener.cache = Cache(cache_root(dm.cache_dir), dm._catalog.location(), codec, dm.cache_gb)
        return opener

    def builder(self, feed: Feed) -> Builder:
        dm, training, recipe = self.dm, self.training, self.recipe()
        resizes = training and changes_size(dm.sampler)
        if resizes and recipe.transform is not None:
            raise SettingError(
                "`transform` fixes the size, so a multi-scale sampler cannot. Use `augment` with `add_transform`."
            )
        if recipe.augment.backend == "timm" and (recipe.video or recipe.steps or not dm.normalize):
            raise SettingError("backend='timm' gives normalised single images. Use backend='fast' here.")
        if training and dm.mixup is not None and not dm._catalog.classes:
            raise SettingError(
                "`mixup` needs classes, but the training data has no labels. Pass `classes`, or mixup=None."
            )
        if dm.decode == "device":
            device.jpeg_decoder()
        raises = dm.on_error == "raise" or dm._is_scored(self.split)
        needs_pixels = resizes or (dm.augment is not None and recipe.transform is None)
        collate = for_split(dm.collate, self._treated_as)
        return Builder(
            Reader(self.opener(), recipe, raises, dm.timeout, feed.substitutes, needs_pixels),
            dm._layout,
            mixup=dm.mixup if training else None,
            masking=dm._masking,
            collate=collate,
            pad_label=None if training else dm.pad_label,
            finishes=collate is not None or (self.device().type == "cpu" and dm.decode != "device"),
            defers=collate is None and dm.decode == "device",
        )

    def deliver(self, results: Iterator[Any], builder: Any) -> Iterator[tuple[Any, Any]]:
        return device.deliver(results, builder, self.device())

    def state(self, cursor: Cursor) -> dict[str, Any]:
        return checkpoint.save(self.dm, cursor, None)

    def restore(self, cursor: Cursor, state: Mapping[str, Any]) -> None:
        checkpoint.restore(self.dm, state, [cursor], None)
