"""The files in which `evaluate` shows where a model goes wrong."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from datamodules.prediction import scores
from datamodules.prediction.table import PredictionTable
from datamodules.tasks.base import DataModule
from datamodules.writing.files import write_csv, writing

REPORTS = "classes.csv", "confusion.csv", "confusion.png", "mistakes.png"
_LISTED, MOST_CLASSES = 1000, 5000
"""A confusion matrix grows with their square. Past the first it has those that occur, and past the second none."""


def write_reports(dm: DataModule, table: PredictionTable, folder: Path) -> list[Path]:
    if not table.has_scores:
        return []
    files = {"classes.csv": table.class_scores()}
    if table.target == "class":
        files |= _confusion(table.classes, table.pairs())
    if not dm.read_catalog().is_stream(table.split):
        files["mistakes.png"] = dm.show_mistakes(table)
    return _write(files, folder)


def write_confusion(names: list[str], pairs: Any, folder: Path) -> list[Path]:
    """For masks."""
    pairs = np.asarray(pairs.cpu())
    return _write({"classes.csv": scores.of_pixels(names, pairs)} | _confusion(names, pairs), folder)


def _confusion(names: list[str], pairs: np.ndarray) -> dict[str, Any]:
    from datamodules.previews.mistakes import draw_confusion

    picture = {"confusion.png": draw_confusion(pairs, names)}
    classes = np.arange(len(names)) if len(names) <= _LISTED else np.setdiff1d(pairs[pairs[:, 2] > 0, :2], -1)
    if len(classes) > MOST_CLASSES:
        return picture
    listed, lost = (
        [names[at] for at in classes],
        scores.totals(pairs[:, 0], pairs[:, 2] * (pairs[:, 1] < 0), len(names)),
    )
    counts = pa.table([listed, *scores.matrix(pairs, classes).T], ["label", *(f"predicted {name}" for name in listed)])
    return {"confusion.csv": counts.append_column("unanswered", [lost[classes]]) if lost.any() else counts} | picture


def _write(files: dict[str, Any], folder: Path) -> list[Path]:
    for name, content in files.items():
        if isinstance(content, pa.Table):
            write_csv(folder / name, content)
        else:
            with writing(folder / name, "wb") as file:
                content.savefig(file, format="png")
    return [folder / name for name in files]
