"""Writes `last.ckpt` and `best.ckpt`."""

import contextlib
import itertools
import math
import shutil
import uuid
from pathlib import Path
from typing import TYPE_CHECKING, Any

from datamodules.cli.checkpoints import KEY
from datamodules.cli.curves import CURVES
from datamodules.cli.scores import NOTED_FILE, SCORES_FILE, Scores
from datamodules.errors import DataError, warn
from datamodules.lightning.checkpoints import read_checkpoint
from datamodules.lightning.namespaces import NAMESPACES
from datamodules.writing.files import writing

LAST, BEST = "checkpoints/last.ckpt", "checkpoints/best.ckpt"
RECORDS = "config.yaml", CURVES, SCORES_FILE, NOTED_FILE

if TYPE_CHECKING:
    from pytorch_lightning.callbacks import Checkpoint
else:  # a Trainer calls these after all other callbacks
    Checkpoint = type("Checkpoint", tuple(package.callbacks.Checkpoint for package, _ in NAMESPACES), {})


def make_room(folder: Path, resumed: str | None, run: str | None) -> None:
    """Another run's files in the folder all get the next free number, as in best-1.ckpt."""
    others = [name for name in (LAST, BEST) if (folder / name).exists() and not (run and run == _run_in(folder / name))]
    moved = [folder / name for name in (*others, *(RECORDS if resumed is None or LAST in others else ()))]
    if not (moved := [path for path in moved if path.exists()]):
        return
    for number in itertools.count(1):
        if not any(_numbered(folder / name, number).exists() for name in (LAST, BEST, *RECORDS)):
            break
    for path in moved:
        is_read = resumed is not None and path.resolve() == Path(resumed).expanduser().resolve()
        (shutil.copy2 if is_read else Path.rename)(path, _numbered(path, number))
    print(f"Kept the earlier run in {folder} as {', '.join(_numbered(path, number).name for path in moved)}")


def _numbered(path: Path, number: int) -> Path:
    return path.with_stem(f"{path.stem}-{number}")


def run_of(checkpoint: dict[str, Any]) -> str | None:
    """The same for a run and its resumes. None unless the command wrote it."""
    return checkpoint[KEY].get("run", "of the first release") if KEY in checkpoint else None


def _run_in(path: Path) -> str | None:
    try:
        return run_of(read_checkpoint(path))
    except DataError:
        return None


class Saver(Checkpoint):
    """Unlike a ModelCheckpoint, it learns from the run which score to follow, and keeps its best in a new folder."""

    def __init__(self, folder: Path, entry: dict[str, Any], scores: Scores, every: int | None) -> None:
        self._folder, self._entry, self._scores, self._every = folder, entry | {"run": uuid.uuid4().hex}, scores, every
        self._best: dict[str, Any] = {}
        self._step = 0
        self.restarted = False
        """By SLURM and not by the user, so a run that had stopped early stays stopped."""
        self.picks_best = True
        """Not without validation data of its own."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._folder = trainer.strategy.broadcast(self._folder)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint[KEY] = self._entry | {"best": self._best, "stopped": trainer.should_stop}

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """The file is asked for its score, as it may be newer than the checkpoint that training resumes from."""
        self._entry["run"] = checkpoint.get(KEY, {}).get("run", self._entry["run"])
        trainer.should_stop = self.restarted and checkpoint[KEY]["stopped"]
        here, beside = self._folder / BEST, sorted(Path(trainer.ckpt_path).expanduser().parent.glob("best*.ckpt"))
        for path in (here, *reversed(beside)) if trainer.is_global_zero and self.picks_best else ():
            with contextlib.suppress(DataError):
                if (entry := read_checkpoint(path).get(KEY, {})).get("run") == self._entry["run"]:
                    self._best = entry["best"]
                    if path is not here:
                        with open(path, "rb") as source, writing(here, "wb") as file:
                            shutil.copyfileobj(source, file)
                    return

    def save_last(self, trainer: Any) -> None:
        self._save(trainer, self._folder / LAST)

    def _save(self, trainer: Any, path: Path) -> None:
        """`make_room` has left only this run's checkpoints. Lightning gives each new file the default mode."""
        mode = path.stat().st_mode if trainer.is_global_zero and path.is_file() else None
        trainer.save_checkpoint(path, weights_only=False)
        if mode is not None:
            with contextlib.suppress(OSError):
                path.chmod(mode)

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        self._step = trainer.global_step

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if self._every and trainer.global_step // self._every > self._step // self._every:
            self.save_last(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self.save_last(trainer)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        monitor, sign = self._scores.monitor, 1 if self._scores.mode == "max" else -1
        if trainer.sanity_checking or not self.picks_best or not self._scores.latest:
            return
        if monitor is None:
            return warn("No score's name says which way is better, so no best.ckpt is kept. Set `monitor`.")
        score = self._scores.latest[monitor]
        earlier = sign * self._best["score"] if self._best.get("monitor") == monitor else -math.inf
        if trainer.strategy.broadcast(sign * score > earlier):
            self._best = {"monitor": monitor, "score": score, "epoch": trainer.current_epoch}
            self._save(trainer, self._folder / BEST)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.is_global_zero and (self._folder / LAST).exists():
            print(f"Checkpoint: {self._folder / LAST}")
        if trainer.is_global_zero and self._best:
            print(f"Best: {self._folder / BEST} ({self._best['score']:.4g} in epoch {self._best['epoch']})")
