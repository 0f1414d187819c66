"""From a manifest to the samples of each split."""

import functools
import importlib.util
import os
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from datamodules.errors import DataError, DataNotFoundError, SettingError, some
from datamodules.samples import patterns, rules
from datamodules.samples.annotated import with_objects_everywhere, without_objects
from datamodules.samples.classes import ClassTable, read_classes
from datamodules.samples.datasets import Items
from datamodules.samples.manifest import Manifest
from datamodules.samples.masks import MASK
from datamodules.samples.objects import OBJECTS
from datamodules.samples.reader import Reader
from datamodules.samples.request import Request
from datamodules.samples.schema import SHARDS, Source, as_list, from_plain
from datamodules.samples.table import UNLABELLED, Note, Samples, Splits, concatenate
from datamodules.samples.targets import Cells, Target, read_labels
from datamodules.tables.cells import matching, whole, with_one_type


def read_splits(manifest: Manifest, reader: Reader) -> Splits:
    if unknown := [split for split in manifest.rules["splits"] if split not in reader.request.splits]:
        raise DataError(f"The manifest has a {unknown[0]} split, which this task lacks. Use RetrievalDataModule.")
    sources = {
        split: [each for source in own for each in reader.each(source)]
        for split, own in manifest.rules["splits"].items()
    }
    for split, own in manifest.rules["splits"].items():
        for source in own:
            _check_choices(source, split, reader, only=len(own) == 1)
    splits: Splits = {}
    filtered, reports = _with_filters(sources, reader)
    for split, own in filtered.items():
        sets = defaultdict(list)
        for source in own:
            samples = read_source(source, reader)
            for other in as_list(source.get("without")):
                if isinstance(other, str) and other not in sources:
                    raise DataError(f"The manifest's `without` names {other!r}, which is none of its splits.")
                for each in sources[other] if isinstance(other, str) else [{"root": source["root"]} | other]:
                    held = reader.rows(each).files
                    samples = samples.take(~np.asarray(pc.is_in(samples.keys, held.keys)))
            if "only" in source:
                listed = reader.rows({"root": source["root"]} | source["only"]).files
                samples = samples.take(np.asarray(pc.is_in(samples.keys, listed.keys)))
            sets[source.get("set", split)].append(samples)
        splits[split] = {name: _joined(parts, name).noting(*reports[split, name]) for name, parts in sets.items()}
    if not splits:
        raise DataNotFoundError("The manifest has no splits. Give each one a source.")
    _check_heic(splits)
    splits = with_objects_everywhere(splits) if reader.request.objects else splits
    return _with_cells(splits, reader.request)


def _with_filters(
    sources: dict[str, list[Source]], reader: Reader
) -> tuple[dict[str, list[Source]], dict[tuple[str, str], list[Note]]]:
    """Each source with its set's filter, and each set's note on what that keeps."""
    filters, sets = reader.request.filters, defaultdict(list)
    found, notes = defaultdict[str, list[Source]](list), defaultdict[tuple[str, str], list[Note]](list)
    if not filters:
        return sources, notes
    for split, own in sources.items():
        for source in own:
            sets[split, source.get("set", split)].append(source)
    filters.check_scopes(sets)
    for (split, name), own in sets.items():
        columns = {column for source in own for column in reader.to_filter(source)[0]}
        counts = None
        if chosen := filters.of_set(split, name, columns, trains="train" in sources):
            filtered = [source | {"filters": chosen} for source in own]
            matches = np.concatenate(list(map(reader.matches, filtered)))
            counts, own = (int(matches.sum()), len(matches)), filtered if matches.any() else own
        found[split] += own
        if SHARDS not in own[0]:  # those are reported once all are counted, as a glance may have no row that matches
            notes[split, name].append(Note("filters", *filters.report(split, name, counts)))
    return found, notes


def read_source(source: Source, reader: Reader) -> Samples:
    """Its samples that are not excluded, without the columns that only a filter needed."""
    samples, spent = labelled(source, reader), set(reader.request.filters.columns) - set(reader.request.kept)
    samples = replace(samples, cells={name: cells for name, cells in samples.cells.items() if name not in spent})
    return samples.take(reader.wanted(samples))


def _check_choices(source: Source, split: str, reader: Reader, *, only: bool) -> None:
    """A pattern or a value that fits nothing is a typo, and would silently lose samples or groups."""
    if len(wanted := as_list(source.get("files"))) > 1:
        listings = [reader.places.listing(reader.places.store(each["root"])) for each in reader.each(source)]
        if idle := [each for each in wanted if not any(patterns.fits_any(own, each) for own in listings)]:
            raise DataError(f"No file fits {some(idle)} in the `files` of the {split} split. Correct it, or remove it.")
    if len(wanted := as_list(source.get("rows", {}).get("is"))) > 1:
        parts = [reader.rows(each) for each in reader.each(source)]
        found = {
            name for rows in parts for name in rules.as_names(rules.value(source["rows"], rows.table, rows.files))[1]
        }
        if idle := [each for each in wanted if each and each not in found]:
            raise DataError(f"No row is {some(idle)} in the `rows` of the {split} split. Correct it, or remove it.")
    by_pattern = only and split == "train" and "pattern" in rules.steps_of(source.get("group", ""))
    if by_pattern and not any(reader.read(each).column("group").any() for each in reader.each(source)):
        raise DataError(f"The `group` rule {source['group']} fits no training sample. Correct it, or remove it.")


def cells_of(samples: Samples) -> Cells:
    """The label cells of samples that have them `written`."""
    written, classes = samples.written, samples.names if samples.naming == "given" else ()
    where, separator = (os.fsdecode(written.schema.metadata[name]) for name in (b"where", b"separator"))
    return Cells(where, {name: whole(written[name]) for name in written.column_names}, samples.key, classes, separator)


def labelled(source: Source, reader: Reader) -> Samples:
    samples = reader.read(source)
    if reader.request.objects and OBJECTS not in samples.cells:
        return without_objects(samples.unlabelled())
    if samples.written is not None and not len(samples):
        return samples.unlabelled()
    if samples.written is not None:
        labels = read_labels(cells_of(samples), from_plain(Target, source.get("target")))
        samples = replace(samples, written=None, labels=labels.codes, names=list(labels.names), naming=labels.naming)
        samples = replace(samples, values=labels.values, value_names=tuple(labels.value_names))
    if (
        samples.labels.ndim == 2
        and (lacking := min(source.get("most_labels", 0), 10_000) - samples.labels.shape[1]) > 0
    ):
        samples = replace(samples, labels=np.pad(samples.labels, ((0, 0), (0, lacking)), constant_values=UNLABELLED))
    if "classes" in source and samples.values is None and reader.request.target != "none":
        return read_classes(source["classes"], reader.places).ordered(samples)
    return samples


def _joined(parts: list[Samples], name: str) -> Samples:
    filled = [part for part in parts if len(part) or part.stream is not None]
    if not filled:
        raise DataNotFoundError(f"data[{name!r}] holds no samples, or `exclude` names them all.")
    return concatenate(filled).noting(*(note for part in parts if not len(part) for note in part.notes if note.serious))


def with_classes(splits: Splits, classes: ClassTable) -> Splits:
    """A table of classes may say what the numbers in labels and masks stand for."""

    def named(table: Samples) -> Samples:
        if MASK in table.linked and table.codes is None and list(classes.mask_values) not in ([], positions):
            return replace(table, codes=classes.mask_values)
        if coded and table.shards is not None:  # a shard's own labels are too few to show that they are codes
            return table.changed(functools.partial(_decoded, classes.codes))
        return classes.named(table) if coded else table

    positions = list(range(len(classes.names)))
    tables = [table for sets in splits.values() for table in sets.values() if table.naming == "indices"]
    coded = classes.codes and all(t.names[label] in classes.codes for t in tables for label in t.used_labels())
    return {split: {name: named(table) for name, table in sets.items()} for split, sets in splits.items()}


def _decoded(codes: dict[str, str], table: Samples) -> Samples:
    if table.naming != "indices":
        return table
    return replace(table, names=[codes.get(name, name) for name in table.names], naming="given")


def _check_heic(splits: Splits) -> None:
    """Without the extra, each such photo would count as a bad file, and be replaced by another."""
    tables = [table for sets in splits.values() for table in sets.values()]
    for table in tables if importlib.util.find_spec("pillow_heif") is None else ():
        if len(rows := np.flatnonzero(matching(table.keys, r"(?is).*\.hei[cf]"))):
            raise DataError(
                f"{table.path(rows[0])} is a HEIC photo, which needs an extra. Run: pip install 'datamodules[heic]'. "
                "Or name such files in `exclude`."
            )


def _with_cells(splits: Splits, request: Request) -> Splits:
    """Check that the extras are there, and give each further column one type in all splits."""
    tables = {(split, name): table for split, sets in splits.items() for name, table in sets.items()}
    for (split, _), table in tables.items():
        absent = [name for name in request.extras if name not in table.cells]
        if absent and not isinstance(table.stores[0], Items) and (split == "train" or table.has_target.any()):
            found = " ".join(note.text for note in table.notes)
            raise SettingError(
                f"extras names {absent}, but the {split} split has no such column. Correct the name, or give a table "
                f"that has it. What was read: {found}"
            )
    for column in request.kept:
        having = {at: table for at, table in tables.items() if column in table.cells}
        for (at, table), cells in zip(having.items(), with_one_type([t.cells[column] for t in having.values()])):
            tables[at] = replace(table, cells=table.cells | {column: cells})
    return {split: {name: tables[split, name] for name in sets} for split, sets in splits.items()}
