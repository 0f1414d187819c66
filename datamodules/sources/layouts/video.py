"""UCF101, HMDB51 and Something-Something. Kinetics and MMAction2 files are ordinary lists."""

import posixpath
import re

import numpy as np

from datamodules.errors import DataError, DataNotFoundError
from datamodules.sources.layouts import untrimmed
from datamodules.sources.layouts.common import beside, files_beside, in_order, listed, read_json
from datamodules.sources.request import Found, Layout, Request
from datamodules.sources.stores import Store
from datamodules.sources.text import read_fields

_NUMBERED = r"(\d+)[\s,;]+(.+)"


def _one_fold(keys: list[str]) -> list[str]:
    """Of the three official folds, the first among `keys`."""
    fold = min(key[-5] for key in keys)
    return [key for key in keys if key[-5] == fold]


def _ucf101(store: Store, keys: list[str], request: Request) -> Found:
    index = files_beside(store, keys[0]).get("classind.txt")
    found: Found = {}
    for key in _one_fold(keys):
        # The numbers start at 1 and the test list has none, so the folder gives the class.
        rows = read_fields(store, key, r"(([^\\/]+)[\\/].+?)(?:[\s,;]+\d+)?", "Class/video.avi number")
        samples = listed(store, key, request, [path for path, _ in rows], [label for _, label in rows])
        if index:
            classes = sorted(read_fields(store, index, _NUMBERED, "number Class"), key=lambda row: int(row[0]))
            samples = in_order(samples, [name for _, name in classes], store.locate(index))
        found["train" if posixpath.basename(key).lower().startswith("train") else "val"] = samples
    return found


def _hmdb51(store: Store, keys: list[str], request: Request) -> Found:
    keys = _one_fold(keys)
    rows = [
        (posixpath.basename(key)[: -len("_test_split1.txt")], name, flag)
        for key in keys
        for name, flag in read_fields(store, key, r"(.+?)[\s,;]+([012])", "video.avi 0, 1 or 2")
        if flag != "0"  # left out of this fold
    ]
    # Without the extension, a name also matches a folder of extracted frames.
    paths = [f"{label}/{name.removesuffix('.avi')}" for label, name, _ in rows]
    samples = listed(store, posixpath.dirname(keys[0]), request, paths, [label for label, _, _ in rows])
    flags = np.array([flag for _, _, flag in rows])
    return {"train": samples.take(flags == "1"), "val": samples.take(flags == "2")}


def _something(store: Store, keys: list[str], request: Request) -> Found:
    found: Found = {}
    for key in keys:
        prefix, name = re.findall(r"(.*?)(train|validation|test)\.json", posixpath.basename(key).lower())[0]
        records = read_json(store, key)
        if not isinstance(records, list) or not all(isinstance(r, dict) and "id" in r for r in records):
            raise DataError(f"{store.locate(key)} is not a list of records with an `id`. Leave `layout` unset.")
        labelled = all("template" in record for record in records)
        labels = [re.sub(r"[\[\]]", "", record["template"]) for record in records] if labelled else None
        samples = listed(store, key, request, [str(record["id"]) for record in records], labels)
        if labelled:
            index = beside(store, key, f"{prefix}labels.json")
            numbers = read_json(store, index)
            samples = in_order(samples, sorted(numbers, key=lambda label: int(numbers[label])), store.locate(index))
        found[request.split_named(name)] = samples
    return found


def is_something(store: Store, key: str) -> bool:
    """Its file names are too common to go by."""
    try:
        prefix = re.sub(r"(train|validation|test)\.json", "", posixpath.basename(key).lower())
        beside(store, key, f"{prefix}labels.json")
    except DataNotFoundError:
        return False
    return bool(re.search(rb'"template"|^\s*\[\s*\{\s*"id"\s*:\s*"\d+"\s*\}', store.read(key)[:4096]))


LAYOUTS = {
    "ucf101": Layout(r"(train|test)list0[123]\.txt", _ucf101),
    "hmdb51": Layout(r".+_test_split[123]\.txt", _hmdb51),
    "something_something": Layout(r"(something-something-v2-)?(train|validation|test)\.json", _something, is_something),
    **untrimmed.LAYOUTS,
}
