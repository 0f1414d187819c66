"""A split's samples as an Arrow table, which `data` takes back."""

import json
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError
from datamodules.samples.formats import BOX
from datamodules.samples.objects import DRAWN, OBJECTS, OWN_ID, SIZE, has_objects, shape_of
from datamodules.samples.table import CAPTIONS, Paths, Samples
from datamodules.tables.annotations.columns import as_lists
from datamodules.tables.cells import TEXT, whole
from datamodules.tables.parquet import CLASS_IDS

_FACTS = {"start": "start", "end": "end", "camera": "camera", "group": "group_id", "fold": "fold"}
_FACTS |= {"query": "is_query", "gallery": "is_gallery", "image": "image_id"}


def as_table(samples: Samples) -> pa.Table:
    if samples.stream is not None:
        raise DataError("An iterable dataset has no rows to list. Iterate over its loader instead.")
    columns, metadata, cells = {"path": _paths(samples)}, {}, dict(samples.cells)
    # Hugging Face's way to keep the classes and their order.
    features: dict[str, Any] = {"label": {"_type": "ClassLabel", "names": samples.names}}
    if cells.pop(OBJECTS, None) is not None:
        columns |= {"image_id": ids} if (ids := cells.pop(OWN_ID)).null_count < len(ids) else {}
        if has_objects(samples):
            height, width = samples.columns[SIZE].T
            columns |= {"width": pa.array(width), "height": pa.array(height), "objects": _objects(samples)}
            metadata = {"huggingface": {"info": {"features": {"objects": [features]}}}, CLASS_IDS: samples.class_ids}
    elif samples.values is not None:
        flat = pa.array(samples.values.ravel(), from_pandas=True)
        columns["label"] = flat if samples.values.ndim == 1 else _lists(flat, np.ones(samples.values.shape, bool))
    elif samples.has_target.any():
        known, names = samples.labels >= 0, pa.array(samples.names, TEXT)
        single = samples.labels.ndim == 1
        codes = pa.array(samples.labels, mask=~known) if single else samples.labels[known]
        columns["label"] = names.take(codes) if single else _lists(names.take(codes), known)
        metadata = {"huggingface": {"info": {"features": features}}}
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
    columns |= {"caption": cells.pop(CAPTIONS)} if CAPTIONS in cells else {}
    table = pa.table(cells | columns, metadata={key: json.dumps(value) for key, value in metadata.items()})
    return table.select(list(columns | cells))


def _objects(samples: Samples) -> Any:
    """Each image's list of records, in the upright file's pixels. Boxes are not clipped, as scores use them so."""
    cells = whole(samples.cells[OBJECTS])
    found, counts = cells.flatten(), pc.list_value_length(cells).fill_null(0).to_numpy()
    rows, corners = np.arange(len(samples)).repeat(counts), np.asarray(found.field("box").flatten()).reshape(-1, 4)
    labels = samples.labels[rows, found.field("place").to_numpy()]
    fields = dict(zip(("xmin", "ymin", "xmax", "ymax"), corners.T), label=pa.array(samples.names, TEXT).take(labels))
    ids = [own if type(own := samples.class_ids.get(name)) is int else None for name in samples.names]
    if not (numbers := pa.array(ids, pa.int64()).take(labels)).null_count:
        fields["category_id"] = numbers
    fields |= {"iscrowd": found.field("crowd"), "difficult": found.field("difficult"), "area": found.field("area")}
    if DRAWN in samples.columns:
        shapes = (shape_of(text.as_py(), samples, row) for text, row in zip(found.field("shape"), rows.tolist()))
        fields["segmentation"] = pa.array((msgspec.json.encode(each) if each else None for each in shapes), TEXT)
    return as_lists(counts, pa.StructArray.from_arrays(list(fields.values()), list(fields)))


def _paths(files: Samples) -> Any:
    try:
        paths = pa.array(Paths(files), TEXT, size=len(files))
    except UnicodeEncodeError as error:
        raise DataError(f"The path {error.object!r} is not UTF-8, which a table needs. Rename the file.") from None
    return pc.if_else(pc.equal(pc.binary_length(files.keys), 0), None, paths)


def _lists(flat: Any, present: np.ndarray) -> Any:
    return pa.LargeListArray.from_arrays(np.append(0, present.sum(1).cumsum()), flat)
