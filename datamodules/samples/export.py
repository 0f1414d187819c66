"""A split's samples as an Arrow table, which `data` takes back."""

import json
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError
from datamodules.samples.formats import BOX
from datamodules.samples.table import CAPTIONS, Paths, Samples
from datamodules.tables.cells import TEXT

_FACTS = {"start": "start", "end": "end", "camera": "camera", "group": "group_id", "fold": "fold"}
_FACTS |= {"query": "is_query", "gallery": "is_gallery", "image": "image_id"}


def as_table(samples: Samples) -> pa.Table:
    if samples.stream is not None:
        raise DataError("An iterable dataset has no rows to list. Iterate over its loader instead.")
    columns, metadata = {"path": _paths(samples)}, {}
    if samples.values is not None:
        flat = pa.array(samples.values.ravel(), from_pandas=True)
        columns["label"] = flat if samples.values.ndim == 1 else _lists(flat, np.ones(samples.values.shape, bool))
    elif samples.has_target.any():
        known, names = samples.labels >= 0, pa.array(samples.names, TEXT)
        single = samples.labels.ndim == 1
        codes = pa.array(samples.labels, mask=~known) if single else samples.labels[known]
        columns["label"] = names.take(codes) if single else _lists(names.take(codes), known)
        # Hugging Face's way to keep the classes and their order.
        feature = {"_type": "ClassLabel", "names": samples.names}
        metadata = {"huggingface": json.dumps({"info": {"features": {"label": feature}}})}
    columns |= {name: _paths(files) for name, files in samples.linked.items()}
    for name, heading in _FACTS.items():
        if name in samples.columns:
            absent = {"camera": -1, "group": 0, "image": 0}.get(name)
            mask = None if absent is None else samples.columns[name] == absent
            columns[heading] = pa.array(samples.columns[name], mask=mask, from_pandas=True)
    if "frame_count" in samples.columns:
        first, count = samples.column("first_frame"), samples.column("frame_count")
        columns |= {"start_frame": pa.array(first), "end_frame": pa.array(first + count, mask=count < 0)}
    if "box" in samples.columns:
        columns |= {name: pa.array(samples.columns["box"][:, at], from_pandas=True) for at, name in enumerate(BOX)}
    cells = dict(samples.cells)
    columns |= {"caption": cells.pop(CAPTIONS)} if CAPTIONS in cells else {}
    return pa.table(cells | columns, metadata=metadata).select(list(columns | cells))


def _paths(files: Samples) -> Any:
    try:
        paths = pa.array(Paths(files), TEXT, size=len(files))
    except UnicodeEncodeError as error:
        raise DataError(f"The path {error.object!r} is not UTF-8, which a table needs. Rename the file.") from None
    return pc.if_else(pc.equal(pc.binary_length(files.keys), 0), None, paths)


def _lists(flat: Any, present: np.ndarray) -> Any:
    return pa.LargeListArray.from_arrays(np.append(0, present.sum(1).cumsum()), flat)
