"""A batch as the model gets it: a grid of images, or a filmstrip for each clip."""

import math
import textwrap

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from datamodules.batch import Batch
from datamodules.errors import some
from datamodules.fields.mask import Mask
from datamodules.fields.objects import Boxes
from datamodules.loading.pipeline import Pipeline
from datamodules.previews.boxes import draw_objects
from datamodules.previews.drawing import add_legend, caption, class_colours, tiles
from datamodules.previews.pixels import MOST_FRAMES, shown_bands, visible
from datamodules.settings import check_count

_COLUMNS = 8
_MOST_TILES = 64
_CAPTION_LINES = 3


def draw_batch(pipeline: Pipeline, batch: Batch, limit: int) -> Figure:
    check_count("limit", limit)
    if isinstance(field := pipeline.fields["targets"], Boxes):
        return draw_objects(pipeline, field, batch, limit)
    views = batch.inputs if isinstance(batch.inputs, list) else [batch.inputs]
    limit = min(limit, len(batch.valid), limit if len(views) == 1 else max(_MOST_TILES // len(views), 1))
    shown = [(row, view) for row in range(limit) for view in views]
    video, names = pipeline.image.video, pipeline.table.names
    masked = isinstance(pipeline.fields["targets"], Mask)
    columns = 2 if video else 4 if masked else _COLUMNS // len(views) * len(views) or min(len(views), 12)
    columns = min(columns, len(shown))
    inches = (6.4, 1.1) if video else (3.2, 1.7) if masked else (1.6, 1.95 + 0.15 * min(len(batch.extras), 3))
    inches = (inches[0], inches[1] + 0.25 * isinstance(batch.labels[0], str))
    figure, grid = tiles(math.ceil(len(shown) / columns), columns, *inches)
    for axes, (row, view) in zip(grid.flat, shown):
        pixels = visible(pipeline, view[row], view)
        if batch.masks is not None and not video and view.shape == views[0].shape:
            patch = len(pixels) // batch.masks.shape[1]
            pixels[batch.masks[row].cpu().numpy().repeat(patch, 0).repeat(patch, 1) > 0] //= 4
        elif batch.masks is not None and view.shape == views[0].shape:
            frames = view.shape[1 if pipeline.image.time_second else 2]
            tubes = np.hstack([batch.masks[row, 0].cpu().numpy()] * min(frames, MOST_FRAMES))
            pixels[tubes.repeat(len(pixels) // len(tubes), 0).repeat(len(pixels) // len(tubes), 1) > 0] //= 4
        if masked:
            axes.imshow(np.hstack([pixels, _overlaid(pixels, batch.targets[row].cpu().numpy(), len(names))]))
            continue
        axes.imshow(pixels)
        lines = _labels(batch, row, names) + _extras(batch, row)
        when = "" if batch.times is None or not batch.valid[row] else "{:g} to {:g} s: ".format(*batch.times[row])
        caption(axes, [when + " + ".join(lines)], width=100) if video else caption(axes, lines)
    if not video and (bands := shown_bands(len(views[0][0]))):
        text = (
            f"Of {len(views[0][0])} channels, {bands} are shown as red, green and blue, each stretched to full contrast"
        )
        figure.suptitle(text, fontsize=9, wrap=True)
    if masked:
        _add_legend(figure, batch.targets[:limit], names)
    return figure


def _overlaid(pixels: np.ndarray, mask: np.ndarray, count: int) -> np.ndarray:
    tinted = pixels.mean(2, keepdims=True) * 0.4 + class_colours(count)[mask.clip(0, count - 1)] * 255 * 0.6
    return np.where(((mask < 0) | (mask >= count))[..., None], 0, tinted).astype(np.uint8)


def _add_legend(figure: Figure, masks: Tensor, names: list[str]) -> None:
    values, areas = masks.unique(return_counts=True)
    largest = [value for value in values[areas.argsort(descending=True)].tolist() if 0 <= value < len(names)][:23]
    colours = class_colours(len(names))
    add_legend(figure, [(names[value], colours[value]) for value in sorted(largest)] + [("ignored", "black")])


def _extras(batch: Batch, row: int) -> list[str]:
    by_row = {name: each for name, each in batch.extras.items() if isinstance(each, Tensor | list) and len(each) > row}
    return [f"{name}: {_spelt(values[row])}" for name, values in by_row.items()][:3]


def _spelt(value: object) -> str:
    if not isinstance(value, Tensor):
        return str(value)
    return some([f"{number:.4g}" if value.is_floating_point() else number for number in value.flatten().tolist()], 4)


def _labels(batch: Batch, row: int, names: list[str]) -> list[str]:
    if not batch.valid[row]:
        return ["padding"]
    if isinstance(label := batch.labels[row], str):
        return textwrap.wrap(label, 26, max_lines=_CAPTION_LINES, placeholder="…")
    if not names and not (isinstance(label, Tensor) and label.ndim == 0 and not label.is_floating_point()):
        return [_spelt(batch.targets[row])]
    own = label.nonzero().flatten().tolist() if label.ndim else [int(label)]
    name = ", ".join(names[each] if each < len(names) else str(each) for each in own if each >= 0) or "unlabelled"
    if batch.mix_weights is None or batch.mix_weights[row] == 1:
        return [name]
    weight, target = float(batch.mix_weights[row]), batch.targets[row].clone()
    # The partner may be on another device, so its class is read from the soft target.
    floor = target.min()
    target[own] = floor
    others = [names[each] for each in (target > floor + 1e-6).nonzero().flatten().tolist()]
    return [f"{weight:.2f} {name}", f"{1 - weight:.2f} {', '.join(others) or name}"]
