"""A folder or archive of images with their boxes. Each file that could hold boxes is used, or leaves a choice."""

import posixpath
from collections import defaultdict
from dataclasses import replace
from typing import Any

from datamodules.discovery.detection import documents, label_folders, yolo_yaml
from datamodules.discovery.drafts import Draft, Found, Search, each, remarking
from datamodules.discovery.folders import one_or_all
from datamodules.discovery.label_files import unlisted, with_label_files
from datamodules.discovery.unused_files import as_patterns, other_formats, unread_tables
from datamodules.errors import DataError, DataNotFoundError, some
from datamodules.samples import patterns
from datamodules.samples.label_files import ENDINGS
from datamodules.samples.places import Listing
from datamodules.samples.schema import LOCATION
from datamodules.samples.table import Note
from datamodules.storage.names import is_about_the_data, is_for_companions, stem, suffix, words
from datamodules.storage.stores import Store

_DOCUMENTS = "json", "xml", "csv", "tsv", "jsonl", "ndjson", "parquet"
_FEW_FOLDERS = 3


def draft_file(store: Store, key: str, request: Search) -> Found | None:
    """None for a table or a list."""
    if suffix(key) not in ("yaml", "yml"):
        return documents.draft_given(store, key, request)
    settings = yolo_yaml.settings_in(store, key) or {}
    if yolo_yaml.stated_splits(settings, request):
        return yolo_yaml.draft_yolo(store, key, settings, request)
    return draft_folder(store, replace(request, layout="yolo"))


def draft_folder(store: Store, request: Search) -> Found | None:
    """None if nothing in it holds boxes."""
    media = request.reader.media(store)
    if request.split == "predict" or not (media or request.root):
        return None
    images = {at: names for at, names in media.items() if not is_for_companions(at)} or media
    images = {at: names for at, names in images.items() if not request.excludes(store, at)}
    others = label_folders.unexcluded(store, request)
    own = {kind: label_folders.own_files(images, others, ending) for kind, ending in ENDINGS.items()}
    kinds = {kind: files for kind, files in own.items() if files and label_folders.are_in_format(store, files, kind)}
    taken = {key for files in own.values() for key in patterns.keys_of(files)}
    keys = sorted(key for key in patterns.keys_of(others) if key not in taken and not is_about_the_data(key))
    chosen = request.layout if request.layout != "folders" else None
    sources = {
        key: source
        for key in (documents.without_other_tasks(keys) if chosen not in ENDINGS else ())
        if suffix(key) in _DOCUMENTS and (source := documents.boxes_source(store, key, request))
    }
    offered = {kind: min(patterns.keys_of(files)) for kind, files in kinds.items()}
    offered |= {documents.layout_of(source): key for key, source in reversed(sources.items())}
    if not offered and own["yolo"]:  # reading them names what is wrong
        offered = {"yolo": ""}
    if chosen and chosen not in offered:
        raise DataNotFoundError(f"layout={chosen!r}, but {store.root} has no such labels. Leave `layout` unset.")
    if not chosen and len(offered) > 1:
        forms = some([f"{kind} ({key})" for kind, key in offered.items()])
        raise DataError(f"{store.root} has boxes in several forms: {forms}. Choose one, as in layout={min(offered)!r}.")
    if (kind := chosen or next(iter(offered), None)) is None:
        return None
    # What is no list of splits or groups is hidden from the search for those.
    plain = replace(request, objects=False, excluded=request.excluded | {*sources, *_no_lists(keys, own)})
    plain = replace(
        plain, columns={role: name for role, name in request.columns.items() if role in ("split", "group", "fold")}
    )
    if kind in ENDINGS:
        return _draft_label_files(store, images, kind, keys, request, plain)
    found = documents.draft_documents(
        store, {k: s for k, s in sources.items() if documents.layout_of(s) == kind}, request
    )
    return found if request.root else _with_other_images(store, images, _divided_by_lists(store, found, plain), request)


def _no_lists(keys: list[str], own: dict[str, Listing]) -> list[str]:
    """Files of classes, label files without an image, and VOC's lists for its other tasks and for each class."""

    def is_for_another_task(key: str) -> bool:
        sets = posixpath.dirname(key).lower().partition("imagesets/")[2]
        return bool(sets) and has_main and (sets != "main" or len(words(stem(key))) > 1)

    has_main = any("imagesets/main/" in key.lower() for key in keys)
    strays = [
        key
        for kind, ending in ENDINGS.items()
        for key in keys
        if suffix(key) == ending and posixpath.dirname(key) in own[kind]
    ]
    strays = [key for key in strays if not label_folders.is_general(posixpath.basename(key))]
    skipped = set(keys) - set(documents.without_other_tasks(keys))
    return [*label_folders.class_files(keys), *strays, *skipped, *filter(is_for_another_task, keys)]


def _by_split(store: Store, folders: dict[str, str | None], request: Search) -> Found:
    """A source for the images in the folders of each split."""
    media, chosen = request.reader.media(store), defaultdict(list)
    for folder, split in sorted(folders.items(), key=lambda item: (request.splits.index(item[1] or "train"), item[0])):
        chosen[split].append(folder)

    def files(own: list[str]) -> list[str]:
        if len(own) <= _FEW_FOLDERS:
            return [posixpath.join(patterns.escape(folder), "*") for folder in own]
        rest = media.keys() - set(own)
        return as_patterns({at: media[at] for at in own}, {at: media[at] for at in rest})

    return {split: [Draft({"root": store.root, "files": one_or_all(files(own))})] for split, own in chosen.items()}


def _draft_label_files(
    store: Store, images: Listing, kind: str, keys: list[str], request: Search, plain: Search
) -> Found:
    candidates = [key for key in keys if kind == "yolo" and suffix(key) in ("yaml", "yml")]
    yamls = {key: settings for key in candidates if (settings := yolo_yaml.settings_in(store, key))}
    if len(set(map(repr, yamls.values()))) > 1:
        raise DataError(f"{store.root} has {some(list(yamls))}, which differ. Pass one of them as `data`.")
    rules, objects = dict[str, Any](format=kind), dict[str, Any]()
    for key, settings in list(yamls.items())[:1]:
        if yolo_yaml.stated_splits(settings, request):
            return yolo_yaml.draft_yolo(store, key, settings, request)
        rules["classes"] = yolo_yaml.names_in(store, key, settings, request)
        objects |= {"keypoints": True} if "kpt_shape" in settings else {}
    if kind == "yolo" and not yamls:
        rules["classes"] = label_folders.classes_among(store, keys, request)
    others = label_folders.unexcluded(store, request)
    if not (pairs := label_folders.paired(store, images, others, ENDINGS[kind], request)):
        raise DataError(
            f"{store.root} has .{ENDINGS[kind]} files with the names of its images, but their folders do not show "
            "which belong together. Put each beside its image, or give `images` and `labels` the same subfolders."
        )
    objects |= {"folders": rule} if (rule := label_folders.as_rule(pairs)) else {}
    request.check_one_val([f"{folder}/" for folder in images], store.root)
    splits = {
        at: request.split_of_file(f"{at}/") or request.split_of_file(f"{labels}/") for at, labels in pairs.items()
    }
    apart = {at: names for at, names in request.reader.media(store).items() if at not in images}
    found = each(_by_split(store, splits, request), lambda draft: draft.ignoring(as_patterns(apart, images)))
    found, seen = with_label_files(store, found, plain)
    remarks = [
        *label_folders.strays(store, images, others, pairs, ENDINGS[kind]),
        *other_formats(store, images, found, plain),
        *unread_tables(store, found, seen, plain),
    ]
    labelled = {split for split, drafts in found.items() if _has_label_files(drafts[0], others, pairs, kind, request)}
    found = {
        split: [draft.but(**rules, objects=objects or None) if split in labelled else draft for draft in drafts]
        for split, drafts in found.items()
    }
    return _with_other_images(store, images, remarking(found, remarks), request)


def _has_label_files(draft: Draft, others: Listing, pairs: dict[str, str], kind: str, request: Search) -> bool:
    """VOC lists its test images, but keeps their labels to itself."""
    images = label_folders.images_of(request.reader.rows(draft.source).files)
    folders = {pairs[folder] for folder in images if folder in pairs}
    return bool(label_folders.own_files(images, {at: others[at] for at in folders}, ENDINGS[kind]))


def _divided_by_lists(store: Store, found: Found, request: Search) -> Found:
    """Lists beside one file of boxes may say which of its images are in which split, or belong together."""
    if list(found) not in ([None], ["train"]) or len(drafts := next(iter(found.values()))) > 1 or drafts[0].doubts:
        return found
    (whole,) = drafts
    images = whole if "format" in whole.source else whole.but(objects=None)
    divided, _ = with_label_files(store, {split: [images] for split in found}, request)

    def restored(draft: Draft) -> Draft:
        if draft.source["table"] == whole.source["table"]:
            return draft.but(objects=whole.source.get("objects"))
        only = {key: rule for key, rule in draft.source.items() if key in LOCATION and key != "root"}
        return whole.but(only=only).remarking(*draft.notes, *draft.doubts)

    return each(divided, restored)


def _with_other_images(store: Store, images: Listing, found: Found, request: Search) -> Found:
    """A split's folder that nothing labels is for prediction, or else refused later. Any other is left out."""
    listed = [request.reader.rows(draft.source).files for drafts in found.values() for draft in drafts]
    touched = {folder for files in listed for folder in label_folders.images_of(files)}
    splits = {folder: request.split_of_file(f"{folder}/") for folder in images.keys() - touched}
    stated = {folder: split for folder, split in splits.items() if split and split not in found and not request.split}
    found = found | _by_split(store, dict(stated), request)
    listed = [request.reader.rows(draft.source).files for drafts in found.values() for draft in drafts]
    masks = frozenset(request.reader.media(store).keys() - images.keys())
    notes = unlisted(store, listed, replace(request, excluded=request.excluded | masks))
    return remarking(
        found, [note._replace(serious=len(splits) > len(stated)) for note in notes if isinstance(note, Note)]
    )
