"""What label columns mean: classes, sets of classes or numbers. The cells of all splits decide together."""

import functools
import operator
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.discovery.measurements import check_not_measured, value_target
from datamodules.discovery.separators import find_separator
from datamodules.discovery.spellings import missing_labels, other_spellings, visible
from datamodules.errors import DataError
from datamodules.samples.targets import GAP, MAX_CLASS_INDEX, WHOLE, YES_OR_NO, Cells, Target, bare
from datamodules.tables.cells import (
    MISSING,
    NUMBER,
    SEVERAL,
    TEXT,
    all_match,
    filled,
    grouped,
    matching,
    plainly,
    shown,
)

_NO = r"(?i)0(\.0*)?|false|no"
_UNSURE = r"-1(\.0*)?"
_FRACTION = r".*\.\d*[1-9].*"


class _Asked(NamedTuple):
    target: str | None
    separator: str | None
    classes: frozenset[str]
    retrieval: bool
    cameras: bool
    chosen: bool


def infer_targets(
    parts: Sequence[Cells],
    *,
    target: str | None = None,
    separator: str | None = None,
    classes: Iterable[str] = (),
    retrieval: bool = False,
    cameras: bool = False,
    valued: bool = False,
    chosen: bool = False,
) -> list[Target]:
    """A target for each of `parts`, which are one for each split of each table.

    Args:
        target: The user's setting, as are `separator` and `classes`.
        cameras: Whether the samples have cameras, as in re-identification.
        valued: Whether another source has numbers to regress.
        chosen: Whether the user named the label column.
    """
    known = frozenset([*classes, *(name for part in parts for name in part.classes)])
    asked = _Asked(target, separator, known, retrieval, cameras, chosen)
    narrow = [part for part in parts if len(part.columns) == 1]
    vector = _are_vectors(narrow, asked)
    wide = [part for part in parts if vector or part not in narrow]
    spread = [each for part in wide if (each := part.spread if part in narrow else part) is not None]
    found: dict[Cells, Target] = {}
    if spread and (shared := _of_columns(spread, target)):
        found = {part: replace(shared, vector=part in narrow) for part in wide}
    if rest := [part for part in parts if part not in found]:
        valued = target is None and (valued or any(each.kind == "value" for each in found.values()))
        found |= dict(zip(rest, _of_cells(rest, asked._replace(target="value") if valued else asked)))
    return [found[part] for part in parts]


def _distinct(columns: Iterable[Any]) -> Any:
    chunks = [column.dictionary for column in columns]
    cells = chunks[0] if len(chunks) == 1 else pa.chunked_array(chunks, TEXT).unique()
    return cells.filter(filled(cells))


# A column for each class or value


def _are_vectors(parts: list[Cells], asked: _Asked) -> bool:
    """Whether every cell is a row of as many ones and zeros, or numbers to regress, as the others."""
    cells = bare(_distinct(part.single for part in parts))
    cells = cells.filter(filled(cells))
    if not len(cells) or asked.separator or not all_match(cells, rf"{NUMBER}({GAP}({NUMBER}|(?i:nan)))+"):
        return False
    if len(np.unique(pc.count_substring_regex(cells, GAP))) > 1 or all_match(cells, r"-?\d+,\d+"):
        return False
    if all_match(cells, rf"(-?[01](\.0*)?|{GAP})+") and not matching(cells, r".*\d\d.*").any():
        return len(cells) > 1 or cells[0].as_py().count("1") != 1 or cells[0].as_py().count("0") != 1
    if asked.target not in ("value", None) or (asked.target is None and not matching(cells, _FRACTION).any()):
        return False
    written = _distinct(part.single for part in parts)
    single = any(all_match(written, rf"{grouped(mark)}|-?\d+([{mark}]\d+)?") for mark in ".,")
    if single and all_match(cells, r"[^,]* [^,]*"):
        raise DataError(
            f"{parts[0].where} has the label {shown(cells[0])}, which could be one number or two. "
            "Save it without a mark for thousands, or give each number a column."
        )
    return not single


def _of_columns(parts: list[Cells], target: str | None) -> Target | None:
    """None if each column holds a class."""
    cells = _distinct(column for part in parts for column in part.encoded.values())
    numeric = all_match(plainly(cells), f"{NUMBER}|{MISSING}")
    if target == "value" or (target is None and numeric and matching(plainly(cells), _FRACTION).any()):
        return Target("value", "numbers")
    if not all_match(cells, f"{YES_OR_NO}|{MISSING}"):
        if target == "multilabel":
            return None
        raise _first_fault(
            parts,
            f"{YES_OR_NO}|{MISSING}",
            ", so the label columns are not ones and zeros. Set "
            + "target='value' if they are numbers to regress, or " * numeric
            + "target='multilabel' if each holds a class. To learn one, name it alone and the others in `extras`",
        )
    if target is None and matching(cells, _UNSURE).any() and matching(cells, _NO).any():
        raise _first_fault(
            parts,
            r"[^-].*|-*",
            ", beside ones and zeros. Set target='multilabel' to count only the ones"
            + ", or target='value' to get the numbers as they are, with NaN for an empty cell" * numeric,
        )
    _check_same_marks(parts)
    counts = [part.marks.sum(1) for part in parts]
    several = any((each > 1).any() or (each.any() and not each.all()) for each in counts)
    missing = tuple(sorted(cells.filter(~matching(cells, YES_OR_NO)).to_pylist()))
    return Target(
        "multilabel" if target == "multilabel" or (several and not target) else "class", "marks", missing=missing
    )


def _first_fault(parts: list[Cells], pattern: str, message: str) -> DataError:
    fits = ((part, name, part.matching(name, pattern)) for part in parts for name in part.columns)
    return next(part.fault(name, rows.argmin().item(), message) for part, name, rows in fits if not rows.all())


def _check_same_marks(parts: list[Cells]) -> None:
    """A column that only some splits have is no class if every row has its one mark without it."""
    shared = [name for name in parts[0].columns if all(name in part.columns for part in parts)]
    for part in parts:
        inside = np.isin(list(part.columns), shared)
        if part.marks[:, ~inside].all(0).any() and (part.marks[:, inside].sum(1) == 1).all():
            raise DataError(
                f"{part.where} has the columns {[name for name in part.columns if name not in shared]}, which the "
                f"other splits lack. If they are not classes, name those that are: columns={{'label': {shared}}}."
            )


# One column


def _of_cells(parts: list[Cells], asked: _Asked) -> list[Target]:
    cells, column, where = _distinct(part.single for part in parts), next(iter(parts[0].columns)), parts[0].where
    open_question = not (asked.target or asked.retrieval or asked.separator or asked.classes)
    if (asked.target == "value" or open_question) and (found := value_target(parts, cells, certain=not open_question)):
        return [found] * len(parts)
    texts = cells.to_pylist()
    listed = any(SEVERAL in cell for cell in texts)
    separator = asked.separator or (
        None if listed else find_separator(texts, column, where, asked.target, asked.classes)
    )
    written = [_counts(part, separator) for part in parts]
    hidden = {name: seen for each in written for name in each if (seen := visible(name)) != name}
    hidden = {name: seen for name, seen in hidden.items() if name not in asked.classes}
    counts, literal = [_renamed(each, hidden) for each in written], asked.target == "class"
    missing = missing_labels(counts, where, asked.classes, literal=literal, junk=asked.cameras)
    counts = [_renamed(each, dict.fromkeys(missing, "")) for each in counts]
    meant = other_spellings(counts, where, asked.classes, literal=literal)
    if open_question and not (separator or listed):
        check_not_measured(functools.reduce(operator.add, counts), column, where, chosen=asked.chosen)
    meant |= {name: "" if seen in missing else meant.get(seen, seen) for name, seen in hidden.items()}
    shared = Target(
        "multilabel" if asked.target == "multilabel" or ((separator or listed) and not literal) else "class",
        separator=separator,
        missing=tuple(sorted(missing.union(name for name, other in meant.items() if not other))),
        spellings={name: other for name, other in meant.items() if other},
    )
    return [replace(shared, cells=kind) for kind in _numberings(parts, counts)]


def _counts(part: Cells, separator: str | None) -> Counter[str]:
    """How many rows have each label."""
    owners, found, names = part.split(separator)
    rows = np.bincount(part.single.indices.to_numpy())[owners]
    return Counter({name: count for name, count in zip(names, np.bincount(found, rows).astype(int).tolist()) if name})


def _renamed(counts: Counter[str], names: dict[str, str]) -> Counter[str]:
    """Without those whose new name is empty."""
    counts = counts.copy()
    for name, other in names.items():
        counts[other] += counts.pop(name, 0)
        if not other or not counts[other]:
            del counts[other]
    return counts


def _numberings(parts: list[Cells], counts: list[Counter[str]]) -> list[Any]:
    """One split may name its classes and another number them. But a number among names makes every number a name."""
    numbers = [list(filter(re.compile(WHOLE).fullmatch, each)) for each in counts]
    if not any(numbers) or any(0 < len(found) < len(each) for found, each in zip(numbers, counts)):
        return ["names"] * len(parts)
    kind = "ids" if any(float(name) > MAX_CLASS_INDEX for found in numbers for name in found) else "indices"
    return [
        "names" if part.classes or len(found) < len(each) else kind for part, found, each in zip(parts, numbers, counts)
    ]
