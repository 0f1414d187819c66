"""Datasets that are known by a name."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from datamodules.errors import SettingError

Provider = TypeVar("Provider", bound=Callable[..., Any])
providers: dict[str, Callable[..., Any]] = {}


def register_dataset(name: str) -> Callable[[Provider], Provider]:
    """Make `data=name` mean whatever the decorated function returns: any value that `data` accepts.

    The function is called on first use, by one process of a node at a time, so it may download.
    `data={name: {"size": 64}}` calls it with those arguments.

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


def is_registered(data: Any) -> bool:
    """Whether it is a dataset's name, or a mapping from one to its arguments."""
    if isinstance(data, Mapping):
        return len(data) == 1 and all(name in providers and isinstance(given, Mapping) for name, given in data.items())
    return isinstance(data, str) and data in providers


def provider_of(data: str | Mapping[str, Mapping[str, Any]]) -> Callable[[], Any]:
    ((name, arguments),) = ({data: {}} if isinstance(data, str) else data).items()
    signature = inspect.signature(providers[name])
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise SettingError(
            f"The dataset {name!r} takes {signature}: {error}. Give arguments as data={{{name!r}: {{name: value}}}}."
        ) from None
    return functools.partial(providers[name], **arguments)


def _origin(provider: Callable[..., Any]) -> str:
    return f"{provider.__module__}.{getattr(provider, '__qualname__', type(provider).__name__)}"
