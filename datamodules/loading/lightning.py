"""Everything that reaches into Lightning's loops."""

import importlib
import inspect
from typing import Any

from torch.utils.data import BatchSampler


def called_from(module: str, *, depth: int) -> bool:
    """Whether one of the nearest callers is this Lightning module.

    The Trainer and a user who takes a look use the same loader, and only the Trainer may move its position.
    """
    frame = inspect.currentframe()
    for _ in range(depth + 2):
        if frame is None:
            break
        if frame.f_globals.get("__name__", "").endswith(module):
            return True
        frame = frame.f_back
    return False


def running(trainer: Any) -> Any:
    return trainer if trainer is not None and trainer.state.status == "running" else None


def index_record(trainer: Any) -> Any:
    """While predicting, the object in which Lightning's prediction writers look for each batch's indices."""
    if trainer is None or not trainer.predicting:
        return None
    package = type(trainer.predict_loop).__module__.partition(".loops")[0]
    kind = importlib.import_module(f"{package}.overrides.distributed")._IndexBatchSamplerWrapper
    return iter(kind(BatchSampler([], 1, False)))


def batches_seen(trainer: Any) -> tuple[int, int]:
    """In the whole fit, and in this epoch."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    return progress.total.ready, progress.current.ready


def batches_applied(trainer: Any) -> int | None:
    """This epoch's batches whose gradients have reached the weights, or None if the epoch is over."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    done = progress.current.processed
    if done >= trainer.num_training_batches or (progress.is_last_batch and done == progress.current.ready):
        return None
    return done - done % trainer.accumulate_grad_batches


def _saved_counters(trainer: Any) -> Any:
    loop = trainer._checkpoint_connector._loaded_checkpoint.get("loops", {}).get("fit_loop")
    return loop and (loop["epoch_loop.batch_progress"], loop["epoch_progress"])


def close_epoch(trainer: Any, length: int | None) -> None:
    """Mark the checkpoint's epoch as over, and as `length` batches long if that has changed.

    Under `max_steps`, Lightning would reopen an epoch that has ended, and put the next one's first batch in it.
    """
    if not (saved := _saved_counters(trainer)):
        return
    batches, epochs = saved
    shift = 0 if length is None else length - batches["current"]["processed"]
    for counters in (batches["current"], batches["total"]):
        counters.update({name: count + shift for name, count in counters.items()})
    if epochs["total"]["processed"] == epochs["total"]["started"]:
        batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)
        for counters in (epochs["current"], epochs["total"]):
            counters["completed"] = counters["processed"]


def align_checkpoint(trainer: Any, step: int, length: int | None) -> None:
    """Make the counters that Lightning is about to restore agree with the step that training goes on from.

    They count batches whose gradients were lost, or batches of another size, and call an epoch that `max_steps`
    cut short complete. Left so, they would end the epoch at the wrong batch.
    """
    if not (saved := _saved_counters(trainer)):
        return
    batches, epochs = saved
    current, total = batches["current"], batches["total"]
    if current["ready"] == current["processed"] == step and epochs["total"]["processed"] < epochs["total"]["started"]:
        return
    total.update(dict.fromkeys(total, total["ready"] - current["ready"] + step))
    current.update(dict.fromkeys(current, step))
    batches["is_last_batch"] = step == length
    for counters in (epochs["current"], epochs["total"]):
        counters["processed"] = counters["completed"] = max(counters["started"] - 1, 0)
