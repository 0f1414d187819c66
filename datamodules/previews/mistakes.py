"""Where a model goes wrong: a confusion matrix, and its most confident mistakes."""

import math

import numpy as np
from matplotlib.figure import Figure

from datamodules.errors import SettingError
from datamodules.loading.pipeline import Pipeline
from datamodules.prediction import scores
from datamodules.prediction.boxes import BoxTable
from datamodules.prediction.table import PredictionTable
from datamodules.previews.boxes import draw_box_mistakes
from datamodules.previews.drawing import AS_TEXT, NotebookFigure, caption, file_end, tiles
from datamodules.previews.pixels import visible
from datamodules.samplers.feeds import Work
from datamodules.samplers.plan import Shape
from datamodules.settings import check_count

_MOST_CLASSES = 30


def draw_confusion(pairs: np.ndarray, names: list[str]) -> Figure:
    """Colour is the share of a label's samples, so that rare classes show as well as common ones."""
    shown, (truth, guess, found) = _most_confused(pairs, len(names)), pairs.T
    counts, side = scores.matrix(pairs, np.array(shown)), 2.5 + 0.3 * max(len(shown), 6)
    shares = counts / scores.totals(truth, found, len(names))[shown, None].clip(1)
    figure = NotebookFigure(side + 1, side)
    axes = figure.subplots()
    figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=1), shrink=0.7, label="share of the label's samples")
    for row, column in zip(*counts.nonzero()):
        count, colour = counts[row, column], "white" if shares[row, column] > 0.55 else "black"
        text = str(count) if count < 10**3 else f"{count / 1e3:.0f}k" if count < 10**6 else f"{count / 1e6:.0f}M"
        axes.text(column, row, text, ha="center", va="center", fontsize=7, color=colour)
    labels = [names[at] if len(names[at]) <= 22 else f"{names[at][:21]}…" for at in shown]
    axes.set_xticks(range(len(shown)), labels, rotation=45, ha="right", rotation_mode="anchor", fontsize=8, **AS_TEXT)
    axes.set_yticks(range(len(shown)), labels, fontsize=8, **AS_TEXT)
    some = f"; the {len(shown)} most confused of {len(names):,} classes" * (len(shown) < len(names))
    axes.set(xlabel="prediction", ylabel="label")
    right, lost = (found[kept].sum() / max(found.sum(), 1) for kept in ((truth == guess) & (guess >= 0), guess < 0))
    axes.set_title(f"{right:.1%} right{f', {lost:.1%} without an answer' * bool(lost)}{some}", fontsize=10)
    return figure


def _most_confused(pairs: np.ndarray, count: int) -> list[int]:
    """Classes that are taken for each other stay side by side."""
    if count <= _MOST_CLASSES:
        return list(range(count))
    pairs = pairs[np.lexsort((-pairs[:, 2], pairs[:, 0] == pairs[:, 1]))]
    classes = pairs[pairs[:, 2] > 0, :2].ravel()
    return list(dict.fromkeys(classes[classes >= 0].tolist()))[:_MOST_CLASSES] or [0]


def draw_mistakes(table: PredictionTable, pipeline: Pipeline, shape: Shape, limit: int) -> Figure:
    check_count("limit", limit)
    if isinstance(table, BoxTable):
        return draw_box_mistakes(table, pipeline, shape, limit)
    samples, (outputs, truth) = pipeline.table, table.scored()
    if samples.stream is not None or len(samples) != len(table):
        raise SettingError(f"The table's files must be this DataModule's {table.split} split, and not a stream.")
    wrong, columns = (each[:limit] for each in scores.mistakes(table.target, outputs, truth, table.threshold))
    lost = int(np.isnan(outputs).any(1).sum())
    across, inches = (2, (6.4, 1.3)) if pipeline.image.video else (8, (1.7, 2.3))
    across = min(across, max(len(wrong), 1))
    figure, grid = tiles(max(math.ceil(len(wrong) / across), 1), across, *inches)
    if not len(wrong):
        caption(grid[0, 0], ["no mistakes" if not lost else "no wrong answers"])
    if lost:
        figure.suptitle(f"{lost:,} more had no answer", fontsize=8)
    for axes, row, at, column in zip(grid.flat, table.scored_rows()[wrong].tolist(), wrong, columns):
        inputs = pipeline.load(Work([row], [0], shape)).inputs
        axes.imshow(visible(pipeline, (inputs[0] if isinstance(inputs, list) else inputs)[0]))
        name, output = table.classes[column], outputs[at, column]
        if table.target == "value":
            lines = [f"{name}: {truth[at, column]:.4g}", f"predicted {output:.4g}"]
        else:
            label = ", ".join(table.classes[each] for each in truth[at] if each >= 0)
            label = label or (table.labels is not None and table.labels[row].as_py()) or "none"
            lines = [f"label: {label}", f"{'missed' if column in truth[at] else 'said'} {output:.2f} {name}"]
        start = f" at {start:g} s" if not math.isnan(start := samples.get("start", row)) else ""
        place = samples.key(row) + start
        if pipeline.image.video:
            caption(axes, ["; ".join(lines), file_end(place, 100)], width=100)
        else:
            caption(axes, [*lines, file_end(place, 21)])
    return figure
