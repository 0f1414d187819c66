"""The columns that all formats give.

An image has its `path`, `image_id` and stated `width` and `height`. The others are lists with an item for each object:
`box`, which has four, `label`, `iscrowd`, `difficult`, `area`, `segmentation` as COCO's JSON, and OUTLINE.
"""

import functools
import json
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from datamodules.storage.stores import hash_keys
from datamodules.tables.cells import TEXT, cell_text

OUTLINE = "outline"
"""A hash of the `segmentation`, which tells repeats from objects with one box even where outlines are not kept."""
LABEL_FILE = "label file"
"""The file that a row came from, where each image has its own. It is empty for an image without one."""


def as_lists(counts: np.ndarray, values: Any) -> Any:
    return pa.LargeListArray.from_arrays(np.append(0, counts.cumsum()), values)


def outlines(texts: Sequence[Any], counts: np.ndarray, *, shapes: bool) -> dict[str, Any]:
    """`texts` are bytes of JSON. As a dictionary, they are not copied when objects are dropped or rows are taken."""
    columns = {OUTLINE: as_lists(counts, hash_keys(texts))}
    if shapes:
        ends = np.append(0, np.fromiter(map(len, texts), np.int64, len(texts)).cumsum())
        content = functools.reduce(operator.iadd, texts, bytearray())  # `join` would need 80 bytes more for each
        joined = pa.Array.from_buffers(TEXT, len(texts), [None, pa.py_buffer(ends), pa.py_buffer(content)])
        numbers = np.arange(len(texts), dtype=np.int32)
        columns["segmentation"] = as_lists(counts, pa.DictionaryArray.from_arrays(numbers, joined))
    return columns


def around(polygons: Iterable[Sequence[float]]) -> list[float]:
    """The corners of the box that holds these."""
    points = np.array([value for polygon in polygons for value in polygon], float).reshape(-1, 2)
    return [*points.min(0).tolist(), *points.max(0).tolist()]


def rotated(box: Sequence[float], degrees: float, pivot: Sequence[float] | None = None) -> list[float]:
    """The polygon of a box that is turned clockwise about its centre, or about `pivot`."""
    left, top, right, bottom = box
    corners = np.array([left + top * 1j, right + top * 1j, right + bottom * 1j, left + bottom * 1j])
    centre = corners.mean() if pivot is None else complex(*pivot)
    return ((corners - centre) * np.exp(1j * np.radians(degrees)) + centre).view(float).round(6).tolist()


def as_record(objects: Iterable[dict[str, Any]], **image: Any) -> dict[str, Any]:
    """One image's row. Each object has a `label`, and its corners as `box` or flat `polygons`."""
    objects = list(objects)
    return image | {
        "box": [value for one in objects for value in one.get("box") or around(one["polygons"])],
        "segmentation": [json.dumps(one["polygons"]) if "polygons" in one else "" for one in objects],
        "label": [cell_text(one["label"]) for one in objects],
        **{flag: [one.get(flag) or "0" for one in objects] for flag in ("iscrowd", "difficult")},
    }
