"""One class map for all splits."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from datamodules.errors import DataError, SettingError, some, suggest
from datamodules.samples.table import Samples
from datamodules.tables.cells import MAX_LABEL

_SMALL_GAP = 10


def check_names(names: Sequence[str], where: str) -> None:
    if len(longest := max(names, key=len, default="")) > MAX_LABEL:
        raise DataError(
            f"{where} has the label {longest[:60]!r}..., with {len(longest):,} characters, past the limit of "
            f"{MAX_LABEL:,}. Correct it."
        )


def class_map(tables: Sequence[Samples]) -> list[str]:
    """The classes that these tables define: in the data's own order if it has one, else sorted as torchvision does."""
    named = [table for table in tables if table.names and table.naming != "indices"]
    if not named:
        return [str(index) for index in range(max((int(n) + 1 for table in tables for n in table.names), default=0))]
    if all(table.naming == "given" for table in named):
        return list(dict.fromkeys(name for table in named for name in table.names))
    return sorted({table.names[label] for table in named for label in table.used_labels()})


def fixed_classes(tables: list[Samples]) -> list[Samples]:
    """The tables with their class map settled, so that it stays the same whichever rows are then held out."""
    if any(table.naming != "sorted" for table in tables):
        return tables
    classes = class_map(tables)
    return [replace(encode(table, classes, "train", "the training data"), naming="given") for table in tables]


def as_class_list(classes: Sequence[str] | Mapping[str, int]) -> list[str]:
    if isinstance(classes, Mapping):
        if sorted(classes.values()) != list(range(len(classes))):
            raise SettingError(f"`classes` must number its {len(classes)} names from 0, each number once.")
        classes = sorted(classes, key=classes.__getitem__)
    names = [str(name) for name in classes]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise SettingError(f"`classes` names {some(repeated)} more than once. Give each class its own name.")
    return names


def counts_positions(tables: Sequence[Samples], classes: list[str], *, given: bool) -> bool:
    """Whether class indices are positions in `classes`, and not their names. It is the same for every split."""
    used = {table.names[label] for table in tables if table.naming == "indices" for label in table.used_labels()}
    if not (others := used - set(classes)):
        return False
    numbers = _by_number(classes)
    if max(map(int, used)) >= len(classes) and (others != used or used <= numbers.keys()):
        return False
    moved = used <= numbers.keys() and any(numbers[name] != int(name) for name in used)
    if not given and numbers and (moved or others != used):
        raise DataError(
            f"The labels {some(sorted(used, key=int))} could be the numbers in the names of the class folders "
            f"{some(classes)}, or positions among them. Write the labels as the folders are named, or pass the "
            "folders' names in order as `classes` to count positions."
        )
    return True


def _by_number(classes: list[str]) -> dict[str, int]:
    """Positions by number, for classes such as `001` and `002`."""
    found = {str(int(name)): at for at, name in enumerate(classes) if re.fullmatch("[0-9]{1,18}", name)}
    return found if len(found) == len(classes) else {}


def encode(samples: Samples, classes: list[str], split: str, origin: str, *, positions: bool = False) -> Samples:
    """Number a table's labels by the class map, which came from `origin`."""
    position = {name: index for index, name in enumerate(classes)}
    used = [samples.names[label] for label in samples.used_labels()]
    if samples.naming == "indices":
        position = {str(at): at for at in range(len(classes))} if positions else _by_number(classes) | position
    if samples.naming == "indices" and "0" not in used and str(len(classes)) in set(used) - position.keys():
        raise DataError(
            f"The {split} split has the label {len(classes)}, but the {len(classes)} classes of {origin} count from 0. "
            f"If the labels count from 1, give `classes` a file with each number and its name, as in `1 {classes[0]}`."
        )
    if unknown := [name for name in used if name not in position]:
        raise DataError(
            f"The {split} split has the class {some(list(map(repr, unknown)))}, which is not among the "
            f"{len(classes)} of {origin} ({some(classes)}).{suggest(unknown[0], classes)} "
            "Rename it, leave it out with `exclude`, or list every class in `classes`."
        )
    return samples.relabelled(classes, [position.get(name, -1) for name in samples.names])


def numbering_doubts(tables: Sequence[Samples], classes: list[str]) -> Iterator[str]:
    """Warnings about numbers that are read as the manual says, but perhaps not as they were meant."""
    numbered = [table for table in tables if table.naming == "indices"]
    used = sorted({int(table.names[label]) for table in numbered for label in table.used_labels()})
    if used and all(table.naming == "indices" or not table.names for table in tables):
        if len(classes) - len(used) > max(len(used), _SMALL_GAP):
            listed = used if len(used) <= 10 else "sorted(set(labels))"
            yield (
                f"The labels are read as class indices, which makes {len(classes):,} classes, though the data has "
                f"only {len(used):,} ({some(used)}). To number those from 0, pass classes={listed}. "
                "If they are numbers to regress, set target='value'."
            )
    elif used and set(map(str, used)) <= set(classes):
        moved = [(name, at) for at, name in enumerate(classes) if name.isdecimal() and int(name) != at]
        for name, at in moved[:1]:
            yield (
                f"The class {name!r} has the label {at}, since class folders are sorted as text ({some(classes)}). "
                "To choose the order, pass `classes`, such as classes=sorted(dm.classes, key=int)."
            )
