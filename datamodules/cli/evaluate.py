"""`datamodules evaluate`."""

import csv
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig
from pytorch_lightning.utilities import rank_zero_info
from pytorch_lightning.utilities.model_helpers import is_overridden
from torch import Tensor

from datamodules.cli.checkpoints import restore
from datamodules.cli.models import Classifier, Embedder, Reference, Regressor, Segmenter
from datamodules.cli.outputs import output_path, run_folder, writing
from datamodules.cli.scores import Scores
from datamodules.cli.trainers import build_trainer, package_of
from datamodules.errors import SettingError
from datamodules.metrics import Predictions
from datamodules.settings import check_choice
from datamodules.sources.samples import Samples
from datamodules.tasks.base import DataModule
from datamodules.tasks.retrieval import RetrievalDataModule
from datamodules.trainer.namespaces import Callback


def run(config: DictConfig) -> None:
    """Score ckpt_path=FILE or a pretrained model; output=FILE saves predictions or embeddings."""
    dm, model = restore(config)
    embeds = isinstance(dm, RetrievalDataModule)
    splits = ("test", "val", "predict") if embeds else ("test", "val", "predict", "train")
    check_choice("split", config.split, (None, *splits))
    split = config.split or next(split for split in splits if split in dm.read_catalog())
    name = "embeddings.npz" if embeds else "predictions.csv"
    path = output_path(config, name, (Path(name).suffix,))
    if isinstance(model, Segmenter) and (config.output is not None or split == "predict"):
        raise SettingError("`evaluate` scores masks, and does not write them. Give data with masks, and no `output`.")
    callbacks: list[Any] = [Scores(run_folder())]
    if not isinstance(model, Reference):
        return _run_own_steps(build_trainer(config, model, callbacks), model, dm, split)
    model.split = split
    if isinstance(model, Classifier | Embedder) and (config.output is not None or split == "predict"):
        model.kept = Predictions()
        callbacks.append(Writer(path))
    trainer = build_trainer(config, model, callbacks)
    count = "a stream of" if dm.read_catalog().is_stream(split) else f"{len(dm.read_catalog().table(split)):,}"
    rank_zero_info(
        f"Evaluating {count} {dm.make_request().noun}"
        + (": all of the data" if split == "train" else f" of the {split} split")
    )
    try:
        trainer.validate(model, dm.evaluation_loaders(split), verbose=False)
    finally:
        dm.teardown()


def _run_own_steps(trainer: Any, model: Any, dm: Any, split: str) -> None:
    """Its `test_step` on the test split, and otherwise its `validation_step`, if it has one."""
    steps = [
        name
        for name in ("test_step", "validation_step")
        if is_overridden(name, model, package_of(model).LightningModule)
    ]
    if not steps or split == "predict":
        return
    testing = steps[0 if split == "test" else -1] == "test_step"
    setattr(dm, "test_dataloader" if testing else "val_dataloader", functools.partial(dm.evaluation_loaders, split))
    (trainer.test if testing else trainer.validate)(model, datamodule=dm, verbose=False)


class Writer(Callback):
    def __init__(self, path: Path) -> None:
        self._path = path

    def on_validation_end(self, trainer: Any, model: Any) -> None:
        indices, outputs = (values.cpu() for values in model.kept.compute())
        if trainer.is_global_zero:
            dm, path = model.dm, self._path
            table, rows = dm.read_catalog().table(model.split), indices.tolist()
            if isinstance(model, Embedder):
                _write_embeddings(path, dm, table, rows, outputs)
            elif isinstance(model, Regressor):
                names = dm.read_catalog().value_names or model.value_names
                _write_table(path, dm, table, rows, _value_cells(names, table, rows, outputs))
            else:
                best = outputs.max(1)
                pairs = torch.stack([best.indices, best.values], 1)
                _write_table(path, dm, table, rows, _class_cells(dm.classes, table, rows, pairs))
            print(f"Wrote {path}")


def _label(table: Samples, row: int) -> str:
    return "|".join(table.names[label] for label in np.ravel(table.labels[row]) if label >= 0)


def _write_embeddings(path: Path, dm: DataModule, table: Samples, rows: list[int], outputs: Tensor) -> None:
    flags = {f"is_{role}": table.column(role)[rows] for role in ("query", "gallery")}
    flags |= {f"extra_{name}": _plain(table.cells[name].take(rows)) for name in dm.extras if name in table.cells}
    paths, labels = [table.path(row) for row in rows], [_label(table, row) for row in rows]
    with writing(path, "wb") as file:
        np.savez(file, version=1, embeddings=outputs.numpy(), paths=paths, labels=labels, **flags)  # type: ignore[arg-type]


def _plain(cells: Any) -> np.ndarray:
    """Without Python objects, which NumPy would pickle."""
    array = cells.to_numpy()
    return array.astype(str) if array.dtype == object else array


Cells = tuple[list[str], Iterator[list[str]]]
"""Headers, and each row's cells."""


def _class_cells(classes: list[str], table: Samples, rows: list[int], outputs: Tensor) -> Cells:
    def cells(row: int, predicted: float, confidence: float) -> list[str]:
        label = _label(table, row) if table.stream is None else ""
        return [label, classes[int(predicted)] if classes else str(int(predicted)), f"{confidence:.4f}"]

    return ["label", "prediction", "confidence"], (cells(row, *each) for row, each in zip(rows, outputs.tolist()))


def _value_cells(names: list[str], table: Samples, rows: list[int], outputs: Tensor) -> Cells:
    known = table.values[rows] if table.values is not None and table.stream is None else np.full(len(rows), np.nan)
    both = np.hstack([np.broadcast_to(known.reshape(len(rows), -1), outputs.shape), outputs.numpy()])
    cells = (["" if np.isnan(value) else f"{value:.7g}" for value in row] for row in both)
    return [*names, *(f"predicted {name}" for name in names)], cells


def _write_table(path: Path, dm: DataModule, table: Samples, rows: list[int], columns: Cells) -> None:
    (headers, lines), extras = columns, [name for name in dm.extras if name in table.cells]
    with writing(path) as file:
        writer = csv.writer(file)
        writer.writerow(map(_as_text, ["path", *headers, *extras]))
        for row, cells in zip(rows, lines):
            further = (table.cells[name][row].as_py() for name in extras)
            name = table.path(row) if table.stream is None else str(row)
            writer.writerow(map(_as_text, [name, *cells, *("" if cell is None else str(cell) for cell in further)]))


def _as_text(cell: str) -> str:
    """A spreadsheet would run these as formulas."""
    return (
        f"'{cell}" if re.match(r"[=+\-@\t\r]", cell) and not re.fullmatch(r"-?\d+(\.\d+)?(e[-+]\d+)?", cell) else cell
    )
