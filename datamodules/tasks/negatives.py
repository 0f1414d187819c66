"""Hard negatives: each training image's nearest images of other classes, and the epoch from which they apply."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from datamodules.errors import SettingError
from datamodules.samplers.balanced import BalancedSampler
from datamodules.samplers.base import Sampler
from datamodules.samplers.nesting import samplers_in
from datamodules.search.refining import compare
from datamodules.tasks.planner import mined_for


def check_balanced(sampler: Sampler) -> None:
    if not any(isinstance(each, BalancedSampler) for each in samplers_in(sampler)):
        raise SettingError(f"Hard negatives need a BalancedSampler, but sampler={sampler!r}.")


def nearest_of_other_classes(rows: Tensor, labels: Tensor, distance: str, top: int) -> Tensor:
    """`[N, top]` positions, or -1. An image without a label or an embedding has none, and is none."""
    usable = (labels >= 0).nonzero()[:, 0]
    rows, negatives = rows if len(usable) == len(rows) else rows[usable], torch.full((len(labels), top), -1)
    found = compare(rows, rows, distance).nearest(top, (labels[usable], labels[usable]))[1].cpu()
    negatives[usable] = torch.where(found < 0, -1, usable[found])
    return negatives


def as_negatives(given: Any, count: int) -> np.ndarray:
    found = torch.as_tensor(given).cpu().numpy()
    if found.dtype.kind not in "iu" or found.ndim != 2 or len(found) != count or found.max() >= count:
        raise SettingError(f"negatives is {found.dtype}{list(found.shape)}. Give [{count}, M] integers below {count}.")
    return found.astype(np.int32)


def use_from_next_epoch(dm: Any, negatives: np.ndarray | None) -> None:
    """The running epoch keeps its own, so that it can still be resumed exactly."""
    run, mined = dm.planner.run, dm.planner.hard_negatives
    epoch = (
        dm.planner.plain_cursor.next_epoch
        if run is None
        else run.next_epoch + getattr(run.cursors.get(dm.planner), "ahead", 0)
    )
    kept = {epoch - 1: mined_for(mined, epoch - 1), epoch: negatives}
    mined.clear()
    mined.update(kept)
