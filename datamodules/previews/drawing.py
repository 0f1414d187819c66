"""What the pictures share."""

import io
import textwrap
from typing import Any

from matplotlib.figure import Figure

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
