"""Cuts images into tiles. An image's tiles are adjacent rows, from the top left to the bottom right."""

import itertools
from collections.abc import Sequence
from dataclasses import field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import SettingError
from datamodules.samples.table import Note, Samples
from datamodules.settings import Size, as_size, check_number, settings

MOST_TILES = 20_000_000
REGION, FILE_SIZE, EMPTY = "region", "file_size", "empty"
_CORE, _SHARE, _NUMBER, _COUNT = "core", "tile_share", "tile", "tiles"
_COLUMNS = REGION, _CORE, FILE_SIZE, _SHARE, _NUMBER, _COUNT


@settings
class Tiles:
    """Makes every tile of every image a sample. An image that is smaller than a tile is one tile, and is padded.

    Args:
        size: A tile's side, or its (height, width), in the file's pixels. It is the default `image_size`.
        hop: Pixels from one tile's start to the next, or (down, across). By default `size`. The last tile of a row or
            column is moved back, so that it ends with the image.
        empty: The share of the tiles without objects that a training epoch draws. Each epoch draws them anew.

    Example:
        dm = SegmentationDataModule("scenes/", tiles=Tiles(512, hop=384, empty=0.2))
    """

    size: int | Sequence[int] = field(kw_only=False)
    hop: int | Sequence[int] | None = field(default=None, kw_only=False)
    empty: float = field(default=1.0, kw_only=False)

    def __post_init__(self) -> None:
        if any(np.greater(_hops(self), as_size("size", self.size))):
            raise SettingError(f"hop={self.hop!r} would leave gaps between tiles of size={self.size!r}. Lower it.")
        check_number("empty", self.empty, 0, 1)


def _hops(tiles: Tiles) -> Size:
    return as_size("size", tiles.size) if tiles.hop is None else as_size("hop", tiles.hop)


class Tile(NamedTuple):
    """Where a row lies in its image. Boxes are (top, left, height, width) in the upright file's pixels.

    Attributes:
        core: The pixels that are more central in this tile than in any other. An image's cores cover it exactly once.
        size: Of the file. It is (0, 0), and so is `region`, if the file's header could not be read.
        share: How much of a full tile's height and width the region has. It is below 1 only for a small image.
        number: Its place among the image's `count` tiles.
    """

    region: tuple[int, int, int, int]
    core: tuple[int, int, int, int]
    size: Size
    share: tuple[float, float]
    number: int
    count: int  # type: ignore[assignment]


def tile_of(table: Samples, row: int) -> Tile | None:
    """None for a whole image, and for padding."""
    if REGION not in table.columns or row < 0:
        return None
    *lists, number, count = (table.columns[name][row].tolist() for name in _COLUMNS)
    return Tile._make([*map(tuple, lists), number, count])


def first_rows(table: Samples) -> np.ndarray:
    """The row at which each image begins."""
    return np.flatnonzero(table.columns[_NUMBER] == 0) if _NUMBER in table.columns else np.arange(len(table))


def whole_images(table: Samples) -> Samples:
    """A row for each image."""
    if REGION not in table.columns:
        return table
    images = table.take(first_rows(table))
    return replace(images, columns={name: each for name, each in images.columns.items() if name not in _COLUMNS})


def rows_by_image(table: Samples) -> list[range]:
    return list(itertools.starmap(range, itertools.pairwise([*first_rows(table).tolist(), len(table)])))


def cut(table: Samples, tiles: Tiles) -> Samples:
    """A row for each tile, from one for each image that has the column FILE_SIZE."""
    size, hop, sizes = as_size("size", tiles.size), _hops(tiles), table.columns[FILE_SIZE].astype(np.int64)
    grids = 1 - (np.minimum(size, sizes) - sizes) // hop
    if (counts := grids.prod(1)).sum() > MOST_TILES:
        raise SettingError(
            f"{tiles!r} makes {counts.sum():,} tiles, past the limit of {MOST_TILES:,}. Raise `size` or `hop`."
        )
    images = np.arange(len(table)).repeat(counts)
    numbers = np.arange(len(images)) - (counts.cumsum() - counts)[images]
    sizes, grids = sizes[images], grids[images]
    places, sides = np.stack(np.divmod(numbers, grids[:, 1]), 1), np.minimum(size, sizes)
    before, start, after = (np.minimum((places + step) * hop, sizes - sides) for step in (-1, 0, 1))
    # Neighbours part in the middle of their overlap.
    first = np.where(places > 0, (before + sides + start) // 2, 0)
    last = np.where(places < grids - 1, (start + sides + after) // 2, sizes)
    whole = {REGION: np.hstack([start, sides]), _CORE: np.hstack([first, last - first])}
    whole |= {_NUMBER: numbers, _COUNT: counts[images]}
    columns = {name: column.astype(np.int32) for name, column in whole.items()} | {_SHARE: sides / size}
    text = f"{len(images):,} tiles of {size[1]} x {size[0]} pixels, {hop[1]} x {hop[0]} apart, in {len(table):,} images"
    return _sharing_texts(table).take(images).with_columns(**columns).noting(Note("read", text))


def _sharing_texts(table: Samples) -> Samples:
    """A large image's run lengths take megabytes, which every one of its tiles would repeat."""
    runs = table.cells.get("mask")
    if runs is None or not pa.types.is_large_string(runs.type):
        return table
    return replace(table, cells=table.cells | {"mask": pc.dictionary_encode(runs)})
