"""Opens a checkpoint, finds our state in it, and corrects its loop counters."""

import contextlib
import os
import pickle
from typing import Any

import fsspec
import torch

from datamodules.errors import DataError, DataNotFoundError

KEY = "datamodules"
VERSION = 1
Point = tuple[int, int | None]
"""The Trainer's epoch, and the batches done in it. None means all of them."""


def read_checkpoint(path: Any, *, weights_only: bool = True) -> dict[str, Any]:
    """From a path, URL or open file, onto the CPU."""
    named, checkpoint = isinstance(path, str | os.PathLike), None
    try:
        with fsspec.open(os.path.expanduser(path)) if named else contextlib.nullcontext(path) as file:
            checkpoint = torch.load(file, map_location="cpu", weights_only=weights_only)
    except (FileNotFoundError, IsADirectoryError):
        raise DataNotFoundError(f"The checkpoint {path} is not a file. Give a .ckpt file.") from None
    except PermissionError as error:
        raise DataError(f"Cannot read the checkpoint {path}: {error}. Check its permissions.") from None
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError):
        pass
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise DataError(
            f"{path} is not a Lightning checkpoint of plain values. It may be damaged, or hold pickled objects, "
            "which could run code. If you trust it, `load_from_checkpoint` takes weights_only=False."
        )
    return checkpoint


def data_state(checkpoint: dict[str, Any]) -> dict[str, Any] | None:
    """Lightning files a DataModule's state under the name of its class, which may be any subclass's."""
    entry = checkpoint.get(KEY)
    named = [value for key, value in checkpoint.items() if not str(key).endswith("hyper_parameters")]
    found = [*named, *(entry.get("states", ()) if isinstance(entry, dict) else ())]
    ours = [each for each in found if isinstance(each, dict) and each.get("classes") is not None and "version" in each]
    return next((each for each in ours if "memory" in each or "place" in each or len(each) == 2), None)


def first_format(checkpoint: dict[str, Any], loop: dict[str, Any], name: str) -> dict[str, Any] | None:
    """Checkpoints from before KEY hold the position in the DataModule's state, or else in the loaders'."""
    found = [checkpoint.get(name), *loop["state_dict"].get("combined_loader", ())]
    states = [state for state in found if isinstance(state, dict) and "place" in state and "epoch_over" in state]
    if not states:
        return None
    place, processed = states[0]["place"], loop["epoch_progress"]["total"]["processed"]
    epoch, done = place["epoch"], sum(place["steps"])
    if not epoch and not done and checkpoint["global_step"]:  # a wrapped loader, whose position was never moved
        return None
    over = states[0]["epoch_over"] or (not done and epoch > processed)
    return {"version": VERSION, "point": [min(epoch - over, processed), None if over else done], "states": states}


def as_counted(loop: dict[str, Any]) -> Point:
    """The point from which Lightning goes on by itself."""
    epochs, batches = loop["epoch_progress"]["total"], loop["epoch_loop.batch_progress"]
    current = batches["current"]
    if epochs["started"] <= epochs["processed"]:
        return epochs["processed"], 0
    if batches["is_last_batch"] and current["processed"] == current["ready"]:
        return epochs["processed"] + 1, 0
    return epochs["processed"], current["processed"]


def align(loop: dict[str, Any], epoch: int, done: int | None) -> Point:
    """Make the counters that Lightning is about to restore agree with the point that training goes on from.

    They count batches whose gradients were lost, call an epoch that `max_steps` cut short complete, and lose an epoch
    if they were saved on its last batch.
    """
    batches, epochs = loop["epoch_loop.batch_progress"], loop["epoch_progress"]
    current, total = batches["current"], batches["total"]
    after_step = current["completed"] < current["processed"]
    lost = 0 if done is None or (not done and batches["is_last_batch"]) else current["ready"] - done
    if done is None and (after_step or epochs["total"]["processed"] > epoch):  # else its validation has begun
        epoch, done = epoch + 1, 0
        loop["epoch_loop.state_dict"]["_batches_that_stepped"] += after_step
    if done is not None and (lost or not done):
        total.update(dict.fromkeys(total, total["ready"] - lost))
        batches.update(current=dict.fromkeys(current, done), is_last_batch=False)
    for counters in (epochs["current"], epochs["total"]):
        counters.update(ready=epoch + (done != 0), started=epoch + (done != 0), processed=epoch, completed=epoch)
    validated, ever = (loop["epoch_loop.val_loop.batch_progress"][name] for name in ("current", "total"))
    if validated["completed"] < validated["ready"]:  # Lightning goes back only to one that stood inside a step
        ever.update(started=ever["ready"], processed=ever["ready"] - 1, completed=ever["ready"] - 1)
    validated.update(dict.fromkeys(validated, 0))  # a validation that was cut short is run whole
    return epoch, done
