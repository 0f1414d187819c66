"""Answers that are more than a row of numbers, such as boxes or a mask."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from datamodules.batch import Batch
from datamodules.lightning.memory import Memory
from datamodules.prediction.meaning import Meaning
from datamodules.prediction.progress import Piece
from datamodules.prediction.table import PredictionTable
from datamodules.samples.catalog import Catalog

NO_SKETCH = torch.full((16,), torch.nan)
"""A sketch is a few numbers by which a resumed run checks that the model still gives an answer. This is for none."""


class Answers(ABC):
    """What a task makes of its model's outputs. An answer is plain values and tensors, so that progress can hold it."""

    progress: Path | None = None
    """Where finished rows are kept until the end, if the user names no place."""

    @abstractmethod
    def start(self, catalog: Catalog, memory: Memory | None) -> Meaning:
        """On each rank, once the model's weights are loaded. `memory` is what its checkpoint remembers."""

    @abstractmethod
    def piece(self, outputs: Any, batch: Batch) -> Piece:
        """From `as_piece`."""

    def holds(self, row: int, answer: Any) -> bool:
        """Whether an answer that an earlier run kept can still be used."""
        return True

    def finished(self, answered: np.ndarray) -> np.ndarray:
        """Of the rows whose answers hold, those that need not be predicted again for the sake of others."""
        return answered

    def other_reading(self, answers: list[Any]) -> str | None:
        """The `outputs` to predict again with, if the whole split shows that some rows were misread."""
        return None

    @abstractmethod
    def table(self, rows: PredictionTable, meaning: Meaning, answers: list[Any]) -> PredictionTable:
        """The table with each row's answer, which is None where `rows` has an error."""


def as_piece(answered: list[tuple[int, Any, Tensor]]) -> Piece:
    """From the row, answer and sketch of each sample that a step has finished."""
    sketches = torch.zeros(len(answered), len(NO_SKETCH))
    for sketch, (*_, own) in zip(sketches, answered):
        sketch[: len(own)] = own
    indices = torch.tensor([row for row, *_ in answered], dtype=torch.int64)
    return {"indices": indices, "outputs": sketches, "answers": [answer for _, answer, _ in answered]}


def by_row(pieces: list[Piece], count: int) -> list[Any]:
    found = {row: answer for piece in pieces for row, answer in zip(piece["indices"].tolist(), piece["answers"])}
    return list(map(found.get, range(count)))
