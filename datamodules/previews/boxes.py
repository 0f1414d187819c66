"""Boxes on images: a batch's objects, and what a detector missed or made up."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from torchvision.ops import box_convert, box_iou

from datamodules.batch import Batch
from datamodules.errors import SettingError
from datamodules.fields.objects import Boxes
from datamodules.loading.pipeline import Pipeline
from datamodules.metrics.matching import HIT as IS_HIT
from datamodules.metrics.matching import MISS as IS_FALSE
from datamodules.prediction.boxes import BoxTable
from datamodules.previews.drawing import AS_TEXT, add_legend, caption, class_colours, file_end, tiles
from datamodules.previews.pixels import visible
from datamodules.samplers.feeds import Work
from datamodules.samplers.plan import Shape
from datamodules.samples.objects import Objects
from datamodules.samples.table import Samples
from datamodules.samples.tiles import REGION, rows_by_image

_COLUMNS, _INCHES = 4, 2.9
_MOST_NAMED = 12
"""More names than this would hide the image."""
_VERDICTS = {"found": "#2ee66b", "missed": "#ffc400", "false": "#ff4d6a"}


def draw_objects(pipeline: Pipeline, field: Boxes, batch: Batch, limit: int) -> Figure:
    batch, names, shown = batch.to("cpu"), pipeline.table.names, Counter[int]()
    figure, grid = _grid(count := min(limit, len(batch.valid)), batch.inputs[0].shape[-2:])
    colours = class_colours(len(names))
    for row, axes, target in zip(range(count), grid.flat, batch.targets):
        pixels, boxes = visible(pipeline, batch.inputs[row], batch.inputs), target["boxes"]
        if field.style == "detr":
            boxes = box_convert(boxes, "cxcywh", "xyxy") * torch.tensor(pixels.shape[1::-1] * 2)
        labels = (target["labels"] - field.first_label).tolist()
        for label, mask in zip(labels, map(np.asarray, target.get("masks", ()))):
            pixels[mask] = (pixels[mask] + colours[label] * 255) / 2
        _show(axes, pixels)
        crowds = target["iscrowd"].tolist() if "iscrowd" in target else [0] * len(labels)
        _outline(axes, boxes.numpy(), colours[labels], [names[label] for label in labels], crowds)
        place = "" if batch.regions is None else ", at x={1} y={0}".format(*batch.regions[row].tolist())
        caption(
            axes,
            [f"{len(labels):,} object{'s' * (len(labels) != 1)}{place}" if batch.valid[row] else "padding"],
            width=44,
        )
        shown.update(labels)
    add_legend(figure, [(names[label], colours[label]) for label, _ in sorted(shown.most_common(24))])
    return figure


def draw_box_mistakes(table: BoxTable, pipeline: Pipeline, shape: Shape, limit: int) -> Figure:
    """The images with the most mistakes. Of a tiled image it shows the tile that has most of them."""
    if pipeline.table.stream is not None or len(spans := rows_by_image(samples := pipeline.table.whole())) != len(
        table
    ):
        raise SettingError(f"The table's files must be this DataModule's {table.split} split, and not a stream.")
    images = {row: image for row, image in table.matched.items() if image.answered}
    judged = {row: (image.matches[""]["score"], image.matches[""]["outcome"][:, 0, 0]) for row, image in images.items()}
    threshold = _best_threshold(list(judged.values()), sum(len(image.labels) for image in images.values()))
    kept = {row: outcomes[scores >= threshold] for row, (scores, outcomes) in judged.items()}
    counts = {
        row: (len(images[row].labels) - (own == IS_HIT).sum(), (own == IS_FALSE).sum()) for row, own in kept.items()
    }
    worst = sorted((row for row in counts if any(counts[row])), key=lambda row: -sum(counts[row]))[:limit]
    figure, grid = _grid(max(len(worst), 1), shape.size)
    lost = len(table.matched) - len(images)
    figure.suptitle(
        f"Detections from a score of {threshold:.2f}, where F1 is best"
        + f"; {lost:,} images had no answer" * bool(lost),
        fontsize=9,
        wrap=True,
    )
    if not worst:
        caption(grid[0, 0], ["no mistakes" if not lost else "no wrong answers"])
    for axes, row in zip(grid.flat, worst):
        objects, found = table.judged(row)
        assert objects is not None and found is not None
        hits, false = (found.take(np.flatnonzero(kept[row] == outcome)) for outcome in (IS_HIT, IS_FALSE))
        missed = _unclaimed(objects, hits.boxes, hits.labels)
        wrong = np.vstack([objects.boxes[missed], false.boxes])
        batch = pipeline.load(Work([_showing_most(samples, spans[row], wrong)], [0], shape))
        _show(axes, visible(pipeline, batch.inputs[0]))
        if batch.originals and (original := batch.originals[0]):  # unless the file has gone since
            forth = np.linalg.inv(np.vstack([original.back, (0, 0, 1)]))[:2]
            to_input = original._replace(back=forth).to_file
            words = [table.classes[label] for label in objects.labels[missed]]
            words += [f"{table.classes[label]} {score:.2f}" for label, score in zip(false.labels, false.scores)]
            colours = [_VERDICTS["missed"]] * len(missed) + [_VERDICTS["false"]] * len(false.boxes)
            _outline(axes, to_input(hits.boxes), [_VERDICTS["found"]] * len(hits.boxes))
            _outline(axes, to_input(wrong), colours, words, below=len(missed))
        caption(
            axes, ["{:,} missed, {:,} false".format(*counts[row]), file_end(samples.key(spans[row][0]), 40)], width=44
        )
    add_legend(figure, list(_VERDICTS.items()))
    return figure


def _best_threshold(judged: list[tuple[np.ndarray, np.ndarray]], objects: int) -> float:
    """Detectors differ in how they scale their scores, so no fixed threshold suits them all."""
    scores, outcomes = np.hstack([np.zeros((2, 0)), *judged])
    levels, at = np.unique(-scores, return_inverse=True)
    hits, false = (np.bincount(at, outcomes == each, len(levels)).cumsum() for each in (IS_HIT, IS_FALSE))
    return -levels[np.argmax(hits / (objects + hits + false).clip(1))] if len(levels) else 0.0


def _unclaimed(objects: Objects, boxes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The objects that are left once each hit, the best first, has taken the free one that it overlaps most."""
    free = ~objects.crowd
    for label, overlaps in zip(labels, box_iou(torch.tensor(boxes).double(), torch.tensor(objects.unclipped)).numpy()):
        free[np.argmax(overlaps * (free & (objects.labels == label)))] = False
    return np.flatnonzero(free)


def _showing_most(samples: Samples, rows: range, boxes: np.ndarray) -> int:
    if REGION not in samples.columns:
        return rows[0]
    centres = (boxes[:, :2] + boxes[:, 2:])[:, ::-1] / 2
    inside = [
        ((centres >= each[:2]) & (centres <= each[:2] + each[2:])).all(1).sum()
        for each in samples.columns[REGION][rows]
    ]
    return rows[int(np.argmax(inside))]


def _grid(count: int, size: Sequence[int]) -> tuple[Figure, Any]:
    return tiles(math.ceil(count / _COLUMNS), min(count, _COLUMNS), _INCHES, _INCHES * min(size[0] / size[1], 2) + 0.4)


def _show(axes: Any, pixels: np.ndarray) -> None:
    """In the boxes' coordinates, where a pixel's corners are whole numbers."""
    axes.imshow(pixels, extent=(0, pixels.shape[1], len(pixels), 0))
    axes.set_autoscale_on(False)


def _outline(
    axes: Any, boxes: np.ndarray, colours: Any, words: Sequence[str] = (), dashed: Sequence[int] = (), below: int = 0
) -> None:
    """The first `below` boxes are named at their foot, as a missed object often lies under a false detection."""
    corners, styles = boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]], ["--" if each else "-" for each in dashed] or "-"
    axes.add_collection(
        PolyCollection(list(corners), facecolors="none", edgecolors=colours, linestyles=styles, linewidths=1.3)
    )
    size = np.array([axes.get_xlim()[1], axes.get_ylim()[0]])
    in_sight = np.flatnonzero(((boxes[:, :2] < size) & (boxes[:, 2:] > 0)).all(1))
    for at in in_sight.tolist() if words and len(in_sight) <= _MOST_NAMED else ():
        left, top, _, bottom = boxes[at].clip(0, np.tile(size, 2))
        ground = {"facecolor": (np.array(to_rgb(colours[at])) + 1) / 2, "edgecolor": "none", "pad": 0.8}
        # A name goes outside its box where there is room, so that it hides no small object.
        y, outside = (bottom, bottom < 0.95 * size[1]) if at < below else (top, top > 0.05 * size[1])
        upward = outside != (at < below)
        text = axes.text(left, y, words[at][:28], va="bottom" if upward else "top", fontsize=7, bbox=ground, **AS_TEXT)
        text.set(clip_on=True, in_layout=False)
