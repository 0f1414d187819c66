"""`datamodules predict`."""

import copy
import glob
import os
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from pytorch_lightning.utilities import rank_zero_info

from datamodules.cli.checkpoints import restore
from datamodules.cli.models import Classifier, SimMIM
from datamodules.cli.outputs import output_path
from datamodules.cli.trainers import build_trainer
from datamodules.errors import DataModulesError, DataNotFoundError, SettingError, redact
from datamodules.prediction.progress import remove_progress
from datamodules.prediction.table import SUFFIXES, PredictionTable, suffixes
from datamodules.settings import check_choice
from datamodules.tasks.base import DataModule
from datamodules.tasks.catalog_reader import lacks_labels
from datamodules.tasks.detection import DetectionDataModule
from datamodules.tasks.predictions import forward_step, split_to_predict
from datamodules.tasks.segmentation import SegmentationDataModule

_KINDS = {DetectionDataModule: "boxes", SegmentationDataModule: "masks"}


def run(config: DictConfig) -> None:
    """Write predictions, masks or features=true from ckpt_path=FILE; several files are averaged."""
    checkpoints, tables, trainer = _checkpoints(config.ckpt_path), [], None
    for checkpoint in checkpoints:
        dm, model = _restored(config, checkpoint)
        features = _gives_features(config, dm, model)
        kind = "features" if features else next((name for task, name in _KINDS.items() if isinstance(dm, task)), "")
        if kind and len(checkpoints) > 1:
            raise SettingError(f"Different models' {kind} cannot be averaged. Give one file as ckpt_path.")
        name = "features.npz" if features else "predictions.csv"
        path = _mask_folder(config) if kind == "masks" else output_path(config, name, suffixes(kind))
        progress, catalog = path.with_name(f".{path.name}.progress"), dm.read_catalog()
        check_choice("split", config.split, (None, *catalog.splits()))
        split, trainer = config.split or split_to_predict(dm), trainer or build_trainer(config, model)
        rank_zero_info(f"Predicting the {split} split" + (f" with {redact(checkpoint)}" if checkpoint else ""))
        outputs = "features" if features else config.outputs or ("logits" if isinstance(model, Classifier) else None)
        kept, folder = (
            None if catalog.is_stream(split) or kind == "masks" else progress,
            path if kind == "masks" else None,
        )
        tables.append(dm.predict(model, trainer, split=split, outputs=outputs, progress=kept, save_to=folder))
    if trainer is not None and trainer.is_global_zero:
        _write(tables[0] if len(tables) == 1 else PredictionTable.mean(tables), path, len(tables))
        remove_progress(progress)


def _mask_folder(config: DictConfig) -> Path:
    """It has no default, as every rank writes there, and a launcher's ranks each have a run folder of their own."""
    if config.output is None or Path(str(config.output)).suffix.lower() in SUFFIXES:
        raise SettingError(
            "`predict` writes a PNG mask for each image. Name a folder for them, as in output=predicted/."
        )
    return Path(str(config.output)).expanduser().resolve()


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
        return False
    if not callable(getattr(model, "features", None)):
        raise SettingError(f"features=true needs {type(model).__name__} to have a method `features(inputs)`.")
    model.predict_step = forward_step(dm, model.features)
    return True


def _write(table: PredictionTable, path: Path, models: int) -> None:
    missing = int((~table.readable).sum())
    if table.target == "masks":
        return print(
            f"Wrote {len(table) - missing:,} masks in {path}" + f"; {missing:,} images have none" * bool(missing)
        )
    table.save(path)
    notes = [f", the mean of {models} models"] * (models > 1) + [f"; {missing:,} have an `error` and no answer"] * bool(
        missing
    )
    print(f"Wrote {path}: {len(table):,} rows{''.join(notes)}")
