"""Which data a model's weights came from, so that a DataModule can tell when it is not like that data."""

import functools
import importlib
import operator
from collections.abc import Callable
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from datamodules.trainer.checkpoints import data_state
from datamodules.trainer.namespaces import NAMESPACES

_known = WeakIdKeyDictionary()
_writes = operator.attrgetter("_version")
"""PyTorch's count for a tensor."""


def _edition(model: Any) -> list[int]:
    """It changes with every write to the weights."""
    return [_writes(each) for each in model.parameters() if not each.is_inference()]


def note_training(model: Any, state: dict[str, Any] | None) -> None:
    if state is not None:
        _known[model] = _edition(model), state


def trained_with(model: Any) -> dict[str, Any] | None:
    """The state of the DataModule that it was fitted with, here or in its checkpoint, unless it has changed since."""
    edition, state = _known.get(model, (None, None))
    return state if state is not None and edition == _edition(model) else None


def _noting(load: Callable[..., Any], module: type) -> Callable[..., Any]:
    """`Model.load_from_checkpoint` calls no hook but the model's own."""

    @functools.wraps(load)
    def noting(kind: type, checkpoint: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(loaded := load(kind, checkpoint, *args, **kwargs), module):
            note_training(loaded, data_state(checkpoint))
        return loaded

    return noting


for _namespace, _ in NAMESPACES:
    _saving: Any = importlib.import_module(f"{_namespace.__name__}.core.saving")
    _saving._load_state = _noting(_saving._load_state, _namespace.LightningModule)
