"""From a DataModule's settings to its table of samples."""

import contextlib
import copy
import functools
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any

from datamodules.cache.files import cache_root
from datamodules.cache.indexes import indexed
from datamodules.errors import (
    DataModulesError,
    NoLabelsError,
    SettingError,
    warn,
)
from datamodules.lightning.memory import DIGEST
from datamodules.lightning.plain_values import place_to_plain
from datamodules.out_of_resources import checking_machine
from datamodules.samples.catalog import Catalog
from datamodules.samples.class_map import as_class_list
from datamodules.samples.holding_out.division import Pool, by_shard, check_divisible, divided, held_out
from datamodules.samples.manifest import Manifest
from datamodules.samples.masks import MASK, with_mask_values
from datamodules.samples.table import Samples, Splits, no_labels, pack_keys
from datamodules.settings import outline
from datamodules.storage.stores import LocalFiles
from datamodules.tasks.checkpoint_split import CheckpointSplit
from datamodules.tasks.data_lookup import find
from datamodules.tasks.options import LOADING_SETTINGS
from datamodules.writing.guard import INPUTS

if TYPE_CHECKING:
    from datamodules.tasks.base import DataModule


@dataclass(frozen=True)
class Absent:
    """Stands for data that a checkpoint could not say enough about. Serving needs none."""

    settings: list[str]


class CatalogReader:
    """Reads the data when it is first needed, and again after a change to any setting that says what it is.

    Attributes:
        pool: The training data as it was last read, before it was divided.
        checkpoint_split: That of the model which the DataModule serves.
    """

    def __init__(self, dm: "DataModule") -> None:
        self.dm = dm
        self.pool: Pool | None = None
        self.checkpoint_split: CheckpointSplit | None = None
        self._read: tuple[object, object, Catalog] | None = None
        self._manifest: Manifest | None = None
        self._adopted: list[str] | None = None
        self._blank: Catalog | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_read": None, "pool": None, "_manifest": None}

    def read(self) -> Catalog:
        if self._blank is not None:
            return self._blank
        names = [each.name for each in fields(self.dm) if each.name not in (*LOADING_SETTINGS, "classes")]
        values = [self.dm.given_classes, *(getattr(self.dm, name) for name in names)]
        request = self.dm.make_request()
        key = outline(values), request, request.sharded and (self.dm.cache_dir, self.dm.cache_gb)
        if self._read is None or self._read[0] != key:
            self._adopted = self._adopted if self._read is None else None
            self._read = key, values, self._discover()  # the key holds the ids of the values, so they are kept too
        return self._read[2]

    @checking_machine
    def _discover(self) -> Catalog:
        self.dm.check_settings()
        if isinstance(self.dm.data, Absent):
            names = " and ".join(f"`{name}`" for name in dict.fromkeys(["data", *self.dm.data.settings]))
            raise SettingError(
                f"A checkpoint holds no samples, code or credentials. Give {names} to `load_from_checkpoint`."
            )
        options = self.dm.storage_options or {}
        self._manifest, splits, given, request = find(
            self.dm.data,
            replace(
                self.dm.make_request(), layout=self.dm.layout, columns=self.dm.columns or {}, storage_options=options
            ),
            root=self.dm.root,
            classes=self.without_reserved(self.dm.given_classes),
            exclude=self.dm.exclude,
            cache=cache_root(self.dm.cache_dir),
            cache_gb=self.dm.cache_gb,
        )
        if request.retrieval:  # its scores go by every query and the whole gallery
            splits |= {
                name: {n: t.whole() for n, t in sets.items()} for name, sets in splits.items() if name != "train"
            }
        for field in self.dm.make_fields().values():
            splits = field.arrange(splits, request, given)
        if MASK in request.linked:
            stated = getattr(self.dm, "mask_values", None) is not None
            self._manifest = with_mask_values(self._manifest, splits, given=stated)
        catalog = Catalog(
            self.dm.arrange_splits(splits), given, open_splits=self.dm.open_classes, target=request.target
        )
        if self._adopted is not None:
            catalog.use_classes(self._adopted, "the checkpoint")
        named = self.dm.data, self.dm.given_classes, self.dm.exclude, getattr(self.dm, "distractors", None)
        INPUTS[catalog] = [place_to_plain(each, "", []) for each in named] + self._manifest.places()
        return catalog

    def without_reserved(self, classes: Any) -> Any:
        """The data's own classes, so that `dm.classes` and a checkpoint's can be given back."""
        if not (reserved := list(self.dm.reserved_classes)) or isinstance(classes, str | os.PathLike | None):
            return classes
        names = as_class_list(classes) if isinstance(classes, Mapping) else list(map(str, classes))
        return names[len(reserved) :] if names[: len(reserved)] == reserved else names

    def adopt_classes(self, saved: list[str], *, resuming: bool) -> None:
        # A run that resumes with classes of its own is refused later, for its changed data.
        catalog, saved = self.read(), self.without_reserved(saved)
        fits = not resuming or set(catalog.classes) <= set(saved)
        if fits and saved != catalog.classes and not catalog.given and not self.dm.open_classes:
            self._adopted = saved
            catalog.use_classes(saved, "the checkpoint")

    def divide(self, splits: Splits) -> Splits:
        self.pool, division = None, self.dm.make_division()
        if "train" not in splits:
            return splits
        if any(table.stream is not None for table in splits["train"].values()):
            if division and "val" not in splits:
                raise SettingError(f"{division} cannot divide a stream. Pass data={{'train': ..., 'val': ...}}.")
        else:
            stored = functools.partial(indexed, cache_root(self.dm.cache_dir), self.dm.storage_options or {})
            self.pool = Pool({name: by_shard(t) for name, t in splits["train"].items()}, list(splits), stored)
        if "val" in splits and self.dm.folds:
            raise SettingError(
                f"{division} makes a validation split, but the data has one. Give it as training or test data instead, "
                "as in data={'train': [first, second]}."
            )
        if "val" in splits and division:
            warn(f"{division} is not used, as the data has a validation split. Remove one of the two.")
        if "val" in splits or not division or self.pool is None:
            return splits
        check_divisible(splits["train"], division)
        kept = None if self.checkpoint_split is None else self.checkpoint_split.held_rows(self.dm, self.pool)
        self.pool.held = held_out(self.pool, division) if kept is None else kept
        return divided(splits, self.pool.held, open_classes=self.dm.open_classes)

    def use_split(self, split: CheckpointSplit) -> None:
        self.checkpoint_split, pool = split, self.pool
        if pool is not None and pool.held is not None:
            kept = split.held_rows(self.dm, pool)
            if kept is None or (kept != pool.held).any():
                self._read = self.pool = None

    def manifest(self) -> Manifest:
        self.read()
        assert self._manifest is not None
        return self._manifest

    def labelled(self, split: str) -> Samples:
        return self.dm.make_fields()["targets"].labelled(self.read().table(split).whole())

    def regresses(self) -> bool:
        if (target := self.dm.make_request().target) is None and self.dm.given_classes is None:
            with contextlib.suppress(DataModulesError):  # serving needs no data, and any other use reports the fault
                target = self.read().target
        return target == "value"

    def without_data(self, split: str, classes: list[str]) -> "DataModule":
        """A copy whose one split is empty, so that it plans without reading anything."""
        other, table = copy.copy(self.dm), Samples((LocalFiles(""),), pack_keys([]), no_labels(0))
        other.catalog_reader._blank = Catalog({split: {split: table}}, self.without_reserved(classes) or None)
        other.target = "value" if self.regresses() else self.dm.target
        return other

    def was_trained_on(self, state: Mapping[str, Any]) -> bool:
        catalog = self.read()
        return "identity" in state and "train" in catalog and catalog.digest("train") == state["identity"][DIGEST]

    def is_unlabelled(self) -> bool:
        # Whether `data` is only files to predict, though it reads as training data: it lacks labels or masks, or its
        # folders are none of the classes. Any other fault shows when it is used.
        with warnings.catch_warnings(record=True, action="always") as caught:
            unlabelled = self._reads_as_unlabelled()
        for each in () if unlabelled else caught:  # they hold only for the reading that is kept
            warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
        return unlabelled

    def _reads_as_unlabelled(self) -> bool:
        try:
            catalog = self.read()
        except DataModulesError as error:
            return lacks_labels(error, self.dm.data)
        if catalog.splits() != ["train"] or not catalog.given or isinstance(self.dm.data, Mapping):
            return False
        with contextlib.suppress(DataModulesError):
            catalog.table("train")
            return False
        (unnamed := copy.copy(self.dm)).classes = None  # type: ignore[assignment]
        return set(unnamed.classes).isdisjoint(catalog.classes)


def lacks_labels(error: Exception, data: Any) -> bool:
    """Whether the data was refused for a lack of labels or masks, which a trained model can do without."""
    return isinstance(error, NoLabelsError) and not isinstance(data, Mapping)
