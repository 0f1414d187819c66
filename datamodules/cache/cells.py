"""The images of a Parquet file, laid out so that each can be read alone. Parquet gives no less than a page of them."""

import json
import struct
from collections.abc import Callable
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import xxhash

from datamodules.tables.parquet import holds_files

SIZE = struct.Struct("<Q")
_SPAN = struct.Struct("<qq")
_ROWS_AT_ONCE = 64


class Unpacker:
    def __init__(self, file: IO[bytes]) -> None:
        self._parquet = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        self._columns = [column.name for column in self._parquet.schema_arrow if holds_files(column.type)]
        metadata = self._parquet.metadata
        self._header = json.dumps({"rows": metadata.num_rows, "columns": self._columns}).encode() + b"\n"
        self._start = SIZE.size + len(self._header) + _SPAN.size * metadata.num_rows * len(self._columns)
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        chunks = (group.column(at) for group in groups for at in range(group.num_columns))
        images = [chunk for chunk in chunks if chunk.path_in_schema.removesuffix(".bytes") in self._columns]
        self.size = self._start + sum(chunk.total_uncompressed_size for chunk in images)
        """What it will write, or a little more."""

    def unpack(self, write: Callable[[int, Any], None], pulse: Callable[[], None]) -> None:
        spans = np.full((len(self._columns), self._parquet.metadata.num_rows, 2), -1, "<i8")
        starts: dict[bytes, int] = {}  # a repeated image takes its room once, as it does in Parquet
        end = self._start
        for column, column_spans in zip(self._columns, spans):
            batches = self._parquet.iter_batches(_ROWS_AT_ONCE, columns=[column], use_threads=False)
            for row, cell in enumerate(cell for batch in batches for cell in batch.column(0)):
                pulse()
                cell = cell["bytes"] if cell.is_valid and pa.types.is_struct(cell.type) else cell
                if cell.is_valid:
                    data = cell.as_buffer()
                    if (digest := xxhash.xxh3_128_digest(data)) not in starts:
                        write(end, data)
                        starts[digest], end = end, end + data.size
                    column_spans[row] = starts[digest], data.size
        write(0, SIZE.pack(end) + self._header + spans.tobytes())


def read_cell(file: IO[bytes], column: str, row: int) -> bytes | None:
    file.seek(SIZE.size)
    header = json.loads(file.readline())
    file.seek(_SPAN.size * (header["columns"].index(column) * header["rows"] + row), 1)
    start, size = _SPAN.unpack(file.read(_SPAN.size))
    if start < 0:
        return None
    file.seek(start)
    return file.read(size)
