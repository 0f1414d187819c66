"""`datamodules predict`."""

import copy
import glob
import os
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from pytorch_lightning.utilities import rank_zero_info

from datamodules.cli.checkpoints import restore
from datamodules.cli.models import Classifier, Segmenter, SimMIM
from datamodules.cli.outputs import output_path
from datamodules.cli.trainers import build_trainer
from datamodules.errors import DataModulesError, DataNotFoundError, SettingError, redact
from datamodules.prediction.progress import remove_progress
from datamodules.prediction.table import SUFFIXES, PredictionTable
from datamodules.settings import check_choice
from datamodules.tasks.base import DataModule
from datamodules.tasks.catalog_reader import lacks_labels
from datamodules.tasks.predictions import forward_step, split_to_predict


def run(config: DictConfig) -> None:
    """Write a table of predictions, or features=true, from ckpt_path=FILE; several files are averaged."""
    checkpoints, tables, trainer = _checkpoints(config.ckpt_path), [], None
    for checkpoint in checkpoints:
        dm, model = _restored(config, checkpoint)
        features = _gives_features(config, dm, model)
        if features and len(checkpoints) > 1:
            raise SettingError("Different models' features cannot be averaged. Give one file as ckpt_path.")
        path = output_path(config, "features.npz" if features else "predictions.csv", SUFFIXES)
        progress, catalog = path.with_name(f".{path.name}.progress"), dm.read_catalog()
        check_choice("split", config.split, (None, *catalog.splits()))
        split, trainer = config.split or split_to_predict(dm), trainer or build_trainer(config, model)
        rank_zero_info(f"Predicting the {split} split" + (f" with {redact(checkpoint)}" if checkpoint else ""))
        outputs = "features" if features else config.outputs or ("logits" if isinstance(model, Classifier) else None)
        kept = None if catalog.is_stream(split) else progress
        tables.append(dm.predict(model, trainer, split=split, outputs=outputs, progress=kept))
    if trainer is not None and trainer.is_global_zero:
        _write(tables[0] if len(tables) == 1 else PredictionTable.mean(tables), path, len(tables))
        remove_progress(progress)


def _checkpoints(given: Any) -> list[Any]:
    """Without any, the model is a pretrained one."""
    if given is None:
        return [None]
    found = []
    for each in map(str, given if OmegaConf.is_list(given) else [given]):
        pattern = os.path.expanduser(each)
        plain = "://" in each or os.path.exists(pattern) or not glob.has_magic(pattern)
        if not (matches := [each] if plain else sorted(glob.glob(pattern, recursive=True))):
            raise DataNotFoundError(f"ckpt_path={each} matches no file. Give .ckpt files, or a pattern for them.")
        found += matches
    return list(dict.fromkeys(found)) or [None]


def _restored(config: DictConfig, checkpoint: str | None) -> tuple[DataModule, Any]:
    own = copy.deepcopy(config)
    own.ckpt_path = checkpoint
    try:
        dm, model = restore(own)
    except DataModulesError as error:
        if OmegaConf.is_missing(config.datamodule, "data") or not lacks_labels(error, config.datamodule.data):
            raise
        config.datamodule.data = {"predict": config.datamodule.data}
        return _restored(config, checkpoint)
    dm.data = {"predict": dm.data} if dm.catalog_reader.is_unlabelled() else dm.data
    return dm, model


def _gives_features(config: DictConfig, dm: DataModule, model: Any) -> bool:
    """If they are not what the model gives anyway, it is made to."""
    if dm.open_classes:
        return True
    if not config.features and not isinstance(model, SimMIM):
        if isinstance(model, Segmenter):
            raise SettingError("`predict` writes a row for each file, and not masks. Set features=true for features.")
        return False
    if not callable(getattr(model, "features", None)):
        raise SettingError(f"features=true needs {type(model).__name__} to have a method `features(inputs)`.")
    model.predict_step = forward_step(dm, model.features)
    return True


def _write(table: PredictionTable, path: Path, models: int) -> None:
    table.save(path)
    missing = int((~table.readable).sum())
    notes = [f", the mean of {models} models"] * (models > 1) + [f"; {missing:,} have an `error` and no answer"] * bool(
        missing
    )
    print(f"Wrote {path}: {len(table):,} rows{''.join(notes)}")
