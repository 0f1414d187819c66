"""The JSON of LabelMe, for one image, and of Label Studio, for many."""

import re
import urllib.parse
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from datamodules.errors import DataError
from datamodules.storage.names import MEDIA_ENDING
from datamodules.storage.stores import Store
from datamodules.tables.annotations.columns import around, as_record, rotated
from datamodules.tables.documents import from_records
from datamodules.tables.table import Table
from datamodules.tables.text import parse_json, read_text

_MALFORMED = KeyError, TypeError, ValueError, AttributeError, IndexError


def read_labelme(store: Store, key: str) -> dict[str, Any]:
    """Points and lines are no objects, and the polygons of one label in a group are one."""

    def objects() -> Iterator[dict[str, Any]]:
        groups: dict[Any, list[Any]] = {}
        for at, shape in enumerate(document["shapes"]):
            kind, points = shape.get("shape_type") or "polygon", [float(v) for point in shape["points"] for v in point]
            if kind == "rectangle":
                yield {"label": shape["label"], "box": around([points])}
            elif kind == "polygon":
                group = (at,) if shape.get("group_id") is None else (shape["label"], shape["group_id"])
                groups.setdefault(group, []).append(points)
                if len(groups[group]) == 1:  # later parts still join its list
                    yield {"label": shape["label"], "polygons": groups[group]}
            elif kind not in ("point", "points", "line", "linestrip"):
                raise ValueError(f"only rectangles and polygons are read, and not a {kind}")

    document = parse_json(read_text(store, key), store.locate(key))
    try:
        return as_record(objects(), width=document.get("imageWidth"), height=document.get("imageHeight"))
    except _MALFORMED as error:
        raise DataError(f"{store.locate(key)} cannot be read as LabelMe's ({error!r}). Correct it.") from None


def read_label_studio(data: bytes, where: str, *, shapes: bool) -> Table:
    """A task that nobody has finished says nothing of its image, and is left out."""
    records, tasks = [], parse_json(data.decode(), where)
    for number, task in enumerate(tasks, 1):
        try:
            task = task if "data" in task else _from_minimal(task)
            finished = [each for each in task.get("annotations", ()) if not each.get("was_cancelled")]
            finished = [each for each in finished if each.get("ground_truth")] or finished
            if len(finished) > 1:
                raise ValueError("it has several annotations, so mark one as the ground truth")
            records += [(number, _task(task, each["result"])) for each in finished]
        except _MALFORMED as error:
            raise DataError(f"{where}, task {number}: {error!r}. Correct it, or export it as COCO.") from None
    left = f"{len(tasks) - len(records):,} tasks of {where} that nobody has finished."
    return replace(from_records(iter(records), where), unused=(left,) * (len(records) < len(tasks)))


def _from_minimal(record: dict[str, Any]) -> dict[str, Any]:
    """JSON-MIN has a record for each annotation, with the task's data and the regions as its fields."""
    regions = [each for own in record.values() if isinstance(own, list) for each in own if "original_width" in each]
    results = [each | {"type": "keypoint" * ("keypointlabels" in each), "value": each} for each in regions]
    return {"id": record.get("id"), "data": record, "annotations": [{"result": results}]}


def _task(task: dict[str, Any], results: list[dict[str, Any]]) -> dict[str, Any]:
    regions: dict[Any, dict[str, Any]] = {}
    for at, result in enumerate(results):  # a region's shape and its label may be two results
        if "original_width" in result and not result["type"].startswith("keypoint"):
            regions.setdefault(result.get("id", at), {}).update(result["value"])
    sized = next((result for result in results if "original_width" in result), {})
    (path,) = (each for each in task["data"].values() if re.search(f"{MEDIA_ENDING}$", str(each)))
    if path.startswith("/data/"):  # an address on the tool's own server, whose folders are not the user's
        path = re.sub(r"^/data/(upload/\d+/|local-files/\?d=)", "/", urllib.parse.unquote(path))
    size = {side: sized.get(f"original_{side}") for side in ("width", "height")}
    return as_record((_region(each, **size) for each in regions.values()), path=path, image_id=task.get("id"), **size)


def _region(value: dict[str, Any], width: Any, height: Any) -> dict[str, Any]:
    labels = [label for name, own in value.items() if name.endswith("labels") for label in own] or ["object"]
    if len(labels) > 1 or not value.keys() & {"points", "width"}:
        raise ValueError("only polygons and rectangles with one label are read")
    if "points" in value:
        return {"label": labels[0], "polygons": [[each for point in value["points"] for each in point]]}
    left, top, degrees = float(value["x"]), float(value["y"]), float(value.get("rotation") or 0)
    box = [left, top, left + float(value["width"]), top + float(value["height"])]
    if not degrees:
        return {"label": labels[0], "box": box}
    sides = np.array([width, height] * 4, float)  # it turns in pixels, about its first corner
    pixels = np.multiply(box, sides[:4]).tolist()
    return {"label": labels[0], "polygons": [np.divide(rotated(pixels, degrees, pixels[:2]), sides).tolist()]}
