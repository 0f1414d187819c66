"""Scores for targets other than one class. They gather all samples first, and are then those of a table."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics.utilities import dim_zero_cat

from datamodules.batch import Batch
from datamodules.metrics import Predictions
from datamodules.prediction import scores


class _Pairs(Predictions):
    """An unreadable file is here with NaN for its outputs."""

    def update(self, outputs: Any, batch: Batch) -> None:
        super().update(torch.stack([outputs, self._truth(batch.labels, outputs)], 1), batch)
        if batch.unread:
            nothing = outputs.new_full((len(batch.unread.indices), outputs.shape[1]), torch.nan)
            self.indices.append(batch.indices.new_tensor(batch.unread.indices))
            self.outputs.append(torch.stack([nothing, self._truth(batch.unread.labels, nothing)], 1))

    def _truth(self, labels: Any, like: Tensor) -> Tensor:
        return torch.as_tensor(labels).to(like).view(len(like), -1).expand_as(like)

    def pairs(self) -> np.ndarray:
        """Outputs and targets, each `[N, K]`."""
        # Not `gathered`, as the ranks of a sharded stream give different samples the same indices.
        return dim_zero_cat(self.outputs)[dim_zero_cat(self.indices) >= 0].cpu().double().numpy().swapaxes(0, 1)


class MultilabelScores(_Pairs):
    """Average precision, and F1 at a probability of 0.5. Both are means over the classes that some sample has."""

    def compute(self) -> dict[str, Tensor]:
        probabilities, labels = self.pairs()
        present = (labels > 0.5).any(0)
        each = scores.of_classes([""] * len(present), probabilities, labels > 0.5, 0.5)
        columns = {"mAP": "average_precision", "f1": "f1"}
        return {name: torch.tensor(each[column].to_numpy()[present]).mean() for name, column in columns.items()}


class ValueScores(_Pairs):
    """Errors over all known values, and R² as a mean over the columns. Several columns each get their own error."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__()
        self._names = list(names) if len(names) > 1 else []

    def compute(self) -> dict[str, Tensor]:
        outputs, targets = self.pairs()
        errors = torch.tensor(scores.value_errors(outputs, targets))
        r2 = torch.tensor(scores.of_values([""] * errors.shape[1], outputs, targets)["r2"].to_numpy()).nanmean()
        found = {"mae": errors.nanmean(), "mse": errors.square().nanmean()} | ({} if r2.isnan() else {"r2": r2})
        return found | {f"mae/{name}": each for name, each in zip(self._names, errors.nanmean(0))}


class MeanLoss(_Pairs):
    """Of `[B, 1]` losses. A sample without one has the largest."""

    def _truth(self, labels: Any, like: Tensor) -> Tensor:
        return torch.zeros_like(like)

    def compute(self) -> Tensor:
        return torch.tensor(scores.value_errors(*self.pairs())).mean()
