"""Looks inside the user's functions and objects, without running them."""

import functools
import inspect
import numbers
import os
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

_MOST_ITEMS = 256
"""A longer container holds data, and not steps."""
_DEEPEST = 12
_PYTHON = sysconfig.get_path("stdlib") + os.sep


def reachable(root: Any) -> Iterator[Any]:
    """`root`, and what it holds or names: attributes, closures, defaults, and the globals of the user's own code."""
    seen, waiting = {id(root): root}, deque([(root, 0)])
    while waiting:
        value, depth = waiting.popleft()
        yield value
        for part in _parts(value) if depth < _DEEPEST else ():
            if id(part) not in seen or isinstance(part, str | numbers.Number):
                seen[id(part)] = part
                waiting.append((part, depth + 1))


def _parts(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | dict):
        return list(value.values() if isinstance(value, dict) else value) if len(value) <= _MOST_ITEMS else []
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value) or inspect.isbuiltin(value):
        return [getattr(value, "__func__", None), value.__self__]
    if inspect.iscode(value):
        return [value.co_consts]
    if inspect.isfunction(value):
        held = [value.__code__, value.__defaults__, value.__kwdefaults__]
        for cell in value.__closure__ or ():
            held += [cell.cell_contents] if cell != type(cell)() else []
        names = (
            []
            if not _is_own(value)
            else [n for code in reachable(value.__code__) for n in getattr(code, "co_names", ())]
        )
        named = [value.__globals__[name] for name in names if name in value.__globals__]
        modules = [vars(each) for each in named if inspect.ismodule(each) and _is_own(each)]
        return held + named + [module[name] for module in modules for name in names if name in module]
    if inspect.ismodule(value):
        return []
    if inspect.isclass(value):
        own = [kind for kind in value.__mro__ if _is_own(kind)]
        return [
            getattr(part, "__func__", part)
            for kind in own
            for name, part in vars(kind).items()
            if name not in _BOOKKEEPING
        ]
    return [*getattr(value, "__dict__", {}).values(), type(value)] if hasattr(value, "__dict__") else []


_BOOKKEEPING = "__module__", "__doc__", "__firstlineno__", "__slotnames__"


def is_installed(module: str) -> bool:
    """Whether it is a library's or Python's, and not the user's own."""
    file = getattr(sys.modules.get(module), "__file__", None)
    return file is None or file.startswith(_PYTHON) or bool({"site-packages", "dist-packages"} & set(Path(file).parts))


def _is_own(value: Any) -> bool:
    module = value.__name__ if inspect.ismodule(value) else str(getattr(value, "__module__", ""))
    return module in ("__main__", "__mp_main__") or not is_installed(module)


def fingerprint(function: Any) -> str:
    """It changes with the code, and with the numbers, texts and arrays that the code can reach."""
    digest = xxhash.xxh3_64()
    for value in reachable(function):
        if inspect.iscode(value):
            digest.update(value.co_code + repr(value.co_names).encode())
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            digest.update(value.tobytes())
        elif isinstance(value, str | bytes | numbers.Number | os.PathLike | slice):
            digest.update(repr(value).encode())
        elif callable(value):
            digest.update(str(getattr(value, "__name__", type(value).__name__)).encode())
    return digest.hexdigest()
