"""From embeddings to mAP, Recall@k and MAP@R, a block of queries at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from datamodules.errors import DataError
from datamodules.metrics.protocols import Among, Protocol

MEASURES = ("mAP", "recall", "MAP@R")
AVERAGES = ("mean", "trapezoid")
_BLOCK_VALUES = 2**25


@dataclass(frozen=True)
class Scoring:
    protocol: Protocol
    average: str
    recall_at: tuple[int, ...]
    distance: str
    measures: tuple[str, ...]

    def among(self, queries: np.ndarray, gallery: np.ndarray) -> "Scoring":
        return replace(self, protocol=Among(self.protocol, queries, gallery))

    def score(self, queries: Any, gallery: Any) -> dict[str, float]:
        protocols = {"": self.protocol} | (self.protocol.variants() if "mAP" in self.measures else {})
        ranks: dict[str, list[np.ndarray]] = {name: [] for name in protocols}
        for query, similarities in self.similarities(queries, gallery):
            for name, protocol in protocols.items():
                matches, removed = protocol.judge(query)
                if len(matches):
                    depth = None if "mAP" in self.measures else max(len(matches), *self.recall_at)
                    found = _ranks(
                        similarities if len(protocols) == 1 else similarities.copy(), matches, removed, depth
                    )
                    ranks[name].append(self._measure(found))
        if not ranks[""] and not isinstance(self.protocol, Among):
            raise DataError(
                f"No query has a match under protocol={self.protocol.name!r}. Each needs another image of its class."
            )
        means = {
            name: np.mean(rows, axis=0) if rows else np.full(2 + len(self.recall_at), np.nan)
            for name, rows in ranks.items()
        }
        scores: dict[str, Any] = {}
        if "mAP" in self.measures:
            scores |= {f"mAP_{name}" if name else "mAP": mean[0] for name, mean in means.items()}
        if "recall" in self.measures:
            scores |= {f"recall@{k}": value for k, value in zip(self.recall_at, means[""][2:])}
        if "MAP@R" in self.measures:
            scores["MAP@R"] = means[""][1]
        scores["unmatched_queries"] = self.protocol.queries - len(ranks[""])
        return {name: float(value) for name, value in scores.items()}

    def _measure(self, ranks: np.ndarray) -> np.ndarray:
        """Average precision, the same within the first R, then whether there is a hit by each recall rank."""
        hits = np.arange(1, len(ranks) + 1)
        precision = area = hits / ranks
        if self.average == "trapezoid":
            area = (precision + np.where(ranks == 1, 1, (hits - 1) / np.maximum(ranks - 1, 1))) / 2
        within = precision[ranks <= len(ranks)].sum()
        return np.array([area.sum() / len(ranks), within / len(ranks), *(ranks[0] <= k for k in self.recall_at)])

    def similarities(self, queries: Any, gallery: Any) -> Iterator[tuple[int, np.ndarray]]:
        """Each query's position, with a score for every gallery image. Higher is nearer."""
        queries = _checked(queries, "query", self.protocol.queries)
        gallery = _checked(gallery, "gallery", self.protocol.gallery).to(queries.device)
        if queries.shape[1] != gallery.shape[1]:
            raise DataError(
                f"Query embeddings have {queries.shape[1]} values and gallery ones {gallery.shape[1]}. Use one model."
            )
        if self.distance == "cosine":
            gallery = torch.nn.functional.normalize(gallery)
        offset = gallery.square().sum(1) / 2 if self.distance == "euclidean" else None
        block = max(min(_BLOCK_VALUES // max(len(gallery), 1), len(queries)), 1)
        scores = queries.new_empty(block, len(gallery))
        for start in range(0, len(queries), block):
            part = queries[start : start + block]
            out = torch.mm(part, gallery.T, out=scores[: len(part)])
            yield from enumerate((out if offset is None else out.sub_(offset)).cpu().numpy(), start)


def _checked(embeddings: Any, role: str, count: int) -> Tensor:
    values = torch.as_tensor(embeddings).detach().float()
    if values.ndim != 2 or len(values) != count:
        raise DataError(
            f"The {role} embeddings have the shape {list(values.shape)}. "
            f"Give [{count}, D], in the order of dm.paths({role!r})."
        )
    if not values.isfinite().all():
        raise DataError(f"The {role} embeddings hold NaN or infinity. Check the model's outputs.")
    return values


def _ranks(similarities: np.ndarray, matches: np.ndarray, removed: np.ndarray, depth: int | None) -> np.ndarray:
    """The matches' ranks from 1, ascending. Past `depth` they are only known to be past it. Ties keep gallery order."""
    similarities[removed] = -np.inf
    own = similarities[matches]
    floor = own.min()
    if depth is not None and 8 * depth < len(similarities):
        # The best `depth` of every eighth score bounds the best `depth` of all, at an eighth of the cost.
        floor = max(floor, np.partition(similarities[::8], -depth)[-depth])
    rivals = np.sort(similarities[similarities >= floor])
    below = rivals.searchsorted(own, "right")
    if (below - rivals.searchsorted(own) > 1).any():
        near = np.flatnonzero(similarities >= floor)
        order = near[np.argsort(-similarities[near], kind="stable")]
        ranks = np.flatnonzero(np.isin(order, matches)) + 1
        return np.concatenate([ranks, np.full(len(matches) - len(ranks), len(near) + 1)])
    return np.sort(len(rivals) - below + 1)
