"""Makes what a field of the user's own draws follow the sample or batch."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from datamodules.augment import generators
from datamodules.seeds import derive, kept_globals, seed_globals

_NOTHING = contextlib.nullcontext()
_kept = WeakIdKeyDictionary()
"""The generators that each field keeps."""


def is_users(field: Any) -> bool:
    return not type(field).__module__.startswith("datamodules.")


def seeded(field: Any, *key: int | str) -> contextlib.AbstractContextManager[None]:
    """Ours draw from nothing shared, so they do not pay for it."""
    return _seeded(field, derive(*key)) if is_users(field) else _NOTHING


@contextlib.contextmanager
def _seeded(field: Any, seed: int) -> Iterator[None]:
    if field not in _kept:
        _kept[field] = generators.generators_in(field)
    with kept_globals(), generators.seeded(_kept[field], seed):
        seed_globals(seed)
        yield
