"""Queries beside their nearest gallery images."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from datamodules.errors import SettingError
from datamodules.loading.pipeline import Pipeline
from datamodules.metrics.protocols import Unjudged
from datamodules.metrics.ranking import Scoring, rows_of
from datamodules.previews.drawing import HIT, MISS, NEUTRAL, caption, tiles
from datamodules.previews.pixels import visible
from datamodules.samplers.feeds import Work
from datamodules.samplers.plan import Shape
from datamodules.settings import check_count
from datamodules.storage.names import stem


class Tile(NamedTuple):
    pixels: np.ndarray | None
    caption: list[str]
    colour: str


def draw_rankings(
    scoring: Scoring,
    pipelines: dict[str, Pipeline],
    shape: Shape,
    query: Any,
    gallery: Any,
    queries: int | Sequence[int],
    top: int,
) -> Figure:
    check_count("top", top)
    count = scoring.protocol.queries
    if isinstance(queries, int):
        check_count("queries", queries)
        queries = np.linspace(0, count - 1, min(queries, count)).astype(int).tolist()
    rows = np.asarray(queries, int)
    if not rows.size or rows.min() < 0 or rows.max() >= count:
        raise SettingError(f"queries={queries!r} does not fit the data's {count} queries. Give positions from 0.")
    lines = []
    for at, nearness in rows_of(scoring.compare(query, gallery), np.unique(rows).tolist()):
        matches, removed = scoring.protocol.judge(at)
        order = np.argsort(-nearness, kind="stable")
        order = order[np.isfinite(nearness[order])]  # an image without an embedding finds nothing, and is never found
        lines.append([_tile(pipelines["query"], shape, at, "query", NEUTRAL)])
        for rank, row in enumerate(order[~np.isin(order, removed)][:top].tolist(), 1):
            verdict = (f"{rank}: hit", HIT) if row in matches else (f"{rank}: miss", MISS)
            verdict = (str(rank), NEUTRAL) if isinstance(scoring.protocol, Unjudged) else verdict
            lines[-1].append(_tile(pipelines["gallery"], shape, row, *verdict))
    return draw_lines(lines)


def draw_lines(lines: list[list[Tile]]) -> Figure:
    figure, grid = tiles(len(lines), max(map(len, lines)), 1.4, 1.75)
    for line, places in zip(lines, grid):
        for (pixels, words, colour), axes in zip(line, places):
            if pixels is not None:
                axes.imshow(pixels)
            axes.set_frame_on(True)
            axes.spines[:].set(color=colour, linewidth=3)
            caption(axes, words, colour, 19)
    return figure


def first_view(pipeline: Pipeline, shape: Shape, row: int) -> np.ndarray:
    inputs = pipeline.load(Work([row], [0], shape)).inputs
    return visible(pipeline, (inputs[0] if isinstance(inputs, list) else inputs)[0])


def _tile(pipeline: Pipeline, shape: Shape, row: int, verdict: str, colour: str) -> Tile:
    table, label = pipeline.table, pipeline.table.labels[row]
    name = table.names[label] if label >= 0 else stem(table.key(row))
    return Tile(first_view(pipeline, shape, row), [verdict, name], colour)
