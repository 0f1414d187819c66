"""Lightning adds our callback to every Trainer through an entry point, which `pyproject.toml` declares.

A checkout that is only on the path, or a frozen program, has no entry points. It gets these from the import on.
"""

import importlib.metadata
import sys
from pathlib import Path
from typing import Any

from datamodules.lightning.namespaces import NAMESPACES

_TARGET = "datamodules.lightning.callback:Run"


class _Uninstalled(importlib.metadata.Distribution):
    """It is its own finder, and finds no modules."""

    def __init__(self, groups: list[str]) -> None:
        entries = "".join(f"[{group}]\ndatamodules = {_TARGET}\n" for group in groups)
        self._files = {"METADATA": "Name: datamodules-callback\nVersion: 0\n", "entry_points.txt": entries}

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Path:
        return Path(path)

    def find_spec(self, *_: Any, **__: Any) -> None:
        return None

    def find_distributions(self, context: Any = None) -> list["_Uninstalled"]:
        return [] if getattr(context, "name", None) else [self]


def register() -> None:
    known = {entry.group for entry in importlib.metadata.entry_points(value=_TARGET)}
    groups = (f"{namespace.__name__}.callbacks_factory" for namespace, _ in NAMESPACES)
    if missing := [group for group in groups if group not in known]:
        sys.meta_path.append(_Uninstalled(missing))
