"""Dataset objects and in-memory arrays."""

import contextlib
import copy
import math
import os
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from enum import Enum
from numbers import Number
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL.Image import Image
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset

from datamodules.errors import DataError, MediaError, SettingError, some
from datamodules.out_of_resources import check_machine
from datamodules.samples.captions import IMAGE_IDS, from_columns, usual_columns
from datamodules.samples.epochs import listeners
from datamodules.samples.fields import group_hashes
from datamodules.samples.request import Request
from datamodules.samples.schema import as_list
from datamodules.samples.table import CAPTIONS, UNLABELLED, Note, Samples, from_names, no_labels, unused
from datamodules.samples.targets import marked
from datamodules.seeds import kept_globals
from datamodules.storage.names import normal
from datamodules.storage.stores import Listing, Store
from datamodules.tables.cells import as_numbers, from_objects, is_list, is_text, whole

_VISION = "torchvision.datasets"
INPUT_FIELDS = ("image", "img", "video", "pixel_values", "input", "inputs", "x", "jpg", "jpeg", "png", "mp4")
_LABEL_FIELDS = ("label", "labels", "target", "targets", "cls", "class", "y", "fine_label")


class Items(Store):
    """A dataset as a store: the key is an item's index, and reading gives the item."""

    def __init__(self, dataset: Any, request: Request) -> None:
        self.root = type(dataset).__name__
        self.dataset, self.columns = dataset, dict(request.columns)
        target = ["caption"] if request.captions else ["label"] if request.target != "none" else []
        self.parts = ["path", *target, *request.linked, *request.kept]
        self._linked = bool(request.linked)
        self.is_plain = reads_like(dataset, Arrays, TensorDataset, list, tuple)
        """Whether reading an item surely draws nothing."""
        self.first_labels: list[Any] | None = None
        """For a dataset whose items may change with the epoch, the labels that the table was made from."""
        self._length: int | None = None
        self._labels: Any = None

    def indexed(self, labels: Any = None) -> None:
        """From now on, the dataset must keep its length and this column of labels."""
        self._length = len(self.dataset)
        # Hugging Face's labels cannot change, and those of a dataset with `set_epoch` may.
        if labels is not None and not hasattr(self.dataset, "column_names") and not listeners([self.dataset]):
            self._labels = labels.take(np.arange(len(labels)))  # a copy, as it may lie in the user's array

    def read(self, key: str) -> Any:
        self._check_length()
        item = self.dataset[int(key)]
        if self._labels is not None:
            label, before = self.split_item(item)[1], self._labels[int(key)].as_py()
            # Only this sample is at fault if the dataset stands in another for a file that it cannot read.
            if _differ(label := label.tolist() if hasattr(label, "tolist") else label, before):
                raise MediaError(
                    f"its label is now {label!r:.60}, but was {before!r:.60} when the dataset was indexed (keep each "
                    "item in its place, or make a new DataModule)"
                )
        return item

    def check_all(self) -> None:
        """For arrays, whose items are not read one by one."""
        self._check_length()
        if self._labels is not None:
            now = from_objects(_labels(self.dataset, self))
            if not now.equals(self._labels) and any(map(_differ, now.to_pylist(), self._labels.to_pylist())):
                raise self.changed("", "its labels differ")

    def _check_length(self) -> None:
        if self._length is not None and (length := len(self.dataset)) != self._length:
            raise self.changed("", f"it had {self._length:,} items, and has {length:,}")

    def part(self, item: Any, name: str) -> Any:
        """An item's value for one of the request's further columns, or None."""
        if isinstance(item, Mapping):
            return item.get(self.columns.get(name, name))
        return dict(zip(self.parts, item)).get(name) if isinstance(item, tuple | list) else None

    def split_item(self, item: Any) -> tuple[Any, Any]:
        """An item's input, and its label or None."""
        if isinstance(item, Mapping):
            source, label = self.field(item, "path"), self.field(item, "label")
            if isinstance(label, list) and source is not None:
                return item[source], [item[name] for name in label]
            if source is None:
                raise DataError(f"{self.root} has the fields {list(item)}. Name the input: columns={{'path': ...}}.")
            return item[source], None if label is None else item[label]
        if isinstance(item, tuple | list) and item:
            # torchvision's video datasets put the sound second, and some datasets a second view.
            skip = len(item) > 2 and not self._linked and _is_input(item[1])
            return item[0], item[-1 if skip else 1] if len(item) > 1 else None
        return item, None

    def field(self, fields: Collection[str], role: str) -> Any:
        if role not in self.columns:
            return next((name for name in (_LABEL_FIELDS if role == "label" else INPUT_FIELDS) if name in fields), None)
        name = self.columns[role]
        names = [] if name is None else [name] if isinstance(name, str | int) else list(name)
        if any(each not in fields for each in names):
            raise SettingError(f"columns[{role!r}]={name!r} is not a field of {self.root}. Use one of {list(fields)}.")
        return names if len(names) > 1 else next(iter(names), None)

    def locate(self, key: str) -> str:
        source = self.dataset.inputs[int(key)] if key and isinstance(self.dataset, Arrays) else None
        return os.path.abspath(source) if isinstance(source, str | os.PathLike) else super().locate(key)

    def version(self, key: str) -> str:
        raise NotImplementedError("A dataset object does not say when it changes.")

    def for_caching(self, made: dict[object, Any]) -> "Items":
        other = copy.copy(self)
        other.dataset = self._undecoded(self.dataset)
        return other

    def _undecoded(self, dataset: Any) -> Any:
        """The same items with files in place of decoded images, for the kinds of dataset that allow it."""
        if reads_like(dataset, Subset):
            return Subset(self._undecoded(dataset.dataset), dataset.indices)
        if from_torchvision(dataset, "ImageFolder") and dataset.loader is sys.modules[_VISION].folder.default_loader:
            (dataset := copy.copy(dataset)).loader = os.fspath
        elif isinstance(getattr(dataset, "features", None), Mapping) and hasattr(
            dataset, "cast_column"
        ):  # Hugging Face
            feature = dataset.features.get(name := self.field(dataset.features, "path"))
            changed = getattr(feature, "mode", None) or getattr(dataset, "format", {}).get("type")
            if type(feature).__name__ == "Image" and not changed:
                return dataset.cast_column(name, type(feature)(decode=False))
        return dataset

    def folders(self, only: Collection[str] | None = None) -> Listing:
        return iter(())


def _differ(label: Any, before: Any) -> bool:
    """A column may hold a label as another type, and then nothing is known."""
    if type(label) is not type(before):
        return False
    if isinstance(label, list):
        if all(isinstance(name, str) for name in label + before):  # each process may order a set differently
            return set(label) != set(before)
        return len(label) != len(before) or (label != before and any(map(_differ, label, before)))
    if isinstance(label, float):  # a dataset may list doubles and give halves
        return not (math.isnan(before) or math.isclose(label, before, rel_tol=0.01, abs_tol=1e-6))
    return label != before


class Arrays:
    def __init__(self, inputs: Any, targets: Any = None) -> None:
        check_lengths(inputs, targets, "inputs")
        self.inputs = inputs
        self.targets = (
            [None] * len(inputs) if targets is None else targets.to_numpy() if hasattr(targets, "iloc") else targets
        )

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return self.inputs[index], self.targets[index]


def reads_like(dataset: Any, *kinds: Any) -> bool:
    """Whether it gives its items exactly as one of these classes does."""
    return any(isinstance(dataset, kind) and type(dataset).__getitem__ is kind.__getitem__ for kind in kinds)


def from_torchvision(dataset: Any, *names: str) -> bool:
    """Whether it reads like one of these, without a transform. Workers are spared importing torchvision to know."""
    kinds = [getattr(sys.modules[_VISION], name) for name in names if _VISION in sys.modules]
    return reads_like(dataset, *kinds) and dataset.transform is None


def check_lengths(inputs: Any, labels: Any, noun: str) -> None:
    listed = hasattr(labels, "__len__") and getattr(labels, "ndim", None) != 0
    if labels is not None and (not listed or len(labels) != len(inputs)):
        count = f"{len(labels):,}" if listed else "no list of"
        raise DataError(f"`data` has {len(inputs):,} {noun} but {count} labels. Give one label for each.")


def is_stream(dataset: Any) -> bool:
    indexable = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    return isinstance(dataset, IterableDataset) or (hasattr(dataset, "__iter__") and not indexable)


def read_dataset(dataset: Any, request: Request) -> Samples:
    store = Items(dataset, request)
    classes = _class_names(dataset, store)
    if is_stream(dataset):
        return replace(from_names(store, [], None), names=classes or [], naming="given", stream=dataset)
    if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
        raise SettingError(
            f"data={dataset!r} is not a path, a dataset, (inputs, labels) or a mapping of splits to those."
        )
    store.indexed()
    keys = pa.chunked_array([pa.array(np.arange(len(dataset))).cast(pa.string()).cast(pa.large_binary())])
    samples = Samples((store,), keys, no_labels(len(keys)), notes=_notes(dataset, store, request))
    samples = replace(samples, cells=_cells(dataset, store, request))
    if request.captions and hasattr(dataset, "column_names") and len(samples):
        samples = _with_captions(samples, store)
    if request.target == "none" or not len(samples):
        return replace(samples, names=classes or [], naming="given")
    return _with_labels(samples, store, classes, request)


def _with_captions(samples: Samples, store: Items) -> Samples:
    """A Hugging Face dataset gives its columns without decoding an image. It may have a row for each caption."""
    fields, rows = store.dataset.column_names, store.dataset.with_format("arrow")
    choices = [as_list(store.field(fields, "caption"))] if "caption" in store.columns else usual_columns(fields)
    if len(choices) > 1:
        raise SettingError(f"{store.root} has {choices}. Say which has the captions: columns={{'caption': ...}}.")
    for names in filter(None, choices):
        captions = from_columns([rows.select_columns(name)[:][name] for name in names], store.root)
        samples = replace(samples, cells=samples.cells | {CAPTIONS: captions})
    for name in [name for name in fields if normal(name) in IMAGE_IDS][:1]:
        if len((ids := whole(rows.select_columns(name)[:][name])).unique()) < len(samples):
            samples = samples.with_columns(**dict.fromkeys(("image", "group"), group_hashes(ids)))
    return samples


def _cells(dataset: Any, store: Items, request: Request) -> dict[str, Any]:
    """The columns that are needed before any batch is made. Extras travel with their items instead."""
    wanted = (*request.cells, *request.filters.columns)
    if not wanted or not len(dataset):
        return {}
    if hasattr(dataset, "column_names"):
        rows, fields = dataset.with_format("arrow"), {name: request.columns.get(name, name) for name in wanted}
        found = {name: rows.select_columns(f)[:][f] for name, f in fields.items() if f in dataset.column_names}
    else:
        with kept_globals():
            first = dataset[0]
            # Only `extras` names the parts of a tuple.
            names = [name for name in wanted if isinstance(first, Mapping) or name in request.extras]
            found = {name: [] for name in names if store.part(first, name) is not None}
            for item in map(dataset.__getitem__, range(len(dataset) if found else 0)):
                for name, column in found.items():
                    column.append(store.part(item, name))
    return {name: pa.chunked_array([from_objects(column)]) for name, column in found.items()}


def _notes(dataset: Any, store: Items, request: Request) -> tuple[Note, ...]:
    """Looks at one item, to see that it has the extras and to name what else it has."""
    notes = [Note("read", f"the dataset {store.root}")]
    item: Any = dict.fromkeys(dataset.column_names, "") if hasattr(dataset, "column_names") else None
    if item is None and len(dataset):
        with kept_globals(), contextlib.suppress(OSError):  # a bad file is reported when a batch needs it
            item = dataset[0]
    if item is None:
        return tuple(notes)
    if isinstance(item, Mapping):
        label = store.field(item, "label")
        used = [store.field(item, "path"), *(label if isinstance(label, list) else [label])]
        used += next(iter(usual_columns(map(str, item))), []) * request.captions
        used += [request.columns.get(name, name) for name in (*request.linked, *request.kept)]
        absent = [name for name in request.extras if request.columns.get(name, name) not in item]
        has, spare = f"the fields {list(item)}", [str(name) for name in item if name not in used]
    else:
        count = len(item) if isinstance(item, tuple | list) else 1
        absent = [name for name in store.parts[count:] if name in request.extras]
        has, spare = f"{count} parts", [f"part {at + 1}" for at in range(max(len(store.parts), 2), count)]
        spare = ["part 2"] if spare and store.split_item(item)[1] is not item[1] else spare
    if absent and request.split != "predict":
        raise SettingError(f"extras names {absent}, but the items of {store.root} have only {has}. Name those.")
    text = f"{some(spare, 20)} of the items of {store.root}; `extras` brings them into the batch."
    return (*notes, *[unused(text)] * bool(spare))


def _with_labels(samples: Samples, store: Items, classes: list[str] | None, request: Request) -> Samples:
    where, labels = store.root, _labels(store.dataset, store)
    if listeners([store.dataset]):
        store.first_labels = labels.to_pylist() if hasattr(labels, "to_pylist") else list(labels)
    fields = getattr(store.dataset, "column_names", None)
    names = request.columns.get("label") if fields is None else store.field(fields, "label")
    first = labels[0]
    plain = isinstance(first, str | Number | Sequence | set | Enum | pa.Scalar | None) or hasattr(first, "tolist")
    column = from_objects(labels) if plain and not _is_input(first) else None
    if column is not None and pa.types.is_binary(column.type):  # as WebDataset and HDF5 give them
        column = from_objects([label and label.decode(errors="replace") for label in column.to_pylist()])
    kind = column.type.value_type if column is not None and is_list(column.type) else getattr(column, "type", None)
    if column is None or pa.types.is_nested(kind):
        raise DataError(
            f"{where} has labels such as {str(first)[:100]}. Give a class, a list of classes or numbers as each "
            "item's second part, or set target='none'."
        )
    if pa.types.is_null(column.type):
        return samples
    store.indexed(column)
    if is_list(column.type) and not column.null_count and len(widths := pc.list_value_length(column).unique()) == 1:
        flat, width = column.flatten(), widths[0].as_py()
        indices = classes and fields is not None  # a Hugging Face list of ClassLabel
        if width == 1 and not indices:
            column = flat
        elif width > 1 and not indices and not is_text(flat.type):
            matrix = np.array(flat.cast(pa.float64(), safe=False)).reshape(-1, width)
            names = names if isinstance(names, list) else [str(index) for index in range(width)]
            if np.isin(matrix, (0, 1)).all() and request.target != "value":  # one column for each class
                labels = marked(matrix == 1)
                if request.target == "class" and labels.shape[1] > 1:
                    raise DataError(f"{where} marks several classes in a row, but target='class'. Leave it unset.")
                labels = labels[:, 0] if request.target == "class" else labels
                return replace(samples, labels=labels, names=classes or names, naming="given")
            if request.target == "value" or (request.target is None and pa.types.is_floating(flat.type)):
                return replace(samples, values=matrix.astype(np.float32), value_names=tuple(names))
            if request.target is None:
                raise DataError(
                    f"{where} has labels such as {column[0].as_py()}, which could be class indices (set "
                    "target='multilabel') or numbers to regress (set target='value')."
                )
    if request.target != "value" and not is_text(kind) and not is_list(column.type):
        numbers = np.array(column.cast(pa.float64(), safe=False))
        if (numbers == np.round(numbers)).all():
            column = column.cast(pa.int64(), safe=False)
            if len(hidden := np.unique(numbers[numbers < 0])) == 1:  # hidden test labels are -1, or -100
                column = pc.if_else(numbers == hidden[0], UNLABELLED, column)
    highest = pc.max(column.flatten() if is_list(column.type) else column).as_py()
    if classes and request.target != "value" and isinstance(highest, int | None) and (highest or 0) < len(classes):
        if not is_list(column.type):
            labels = np.maximum(column.fill_null(UNLABELLED).to_numpy(), UNLABELLED).astype(np.int32)
            return replace(samples, labels=labels, names=classes, naming="given")
        samples = replace(samples, names=list(map(str.strip, classes)), naming="given")
    return samples.with_written({names if isinstance(names, str) else "label": column}, where)


def _is_input(value: Any) -> bool:
    return isinstance(value, Image) or getattr(value, "ndim", 0) >= 2


def _labels(dataset: Any, store: Items) -> Any:
    """Every label, without decoding the inputs where the dataset's kind allows."""
    if isinstance(dataset, Subset):
        return from_objects(_labels(dataset.dataset, store)).take(np.asarray(dataset.indices, np.int64))
    if isinstance(dataset, ConcatDataset):
        return [label for part in dataset.datasets for label in from_objects(_labels(part, store)).to_pylist()]
    if isinstance(dataset, TensorDataset) and len(dataset.tensors) > 1:
        return dataset.tensors[-1 if len(dataset.tensors) > 2 and _is_input(dataset.tensors[1][0]) else 1]
    if hasattr(dataset, "column_names"):  # Hugging Face
        name, rows = store.field(dataset.column_names, "label"), dataset.with_format("arrow")
        if isinstance(name, list):
            return np.stack([as_numbers(whole(rows.select_columns(each)[:][each])) for each in name], axis=1)
        return pa.nulls(len(dataset)) if name is None else rows.select_columns(name)[:][name]
    with kept_globals():
        stated = _stated_labels(dataset)
        if stated is not None and len(stated) == len(dataset):
            # A subclass may map its labels in __getitem__, so a few items must agree with the list.
            probes = range(0, len(dataset), max(len(dataset) // 4, 1))
            if isinstance(dataset, Arrays) or all(_agrees(dataset, store, row, stated[row]) for row in probes):
                return stated
        labels = []
        for row in range(len(dataset)):
            label = store.split_item(dataset[row])[1]
            if _is_input(label):
                return [label]
            labels.append(label.tolist() if hasattr(label, "tolist") else label)
        return labels


def _agrees(dataset: Any, store: Items, row: int, stated: Any) -> bool:
    try:
        return np.array_equal(store.split_item(dataset[row])[1], stated)
    except OSError as error:  # a bad file is reported when a batch needs it
        check_machine(error)
        return True


def _stated_labels(dataset: Any) -> Sequence[Any] | None:
    if getattr(dataset, "target_transform", None) is not None:
        return None
    for name in ("targets", "labels", "_labels"):
        if hasattr(getattr(dataset, name, None), "__len__"):
            return getattr(dataset, name)
    pairs = getattr(getattr(dataset, "reader", dataset), "samples", None)  # timm
    return (
        [pair[:2][-1] for pair in pairs] if isinstance(pairs, list) and pairs and isinstance(pairs[0], tuple) else None
    )


def _class_names(dataset: Any, store: Items) -> list[str] | None:
    if isinstance(dataset, Subset):
        return _class_names(dataset.dataset, store)
    if getattr(dataset, "target_transform", None) is not None:
        return None
    if isinstance(features := getattr(dataset, "features", None), Mapping):
        name = store.field(features, "label")
        feature = None if isinstance(name, list) else features.get(name)
        names = getattr(getattr(feature, "feature", feature), "names", None)
    elif positions := getattr(getattr(dataset, "reader", None), "class_to_idx", None):
        names = sorted(positions, key=positions.get)
    else:
        names = getattr(dataset, "classes", None)
    if names is None or len(set(map(str, names))) < len(names):
        return None
    return [str(name) for name in names]
