"""k-reciprocal re-ranking, with neighbour lists where the paper's code holds several N by N matrices."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from datamodules.search.embeddings import PART_VALUES, device_of, spans, unanswered
from datamodules.search.exact import Best, Comparison, Space, Tile
from datamodules.search.memory import WORKING_BYTES, check_fits
from datamodules.search.precision import true_float32
from datamodules.search.refinements import Refinement
from datamodules.settings import check_count, check_number, settings

_TILE_SIDE = 1024
_MOST_KEPT = 2**26
"""Up to this many distances from queries to the gallery are kept, to save computing them twice."""
_BLOCK_ENTRIES = 2**20


@settings
class Reranking(Refinement):
    """k-reciprocal re-ranking (Zhong et al., 2017): two images are near if they have the same mutual neighbours.

    All queries and gallery images count as neighbours, so a query's results depend on the other queries. It gives
    distances and no embeddings, so it must come last.

    Args:
        k1: Two images are mutual neighbours if each is among the other's `k1` nearest.
        k2: Each image's neighbourhood is averaged over its `k2` nearest images, itself included.
        original_weight: The share of the original distance in the result, which is the paper's lambda.
    """

    k1: int = 20
    k2: int = 6
    original_weight: float = 0.3

    def __post_init__(self) -> None:
        check_count("k1", self.k1)
        check_count("k2", self.k2)
        check_number("original_weight", self.original_weight, 0, 1)

    def memory(self, queries: int, gallery: int, dimensions: int) -> int:
        """The bytes that it needs besides its input, for that many embeddings of that length."""
        kept = queries * gallery if queries * gallery <= _MOST_KEPT else 0
        return 4 * ((queries + gallery) * dimensions + kept) + self._list_bytes(queries + gallery)

    def _list_bytes(self, count: int) -> int:
        # Growing a neighbourhood adds well under as many images again.
        return count * (24 * min(max(self.k1, self.k2), count) + 32 * min(2 * self.k1 * self.k2, count)) + WORKING_BYTES


class _Lists(NamedTuple):
    """A sparse matrix: row `i` is `starts[i]` to `starts[i + 1]` of the other two."""

    starts: np.ndarray
    columns: np.ndarray
    weights: np.ndarray

    def entries(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The positions of these rows' entries, one row after another, and how many each row has."""
        first, counts = self.starts[rows], self.starts[rows + 1] - self.starts[rows]
        return np.repeat(first - np.cumsum(counts) + counts, counts) + np.arange(counts.sum()), counts


class Reranked(Comparison):
    """Nearness is 1 less the re-ranked distance.

    Each image with an answer is one point: first the queries that have no twin in the gallery, and then the gallery.
    """

    def __init__(self, how: Reranking, query: Tensor, gallery: Tensor, distance: str, twins: Tensor) -> None:
        how.check(query, gallery)
        self.queries, self.gallery, self.device = len(query), len(gallery), device_of(query, gallery)
        self._space, self._share = Space(distance, gallery, self.device), how.original_weight
        apart, self._listed = ~unanswered(query).cpu() & (twins < 0), ~unanswered(gallery).cpu()
        used = torch.cat([apart, self._listed])
        points = torch.where(used, used.cumsum(0) - 1, -1)
        self._asking = torch.where(twins < 0, points[: len(query)], points[len(query) + twins])
        """Each query's point, or -1."""
        query, gallery = (
            rows if some.all() else rows[some] for rows, some in ((query, apart), (gallery, self._listed))
        )
        self._first, count = len(query), len(query) + len(gallery)
        if not len(gallery):
            self._asking.fill_(-1)
            return
        check_fits(how._list_bytes(count), torch.device("cpu"), f"{how!r} of {count:,} images", "Lower `k1` or `k2`.")
        self._points = torch.empty(count, query.shape[1], dtype=torch.float32, device=self.device)
        self._space.points(query, "query", self._points[: (first := self._first)])
        self._space.points(gallery, "gallery", self._points[first:])
        self._squares = self._space.squares(self._points)
        keeps = 0 < first * len(gallery) <= _MOST_KEPT and (twins < 0).all()
        self._kept = self._points.new_empty(first, len(gallery)) if keeps else None
        nearest, distances, self._farthest = self._neighbours(min(max(how.k1 + 1, how.k2), count))
        self._vectors = _averaged(self._encoded(nearest, distances, how.k1), nearest[:, : how.k2])
        self._holders = _holders(self._vectors, first)

    def _squared(self, nearness: Tensor) -> Tensor:
        """Squared Euclidean distances, in place. For "cosine" they are those between embeddings of length 1."""
        return (nearness.neg_() if self._space.euclidean else nearness.mul_(-2).add_(2)).clamp_(min=0)

    def _neighbours(self, top: int) -> tuple[np.ndarray, np.ndarray, Tensor]:
        """Each point's nearest, itself first, with their distances and its largest. Each pair is compared once."""
        points, first = self._points, self._first
        blocks = [*spans(first, _TILE_SIDE), *spans(len(points), _TILE_SIDE, first)]
        best, lowest = Best(len(points), top, self.device), points.new_full((len(points),), torch.inf)
        buffer = points.new_empty(min(len(points), _TILE_SIDE) ** 2)
        for rows, columns in itertools.combinations_with_replacement(blocks, 2):
            tile = self._space.nearness(points[rows], points[columns], self._squares[columns], buffer)
            if self._kept is not None and rows.start < first <= columns.start:
                self._kept[rows, columns.start - first : columns.stop - first] = tile
            lowest[rows] = lowest[rows].minimum(tile.amin(1))
            if rows == columns:
                tile.fill_diagonal_(torch.inf)
            else:
                lowest[columns] = lowest[columns].minimum(tile.amin(0))
                best.add(columns, rows.start, tile.T)
            best.add(rows, columns.start, tile)
        farthest = self._squared(lowest).clamp_(min=1e-30)
        return best.positions.cpu().numpy(), self._squared(best.values).cpu().numpy(), farthest

    def _encoded(self, nearest: np.ndarray, distances: np.ndarray, k1: int) -> _Lists:
        """Each point as weights on its mutual neighbours, and on theirs where over two thirds of those are its own."""
        count, farthest, blocks = len(nearest), self._farthest.cpu().numpy(), []
        close, closer = _mutual(nearest[:, : k1 + 1]), _mutual(nearest[:, : round(k1 / 2) + 1])
        height = max(_BLOCK_ENTRIES // max(close.shape[1] * closer.shape[1], count // 4), 1)
        member = np.zeros((min(height, count), count), bool)
        for span in spans(count, height):
            rows, places = np.nonzero(close[span] >= 0)
            own = close[span][rows, places]
            member[rows, own] = True
            theirs, real = closer[own], closer[own] >= 0
            agreed = 3 * (member[rows[:, None], theirs] & real).sum(1) > 2 * real.sum(1)
            at, places = np.nonzero(real & agreed[:, None])
            member[rows[at], theirs[at, places]] = True
            pairs = np.flatnonzero(member)
            member.flat[pairs] = False
            rows, columns = np.divmod(pairs, count)
            listed = nearest[span][rows] == columns[:, None]
            lengths, new = distances[span][rows, listed.argmax(1)], ~listed.any(1)
            lengths[new] = self._between(rows[new] + span.start, columns[new])
            weights = np.exp(-lengths / farthest[span][rows])
            blocks.append((pairs + span.start * count, weights / np.bincount(rows, weights)[rows]))
        return _joined(blocks, count)

    def _between(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The squared distances of some pairs. `rows` ascends."""
        left, right = (torch.from_numpy(at).to(self.device) for at in (rows, columns))
        products, (distinct, counts) = self._points.new_empty(len(rows)), np.unique(rows, return_counts=True)
        groups = zip(distinct.tolist(), *(each.split(counts.tolist()) for each in (right, products)))
        with true_float32():
            for row, others, out in groups:
                torch.mv(self._points.index_select(0, others), self._points[row], out=out)
        if self._space.euclidean:
            products = 2 * products - self._squares[left] - self._squares[right]
        return self._squared(products).cpu().numpy()

    def unanswered(self) -> tuple[Tensor, Tensor]:
        return self._asking < 0, ~self._listed

    def tiles(self, *, whole_rows: bool, chosen: Tensor | None = None) -> Iterator[Tile]:
        points = self._asking if chosen is None else self._asking[chosen]
        height = max(min(PART_VALUES // self.gallery, len(points)), 1)
        buffer = torch.empty(height * self.gallery, dtype=torch.float32, device=self.device)
        for rows in spans(len(points), height):
            if (asks := points[rows] >= 0).all() and self._listed.all():
                tile = self._nearness(points[rows], buffer)
            else:
                tile = buffer.new_full((len(asks), self.gallery), -torch.inf)
                if asks.any():
                    tile[asks[:, None] & self._listed] = self._nearness(points[rows][asks], buffer).flatten()
            yield rows, slice(0, self.gallery), tile

    def _nearness(self, some: Tensor, buffer: Tensor) -> Tensor:
        """Of some points to those of the gallery."""
        gallery, some = slice(self._first, None), some.to(self.device)
        jaccard = np.empty((len(some), len(self._points) - self._first), np.float32)
        for query, out in zip(some.tolist(), jaccard):
            out[:] = self._overlaps(query)
            out /= 2 - out
        if self._kept is None:
            tile = self._space.nearness(self._points[some], self._points[gallery], self._squares[gallery], buffer)
        else:
            tile = torch.index_select(self._kept, 0, some, out=buffer[: jaccard.size].view(jaccard.shape))
        self._squared(tile).mul_(-self._share / self._farthest[some, None]).add_(self._share)
        return tile.add_(torch.from_numpy(jaccard).to(self.device), alpha=1 - self._share)

    def _overlaps(self, query: int) -> np.ndarray:
        """The sum of the smaller weights, for each gallery image. That of the larger ones is 2 less this."""
        vectors, holders = self._vectors, self._holders
        own = slice(vectors.starts[query], vectors.starts[query + 1])
        at, counts = holders.entries(vectors.columns[own])
        smaller = np.minimum(holders.weights[at], np.repeat(vectors.weights[own], counts))
        return np.bincount(holders.columns[at], smaller, len(self._points) - self._first)


def _mutual(nearest: np.ndarray) -> np.ndarray:
    """The lists, with -1 for each neighbour that does not list the point in return."""
    rows = np.arange(len(nearest))[:, None]
    pairs = np.minimum(rows, nearest) * len(nearest) + np.maximum(rows, nearest)
    _, slots, counts = np.unique(pairs.ravel(), return_inverse=True, return_counts=True)
    return np.where((counts[slots].reshape(pairs.shape) == 2) | (rows == nearest), nearest, -1)


def _joined(blocks: list[tuple[np.ndarray, np.ndarray]], count: int) -> _Lists:
    """From ascending `row * count + column`, each with its weight."""
    pairs = np.concatenate([block[0] for block in blocks])
    weights = np.concatenate([block[1] for block in blocks], dtype=np.float32)
    return _Lists(np.searchsorted(pairs, np.arange(count + 1) * count), np.remainder(pairs, count, out=pairs), weights)


def _averaged(vectors: _Lists, nearest: np.ndarray) -> _Lists:
    (count, k2), blocks = nearest.shape, []
    for span in spans(count, _BLOCK_ENTRIES // (k2 * int(np.diff(vectors.starts).max()))):
        at, counts = vectors.entries(nearest[span].ravel())
        rows = np.repeat(np.arange(span.start, span.stop).repeat(k2), counts)
        pairs, slots = np.unique(rows * count + vectors.columns[at], return_inverse=True)
        blocks.append((pairs, (np.bincount(slots, vectors.weights[at]) / k2).astype(np.float32)))
    return _joined(blocks, count)


def _holders(vectors: _Lists, first: int) -> _Lists:
    """For each point, the gallery images that have a weight on it."""
    columns, weights = (values[vectors.starts[first] :] for values in vectors[1:])
    counts, order = np.diff(vectors.starts[first:]), np.argsort(columns)
    starts = np.append(0, np.bincount(columns, minlength=len(vectors.starts) - 1).cumsum())
    return _Lists(starts, np.repeat(np.arange(len(counts), dtype=np.int32), counts)[order], weights[order])
