"""Writes `last.ckpt` and `best.ckpt`."""

import contextlib
import math
import shutil
import uuid
from pathlib import Path
from typing import TYPE_CHECKING, Any

from datamodules.answers.files import writing
from datamodules.cli.checkpoints import KEY
from datamodules.cli.scores import Scores
from datamodules.errors import DataError, warn
from datamodules.trainer.checkpoints import read_checkpoint
from datamodules.trainer.namespaces import NAMESPACES

LAST, BEST = "checkpoints/last.ckpt", "checkpoints/best.ckpt"

if TYPE_CHECKING:
    from pytorch_lightning.callbacks import Checkpoint
else:  # a Trainer calls these after all other callbacks
    Checkpoint = type("Checkpoint", tuple(package.callbacks.Checkpoint for package, _ in NAMESPACES), {})


class Saver(Checkpoint):
    """Unlike a ModelCheckpoint, it learns from the run which score to follow, and keeps its best in a new folder."""

    def __init__(self, folder: Path, entry: dict[str, Any], scores: Scores, every: int | None) -> None:
        self._folder, self._entry, self._scores, self._every = folder, entry | {"run": uuid.uuid4().hex}, scores, every
        self._best: dict[str, Any] = {}
        self._step = 0
        self.restarted = False
        """By SLURM and not by the user, so a run that had stopped early stays stopped."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._folder = trainer.strategy.broadcast(self._folder)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint[KEY] = self._entry | {"best": self._best, "stopped": trainer.should_stop}

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """The file is asked for its score, as it may be newer than the checkpoint that training resumes from."""
        self._entry["run"] = checkpoint.get(KEY, {}).get("run", self._entry["run"])
        trainer.should_stop = self.restarted and checkpoint[KEY]["stopped"]
        here, beside = self._folder / BEST, Path(trainer.ckpt_path).expanduser().with_name(Path(BEST).name)
        for path in (here, beside) if trainer.is_global_zero else ():
            with contextlib.suppress(DataError):
                if (entry := read_checkpoint(path).get(KEY, {})).get("run") == self._entry["run"]:
                    self._best = entry["best"]
                    if path is beside:
                        with open(beside, "rb") as source, writing(here, "wb") as file:
                            shutil.copyfileobj(source, file)
                    return

    def save_last(self, trainer: Any) -> None:
        trainer.save_checkpoint(self._folder / LAST, weights_only=False)

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        self._step = trainer.global_step

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if self._every and trainer.global_step // self._every > self._step // self._every:
            self.save_last(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self.save_last(trainer)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        monitor, sign = self._scores.monitor, 1 if self._scores.mode == "max" else -1
        if trainer.sanity_checking or not self._scores.latest:
            return
        if monitor is None:
            return warn("No score's name says which way is better, so no best.ckpt is kept. Set `monitor`.")
        score = self._scores.latest[monitor]
        earlier = sign * self._best["score"] if self._best.get("monitor") == monitor else -math.inf
        if trainer.strategy.broadcast(sign * score > earlier):
            self._best = {"monitor": monitor, "score": score, "epoch": trainer.current_epoch}
            trainer.save_checkpoint(self._folder / BEST, weights_only=False)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.is_global_zero and (self._folder / LAST).exists():
            print(f"Checkpoint: {self._folder / LAST}")
        if trainer.is_global_zero and self._best:
            print(f"Best: {self._folder / BEST} ({self._best['score']:.4g} in epoch {self._best['epoch']})")
