"""Carries what a script has changed in the user's own modules to a worker that imports them afresh."""

import contextlib
import pickle
import sys
import types
from collections.abc import Iterator
from typing import Any

import cloudpickle

from datamodules.callables import is_installed

Variables = dict[str, dict[str, bytes]]
"""For each module, and each class in one, its variables as pickles."""


def _namespaces() -> Iterator[tuple[str, Any]]:
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] not in ("__main__", "__mp_main__", "datamodules") and not is_installed(name):
            yield name, module
            for key, value in list(vars(module).items()):
                if isinstance(value, type) and value.__module__ == name:
                    yield f"{name}:{key}", value


def _pickled(namespace: Any) -> dict[str, bytes]:
    found = {}
    for name, value in list(vars(namespace).items()):
        if not name.startswith("__") and not isinstance(value, types.ModuleType):
            with contextlib.suppress(Exception):  # a lock or an open file is each process's own
                found[name] = cloudpickle.dumps(value)
    return found


def own_variables() -> Variables:
    return {name: _pickled(namespace) for name, namespace in _namespaces()}


def take_over(variables: Variables) -> None:
    """Only values that differ are replaced, so that a sentinel or a registry stays the object that it is."""
    for name, namespace in _namespaces() if variables else ():
        here = _pickled(namespace)
        for key, value in variables.get(name, {}).items():
            if here.get(key) != value:
                with contextlib.suppress(AttributeError):  # an enum's members
                    setattr(namespace, key, pickle.loads(value))
