"""From the settings that say what the data is to its manifest and its samples, through the stored index."""

import importlib.util
import os
from collections.abc import Mapping
from dataclasses import fields, replace
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from datamodules.cache.indexes import indexed
from datamodules.cache.shards import ShardFolder
from datamodules.discovery.class_tables import class_rule
from datamodules.discovery.data import Part, Root, completed, discover, is_location, parts_of, provided
from datamodules.discovery.detection.yolo_yaml import is_our_manifest
from datamodules.discovery.drafts import Search
from datamodules.discovery.glances import Listed, narrowed, settled, widened
from datamodules.discovery.shard_patterns import shortened
from datamodules.errors import DataNotFoundError, SettingError, warn
from datamodules.samples.class_map import as_class_list
from datamodules.samples.classes import read_classes
from datamodules.samples.exclusions import as_exclusions, read_names
from datamodules.samples.manifest import Manifest
from datamodules.samples.reader import Reader
from datamodules.samples.request import Request
from datamodules.samples.splits import read_splits, with_classes
from datamodules.samples.table import Splits, first_few
from datamodules.storage.addresses import absolute, is_url, split_query
from datamodules.storage.opening import open_files, open_parent
from datamodules.tasks.shard_lookup import folder_name, with_few_rows, with_shards

_Index = tuple[dict[str, Any], Splits, list[Any]]
"""A manifest's rules, the samples, and the sources of shards, of which the samples are only a glance."""


class Finding(NamedTuple):
    """`classes` are those that the user or the manifest gives, and `request` has them and the exclusions."""

    manifest: Manifest
    splits: Splits
    classes: list[str] | None
    request: Request


def find(
    data: Any, request: Request, *, root: Root, classes: Any, exclude: Any, cache: Path, cache_gb: float | None = None
) -> Finding:
    data, options, stated = provided(data), request.storage_options, {}
    if is_our_manifest(data, request):
        _check_nothing_else_describes(request, root)
        data = data if isinstance(data, Manifest) else Manifest.load(data, options)
        stated = data.rules
    excluded = [
        name for each in (stated.get("exclude"), exclude) if each for name in read_names(each, "exclude", options)
    ]
    places = Reader(request).places
    class_file = _class_file(classes, options)
    rule = (
        class_rule(*class_file, places)
        if class_file
        else stated.get("class_names")
        if classes is None
        else as_class_list(classes)
    )
    known = [] if rule is None else read_classes(rule, places).names
    known += read_classes({"file": places.keep_file(*class_file)}, places).names if class_file else []
    request = replace(request, excluded=as_exclusions(excluded), classes=tuple(dict.fromkeys(known)))
    manifest, splits = _indexed(data, request, root, cache, cache_gb)
    tables = [table for sets in splits.values() for table in sets.values()]
    for text in first_few(list(dict.fromkeys(note.text for table in tables for note in table.notes if note.serious))):
        warn(text)
    if class_file:  # the data's own names show whether its lines are more than names
        used = {table.names[label] for table in tables if table.naming != "indices" for label in table.used_labels()}
        rule = class_rule(*class_file, places, used)
    table = None if rule is None else read_classes(rule, places)
    more = {"class_names": rule, "exclude": _excluded(stated.get("exclude"), exclude, excluded)}
    manifest = Manifest.of(manifest.rules | {key: value for key, value in more.items() if value}, manifest.objects)
    if table is None:
        return Finding(manifest, splits, None, request)
    return Finding(manifest, with_classes(splits, table), as_class_list(table.names), request)


def _check_nothing_else_describes(request: Request, root: Root) -> None:
    settings = {
        name: getattr(request, name)
        for name in ("columns", "layout", "label_separator", "time_unit", "camera_pattern", "box_format")
    }
    if given := [name for name, value in (settings | {"root": root, "masks": request.mask_folders}).items() if value]:
        raise SettingError(
            f"`data` is a manifest, which says all about the data, but `{given[0]}` is set too. Leave it unset, and "
            "edit the manifest instead."
        )


def _class_file(classes: Any, options: Mapping[str, Any]) -> tuple[Any, str] | None:
    if not isinstance(classes, str | os.PathLike):
        return None
    files, name = open_parent(os.fspath(classes), options)
    if files.kind(name) != "file":
        raise DataNotFoundError(
            f"classes={files.locate(name)!r} is not a file. Give a list, or a file with one a line."
        )
    return files, name


def _excluded(stated: Any, given: Any, names: list[str]) -> Any:
    """For the manifest: the one file that lists them, or else the paths."""

    def place(path: str) -> str:
        return split_query(path)[0] if is_url(path) else absolute(path) if os.path.lexists(absolute(path)) else path

    if not given:
        return stated
    return place(os.fspath(given)) if isinstance(given, str | os.PathLike) and not stated else list(map(place, names))


def _indexed(data: Any, request: Request, root: Root, cache: Path, cache_gb: float | None) -> tuple[Manifest, Splits]:
    """Data that is only files may have a stored index."""
    parts = [] if isinstance(data, Manifest) else parts_of(data, request)
    reader = Reader(request, data.objects if isinstance(data, Manifest) else None)
    places = data.places() if isinstance(data, Manifest) else _places(parts)
    folder = ShardFolder(cache, folder_name(places) if request.sharded else "", cache_gb)

    def make() -> _Index:
        return _index(data, parts, root, reader, folder)

    if reader.objects or not all(is_location(part) and not is_our_manifest(part, request) for *_, part in parts):
        rules, splits, listed = make()
    else:
        about = _spelt(data.rules if isinstance(data, Manifest) else None, parts, request, root)
        rules, splits, listed = indexed(cache, request.storage_options, about, make, itemgetter(1), itemgetter(2))
    return Manifest.of(rules, reader.objects), with_shards(
        splits, list(map(Listed._make, listed)), request, cache, folder
    )


def _index(data: Any, parts: list[Part], root: Root, reader: Reader, folder: ShardFolder) -> _Index:
    asked = {each.name: getattr(reader.request, each.name) for each in fields(Request)}
    search, stated = Search(**asked, reader=reader, copy_of=folder.files), isinstance(data, Manifest)
    manifest, notes = (completed(narrowed(data, search), search), {}) if stated else discover(parts, root, search)
    splits = read_splits(manifest := settled(manifest, search), reader)
    manifest, listed = widened(manifest, search, stated=stated)
    noted = {
        split: {name: t.noting(*dict.fromkeys(notes.get(split, ()))) for name, t in sets.items()}
        for split, sets in with_few_rows(splits, listed, search).items()
    }
    return shortened(manifest, reader).rules, noted, list(map(tuple, listed))


def _places(parts: list[Part]) -> list[str]:
    named = (source if isinstance(source, list | tuple) else [source] for *_, source in parts if is_location(source))
    return [os.fspath(place) for places in named for place in places]


def _spelt(rules: Any, parts: list[Part], request: Request, root: Root) -> str:
    """With where its relative paths lead. Storage options only say how to reach the files, so they are left out."""
    plain = replace(request, layouts={}, excluded=frozenset(), storage_options={})
    roots = root.values() if isinstance(root, Mapping) else [root]
    places = [*_places(parts), *roots, *request.mask_folders.values()]
    absolute = [place if is_url(str(place)) else open_files(str(place)).root for place in places if place is not None]
    reading = importlib.util.find_spec("pillow_heif") is not None, list(request.layouts), sorted(request.excluded)
    return repr((rules, parts, root, absolute, plain, reading))
