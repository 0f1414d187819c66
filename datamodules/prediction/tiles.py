"""Answers for whole images, from those for their tiles."""

import contextlib
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash
from torch import Tensor

from datamodules.decoding.media import Box
from datamodules.prediction.answers import NO_SKETCH
from datamodules.prediction.masks import MaskWriter, sketch_of
from datamodules.prediction.meaning import Meaning
from datamodules.prediction.table import PredictionTable
from datamodules.samples.table import Samples
from datamodules.samples.tiles import first_rows, rows_by_image, tile_of, whole_images


def by_image(rows: PredictionTable, tiles: Samples) -> PredictionTable:
    """A row for each image. It has an error if any of its tiles has."""
    firsts, readable = first_rows(tiles), rows.readable
    faults = np.array([own[readable[own].argmin()] for own in rows_by_image(tiles)])
    return replace(
        rows,
        outputs=rows.outputs[firsts],
        places={name: column.take(firsts) for name, column in rows.places.items()},
        errors=rows.errors.take(faults),
        labels=None if rows.labels is None else rows.labels.take(firsts),
        truth=None if rows.truth is None else rows.truth[firsts],
        extras={name: column.take(firsts) for name, column in rows.extras.items()},
    )


class TiledMaskWriter(MaskWriter):
    """It holds one image's classes until its last tile has come. The answer for that tile has the file's digest."""

    def __init__(self, folder: Any, table: Samples, outputs: str | None, ignore_index: int) -> None:
        self._tiles, self._firsts = table, first_rows(table)
        super().__init__(folder, whole_images(table), outputs, ignore_index)
        self._canvas: np.ndarray | None = None
        self._next, self._lost = 0, False

    def _image(self, row: int) -> int:
        return int(self._firsts.searchsorted(row, "right")) - 1

    def write(self, row: int, classes: Tensor, reading: str | None, *, lost: bool) -> tuple[int, Any, Tensor]:
        tile, indices = tile_of(self._tiles, row), classes.cpu().numpy()
        assert tile is not None
        if tile.number == 0:
            self._canvas, self._lost = np.empty(tile.size, np.int16), False
        elif row != self._next:  # a tile could not be read, or an earlier run has done the first ones
            self._canvas = None
        self._next, self._lost = row + 1, self._lost or lost
        if self._canvas is not None:
            core = Box(*tile.core)
            core.cut(self._canvas)[:] = core.within(Box(*tile.region)).cut(indices)
        answer: dict[str, Any] = {"reading": reading}
        if tile.number == tile.count - 1 and self._canvas is None:
            with contextlib.suppress(OSError):
                answer["digest"] = xxhash.xxh3_64_hexdigest(self.path(self._image(row)).read_bytes())
        elif tile.number == tile.count - 1:
            canvas, self._canvas = self._canvas, None
            if (digest := self.save(self._image(row), canvas, lost=self._lost)) is None:  # type: ignore[arg-type]
                return row, None, NO_SKETCH
            answer["digest"] = digest
        return row, answer, sketch_of(indices)

    def holds(self, row: int, answer: Any) -> bool:
        tile = tile_of(self._tiles, row)
        assert tile is not None
        return tile.number < tile.count - 1 or ("digest" in (answer or ()) and super().holds(self._image(row), answer))

    def finished(self, answered: np.ndarray) -> np.ndarray:
        whole = np.logical_and.reduceat(answered, self._firsts)
        return whole.repeat(np.diff(self._firsts, append=len(answered)))

    def table(self, rows: PredictionTable, meaning: Meaning, answers: list[Any]) -> PredictionTable:
        images = by_image(rows, self._tiles)
        lasts = [answers[own[-1]] if whole else None for own, whole in zip(rows_by_image(self._tiles), images.readable)]
        return super().table(images, meaning, lasts)
