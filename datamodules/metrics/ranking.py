"""From embeddings to mAP and the other retrieval scores, a block of queries at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from datamodules.errors import DataError, warn
from datamodules.metrics.protocols import PROTOCOLS, REVISITED, Among, Protocol, camera_remark, choose_protocol
from datamodules.samples.table import Samples
from datamodules.search.embeddings import as_embeddings, parts, unanswered
from datamodules.search.exact import Comparison, Exact
from datamodules.search.refining import compare, compare_with_more

MEASURES = ("mAP", "recall", "MAP@R", "mINP", "mP")
AVERAGES = ("mean", "trapezoid")


def usual_average(protocol: str) -> str:
    return "mean" if protocol == "class" else "trapezoid"


def usual_measures(protocol: str) -> tuple[str, ...]:
    further = ("mINP",) if protocol == "reid" else ("mP",) if protocol in (*REVISITED, "oxford") else ()
    return ("mAP", "recall", "MAP@R", *further)


def describe(protocol: str | None, average: str | None, distance: str, query: Samples, gallery: Samples) -> str:
    name = choose_protocol(protocol, query, gallery)
    average = average or usual_average(name)
    other = next(each for each in AVERAGES if each != average)
    beside = f" ({other} in mAP_{other})" if name == "reid" else ""
    parts = [f"protocol={name} ({PROTOCOLS[name]})", f"average_precision={average}{beside}", f"distance={distance}"]
    return ", ".join(filter(None, [*parts, camera_remark(name, query, gallery)]))


class Distractors(NamedTuple):
    """Embeddings of further gallery images that match nothing.

    Attributes:
        expected: How many there are, where `parts` lacks those that could not be read.
        total: Sums a count over the ranks, where each has only a share of the `parts`.
    """

    parts: Iterable[Any]
    expected: int = 0
    total: Callable[[Tensor], Tensor] = lambda counts: counts


class _Hits(NamedTuple):
    """One query's matches, best first. Ranks count from 1, among the images that have an answer.

    Attributes:
        missed: The further matches, which have no answer, or whose query has none.
    """

    query: int
    ranks: np.ndarray
    nearness: np.ndarray
    missed: int

    def with_missed(self) -> np.ndarray:
        return np.append(self.ranks, np.full(self.missed, np.inf))


@dataclass(frozen=True)
class Scoring:
    protocol: Protocol
    average: str
    recall_at: tuple[int, ...]
    distance: str
    measures: tuple[str, ...]
    refine: tuple[Any, ...] = ()

    def among(self, queries: np.ndarray, gallery: np.ndarray) -> "Scoring":
        return replace(self, protocol=Among(self.protocol, queries, gallery), refine=())

    def compare(self, query: Any, gallery: Any) -> Comparison:
        twins = None if self.protocol.twins is None else torch.from_numpy(self.protocol.twins)
        return compare(*self._checked(query, gallery), self.distance, self.refine, twins)

    def _checked(self, query: Any, gallery: Any) -> tuple[Tensor, Tensor]:
        if gallery is None and not self.protocol.is_one_set:
            raise DataError("The gallery has other images than the queries. Give its embeddings too.")
        gallery = query if gallery is None else gallery
        return checked(query, "query", self.protocol.queries), checked(gallery, "gallery", self.protocol.gallery)

    def score(self, query: Any, gallery: Any, distractors: Distractors | None = None) -> dict[str, float]:
        if not self.protocol.gallery:  # a sanity check may have seen only queries
            return self._means({suffix: [] for suffix in self._protocols()}) | {
                "unmatched_queries": float(self.protocol.queries)
            }
        if distractors is None:
            comparison = self.compare(query, gallery)
        else:
            comparison, refined = compare_with_more(*self._checked(query, gallery), self.distance, self.refine)
        gaps = [each.cpu().numpy() for each in comparison.unanswered()]
        hits, lost = self._hits(comparison, *gaps), 0
        if distractors is not None:
            assert isinstance(comparison, Exact)
            lost = _push_down(list(hits.values()), comparison, refined, distractors)
        scores = self._means({suffix: [each.with_missed() for each in found] for suffix, found in hits.items()})
        scores["unmatched_queries"] = float(self.protocol.queries - len(hits[""]))
        counts = {"unanswered_queries": int(gaps[0].sum()), "unanswered_gallery": int(gaps[1].sum()) + lost}
        if not any(counts.values()):
            return scores
        warn(
            "{:,} queries and {:,} gallery images or distractors have no embedding, as the file is unreadable or the "
            "model gave NaN. They count as matches that were not found.".format(*counts.values())
        )
        return scores | {name: float(count) for name, count in counts.items()}

    def _means(self, ranks: dict[str, list[np.ndarray]]) -> dict[str, float]:
        """From each query's ranks, by the suffix of their protocol."""
        return {
            name + suffix: float(np.mean(list(map(measure, ranks[suffix])) or np.nan))
            for name, measure, suffixes in self._formulas(list(ranks))
            for suffix in suffixes
        }

    def _formulas(self, variants: list[str]) -> Iterator[tuple[str, Any, list[str]]]:
        """Each score's name, its value for one query's ranks, and the protocols that it is given for."""
        if "mAP" in self.measures:
            yield "mAP", _AVERAGE_PRECISIONS[self.average], variants
            for other in AVERAGES if self.protocol.name == "reid" else ():  # papers publish both
                if other != self.average:
                    yield f"mAP_{other}", _AVERAGE_PRECISIONS[other], [""]
        for k in self.recall_at if "recall" in self.measures else ():
            yield f"recall@{k}", lambda ranks, k=k: ranks[0] <= k, [""]
        if "MAP@R" in self.measures:
            yield "MAP@R", lambda ranks: _precisions(ranks)[ranks <= len(ranks)].sum() / len(ranks), [""]
        if "mINP" in self.measures:
            yield "mINP", lambda ranks: len(ranks) / ranks[-1], [""]
        for k in self.recall_at if "mP" in self.measures else ():  # the list ends at the last match
            yield f"mP@{k}", lambda ranks, k=k: (ranks <= k).sum() / min(k, ranks[-1]), variants

    def _protocols(self) -> dict[str, Protocol]:
        """By the suffix of each protocol's scores."""
        variants = self.protocol.variants() if {"mAP", "mP"} & set(self.measures) else {}
        return {"": self.protocol} | {f"_{name}": variant for name, variant in variants.items()}

    def _hits(self, comparison: Comparison, query_gaps: np.ndarray, gaps: np.ndarray) -> dict[str, list[_Hits]]:
        """The gaps mark the queries and the gallery images that have no answer."""
        protocols = self._protocols()
        hits: dict[str, list[_Hits]] = {suffix: [] for suffix in protocols}
        to_the_end = {"mAP", "mINP"} & set(self.measures)
        for query, row in rows_of(comparison):
            for suffix, protocol in protocols.items():
                matches, removed = protocol.judge(query)
                if len(matches):
                    depth = None if to_the_end else max([len(matches), *self.recall_at])
                    found = matches[~(gaps[matches] | query_gaps[query])]
                    ranks = _ranks(row.copy() if len(protocols) > 1 else row, found, removed, depth)
                    hits[suffix].append(_Hits(query, ranks, np.sort(row[found])[::-1], len(matches) - len(found)))
        if not hits[""] and not isinstance(self.protocol, Among):
            more = ", from another camera, unless you set protocol='class'" if self.protocol.name == "reid" else ""
            raise DataError(
                f"No query has a match under protocol={self.protocol.name!r}. "
                f"Each needs another image of its class{more}."
            )
        return hits


def rows_of(comparison: Comparison, chosen: Sequence[int] | None = None) -> Iterator[tuple[int, np.ndarray]]:
    """Each query's position, with its nearness to every gallery image."""
    for rows, _, tile in comparison.tiles(whole_rows=True, chosen=None if chosen is None else torch.tensor(chosen)):
        yield from zip(range(rows.start, rows.stop) if chosen is None else chosen[rows], tile.cpu().numpy())


def checked(embeddings: Any, split: str, count: int) -> Tensor:
    rows = as_embeddings(embeddings, split)
    if len(rows) != count:
        raise DataError(
            f"The {split} embeddings have the shape {list(rows.shape)}. "
            f"Give [{count}, D], in the order of dm.paths({split!r})."
        )
    return rows


def _precisions(ranks: np.ndarray) -> np.ndarray:
    return np.arange(1, len(ranks) + 1) / ranks


def _trapezoid(ranks: np.ndarray) -> float:
    just_before = np.where(ranks == 1, 1, np.arange(len(ranks)) / np.maximum(ranks - 1, 1))
    return (_precisions(ranks) + just_before).mean() / 2


_AVERAGE_PRECISIONS = {"mean": lambda ranks: _precisions(ranks).mean(), "trapezoid": _trapezoid}


def _push_down(
    protocols: list[list[_Hits]], comparison: Exact, refined: Callable[[Tensor], Tensor], distractors: Distractors
) -> int:
    """Add to each match's rank the distractors that are nearer, and give the number that have no answer.

    Only counts are kept, however many there are.
    """
    most = max((len(each.ranks) for hits in protocols for each in hits), default=0)
    levels = np.full((len(protocols), comparison.queries, most), np.inf, np.float32)
    for table, hits in zip(levels, protocols):
        for each in hits:
            table[each.query, : len(each.ranks)] = each.nearness[::-1]
    steps = torch.from_numpy(levels).to(comparison.device)
    counts = steps.new_zeros((*steps.shape[:2], most + 1), dtype=torch.int64)  # by how many matches they outdo
    seen = answered = 0
    for given in distractors.parts:
        embeddings = as_embeddings(given, "distractor")
        seen, answered = seen + len(embeddings), answered + int((~unanswered(embeddings)).sum())
        for span in parts(embeddings):
            for rows, _, tile in comparison.against(refined(embeddings[span])):
                for own, count in zip(steps[:, rows], counts[:, rows]):
                    count.scatter_add_(1, torch.searchsorted(own, tile), count.new_ones(()).expand(tile.shape))
    nearer = distractors.total(counts).flip(2).cumsum(2).cpu().numpy()
    for sums, hits in zip(nearer, protocols):
        for query, ranks, *_ in hits:
            ranks += sums[query, most - len(ranks) : most]
    seen, answered = distractors.total(torch.tensor([seen, answered])).tolist()
    return max(seen, distractors.expected) - answered


def _ranks(similarities: np.ndarray, matches: np.ndarray, removed: np.ndarray, depth: int | None) -> np.ndarray:
    """The matches' ranks from 1, ascending. Past `depth` they are only known to be past it. Ties keep gallery order."""
    if not len(matches):
        return matches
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
