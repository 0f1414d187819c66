"""What a task asks of its sources."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from datamodules.samples.filtering import Filters
from datamodules.storage.names import IMAGE_SUFFIXES, VIDEO_SUFFIXES, is_about_the_data
from datamodules.storage.stores import Store

_SPLIT_NAMES = {
    "train": ("train", "training", "restval"),  # what Karpathy leaves of COCO's validation set
    "val": ("val", "valid", "validation", "eval"),
    "test": ("test", "testing"),
    "predict": ("predict",),
    "query": ("query", "queries"),
    "gallery": ("gallery",),
}
TARGETS = ("class", "multilabel", "value", "none")


@dataclass(frozen=True)
class Request:
    video: bool = False
    splits: tuple[str, ...] = ("train", "val", "test", "predict")
    layouts: Mapping[str, Any] = field(default_factory=dict)
    """The published layouts that discovery looks for."""
    list_layouts: tuple[str, ...] = ()
    """Names that settle what a list's numbers mean."""
    layout: str | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    storage_options: Mapping[str, Any] = field(default_factory=dict)
    root: Store | None = None
    """Where listed files are, if not beside their list."""
    excluded: frozenset[str] = frozenset()
    filters: Filters = field(default_factory=Filters)
    sharded: bool = False
    """Whether tar and Parquet files are read as shards, of which only a few are looked at."""
    split: str | None = None
    """The split that the user gave this source for."""
    target: str | None = None
    """One of TARGETS, or None to tell from the labels. With "none", folders are not classes."""
    label_separator: str | None = None
    classes: tuple[str, ...] = ()
    """The names that the user has given. A cell that is one of them is read as it stands."""
    extras: tuple[str, ...] = ()
    """Further columns that every labelled table must have."""
    cells: tuple[str, ...] = ()
    """Further columns to keep, where a table has them."""
    linked: tuple[str, ...] = ()
    """Columns that name a further file of each sample, such as its mask."""
    mask_folders: Mapping[str | None, str] = field(default_factory=dict)
    """Where the user says that the masks are: by split, or under None for all."""
    objects: bool = False
    """Whether each image's boxes are wanted."""
    shapes: str = ""
    """The outlines of "all" objects, or those that are "known", or none."""
    box_format: str | None = None
    measure: Callable[[Store, str], tuple[int, ...]] = field(default=lambda *_: (0,) * 5, repr=False, compare=False)
    """An image's size and turn, as `decoding.sizes.measure_image` gives them."""
    captions: bool = False
    """Whether each image has texts, which go to `Samples.cells[CAPTIONS]`."""
    windows: str = ""
    """The windows that videos are cut into, described. Every row that has times is then a segment of its own."""
    tiles: str = ""
    """The tiles that images are cut into, described."""
    time_unit: str | None = None
    """Of a table's times, whatever their columns are called."""
    camera_pattern: str | None = None
    """The user's regular expression for each file's camera, and perhaps its person."""
    formats: tuple[str, ...] = IMAGE_SUFFIXES
    """The suffixes of image files. "" stands for names that have none, or that end in a number as DICOM's do."""

    @property
    def suffixes(self) -> tuple[str, ...]:
        return VIDEO_SUFFIXES if self.video else self.formats

    @functools.cached_property
    def _endings(self) -> tuple[str, ...]:
        return tuple(f".{end}" for end in self.suffixes)

    @property
    def noun(self) -> str:
        return "videos" if self.video else "images"

    @property
    def sample_noun(self) -> str:
        return "windows" if self.windows else "tiles" if self.tiles else self.noun

    @property
    def retrieval(self) -> bool:
        return "query" in self.splits

    @property
    def kept(self) -> tuple[str, ...]:
        """The columns that go to `Samples.cells`."""
        return tuple(dict.fromkeys((*self.extras, *self.cells)))

    def excludes(self, store: Store, key: str) -> bool:
        for path in (store.locate(key), key) if self.excluded else ():
            while path and path not in self.excluded:
                path = path.rpartition("/")[0]
            if path:
                return True
        return False

    def is_media(self, name: str) -> bool:
        if name.lower().endswith(self._endings):
            return True
        bare = "" in self.suffixes and re.fullmatch(r"[^.]*|.*\.\d+", name.rpartition("/")[2])
        return bool(bare) and not is_about_the_data(name)

    def split_named(self, name: str) -> str | None:
        return next((split for split in self.splits if name.strip().lower() in _SPLIT_NAMES[split]), None)
