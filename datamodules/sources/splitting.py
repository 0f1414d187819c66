"""Holding out a validation split. The choice depends on the data alone, never on `seed`."""

import numpy as np

from datamodules.errors import SettingError, some, warn
from datamodules.seeds import generator
from datamodules.sources.samples import Samples


def within_classes(samples: Samples, share: float, groups: np.ndarray | None = None) -> np.ndarray:
    """Mark about `share` of each class. Samples with the same group number stay together."""
    labels = samples.first_labels + 1  # unlabelled samples form a class of their own
    if groups is None:
        groups = np.arange(len(samples))
    _, first, group_of = np.unique(groups, return_index=True, return_inverse=True)
    order = generator("split").permutation(len(first))
    order = order[np.argsort(labels[first][order], kind="stable")]
    counts = np.bincount(labels[first])
    held_counts = np.minimum(np.maximum(np.floor(counts * share + 0.5), 1), counts - 1)
    rank = np.arange(len(order)) - np.repeat(np.cumsum(counts) - counts, counts)
    held = np.zeros(len(order), bool)
    held[order] = rank < np.repeat(held_counts, counts)
    unit = "sample" if len(first) == len(samples) else "group of related samples"
    if not held.any():
        raise SettingError(f"val_split={share} can hold nothing out: every class has a single {unit}. Set val_split=0.")
    if alone := [samples.names[label - 1] for label in np.flatnonzero(counts == 1) if label]:
        warn(f"Not validating {some(alone)}: a class with a single {unit} stays in training.")
    return held[group_of]


def whole_classes(samples: Samples, share: float) -> np.ndarray:
    """Mark every sample of about `share` of the classes, and of at least two."""
    classes = samples.used_labels()
    if len(classes) < 4:
        raise SettingError(
            f"val_split={share} holds out whole classes, which needs two for validation and two for training, "
            f"but the data has {len(classes)}. Set val_split_by='sample' to split within classes."
        )
    count = min(max(round(len(classes) * share), 2), len(classes) - 2)
    by_name = np.array(sorted(classes, key=samples.names.__getitem__))
    return np.isin(samples.first_labels, generator("split").permutation(by_name)[:count])
