"""All of a DataModule's splits, numbered by one class map."""

import functools
import itertools
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from datamodules.errors import DataError, NoLabelsError, SettingError, redact, some, warn
from datamodules.samples.class_map import (
    check_names,
    class_map,
    counts_positions,
    encode,
    numbering_doubts,
)
from datamodules.samples.objects import OBJECTS, OWN_ID
from datamodules.samples.sharded import ShardedSamples
from datamodules.samples.table import (
    CAPTIONS,
    Note,
    Samples,
    Splits,
    concatenate,
    first_few,
    iter_keys,
    with_values_like,
)


class Catalog:
    """`open_splits` may have classes that training lacks, as in retrieval. They are numbered after the others.

    Attributes:
        target: "class", "multilabel", "value" or "none": the user's `target`, or else what the labels are.
        value_names: The columns that hold the numbers to regress.
    """

    def __init__(
        self, splits: Splits, given: list[str] | None, *, open_splits: bool = False, target: str | None = None
    ) -> None:
        self._open, self.given = open_splits, given is not None
        tables = [table for sets in splits.values() for table in sets.values()]
        for where, names in [("`classes`", given or ()), *((table.stores[0].root, table.names) for table in tables)]:
            check_names(names, where)
        valued = next((table for table in tables if table.values is not None), None)
        several = any(table.labels.ndim == 2 for table in tables)
        self.target = target or ("value" if valued is not None else "multilabel" if several else "class")
        self.value_names = [] if valued is None else list(valued.value_names)
        if self.target == "value" and given is not None:
            raise SettingError("`classes` is given, but the labels are numbers to regress. Set target='class'.")
        conformed = functools.partial(_conformed, self.target, valued)
        self._splits = {
            split: {name: t.changed(conformed) for name, t in sets.items()} for split, sets in splits.items()
        }
        self._all = tables = [table for sets in self._splits.values() for table in sets.values()]
        defining = list(self._splits.get("train", {}).values())
        if not any(table.names for table in defining) and not open_splits:
            defining = tables
        if given is not None:
            self.use_classes(given, "`classes`")
        elif open_splits:
            self.use_classes(_names_in_use(defining), "the training data")
        else:
            # Class indices in any split count, since a class may be missing from training.
            numbered = [table for table in tables if table.naming == "indices"]
            self.use_classes(class_map([*defining, *numbered]), "the training data")
            for doubt in numbering_doubts(tables, self.classes) if "train" in splits else ():
                warn(doubt)

    def use_classes(self, classes: list[str], origin: str) -> None:
        self.classes, self._origin = classes, origin
        self._tables: dict[str, Samples] = {}
        self._digests: dict[str, str] = {}

    def __contains__(self, split: str) -> bool:
        return split in self._splits

    def splits(self) -> list[str]:
        return list(self._splits)

    def as_read(self, split: str) -> list[Samples]:
        """The split's sets, with labels that are not yet numbered by the class map."""
        return list(self._splits.get(split, {}).values())

    def is_sharded(self, split: str) -> bool:
        return any(table.shards is not None for table in self._sets(split).values())

    def is_stream(self, split: str) -> bool:
        return any(table.stream is not None for table in self._sets(split).values())

    def sets(self, split: str) -> dict[str, range]:
        """The rows of each named set in the split's table."""
        ends = np.cumsum([table.count for table in self._sets(split).values()]).tolist()
        return {name: range(start, end) for name, start, end in zip(self._splits[split], [0, *ends], ends)}

    def _sets(self, split: str) -> dict[str, Samples]:
        if split not in self._splits:
            fix = f"Add a `{split}` folder, or pass data={{{split!r}: ...}}"
            if split == "val" and "train" in self._splits:
                fix += ", or hold some training data out with val_split=0.1"
            if split == "train" and self.splits() == ["predict"]:
                fix = "Its files have no labels. Put them in class folders, or pass data={'train': ...} to do without"
                if OBJECTS in self._all[0].cells:
                    fix = "Found no boxes in it. Give them as COCO, YOLO, VOC or a table with a header"
            raise DataError(f"The data has no {split} split, only {', '.join(self._splits)}. {fix}.")
        return self._splits[split]

    def table(self, split: str) -> Samples:
        if split not in self._tables:
            classes = self.classes
            if self._open and split != "train":
                others = [t for name, sets in self._splits.items() if name != "train" for t in sets.values()]
                classes = list(dict.fromkeys(classes + _names_in_use(others)))
            tables = [t.changed(_by_name) if self._open else t for t in self._sets(split).values()]
            positions = not self._open and counts_positions(self._all, classes, given=self.given)
            numbered = functools.partial(encode, classes=classes, split=split, origin=self._origin, positions=positions)
            join = concatenate if all(table.shards is None for table in tables) else ShardedSamples.of
            self._tables[split] = join([table.changed(numbered) for table in tables])
        return self._tables[split]

    def digest(self, split: str) -> str:
        if split not in self._digests:
            self._digests[split] = self.table(split).digest()
        return self._digests[split]

    def location(self) -> str:
        """What the roots of all splits have in common."""
        roots = [s.root.split("/") for sets in self._splits.values() for t in sets.values() for s in t.stores]
        return "/".join(parts[0] for parts in itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*roots)))

    def files_like(self, path: Path) -> Iterator[str]:
        """The archives that are read, and the samples and masks that may be `path`. No output replaces those."""
        endings = tuple(os.fsencode(each.suffix) for each in (path, path.resolve()))
        for table in self._all:
            yield from (store.root for store in table.all_stores)
            yield from (part.shard.location for part in (() if table.shards is None else table.shards.parts))
            for files in (table, *table.linked.values()):
                yield from (files.path(row) for row, key in enumerate(iter_keys(files.keys)) if key.endswith(endings))

    def understood(self) -> list[tuple[str, str]]:
        """Headings and texts: what was read, the kind of target, three samples, and what was left unused."""
        notes = sorted(self._notes(), key=lambda note: not note.serious)
        return [
            (heading, text)
            for heading in ("read", "filters", "target", "example", "unused", "also")
            for text in first_few([note.text for note in notes if note.heading == heading])
        ]

    def passed_over(self) -> list[str]:
        """What was left unused and could have changed the result."""
        return first_few([note.text for note in self._notes() if note.serious])

    def _notes(self) -> list[Note]:
        kind = {
            "class": "one class for each sample",
            "multilabel": "any number of classes for each sample",
            "value": f"numbers to regress: {some(self.value_names, 8)}",
            "none": "a mask for each image" if any("mask" in (*t.linked, *t.cells) for t in self._all) else "no labels",
        }[self.target]
        kind = "a caption of each image" if any(CAPTIONS in table.cells for table in self._all) else kind
        boxed = any(OBJECTS in table.cells for table in self._all)
        kind = "a box and a class for each object" if boxed else kind
        for split, sets in () if boxed else self._splits.items():
            rows, known = (sum(map(count, sets.values())) for count in (len, lambda t: int(t.has_target.sum())))
            if known < rows and (known or split == "train") and self.target != "none" and not self.is_sharded(split):
                kind += f"; {rows - known:,} of {rows:,} in {split} have none"
        first = next(iter(self._splits.get("train", {}).values()), self._all[0] if self._all else None)
        rows_shown = np.unique(np.linspace(0, len(first) - 1, 3).astype(int)).tolist() if first else []
        examples = [Note("example", _example(first, row)) for row in rows_shown if first]
        return list(dict.fromkeys([*(n for table in self._all for n in table.notes), Note("target", kind), *examples]))

    def warn_if_nothing_to_learn(self) -> None:
        """Warn of training without labels, or with one class."""
        if self.target == "none" or "train" not in self or self.is_stream("train"):
            return
        if self.is_sharded("train") and len(self.classes) > 1:  # the glance may have only one
            return
        table, fix = self.table("train").at_hand(), "If that is meant, set target='none'."
        if not table.has_target.any():
            warn(f"The training data has no labels. Put it in class folders, or give a list with a label column. {fix}")
        elif self.target == "class" and len(used := table.used_labels()) == 1:
            warn(
                f"All the training data is in the one class {table.names[used[0]]!r}. Point `data` at the folder that "
                f"holds the class folders, or at a list of labels. {fix}"
            )


def _conformed(target: str, valued: Samples | None, table: Samples) -> Samples:
    """With the same kind of target as every other split."""
    if target == "none" and table.has_target.any():
        return replace(table.unlabelled(), values=None)
    if target == "multilabel" and table.labels.ndim == 1:
        return replace(table, labels=table.labels[:, None])
    if target != "value":
        return table
    if valued is None and table.has_target.any():
        raise NoLabelsError(
            f"target='value', but {table.stores[0].root} has the classes {some(table.names)}. "
            "Give a table with a number for each file, or leave `target` unset."
        )
    return with_values_like(table, replace(table, values=np.zeros(0)) if valued is None else valued)


def _by_name(table: Samples) -> Samples:
    return replace(table, naming="sorted")


def _example(table: Samples, row: int) -> str:
    if table.values is not None:
        target = some([f"{value:g}" for value in np.ravel(table.values[row])], 8)
    else:
        target = some([table.names[label] for label in np.ravel(table.labels[row]) if label >= 0], 8)
    target = target or some([files.key(row) for files in table.linked.values() if files.key(row)])
    if CAPTIONS in table.cells:
        target = some([f"{caption!r:.80}" for caption in table.cells[CAPTIONS][row].as_py()], 2) or "no caption"
    facts: dict[str, object] = {
        name: table.columns[name][row] for name in ("start", "end", "camera") if name in table.columns
    }
    facts |= {
        name: column[row].as_py() for name, column in table.cells.items() if name not in (OBJECTS, OWN_ID, CAPTIONS)
    }
    details = "".join(f", {name}={value}" for name, value in facts.items() if value == value)
    return redact(f"{table.key(row)}: {target or 'no label'}{details}")


def _names_in_use(tables: list[Samples]) -> list[str]:
    names = {table.names[label] for table in tables for label in table.used_labels()}
    return sorted(names, key=int) if all(table.naming == "indices" for table in tables) else sorted(names)
