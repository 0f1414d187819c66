"""pandas and Polars DataFrames, and Arrow tables."""

import re
from typing import Any

import pyarrow as pa

from datamodules.errors import DataError
from datamodules.storage.names import MEDIA_ENDING
from datamodules.tables.cells import from_objects
from datamodules.tables.parquet import Embedded, holds_files, row_keys, typed_table
from datamodules.tables.table import Table


def is_frame(data: Any) -> bool:
    """Whether it is a pandas or Polars DataFrame, or an Arrow table."""
    library = {kind.__module__.partition(".")[0] for kind in type(data).__mro__}
    return isinstance(data, pa.Table | pa.RecordBatch) or (
        bool(library & {"pandas", "polars"}) and hasattr(type(data), "columns")
    )


def read_frame(frame: Any) -> Table:
    where = f"the {type(frame).__name__}"
    frame = frame.collect() if hasattr(type(frame), "collect") else frame
    frame = frame.to_arrow() if hasattr(type(frame), "to_arrow") else frame
    if isinstance(frame, pa.Table | pa.RecordBatch):
        names, schema, cells = frame.column_names, frame.schema, frame.columns
    else:
        files = re.search(f"{MEDIA_ENDING}$", str(next(iter(frame.index), "")))
        if any((files if name is None else name not in frame.columns) for name in frame.index.names):
            frame = frame.reset_index(allow_duplicates=True)
        names, schema = list(map(str, frame.columns)), pa.schema([])
        cells = [from_objects(column) for _, column in frame.items()]
    if len(set(names)) < len(names):
        raise DataError(f"The columns of {where} are {names}, which names one twice. Rename one.")
    columns, stores = dict(zip(names, cells)), {}
    for name, column in zip(names, cells):
        if holds_files(column.type):
            columns[name], stores[name] = row_keys(column, len(column)), Embedded(f"{where[4:]}/{name}", column)
    return typed_table(where, columns, schema, stores)
