"""UCF101, HMDB51 and Something-Something. Kinetics and MMAction2 files are ordinary lists."""

import posixpath
import re

from datamodules.discovery.drafts import Found, Search
from datamodules.discovery.layouts import untrimmed
from datamodules.discovery.layouts.common import GAP, Layout, beside, classes_in, files_beside, listed, names
from datamodules.discovery.lists import table_source
from datamodules.errors import DataError, DataNotFoundError
from datamodules.storage.stores import Store


def _one_fold(keys: list[str]) -> list[str]:
    """Of the three official folds, the first among `keys`."""
    fold = min(key[-5] for key in keys)
    return [key for key in keys if key[-5] == fold]


def _ucf101(store: Store, keys: list[str], request: Search) -> Found:
    # The numbers start at 1 and the test list has none, so the folder gives the class.
    lines = rf"(?P<path>(?P<class>[^\\/]+)[\\/].+?)(?:{GAP}\d+)?"
    classes = classes_in(store, files_beside(store, keys[0]).get("classind.txt"), request)
    return {
        "train" if posixpath.basename(key).lower().startswith("train") else "val": [
            listed(store, key, request, lines=lines, label=names("class"), classes=classes)
        ]
        for key in _one_fold(keys)
    }


def _hmdb51(store: Store, keys: list[str], request: Search) -> Found:
    """Each class has a list, in which 0 leaves a video out of the fold."""
    # Without the extension, a name also matches a folder of extracted frames.
    path = {"text": "{<table>}/{video}", "replace": [r"(?i)_test_split\d\.txt|\.avi$", ""]}
    rules = {"lines": rf"(?P<video>.+?){GAP}(?P<part>[012])", "path": path}
    rules["label"] = names("<table>", pattern="(?i)(?P<class>.+)_test_split")
    return {
        split: [listed(store, key, request, rows={"column": "part", "is": part}, **rules) for key in _one_fold(keys)]
        for split, part in (("train", "1"), ("val", "2"))
    }


def _something(store: Store, keys: list[str], request: Search) -> Found:
    found: Found = {}
    for key in keys:
        prefix, name = re.findall(r"(.*?)(train|validation|test)\.json", posixpath.basename(key).lower())[0]
        source = table_source(store, key, request)
        if "id" not in (columns := request.reader.table(source).columns):
            raise DataError(f"{store.locate(key)} is not a list of records with an `id`. Leave `layout` unset.")
        draft = listed(store, key, request, dialect=source["dialect"], path="id")
        if "template" in columns:
            classes = classes_in(store, beside(store, key, f"{prefix}labels.json"), request)
            draft = draft.but(label=names("template", replace=[r"[\[\]]", ""]), classes=classes)
        found[request.split_named(name)] = [draft]
    return found


def _is_something(store: Store, key: str) -> bool:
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
    "something_something": Layout(
        r"(something-something-v2-)?(train|validation|test)\.json", _something, _is_something
    ),
    **untrimmed.LAYOUTS,
}
