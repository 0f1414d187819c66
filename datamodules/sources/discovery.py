"""From the `data` argument to the samples of each split."""

import functools
import importlib.util
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import platformdirs
import pyarrow.compute as pc
from filelock import FileLock

from datamodules.errors import DataError, DataNotFoundError, SettingError, some, suggest, warn
from datamodules.sources.addresses import is_url, split_query
from datamodules.sources.cameras import with_cameras
from datamodules.sources.cells import matching, with_one_type
from datamodules.sources.datasets import Items
from datamodules.sources.exclusions import from_line
from datamodules.sources.locations import by_names, merge, open_root, read_location
from datamodules.sources.objects import is_paths, read_object
from datamodules.sources.opening import open_files, open_parent
from datamodules.sources.registry import is_registered, provider_of, providers
from datamodules.sources.request import Found, Request
from datamodules.sources.samples import Note, Samples, first_few, passed_over
from datamodules.sources.targets import settle
from datamodules.sources.text import read_lines

Splits = dict[str, dict[str, Samples]]
"""Each split's sets by name. A split with a single unnamed set has it under the split's own name."""

PathLike = str | os.PathLike
Root = PathLike | Mapping[str, PathLike] | None


def discover(data: Any, request: Request, root: Root, keep: Callable[[str, Callable[[], Splits]], Splits]) -> Splits:
    """For data that is only files, `keep` gets a text that spells out the request, and the way to index them."""
    sources = [(split, name, _provided(source)) for split, name, source in _sources(_provided(data), request)]
    if not sources:
        raise SettingError(f"data={data!r} names nothing. Give a folder, list, archive, URL or dataset.")
    make = functools.partial(_index, sources, request, root)
    splits = keep(_spelt(sources, request, root), make) if all(_is_location(s) for *_, s in sources) else make()
    tables = [table for sets in splits.values() for table in sets.values()]
    for text in first_few(list(dict.fromkeys(note.text for table in tables for note in table.notes if note.serious))):
        warn(text)
    return splits


def _is_location(source: Any) -> bool:
    parts = source if isinstance(source, list | tuple) and not is_paths(source) else [source]
    return all(isinstance(part, str | os.PathLike) and part not in providers for part in parts)


def _spelt(sources: list[tuple[str | None, str, Any]], request: Request, root: Root) -> str:
    """With where its relative paths lead. Storage options only say how to reach the files, so they are left out."""
    plain = replace(request, layouts={}, excluded=frozenset(), storage_options={})
    places = [part for *_, source in sources for part in (source if isinstance(source, list | tuple) else [source])]
    places += [*(root.values() if isinstance(root, Mapping) else [root]), *request.mask_folders.values()]
    absolute = [place if is_url(str(place)) else open_files(str(place)).root for place in places if place is not None]
    reading = importlib.util.find_spec("pillow_heif") is not None, list(request.layouts), sorted(request.excluded)
    return repr((sources, root, absolute, plain, reading))


def _index(sources: list[tuple[str | None, str, Any]], request: Request, root: Root) -> Splits:
    roots: dict[str | None, Any]
    roots = {request.split_named(key): at for key, at in root.items()} if isinstance(root, Mapping) else {None: root}

    def read(source: Any, split: str | None) -> Found:
        location = roots.get(split or "train", roots.get(None))
        store = None if location is None else open_root(os.fspath(location), request.storage_options)
        found = _read(source, replace(request, root=store, split=split))
        return {name: with_cameras(t, request) if request.retrieval else t for name, t in found.items()}

    read_in = settle([read(source, split) for split, _, source in sources], request)
    splits: Splits = {}
    for (split, name, _), found in zip(sources, read_in):
        kept = {name: _without(samples, request) for name, samples in found.items()}
        kept = {name: samples for name, samples in kept.items() if len(samples) or samples.stream is not None}
        if split is None:
            splits = _as_found(kept, request)
        else:
            splits.setdefault(split, {})[name] = _pick(kept, split)
    splits = _with_cells(_each(splits, lambda table: _checked_folders(table, splits, request)), request)
    _check_heic([table for sets in splits.values() for table in sets.values()])
    return splits


def _check_heic(tables: list[Samples]) -> None:
    """Without the extra, each such photo would count as a bad file, and be replaced by another."""
    for table in tables if importlib.util.find_spec("pillow_heif") is None else ():
        if len(rows := np.flatnonzero(matching(table.keys, r"(?is).*\.hei[cf]"))):
            raise DataError(
                f"{table.path(rows[0])} is a HEIC photo, which needs an extra. Run: pip install 'datamodules[heic]'. "
                "Or name such files in `exclude`."
            )


def _sources(data: Any, request: Request) -> list[tuple[str | None, str, Any]]:
    """Each source with the split and the set that the user gave it for."""
    if not isinstance(data, Mapping):
        return [(None, "", data)]
    sources: list[tuple[str | None, str, Any]] = []
    keys: dict[str, Any] = {}
    for key, value in data.items():
        split = request.split_named(str(key))
        if split is None:
            known, near = ", ".join(request.splits), suggest(str(key), [*request.splits, *providers])
            raise SettingError(
                f"`data` has the key {key!r}.{near} The splits are {known}. "
                "For columns, or files with their labels, pass a DataFrame or (paths, labels)."
            )
        if value is not None:
            if keys.setdefault(split, key) != key:
                raise SettingError(
                    f"`data` has {keys[split]!r} and {key!r}, which are both the {split} split. Give one under "
                    f"another split's name, or both as named sets, as in {{{split!r}: {{'a': ..., 'b': ...}}}}."
                )
            sets = value if isinstance(value, Mapping) and not is_registered(value) else {split: value}
            sources += [(split, str(name), source) for name, source in sets.items()]
    return sources


def _as_found(found: Found, request: Request) -> Splits:
    if None in found and "train" in found:
        raise DataError("`data` has samples with and without a split. Pass it as a mapping from splits to sources.")
    if not found:
        raise DataNotFoundError("`data` holds no samples, or `exclude` names them all.")
    if "query" in found and "test" in found and "gallery" not in found:  # the test set is what the queries search
        found = {"gallery" if split == "test" else split: table for split, table in found.items()}
    splits: Splits = {}
    tables: Splits = {split or "train": {"": table} for split, table in found.items()}
    for split, samples in found.items():
        samples = _checked_folders(samples, tables, request)
        if split is None and "split" not in request.columns:
            samples = samples.noting(*_unused_split_folders(samples, request))
        unlabelled = request.target != "none" and samples.stream is None and not samples.has_target.any()
        if unlabelled and split in (None, "test") and "predict" not in found:
            split = "predict"
        splits[split or "train"] = {split or "train": samples}
    return splits


def _unused_split_folders(table: Samples, request: Request) -> list[Note]:
    tops = pc.struct_field(pc.extract_regex(table.keys, r"^(?P<top>[^/]*)/"), "top").drop_null().unique()
    named = [name for top in tops[:10].to_pylist() if request.split_named(name := os.fsdecode(top))]
    text = f"The folders {some(named)} in the listed paths make no splits; a `split` column would."
    return [passed_over(text, serious=False)] * (len(named) > 1)


def _each(splits: Splits, change: Callable[[Samples], Samples]) -> Splits:
    return {split: {name: change(table) for name, table in sets.items()} for split, sets in splits.items()}


def _checked_folders(table: Samples, splits: Splits, request: Request) -> Samples:
    """The folders of an unlabelled list's files are its classes, if training has several and the same."""
    if table.naming != "implied":
        return table
    training = list(splits.get("train", {}).values()) or [table]
    classes = set(request.classes) or {each.names[label] for each in training for label in each.used_labels()}
    own = {table.names[label] for label in table.used_labels()}
    if len(classes) < 2 or (own.isdisjoint(classes) and "query" not in splits):
        return table.unlabelled()
    return replace(table, naming="sorted").noting(Note("read", "a list without labels: a class for each folder"))


def _with_cells(splits: Splits, request: Request) -> Splits:
    """Check that the extras are there, and give each further column one type in all splits."""
    tables = {(split, name): table for split, sets in splits.items() for name, table in sets.items()}
    for (split, _), table in tables.items():
        absent = [name for name in request.extras if name not in table.cells]
        if absent and not isinstance(table.stores[0], Items) and (split == "train" or table.has_target.any()):
            found = " ".join(note.text for note in table.notes)
            raise SettingError(
                f"extras names {absent}, but the {split} split has no such column. Correct the name, or give a table "
                f"that has it. What was read: {found}"
            )
    for column in request.kept:
        having = {at: table for at, table in tables.items() if column in table.cells}
        for (at, table), cells in zip(having.items(), with_one_type([t.cells[column] for t in having.values()])):
            tables[at] = replace(table, cells=table.cells | {column: cells})
    return {split: {name: tables[split, name] for name in sets} for split, sets in splits.items()}


def downloaders(data: Any) -> list[Any]:
    """The dataset objects in `data` that can fetch their own files."""
    return [source for source in _leaves(data) if callable(getattr(source, "download", None))]


def read_names(value: PathLike | Sequence[PathLike], setting: str, options: Mapping[str, Any]) -> list[str]:
    """A setting that is a list of texts, or a file with one on each line."""
    if not isinstance(value, str | os.PathLike):
        return [os.fspath(item) for item in value]
    files, name = open_parent(os.fspath(value), options)
    if files.kind(name) != "file":
        raise DataNotFoundError(
            f"{setting}={files.locate(name)!r} is not a file. Give a list, or a file with one a line."
        )
    return [from_line(line) for _, line in read_lines(files, name)]


def _provided(data: Any) -> Any:
    if is_registered(data):
        data = provider_of(data)
    if not callable(data) or hasattr(data, "__getitem__") or hasattr(data, "__iter__"):
        return data
    # Ranks take turns, so the first one downloads and the others find the files.
    with FileLock(platformdirs.user_cache_path("datamodules", ensure_exists=True) / "download.lock"):
        return data()


def _read(source: Any, request: Request) -> Found:
    source = _provided(source)
    if isinstance(source, str | os.PathLike):
        return read_location(os.fspath(source), request)
    if isinstance(source, Mapping):
        own = [value for key, value in source.items() if request.split and request.split_named(key) == request.split]
        return {request.split: _read(source.get(request.split, own[0]), request).popitem()[1]} if own else {}
    listed = isinstance(source, Sequence) and len(source) and isinstance(source[0], str | os.PathLike)
    if listed and not is_paths(source):
        parts = [_read(part, request) for part in source]
        names = [
            os.path.basename(split_query(str(part))[0]) if isinstance(part, str | os.PathLike) else ""
            for part in source
        ]
        if request.split and any(request.split in part for part in parts):  # a plain source joins that split
            parts = [{request.split: part[None]} if list(part) == [None] else part for part in parts]
        return merge(parts if request.split else by_names(parts, names, request))
    return read_object(source, request)


def _pick(found: Found, split: str) -> Samples:
    """The user has said which split a source is, so its own idea counts only where it holds several."""
    if not found:
        raise DataNotFoundError(f"data[{split!r}] holds no samples, or `exclude` names them all.")
    if len(found) == 1:
        return found.popitem()[1]
    if split not in found:
        raise DataError(f"data[{split!r}] holds the splits {some(list(found))} but not {split}. Point at one of them.")
    return found[split]


def _without(samples: Samples, request: Request) -> Samples:
    if not request.excluded or samples.stream is not None:
        return samples
    dropped = (request.excludes(samples.store(row), samples.key(row)) for row in range(len(samples)))
    return samples.take(~np.fromiter(dropped, bool))


def _leaves(data: Any) -> Iterator[Any]:
    if isinstance(data, Mapping):
        for value in data.values():
            yield from _leaves(value)
    else:
        yield data
