"""Keeps the epoch values of `self.log` exact over uneven and padded batches."""

from typing import Any

import torch

from datamodules.batch import Batch
from datamodules.errors import SettingError, warn
from datamodules.lightning import padding

_WEIGHT = "cumulated_batch_size"


class LoggedMeans:
    """`results` is always Lightning's collection of what the running loop has logged."""

    def __init__(self) -> None:
        self.padded = False
        """Set by a loader that has made padding. Until then no step is looked at, as that would wait for the GPU."""
        self.collated: Any = None
        """Set by a loader to the real rows of the step that comes next, where `collate` leaves no Batch to ask."""
        self._valid: torch.Tensor | None = None
        self._before: dict[str, dict[str, Any]] | None = None
        self._warned: set[str] = set()

    def end_pass(self) -> None:
        self.padded, self.collated = False, None
        padding.set_step(None)

    def begin_step(self, results: Any, batch: Any = None) -> None:
        valid = (batch.valid if batch.padded else None) if isinstance(batch, Batch) else self.collated
        self._valid, self.collated = None if valid is None else torch.as_tensor(valid), None
        padding.set_step(None if self._valid is None or self._valid.all() else self._valid)
        self._before = None
        if self.padded:
            self._before = {key: {name: getattr(m, name) for name in m._defaults} for key, m in _totals(results)}

    def end_step(self, results: Any, batch: Any) -> None:
        if self._before is None:
            return
        valid = batch.valid if isinstance(batch, Batch) else self._valid
        real, rows = (None, 0) if valid is None else (int(valid.sum()), len(valid))
        for key, metric in _totals(results):
            before = self._before.get(key, metric._defaults)
            if real == 0:  # the step is as if it had not been, and so is the NaN of a loss over no labels
                for name, value in before.items():
                    setattr(metric, name, value.to(metric.value.device, copy=True))
            elif _WEIGHT in before and (real is None or real < rows) and key not in self._warned:
                weight = int(getattr(metric, _WEIGHT)) - int(before[_WEIGHT])
                if weight and real is not None and weight != real:
                    raise SettingError(
                        f"self.log({metric.meta.name!r}, ...) counts padding rows, so its mean over the epoch would be "
                        "off. Compute it on the rows where `batch.valid` is true and pass their number as "
                        "`batch_size`, or log a torchmetrics metric."
                    )
                if weight and real is None:
                    self._warned.add(key)
                    warn(
                        f"self.log({metric.meta.name!r}, ...) counts padding rows, which `collate` hides here, so "
                        "its mean over the epoch is off. Leave `collate` unset for this split."
                    )

    def keep_fractions(self, results: Any) -> None:
        """Lightning averages the ranks' numbers of samples as an integer, which rounds it down."""
        for _, metric in _totals(results):
            if _WEIGHT in metric._defaults and not (weight := getattr(metric, _WEIGHT)).is_floating_point():
                setattr(metric, _WEIGHT, weight.to(metric.value.dtype))


def _totals(results: Any) -> list[tuple[str, Any]]:
    return [(key, metric) for key, metric in (results or {}).items() if metric.is_tensor and metric.meta.on_epoch]
