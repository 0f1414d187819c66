"""Whole columns of cells as text, numbers or flags, without a Python object for each row."""

import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

SEVERAL = "\x1f"
"""Ends each value of a cell that holds a list."""
NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
MISSING = r"(?i:|nan|na|<na>|#?n/a|null|none|\?|-+)"
FLAGS = dict.fromkeys(("1", "1.0", "true", "yes", "y", "t"), True) | dict.fromkeys(
    ("0", "0.0", "false", "no", "n", "f", ""), False
)
TEXT = pa.large_string()
MAX_LABEL = 1_000_000
"""In bytes. A cell may hold thousands of labels or numbers."""
_SPACES = " \t\r\n\xa0"
_THOUSANDS = "'\u2019 \xa0\u202f"


class BadCell(Exception):
    """The cell in `row` is not what its column should hold. Whoever knows the file words the message."""

    def __init__(self, row: int) -> None:
        self.row = int(row)


def text(value: str) -> Any:
    return pa.scalar(value, TEXT)


def cell_text(value: Any) -> str:
    if type(value) is str:
        return value.strip()
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple | set):
        return SEVERAL.join(map(cell_text, sorted(value, key=str) if isinstance(value, set) else value)) + SEVERAL
    if isinstance(value, float) and (value.is_integer() or value != value):
        value = int(value) if value == value else None
    return "" if value is None else str(os.fspath(value) if isinstance(value, os.PathLike) else value).strip()


def from_objects(values: Any) -> Any:
    """A list, array, tensor or series as a column. Values of mixed kinds become text."""
    if hasattr(values, "detach"):
        values = values.detach().cpu().numpy()
    if isinstance(values, pa.Array | pa.ChunkedArray) or hasattr(values, "to_arrow"):
        return whole(values.to_arrow() if hasattr(values, "to_arrow") else values)
    if getattr(values, "ndim", 1) == 2:
        matrix = np.asarray(values)
        return pa.FixedSizeListArray.from_arrays(from_objects(matrix.ravel()), matrix.shape[1])
    if isinstance(values, list | tuple) and len(values) and hasattr(values[0], "tolist"):
        values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    try:
        return whole(pa.array(values, from_pandas=True))
    except (pa.ArrowException, TypeError, OverflowError):
        return pa.array([cell_text(value.tolist() if hasattr(value, "tolist") else value) for value in values], TEXT)


def whole(column: Any) -> Any:
    """One plain array."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(pa.dictionary(pa.int64(), TEXT) if is_text(column.type.value_type) else column.type)
        column = column.cast(column.type.value_type)
    column = column.cast(TEXT) if is_text(column.type) else column
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def is_text(kind: Any) -> bool:
    return kind in (pa.string(), TEXT, pa.string_view())


def is_list(kind: Any) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def as_text(column: Any) -> Any:
    """Cells as a list would spell them. An empty cell is ""."""
    column = whole(column)
    if is_list(column.type):
        ends = np.cumsum(pc.list_value_length(column).fill_null(0).to_numpy(), dtype=np.int64)
        lists = pa.LargeListArray.from_arrays(np.append(0, ends), as_text(pc.list_flatten(column)))
        ended = pc.binary_join_element_wise(pc.binary_join(lists, text(SEVERAL)), text(""), text(SEVERAL))
        return pc.if_else(column.is_valid(), ended, text(""))
    if pa.types.is_nested(column.type) or "binary" in str(column.type):
        return pa.array(map(cell_text, column.to_pylist()), TEXT)
    if pa.types.is_boolean(column.type):
        column = pc.if_else(column, "True", "False")
    elif pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column)
        numbers = as_numbers(column)
        if (ids := (np.abs(numbers) >= 1e10) & (np.abs(numbers) < 2**53) & (numbers == np.round(numbers))).any():
            column = pc.if_else(ids, column.cast(pa.int64(), safe=False).cast(TEXT), column.cast(TEXT))  # no exponent
    column = column.cast(TEXT).fill_null("")
    return pc.utf8_trim(column, _SPACES) if _may_be_padded(column) else column


def _may_be_padded(column: Any) -> bool:
    """Looks at the bytes on either side of each cell's start, which saves copying a clean column."""
    _, offsets, data = column.buffers()
    if not len(column) or data is None or not data.size:
        return False
    starts = np.frombuffer(offsets, np.int64)[column.offset : column.offset + len(column) + 1]
    edges = (np.frombuffer(data, np.uint8).take(at, mode="clip") for at in (starts, starts - 1))
    return any(np.isin(each, list(_SPACES.encode()), kind="table").any() for each in edges)


def matching(column: Any, pattern: str) -> np.ndarray:
    """Where the whole cell fits `pattern`."""
    return np.asarray(pc.match_substring_regex(column, f"^(?:{pattern})$"))


def all_match(column: Any, pattern: str) -> bool:
    return bool(matching(column[:64], pattern).all() and matching(column, pattern).all())


def filled(column: Any) -> np.ndarray:
    return np.asarray(pc.binary_length(column)) > 0


def each_value(column: Any, parse: Callable[[str], Any]) -> np.ndarray:
    """`parse` of every cell, called once for each distinct one."""
    encoded = as_text(column).dictionary_encode()
    codes, parsed = encoded.indices.to_numpy(), []
    for code, cell in enumerate(encoded.dictionary.to_pylist()):
        try:
            parsed.append(parse(cell))
        except (ValueError, KeyError):
            raise BadCell(np.argmax(codes == code).item()) from None
    return np.array(parsed)[codes]


def as_flag(cell: str) -> bool:
    return FLAGS[cell.lower()]


def grouped(decimal: str) -> str:
    """A pattern for a number with marks for thousands, under this decimal mark."""
    return rf"[-+]?[1-9]\d{{0,2}}([{',.'.replace(decimal, '')}{_THOUSANDS}]\d{{3}})+([{decimal}]\d+)?"


def plainly(column: Any, decimal: str | None = None) -> Any:
    """Numbers as a program spells them. `1,234` stays as it is, unless `decimal` or another cell says what it is."""
    if not pc.any(pc.match_substring_regex(column, f"[\u2212\uff0d-\uff19,{_THOUSANDS}]|[.].*[.]")).as_py():
        return column
    column = pc.replace_substring(pc.utf8_normalize(column, "NFKC"), "\u2212", "-")
    for mark, other in (",", "."), (".", ","):
        # What the other mark could not explain: no three digits, no thousands before them, or thousands twice.
        group = rf"[{other}{_THOUSANDS}]\d{{3}}"
        proof = rf"\d*[{mark}](\d\d?|\d{{4,}})|(0|\d{{4,}}|\d+({group})+)[{mark}]\d+|\d{{1,3}}({group}){{2,}}"
        if decimal is None and matching(column, f"[-+]?({proof})").any():
            decimal = mark
    if decimal is not None:
        bare = pc.replace_substring_regex(column, f"[^-0-9{decimal}]", "")
        column = pc.if_else(matching(column, grouped(decimal)), bare, column)
    return pc.replace_substring(column, ",", ".") if decimal == "," else column


def as_numbers(column: Any, decimal: str | None = None) -> np.ndarray:
    """float64, with NaN where a value is missing."""
    if _is_number(column.type):
        return np.array(column.cast(pa.float64(), safe=False))
    column = plainly(as_text(column), decimal)
    numeric = matching(column, NUMBER)
    if not numeric.all() and (bad := ~numeric & ~matching(column, MISSING)).any():
        raise BadCell(bad.argmax().item())
    return np.array(pc.if_else(numeric, column, None).cast(pa.float64()))


def _is_number(kind: Any) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind)


def joined(parts: Sequence[Any]) -> Any:
    """Parts of a column as one array. Beside a list, a single value is a list of one. Mixed values become text."""
    parts = list(map(whole, parts))
    if any(is_list(part.type) for part in parts) and len({part.type for part in parts}) > 1:
        lengths = [pc.list_value_length(p) if is_list(p.type) else pc.if_else(p.is_valid(), 1, None) for p in parts]
        counts = pa.concat_arrays([each.cast(pa.int64()) for each in lengths])
        values = joined([part.flatten() if is_list(part.type) else part.drop_null() for part in parts])
        ends = np.append(0, np.cumsum(counts.fill_null(0).to_numpy()))
        return pa.LargeListArray.from_arrays(ends, values, mask=counts.is_null())
    try:
        tables = pa.concat_tables([pa.table({"": part}) for part in parts], promote_options="permissive")
        return whole(tables[0])
    except pa.ArrowException:
        return pa.concat_arrays(list(map(as_text, parts)))


def with_one_type(parts: Sequence[Any]) -> list[Any]:
    """Parts of a column, all as lists, int64, float64, bool or text: the first that holds every cell. `007` is text."""
    if not parts:
        return []
    column, ends = _typed(joined(parts)), np.cumsum([len(part) for part in parts])
    return [pa.chunked_array([column[end - len(part) : end]]) for part, end in zip(parts, ends)]


def _typed(column: Any) -> Any:
    if pa.types.is_nested(column.type):
        return column
    if pa.types.is_integer(column.type) and not column.null_count and column.type != pa.uint64():
        return column.cast(pa.int64())
    if not pa.types.is_floating(column.type):
        column = as_text(column)
        distinct = plainly(column.unique())
        if all_match(distinct, r"0|-?[1-9]\d{0,17}"):
            return plainly(column).cast(pa.int64())
        if all_match(distinct, "(?i:true|false)"):
            return pc.equal(pc.utf8_lower(column), "true")
        if matching(distinct, r"[-+]?(0\d.*|\d{19,})").any() or not all_match(distinct, f"{NUMBER}|{MISSING}"):
            return column.cast(pa.string())
    numbers = as_numbers(column)
    known = numbers[~np.isnan(numbers)]
    # A batch's fractions are float32, which would round ids that merely have a gap.
    if (np.abs(known) < 2**63).all() and (known == np.round(known)).all() and (known.astype(np.float32) != known).any():
        digits = pc.replace_substring_regex(plainly(as_text(column)), r"^\+|\.0*$", "")
        exact = matching(digits, r"-?\d+")
        rounded = pa.array(numbers, from_pandas=True).cast(pa.int64(), safe=False)
        return pc.coalesce(pc.if_else(exact, digits, None).cast(pa.int64()), rounded)
    return pa.array(numbers)


def shown(cell: Any) -> str:
    """A cell for a message."""
    cell = str(cell.as_py() if isinstance(cell, pa.Scalar) else cell)
    return repr(re.sub(f"(?s)^(.*){SEVERAL}$", r"[\1]", cell).replace(SEVERAL, ", ")[:120])
