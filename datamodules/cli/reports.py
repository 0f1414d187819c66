"""The files in which `evaluate` shows where a model goes wrong."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from datamodules.answers import scores
from datamodules.answers.files import write_csv, writing
from datamodules.answers.table import PredictionTable
from datamodules.tasks.base import DataModule

MOST_CLASSES = 5000
"""For a confusion matrix, which grows with their square."""


def write_reports(dm: DataModule, table: PredictionTable, folder: Path) -> list[Path]:
    if not len(table.scored_rows()):
        return []
    files = {"classes.csv": table.class_scores()}
    if table.target == "class" and len(table.classes) <= MOST_CLASSES:
        files |= _confusion(table.classes, table.confusion())
    if not dm.read_catalog().is_stream(table.split):
        files["mistakes.png"] = dm.show_mistakes(table)
    return _write(files, folder)


def write_confusion(names: list[str], matrix: Any, folder: Path) -> list[Path]:
    """For masks."""
    matrix = np.asarray(matrix.cpu())
    return _write({"classes.csv": scores.of_confusion(names, matrix)} | _confusion(names, matrix), folder)


def _confusion(names: list[str], matrix: np.ndarray) -> dict[str, Any]:
    from datamodules.previews.mistakes import draw_confusion

    counts = pa.table([names, *matrix.T], ["label", *(f"predicted {name}" for name in names)])
    return {"confusion.csv": counts, "confusion.png": draw_confusion(matrix, names)}


def _write(files: dict[str, Any], folder: Path) -> list[Path]:
    for name, content in files.items():
        if isinstance(content, pa.Table):
            write_csv(folder / name, content)
        else:
            with writing(folder / name, "wb") as file:
                content.savefig(file, format="png")
    return [folder / name for name in files]
