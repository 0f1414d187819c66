"""Files that hold the boxes of many images: COCO's, CVAT's, Label Studio's, and tables."""

import contextlib
import posixpath
import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

import msgspec
import pyarrow.compute as pc

from datamodules.discovery.detection import TABLE
from datamodules.discovery.detection.columns import object_columns, with_named_rest
from datamodules.discovery.drafts import Draft, Found, Search, merge, remarking
from datamodules.discovery.lists import draft_table, field_rules, split_cells, table_source, with_files_found
from datamodules.discovery.roles import Roles, find_roles
from datamodules.errors import DataError, MissingFilesError, some
from datamodules.samples.formats import BOX
from datamodules.samples.label_files import DOCUMENTS
from datamodules.samples.schema import Source, as_list
from datamodules.samples.table import Note, Paths, unused
from datamodules.storage.names import is_for_companions, normal, stem, suffix
from datamodules.storage.opening import open_parent
from datamodules.storage.stores import Store
from datamodules.tables.annotations.xml import read_xml
from datamodules.tables.cells import all_match, is_list
from datamodules.tables.table import REST
from datamodules.tables.text import read_utf8

_GLANCED = 20
_BEFORE_THE_NAME = r"^.*[/\\]", r"^.*[/\\]([0-9a-f]{8}-)?"
"""Label Studio puts a hash before the name of an uploaded file."""


def tool_source(store: Store, key: str, request: Search) -> Source | None:
    """None for a file that is in no tool's format."""
    if suffix(key) not in ("json", "xml"):
        return None
    data = read_xml(store, key) if suffix(key) == "xml" else read_utf8(store, key)
    if (kind := _format_of(data)) is None:
        return None
    table = request.reader.places.keep_file(store, key)
    source = {"root": (request.root or store).root, "table": table, "format": kind}
    request.reader.table(source, DOCUMENTS[kind](data, store.locate(key), shapes=bool(request.shapes)))
    return source | ({"under": posixpath.dirname(key)} if "/" in key and request.root is None else {})


def _format_of(data: bytes) -> str | None:
    if re.match(rb"\s*<", data):
        return "cvat" if re.search(rb"<annotations[\s>]", data[:1000]) else None
    if re.match(rb"\s*\[", data):
        tasks = all(b'"%b"' % name in data for name in (b"data", b"annotations", b"result"))
        return "label_studio" if tasks or b'"original_width"' in data else None
    if b'"images"' not in data:
        return None
    if all(b'"%b"' % name in data for name in (b"annotations", b"image_id", b"category_id")):  # without parsing it
        return "coco"
    with contextlib.suppress(msgspec.DecodeError, RecursionError):  # the reader names the fault
        keys = msgspec.json.decode(data, type=dict[str, msgspec.Raw]).keys()
        return "coco" if "images" in keys and (keys & {"annotations", "categories"} or b'"id"' in data) else None
    return "coco"


def boxes_source(store: Store, key: str, request: Search) -> Source | None:
    """For a file in a folder. None if it lists no boxes, or only those that a model found."""
    if (source := tool_source(store, key, request)) is not None or suffix(key) == "xml":
        return source
    try:
        table = request.reader.table(source := table_source(store, key, request))
    except DataError:
        if suffix(key) != "parquet" and re.search(rb"(?i)bbox|x_?min", store.read(key)[:1000]):
            raise
        return None
    if REST in table.columns:
        return source if with_named_rest(table) else None
    table = request.reader.columns(source)
    boxed = "box" in (object_columns(table, replace(request, columns=_of_boxes(request, table.columns)))[0] or {})
    return source if boxed and "score" not in map(normal, table.columns) else None


def _of_boxes(request: Search, names: Any) -> dict[str, Any]:
    """Those of the user's `columns` that would make this a table of boxes."""
    given = {role: request.columns[role] for role in ("box", *BOX) if role in request.columns}
    return given if all(name in names for value in given.values() for name in as_list(value)) else {}


def layout_of(source: Source) -> str:
    return source.get("format", TABLE)


def draft_document(source: Source, request: Search, split: str | None) -> Found:
    if "format" not in source:
        return draft_table(source, request, split)
    table = request.reader.table(source)
    if not len(table):
        raise DataError(f"{table.where} lists no images. Export it again, or name it in `exclude`.")
    own = {name: cells for name, cells in table.columns.items() if not is_list(cells.type)}
    roles = find_roles(replace(table, columns=own), request.with_columns(path="path"))
    draft = Draft(source | field_rules(roles, request)).remarking(*roles.doubts)
    draft = draft.but(under=_images_folder(source, roles, request, split) or None)
    found = Found()
    for name, cells in split_cells(table, roles.named.get("split"), request).items():
        part = draft.but(rows=name and {"column": roles.named["split"], "is": cells})
        found[name] = [_with_images(part, roles, request, split or name)]
    return found


def _with_images(draft: Draft, roles: Roles, request: Search, split: str | None) -> Draft:
    """Paths on the labeller's machine may leave only the names to go by, unless their folders speak of a split."""
    try:
        return with_files_found(draft, roles, request, split)
    except MissingFilesError as error:
        folders = pc.replace_substring_regex(roles.table.text("path"), r"[^/\\]*$", "").unique()
        foreign = all_match(folders, r"(\.\.|[a-zA-Z]:)?[/\\].*") and not any(
            map(request.split_in, folders.to_pylist())
        )
        for start in _BEFORE_THE_NAME if foreign and not error.files and len(folders) == 1 else ():
            with contextlib.suppress(MissingFilesError):
                return with_files_found(
                    draft.but(path={"column": "path", "replace": [start, ""]}), roles, request, split
                )
        raise


def _images_folder(source: Source, roles: Roles, request: Search, split: str | None) -> str:
    """Where the paths start. Finding each file by its name would give the same, but slowly."""
    store, under = request.reader.places.store(source["root"]), source.get("under", "")
    paths = roles.table.text("path")[:: len(roles.table) // _GLANCED + 1].to_pylist()
    if not store.lists_all:
        return under
    above, glanced = posixpath.dirname(paths[0]), set(map(posixpath.basename, paths))

    def holds(start: str) -> bool:
        keys = [posixpath.split(posixpath.join(start, path)) for path in paths]
        listing = dict(store.folders({folder for folder, _ in keys}))
        return all(name in listing.get(folder, ()) for folder, name in keys)

    if holds(under):
        return under
    folders = [folder for folder, names in request.reader.media(store).items() if not glanced.isdisjoint(names)]
    starts = [
        folder.removesuffix(above).rstrip("/") for folder in folders if f"/{folder}".endswith(above and f"/{above}")
    ]
    starts = [start for start in starts if not is_for_companions(start)]
    top = posixpath.join(posixpath.dirname(under), "")
    starts = [start for start in starts if start.startswith(top)] or starts
    starts = [start for start in starts if split and request.split_of_file(f"{start}/") == split] or starts
    starts = list(filter(holds, starts))  # only now, or one missing image would let another split's folder win
    return starts[0] if len(starts) == 1 else under


def draft_given(store: Store, key: str, request: Search) -> Found | None:
    """A tool's file that the user names. One in a folder such as `annotations` may have its images beside that."""
    if (source := tool_source(store, key, request)) is None:
        return None
    split = request.split or request.split_of_file(key)
    try:
        return draft_document(source, request, split)
    except MissingFilesError as error:
        if error.files or request.root is not None or not is_for_companions(posixpath.basename(store.root)):
            raise
    above = request.reader.places.keep(open_parent(store.root, request.storage_options)[0])
    return draft_document(source | {"root": above.root}, request, split)


def without_other_tasks(keys: list[str]) -> list[str]:
    """Beside `instances_val.json`, COCO has `captions_val.json` and more, which take long to read."""
    ends = {(posixpath.dirname(key), own[1]) for key in keys if (own := re.fullmatch("instances(_.+)", stem(key)))}
    tasks = "(captions|person_keypoints|stuff|panoptic|labels)(_.+)"
    others = {key: re.fullmatch(tasks, stem(key)) for key in keys}
    return [key for key, other in others.items() if not other or (posixpath.dirname(key), other[2]) not in ends]


def draft_documents(store: Store, sources: dict[str, Source], request: Search) -> Found:
    """`sources` are those of a folder, by their keys. Each is in the split that its name or its folder speaks of."""
    request.check_one_val(list(sources), store.root)
    offers: dict[str | None, list[Draft]] = defaultdict(list)
    absent: dict[str, MissingFilesError] = {}
    for key, source in sources.items():
        named = request.split_of_file(key)
        if "trainval" in normal(stem(key)) and {"train", "val"} <= {
            request.split_of_file(k) for k in sources if k != key
        }:
            continue
        try:
            for split, drafts in draft_document(source, request, named).items():
                offers[split or named] += drafts
        except MissingFilesError as error:
            if error.files or named == "val":
                raise
            absent[key] = error
    if not offers:
        raise next(iter(absent.values()))
    placed = [draft for split, drafts in offers.items() for draft in drafts if split]
    offers[None] = [draft for draft in offers[None] if not any(_overlap(draft, other, request) for other in placed)]
    found = merge([_one_of_each(store, split, drafts, request) for split, drafts in offers.items() if drafts])
    used = {draft.source["table"] for drafts in found.values() for draft in drafts}
    idle = [key for key, source in sources.items() if source["table"] not in used and key not in absent]
    lost = Note(
        "unused", f"Leaving out {some(list(absent))} in {store.root}, whose images are not there.", serious=True
    )
    found = dict(sorted(found.items(), key=lambda item: request.splits.index(item[0] or "train")))
    return remarking(
        found, [lost] * bool(absent) + [unused(f"{some(idle)} in {store.root}, with nothing to add.")] * bool(idle)
    )


def _overlap(draft: Draft, other: Draft, request: Search) -> bool:
    first, second = (request.reader.rows(each.source).files for each in (draft, other))
    return first.stores[0].root == second.stores[0].root and pc.any(pc.is_in(first.keys, second.keys)).as_py()


def _one_of_each(store: Store, split: str | None, drafts: list[Draft], request: Search) -> Found:
    """Files of one split are joined if they have different images. One without boxes only lists images to predict."""
    boxed = [d for d in drafts if "format" not in d.source or "box" in request.reader.table(d.source).columns]
    if not boxed:
        largest = max(drafts, key=lambda draft: len(request.reader.table(draft.source)))
        return {split or "predict": [largest]}
    paths = [set(Paths(request.reader.rows(draft.source).files)) for draft in boxed] if len(boxed) > 1 else []
    if len(set().union(*paths)) < sum(map(len, paths)):
        raise DataError(
            f"{store.root} has several files with boxes for the same images: "
            f"{some([draft.source['table'] for draft in boxed], 12)}. Pass one as `data`, or one for each split as "
            "data={'train': ..., 'val': ...}, with this folder as `root`."
        )
    return {split: boxed}
