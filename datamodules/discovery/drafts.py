"""Sources as discovery drafts them, with what they leave unused and what they leave open."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from datamodules.errors import DataError, DataModulesError, some
from datamodules.samples.manifest import Choice, Manifest
from datamodules.samples.reader import Reader
from datamodules.samples.request import Request
from datamodules.samples.schema import Source, as_list
from datamodules.samples.table import Note, Samples
from datamodules.storage.names import stem, words
from datamodules.storage.shards import Shard
from datamodules.storage.stores import FileSystem, Store

# These count only where other names around them are splits too.
_SHORT_NAMES = {"dev": "val", "pred": "predict", "trainval": "train", "probe": "query", "trn": "train", "tst": "test"}


class Doubt(NamedTuple):
    """Something that the data leaves open. Any of `choices` settles it, as the source's value for `key`."""

    key: str
    choices: Sequence[Any]
    error: DataModulesError


def doubt(key: str, choices: Sequence[Any], text: str) -> Doubt:
    return Doubt(key, choices, DataError(text))


@dataclass(frozen=True)
class Draft:
    """
    Attributes:
        implied: Its labels are only the folders of an unlabelled list, which may yet prove to be no classes.
        masks: The files in its root that could be masks.
        published: The folder of a published layout, or the manifest that it is from. Its splits are as stated.
    """

    source: Source
    notes: tuple[Note, ...] = ()
    doubts: tuple[Doubt, ...] = ()
    implied: bool = False
    masks: Sequence[str] = ()
    published: str = ""

    def but(self, **rules: Any) -> "Draft":
        """With these rules, and without those that are None."""
        return replace(self, source={key: rule for key, rule in (self.source | rules).items() if rule is not None})

    def ignoring(self, patterns: Sequence[str]) -> "Draft":
        return self.but(ignore=[*as_list(self.source.get("ignore")), *patterns] or None)

    def remarking(self, *remarks: Note | Doubt) -> "Draft":
        notes = (*self.notes, *(each for each in remarks if isinstance(each, Note)))
        return replace(self, notes=notes, doubts=(*self.doubts, *(each for each in remarks if isinstance(each, Doubt))))


Found = dict[str | None, list[Draft]]
"""Sources by split. The key None holds those that the data assigns to no split."""


def each(found: Found, change: Callable[[Draft], Draft]) -> Found:
    return {split: list(map(change, drafts)) for split, drafts in found.items()}


def remarking(found: Found, remarks: Sequence[Note | Doubt]) -> Found:
    return each(found, lambda draft: draft.remarking(*remarks))


def merge(parts: Sequence[Found]) -> Found:
    splits = dict.fromkeys(split for part in parts for split in part)
    return {split: [draft for part in parts for draft in part.get(split, ())] for split in splits}


def check_settled(found: Found) -> None:
    """Refuse the first doubt, with the draft manifest in which every open choice is marked."""
    if not (doubts := [each for drafts in found.values() for draft in drafts for each in draft.doubts]):
        return

    def marked(draft: Draft) -> Source:
        ignored = as_list(draft.source.get("ignore"))
        return draft.source | {
            key: Choice([ignored + choice for choice in choices] if key == "ignore" else choices)
            for key, choices, _ in reversed(draft.doubts)
        }

    splits = {split or "train": list(map(marked, drafts)) for split, drafts in found.items()}
    error, text = doubts[0].error, Manifest.of({"splits": splits}).text()
    if len(text) < 5000 and not any("object" in source for sources in splits.values() for source in sources):
        way = "Or make the choice in this manifest, save it here as data.yaml, and pass that as `data`:"
        error.args = (f"{error}\n\n{way}\n\n{text}",)
    raise error


@dataclass(frozen=True)
class Search(Request):
    """A request, with the reader that tries out each draft."""

    reader: Reader = field(kw_only=True)
    copy_of: Callable[[Shard], FileSystem] = field(kw_only=True, default=lambda shard: shard.files)
    """Gives the node's copy of a shard."""

    def read(self, draft: Draft) -> Samples:
        return self.reader.read(draft.source)

    def listing(self, store: Store) -> dict[str, list[str]]:
        return self.reader.places.listing(store)

    def other_files(self, store: Store) -> dict[str, list[str]]:
        """What the task could not read as a sample. A folder of samples alone needs no look at its names."""
        media = self.reader.media(store)
        mixed = {at: names for at, names in self.listing(store).items() if len(names) > len(media.get(at, ()))}
        return {at: [name for name in names if not self.is_media(name)] for at, names in mixed.items()}

    def with_columns(self, **columns: Any) -> "Search":
        """A layout's column names, unless the user has chosen others."""
        return replace(self, columns=columns | dict(self.columns))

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
