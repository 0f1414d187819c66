"""What a task asks of its sources."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from datamodules.errors import DataError, some
from datamodules.sources.names import IMAGE_SUFFIXES, VIDEO_SUFFIXES, is_about_the_data, stem, words
from datamodules.sources.samples import Samples
from datamodules.sources.stores import Store

_SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "eval"),
    "test": ("test", "testing"),
    "predict": ("predict",),
    "query": ("query", "queries"),
    "gallery": ("gallery",),
}
# These count only where other names around them are splits too.
_SHORT_NAMES = {"dev": "val", "pred": "predict", "trainval": "train", "probe": "query", "trn": "train", "tst": "test"}
TARGETS = ("class", "multilabel", "value", "none")

Found = dict[str | None, Samples]
"""Samples by split. The key None holds those that the data assigns to no split."""


@dataclass(frozen=True)
class Layout:
    """A benchmark's own way of listing its samples.

    Attributes:
        marker: A pattern that the name of one of its files matches.
        read: Takes the store, the matching keys and the request.
        confirm: For a marker that other data could have too, a look inside the file.
    """

    marker: str
    read: Callable[[Store, list[str], "Request"], Found]
    confirm: Callable[[Store, str], bool] | None = None


@dataclass(frozen=True)
class Request:
    video: bool = False
    splits: tuple[str, ...] = ("train", "val", "test", "predict")
    layouts: Mapping[str, Layout] = field(default_factory=dict)
    list_layouts: tuple[str, ...] = ()
    """Names that settle what a list's numbers mean."""
    layout: str | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    storage_options: Mapping[str, Any] = field(default_factory=dict)
    root: Store | None = None
    """Where listed files are, if not beside their list."""
    excluded: frozenset[str] = frozenset()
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
    windows: str = ""
    """The windows that videos are cut into, described. Every row that has times is then a segment of its own."""
    time_unit: str | None = None
    """Of a table's times, whatever their columns are called."""
    camera_pattern: str | None = None
    """The user's regular expression for each file's camera, and perhaps its person."""
    gifs: bool = True
    """Whether GIF files count as videos. They do not among extracted frames."""
    formats: tuple[str, ...] = IMAGE_SUFFIXES
    """The suffixes of image files. "" stands for names that have none, or that end in a number as DICOM's do."""

    @property
    def suffixes(self) -> tuple[str, ...]:
        return tuple(end for end in VIDEO_SUFFIXES if self.gifs or end != "gif") if self.video else self.formats

    @functools.cached_property
    def _endings(self) -> tuple[str, ...]:
        return tuple(f".{end}" for end in self.suffixes)

    @property
    def noun(self) -> str:
        return "videos" if self.video else "images"

    @property
    def sample_noun(self) -> str:
        return "windows" if self.windows else self.noun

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

    def split_in(self, name: str) -> str | None:
        """The split that a longer name speaks of first, as `val-0001.tar`, `PublicTest` and `trainset` do."""
        said = [word.removesuffix("set") for word in words(name)]
        # `eval_test` is for testing, and `list_eval_partition` holds every split.
        said = [word for word in said if word != "eval"] + ["eval"] * ("eval" in said and "partition" not in said)
        return next(filter(None, (self.split_named(_SHORT_NAMES.get(word, word)) for word in said)), None)

    def without_second_val(self, names: Sequence[str]) -> list[str]:
        """Beside a validation split, `eval` could be another one or the test split."""
        evals = {name for name in names if self.split_of_file(re.sub("(?i)eval", "", name)) is None}
        splits = {name: self.split_of_file(name) for name in names}
        taken = any(split == "val" and name not in evals for name, split in splits.items())
        return [name for name in names if not (taken and name in evals and splits[name] == "val")]

    def check_one_val(self, names: Sequence[str], where: str) -> None:
        if second := sorted(set(names) - set(self.without_second_val(names))):
            raise DataError(
                f"{where} has {some(second)} beside a validation split, so it could be a second one or the test "
                "split. Rename it, or pass `data` as a mapping from splits to sources."
            )

    def split_of_file(self, key: str) -> str | None:
        """The split in a file's own name, or else in that of the nearest folder above it."""
        return next(filter(None, map(self.split_in, [stem(key), *key.split("/")[-2::-1]])), None)
