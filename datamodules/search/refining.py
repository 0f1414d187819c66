"""Runs the user's `refine` list."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from datamodules.errors import DataError, SettingError, suggest
from datamodules.search.embeddings import as_pair, check_widths, device_of, twins_by_value
from datamodules.search.exact import Comparison, Exact
from datamodules.search.refinements import DatabaseAugmentation, QueryExpansion, Whitening
from datamodules.search.reranking import Reranked, Reranking

_NAMED: dict[str, tuple[Any, tuple[str, ...]]] = {
    "whitening": (Whitening, ("dimensions", "strength")),
    "query_expansion": (QueryExpansion, ("neighbours", "alpha")),
    "database_augmentation": (DatabaseAugmentation, ("neighbours", "alpha")),
    "reranking": (Reranking, ("k1", "k2", "original_weight")),
}


def as_steps(refine: Any) -> tuple[Any, ...]:
    """From one refinement or several: objects, the user's functions, or texts such as "whitening:128"."""
    given = refine if isinstance(refine, Sequence) and not isinstance(refine, str) else [refine] * (refine is not None)
    steps = tuple(_parsed(step) if isinstance(step, str) else step for step in given)
    for at, step in enumerate(steps, 1):
        if isinstance(step, type) or not (callable(step) or isinstance(step, Reranking)):
            raise SettingError(
                f"refine has {step!r}. Give objects such as search.Whitening(dimensions=128), or a function from "
                "(query, gallery) to (query, gallery)."
            )
        if isinstance(step, Reranking) and at < len(steps):
            raise SettingError(f"{step!r} gives distances, which nothing can refine further. Put it last in `refine`.")
    return steps


def _parsed(text: str) -> Any:
    name, *values = text.replace(" ", "").split(":")
    if name not in _NAMED:
        raise SettingError(f"refine has {text!r}.{suggest(name, _NAMED)} The names are {', '.join(_NAMED)}.")
    kind, options = _NAMED[name]
    try:
        numbers = [int(value) if value.isdecimal() else float(value) for value in values]
        given = dict(zip(options[: len(numbers)], numbers, strict=True))
    except ValueError:
        raise SettingError(f"refine has {text!r}. Give numbers, in the order {':'.join([name, *options])}.") from None
    return kind(**given)


def name_of(step: Any) -> str:
    return getattr(step, "__name__", None) or repr(step)


def compare(query: Any, gallery: Any, distance: str, refine: Any = (), twins: Tensor | None = None) -> Comparison:
    """`twins` gives each query's own position in the gallery, or -1. Left out, the embeddings have to show that."""
    query, gallery = as_pair(query, gallery)
    if not (steps := as_steps(refine)):
        return Exact(query, gallery, distance)
    twins = twins_by_value(query, gallery) if twins is None else twins
    # Re-ranking takes each image as one point, so what a step does to it in one role must reach the other too.
    joins = isinstance(steps[-1], Reranking)
    if joins:
        query, gallery = _joined(query, gallery, twins, 0.5)
    for step in steps:
        if isinstance(step, Reranking):
            return Reranked(step, query, gallery, distance, twins)
        pair = step(query, gallery, twins) if isinstance(step, QueryExpansion) else step(query, gallery)
        if not isinstance(pair, tuple | list) or tuple(map(len, pair)) != (len(query), len(gallery)):
            raise DataError(f"{name_of(step)} in `refine` must return (query, gallery), with the rows that it got.")
        query, gallery = as_pair(*pair)
        if joins:
            share = 1 if isinstance(step, QueryExpansion) else 0 if isinstance(step, DatabaseAugmentation) else 0.5
            query, gallery = _joined(query, gallery, twins, share)
    return Exact(query, gallery, distance)


def _joined(query: Tensor, gallery: Tensor, twins: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """Copies in which an image that is on both sides has one embedding, with this share from the query's."""
    if query is gallery or not (both := twins >= 0).any():
        return query, gallery
    device, kind = device_of(query, gallery), torch.float64 if gallery.dtype == torch.float64 else torch.float32
    query, gallery = (each.to(device, kind, copy=True) for each in (query, gallery))
    query[both] = gallery[twins[both]] = gallery[twins[both]].lerp_(query[both], share)
    return query, gallery


def compare_with_more(
    query: Any, gallery: Any, distance: str, refine: Any = ()
) -> tuple[Exact, Callable[[Tensor], Tensor]]:
    """Also gives the way to refine distractors, which come a part at a time."""
    query, gallery = as_pair(query, gallery)
    original, fitted = query, []
    for step in as_steps(refine):
        if not isinstance(step, Whitening):
            raise SettingError(
                f"{name_of(step)} needs the whole gallery at once, and distractors come a part at a time. "
                "Use only Whitening, or make the distractors part of the gallery."
            )
        fitted.append(step.fitted(gallery))
        query, gallery = fitted[-1](query, gallery)
    comparison = Exact(query, gallery, distance)

    def refined(rows: Tensor) -> Tensor:
        check_widths(original, rows, "distractor")
        for step in fitted:
            rows = step.project(rows, "distractor", comparison.device)
        return rows

    return comparison, refined
