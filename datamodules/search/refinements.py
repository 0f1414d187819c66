"""Refinements that turn embeddings into better ones."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from datamodules.errors import DataError, SettingError, warn
from datamodules.search.embeddings import as_embeddings, as_pair, device_of, parts, twins_by_value, unanswered, unit
from datamodules.search.exact import Exact
from datamodules.search.memory import WORKING_BYTES, check_fits
from datamodules.search.precision import product
from datamodules.settings import check_count, check_number, settings

_LEAST_VARIANCE = 1e-6
"""As a share of the largest. Below it, float32 sees only rounding."""


class Refinement:
    def __post_init__(self) -> None:
        """Checks the settings."""

    def memory(self, queries: int, gallery: int, dimensions: int) -> int:
        raise NotImplementedError

    def check(self, query: Tensor, gallery: Tensor) -> None:
        self.__post_init__()
        job = f"{self!r} for {len(query):,} queries in {len(gallery):,} images of {gallery.shape[1]:,} values"
        fix = "Use smaller settings, fewer images or shorter embeddings."
        check_fits(self.memory(len(query), *gallery.shape), device_of(query, gallery), job, fix)


class _Projection(NamedTuple):
    mean: Tensor
    axes: Tensor
    variances: Tensor


@settings
class Whitening(Refinement):
    """PCA whitening: centres the embeddings, keeps their main directions, and gives each of those the same weight.

    It scales embeddings to length 1 before and after. It learns from the gallery, unless you call `fit`.
    `query, gallery = whitening(query, gallery)` applies it alone.

    Args:
        dimensions: How many directions to keep. By default, all in which the embeddings vary.
        strength: 1 whitens fully, and 0 only centres and shortens the embeddings.
    """

    dimensions: int | None = None
    strength: float = 1.0

    _learned = None  # type: _Projection | None

    def __post_init__(self) -> None:
        check_count("dimensions", self.dimensions, optional=True)
        check_number("strength", self.strength, 0, 1)

    def memory(self, queries: int, gallery: int, dimensions: int) -> int:
        """The bytes that it needs besides its input, for that many embeddings of that length."""
        return 4 * (queries + gallery) * (self.dimensions or dimensions) + 48 * dimensions**2 + WORKING_BYTES

    def fit(self, embeddings: Any) -> Self:
        """Learn from these `[N, D]` embeddings, such as the training set's, and return this object."""
        rows, role = as_embeddings(embeddings, "whitening's"), "whitening's"
        width, device = rows.shape[1], rows.device
        check_fits(self.memory(0, 0, width), torch.device("cpu"), f"Whitening {width:,} values", "Pool them first.")
        answered = ~unanswered(rows)
        if (count := int(answered.sum())) < 2:
            raise DataError(f"Whitening cannot learn from {count} embeddings. Give it many more.")

        def units() -> Iterator[Tensor]:
            return (unit(rows[span], role, device)[answered[span]] for span in parts(rows))

        mean = torch.stack([part.sum(0) for part in units()]).sum(0) / count
        if count < width:  # then the rows are smaller than their covariance
            _, roots, axes = torch.linalg.svd(torch.cat([*units()]).sub_(mean).cpu().double(), full_matrices=False)
            variances = roots.square() / count
        else:
            scatter = torch.zeros(width, width, dtype=torch.float64)
            for part in units():
                centred = part.sub_(mean).T
                scatter += product(centred, centred).cpu()
            variances, axes = (each.flip(-1).movedim(0, -1) for each in torch.linalg.eigh(scatter / count))
        varied = variances > max(_LEAST_VARIANCE * float(variances[0]), 1e-12)
        if self.dimensions is None and self.strength and count < 2 * (directions := int(varied.sum())):
            job = f"Whitening all {directions:,} directions of {count:,} embeddings"
            fix = f"Keep fewer, as in Whitening(dimensions={max(count // 8, 1)}), or fit it on more images."
            if directions >= count - 1:
                raise SettingError(f"{job} would make them all equally far apart. {fix}")
            warn(f"{job} mostly magnifies noise. {fix}")
        self._learned = _Projection(mean.cpu(), axes[varied].float(), variances[varied].float())
        return self

    def __call__(self, query: Any, gallery: Any) -> tuple[Tensor, Tensor]:
        query, gallery = as_pair(query, gallery)
        self.check(query, gallery)
        fitted, device = self.fitted(gallery), device_of(query, gallery)
        whitened = fitted.project(gallery, "gallery", device)
        return whitened if query is gallery else fitted.project(query, "query", device), whitened

    def fitted(self, gallery: Tensor) -> Self:
        # The user's object must not remember one gallery for the next.
        return copy.copy(self).fit(gallery) if self._learned is None else self

    def project(self, rows: Tensor, role: str, device: torch.device) -> Tensor:
        assert self._learned is not None
        mean, axes, variances = self._learned
        if rows.shape[1] != len(mean):
            raise DataError(
                f"Whitening learned from embeddings of {len(mean)} values, but the {role} ones have {rows.shape[1]}. "
                "Use one model."
            )
        if len(axes) < (self.dimensions or 1):
            raise SettingError(
                f"Whitening(dimensions={self.dimensions}) learned from embeddings that vary in only {len(axes)} "
                "directions. Keep fewer, or fit it on more images."
            )
        axes = (axes * variances[:, None] ** (-self.strength / 2))[: self.dimensions].to(device)
        out, mean = axes.new_empty(len(rows), len(axes)), mean.to(device)
        for span in parts(rows):
            unit(product(unit(rows[span], role, device).sub_(mean), axes), role, device, out[span])
        return out


@settings
class _Blending(Refinement):
    neighbours: int = 10
    alpha: float = 3.0

    def __post_init__(self) -> None:
        check_count("neighbours", self.neighbours)
        check_number("alpha", self.alpha, 0, 100)

    def _blend(self, rows: Tensor, gallery: Tensor, twins: Tensor) -> Tensor:
        """Both have length 1. A row is not its own neighbour: `twins` are their positions in the gallery, or -1."""
        groups = (twins, torch.arange(len(gallery))) if (twins >= 0).any() else None
        scores, positions = Exact(rows, gallery, "cosine").nearest(min(self.neighbours, len(gallery)), groups)
        weights = scores.clamp_(min=0).pow_(self.alpha).mul_(positions >= 0)
        # An empty place has no weight, but must not point to a row of NaN.
        positions.masked_fill_(positions < 0, int(gallery[:, 0].isnan().byte().argmin()))
        blended = F.embedding_bag(positions, gallery, mode="sum", per_sample_weights=weights).add_(rows)
        return unit(blended, "blended", rows.device, blended)

    def _units(self, query: Any, gallery: Any) -> tuple[Tensor, Tensor]:
        query, gallery = as_pair(query, gallery)
        self.check(query, gallery)
        scaled = unit(gallery, "gallery", device_of(query, gallery))
        return scaled if query is gallery else unit(query, "query", scaled.device), scaled


@settings
class QueryExpansion(_Blending):
    """Adds to each query its nearest gallery images, and searches with the sum (Radenović et al., 2018).

    It scales embeddings to length 1 before and after. `query, gallery = expansion(query, gallery)` applies it alone.

    Args:
        neighbours: How many to add. It helps while most of them are matches.
        alpha: Each is weighted by its cosine similarity to this power. 0 gives the plain average.
    """

    def memory(self, queries: int, gallery: int, dimensions: int) -> int:
        """The bytes that it needs besides its input, for that many embeddings of that length."""
        return 4 * dimensions * (2 * queries + gallery) + 20 * queries * min(self.neighbours, gallery) + WORKING_BYTES

    def __call__(self, query: Any, gallery: Any, twins: Tensor | None = None) -> tuple[Tensor, Tensor]:
        query, gallery = self._units(query, gallery)
        return self._blend(query, gallery, twins_by_value(query, gallery) if twins is None else twins), gallery


@settings
class DatabaseAugmentation(_Blending):
    """Adds to each gallery image its nearest other gallery images (Gordo et al., 2017).

    It scales embeddings to length 1 before and after. It compares the whole gallery with itself, so for repeated
    searches apply it once, as `_, gallery = augmentation(query, gallery)`.

    Args:
        neighbours: How many to add. It helps while most of them are matches.
        alpha: Each is weighted by its cosine similarity to this power. 0 gives the plain average.
    """

    def memory(self, queries: int, gallery: int, dimensions: int) -> int:
        """The bytes that it needs besides its input, for that many embeddings of that length."""
        return 4 * dimensions * (queries + 2 * gallery) + 20 * gallery * min(self.neighbours, gallery) + WORKING_BYTES

    def __call__(self, query: Any, gallery: Any) -> tuple[Tensor, Tensor]:
        query, gallery = self._units(query, gallery)
        return query, self._blend(gallery, gallery, torch.arange(len(gallery)))
