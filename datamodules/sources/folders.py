"""Class folders and split folders, in a directory, under a URL or inside an archive."""

from collections import Counter, defaultdict
from dataclasses import replace

from datamodules.errors import DataError, DataNotFoundError, some
from datamodules.sources.names import IMAGE_SUFFIXES, is_container, normal, suffix, words
from datamodules.sources.request import Found, Request
from datamodules.sources.samples import Note, Samples, from_names, passed_over
from datamodules.sources.stores import Store

Tree = dict[tuple[str, ...], list[str]]
"""The keys of samples, by the folders that lead to them."""


def scan(store: Store, request: Request, listing: dict[str, list[str]]) -> Tree:
    tree: Tree = defaultdict(list)
    for folder, files in listing.items():
        prefix = f"{folder}/" if folder else ""
        if media := [prefix + name for name in files if request.is_media(name)]:
            tree[_parts(folder)] += media
    if request.video and not tree:  # each folder of extracted frames is one video
        for folder, files in listing.items():
            if folder and any(suffix(name) in IMAGE_SUFFIXES for name in files):
                tree[_parts(folder)[:-1]].append(folder)
    if not tree:
        kinds = Counter(suffix(name) for files in listing.values() for name in files).most_common()
        found = f", only {some([f'{count:,} .{kind}' for kind, count in kinds])}" if kinds else ""
        raise DataNotFoundError(
            f"{store.root} holds no {request.noun} ({', '.join(request.suffixes)}){found}. "
            "Point `data` at a folder with one subfolder per class, or at a list of files."
            + (
                " For other formats, give `pixels=Pixels(...)` `channels`, a `reader` or `suffixes`."
                * bool(kinds and not request.video)
            )
        )
    return tree


def read_tree(store: Store, tree: Tree, request: Request, *, unwrap: bool) -> Found:
    """Find splits, then classes. `unwrap` steps into a lone top folder, as packing a folder leaves one."""
    tree = _unwrapped(tree, request, always=unwrap)
    tops = _by_top(tree)
    named = _split_folders(list(tops), request)
    others = sorted(tops.keys() - named.keys())
    # A folder of pictures of trains is a class, not a split.
    nested = [name for name in named if any(tops[name])]
    if not named or (others and not nested) or (request.split and others):
        if inside := _splits_inside(store, tops, request):
            return {split: _read_classes(store, part, request) for split, part in inside.items()}
        return {None: _read_classes(store, tree, request)}
    if others and len(named) == 1:
        raise DataError(
            f"{store.root} has the folder {nested[0]!r} beside {some(others)}, so it could be a split or a class. "
            f"Pass data={{'train': ...}} with the folder that holds the class folders."
        )
    if len(set(named.values())) < len(named):
        raise DataError(
            f"{store.root} has two folders for one split among {some(sorted(named))}. Pass `data` as a mapping."
        )
    trees = {name: _unwrapped(tops[name], request, inside=name) for name in named}
    found: Found = {split: _read_classes(store, trees[name], request, name) for name, split in named.items()}
    for name, split in named.items():
        if "train" in found and _is_placeholder(found[split].names, found["train"].names, request):
            found[split] = _read_classes(store, trees[name], replace(request, target="none"), name)
    text = f"Not reading {some(others)} in {store.root}: not split names. Pass `data` as a mapping to use them."
    others = [name for name in others if not request.excludes(store, name)]
    return {split: table.noting(*[passed_over(text)] * bool(others)) for split, table in found.items()}


def _splits_inside(store: Store, tops: dict[str, Tree], request: Request) -> dict[str, Tree]:
    """The trees of `cat/train` and `cat/test`, where each class is divided by itself."""
    below = {top: {request.split_named(parts[0]) for parts in tree if parts} - {None} for top, tree in tops.items()}
    divided = [top for top, splits in below.items() if len(splits) > 1]
    if len(divided) * 2 <= len(tops) or request.layout == "folders":
        return {}
    trees: dict[str, Tree] = defaultdict(dict)
    for top, tree in tops.items():
        for parts, keys in tree.items():
            if not (split := len(parts) == 1 and request.split_named(parts[0])):
                raise DataError(
                    f"{store.root} has split folders inside {some(sorted(divided))}, which could be classes or whole "
                    "datasets. Pass one of them as `data`, or layout='folders' to make each a class without splits."
                )
            trees[split][top, *parts] = keys
    return trees


def _inner_classes(store: Store, tree: Tree) -> list[Note]:
    """`sketch/cat` and `photo/cat` have two levels that could be the classes."""
    inner = [{parts[0] for parts in below if parts} for below in _by_top(tree).values()]
    shared = sorted(name for name in set.intersection(*inner) if name[0].isalpha() and not is_container(name))
    if len(inner) < 2 or len(shared) < 2 or len(shared) * 2 <= max(map(len, inner)):
        return []
    text = (
        f"The top folders of {store.root} are read as the classes, though each holds the folders {some(shared)}. If "
        "those are the classes, pass a list of the top folders as `data`. If not, pass layout='folders'."
    )
    return [Note("read", text, serious=True)]


def has_classes(table: Samples, found: Found, request: Request) -> bool:
    """Whether a split's folders are named for what they show, and not `images_1` and `images_2`, or for patients."""
    train = found.get("train", table)
    if train is not table and table.names and set(table.names) <= set(train.names):
        return has_classes(train, found, request)
    others = [set(other.names) for other in found.values() if other is not table and len(other.names) > 1]
    if others and not request.retrieval and all(names.isdisjoint(table.names) for names in others):
        return False
    return len(table.names) > 1 and not all(is_container(name) or request.split_in(name) for name in table.names)


def _is_placeholder(names: list[str], classes: list[str], request: Request) -> bool:
    """Whether an evaluation split has the one folder that torchvision needs around unlabelled images."""
    if len(names) != 1 or names[0] in classes:
        return False
    return (
        is_container(names[0])
        or normal(names[0]).startswith(("unknown", "unlabel"))
        or bool(request.split_in(names[0]))
    )


def _unwrapped(tree: Tree, request: Request, *, always: bool = False, inside: str = "") -> Tree:
    """Step into a lone folder that only holds the splits or the classes, as `images` or a second `train` does."""
    while len(tops := _by_top(tree)) == 1 and () not in tree:
        name, inner = tops.popitem()
        if () in inner or (request.split_named(name) and not inside):
            break
        below = list(_by_top(inner))
        holds = len(below) > 1 and (
            is_container(name) or name == inside or _split_folders(below, request).keys() == set(below)
        )
        if not always and not holds:
            break
        tree = inner
    return tree


def _split_folders(names: list[str], request: Request) -> dict[str, str]:
    """Those called after a split, or those that differ only by one, as `train_images` and `test_images` do."""
    names = request.without_second_val(names)
    named = {name: split for name in names if (split := request.split_named(name))}
    longer = {name: split for name in names if (split := request.split_in(name))}
    rests = {
        tuple(w for w in words(name) if not (request.split_in(w) or is_container(w) or w == "set")) for name in longer
    }
    if len(named) < 2 and len(rests) == 1 and len(set(longer.values())) == len(longer) > max(1, len(names) / 2):
        return longer
    return named


def _read_classes(store: Store, tree: Tree, request: Request, folder: str = "") -> Samples:
    labelled = any(tree) and request.split != "predict" and request.target != "none"
    notes = [Note("read", f"{store.locate(folder)}: {'a class for each folder' if labelled else 'files alone'}")]
    if labelled and () in tree:
        if loose := [key for key in tree[()] if not request.excludes(store, key)]:
            fix = "Move them into one, or `exclude` them."
            notes.append(passed_over(f"Not reading {some(loose)} in {store.root}: in no class folder. {fix}"))
        tree = {parts: keys for parts, keys in tree.items() if parts}
    if labelled and request.layout != "folders" and not request.retrieval:
        notes += _inner_classes(store, tree)
    tree, doubled = _without_doubles(store, tree, request, labelled=labelled)
    notes += doubled
    order = sorted(tree, key=lambda parts: (parts[:1], "/".join(parts)))  # torchvision's order
    keys = [key for parts in order for key in sorted(tree[parts])]
    labels = [parts[0] for parts in order for _ in tree[parts]] if labelled else None
    return from_names(store, keys, labels).noting(*notes)


def _without_doubles(store: Store, tree: Tree, request: Request, *, labelled: bool) -> tuple[Tree, list[Note]]:
    """Links can show a folder under several top folders. It belongs where it really is, or else nearest the top."""
    places = defaultdict(list)
    for parts, keys in tree.items():
        folder = keys[0].rpartition("/")[0] if keys else ""
        if parts and not request.excludes(store, folder):
            origin = store.origin(folder)
            places[folder if origin is None else origin].append(((origin is not None, len(parts)), folder, parts))
    doubles = {}
    for (rank, folder, parts), *others in (sorted(found) for found in places.values() if len(found) > 1):
        for other_rank, other, other_parts in others:
            if other_parts[0] != parts[0] and other_rank != rank:
                doubles[other_parts] = f"{other} (which is {folder})"
            elif other_parts[0] != parts[0] and labelled:
                raise DataError(
                    f"{store.locate(folder)} and {store.locate(other)} are links to one folder, so its files would "
                    "have both labels. Remove one of the links, or name it in `exclude`."
                )
    if not doubles:
        return tree, []
    text = f"Not reading {some(sorted(doubles.values()))} in {store.root}: links would put its files in two classes."
    kept = {parts: keys for parts, keys in tree.items() if parts not in doubles}
    return kept, [passed_over(f"{text} Remove the links, or `exclude` them.")]


def _parts(folder: str) -> tuple[str, ...]:
    return tuple(folder.split("/")) if folder else ()


def _by_top(tree: Tree) -> dict[str, Tree]:
    tops: dict[str, Tree] = defaultdict(dict)
    for parts, keys in tree.items():
        if parts:
            tops[parts[0]][parts[1:]] = keys
    return tops
