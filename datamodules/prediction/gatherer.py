"""Collects a model's outputs from every device while a Trainer predicts."""

import copy
import itertools
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from datamodules.batch import Batch
from datamodules.collectives import broadcast, gather, total
from datamodules.errors import SettingError
from datamodules.lightning.namespaces import Callback
from datamodules.prediction import digests
from datamodules.prediction.answers import Answers
from datamodules.prediction.meaning import Meaning
from datamodules.prediction.progress import Piece, agree, only, piece_files, read_pieces, write_piece
from datamodules.prediction.released_progress import released_pieces
from datamodules.samplers.feeds import Feed, Work
from datamodules.samples.tiles import REGION
from datamodules.writing.signatures import unsigned

SAVE_EVERY = 20.0
"""Seconds."""
_CELL = bool | int | float | str | list | None


class Gatherer(Callback):
    """It rides on the DataModule too, which asks it what to load.

    Of the steps that an earlier run has finished, one is run first. The others are believed only if that agrees.

    Attributes:
        folder: Where each rank leaves its pieces for a later run.
        code: The model's `code_digests`.
        answers: What reads the outputs, if they are not a row of numbers.
        released: The same job's folder of version 1, if there may be one.
        checks: Whether a step is run to check the pieces in `folder`.
        handover: Where spawned ranks leave all pieces, and the model's memory, for the process that spawned them.
        pieces: In the end, those of all ranks.
    """

    def __init__(
        self, split: str, outputs: str | None, folder: Path | None, code: dict[str, str], handover: Path | None
    ) -> None:
        self.split, self.outputs, self.folder, self.code, self.handover = split, outputs, folder, code, handover
        self.answers: Answers | None = None
        self.released: Path | None = None
        self.checks = True
        self.pieces: list[Piece] = []
        self._steps: list[Piece] = []
        self._earlier: list[Path] = []
        self._first: int | None = None
        """The finished step that is run again."""
        self._done: list[bool] = []
        self._stamps: Tensor | None = None
        self._works: Iterator[Work] | None = None
        self._saved_at, self._terminated, self._refuted = 0.0, False, False

    def skip_finished(self, feed: Feed, dm: Any) -> None:
        """Each rank looks at its own rows. All skip the same steps, as a sharded model needs them all at each one."""
        self.pieces, self._first, self._refuted = [], None, False
        if self.folder is None:
            return
        world, image = dm.planner.find_world(), dm.planner.make_pipeline(self.split, training=False).image
        self.folder, steps = broadcast(self.folder, world), [work.rows for work in feed.works(0, 0)]
        self._stamps = stamps = digests.stamps(dm.read_catalog().table(self.split), image, [*itertools.chain(*steps)])
        self._earlier, free, kept = piece_files(self.folder), stamps != digests.UNKNOWN, []
        found = list(read_pieces(self._earlier[::-1]))
        if self.released is not None:
            found += released_pieces(self.released, dm.read_catalog().table(self.split), stamps)
            self._earlier += piece_files(self.released)
        for piece in found:
            if all(self.code.get(name, digest) == digest for name, digest in piece["code"].items()):
                piece = only(piece, free[piece["indices"]] & (stamps[piece["indices"]] == piece["stamps"]))
                if self.answers is not None:
                    holding = map(self.answers.holds, piece["indices"].tolist(), piece["answers"])
                    piece = only(piece, torch.tensor(list(holding), dtype=torch.bool))
                kept.append(piece)
                free[piece["indices"]] = False
        answered = (~free & (stamps != digests.UNKNOWN)).numpy()
        answered = answered if self.answers is None else self.answers.finished(answered)
        self._done = list(map(all, zip(*gather([bool(answered[rows].all()) for rows in steps], world))))
        if not any(self._done):
            return self._forget()
        answered[[row for rows, done in zip(steps, self._done) if not done for row in rows]] = False
        self._first = max(step for step, done in enumerate(self._done) if done)
        kept = [only(piece, torch.from_numpy(answered)[piece["indices"]]) for piece in kept]
        self.pieces = [piece for piece in kept if len(piece["indices"])]

    def _forget(self) -> None:
        """Or a later run would take those pieces for checked."""
        self.pieces = []
        for path in self._earlier:
            path.unlink(missing_ok=True)

    def remaining(self, feed: Feed) -> Feed:
        if (first := self._first) is None:
            return feed

        def works(epoch: int, step: int) -> Iterator[Work]:
            rest = (work for work, done in zip(feed.works(epoch, 0), self._done) if not done)
            return itertools.islice(itertools.chain([next(feed.works(epoch, first))], rest), step, None)

        later: Any = copy.copy(feed)
        later.length, later.works = 1 + self._done.count(False), works
        return later

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        dm = trainer.datamodule
        self._table, self._saved_at = dm.read_catalog().table(self.split), time.monotonic()
        self._works = (
            None if self._table.stream is not None else dm.planner.make_evaluation_feed(self.split).works(0, 0)
        )
        known = dm.read_catalog(), dm.checkpoint_memory.of_model()
        self._meaning: Meaning = self.answers.start(*known) if self.answers else Meaning.of(*known, self.outputs)
        self._world, self._unchecked = dm.planner.find_world(), self.checks and self._first is not None
        self._listen(trainer)

    def _listen(self, trainer: Any) -> None:
        """Lightning's handler stops only training, and on several ranks it hangs. Lightning restores the user's."""
        users = trainer._signal_connector._original_handlers.get(signal.SIGTERM)

        def note(number: int, frame: Any) -> None:
            self._terminated = True
            if callable(users):
                users(number, frame)

        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, note)

    def on_predict_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, *_: Any, **__: Any) -> None:
        if not isinstance(batch, Batch):
            raise SettingError(f"`predict` needs a Batch to know its files, but got a {type(batch).__name__}.")
        step: Piece = {**(self.answers or self._meaning).piece(outputs, batch), "further": {}, "unread": {}}
        rows, indices = step["indices"], batch.indices.tolist()
        if self._works is None and batch.unread:
            step["unread"] = dict(zip(batch.unread.indices.tolist(), batch.unread.labels))
        step["tried"] = rows if self._works is None else torch.tensor(next(self._works).rows, dtype=torch.int64)
        # What only the batch knows: a stream's labels, and the further items of a dataset.
        further = {name: each for name, each in batch.extras.items() if name in trainer.datamodule.extras}
        further = {name: each for name, each in further.items() if name not in self._table.cells}
        first = [indices.index(row) for row in rows.tolist()] if further or self._works is None else []
        further |= {"": batch.labels} if self._works is None and self.answers is None else {}
        for name, each in further.items():
            cells = map((each.tolist() if isinstance(each, Tensor) else list(each)).__getitem__, first)
            step["further"][name] = [unsigned(cell if isinstance(cell, _CELL) else str(cell)) for cell in cells]
        if self._unchecked:
            self._unchecked = False
            self._refuted = not all(gather(agree(self.pieces, step, str(trainer.precision)), self._world))
            if self._refuted:
                self._forget()
                # This pass gives some images only part of their tiles, so the next must not build on it.
                self._stamps = None if REGION in self._table.columns else self._stamps
        self._steps.append(step)
        stops = total(torch.tensor(int(self._terminated or trainer.received_sigterm)), self._world)
        if stops or time.monotonic() - self._saved_at > SAVE_EVERY:
            self._save(trainer)
        if stops:
            gather(None, self._world)  # a launcher kills the other ranks as soon as one has ended
            sys.exit(128 + signal.SIGTERM)

    def _save(self, trainer: Any) -> None:
        steps = [step for step in self._steps if len(step["tried"]) or step["unread"]]
        self._steps, self._saved_at = [], time.monotonic()
        if not steps:
            return
        names = [name for name in ("tried", "indices", "outputs", "given") if all(name in step for step in steps)]
        piece: Piece = {name: torch.cat([step[name] for step in steps]) for name in names}
        piece["unread"] = {row: label for step in steps for row, label in step["unread"].items()}
        piece["further"] = {name: [c for step in steps for c in step["further"][name]] for name in steps[0]["further"]}
        if self.answers is not None:
            piece["answers"] = [answer for step in steps for answer in step["answers"]]
        piece["meaning"] = dict(vars(self._meaning))
        if self.folder is not None and self._stamps is not None:
            facts = {"stamps": self._stamps[piece["indices"]], "code": self.code}
            write_piece(self.folder, trainer.global_rank, piece | facts)
        self.pieces.append(piece | {"failures": dict(trainer.datamodule.failures), "refuted": self._refuted})

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._save(trainer)

    def on_predict_end(self, trainer: Any, pl_module: Any) -> None:
        self._save(trainer)
        self.pieces = [piece for pieces in gather(self.pieces, self._world) for piece in pieces]
        if self.handover is not None and trainer.local_rank == 0:
            memory = trainer.datamodule.checkpoint_memory.of_model()
            torch.save((self.pieces, memory and memory.as_state()), self.handover)
