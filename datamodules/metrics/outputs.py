"""The one way in which a model's outputs are read as class probabilities.

One row cannot show whether it holds logits or probabilities, but a whole split can. So both readings are kept.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchmetrics import Metric

from datamodules.errors import warn
from datamodules.settings import check_choice

KINDS = (None, "logits", "probabilities")
_ROUNDING = 1e-2
"""How far from 1 the sum of probabilities in half precision may be."""


def out_of_range(values: Tensor) -> Tensor:
    return (values < 0) | (values > 1)


def read_both_ways(views: Sequence[Tensor], *, several: bool, combine: str = "mean") -> tuple[Tensor, Tensor]:
    """`[B, 2, classes]` probabilities, if the outputs are logits and if they are not, and the rows that must be logits.

    Log-probabilities are logits. Of `several` labels, each is a yes or no of its own. Otherwise a single output is the
    second of two classes. A row with any NaN is no answer, and becomes NaN throughout.
    """
    given = torch.stack([view.detach().float().reshape(len(view), view.shape[1:].numel()) for view in views], 1)
    single = given.shape[2] == 1 and not several
    both = torch.stack([given.sigmoid() if several or single else given.softmax(2), given], 1)
    lost, logits = both[:, 0].isnan().flatten(1).any(1), out_of_range(given).flatten(1).any(1)
    if single:
        both = torch.cat([1 - both, both], 3)
    elif not several:
        logits |= ((given.sum(2) - 1).abs() > _ROUNDING).any(1)
    both = both.amax(2) if combine == "max" else both.mean(2)
    return both.masked_fill(lost[:, None, None], torch.nan), logits & ~lost


class Tally(Metric):
    """A metric that counts under both readings, and counts a sample without an answer as wrong."""

    higher_is_better = True
    full_state_update = False
    logits: Tensor
    unanswered: Tensor

    def __init__(self, outputs: str | None) -> None:
        super().__init__()
        check_choice("outputs", outputs, KINDS)
        self.outputs = outputs
        self.add_state("logits", torch.tensor(0), dist_reduce_fx="sum")
        self.add_state("unanswered", torch.tensor(0), dist_reduce_fx="sum")

    def settle(self, both: Tensor, missing: str) -> Tensor:
        # The counts of the right reading. `missing` says what the unanswered samples are.
        if self._should_unsync and self.unanswered:  # not for a single step's value, which would wait for the device
            warn(f"{type(self).__name__} counts as wrong {int(self.unanswered):,} {missing}.")
        if self.outputs is None:
            return torch.where(self.logits > 0, both[0], both[1])
        return both[int(self.outputs == "probabilities")].clone()
