"""The `data.yaml` of Ultralytics and Roboflow. Only its paths and names are read, and never its `download`."""

import os
import posixpath
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import yaml

from datamodules.discovery.class_tables import class_rule
from datamodules.discovery.detection.label_folders import (
    as_rule,
    classes_among,
    images_of,
    paired,
    strays,
    twin_of,
    unexcluded,
)
from datamodules.discovery.drafts import Draft, Found, Search, doubt, remarking
from datamodules.discovery.lists import draft_list
from datamodules.errors import DataError, DataNotFoundError, MissingFilesError, some
from datamodules.samples.manifest import Manifest, is_manifest
from datamodules.samples.patterns import escape
from datamodules.samples.request import Request
from datamodules.samples.table import Note, Paths
from datamodules.samples.targets import MAX_CLASS_INDEX
from datamodules.storage.names import suffix
from datamodules.storage.opening import open_files, open_parent
from datamodules.storage.stores import FileSystem, Store
from datamodules.tables.text import read_text


def settings_in(store: Store, key: str) -> dict[str, Any] | None:
    """None for any other YAML. All values stay text, so a class may be called `no` or `007`, and no tag is obeyed."""
    try:
        found = yaml.load(text := read_text(store, key), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        if "names:" not in text or "splits:" in text:
            return None
        raise DataError(f"{store.locate(key)} is not valid YAML ({error}). Correct it.") from None
    return found if isinstance(found, dict) and found.keys() & {"names", "nc"} and "backbone" not in found else None


def is_our_manifest(data: Any, request: Request) -> bool:
    """For detection, a YAML file may be YOLO's instead."""
    if isinstance(data, Manifest) or not request.objects or not is_manifest(data):
        return is_manifest(data)
    files, name = open_parent(os.fspath(data), request.storage_options)
    return files.kind(name) != "file" or settings_in(files, name) is None


def names_in(store: Store, key: str, settings: Mapping[str, Any], request: Search) -> Any:
    """The `classes` of a source."""
    names, count, where = settings.get("names"), settings.get("nc"), store.locate(key)
    if isinstance(names, str) and names:
        return class_rule(*next(_places(store, key, names, settings, request), (store, names)), request.reader.places)
    if isinstance(names, dict):
        names = [names.get(str(at)) for at in range(len(names))]
    elif not names and isinstance(count, str) and count.isdecimal() and len(count) <= len(str(MAX_CLASS_INDEX)):
        names = list(map(str, range(int(count))))
    if not names or not all(isinstance(name, str) for name in names):
        raise DataError(f"The `names` of {where} must be a list, or a name for each number from 0. Correct them.")
    if count and count != str(len(names)):
        raise DataError(f"{where} has {len(names)} `names`, but `nc` is not {len(names)}. Correct one of them.")
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({at})" for at, name in enumerate(names)]


def described(store: Store, keys: list[str], request: Search) -> tuple[str, dict[str, Any], Any]:
    """The YAML file among these, if any, with its settings, and the rule for the classes."""
    yamls = {key: found for key in keys if suffix(key) in ("yaml", "yml") and (found := settings_in(store, key))}
    if len(set(map(repr, yamls.values()))) > 1:
        raise DataError(f"{store.root} has {some(list(yamls))}, which differ. Pass one of them as `data`.")
    key, settings = next(iter(yamls.items()), ("", {}))
    classes = names_in(store, key, settings, request) if key else classes_among(store, keys, request)
    if classes or not isinstance(store, FileSystem) or not request.split_named(posixpath.basename(store.root)):
        return key, settings, classes
    above = request.reader.places.keep(open_parent(store.root, request.storage_options)[0])  # of one split's folder
    _, settings, classes = described(above, _top_files(above), request)
    return "", {name: settings[name] for name in settings.keys() & {"kpt_shape"}}, classes


def _top_files(store: Store) -> list[str]:
    return sorted(dict(store.folders([""])).get("", []))


def stated_splits(settings: Mapping[str, Any], request: Search) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for name, value in settings.items():
        entries = [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str)]
        if (split := request.split_named(name)) and (
            entries := [e for e in entries if e not in ("", "null", "~", "None")]
        ):
            found[split] = list(dict.fromkeys(found.get(split, []) + entries))
    return found


def draft_yolo(store: Store, key: str, settings: Mapping[str, Any], request: Search) -> Found:
    found, notes = Found(), [Note("read", f"{store.locate(key)}: YOLO's splits and classes")]
    rules = {"format": "yolo", "classes": names_in(store, key, settings, request)}
    for split, entries in stated_splits(settings, request).items():
        drafts = []
        for entry in entries:
            needed = split in ("train", "val") and request.split in (None, split)
            try:
                if place := next(_places(store, key, entry, settings, request), None):
                    drafts.append(_images(*place, replace(request, split=split)))
                    continue
            except MissingFilesError as error:  # COCO's list of test images comes without them
                if needed or error.files:
                    raise
            text = f"{store.locate(key)} gives {entry!r} for {split}, but no such images are there."
            if needed:
                raise DataNotFoundError(f"{text} Correct the path, or set `root` to the dataset's folder.")
            notes.append(Note("unused", f"{text} That split is left out.", serious=True))
        labelled = [_with_labels(draft, "kpt_shape" in settings, request) for draft in drafts]
        if any(has_labels for _, has_labels in labelled):
            drafts = [draft.but(**rules) for draft, _ in labelled]
        found |= {split: drafts} if drafts else {}
    return remarking(_apart(found, store.locate(key), request), notes)


def draft_images(store: Store, request: Search) -> Found | None:
    """A folder such as `images/train` that is given alone has its labels in `labels/train`, and its names by those."""
    above, images, below = f"{store.root}/".rpartition("/images/")
    if not images or not isinstance(store, FileSystem) or request.root is not None:
        return None
    top = request.reader.places.keep(open_files(above or "/", request.storage_options))
    if top.kind(twin_of(folder := f"images/{below}".rstrip("/"))) != "directory":
        return None
    _, settings, classes = described(top, _top_files(top), request)
    draft, labelled = _with_labels(_images(top, folder, request), "kpt_shape" in settings, request)
    return {None: [draft.but(format="yolo", classes=classes)]} if labelled else None


def _places(
    store: Store, key: str, entry: str, settings: Mapping[str, Any], request: Search
) -> Iterator[tuple[Store, str]]:
    """Where an entry leads, best first. Paths are often those of the author's machine, so their ends are tried too."""
    entry, top = (
        str(each).replace("\\", "/")
        for each in (entry, settings.get("path") if isinstance(settings.get("path"), str) else "")
    )
    here = posixpath.dirname(key)
    if request.root is not None:
        store, here, top = request.root, "", ""
    parts = [part for part in entry.split("/") if part not in ("", ".")]
    ends = ["/".join(parts[at:]) for at in range(len(parts)) if ".." not in parts[at:]]
    stated = [posixpath.join(here, os.path.expanduser(top), entry), posixpath.join(here, entry)]
    inside = [posixpath.join(here, end) for end in ends if end.count("/") or len(ends) == 1 or request.split_in(end)]
    # Roboflow's `../` is not true, and another dataset may lie there.
    for path in map(posixpath.normpath, inside + stated if "roboflow" in settings else stated + inside):
        if not path.startswith(("/", "../")) and path[1:2] != ":":
            if _is_there(store, path := "" if path == "." else path, request):
                yield store, path
        elif (
            isinstance(store, FileSystem)
            and not store.remote
            and os.path.exists(path := os.path.normpath(store.locate(path)))
        ):
            above, images, below = f"{path}/".rpartition("/images/")
            above, below = (above, f"images/{below}") if images else os.path.split(path)
            yield request.reader.places.keep(open_files(above)), below.rstrip("/")


def _is_there(store: Store, key: str, request: Search) -> bool:
    if isinstance(store, FileSystem):
        return store.kind(key) is not None
    listing = request.listing(store)
    return posixpath.basename(key) in listing.get(posixpath.dirname(key), ()) or any(
        f"{at}/".startswith(key and f"{key}/") for at in listing
    )


def _images(store: Store, key: str, request: Search) -> Draft:
    if key.lower().endswith(".txt"):
        (draft,) = draft_list(store, key, replace(request, objects=False, root=None).with_columns(split=None))[None]
        return draft
    return Draft({"root": store.root, "files": posixpath.join(escape(key), "**")})


def _with_labels(draft: Draft, keypoints: bool, request: Search) -> tuple[Draft, bool]:
    files = request.reader.rows(draft.source).files
    store, images = files.stores[0], images_of(files)
    if not store.lists_all and "table" in draft.source:  # a web server may list nothing
        pairs = {folder: twin_of(folder) for folder in images}
    else:
        others = unexcluded(store, request)
        pairs = paired(store, images, others, "txt", request)
        draft = draft.remarking(*strays(store, images, others, pairs, "txt") if "files" in draft.source else ())
    rule = {"folders": as_rule(pairs), "keypoints": keypoints}
    return draft.but(objects={key: value for key, value in rule.items() if value} or None), bool(pairs)


def _apart(found: Found, where: str, request: Search) -> Found:
    """Toy datasets give one folder for training and validation, and a score on that says nothing."""

    def paths(draft: Draft) -> set[str]:
        files = request.reader.rows(draft.source).files
        return set(Paths(files.take(request.reader.wanted(files))))

    def checked(draft: Draft, split: str) -> Draft:
        if not (both := trained & paths(draft)):
            return draft
        text = (
            f"{where} gives {len(both):,} images, such as {min(both)}, for both train and {split}. Correct it, or pass "
            "data={'train': ...} with this file, and hold some out with `val_split`."
        )
        return draft.remarking(doubt("without", ["train", None], text))

    trained = set().union(*map(paths, found.get("train", ())))
    return {
        split: [draft if split == "train" else checked(draft, str(split)) for draft in own]
        for split, own in found.items()
    }
