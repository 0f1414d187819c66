"""An image's detections, from those of its tiles. Each tile gives at most one box of an object."""

from collections.abc import Iterator, Sequence

import numpy as np
from pycocotools import mask as coco_masks

from datamodules.metrics.detections import Detections
from datamodules.metrics.run_lengths import RunLengths
from datamodules.samples.tiles import Tile

_OUTWARDS = np.array([-1, -1, 1, 1])
_SLACK = 0.03
"""A box is cut if it ends this share of its side from its tile's edge, or a pixel."""
_FAINT = 0.25
"""A part with less than this share of its object's score has no say in the box."""


def merged(tiles: Sequence[Tile], found: Sequence[Detections]) -> Detections:
    """From all of an image's tiles, in their order. The best come first."""
    regions = np.array([(left, top, left + width, top + height) for (top, left, height, width), *_ in tiles])
    owners = np.arange(len(tiles)).repeat([len(each.scores) for each in found])
    boxes, scores, labels = (np.concatenate(part) for part in zip(*(each[:3] for each in found)))
    frames, weights = regions[owners], scores.clip(1e-9)
    boxes = boxes.clip(np.tile(frames[:, :2], 2), np.tile(frames[:, 2:], 2)).astype(np.float32)

    groups = [{tile: at} for at, tile in enumerate(owners.tolist())]
    for *_, one, other in sorted(_links(regions, owners, boxes, weights, labels)):
        if groups[one].keys().isdisjoint(groups[other]):
            joined = groups[one] | groups[other]
            for at in joined.values():
                groups[at] = joined

    masks = [mask for each in found for mask in each.masks or ()]
    bests = {id(groups[at]): at for at in np.argsort(-scores, kind="stable")[::-1].tolist()}
    order = np.array(sorted(bests.values(), key=lambda at: (-scores[at], at)), int)
    for best in order.tolist():
        if len(parts := [at for at in groups[best].values() if weights[at] >= _FAINT * weights[best]]) == 1:
            continue
        around = np.r_[boxes[parts, :2].min(0), boxes[parts, 2:].max(0)]
        if wholes := [at for at in parts if ((frames[at] - around) * _OUTWARDS >= 0).all()]:
            parts = [max(wholes, key=scores.__getitem__)]
        boxes[best] = boxes[parts[0]] if wholes else around
        if masks:
            masks[best] = _union([masks[at] for at in parts])
    return Detections(boxes, scores, labels, None if all(each.masks is None for each in found) else masks).take(order)


def _links(
    regions: np.ndarray, owners: np.ndarray, boxes: np.ndarray, weights: np.ndarray, labels: np.ndarray
) -> Iterator[tuple[float, int, int]]:
    """The pairs of boxes that may be one object, each after a number that is lowest for the likeliest."""
    slack = np.tile(np.maximum(_SLACK * (boxes[:, 2:] - boxes[:, :2]), 1), 2)
    cut = np.abs(boxes - regions[owners]) <= slack
    boxes, starts = np.where(cut, regions[owners], boxes), owners.searchsorted(np.arange(len(regions) + 1))
    for pair, zone in _neighbours(regions, np.unique(owners)):
        rows = (np.arange(starts[tile], starts[tile + 1]) for tile in pair)
        own, other = (each[(_shared(boxes[each], zone) >= 0).all(1)] for each in rows)
        same = (labels[own][:, None] == labels[other]).nonzero()
        if not len(own := own[same[0]]):
            continue
        other, further = other[same[1]], (regions[pair[1]] - regions[pair[0]]) * _OUTWARDS
        # A pixel is added to every side, as tiles that only touch share no area.
        seen = [boxes[each].clip(np.tile(zone[:2], 2), np.tile(zone[2:], 2)) for each in (own, other)]
        common = (_shared(*seen) + 1).clip(0).prod(1)
        agreement = common / (sum((_shared(each, each) + 1).prod(1) for each in seen) - common)
        # A box that goes on in the other tile may be a corner of the object, and so be unlike the other box.
        leaves = (cut[own] & (further > 0)).any(1), (cut[other] & (further < 0)).any(1)
        inside = [
            (_shared(boxes[own], boxes[other]) + 1).clip(0).prod(1) >= (_shared(part, part) + 1).prod(1) * 0.75
            for part in (boxes[own], boxes[other])
        ]
        parted = (leaves[0] & leaves[1] & (agreement > 0)) | (leaves[0] & inside[0]) | (leaves[1] & inside[1])
        likelihood = agreement * np.minimum(weights[own], weights[other])
        chosen = parted | (agreement >= 0.5)
        yield from zip((-likelihood[chosen]).tolist(), own[chosen].tolist(), other[chosen].tolist())


def _neighbours(regions: np.ndarray, among: np.ndarray) -> Iterator[tuple[tuple[int, int], np.ndarray]]:
    """The pairs of tiles that overlap or touch, and the zone that each pair shares."""
    ends = regions[among, 1].searchsorted(regions[among, 3], "right")
    for at, (tile, end) in enumerate(zip(among.tolist(), ends)):
        later = among[at + 1 : end]
        for other in later[(_shared(regions[later], regions[tile]) >= 0).all(1)].tolist():
            both = regions[[tile, other]]
            yield (tile, other), np.r_[both[:, :2].max(0), both[:, 2:].min(0)]


def _shared(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The width and height that xyxy boxes have in common. A gap is negative."""
    return np.minimum(one[..., 2:], other[..., 2:]) - np.maximum(one[..., :2], other[..., :2])


def _union(masks: list[RunLengths]) -> RunLengths:
    return masks[0] | {"counts": coco_masks.merge(masks)["counts"].decode()}  # type: ignore[arg-type, union-attr]
