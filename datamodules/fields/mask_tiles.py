"""Which classes each tile of a mask has."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from datamodules.decoding.masks import distinct_values
from datamodules.decoding.media import Box
from datamodules.decoding.scenes import open_mask_scene
from datamodules.errors import MediaError
from datamodules.fields.mask_codes import Lookup
from datamodules.out_of_resources import check_machine
from datamodules.samples.masks import MASK, from_run_lengths
from datamodules.samples.table import Samples
from datamodules.samples.tiles import FILE_SIZE, REGION, rows_by_image, whole_images

_NONE = np.iinfo(np.int32).min
"""Fills the rows of what is stored."""


def classes_by_tile(
    table: Samples, layers: list[str], lookup: Lookup, stored: Callable[..., np.ndarray]
) -> list[np.ndarray]:
    """Each mask is opened once. One that cannot be read has no classes, and is reported when it is loaded.

    `stored` is `stored_measures`, with its first two arguments.
    """

    def read(rows: range) -> list[np.ndarray]:
        try:
            found = list(map(list, _values(table, layers, rows, colours=lookup.colours)))
        except (MediaError, MemoryError) as error:
            check_machine(error)
            return [np.zeros(0, int)] * len(rows)
        joined = (functools.reduce(np.union1d, map(lookup, each), np.zeros(0, int)) for each in zip(*found))
        return list(joined) or [np.zeros(1, int)] * len(rows)  # an image without a mask is all background

    def make() -> np.ndarray:
        with ThreadPoolExecutor(8) as threads:
            found = [tile for image in threads.map(read, rows_by_image(table)) for tile in image]
        filled = np.full((len(found), max(map(len, found))), _NONE, np.int32)
        for row, classes in zip(filled, found):
            row[: len(classes)] = classes
        return filled

    images = whole_images(table).for_caching({})
    versions: list[object] = [_version(images.linked[name], row) for name in layers for row in range(len(images))]
    what = "classes", table.digest(), table.codes, table.names, lookup(np.arange(256)).tolist()
    return [row[row != _NONE] for row in stored(what, table, versions or [None], make)]


def _version(files: Samples, row: int) -> tuple[str, str] | str:
    with contextlib.suppress(MediaError):
        return files.path(row), files.key(row) and files.store(row).version(files.key(row))
    return ""


def _values(table: Samples, layers: list[str], rows: range, *, colours: bool) -> Iterator[Iterable[np.ndarray]]:
    """For each of an image's masks, the values in each of its tiles."""
    first, boxes = rows[0], [Box(*region) for region in table.columns[REGION][rows].tolist()]
    if not all(size := tuple(table.columns[FILE_SIZE][first].tolist())):
        raise MediaError("the image has no size")
    if "runs_down" in table.columns:
        runs, down = table.cells[MASK][first].as_py(), table.columns["runs_down"][first]
        yield (distinct_values(from_run_lengths(runs, size, box, down=down)) for box in boxes)
    for files in (table.linked[name] for name in layers if table.linked[name].key(first)):
        if (mask := open_mask_scene(files.store(first), files.key(first), colours=colours)).size != size:
            raise MediaError("the mask has another size")
        yield (distinct_values(next(mask.frames([0], box))[..., 0]) for box in boxes)
