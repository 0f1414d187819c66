"""Labels that are a file for each image: which folder has those of which images, and what the classes are called."""

import os
import posixpath
import re
from collections import defaultdict
from typing import Any

from datamodules.discovery.class_tables import class_rule
from datamodules.discovery.drafts import Search
from datamodules.errors import DataError, some
from datamodules.samples import patterns
from datamodules.samples.classes import read_classes
from datamodules.samples.label_files import ENDINGS, label_folder, label_names
from datamodules.samples.places import Listing
from datamodules.samples.table import Note, Samples, iter_keys
from datamodules.storage.names import COMPANIONS, is_about_the_data, is_container, suffix
from datamodules.storage.stores import Store
from datamodules.tables.text import read_utf8

_NEUTRAL = COMPANIONS | {"ann", "anns", "anno", "annot", "annots", "bbox", "bboxes", "boxes", "xmls", "txts", "jsons"}
_NEUTRAL |= {*ENDINGS, *ENDINGS.values()}
_STARTS = {"yolo": rb"\A\s*\d+(\.0*)?[\s,]+[-.\d]", "voc": rb"(?i)<annotation[\s>]", "labelme": rb'"shapes"'}
_CLASS_FILE = r"(?i).*\.(names|labels)|(.*_)?(classes|class_names|labels)\.txt"
_GLANCED = 50


def unexcluded(store: Store, request: Search) -> Listing:
    """The files that are no images."""
    others = request.other_files(store)
    return {
        at: [n for n in names if not request.excludes(store, posixpath.join(at, n))] for at, names in others.items()
    }


def images_of(files: Samples) -> Listing:
    images = defaultdict(list)
    for folder, name in map(posixpath.split, map(os.fsdecode, iter_keys(files.keys))):
        images[folder].append(name)
    return images


def own_files(images: Listing, others: Listing, ending: str) -> Listing:
    """Those of `others` that have this ending and an image's name."""
    others = {folder: [name for name in names if suffix(name) == ending] for folder, names in others.items()}
    wanted = _names(ending, *images.values()) if any(others.values()) else set()
    found = {folder: [name for name in names if name.lower() in wanted] for folder, names in others.items()}
    return {folder: names for folder, names in found.items() if names}


def _names(ending: str, *images: list[str]) -> set[str]:
    return {name for names in images for image in names for name in label_names(image, ending)}


def are_in_format(store: Store, files: Listing, kind: str) -> bool:
    """By the first that holds anything. Files of an image's name may be captions, or a camera's notes."""
    keys = sorted(patterns.keys_of(files))
    texts = (read_utf8(store, key, "latin1").replace(b"\0", b"") for key in keys[:: len(keys) // _GLANCED + 1])
    first = next(filter(bytes.strip, texts), b"")
    return bool(re.search(_STARTS[kind], re.sub(rb"\A[\x80-\xff]+", b"", first)))


def _telling(folder: str, request: Search) -> tuple[str, ...]:
    """What a folder of images has in common with that of their labels, as `train_images` has with `labels/train`."""
    found = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\da-zA-Z_]+", folder)
    told = [word.lower() for word in found if word.lower() not in _NEUTRAL and not is_container(word)]
    return tuple(request.split_named(word) or word for word in told)


def twin_of(folder: str) -> str:
    """Where Ultralytics looks for the labels."""
    return re.sub(r"^(.*/|)images(?=/|$)", r"\1labels", folder)


def paired(store: Store, images: Listing, others: Listing, ending: str, request: Search) -> dict[str, str]:
    """The folder of labels for each folder of images that has one."""
    twins = {folder: twin_of(folder) for folder in images}
    if outside := [each for folder in images if folder.startswith(("/", "../")) for each in (folder, twins[folder])]:
        others = others | dict(store.folders(outside))
    labels = {folder: {name.lower() for name in names} for folder, names in own_files(images, others, ending).items()}
    alike = defaultdict(list)
    for folder in labels:
        alike[_telling(folder, request)].append(folder)
    pairs, owners = {}, dict[tuple[str, str], str]()
    for folder, names in images.items():
        wanted = _names(ending, names)
        near = [
            [twins[folder]],
            [folder],
            alike[_telling(folder, request)],
            alike[()],
            list(labels) * (len(images) == 1),
        ]
        found = next(filter(None, ([at for at in own if wanted & labels.get(at, set())] for own in near)), [])
        if len(found) > 1:
            raise DataError(
                f"The labels of {store.locate(folder)} could be in {some(sorted(found))}. Name the wrong ones in "
                "`exclude`. If those folders are splits, give the images the same folders."
            )
        for at in found:
            pairs[folder] = at
            if shared := [name for name in wanted & labels[at] if owners.setdefault((at, name), folder) != folder]:
                raise DataError(
                    f"{store.locate(posixpath.join(at, min(shared)))} could label an image in {folder!r} or in "
                    f"{owners[at, min(shared)]!r}. Give the labels the same folders as the images, or `exclude` one."
                )
    return pairs


def as_rule(pairs: dict[str, str]) -> dict[str, str]:
    """The `folders` of a manifest's `objects`, without the ends that both folders of a pair have."""

    def starts(images: list[str], labels: list[str]) -> tuple[str, str]:
        while images and labels and images[-1] == labels[-1]:
            images, labels = images[:-1], labels[:-1]
        return "/".join(images) or ".", "/".join(labels) or "."

    short = dict(starts(own.split("/"), other.split("/")) for own, other in sorted(pairs.items()) if own != other)
    if all(label_folder(own, short) == other for own, other in pairs.items()):
        return short
    return {own or ".": other or "." for own, other in sorted(pairs.items())}


def strays(store: Store, images: Listing, others: Listing, pairs: dict[str, str], ending: str) -> list[Note]:
    """Label files without an image. Beside as many images without a file, the names have come apart."""
    owners: Listing = defaultdict(list)
    for folder, labels in pairs.items():
        owners[labels] += images[folder]
    alone, bare = [], 0
    for folder, names in owners.items():
        own = [name for name in others.get(folder, ()) if suffix(name) == ending]
        wanted, present = _names(ending, names), {name.lower() for name in own}
        bare += sum(present.isdisjoint(label_names(name, ending)) for name in names)
        alone += [posixpath.join(folder, name) for name in own if name.lower() not in wanted]
    alone = [key for key in alone if not is_general(posixpath.basename(key))]
    text = f"{len(alone):,} label files in {store.root} have no image of their name: {some(sorted(alone))}."
    if min(len(alone), bare) > max(1, sum(map(len, owners.values())) / 10):
        raise DataError(
            f"{text} And {bare:,} images have no label file, so they would count as having no objects. Give each "
            "file its image's name, or name those files in `exclude`."
        )
    return [Note("unused", text, serious=bool(bare))] * bool(alone)


def is_general(name: str) -> bool:
    return bool(re.fullmatch(rf"{_CLASS_FILE}|(train|val|valid|test|trainval)\.txt", name)) or is_about_the_data(name)


def class_files(keys: list[str]) -> list[str]:
    return [key for key in keys if re.fullmatch(_CLASS_FILE, posixpath.basename(key))]


def classes_among(store: Store, keys: list[str], request: Search) -> dict[str, Any] | None:
    """The rule for the names of YOLO's classes, which may lie in each split's folder."""
    places = request.reader.places
    rules = [class_rule(store, key, places) for key in class_files(keys)]
    if len({tuple(read_classes(rule, places).names) for rule in rules}) > 1:
        raise DataError(
            f"{some(class_files(keys))} in {store.root} name different classes, so the numbers in the labels could "
            "mean either. Name the wrong ones in `exclude`, or pass each split's folder, as in data={'train': ...}."
        )
    return next(iter(rules), None)
