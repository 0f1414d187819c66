"""Loads the samples of one piece of work, and decides what happens to a bad one."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from datamodules.decoding.media import Media, Pixels
from datamodules.errors import DataError, MediaError, SettingError
from datamodules.loading.feeds import Work
from datamodules.loading.opening import Opener
from datamodules.loading.watchdog import watchdog
from datamodules.seeds import derive, kept_globals, seed_globals
from datamodules.sources.datasets import Items
from datamodules.sources.samples import UNLABELLED
from datamodules.transforms.recipe import Recipe, Sample
from datamodules.transforms.turns import Stages, take_turns

CONCURRENT_READS = 16
_SUBSTITUTE_TRIES = 20


@dataclass
class Reader:
    """
    Attributes:
        raises: Whether a bad file is an error. If not, it is replaced from `substitutes`, or left out without any.
        needs_pixels: The user asked for augmentation, so an input that is already a float tensor is a mistake.
    """

    opener: Opener
    recipe: Recipe
    raises: bool
    timeout: float | None
    substitutes: np.ndarray | None = None
    needs_pixels: bool = False
    _positions: dict[str, int] = field(init=False)

    def __post_init__(self) -> None:
        self._positions = {name: index for index, name in enumerate(self.opener.samples.names)}

    def read(self, work: Work, failures: dict[str, str], *, defer: bool = False) -> list[tuple[int, Sample]]:
        """Each sample with its row. Bad files are added to `failures`."""
        remote = any(store.remote for store in self.opener.samples.stores)
        # A slow network is retried by its store, and is never a bad file.
        with (
            kept_globals(),
            watchdog(None if remote else self.timeout) as restart,
            ThreadPoolExecutor(CONCURRENT_READS) as threads,
        ):
            ahead = [threads.submit(self.opener.open, row).result if remote else None for row in work.rows]
            jobs = (
                self._read_one(work, at, row, seed, opened, failures, defer)
                for at, (row, seed, opened) in enumerate(zip(work.rows, work.seeds, ahead))
            )
            try:
                loaded = [found for found in take_turns(jobs, restart) if found is not None]
            finally:
                threads.shutdown(cancel_futures=True)
        if self.recipe.training and len(loaded) < len(work.rows):  # a stream has no others to draw from
            by_row = dict(loaded)
            loaded = [
                (row, by_row[row]) if row in by_row else loaded[at % len(loaded)]
                for at, row in enumerate(work.rows)
                if loaded
            ]
        return loaded

    def _read_one(
        self, work: Work, at: int, row: int, seed: int, opened: Any, failures: dict[str, str], defer: bool
    ) -> Stages[tuple[int, Sample] | None]:
        samples, others = self.opener.samples, None
        while True:
            try:
                return row, (yield from self._load(work, at, row, seed, opened, defer))
            except MediaError as error:
                name = samples.path(row) if work.items is None else f"item {row} of the stream"
                if self.raises:
                    raise MediaError(
                        f"Cannot read {name}: {error}. Replace the file, or name it in `exclude`."
                    ) from None
                failures[name] = str(error)
            if self.substitutes is None:
                return None
            if others is None:
                labels = samples.first_labels
                same = self.substitutes[(labels[self.substitutes] == labels[row]) & (self.substitutes != row)]
                others = same[random.Random(seed).sample(range(len(same)), min(len(same), _SUBSTITUTE_TRIES))].tolist()
            if not others:
                raise MediaError(
                    f"Cannot read {name}: {failures[name]}, and found no readable sample of its class to stand in. "
                    "Run `datamodules check` to list the bad files."
                )
            row, opened = others.pop(), None
            yield  # the substitute gets its own time limit

    def _load(self, work: Work, at: int, row: int, seed: int, opened: Any, defer: bool) -> Stages[Sample]:
        samples = self.opener.samples
        if work.items is not None:
            store: Any = samples.stores[0]
            value, label = store.split_item(work.items[at])
            return self._run(self.opener.open_value(value), self.encode(label), np.nan, work, seed, defer)
        if isinstance(samples.store(row), Items):
            seed_globals(derive(seed, "item"))
        media = opened() if opened else self.opener.open(row)
        label = samples.labels[row].tolist()
        label = [each for each in label if each != UNLABELLED] if isinstance(label, list) else label
        return self._run(media, label, samples.get("box", row), work, seed, defer)

    def _run(self, media: Any, label: Any, box: Any, work: Work, seed: int, defer: bool) -> Stages[Sample]:
        if not isinstance(media, Media) and self.needs_pixels:
            raise SettingError(
                f"The dataset gives {getattr(media, 'dtype', type(media).__name__)} inputs, which `augment` and "
                "size-changing samplers cannot work on. "
                "Remove the dataset's own transform so that it gives images, or leave those unset."
            )
        try:
            shape = work.shape
            return (
                yield from self.recipe.stages(
                    media, label, box, shape.size, shape.frames, shape.clips, seed, defer=defer
                )
            )
        finally:
            if isinstance(media, Media):
                media.close()

    def filler(self, work: Work) -> Sample:
        """Something of the right shape, for a batch that has no sample to copy."""
        with kept_globals():
            if work.items or (work.items is None and isinstance(self.opener.samples.store(0), Items)):
                with contextlib.suppress(MediaError):
                    return take_turns([self._load(work, 0, 0, 0, None, False)])[0]
            clips = self.recipe.clips
            blank = Pixels([np.zeros((*work.shape.size, 3), np.uint8)])
            recipe = replace(
                self.recipe,
                clips=clips and replace(clips, fps=None, short="loop"),
                hooks=[h for h in self.recipe.hooks if not h.with_label],
            )
            job = recipe.stages(blank, UNLABELLED, np.nan, work.shape.size, work.shape.frames, work.shape.clips, 0)
            return take_turns([job])[0]

    def encode(self, label: Any) -> Any:
        """A label from a stream or a hook as a class index, or a list of them."""
        label = label.tolist() if hasattr(label, "tolist") else label
        if isinstance(label, list):
            return [self.encode(each) for each in label]
        label = self._positions.get(label, label) if isinstance(label, str) else UNLABELLED if label is None else label
        if not isinstance(label, int) or (self._positions and label >= len(self._positions)):
            raise DataError(
                f"The label {label!r} is not one of the {len(self._positions)} classes. List them all in `classes`."
            )
        return max(label, UNLABELLED)
