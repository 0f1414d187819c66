"""COCO's JSON. Polygons are most of such a file, and stay text, so that a large one needs little time and memory."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from datamodules.errors import DataError
from datamodules.tables.annotations.columns import around, as_lists, outlines
from datamodules.tables.cells import cell_text
from datamodules.tables.documents import category_ids, from_records
from datamodules.tables.table import Table
from datamodules.tables.text import parse_json

_Id = int | str


class _Annotation(msgspec.Struct, gc=False):
    image_id: _Id
    category_id: _Id | None = None
    bbox: tuple[float, ...] | None = None
    area: float | None = None
    iscrowd: bool | None = None
    segmentation: msgspec.Raw = msgspec.Raw(b"")


class _Document(msgspec.Struct):
    images: list[dict[str, Any]]
    annotations: list[_Annotation] | None = None
    categories: list[dict[str, Any]] | None = None


def read_coco(data: bytes, where: str, *, shapes: bool) -> Table:
    """A file without boxes, such as one of captions or of test images, has no column `box`."""
    try:
        return _table(_decoded(data, where), where, shapes)
    except (msgspec.ValidationError, KeyError, TypeError) as error:
        raise DataError(
            f"{where} is not in COCO's form ({error!r}). Give `images` an id and a file_name, `annotations` an "
            "image_id, a category_id and a bbox, and `categories` an id and a name."
        ) from None


def _decoded(data: bytes, where: str) -> _Document:
    try:
        return msgspec.json.decode(data, type=_Document, strict=False)
    except msgspec.ValidationError:
        raise
    except (msgspec.DecodeError, RecursionError):  # Python writes NaN, which is not JSON, and its errors name the line
        return msgspec.json.decode(msgspec.json.encode(parse_json(data.decode(), where)), type=_Document, strict=False)


def _table(document: _Document, where: str, shapes: bool) -> Table:
    annotations = document.annotations or []
    table = from_records(enumerate(map(_image, document.images), 1), where)
    ids = category_ids(document.categories or [], {one.category_id for one in annotations})
    table = replace(table, classes={"label": list(ids)} if ids else {}, class_ids=ids)
    if any("neg_category_ids" in image for image in document.images[:1]):
        text = f"LVIS's lists of checked classes in {where}: scores follow COCO's rules, and so are lower than LVIS's."
        table = replace(table, unused=(text,))
    if document.annotations is None or (annotations and not any(one.bbox or _polygons(one) for one in annotations)):
        return table
    owners = _positions(annotations, "image_id", [image["id"] for image in document.images], where)
    labels = _positions(annotations, "category_id", ids.values(), where)
    order, counts = np.argsort(owners, kind="stable"), np.bincount(owners, minlength=len(table))
    boxes = [one.bbox or _box_of_polygons(one) for one in annotations]
    if odd := next((at for at, box in enumerate(boxes, 1) if len(box) != 4), None):
        raise DataError(f"{where}, annotation {odd}: bbox={list(boxes[odd - 1])} is not four numbers. Correct it.")
    columns = {
        "label": labels,
        "iscrowd": np.array([bool(one.iscrowd) for one in annotations], bool),
        "area": np.array([one.area for one in annotations], float),
    }
    columns = {name: as_lists(counts, values[order]) for name, values in columns.items()}
    columns["box"] = as_lists(counts * 4, pa.array(np.array(boxes, float).reshape(-1, 4)[order].ravel()))
    columns |= outlines([annotations[at].segmentation for at in order.tolist()], counts, shapes=shapes)
    return replace(table, columns=table.columns | columns)


def _image(image: dict[str, Any]) -> dict[str, Any]:
    """LVIS names a file only by its address at COCO."""
    path = image.get("file_name") or "/".join(str(image.get("coco_url") or image["file_name"]).split("/")[-2:])
    plain = {name: value for name, value in image.items() if not isinstance(value, list) and name != "label"}
    plain.pop("file_name", None)
    return plain | {"path": path, "image_id": plain.pop("id")}


def _positions(annotations: list[_Annotation], field: str, ids: Collection[Any], where: str) -> np.ndarray:
    """Some tools write an id as a number in one list, and as text in another."""
    texts = list(map(cell_text, ids))
    if repeated := [text for text, count in Counter(texts).items() if count > 1]:
        raise DataError(f"{where} lists the {field} {repeated[0]} twice. Give each its own id.")
    known: dict[Any, int] = {text: at for at, text in enumerate(texts)}
    found = np.array([known.get(str(getattr(one, field)), -1) for one in annotations], np.int64)
    if (found < 0).any():
        at = found.argmin().item()
        raise DataError(
            f"{where}, annotation {at + 1}: {field}={getattr(annotations[at], field)!r} is not listed. Correct it."
        )
    return found


def _polygons(annotation: _Annotation) -> list[list[float]]:
    found = msgspec.json.decode(annotation.segmentation or b"[]")
    return [each for each in found if isinstance(each, list) and len(each) > 1 and len(each) % 2 == 0] if found else []


def _box_of_polygons(annotation: _Annotation) -> tuple[float, ...]:
    if not (polygons := _polygons(annotation)):
        return ()
    left, top, right, bottom = around(polygons)
    return left, top, right - left, bottom - top
