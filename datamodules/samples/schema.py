"""The keys of a manifest, and reading them from YAML. A new field of a sample is a row of FIELDS."""

import dataclasses
import re
import typing
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from datamodules.errors import DataError, some, suggest
from datamodules.samples.targets import Target
from datamodules.tables.table import Dialect

VERSION = 1
OPEN = "???"
"""In a draft, stands for a choice that the data leaves open."""
SHARDS = "shards"
"""While data is looked up, the key of a source that stands for many shards. No manifest has it."""
Source = dict[str, Any]
"""Where some samples are, and where each of their fields comes from."""
Rule = str | Mapping[str, Any]
"""How to get a value for each sample. Plain text names a column."""
TIME_UNITS = ("frames", "milliseconds", "microseconds", "seconds", "minutes")


class Either(tuple[Any, ...]):
    """One of several shapes: a value, a list or a mapping."""


def _some(shape: Any) -> Either:
    return Either((shape, [shape]))


def _shape_of(settings: Any) -> dict[str, Any]:
    def shape(hint: Any) -> Any:
        origin, parts = typing.get_origin(hint), typing.get_args(hint)
        if type(None) in parts:
            return shape(parts[0])
        shapes: dict[Any, Any] = {typing.Literal: set(parts), Sequence: [str], Mapping: {str: str}}
        return shapes.get(origin, hint)

    return {name: shape(hint) for name, hint in typing.get_type_hints(settings).items()}


# A shape is a type, a set of choices, a list of one shape, or a mapping from keys to shapes. `str` is any key.
_STEPS = {"column": str, "folder": int, "text": str, "pattern": re.Pattern, "part": str, "replace": [str]}
_STEPS |= {"then": str, "else": str}
_RULE = Either((str, _STEPS))
_TIME = Either((str, _STEPS | {"unit": set(TIME_UNITS)}))
_CLASS_TABLE = {"file": str, "separator": str, "skip": int, "columns": [str]}
_CLASSES = Either(([str], _CLASS_TABLE))
_TABLE = {"table": _some(str), "dialect": _shape_of(Dialect), "lines": re.Pattern}
_MASK_FILES = {"root": str, "files": _some(str), "image_affix": re.Pattern, "mask_affix": re.Pattern, "neutral": [str]}
_OBJECTS = dict.fromkeys(("label", "label_id", "crowd", "difficult", "area", "shape", "width", "height", "id"), str) | {
    "box": _some(str),
    "box_format": {"xyxy", "xywh", "cxcywh"},
    "unit": {"pixels", "shares", "percent"},
    "first_pixel": int,
    "folders": {str: str},
    "spellings": {str: str},
    "keypoints": bool,
}

LOCATION = _TABLE | {
    "root": _some(str),
    "object": str,
    "format": {
        "dataset",
        "paths",
        "oxford",
        "revisited",
        "pyretri",
        "coco",
        "cvat",
        "label_studio",
        "yolo",
        "voc",
        "labelme",
    },
    "files": _some(str),
    "glob": str,
    "ignore": _some(str),
    "frames": bool,
    "order": {"folder", "path"},
    "members": [str],
    "sidecar": {"parquet"},
    "rest": re.Pattern,
    "join": [_TABLE | {"table": str, "by": str}],
    "actions": {"column": str, "sample": {"action", "video"}},
    "rows": _STEPS | {"is": _some(str), "from": float, "to": float},
    "path": _RULE,
    "under": str,
    "prefer": _some(str),
    "avoid": _some(str),
    "urls": {"fetch", "copies"},
    "folders": bool,
    "cut_clips": bool,
    "missing": {"refuse", "skip"},
}
"""Which files the samples are."""
FIELDS = {
    "label": Either((str, [str], _STEPS | {"as": {"names", "cells"}})),
    "caption": Either((str, [str], _STEPS | {"as": {"lines", "list"}})),
    "image_id": _RULE,
    "repeats": {"keep", "join"},
    "mask": Either((str, _STEPS | _MASK_FILES | {"as": {"file", "runs_down", "runs_across"}})),
    "no_mask": {"refuse", "background"},
    "mask_values": Either((str, _CLASS_TABLE | {"values": {str: str}})),
    **dict.fromkeys(("start", "end", "duration", "span"), _TIME),
    **dict.fromkeys(("first_frame", "frame_count", "camera", "query", "gallery", "group", "fold"), _RULE),
    "frame_rate": Either((float, _STEPS)),
    "box": [str],
    "box_format": {"xyxy", "xywh"},
    "objects": _OBJECTS,
    "truth": [str],
    "columns": {str: object},
}
"""What each sample has."""
SOURCE = LOCATION | FIELDS | {"described_by": LOCATION | FIELDS}
SOURCE |= {
    "target": _shape_of(Target),
    "most_labels": int,
    "classes": _CLASSES,
    "without": Either((str, [Either((str, LOCATION))])),
    "only": LOCATION,
    "set": str,
}
_SPLITS = dict.fromkeys(("train", "val", "test", "predict", "query", "gallery"), _some(SOURCE))
_MANIFEST = {"version": int, "class_names": _CLASSES, "exclude": _some(str), "splits": _SPLITS} | SOURCE
_NOUNS: dict[type, str] = {int: "a whole number", float: "a number", bool: "true or false"}
_NOUNS |= {dict: "a mapping", list: "a list", str: "one value"}


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def offering(error: DataError, key: str, choice: Any) -> DataError:
    """An error that this value for a source's `key` would settle. Discovery marks that in its draft."""
    error.offer = key, choice  # type: ignore[attr-defined]
    return error


def plain(settings: Any) -> dict[str, Any]:
    """A dialect or a target, without its defaults."""
    values, defaults = dataclasses.asdict(settings), dataclasses.asdict(type(settings)())
    return {name: list(v) if isinstance(v, tuple) else v for name, v in values.items() if v != defaults[name]}


def from_plain(kind: Any, values: Mapping[str, Any] | None) -> Any:
    return kind(**{name: tuple(v) if isinstance(v, list) else v for name, v in (values or {}).items() if v is not None})


def parse(text: str, where: str) -> dict[str, Any]:
    """The rules of a manifest. Each split gets a list of sources, with the shared keys filled in."""
    try:
        for event in yaml.parse(text, yaml.SafeLoader):
            if isinstance(event, yaml.AliasEvent):  # which is also what a bare `*.jpg` would be
                raise _fault(where, event, "a manifest has no aliases. Write the value out, in quotes")
        top = yaml.compose(text, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        line = getattr(getattr(error, "problem_mark", None), "line", 0) + 1
        cause = getattr(error, "problem", None) or error
        raise DataError(
            f"{where}, line {line}: not valid YAML ({cause}). Put quotes around text with *, : or #."
        ) from None
    keys = {key.value: node for key, node in top.value if isinstance(key.value, str)} if _kind(top) is dict else {}
    if not {"version", "splits"} <= keys.keys():
        raise DataError(
            f"{where} is not a manifest, which has `version` and `splits`. `datamodules describe` makes one."
        )
    if keys["version"].value != str(VERSION):
        raise _fault(where, keys["version"], f"this release reads version {VERSION}. Upgrade datamodules")
    rules = _made(top, _MANIFEST, "the manifest", where)
    shared = {name: rules.pop(name) for name in list(rules) if name in SOURCE}
    rules["splits"] = {
        split: [{name: value for name, value in (shared | (own or {})).items() if value is not None} for own in sources]
        for split, given in (rules["splits"] or {}).items()
        if (sources := as_list(given))
    }
    return {name: value for name, value in rules.items() if value is not None}


def _fault(where: str, node: Any, message: str) -> DataError:
    return DataError(f"{where}, line {node.start_mark.line + 1}: {message}.")


def _kind(value: Any) -> type:
    """Of a node or a shape."""
    if isinstance(value, dict | yaml.MappingNode):
        return dict
    return list if isinstance(value, list | yaml.SequenceNode) else str


def _made(node: Any, shape: Any, name: str, where: str) -> Any:
    """The shape gives the type, so `007` and `no` stay text where text is meant."""
    if node.tag.endswith(":null") or (node.value == [] and name not in _SPLITS):
        return None
    if node.value == OPEN:
        raise _fault(where, node, f"`{name}` is still open. Put one of the choices in place of {OPEN}")
    if shape is object:
        return yaml.safe_load(yaml.serialize(node))
    shapes = {_kind(each): each for each in (shape if isinstance(shape, Either) else [shape])}
    if (shape := shapes.get(_kind(node))) is None:
        wanted = " or ".join(_NOUNS[kind] for kind in shapes)
        raise _fault(where, node, f"`{name}` must be {wanted}")
    if isinstance(shape, list):
        items = [_made(item, shape[0], name, where) for item in node.value]
        if None in items and name not in _SPLITS:
            raise _fault(where, node, f"`{name}` has an empty item. Remove it, or put it in quotes")
        return items
    if not isinstance(shape, dict):
        return _scalar(node, shape, name, where)
    made = {}
    for key, value in node.value:
        word = str(key.value)
        if word in made:
            raise _fault(where, key, f"`{word}` is given twice. Remove one")
        if word not in shape and str not in shape:
            raise _fault(
                where, key, f"{name} has no key `{word}`.{suggest(word, shape)} It takes {some(list(shape), 12)}"
            )
        made[word] = _made(value, shape.get(word, shape.get(str)), word, where)
    # In a source, null undoes a shared key. Elsewhere it is as if the key were not there.
    return made if "set" in shape or str in shape else {key: v for key, v in made.items() if v is not None}


def _scalar(node: Any, shape: Any, name: str, where: str) -> Any:
    text = node.value
    if isinstance(shape, set):
        if text not in shape:
            choices = sorted(map(str, shape))
            raise _fault(where, node, f"`{name}` is {text!r}.{suggest(text, choices)} Use one of {', '.join(choices)}")
        return text
    try:
        if shape is re.Pattern:
            return re.compile(text).pattern
        if shape is float and text.isdecimal():
            return int(text)
        return {"true": True, "false": False}[text.lower()] if shape is bool else shape(text)
    except (KeyError, ValueError, re.error):
        wanted = _NOUNS.get(shape, "a regular expression")
        raise _fault(where, node, f"`{name}` is {text!r}, which is not {wanted}. Correct it") from None
