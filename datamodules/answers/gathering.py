"""Collects a model's outputs from every device while a Trainer predicts."""

import copy
import itertools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from datamodules.answers.files import writing
from datamodules.answers.meaning import Meaning
from datamodules.batch import Batch
from datamodules.errors import DataError, SettingError
from datamodules.loading.streams import StreamFeed
from datamodules.metrics.predictions import combine_views
from datamodules.samplers.feeds import Feed, Work
from datamodules.trainer.namespaces import Callback
from datamodules.world import is_distributed

VERSION = 1
SAVE_EVERY = 20.0
"""Seconds."""
Piece = dict[str, Any]
"""Some steps' results: the rows that were "tried", and the "indices" and "outputs" of those that could be read."""


class Gatherer(Callback):
    """It rides on the DataModule too, which asks it what to load.

    Attributes:
        folder: Where each rank leaves its pieces, for a later run or for the process that spawned it.
        pieces: In the end, those of all ranks, unless the ranks were spawned.
    """

    def __init__(self, split: str, outputs: str | None, folder: Path | None, *, spawned: bool) -> None:
        self.split, self.outputs, self.folder, self._spawned = split, outputs, folder, spawned
        self.pieces: list[Piece] = []
        self._steps: list[Piece] = []
        self._skipped, self._saved_at = 0, 0.0
        self._works: Iterator[Work] | None = None

    def skip_finished(self, feed: Feed, trainer: Any) -> None:
        """Every rank skips the same steps, as a sharded model needs them all at each one. The last is always run."""
        if self.folder is None or isinstance(feed, StreamFeed):
            return
        earlier = read_pieces(self.folder)
        done = np.zeros(max((int(piece["tried"].max()) for piece in earlier), default=0) + 2, bool)
        for piece in earlier:
            done[piece["tried"]] = True
        works = itertools.islice(feed.works(0, 0), (feed.length or 1) - 1)
        finished = itertools.takewhile(lambda work: done.take(work.rows, mode="clip").all(), works)
        self._skipped = min(_from_all_ranks(sum(1 for _ in finished)))
        self.pieces = earlier if trainer.local_rank == 0 and not self._spawned else []

    def remaining(self, feed: Feed) -> Feed:
        if not self._skipped:
            return feed
        later: Any = copy.copy(feed)
        later.length = (feed.length or 0) - self._skipped
        later.works = lambda epoch, step: feed.works(epoch, step + self._skipped)
        return later

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        dm = trainer.datamodule
        self._table, self._saved_at = dm.read_catalog().table(self.split), time.monotonic()
        self._works = None if self._table.stream is not None else dm.make_evaluation_feed(self.split).works(0, 0)
        self._meaning: Meaning = Meaning.of(dm.read_catalog(), dm.find_memory(), self.outputs)

    def on_predict_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, *_: Any, **__: Any) -> None:
        if not isinstance(batch, Batch):
            raise SettingError(f"`predict` needs a Batch to know its files, but got a {type(batch).__name__}.")
        valid, indices = batch.valid.cpu(), batch.indices.cpu()
        rows, values = combine_views(indices[valid], self._meaning.read(outputs, valid), "mean")
        step: Piece = {"indices": rows, "outputs": values, "further": {}}
        step["tried"] = rows if self._works is None else torch.tensor(next(self._works).rows, dtype=torch.int64)
        # What only the batch knows: a stream's labels, and the further items of a dataset.
        further = {name: each for name, each in batch.extras.items() if name in trainer.datamodule.extras}
        further = {name: each for name, each in further.items() if name not in self._table.cells}
        first = [indices.tolist().index(row) for row in rows.tolist()] if further or self._works is None else []
        for name, each in (further | ({"": batch.labels} if self._works is None else {})).items():
            cells = each.tolist() if isinstance(each, Tensor) else list(each)
            step["further"][name] = [cell if isinstance(cell := cells[at], _CELL) else str(cell) for at in first]
        self._steps.append(step)
        if time.monotonic() - self._saved_at > SAVE_EVERY:
            self._save(trainer)

    def _save(self, trainer: Any) -> None:
        steps, self._steps, self._saved_at = [step for step in self._steps if len(step["tried"])], [], time.monotonic()
        if not steps:
            return
        piece = {name: torch.cat([step[name] for step in steps]) for name in ("tried", "indices", "outputs")}
        further = {name: [cell for step in steps for cell in step["further"][name]] for name in steps[0]["further"]}
        facts = {"version": VERSION, "meaning": vars(self._meaning), "failures": dict(trainer.datamodule.failures)}
        whole = piece | facts | {"further": further}
        if self.folder is not None:
            with writing(self.folder / f"{time.time_ns()}-{trainer.global_rank}.pt", "wb") as file:
                torch.save(whole, file)
        if not self._spawned:
            self.pieces.append(whole)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._save(trainer)

    def on_predict_end(self, trainer: Any, pl_module: Any) -> None:
        self._save(trainer)
        if not self._spawned and trainer.world_size > 1:
            self.pieces = [piece for pieces in _from_all_ranks(self.pieces) for piece in pieces]


_CELL = bool | int | float | str | list | None


def _from_all_ranks(value: Any) -> list[Any]:
    if not is_distributed():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def read_pieces(folder: Path) -> list[Piece]:
    pieces: list[Piece] = []
    for path in sorted(folder.glob("[0-9]*.pt")):
        try:
            pieces.append(torch.load(path, weights_only=True))
        except Exception:  # a power cut can leave anything, and its rows are simply predicted again
            continue
        if pieces[-1].get("version") != VERSION:
            raise DataError(f"{path} has format version {pieces[-1].get('version')!r}. Upgrade datamodules.")
    return pieces
