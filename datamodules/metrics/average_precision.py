"""COCO's mean average precision, for boxes and instance masks."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from pycocotools import mask as coco_masks
from torch import Tensor
from torchmetrics import Metric

from datamodules import collectives
from datamodules.batch import Batch
from datamodules.errors import warn
from datamodules.fields.objects import OriginalObjects
from datamodules.metrics.detections import NOTHING, Detections, as_xywh, read_detections
from datamodules.metrics.matching import HIT, MISS, RULES, Candidates, grouped, in_ranges, outcomes
from datamodules.metrics.merging import merged
from datamodules.metrics.run_lengths import of_shape
from datamodules.settings import check_count
from datamodules.world import World

USUAL_LIMIT = 100
_SIZES = "small", "medium", "large"
_MATCH = np.dtype([("label", "i4"), ("rank", "i4"), ("score", "f4"), ("outcome", "i1", (4, 10))])
"""A detection, its rank among those of its class in its image, and its outcome for each area and threshold."""
_Row = tuple[OriginalObjects, Detections | None]


class Matched(NamedTuple):
    """All that is kept of an image.

    Attributes:
        place: Of equal scores, the one in the image with the lowest id ranks first, as in pycocotools.
        labels: Of the objects that count, each with the ranges of area that it is in.
        matches: Of its boxes under "", and of its masks under "mask_".
    """

    place: tuple[Any, ...]
    answered: bool
    labels: np.ndarray
    ranges: np.ndarray
    matches: dict[str, np.ndarray]


class MeanAveragePrecision(Metric):
    """COCO's scores against the files' own annotations. `DetectionDataModule.metric()` makes one.

    `compute()` gives `mAP`, `mAP_50`, `mAP_75`, `mAR`, `mAR_1` and `mAR_10`, both by size, as in `mAP_small`, and the
    `max_detections` that were counted. For masks they come again, as in `mask_mAP`. A score with nothing to count is
    NaN. Padding is left out, and the objects of an unreadable file, or of an output with NaN, are missed. With
    `tiles`, an image counts once its last tile has come.

    Example:
        def validation_step(self, batch, index):
            self.scores.update(self(batch.inputs), batch)

        def on_validation_epoch_end(self):
            self.log_dict(self.scores.compute())
            self.scores.reset()
    """

    higher_is_better = True
    full_state_update = False

    def __init__(
        self,
        find_classes: Callable[[], tuple[list[str], int]],
        find_world: Callable[[], World],
        *,
        masks: bool,
        per_class: bool,
        max_detections: int | None,
    ) -> None:
        # torchmetrics gathers only tensors, and hangs where a rank has none. A checkpoint may yet change the classes.
        super().__init__(sync_on_compute=False, compute_with_cache=False)
        check_count("max_detections", max_detections, optional=True)
        self._find_classes, self._find_world = find_classes, find_world
        self._masks, self._per_class, self._limit = masks, per_class, max_detections
        self._matched: list[Matched] = []
        self._waiting: dict[int, dict[int, _Row]] = {}

    def update(self, predictions: Any, batch: Batch) -> None:
        """Add a dict for each row, with `boxes` as xyxy in the input's pixels, `scores`, `labels` and perhaps `masks`.

        The output of a DETR from transformers will do as it is.
        """
        names, first = self._find_classes()
        rows = read_detections(predictions, batch, first + len(names), first, masks=self._masks)
        if batch.unread:
            rows += [(int(index), each, None) for index, each in zip(batch.unread.indices, batch.unread.originals)]
        for index, original, found in rows:
            if original.objects is not None and (image := self._whole(index, original, found)):
                self._matched.append(match(index, *image))

    def _whole(self, index: int, original: OriginalObjects, found: Detections | None) -> _Row | None:
        if (tile := original.tile) is None:
            return original, found
        self._waiting.setdefault(first := index - tile.number, {})[tile.number] = original, found
        if len(self._waiting[first]) < tile.count:
            return None
        originals, answers = zip(*map(self._waiting.pop(first).__getitem__, range(tile.count)))
        return originals[0], merged([each.tile for each in originals], answers) if all(answers) else None

    def forward(self, predictions: Any, batch: Batch) -> dict[str, Tensor]:
        before = len(self._matched)
        self.update(predictions, batch)
        return self._means(self._matched[before:])

    def reset(self) -> None:
        super().reset()
        self._matched, self._waiting = [], {}

    def compute(self) -> dict[str, Tensor]:
        images = self._of_all_ranks()
        if unanswered := sum(not image.answered for image in images):
            warn(f"{type(self).__name__} counts as wrong {unanswered:,} images that were unreadable or gave NaN.")
        return self._means(images)

    def class_scores(self) -> pa.Table:
        """A row for each class, with its number of `objects`, and `AP`, `AP_50` and so on. Every rank must call it."""
        return class_scores(self._of_all_ranks(), self._find_classes()[0], self._limit)

    def _of_all_ranks(self) -> list[Matched]:
        return [image for share in collectives.gather(self._matched, self._find_world()) for image in share]

    def _means(self, images: list[Matched]) -> dict[str, Tensor]:
        scores = mean_scores(images, self._find_classes()[0], self._limit, per_class=self._per_class)
        return {name: torch.tensor(score, dtype=torch.float32, device=self.device) for name, score in scores.items()}


def limit_for(most: int) -> int:
    """How many detections count where the fullest image has this many objects."""
    return math.ceil(max(most, 1) / USUAL_LIMIT) * USUAL_LIMIT


def _limit_of(images: list[Matched]) -> int:
    return limit_for(max((len(image.labels) for image in images), default=0))


def mean_scores(
    images: list[Matched], names: list[str], limit: int | None = None, *, per_class: bool = False
) -> dict[str, float]:
    by_class = _by_class(images, len(names), limit := limit or _limit_of(images))
    scores = {name: float(torch.from_numpy(each).nanmean()) for name, each in by_class.items()}
    for kind in filter(by_class.__contains__, ("mAP", "mask_mAP") if per_class else ()):
        scores |= {f"{kind}/{name}": score for name, score in zip(names, by_class[kind])}
    unanswered = sum(not image.answered for image in images)
    return scores | {"max_detections": limit} | ({"unanswered": unanswered} if unanswered else {})


def class_scores(images: list[Matched], names: list[str], limit: int | None = None) -> pa.Table:
    columns = {"class": names, "objects": _counts(images, len(names))[:, 0]}
    scores = _by_class(images, len(names), limit or _limit_of(images)).items()
    return pa.table(columns | {name.replace("mA", "A"): pa.array(each, from_pandas=True) for name, each in scores})


def match(index: int, original: OriginalObjects, answer: Detections | None) -> Matched:
    """One whole image's outcomes. `answer` is None if it has none."""
    objects, found = original.objects, answer or NOTHING
    assert objects is not None and original.size is not None
    boxes = as_xywh(found.boxes)
    judged = {"": outcomes(Candidates(boxes, boxes[:, 2:].prod(1), found.labels), objects, as_xywh(objects.unclipped))}
    if found.masks is not None and objects.shapes is not None:
        true = np.array([of_shape(*each, original.size) for each in zip(objects.shapes, objects.boxes)], object)
        areas = np.array([coco_masks.area(mask) for mask in found.masks])  # type: ignore[call-overload]
        judged["mask_"] = outcomes(Candidates(np.array(found.masks, object), areas, found.labels), objects, true)
    ranks = np.zeros(len(boxes), int)
    for members in grouped(found.labels).values():
        ranks[members] = np.arange(len(members))
    matches = {kind: np.zeros(len(boxes), _MATCH) for kind in judged}
    for kind, rows in matches.items():
        rows["label"], rows["rank"], rows["score"], rows["outcome"] = found.labels, ranks, found.scores, judged[kind]
    place, counted = (type(original.id).__name__, original.id, index), ~objects.crowd
    return Matched(place, answer is not None, objects.labels[counted], in_ranges(objects.area[counted]), matches)


def _counts(images: list[Matched], classes: int) -> np.ndarray:
    """The objects of each class in each range of area."""
    counts = np.zeros((classes, len(RULES.areaRng)), int)
    for image in images:
        np.add.at(counts, image.labels, image.ranges)
    return counts


def _by_class(images: list[Matched], classes: int, limit: int) -> dict[str, np.ndarray]:
    """Each score for every class. Matches are made best first, so they hold under any limit."""
    images, counts = sorted(images, key=lambda image: image.place), _counts(images, classes)
    scores: dict[str, np.ndarray] = {}
    for kind in sorted({"", *(kind for image in images for kind in image.matches)}):
        matches = np.concatenate(
            [np.zeros(0, _MATCH), *(each.matches[kind] for each in images if kind in each.matches)]
        )
        members = grouped(matches["label"])
        precision = np.full((*counts.shape, len(RULES.iouThrs)), np.nan)
        recall = np.full((*counts.shape, 3), np.nan)
        for label in np.flatnonzero(counts.any(1)).tolist():
            own = matches[members.get(label, [])]
            own = own[own["rank"] < limit]
            own = own[np.argsort(-own["score"], kind="stable")]
            for area in np.flatnonzero(counts[label]):
                outcome, count = own["outcome"][:, area], counts[label, area]
                precision[label, area] = [_average_precision(each, count) for each in outcome.T]
                hits = (outcome == HIT).mean(1)
                recall[label, area] = [hits[own["rank"] < most].sum() / count for most in (limit, 1, 10)]
        parts = {"mAP": precision[:, 0].mean(1), "mAP_50": precision[:, 0, 0], "mAP_75": precision[:, 0, 5]}
        parts |= {f"mAP_{size}": precision[:, at].mean(1) for at, size in enumerate(_SIZES, 1)}
        parts |= dict(zip(("mAR", "mAR_1", "mAR_10"), recall[:, 0].T))
        parts |= {f"mAR_{size}": recall[:, at, 0] for at, size in enumerate(_SIZES, 1)}
        scores |= {kind + name: each for name, each in parts.items()}
    return scores


def _average_precision(outcome: np.ndarray, count: int) -> float:
    """The mean, over 101 levels of recall, of the best precision at that recall or beyond."""
    ranks = np.flatnonzero(outcome[outcome >= MISS] == HIT) + 1
    hits = np.arange(1, len(ranks) + 1)
    best = np.maximum.accumulate(np.append(hits / ranks, 0)[::-1])[::-1]
    return best[np.searchsorted(hits / count, RULES.recThrs)].mean()
