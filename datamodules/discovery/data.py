"""From the `data` argument to a manifest."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import platformdirs
from filelock import FileLock

from datamodules.discovery.across_sources import Given, arranged, with_targets
from datamodules.discovery.detection.yolo_yaml import is_our_manifest
from datamodules.discovery.drafts import Draft, Found, Search, each, merge
from datamodules.discovery.glances import as_shards, narrowed
from datamodules.discovery.locations import by_names, draft_files, draft_location
from datamodules.discovery.name_patterns import with_cameras
from datamodules.discovery.objects import draft_object, is_paths
from datamodules.discovery.stated_splits import with_stated_splits, without_overlap
from datamodules.errors import SettingError, suggest
from datamodules.samples.fields import takes_cells
from datamodules.samples.manifest import Manifest
from datamodules.samples.places import check_indexable, open_root
from datamodules.samples.registry import is_registered, provider_of, providers
from datamodules.samples.request import Request
from datamodules.samples.schema import Source
from datamodules.samples.table import Note
from datamodules.storage.addresses import split_query

PathLike = str | os.PathLike
Root = PathLike | Mapping[str, PathLike] | None
Part = tuple[str | None, str, Any]
"""Some data, after the split and the set that the user gave it for."""


def parts_of(data: Any, request: Request) -> list[Part]:
    if not (parts := [(split, name, provided(source)) for split, name, source in _parts(data, request)]):
        raise SettingError(f"data={data!r} names nothing. Give a folder, list, archive, URL or dataset.")
    return parts


def is_location(source: Any) -> bool:
    parts = source if isinstance(source, list | tuple) and not is_paths(source) else [source]
    return all(isinstance(part, str | os.PathLike) and part not in providers for part in parts)


def discover(parts: list[Part], root: Root, request: Search) -> tuple[Manifest, dict[str, list[Note]]]:
    """The manifest, and each split's notes on what was left unused."""
    roots: dict[str | None, Any]
    roots = {request.split_named(key): at for key, at in root.items()} if isinstance(root, Mapping) else {None: root}
    given = []
    for split, name, data in parts:
        location = roots.get(split or "train", roots.get(None))
        store = location and request.reader.places.keep(open_root(os.fspath(location), request.storage_options))
        asked = replace(request, root=store or None, split=split)
        asked = replace(asked, target="none") if request.objects else asked  # the classes are the objects'
        given.append(Given(split, name, _refined(_draft(data, asked), asked)))
    found = arranged(given, request)
    splits = {split: [draft.source for draft in drafts] for split, drafts in found.items()}
    notes = {str(split): [note for draft in drafts for note in draft.notes] for split, drafts in found.items()}
    return Manifest.of({"splits": splits}, request.reader.objects), notes


def _refined(found: Found, request: Search) -> Found:
    found = without_overlap(with_stated_splits(found, request), request)
    return each(found, lambda draft: draft if draft.doubts else with_cameras(draft, request))


def completed(manifest: Manifest, request: Search) -> Manifest:
    """Whoever writes a manifest by hand may leave out `target`. One that was saved is complete."""

    def lacks_target(source: Source) -> bool:
        label = source.get("described_by", {}).get("label", source.get("label"))
        return label is not None and "target" not in source and takes_cells(label)

    if not any(lacks_target(source) for sources in manifest.rules["splits"].values() for source in sources):
        return manifest
    (found,) = with_targets([_as_drafts(manifest, request)], request)
    splits = {split: [draft.source for draft in drafts] for split, drafts in found.items()}
    return Manifest.of(manifest.rules | {"splits": splits}, manifest.objects)


def _as_drafts(manifest: Manifest, request: Search) -> Found:
    request.reader.objects.update(manifest.objects)
    return {
        split: [Draft(own, published="manifest") for source in sources for own in request.reader.each(source)]
        for split, sources in manifest.rules["splits"].items()
    }


def _parts(data: Any, request: Request) -> list[Part]:
    if not isinstance(data, Mapping):
        return [(None, "", data)]
    sources: list[Part] = []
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


def downloaders(data: Any) -> list[Any]:
    """The dataset objects in `data` that can fetch their own files."""
    return [source for source in _leaves(data) if callable(getattr(source, "download", None))]


def provided(data: Any) -> Any:
    if is_registered(data):
        data = provider_of(data)
    if not callable(data) or hasattr(data, "__getitem__") or hasattr(data, "__iter__"):
        return data
    # Ranks take turns, so the first one downloads and the others find the files.
    with FileLock(platformdirs.user_cache_path("datamodules", ensure_exists=True) / "download.lock"):
        return data()


def _draft(data: Any, request: Search) -> Found:
    data = provided(data)
    if is_our_manifest(data, request):
        manifest = data if isinstance(data, Manifest) else Manifest.load(data, request.storage_options)
        if manifest.rules.keys() & {"exclude", "class_names"}:
            raise SettingError("A manifest with `exclude` or `class_names` must be all of `data`, and not a part.")
        return _as_drafts(narrowed(manifest, request), request)
    if isinstance(data, str | os.PathLike):
        return draft_location(os.fspath(data), request)
    if isinstance(data, Mapping):
        own = [value for key, value in data.items() if request.split and request.split_named(key) == request.split]
        return {request.split: _draft(data.get(request.split, own[0]), request).popitem()[1]} if own else {}
    if not (isinstance(data, Sequence) and len(data) and isinstance(data[0], str | os.PathLike)) or is_paths(data):
        return draft_object(data, request)
    if (shards := as_shards(data, request)) and request.sharded:
        names, parts = draft_files(shards, request)
    else:
        check_indexable(shards)
        parts = [_draft(part, request) for part in data]
        names = [os.path.basename(split_query(str(p))[0]) if isinstance(p, str | os.PathLike) else "" for p in data]
    parts = [_refined(part, request) for part in parts]
    if request.split and any(request.split in part for part in parts):  # a plain source joins that split
        parts = [{request.split: part[None]} if list(part) == [None] else part for part in parts]
    return merge(parts if request.split else by_names(parts, names, request))


def _leaves(data: Any) -> Iterator[Any]:
    if isinstance(data, Mapping):
        for value in data.values():
            yield from _leaves(value)
    else:
        yield data
