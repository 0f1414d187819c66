"""Intersection over union."""

import torch
from torch import Tensor
from torchmetrics import Metric

from datamodules.batch import Batch
from datamodules.errors import SettingError
from datamodules.settings import check_count


class MeanIoU(Metric):
    """Each class's intersection over union across all pixels of all images, averaged over the classes that occur.

    Padding and pixels of `ignore_index` are left out. With `per_class`, `compute()` gives every class's score, and NaN
    for one that is in neither the masks nor the predictions.

    Example:
        self.iou = MeanIoU(dm.num_classes)
        self.iou.update(logits, batch)
    """

    higher_is_better = True
    full_state_update = False
    counts: Tensor

    def __init__(self, num_classes: int, *, ignore_index: int = 255, per_class: bool = False) -> None:
        super().__init__()
        check_count("num_classes", num_classes)
        self.num_classes, self.ignore_index, self.per_class = num_classes, ignore_index, per_class
        self.add_state("counts", torch.zeros(3, num_classes, dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, predictions: Tensor, batch: Batch | Tensor) -> None:
        """Add `[B, classes, H, W]` scores or `[B, H, W]` class indices. In place of the batch, its masks will do."""
        masks = batch.targets if isinstance(batch, Batch) else batch
        scored = predictions.ndim == 4 and predictions.shape[1] == self.num_classes
        indices = predictions.argmax(1) if scored else predictions
        if indices.shape != masks.shape or indices.is_floating_point():
            raise SettingError(
                f"MeanIoU got {predictions.dtype}{list(predictions.shape)} for masks of {list(masks.shape)}. Give "
                f"class indices, or scores for {self.num_classes} classes, resized to the masks' size."
            )
        counted = (masks != self.ignore_index) & (batch.valid[:, None, None] if isinstance(batch, Batch) else True)
        truth, guess = masks[counted], indices[counted].long()
        if len(truth) and not 0 <= min(truth.min(), guess.min()) <= max(truth.max(), guess.max()) < self.num_classes:
            raise SettingError(
                f"MeanIoU got a value outside its {self.num_classes} classes. Give it the DataModule's `num_classes` "
                f"and `ignore_index`, which is {self.ignore_index} here."
            )
        self._count(truth, guess)

    def _count(self, truth: Tensor, guess: Tensor) -> None:
        parts = truth[truth == guess], truth, guess
        self.counts += torch.stack([part.bincount(minlength=self.num_classes) for part in parts])

    def compute(self) -> Tensor:
        shared, truth, guess = self.counts
        scores = shared / (truth + guess - shared)
        if 0 <= self.ignore_index < self.num_classes:
            scores[self.ignore_index] = torch.nan
        return scores if self.per_class else scores.nanmean()


class PixelConfusion(MeanIoU):
    """The pixels of each class, a row, by the class that was predicted for them."""

    def __init__(self, num_classes: int, *, ignore_index: int = 255) -> None:
        super().__init__(num_classes, ignore_index=ignore_index)
        self.add_state("counts", torch.zeros(num_classes, num_classes, dtype=torch.int64), dist_reduce_fx="sum")

    def _count(self, truth: Tensor, guess: Tensor) -> None:
        self.counts += (truth * self.num_classes + guess).bincount(minlength=self.counts.numel()).view_as(self.counts)

    def compute(self) -> Tensor:
        return self.counts.clone()
