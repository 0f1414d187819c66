"""Outputs from all devices, in file order."""

import functools
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from datamodules.batch import Batch
from datamodules.settings import check_choice


def combine_views(indices: Tensor, values: Tensor, combine: str) -> tuple[Tensor, Tensor]:
    """The distinct indices in order, each with the mean or max of its rows."""
    distinct, slots = indices.unique(return_inverse=True)
    slots = slots.view(-1, *[1] * (values.ndim - 1)).expand_as(values)
    combined = values.new_zeros(len(distinct), *values.shape[1:])
    return distinct, combined.scatter_reduce_(
        0, slots, values, "amax" if combine == "max" else "mean", include_self=False
    )


def combine_list(outputs: Tensor | list[Tensor], combine: str) -> Tensor:
    """An image's views come as a list."""
    if isinstance(outputs, Tensor):
        return outputs
    return torch.stack(outputs).amax(0) if combine == "max" else torch.stack(outputs).mean(0)


class Predictions(Metric):
    """Gathers one output for each sample from all devices. Views are combined by "mean" or "max".

    `compute()` gives `(indices, outputs)`, ordered as `dm.paths(split)`, without padding or files that were skipped.
    Call it on every rank.
    """

    full_state_update = False
    indices: list[Tensor]
    outputs: list[Tensor]

    def __init__(self, *, combine: str = "mean") -> None:
        super().__init__()
        check_choice("combine", combine, ("mean", "max"))
        self.combine = combine
        self.add_state("indices", [], dist_reduce_fx="cat")
        self.add_state("outputs", [], dist_reduce_fx="cat")

    def update(self, outputs: Tensor | list[Tensor], batch: Batch) -> None:
        """Add one output for each row of the batch, or a list of those for `eval_views`."""
        # Padding stays until the end, so that no rank has an empty state to gather.
        indices, outputs = combine_views(batch.indices, combine_list(outputs, self.combine).detach(), self.combine)
        self.indices.append(indices)
        self.outputs.append(outputs)

    def gathered(self) -> tuple[Tensor, Tensor]:
        indices, outputs = dim_zero_cat(self.indices), dim_zero_cat(self.outputs)
        return combine_views(indices[indices >= 0], outputs[indices >= 0], self.combine)

    def compute(self) -> Any:
        return self.gathered()

    def _wrap_compute(self, compute: Any) -> Any:
        """torchmetrics squeezes results of one element, which would drop the axis of a single sample."""
        wrapped = super()._wrap_compute(compute)

        @functools.wraps(wrapped)
        def unsqueezed() -> Any:
            result = wrapped()
            if isinstance(result, tuple) and result[0].ndim == 0:
                return result[0][None], result[1].reshape(1, *self.outputs[0].shape[1:])
            return result

        return unsqueezed
