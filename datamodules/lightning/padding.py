"""Keeps padding rows out of every torchmetrics metric.

No label suits them all: they take NaN for a value, and refuse -100 or count it. So the rows are taken out.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torchmetrics import Metric

from datamodules.batch import Batch, padding_of
from datamodules.metrics.outputs import Tally

_valid: Tensor | None = None


def set_step(valid: Tensor | None) -> None:
    """Under a Trainer the step's padding is known, so whatever is computed from its targets is covered too."""
    global _valid
    _valid = valid


def _real_rows(metric: Any, arguments: tuple[Any, ...]) -> Tensor | None:
    """None where nothing is to be taken out. Ours know what to do, and Lightning's own hold what `self.log` got."""
    valid = next((each for each in map(padding_of, arguments) if each is not None), _valid)
    if valid is None or isinstance(metric, Tally) or type(metric).__name__ == "_ResultMetric":
        return None
    return None if any(isinstance(each, Batch) for each in arguments) else valid


def _kept(value: Any, valid: Tensor) -> Any:
    if isinstance(value, Tensor) and value.shape[:1] == valid.shape:
        return value[valid.to(value.device)]
    if isinstance(value, list) and len(value) == len(valid):
        return [each for each, real in zip(value, valid.tolist()) if real]
    return value


def without_padding(wrap: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(wrap)
    def wrapping(metric: Metric, update: Callable[..., None]) -> Any:
        @functools.wraps(update)
        def filtered(*args: Any, **kwargs: Any) -> None:
            if (valid := _real_rows(metric, (*args, *kwargs.values()))) is None:
                update(*args, **kwargs)
            elif valid.any():
                update(*(_kept(each, valid) for each in args), **{name: _kept(v, valid) for name, v in kwargs.items()})

        return wrap(metric, filtered)

    return wrapping


def unless_empty(method: Callable[..., Any], otherwise: Callable[[Any], Any]) -> Callable[..., Any]:
    """For a step that is all padding. Many metrics cannot compute nothing, and a collection would merge its members."""

    @functools.wraps(method)
    def guarded(metric: Any, *args: Any, **kwargs: Any) -> Any:
        valid = _real_rows(metric, (*args, *kwargs.values()))
        if valid is None or valid.any() or getattr(metric, "dist_sync_on_step", False):
            return method(metric, *args, **kwargs)
        return otherwise(metric)

    return guarded
