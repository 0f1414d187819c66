"""A detector's answers as list columns of a table, and as COCO's results."""

import functools
import itertools
import json
import os
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from datamodules.batch import Batch
from datamodules.errors import DataError, SettingError
from datamodules.fields.objects import OriginalObjects
from datamodules.lightning.memory import Memory
from datamodules.metrics.average_precision import Matched, class_scores, match, mean_scores
from datamodules.metrics.detections import NOTHING, Detections, as_xywh, read_detections
from datamodules.metrics.merging import merged
from datamodules.prediction.answers import NO_SKETCH, Answers, as_piece
from datamodules.prediction.file_names import relative_paths
from datamodules.prediction.meaning import Meaning, model_classes
from datamodules.prediction.progress import Piece
from datamodules.prediction.table import PredictionTable
from datamodules.prediction.tiles import by_image
from datamodules.samples.catalog import Catalog
from datamodules.samples.objects import Objects, has_objects, objects_of, own_id, size_of
from datamodules.samples.table import Samples
from datamodules.samples.tiles import REGION, rows_by_image, tile_of, whole_images
from datamodules.writing.files import writing

_RUN_LENGTHS = pa.struct({"size": pa.list_(pa.int32()), "counts": pa.string()})


class BoxReader(Answers):
    """An answer is a row's `Detections`, with tensors for its arrays. `reserved` are the model's classes of nothing."""

    def __init__(self, table: Samples, reserved: tuple[str, ...], *, masks: bool) -> None:
        self._table, self._reserved, self._masks = table, reserved, masks

    def start(self, catalog: Catalog, memory: Memory | None) -> Meaning:
        self._names = [name for name in model_classes(catalog, memory) if name not in self._reserved]
        if not self._names:
            raise SettingError("Nothing names the model's classes. Give `classes`, or load it from its checkpoint.")
        ids = self._table.class_ids or {name: own for own, name in ((memory and memory.codes) or {}).items()}
        return Meaning("boxes", self._names, codes=dict(zip(_category_ids(self._names, ids), self._names)))

    def piece(self, outputs: Any, batch: Batch) -> Piece:
        first = len(self._reserved)
        rows = read_detections(outputs, batch, first + len(self._names), first, masks=self._masks)
        return as_piece([(row, found and _stored(found), _sketch(found)) for row, _, found in rows])

    def table(self, rows: PredictionTable, meaning: Meaning, answers: list[Any]) -> "BoxTable":
        found = [each and Detections._make([*(part.numpy() for part in each[:3]), each[3]]) for each in answers]
        if REGION in self._table.columns:
            found = [self._merged(own, found[own.start : own.stop]) for own in rows_by_image(self._table)]
            rows = by_image(rows, self._table)
        images = whole_images(self._table)
        classes = list(dict.fromkeys([*meaning.names, *images.names]))
        return BoxTable(
            **vars(replace(rows, classes=classes, answers=_columns(found, classes))),
            images=images,
            found=found,
            category_ids={name: own for own, name in (meaning.codes or {}).items()},
        )

    def _merged(self, rows: range, found: list[Any]) -> Detections | None:
        tiles: list[Any] = [tile_of(self._table, row) for row in rows]
        return merged(tiles, found) if all(found) else None


def _stored(found: Detections) -> list[Any]:
    return [*map(torch.from_numpy, found[:3]), found.masks]


def _sketch(found: Detections | None) -> Tensor:
    """On a logarithmic scale, so that a change shows in any of its parts."""
    if found is None:
        return NO_SKETCH
    sums = np.abs(found.scores) @ np.column_stack([np.ones(len(found.scores)), found.boxes, found.labels])
    return torch.tensor([len(found.scores), *sums]).log1p()


def _category_ids(names: list[str], ids: dict[str, Any]) -> list[Any]:
    """A class that the data does not number gets the next free id, which without any is its position."""
    free = itertools.count(max((each for each in ids.values() if isinstance(each, int)), default=-1) + 1)
    return [ids[name] if name in ids else next(free) for name in names]


def _image_ids(table: Samples) -> list[Any]:
    """The data's own. Without those it is the file's stem, as a number if all are, as COCO's names have it."""
    if None not in (ids := [own_id(table, row) for row in range(len(table))]):
        return ids
    paths = relative_paths(table)
    stems: list[Any] = [posixpath.splitext(posixpath.basename(path))[0] for path in paths]
    stems = list(map(int, stems)) if all(map(str.isdecimal, stems)) else stems
    return stems if len(set(stems)) == len(set(paths)) else paths


def _columns(found: list[Detections | None], names: list[str]) -> dict[str, pa.Array]:
    answered = [each for each in found if each is not None]
    offsets = np.cumsum([0, *(len(each.scores) if each else 0 for each in found)])
    boxes, scores, labels = (np.concatenate(part, None) for part in zip(*(each[:3] for each in (NOTHING, *answered))))
    values = {
        "boxes": pa.ListArray.from_arrays(np.arange(offsets[-1] + 1) * 4, boxes),
        "scores": pa.array(scores),
        "prediction": pa.array(names, pa.string()).take(labels),
    }
    if any(each.masks is not None for each in answered):
        masks = [mask for each in answered for mask in each.masks or pa.nulls(len(each.scores)).to_pylist()]
        values["masks"] = pa.array(masks, _RUN_LENGTHS)
    missing = pa.array([each is None for each in found], pa.bool_())
    return {name: pa.ListArray.from_arrays(offsets, each, mask=missing) for name, each in values.items()}


@dataclass(eq=False, repr=False, kw_only=True)
class BoxTable(PredictionTable):
    """A row for each whole image. `classes` has the model's, without a background, and then any others of the data."""

    images: Samples
    found: list[Detections | None]
    category_ids: dict[str, Any]

    @property
    def has_scores(self) -> bool:
        return has_objects(self.images)

    def judged(self, row: int) -> tuple[Objects | None, Detections | None]:
        """A row's objects, if it is labelled, and its answer, if it has one. Labels are positions in `classes`."""
        objects = objects_of(self.images, row, shapes="masks" in self.answers)
        return objects and objects._replace(labels=self._positions[objects.labels]), self.found[row]

    def scores(self) -> dict[str, float]:
        """What `dm.metric()` gives for the same answers. Named sets are scored apart, as in `NAME/mAP`."""
        prefixes = [f"{name}/" for name in self["set"]] if "set" in self.places else [""] * len(self)
        sets: dict[str, list[Matched]] = {}
        for row, image in self.matched.items():
            sets.setdefault(prefixes[row], []).append(image)
        return {at + name: score for at, own in sets.items() for name, score in mean_scores(own, self.classes).items()}

    def class_scores(self) -> pa.Table:
        """A row for each class, with its number of `objects`, and `AP`, `AP_50` and so on."""
        return class_scores(list(self.matched.values()), self.classes)

    @functools.cached_property
    def _positions(self) -> np.ndarray:
        position = {name: at for at, name in enumerate(self.classes)}
        return np.array([position[name] for name in self.images.names], np.int64)

    @functools.cached_property
    def matched(self) -> dict[int, Matched]:
        """The outcomes of each labelled row."""
        if not self.has_scores:
            raise DataError(f"The {self.split} split has no annotations to score. Predict one, as with split='val'.")
        return {
            row: match(row, OriginalObjects(objects, size_of(self.images, row), None, own_id(self.images, row)), found)
            for row, (objects, found) in enumerate(map(self.judged, range(len(self))))
            if objects is not None
        }

    def save(self, path: str | os.PathLike, *, every_output: bool = True) -> None:
        """Write a .csv or .parquet table, or COCO's results as .json."""
        path = Path(path).expanduser()
        if path.suffix.lower() == ".json":
            return self._save_results(path)
        in_csv = path.suffix.lower() == ".csv"
        columns = {name: _as_json(column) if in_csv else column for name, column in self.answers.items()}
        PredictionTable.save(replace(self, answers=columns), path)

    def _save_results(self, path: Path) -> None:
        files: dict[Any, str] = {}
        for own, file in zip(ids := _image_ids(self.images), self["path"]):
            if files.setdefault(own, file) != file:
                raise DataError(
                    f"{files[own]} and {file} both have the image id {own!r}, so COCO's results cannot tell them "
                    "apart. Predict each annotation file by itself, or save a .csv or .parquet table."
                )
        with writing(path) as out:
            out.write("[")
            out.writelines(
                ("," if at else "") + f"\n{json.dumps(each)}" for at, each in enumerate(self._coco_results(ids))
            )
            out.write("\n]\n")

    def _coco_results(self, ids: list[Any]) -> Iterator[dict[str, Any]]:
        # An image that the data lists twice has its results once.
        for image, row in {image: row for row, image in enumerate(ids)}.items():
            cells = {name: column[row].as_py() or [] for name, column in self.answers.items()}
            boxes = as_xywh(np.reshape(cells["boxes"], (-1, 4))).tolist()
            masks = cells.get("masks") or itertools.repeat(None)
            for box, score, name, mask in zip(boxes, cells["scores"], cells["prediction"], masks):
                result = {"image_id": image, "category_id": self.category_ids[name], "bbox": box, "score": score}
                yield result | ({"segmentation": mask} if mask else {})


def _as_json(column: pa.Array) -> pa.Array:
    cells = (cell.as_py() for cell in column)
    return pa.array(
        [None if each is None else json.dumps(each, ensure_ascii=False) for each in cells], pa.large_string()
    )
