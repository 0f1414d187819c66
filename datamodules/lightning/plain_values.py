"""Settings as plain values, which hold no credentials and no code, and load with `weights_only=True`."""

import dataclasses
import numbers
import os
import re
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import xxhash
from torch import Tensor

from datamodules.augment.options import Augment
from datamodules.errors import DataError, redact
from datamodules.samples.manifest import Manifest
from datamodules.settings import KINDS

KIND = "_kind"
_MOST_ITEMS = 10_000
_MOST_SOURCES = 64
_SECRET = re.compile(
    r"(?<![a-z])(token|secret|passw(or)?d|credentials?|auth(orization)?|(api|access|account|private)_?key)(?![a-z])"
)


def is_secret(name: str) -> bool:
    """For a setting of the user's own task, or an argument of a registered dataset."""
    return bool(_SECRET.search(re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def to_plain(value: Any, name: str, unstored: list[str]) -> Any:
    """What cannot be stored becomes a description, and its dotted name is added to `unstored`."""
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, str | os.PathLike):
        text = str.__str__(os.fsdecode(value))
        public = "<hidden>" if is_secret(name) else redact(text)
        unstored += [name] * (public != text)
        return public
    if KINDS.get(type(value).__name__) is type(value):
        given = _as_given(value) if isinstance(value, Augment) else vars_of(value)
        parts = {key: to_plain(part, f"{name}.{key}", unstored) for key, part in given.items()}
        return {KIND: type(value).__name__} | without_defaults(parts, value)
    if isinstance(value, set | frozenset):
        return to_plain(sorted(value, key=repr), name, unstored)
    if isinstance(value, np.ndarray | Tensor) and value.reshape(-1).shape[0] <= _MOST_ITEMS:
        return to_plain(value.tolist(), name, unstored)
    if isinstance(value, Mapping) and len(value) <= _MOST_ITEMS and KIND not in value:
        keys = [to_plain(key, name, unstored) for key in value]
        return {key: to_plain(item, f"{name}.{key}", unstored) for key, item in zip(keys, value.values())}
    if (
        isinstance(value, Sequence)
        and not callable(value)
        and not isinstance(value, bytes)
        and len(value) <= _MOST_ITEMS
    ):
        items = [to_plain(item, name, unstored) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    unstored.append(name)
    return name_of(value)


def place_to_plain(data: Any, name: str, unstored: list[str]) -> Any:
    """Where the data is. Samples themselves are never copied into a checkpoint."""
    if isinstance(data, Manifest) and not data.objects:
        return {KIND: "Manifest", "text": data.text(None)}
    if isinstance(data, Mapping) and len(data) <= _MOST_SOURCES:
        keys = [to_plain(key, name, unstored) for key in data]
        return {key: place_to_plain(each, f"{name}.{key}", unstored) for key, each in zip(keys, data.values())}
    few = isinstance(data, list) and len(data) <= _MOST_SOURCES
    if all(isinstance(each, str | os.PathLike | None) for each in (data if few else [data])):
        return to_plain(data, name, unstored)
    unstored.append(name)
    return f"<{type(data).__name__}>"


def redacted(value: Any, name: str = "") -> Any:
    """As it is, but for the passwords and queries of its URLs, and for text that is named as a credential."""
    if type(value) is dict:
        return {key: redacted(item, f"{name}.{key}") for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(redacted(item, name) for item in value)
    return value if not isinstance(value, str) else "<hidden>" if is_secret(name) else redact(value)


def vars_of(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}


def _as_given(augment: Augment) -> dict[str, Any]:
    """In place of its model stands what it took from that, as the name alone may mean other weights."""
    given = {name: augment.given(name) for name in vars_of(augment)}
    taken = {name: value for name, value in vars_of(augment).items() if given[name] is None and value is not None}
    if augment.model or augment.model_size:
        given["model"] = {"architecture": augment.model, "input_size": (3, *(augment.model_size or ()))} | taken
    return given


def without_defaults(plain: dict[str, Any], owner: Any) -> dict[str, Any]:
    defaults = {field.name: to_plain(field.default, "", []) for field in dataclasses.fields(owner)}
    return {name: value for name, value in plain.items() if value != defaults[name]}


def from_plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(from_plain, value))
    if not isinstance(value, dict):
        return value
    parts = {key: from_plain(item) for key, item in value.items() if key != KIND}
    if KIND not in value:
        return parts
    if (kind := KINDS.get(str(value[KIND]))) is None:
        raise DataError(f"The checkpoint has settings of the unknown kind {value[KIND]!r}. Upgrade datamodules.")
    if parts.get("model") is not None:
        parts["model"] = SimpleNamespace(pretrained_cfg=dict(parts["model"]))
    return kind(**parts)


def name_of(value: Any) -> str:
    """The same in every process. The well-known transforms print their settings, so two of them can be told apart."""
    name, module = getattr(value, "__name__", type(value).__name__), type(value).__module__
    if module.startswith(("torchvision.", "albumentations.")) and " at 0x" not in (text := repr(value)):
        return f"<{name} {xxhash.xxh32_hexdigest(text.encode())}>"
    return f"<{name}>"


def spelt(plain: Any) -> str:
    """For messages: as one would write it."""
    if isinstance(plain, dict) and KIND in plain:
        return f"{plain[KIND]}({', '.join(f'{key}={spelt(item)}' for key, item in plain.items() if key != KIND)})"
    return plain if isinstance(plain, str) and plain.startswith("<") else repr(plain)
