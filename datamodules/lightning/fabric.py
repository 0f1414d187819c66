"""What Fabric and our loaders know of each other."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch

_launched: Callable[[], Any] = lambda: None  # noqa: E731


class SelfSharding(ABC):
    @abstractmethod
    def join(self, device: torch.device | None, broadcast: Callable[[Any], Any], shards: bool) -> None:
        """Give batches on this device, and agree on the seed. `shards` is Fabric's `use_distributed_sampler`."""


def launched_strategy() -> Any:
    """That of the Fabric which was last launched in this process, if it still exists."""
    return getattr(_launched(), "strategy", None)


def note_launch(fabric: Any) -> None:
    global _launched
    _launched = weakref.ref(fabric)
