"""Parquet files as tables. Images inside them are read where they lie."""

import contextlib
import io
import json
from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
import xxhash

from datamodules.errors import DataError, MediaError
from datamodules.out_of_resources import check_machine
from datamodules.storage.stores import MAX_FILE_BYTES, FileSystem, Inside, Listing, Store
from datamodules.tables.cells import TEXT, as_text, text, whole
from datamodules.tables.table import Dialect, Table, numbered

CLASS_IDS = "class_ids"
"""In the schema of `dm.samples`, the data's own id for each class."""
REMEMBERED_BYTES = 2**28
"""What each process keeps of the row groups that it read last. Parquet gives no smaller part."""
_groups: OrderedDict[tuple[str, str, str, int], Any] = OrderedDict()


class Unpacking(FileSystem):
    """Files on which a Parquet file's images are at hand one by one."""

    @abstractmethod
    def read_cell(self, key: str, column: str, row: int) -> bytes | None: ...


class Embedded(Store):
    """A column of encoded images. A key is the row's position, then the file's name if the table has kept it."""

    def __init__(self, root: str, images: Any = None) -> None:
        self.root, self._images = root, images

    def read(self, key: str) -> bytes:
        cell = self._cell(int(key.partition("/")[0]))
        data = cell["bytes"] if isinstance(cell, dict) else cell
        if data is None:
            raise MediaError("its row holds no image")
        return data

    def _cell(self, row: int) -> Any:
        return self._images[row].as_py()

    def version(self, key: str) -> str:
        return xxhash.xxh3_64_hexdigest(self.read(key))

    def folders(self, only: Collection[str] | None = None) -> Listing:
        return iter(())


class ParquetImages(Inside, Embedded):
    def __init__(self, files: Store, name: str, indexed: str, column: str, metadata: Any) -> None:
        super().__init__(files, name, indexed)
        self._column, self._metadata = column, metadata
        groups = [metadata.row_group(at) for at in range(metadata.num_row_groups)]
        self._starts = np.cumsum([0, *(group.num_rows for group in groups)])
        if (size := max((group.total_byte_size for group in groups), default=0)) > MAX_FILE_BYTES:
            raise DataError(
                f"{self.root} has a row group of {size:,} bytes, past the limit of {MAX_FILE_BYTES:,}. "
                "Save it again with row_group_size=100."
            )

    def _cell(self, row: int) -> Any:
        if isinstance(self.files, Unpacking):
            return self.files.read_cell(self.name, self._column, row)
        group = int(self._starts.searchsorted(row, "right")) - 1
        identity = self.root, self.indexed, self._column, group
        images = _groups.pop(identity, None)
        if images is None:
            images = self._read_group(group)
            with contextlib.suppress(KeyError):  # another thread may have made room
                while sum(each.nbytes for each in list(_groups.values())) + images.nbytes > REMEMBERED_BYTES:
                    _groups.popitem(last=False)
        _groups[identity] = images
        return images[row - self._starts[group]].as_py()

    def _read_group(self, group: int) -> Any:
        def read(file: Any) -> Any:
            parquet = pyarrow.parquet.ParquetFile(file, metadata=self._metadata)
            self._metadata = parquet.metadata  # a stored index leaves it out
            return parquet.read_row_group(group, [self._column], use_threads=False).column(0)

        return _with_file(self.files, self.name, self.indexed, read)

    def version(self, key: str) -> str:
        return f"{self._column}/{self.indexed}"

    def locate(self, key: str) -> str:
        return f"{self.root}/{self._column}/{key}" if key else self.root


def _with_file(store: Store, key: str, version: str, action: Any) -> Any:
    """Neither the result nor a fault counts unless the file is still at `version` afterwards."""

    def run() -> Any:
        try:
            with store.open(key) if isinstance(store, FileSystem) else io.BytesIO(store.read(key)) as file:
                return action(file)
        except (pa.ArrowException, OSError, MemoryError) as error:
            check_machine(error)
            if getattr(error, "errno", None):  # the storage's, and not Arrow's
                raise
            raise MediaError(f"it is damaged or not Parquet ({error})") from None

    try:
        result = store.guarded(key, run) if isinstance(store, FileSystem) and not store.remote else run()
    except MediaError:
        store.check_unchanged(key, version)
        raise
    store.check_unchanged(key, version)
    return result


def holds_files(kind: Any) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def read_parquet(store: Store, key: str) -> Table:
    """Every column but the images' bytes."""

    def read(file: Any) -> Table:
        parquet = pyarrow.parquet.ParquetFile(file)
        schema, metadata = parquet.schema_arrow, parquet.metadata
        inside = [column for column in schema if holds_files(column.type)]
        plain = [column.name for column in schema if "binary" not in str(column.type)]
        named = [f"{c.name}.path" for c in inside if pa.types.is_struct(c.type) and c.type.get_field_index("path") >= 0]
        cells = parquet.read(plain + named, use_threads=False)
        columns, stores = {name: cells[name] for name in cells.column_names}, {}
        for column in inside:
            if f"{column.name}.path" in named and _all_null(metadata, f"{column.name}.bytes"):
                columns[column.name] = pc.struct_field(columns[column.name], "path")
                continue
            columns[column.name] = row_keys(columns.get(column.name), metadata.num_rows)
            stores[column.name] = ParquetImages(store, key, version, column.name, metadata)
        return replace(typed_table(store.locate(key), columns, schema, stores), dialect=Dialect("parquet"))

    try:
        version = store.version(key)
        return _with_file(store, key, version, read)
    except MediaError as error:
        raise DataError(f"Cannot read {store.locate(key)}: {error}. Copy or save it again.") from None


def read_small_parquet(store: Store, key: str) -> Table:
    """A table without images, in one request."""
    try:
        parquet = pyarrow.parquet.ParquetFile(pa.BufferReader(store.read(key)))
        cells = parquet.read(
            [column.name for column in parquet.schema_arrow if "binary" not in str(column.type)], False
        )
    except (MediaError, pa.ArrowException, OSError) as error:
        raise DataError(f"Cannot read {store.locate(key)}: {error}. Copy or save it again.") from None
    return typed_table(store.locate(key), dict(zip(cells.column_names, cells.columns)), cells.schema, {})


def _all_null(metadata: Any, leaf: str) -> bool:
    """Hugging Face leaves the bytes out where the images stay files of their own."""
    leaves = [metadata.schema.column(at).path for at in range(metadata.num_columns)]
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    counts = (group.column(leaves.index(leaf)).statistics for group in groups)
    return leaf in leaves and all(each is not None and each.has_null_count and not each.num_values for each in counts)


def row_keys(files: Any, count: int) -> Any:
    rows = pa.array(np.arange(count)).cast(TEXT)
    if files is None or not pa.types.is_struct(files.type) or files.type.get_field_index("path") < 0:
        return rows
    return pc.utf8_rtrim(pc.binary_join_element_wise(rows, as_text(pc.struct_field(files, "path")), text("/")), "/")


def typed_table(where: str, columns: dict[str, Any], schema: Any, stores: dict[str, Any]) -> Table:
    columns = {name: whole(column) for name, column in columns.items() if not name.startswith("__index_level_")}
    classes, ids = dict[str, list[str]](), {}
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
        for name, feature in json.loads(schema.metadata[b"huggingface"])["info"]["features"].items():
            classes |= dict(_listed_classes(name, feature)) if name in columns else {}
        ids = dict(json.loads(schema.metadata[CLASS_IDS.encode()]))
    return numbered(where, columns, classes=classes, class_ids=ids, stores=stores)


def _listed_classes(name: str, feature: Any) -> Iterator[tuple[str, list[str]]]:
    """Hugging Face keeps the class names of each label column, or of its inner fields, in the schema."""
    feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
    if isinstance(feature, dict) and isinstance(feature.get("names"), list):
        names = [str(each).strip() for each in feature["names"]]
        if names and len(set(names)) == len(names):
            yield name, names
    elif isinstance(feature, dict) and "_type" not in feature:
        for field, inner in feature.items():
            yield from _listed_classes(f"{name}.{field}", inner) if isinstance(inner, dict | list) else ()
