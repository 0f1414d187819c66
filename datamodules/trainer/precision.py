"""Keeps a batch's labels, values, times and extras exact where Lightning or FSDP casts it to half precision."""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from datamodules.batch import Batch
from datamodules.trainer.namespaces import NAMESPACES


def _sparing(cast: Callable[..., Any]) -> Callable[..., Any]:
    """`cast` takes the data second, and gives a copy of each Batch in it."""

    @functools.wraps(cast)
    def spared(how: Any, data: Any) -> Any:
        result = cast(how, data)
        for before, after in zip(
            *([each for each in tree_leaves(x) if isinstance(each, Batch)] for x in (data, result))
        ):
            # Class probabilities lose nothing that matters, and some losses want them in the outputs' type.
            for name in vars(before).keys() - {"inputs", "unread", "originals", *["targets"] * before.soft}:
                setattr(after, name, tree_map(_wider, getattr(before, name), getattr(after, name)))
        return result

    return spared


def _wider(before: Any, after: Any) -> Any:
    return before if isinstance(before, Tensor) and after.element_size() < before.element_size() else after


for _packages in NAMESPACES:
    for _plugins in (_package.plugins.precision for _package in _packages):
        for _kind in (getattr(_plugins, _name) for _name in _plugins.__all__):
            if "convert_input" in vars(_kind) and _kind is not _plugins.Precision:
                _kind.convert_input = _sparing(_kind.convert_input)
if torch.distributed.is_available():
    import torch.distributed.utils as _utils

    _utils._apply_to_tensors = _sparing(_utils._apply_to_tensors)  # with which FSDP casts a step's arguments
