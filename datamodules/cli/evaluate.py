"""`datamodules evaluate`."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
from omegaconf import DictConfig
from pytorch_lightning.utilities import rank_zero_info
from pytorch_lightning.utilities.model_helpers import is_overridden

from datamodules import collectives
from datamodules.cli.checkpoints import restore
from datamodules.cli.models import Classifier, Embedder, OwnEmbedder, Reference, Segmenter
from datamodules.cli.outputs import check_run_folder, output_path, run_folder
from datamodules.cli.reports import REPORTS, write_confusion, write_reports
from datamodules.cli.scores import NOTED_FILE, SCORES_FILE, Scores, counted
from datamodules.cli.trainers import build_trainer, package_of
from datamodules.errors import SettingError
from datamodules.lightning.namespaces import Callback
from datamodules.metrics import Predictions
from datamodules.metrics.overlap import PixelConfusion
from datamodules.prediction.table import PredictionTable, suffixes
from datamodules.search.refining import as_steps
from datamodules.settings import check_choice
from datamodules.tasks.base import DataModule
from datamodules.tasks.detection import DetectionDataModule
from datamodules.tasks.predictions import describe_maker, make_table
from datamodules.tasks.retrieval import RetrievalDataModule
from datamodules.tasks.segmentation import SegmentationDataModule
from datamodules.writing.files import write_csv


def run(config: DictConfig) -> None:
    """Score ckpt_path=FILE or a pretrained model, and show its mistakes; output=FILE saves its answers."""
    as_steps(config.refine)  # a misspelling shows before the model is built
    dm, model = restore(config, divided=True)
    embeds, catalog = isinstance(dm, RetrievalDataModule), dm.read_catalog()
    splits = ("test", "val", "predict") if embeds else ("test", "val", "predict", "train")
    check_choice("split", config.split, (None, *splits))
    split = config.split or next(split for split in splits if split in catalog)
    if split == "train" and config.split is None and dm.catalog_reader.checkpoint_split is not None:
        dm.catalog_reader.checkpoint_split.check_held_out(dm, split)
    endings = suffixes("boxes" if (detects := isinstance(dm, DetectionDataModule)) else "class")
    path = output_path(config, *(("embeddings.npz", (".npz",)) if embeds else ("predictions.csv", endings)))
    check_run_folder(SCORES_FILE, *([NOTED_FILE] if embeds else REPORTS))
    wanted = path if config.output is not None or split == "predict" else None
    if isinstance(dm, SegmentationDataModule) and wanted:
        raise SettingError("`evaluate` scores masks, and `predict` writes them. Give data with masks, and no `output`.")
    if config.refine and not embeds:
        raise SettingError(f"refine={config.refine} is for datamodule=retrieval. Leave it out.")
    if isinstance(dm, RetrievalDataModule) and not isinstance(model, Reference) and _has(model, "forward"):
        model = OwnEmbedder(model, dm)
    count = "a stream of" if catalog.is_stream(split) else f"{len(catalog.table(split)):,}"
    rank_zero_info(
        f"Evaluating {count} {dm.make_request().sample_noun}"
        + (": all of the data" if split == "train" else f" of the {split} split")
    )
    evaluate = _evaluate if isinstance(model, Reference) else _evaluate_own
    try:
        (_evaluate_boxes if detects and _answers(model) else evaluate)(config, dm, model, split, wanted)
    finally:
        dm.teardown()


def _evaluate(config: DictConfig, dm: DataModule, model: Reference, split: str, path: Path | None) -> None:
    model.split, model.refine = split, list(as_steps(config.refine))
    stream = dm.read_catalog().is_stream(split)
    if isinstance(model, Segmenter):
        model.kept = PixelConfusion(model.num_classes, ignore_index=model.dm.ignore_index)
    elif isinstance(model, Classifier) or (isinstance(model, Embedder) and path):
        model.kept, model.kept_labels = Predictions(), {} if stream else None
    trainer = build_trainer(config, model, [Scores(run_folder(), note=model.note()), Writer(run_folder(), path)])
    if stream and dm.sharded_stream and trainer.world_size > 1 and isinstance(model, Classifier):
        if path:
            raise SettingError("A sharded stream has no order across devices. Write `output` from one device.")
        model.kept = model.kept_labels = None
    trainer.validate(model, dm.evaluation_loaders(split), verbose=False)


def _evaluate_own(config: DictConfig, dm: DataModule, model: Any, split: str, path: Path | None) -> None:
    """Its own steps give the scores, and a second pass gives its answers."""
    trainer = build_trainer(config, model, [Scores(run_folder())])
    steps = [name for name in ("test", "validation") if _has(model, f"{name}_step") and split != "predict"]
    answers = _answers(model)
    if not (answers if path else answers or steps):
        raise SettingError(f"{config.model._target_} has no `forward` or `predict_step` to give answers. Add one.")
    if steps:
        testing = steps[0 if split == "test" else -1] == "test"
        setattr(dm, "test_dataloader" if testing else "val_dataloader", functools.partial(dm.evaluation_loaders, split))
        (trainer.test if testing else trainer.validate)(model, datamodule=dm, verbose=False)
    labelled = dm.read_catalog().is_stream(split) or dm.read_catalog().table(split).at_hand().has_target.any()
    if not answers or isinstance(dm, SegmentationDataModule) or not (path or labelled):
        return
    try:
        table = dm.predict(model, trainer, split=split, outputs=config.get("outputs"))
    except SettingError as error:
        if path or not steps:
            raise
        return rank_zero_info(f"There are no reports on each class. {error}")
    if trainer.is_global_zero:
        _write_table(dm, table, run_folder(), path)


def _evaluate_boxes(config: DictConfig, dm: DataModule, model: Any, split: str, path: Path | None) -> None:
    """A table of boxes gives its own scores, so one pass is enough for any model."""
    table: Any = dm.predict(model, trainer := build_trainer(config, model), split=split)
    if not trainer.is_global_zero:
        return
    if table.has_scores:
        scores = Scores(run_folder())
        scores.latest = {f"{split}/{name}": value for name, value in counted(table.scores()).items()}
        scores.report()
    _write_table(dm, table, run_folder(), path)


def _answers(model: Any) -> bool:
    return _has(model, "forward") or _has(model, "predict_step")


def _has(model: Any, method: str) -> bool:
    return is_overridden(method, model, package_of(model).LightningModule)


class Writer(Callback):
    """Writes what the model has kept, in the process that ran it."""

    def __init__(self, folder: Path, path: Path | None) -> None:
        self._folder, self._path = folder, path

    def on_validation_end(self, trainer: Any, model: Any) -> None:
        dm, kept, labels = model.dm, None if model.kept is None else model.kept.compute(), model.kept_labels
        if labels is not None:
            labels = {
                row: label for own in collectives.gather(labels, dm.planner.find_world()) for row, label in own.items()
            }
        if kept is None or not trainer.is_global_zero:
            return
        if isinstance(model, Segmenter):
            _announce(write_confusion(dm.classes, kept, self._folder))
        else:
            table = make_table(dm, model.split, kept[0].cpu(), kept[1].cpu(), labels)
            table = _as_embeddings(dm, table, model) if isinstance(model, Embedder) else table
            _write_table(dm, table, self._folder, self._path)


def _announce(paths: list[Path]) -> None:
    if paths:
        print(f"Wrote {', '.join(path.name for path in paths)} in {paths[0].parent}")


def _write_table(dm: DataModule, table: PredictionTable, folder: Path, path: Path | None) -> None:
    if path:
        if path.suffix.lower() == ".csv" and table.target in ("class", "multilabel"):
            write_csv(path, _with_first_columns(table, stream=dm.read_catalog().is_stream(table.split)))
        else:
            table.save(path, every_output=table.target == "features")
        print(f"Wrote {path}")
    _announce(write_reports(dm, table, folder))


def _with_first_columns(table: PredictionTable, *, stream: bool) -> pa.Table:
    """Scripts count on a stream's bare numbers, on `label` even without labels, and on one class as `prediction`."""
    places = table.places | ({"path": pa.array(range(len(table)))} if stream else {})
    labels = pa.nulls(len(table), pa.string()) if table.labels is None else table.labels
    columns = replace(table, places=places, labels=labels, target="class").to_arrow(every_output=False)
    if table.target == "class":
        return columns
    every = table.to_arrow(every_output=False)["prediction"]
    return columns.add_column(columns.column_names.index("confidence") + 1, "predicted labels", every)


def _as_embeddings(dm: DataModule, table: PredictionTable, model: Embedder) -> PredictionTable:
    """They say which are queries and which the gallery, and have `labels` even where there are none."""
    samples = dm.read_catalog().table(table.split).whole()
    roles = {f"is_{role}": pa.array(samples.column(role)) for role in ("query", "gallery")}
    labels = pa.nulls(len(table), pa.string()) if table.labels is None else table.labels
    maker = describe_maker(dm, model.network if isinstance(model, OwnEmbedder) else model)
    return replace(table, places=table.places | roles, labels=labels, maker=maker)
