"""What reading leaves out of images. That is an error if it is typical of the data, and else a warning."""

import contextlib
from collections import Counter
from pathlib import Path

import numpy as np

from datamodules.decoding.images import encoded
from datamodules.decoding.media import Box, Loss
from datamodules.decoding.pixels import LOSSES, Pixels
from datamodules.decoding.scenes import Scene, open_scene
from datamodules.decoding.watchdog import progress
from datamodules.errors import DataError, MediaError
from datamodules.fields.base import Sample
from datamodules.samples.datasets import Items
from datamodules.samples.table import Samples
from datamodules.samples.tiles import REGION
from datamodules.seeds import kept_globals, seed_globals

_SURVEYED = 24
_TYPICAL = 1 / 3
_FEWEST_OF_STREAM = 4


class Losses:
    """The first image that loses something starts a look at some fixed rows, so other data pays nothing.

    Every worker and rank looks at the same rows. A stream has none, so it is judged by its items so far.
    """

    def __init__(self, pixels: Pixels, refused: Loss) -> None:
        self._pixels, self._refused = pixels, refused
        self._found: list[int] | None = None
        self._streamed: Counter[int] = Counter()

    def check(self, sample: Sample, loss: int) -> None:
        if sample.table.stream is not None:
            self._streamed.update([0, *Loss(loss)])
        for kind in loss & self._refused if loss else ():
            if sample.table.stream is not None:
                count, total = self._streamed[kind], self._streamed[0]
                enough = count >= _FEWEST_OF_STREAM
            else:
                self._found = self._found or self._survey(sample.table, loss)
                count, total = sum(bool(each & kind) for each in self._found), len(self._found)
                enough = count >= min(total, 2)
            if enough and count >= _TYPICAL * total:
                others = f"\nThat is so for {count} of the {total} images that were looked at." * (total > 1)
                raise DataError(f"{sample.path} {LOSSES[kind]}{others}")

    def _survey(self, table: Samples, loss: int) -> list[int]:
        if len(table) == 1:
            return [loss]
        # One from each equal part, at a place that no period in the files' order keeps meeting.
        count = min(len(rows := table.surveyed_rows()), _SURVEYED)
        ends = np.arange(count + 1) * len(rows) // count
        with kept_globals():
            return [self._lost(table, int(rows[at])) for at in np.random.default_rng(0).integers(ends[:-1], ends[1:])]

    def _lost(self, table: Samples, row: int) -> int:
        store, pixels = table.store(row), self._pixels
        progress()
        seed_globals(row)
        with contextlib.suppress(MediaError, OSError):  # a bad file is reported when its turn comes
            if REGION in table.columns:
                scene = Scene(open_scene(store, table.key(row), pixels, in_order=False), pixels)
                return pixels.scaled(scene.cut(Box(0, 0, 1, 1)), table.path(row)).loss
            value = store.read(table.key(row))
            value = store.split_item(value)[0] if isinstance(store, Items) else value
            file = Path(file).read_bytes() if isinstance(file := encoded(value), str) else file
            if media := pixels.take(value) if file is None else pixels.open(file):
                return pixels.scaled(media, table.path(row)).loss
        return 0
