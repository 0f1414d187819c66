"""EPIC-KITCHENS, Charades and ActivityNet: long videos, with tables of segments that name them by an id."""

import posixpath
import re
from dataclasses import replace

from datamodules.discovery.drafts import Found, Search, each, merge
from datamodules.discovery.layouts.common import Layout, classes_in, files_beside
from datamodules.discovery.lists import draft_table, table_source
from datamodules.errors import DataNotFoundError
from datamodules.samples import patterns
from datamodules.storage.names import normal, stem
from datamodules.storage.stores import Store

_CHARADES_RATE = 24
# The frames of videos with a number of three digits were extracted at 50 a second, and the others at 60.
_EPIC_RATE = {"pattern": r"_(?P<number>\d{3})[^/]*$", "then": "50", "else": "60"}


def _segments(store: Store, key: str, ids: str, request: Search, split: str | None = None, prefix: str = "") -> Found:
    """Few have every video of these datasets, so the rows of absent ones are left out."""
    request = replace(request, root=request.root or store).with_columns(path=ids)
    source = table_source(store, key, request) | {"missing": "skip"}
    flows = sorted(
        {n for folder in request.listing(request.root or store) for n in folder.split("/") if "flow" in n.lower()}
    )
    source |= {"avoid": [f"**/{patterns.escape(name)}/**" for name in flows]} if flows else {}
    source |= {"path": {"text": f"{prefix}{{{ids}}}"}} if prefix else {}
    return {name or split: drafts for name, drafts in draft_table(source, request).items()}


def _some_found(found: Found, where: str, request: Search) -> Found:
    drafts = [draft for own in found.values() for draft in own]
    if not any(len(request.reader.rows(draft.source).files) for draft in drafts):
        raise DataNotFoundError(
            f"None of the videos in {where} is in {drafts[0].source['root']}. Set `root` to the folder that holds them."
        )
    return found


def _epic_kitchens(store: Store, keys: list[str], request: Search) -> Found:
    """The classes are numbers, and a table beside them gives each its name."""
    parts = []
    for key in [key for key in keys if "epic_100" in key.lower()] or keys:
        asked = request.with_columns(label="verb_class", start="start_timestamp", end="stop_timestamp")
        if "timestamps" in stem(key).lower():
            asked = replace(asked, split="predict", columns={**asked.columns, "label": None})
        kind, edition = (
            re.fullmatch("(verb|noun)class", normal(str(asked.columns["label"]))),
            "100_" * ("_100" in stem(key)),
        )
        index = files_beside(store, key).get(f"epic_{edition}{kind[1]}_classes.csv") if kind else None
        rules = {"classes": None if request.classes else classes_in(store, index, request), "frame_rate": _EPIC_RATE}
        found = _segments(
            store, key, "video_id", asked, request.split_in(stem(key)) if asked.columns["label"] else "predict"
        )
        parts.append(each(found, lambda draft, rules=rules: draft.but(**rules)))  # type: ignore[misc]
    return _some_found(merge(parts), store.locate(keys[0]), request)


def _charades(store: Store, keys: list[str], request: Search) -> Found:
    asked = replace(request, target=request.target or "multilabel").with_columns(label="actions", start=None)
    coded = asked.columns["label"] == "actions" and not request.classes
    classes = classes_in(store, files_beside(store, keys[0]).get("charades_v1_classes.txt") if coded else None, request)
    found = merge([_segments(store, k, "id", asked, "train" if "train" in stem(k).lower() else "val") for k in keys])
    found = each(found, lambda draft: draft.but(classes=classes, frame_rate=_CHARADES_RATE))
    return _some_found(found, store.locate(keys[0]), request)


def _activitynet(store: Store, keys: list[str], request: Search) -> Found:
    key = max(keys, key=posixpath.basename)  # version 1.3 holds all of 1.2
    videos = request.root or store
    files = [*request.listing(videos), *patterns.keys_of(request.reader.media(videos))]
    prefix = "v_" * (sum(stem(name).startswith("v_") for name in files) > 0)
    table = request.reader.table(table_source(store, key, request))
    found = _segments(
        store, key, "id", request if "label" in table.columns else request.with_columns(label=None), None, prefix
    )
    if "label" in table.columns and "label" not in request.columns:  # some classes may have no video here
        classes = sorted(set(table.text("label").to_pylist()) - {""})
        found = each(found, lambda draft: draft.but(classes=classes))
    return _some_found(found, table.where, request)


LAYOUTS = {
    "epic_kitchens": Layout(
        r"EPIC_(100_(train|validation|test_timestamps)|train_action_labels|test_s[12]_timestamps)\.csv", _epic_kitchens
    ),
    "charades": Layout(r"Charades_v1_(train|test)\.csv", _charades),
    "activitynet": Layout(r"activity_net\.v1-[23](\.min)?\.json", _activitynet),
}
