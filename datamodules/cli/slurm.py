"""A job that SLURM puts back in the queue goes on where it stood."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xxhash
from hydra.core.hydra_config import HydraConfig
from hydra.utils import to_absolute_path
from omegaconf import DictConfig, read_write
from pytorch_lightning.utilities import rank_zero_info

from datamodules.cli.checkpoints import KEY
from datamodules.cli.config import plain
from datamodules.cli.folders import Folders
from datamodules.cli.outputs import run_folder
from datamodules.cli.saving import LAST, Saver
from datamodules.errors import warn
from datamodules.lightning.checkpoints import read_checkpoint
from datamodules.lightning.namespaces import Callback
from datamodules.writing.files import writing

REQUEUED = 75
"""The exit status, EX_TEMPFAIL. With 0, the job's script would take the training for finished."""
_STEPS_BETWEEN_VOTES = 10  # a vote waits for the GPU


def job_id() -> str | None:
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ.get('SLURM_ARRAY_TASK_ID')}"
    return os.environ.get("SLURM_JOB_ID")


def folder_note(config: DictConfig) -> Path | None:
    """Where a job notes its folder, if that is named after the time. One job may train several models."""
    if not job_id() or not Folders.named_by_time:
        return None
    settings = repr([plain(config, key) for key in ("datamodule", "model", "seed", "trainer.max_epochs")])
    return Path(to_absolute_path("outputs/slurm"), f"{job_id()}-{xxhash.xxh3_64_hexdigest(settings.encode())}")


def return_to_run(config: DictConfig, note: Path | None) -> bool:
    """In a restarted job, go back to the first attempt's folder and take its last checkpoint, if it has one."""
    if not job_id() or os.environ.get("SLURM_RESTART_COUNT", "0") == "0":
        return False
    if note and note.exists():
        with read_write(settings := HydraConfig.get()):  # type: ignore[arg-type]
            settings.run.dir = settings.runtime.output_dir = note.read_text(encoding="utf-8")
    if (last := run_folder() / LAST).exists() and read_checkpoint(last).get(KEY, {}).get("job") == job_id():
        config.ckpt_path = str(last)
        return True
    return False


def note_folder(note: Path) -> None:
    with writing(note) as file:
        file.write(str(run_folder()))


def wait_for(process: subprocess.Popen) -> int:
    """A sweep hands the signal on to its job, and does not die of it."""
    if not job_id():
        return process.wait()
    handler = signal.signal(signal.SIGUSR1, lambda number, _: process.send_signal(number))
    try:
        return process.wait()
    finally:
        signal.signal(signal.SIGUSR1, handler)


def requeueing(trainer: Any, saver: Saver) -> contextlib.AbstractContextManager[None]:
    """It follows the Trainer's SLURMEnvironment, in which another signal can be chosen."""
    environment = trainer._accelerator_connector.cluster_environment
    if not job_id() or not getattr(environment, "auto_requeue", True):
        return contextlib.nullcontext()
    callback = Requeue(saver, getattr(environment, "requeue_signal", signal.SIGUSR1))
    trainer.callbacks.append(callback)
    return callback.listening()


class Requeue(Callback):
    """Saves between two steps. Lightning's own handler saves wherever the signal finds it, even amid an update."""

    def __init__(self, saver: Saver, number: int) -> None:
        self._saver, self._number = saver, number
        self._signalled = self._saved = False
        self._step = self._batches = 0

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """SLURM signals workers too, and they would die of it. They inherit that it is blocked."""
        handler = signal.signal(self._number, lambda *_: setattr(self, "_signalled", True))  # for other threads
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [self._number])
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
            signal.signal(self._number, handler)

    def _save_if_asked(self, trainer: Any) -> None:
        self._batches += 1
        if trainer.world_size > 1 and self._batches % _STEPS_BETWEEN_VOTES != 1:
            return
        asked = self._signalled or self._number in signal.sigpending()
        if trainer.strategy.reduce_boolean_decision(asked, all=False):
            self._saver.save_last(trainer)
            self._saved = True

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        # A checkpoint from an epoch's last batch would skip that epoch's validation.
        if trainer.global_step > self._step and not trainer.is_last_batch:
            self._save_if_asked(trainer)

    def on_validation_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking and trainer.is_last_batch and not self._saved:
            self._save_if_asked(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._batches = 0
        self._save_if_asked(trainer)

    def on_train_batch_start(self, trainer: Any, *_: Any, **__: Any) -> None:
        """By now the saved step has been logged."""
        self._step = trainer.global_step
        if self._saved and trainer.strategy.broadcast(trainer.is_global_zero and _requeue()):
            for logger in trainer.loggers:
                logger.save()
            sys.exit(REQUEUED)
        if self._saved:
            signal.sigtimedwait([self._number], 0)
            self._signalled = self._saved = False

    on_validation_batch_start = on_train_batch_start


def _requeue() -> bool:
    try:
        subprocess.run(["scontrol", "requeue", str(job_id())], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        warn(f"Cannot requeue the job, so it trains on: {error} Its last.ckpt is saved. Submit with `--requeue`.")
        return False
    rank_zero_info(f"Requeued job {job_id()}. It will go on from {LAST}.")
    return True
