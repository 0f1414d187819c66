"""The settings that all DataModules share."""

import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from typing import Any

from datamodules.augment.mixup import Mixup
from datamodules.augment.options import Augment
from datamodules.decoding.pixels import Pixels
from datamodules.errors import SettingError, suggest
from datamodules.samplers.base import Sampler
from datamodules.samples.holding_out.grouping import check_group_by
from datamodules.samples.request import TARGETS
from datamodules.settings import as_size, check_choice, check_count, check_number, check_type, settings, snapshot
from datamodules.workers.tuning import check_workers

DEFAULT_BATCH_SIZE = 32
SPLITS = ("train", "val", "test", "predict")
LOADING_SETTINGS = frozenset(
    """sharded_stream batch_size global_batch_size eval_batch_size pad_label image_size pixels augment mixup sampler
    transform collate normalize channels_last seed on_error timeout on_changed_data num_workers prefetch
    persistent_workers pin_memory start_method numa device decode cache cache_dir cache_gb cache_max_side
    cache_eval mosaic""".split()  # noqa: SIM905
)
"""Those that leave the table of samples as it is."""
PerSplit = Callable[..., Any] | Mapping[str, Callable[..., Any] | None] | None


@settings
class Options:
    """The settings of every DataModule. Constructing one reads nothing.

    Args:
        data: A folder, list file, archive, URL, DataFrame, dataset object, list of paths, `(paths, labels)` or
            `(inputs, labels)` pair or registered name, or a mapping from "train", "val", "test" and "predict" to
            any of those. A split may in turn be a mapping of named sets. Or a `Manifest`, or its YAML file.
        root: The folder, archive or URL that holds the files a list names; or one for each split.
        columns: A list's column for any of "path", "label", "caption", "split", "group", "fold", "mask", "start",
            "end", "duration", "query", "gallery", "camera", "x1", "y1", "x2" and "y2", or for one of the `extras`:
            its name, or its position from 0. "label" and "caption" may be lists of columns. None ignores a column.
        target: "class", "multilabel", "value" for numbers to regress, or "none". By default, told from the labels.
        label_separator: Splits a cell into several labels.
        extras: Further columns, or names for a dataset's further items. They arrive as `batch.extras[name]`.
        layout: The name of a benchmark's layout, where its files leave doubt. "folders" ignores such files.
        classes: Class names in order, a mapping from name to index, or a file that lists them.
        exclude: Files or folders to leave out, or a file with one a line, as `datamodules check` writes.
        filters: Keeps the rows that match, as in `[("similarity", ">", 0.28)]` or any form that `pandas.read_parquet`
            takes. To filter only some splits or named sets, give a mapping such as `{"train": [...]}`.
        storage_options: Passed to fsspec for URLs.
        sharded_stream: The iterable dataset already gives each rank its own items.
        val_split: The share of each class that is held out when `data` has no validation split.
        folds: Divides the training data into this many stratified folds, of which one is the validation split.
        fold: Which one, counted from 0.
        group_by: Keeps related samples on one side of `val_split` and `folds`: a column, a regular expression whose
            match in the path is their common key, or a function that gives that key for a path.
        batch_size: Per device. 32 unless `global_batch_size` is given.
        global_batch_size: Over all devices, so that batches stay the same on any number of them.
        eval_batch_size: Per device. The training batch size by default.
        pad_label: Pads every evaluation batch to full size with rows that have this label, for compiled models.
        image_size: An integer or (height, width). That of `augment.model` by default, else 224.
        pixels: Which channels to read and at what depth, for images that are not 8-bit RGB.
        augment: Cropping, augmentation and normalisation.
        mixup: Mixup and CutMix, in training.
        sampler: The order and size of training batches.
        transform: Your own callable in place of `augment`, or one for each split ("eval" means all but "train").
        collate: Makes what the loader yields, in place of a Batch, from a list of (input, target); or one for
            each split.
        normalize: False gives uint8 inputs, or floats from 0 to 1 where `pixels` keeps more depth.
        channels_last: Lay inputs out in PyTorch's channels-last memory format.
        seed: By default the one given to `seed_everything`, else 0.
        on_error: "skip" replaces or leaves out a bad file and warns. "raise" stops at it.
        timeout: Seconds after which a local file that is still loading counts as bad.
        on_changed_data: What resuming does when the data, sampler or seed is not the checkpoint's: "raise",
            or "restart" the saved epoch.
        num_workers: By default, the cores that this rank may use, up to 32, or none where tiny images in memory are
            only normalised. "auto" starts there, and tunes the workers and `prefetch` during the first steps.
        prefetch: Batches that each worker keeps ready.
        persistent_workers: Keep workers between epochs.
        pin_memory: By default, whenever batches go to a GPU.
        start_method: "fork", "spawn" or "forkserver". Python's default by default.
        numa: Bind workers to the NUMA node of their rank.
        device: Where to finish batches in a plain loop. A Trainer's GPU is used without it.
        decode: "cpu" is exact. "reduced" decodes large JPEGs at 1/2, 1/4 or 1/8 scale where the crop allows.
            "device" decodes and augments JPEGs on the training device.
        cache: "raw" keeps decoded pixels on disk. "compact" keeps JPEGs of which only the crop is decoded.
        cache_dir: Where caches and large indexes are kept. By default, the user's cache folder.
        cache_gb: The most this data's cache may hold. Half the free disk by default.
        cache_max_side: Shrinks cached images to this longer side. None for "raw" and 1024 for "compact" by default.
        cache_eval: Use a lossy cache in evaluation too. A lossless one always is.
    """

    data: Any = field(kw_only=False)
    root: str | os.PathLike | Mapping[str, str | os.PathLike] | None = None
    columns: Mapping[str, str | int | Sequence[str | int] | None] | None = None
    target: str | None = None
    label_separator: str | None = None
    extras: Sequence[str] = ()
    layout: str | None = None
    classes: Sequence[str] | Mapping[str, int] | str | os.PathLike | None = None
    exclude: Sequence[str | os.PathLike] | str | os.PathLike | None = None
    filters: Any = None
    storage_options: Mapping[str, Any] | None = None
    sharded_stream: bool = False
    val_split: float = 0.0
    folds: int | None = None
    fold: int = 0
    group_by: str | Callable[[str], object] | None = None
    batch_size: int | None = None
    global_batch_size: int | None = None
    eval_batch_size: int | None = None
    pad_label: int | None = None
    image_size: int | Sequence[int] | None = None
    pixels: Pixels | None = None
    augment: Augment | None = None
    mixup: Mixup | None = None
    sampler: Sampler | None = None
    transform: PerSplit = None
    collate: PerSplit = None
    normalize: bool = True
    channels_last: bool = False
    seed: int | None = None
    on_error: str = "skip"
    timeout: float | None = 120.0
    on_changed_data: str = "raise"
    num_workers: int | str | None = None
    prefetch: int = 2
    persistent_workers: bool = True
    pin_memory: bool | None = None
    start_method: str | None = None
    numa: bool = False
    device: str | None = None
    decode: str = "cpu"
    cache: str | None = None
    cache_dir: str | os.PathLike | None = None
    cache_gb: float | None = None
    cache_max_side: int | None = None
    cache_eval: bool = False

    def __post_init__(self) -> None:
        self.check_settings()

    def check_settings(self) -> None:
        if self.data is None or (isinstance(self.data, str) and not self.data):
            raise SettingError(f"data={self.data!r} names nothing. Give a folder, list, archive, URL or dataset.")
        if self.batch_size is not None and self.global_batch_size is not None:
            raise SettingError(
                f"batch_size={self.batch_size} and global_batch_size={self.global_batch_size}: give only one."
            )
        if self.batch_size is None and self.global_batch_size is None:
            self.batch_size = DEFAULT_BATCH_SIZE
        for name, kind in (("pixels", Pixels), ("augment", Augment), ("mixup", Mixup), ("sampler", Sampler)):
            check_type(name, getattr(self, name), kind)
        if self.image_size is None:
            self.image_size = (self.augment and snapshot(self.augment).model_size) or 224
        as_size("image_size", self.image_size)
        for name in ("batch_size", "global_batch_size", "eval_batch_size", "prefetch", "cache_max_side"):
            check_count(name, getattr(self, name), optional=True)
        check_workers("num_workers", 0 if self.num_workers is None else self.num_workers)
        check_count("seed", self.seed, 0, optional=True)
        check_count("pad_label", self.pad_label, -(2**31), optional=True)
        check_number("val_split", self.val_split, 0, 0.99)
        check_number("timeout", self.timeout or 0)
        check_number("cache_gb", self.cache_gb or 0)
        check_choice("on_error", self.on_error, ("skip", "raise"))
        check_choice("on_changed_data", self.on_changed_data, ("raise", "restart"))
        check_choice("start_method", self.start_method, (None, "fork", "spawn", "forkserver"))
        check_choice("decode", self.decode, ("cpu", "reduced", "device"))
        check_choice("cache", self.cache, (None, "raw", "compact"))
        if self.cache and self.decode != "cpu":
            raise SettingError(f"cache={self.cache!r} takes the place of decode={self.decode!r}. Choose one.")
        if self.pixels and not snapshot(self.pixels).plain and (self.cache == "compact" or self.decode == "device"):
            setting = "cache='compact'" if self.cache else "decode='device'"
            raise SettingError(f"{setting} works on 8-bit JPEG, which pixels={self.pixels!r} is not. Use cache='raw'.")
        self._check_labels()
        self._check_folds()
        check_keys("root", self.root, (*SPLITS, "eval", "query", "gallery"))
        for name in ("transform", "collate"):
            value = getattr(self, name)
            check_keys(name, value, (*SPLITS, "eval"))
            if not all(
                each is None or callable(each) for each in (value.values() if isinstance(value, Mapping) else [value])
            ):
                raise SettingError(f"{name}={value!r} must be a callable, or a mapping from splits to callables.")

    def _check_folds(self) -> None:
        check_count("folds", self.folds, 2, optional=True)
        check_count("fold", self.fold, 0)
        if self.fold >= (self.folds or 1):
            raise SettingError(f"fold={self.fold} is not one of folds={self.folds}. Set `folds`, and count from 0.")
        if self.folds and self.val_split:
            raise SettingError(
                f"folds={self.folds} and val_split={self.val_split} each make a validation split. Give one."
            )
        check_group_by(self.group_by)

    def _check_labels(self) -> None:
        check_choice("target", self.target, (None, *TARGETS))
        if isinstance(count := getattr(self, "given_classes", None), numbers.Number):
            raise SettingError(f"classes={count} must be their names. To number them, give classes=range({count}).")
        if self.label_separator is not None:
            if not isinstance(self.label_separator, str) or not self.label_separator:
                raise SettingError(f"label_separator={self.label_separator!r} must be a text, such as '|'.")
            if self.target not in (None, "multilabel"):
                raise SettingError(f"`label_separator` gives several labels, but target={self.target!r}. Drop one.")
        extras = [self.extras] if isinstance(self.extras, str) else self.extras or ()
        if not isinstance(extras, Sequence) or not all(isinstance(name, str) and name for name in extras):
            raise SettingError(f"extras={self.extras!r} must be a list of names, such as ['age'].")
        self.extras = tuple(dict.fromkeys(extras))
        if not isinstance(self.columns, Mapping | None):
            raise SettingError(f"columns={self.columns!r} must be a mapping, such as {{'label': 'species'}}.")
        for role, value in (self.columns or {}).items():
            several = role in ("label", "caption", "box") and isinstance(value, Sequence) and len(value)
            several = several and not isinstance(value, str)
            if value is not None and not all(isinstance(name, str | int) for name in (value if several else [value])):  # type: ignore[union-attr]
                raise SettingError(
                    f"columns[{role!r}]={value!r} must be a column's name or position. "
                    "Only a label, caption or box takes a list."
                )


def for_split(value: PerSplit, split: str) -> Callable[..., Any] | None:
    """A split with no entry takes that of "eval", or else that of another evaluation split."""
    if not isinstance(value, Mapping):
        return value
    names = [split] if split == "train" else [split, "eval", "test", "val"]
    return next((value[name] for name in names if name in value), None)


def check_keys(setting: str, value: Any, known: tuple[str, ...]) -> None:
    for key in value if isinstance(value, Mapping) else ():
        if key not in known:
            raise SettingError(f"`{setting}` has the key {key!r}.{suggest(str(key), known)} Use {', '.join(known)}.")
