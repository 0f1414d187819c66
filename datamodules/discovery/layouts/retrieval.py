"""Metric-learning, landmark and re-identification benchmarks, and PyRetri's files."""

import functools
import posixpath
import re
from dataclasses import replace

from datamodules.discovery.drafts import Draft, Found, Search, merge
from datamodules.discovery.layouts.classification import birds
from datamodules.discovery.layouts.common import GAP, Layout, beside, files_beside, listed, names, never, only, table
from datamodules.discovery.lists import draft_list
from datamodules.discovery.name_patterns import PERSON_AND_CAMERA
from datamodules.errors import DataError, DataNotFoundError, some
from datamodules.samples import patterns, rules
from datamodules.samples.exclusions import clean_path
from datamodules.samples.formats import BOX
from datamodules.storage.names import stem
from datamodules.storage.stores import Store
from datamodules.tables.text import read_lines

_CUB_TRAINING_CLASSES = 100
_MARKET_FOLDERS = {"bounding_box_train": "train", "query": "query", "bounding_box_test": "gallery"}
_VERI_FOLDERS = {"image_train": "train", "image_query": "query", "image_test": "gallery"}
_MSMT_LINE = r"(?P<path>\S*?\d+_\d+_(?P<camera>\d+)_\S+)\s+(?P<person>\d+)"
_REID_LISTS = {"train_names": "train", "query_names": "query", "test_names": "gallery"}
_PATHS = "(?P<path>.+)"
_LANDMARKS = "For Oxford or Paris, pass the ground-truth folder as `data` and the images as `root`."


def _cub200(store: Store, keys: list[str], request: Search) -> Found:
    """Metric learning trains on the first hundred species and searches among the rest."""
    if "bounding_boxes.txt" in files_beside(store, keys[0]):
        cells = GAP.join(rf"(?P<{name}>[^\s,;]+)" for name in "xywh")
        draft = birds(store, keys[0], request, bounding_boxes=cells).but(box=list("xywh"), box_format="xywh")
    else:
        draft = birds(store, keys[0], request)
    ends = {"train": {"to": _CUB_TRAINING_CLASSES}, "test": {"from": _CUB_TRAINING_CLASSES + 1}}
    return {split: [draft.but(rows={"column": "class_id"} | end)] for split, end in ends.items()}


def _sop(store: Store, keys: list[str], request: Search) -> Found:
    request = request.with_columns(path="path", label="class_id")
    return {stem(key).lower().removeprefix("ebay_"): draft_list(store, key, request)[None] for key in keys}


def _inshop(store: Store, keys: list[str], request: Search) -> Found:
    return draft_list(store, keys[0], replace(request, root=request.root or store))


def _id_lists(store: Store, keys: list[str], request: Search) -> Found:
    """`query.txt` with `query_id.txt`, line for line."""
    found: Found = {}
    for key in keys:
        split, join = stem(key).lower().removesuffix("_id"), [table(store, key, request, lines="(?P<id>.+)")]
        paths = beside(store, key, f"{split}.txt")
        found[split] = [listed(store, paths, request, lines=_PATHS, join=join, label=names("id"))]
    return found


def _reid(folders: dict[str, str], store: Store, keys: list[str], request: Search) -> Found:
    """Each folder that has these is a dataset of its own, with its own people."""
    named = {
        role: {"pattern": PERSON_AND_CAMERA, "part": part} for role, part in (("label", "person"), ("camera", "camera"))
    }
    parts: list[Found] = []
    for top in dict.fromkeys(map(posixpath.dirname, keys)):
        lists = [key for key in keys if stem(key).lower() in _REID_LISTS and posixpath.dirname(key) == top]
        found = {_REID_LISTS[stem(key).lower()]: listed(store, key, request, lines=_PATHS) for key in lists}
        for folder in request.reader.media(store) if not any(stem(key).lower() in _REID_LISTS for key in keys) else ():
            if (split := folders.get(posixpath.basename(folder).lower())) and posixpath.dirname(folder) == top:
                found[split] = Draft({"root": store.root, "files": f"{patterns.escape(folder)}/*"})
        parts.append({s: [replace(draft.but(**named), published=store.locate(top))] for s, draft in found.items()})
    return merge(parts)


def _msmt17(store: Store, keys: list[str], request: Search) -> Found:
    """Training and test people are both numbered from 0, so the former get names of their own."""
    top = only(store, sorted(set(map(posixpath.dirname, keys))), "MSMT17's lists in several folders")
    found: Found = {}
    for key in keys:
        split = stem(key).lower().removeprefix("list_")
        part, draft = "train" if split in ("train", "val") else "test", listed(store, key, request, lines=_MSMT_LINE)
        if not len(paths := request.reader.table(draft.source).text("path")):
            continue
        folders = [posixpath.join("" if request.root else top, name) for name in (part, f"mask_{part}_v2")]
        firsts = {posixpath.dirname(f"{folder}/{clean_path(paths[0].as_py())}"): folder for folder in folders}
        under = next((firsts[first] for first, files in (request.root or store).folders(list(firsts)) if files), None)
        label = {"text": "train_" * (part == "train") + "{person:4}", "as": "names"}
        found[split] = [draft.but(under=under, label=label, camera="camera")]
    return found


def _pyretri_split(store: Store, keys: list[str], request: Search) -> Found:
    key, label = only(store, keys, "several split files"), names("path", pattern=r"(?P<class>[^/\\]*)[/\\]+[^/\\]*$")
    draft = listed(store, key, request, lines=rf"(?P<path>.+?){GAP}(?P<is_gallery>[01])", label=label)
    if len(classes := rules.as_names(rules.value(label, request.reader.table(draft.source)))[1]) < 2:
        raise DataError(
            f"{store.locate(key)} has every image in {some(classes)!r}, so it gives no classes. {_LANDMARKS}"
        )
    return {
        role: [draft.but(rows={"column": "is_gallery", "is": flag})]
        for role, flag in (("query", "0"), ("gallery", "1"))
    }


def _pyretri_manifest(store: Store, keys: list[str], request: Search) -> Found:
    found: Found = {}
    for key in keys:
        draft = listed(store, key, request, format="pyretri", label=names("label"))
        own = request.reader.table(draft.source)
        if "query_name" in own.columns:
            raise DataError(f"{own.where} lists Oxford queries but not their matches. {_LANDMARKS}")
        if "cam" in own.columns:  # PyRetri keeps one digit of the camera, so a name that holds it in full comes first
            named = all(re.search(PERSON_AND_CAMERA, clean_path(path)) for path in own.text("path").to_pylist())
            draft = draft.but(camera={"pattern": PERSON_AND_CAMERA, "part": "camera"} if named else "cam")
        split = next((split for split in ("query", "gallery") if split in stem(key).lower()), None)
        found[split] = [draft.but(box=list(BOX) if "x1" in own.columns else None)]
    return found


def _oxford(store: Store, keys: list[str], request: Search) -> Found:
    """The ground truth names each query's matches instead of giving classes."""
    images, grades = request.root or store, ["good", "ok", "junk"]
    queries = [listed(store, key, request, format="oxford", box=list(BOX), truth=grades) for key in keys]
    present = set(map(stem, [*patterns.keys_of(request.listing(images)), *request.excluded]))
    tables = [request.reader.rows(query.source).table for query in queries]
    if absent := sorted(
        {name for own in tables for grade in grades[:2] for name in own.columns[grade][0].as_py()} - present
    ):
        raise DataNotFoundError(f"The ground truth names {some(absent)}, not in {images.root}. Add or `exclude` them.")
    return {"query": queries, "gallery": [Draft({"root": images.root, "files": "**", "order": "path"})]}


def _revisited(store: Store, keys: list[str], request: Search) -> Found:
    draft = listed(store, only(store, keys, "several ground truths"), request, format="revisited")
    grades = [name for name in ("easy", "hard", "ok", "junk") if name in request.reader.table(draft.source).columns]
    query, gallery = (draft.but(rows={"column": "role", "is": role}) for role in ("query", "gallery"))
    return {"query": [query.but(box=list(BOX), truth=grades)], "gallery": [gallery]}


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


_REID = Layout(r"bounding_box_(train|test)|(train|query|test)_names\.txt", functools.partial(_reid, _MARKET_FOLDERS))
LAYOUTS = {
    "cub200": Layout(r"image_class_labels\.txt", _cub200),
    "sop": Layout(r"ebay_(train|test)\.txt", _sop),
    "inshop": Layout(r"list_eval_partition.*\.txt", _inshop),
    "id_lists": Layout(r"(train|query|gallery)_id\.txt", _id_lists),
    "revisited": Layout(r"gnd_.+\.pkl", _revisited),
    "oxford": Layout(r".+_\d+_query\.txt", _oxford),
    "paris": Layout(r".+_\d+_query\.txt", _oxford, never),
    "market1501": _REID,
    "dukemtmc": replace(_REID, confirm=never),
    "veri": Layout(r"image_query", functools.partial(_reid, _VERI_FOLDERS), _is_veri),
    "msmt17": Layout(r"list_(train|val|query|gallery)\.txt", _msmt17, _is_msmt17),
    "pyretri_split": Layout(r"(cub|caltech|indoor|oxford)_split\.txt", _pyretri_split, _has_flags),
    "pyretri_manifest": Layout(r".+\.(json|pkl|pickle)", _pyretri_manifest, _is_pickle),
}
