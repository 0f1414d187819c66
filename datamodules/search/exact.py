"""Compares every query with every gallery image, a tile at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from datamodules.search.embeddings import PART_VALUES, device_of, lengths, parts, spans, unanswered, unit
from datamodules.search.memory import WORKING_BYTES, check_fits
from datamodules.search.precision import product

DISTANCES = ("cosine", "euclidean")
ROWS_VALUES = 2**25
_TILE_WIDTH = 4096

Tile = tuple[slice, slice, Tensor]
"""Queries, gallery images, and their nearness. The tensor's memory is used again for the next tile."""


class Comparison(ABC):
    """How near each query is to each gallery image. Higher is nearer, and -inf if either has no answer."""

    queries: int
    gallery: int
    device: torch.device

    @abstractmethod
    def tiles(self, *, whole_rows: bool, chosen: Tensor | None = None) -> Iterator[Tile]:
        """With `chosen`, only those queries, which are then counted from 0."""

    @abstractmethod
    def unanswered(self) -> tuple[Tensor, Tensor]:
        """Which queries, and which gallery images, have NaN or infinity in their embeddings."""

    def as_distances(self, nearness: Tensor) -> Tensor:
        """In place."""
        return nearness.neg_().add_(1).clamp_(min=0)

    def as_scores(self, nearness: Tensor) -> Tensor:
        return nearness

    def nearest(self, top: int, groups: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """Scores and positions, best first, with ties in gallery order.

        With `groups` for the queries and for the gallery, no query finds an image of its own group. Places that
        nothing is left for get the position -1.
        """
        job = f"Keeping top={top:,} results for {self.queries:,} queries"
        check_fits(20 * self.queries * top + WORKING_BYTES, self.device, job, "Lower `top`, or search in parts.")
        best, sides = Best(self.queries, top, self.device), [each.to(self.device) for each in groups or ()]
        for rows, columns, nearness in self.tiles(whole_rows=False):
            if sides:
                nearness.masked_fill_(sides[0][rows, None] == sides[1][columns], -torch.inf)
            best.add(rows, columns.start, nearness)
        return self.as_scores(best.values), best.positions

    def distances(self) -> Tensor:
        job = f"A matrix of {self.queries:,} by {self.gallery:,} distances"
        check_fits(4 * self.queries * self.gallery + WORKING_BYTES, self.device, job, "Use `search`, or fewer queries.")
        matrix = torch.empty(self.queries, self.gallery, dtype=torch.float32, device=self.device)
        for rows, columns, nearness in self.tiles(whole_rows=False):
            matrix[rows, columns] = self.as_distances(nearness)
        return matrix


class Space:
    """Nearness is the cosine similarity, or the negated square of the Euclidean distance."""

    def __init__(self, distance: str, gallery: Tensor, device: torch.device) -> None:
        self.euclidean, self.device = distance == "euclidean", device
        # Far from the origin, float32 products would lose the distances. A median keeps whole numbers whole.
        self._centre = gallery[:: max(len(gallery) // 64, 1)].cpu().double().nanmedian(0).values
        self._centre.nan_to_num_(0, 0, 0)

    def points(self, rows: Tensor, role: str, out: Tensor | None = None) -> Tensor:
        """A row that is no answer becomes all NaN."""
        if not self.euclidean:
            return unit(rows, role, self.device, out)
        out = torch.empty(rows.shape, dtype=torch.float32, device=self.device) if out is None else out
        centre = self._centre.to(rows.device, torch.promote_types(rows.dtype, torch.float32))
        for span in parts(rows):
            part = out[span].copy_(rows[span].to(centre.dtype) - centre)
            part[lengths(part, role).isnan()] = torch.nan
        return out

    def squares(self, points: Tensor) -> Tensor:
        """Each point's squared length, where `nearness` needs it."""
        return torch.cat([part.square().sum(1) for part in points.split(4096)]) if self.euclidean else points[:, 0]

    def nearness(self, left: Tensor, right: Tensor, right_squares: Tensor, buffer: Tensor) -> Tensor:
        values = product(left, right, buffer)
        return values.mul_(2).sub_(right_squares).sub_(self.squares(left)[:, None]) if self.euclidean else values


class Exact(Comparison):
    def __init__(self, query: Tensor, gallery: Tensor, distance: str) -> None:
        self.queries, self.gallery, self.device = len(query), len(gallery), device_of(query, gallery)
        self._space, self._gallery = Space(distance, gallery, self.device), gallery
        self._query = self._space.points(query, "query")

    def tiles(self, *, whole_rows: bool, chosen: Tensor | None = None) -> Iterator[Tile]:
        query = self._query if chosen is None else self._query[chosen]
        if not whole_rows:
            return self._tiles(query, self._gallery, "gallery", _TILE_WIDTH, PART_VALUES)
        job, fix = f"Ranking all {self.gallery:,} gallery images", "Give those that never match as `distractors`."
        check_fits(4 * self._gallery.numel() + WORKING_BYTES, self.device, job, fix)
        return self._tiles(query, self._gallery, "gallery", self.gallery, ROWS_VALUES)

    def unanswered(self) -> tuple[Tensor, Tensor]:
        return unanswered(self._query), unanswered(self._gallery)

    def against(self, distractors: Tensor) -> Iterator[Tile]:
        """Tiles for further images, on the same scale as the gallery's."""
        return self._tiles(self._query, distractors, "distractor", _TILE_WIDTH, PART_VALUES // 4)

    def _tiles(self, query: Tensor, others: Tensor, role: str, width: int, values: int) -> Iterator[Tile]:
        width = max(min(width, len(others)), 1)
        height = max(min(values // width, len(query)), 1)
        buffer, room = query.new_empty(height * width), query.new_empty(width, query.shape[1])
        for columns in spans(len(others), width):
            points = self._space.points(others[columns], role, room[: columns.stop - columns.start])
            squares = self._space.squares(points)
            gaps = bool(points[:, 0].isnan().any() | query[:, 0].isnan().any())
            for rows in spans(len(query), height):
                tile = self._space.nearness(query[rows], points, squares, buffer)
                yield rows, columns, tile.masked_fill_(tile.isnan(), -torch.inf) if gaps else tile

    def as_distances(self, nearness: Tensor) -> Tensor:
        return nearness.neg_().clamp_(min=0).sqrt_() if self._space.euclidean else super().as_distances(nearness)

    def as_scores(self, nearness: Tensor) -> Tensor:
        return self.as_distances(nearness).neg_() if self._space.euclidean else nearness


class Best:
    """Each row's highest values so far. Of equal ones, the earliest position comes first."""

    def __init__(self, rows: int, top: int, device: torch.device) -> None:
        self.values = torch.full((rows, top), -torch.inf, dtype=torch.float32, device=device)
        self.positions = torch.full((rows, top), -1, device=device)

    def add(self, rows: slice, start: int, tile: Tensor) -> None:
        """Ties are in order if each row's tiles come in order."""
        top, chosen = self.values.shape[1], torch.arange(rows.start, rows.stop, device=tile.device)
        some, values, at = _rivals(tile, self.values[rows, -1:], 8 * top) or (slice(None), *_highest(tile, top))
        chosen = chosen[some]
        values, order = torch.cat([self.values[chosen], values], 1).sort(dim=1, descending=True, stable=True)
        self.positions[chosen] = torch.cat([self.positions[chosen], at + start], 1).gather(1, order[:, :top])
        self.values[chosen] = values[:, :top]


def _highest(tile: Tensor, top: int) -> tuple[Tensor, Tensor]:
    values, at = tile.topk(min(top + 1, tile.shape[1]))
    if len(tied := (values[:, 1:] == values[:, :-1]).any(1).nonzero()[:, 0]):  # topk orders them as it likes
        at[tied] = tile[tied].argsort(dim=1, descending=True, stable=True)[:, : at.shape[1]]
    return values, at


def _rivals(tile: Tensor, floors: Tensor, most: int) -> tuple[Tensor, Tensor, Tensor] | None:
    """The rows with values above their floors, and those values with their places, if they are few.

    On a CPU, finding them is several times as fast as topk.
    """
    if tile.device.type != "cpu" or floors.isinf().all():
        return None
    values = tile.numpy()
    above = values > floors.contiguous().numpy()
    if np.count_nonzero(above) > most * len(tile) // 4:
        return None
    layout: Any = "C" if above.flags.c_contiguous else "F"
    rows, columns = np.unravel_index(np.flatnonzero(above.ravel(layout)), above.shape, layout)
    rows, columns = np.divmod(np.sort(rows * tile.shape[1] + columns), tile.shape[1])
    some, counts = np.unique(rows, return_counts=True)
    if (width := counts.max(initial=0)) > most:
        return None
    used = np.arange(width) < counts[:, None]
    found, at = np.full(used.shape, -np.inf, np.float32), np.zeros(used.shape, np.int64)
    found[used], at[used] = values[rows, columns], columns
    return torch.from_numpy(some), torch.from_numpy(found), torch.from_numpy(at)
