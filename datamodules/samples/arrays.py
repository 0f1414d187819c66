"""Datasets whose images lie in one uint8 array, so that a batch can be taken from it at once."""

from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from datamodules.samples.datasets import Arrays, Items, from_torchvision, reads_like
from datamodules.samples.table import Samples


def images_of(table: Samples) -> tuple[np.ndarray, np.ndarray] | None:
    """The images as `[N, H, W, 1 to 4]`, without a copy, and each row's place among them."""
    store = table.stores[0]
    if len(table.stores) > 1 or not isinstance(store, Items) or table.stream is not None:
        return None
    dataset = store.dataset
    subsets: list[Any] = []
    while reads_like(dataset, Subset):
        dataset, subsets = dataset.dataset, [*subsets, dataset.indices]
    if (images := _channels_last(_array_in(dataset))) is None:
        return None
    store.check_all()
    places = table.keys.cast(pa.large_string()).cast(pa.int64()).to_numpy()
    for indices in subsets:
        places = np.asarray(indices)[places]
    return images, places


def _array_in(dataset: Any) -> Any:
    if reads_like(dataset, Arrays):
        return dataset.inputs
    if reads_like(dataset, TensorDataset):
        return dataset.tensors[0]
    return dataset.data if from_torchvision(dataset, "CIFAR10", "MNIST", "SVHN") else None


def _channels_last(array: Any) -> np.ndarray | None:
    """By the rule for a single image in `decoding.images.as_pixels`."""
    if not isinstance(array, np.ndarray | Tensor) or not str(array.dtype).endswith("uint8") or array.ndim not in (3, 4):
        return None
    if isinstance(array, Tensor) and not array.is_cpu:
        return None
    images = np.asarray(array)
    if images.ndim == 3:
        return images[..., None]
    if images.shape[1] in (1, 3, 4) and (isinstance(array, Tensor) or images.shape[3] > 4):
        images = images.transpose(0, 2, 3, 1)
    return images if images.shape[3] <= 4 else None
