"""How public objects take and check their settings."""

import copy
import dataclasses
import functools
import io
import numbers
import os
import pickle
import types
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar, dataclass_transform

import numpy as np
import xxhash

from datamodules.errors import SettingError, UnknownOptionError, suggest

T = TypeVar("T")
Size = tuple[int, int]
"""Height and width."""

MAX_SIDE = 16_384
KINDS: dict[str, type] = {}
"""The library's own classes of settings, by name. A checkpoint can ask for no other class."""


@dataclass_transform(kw_only_default=True, field_specifiers=(dataclasses.field,))
def settings(cls: type[T]) -> type[T]:
    """Make a keyword-only dataclass that answers a misspelt option with the nearest real one."""
    made: Any = dataclasses.dataclass(kw_only=True, eq=False, repr=False)(cls)
    names = [field.name for field in dataclasses.fields(made) if field.init]
    init = made.__init__

    @functools.wraps(init)
    def checked(self: Any, *args: Any, **kwargs: Any) -> None:
        for name in kwargs:
            if name not in names:
                hint = suggest(name, names) or f" Its options are {', '.join(names)}."
                raise UnknownOptionError(f"{cls.__name__} has no option {name!r}.{hint}")
        init(self, *args, **kwargs)

    made.__init__, made._is_settings = checked, True
    if cls.__module__.startswith("datamodules.") and not cls.__module__.startswith("datamodules.tasks."):
        KINDS[cls.__name__] = made
    if made.__repr__ is object.__repr__:
        made.__repr__ = describe
    return made


def is_settings(value: object) -> bool:
    return "_is_settings" in vars(type(value))


def copied(value: T, *, checked: bool = False) -> T:
    """A copy of our objects and of plain containers, however nested. Datasets and callables stay shared."""
    copy_of: Any = functools.partial(copied, checked=checked)
    if type(value) is dict:
        return {key: copy_of(item) for key, item in value.items()}  # type: ignore[attr-defined,return-value]
    if not is_settings(value):
        return copy.copy(value) if type(value) is list else value
    other: Any = copy.copy(value)
    vars(other).update(copy_of(vars(value)))
    if checked and hasattr(other, "__post_init__"):
        other.__post_init__()
    return other


def snapshot(value: T) -> T:
    """One of our objects, checked again, as later changes to it will not find it."""
    return copied(value, checked=True)


def outline(value: Any) -> object:
    """Compares equal until `value` or a small container in it changes. It never looks inside a dataset."""
    if isinstance(value, Mapping):
        return [(key, outline(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [outline(item) for item in value] if len(value) <= 64 else (id(value), len(value))
    return value if isinstance(value, str | numbers.Number | os.PathLike | None) else id(value)


class _Digester(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        is_code = isinstance(value, type | types.FunctionType | types.ModuleType) and value is not int
        return (int, (id(value),)) if is_code else NotImplemented


def contents(value: Any) -> int | None:
    """A digest that changes with anything inside `value`, or None if it cannot be pickled."""
    try:
        _Digester(file := io.BytesIO()).dump(value)
    except Exception:  # users' objects refuse in many ways
        return None
    return xxhash.xxh3_64_intdigest(file.getbuffer())


def describe(value: Any) -> str:
    """A short text that is the same in every process. Defaults are left out, so new options do not change it."""
    if dataclasses.is_dataclass(value):
        given = [(f.name, getattr(value, f.name), f.default) for f in dataclasses.fields(value) if f.init]
        parts = [f"{name}={describe(now)}" for name, now, default in given if describe(now) != describe(default)]
        return f"{type(value).__name__}({', '.join(parts)})"
    if hasattr(value, "items"):
        return "{" + ", ".join(f"{key!r}: {describe(item)}" for key, item in value.items()) + "}"
    if value is None or isinstance(value, str | numbers.Number):
        return repr(value.item() if isinstance(value, np.generic) else value)
    if hasattr(value, "__len__"):
        if len(value) > 8:
            return f"<{len(value):,} values, {xxhash.xxh32_hexdigest(np.asarray(value).tobytes())}>"
        return "[" + ", ".join(describe(item) for item in value) + "]"
    return type(value).__name__


def check_choice(name: str, value: object, choices: Collection[Any]) -> None:
    if value not in list(choices):
        raise SettingError(f"{name}={value!r} is not known. Use one of {', '.join(map(repr, choices))}.")


def check_count(name: str, value: object, minimum: int = 1, *, optional: bool = False) -> None:
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise SettingError(f"{name}={value!r} must be a whole number, {minimum} or more.")


def check_number(name: str, value: object, low: float = 0, high: float = float("inf")) -> None:
    if not isinstance(value, numbers.Real) or not low <= float(value) <= high:
        allowed = f"{low} or more" if high == float("inf") else f"from {low} to {high}"
        raise SettingError(f"{name}={value!r} must be a number, {allowed}.")


def check_type(name: str, value: object, kind: type) -> None:
    if value is not None and not isinstance(value, kind):
        raise SettingError(f"{name}={value!r} must be a {kind.__name__} object or None.")


def as_range(name: str, value: Any, low: float = 0, high: float = float("inf")) -> tuple[float, float]:
    if not isinstance(value, Sequence) or len(value) != 2:
        raise SettingError(f"{name}={value!r} must be a pair (min, max).")
    check_number(f"{name}[0]", value[0], low, high)
    check_number(f"{name}[1]", value[1], value[0], high)
    return value[0], value[1]


def as_size(name: str, value: Any) -> Size:
    sides = tuple(value) if isinstance(value, Sequence) else (value, value)
    if len(sides) != 2 or not all(isinstance(side, numbers.Integral) and 0 < int(side) <= MAX_SIDE for side in sides):
        raise SettingError(f"{name}={value!r} must be an integer or (height, width), each from 1 to {MAX_SIDE}.")
    return int(sides[0]), int(sides[1])
