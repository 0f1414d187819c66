"""The formats of boxes, and reading those that have a file for each image."""

import posixpath
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa

from datamodules.errors import DataError
from datamodules.samples.request import Request
from datamodules.samples.schema import Source
from datamodules.samples.table import Samples
from datamodules.storage import parallel
from datamodules.storage.stores import FileSystem
from datamodules.tables.annotations.coco import read_coco
from datamodules.tables.annotations.columns import LABEL_FILE
from datamodules.tables.annotations.tools import read_label_studio, read_labelme
from datamodules.tables.annotations.xml import read_cvat, read_voc
from datamodules.tables.annotations.yolo import read_yolo
from datamodules.tables.cells import TEXT, joined
from datamodules.tables.documents import from_records
from datamodules.tables.table import Table, numbered
from datamodules.tables.text import read_utf8

DOCUMENTS = {"coco": read_coco, "cvat": read_cvat, "label_studio": read_label_studio}
"""The formats that have one file for many images."""
ENDINGS = {"yolo": "txt", "voc": "xml", "labelme": "json"}
"""Those that have one for each."""
_COLUMNS = {name: name for name in ("label", "difficult", "area", "width", "height")}
_COLUMNS |= {"crowd": "iscrowd", "shape": "segmentation", "id": "image_id", "box_format": "xyxy"}
_USUAL: dict[str, dict[str, Any]] = {
    "coco": {"box_format": "xywh"},
    "yolo": {"box_format": "cxcywh", "unit": "shares"},
    "voc": {"first_pixel": 1},
    "label_studio": {"unit": "percent"},
}
_BLOCK = 4096


def objects_rule(source: Source) -> dict[str, Any] | None:
    """A source's `objects`, with what its format says already. None if it has none."""
    if (kind := source.get("format", "")) not in (*DOCUMENTS, *ENDINGS):
        return source.get("objects")
    return _COLUMNS | {"box": ["box"]} | _USUAL.get(kind, {}) | source.get("objects", {})


def label_folder(folder: str, folders: Mapping[str, str]) -> str:
    """The longest start of the images' folder that `folders` names is replaced. "." is the root."""
    parts = folder.split("/") if folder else []
    for count in range(len(parts), -1, -1):
        if (start := "/".join(parts[:count]) or ".") in folders:
            return "/".join(part for part in (folders[start], *parts[count:]) if part != ".")
    return folder


def label_names(image: str, ending: str) -> tuple[str, str]:
    """What an image's label file may be called, in lower case."""
    return f"{image.rpartition('.')[0] or image}.{ending}".lower(), f"{image}.{ending}".lower()


def read_label_files(files: Samples, source: Source, request: Request) -> Table:
    """A row for each image. One without a file has no objects."""
    store, kind, rule = files.stores[0], source["format"], source.get("objects", {})
    keys = _label_keys(files, rule.get("folders", {}), ENDINGS[kind])
    if shared := [key for key, count in Counter(filter(None, keys)).items() if count > 1]:
        images = [files.key(row) for row, key in enumerate(keys) if key == shared[0]]
        raise DataError(
            f"{store.locate(shared[0])} could label {' or '.join(images)}. Rename all but one, or name them in "
            f"`exclude`. In all, {len(shared):,} label files are shared in this way."
        )
    names = [key and store.locate(key) for key in keys]
    if kind == "yolo":
        options = {"keypoints": rule.get("keypoints", False), "shapes": request.shapes}
        texts = parallel.each(lambda key: read_utf8(store, key) if key else b"", keys, "Reading labels")
        blocks = [names[start : start + _BLOCK] for start in range(0, len(keys) or 1, _BLOCK)]
        parts = [read_yolo([next(texts) for _ in block], block, **options) for block in blocks]
        table = numbered(store.root, {name: joined([part[name] for part in parts]) for name in parts[0]})
    else:
        read = read_voc if kind == "voc" else read_labelme
        records = parallel.each(lambda key: read(store, key) if key else {"box": []}, keys, "Reading labels")
        table = from_records(enumerate(records, 1), store.root)
    where = posixpath.commonpath([posixpath.dirname(key) for key in keys if key] or [""])
    shown = pa.array([name.encode(errors="replace") for name in names], TEXT)
    return replace(table, where=store.locate(where), columns=table.columns | {LABEL_FILE: shown})


def _label_keys(files: Samples, folders: Mapping[str, str], ending: str) -> list[str]:
    store, images = files.stores[0], [posixpath.split(files.key(row)) for row in range(len(files))]
    beside = {folder: label_folder(folder, folders) for folder in {folder for folder, _ in images}}
    if isinstance(store, FileSystem) and not store.lists_all:  # a web server is asked for each
        keys = [posixpath.join(beside[folder], f"{posixpath.splitext(name)[0]}.{ending}") for folder, name in images]
        return [key if found else "" for key, found in zip(keys, parallel.each(store.offers, keys, "Finding labels"))]
    listing = dict(store.folders(set(beside.values())))
    exact = {folder: set(names) for folder, names in listing.items()}
    lowered = {folder: {name.lower(): name for name in names} for folder, names in listing.items()}

    def found(folder: str, image: str) -> str:
        if (name := f"{image.rpartition('.')[0]}.{ending}") not in exact.get(folder, ()):
            known = lowered.get(folder, {})
            name = next((known[each] for each in label_names(image, ending) if each in known), "")
        return name and posixpath.join(folder, name)

    return [found(beside[folder], image) for folder, image in images]
