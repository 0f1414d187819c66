"""Freezes a DataModule's settings, as they are now, into the pipeline for one pass."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from datamodules.augment import user_steps
from datamodules.augment.device_rendering import jpeg_decoder
from datamodules.augment.multiview import Views
from datamodules.augment.options import Augment
from datamodules.augment.recipe import Recipe
from datamodules.cache.checked import CheckedJpegs
from datamodules.cache.entry import Codec
from datamodules.cache.files import cache_root
from datamodules.cache.folder import COMPACT_MAX_SIDE, Cache
from datamodules.errors import SettingError, some
from datamodules.fields.image import Image
from datamodules.fields.numbers import Extra
from datamodules.fields.regions import Regions
from datamodules.loading.pipeline import EXTRA, Pipeline
from datamodules.samplers.nesting import changes_size
from datamodules.samples.datasets import Items
from datamodules.samples.epochs import Epochs
from datamodules.samples.table import Samples
from datamodules.samples.tiles import REGION
from datamodules.settings import contents, snapshot
from datamodules.tasks.options import PerSplit, for_split
from datamodules.workers.tuning import AUTO

if TYPE_CHECKING:
    from datamodules.tasks.base import DataModule


def make_pipeline(
    dm: "DataModule", split: str, *, training: bool, substitutes: np.ndarray | None, device: torch.device | None
) -> Pipeline:
    dm.check_settings()
    table = dm.read_catalog().table(split)
    wanted = dm.make_fields() | {EXTRA + name: Extra(name) for name in dm.extras}
    wanted |= {"regions": Regions()} if REGION in table.columns else {}
    fields = {name: suited for name, field in wanted.items() if (suited := field.for_table(table))}
    # Training images that are read for evaluation take the validation split's transforms.
    role = "val" if split == "train" and not training else split
    transform, collate = for_split(dm.transform, role), for_split(dm.collate, role)
    hooks = [hook for splits, hook in dm.added_steps if splits is None or dm.takes_step(role, splits)]
    resizes = training and changes_size(dm.sampler)
    if resizes and transform is not None:
        raise SettingError(
            "`transform` fixes the size, so a multi-scale sampler cannot. Use `augment` with `add_transform`."
        )
    _check_used(dm, role, transform)
    recipe = Recipe(
        dm.make_augment(),
        training,
        table.names,
        transform,
        hooks,
        mixup=snapshot(dm.mixup) if training else None,
        collate=collate,
        pad_label=None if training else dm.pad_label,
        normalize=dm.normalize,
        channels_last=dm.channels_last,
        decode="cpu" if collate and dm.decode == "device" else dm.decode,
        device=torch.device("cpu") if collate else dm.planner.find_device(device),
        needs_pixels=resizes or ((dm.augment is not None or views_of(dm).has_recipes) and transform is None),
        followed=any(field.follows for field in fields.values()),
        regression=dm.catalog_reader.regresses(),
        counterpart=_counterpart(dm.transform, role),
        pixels=dm.make_pixels(),
    )
    if dm.decode == "device":
        jpeg_decoder()
    cache, raises = _cache(dm, table, training=training), dm.on_error == "raise"
    source = table if cache is None else table.for_caching({})
    stored = cache and (cache.folder, dm.cache_gb, [store.edition for store in source.all_stores])
    key = table, contents((recipe, fields, stored, raises, dm.timeout, substitutes, dm.planner.find_seed())) or object()
    hooks = [replace(hook, function=user_steps.in_mode(hook.function, training=training)) for hook in hooks]
    recipe = replace(recipe, transform=user_steps.in_mode(transform, training=training), hooks=hooks)
    fields = {name: field.bound(recipe) for name, field in fields.items()}
    checked = CheckedJpegs(cache_root(dm.cache_dir)) if recipe.decode == "device" else None
    pool, epochs = dm.planner.make_pool_options(split, device), Epochs(datasets_of(source), dm.planner.find_seed())
    dm.planner.bad_files.share(dm.read_catalog().location())
    pipeline = Pipeline(source, fields, cache, checked, raises, dm.timeout, substitutes, recipe, pool, key, epochs)
    if dm.num_workers in (None, AUTO) and pipeline.only_copies(dm.make_shape(training=training)):
        return replace(pipeline, pool=replace(pool, workers=0, tuning=None))
    return pipeline


def _check_used(dm: "DataModule", split: str, transform: Any) -> None:
    """`transform` and `augment` each take the other's place, which is easily overlooked."""
    augment = snapshot(dm.augment) or Augment()
    views_of(dm).check_replaces(dm.augment)
    if split != "train":
        return
    if transform is not None and (unused := augment.changes(training=True)):
        raise SettingError(
            f"`transform` takes the place of `augment` in training, so {some(unused)} of `augment` would not be "
            "used. Leave that out, or add your step to `augment` with `add_transform`."
        )
    if transform is None and augment.backend == "timm" and dm.catalog_reader.regresses() and not augment.given("crop"):
        raise SettingError(
            "backend='timm' crops at random, which may change the numbers to regress. Use backend='fast', or "
            "choose that with crop='resized'."
        )


def _cache(dm: "DataModule", table: Samples, *, training: bool) -> Cache | None:
    if dm.cache is None:
        return None
    compact = dm.cache == "compact"
    codec = Codec(compact, dm.cache_max_side or (COMPACT_MAX_SIDE if compact else None), REGION in table.columns)
    if training or dm.cache_eval or codec.is_lossless:
        return Cache(
            cache_root(dm.cache_dir),
            dm.read_catalog().location() + dm.make_pixels().edition() + " (for tiles)" * codec.in_blocks,
            codec,
            dm.cache_gb,
        )
    return None


def views_of(dm: "DataModule") -> Views:
    image = dm.make_fields()["inputs"]
    assert isinstance(image, Image)
    return image.views


def _counterpart(transform: PerSplit, split: str) -> Any:
    """The other side's transform, where training or evaluation is not named at all."""
    if not isinstance(transform, Mapping):
        return None
    if split == "train":
        return None if "train" in transform else for_split(transform, "val")
    return transform.get("train") if transform.keys().isdisjoint((split, "eval", "test", "val")) else None


def datasets_of(table: Samples) -> list[Any]:
    return [store.dataset for store in table.stores if isinstance(store, Items) and table.stream is None]
