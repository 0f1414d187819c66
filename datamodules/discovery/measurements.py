"""Whether a label column holds measurements. Fractions are values to regress, and whole numbers are classes."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.discovery.separators import is_plural
from datamodules.discovery.spellings import MARK
from datamodules.errors import DataError
from datamodules.samples.targets import GAP, MAX_CLASS_INDEX, WHOLE, Cells, Target
from datamodules.storage.names import words
from datamodules.tables.cells import MISSING, NUMBER, TEXT, all_match, as_numbers, matching, plainly, shown

_FEW = 12
_AMOUNT = r"(?P<before>[^\pL\d\s.+-]?) ?[-+\x{2212}]?(?:0|[1-9][\d,]*)(?:[.,]\d+)? ?(?P<after>[^\d\s._-]{0,10})"
_CLASS_WORDS = re.compile(r"(label|class|categor|cls|tag|species|breed|identit|person|ind(ex|ices)|idx).*|[a-z]?ids?")
_MEASURE_WORDS = re.compile(
    "(age|year|month|day|count|num|number|total|price|cost|score|weight|mass|height|length|size|area|volume|speed"
    "|angle|depth|distance|duration|temperature|percent|amount|calorie)s?"
)


def value_target(parts: Sequence[Cells], cells: Any, *, certain: bool) -> Target | None:
    """How to read the distinct, filled `cells` as numbers. None if they are classes, unless the user is `certain`."""
    column = next(iter(parts[0].columns))
    cells = cells.filter(~matching(cells, MISSING))
    semicolons = all(part.separator == ";" for part in parts)
    commas = len(cells) and all_match(cells, r"[-\x{2212}]?\d+(,\d+)?") and matching(cells, ".*,.*").any()
    target = Target("value", "numbers", decimal="," if commas and semicolons else None)
    if certain:
        return Target("value", "numbers", unit=_unit(cells), decimal=target.decimal)
    if commas and (is_plural(column) or not _has_decimal_commas(cells, semicolons=semicolons)):
        return None
    plain = plainly(cells, target.decimal)
    numeric = matching(plain, NUMBER) & ~matching(plain, r"0\d.*|\d+[eE]\d+")  # `007` and `2e4` are names
    fractions = (numeric & ~matching(plain, r"[-+]?\d+(\.0*)?")) | matching(plain, "(?i)-?inf(inity)?")
    rows, count = sum(map(len, parts)), int(numeric.sum())
    strays = ~matching(plain, rf"[-+]?\d+(\.0*)?|([-\d\[\]()]|{GAP})+")
    rare = rows / (10 if numeric.all() else 20)  # `X` may be the eleventh digit
    if 0 < 2 * strays.sum() < len(cells) <= rows / 2 and _rows_with(parts, cells.filter(strays)) < rare:
        doubt, example = True, strays
    elif fractions.any() and 2 * count > len(cells):
        few = count <= _FEW and rows >= 10 * count
        # `1.1` and `1.10` are two codes, where they are not one number from two writers.
        codes = count <= _FEW and len(np.unique(plain.filter(fractions).cast(pa.float64()))) < fractions.sum()
        doubt, example = numeric.all() and (few or codes), fractions
    elif numeric.all() and (example := matching(plain, r"-.*") & ~matching(plain, MARK)).any():
        doubt = count > _FEW or rows < 2 * count
    else:
        return None
    if doubt:
        raise _doubt(column, parts[0].where, len(cells), rows, cells[example.argmax().item()], regress=numeric.all())
    return target if fractions.any() else None


def _rows_with(parts: Sequence[Cells], cells: Any) -> int:
    return sum(np.asarray(pc.is_in(p.single.dictionary, cells))[p.single.indices.to_numpy()].sum() for p in parts)


def _has_decimal_commas(cells: Any, *, semicolons: bool) -> bool:
    """`0,2` could be two classes, but `0,05` could not. Tables have semicolons because their numbers have commas."""
    if matching(cells, r"\d+,0\d\d?\d?").any() and not all_match(cells, r"\d+(,\d{3})?"):
        return True
    pairs = [cell.split(",") for cell in cells.to_pylist()]
    firsts, seconds = {pair[0] for pair in pairs}, {pair[1] for pair in pairs if len(pair) > 1}
    return semicolons and (2 * len(seconds & firsts) <= len(seconds) or any(pair[:1] == pair[1:] for pair in pairs))


def _unit(cells: Any) -> str | None:
    """The one unit that stands beside the numbers."""
    if all_match(cells, NUMBER) or not all_match(cells, _AMOUNT):
        return None
    found = pc.extract_regex(cells, f"^{_AMOUNT}$")
    units = {unit for side in found.flatten() for unit in side.unique().to_pylist()} - {""}
    return units.pop() if len(units) == 1 else None


def check_not_measured(counts: Mapping[str, int], column: str, where: str, *, chosen: bool) -> None:
    """Refuse labels that would make classes, and look like amounts or captions. `chosen` is a column the user named."""
    names, rows = list(counts), sum(counts.values())
    single = len(names) * 1.25 > rows > 4
    cells = pa.array(names, TEXT)
    if not names:
        return
    if all_match(cells, WHOLE):
        doubt = regress = _are_quantities(as_numbers(cells), column)
    elif all_match(cells, _AMOUNT):
        kinds = pc.replace_substring_regex(cells, r"[-\d.,\s]", "").unique()
        doubt = (single or len(names) > _FEW) and len(kinds) * 4 <= len(names)
        regress = _unit(cells) is not None
    else:
        doubt, regress = single and not chosen and 2 * matching(cells, r"\S+( \S+){3,}").sum() > len(names), False
    if doubt:
        raise _doubt(column, where, len(names), rows, names[0], regress=regress)


def _are_quantities(numbers: np.ndarray, column: str) -> bool:
    """Class indices start near 0 and leave few gaps, though a column that is named for classes may hold only some."""
    count, low, high = len(np.unique(numbers)), numbers.min(), numbers.max()
    named = words(column)
    band = count > _FEW and low >= 10 and high - low < 2 * count and high <= MAX_CLASS_INDEX
    if band and low % 100 > 1 and "id" not in named:  # but half of a dataset's classes may start at 100 or 101
        return True
    if high <= _FEW or any(map(_CLASS_WORDS.fullmatch, named)) or not named:
        return False
    return any(map(_MEASURE_WORDS.fullmatch, named)) or (count > _FEW and 2 * count < high)


def _doubt(column: str, where: str, count: int, rows: int, example: Any, *, regress: bool) -> DataError:
    other = "numbers to regress (set target='value')" if regress else "a mistake (correct it, or name another column)"
    return DataError(
        f"The column {column!r} in {where} has {count:,} different labels in {rows:,} rows, such as {shown(example)}. "
        f"They could be classes (set target='class') or {other}."
    )
