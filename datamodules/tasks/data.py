"""From a DataModule's settings to its table of samples."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

import pyarrow as pa

from datamodules.cache.files import cache_root
from datamodules.cache.indexes import indexed
from datamodules.discovery.layouts.classification import LAYOUTS
from datamodules.discovery.roles import ROLES
from datamodules.errors import DataError, SettingError, warn
from datamodules.exhaustion import checking_machine
from datamodules.fields.base import Field
from datamodules.fields.image import Image
from datamodules.fields.labels import Label, SoftLabel
from datamodules.samplers.nesting import weight_columns
from datamodules.samples.export import as_table
from datamodules.samples.manifest import Manifest
from datamodules.samples.masks import MASK, with_mask_values
from datamodules.settings import check_choice, outline
from datamodules.sources.catalog import Catalog
from datamodules.sources.grouping import as_column
from datamodules.sources.request import Request
from datamodules.sources.samples import Paths, Samples, Splits, no_labels, pack_keys
from datamodules.sources.splitting import Division, Pool, divided, held_out
from datamodules.sources.stores import LocalFiles
from datamodules.tasks.checkpoint_split import CheckpointSplit
from datamodules.tasks.finding import find
from datamodules.tasks.options import LOADING_SETTINGS, Options, check_keys


@dataclass(frozen=True)
class Absent:
    """Stands for data that a checkpoint could not say enough about. Serving needs none."""

    settings: list[str]


class Data(Options):
    """The data is read when it is first needed, and again after a change to any setting that says what it is."""

    open_classes: ClassVar[bool] = False
    """Whether evaluation may have classes that training lacks."""
    _read: tuple[object, object, Catalog] | None = None
    _adopted: list[str] | None = None
    _blank: Catalog | None = None
    _manifest: Manifest | None = None
    checkpoint_split: CheckpointSplit | None = None
    pool: Pool | None = None
    """The training data as it was last read, before it was divided."""

    def make_fields(self) -> dict[str, Field]:
        """What a sample has, by name. Override it for a task of your own.

        "inputs" is the image and comes first, and "targets" is what the loss takes. Fields under other names are in
        `batch.extras`.
        """
        return {"inputs": Image(), "targets": SoftLabel()} | ({"labels": Label()} if self.mixup else {})

    def make_request(self) -> Request:
        # What the task asks of its sources. A task with layouts of its own adds them.
        made = self.make_fields()
        if not isinstance(next(iter(made.values()), None), Image) or not {"inputs", "targets"} <= made.keys():
            raise SettingError(
                f"make_fields gave {list(made)}. Give the image as 'inputs', first, and a 'targets' field."
            )
        found = made.values()
        named = [field.column for field in found if field.column and not field.is_file]
        request = Request(
            target=self.target if any(isinstance(field, Label) for field in found) else "none",
            layouts=LAYOUTS,
            label_separator=self.label_separator,
            extras=tuple(self.extras),
            cells=(*named, *as_column(self.group_by), *weight_columns(self.sampler)),
            linked=tuple(field.column for field in found if field.column and field.is_file),
        )
        return functools.reduce(lambda asked, field: field.ask(asked), found, request)

    def needs_labels(self) -> bool:
        # Whether training without labels, or with one class, is probably a mistake.
        return self.make_request().target != "none"

    def check_settings(self) -> None:
        """Raises SettingError for a setting that cannot work. A task with settings of its own extends it."""
        super().check_settings()
        request = self.make_request()
        check_choice("layout", self.layout, (None, "folders", *request.layouts, *request.list_layouts))
        check_keys("columns", self.columns, (*ROLES, *request.kept, *request.linked))

    @property  # type: ignore[override]
    def classes(self) -> list[str]:
        """The class names. A label is a position in this list."""
        return list(self.read_catalog().classes)

    @classes.setter
    def classes(self, value: Any) -> None:
        self.given_classes = value

    @property
    def num_classes(self) -> int:
        """The number of classes."""
        catalog = self.read_catalog()
        if not catalog.classes and "train" in catalog and catalog.is_stream("train"):
            raise DataError("A stream does not list its classes. Pass them as `classes`.")
        return len(catalog.classes)

    @property
    def class_counts(self) -> list[int]:
        """The training samples of each class, before any sampler. Without a training split, the first split's."""
        catalog = self.read_catalog()
        split = "train" if "train" in catalog else catalog.splits()[0]
        return self.labelled_table(split).label_counts()[: self.num_classes].tolist()

    def paths(self, split: str) -> Sequence[str]:
        """The split's files. `batch.indices` are positions in it. Named sets follow one another."""
        return Paths(self.read_catalog().table(split))

    def samples(self, split: str) -> pa.Table:
        """The split's rows, in the order of `paths`, as an Arrow table that `data` takes back."""
        return as_table(self.read_catalog().table(split))

    @property
    def manifest(self) -> Manifest:
        """What the data was understood to be. Print it, or `save` it, edit it and pass the file as `data`."""
        self.read_catalog()
        assert self._manifest is not None
        return self._manifest

    def labelled_table(self, split: str) -> Samples:
        return self.make_fields()["targets"].labelled(self.read_catalog().table(split))

    def without_data(self, split: str, classes: list[str]) -> Self:
        # A copy whose one split is empty, so that it plans without reading anything.
        other, table = copy.copy(self), Samples((LocalFiles(""),), pack_keys([]), no_labels(0))
        other._blank = Catalog({split: {split: table}}, classes or None)
        return other

    def read_catalog(self) -> Catalog:
        if self._blank is not None:
            return self._blank
        names = [each.name for each in fields(self) if each.name not in (*LOADING_SETTINGS, "classes")]
        values = [self.given_classes, *(getattr(self, name) for name in names)]
        key = outline(values), self.make_request()
        if self._read is None or self._read[0] != key:
            self._adopted = self._adopted if self._read is None else None
            self._read = key, values, self._discover()  # the key holds the ids of the values, so they are kept too
        return self._read[2]

    @checking_machine
    def _discover(self) -> Catalog:
        self.check_settings()
        if isinstance(self.data, Absent):
            names = " and ".join(f"`{name}`" for name in dict.fromkeys(["data", *self.data.settings]))
            raise SettingError(
                f"A checkpoint holds no samples, code or credentials. Give {names} to `load_from_checkpoint`."
            )
        options = self.storage_options or {}
        self._manifest, splits, given, request = find(
            self.data,
            replace(self.make_request(), layout=self.layout, columns=self.columns or {}, storage_options=options),
            root=self.root,
            classes=self.given_classes,
            exclude=self.exclude,
            cache=cache_root(self.cache_dir),
        )
        for field in self.make_fields().values():
            splits = field.arrange(splits, request, given)
        if MASK in request.linked:
            self._manifest = with_mask_values(
                self._manifest, splits, given=getattr(self, "mask_values", None) is not None
            )
        catalog = Catalog(self.arrange_splits(splits), given, open_splits=self.open_classes, target=request.target)
        if self._adopted is not None:
            catalog.use_classes(self._adopted, "the checkpoint")
        return catalog

    def adopt_classes(self, saved: list[str], *, resuming: bool) -> None:
        # A run that resumes with classes of its own is refused later, for its changed data.
        catalog = self.read_catalog()
        fits = not resuming or set(catalog.classes) <= set(saved)
        if fits and saved != catalog.classes and not catalog.given and not self.open_classes:
            self._adopted = saved
            catalog.use_classes(saved, "the checkpoint")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_read": None, "pool": None, "_manifest": None}

    def make_division(self) -> Division:
        labelled = self.make_fields()["targets"].labelled
        return Division(self.val_split, self.folds, self.fold, self.group_by, labelled=labelled)

    def arrange_splits(self, splits: Splits) -> Splits:
        self.pool, division = None, self.make_division()
        if "train" not in splits:
            return splits
        if any(table.stream is not None for table in splits["train"].values()):
            if division and "val" not in splits:
                raise SettingError(f"{division} cannot divide a stream. Pass data={{'train': ..., 'val': ...}}.")
        else:
            stored = functools.partial(indexed, cache_root(self.cache_dir), self.storage_options or {})
            self.pool = Pool(splits["train"], list(splits), stored)
        if "val" in splits and self.folds:
            raise SettingError(
                f"{division} makes a validation split, but the data has one. Give it as training or test data instead, "
                "as in data={'train': [first, second]}."
            )
        if "val" in splits and division:
            warn(f"{division} is not used, as the data has a validation split. Remove one of the two.")
        if "val" in splits or not division or self.pool is None:
            return splits
        kept = None if self.checkpoint_split is None else self.checkpoint_split.held_rows(self, self.pool)
        self.pool.held = held_out(self.pool, division) if kept is None else kept
        return divided(splits, self.pool.held, open_classes=self.open_classes)

    def use_split(self, split: CheckpointSplit) -> None:
        self.checkpoint_split, pool = split, self.pool
        if pool is not None and pool.held is not None:
            kept = split.held_rows(self, pool)
            if kept is None or (kept != pool.held).any():
                self._read = self.pool = None
