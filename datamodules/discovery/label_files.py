"""Lists and tables that lie in a folder with their files. Each is used, adds nothing, or leaves a doubt."""

import itertools
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.discovery.drafts import Doubt, Draft, Found, Search, check_settled, doubt, remarking
from datamodules.discovery.folders import has_classes
from datamodules.discovery.lists import draft_list
from datamodules.discovery.name_patterns import FOLD
from datamodules.discovery.stated_splits import by_folder_names
from datamodules.discovery.unused_files import as_patterns, speaks_of_splits
from datamodules.errors import DataError, DataModulesError, MediaError, NoLabelsError, StorageError, some
from datamodules.out_of_resources import check_machine
from datamodules.samples import patterns, rules
from datamodules.samples.schema import FIELDS, LOCATION
from datamodules.samples.splits import cells_of
from datamodules.samples.table import Note, Samples, concatenate, pack_keys, unused
from datamodules.storage.names import MEDIA_ENDING, is_about_the_data, normal, stem, suffix, words
from datamodules.storage.stores import FileSystem, Store, by_folder
from datamodules.tables.cells import NUMBER, all_match, as_text
from datamodules.tables.reading import SUFFIXES

_DEEPEST = 3
_MOST_FILES = 40
_GLANCE = 2**18
_FOLDERS_ALONE = "To go by the folders alone, which ignores any splits that the lists state, pass layout='folders'."
_LABEL_WORDS = {"label", "labels", "truth", "gt"}
_ORIGIN = re.compile("(?i)licen[sc]e|credit|copyright|author|photographer|owner|source|url|date|format|extension")
"""In the names of columns that say where a file came from, and not what it shows."""


class _List(NamedTuple):
    """What the file at `key` says of one split."""

    key: str
    split: str | None
    draft: Draft
    samples: Samples

    @property
    def is_labelled(self) -> bool:
        return self.samples.written is not None or bool(self.samples.names)


_Errors = dict[str, tuple[str | None, DataModulesError]]
_Tables = dict[str | None, Samples]


def with_label_files(store: Store, folders: Found, request: Search) -> tuple[Found, set[str]]:
    """`folders` is what the folders alone say. Lists fill in the classes or the splits that they leave open.

    With the result come the files that were looked into.
    """
    if request.layout == "folders" or request.split == "predict":
        return folders, set()
    if not (keys := _text_files(store, request)):
        return folders, set()
    bare = request.target == "none"
    tables = {split: request.read(drafts[0]) for split, drafts in folders.items()}
    keys = _mentioning(store, keys, tables)
    asked = request.columns.get("label") or request.label_separator or request.target in ("value", "multilabel")
    open_splits = [split for split, table in tables.items() if asked or not has_classes(table, tables, request)]
    # A file inside a class folder is about that class, as the boxes of its images are.
    classes = {name for split, table in tables.items() if split not in open_splits for name in table.names}
    seen, keys = set(keys), [key for key in keys if classes.isdisjoint(key.split("/")[:-1])]
    if not keys:
        return folders, seen
    whole = concatenate(list(tables.values()))
    pool = None if None in folders else "train"
    label = folders[pool][0].source.get("label") if pool in folders and pool not in open_splits else None
    lists, errors = _read_all(store, keys[:_MOST_FILES], folders, label, request)
    if list(folders) == [None] and (folds := _fold_lists(lists, whole, label, request)):
        return {None: folds}, seen
    unsure = [each for found in lists for each in found.draft.doubts if each.key == "described_by"]
    grouping = [each for each in lists if each.draft.source.keys() & {"group", "fold"}]
    lists = [each for each in lists if not _only_groups(each, label)]
    if bare:  # only splits matter, and split folders have said them
        lists = [each for each in lists if each.split not in folders and each.split not in (None, "predict")]
        errors = {
            key: (split, error)
            for key, (split, error) in errors.items()
            if None in folders and (split or speaks_of_splits(key, request))
        }
    agreeing = [each for each in lists if bare or not each.is_labelled or _groups_alike(each.samples, whole)]
    # Class folders stand, unless a split lacks them, or a list that agrees with them has more to say.
    needed = any(split not in ("test", "predict") for split in open_splits) or any(
        each.split not in (None, "train", "predict", *folders) or _has_more(each) for each in agreeing
    )
    if needed and len(keys) > _MOST_FILES and not bare:
        raise _several(store, keys)
    if needed:
        chosen = _choose(store, lists, errors, request)
    else:
        whole_files = {each.key for each in lists} - {each.key for each in lists if each.split not in open_splits}
        chosen = _choose(store, [each for each in lists if each.key in whole_files], {}, request)
    described = [each.draft.source.get("described_by", {}).get("table") for each in chosen.values()]
    rivals = [
        each
        for each in lists
        if each.draft.source["table"] not in described
        if not any(each is other for other in agreeing) and _could_be_classes(each, folders, request)
        if not any(each.key == other.key or _same(each.samples, other.samples) for other in chosen.values())
    ]
    faulty = {
        key: error for key, (split, error) in errors.items() if _could_matter(key, split, chosen, folders, request)
    }
    remarks = [*_doubts(store, rivals, faulty, request), *unsure]
    found, used = _combined(store, chosen, folders, tables, request), {each.key for each in chosen.values()}
    pool = None if None in found else "train"
    for each in grouping if pool in found else ():
        if (draft := _with_groups_of(each, found[pool][0], request)) is not found[pool][0]:
            found, used = found | {pool: [draft]}, used | {each.key}
    if idle := sorted(seen - used):
        remarks.append(unused(f"{some(idle)} in {store.root}, with nothing to add."))
    return remarking(found, remarks), seen


def _only_groups(found: _List, label: Any) -> bool:
    """Such a table does not say which files are samples, or in which order."""
    source = found.draft.source
    says_more = found.split or found.samples.cells or source.keys() & FIELDS.keys() - {"label", "group", "fold"}
    return not says_more and source.get("label") in (label, None) and bool(source.keys() & {"group", "fold"})


def _fold_lists(lists: list[_List], whole: Samples, label: Any, request: Search) -> list[Draft]:
    """Lists such as `fold1.txt` and `fold2.txt`, if they have each file once between them."""
    folds = [each for each in lists if each.split is None and re.search(FOLD, posixpath.basename(each.key))]
    if len(folds) < 2:
        return []
    keys = _keys([each.samples for each in folds])
    if len(keys) != len(whole) or not _among(whole, keys).all():
        return []
    return [each.draft if each.is_labelled else each.draft.but(label=label) for each in folds]


def _with_groups_of(table: _List, draft: Draft, request: Search) -> Draft:
    """With the groups and folds that a further table gives its files."""
    own, other = draft.source, table.draft.source
    stated = own | own.get("described_by", {})
    facts = {key: other[key] for key in ("group", "fold") if key in other and key not in stated}
    if not facts or draft.doubts or not (named := _among(request.read(draft), table.samples.keys)).any():
        return draft
    has_columns = stated.keys() & {*FIELDS, "members"} - {"label"} or rules.columns_in(stated.get("label", {}))
    if named.all() and not has_columns:
        return draft.but(described_by={key: rule for key, rule in description(table.draft).items() if key != "label"})
    if named.all() and "table" in own and isinstance(by := own.get("path", "path"), str) and "described_by" not in own:
        first, second = (request.reader.columns(source) for source in (own, other))
        if by in request.reader.table(other).columns and not pc.index_in(first.text(by), second.text(by)).null_count:
            join = {key: other[key] for key in ("table", "dialect") if key in other} | {"by": by}
            return draft.but(join=[*own.get("join", ()), join], **facts)
    text = (
        f"{other['table']} gives each file's {min(facts)}, but its rows do not match the training files. Put that "
        "column in one table with all of them and pass it as `data`, or name this one in `exclude`."
    )
    return draft.remarking(doubt("ignore", [[patterns.escape(table.key)]], text))


def _could_be_classes(rival: _List, folders: Found, request: Search) -> bool:
    """Captions and checksums differ from row to row, and a file's own name says best whom it shows."""
    if any("pattern" in drafts[0].source.get("label", ()) for drafts in folders.values()) and request.retrieval:
        return False
    distinct = len(np.unique(_codes(rival.samples)))
    return distinct < max(len(rival.samples), 3) or not _LABEL_WORDS.isdisjoint(words(stem(rival.key)))


def _could_matter(key: str, split: str | None, chosen: dict[Any, _List], folders: Found, request: Search) -> bool:
    """For a list that cannot be read, only its name is left to go by."""
    if (
        speaks_of_splits(key, request)
        and (not split or split not in (*chosen, *folders))
        and len(chosen or folders) == 1
    ):
        return not request.split
    return not chosen and not request.retrieval and not _LABEL_WORDS.isdisjoint(words(stem(key)))


def _doubts(store: Store, rivals: list[_List], faulty: dict[str, Any], request: Search) -> list[Note | Doubt]:
    fix = f"Pass that file as `data` to use it. {_FOLDERS_ALONE}"
    found: list[Note | Doubt] = []
    for key, _, draft, _ in rivals[:1]:
        text = f"The labels in {store.locate(key)} do not follow the folders or the other lists. {fix}"
        found.append(doubt("described_by", [description(draft), None], text))
    for key, error in list(faulty.items())[:1]:
        cause = str(error).partition("\n")[0]
        text = f"{store.locate(key)} may hold labels or splits, but cannot be used as it is. {cause} {fix}"
        found.append(doubt("ignore", [[patterns.escape(key)]], text))
    return found


def description(draft: Draft) -> dict[str, Any]:
    return {key: rule for key, rule in draft.source.items() if key in (*LOCATION, *FIELDS) and key != "root"}


def unlisted(
    store: Store, listed: list[Samples], request: Search, among: list[Samples] | None = None
) -> list[Note | Doubt]:
    """Files that no list names are no samples. Where most are such, the lists may be only a part of the labels."""
    everything = pack_keys(patterns.keys_of(request.reader.media(store))) if among is None else _keys(among)
    others = everything.filter(pc.invert(pc.is_in(everything, _keys(listed)))).to_pylist()
    if not (left := sorted(key for key in map(os.fsdecode, others) if not request.excludes(store, key))):
        return []
    text = f"{len(left):,} {request.noun} in {store.root} are in no list ({some(left, 3)})."
    if among is None or len(left) * 2 <= len(everything):
        return [unused(text)]
    ignored = as_patterns(dict(by_folder(left)), dict(by_folder(map(os.fsdecode, _keys(listed).to_pylist()))))[:5]
    return [doubt("ignore", [ignored], f"{text} Add them to one, name them in `exclude`, or pass the lists as `data`.")]


def _is_template(key: str) -> bool:
    """A competition's sample of a submission has labels, but they are placeholders."""
    return "submission" in normal(stem(key))


def lists_among(store: Store, folders: Found, request: Search) -> list[str]:
    """The text files and tables that mention the samples of these folders."""
    tables = {split: request.read(drafts[0]) for split, drafts in folders.items()}
    keys = _text_files(store, request)
    return _mentioning(store, keys, tables) if keys else []


def _text_files(store: Store, request: Search) -> list[str]:
    return [
        key
        for key in patterns.keys_of(request.other_files(store))
        if (key.count("/") <= _DEEPEST or "/ImageSets/Main/" in key) and suffix(key) in SUFFIXES
        if not is_about_the_data(key) and not request.excludes(store, key)
    ]


def _mentioning(store: Store, keys: list[str], folders: _Tables) -> list[str]:
    """Those that mention the samples. A sample's own file of the same name is no list."""
    stems = pc.replace_substring_regex(_keys(list(folders.values())), rf"^.*/|{MEDIA_ENDING}$", "")
    own = pc.is_in(pa.array([stem(key).encode(errors="replace") for key in keys], stems.type), stems).to_pylist()
    ends = pc.replace_substring_regex(stems, r"^.*[\s,;]|_\d{6}_\d{6}$", "").unique()
    wanted = {end.decode(errors="ignore").lower() for end in ends.to_pylist()}
    keys = sorted(key for key, is_own in zip(keys, own) if not is_own)
    keys = [key for _, group in itertools.groupby(keys, posixpath.dirname) for key in list(group)[: _MOST_FILES + 1]]
    classes = {name.lower() for table in folders.values() for name in table.names}
    return [key for key in keys if suffix(key) == "parquet" or mentions(store, key, wanted, classes)]


def mentions(store: Store, key: str, stems: set[str], classes: Collection[str] = ()) -> bool:
    """Whether the start of a text file names some of the files that have these `stems`."""
    try:
        whole = suffix(key) == "json" or not isinstance(store, FileSystem)
        data = store.read(key) if whole else store.read_range(key, 0, _GLANCE)  # type: ignore[attr-defined]
    except MediaError:
        return False
    at = max(data.find(b'"file_name"'), 0)
    text = data[at : at + _GLANCE].replace(b"\0", b"").decode(errors="ignore").lower()
    found = stems.intersection(re.split(r"""[\s,;|"'/\\:\[\]{}]+""", re.sub(MEDIA_ENDING, " ", text)))
    if re.search(MEDIA_ENDING, text):
        return bool(found)
    # A number may be a file's name by chance, as in a numbered list of the classes.
    lines = text.strip().count("\n") + 1
    if 1 < lines == len(classes) and all(name in text for name in classes) and "/" not in text:
        return False
    return len(found) >= min(3, len(stems), max(lines - 1, 1))


def _read_all(
    store: Store, keys: list[str], folders: Found, label: Any, request: Search
) -> tuple[list[_List], _Errors]:
    """`label` is the rule of the class folders, if there are any."""
    lists, errors, ignore = [], _Errors(), next(iter(folders.values()))[0].source.get("ignore")
    for key in keys:
        named, template = request.split_of_file(key), _is_template(key)
        for attempt in ["predict"] if template else [named, "predict"] if named == "test" else [named]:
            columns = {**request.columns, "label": None} if template else request.columns
            try:
                found = draft_list(store, key, replace(request, split=attempt, columns=columns, root=None), ignore)
                found = {split: [_among_class_folders(draft, label, request)] for split, (draft,) in found.items()}
                if any(each.key == "label" for (draft,) in found.values() for each in draft.doubts):
                    check_settled(found)
                if None in found and not named and not template and None not in folders:
                    found = by_folder_names(found[None][0], request, least=1) or found
                own = "predict" if template else named
                lists += [_List(key, split or own, draft, request.read(draft)) for split, (draft,) in found.items()]
            except StorageError:
                raise
            except DataModulesError as error:
                check_machine(error)
                errors.setdefault(key, (named, error))
                continue
            errors.pop(key, None)
            break
    return lists, {key: error for key, error in errors.items() if not _is_template(key)}


def _among_class_folders(draft: Draft, label: Any, request: Search) -> Draft:
    """A table without a label column leaves the classes to the folders, unless another column looks like classes."""
    lacking = [each for each in draft.doubts if isinstance(each.error, NoLabelsError)]
    if label is None or not lacking:
        return draft
    rows = request.reader.rows(draft.source)
    folders = rules.value(label, rows.table, rows.files)
    if folders.null_count:
        return draft
    draft = replace(draft.but(label=label), doubts=tuple(each for each in draft.doubts if each not in lacking))
    codes, classes = rules.as_names(folders)
    rivals = []
    for name in (name for name in lacking[0].choices if isinstance(name, str) and not _ORIGIN.search(name)):
        cells = as_text(rows.table.columns[name])
        own, names = rules.as_names(cells)
        if _pair_off(own, codes):
            return draft
        repeated = 1 < len(names) <= len(cells) / 2 and not all_match(cells, f"{NUMBER}|")
        rivals += [name] * (repeated or (len(classes) > 1 and set(names) == set(classes)))
    text = (
        f"The column {some(rivals)} of {rows.table.where} could be the labels, and does not follow the folders. To use "
        f"it, pass that file as `data` with columns={{'label': ...}}. {_FOLDERS_ALONE}"
    )
    choices = [description(draft.but(label=name)) for name in rivals]
    return draft.remarking(doubt("described_by", [*choices, None], text)) if rivals else draft


def _has_more(found: _List) -> bool:
    """Whether a list has times, cameras, groups or columns that were asked for, which folders cannot give."""
    return bool(found.samples.cells) or any((column == column).any() for column in found.samples.columns.values())


def _share_labels(offers: dict[str | None, list[_List]], request: Search) -> None:
    """One list may label every file, while others say which of them are in which split."""
    whole, held = offers[None][0], []
    for split, lists in offers.items():
        for at, each in enumerate(lists if split not in (None, "predict") else ()):
            if _among(each.samples, whole.samples.keys).all():
                held.append(each)
                if each.samples.written is None:
                    draft = replace(each.draft.but(label=None, described_by=description(whole.draft)), implied=False)
                    lists[at] = each._replace(draft=draft, samples=request.read(draft))
    if held:
        rest = whole.samples.take(~_among(whole.samples, _keys([each.samples for each in held])))
        draft = whole.draft.but(without=list(dict.fromkeys(each.split for each in held)))
        offers[None] = [] if "train" in offers or not len(rest) else [whole._replace(draft=draft, samples=rest)]


def _choose(store: Store, lists: list[_List], errors: _Errors, request: Search) -> dict[str | None, _List]:
    """The one list for each split."""
    offers: dict[str | None, list[_List]] = defaultdict(list)
    for each in lists:
        offers[each.split].append(each)
    if len(offers.get(None, ())) == 1 and offers[None][0].samples.written is not None:
        _share_labels(offers, request)
    if None in offers and len(offers) > 1 and (unnamed := offers.pop(None)):
        offers["train"] += unnamed
    chosen = {}
    for split, own in offers.items():
        # `train.txt` goes before `trainval.txt`, which only joins two others.
        own = [each for each in own if "val" not in offers or "trainval" not in normal(stem(each.key))] or own
        best = [each for each in own if each.samples.written is not None]
        best = best or [each for each in own if each.is_labelled] or own
        rivals = [each for each in own if each.is_labelled == best[0].is_labelled]
        if split != "predict" and not all(_same(each.samples, best[0].samples) for each in rivals):
            raise _several(store, [each.key for each in own])
        chosen[split] = max(best, key=_has_more)
    labelled = any(each.is_labelled for each in chosen.values())
    for key, (split, error) in errors.items():
        if (not labelled and request.target != "none") or (split and split not in chosen):
            if len(alike := [other for other, (named, _) in errors.items() if named == split]) > 1:
                raise _several(store, alike)
            others = [other for other in dict.fromkeys([*errors, *(each.key for each in lists)]) if other != key]
            also = f" Other lists in the folder are {some(others)}; any of them can be `data`." if others else ""
            text, gap, draft = str(error).partition("\n")
            error.args = (f"{text}{also} {_FOLDERS_ALONE}{gap}{draft}",)
            raise error
    if (
        "predict" in chosen
        and "test" in chosen
        and _among(chosen["predict"].samples, chosen["test"].samples.keys).all()
    ):
        del chosen["predict"]
    return chosen if labelled or len(chosen) > 1 or request.target == "none" else {}


def _several(store: Store, keys: list[str]) -> DataError:
    return DataError(
        f"{store.root} has several files that could hold its labels: {some(keys, 12)}. Pass one as `data`, or one for "
        f"each split as data={{'train': ..., 'val': ...}}, with this folder as `root`. {_FOLDERS_ALONE}"
    )


def _keys(tables: list[Samples]) -> pa.ChunkedArray:
    return pa.chunked_array([chunk for table in tables for chunk in table.keys.chunks], pa.large_binary())


def _among(table: Samples, keys: pa.ChunkedArray) -> np.ndarray:
    return np.asarray(pc.is_in(table.keys, keys))


def _codes(table: Samples) -> np.ndarray:
    """A number for each row that is the same where the labels are."""
    return table.first_labels if table.written is None else cells_of(table).single.indices.to_numpy()


def _groups_alike(table: Samples, other: Samples) -> bool:
    """Whether all of `table` is in `other`, and falls into the same classes there, whatever they are called."""
    rows = pc.index_in(table.keys, other.keys)
    if rows.null_count:
        return False
    return _pair_off(_codes(table), _codes(other)[rows.to_numpy()])


def _pair_off(first: np.ndarray, second: np.ndarray) -> bool:
    pairs = np.unique(np.stack([first, second]), axis=1)
    return len(set(pairs[0])) == len(set(pairs[1])) == pairs.shape[1]


def _same(table: Samples, other: Samples) -> bool:
    return len(table) == len(other) and _groups_alike(table, other)


def _combined(store: Store, lists: dict[str | None, _List], folders: Found, tables: _Tables, request: Search) -> Found:
    """The lists, and the split folders that none of them touches."""
    if not lists:
        return folders
    found: Found = {split: [each.draft] for split, each in lists.items()}
    listed = [each.samples for each in lists.values()]
    apart = [s for s, table in tables.items() if s and s not in lists and not _among(table, _keys(listed)).any()]
    pool = None if None in folders else "train"
    if pool in folders and lists.keys() <= {"val", "test"} and "train" not in apart:
        has_labels = request.target == "none" or has_classes(tables[pool], tables, request)
        if has_labels and not _among(tables[pool], _keys(listed)).all():  # the lists only say what is held out
            found = {"train": [folders[pool][0].but(without=list(lists))]} | found
            listed.append(tables[pool])
    left = unlisted(store, listed, request, [table for split, table in tables.items() if split not in apart])
    return remarking(found | {split: folders[split] for split in apart}, left)
