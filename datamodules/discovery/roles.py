"""Which column of a table is what: as `columns` says, else by its usual name, else by its values."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from datamodules.discovery.drafts import Doubt, Search, doubt
from datamodules.discovery.times import find_times
from datamodules.errors import DataError, NoLabelsError, SettingError, some, suggest
from datamodules.samples.formats import BOX
from datamodules.samples.masks import MASK
from datamodules.samples.targets import YES_OR_NO
from datamodules.storage.names import MEDIA_ENDING, is_for_companions, may_name_files, normal, words
from datamodules.tables.cells import FLAGS, NUMBER, all_match, filled, matching, shown
from datamodules.tables.table import Table

ROLES = {
    "path": "path filepath file_name file image_path img_path video_path image_name image img video frame_dir "
    "image_id video_id youtube_id id name",
    "label": "label labels class class_name class_id category target tags breed species item_id PredictionString",
    "caption": "",
    "split": "split subset set partition evaluation_status is_valid",
    "start": "start time_start start_time",
    "end": "end time_end end_time",
    "duration": "",
    "group": "",
    "fold": "",
    "query": "is_query query",
    "gallery": "is_gallery gallery",
    "camera": "camera cam camera_id",
    "x1": "x1",
    "y1": "y1",
    "x2": "x2",
    "y2": "y2",
}
"""The column names that are recognised for each role, best first."""
# These count only where a table has none of the names above.
_RARER = {
    "path": "filepaths paths filenames files images fname image_file image_filename img_name img_id video_name clip",
    "label": "label_id label_name class_label class_index classes category_id category_name targets fine_label "
    "diagnosis identity person_id pid",
}
_GROUPS = "patient subject subj participant donor speaker signer individual person case study slide video lesion group"
"""What the columns are called whose rows belong together, the widest first."""
_MOST_SPLIT_NAMES = 12


@dataclass
class Roles:
    """
    Attributes:
        label: The columns of the target.
        kept: The column behind each name in `Request.kept` and `Request.linked`.
    """

    table: Table
    named: dict[str, str] = field(default_factory=dict)
    label: list[str] = field(default_factory=list)
    kept: dict[str, str] = field(default_factory=dict)
    doubts: list[Doubt] = field(default_factory=list)

    @property
    def spare(self) -> list[str]:
        taken = {*self.named.values(), *self.label, *self.kept.values()}
        return [name for name in self.table.columns if name not in taken]


def header_names(request: Search) -> list[str]:
    """Names that show a line to be a header."""
    given = [name for role in ("path", "label", "caption") for name in _as_list(request.columns.get(role))]
    return [name for name in given if isinstance(name, str)] + f"{ROLES['path']} {_RARER['path']}".split()


def by_position(request: Search) -> bool:
    return any(isinstance(name, int) for value in request.columns.values() for name in _as_list(value))


def find_roles(table: Table, request: Search) -> Roles:
    given = dict(request.columns) | ({"label": None} if request.target == "none" else {})
    if given.get("duration") is not None or given.get("start", "") is None:
        given = {"end": None} | given
    roles, by_name = Roles(table), {normal(name): name for name in table.columns}
    for role, value in given.items():
        names = [name for each in _as_list(value) if (name := _given(table, role, each, request))]
        if role == "label":
            roles.label = names
        elif names:
            (roles.named if role in ROLES else roles.kept)[role] = names[0]
    for name in (*request.linked, *request.kept):
        endings = ("", "s", "path", "file") if name in request.linked else ("",)
        found = [by_name[normal(name) + end] for end in endings if normal(name) + end in by_name]
        found += _usual("EncodedPixels", list(table.columns)) if name == MASK else []
        if name in roles.named:
            roles.kept[name] = roles.named[name]
        elif found and name not in given:
            roles.kept[name] = name if name in table.columns else found[0]
    linked = [roles.kept[name] for name in request.linked if name in roles.kept]
    for role in [role for role in ROLES if role not in given]:
        free = [name for name in table.columns if name not in (*roles.named.values(), *roles.label, *linked)]
        found = _usual(ROLES[role], free)
        if role == "label":
            roles.label = _label(table, found, roles)
        elif found := _paths(roles, found, free) if role == "path" else found:
            roles.named[role] = found[0]
    if "path" not in roles.named and "path" not in given:
        return roles
    if "split" not in roles.named and "split" not in given:
        _find_split(roles, request)
    if request.video and "end" not in given:
        roles.named |= find_times(table, roles.named, roles.spare)
    if request.retrieval and "camera" not in roles.named and "camera" not in given:
        _find_camera(roles)
    for role, name in (("group", None if request.retrieval else _group(roles)), ("fold", _fold(roles))):
        roles.named |= {role: name} if name and role not in given else {}
    if not roles.label and "label" not in given and request.split != "predict" and not request.linked:
        # A class may be called `camera` or `end`.
        idle = [name for role, name in roles.named.items() if role not in roles_of(request) and are_marks(table, name)]
        spare = [name for name in table.columns if name in roles.spare or (roles.spare and name in idle)]
        if not spare and request.target == "class" and "group" in roles.named and "group" not in given:
            spare = [roles.named.pop("group")]  # nothing else could be the classes that were asked for
        roles.label = _label_by_values(roles, spare, request)
    return roles


def roles_of(request: Search) -> set[str]:
    """The roles, besides the label, that the task has a use for."""
    return {
        "path",
        *("split", "group", "fold"),
        *("start", "end", "duration") * request.video,
        *("query", "gallery", "camera", *BOX) * request.retrieval,
    }


def are_marks(table: Table, name: str) -> bool:
    return all_match(table.text(name), YES_OR_NO) and bool(filled(table.text(name)).any())


def _as_list(value: Any) -> Sequence[Any]:
    return [] if value is None else [value] if isinstance(value, str | int) else value


def _given(table: Table, role: str, wanted: str | int, request: Search) -> str | None:
    names = list(table.columns)
    if isinstance(wanted, int) and str(wanted) not in names:
        found = names[wanted : wanted + 1]
    else:
        found = [str(wanted)] if str(wanted) in names else [n for n in names if normal(n) == normal(str(wanted))]
    if found:
        return found[0]
    if (role != "path" and request.split == "predict") or (role not in ROLES and role not in request.extras):
        return None
    fix = " For files without labels, pass the list as data={'predict': ...}." if role == "label" else ""
    raise (NoLabelsError if role == "label" else SettingError)(
        f"columns[{role!r}]={wanted!r} is not in {table.where}.{suggest(str(wanted), names)} It has {names}.{fix}"
    )


def _usual(spellings: str, names: list[str]) -> list[str]:
    by_name = {normal(name): name for name in names}
    return [by_name[name] for name in map(normal, spellings.split()) if name in by_name]


def _paths(roles: Roles, found: list[str], free: list[str]) -> list[str]:
    """The columns that could name the samples, best first. `found` are those with a usual name."""
    table, firsts = roles.table, {name: roles.table.text(name, 1)[0].as_py() for name in free}
    files = [name for name in free if name in table.stores or re.search(f"{MEDIA_ENDING}$", firsts[name])]
    photos = [name for name in files if not firsts[name].startswith("http") and not is_for_companions(name)]
    rarer = _usual(_RARER["path"], free)
    if usual := [name for name in found if name in files] or [name for name in rarer if name in photos]:
        return usual
    if len(photos) > 1:
        text = f"{table.where} names files in {photos}. Say which are the samples: columns={{'path': ...}}."
        roles.doubts.append(doubt("path", photos, text))
    # Every row must then name a file, which a wrong column of text would not.
    ids = [name for name in free if may_name_files(name) and (name == free[0] or not firsts[name].isdecimal())]
    first = [name for name in free[:1] if len(free) == 1 or name == "0" or name in ids]
    urls = [name for name in free if "caption" in roles.named and firsts[name].startswith(("http://", "https://"))]
    return photos or found or rarer or files or urls or first or (ids if len(ids) == 1 else [])


def _label(table: Table, found: list[str], roles: Roles) -> list[str]:
    found = [name for name in found if name not in roles.kept.values()] or found
    found = found or _usual(_RARER["label"], roles.spare) or [name for name in roles.spare if name in table.classes]
    if len(found) > 1 and normal(found[0]) not in ("label", "finelabel"):
        text = f"{table.where} has the columns {found}. Say which is the label: columns={{'label': ...}}."
        roles.doubts.append(doubt("label", found, text))
    return found[:1]


def _label_by_values(roles: Roles, spare: list[str], request: Search) -> list[str]:
    """Without a label column, those of ones and zeros are the classes."""
    if not spare:
        return []
    table = roles.table
    marks = [name for name in spare if are_marks(table, name)]
    if len(marks) > 1 and (
        marks == spare or (np.sum([matching(table.text(n), r"1(\.0*)?") for n in marks], axis=0) == 1).all()
    ):
        return marks
    if request.target in ("class", "multilabel", "value") and len(spare) == 1:
        return spare
    numbers = [name for name in spare if all_match(table.text(name), f"{NUMBER}|")]
    several = marks if len(marks) > 1 else numbers if numbers == spare else []
    named = [name for name in spare if {"label", "labels", "class"} & set(words(name))]
    # A column is offered only where no other could be meant.
    others = [name for name in spare if not all_match(table.text(name, 100), f"https?://.*|.*{MEDIA_ENDING}")] or spare
    varied = [name for name in others if "id" not in words(name) and len(table.text(name, 1000).unique()) > 1]
    likely = named or [name for name in varied if name not in numbers] or varied or others
    example = repr(likely[0]) if len(likely) == 1 else "..."
    error = NoLabelsError(
        f"{table.where} has no column called `label`, only {spare}. Name it, as in columns={{'label': {example}}}"
        + (", or a list of several" if len(several) > 1 else "")
        + ". For unlabelled data, pass columns={'label': None}."
    )
    roles.doubts.append(Doubt("label", [*likely[:8], *[several] * (1 < len(several) <= 20), None], error))
    return []


def _group(roles: Roles) -> str | None:
    """A column such as `patient_id`, or `subject` with cells such as S01, in which some cell is repeated."""
    table, names = roles.table, {normal(name): name for name in (*roles.spare, *roles.kept.values())}
    for word in _GROUPS.split():
        numbered = [names[word + end] for end in ("id", "uid", "no", "number", "instanceuid") if word + end in names]
        bare = [names[word + end] for end in ("", "name", "code", "num") if word + end in names]
        bare = [] if word in ("case", "lesion", "group") else bare
        for name in numbered + [name for name in bare if word == "patient" or all_match(table.text(name), r".*\d.*|")]:
            distinct = len(table.text(name).unique())
            if 1 < distinct < len(table) and (name in numbered or not are_marks(table, name)):
                return name
    return None


def _fold(roles: Roles) -> str | None:
    """A column such as `kfold` or `cv_fold`, with cells such as 2 or `fold_2`."""
    names = [*roles.spare, *roles.kept.values()]
    found = _usual("kfold fold", names) + [name for name in names if {"fold", "kfold", "folds", "cv"} & {*words(name)}]
    cells = r"-1(\.0)?|(?i:fold[-_ ]?)?\d{1,2}(\.0)?"
    return next((name for name in found if all_match(roles.table.text(name), cells)), None)


def _find_split(roles: Roles, request: Search) -> None:
    table, found = roles.table, []
    for name in [*roles.spare, *roles.kept.values()]:
        if len(table.text(name, 1000).unique()) > _MOST_SPLIT_NAMES:
            continue
        cells = table.text(name).unique()[: _MOST_SPLIT_NAMES + 1].to_pylist()
        splits = [request.split_in(cell) if len(words(cell)) <= 2 and "/" not in cell else None for cell in cells]
        flagged = (roles.label or "is" in words(name)) and len(words(name)) <= 3 and request.split_in(name)
        flags = flagged in ("train", "val", "test") and len(cells) > 1 and all(cell.lower() in FLAGS for cell in cells)
        if flags or (len(set(splits)) > 1 and None not in splits):
            found.append(name)
        elif len(set(splits) - {None}) > 1 or ("train" in splits and 1 < len(cells) <= 3):
            raise DataError(
                f"The column {name!r} in {table.where} holds {some(list(map(shown, cells)))}, of which only some are "
                f"splits. Rename them to {', '.join(request.splits)}, or ignore it with columns={{'split': None}}."
            )
    if len(found) > 1:
        raise DataError(f"{table.where} has splits in the columns {found}. Choose one: columns={{'split': ...}}.")
    if found:
        roles.named["split"] = found[0]
        return
    for name in roles.spare:
        if {"split", "partition", "subset"} & set(words(name)) and len(cells := table.text(name).unique()) > 1:
            text = (
                f"The column {name!r} in {table.where} may hold splits, but {some(list(map(shown, cells[:3])))} are "
                "not names of splits. Rename them to train, val and test, or ignore it with columns={'split': None}."
            )
            choices = [{"column": name, "is": [cell]} for cell in cells[:4].to_pylist()]
            roles.doubts.append(doubt("rows", [*choices, None], text))


def _find_camera(roles: Roles) -> None:
    table = roles.table
    found = [
        name
        for name in dict.fromkeys([*roles.spare, *roles.kept.values()])
        if normal(name) in ("camid", "cid", "camno", "cameras", "cameraname", "cameraindex", "camidx")
        or all_match(table.text(name), r"(?i)(c|cam|camera)[-_ ]?\d+")
    ]
    doubtful = [name for name in roles.spare if {"cam", "camera", "camid"} & set(words(name))]
    if len(found) > 1 or (doubtful and not found):
        raise DataError(
            f"{table.where} may have cameras in {found or doubtful}, and they change the scores. "
            f"Pass columns={{'camera': {(found or doubtful)[0]!r}}}, or columns={{'camera': None}} to do without."
        )
    if found:
        roles.named["camera"] = found[0]
