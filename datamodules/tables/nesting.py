"""Arrow's nested columns, as the same columns that JSON records give."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.tables.cells import is_list
from datamodules.tables.table import Table


def spread(table: Table) -> Table:
    """The fields of a record, or of a list of records, become columns such as `objects.bbox`."""
    return replace(table, columns=dict(each for item in table.columns.items() for each in _fields(*item)))


def _fields(name: str, column: Any) -> Iterator[tuple[str, Any]]:
    if pa.types.is_struct(column.type):
        for field, cells in zip(column.type, column.flatten()):
            yield from _fields(f"{name}.{field.name}", cells)
    elif is_list(column.type) and pa.types.is_struct(column.type.value_type):
        ends = np.append(0, pc.list_value_length(column).fill_null(0).to_numpy().cumsum(dtype=np.int64))
        for inner, cells in _fields(name, column.flatten()):
            yield inner, pa.LargeListArray.from_arrays(ends, cells)
    else:
        yield name, column
