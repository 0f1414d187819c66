"""Recall between images and their captions, in both directions."""

import warnings

import numpy as np
import torch
from torch import Tensor

from datamodules.errors import DataWarning, warn
from datamodules.metrics.protocols import Protocol
from datamodules.metrics.ranking import Scoring
from datamodules.search.embeddings import unanswered

RANKS = (1, 5, 10)


class _SameImage(Protocol):
    """Each side says which image each of its rows is, or is about."""

    name = "class"

    def __init__(self, queries: np.ndarray, gallery: np.ndarray) -> None:
        self.queries, self.gallery, self._order = len(queries), len(gallery), np.argsort(gallery, kind="stable")
        self._firsts, self._ends = (gallery[self._order].searchsorted(queries, side) for side in ("left", "right"))

    def judge(self, query: int) -> tuple[np.ndarray, np.ndarray]:
        return self._order[self._firsts[query] : self._ends[query]], np.zeros(0, int)


def pair_scores(images: Tensor, texts: Tensor, owners: np.ndarray, shown: np.ndarray) -> dict[str, float]:
    """`owners` has each text's row of `images`. Rows that have one number in `shown` are one image."""
    firsts = np.sort(np.unique(shown, return_index=True)[1])
    sides = {"image": (images[torch.from_numpy(firsts)], shown[firsts]), "text": (texts, shown[owners])}
    scores: dict[str, float] = {}
    for source, target in (("image", "text"), ("text", "image")):
        (query, asked), (gallery, held) = sides[source], sides[target]
        with warnings.catch_warnings(action="ignore", category=DataWarning):  # it would speak of queries
            found = Scoring(_SameImage(asked, held), "mean", RANKS, "cosine", ("recall",)).score(query, gallery)
        matched = 1 - found["unmatched_queries"] / len(query)  # an image without a caption is a miss
        scores |= {f"{source}_to_{target}/recall@{k}": found[f"recall@{k}"] * matched for k in RANKS}
    counts = {f"unanswered_{name}s": float(unanswered(rows).sum()) for name, (rows, _) in sides.items()}
    if not any(counts.values()):
        return scores
    warn(
        "{:,.0f} images and {:,.0f} captions have no embedding, as the file is bad or the model gave NaN. They count "
        "as matches that were not found.".format(*counts.values())
    )
    return scores | counts
