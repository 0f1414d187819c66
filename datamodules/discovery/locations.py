"""From a path or URL to sources: decides whether it is a folder, a list, an archive or a published layout."""

import posixpath
import re
from collections import Counter
from dataclasses import replace

from datamodules.discovery.captions import draft_captions
from datamodules.discovery.detection import folder as detection
from datamodules.discovery.drafts import Doubt, Draft, Found, Search, doubt, each, merge, remarking
from datamodules.discovery.folders import draft_folders, has_classes
from datamodules.discovery.glances import Group, glance, is_empty, standing_for
from datamodules.discovery.label_files import mentions, unlisted, with_label_files
from datamodules.discovery.layouts.common import draft_layout
from datamodules.discovery.lists import draft_list
from datamodules.discovery.masks import masks_among
from datamodules.discovery.members import with_members
from datamodules.discovery.name_patterns import with_cameras
from datamodules.discovery.side_images import companions
from datamodules.discovery.sidecars import with_asked_columns
from datamodules.discovery.unused_files import are_frames, as_patterns, other_formats, speaks_of_splits, unread_tables
from datamodules.errors import DataError, DataNotFoundError, MissingFilesError, NoLabelsError, some, suggest
from datamodules.samples import patterns
from datamodules.samples.masks import MASK
from datamodules.samples.places import File, Listing, by_pattern, check_indexable, check_link
from datamodules.samples.registry import providers
from datamodules.samples.table import Note, unused
from datamodules.storage import archives, parallel
from datamodules.storage.archives import Archive
from datamodules.storage.names import is_about_the_data, is_container, is_for_companions, stem, suffix
from datamodules.storage.opening import open_files, open_parent
from datamodules.storage.stores import FileSystem, Store
from datamodules.tables.cells import NUMBER, all_match
from datamodules.tables.reading import SUFFIXES

_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_LAYOUT_DEPTH = 2


def draft_location(location: str, request: Search) -> Found:
    places = request.reader.places
    if (fitting := by_pattern(location, request.storage_options, sharded=request.sharded)) and fitting.keys:
        files = places.keep(fitting.files)
        if all(map(request.is_media, fitting.keys)):
            return {None: [Draft({"root": files.root, "glob": fitting.pattern})]}
        keys, parts = _draft_each(files, fitting.keys, request)
        return merge(parts if request.split and "*" not in fitting.pattern else by_names(parts, keys, request))
    files, name = open_parent(location, request.storage_options)
    kind = None if fitting else files.kind(name)
    if kind == "directory":
        return _draft_folder(places.keep(open_files(location, request.storage_options)), request)
    if kind == "file":
        return merge(draft_files([(places.keep(files), name)], request)[1])
    check_link(files, name)
    near = [] if files.remote or files.kind("") is None else files.glob("*")
    raise DataNotFoundError(
        f"{files.locate(name)} does not exist.{suggest(name, [*near, *providers])} "
        "Give a folder, list, archive or URL, or the name of a registered dataset."
    )


def by_names(parts: list[Found], keys: list[str], request: Search) -> list[Found]:
    """Files that were given together are in the splits that their names speak of, if those differ."""
    splits = {request.split_of_file(key) for key in keys}
    if len({split or "train" for split in splits}) < 2:
        return parts
    request.check_one_val(keys, "`data`")
    return [_in_split(found, key, request, "train") for found, key in zip(parts, keys)]


def draft_files(files: list[File], request: Search) -> tuple[list[str], list[Found]]:
    """The names of the files that were looked at, which under ShardSampler are few, and what each holds."""

    def draft(looked: tuple[File, Group | None]) -> Found:
        (folder, name), group = looked
        try:
            return each(_draft_file(folder, name, request), lambda own: standing_for(own, group, request))
        except DataNotFoundError:
            if len(files) > 1 and is_empty(folder, name):
                return {}
            raise

    looked = glance(files, request, by_split=True)
    return [name for (_, name), _ in looked], list(parallel.each(draft, looked, "Indexing files"))


def _draft_each(files: FileSystem, keys: list[str], request: Search) -> tuple[list[str], list[Found]]:
    keys, parts = draft_files([(files, key) for key in keys], request)
    return keys, [each(part, _named_for_its_class) for part in parts] if _are_classes(parts, keys, request) else parts


def _are_classes(parts: list[Found], keys: list[str], request: Search) -> bool:
    """An archive is a folder, so archives of bare images with names of their own are class folders."""
    sources = [draft.source for part in parts for drafts in part.values() for draft in drafts]
    if request.target == "none" or request.split == "predict" or any(s.keys() & {"label", "table"} for s in sources):
        return False
    names = set(map(stem, keys))
    if any(is_container(name) or request.split_in(name) for name in names) or len(names) < 2:
        return False
    numbered = len({re.sub(r"\d+", "", name) for name in names}) == 1
    return not numbered or names <= set(request.classes) or all(re.fullmatch(r"n\d{8}", name) for name in names)


def _named_for_its_class(draft: Draft) -> Draft:
    return draft.but(label={"column": "<root>", "pattern": r"(?P<class>.+)\.", "as": "names"})


def _draft_file(files: FileSystem, name: str, request: Search) -> Found:
    if name.lower().endswith(archives.COMPRESSED_SUFFIXES):
        raise DataError(f"{files.locate(name)} cannot be read in place. Decompress it to a plain .tar, or use a .zip.")
    if name.lower().endswith(archives.SUFFIXES):
        archive, map_file = request.reader.places.keep(Archive(files, name)), f"{name[:-4]}_map.txt"
        if files.offers(map_file):
            return draft_list(files, map_file, replace(request, root=archive))
        return _draft_folder(archive, request)
    if request.is_media(name):
        return {None: [Draft({"root": files.root, "glob": name})]}
    if (found := draft_layout(files, [name], request, given=True)) is not None:
        return found
    if request.objects and (found := detection.draft_file(files, name, request)) is not None:
        return found
    if suffix(name) not in SUFFIXES:
        raise DataError(
            f"{files.locate(name)} is not a kind of file that lists {request.noun}. "
            f"Give a folder, a zip or tar file, or a list saved as {', '.join(SUFFIXES)}."
        )
    return draft_list(files, name, request)


def _draft_folder(store: Store, request: Search) -> Found:
    listing, media = request.listing(store), request.reader.media(store)
    shallow = [folder for folder in listing if folder.count("/") < _LAYOUT_DEPTH]
    others = sorted(key for key in patterns.keys_of(request.other_files(store)) if key.count("/") <= _LAYOUT_DEPTH)
    if (found := draft_layout(store, sorted(filter(None, shallow)) + others, request)) is not None:
        return found
    if request.objects and (found := detection.draft_folder(store, request)) is not None:
        return found
    metadata = [key for key in others if posixpath.basename(key).lower() in _METADATA]
    if metadata and request.layout != "folders" and (found := _draft_metadata(store, metadata, request)):
        return found
    packed = [key for key in others if key.lower().endswith((*archives.SUFFIXES, ".parquet"))]
    if isinstance(store, FileSystem) and not media and packed:
        return _draft_packed(store, packed, others, request)
    return _draft_files(store, request)


def _draft_metadata(store: Store, keys: list[str], request: Search) -> Found | None:
    """Hugging Face's table in the top folder or in each split's. None if it has no target, and so is like any list."""
    media = request.reader.media(store)
    optional = bool(media) and request.root is None
    request.check_one_val(keys, store.root)
    try:
        found = merge([_in_split(draft_list(store, key, request), key, request) for key in keys])
    except MissingFilesError:
        stems = {stem(name).lower() for names in media.values() for name in names}
        if optional and not any(suffix(key) == "parquet" or mentions(store, key, stems) for key in keys):
            return None
        raise
    drafts = [draft for drafts in found.values() for draft in drafts]
    if optional and all(_has_no_target(draft, request) for draft in drafts):
        return None
    if request.root is not None or request.linked:
        return found
    listed = [request.reader.rows(draft.source).files for draft in drafts]
    return remarking(found, unlisted(store, listed, request) + other_formats(store, media, found, request))


def _has_no_target(draft: Draft, request: Search) -> bool:
    """Whether a table lacks the masks or captions, or has only numbers such as sizes where the label would be."""
    if request.captions or MASK in request.linked:
        return ("caption" if request.captions else MASK) not in draft.source
    spare = [name for each in draft.doubts if isinstance(each.error, NoLabelsError) for name in each.choices]
    columns = [request.reader.rows(draft.source).table.text(name) for name in spare if isinstance(name, str)]
    return bool(columns) and all(all_match(column, f"{NUMBER}|") for column in columns)


def _draft_files(store: Store, request: Search) -> Found:
    frames = are_frames(store, request)
    samples = request.reader.media(store, frames=frames)
    masks = masks_among(store, samples, request) if MASK in request.linked else None
    apart = masks.apart if masks else companions(store, samples, request)
    if apart:
        left = {folder: sorted(set(names) - set(apart.get(folder, ()))) for folder, names in samples.items()}
        samples = {folder: names for folder, names in left.items() if names}
    if not samples:
        raise _nothing(store, request)
    base = Draft({"root": store.root}).but(frames=frames or None).ignoring(as_patterns(apart, samples))
    found, seen = draft_captions(store, samples, base, request) if request.captions else ({}, set[str]())
    if not found and isinstance(store, Archive) and not masks:
        found = with_members(store, samples, base, request)
    if not found:
        found = draft_folders(store, samples, base, request, unwrap=isinstance(store, Archive) or bool(masks))
        found = found if isinstance(store, Archive) else _with_members(store, samples, found, request)
        # Names that give the person leave nothing for a list to add.
        found, seen = with_label_files(store, each(found, lambda draft: with_cameras(draft, request)), request)
    found = each(found, lambda draft: with_asked_columns(store, draft, request))
    remarks = [*other_formats(store, samples, found, request), *unread_tables(store, found, seen, request)]
    if masks:
        return each(remarking(found, remarks), lambda draft: replace(draft, masks=masks.keys))
    return remarking(found, [*_companions_note(store, apart, found, request), *remarks])


def _with_members(store: Store, samples: Listing, found: Found, request: Search) -> Found:
    """Unpacked shards have their labels beside the images, where the folders give none."""
    if request.layout == "folders" or request.linked or request.split == "predict":
        return found
    tables, parts = {split: request.read(draft) for split, (draft,) in found.items()}, []
    for split, (draft,) in found.items():
        own = {} if has_classes(tables[split], tables, request) else with_members(store, samples, draft, request)
        parts.append({name or split: drafts for name, drafts in own.items()} or {split: [draft]})
    return merge(parts)


def _nothing(store: Store, request: Search) -> DataNotFoundError:
    kinds = Counter(suffix(name) for names in request.listing(store).values() for name in names).most_common()
    found = f", only {some([f'{count:,} .{kind}' for kind, count in kinds])}" if kinds else ""
    formats = " For other formats, give `pixels=Pixels(...)` `channels`, a `reader` or `suffixes`."
    return DataNotFoundError(
        f"{store.root} holds no {request.noun} ({', '.join(request.suffixes)}){found}. Point `data` at a folder with "
        f"one subfolder per class, or at a list of files.{formats * bool(kinds and not request.video)}"
    )


def _companions_note(store: Store, apart: Listing, found: Found, request: Search) -> list[Note]:
    if not (keys := sorted(key for key in patterns.keys_of(apart) if not request.excludes(store, key))):
        return []
    text = f"{len(keys):,} masks, depth maps or thumbnails of other images in {store.root} ({some(keys, 3)})."
    for draft in (found.get("train") or found.get(None) or [])[: request.split is None]:
        main = request.read(draft)
        if len(main.names) == 1 and main.written is None and (None in found or is_container(main.names[0])):
            raise DataError(
                f"There are {text} The other images are all in {main.names[0]!r}, so nothing gives their classes. "
                "Pass a list of labels as `data`, use SegmentationDataModule to learn the masks, or set target='none'."
            )
    return [unused(f"{text} If they are samples, pass layout='folders'.")]


def _draft_packed(files: FileSystem, keys: list[str], others: list[str], request: Search) -> Found:
    """A folder of archives, or of Parquet files as Hugging Face keeps them."""
    keys = [key for key in keys if suffix(key) != "parquet"] or keys
    folders = {posixpath.dirname(key) for key in keys if suffix(key) == "parquet"}
    if len(versions := {folder for folder in folders if not request.split_of_file(f"{folder}/")}) > 1:
        raise DataError(
            f"{files.root} has Parquet files in {some(sorted(versions))}, which may be versions of the same data. "
            "Pass one of these folders as `data`, or a list of them to join them."
        )
    request.check_one_val(keys, files.root)
    if masks := [key for key in keys if MASK in request.linked and is_for_companions(stem(key))]:
        raise DataError(
            f"{some(masks)} in {files.root} may hold the masks. Pass that as `masks`, and the images as `data`."
        )
    if not request.sharded:
        check_indexable([(files, key) for key in keys])
    found = merge([_in_split(part, key, request) for key, part in zip(*_draft_each(files, keys, request))])
    if None in found and "train" in found:
        odd = [key for key in keys if not request.split_of_file(key)]
        raise DataError(
            f"{some(odd)} in {files.root} has no split in its name, as the other files have. Pass `data` as a mapping "
            "from splits to files or patterns, such as {'train': 'train-*'}."
        )
    if compressed := [
        k for k in others if k.lower().endswith(archives.COMPRESSED_SUFFIXES) and not request.excludes(files, k)
    ]:
        text = f"{some(compressed)} in {files.root} cannot be read in place. Decompress it, or name it in `exclude`."
        # One that has a split's name, or is named as the others are, holds samples.
        shapes = {re.sub(r"\d+|\..*", "", posixpath.basename(key)) for key in keys}
        alike = any(
            request.split_of_file(k) or re.sub(r"\d+|\..*", "", posixpath.basename(k)) in shapes for k in compressed
        )
        found = remarking(found, [doubt("ignore", [compressed], text) if alike else unused(text)])
    lists = [key for key in sorted({*others} - {*keys}) if suffix(key) in SUFFIXES and not is_about_the_data(key)]
    lists = [key for key in lists if not request.excludes(files, key) and not key.endswith(("_map.txt", "_stats.json"))]
    drafts = [draft for drafts in found.values() for draft in drafts]
    stating = [key for key in lists if speaks_of_splits(key, request) and len(found) == 1 and not request.split]
    if stating and request.layout != "folders":
        text = (
            f"{some(stating)} beside the archives in {files.root} may hold splits. Pass the lists as a mapping from "
            "splits, with the archive as `root`. To put all the files in one split, pass layout='folders'."
        )
        return remarking(found, [doubt("ignore", [stating], text)])
    if not lists or request.target == "none" or request.split == "predict" or request.layout == "folders":
        return found
    tables = [request.read(draft) for draft in drafts]
    if any(table.written is not None for table in tables) or len({name for t in tables for name in t.names}) > 1:
        return found
    error = NoLabelsError(
        f"The archives in {files.root} have no labels, and {some(lists)} beside them may. Pass a list as `data`, with "
        "its archive as `root`, or pass layout='folders' to do without."
    )
    return remarking(found, [Doubt("ignore", [lists], error)])


def _in_split(found: Found, key: str, request: Search, otherwise: str | None = None) -> Found:
    """Give samples without a split the one in their file's name, as in `train-0001.tar` or `val/metadata.csv`."""
    named = request.split_in(posixpath.dirname(key)) or request.split_of_file(key) or otherwise
    return {split or named: drafts for split, drafts in found.items()}
