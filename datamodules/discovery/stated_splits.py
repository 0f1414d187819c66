"""Splits that the paths of the samples state, and files that are in two splits at once."""

import posixpath
import re
from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow.compute as pc

from datamodules.discovery.drafts import Draft, Found, Search, doubt
from datamodules.discovery.folders import split_folders
from datamodules.samples import rules
from datamodules.samples.schema import Source
from datamodules.samples.table import Samples

_IN_A_NAME = r"(?:^|[/_. -])(?P<split>(?i:train|training|val|valid|validation|test|testing))[A-C]?(?:[-_. \d][^/]*)?$"


def with_stated_splits(found: Found, request: Search) -> Found:
    """Samples without a split are in those that all their folders, or all their names, speak of."""
    if request.split or request.layout == "folders" or request.columns.get("split", "") is None or None not in found:
        return found
    drafts = found[None]
    if len(drafts) > 1 or drafts[0].published or drafts[0].source.get("format") == "dataset":
        return found
    divided = by_folder_names(drafts[0], request) or _by_file_names(drafts[0], request)
    return found if not divided or divided.keys() & found.keys() else divided | {s: d for s, d in found.items() if s}


def by_folder_names(draft: Draft, request: Search, least: int = 2) -> Found:
    """For a list. The folders of a tree have had their say."""
    rows = request.reader.rows(draft.source)
    if not rows.table.columns or not len(rows.files):
        return {}
    folders = rows.files.key(0).split("/")[:-1]
    for level in [at + 1 for at, name in enumerate(folders) if request.split_in(name)]:
        if not (cells := rules.value({"folder": level}, rows.table, rows.files)).null_count:
            names = rules.as_names(cells)[1]
            splits = split_folders(names, request) if len(names) > 1 else {names[0]: request.split_in(names[0])}
            if len(splits) == len(names) and len(set(splits.values())) >= least:
                return _divided(draft, {"folder": level}, splits)
    return {}


def _by_file_names(draft: Draft, request: Search) -> Found:
    rows = request.reader.rows(draft.source)
    if not len(rows.files) or not re.search(_IN_A_NAME, posixpath.basename(rows.files.key(0))):
        return {}
    if (cells := rules.value({"pattern": _IN_A_NAME}, rows.table, rows.files)).null_count:
        return {}
    splits = {name: request.split_named(name) for name in rules.as_names(cells)[1]}
    return _divided(draft, {"pattern": _IN_A_NAME}, splits) if len(set(splits.values())) > 1 else {}


def _divided(draft: Draft, rule: dict[str, Any], splits: dict[str, Any]) -> Found:
    spellings = defaultdict(list)
    for name, split in splits.items():
        spellings[split].append(name)
    order = sorted(spellings, key=lambda split: split != "train")
    return {split: [draft.but(rows=rule | {"is": spellings[split]})] for split in order}


def without_overlap(found: Found, request: Search) -> Found:
    """A file that the lists of one source give for training and for evaluation is a doubt."""

    def whole_files(split: str) -> list[Draft]:
        listed = [d for d in found.get(split, ()) if {"table", "object"} & d.source.keys() and not d.published]
        return [
            draft for draft in listed if not {"start", "span", "first_frame", "box", "without"} & draft.source.keys()
        ]

    def files(source: Source) -> Samples:
        return request.reader.rows({"root": source["root"]} | source.get("only", source)).files

    for split in ("val", "test"):
        for at, draft in enumerate(whole_files("train")[:1]):
            train = files(draft.source)
            for held in (files(other.source) for other in whole_files(split)[:1]):
                both = train.take(np.asarray(pc.is_in(train.keys, held.keys)) & (held.stores == train.stores))
                if len(held.stores) == 1 and len(both := both.take(request.reader.wanted(both))):
                    text = (
                        f"{len(both):,} files, such as {both.path(0)}, are listed for both train and {split}. Correct "
                        "the lists, name those files in `exclude`, or pass the lists as a mapping from splits."
                    )
                    drafts = list(found["train"])
                    drafts[at] = draft.remarking(doubt("without", [split, None], text))
                    return found | {"train": drafts}
    return found
