"""Classes, and the other small things that the built-in tasks put in a batch."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from datamodules.augment.masking import Masking
from datamodules.augment.mixup import Mix
from datamodules.augment.recipe import Recipe
from datamodules.batch import NO_LABEL
from datamodules.errors import DataError, SettingError
from datamodules.fields.base import Field, Sample, Share
from datamodules.fields.numbers import Value
from datamodules.samples.table import Samples
from datamodules.seeds import derive


class Label(Field):
    """A class index, or a row of ones and zeros for a sample that may have several."""

    def for_table(self, table: Samples) -> Field:
        return self if table.values is None else Value(blends=isinstance(self, SoftLabel))

    def bound(self, recipe: Recipe) -> Self:
        other = super().bound(recipe)
        other._positions = {name: index for index, name in enumerate(recipe.classes)}
        other._padding = NO_LABEL if recipe.pad_label is None else recipe.pad_label
        return other

    _positions: dict[str, int]
    _padding: int

    def load(self, sample: Sample) -> Any:
        label = self.encode(sample.label)
        if isinstance(label, int) and sample.table.labels.ndim == 1:
            return label
        row = np.zeros(len(self._positions), np.float32)
        row[[each for each in np.ravel(label).tolist() if each >= 0]] = 1
        return row

    def label_unread(self, sample: Sample) -> Any:
        return np.asarray(self.load(sample)).tolist()

    def encode(self, label: Any) -> Any:
        """A label from the table, a stream or a hook as a class index, or a list of them."""
        label = label.tolist() if hasattr(label, "tolist") else label
        if isinstance(label, list):
            return [self.encode(each) for each in label]
        label = self._positions.get(label, label) if isinstance(label, str) else NO_LABEL if label is None else label
        if not isinstance(label, int) or (self._positions and label >= len(self._positions)):
            raise DataError(
                f"The label {label!r} is not one of the {len(self._positions)} classes. List them all in `classes`."
            )
        return int(label) if label >= 0 else NO_LABEL

    def pad(self, value: Any) -> Any:
        return self._padding if isinstance(value, int) else np.full_like(value, self._padding)

    def stack(self, values: list[Any]) -> Any:
        if all(isinstance(value, int) for value in values):
            return np.array(values, np.int64)
        every = np.arange(len(self._positions))
        return np.array([every == value if isinstance(value, int) else value for value in values], np.float32)

    def can_gather(self, table: Samples) -> bool:
        return table.labels.ndim == 1

    def gather(self, table: Samples, rows: np.ndarray, share: Share) -> Any:
        labels = table.labels[rows].astype(np.int64)
        labels[labels < 0] = NO_LABEL
        return self.join([[label] for label in labels.tolist()], share) if share.mixes else labels[share.keep]


class SoftLabel(Label):
    """Smoothed and mixed probabilities. Only a few numbers for each row travel from the worker."""

    def bound(self, recipe: Recipe) -> Self:
        if recipe.mixup is not None and not recipe.classes:
            raise SettingError(
                "`mixup` needs classes, but the training data has no labels. Pass `classes`, or mixup=None."
            )
        return super().bound(recipe)

    def mix(self, value: Any, other: Any, mix: Mix) -> Any:
        return value, other, mix.weight

    def stack(self, values: list[Any]) -> Any:
        if self.recipe.mixup is None:
            return super().stack(values)
        own, other, weights = zip(*values)
        labels, smoothing = super().stack([*own, *other]), self.recipe.mixup.label_smoothing
        if labels.ndim == 2:
            places, soft = None, labels * np.float32(1 - smoothing) + np.float32(smoothing / 2)
        else:  # a row has three values: at its own class, at its partner's, and everywhere else
            places, count = labels.clip(0).reshape(2, -1).T, len(self._positions)
            marked = np.pad(np.tile(places, (2, 1)), ((0, 0), (0, 1)), constant_values=-1) == labels[:, None]
            soft = np.where(marked, 1 - smoothing + smoothing / count, smoothing / count).astype(np.float32)
        soft[labels < 0] = 0
        own_rows, other_rows = torch.from_numpy(soft).chunk(2)
        return places, torch.lerp(other_rows, own_rows, torch.tensor(weights, dtype=torch.float32)[:, None]).numpy()

    def finish(self, joined: Any) -> Tensor:
        if self.recipe.mixup is None:
            return joined
        places, values = joined
        if places is None:
            return values
        rows = torch.empty((len(values), len(self._positions)), dtype=values.dtype, device=values.device)
        return rows.copy_(values[:, 2:]).scatter_(1, places, values[:, :2])


class Camera(Field):
    """For re-identification data. It is None for any other."""

    def load(self, sample: Sample) -> int | None:
        return int(sample.table.columns["camera"][sample.row]) if "camera" in sample.table.columns else None

    def pad(self, value: int | None) -> int | None:
        return None if value is None else -1

    def stack(self, values: list[Any]) -> np.ndarray | None:
        return None if values[0] is None else np.array(values)


class HiddenPatches(Field):
    def __init__(self, masking: Masking) -> None:
        self.masking = masking

    def load(self, sample: Sample) -> np.ndarray:
        return self.masking.draw(sample.image_size(), derive(sample.seed, "mask"))


class HiddenTubes(HiddenPatches):
    """One for each of a video's clips."""

    def render(self, samples: list[Sample]) -> list[list[Any]]:
        return [[self._tube(sample, clip) for clip in range(sample.rows)] for sample in samples]

    def _tube(self, sample: Sample, clip: int) -> np.ndarray:
        return self.masking.draw(sample.image_size(), derive(sample.seed, "mask", clip), sample.shape.frames)
