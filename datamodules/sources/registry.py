"""Datasets that are known by a name."""

from collections.abc import Callable
from typing import Any, TypeVar

from datamodules.errors import SettingError

Provider = TypeVar("Provider", bound=Callable[[], Any])
providers: dict[str, Callable[[], Any]] = {}


def register_dataset(name: str) -> Callable[[Provider], Provider]:
    """Make `data=name` mean whatever the decorated function returns: any value that `data` accepts.

    The function is called on first use, by one process of a node at a time, so it may download.

    Example:
        @register_dataset("pets")
        def pets():
            return {"train": "pets/train", "val": "pets/val.csv"}
    """
    if not isinstance(name, str):
        raise SettingError('register_dataset needs a name: write @register_dataset("my_data").')

    def register(provider: Provider) -> Provider:
        # The same function may come again, as it does when a notebook cell is rerun.
        if name in providers and _origin(providers[name]) != _origin(provider):
            raise SettingError(f"The dataset name {name!r} is taken by {_origin(providers[name])}. Choose another.")
        providers[name] = provider
        return provider

    return register


def _origin(provider: Callable[[], Any]) -> str:
    return f"{provider.__module__}.{getattr(provider, '__qualname__', type(provider).__name__)}"
