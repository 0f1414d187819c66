"""What the paths of samples say about classes, cameras, groups and folds. A new way to name them is a table's row."""

import re
from collections import Counter
from dataclasses import replace

import numpy as np

from datamodules.discovery.drafts import Draft, Found, Search, doubt
from datamodules.errors import DataError, SettingError, some
from datamodules.samples import rules
from datamodules.samples.table import Samples
from datamodules.storage.names import is_container

PERSON_AND_CAMERA = r"(?i)(?:^|/)(?P<person>-?\d+)_c(?P<camera>\d{1,9})[^/]*$"
CAMERAS = {
    "0002_c1s1_000451_03.jpg": PERSON_AND_CAMERA,
    "0002_000_01_0303morning_0015_0.jpg": r"(?:^|/)(?P<person>\d+)_\d{3}_(?P<camera>\d\d)_\d{4}[^/]*$",
    "0002C1T0001F001.jpg": r"(?:^|/)(?:00)??(?P<person>\d{4}|-1)C(?P<camera>\d+)T\d+F\d+[^/]*$",
    "cam3/0002/1.jpg": r"(?i)(?:^|[/_-])cam(?:era)?[_-]?(?P<camera>\d{1,9})[/_.-]",
}
"""An example of each pattern, and the pattern."""
GROUPS = {
    "photo_jpg.rf.0a1b2c.jpg": r"(?P<group>[^/]+)\.rf\.[0-9a-f]+[^/]*$",
    "v_Archery_g01_c02.avi": r"(?P<group>v_[^/]+_g\d+)_c\d+[^/]*$",
    "April_09_brush_hair_u_nm_np1_ba_goo_0.avi": r"(?P<group>[^/]+)_[fhul]_[cn]m_np\d+_[^/]*$",
    "0wR5jVB-WPk_000417_000427.mp4": r"(?:^|/)(?P<group>[\w-]{11})_\d{6}_\d{6}(?:\.\w+)?$",
    "patient00012/view1.jpg": r"(?i)(?:^|[/_ -])(?P<group>(?:patient|subject|participant|person)[-_ ]?\d+)",
}
FOLD = r"(?i)(?:^|[/_ .-])k?fold[-_ ]?(?P<fold>\d{1,2})(?:[/_ .-]|$)"
_CLASS_AND_NUMBER = r"(?:^|/)(?P<class>[A-Za-z][A-Za-z_ -]*[a-z])[-_. ]+\(?\d+\)?\.\w+$"
_MAY_BE_CAMERAS = r"(?is)(.*[/_-])?(c\d{1,3}(s\d+)?|cam(era)?[_-]?([a-z]|\d+))[/_.-].*"
_VERSION = r"[-_. ](?:\d+x\d+|[a-zA-Z]{2,}[-_]?\d{0,2})"
"""Ends the name of another version of a file, as in `7_small.jpg`, `7-150x150.jpg` and `7_aug2.jpg`."""
_GLANCED = 300


def check_camera_pattern(pattern: object) -> None:
    try:
        fits = pattern is None or (isinstance(pattern, str) and "camera" in re.compile(pattern).groupindex)
    except re.error as error:
        raise SettingError(f"camera_pattern={pattern!r} is not a regular expression: {error}.") from None
    if not fits:
        raise SettingError(
            f"camera_pattern={pattern!r} must be a text with a group called camera, as in r'_view(?P<camera>\\d+)'."
        )


def _glance(files: Samples) -> list[str]:
    return [files.key(row) for row in range(0, len(files), len(files) // _GLANCED + 1)]


def _fitting(patterns: dict[str, str], keys: list[str]) -> str | None:
    """The first that most of the keys fit."""
    return next(
        (each for each in patterns.values() if sum(bool(re.search(each, k)) for k in keys) * 2 > len(keys)), None
    )


def _class_folder_has(draft: Draft, pattern: str, part: str, keys: list[str]) -> bool:
    """Whether this part of the paths lies in the folder that gives the label."""
    label = draft.source.get("label")
    match = next(filter(None, (re.search(pattern, key) for key in keys)), None)
    if match is None or not isinstance(label, dict) or "folder" not in label:
        return False
    depth = match.string.count("/", 0, match.end(part)) + 1
    return label["folder"] in (depth, depth - match.string.count("/") - 1)


def with_cameras(draft: Draft, request: Search) -> Draft:
    """Take cameras from the paths, and people too if nothing else gives labels."""
    if not request.retrieval or draft.source.get("format") == "dataset":
        return draft
    rows, pattern = request.reader.rows(draft.source), request.camera_pattern
    keys = _glance(rows.files)
    if pattern is not None:
        lacking = (
            np.asarray(rules.as_names(rules.value({"pattern": pattern, "part": "camera"}, rows.table, rows.files))[0])
            < 0
        )
        if lacking.all():  # it may be for prediction, so the task refuses it only where it is scored
            return draft.but(camera=None)
        if odd := [rows.files.key(row) for row in np.flatnonzero(lacking & request.reader.wanted(rows.files)).tolist()]:
            raise DataError(
                f"camera_pattern={pattern!r} finds no camera in {some(odd)} of {rows.files.stores[0].root}. "
                "Correct the pattern, or name those files in `exclude`."
            )
    elif "camera" in draft.source or "camera" in request.columns or not keys:
        return draft
    elif (pattern := _fitting(CAMERAS, keys)) is None:
        if request.split == "predict" or not all(re.fullmatch(_MAY_BE_CAMERAS, key) for key in keys):
            return draft
        text = (
            f"The paths in {rows.files.stores[0].root}, such as {keys[0]}, may give cameras, which change the scores. "
            "Set `camera_pattern`, pass a table with a `camera` column, or pass columns={'camera': None}."
        )
        choice = {"pattern": r"(?i)(?:^|[/_-])c(?:am(?:era)?)?[_-]?(?P<camera>\d+|[a-z])(?:s\d+)?[/_.-]"}
        return draft.remarking(doubt("camera", [choice, None], text))
    draft = draft.but(camera={"pattern": pattern, "part": "camera"})
    if request.target == "none":
        return draft
    if "person" in re.compile(pattern).groupindex and (request.camera_pattern or "label" not in draft.source):
        return replace(draft.but(label={"pattern": pattern, "part": "person", "else": ""}), implied=False)
    if not _class_folder_has(draft, pattern, "camera", keys):
        return draft
    # A part of a path has one role, so the people are the folders inside those of the cameras.
    level = draft.source["label"]["folder"]
    if level > 0 and all(key.count("/") > level for key in keys):
        return draft.but(label={"folder": level + 1})
    if "person" in re.compile(pattern).groupindex:
        return draft.but(label={"pattern": pattern, "part": "person", "else": ""})
    text = (
        f"The folders of {rows.files.stores[0].root} are cameras, as in {keys[0]}, so nothing says which person each "
        "image shows. Give `camera_pattern` a group called person, or pass a table with a `label` column."
    )
    return draft.remarking(doubt("label", [None], text))


def with_groups(drafts: list[Draft], request: Search) -> list[Draft]:
    """Related samples by their names: clips of one recording, images of one patient, or versions of one image."""
    plain = [draft for draft in drafts if "group" not in draft.source and draft.source.get("format") != "dataset"]
    if not plain or request.retrieval or "group" in request.columns:
        return drafts
    files = request.reader.rows(plain[0].source).files
    pattern = _fitting(GROUPS, keys := _glance(files)) or _versions(files)
    if pattern is None or _class_folder_has(plain[0], pattern, "group", keys):
        return drafts
    return [draft.but(group={"pattern": pattern}) if any(draft is p for p in plain) else draft for draft in drafts]


def with_folds(drafts: list[Draft], request: Search) -> list[Draft]:
    """The folds that every path states, or the name of every list or root."""
    if "fold" in request.columns or any(draft.source.keys() & {"fold", "object"} or draft.doubts for draft in drafts):
        return drafts
    parts = [request.reader.rows(draft.source) for draft in drafts]
    starts: list[dict[str, str]] = [{}, {"column": "<table>"}, {"column": "<root>"}]
    for rule in (start | {"pattern": FOLD} for start in starts):
        firsts = (rows.take(np.arange(len(rows.files))[:1]) for rows in parts)
        if not any(rules.value(rule, rows.table, rows.files).null_count for rows in firsts):
            found = [rules.value(rule, rows.table, rows.files).unique().to_pylist() for rows in parts]
            if len(folds := set().union(*found)) > 1 and None not in folds:
                return [draft.but(fold=rule) for draft in drafts]
    return drafts


def with_named_classes(found: Found, request: Search) -> Found:
    """A training split without labels has the classes that all its files are named for, as in `cat.0.jpg`."""
    rule = {"pattern": _CLASS_AND_NUMBER}

    def counts(draft: Draft) -> Counter[str]:
        if draft.doubts or draft.source.keys() & {"label", "table", "object", "described_by"}:
            return Counter([""])
        rows = request.reader.rows(draft.source)
        codes, names = rules.as_names(rules.value(rule, rows.table, rows.files))
        return Counter({[*names, ""][code]: count for code, count in zip(*np.unique(codes, return_counts=True))})

    if request.target not in (None, "class") or request.layout == "folders" or "label" in request.columns:
        return found
    classes = sum(map(counts, found.get("train", ())), Counter[str]())
    if len(classes) < 2 or any(n < 2 or not c or is_container(c) or request.split_in(c) for c, n in classes.items()):
        return found
    return {
        split: [d.but(label=rule) if split != "predict" and counts(d).keys() <= classes.keys() else d for d in drafts]
        for split, drafts in found.items()
    }


def _versions(files: Samples) -> str | None:
    """Versions of a file lie beside it, so the first rows show them."""
    stems = {re.sub(r"\.\w+$", "", files.key(row)) for row in range(min(len(files), 10 * _GLANCED))}
    ends = (re.search(f"{_VERSION}$", name) for name in stems)
    tails = Counter(re.sub(r"\d+", "0", end[0]) for end in ends if end and end.string[: end.start()] in stems)
    common = [re.escape(tail).replace("0", r"\d+") for tail, n in sorted(tails.items()) if n >= max(2, len(stems) / 50)]
    return rf"^(?P<group>.+?)(?:{'|'.join(common)})?\.\w+$" if common else None
