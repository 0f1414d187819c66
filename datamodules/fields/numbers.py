"""Numbers to regress, and a table's further columns."""

from typing import Any, Self

import numpy as np

from datamodules.augment.mixup import Mix
from datamodules.errors import DataError
from datamodules.fields.base import Field, Sample
from datamodules.samples.datasets import Items
from datamodules.samples.table import Samples
from datamodules.storage.names import words


def _blend(value: Any, other: Any, mix: Mix) -> Any:
    """An unmixed row must not catch its neighbour's NaN."""
    return value if mix.weight == 1 else np.asarray(mix.weight * value + (1 - mix.weight) * other, np.float32)


class Value(Field):
    """Float32, with NaN where a value is missing or the row is padding."""

    def __init__(self, *, blends: bool) -> None:
        self._blends = blends

    def load(self, sample: Sample) -> np.ndarray:
        assert sample.table.values is not None
        try:
            return np.asarray(sample.table.values[:0].sum(0) if sample.row < 0 else sample.label, np.float32)
        except (TypeError, ValueError):
            raise DataError(f"{sample.path} has the label {sample.label!r}, but the target is a number.") from None

    def label_unread(self, sample: Sample) -> Any:
        return self.load(sample).tolist()

    def mix(self, value: np.ndarray, other: np.ndarray, mix: Mix) -> np.ndarray:
        return _blend(value, other, mix) if self._blends else value

    def pad(self, value: np.ndarray) -> np.ndarray:
        return np.full_like(value, np.nan if self.recipe.pad_label is None else self.recipe.pad_label)


class Extra(Field):
    """Fractional numbers are float32 and blend under Mixup, as weights always do. Ids and text stay the row's own."""

    column: str

    def for_table(self, table: Samples) -> Self | None:
        return self if self.column in table.cells or isinstance(table.stores[0], Items) else None

    def load(self, sample: Sample) -> Any:
        if (value := sample.cell(self.column)) is None:
            cells = sample.table.cells.get(self.column)
            if cells is None and sample.row >= 0:
                raise DataError(f"extras names {self.column!r}, but {sample.path} has no such part. Remove the name.")
            if cells is not None and cells.type == "int64":  # ids, which float32 would round
                return np.asarray(-100)
            return None if cells is not None and "string" in str(cells.type) else np.float32("nan")
        if not isinstance(value, int | float | list | np.generic) and not hasattr(value, "__array__"):
            return value
        try:
            array = np.asarray(value)
        except ValueError:  # ragged
            return value
        if array.dtype.kind == "f" or (array.dtype.kind in "iu" and {"weight", "weights"} & set(words(self.column))):
            return array.astype(np.float32)
        return array if array.dtype.kind in "biu" else value

    def mix(self, value: Any, other: Any, mix: Mix) -> Any:
        fractional = getattr(value, "dtype", None) == getattr(other, "dtype", None) == np.float32
        return _blend(value, other, mix) if fractional and value.shape == other.shape else value

    def pad(self, value: Any) -> Any:
        return np.zeros_like(value) if isinstance(value, np.ndarray | np.generic) else None
