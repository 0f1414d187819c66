"""Top-k accuracy."""

import torch
from torch import Tensor
from torchmetrics import Metric

from datamodules.batch import Batch
from datamodules.metrics.predictions import combine_list, combine_views
from datamodules.settings import check_choice, check_count


class Accuracy(Metric):
    """The share of samples whose label is among the `top_k` highest scores. Padding and unlabelled rows are ignored.

    For multi-label data, any of a sample's labels counts. The class probabilities of an image's `eval_views` are
    combined by their "mean" or "max".

    Example:
        self.accuracy.update(logits, batch)
        self.log("val/accuracy", self.accuracy)
    """

    higher_is_better = True
    full_state_update = False
    correct: Tensor
    total: Tensor

    def __init__(self, *, top_k: int = 1, combine: str = "mean") -> None:
        super().__init__()
        check_count("top_k", top_k)
        check_choice("combine", combine, ("mean", "max"))
        self.top_k, self.combine = top_k, combine
        self.add_state("correct", torch.tensor(0), dist_reduce_fx="sum")
        self.add_state("total", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, scores: Tensor | list[Tensor], batch: Batch | Tensor) -> None:
        """Add `[B, classes]` scores, or a list of logits with one for each view.

        In place of the batch, its labels will do if padding has a negative one.
        """
        labels = batch.labels if isinstance(batch, Batch) else batch
        if not isinstance(scores, Tensor):  # several labels are each a yes or no of their own
            views = [view.float().sigmoid() for view in scores] if labels.ndim == 2 else scores
            scores = combine_list(views, self.combine, logits=labels.ndim == 1)
        best = scores.topk(min(self.top_k, scores.shape[1])).indices
        if labels.ndim == 2:
            hits, counted = (labels.gather(1, best) > 0).any(1), (labels > 0).any(1)
        else:
            hits, counted = (best == labels[:, None]).any(1), labels >= 0
        if isinstance(batch, Batch):
            counted = counted & batch.valid
        self.correct += (hits & counted).sum()
        self.total += counted.sum()

    def compute(self) -> Tensor:
        return self.correct / self.total


class VideoAccuracy(Accuracy):
    """Accuracy by video: the class probabilities of a video's views are combined by their "mean" or "max"."""

    def update(self, scores: Tensor | list[Tensor], batch: Batch) -> None:  # type: ignore[override]
        """Add the logits of a whole batch, which always holds every view of its videos."""
        indices = batch.indices[batch.valid]
        rows = combine_list(scores, self.combine, logits=True)
        _, probabilities = combine_views(indices, rows[batch.valid], self.combine)
        _, labels = combine_views(indices, batch.labels[batch.valid], "max")
        super().update(probabilities, labels)
