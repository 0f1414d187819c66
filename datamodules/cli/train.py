"""`datamodules train`."""

import contextlib
import os
import warnings
from typing import Any

from omegaconf import DictConfig, OmegaConf
from pytorch_lightning import seed_everything
from pytorch_lightning.utilities import rank_zero_info

from datamodules.cli import slurm
from datamodules.cli.checkpoints import load_weights, make_entry, recall, recalled_data
from datamodules.cli.config import as_yaml, if_known
from datamodules.cli.curves import Curves
from datamodules.cli.models import Reference, build_model, count_outputs
from datamodules.cli.outputs import check_run_folder, run_folder
from datamodules.cli.saving import RECORDS, Saver, make_room, run_of
from datamodules.cli.scores import Scores
from datamodules.cli.trainers import build_trainer
from datamodules.errors import SettingError
from datamodules.samples.datasets import Items
from datamodules.samples.holding_out.contents import PARTS
from datamodules.samples.holding_out.division import by_shard
from datamodules.samples.table import Paths, Samples
from datamodules.settings import check_count
from datamodules.tasks.base import DataModule
from datamodules.writing.files import writing

_FIX = "Give the files only as test, and hold training data out with datamodule.val_split=0.1."


def run(config: DictConfig) -> None:
    """Train a timm model or your own, or resume with ckpt_path=FILE."""
    check_count("save_every", config.save_every or None, optional=True)
    restarted = slurm.return_to_run(config, note := slurm.folder_note(config))
    checkpoint = recall(config)
    seed_everything(config.seed, **if_known(seed_everything, verbose=False))
    dm = recalled_data(config, checkpoint, keep=("classes", "target"))  # a resume checks those itself
    dm.read_catalog().table("train")
    if not (picks_best := _has_own_validation(dm)) and "val" in dm.read_catalog():
        if config.monitor:
            raise SettingError(
                f"monitor={config.monitor} would choose on the test set, as val is the same files. {_FIX}"
            )
        rank_zero_info(f"The val and test splits are the same files, so there will be no best.ckpt. {_FIX}")
    model = build_model(config, dm, count_outputs(dm))
    if isinstance(model, Reference):
        model.check_trainable()
        if ":" in config.model.name and not (checkpoint or config.model.pretrained):
            rank_zero_info(f"{config.model.name} starts from random weights. For its own, set model.pretrained=true.")
        config.monitor = config.monitor or (model.main_score() if picks_best else None)
        if checkpoint:
            load_weights(config, model, checkpoint)  # for the message, if they do not fit
    resumed_run = run_of(checkpoint)
    del checkpoint

    folder, tests_at_end = run_folder(), isinstance(model, Reference) and _has_only_a_test_set(dm)
    if tests_at_end:
        model.split = "test"
    scores = Scores(folder, config.monitor, config.monitor_mode, model.note() if isinstance(model, Reference) else "")
    config.monitor_mode = scores.mode
    saver = Saver(folder, make_entry(config) | {"job": slurm.job_id()}, scores, config.save_every)
    saver.restarted, saver.picks_best = restarted, picks_best
    saves = config.trainer.get("enable_checkpointing", True) and not config.trainer.get("fast_dev_run")
    trainer = build_trainer(config, model, [scores, saver] if saves else [scores], Curves(folder))
    check_run_folder(*RECORDS)
    if trainer.is_global_zero:
        make_room(folder, config.ckpt_path and str(config.ckpt_path), resumed_run)
        _record(config, trainer, note)
    # Checkpoints of the first release were written by a ModelCheckpoint.
    warnings.filterwarnings("ignore", "(?s).*callbacks used to create the checkpoint.*ModelCheckpoint")
    with slurm.requeueing(trainer, saver) if saves else contextlib.nullcontext():
        # Where Lightning lacks the option, `recall` has already refused a checkpoint that holds code.
        trainer.fit(model, dm, ckpt_path=config.ckpt_path, **if_known(trainer.fit, weights_only=True))
    if tests_at_end:
        trainer.validate(model, dm.evaluation_loaders("test"), verbose=False)


def _has_own_validation(dm: DataModule) -> bool:
    """In retrieval, a validation split stands in for a test set that is missing, and that does not count."""
    catalog, pool = dm.read_catalog(), dm.catalog_reader.pool
    has_test = "test" in catalog and (pool is None or not {"test", "query"}.isdisjoint(pool.stated))
    if "val" not in catalog or not has_test or catalog.is_stream("val") or catalog.is_stream("test"):
        return "val" in catalog
    if isinstance(catalog.table("val").stores[0], Items):  # where names tell nothing
        return True
    return _samples(by_shard(catalog.table("val"))) != _samples(by_shard(catalog.table("test")))


def _samples(table: Samples) -> set[tuple[Any, ...]]:
    """In any order. A video's segments differ only by their start."""
    starts = [table.columns[name].astype(str) for name in PARTS if name in table.columns]
    return set(zip(map(os.path.abspath, Paths(table)), *starts))


def _has_only_a_test_set(dm: DataModule) -> bool:
    """As retrieval's benchmarks have. One labelled folder is its own test set, which proves nothing."""
    return dm.open_classes and "val" not in dm.read_catalog() and dm.paths("test") != dm.paths("train")


def _record(config: DictConfig, trainer: Any, note: Any) -> None:
    with writing(run_folder() / "config.yaml") as file:
        file.write(text := as_yaml(config))
    if note:
        slurm.note_folder(note)
    for logger in trainer.loggers:
        logger.log_hyperparams(OmegaConf.to_container(OmegaConf.create(text)))
