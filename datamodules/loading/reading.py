"""Loads the samples of one piece of work, and decides what happens to a bad one."""

import contextlib
import functools
import itertools
import math
import os
import random
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from datamodules.batch import Unread
from datamodules.cache.checked import CheckedJpegs
from datamodules.cache.folder import Cache
from datamodules.cache.stamps import Origin
from datamodules.decoding.images import encoded
from datamodules.decoding.jpeg import Jpeg
from datamodules.decoding.media import Box, Decoded, Media
from datamodules.decoding.pixels import Pixels
from datamodules.decoding.scenes import Region, Scene
from datamodules.decoding.watchdog import progress, watchdog
from datamodules.errors import DataModulesError, MediaError, SettingError
from datamodules.fields.base import Field, Sample, Source
from datamodules.fields.image import Image
from datamodules.fields.seeding import is_users, seeded
from datamodules.loading.failures import MOST_FAILURES, check_most
from datamodules.loading.open_scenes import OpenScenes
from datamodules.out_of_resources import checking_machine
from datamodules.samplers.feeds import Work
from datamodules.samplers.plan import Shape
from datamodules.samples.datasets import Items
from datamodules.samples.table import UNLABELLED, Samples
from datamodules.samples.tiles import Tile, tile_of
from datamodules.seeds import derive, kept_globals, seed_globals
from datamodules.storage.names import IMAGE_SUFFIXES, VIDEO_SUFFIXES, suffix
from datamodules.storage.stores import LocalFiles, Store

CONCURRENT_READS = 16
PADDING = -1
_SUBSTITUTE_TRIES, _CLASS_TRIES = 20, 100
# Pictures are rendered together: this many, or as soon as they hold this much memory.
_GROUP, _GROUP_BYTES = 32, 2**24


@dataclass(frozen=True, eq=False)
class Reader:
    """
    Attributes:
        fields: By their names in a batch. The first is the image or clip, whose views the others follow.
        raises: Whether a bad file is an error. If not, it is replaced from `substitutes`, or left out without any.
    """

    table: Samples
    fields: Mapping[str, Field]
    cache: Cache | None
    checked: CheckedJpegs | None
    raises: bool
    timeout: float | None
    substitutes: np.ndarray | None

    def __post_init__(self) -> None:
        self._scenes: OpenScenes
        vars(self)["_scenes"] = OpenScenes(1 + len(self.table.linked))

    @functools.cached_property
    def image(self) -> Image:
        first = next(iter(self.fields.values()))
        assert isinstance(first, Image)
        return first

    @functools.cached_property
    def remote(self) -> bool:
        return any(store.remote for store in self.table.all_stores)

    @functools.cached_property
    def channels(self) -> int | None:
        """As the setting says, or else as the first readable file has them. None if there is no such file."""
        if (count := self.image.recipe.pixels.count) is not None or self.table.stream is not None:
            return count
        for row in range(min(len(self.table), _SUBSTITUTE_TRIES)):
            with contextlib.suppress(MediaError), kept_globals():
                self._open(sample := Sample(self.table, row, 0, Shape((1, 1))))
                return sample.media.bands
        return None

    @checking_machine
    def open(self, sample: Sample) -> None:
        self._open(sample)
        if isinstance(sample.media, Media) and sample.media.bands and self.channels not in (None, sample.media.bands):
            raise MediaError(
                f"it has {sample.media.bands} bands, where the first file has {self.channels}; "
                "`Pixels` takes channels=3, 1 or a list of those that all files have"
            )

    def _open(self, sample: Sample) -> None:
        progress()
        table, row, store = self.table, sample.row, self.table.store(sample.row)
        sample.views, sample.values = [], {}
        if table.stream is None:
            sample.label = self._label(row)
        self._read_files(sample)
        if self.image.recipe.pixels.reader is not None and not self.remote:  # remote files are opened in threads
            seed_globals(derive(sample.seed, "reader"))
        if isinstance(store, Items):
            self._open_item(sample, store)
        elif (tile := tile_of(table, row)) is not None:
            key = table.key(row)
            sample.media = self._cut(
                store, key, self.image.source(store, key, table, row), tile, self.image.recipe.pixels
            )
            if sample.media.size != tile.size:
                raise MediaError(
                    f"it has {sample.media.size[1]} x {sample.media.size[0]} pixels, but its header said "
                    f"{tile.size[1]} x {tile.size[0]} when it was cut into tiles"
                )
        else:
            key = table.key(row)
            sample.media = self._open_file(store, key, self.image.source(store, key, table, row))
        if self.checked is not None and isinstance(sample.media, Jpeg):
            self.checked.check(sample.media)

    def _read_files(self, sample: Sample) -> None:
        for name, files in self.table.linked.items():
            try:
                if key := files.key(sample.row):
                    sample.files[name] = self._read_linked(sample, name, files.store(sample.row), key)
            except MediaError as error:
                raise MediaError(f"its {name} {files.path(sample.row)}: {error}") from None

    def _label(self, row: int) -> Any:
        if self.table.values is not None:
            return self.table.values[row].tolist()
        label = self.table.labels[row].tolist()
        return [each for each in label if each != UNLABELLED] if isinstance(label, list) else label

    @functools.cached_property
    def _rows_by_label(self) -> dict[tuple[Store, str], int]:
        """A row for each label as its dataset writes it, which shows what the table made of that label."""
        stores = enumerate(map(self.table.store, range(len(self.table))))
        return {
            (store, _written(store.first_labels[int(self.table.key(row))])): row
            for row, store in stores
            if isinstance(store, Items) and store.first_labels is not None
        }

    def _read_linked(self, sample: Sample, name: str, store: Store, key: str) -> bytes | Region:
        if (tile := tile_of(self.table, sample.row)) is not None:
            for each in self.fields.values():
                if each.column == name.partition(" ")[0] and (
                    source := each.source(store, key, self.table, sample.row)
                ):
                    return self._cut(store, key, source, tile)
        if self.cache is None or not store.remote:
            return store.read(key)
        return self.cache.read(store, key)

    def _open_file(self, store: Store, key: str, source: Source) -> Media:
        opener, keys, part = source
        if self.cache is None:
            return opener()
        return self.cache.open(Origin(store.locate(key) + part, store, keys), opener)

    def _cut(self, store: Store, key: str, source: Source, tile: Tile, pixels: Pixels | None = None) -> Region:
        """Of a file that has another size than the tile expects, it is a corner, for the caller to refuse."""
        # Asking a server would cost a request for each tile, and reading a part notices a change anyway.
        name = store.locate(key), source[2], "" if store.remote else store.version(key)
        scene = self._scenes.get(name, lambda: Scene(self._open_file(store, key, source), pixels))
        if pixels is None and not any(tile.size):  # all the mask of an image that could not be measured
            return scene.cut(scene.media.whole)
        return scene.cut(Box(*tile.region) if scene.media.size == tile.size else Box(0, 0, 1, 1))

    def _open_item(self, sample: Sample, store: Items) -> None:
        if self.table.stream is None:
            if not store.is_plain:
                seed_globals(derive(sample.seed, "item"))
            try:
                sample.item = store.read(self.table.key(sample.row))
            except (ConnectionError, TimeoutError, DataModulesError):
                raise
            except OSError as error:  # how Pillow reports a bad file
                raise MediaError(str(error)) from None
        value, label = store.split_item(sample.item)
        if self.table.stream is not None:
            sample.label = label
        elif store.first_labels is not None:  # after `set_epoch`, the row may hold another item
            like = self._rows_by_label.get((store, _written(label)))
            sample.label = label if like is None else self._label(like)
        if isinstance(file := encoded(value), bytes):
            opener = functools.partial(self.image.from_bytes, file)
            # A dataset does not say when it changes, so its files are known by their content.
            sample.media = opener() if self.cache is None else self.cache.open(Origin(xxh3_128_hexdigest(file)), opener)
        elif file is not None and (
            suffix(file) in IMAGE_SUFFIXES + VIDEO_SUFFIXES or not self.image.recipe.pixels.plain
        ):
            files, key = LocalFiles(os.path.dirname(file)), os.path.basename(file)
            sample.media = self._open_file(files, key, self.image.source(files, key))
        elif self.cache is not None:
            raise SettingError(
                f"`cache` needs encoded files, but {store.root} gives a {type(value).__name__}. Let it give each "
                "file's bytes or path, or set cache=None."
            )
        else:
            sample.media = self.image.from_value(value) or value

    @checking_machine
    def read(
        self,
        work: Work,
        failures: dict[str, str],
        slots: list[np.ndarray] | None = None,
        left_out: list[Sample] | None = None,
    ) -> list[Sample]:
        """The work's samples, rendered. Bad files are added to `failures`, and in evaluation to `left_out`."""
        if self.cache is not None:
            self.cache.refresh()
        if self.table.shards is not None:  # before the watchdog, as the wait is no file's fault
            self.table.shards.prepare(work.rows)
        items = work.items or [None] * len(work.rows)
        drawn = zip(work.rows, work.seeds, items, slots or itertools.repeat(None))
        samples = [Sample(self.table, row, seed, work.shape, item=item, room=room) for row, seed, item, room in drawn]
        # A slow network is retried by its store, and is never a bad file.
        with (
            kept_globals(),
            watchdog(None if self.remote else self.timeout),
            ThreadPoolExecutor(CONCURRENT_READS) as threads,
        ):
            try:
                mosaics = [self.image.pieces(*each) for each in zip(samples, work.partners)]
                loaded = list(itertools.chain(*mosaics)) or samples
                for group in self._opened(loaded, threads, failures):
                    try:
                        self._render(group)
                    except MediaError as error:
                        for sample in group:
                            self._retry(sample, error if len(group) == 1 else None, failures)
            finally:
                threads.shutdown(cancel_futures=True)
            if self.table.stream is None and 0 < len(samples) < len(self.table) and 2 * len(failures) >= len(samples):
                check_most(*self._survey(work.shape))
            for pieces in (pieces for pieces in mosaics if len(pieces) > 1):
                self._combine(pieces)
        good = [sample for sample in samples if sample.values]
        if good and self.image.recipe.training:  # a stream has no others to draw from
            return [sample if sample.values else good[at % len(good)] for at, sample in enumerate(samples)]
        if left_out is not None and not self.image.recipe.training:
            left_out += [sample for sample in samples if not sample.values]
        return good

    def _combine(self, pieces: list[Sample]) -> None:
        """Give a mosaic's first sample the values of the whole."""
        progress()
        own = pieces[0]
        for name, field in self.fields.items():
            values = [piece.values[name][0] for piece in pieces]
            with seeded(field, own.seed, "combine", name):
                own.values[name] = (
                    self.image.compose(pieces, values) if field is self.image else [field.combine(values)]
                )

    def unread(self, samples: list[Sample]) -> Unread:
        """What a score needs of samples that were left out."""
        labels, target = [], self.fields.get("labels", self.fields["targets"])
        for sample in samples:
            with contextlib.suppress(MediaError), watchdog(None if self.remote else self.timeout):
                self._read_files(sample)
            labels.append(target.label_unread(sample))
        return Unread(np.array([sample.row for sample in samples]), labels, [sample.original for sample in samples])

    def _survey(self, shape: Shape) -> tuple[dict[str, str], int]:
        """The bad ones among some files from all over the split, and how many were tried. It is done once.

        A pass may be left before it reaches any limit, and its first files alone say little.
        """
        if "_surveyed" not in vars(self):
            among = self.table.surveyed_rows()
            rows = [
                int(among[at]) for at in random.Random(0).sample(range(len(among)), min(len(among), 2 * MOST_FAILURES))
            ]
            causes = {}
            for sample in (Sample(self.table, row, 0, shape) for row in rows):
                try:
                    self.open(sample)
                    self._render([sample])
                except MediaError as error:
                    causes[sample.path] = str(error)
            vars(self)["_surveyed"] = causes, len(rows)
        return vars(self)["_surveyed"]

    def _opened(
        self, samples: list[Sample], threads: ThreadPoolExecutor, failures: dict[str, str]
    ) -> Iterator[list[Sample]]:
        ahead = [threads.submit(self.open, sample) if self.remote else None for sample in samples]
        group, weight = list[Sample](), 0
        for sample, opening in zip(samples, ahead):
            try:
                opening.result() if opening else self.open(sample)
            except MediaError as error:
                self._retry(sample, error, failures)
                continue
            if not (isinstance(media := sample.media, Media) and media.count == 1 and self.image.recipe.is_ours):
                yield [sample]
                continue
            group.append(sample)
            # Large JPEGs that are reduced are decoded one by one, so they gain nothing by waiting for others.
            weight += 3 * math.prod(media.size) if self.image.recipe.decode == "reduced" else media.weight
            if weight >= _GROUP_BYTES or len(group) == _GROUP:
                yield group
                group, weight = [], 0
        if group:
            yield group

    @checking_machine
    def _render(self, samples: list[Sample]) -> None:
        try:
            rendered = [_rendered(name, field, samples) for name, field in self.fields.items()]
        finally:
            for sample in samples:
                if isinstance(sample.media, Media):
                    sample.media.close()
                sample.media, sample.files = None, {}
        for sample, *values in zip(samples, *rendered):
            sample.values = dict(zip(self.fields, values))

    def _retry(self, sample: Sample, error: MediaError | None, failures: dict[str, str]) -> None:
        """Load a sample alone. For one that has failed, load seeded others until one can be read."""
        others = None
        while True:
            if error is not None:
                name = sample.path
                if self.raises:
                    raise MediaError(
                        f"Cannot read {name}: {error}. Replace the file, or name it in `exclude`."
                    ) from None
                failures[name] = str(error)
                if self.substitutes is None:
                    return
                if others is None:
                    others, label = self._stand_ins(sample.row, sample.seed), int(self.table.first_labels[sample.row])
                if (other := next(others, None)) is None:
                    kind = f"file of the class {self.table.names[label]!r}" if label >= 0 else "sample"
                    raise MediaError(
                        f"Cannot read {name}: {error}, and found no readable {kind} to stand in. "
                        "Run `datamodules check` to list the bad files, and replace or `exclude` them."
                    ) from None
                sample.row = other
            try:
                self.open(sample)
                return self._render([sample])
            except MediaError as failure:
                error = failure

    def _stand_ins(self, row: int, seed: int) -> Iterator[int]:
        """Under ShardSampler they come from the row's own shard, which is at hand, unless that has hardly any."""
        if (shards := self.table.shards) is None:
            assert self.substitutes is not None
            yield from _others(self.table.labels, self.substitutes, row, seed)
            return
        own = shards.rows(number := shards.number(row))
        labels, rows = shards.table(number).labels, np.arange(len(own))
        for among in (labels, np.zeros(len(own))):  # a shard may have few of a class
            yield from (own[at] for at in _others(among, rows, row - own.start, seed))
        if len(own) <= _SUBSTITUTE_TRIES:
            yield from (at % len(shards) for at in range(own.stop, own.stop + _SUBSTITUTE_TRIES))

    def filler(self, work: Work) -> Sample:
        """Something of the right shape, for a batch that has no sample to copy."""
        item: Any = work.items[0] if work.items else None
        sample = Sample(self.table, 0, 0, work.shape, item=item)
        with kept_globals():
            if work.items or (work.items is None and isinstance(self.table.stores[0], Items)):
                with contextlib.suppress(MediaError):
                    self.open(sample)
                    self._render([sample])
                    return sample
            sample = Sample(self.table, PADDING, 0, work.shape, label=UNLABELLED)
            blank = np.zeros((*work.shape.size, self.channels or 3), np.uint8)
            sample.media = Decoded([blank], plain=self.image.recipe.pixels.plain)
            self._render([sample])
        return sample


def _others(labels: np.ndarray, rows: np.ndarray, row: int, seed: int) -> Iterator[int]:
    """Some of the row's class. Others will do only where the row is all of its class, or has none."""
    first, rng = labels if labels.ndim == 1 else labels[:, 0], random.Random(seed)

    def some_of(chosen: np.ndarray, most: int) -> Iterator[int]:
        others = rows[chosen & (rows != row)]
        return reversed(others[rng.sample(range(len(others)), min(len(others), most))].tolist())

    yield from some_of(first[rows] == first[row], _SUBSTITUTE_TRIES)
    kin = (labels[rows].reshape(len(rows), -1) == first[row]).any(1) & (rows != row)
    if first[row] != UNLABELLED and kin.any():
        yield from some_of(kin, _CLASS_TRIES)
    else:
        yield from some_of(first[rows] != first[row], _SUBSTITUTE_TRIES)


def _rendered(name: str, field: Field, samples: list[Sample]) -> list[list[Any]]:
    if not is_users(field):
        return field.render(samples)
    values = []
    for sample in samples:
        with seeded(field, sample.seed, "field", name):
            values += field.render([sample])
    return values


def _written(label: Any) -> str:
    return repr(label.tolist() if hasattr(label, "tolist") else label)
