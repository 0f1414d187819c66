"""Whether a cell is one name or several. What tells them apart is that labels come back in other company."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from datamodules.errors import DataError
from datamodules.samples.targets import BRACKETS, is_bracketed
from datamodules.storage.names import normal
from datamodules.tables.cells import MISSING, shown

_MANY = 50
_DECIMAL = "a decimal comma (set target='value')"
_NO_LABEL = re.compile(MISSING).fullmatch


def find_separator(
    cells: Sequence[str], column: str, where: str, target: str | None, classes: Collection[str]
) -> str | None:
    """What cuts the distinct, filled `cells` of a column into labels. None if each is one label."""
    if all(cell in classes for cell in cells):
        return None
    bracketed = [is_bracketed(cell) for cell in cells if not _NO_LABEL(cell)]
    if any(bracketed) and (all(bracketed) or target == "multilabel" or is_plural(column)):
        return BRACKETS
    if target == "class":
        return None
    text = "\n".join(cells)
    for joiner in ("+", "/", "&", " and "):
        joined = [cell for cell in cells if len(_parts(cell, joiner)) > 1] if joiner in text else []
        if joined and {part for cell in joined for part in _parts(cell, joiner)} <= set(cells):
            if target != "multilabel":
                raise _doubt(column, where, joined[0], joiner)
            return joiner
    separator = next((each for each in "|;, " if each in text), None)
    return separator if separator and _separates(cells, separator, column, where, target, classes) else None


def _parts(cell: str, separator: str) -> list[str]:
    return list(dict.fromkeys(filter(None, map(str.strip, cell.split(separator)))))


def is_plural(column: str) -> bool:
    return normal(column) in ("labels", "tags")


def _separates(
    cells: Sequence[str], separator: str, column: str, where: str, target: str | None, classes: Collection[str]
) -> bool:
    sets = {frozenset(_parts(cell, separator)): cell for cell in cells}
    compound = [parts for parts in sets if len(parts) > 1]
    if not compound:
        return False
    uses = Counter(part for parts in sets for part in parts)
    if classes and uses.keys() <= {*classes, "-1"}:
        return True
    # Of the parts of longer cells: the share that comes back in another cell, and the share that is a cell alone.
    inside = frozenset().union(*compound)
    shared = sum(uses[part] > 1 for part in inside) / len(inside)
    alone = sum(frozenset([part]) in sets for part in inside) / len(inside)
    nested = any(parts - {part} in sets for parts in compound if 2 < len(parts) < _MANY for part in parts)
    combined = alone > 0.5 or (nested and len(sets) > len(uses))
    by_chance = not shared or (shared < 0.5 and _MANY < len(sets) <= len(uses))
    expected, tags = is_plural(column) or target == "multilabel", normal(column) == "tags"
    # Words that are labels stand anywhere in a cell, while `red car` and `blue car` keep their places.
    ends = [{_parts(sets[parts], separator)[at] for parts in compound} for at in (0, -1)]
    combined |= expected and shared == 1 and not ends[0].isdisjoint(ends[1])
    several: bool | None
    if numbers := all(re.fullmatch(r"-?\d+", part) for part in uses):
        several = separator != "," or max(map(len, compound)) > 2 or expected or None
    elif alone == 1 or (target == "multilabel" and separator != " "):
        several = True
    elif separator in "|;" or (separator == "," and any(re.search(r",\S", cell) for cell in cells)):
        several = expected or shared == 1 or (shared > 0 and len(set(map(len, sets))) > 1) or None
    # Spaces, and commas before spaces, are common inside names: `golden retriever`, `tench, Tinca tinca`.
    elif expected and (combined or (shared and (tags or separator == ","))):
        several = True
    elif expected:
        several = False if by_chance and separator == " " and not tags else None
    else:
        several = None if combined or (nested and shared > 0.3 and len(sets) <= _MANY) else False
    if several is None:
        example = sets[max(compound, key=lambda parts: (min(uses[part] for part in parts), sorted(parts)))]
        raise _doubt(column, where, example, separator, numbers=numbers)
    return several


def _doubt(column: str, where: str, cell: str, separator: str, *, numbers: bool = False) -> DataError:
    thousands = re.search(r",\d{3}$", cell)
    number = f"a number with {'thousands (save it without the comma)' if thousands else _DECIMAL}, "
    return DataError(
        f"The column {column!r} in {where} has cells such as {shown(cell)}, which could be "
        + number * numbers
        + f"one class (set target='class') or several (set label_separator={separator!r})."
    )
