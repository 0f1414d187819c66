"""Sampling with replacement, for long-tailed data."""

from collections.abc import Mapping, Sequence

import numpy as np

from datamodules.errors import DataError, SettingError, some
from datamodules.samplers.base import Sampler
from datamodules.samplers.plan import Job
from datamodules.samplers.streams import Stream
from datamodules.samples.table import Samples
from datamodules.seeds import derive
from datamodules.settings import check_number, settings


@settings
class WeightedSampler(Sampler):
    """Draws as many samples as there are, with replacement. By default every class is equally likely.

    A sample with several labels weighs the sum of their shares under `power`, or the mean of their `class_weights`.

    Args:
        power: A sample's weight is its class's size to the power of minus this: 1 balances the classes, 0.5 is
            square-root sampling. Used only when neither kind of weight is given.
        class_weights: The weight of each sample of a class, in class order or by name (others weigh 1).
        sample_weights: The name of a column of weights, or one weight for each of `dm.paths("train")`. Multiplies
            `class_weights`.
    """

    power: float = 1.0
    class_weights: Sequence[float] | Mapping[str, float] | None = None
    sample_weights: str | Sequence[float] | None = None

    def __post_init__(self) -> None:
        check_number("power", self.power)

    def make_stream(self, job: Job) -> Stream:
        edges = self._weights(job)
        edges.cumsum(out=edges)
        if not 0 < edges[-1] < np.inf:
            raise SettingError(f"The sampling weights sum to {edges[-1]}. Make at least one of them positive.")
        # Each search starts within one of these cells. Searching all the edges would wait on memory at every step.
        cells = 2 ** (len(edges) // 8).bit_length()
        guide = edges.searchsorted(np.arange(cells + 1) / cells * edges[-1], "right").astype(np.int32)

        def take(start: int, stop: int) -> np.ndarray:
            # Draws are independent, so the generator jumps straight to them.
            draws = np.random.Generator(np.random.PCG64(derive(job.seed, "order")).advance(start)).random(stop - start)
            cell, targets = (draws * cells).astype(int), draws * edges[-1]
            found = guide[cell].astype(int)
            for bit in reversed(range(int((guide[cell + 1] - found).max(initial=0)).bit_length())):
                found += (edges.take(found + (2**bit - 1), mode="clip") <= targets) * 2**bit
            return job.rows.take(found, mode="clip")

        return Stream(take, len(edges), job.rows)

    def _weights(self, job: Job) -> np.ndarray:
        # Unlabelled samples form the class 0. After a row's first label, 0 only fills the row.
        labels = (job.labels if job.table is None else job.table.labels)[job.rows].reshape(len(job.rows), -1)
        labels += 1
        counted = labels > 0
        counted[:, 0] = True
        if self.class_weights is None and self.sample_weights is None:
            if job.table is not None and job.table.values is not None:
                raise SettingError("WeightedSampler has no classes to balance. Name a column as its `sample_weights`.")
            return (np.maximum(np.bincount(labels[counted]), 1.0) ** -self.power)[labels].sum(1, where=counted)
        weights = np.ones(len(labels))
        by_class = self.class_weights
        if isinstance(by_class, Mapping):
            named = {str(name): weight for name, weight in by_class.items()}
            if unknown := sorted(named.keys() - set(job.classes)):
                raise SettingError(f"class_weights names {some(unknown)}. The classes are {some(job.classes)}.")
            by_class = [named.get(name, 1.0) for name in job.classes]
        if by_class is not None:
            weights *= np.append(1, _checked("class_weights", by_class, len(job.classes)))[labels].mean(
                1, where=counted
            )
        if isinstance(self.sample_weights, str):
            weights *= _column(job.table, self.sample_weights)[job.rows]
        elif self.sample_weights is not None:
            weights *= _checked("sample_weights", self.sample_weights, len(job.labels))[job.rows]
        return weights


def _column(table: Samples | None, name: str) -> np.ndarray:
    if table is None or name not in table.cells:
        raise SettingError(
            f"sample_weights={name!r} is not a column of the training data. Correct it, or give numbers."
        )
    cells = table.cells[name].to_numpy()
    usable = cells >= 0 if cells.dtype.kind in "biuf" else np.zeros(len(cells), bool)
    if not usable.all():
        row = int(usable.argmin())
        raise DataError(
            f"sample_weights={name!r} must be numbers, 0 or more, in every row. {table.path(row)} has {cells[row]!s}."
        )
    return cells


def _checked(name: str, values: Sequence[float], count: int) -> np.ndarray:
    weights = np.asarray(values, float)
    if weights.shape != (count,) or not (weights >= 0).all():
        raise SettingError(f"{name} has {weights.size} values. Give {count}, none of them negative or NaN.")
    return weights
