"""A detector's answers as list columns of a table, and as COCO's results."""

import itertools
import json
import os
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from datamodules.batch import Batch
from datamodules.errors import DataError, SettingError
from datamodules.lightning.memory import Memory
from datamodules.metrics.detections import Detections, as_xywh, read_detections
from datamodules.prediction.answers import NO_SKETCH, Answers, as_piece
from datamodules.prediction.file_names import relative_paths
from datamodules.prediction.meaning import Meaning, model_classes
from datamodules.prediction.progress import Piece
from datamodules.prediction.table import PredictionTable
from datamodules.samples.catalog import Catalog
from datamodules.samples.objects import own_id
from datamodules.samples.table import Samples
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
        found = [each and Detections(*(part.numpy() for part in each[:3]), each[3]) for each in answers]
        return box_table(rows, meaning, found, _image_ids(self._table))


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


def box_table(rows: PredictionTable, meaning: Meaning, found: list[Detections | None], ids: list[Any]) -> "BoxTable":
    answered = [each for each in found if each is not None]
    offsets = np.cumsum([0, *(len(each.scores) if each else 0 for each in found)])
    missing = pa.array([each is None for each in found], pa.bool_())

    def joined(part: int, dtype: Any) -> pa.Array:
        return pa.array(np.concatenate([np.zeros(0, dtype), *(each[part].ravel() for each in answered)]))  # type: ignore[union-attr]

    values = {
        "boxes": pa.ListArray.from_arrays(np.arange(offsets[-1] + 1) * 4, joined(0, np.float32)),
        "scores": joined(1, np.float32),
        "prediction": pa.array(meaning.names, pa.string()).take(joined(2, np.int64)),
    }
    if any(each.masks is not None for each in answered):
        masks = [mask for each in answered for mask in each.masks or [None] * len(each.scores)]
        values["masks"] = pa.array(masks, _RUN_LENGTHS)
    columns = {name: pa.ListArray.from_arrays(offsets, each, mask=missing) for name, each in values.items()}
    categories = {name: own for own, name in (meaning.codes or {}).items()}
    return BoxTable(**vars(replace(rows, answers=columns)), image_ids=ids, category_ids=categories)


@dataclass(eq=False, repr=False)
class BoxTable(PredictionTable):
    image_ids: list[Any] = field(default_factory=list)
    category_ids: dict[str, Any] = field(default_factory=dict)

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
        for own, file in zip(self.image_ids, self["path"]):
            if files.setdefault(own, file) != file:
                raise DataError(
                    f"{files[own]} and {file} both have the image id {own!r}, so COCO's results cannot tell them "
                    "apart. Predict each annotation file by itself, or save a .csv or .parquet table."
                )
        with writing(path) as out:
            out.write("[")
            out.writelines(
                ("," if at else "") + f"\n{json.dumps(each)}" for at, each in enumerate(self._coco_results())
            )
            out.write("\n]\n")

    def _coco_results(self) -> Iterator[dict[str, Any]]:
        # An image that the data lists twice has its results once.
        for image, row in {image: row for row, image in enumerate(self.image_ids)}.items():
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
