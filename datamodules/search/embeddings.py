"""The user's embeddings, checked and converted a part at a time, so that they may be larger than memory."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from datamodules.errors import DataError

PART_VALUES = 2**23
_RERUN_NOISE = 0.05
"""How far a second run of a model, perhaps in half precision, may move embeddings, as a share of their spread."""


def as_embeddings(values: Any, role: str) -> Tensor:
    """It shares the memory of a tensor or an array, even of one that is mapped from a file."""
    if isinstance(values, np.ndarray) and min(values.strides, default=0) < 0:
        values = values.copy()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            rows = torch.as_tensor(values, dtype=torch.float64 if isinstance(values, list | tuple) else None).detach()
    except (TypeError, ValueError, RuntimeError):
        raise DataError(
            f"The {role} embeddings are a {type(values).__name__} that is no table of numbers. "
            "Give one [N, D] tensor or array, as torch.cat makes from batches."
        ) from None
    if rows.ndim != 2 or not rows.shape[1]:
        raise DataError(f"The {role} embeddings have the shape {list(rows.shape)}. Give [N, D], a row for each image.")
    return rows


def as_pair(query: Any, gallery: Any) -> tuple[Tensor, Tensor]:
    query, gallery = as_embeddings(query, "query"), as_embeddings(gallery, "gallery")
    check_widths(query, gallery, "gallery")
    if not len(gallery):
        raise DataError("The gallery embeddings have no rows. Give at least one.")
    return query, gallery


def check_widths(query: Tensor, others: Tensor, role: str) -> None:
    if query.shape[1] != others.shape[1]:
        raise DataError(
            f"Query embeddings have {query.shape[1]} values and {role} ones {others.shape[1]}. Use one model."
        )


def device_of(query: Tensor, gallery: Tensor) -> torch.device:
    return gallery.device if query.device.type == "cpu" else query.device


def twins_by_value(query: Tensor, gallery: Tensor) -> Tensor:
    """Each query's own position in the gallery, or -1. Without their files, only a whole set can be recognised."""
    same = query is gallery or (
        query.shape == gallery.shape and all(_alike(query[span], gallery[span]) for span in parts(query))
    )
    return torch.arange(len(query)) if same else torch.full((len(query),), -1)


def _alike(some: Tensor, others: Tensor) -> bool:
    some, others = some.to(others.device, torch.float32), others.float()
    both = ~(unanswered(some) | unanswered(others))
    some, others = some[both], others[both]
    return bool((some - others).norm() <= _RERUN_NOISE * (others - others.mean(0)).norm())


def unanswered(rows: Tensor) -> Tensor:
    """Which rows have NaN or infinity: those of unreadable files, and those on which the model failed."""
    found = rows.new_zeros(len(rows), dtype=torch.bool)
    for span in parts(rows) if rows.is_floating_point() else ():
        found[span] = ~(rows[span].amax(1).isfinite() & rows[span].amin(1).isfinite())
    return found


def spans(count: int, size: int, first: int = 0) -> Iterator[slice]:
    size = max(size, 1)
    return (slice(start, min(start + size, count)) for start in range(first, count, size))


def parts(rows: Tensor) -> Iterator[slice]:
    return spans(len(rows), PART_VALUES // rows.shape[1])


def lengths(rows: Tensor, role: str) -> Tensor:
    """NaN for a row that is no answer."""
    found = torch.linalg.vector_norm(rows, dim=1)
    if (odd := ~found.isfinite()).any() and not unanswered(rows[odd]).all():
        raise DataError(f"The {role} embeddings hold values too huge for float32. Check the model's outputs.")
    return found.masked_fill_(odd, torch.nan)


def unit(rows: Tensor, role: str, device: torch.device, out: Tensor | None = None) -> Tensor:
    """Float32 rows of length 1. A row of zeros stays as it is, and one that is no answer becomes all NaN."""
    out = torch.empty(rows.shape, dtype=torch.float32, device=device) if out is None else out
    for span in parts(rows):
        part = rows[span].to(device, torch.float32)
        torch.div(part, lengths(part, role).clamp_(min=1e-30)[:, None], out=out[span])
    return out
