"""Python objects as `data`: frames, paths with or without labels, arrays and datasets."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from PIL.Image import Image
from torch import Tensor

from datamodules.discovery.drafts import Draft, Found, Search
from datamodules.discovery.lists import draft_table
from datamodules.errors import DataError, SettingError
from datamodules.samples.datasets import INPUT_FIELDS, Arrays, check_lengths, read_dataset
from datamodules.samples.schema import Source
from datamodules.storage.addresses import is_web, split_query
from datamodules.storage.names import MEDIA_SUFFIXES, suffix
from datamodules.storage.stores import LocalFiles
from datamodules.tables.cells import from_objects
from datamodules.tables.documents import from_records
from datamodules.tables.frames import is_frame, read_frame
from datamodules.tables.table import Table, numbered


def draft_object(source: Any, request: Search) -> Found:
    if isinstance(source, bytes):
        raise SettingError(f"data={source[:40]!r} is bytes. Give a path as text, or a list of (image, label).")
    if isinstance(source, set | frozenset):
        source = sorted(source, key=str)
    if hasattr(source, "iloc") and source.ndim == 1:  # a pandas Series, whose index need not count from 0
        source = source.to_frame("label") if is_paths(source.index) and not is_paths(source) else source.tolist()
    if isinstance(source, list) and source and isinstance(source[0], dict) and _names_files(source[0], request):
        return _draft(from_records(enumerate(source, 1), "the list of records"), request)
    if isinstance(source, tuple) and len(source) > 2 and (is_paths(source[0]) or _is_batch(source)):
        raise DataError(
            f"`data` is a tuple of {len(source)} columns. Give (inputs, labels), or for more columns a DataFrame or a "
            "TensorDataset, and name them in `extras`."
        )
    if request.objects and hasattr(source, "with_format") and hasattr(source, "__len__"):  # Hugging Face's
        source = source.with_format("arrow")[:]
    if is_frame(source):
        return _draft(read_frame(source), request, split=request.split)
    if is_paths(source):
        paths = list(map(os.fspath, _as_python(source)))
        if request.root is None and not any(map(is_web, paths)):
            return {None: [Draft(_named("list of paths", paths, request) | {"format": "paths"})]}
        if request.root is None:
            request = replace(request, columns={"label": None} | dict(request.columns))
        return _draft(numbered("the list of paths", {"path": from_objects(source)}), request)
    if isinstance(source, np.ndarray | Tensor):
        source = Arrays(source)
    elif isinstance(source, tuple | list) and len(source) == 2 and hasattr(source[0], "__len__"):
        first, second = source
        arrays = isinstance(first, np.ndarray | Tensor) or (
            isinstance(first, list) and all(isinstance(x, Image | np.ndarray | Tensor) for x in first)
        )
        named = is_paths(first) or (isinstance(source, tuple) and not isinstance(first, tuple) and _holds_text(first))
        if named and not (arrays and isinstance(source, tuple) and request.root is None and not is_frame(second)):
            return _draft_pair(first, second, request)
        if arrays and isinstance(source, tuple):
            source = Arrays(first, second)
    return {None: [_dataset(source, request)]}


def _names_files(record: dict[str, Any], request: Search) -> bool:
    """A record whose input has a name that datasets use is an item of a dataset."""
    return (
        "path" not in request.columns
        and not record.keys() & INPUT_FIELDS
        and any(is_paths([v]) for v in record.values())
    )


def _is_batch(parts: tuple[Any, ...]) -> bool:
    return isinstance(parts[0], np.ndarray | Tensor) and parts[0].ndim > getattr(parts[1], "ndim", 1)


def _as_python(values: Any) -> Any:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values.to_pylist()
    return values.tolist() if hasattr(values, "tolist") else values


def _holds_text(values: Any) -> bool:
    listed = isinstance(values, Sequence | np.ndarray | pa.Array | pa.ChunkedArray) or hasattr(values, "to_numpy")
    if not listed or isinstance(values, str) or is_frame(values) or getattr(values, "ndim", 1) != 1:
        return False
    return isinstance(next(iter(_as_python(values[:1])), None), str | os.PathLike)


def is_paths(values: Any) -> bool:
    """Whether it is a list, array or series of the names of images or videos."""
    return _holds_text(values) and all(
        isinstance(path, str | os.PathLike)
        and suffix(name := split_query(os.fspath(path))[0]) in MEDIA_SUFFIXES
        and "*" not in name
        for path in _as_python(values)
    )


def _draft_pair(paths: Any, labels: Any, request: Search) -> Found:
    check_lengths(paths, labels, "paths")
    if request.linked and labels is not None and is_paths(labels):
        files = {"path": from_objects(paths), request.linked[0]: from_objects(labels)}
        return _draft(numbered("the two lists of paths", files), request)
    columns = (
        read_frame(labels).columns if is_frame(labels) else {} if labels is None else {"label": from_objects(labels)}
    )
    named = {"path": "path", "label": [name for name in columns if name not in request.kept] or None}
    table = numbered("(paths, labels)", columns | {"path": from_objects(paths)})
    return _draft(table, replace(request, columns=named | dict(request.columns)))


def _named(kind: str, value: Any, request: Search) -> Source:
    """A source for something in memory. Its relative paths start at `root`, or else at the working directory."""
    name = f"{kind} {len(request.reader.objects) + 1}"
    request.reader.objects[name] = value
    return {"root": (request.root or request.reader.places.keep(LocalFiles("."))).root, "object": name}


def _draft(table: Table, request: Search, split: str | None = None) -> Found:
    return draft_table(_named(table.where.removeprefix("the "), table, request), request, split)


def _dataset(dataset: Any, request: Search) -> Draft:
    source = _named(type(dataset).__name__, dataset, request) | {"format": "dataset"}
    source |= {"columns": dict(request.columns)} if request.columns else {}
    request.reader.read(source, read_dataset(dataset, request))
    return Draft(source)
