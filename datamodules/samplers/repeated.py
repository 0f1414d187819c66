"""Repeated augmentation (Hoffer et al., 2020)."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from datamodules.errors import SettingError
from datamodules.samplers.base import Wrapper
from datamodules.samplers.plan import Job, Schedule
from datamodules.settings import check_count, settings


@settings
class RepeatedSampler(Wrapper):
    """Shows each sample several times in close succession, augmented differently each time.

    Copies lie far apart in a batch, so they are not Mixup partners and usually land on different devices. Under
    ShardSampler they stay on the device that has their shard.

    Args:
        repeats: Copies of each sample.
        truncate: True keeps the epoch's length, so it covers 1 / `repeats` of the data. False covers all of it.
    """

    repeats: int = 3
    truncate: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("repeats", self.repeats)

    def make_schedule(self, job: Job) -> Schedule:
        schedule = super().make_schedule(job)
        inner, repeats = schedule.stream, self.repeats
        if inner.nodes > 1:
            raise SettingError("Put NodeLocalSampler outside: NodeLocalSampler(RepeatedSampler(...)).")
        length = inner.length if self.truncate else inner.length * repeats
        # Whole blocks are repeated, so that neighbours differ. The last block takes the remainder.
        unit = min(max(inner.group, 2), inner.length)
        last = inner.length // unit - 1

        def repeated(read: Callable[[int, int], np.ndarray], start: int, stop: int) -> np.ndarray:
            number, offset = np.divmod(np.arange(start, stop), length)
            block = np.minimum(offset // (unit * repeats), last)
            width = np.where(block == last, inner.length - last * unit, unit)
            copy, member = np.divmod(offset - block * unit * repeats, width)
            wanted = (number * inner.length + block * unit + member)[np.argsort(number * repeats + copy, kind="stable")]
            found = np.empty(len(wanted), np.int64)
            for each in np.unique(number):
                here = wanted // inner.length == each
                low = int(wanted[here].min()) // inner.group * inner.group
                high = math.ceil((int(wanted[here].max()) + 1) / inner.group) * inner.group
                found[here] = read(low, high)[wanted[here] - low]
            return found

        take, lanes = partial(repeated, inner.take), inner.lanes and partial(repeated, inner.lanes)
        return replace(schedule, stream=replace(inner, take=take, lanes=lanes, length=length))
