"""From label cells to classes, sets of classes or numbers, exactly as a `Target` says."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError
from datamodules.tables.cells import (
    SEVERAL,
    TEXT,
    BadCell,
    as_numbers,
    as_text,
    filled,
    is_list,
    matching,
    shown,
    text,
    whole,
)

UNLABELLED = -1
MAX_CLASS_INDEX = 99_999
"""Larger whole numbers are identifiers, not positions in a classifier's output."""
YES = r"(?i)1(\.0*)?|true|yes"
YES_OR_NO = r"(?i)-1(\.0*)?|[01](\.0*)?|true|false|yes|no|"
WHOLE = r"(0|[1-9][0-9]*)(\.0+)?"
"""pandas saves 3 as 3.0, and `007` is a name."""
GAP = rf"[\s,;|{SEVERAL}]+"
BRACKETS = "[]"
"""The separator of cells that are lists as JSON, Python or NumPy prints them."""


@dataclass(frozen=True)
class Target:
    """What a table's label cells mean.

    Attributes:
        cells: "indices" are positions among the classes, and "ids" whole numbers that name them. "marks" are a one or a
            zero for each class.
        separator: Between the labels in a cell, or BRACKETS.
        vector: Whether a cell holds a whole row of marks or numbers.
        missing: The cells that mean no label, as an empty one does.
        spellings: The class that each other spelling stands for.
        unit: What stands beside each number.
        decimal: The decimal mark, where the numbers do not show it.
    """

    kind: Literal["class", "multilabel", "value"] = "class"
    cells: Literal["names", "indices", "ids", "marks", "numbers"] = "names"
    separator: str | None = None
    vector: bool = False
    missing: Sequence[str] = ()
    spellings: Mapping[str, str] = field(default_factory=dict)
    unit: str | None = None
    decimal: Literal[".", ","] | None = None


class Labels(NamedTuple):
    """`codes` are positions in `names`: `[N]`, or `[N, most]` filled with UNLABELLED. `values` are float32."""

    codes: np.ndarray
    names: list[str]
    naming: Literal["sorted", "given", "indices"] = "sorted"
    values: np.ndarray | None = None
    value_names: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Cells:
    """The label columns of some samples.

    Attributes:
        key: Names a row's sample, for messages.
        classes: The names in order, if the source lists them. A column of integers holds positions among them.
        separator: The table's own.
    """

    where: str
    columns: dict[str, Any]
    key: Callable[[int], str]
    classes: Sequence[str] = ()
    separator: str = ""

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    @functools.cached_property
    def encoded(self) -> dict[str, Any]:
        """Each column as its distinct texts and an index for each row, so that a text is looked at only once."""
        named = (named_classes(whole(column), self.classes, self.where) for column in self.columns.values())
        return {name: as_text(column).dictionary_encode() for name, column in zip(self.columns, named)}

    @functools.cached_property
    def single(self) -> Any:
        """All columns as one, encoded. Several make a list of each row."""
        first, *others = self.encoded.values()
        if not others:
            return first
        columns = (column.dictionary_decode() for column in (first, *others))
        return pc.binary_join_element_wise(*columns, text(SEVERAL)).dictionary_encode()

    @functools.cached_property
    def spread(self) -> "Cells | None":
        """With a column for each number of a cell's vector. None if every cell is empty."""
        cells = bare(self.single.dictionary)
        if not (present := filled(cells)).any():
            return None
        lists = pc.split_pattern_regex(cells.filter(present), GAP)
        lengths, rows = np.asarray(pc.list_value_length(lists)), self.single.indices
        if (odd := lengths != lengths[0]).any():
            row = pc.index(rows, np.flatnonzero(present)[odd.argmax()]).as_py()
            raise self.fault(next(iter(self.columns)), row, f", where others have {lengths[0]} numbers. Correct it")
        rows = pa.array(present.cumsum() - 1, mask=~present).take(rows)
        return replace(self, columns={str(at): pc.list_element(lists, at).take(rows) for at in range(lengths[0])})

    def split(self, separator: str | None) -> tuple[np.ndarray, np.ndarray, list[str]]:
        """For each label in a distinct cell, that cell and the label's position in the list that follows."""
        cells = self.single.dictionary
        if separator == BRACKETS:
            cells = pa.array((SEVERAL.join(listed_in(cell)) for cell in cells.to_pylist()), TEXT)
        elif separator:
            cells = pc.replace_substring(cells, separator, SEVERAL)
        lists = pc.split_pattern(cells, SEVERAL)
        names = as_text(lists.flatten()).dictionary_encode()
        return pc.list_parent_indices(lists).to_numpy(), names.indices.to_numpy(), names.dictionary.to_pylist()

    def matching(self, name: str, pattern: str) -> np.ndarray:
        return matching(self.encoded[name].dictionary, pattern)[self.encoded[name].indices.to_numpy()]

    @functools.cached_property
    def marks(self) -> np.ndarray:
        return np.stack([self.matching(name, YES) for name in self.columns], axis=1)

    def fault(self, name: str, row: int, message: str) -> DataError:
        return DataError(f"{self.where} has {name}={shown(self.encoded[name][row])} for {self.key(row)}{message}.")


def read_labels(cells: Cells, target: Target) -> Labels:
    if (columns := cells.spread if target.vector else cells) is None:
        return Labels(np.full(len(cells), UNLABELLED, np.int32), [])
    if target.kind == "value":
        return _values(columns, target)
    return _marks(columns, target) if target.cells == "marks" else _classes(columns, target)


def named_classes(column: Any, classes: Sequence[str], where: str) -> Any:
    """Class indices, or lists of them, as the names that they stand for."""
    if classes and is_list(column.type):
        ends = np.cumsum(pc.list_value_length(column).fill_null(0).to_numpy(), dtype=np.int64)
        return pa.LargeListArray.from_arrays(np.append(0, ends), named_classes(column.flatten(), classes, where))
    if not classes or not pa.types.is_integer(column.type):
        return column
    indices = column.cast(pa.int64()).fill_null(-1).to_numpy()
    if indices.max(initial=0) >= len(classes):
        raise DataError(f"{where} has the label {indices.max()}, but names only {len(classes)} classes. Name them all.")
    return pa.array(["", *classes], TEXT).take(np.maximum(indices, -1) + 1)


def bare(cells: Any) -> Any:
    return pc.utf8_trim(cells, f"[]() {SEVERAL}")


def _values(cells: Cells, target: Target) -> Labels:
    columns = []
    for name, column in cells.encoded.items():
        texts, rows = column.dictionary, column.indices.to_numpy()
        if target.missing:
            texts = pc.if_else(pc.is_in(texts, pa.array(map(str, target.missing), TEXT)), text(""), texts)
        try:
            texts = pc.replace_substring(texts, target.unit, "") if target.unit else texts
            columns.append(as_numbers(texts, target.decimal)[rows])
        except BadCell as bad:
            fix = (
                "Save it without a mark for thousands"
                if re.fullmatch(r"-?\d+[, ]\d{3}", texts[bad.row].as_py())
                else "Correct it"
            )
            fix += ", or if the labels are names, set target='class'" * (len(cells.columns) == 1)
            raise cells.fault(name, np.argmax(rows == bad.row).item(), f", which is not a number. {fix}") from None
        if (huge := np.abs(columns[-1]) > np.finfo(np.float32).max).any():
            raise cells.fault(name, huge.argmax().item(), ", which is too large for float32. Scale the column")
    values = (np.stack(columns, axis=1) if len(columns) > 1 else columns[0]).astype(np.float32)
    return Labels(np.full(len(cells), UNLABELLED, np.int32), [], values=values, value_names=tuple(cells.columns))


def _marks(cells: Cells, target: Target) -> Labels:
    names = list(cells.columns)
    for name in names:
        if not (valid := cells.matching(name, "|".join([YES_OR_NO, *map(re.escape, map(str, target.missing))]))).all():
            raise cells.fault(name, valid.argmin().item(), ", which is neither a one nor a zero. Correct it")
    indices = names == list(map(str, range(len(names))))
    return Labels(_shaped(marked(cells.marks), cells, target), names, "indices" if indices else "given")


def marked(marks: np.ndarray) -> np.ndarray:
    """The positions that are true in each row, filled with UNLABELLED."""
    rows, positions = np.nonzero(marks)
    return padded(rows, positions, len(marks))


def padded(rows: np.ndarray, codes: np.ndarray, count: int) -> np.ndarray:
    places = np.arange(len(rows)) - np.searchsorted(rows, rows)
    labels = np.full((count, places.max(initial=0) + 1), UNLABELLED, np.int32)
    labels[rows, places] = codes
    return labels


def _classes(cells: Cells, target: Target) -> Labels:
    owners, found, written = cells.split(target.separator)
    rows = cells.single.indices.to_numpy()
    meant = {str(a): str(b) for a, b in target.spellings.items()} | dict.fromkeys(map(str, target.missing), "")
    names = [meant.get(name, name) for name in written]
    if target.cells != "names":
        if not (numbers := matching(pa.array(names, TEXT), f"{WHOLE}|")).all():
            row = np.argmax(rows == owners[np.argmax(found == numbers.argmin())]).item()
            raise cells.fault(next(iter(cells.columns)), row, ", which is not a whole number. Correct it")
        names = [name.partition(".")[0] for name in names]
    position = {name: at for at, name in enumerate(dict.fromkeys([*cells.classes, *filter(None, names)]))}
    codes = np.array([position.get(name, UNLABELLED) for name in names], np.int64)[found]
    once = np.sort(np.unique(owners * (len(position) + 1) + codes, return_index=True)[1])
    once = once[codes[once] != UNLABELLED]
    labels = padded(owners[once], codes[once], len(cells.single.dictionary))
    naming: Any = "given" if cells.classes else "indices" if target.cells == "indices" and position else "sorted"
    return Labels(_shaped(labels[rows], cells, target), list(position), naming)


def _shaped(labels: np.ndarray, cells: Cells, target: Target) -> np.ndarray:
    if target.kind == "multilabel":
        return labels
    if labels.shape[1] > 1:
        raise DataError(
            f"{cells.where} has several labels for {cells.key((labels[:, 1] >= 0).argmax().item())} in one row, "
            "but target='class'. Set target='multilabel'."
        )
    return labels[:, 0]


def is_bracketed(cell: str) -> bool:
    """A list, or a tuple or set as Python prints it. `(other)` is a name."""
    return bool(re.fullmatch(r"""(?s)\[.*\]|[({](['"\d].*)?[)}]|set\(\)""", cell))


def listed_in(cell: str) -> list[str]:
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        return [str(name) for name in json.loads(cell) + [] if name is not None]
    inner = cell.removeprefix("set")[1:-1] if is_bracketed(cell) else cell
    unquoted = r"[^,;|]+" if re.search(r"[,;|]", inner) or not is_bracketed(cell) else r"\S+"
    return ["".join(groups) for groups in re.findall(rf"""\s*(?:"([^"]*)"|'([^']*)'|({unquoted}))""", inner)]
