"""Which of an image's detections are hits, by COCO's rules. pycocotools decides."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_masks
from pycocotools.cocoeval import COCOeval, Params

from datamodules.samples.objects import Objects

RULES = Params("bbox")
"""COCO's thresholds of overlap and recall, and its ranges of area: all, small, medium and large."""
HIT, MISS, IGNORED = 1, 0, -1
_PAIRS = 2**20


class Candidates(NamedTuple):
    """Detections, the best first. Their `shapes` are `[N, 4]` xywh boxes, or an array of run lengths."""

    shapes: np.ndarray
    areas: np.ndarray
    labels: np.ndarray


def in_ranges(areas: np.ndarray) -> np.ndarray:
    """`[N, ranges]`."""
    least, most = np.array(RULES.areaRng).T
    return (areas[:, None] >= least) & (areas[:, None] <= most)


def outcomes(found: Candidates, objects: Objects, shapes: np.ndarray) -> np.ndarray:
    """`[N, ranges, thresholds]`. `shapes` are the objects', in the form that the detections have."""
    unmatched = np.where(in_ranges(found.areas), MISS, IGNORED).astype(np.int8)
    results = unmatched[:, :, None].repeat(len(RULES.iouThrs), 2)
    # A detection inside a crowd overlaps it wholly. With a difficult object, it has the usual overlap.
    crowds = objects.crowd & ~objects.difficult
    judge: Any = COCOeval(iouType="bbox")
    for own, theirs in _rivals(found, objects.labels, shapes, crowds):
        # To pycocotools, the id 0 means no match.
        judge._dts[0, 0] = [{"id": at + 1, "score": -at, "area": found.areas[at]} for at in own.tolist()]
        judge._gts[0, 0] = [
            {"id": at + 1, "area": objects.area[at], "iscrowd": objects.crowd[at], "ignore": objects.crowd[at]}
            for at in theirs.tolist()
        ]
        judge.ious[0, 0] = _overlaps(found.shapes[own], shapes[theirs], crowds[theirs])
        for at, areas in enumerate(RULES.areaRng):
            verdict = judge.evaluateImg(0, 0, areas, len(own))
            results[own, at] = np.where(verdict["dtIgnore"], IGNORED, verdict["dtMatches"] > 0).T
    return results


def _overlaps(found: np.ndarray, true: np.ndarray, crowds: np.ndarray) -> np.ndarray:
    pair: Any = [each.tolist() if each.dtype == object else each for each in (found, true)]
    return np.asarray(coco_masks.iou(pair[0], pair[1], crowds.astype(np.uint8).tolist()))


def _rivals(
    found: Candidates, labels: np.ndarray, shapes: np.ndarray, crowds: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The groups of detections and objects that overlap enough to match. No group can change another's matches.

    pycocotools tries every pair forty times in Python, so a whole image of 300 objects would take it seconds.
    """
    pairs = [np.zeros((2, 0), int)]
    for label in np.intersect1d(found.labels, labels):
        own, theirs = np.flatnonzero(found.labels == label), np.flatnonzero(labels == label)
        for part in np.array_split(own, min(len(own) * len(theirs) // _PAIRS + 1, len(own))):
            near = (_overlaps(found.shapes[part], shapes[theirs], crowds[theirs]) >= RULES.iouThrs[0]).nonzero()
            pairs.append(np.stack([part[near[0]], theirs[near[1]]]))
    own, theirs = np.hstack(pairs)
    groups, before = theirs, theirs + 1
    while not np.array_equal(groups, before):  # each pair takes the lowest number of those that share an end with it
        before = groups
        for ends in (own, theirs):
            lowest = np.full(ends.max(initial=0) + 1, len(labels))
            np.minimum.at(lowest, ends, groups)
            groups = lowest[ends]
    for members in grouped(groups).values():
        yield np.unique(own[members]), np.unique(theirs[members])


def grouped(values: np.ndarray) -> dict[int, np.ndarray]:
    """The positions of each value, in order."""
    order = np.argsort(values, kind="stable")
    distinct, starts = np.unique(values[order], return_index=True)
    return dict(zip(distinct.tolist(), np.split(order, starts[1:])))
