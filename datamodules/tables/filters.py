"""The rows of a table that match conditions, in the forms that `pandas.read_parquet` takes."""

import contextlib
import numbers
import pickle
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
import xxhash

from datamodules.errors import SettingError, some, suggest
from datamodules.tables.cells import (
    MISSING,
    BadCell,
    as_flag,
    as_numbers,
    as_text,
    each_value,
    is_text,
    matching,
    shown,
    whole,
    with_one_type,
)

_OF_SEVERAL = ("in", "not in")
_OPERATORS = ("==", "=", "!=", "<", "<=", ">", ">=", *_OF_SEVERAL)
_REFUSALS = (pa.ArrowException, TypeError, OverflowError)


class Condition(NamedTuple):
    column: str
    operator: str
    value: Any

    def mask(self, cells: Any, where: str) -> np.ndarray:
        several = self.operator in _OF_SEVERAL
        if several and not self.value:
            return np.full(len(cells), self.operator == "not in")
        like = next((each for each in self.value if each is not None), "") if several else self.value
        try:
            cells = cells.cast(pa.scalar(like).type) if pa.types.is_null(cells.type) else cells
            cells = _read_as(like, cells) if is_text(cells.type) and not isinstance(like, str) else cells
            return _evaluated(pyarrow.parquet.filters_to_expression([self]), {self.column: cells})
        except BadCell as bad:
            found = f"holds {shown(cells[bad.row])}"
        except _REFUSALS:
            found = "holds other text" if is_text(cells.type) else f"has the type {cells.type}"
        raise SettingError(
            f"`filters` compares {self.column!r} with {like!r}, but that column of {where} {found}. "
            "Give a value of the column's type, or correct the column."
        )


@dataclass(frozen=True)
class Filter:
    """Its `repr` spells out all that it depends on, so that can name a stored result.

    Attributes:
        columns: Those that it reads.
        alternatives: A row is kept if it meets all the conditions of any one.
        expression: An Arrow expression, in their place. It cannot be compared or printed in full, so it has a `digest`.
    """

    columns: tuple[str, ...]
    alternatives: tuple[tuple[Condition, ...], ...] = ()
    digest: str = ""
    expression: Any = field(default=None, compare=False, repr=False)

    @staticmethod
    def of(given: Any) -> "Filter":
        if isinstance(given, pc.Expression):
            return Filter(_columns_in(given), digest=xxhash.xxh3_64_hexdigest(pickle.dumps(given)), expression=given)
        if not _is_filled_list(given) or not all(map(_is_filled_list, given)):
            raise _misshapen(given)
        groups = [given] if isinstance(given[0][0], str) else given
        alternatives = tuple(tuple(map(_condition, group)) for group in groups)
        return Filter(tuple(dict.fromkeys(each.column for group in alternatives for each in group)), alternatives)

    def mask(self, table: pa.Table | Mapping[str, Any], where: str) -> np.ndarray:
        """Which rows are kept. `table` needs only the filter's `columns`, and `where` names it in errors."""
        names = table.column_names if isinstance(table, pa.Table) else list(table)
        for name in self.columns:
            if name not in names:
                has = f"It has {some(names, 30)}" if names else "It has no columns. Give a table that lists the files"
                raise SettingError(
                    f"`filters` names the column {name!r}, which {where} lacks.{suggest(name, names)} {has}. "
                    "To filter only a part of the data, name that, as in filters={'train': {'web': [...]}}."
                )
        columns = {name: whole(table[name]) for name in self.columns}
        if self.expression is not None:
            return self._by_expression(columns, where)
        return np.any(
            [np.all([each.mask(columns[each.column], where) for each in group], axis=0) for group in self.alternatives],
            axis=0,
        )

    def _by_expression(self, columns: dict[str, Any], where: str) -> np.ndarray:
        """An expression does not tell what it compares with, so text is read as numbers only where it fails as text."""
        with contextlib.suppress(*_REFUSALS):
            return _evaluated(self.expression, columns)
        typed = {name: with_one_type([cells])[0] if is_text(cells.type) else cells for name, cells in columns.items()}
        try:
            return _evaluated(self.expression, {name: _without_nan(cells) for name, cells in typed.items()})
        except _REFUSALS as error:
            kinds = some([f"{name}: {cells.type}" for name, cells in typed.items()])
            raise SettingError(
                f"filters={self.expression} does not fit the columns of {where} ({kinds}): {error}. "
                "Give values of the columns' types."
            ) from None


def _is_filled_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes) and len(value) > 0


def _misshapen(given: Any) -> SettingError:
    return SettingError(
        f"`filters` has {given!r:.200}. Give a list of (column, operator, value), such as [('similarity', '>', 0.28)], "
        "or a list of such lists to keep the rows that match any of them."
    )


def _condition(given: Any) -> Condition:
    if not _is_filled_list(given) or len(given) != 3 or not isinstance(given[0], str):
        raise _misshapen(given)
    column, operator, value = given
    if not isinstance(operator, str) or operator not in _OPERATORS:
        raise SettingError(f"`filters` has the operator {operator!r}. Use one of {', '.join(_OPERATORS)}.")
    value = value.to_pylist() if hasattr(value, "to_pylist") else value.tolist() if getattr(value, "ndim", 0) else value
    several = isinstance(value, Iterable) and not isinstance(value, str | bytes)
    if several != (operator in _OF_SEVERAL):
        wanted = "one value" if several else "a list of values"
        raise SettingError(f"`filters` has {tuple(given)!r:.200}, but {operator!r} takes {wanted}. Correct it.")
    if isinstance(value, set | frozenset):  # each process orders a set differently
        value = sorted(value, key=repr)
    return Condition(column, operator, tuple(value) if several else value)


def _columns_in(expression: Any) -> tuple[str, ...]:
    """Arrow lists them only in the schema of the file that it pickles an expression as."""
    schema = pa.ipc.open_file(expression.__reduce__()[1][0]).schema
    if not (names := re.findall(r"(?m)^field_ref: '(.*)'$", schema.to_string(truncate_metadata=False))):
        raise SettingError(f"filters={expression} names no column. Name one with pyarrow.compute.field.")
    return tuple(dict.fromkeys(names))


def _read_as(like: Any, cells: Any) -> Any:
    """Text as the kind of value that it is compared with. Cells such as `NA` are then missing."""
    missing = matching(cells := as_text(cells), MISSING)
    present = pc.if_else(missing, None, cells)
    if isinstance(like, bool | np.bool_):
        return pa.array(each_value(present, as_flag), pa.bool_(), mask=missing)
    if not isinstance(like, numbers.Number):
        return present.cast(pa.scalar(like).type)
    if isinstance(like, numbers.Integral):
        with contextlib.suppress(pa.ArrowInvalid):  # floats would round long ids
            return present.cast(pa.int64())
    return pa.array(as_numbers(cells), from_pandas=True)


def _without_nan(cells: Any) -> Any:
    return pc.if_else(pc.is_nan(cells), None, cells) if pa.types.is_floating(cells.type) else cells


def _evaluated(expression: Any, columns: dict[str, Any]) -> np.ndarray:
    count = len(next(iter(columns.values())))
    kept = pa.table(columns | {"<row>": np.arange(count)}).filter(expression)["<row>"]
    return np.bincount(kept.to_numpy(), minlength=count) > 0
