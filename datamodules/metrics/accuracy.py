"""Top-k accuracy."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from datamodules.batch import Batch, batch_of
from datamodules.errors import SettingError
from datamodules.metrics.outputs import Tally, read_both_ways
from datamodules.metrics.predictions import combine_views
from datamodules.settings import check_choice, check_count


class Accuracy(Tally):
    """The share of samples whose label is among the `top_k` highest scores. Padding and unlabelled rows are ignored.

    An unreadable file and an output with NaN count as wrong. For multi-label data, any of a sample's labels counts.
    The class probabilities of an image's `eval_views` are combined by their "mean" or "max". `outputs` is "logits" or
    "probabilities"; by default they are told apart as in `DataModule.predict`.

    Example:
        self.accuracy.update(logits, batch)
        self.log("val/accuracy", self.accuracy)
    """

    correct: Tensor
    total: Tensor

    def __init__(self, *, top_k: int = 1, combine: str = "mean", outputs: str | None = None) -> None:
        super().__init__(outputs)
        check_count("top_k", top_k)
        check_choice("combine", combine, ("mean", "max"))
        self.top_k, self.combine = top_k, combine
        self.add_state("correct", torch.zeros(2, dtype=torch.int64), dist_reduce_fx="sum")
        self.add_state("total", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, scores: Tensor | list[Tensor], batch: Batch | Tensor) -> None:
        """Add `[B, classes]` scores, or one score a row for two classes, or a list of either with one for each view.

        In place of the batch, its labels will do.
        """
        batch, views = batch_of(batch), [scores] if isinstance(scores, Tensor) else scores
        if (
            views[0].ndim > 2
            or len(views[0]) != len(batch.valid)
            or not (views[0].is_floating_point() or views[0].ndim == 2)
        ):
            raise SettingError(
                f"{type(self).__name__} got {views[0].dtype}{list(views[0].shape)} for {len(batch.valid)} rows. Give a "
                "row of logits or probabilities for each."
            )
        both, logits = read_both_ways(views, several=batch.labels.ndim == 2, combine=self.combine)
        both, labels, valid = self._samples(both, batch, alone=len(views) == 1)
        classes = torch.arange(both.shape[2], device=both.device)
        true = (labels > 0 if labels.ndim == 2 else labels[:, None] == classes)[:, None].expand_as(both)
        counted = valid & ((labels > 0).any(1) if labels.ndim == 2 else labels >= 0)
        best, at = both.masked_fill(~true, -torch.inf).max(2, keepdim=True)
        ahead = ((both > best) | ((both == best) & (classes < at))).sum(2)  # of equals, the first wins, as in a table
        unread = sum(map(_is_labelled, batch.unread.labels)) if batch.unread else 0
        self.correct += ((ahead < self.top_k) & (best[..., 0] > -torch.inf) & counted[:, None]).sum(0)
        self.total += counted.sum() + unread
        self.unanswered += (both[:, 0, 0].isnan() & counted).sum() + unread
        self.logits += (logits & batch.valid).sum()

    def _samples(self, both: Tensor, batch: Batch, *, alone: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Each sample's scores and label, and whether it is real."""
        if alone and both.shape[2] > 2:  # the outputs themselves have the order, and no softmax has rounded them to 0
            both = both[:, 1:].expand_as(both)
        return both, batch.labels, batch.valid

    def compute(self) -> Tensor:
        return self.settle(self.correct, "samples that were unreadable or gave NaN") / self.total


class VideoAccuracy(Accuracy):
    """Accuracy by video: the class probabilities of a video's views are combined by their "mean" or "max".

    Give it the whole batch, which always holds every view of its videos.
    """

    def _samples(self, both: Tensor, batch: Batch, *, alone: bool) -> tuple[Tensor, Tensor, Tensor]:
        videos, both = combine_views(batch.indices, both, self.combine)
        return both, combine_views(batch.indices, batch.labels, "max")[1], videos >= 0


def _is_labelled(label: Any) -> bool:
    return label is None or bool(np.any(label) if isinstance(label, list) else label >= 0)
