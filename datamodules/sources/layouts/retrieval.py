"""Metric-learning and re-identification benchmarks, and PyRetri's files."""

import functools
import posixpath
import re
from dataclasses import replace

import numpy as np

from datamodules.errors import DataError, some
from datamodules.sources.cameras import PERSON_AND_CAMERA, camera_number
from datamodules.sources.layouts import landmarks
from datamodules.sources.layouts.common import beside, boxes, files_beside, listed, read_pickle
from datamodules.sources.lists.reading import read_list, with_columns
from datamodules.sources.matching import clean_path
from datamodules.sources.names import stem
from datamodules.sources.request import Found, Layout, Request
from datamodules.sources.samples import Samples, from_names
from datamodules.sources.stores import Store
from datamodules.sources.text import read_fields, read_lines

_NUMBERED = r"(\d+)[\s,;]+(.+)"
_CUB_TRAINING_CLASSES = 100
_MARKET_FOLDERS = {"bounding_box_train": "train", "query": "query", "bounding_box_test": "gallery"}
_VERI_FOLDERS = {"image_train": "train", "image_query": "query", "image_test": "gallery"}
_MSMT_LINE = r"(\S*?\d+_\d+_(\d+)_\S+)\s+(\d+)"
_REID_LISTS = {"train_names": "train", "query_names": "query", "test_names": "gallery"}


def _cub200(store: Store, keys: list[str], request: Request) -> Found:
    """Metric learning trains on the first hundred species and searches among the rest."""

    def by_id(name: str, ids: list[str] | None = None) -> dict[str, str]:
        key = beside(store, keys[0], name)
        table = {row[0]: row[1] for row in read_fields(store, key, _NUMBERED, "id value")}
        if absent := [wanted for wanted in ids or [] if wanted not in table]:
            raise DataError(f"{store.locate(key)} has no line for the id {some(absent)}. Copy it again.")
        return table

    paths = by_id("images.txt")
    labels = by_id("image_class_labels.txt", list(paths))
    names = by_id("classes.txt", list(labels.values()))
    samples = listed(store, keys[0], request, list(paths.values()), [names[labels[image]] for image in paths])
    if "bounding_boxes.txt" in files_beside(store, keys[0]):
        lines = by_id("bounding_boxes.txt", list(paths))
        box = boxes([re.split(r"[\s,;]+", lines[image]) for image in paths])
        samples = samples.with_columns(box=np.hstack([box[:, :2], box[:, :2] + box[:, 2:]]))
    training = np.array([int(labels[image]) <= _CUB_TRAINING_CLASSES for image in paths])
    return {"train": samples.take(training), "test": samples.take(~training)}


def _sop(store: Store, keys: list[str], request: Request) -> Found:
    request = with_columns(request, path="path", label="class_id")
    return {stem(key).lower().removeprefix("ebay_"): read_list(store, key, request)[None] for key in keys}


def _inshop(store: Store, keys: list[str], request: Request) -> Found:
    return read_list(store, keys[0], replace(request, root=request.root or store))


def _id_lists(store: Store, keys: list[str], request: Request) -> Found:
    """`query.txt` with `query_id.txt`, line for line."""
    found: Found = {}
    for key in keys:
        split = stem(key).lower().removesuffix("_id")
        paths_key = beside(store, key, f"{split}.txt")
        paths, labels = ([line for _, line in read_lines(store, name)] for name in (paths_key, key))
        if len(paths) != len(labels):
            raise DataError(f"{store.locate(key)} has {len(labels)} ids for {len(paths)} paths. Give one for each.")
        found[split] = listed(store, paths_key, request, paths, labels)
    return found


def _with_identities(samples: Samples) -> Samples:
    """Read person and camera from names such as `0002_c1s1_000451_03.jpg`."""
    keys = [samples.key(row) for row in range(len(samples))]
    matches = [re.search(PERSON_AND_CAMERA, key) for key in keys]
    if odd := [key for key, match in zip(keys, matches) if not match]:
        raise DataError(
            f"{some(odd)} in {samples.stores[0].root} is not named `person_cCAMERA...`. Rename or remove it."
        )
    people, cameras = zip(*(match.groups() for match in matches if match))
    return from_names(samples.stores[0], keys, people).with_columns(camera=list(map(int, cameras)))


def _reid(folders: dict[str, str], store: Store, keys: list[str], request: Request) -> Found:
    found: Found = {}
    if lists := [key for key in keys if stem(key).lower() in _REID_LISTS]:
        for key in lists:
            paths = [line for _, line in read_lines(store, key)]
            found[_REID_LISTS[stem(key).lower()]] = _with_identities(listed(store, key, request, paths, None))
        return found
    for folder, files in store.folders():
        split = folders.get(posixpath.basename(folder).lower())
        paths = sorted(posixpath.join(folder, name) for name in files if request.is_media(name))
        if split and paths and posixpath.dirname(folder) == posixpath.dirname(keys[0]):
            found[split] = _with_identities(from_names(store, paths, None))
    return found


def _msmt17(store: Store, keys: list[str], request: Request) -> Found:
    """Training and test people are both numbered from 0, so the former get names of their own."""
    if len(versions := {posixpath.dirname(key) for key in keys}) > 1:
        raise DataError(f"{store.root} has MSMT17's lists in {some(sorted(versions))}. Pass one of them as `data`.")
    found: Found = {}
    for key in keys:
        split = stem(key).lower().removeprefix("list_")
        part = "train" if split in ("train", "val") else "test"
        if not (rows := read_fields(store, key, _MSMT_LINE, "0000/0000_000_01_0303morning_0015_0.jpg 0")):
            continue
        paths = [clean_path(path) for path, *_ in rows]
        folders = [posixpath.join("" if request.root else posixpath.dirname(key), n) for n in (part, f"mask_{part}_v2")]
        firsts = {posixpath.dirname(f"{folder}/{paths[0]}"): folder for folder in folders}
        folder = next((firsts[first] for first, files in (request.root or store).folders(list(firsts)) if files), "")
        people = [f"{'train_' * (part == 'train')}{int(person):04}" for *_, person in rows]
        samples = listed(store, key, request, [posixpath.join(folder, path) for path in paths], people)
        found[split] = samples.with_columns(camera=[int(camera) for _, camera, _ in rows])
    return found


def _pyretri_split(store: Store, keys: list[str], request: Request) -> Found:
    if len(keys) > 1:
        raise DataError(f"{store.root} has the split files {some(keys)}. Pass one of them as `data`.")
    rows = read_fields(store, keys[0], r"(.+?)[\s,;]+([01])", "path, then 0 for a query or 1 for the gallery")
    paths = [clean_path(path) for path, _ in rows]
    labels = [posixpath.basename(posixpath.dirname(path)) for path in paths]
    if len(set(labels)) == 1:
        raise DataError(
            f"{store.locate(keys[0])} has every image in {labels[0]!r}, so it gives no classes. "
            "For Oxford or Paris, pass the ground-truth folder as `data` and the images as `root`."
        )
    samples = listed(store, keys[0], request, paths, labels)
    is_query = np.array([flag == "0" for _, flag in rows])
    return {"query": samples.take(is_query), "gallery": samples.take(~is_query)}


def _pyretri_manifest(store: Store, keys: list[str], request: Request) -> Found:
    """PyRetri's "data json" is a pickle. Its `label_idx` differs between files, so names are used."""
    found: Found = {}
    for key in keys:
        try:
            records = read_pickle(store, key)["info_dicts"]
            paths, labels = ([str(record[field]) for record in records] for field in ("path", "label"))
        except (KeyError, TypeError) as error:
            raise DataError(f"{store.locate(key)} is not a PyRetri manifest ({error!r}). Make it again.") from None
        if any("query_name" in record for record in records):
            raise DataError(
                f"{store.locate(key)} lists Oxford queries but not their matches. "
                "Pass the ground-truth folder as `data` and the images as `root`."
            )
        samples = listed(store, key, request, paths, labels)
        if any("cam" in record for record in records):
            # PyRetri keeps one digit of the camera, so a name that holds it in full comes first.
            named = [re.search(PERSON_AND_CAMERA, clean_path(path)) for path in paths]
            cameras = [name["camera"] if name else str(record.get("cam", "")) for name, record in zip(named, records)]
            samples = samples.with_columns(camera=list(map(camera_number, cameras)))
        if any("bbox" in record for record in records):
            samples = samples.with_columns(box=boxes([record.get("bbox") for record in records]))
        found[next((split for split in ("query", "gallery") if split in stem(key).lower()), None)] = samples
    return found


def _is_pickle(store: Store, key: str) -> bool:
    start = store.read(key)
    return start.startswith(b"\x80") and b"info_dicts" in start


def _has_flags(store: Store, key: str) -> bool:
    return all(re.search(r"[\s,;][01]$", line) for _, line in read_lines(store, key))


def _is_veri(store: Store, key: str) -> bool:
    listing = dict(store.folders([key, posixpath.join(posixpath.dirname(key), "image_test")]))
    return sum(any(re.match(r"\d{4}_c\d{3}_", name) for name in names) for names in listing.values()) == 2


def _is_msmt17(store: Store, key: str) -> bool:
    pattern = r"\d{4}[/\\]\d{4}_\d{3}_\d\d_\d{4}[a-z]+_\S+\s+\d+"
    return bool(re.fullmatch(pattern, next((line for _, line in read_lines(store, key)), "")))


def _never(store: Store, key: str) -> bool:
    return False


_REID = Layout(r"bounding_box_(train|test)|(train|query|test)_names\.txt", functools.partial(_reid, _MARKET_FOLDERS))
LAYOUTS = {
    "cub200": Layout(r"image_class_labels\.txt", _cub200),
    "sop": Layout(r"ebay_(train|test)\.txt", _sop),
    "inshop": Layout(r"list_eval_partition.*\.txt", _inshop),
    "id_lists": Layout(r"(train|query|gallery)_id\.txt", _id_lists),
    "revisited": Layout(r"gnd_.+\.pkl", landmarks.read_revisited),
    "oxford": Layout(r".+_\d+_query\.txt", landmarks.read_original),
    "paris": Layout(r".+_\d+_query\.txt", landmarks.read_original, _never),
    "market1501": _REID,
    "dukemtmc": replace(_REID, confirm=_never),
    "veri": Layout(r"image_query", functools.partial(_reid, _VERI_FOLDERS), _is_veri),
    "msmt17": Layout(r"list_(train|val|query|gallery)\.txt", _msmt17, _is_msmt17),
    "pyretri_split": Layout(r"(cub|caltech|indoor|oxford)_split\.txt", _pyretri_split, _has_flags),
    "pyretri_manifest": Layout(r".+\.(json|pkl|pickle)", _pyretri_manifest, _is_pickle),
}
