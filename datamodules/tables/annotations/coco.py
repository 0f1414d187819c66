"""COCO's JSON. Polygons are most of such a file, and stay text, so that a large one needs little time and memory."""

import array
import math
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from datamodules.errors import DataError
from datamodules.tables.annotations.columns import around, as_lists, outlines, rotated
from datamodules.tables.cells import cell_text
from datamodules.tables.documents import category_ids, from_records
from datamodules.tables.table import Table
from datamodules.tables.text import parse_json

_Id = int | float | str


class _Annotation(msgspec.Struct, gc=False):
    image_id: _Id
    category_id: _Id | None = None
    bbox: tuple[float, ...] | None = None
    area: float | None = None
    iscrowd: bool | float | None = None
    segmentation: msgspec.Raw = msgspec.Raw(b"")
    attributes: Any = None


class _Document(msgspec.Struct):
    images: list[dict[str, Any]]
    annotations: list[msgspec.Raw] | None = None
    categories: list[dict[str, Any]] | None = None


_ANNOTATION = msgspec.json.Decoder(_Annotation, strict=False)


class _Found:
    """The annotations, packed as they are parsed. Each has six `numbers`: its box, area and whether it is a crowd."""

    def __init__(self) -> None:
        self.images, self.categories, self.outlines = list[Any](), list[Any](), list[Any]()
        self.numbers = array.array("d")

    def add(self, one: _Annotation) -> None:
        if len(box := one.bbox or _box_of_polygons(one.segmentation)) != 4:
            raise ValueError(f"bbox={list(box)} is not four numbers")
        if isinstance(one.attributes, dict) and (degrees := one.attributes.get("rotation")):
            # CVAT writes a box as it was before it was turned.
            left, top, width, height = box
            box = _box_around([rotated((left, top, left + width, top + height), float(degrees))])
        self.images.append(one.image_id)
        self.categories.append(one.category_id)
        self.outlines.append(one.segmentation)
        self.numbers.extend((*box, one.area or 0, bool(one.iscrowd)))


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
    images, federated = [each["id"] for each in document.images], "neg_category_ids" in next(iter(document.images), ())
    table, found = from_records(enumerate(map(_image, _drained(document.images)), 1), where), _Found()
    for number, text in enumerate(_drained(document.annotations or []), 1):
        try:
            found.add(_ANNOTATION.decode(text))
        except (msgspec.ValidationError, ValueError, TypeError, RecursionError) as error:
            raise DataError(f"{where}, annotation {number}: {error}. Correct it.") from None
    ids = category_ids(document.categories or [], set(found.categories))
    table = replace(table, classes={"label": list(ids)} if ids else {}, class_ids=ids)
    if federated:
        note = f"LVIS's lists of checked classes in {where}: scores follow COCO's rules, and so are lower than LVIS's."
        table = replace(table, unused=(note,))
    numbers = np.array(found.numbers).reshape(-1, 6)
    bare = np.isnan(numbers[:, 0])
    if document.annotations is None or (len(bare) and bare.all()):
        return table
    if bare.any():
        raise DataError(f"{where}, annotation {bare.argmax() + 1}: it has no bbox and no polygon. Give it one.")
    owners = _positions(found.images, "image_id", images, where)
    labels = _positions(found.categories, "category_id", ids.values(), where)
    order, counts = np.argsort(owners, kind="stable"), np.bincount(owners, minlength=len(table))
    columns = {"label": labels, "area": numbers[:, 4], "iscrowd": numbers[:, 5] > 0}
    columns = {name: as_lists(counts, values[order]) for name, values in columns.items()}
    columns["box"] = as_lists(counts * 4, numbers[order, :4].ravel())
    columns |= outlines([found.outlines[at] for at in order], counts, shapes=shapes)
    return replace(table, columns=table.columns | columns)


def _drained(items: list[Any]) -> Iterator[Any]:
    """Each leaves the list as it is given, so that its memory serves again."""
    items.reverse()
    while items:
        yield items.pop()


def _image(image: dict[str, Any]) -> dict[str, Any]:
    """LVIS names a file only by its address at COCO."""
    path = image.get("file_name") or "/".join(str(image.get("coco_url") or image["file_name"]).split("/")[-2:])
    plain = {name: value for name, value in image.items() if not isinstance(value, list) and name != "label"}
    plain.pop("file_name", None)
    return plain | {"path": path, "image_id": plain.pop("id")}


def _positions(values: list[Any], field: str, ids: Collection[Any], where: str) -> np.ndarray:
    """Some tools write an id as a number in one list, and as text in another."""
    texts = list(map(cell_text, ids))
    if repeated := [text for text, count in Counter(texts).items() if count > 1]:
        raise DataError(f"{where} lists the {field} {repeated[0]} twice. Give each its own id.")
    known = {text: at for at, text in enumerate(texts)}
    places = {value: known.get(cell_text(value), -1) for value in set(values)}
    found = np.fromiter(map(places.__getitem__, values), np.int64, len(values))
    if (found < 0).any():
        at = found.argmin().item()
        raise DataError(f"{where}, annotation {at + 1}: {field}={values[at]!r} is not listed. Correct it.")
    return found


def _box_of_polygons(outline: msgspec.Raw) -> tuple[float, ...]:
    found = msgspec.json.decode(outline or b"[]") or ()
    if not (polygons := [each for each in found if isinstance(each, list) and each]):
        return (math.nan,) * 4
    return _box_around(polygons)


def _box_around(polygons: list[Any]) -> tuple[float, ...]:
    left, top, right, bottom = around(polygons)
    return left, top, right - left, bottom - top
