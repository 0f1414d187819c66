"""What a DataModule keeps in a checkpoint: its class map, its position, and what that position depends on."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from datamodules.errors import DataError, some
from datamodules.loading.cursor import STATE_VERSION, Cursor, check_version, differences, warn_if_resized
from datamodules.samplers.nesting import changes_size
from datamodules.settings import describe

if TYPE_CHECKING:
    from datamodules.base import DataModule


def _identity(dm: "DataModule") -> dict[str, Any]:
    """What must be the same for a saved position to mean anything."""
    return {
        "classes": some(dm._catalog.classes),
        "training samples": len(dm._table("train")),
        "digest of their names and labels": dm._catalog.digest("train"),
        "sampler": describe(dm._sampler),
        "image size": list(dm._shape(training=True).size) if changes_size(dm._sampler) else None,
        "seed": dm._seed,
    }


def save(dm: "DataModule", cursor: Cursor, trainer: Any) -> dict[str, Any]:
    state: dict[str, Any] = {"version": STATE_VERSION, "classes": dm.classes}
    if "train" in dm._catalog and (trainer is None or cursor.begun or trainer.state.fn == "fit"):
        mined = {epoch: None if rows is None else torch.from_numpy(rows) for epoch, rows in dm._negatives.items()}
        state |= {"identity": _identity(dm), "negatives": mined, **cursor.save(trainer)}
    return state


def restore(dm: "DataModule", state: Mapping[str, Any], cursors: list[Cursor], trainer: Any) -> None:
    check_version(state)
    catalog, saved = dm._catalog, list(state["classes"])
    resumes = bool(cursors) and "place" in state and "train" in catalog
    if (
        saved != catalog.classes
        and not catalog.given
        and not dm._open_classes
        and (not resumes or set(catalog.classes) <= set(saved))
    ):
        catalog.use_classes(saved, "the checkpoint")
    if not resumes:
        return
    if dm.seed is None:
        dm._shared_seed = state["identity"]["seed"]
    changed = differences(state["identity"], _identity(dm))
    if changed and dm.on_changed_data == "raise":
        raise DataError(
            "Cannot resume exactly, because this is not what the checkpoint was trained on:\n  "
            + "\n  ".join(changed)
            + "\nUndo the change, or set on_changed_data='restart' to begin the saved epoch afresh."
        )
    mined = {} if changed else state["negatives"]
    dm._negatives = {epoch: None if rows is None else rows.cpu().numpy() for epoch, rows in mined.items()}
    for cursor in cursors:
        cursor.restore(state, trainer, restart=bool(changed))
    if not changed:
        warn_if_resized(state, cursors[0].feed.batch_sizes)
