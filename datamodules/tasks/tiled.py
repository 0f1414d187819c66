"""What the tasks that take `tiles` share."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa

from datamodules.augment.options import Augment
from datamodules.cache.files import cache_root
from datamodules.errors import SettingError
from datamodules.fields.regions import with_sizes
from datamodules.samplers.base import Sampler
from datamodules.samplers.tiles import FewerEmptyTiles
from datamodules.samples.export import as_table
from datamodules.samples.request import Request
from datamodules.samples.table import Samples, Splits
from datamodules.samples.tiles import Tiles, cut, whole_images
from datamodules.settings import check_type, describe, settings, snapshot
from datamodules.tasks.base import DataModule


@settings
class TiledDataModule(DataModule):
    tiles: Tiles | None = None

    def check_settings(self) -> None:
        if isinstance(given := vars(self)["tiles"], Mapping):  # as a config gives them
            self.tiles = Tiles(**dict[str, Any](size=None) | dict(given))
        check_type("tiles", self.tiles, Tiles)
        if self.tiles and self.image_size is None and not getattr(self.augment, "size", None):
            self.image_size = self.tiles.size
        super().check_settings()
        if self.tiles and (self.cache == "compact" or (self.cache and self.cache_max_side)):
            raise SettingError(
                f"cache={self.cache!r} with cache_max_side={self.cache_max_side} would change the pixels that `tiles` "
                "are cut from. Use cache='raw' without `cache_max_side`."
            )

    def make_request(self) -> Request:
        return replace(super().make_request(), tiles=describe(self.tiles) if self.tiles else "")

    def make_sampler(self) -> Sampler:
        sampler = super().make_sampler()
        return FewerEmptyTiles(sampler, empty=self.tiles.empty) if self.tiles and self.tiles.empty < 1 else sampler

    def samples(self, split: str) -> pa.Table:
        # What `data` takes back is images, which it would cut again.
        return as_table(whole_images(self.read_catalog().table(split)))

    def arrange_splits(self, splits: Splits) -> Splits:
        if (tiles := snapshot(self.tiles)) is None:
            return super().arrange_splits(splits)
        how = self.make_pixels(), cache_root(self.cache_dir), self.storage_options or {}
        # Whole images are held out before they are cut, so an image's tiles stay on one side.
        whole = super().arrange_splits(_each(splits, lambda table: with_sizes(table, *how)))
        return _each(whole, lambda table: cut(table, tiles))


def _each(splits: Splits, change: Callable[[Samples], Samples]) -> Splits:
    return {split: {name: change(table) for name, table in sets.items()} for split, sets in splits.items()}


def suited_to(tiles: Tiles | None, augment: Augment) -> Augment:
    """Only a tile is read, so the usual range of scales would often give mostly padding."""
    if tiles and augment.rescale == Augment.rescale:
        augment.rescale = 0.8, 1.25
    return augment
