"""Keeps the epoch values of `self.log` exact over uneven and padded batches."""

from collections import deque
from typing import Any

import torch

from datamodules.batch import Batch
from datamodules.errors import SettingError
from datamodules.lightning import padding

_WEIGHT = "cumulated_batch_size"
_AHEAD = 64
"""Lightning reads ahead where a length is unknown, and so do some wrappers of loaders."""


class LoggedMeans:
    """`results` is always Lightning's collection of what the running loop has logged."""

    def __init__(self) -> None:
        self.collated = {training: deque[tuple[int, Any]](maxlen=_AHEAD) for training in (False, True)}
        """Where `collate` leaves no Batch to ask, a loader adds each step's number and, if padded, real rows."""
        self._valid: torch.Tensor | None = None
        self._before: dict[str, dict[str, Any]] = {}

    def end_pass(self, *, training: bool) -> None:
        self.collated[training].clear()
        padding.set_step(None)

    def begin_step(self, results: Any, batch: Any, number: int, *, training: bool) -> None:
        """Only a padded step is looked at, as that waits for the GPU."""
        if isinstance(batch, Batch) and results is not None:  # Lightning would count each image's boxes too
            results.batch_size = len(batch.valid)
        waiting, valid = self.collated[training], None
        for _ in range(next((at + 1 for at, each in enumerate(waiting) if each[0] == number), 0)):
            valid = waiting.popleft()[1]
        valid = (batch.valid if batch.padded else None) if isinstance(batch, Batch) else valid
        self._valid = None if valid is None or valid.all() else torch.as_tensor(valid)
        padding.set_step(self._valid)
        if self._valid is not None:
            self._before = {key: {name: getattr(m, name) for name in m._defaults} for key, m in _totals(results)}

    def end_step(self, results: Any) -> None:
        if self._valid is None:
            return
        real = int(self._valid.sum())
        for key, metric in _totals(results):
            before = self._before.get(key, metric._defaults)
            if real == 0:  # the step is as if it had not been, and so is the NaN of a loss over no labels
                for name, value in before.items():
                    setattr(metric, name, value.to(metric.value.device, copy=True))
            elif _WEIGHT in before and int(getattr(metric, _WEIGHT)) - int(before[_WEIGHT]) not in (0, real):
                raise SettingError(
                    f"self.log({metric.meta.name!r}, ...) counts padding rows, so its mean over the epoch would be "
                    "off. Compute it on the rows where `batch.valid` is true and pass their number as "
                    "`batch_size`, or log a torchmetrics metric."
                )

    def keep_fractions(self, results: Any) -> None:
        """Lightning averages the ranks' numbers of samples as an integer, which rounds it down."""
        for _, metric in _totals(results):
            if _WEIGHT in metric._defaults and not (weight := getattr(metric, _WEIGHT)).is_floating_point():
                setattr(metric, _WEIGHT, weight.to(metric.value.dtype))


def _totals(results: Any) -> list[tuple[str, Any]]:
    return [(key, metric) for key, metric in (results or {}).items() if metric.is_tensor and metric.meta.on_epoch]
