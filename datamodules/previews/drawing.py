"""What the pictures share."""

import io
import math
import textwrap
from typing import Any

import numpy as np
from matplotlib.colors import hsv_to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch

HIT, MISS, NEUTRAL = "#1a7f37", "#cf222e", "#6e7781"
AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Class and file names may hold `$`."""


class NotebookFigure(Figure):
    """A figure that a notebook shows by itself, and that leaves pyplot's global state alone."""

    def __init__(self, width: float, height: float) -> None:
        super().__init__((width, height), layout="constrained")

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format="png")
        return file.getvalue()


def tiles(rows: int, columns: int, width: float, height: float) -> tuple[Figure, Any]:
    """A grid of bare axes, each this many inches."""
    figure = NotebookFigure(columns * width, rows * height)
    grid = figure.subplots(rows, columns, squeeze=False)
    for axes in grid.flat:
        axes.set(xticks=[], yticks=[], frame_on=False)
    return figure, grid


def caption(axes: Any, lines: list[str], colour: str = "black", width: int = 26) -> None:
    short = [line if len(line) <= width else textwrap.wrap(line, width - 1)[0] + "…" for line in lines]
    axes.set_title("\n".join(short), fontsize=8, color=colour, **AS_TEXT)


def file_end(path: str, width: int) -> str:
    """A file's name need not be valid Unicode."""
    path = path.encode(errors="backslashreplace").decode()
    return path if len(path) <= width else f"…{path[1 - width :]}"


def class_colours(count: int) -> np.ndarray:
    """Hues a golden angle apart, so that neighbouring classes differ however many there are."""
    index = np.arange(count)
    return hsv_to_rgb(np.stack([(0.6 + index * 0.618) % 1, 0.95 - index % 2 * 0.3, 1 - index % 3 * 0.15], 1))


def add_legend(figure: Figure, entries: list[tuple[str, Any]]) -> None:
    """Below the pictures, a name for each colour."""
    if not entries:
        return
    handles, columns = [Patch(color=colour) for _, colour in entries], max(int(figure.get_figwidth() / 1.5), 1)
    legend = figure.legend(
        handles, [name[:20] for name, _ in entries], loc="outside lower center", ncols=columns, frameon=False
    )
    for text in legend.get_texts():
        text.set(fontsize=8, **AS_TEXT)
    figure.set_figheight(figure.get_figheight() + 0.25 * math.ceil(len(entries) / columns))
