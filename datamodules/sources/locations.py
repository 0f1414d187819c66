"""From a path or URL to samples: decides whether it is a folder, a list, an archive or a known layout."""

import os
import posixpath
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from braceexpand import braceexpand

from datamodules.errors import DataError, DataNotFoundError, some, suggest
from datamodules.sources import archives, waiting
from datamodules.sources.addresses import is_url, is_web, split_query, with_slashes
from datamodules.sources.archives import Archive
from datamodules.sources.cameras import with_cameras
from datamodules.sources.companions import other_versions, without_companions
from datamodules.sources.folders import read_tree, scan
from datamodules.sources.label_files import unlisted, with_label_files
from datamodules.sources.leftovers import has_gifs_for_frames, skipped_media, unread_files, without_previews
from datamodules.sources.linking import MASK, read_with_masks
from datamodules.sources.lists.reading import SUFFIXES, read_list
from datamodules.sources.names import is_container, suffix
from datamodules.sources.opening import open_files, open_parent
from datamodules.sources.registry import providers
from datamodules.sources.request import Found, Request
from datamodules.sources.samples import Note, concatenate, from_names, noting, passed_over
from datamodules.sources.shards import read_webdataset
from datamodules.sources.stores import FileSystem, Store

_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_LAYOUT_DEPTH = 2


def read_location(location: str, request: Request) -> Found:
    files, name = open_parent(location, request.storage_options)
    path, query = split_query(location if is_url(location) else with_slashes(location))
    start = re.search(r"(?:^|(?<=/))[^/]*[*{].*", path)
    kind = None if start and is_web(path) else files.kind(name)
    if kind == "directory":
        return _read_folder(open_files(location, request.storage_options), request)
    if kind == "file":
        return _read_file(files, name, request)
    if start:
        files = open_files(path[: start.start()] + query or ".", request.storage_options)
        names = [
            key for pattern in braceexpand(start[0]) for key in (files.glob(pattern) if "*" in pattern else [pattern])
        ]
        if absent := [
            key for key, kind in zip(names, waiting.each(files.kind, names, "Finding files")) if kind != "file"
        ]:
            raise DataNotFoundError(f"{path} names {some(absent)}, which is not a file. Correct the pattern.")
        if names:
            if all(map(request.is_media, names)):
                return {None: from_names(files, names, None)}
            parts = _read_each(files, names, request)
            return merge(parts if request.split and "*" not in start[0] else by_names(parts, names, request))
    _check_link(files, name)
    near = [] if files.remote or files.kind("") is None else files.glob("*")
    raise DataNotFoundError(
        f"{files.locate(name)} does not exist.{suggest(name, [*near, *providers])} "
        "Give a folder, list, archive or URL, or the name of a registered dataset."
    )


def open_root(location: str, options: Mapping[str, Any]) -> Store:
    files, name = open_parent(location, options)
    packed = name.lower().endswith(archives.SUFFIXES)
    if (packed or files.lists_all) and files.kind(name) is None:
        _check_link(files, name)
        raise DataNotFoundError(f"root={location!r} does not exist. Give the folder that holds the listed files.")
    return Archive(files, name) if packed else open_files(location, options)


def _check_link(files: FileSystem, name: str) -> None:
    """For a name that is neither a file nor a folder."""
    if not files.remote and os.path.islink(path := files.locate(name)):
        raise DataNotFoundError(
            f"{path} is a link to {os.readlink(path)}, which is missing or leads in a circle. Correct the link."
        )


def merge(parts: list[Found]) -> Found:
    splits = dict.fromkeys(split for part in parts for split in part)
    return {split: concatenate([part[split] for part in parts if split in part]) for split in splits}


def by_names(parts: list[Found], keys: list[str], request: Request) -> list[Found]:
    """Files that were given together are in the splits that their names speak of, if those differ."""
    splits = {request.split_of_file(key) for key in keys}
    if len({split or "train" for split in splits}) < 2:
        return parts
    request.check_one_val(keys, "`data`")
    return [_in_split(found, key, request, "train") for found, key in zip(parts, keys)]


def _read_each(files: FileSystem, keys: list[str], request: Request) -> list[Found]:
    return list(waiting.each(lambda key: _read_file(files, key, request), keys, "Indexing files"))


def _read_file(files: FileSystem, name: str, request: Request) -> Found:
    if name.lower().endswith(archives.COMPRESSED_SUFFIXES):
        raise DataError(f"{files.locate(name)} cannot be read in place. Decompress it to a plain .tar, or use a .zip.")
    if name.lower().endswith(archives.SUFFIXES):
        archive, map_file = Archive(files, name), f"{name[:-4]}_map.txt"
        if files.offers(map_file):
            return read_list(files, map_file, replace(request, root=archive))
        return _read_folder(archive, request)
    if request.is_media(name):
        return {None: from_names(files, [name], None)}
    if request.layout and request.layout in request.layouts:
        return request.layouts[request.layout].read(files, [name], request)
    if (found := _read_layout(files, [name], request)) is not None:
        return found
    if suffix(name) not in SUFFIXES:
        raise DataError(
            f"{files.locate(name)} is not a kind of file that lists {request.noun}. "
            f"Give a folder, a zip or tar file, or a list saved as {', '.join(SUFFIXES)}."
        )
    return read_list(files, name, request)


def _read_folder(store: Store, request: Request) -> Found:
    listing = dict(store.folders())
    shallow = [folder for folder in listing if folder.count("/") < _LAYOUT_DEPTH]
    others = sorted(posixpath.join(f, name) for f in shallow for name in listing[f] if not request.is_media(name))
    if (found := _read_layout(store, sorted(filter(None, shallow)) + others, request)) is not None:
        return found
    if request.layout and request.layout in request.layouts:
        pattern = request.layouts[request.layout].marker
        raise DataNotFoundError(f"layout={request.layout!r} needs a file named like {pattern} in {store.root}.")
    metadata = [key for key in others if posixpath.basename(key).lower() in _METADATA]
    if metadata and request.layout != "folders":
        found = _read_metadata(store, metadata, request)
        unread = [*unlisted(store, listing, found, request), *skipped_media(store, listing, request, frames=False)]
        return noting(found, unread) if request.root is None and not request.linked else found
    packed = [key for key in others if key.lower().endswith((*archives.SUFFIXES, ".parquet"))]
    if isinstance(store, FileSystem) and not any(map(request.is_media, _names(listing))) and packed:
        found = _read_packed(store, packed, request)
        left = [key for key in others if key.lower().endswith(archives.COMPRESSED_SUFFIXES)]
        if request.target != "none" and not any(len(t.names) > 1 or t.written is not None for t in found.values()):
            left += [key for key in others if suffix(key) in ("csv", "tsv", "json", "jsonl", "txt")]
        fix = "A list must be given as `data`, with its archive as `root`, and an archive must not be compressed."
        return noting(found, [passed_over(f"Not reading {some(left)} in {store.root}. {fix}")] * bool(left))
    return _read_files(store, listing, request)


def _read_files(store: Store, listing: dict[str, list[str]], request: Request) -> Found:
    listing, previews = without_previews(store, listing, request)
    if has_gifs_for_frames(store, listing, request):
        request = replace(request, gifs=False)
    frames = request.video and not any(map(request.is_media, _names(listing)))
    skipped = skipped_media(store, listing, request, frames=frames) + previews
    listing, companions = without_companions(store, listing, request)
    skipped += other_versions(store, listing, request)
    if isinstance(store, Archive) and (found := read_webdataset(store, listing, request)) is not None:
        return noting(found, [*skipped, *companions])
    if MASK in request.linked:
        return noting(read_with_masks(store, listing, request), skipped)
    folders = read_tree(store, scan(store, request, listing), request, unwrap=isinstance(store, Archive))
    if request.retrieval:  # names that give the person leave nothing for a list to add
        named = {split: with_cameras(table, request) for split, table in folders.items()}
        folders |= {split: table for split, table in named.items() if "camera" in table.columns}
    found = with_label_files(store, listing, folders, request)
    main = found.get("train") or found.get(None)
    if (
        companions
        and main
        and request.split is None
        and len(main.names) == 1
        and main.written is None
        and (None in found or is_container(main.names[0]))
    ):
        raise DataError(
            f"{companions[0].text} The other images are all in {main.names[0]!r}, so nothing gives their classes. "
            "Pass a list of labels as `data`, use SegmentationDataModule to learn the masks, or set target='none'."
        )
    return noting(found, [*skipped, *companions, *unread_files(store, listing, found, request)])


def _read_packed(files: FileSystem, keys: list[str], request: Request) -> Found:
    """A folder of archives, or of Parquet files as Hugging Face keeps them."""
    keys = [key for key in keys if suffix(key) != "parquet"] or keys
    folders = {posixpath.dirname(key) for key in keys if suffix(key) == "parquet"}
    if len(versions := {folder for folder in folders if not request.split_of_file(f"{folder}/")}) > 1:
        raise DataError(
            f"{files.root} has Parquet files in {some(sorted(versions))}, which may be versions of the same data. "
            "Pass one of these folders as `data`, or a list of them to join them."
        )
    request.check_one_val(keys, files.root)
    found = merge([_in_split(part, key, request) for part, key in zip(_read_each(files, keys, request), keys)])
    if None in found and "train" in found:
        odd = [key for key in keys if not request.split_of_file(key)]
        raise DataError(
            f"{some(odd)} in {files.root} has no split in its name, as the other files have. Pass `data` as a mapping "
            "from splits to files or patterns, such as {'train': 'train-*'}."
        )
    return found


def _read_metadata(store: Store, keys: list[str], request: Request) -> Found:
    """Hugging Face's ImageFolder: a table in the top folder or in each split's."""
    request.check_one_val(keys, store.root)
    return merge([_in_split(read_list(store, key, request), key, request) for key in keys])


def _in_split(found: Found, key: str, request: Request, otherwise: str | None = None) -> Found:
    """Give samples without a split the one in their file's name, as in `train-0001.tar` or `val/metadata.csv`."""
    named = request.split_in(posixpath.dirname(key)) or request.split_of_file(key) or otherwise
    return {split or named: samples for split, samples in found.items()}


def _read_layout(store: Store, keys: list[str], request: Request) -> Found | None:
    chosen = request.layout in request.layouts
    matches = {}
    for name, layout in request.layouts.items():
        if chosen and name != request.layout:
            continue
        marked = [key for key in keys if re.fullmatch(layout.marker, posixpath.basename(key), re.I)]
        if layout.confirm and not chosen:
            marked = [key for key in marked if layout.confirm(store, key)]
        if marked:
            matches[name] = marked
    if request.layout == "folders" or not matches:
        return None
    if len(matches) > 1:
        raise DataError(
            f"{store.root} has the files of {' and '.join(matches)}. Choose one, as in layout={min(matches)!r}."
        )
    name, marked = matches.popitem()
    note = Note("read", f"{store.root}: the layout {name}, from {some(marked, 3)}")
    return noting(request.layouts[name].read(store, marked, request), [note])


def _names(listing: dict[str, list[str]]) -> Any:
    return (name for files in listing.values() for name in files)
