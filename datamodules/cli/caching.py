"""`datamodules cache`."""

import contextlib
import re
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from datamodules.cache.files import cache_root
from datamodules.cache.folder import files_of, name_for, stored_caches
from datamodules.cache.index_folder import stored_indexes
from datamodules.cache.shard_plans import live_plans
from datamodules.cache.shards import shard_files_of, stored_shards
from datamodules.cli.config import build_datamodule
from datamodules.cli.scan import distinct_splits, visit
from datamodules.decoding.media import Media
from datamodules.errors import SettingError, StorageError, warn
from datamodules.fields.base import Sample
from datamodules.loading.pipeline import Pipeline
from datamodules.storage.permissions import usable


def fill(config: DictConfig) -> None:
    """Fill the cache ahead of training."""
    dm = build_datamodule(config)
    if dm.cache is None:
        raise SettingError(
            "Say which cache to fill: datamodule.cache=raw or compact. Or run `cache show` or `cache clear`."
        )
    dm.prepare_data()
    for split in distinct_splits(dm):
        pipeline, unstored = dm.planner.make_pipeline(split, training=split == "train"), 0
        results = visit(pipeline, dm.make_shape(training=False), split, _is_stored) if pipeline.cache else ()
        for row, stored in enumerate(results):
            if isinstance(stored, Exception):
                warn(f"Cannot read {pipeline.table.path(row)}: {stored}.")
            unstored += stored is False
        if unstored:
            warn(f"{unstored:,} of the {split} split did not fit, and will be read from the source. See `cache_gb`.")
    show(config)


def show(config: DictConfig) -> None:
    """List what is stored, for datamodule.data or for all data."""
    caches = _chosen(config)
    for folder, about in caches:
        side = f", at most {about['max_side']} pixels a side" if about["max_side"] else ""
        print(
            f"{about['data']}\n  {about['mode']}{side}: {about['entries']:,} files, {about['bytes'] / 1e6:,.1f} MB in "
            f"{folder}"
        )
    if records := _records(config):
        size = sum(path.stat().st_size for path in records)
        print(f"Indexes: {len(records):,} files, {size / 1e6:,.1f} MB in {cache_root(config.datamodule.cache_dir)}")
    if not caches and not records:
        print(f"Nothing is cached in {cache_root(config.datamodule.cache_dir)}")


def clear(config: DictConfig) -> None:
    """Delete what `cache show` lists."""
    caches = _chosen(config)
    if busy := [str(folder) for folder, _ in caches if live_plans(folder)]:
        print(f"Kept the shards in {', '.join(busy)}, as a running job reads them")
        caches = [(folder, about) for folder, about in caches if str(folder) not in busy]
    freed = sum(about["bytes"] for _, about in caches)
    try:
        for folder, about in caches:
            for path in shard_files_of(folder) if about["mode"] == "shards" else files_of(folder):
                path.unlink(missing_ok=True)
            for path in *folder.glob("??"), folder / "unfinished", folder:
                with contextlib.suppress(OSError):  # it holds a file of the user's
                    path.rmdir()
        for path in _records(config):
            with contextlib.suppress(FileNotFoundError):
                freed += path.stat().st_size
                path.unlink()
    except OSError as error:  # Windows deletes no file that is open or mapped
        raise StorageError(
            f"Cannot delete {error.filename}: {error.strerror}. End the jobs that use it, or check its permissions."
        ) from None
    print(f"Freed {freed / 1e6:,.1f} MB")


def _records(config: DictConfig) -> list[Path]:
    """What belongs to no one cache, unless one is named."""
    settings, root = config.datamodule, cache_root(config.datamodule.cache_dir)
    everything = OmegaConf.is_missing(settings, "data") and settings.cache is None
    checked = [path for path in root.glob("checked-v*") if re.fullmatch(r"checked-v\d+(-u\d+)?", path.name)]
    # Those that another user has closed are that user's to clear.
    return [path for path in stored_indexes(root) + checked if usable(path) == path] if everything else []


def _chosen(config: DictConfig) -> list[tuple[Path, dict[str, Any]]]:
    settings = config.datamodule
    data = None if OmegaConf.is_missing(settings, "data") else build_datamodule(config).read_catalog().location()
    editions = f"{data} (8-bit channels ", f"{data} (stored channels ", f"{data} (for tiles)"
    root = cache_root(settings.cache_dir)
    stored = [*stored_caches(root), *stored_shards(root)]
    return [
        (folder, about)
        for folder, about in stored
        if (data is None or name_for(data) in folder.name or about["data"].startswith(editions))
        and settings.cache in (None, about["mode"])
    ]


def _is_stored(pipeline: Pipeline, sample: Sample) -> bool:
    return isinstance(sample.media, Media) and sample.media.is_cached
