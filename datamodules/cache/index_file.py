"""An index as one file, whose arrays are memory-mapped and so shared by every process. It holds only data.

The file is the arrays, each on a 64-byte boundary, then JSON that describes the objects, then a trailer.
"""

import json
import struct
from collections.abc import Mapping
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
import xxhash

from datamodules.cache.shard_files import ShardFiles
from datamodules.samples.table import Note, Samples
from datamodules.storage.archives import Archive
from datamodules.storage.network import NetworkFiles
from datamodules.storage.opening import open_files
from datamodules.storage.stores import LocalFiles
from datamodules.tables.cells import whole
from datamodules.tables.parquet import ParquetImages

VERSION = 1
_TRAILER = struct.Struct("<QI4sQ")
"""Where the JSON starts, the version, the magic, and the checksum of all before the trailer."""
_MAGIC = b"DMIX"
_OBJECTS = {kind.__name__: kind for kind in (Samples, Archive, ParquetImages)}
_SIGNED = r'[a-zA-Z0-9]{2}://([\w.~%:+=!$&*-]+@|[^\x00-\x1f"]*\?[!-~]{3})|\?[\w.~-]{3,}=[!-~]{8}'
"""A URL with a password or a query, or a query alone. It is sought in bytes, so no kind of cell hides it."""


def _holds_signature(data: Any) -> bool:
    content = pa.py_buffer(data)
    ends = pa.py_buffer(np.array([0, content.size], np.int64))
    cell = pa.Array.from_buffers(pa.large_binary(), 1, [None, ends, content])
    return pc.match_substring_regex(cell, _SIGNED)[0].as_py()


class _Writer:
    def __init__(self, file: IO[bytes], shard: object) -> None:
        self._file, self._shard, self.checksum = file, shard, xxhash.xxh3_64()
        self._numbers: dict[int, int] = {}
        self.objects: list[Any] = []

    def write(self, data: Any) -> tuple[int, int]:
        if self._shard is None and _holds_signature(data):
            raise ValueError("signed")
        for part in (bytes(-self._file.tell() % 64), data):
            start = self._file.tell()
            self._file.write(part)
            self.checksum.update(part)
        return start, self._file.tell()

    def plain(self, value: Any) -> Any:
        """Raises TypeError for what cannot be stored."""
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if kind in (list, tuple, Note):
            return [kind.__name__, *map(self.plain, value)]
        if kind is dict:
            return ["dict", *(self.plain(part) for item in value.items() for part in item)]
        if kind is ShardFiles:
            return ["shard"] if value is self._shard else self.plain(value.source)
        if kind is LocalFiles or (isinstance(value, NetworkFiles) and value.is_public and value.root):
            return ["files", value.root]
        if kind is np.ndarray and not value.dtype.hasobject:
            if value.dtype.kind == "U" and _holds_signature(value.tobytes().replace(b"\0\0\0", b"")):
                raise ValueError("signed")
            place = self.write(np.ascontiguousarray(value).reshape(-1).view(np.uint8))
            return ["numpy", *place, np.lib.format.dtype_to_descr(value.dtype), value.shape]
        if isinstance(value, pa.Array | pa.ChunkedArray | pa.Table):
            table, sink = value if kind is pa.Table else pa.table({"": value}), pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, table.schema) as stream:
                stream.write_table(table.combine_chunks())
            return [kind.__name__ if kind in (pa.Table, pa.ChunkedArray) else "Array", *self.write(sink.getvalue())]
        if kind is pyarrow.parquet.FileMetaData:
            return None
        if kind not in _OBJECTS.values():
            raise TypeError(kind)
        if id(value) not in self._numbers:
            self.objects.append([kind.__name__, {name: self.plain(part) for name, part in vars(value).items()}])
            self._numbers[id(value)] = len(self.objects) - 1
        return ["object", self._numbers[id(value)]]


def write(file: IO[bytes], value: Any, about: Any, shard: object = None) -> None:
    """Raises TypeError or ValueError for what cannot or must not be stored.

    The index of one `shard` lies beside its copy, and holds nothing that is not in the data itself, such as a
    caption's web address. It names no store, and is given the shard's again when it is read.
    """
    writer = _Writer(file, shard)
    top = writer.plain(value)
    start, _ = writer.write(json.dumps({"about": about, "objects": writer.objects, "value": top}).encode())
    file.write(_TRAILER.pack(start, VERSION, _MAGIC, writer.checksum.intdigest()))


class IndexFile:
    """Raises ValueError if the mapped file is damaged or of another version."""

    def __init__(self, data: pa.Buffer) -> None:
        self._data = data
        body, trailer = memoryview(self._data)[: -_TRAILER.size], memoryview(self._data)[-_TRAILER.size :]
        start, *marks = _TRAILER.unpack(bytes(trailer).rjust(_TRAILER.size))
        if marks != [VERSION, _MAGIC, xxhash.xxh3_64_intdigest(body)]:
            raise ValueError("damaged")
        self._described = json.loads(bytes(body[start:]))
        self.about = self._described["about"]

    def read(self, storage_options: Mapping[str, Any], shard: object = None) -> Any:
        objects: list[Any] = []
        stores: dict[str, Any] = {}

        def made(value: Any) -> Any:
            match value:
                case ["object", number]:
                    return objects[number]
                case ["list" | "tuple" | "Note" as kind, *parts]:
                    return {"list": list, "tuple": tuple, "Note": Note._make}[kind](map(made, parts))  # type: ignore[operator]
                case ["dict", *parts]:
                    return dict(zip(map(made, parts[::2]), map(made, parts[1::2])))
                case ["shard"]:
                    return shard
                case ["files", root]:
                    return stores.get(root) or stores.setdefault(root, open_files(root, storage_options))
                case ["numpy", start, stop, kind, shape]:
                    dtype = np.dtype(kind if isinstance(kind, str) else list(map(tuple, kind)))
                    return np.frombuffer(self._data[start:stop], dtype).reshape(shape)
                case [kind, start, stop]:
                    table = pa.ipc.open_stream(self._data[start:stop]).read_all()
                    return table if kind == "Table" else table[0] if kind == "ChunkedArray" else whole(table[0])
            return value

        for kind, state in self._described["objects"]:
            objects.append(object.__new__(_OBJECTS[kind]))
            vars(objects[-1]).update({name: made(part) for name, part in state.items()})
        return made(self._described["value"])
