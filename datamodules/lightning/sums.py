"""Keeps a logged sum exact where every rank has the whole batch."""

import functools
import math
from typing import Any

from torch import Tensor

from datamodules.collectives import gather
from datamodules.world import World


def count_once(run: Any) -> None:
    """It runs after each step, as Lightning adds up the ranks' sums before any hook for the epoch's end."""
    for metric in (run.trainer._results or {}).values():
        if metric.is_tensor and metric.meta.on_epoch and metric.meta.is_sum_reduction and metric.meta.sync.should:
            metric.compute = metric._wrap_compute(functools.partial(_joined, run, metric))


def _joined(run: Any, metric: Any) -> Tensor:
    """A sum that all ranks have alike is of the same samples. Sums that differ are parts, as of a split model."""
    sums = gather(float(metric.value), World(run.trainer.global_rank, run.trainer.world_size))
    if run.has_whole_batches and all(math.isclose(each, sums[0], rel_tol=1e-4) for each in sums):
        return metric.value.new_tensor(sums[0])
    return metric.meta.sync(metric.value.clone())
