"""Keeps a logged sum exact where every rank has the whole batch."""

import math
from typing import Any

from datamodules.collectives import gather
from datamodules.world import World


def count_once(results: Any, everyone: World) -> None:
    """Lightning is about to add up the ranks' sums. One that all have alike is the same samples, counted by each.

    Sums that differ are parts, as of a model that is split among the ranks, and are left to be added.
    """
    sums = {
        key: metric
        for key, metric in (results or {}).items()
        if metric.is_tensor and metric.meta.on_epoch and metric.meta.is_sum_reduction and metric.meta.sync.should
    }
    found = gather({key: float(metric.value) for key, metric in sums.items()}, everyone)
    for key, metric in sums.items():
        if everyone.rank and all(
            math.isclose(each.get(key, math.nan), found[0].get(key, 0), rel_tol=1e-4) for each in found
        ):
            metric.value = metric.value * 0
