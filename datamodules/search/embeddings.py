"""The user's embeddings, checked and converted a part at a time, so that they may be larger than memory."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from datamodules.errors import DataError

PART_VALUES = 2**23


def as_embeddings(values: Any, role: str) -> Tensor:
    """It shares the memory of a tensor or an array, even of one that is mapped from a file."""
    if isinstance(values, np.ndarray) and min(values.strides, default=0) < 0:
        values = values.copy()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            rows = torch.as_tensor(values).detach()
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


def are_one_set(query: Tensor, gallery: Tensor) -> bool:
    """Whether the queries are the gallery itself."""
    return query is gallery or (query.shape == gallery.shape and torch.equal(query.to(gallery), gallery))


def spans(count: int, size: int, first: int = 0) -> Iterator[slice]:
    size = max(size, 1)
    return (slice(start, min(start + size, count)) for start in range(first, count, size))


def parts(rows: Tensor) -> Iterator[slice]:
    return spans(len(rows), PART_VALUES // rows.shape[1])


def lengths(rows: Tensor, role: str) -> Tensor:
    found = torch.linalg.vector_norm(rows, dim=1)
    if not found.isfinite().all():
        raise DataError(f"The {role} embeddings hold NaN, infinity or huge values. Check the model's outputs.")
    return found


def unit(rows: Tensor, role: str, device: torch.device, out: Tensor | None = None) -> Tensor:
    """Float32 rows of length 1. A row of zeros stays as it is."""
    out = torch.empty(rows.shape, dtype=torch.float32, device=device) if out is None else out
    for span in parts(rows):
        part = rows[span].to(device, torch.float32)
        torch.div(part, lengths(part, role).clamp_(min=1e-30)[:, None], out=out[span])
    return out


def product(left: Tensor, right: Tensor, buffer: Tensor | None = None) -> Tensor:
    """Each row of `left` times each of `right`. Giving `out` keeps it in float32 under autocast."""
    size = len(left) * len(right)
    out = left.new_empty(size) if buffer is None else buffer[:size]
    return torch.mm(left, right.T, out=out.view(len(left), len(right)))
