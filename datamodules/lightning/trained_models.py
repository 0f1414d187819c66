"""Which data a model's weights came from, so that a DataModule can tell when it is not like that data."""

import operator
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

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
