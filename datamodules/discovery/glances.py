"""Under ShardSampler, the first and last of many shards stand for all. Their sources carry the `Group` as "shards"."""

import contextlib
import functools
import re
import tarfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from datamodules.discovery.drafts import Draft, Search
from datamodules.errors import DataError, MediaError, some
from datamodules.samples.manifest import Manifest
from datamodules.samples.places import File, check_indexable, is_shard
from datamodules.samples.rules import chosen
from datamodules.samples.schema import SHARDS, Source, as_list
from datamodules.samples.shard_reader import DOWNLOADED
from datamodules.storage import parallel
from datamodules.storage.addresses import parent_and_name, split_query
from datamodules.storage.archives import Archive
from datamodules.storage.names import suffix
from datamodules.storage.opening import open_files
from datamodules.storage.shards import find_shards
from datamodules.storage.stores import FileSystem
from datamodules.tables.parquet import read_parquet
from datamodules.tables.table import Table

_INDEX_ALL = "Or use a sampler other than ShardSampler, which looks at every shard."


@dataclass(eq=False, repr=False)
class Group:
    """Shards that are read alike. `seen` are the node's copies of those that are looked at."""

    files: list[File]
    seen: list[File]


class Listed(NamedTuple):
    """A source of shards, with the `columns` that a filter could go by."""

    split: str
    name: str
    source: Source
    files: list[File]
    columns: list[str]


def as_shards(places: Sequence[Any], request: Search) -> list[File]:
    """Nothing unless each of the places is one shard."""
    paths = [split_query(str(place))[0] for place in places]
    if not all(is_shard(path) and not re.search("[*{]", path) for path in paths):
        return []
    folder = functools.cache(lambda parent: open_files(parent, request.storage_options))
    return [(folder(parent), name) for parent, name in map(parent_and_name, map(str, places))]


def glance(files: list[File], request: Search, *, by_split: bool) -> list[tuple[File, Group | None]]:
    """The files to look at, each with the group that it stands for."""
    if not request.sharded or not all(is_shard(name) for _, name in files):
        return [(file, None) for file in files]

    def first_of(files: list[File]) -> tuple[File, File]:
        """The first that is not empty, with the node's copy."""
        for folder, name in files:
            if not is_empty(*(copy := (request.copy_of(*find_shards(folder, [name])), name))):
                break
        return (folder, name), copy

    groups, found = defaultdict(list), list[tuple[File, Group | None]]()
    for file in files:
        groups[by_split and request.split_of_file(file[1]), suffix(file[1])].append(file)
    for (_, ending), own in groups.items():
        kept = [file for file in own if not request.excludes(*file)]
        ends = [kept, kept[::-1]][: len(kept)]
        seen = list(dict(parallel.each(first_of, ends, "Fetching shards", waits=True)).values())
        if ending == "parquet" and seen and not read_parquet(*seen[0]).stores:  # lists of files, and not shards
            found += [(file, None) for file in own]
        else:
            found += zip(seen, [Group(own, seen)] * len(seen))
    return found


def is_empty(files: FileSystem, name: str) -> bool:
    """Whether it is what img2dataset writes if all of a shard's downloads fail."""
    with contextlib.suppress(MediaError, OSError):  # reading it says what is wrong
        if suffix(name) == "parquet":
            return _has_downloads(table := read_parquet(files, name)) and not chosen(DOWNLOADED, table).any()
        return files.read_range(name, 0, tarfile.RECORDSIZE + 1) == bytes(tarfile.RECORDSIZE)
    return False


def _has_downloads(table: Table) -> bool:
    return bool(table.stores) and {"status", "error_message"} <= table.columns.keys()


def standing_for(draft: Draft, group: Group | None, request: Search) -> Draft:
    """Without img2dataset's failed downloads, and without a top folder's name, which may be one shard's alone."""
    if draft.source.get("dialect", {}).get("format") == "parquet" and _has_downloads(
        request.reader.table(draft.source)
    ):
        draft = draft.but(rows=draft.source.get("rows", DOWNLOADED))
    if group is None:
        return draft
    if isinstance(wanted := draft.source.get("files"), str):
        draft = draft.but(files="/".join(p if "*" in p or request.split_in(p) else "*" for p in wanted.split("/")))
    return draft.but(**{SHARDS: group})


def narrowed(manifest: Manifest, request: Search) -> Manifest:
    """A manifest's sources of shards, as discovery would have left them."""

    def few(source: Source) -> Iterable[Source]:
        key, places = _place(source), request.reader.places
        if not request.sharded:
            check_indexable(as_shards(as_list(source.get(key)), request))
            return [source]
        names = [each for place in as_list(source.get(key)) for each in places.expand(place)]
        if not _is_of_shards(source) or not (files := as_shards(names, request)):
            return [source]
        looked = glance(files, request, by_split=False)
        if not all(group for _, group in looked):
            return [source]
        keep = places.keep_file if key == "table" else lambda *file: places.keep(Archive(*file)).root
        return [source | {key: keep(*file), SHARDS: group} for file, group in looked]

    splits = {split: [own for each in sources for own in few(each)] for split, sources in _splits(manifest)}
    return Manifest.of(manifest.rules | {"splits": splits}, manifest.objects)


def widened(manifest: Manifest, request: Search, *, stated: bool) -> tuple[Manifest, list[Listed]]:
    """The manifest with every shard in it, and its sources of shards. It was `stated` by the user, or else inferred."""
    splits, listed = defaultdict[str, list[Source]](list), []
    for split, sources in _splits(manifest):
        for own in _by_group(sources):
            if (group := own[0].get(SHARDS)) is None:
                splits[split] += own
                continue
            alike = all(_rules(source) == _rules(own[0]) for source in own)
            if len(group.files) > len(group.seen):
                _check_alike(own, group, request, alike=alike, stated=stated)
            for source in own[:1] if alike else own:
                key, rules = _place(source), {name: rule for name, rule in source.items() if name != SHARDS}
                whole = (alike and len(own) == len(group.seen)) or len(group.files) > len(group.seen)
                files = [file for file in group.files if whole or file[0].locate(file[1]) == source[key]]
                places = [folder.locate(name) for folder, name in files]
                splits[split].append(rules | {key: places if len(places) > 1 else places[0]})
                columns = list(request.reader.to_filter(source)[0])
                listed.append(Listed(split, source.get("set", split), rules, files, columns))
    return Manifest.of(manifest.rules | {"splits": dict(splits)}, manifest.objects), listed


def settled(manifest: Manifest, request: Search) -> Manifest:
    """Only a source that finds all that it needs inside each shard keeps its group, where its whole set has groups."""
    everything = [source for _, sources in _splits(manifest) for source in sources]
    apart = not any("without" in source for source in everything)

    def fits(source: Source) -> bool:
        if not apart or SHARDS not in source or not _is_of_shards(source):
            return False
        return "table" not in source or str(source.get("path", "path")) in request.reader.table(source).stores

    def checked(source: Source, others: list[Source]) -> Source:
        if SHARDS not in source or all(fits(other) for other in others if other.get("set") == source.get("set")):
            return source
        if len(source[SHARDS].files) > len(source[SHARDS].seen):
            raise DataError(
                f"{source[_place(source)]} is read together with other files, or with a list, so it is no shard on its "
                "own. Give shards a set of their own, as in data={'train': {'a': shards, 'b': folder}}, with each "
                f"sample's label beside it. {_INDEX_ALL}"
            )
        return {name: rule for name, rule in source.items() if name != SHARDS}

    splits = {split: [checked(source, sources) for source in sources] for split, sources in _splits(manifest)}
    return Manifest.of(manifest.rules | {"splits": splits}, manifest.objects)


def _splits(manifest: Manifest) -> Iterable[tuple[str, list[Source]]]:
    return manifest.rules["splits"].items()


def _place(source: Source) -> str:
    return "table" if "table" in source else "root"


def _is_of_shards(source: Source) -> bool:
    is_own = source.keys().isdisjoint({"object", "glob", "described_by", "join", "only"})
    return is_own and ("table" not in source or source.get("dialect", {}).get("format") == "parquet")


def _rules(source: Source) -> Source:
    return {name: rule for name, rule in source.items() if name not in ("root", "table", SHARDS)}


def _by_group(sources: list[Source]) -> Iterable[list[Source]]:
    groups = defaultdict(list)
    for source in sources:
        groups[id(source.get(SHARDS, source)), source.get("set")].append(source)
    return groups.values()


def _check_alike(own: list[Source], group: Group, request: Search, *, alike: bool, stated: bool) -> None:
    places = " and ".join(folder.locate(name) for folder, name in group.seen)
    way = f"Write the rules in a manifest, or pass `data` as a mapping from splits to patterns. {_INDEX_ALL}"
    if not alike:
        first, last = own[0], own[-1]
        names = [name for name in _rules(first) | _rules(last) if first.get(name) != last.get(name)]
        rules = some([f"`{name}` is {first.get(name)} and {last.get(name)}" for name in names])
        raise DataError(f"{places} stand for {len(group.files):,} shards, but are laid out differently: {rules}. {way}")
    if not stated and own[0].get("rows", DOWNLOADED) != DOWNLOADED:
        raise DataError(f"{places} give each row a split, and the shards between them may have further ones. {way}")
