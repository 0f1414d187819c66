"""The one way in which a segmentation model's outputs are read, for scores and for files."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from datamodules.batch import Batch, Original
from datamodules.errors import SettingError

NO_ANSWER = -1
"""The prediction for a pixel of an unreadable file, one that evaluation cut off, or one with NaN."""


def score_maps(outputs: Any, batch: Batch) -> Sequence[Tensor]:
    """One for each row. torchvision's models give them as "out", and those of transformers as `logits`."""
    named = outputs if isinstance(outputs, Mapping) else {"logits": getattr(outputs, "logits", outputs)}
    maps = named.get("out", named.get("logits"))
    if not isinstance(maps, Tensor | list | tuple) or not all(isinstance(each, Tensor) for each in maps):
        raise SettingError(
            f"The model gave a {type(outputs).__name__}. Let it give [B, classes, H, W] scores, alone or under the "
            "name 'out' or 'logits'."
        )
    if len(maps) != len(batch.valid):
        raise SettingError(f"The model gave {len(maps)} predictions for {len(batch.valid)} masks. Give one each.")
    return [each.detach() for each in maps]


def is_single(scores: Tensor) -> bool:
    """Whether there is one score a pixel, which is that of the second of two classes."""
    return scores.is_floating_point() and scores.shape[:-2] in ((), (1,))


def best_classes(scores: Tensor, count: int, ignore_index: int, *sizes: tuple[int, ...]) -> Tensor:
    """The `[readings, H, W]` classes of one map, which may have any of the `sizes`. The first is the input's.

    A single score is read twice: as a logit, and as a probability.
    """
    given, floats = f"{scores.dtype}{list(scores.shape)}", scores.is_floating_point()
    if floats and scores.ndim in (2, 3) and scores.shape[-2:] not in sizes and _is_shrunk(scores.shape[-2:], sizes[0]):
        scores = F.interpolate(scores.float().reshape(1, -1, *scores.shape[-2:]), sizes[0], mode="bilinear")[0]
    size = scores.shape[-2:]
    if size in sizes and scores.shape[:-2] == (count,):
        best, classes = scores.max(0, keepdim=True)
        return classes.masked_fill(~best.isfinite(), NO_ANSWER)
    if size in sizes and count == 2 and is_single(scores):
        score = scores.view(size)
        return torch.stack([score > 0, score > 0.5]).long().masked_fill(score.isnan(), NO_ANSWER)
    if scores.shape not in sizes or floats:
        raise SettingError(
            f"The model gave {given} for a mask of {list(sizes[0])}. Give class indices at that size, or scores for "
            f"{count} classes at that size or a fraction of it."
        )
    classes = scores.long()[None]
    ignored = classes == ignore_index  # as when masks are scored against masks
    check_classes(classes[~ignored & (classes != NO_ANSWER)], count, ignore_index)
    return classes.masked_fill(ignored, NO_ANSWER)


def _is_shrunk(size: tuple[int, ...], full: tuple[int, ...]) -> bool:
    """Whether one stride explains both sides, however they were rounded."""
    (height, width), (rows, columns) = size, full
    return 0 < height <= rows and 0 < width <= columns and abs(height * columns - width * rows) < max(full)


def check_classes(classes: Tensor, count: int, ignore_index: int) -> None:
    if len(classes) and not 0 <= classes.min() <= classes.max() < count:
        raise SettingError(
            f"A mask or prediction has a value outside the {count} classes. Check `classes` and `ignore_index`, which "
            f"is {ignore_index} here, and give MeanIoU those of the DataModule."
        )


def at_file_size(classes: Tensor, original: Original) -> Tensor:
    """Each of the file's pixels takes the class of the input's pixel in which it lies."""
    rows, columns = (torch.from_numpy(each).to(classes.device) for each in (original.rows, original.columns))
    return F.pad(classes, (0, 1, 0, 1), value=NO_ANSWER)[:, rows][:, :, columns]
