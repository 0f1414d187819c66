"""From one source of a manifest to its samples."""

import functools
import itertools
import posixpath
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError, DataNotFoundError, some
from datamodules.samples import fields, formats, masks, patterns, rules, times
from datamodules.samples.annotated import Annotated, read_annotated, with_objects
from datamodules.samples.captions import read_captions
from datamodules.samples.classes import read_classes, read_mask_values
from datamodules.samples.datasets import read_dataset
from datamodules.samples.files import check_lengths, listed_files, listed_once, loose_files
from datamodules.samples.label_files import DOCUMENTS, objects_rule
from datamodules.samples.masks import MASK
from datamodules.samples.matching import Finder
from datamodules.samples.places import Listing, Places, fitting
from datamodules.samples.request import Request
from datamodules.samples.rules import Rows
from datamodules.samples.schema import FIELDS, LOCATION, Source, as_list, from_plain, offering
from datamodules.samples.table import CAPTIONS, Note, Samples, from_names, pack_keys
from datamodules.storage.archives import Archive
from datamodules.storage.names import IMAGE_SUFFIXES, suffix
from datamodules.storage.stores import FileSystem, Store
from datamodules.tables.cells import as_text, filled, whole
from datamodules.tables.nesting import spread
from datamodules.tables.parquet import read_small_parquet
from datamodules.tables.reading import read_table
from datamodules.tables.table import REST, Dialect, Table
from datamodules.tables.text import read_utf8

T = TypeVar("T")
_OF_A_TABLE = ("table", "dialect", "lines", "format", "object")


class Reader:
    """Remembers each step, so that a source costs nothing more when discovery has tried it before.

    Attributes:
        objects: The tables, datasets and lists of paths that sources name as their `object`.
    """

    def __init__(self, request: Request, objects: dict[str, Any] | None = None) -> None:
        self.request, self.objects = request, dict(objects or {})
        self.places = Places(request.storage_options, sharded=request.sharded)
        self._finder = Finder(self.places, request)
        self._made: dict[tuple[str, str], Any] = {}
        self._mask_owners: dict[str, str] = {}

    def _once(self, step: str, source: Source, keys: Collection[str], make: Callable[[], T]) -> T:
        name = step, repr([(key, source[key]) for key in keys if key in source])
        if name not in self._made:
            self._made[name] = make()
        return self._made[name]

    def each(self, source: Source) -> Iterator[Source]:
        """A source with several roots or tables stands for one with each."""
        keys = [key for key in ("root", "table") if key in source]
        places = [[each for place in as_list(source[key]) for each in self.places.expand(place)] for key in keys]
        return (source | dict(zip(keys, chosen)) for chosen in itertools.product(*places))

    def media(self, store: Store, *, frames: bool = False) -> Listing:
        """What the task could read. With `frames`, each folder of images counts as a file."""

        def make() -> Listing:
            found: Listing = {}
            for folder, names in self.places.listing(store).items():
                if not frames and (own := list(filter(self.request.is_media, names))):
                    found[folder] = own
                elif frames and folder and any(suffix(name) in IMAGE_SUFFIXES for name in names):
                    found.setdefault(posixpath.dirname(folder), []).append(posixpath.basename(folder))
            return found

        return self._once("frames" if frames else "media", {"root": store.root}, ["root"], make)

    def mask_files(self, store: Store) -> Listing:
        """Images, and arrays."""

        def make() -> Listing:
            media, listing = self.media(store), self.places.listing(store)
            arrays = {folder: [name for name in names if name.endswith(".npy")] for folder, names in listing.items()}
            return media | {at: list(dict.fromkeys(media.get(at, []) + own)) for at, own in arrays.items() if own}

        return self._once("masks", {"root": store.root}, ["root"], make)

    def table(self, source: Source, parsed: Table | None = None) -> Table:
        """As its file has it. Whoever has `parsed` it already may hand it in."""
        return self._once("table", source, _OF_A_TABLE, lambda: self._parse(source) if parsed is None else parsed)

    def rows(self, source: Source) -> Rows:
        """Which files the samples are, each with its row of the table."""
        by_path = "rows" in source and not rules.columns_in(source["rows"])
        keys = [key for key in (*LOCATION, *times.KEYS) if not (by_path and key == "rows")]
        rows = self._once("rows", source, keys, lambda: self._locate({k: source[k] for k in keys if k in source}))
        return rows.take(rules.chosen(source["rows"], rows.table, rows.files)) if by_path else rows

    def read(self, source: Source, made: Samples | None = None) -> Samples:
        """With the cells of labels still `written`, and with excluded files. The source may have a `filters` Filter."""
        keys = (*LOCATION, *FIELDS, "described_by", "filters", *["classes"] * self.request.objects)
        return self._once("samples", source, keys, lambda: self._read(source) if made is None else made)

    def annotated(self, source: Source) -> Annotated:
        """The images that are not excluded, measured, and their boxes as they are written."""

        def make() -> Annotated:
            rows = self.rows(source).take(self.matches(source)) if "filters" in source else self.rows(source)
            return read_annotated(rows.take(self.wanted(rows.files)), source, self.request)

        files = {key: source.get("objects", {}).get(key) for key in ("folders", "keypoints")}
        return self._once("annotated", source | {"objects": files}, (*LOCATION, "objects", "filters"), make)

    def sidecar(self, store: Store, ending: str) -> Table:
        if not isinstance(store, Archive):
            raise DataError(f"The manifest gives {store.root} a `sidecar`, which only an archive has. Use `join`.")
        place = self.places.keep_file(store.files, formats.sidecar_of(store, ending))
        source = {"table": place, "dialect": {"format": ending}}
        if ending == "parquet":
            return self._once("table", source, _OF_A_TABLE, lambda: read_small_parquet(*self.places.file(place)))
        return self.table(source)

    def to_filter(self, source: Source) -> tuple[dict[str, Any], str]:
        """The columns that a filter can go by, and where they are. Of a dataset's, only those in use are read."""
        if source.get("format") != "dataset":
            return (table := self._with_description(source, self.rows(source)).table).columns, table.where
        samples = self.read({key: rule for key, rule in source.items() if key != "filters"})
        return dict.fromkeys(getattr(self._object(source), "column_names", ())) | samples.cells, samples.stores[0].root

    def matches(self, source: Source) -> np.ndarray:
        """Which of the source's rows its `filters` keep."""
        keys = (*LOCATION, "described_by", "filters")
        return self._once("matches", source, keys, lambda: source["filters"].mask(*self.to_filter(source)))

    def wanted(self, samples: Samples) -> np.ndarray:
        """Which rows are not excluded."""
        if not self.request.excluded:
            return np.ones(len(samples), bool)
        excluded = (self.request.excludes(samples.store(row), samples.key(row)) for row in range(len(samples)))
        return ~np.fromiter(excluded, bool, len(samples))

    def _object(self, source: Source) -> Any:
        if source["object"] not in self.objects:
            raise DataError(f"The manifest names the object {source['object']!r}, which was in memory. Name a `table`.")
        return self.objects[source["object"]]

    def _parse(self, source: Source) -> Table:
        if "object" in source:
            return self._object(source)
        store, key = self.places.file(source.get("table", ""))
        if source.get("format") in formats.FORMATS:
            return formats.FORMATS[source["format"]](store, key)
        if (read := DOCUMENTS.get(source.get("format", ""))) is not None:
            return read(read_utf8(store, key), store.locate(key), shapes=bool(self.request.shapes))
        if "lines" in source:
            return formats.fixed_lines(store, key, source["lines"])
        return read_table(store, key, from_plain(Dialect, source.get("dialect")))

    def columns(self, source: Source) -> Table:
        """The table with all the columns that the source adds to it."""
        table = spread(self.table(source)) if self.request.objects else self.table(source)
        if REST in table.columns:
            columns = {name: cells for name, cells in table.columns.items() if name != REST}
            parts = {"label": table.columns[REST]}
            if "rest" in source:
                parts = rules.extract(rules.as_bytes(table.columns[REST]), source["rest"])
                if len(odd := np.flatnonzero(next(iter(parts.values())).is_null())):
                    raise table.fault(odd[0], f"what follows the path is not `{' '.join(parts)}`. Correct it")
            parts = {name: rules.as_cells(cells) for name, cells in parts.items()}
            table = replace(table, columns=columns | parts)
        for join in source.get("join", ()):
            table = _joined(table, self.table(join), join.get("by"))
        return times.with_actions(table, source["actions"], self.request) if "actions" in source else table

    def _locate(self, source: Source) -> Rows:
        if source.get("format") == "paths":
            return _alone(loose_files(self._object(source), self.request))
        if "table" not in source and "object" not in source:
            rows = self._listed(source)
            if "sidecar" in source:
                rows = _with_sidecar(rows, self.sidecar(rows.files.stores[0], source["sidecar"]))
            return rows.take(rules.chosen(source["rows"], rows.table, rows.files)) if "rows" in source else rows
        table = self.columns(source)
        table = rules.take(table, rules.chosen(source["rows"], table)) if "rows" in source else table
        rule, spans = source.get("path", "path"), times.read_times(table, source)
        check_lengths(table, names := rules.columns_in(rule), "path")
        paths = as_text(rules.as_cells(rules.value(rule, table)))
        if source.get("cut_clips") and spans.keys() >= {"start", "end"}:
            listing = self.places.listing(self.places.store(source["root"]))
            paths = times.cut_clips(paths, spans, listing, self.request)
        find = listed_once if self.request.objects else listed_files
        rows = Rows(table, find(paths, next(iter(names), "path"), table, source, self._finder).with_columns(**spans))
        if source.get("missing") == "skip":
            rows = self._present(rows, paths, source)
        return _within(self._inside(rows, source) if source.get("folders") else rows, source)

    def _present(self, rows: Rows, paths: Any, source: Source) -> Rows:
        table, files = rows.table, rows.files
        if (found := filled(whole(files.keys))).all():
            return rows
        absent = paths.filter(~found).unique().to_pylist()
        text = (
            f"Leaving out {len(absent):,} {self.request.noun} of {table.where} that are not in {source['root']}: "
            f"{some(absent)}. Scores then differ from published ones. Add them, or set `root` to a folder with all."
        )
        return Rows(table, files.noting(Note("unused", text, serious=True))).take(found)

    def _inside(self, folders: Rows, source: Source) -> Rows:
        """Each row once for each file of its folder."""
        media = patterns.without(self.media(folders.files.stores[0]), as_list(source.get("avoid")))
        names = map(folders.files.key, range(len(folders.files)))
        files = [patterns.keys_of({name: sorted(media.get(name, ()))}) for name in names]
        rows = folders.take(np.arange(len(files)).repeat(list(map(len, files))))
        return Rows(rows.table, replace(rows.files, keys=pack_keys([key for keys in files for key in keys])))

    def _listed(self, source: Source) -> Rows:
        store = self.places.store(source["root"])
        if "glob" in source and isinstance(store, FileSystem):
            named = not set("*{") & set(source["glob"]) or (not store.remote and store.kind(source["glob"]) == "file")
            return _alone(from_names(store, [source["glob"]] if named else fitting(store, source["glob"]), None))
        wanted, media = as_list(source.get("files", "**")), self.media(store, frames=source.get("frames", False))
        chosen = patterns.without(patterns.select(media, wanted), as_list(source.get("ignore")))
        if not chosen:
            raise DataNotFoundError(
                f"{store.root} has no {self.request.noun} that fit {some(wanted)}. Correct `files`."
            )
        by_path = source.get("order") == "path"
        keys = sorted(patterns.keys_of(chosen)) if by_path else patterns.in_torchvisions_order(chosen, wanted[0])
        if "members" not in source:
            return _alone(from_names(store, keys, None))
        members = [key for key in patterns.keys_of(self.places.listing(store)) if suffix(key) in source["members"]]
        used = {"label", "cls", "class", *self.request.kept, *map(str, as_list(self.request.columns.get("label")))}
        return Rows(formats.member_table(store, keys, sorted(members), used), from_names(store, keys, None))

    def _with_description(self, source: Source, rows: Rows) -> Rows:
        if "described_by" not in source:
            return rows
        return _described(
            rows,
            self.rows({"root": source["root"]} | source["described_by"]),
            several=source["described_by"].get("repeats") == "join",
        )

    def _read(self, source: Source) -> Samples:
        request = self.request
        if source.get("format") == "dataset" and "filters" in source:
            return self.read({key: rule for key, rule in source.items() if key != "filters"}).take(self.matches(source))
        if source.get("format") == "dataset":
            asked = replace(request, columns=source.get("columns", {}), split="predict")
            return read_dataset(self._object(source), asked)
        if annotated := self.annotated(source) if request.objects and objects_rule(source) is not None else None:
            rows = self._with_description(source, annotated.rows)
        else:
            rows = self._with_description(source, self.rows(source))
            rows = rows.take(self.matches(source)) if "filters" in source else rows
        source = source | {key: rule for key, rule in source.get("described_by", {}).items() if key in FIELDS}
        if request.linked:
            rows = rows.take(self.wanted(rows.files))  # an excluded image needs no mask
        kept = fields.further_columns(source, rows, (*request.kept, *request.filters.columns))
        samples = replace(
            rows.files.with_columns(**fields.facts(source, rows, request)),
            cells={name: pa.chunked_array([rows.table.columns[column]]) for name, column in kept.items()},
            linked=self._linked(source, rows),
        )
        if MASK in request.linked and masks.is_run_lengths(source):
            samples = masks.with_run_lengths(samples, source[MASK], rows.table)
        if annotated:
            listed = read_classes(source.get("classes", []), self.places).names
            samples = with_objects(samples, annotated, source, listed, request)
        elif "label" in source and request.target != "none" and not request.objects:
            samples = fields.with_label(samples, source["label"], rows, request)
        if "caption" in source and request.captions:
            samples = replace(samples, cells=samples.cells | {CAPTIONS: read_captions(source["caption"], rows.table)})
        if "mask_values" in source:
            samples = replace(samples, codes=read_mask_values(source["mask_values"], self.places))
        if source.get("repeats") == "join":
            samples = fields.joined_repeats(samples)
        return samples.noting(*fields.notes(source, rows, request))

    def _linked(self, source: Source, rows: Rows) -> dict[str, Samples]:
        """Masks, and the other files that a task's fields ask for."""
        table, others = rows.table, tuple(name for name in self.request.linked if name != MASK)
        files = functools.partial(listed_files, source=source | {"avoid": None}, finder=self._finder)
        named = fields.further_columns(source, rows, others)
        check_lengths(table, list(named.values()), "path")
        linked = {name: files(table.columns[column], column, table) for name, column in named.items()}
        if MASK not in source or MASK not in self.request.linked or masks.is_run_lengths(source):
            return linked
        rule = rules.steps_of(source[MASK])
        if rule.keys() & {"files", "root"}:
            store = self.places.store(rule.get("root", source["root"]))
            found = masks.masks_by_name(rows.files, store, self.mask_files(store), rule)
            return linked | masks.linked_masks(rows.files, found, store, source, self._mask_owners)
        check_lengths(table, names := rules.columns_in(source[MASK]), "path")
        paths, name = as_text(rules.as_cells(rules.value(source[MASK], table, rows.files))), next(iter(names), MASK)
        if (present := filled(paths)).all():
            return linked | {MASK: files(paths, name, table)}
        if source.get("no_mask") != "background":
            fault = f"the column {name!r} is empty. Fill it or remove the row. {masks.NO_MASK[:-1]}"
            raise offering(table.fault(present.argmin().item(), fault), "no_mask", "background")
        own = files(paths.filter(present), name, rules.take(table, present)) if present.any() else rows.files
        own = own.take(np.maximum(present.cumsum() - 1, 0))
        return linked | {MASK: replace(own, keys=pc.if_else(present, own.keys, pa.scalar(b"", pa.large_binary())))}


def _alone(files: Samples) -> Rows:
    return Rows(Table(files.stores[0].root, {}, np.arange(1, len(files) + 1, dtype=np.int32)), files)


def _within(rows: Rows, source: Source) -> Rows:
    """The rows of a table whose files fit the source's patterns."""
    if not source.keys() & {"files", "ignore"}:
        return rows
    keys, listing = [rows.files.key(row) for row in range(len(rows.files))], defaultdict(list)
    for folder, name in map(posixpath.split, keys):
        listing[folder].append(name)
    chosen = patterns.select(listing, as_list(source["files"])) if "files" in source else listing
    kept = set(patterns.keys_of(patterns.without(chosen, as_list(source.get("ignore")))))
    return rows.take(np.array([key in kept for key in keys], bool))


def _joined(table: Table, other: Table, by: str | None) -> Table:
    """With the columns of the row that has the same cell in the column `by`, or else of the same line."""
    if by is None:
        if len(other) != len(table):
            raise DataError(f"{other.where} has {len(other)} lines for {len(table)} paths. Give one for each.")
        return replace(table, columns=other.columns | table.columns)
    own = as_text(rules.column(table, by))
    rows = pc.index_in(own, as_text(rules.column(other, by)))
    if rows.null_count:
        absent = own.filter(rows.is_null()).to_pylist()
        raise DataError(f"{other.where} has no line for the {by} {some(absent)}. Copy it again.")
    return replace(table, columns=rules.take(other, rows.to_numpy()).columns | table.columns)


def _with_sidecar(rows: Rows, sidecar: Table) -> Rows:
    """A sample's `key` is its member's name up to the first dot. What its own members say goes first."""
    keys = rules.as_cells(rules.value({"replace": [r"\.[^/]*$", ""]}, rows.table, rows.files))
    return Rows(_joined(replace(rows.table, columns=rows.table.columns | {"key": keys}), sidecar, "key"), rows.files)


def _described(rows: Rows, other: Rows, *, several: bool) -> Rows:
    """The rows of another table for the same files: each file's first, or if it may have `several`, all."""
    found = pc.index_in(rows.files.keys, other.files.keys)
    if found.null_count:
        absent = rows.files.key(np.asarray(found.is_null()).argmax().item())
        raise DataError(f"{other.table.where} has no row for {absent}, which {rows.table.where} lists. Add one.")
    if not several:
        return other.take(found.to_numpy())
    places = pc.index_in(other.files.keys, rows.files.keys).fill_null(-1).to_numpy()
    return other.take(np.argsort(places, kind="stable")[(places < 0).sum() :])
