"""Scores for targets other than one class. They gather all samples first, so they are exact on any devices."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics.functional.classification import binary_average_precision
from torchmetrics.utilities import dim_zero_cat

from datamodules.batch import Batch
from datamodules.metrics import Predictions


class _Pairs(Predictions):
    def update(self, outputs: Any, batch: Batch) -> None:
        super().update(torch.stack([outputs, batch.labels.view(len(outputs), -1).expand_as(outputs)], 1), batch)

    def pairs(self) -> tuple[Tensor, ...]:
        """Outputs and targets, each `[N, K]`."""
        # Not `gathered`, as the ranks of a sharded stream give different samples the same indices.
        return dim_zero_cat(self.outputs)[dim_zero_cat(self.indices) >= 0].cpu().double().unbind(1)


class MultilabelScores(_Pairs):
    """Average precision, and F1 at a probability of 0.5. Both are means over the classes that some sample has."""

    def compute(self) -> dict[str, Tensor]:
        probabilities, labels = self.pairs()
        present = (labels > 0.5).any(0)
        probabilities, truth = probabilities[:, present], labels[:, present] > 0.5
        precisions = [binary_average_precision(*pair) for pair in zip(probabilities.T, truth.T.long())]
        said = probabilities >= 0.5
        f1 = 2 * (said & truth).sum(0) / (said.sum(0) + truth.sum(0))
        return {"mAP": torch.tensor(precisions).mean(), "f1": f1.mean()}


class ValueScores(_Pairs):
    """Errors over all known values, and R² as a mean over the columns. Several columns each get their own error."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__()
        self._names = list(names) if len(names) > 1 else []

    def compute(self) -> dict[str, Tensor]:
        outputs, targets = self.pairs()
        known = targets.isfinite()
        errors = torch.where(known, outputs - targets, 0)
        spread = (targets - targets.nanmean(0)).square().nansum(0)
        scores = {"mae": errors.abs().sum() / known.sum(), "mse": errors.square().sum() / known.sum()}
        if (spread > 0).any():
            scores["r2"] = (1 - errors.square().sum(0) / spread)[spread > 0].mean()
        return scores | {f"mae/{name}": each for name, each in zip(self._names, errors.abs().sum(0) / known.sum(0))}
