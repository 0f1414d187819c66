"""A folder or archive of images with their boxes. Each file that could hold boxes is used, or leaves a choice."""

import posixpath
from collections import defaultdict
from dataclasses import replace
from typing import Any

from datamodules.discovery.class_tables import class_rule
from datamodules.discovery.detection import documents, label_folders, yolo_yaml
from datamodules.discovery.drafts import Draft, Found, Search, each, merge, remarking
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
    years = {at.removesuffix("/ImageSets/Main") for at in others if at.endswith("/ImageSets/Main") and others[at]}
    if len(years) > 1:  # each year of VOC has its own lists
        alone = (replace(request, excluded=request.excluded | years - {year}) for year in sorted(years))
        return merge([draft_folder(store, each) or {} for each in alone]) or None
    own = {kind: label_folders.own_files(images, others, ending) for kind, ending in ENDINGS.items()}
    kinds = {kind: files for kind, files in own.items() if files and label_folders.are_in_format(store, files, kind)}
    alike = {kind: patterns.keys_of(files) for kind, files in own.items()}  # one alone may be so by chance
    taken = {key for kind, files in alike.items() if kind in kinds or len(files) > 1 for key in files}
    keys = sorted(key for key in patterns.keys_of(others) if key not in taken and not is_about_the_data(key))
    chosen = request.layout if request.layout != "folders" else None
    endings = _DOCUMENTS if kinds or own["yolo"] else (*_DOCUMENTS, "txt")
    sources = {
        key: source
        for key in (documents.without_other_tasks(keys) if chosen not in ENDINGS else ())
        if suffix(key) in endings and (source := documents.boxes_source(store, key, request))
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
        return yolo_yaml.draft_images(store, request)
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
    if named := [key for key in keys if key.endswith("class-descriptions-boxable.csv")]:  # Open Images has codes
        classes = class_rule(store, named[0], request.reader.places)
        found = each(found, lambda draft: draft.but(classes=classes))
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
    key, settings, classes = yolo_yaml.described(store, keys, request) if kind == "yolo" else ("", {}, None)
    if yolo_yaml.stated_splits(settings, request):
        return yolo_yaml.draft_yolo(store, key, settings, request)
    rules, objects = (
        {"format": kind, "classes": classes},
        dict[str, Any](keypoints=True) if "kpt_shape" in settings else {},
    )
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
    by_box = any("format" not in draft.source and "objects" in draft.source for own in found.values() for draft in own)
    way = " They are left out. To keep one as having no objects, give it a row with no box." * by_box
    serious = by_box or len(splits) > len(stated)
    return remarking(found, [Note("unused", note.text + way, serious) for note in notes if isinstance(note, Note)])
