"""Intersection over union."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics.utilities import dim_zero_cat

from datamodules.batch import Batch, Original, batch_of
from datamodules.metrics.outputs import Tally, out_of_range
from datamodules.metrics.pixel_scores import NO_ANSWER, at_file_size, best_classes, check_classes, is_single, score_maps
from datamodules.settings import check_count


class MeanIoU(Tally):
    """Each class's intersection over union across all pixels of all images, averaged over the classes that occur.

    In evaluation the pixels are those of the masks in their files, and each takes the prediction for the input's pixel
    in which it lies. A pixel without one is missed. Padding and pixels of `ignore_index` are left out. With
    `per_class`, `compute()` gives every class's score, and NaN for one that is in neither the masks nor the
    predictions. `outputs` is as in `Accuracy`.

    Example:
        self.iou = MeanIoU(dm.num_classes)
        self.iou.update(logits, batch)
    """

    counts: Tensor
    masks: Tensor

    def __init__(
        self, num_classes: int, *, ignore_index: int = 255, per_class: bool = False, outputs: str | None = None
    ) -> None:
        super().__init__(outputs)
        check_count("num_classes", num_classes)
        self.num_classes, self.ignore_index, self.per_class = num_classes, ignore_index, per_class
        self.add_state("counts", torch.zeros(2, 3, num_classes, dtype=torch.int64), dist_reduce_fx="sum")
        self.add_state("masks", torch.zeros(2, dtype=torch.int64), dist_reduce_fx="sum")  # read, and unreadable

    def update(self, predictions: Any, batch: Batch | Tensor) -> None:
        """Add `[B, classes, H, W]` scores, one score a pixel for two classes, or `[B, H, W]` class indices.

        They have the inputs' size or the files', for which a list with one for each row will do. Scores may be a
        fraction of the inputs' size, and under the name "out" or "logits". In place of the batch, its masks will do.
        """
        batch = batch_of(batch)
        for truth, guesses in self._images(score_maps(predictions, batch), batch):
            counted = truth != self.ignore_index
            truth, guesses = truth[counted].long(), guesses[:, counted]
            check_classes(truth, self.num_classes, self.ignore_index)
            self.unanswered += (guesses == NO_ANSWER).any()
            self.masks[0] += 1
            for reading, guess in enumerate(guesses):  # a single one stands for both
                codes, pixels = (truth * (self.num_classes + 1) + guess + 1).unique_consecutive(return_counts=True)
                self._count(slice(reading, None if len(guesses) == 1 else reading + 1), codes, pixels)

    def _images(self, predictions: Sequence[Tensor], batch: Batch) -> Iterator[tuple[Tensor, Tensor]]:
        """Each `[H, W]` mask, with the `[readings, H, W]` classes that were predicted for it."""
        device, originals = self.counts.device, batch.originals or [None] * len(batch.valid)
        for prediction, mask, original, valid in zip(predictions, batch.targets, originals, batch.valid.tolist()):
            if not valid:
                continue
            truth = mask if original is None else _unpacked(original, device)
            guesses = self._read(prediction, mask.shape, truth.shape)
            if original is not None and guesses.shape[1:] == mask.shape:
                guesses = at_file_size(guesses, original)
            yield truth, guesses
        for original in batch.unread.originals if batch.unread else ():
            if original is None:
                self.masks[1] += 1
                self.unanswered += 1
            else:
                yield (truth := _unpacked(original, device)), torch.full_like(truth, NO_ANSWER)[None]

    def _read(self, scores: Tensor, *sizes: tuple[int, ...]) -> Tensor:
        if is_single(scores):
            self.logits += out_of_range(scores).any()
        return best_classes(scores, self.num_classes, self.ignore_index, *sizes)

    def _pairs(self, codes: Tensor) -> tuple[Tensor, Tensor]:
        return codes // (self.num_classes + 1), codes % (self.num_classes + 1) - 1

    def _count(self, readings: slice, codes: Tensor, pixels: Tensor) -> None:
        (truth, guess), counts = self._pairs(codes), torch.zeros_like(self.counts[0])
        counts[0].index_add_(0, truth, pixels * (truth == guess))
        counts[1].index_add_(0, truth, pixels)
        counts[2].index_add_(0, guess.clamp(min=0), pixels * (guess != NO_ANSWER))
        self.counts[readings] += counts

    def _unknown(self, truth: Tensor) -> Tensor:
        """The pixels of each class in masks that could not be read, which are taken to be like the others."""
        return truth * self.masks[1] // self.masks[0].clamp(min=1)

    def compute(self) -> Tensor:
        shared, truth, guess = self.settle(self.counts, "images, or parts of them: unreadable, cut off or with NaN")
        scores = shared / (truth + self._unknown(truth) + guess - shared)
        if 0 <= self.ignore_index < self.num_classes:
            scores[self.ignore_index] = torch.nan
        return scores if self.per_class else scores.nanmean()


class PixelConfusion(MeanIoU):
    """Rows of a class, a class that logits predicted for it, and how many pixels. A pair may come more than once."""

    found: list[Tensor]

    def __init__(self, num_classes: int, *, ignore_index: int = 255) -> None:
        super().__init__(num_classes, ignore_index=ignore_index)
        self.add_state("found", [], dist_reduce_fx="cat")

    def update(self, predictions: Any, batch: Batch | Tensor) -> None:
        self.found = self.found or [self.counts.new_zeros(1, 2)]  # so that no rank has an empty state to gather
        super().update(predictions, batch)

    def _count(self, readings: slice, codes: Tensor, pixels: Tensor) -> None:
        if not readings.start:
            super()._count(readings, codes, pixels)
            codes, slots = torch.cat([self.found[0][:, 0], codes]).unique(return_inverse=True)
            pixels = torch.zeros_like(codes).index_add_(0, slots, torch.cat([self.found[0][:, 1], pixels]))
            self.found = [torch.stack([codes, pixels], 1)]

    def compute(self) -> Tensor:
        codes, pixels = dim_zero_cat(self.found).T
        every = torch.arange(self.num_classes, device=codes.device) * (self.num_classes + 1)
        pairs = self._pairs(torch.cat([codes, every]))
        return torch.stack([*pairs, torch.cat([pixels, self._unknown(self.counts[0, 1])])], 1)


def _unpacked(original: Original, device: torch.device) -> Tensor:
    values, lengths = (torch.from_numpy(each).to(device) for each in original[:2])
    return values.repeat_interleave(lengths).view(len(original.rows), len(original.columns))
