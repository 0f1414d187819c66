"""Each image's objects, as cells of its row.

The row's `labels` are the classes that it shows, and an object holds its place among those. So whatever numbers classes
or takes rows needs to know nothing of boxes.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from datamodules.samples.sizes import upright
from datamodules.samples.table import UNLABELLED, Samples
from datamodules.samples.tiles import EMPTY, REGION, rows_by_image

OBJECTS, OWN_ID, SIZE = "own objects", "own id", "size"
"""Two cells, and the column of upright heights and widths."""
DRAWN = "drawn"
"""Outlines stay as their file has them. This column has the scales of x and y that make them pixels, and their turn."""
_OBJECT = pa.struct(
    {
        "box": pa.list_(pa.float64(), 4),
        "place": pa.int32(),
        "crowd": pa.bool_(),
        "difficult": pa.bool_(),
        "area": pa.float64(),
        "shape": pa.dictionary(pa.int32(), pa.large_string()),
    }
)
CELL = pa.large_list_view(_OBJECT)
"""Rows that are taken from a view share its objects, however often they are repeated."""


class Objects(NamedTuple):
    """
    Attributes:
        boxes: `[N, 4]` float64 xyxy in the upright file's pixels, clipped at its edge.
        labels: `[N]` int64 positions among the table's classes.
        crowd: `[N]` bool: a crowd or a difficult object, which is neither learnt nor scored.
        area: `[N]` float64, as the file states it, or else the box's.
        shapes: If they were asked for, each one's `segmentation` as COCO has it: a list of polygons, or run lengths
            with `size` and `counts`. None where there is none.
        unclipped: The boxes as the file has them.
        difficult: Those of `crowd` that are single objects.
    """

    boxes: np.ndarray
    labels: np.ndarray
    crowd: np.ndarray
    area: np.ndarray
    shapes: list[Any] | None
    unclipped: np.ndarray
    difficult: np.ndarray


def has_objects(table: Samples) -> bool:
    """Whether any row is labelled, if only as having no objects."""
    return OBJECTS in table.cells and table.cells[OBJECTS].null_count < len(table)


def objects_of(
    table: Samples, row: int, *, shapes: bool = False, region: Sequence[int] | None = None
) -> Objects | None:
    """None for an image that is not labelled. With a (top, left, height, width), only those that reach into it."""
    if OBJECTS not in table.cells or (own := table.cells[OBJECTS][row].values) is None:
        return None
    if region is not None:
        own = own.filter(_overlaps(_boxes(own), region))
    plain = (own.field(name) for name in ("place", "crowd", "difficult", "area"))
    place, crowd, difficult, area = (each.to_numpy(zero_copy_only=False, writable=True) for each in plain)
    unclipped, (height, width) = _boxes(own).copy(), table.columns[SIZE][row].tolist()
    return Objects(
        np.minimum(np.maximum(unclipped, 0), (width, height, width, height)),
        table.labels[row][place].astype(np.int64),
        crowd | difficult,
        area,
        [shape_of(each, table, row) for each in own.field("shape").to_pylist()] if shapes else None,
        unclipped,
        difficult & ~crowd,
    )


def _boxes(objects: pa.StructArray) -> np.ndarray:
    """Arrow's `flatten` would take longer than all else in `objects_of`."""
    boxes = objects.field("box")
    return boxes.values.to_numpy().reshape(-1, 4)[boxes.offset : boxes.offset + len(boxes)]


def _overlaps(boxes: np.ndarray, region: Sequence[int]) -> np.ndarray:
    top, left, height, width = region
    return (boxes[:, 0] < left + width) & (boxes[:, 1] < top + height) & (boxes[:, 2] > left) & (boxes[:, 3] > top)


def with_labels_of_tiles(table: Samples) -> Samples:
    """Each tile has the classes of the objects that reach into it, other than crowds, and is empty without any."""
    labels = np.full_like(table.labels, UNLABELLED)
    for rows in rows_by_image(table):
        if (objects := objects_of(table, rows[0])) is None:
            continue
        for row in rows:
            shown = objects.labels[_overlaps(objects.boxes, table.columns[REGION][row]) & ~objects.crowd]
            kept = table.labels[row][np.isin(table.labels[row], shown)]
            labels[row, : len(kept)] = kept
    return replace(table, labels=labels).with_columns(**{EMPTY: labels[:, 0] == UNLABELLED})


def shape_of(text: str | None, table: Samples, row: int) -> Any:
    """An outline as it is stored, in the upright file's pixels."""
    shape, (*scales, transposed, down, across) = msgspec.json.decode(text or "null"), table.columns[DRAWN][row].tolist()
    turned = transposed or down or across
    if not isinstance(shape, list) or not shape:
        return shape if isinstance(shape, dict) and not turned else None
    polygons = [each for each in (shape if isinstance(shape[0], list) else [shape]) if len(each) >= 6]
    if turned or scales != [1, 1]:
        size, turn = table.columns[SIZE][row], table.columns[DRAWN][row, 2:]
        polygons = [upright(np.reshape(each, (-1, 2)) * scales, size, turn).ravel().tolist() for each in polygons]
    return polygons


def size_of(table: Samples, row: int) -> tuple[int, int] | None:
    """The upright file's height and width. None for an unlabelled image, which nothing has measured."""
    height, width = table.columns[SIZE][row].tolist() if SIZE in table.columns else (0, 0)
    return (height, width) if height else None


def own_id(table: Samples, row: int) -> int | str | None:
    """The image's id, where the data gives it one."""
    return table.cells[OWN_ID][row].as_py() if OWN_ID in table.cells else None


def as_cells(counts: np.ndarray, boxes: np.ndarray, **others: Any) -> Any:
    """`counts` has each row's number of objects. The others are the further fields of them all, row after row."""
    fields = others | {"box": pa.FixedSizeListArray.from_arrays(pa.array(boxes.ravel()), 4)}
    values = pa.StructArray.from_arrays([fields[each.name] for each in _OBJECT], fields=list(_OBJECT))
    return pa.chunked_array([pa.LargeListViewArray.from_arrays(counts.cumsum() - counts, counts, values)])
