"""Where tiles lie in their images: the images' sizes, and `batch.regions`."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.cache.measures import stored_measures
from datamodules.decoding.pixels import Pixels
from datamodules.decoding.sizes import measure_image
from datamodules.errors import MediaError, SettingError
from datamodules.fields.base import Field, Sample
from datamodules.samples.datasets import Items
from datamodules.samples.objects import SIZE
from datamodules.samples.table import Samples
from datamodules.samples.tiles import FILE_SIZE, tile_of
from datamodules.storage import parallel


class Regions(Field):
    """A tile's top, left, height and width."""

    def load(self, sample: Sample) -> np.ndarray:
        return np.array(tile.region if (tile := tile_of(sample.table, sample.row)) else (0, 0, 0, 0), np.int64)

    def pad(self, value: np.ndarray) -> np.ndarray:
        return np.zeros_like(value)


def with_sizes(table: Samples, pixels: Pixels, root: Path, options: Mapping[str, Any]) -> Samples:
    """With the column FILE_SIZE. It is 0 for a bad file, which is reported when it is read."""
    if table.stream is not None or any(isinstance(store, Items) for store in table.stores):
        raise SettingError(f"`tiles` needs image files, not {table.stores[0].root}. Pass their folder or paths.")
    sizes = np.array(table.columns.get(SIZE, np.zeros((len(table), 2))), np.int64)  # annotations come with theirs
    if len(unknown := np.flatnonzero(~sizes.all(1))):
        sizes[unknown] = _sizes(table.take(unknown).for_caching({}), pixels, root, options)
    return table.with_columns(**{FILE_SIZE: sizes})


def _sizes(files: Samples, pixels: Pixels, root: Path, options: Mapping[str, Any]) -> np.ndarray:
    def version(row: int) -> str:
        with contextlib.suppress(MediaError):
            return files.store(row).version(files.key(row))
        return ""

    def size(row: int) -> tuple[int, ...]:
        return measure_image(files.store(row), files.key(row), pixels)[:2]

    def make() -> np.ndarray:
        return np.array(list(parallel.each(size, range(len(files)), "Measuring images")))

    versions = list(parallel.each(version, range(len(files)), "Finding images"))
    return stored_measures(root, options, ("sizes", pixels.edition()), files, versions, make)
