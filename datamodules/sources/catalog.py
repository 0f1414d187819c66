"""All of a DataModule's splits, numbered by one class map."""

import itertools
from dataclasses import replace

import numpy as np

from datamodules.errors import DataError
from datamodules.sources.discovery import Splits
from datamodules.sources.labels import class_map, encode
from datamodules.sources.samples import Samples, concatenate


class Catalog:
    """`open_splits` may have classes that training lacks, as in retrieval. They are numbered after the others."""

    def __init__(self, splits: Splits, given: list[str] | None, *, open_splits: bool = False) -> None:
        self._splits, self._open = splits, open_splits
        self.given = given is not None
        defining = splits.get("train", {}).values()
        if not any(table.names for table in defining) and not open_splits:
            defining = {f"{split}/{name}": t for split, sets in splits.items() for name, t in sets.items()}.values()
        if given is not None:
            self.use_classes(given, "`classes`")
        elif open_splits:
            self.use_classes(_names_in_use(list(defining)), "the training data")
        else:
            # Class indices in any split count, since a class may be missing from training.
            numbered = [t for sets in splits.values() for t in sets.values() if t.naming == "indices"]
            self.use_classes(class_map([*defining, *numbered]), "the training data")

    def use_classes(self, classes: list[str], origin: str) -> None:
        self.classes, self._origin = classes, origin
        self._tables: dict[str, Samples] = {}
        self._digests: dict[str, str] = {}

    def __contains__(self, split: str) -> bool:
        return split in self._splits

    def splits(self) -> list[str]:
        return list(self._splits)

    def is_stream(self, split: str) -> bool:
        return any(table.stream is not None for table in self._sets(split).values())

    def sets(self, split: str) -> dict[str, range]:
        """The rows of each named set in the split's table."""
        ends = np.cumsum([len(table) for table in self._sets(split).values()]).tolist()
        return {name: range(start, end) for name, start, end in zip(self._splits[split], [0, *ends], ends)}

    def _sets(self, split: str) -> dict[str, Samples]:
        if split not in self._splits:
            fix = f"Add a `{split}` folder, or pass data={{{split!r}: ...}}"
            if split == "val" and "train" in self._splits:
                fix += ", or hold some training data out with val_split=0.1"
            if split == "train" and self.splits() == ["predict"]:
                fix = "Its files have no labels. Put them in class folders, or pass data={'train': ...} to do without"
            raise DataError(f"The data has no {split} split, only {', '.join(self._splits)}. {fix}.")
        return self._splits[split]

    def table(self, split: str) -> Samples:
        if split not in self._tables:
            classes = self.classes
            if self._open and split != "train":
                others = [t for name, sets in self._splits.items() if name != "train" for t in sets.values()]
                classes = list(dict.fromkeys(classes + _names_in_use(others)))
            tables = [replace(t, naming="sorted") if self._open else t for t in self._sets(split).values()]
            self._tables[split] = concatenate([encode(table, classes, split, self._origin) for table in tables])
        return self._tables[split]

    def digest(self, split: str) -> str:
        if split not in self._digests:
            self._digests[split] = self.table(split).digest()
        return self._digests[split]

    def location(self) -> str:
        """What the roots of all splits have in common."""
        roots = [s.root.split("/") for sets in self._splits.values() for t in sets.values() for s in t.stores]
        return "/".join(parts[0] for parts in itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*roots)))


def _names_in_use(tables: list[Samples]) -> list[str]:
    names = {table.names[label] for table in tables for label in table.used_labels()}
    return sorted(names, key=int) if all(table.naming == "indices" for table in tables) else sorted(names)
