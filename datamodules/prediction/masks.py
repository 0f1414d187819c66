"""Writes a segmentation model's answers as PNG masks."""

import contextlib
import io
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import xxhash
from PIL import Image
from torch import Tensor

from datamodules.batch import Batch
from datamodules.decoding.masks import distinct_values
from datamodules.errors import SettingError
from datamodules.fields.mask_codes import UNKNOWN, Lookup
from datamodules.lightning.memory import Memory
from datamodules.metrics.outputs import KINDS, out_of_range
from datamodules.metrics.pixel_scores import NO_ANSWER, at_file_size, best_classes, is_single, score_maps
from datamodules.prediction.answers import NO_SKETCH, Answers, as_piece
from datamodules.prediction.assembly import NOT_REACHED, texts
from datamodules.prediction.file_names import output_names
from datamodules.prediction.meaning import Meaning, model_classes
from datamodules.prediction.progress import Piece
from datamodules.prediction.table import PredictionTable
from datamodules.samples.catalog import Catalog
from datamodules.samples.table import Samples
from datamodules.settings import check_choice
from datamodules.writing.files import writing
from datamodules.writing.guard import check_outputs, is_ours

_FIX = "Choose another folder."


class MaskWriter(Answers):
    """Each rank writes its own rows at once. An answer is its file's digest, and how a single score was read."""

    def __init__(self, folder: Any, table: Samples, outputs: str | None, ignore_index: int) -> None:
        check_choice("outputs", outputs, KINDS)
        if not isinstance(folder, str | os.PathLike) or "://" in str(folder) or Path(folder).expanduser().is_file():
            raise SettingError(f"save_to={folder!r} must be a local folder.")
        self.folder, self.outputs, self.ignore_index = Path(folder).expanduser().absolute(), outputs, ignore_index
        self.progress, self._codes = self.folder / ".progress", table.codes
        self._names = output_names(table, ".png")
        paths, real = [self.folder / name for name in dict.fromkeys(self._names)], self.folder.resolve()
        if link := next((path for path in paths if not path.resolve().is_relative_to(real)), None):
            raise SettingError(f"A link leads {link} out of {self.folder}, so it is not written. {_FIX}")
        check_outputs(paths, _FIX)

    def path(self, row: int) -> Path:
        return self.folder / (self._names[row] if self._names else f"{row}.png")  # a stream has no names

    def start(self, catalog: Catalog, memory: Memory | None) -> Meaning:
        codes, classes = self._codes, model_classes(catalog, memory)
        if codes is None and memory is not None and catalog.splits() == ["predict"]:
            codes = memory.codes
        self._meaning = Meaning("masks", classes, self.outputs, codes)
        self._unnamed = classes == ["0"] and not catalog.given
        self._are_logits = False
        return self._meaning

    def piece(self, outputs: Any, batch: Batch) -> Piece:
        answered, size = [], batch.targets.shape[1:]
        for row, scores, original in zip(batch.indices.tolist(), score_maps(outputs, batch), batch.originals or ()):
            if original is not None:
                classes, reading = self.read(scores, size, (len(original.rows), len(original.columns)))
                lost = bool((classes == NO_ANSWER).any())
                classes = at_file_size(classes, original) if classes.shape[1:] == size else classes
                answered.append(self.write(row, classes[0], reading, lost=lost))
        return as_piece(answered)

    def read(self, scores: Tensor, *sizes: tuple[int, ...]) -> tuple[Tensor, str | None]:
        """The `[1, H, W]` classes. A single score is a probability, until one shows that the model gives logits."""
        if self._unnamed:  # no mask, setting or checkpoint has counted the classes
            count = max(len(scores), 2) if scores.ndim == 3 else 2 if scores.is_floating_point() else 255
            self._meaning.names, self._unnamed = list(map(str, range(count))), False
        classes = best_classes(scores, len(self._meaning.names), self.ignore_index, *sizes)
        if len(classes) == 1:
            return classes, None
        self._are_logits |= is_single(scores) and bool(out_of_range(scores).any())
        reading = self.outputs or ("logits" if self._are_logits else "probabilities")
        return classes[:1] if reading == "logits" else classes[1:], reading

    def write(self, row: int, classes: Tensor, reading: str | None, *, lost: bool) -> tuple[int, Any, Tensor]:
        """A row's answer, from its `[H, W]` classes. `lost` says that the model gave none for some of them."""
        if (digest := self.save(row, indices := classes.cpu().numpy(), lost=lost)) is None:
            return row, None, NO_SKETCH
        return row, {"digest": digest, "reading": reading}, sketch_of(indices)

    def save(self, row: int, indices: np.ndarray, *, lost: bool) -> str | None:
        """Gives the file's digest, or None if there is no answer to write."""
        lookup = Lookup(self._meaning.codes, self._meaning.names, self.ignore_index)
        values, present = lookup.stored(len(self._meaning.names)), distinct_values(indices)
        unwritten = present[values[present] == UNKNOWN]
        if (present == NO_ANSWER).all() or (lost and NO_ANSWER in unwritten):
            return None
        if len(unwritten):
            what = "pixels that evaluation cuts off"
            what = what if unwritten[0] == NO_ANSWER else f"the class {self._meaning.names[unwritten[0]]!r}"
            raise SettingError(
                f"No value that a PNG can hold stands for {what}, so {self.path(row)} cannot be written. Give one in "
                "`mask_values`, where None marks ignored pixels."
            )
        if lookup.colours:
            pixels = (values[:, None] >> (16, 8, 0)).astype(np.uint8)
        else:
            pixels = values.astype(np.uint8 if values[present].max() < 256 else np.uint16)
        Image.fromarray(pixels[indices]).save(encoded := io.BytesIO(), "PNG")
        with writing(self.path(row), "wb", checked=bool(self._names)) as file:
            file.write(encoded.getbuffer())
        return xxhash.xxh3_64_hexdigest(encoded.getbuffer())

    def holds(self, row: int, answer: Any) -> bool:
        with contextlib.suppress(OSError):
            return bool(answer) and xxhash.xxh3_64_hexdigest(self.path(row).read_bytes()) == answer["digest"]
        return False

    def other_reading(self, answers: list[Any]) -> str | None:
        return "logits" if {"logits", "probabilities"} <= {each["reading"] for each in answers if each} else None

    def table(self, rows: PredictionTable, meaning: Meaning, answers: list[Any]) -> PredictionTable:
        files = [self.path(row) for row in range(len(answers))]
        failed = {path for path, error in zip(files, rows["error"]) if error not in (None, NOT_REACHED)}
        for stale in failed - {path for path, answer in zip(files, answers) if answer}:
            with contextlib.suppress(FileNotFoundError):  # an earlier run's mask would pass for this model's
                if self._names and is_ours(stale):
                    stale.unlink()
        written = texts(answer and str(path) for path, answer in zip(files, answers))
        return replace(rows, answers={"prediction": written})


def sketch_of(indices: np.ndarray) -> Tensor:
    return F.adaptive_avg_pool2d(torch.from_numpy(indices)[None] + 1.0, 4).flatten()
