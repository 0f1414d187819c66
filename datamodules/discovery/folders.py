"""Class folders and split folders, in a directory, under a URL or inside an archive."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace

from datamodules.discovery.drafts import Doubt, Draft, Found, Search, doubt, remarking
from datamodules.discovery.name_patterns import FOLD
from datamodules.errors import DataError, some
from datamodules.samples.patterns import escape
from datamodules.samples.places import Listing
from datamodules.samples.table import Note, Samples, unused
from datamodules.storage.names import is_container, normal, stem, words
from datamodules.storage.stores import Store

_STRAY = 20
"""One file in so many, such as a cover picture, may lie outside the class folders."""


@dataclass(frozen=True)
class Tree:
    """The names of the samples below the folder `top`, by the folders that lead on to them."""

    top: tuple[str, ...]
    names: dict[tuple[str, ...], list[str]]

    def path(self, *parts: str) -> str:
        return "/".join((*self.top, *parts))

    def pattern(self, end: str) -> str:
        return "/".join((*map(escape, self.top), end))

    def branches(self) -> dict[str, "Tree"]:
        found: dict[str, dict[tuple[str, ...], list[str]]] = defaultdict(dict)
        for parts, names in self.names.items():
            if parts:
                found[parts[0]][parts[1:]] = names
        return {name: Tree((*self.top, name), names) for name, names in found.items()}


def draft_folders(store: Store, samples: Listing, base: Draft, request: Search, *, unwrap: bool) -> Found:
    """Find splits, then classes. `unwrap` steps into a lone top folder, as packing a folder leaves one."""
    tree = Tree((), {tuple(filter(None, folder.split("/"))): names for folder, names in samples.items()})
    tree = _unwrapped(tree, request, always=unwrap)
    tops = tree.branches()
    named = split_folders(list(tops), request)
    others = sorted(tops.keys() - named.keys())
    # A folder of pictures of trains is a class, not a split.
    nested = [name for name in named if any(tops[name].names)]
    if not named or (others and not nested) or (request.split and others):
        return _splits_inside(store, tree, base, request) or {None: [_classes(store, tree, base, request)]}
    if others and len(named) == 1:
        raise DataError(
            f"{store.root} has the folder {nested[0]!r} beside {some(others)}, so it could be a split or a class. "
            f"Pass data={{'train': ...}} with the folder that holds the class folders."
        )
    if len(set(named.values())) < len(named):
        raise DataError(
            f"{store.root} has two folders for one split among {some(sorted(named))}. Pass `data` as a mapping."
        )
    trees = {split: _unwrapped(tops[name], request, inside=name) for name, split in named.items()}
    classes, found = list(trees["train"].branches()) if "train" in trees else None, Found()
    for split, own in trees.items():
        bare = classes is not None and _is_placeholder(list(own.branches()), classes, request)
        found[split] = [_classes(store, own, base, replace(request, target="none") if bare else request)]
    others = [name for name in others if not request.excludes(store, tree.path(name))]
    # A folder that has the classes, or the name of a split, could belong to one.
    alike = [name for name in others if request.split_in(name) or set(classes or ()) & tops[name].branches().keys()]
    text = (
        f"{store.root} has {some(alike)} beside its splits, and no name says which split that is. Pass `data` as a "
        "mapping from splits to folders, or name it in `exclude`."
    )
    remarks: list[Note | Doubt] = [doubt("ignore", [[tops[name].pattern("**") for name in alike]], text)] * bool(alike)
    return remarking(found, remarks + [unused(f"{some(others)} in {store.root}: not split names.")] * bool(others))


def _splits_inside(store: Store, tree: Tree, base: Draft, request: Search) -> Found:
    """As in `cat/train` and `cat/test`, where each class is divided by itself."""
    below = {
        top: {request.split_named(name) for name in own.branches()} - {None} for top, own in tree.branches().items()
    }
    divided = [top for top, splits in below.items() if len(splits) > 1]
    if len(divided) * 2 <= len(below) or request.layout == "folders":
        return {}
    spellings: dict[str | None, dict[str, None]] = defaultdict(dict)
    for parts in filter(None, tree.names):
        if not (split := len(parts) == 2 and request.split_named(parts[1])):
            raise DataError(
                f"{store.root} has split folders inside {some(sorted(divided))}, which could be classes or whole "
                "datasets. Pass one of them as `data`, or layout='folders' to make each a class without splits."
            )
        spellings[split][tree.pattern(f"*/{parts[1]}/*")] = None
    label = {"folder": len(tree.top) + 1} if _takes_labels(request) else None
    return {split: [base.but(files=one_or_all(list(own)), label=label)] for split, own in spellings.items()}


def one_or_all(patterns: list[str]) -> str | list[str]:
    return patterns[0] if len(patterns) == 1 else patterns


def _takes_labels(request: Search) -> bool:
    return request.split != "predict" and request.target != "none"


def _classes(store: Store, tree: Tree, base: Draft, request: Search) -> Draft:
    labelled = any(tree.names) and _takes_labels(request)
    draft = _without_doubles(store, tree, base.but(files=tree.pattern("**")), request, labelled=labelled)
    if not labelled:
        return draft
    if () in tree.names:
        draft = draft.but(files=tree.pattern("*/**")).remarking(*_loose(store, tree, request))
    level, tops = len(tree.top) + 1, tree.branches()
    given, inner = set(request.classes), {"/".join(parts) for parts in tree.names if parts}
    for start in ("", "/") if given and given.isdisjoint(tops) else ():
        if {start + name for name in inner} <= given:  # the user's classes lie at several depths
            pattern = f"^{re.escape(tree.path(''))}(?P<class>.+)/"
            return draft.but(label={"pattern": pattern} | ({"replace": ["^(.)", r"/\1"]} if start else {}))
    if given and given.isdisjoint(tops) and tops.keys() == set(map(str, range(len(given)))):  # their positions
        return draft.but(label={"folder": level, "as": "cells"})
    if request.layout != "folders" and all(re.fullmatch(FOLD, name) and () not in tops[name].names for name in tops):
        return draft.but(label={"folder": level + 1})
    if request.layout == "folders" or request.retrieval or not (shared := _shared_folders(tops)):
        return draft.but(label={"folder": level})
    if given and given.isdisjoint(tops) != given.isdisjoint(shared):
        return draft.but(label={"folder": level + given.isdisjoint(tops)})
    text = (
        f"The classes of {store.locate(tree.path())} could be its top folders {some(sorted(tops))}, or the folders "
        f"{some(shared)} that each of them holds. For the inner ones, name them as `classes`, or pass a list of "
        "the top folders as `data`. For the top ones, pass layout='folders'."
    )
    choices = [{"folder": level}, {"folder": level + 1}]
    return draft.but(label=choices[0]).remarking(doubt("label", choices, text))


def _loose(store: Store, tree: Tree, request: Search) -> list[Note | Doubt]:
    loose = [key for key in map(tree.path, sorted(tree.names[()])) if not request.excludes(store, key)]
    text = f"{some(loose)} in {store.root}: in no class folder."
    if len(loose) <= max(1, sum(map(len, tree.names.values())) / _STRAY):
        return [unused(text)] * bool(loose)
    return [doubt("ignore", [[tree.pattern("*")]], f"{text} Move them into one, or name them in `exclude`.")]


def _shared_folders(tops: dict[str, Tree]) -> list[str]:
    """`sketch/cat` and `photo/cat` have two levels that could be the classes."""
    inner = [set(tree.branches()) for tree in tops.values()]
    shared = sorted(name for name in set.intersection(*inner) if name[0].isalpha() and not is_container(name))
    return shared if len(inner) > 1 and len(shared) > 1 and len(shared) * 2 > max(map(len, inner)) else []


def has_classes(table: Samples, found: dict[str | None, Samples], request: Search) -> bool:
    """Whether a split's folders are named for what they show, and not `images_1` and `images_2`, or for patients."""
    train = found.get("train", table)
    if train is not table and table.names and set(table.names) <= set(train.names):
        return has_classes(train, found, request)
    others = [set(other.names) for other in found.values() if other is not table and len(other.names) > 1]
    if others and not request.retrieval and all(names.isdisjoint(table.names) for names in others):
        return False
    named = not all(is_container(name) or request.split_in(name) for name in table.names)
    return len(table.names) > 1 and named and not _are_shards(table)


def _are_shards(table: Samples) -> bool:
    """Whether the folders only spread the files by the start of their ids, as in `7e/7e4627eb6f721857.jpg`."""
    rows = range(0, len(table), len(table) // _STRAY + 1)
    pairs = [(table.names[table.first_labels[row]], stem(table.key(row))) for row in rows]
    return all(re.fullmatch("[0-9a-f-]{8,}", name) and name.startswith(folder) for folder, name in pairs)


def _is_placeholder(names: list[str], classes: list[str], request: Search) -> bool:
    """Whether an evaluation split has the one folder that torchvision needs around unlabelled images."""
    if len(names) != 1 or names[0] in classes:
        return False
    return (
        is_container(names[0])
        or normal(names[0]).startswith(("unknown", "unlabel"))
        or bool(request.split_in(names[0]))
    )


def _unwrapped(tree: Tree, request: Search, *, always: bool = False, inside: str = "") -> Tree:
    """Step into a lone folder that only holds the splits or the classes, as `images` or a second `train` does."""
    while len(tops := tree.branches()) == 1 and () not in tree.names:
        name, inner = tops.popitem()
        if () in inner.names or (request.split_named(name) and not inside):
            break
        below = list(inner.branches())
        # All the data is not one class, though one split may be.
        everything = not (inside or request.split or request.layout == "folders" or name in request.classes)
        holds = len(below) > 1 and (
            everything or is_container(name) or name == inside or split_folders(below, request).keys() == set(below)
        )
        if not always and not holds:
            break
        tree = inner
    return tree


def split_folders(names: list[str], request: Search) -> dict[str, str]:
    """Those called after a split, or those that differ only by one, as `train_images` and `test_images` do."""
    names = request.without_second_val(names)
    named = {name: split for name in names if (split := request.split_named(name))}
    longer = {name: split for name in names if (split := request.split_in(name))}
    rests = {
        tuple(w for w in words(name) if not (request.split_in(w) or is_container(w) or w == "set")) for name in longer
    }
    alike = len(rests) == 1 or (named and len(longer) == len(names))  # or `Final_Test` beside only `Training`
    if len(named) < 2 and alike and len(set(longer.values())) == len(longer) > max(1, len(names) / 2):
        return longer
    return named


def _without_doubles(store: Store, tree: Tree, draft: Draft, request: Search, *, labelled: bool) -> Draft:
    """Links can show a folder under several top folders. It belongs where it really is, or else nearest the top."""
    places = defaultdict(list)
    for parts in filter(None, tree.names):
        if not request.excludes(store, folder := tree.path(*parts)):
            origin = store.origin(folder)
            places[folder if origin is None else origin].append(((origin is not None, len(parts)), folder, parts))
    doubles = {}
    for (rank, folder, parts), *others in (sorted(found) for found in places.values() if len(found) > 1):
        for other_rank, other, other_parts in others:
            if other_parts[0] != parts[0] and other_rank != rank:
                doubles[other] = f"{other} (which is {folder})"
            elif other_parts[0] != parts[0] and labelled:
                raise DataError(
                    f"{store.locate(folder)} and {store.locate(other)} are links to one folder, so its files would "
                    "have both labels. Remove one of the links, or name it in `exclude`."
                )
    note = unused(f"{some(sorted(doubles.values()))} in {store.root}: links would put its files in two classes.")
    return draft.ignoring([f"{escape(folder)}/*" for folder in sorted(doubles)]).remarking(*[note] * bool(doubles))
