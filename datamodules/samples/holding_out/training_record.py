"""What a checkpoint keeps of the samples that it was trained on. It holds hashes, and no name."""

import base64
from dataclasses import dataclass

import numpy as np

from datamodules.samples.catalog import Catalog
from datamodules.samples.holding_out.contents import Marks, sample_names, store_ranks
from datamodules.samples.holding_out.division import Division, Pool, by_shard
from datamodules.samples.holding_out.grouping import lowest
from datamodules.samples.table import Samples, iter_keys

MOST_MARKS = 4096


@dataclass(frozen=True)
class TrainingRecord:
    """
    Attributes:
        digest: Of the training data before it was divided.
        held: The name of every sample that `val_split` or `folds` held out.
        marks: The names and contents of trained samples. Of many, those with the lowest hashes stand for all.
        parts: How many of its path's last parts name a held sample, so that it is known from another root. 0 is all.
    """

    digest: str
    held: str
    marks: str
    parts: int = 0

    @staticmethod
    def of(pool: Pool, catalog: Catalog) -> "TrainingRecord":
        trained = Marks.of(by_shard(catalog.table("train")))
        marks = np.setdiff1d(trained.at(np.argsort(trained.names, kind="stable")[:MOST_MARKS]), np.zeros(1, np.uint64))
        # Splits are kept as they were published, so a file that they share is no reason to refuse them later.
        for split in {*pool.stated, *(() if pool.held is None else ["val"])} - {"train", "predict"}:
            for table in catalog.as_read(split):
                marks = np.setdiff1d(marks, Marks.of(by_shard(table)).among(marks)[1])
        if pool.held is None:
            return TrainingRecord(pool.digest, "", _packed(marks))
        parts = min(2, min(key.count(b"/") + 1 for key in iter_keys(pool.table.keys)))
        parts *= len(np.unique(sample_names(pool.table, parts))) == len(np.unique(pool.names))
        return TrainingRecord(pool.digest, _packed(_distinct_names(pool, parts)[pool.held]), _packed(marks), parts)

    def is_of(self, pool: Pool) -> bool:
        """Whether this is the data that was trained on, though it may have moved, grown or shrunk."""
        if self.marks:
            return len(self.trained_rows(pool.table)) > 0
        held = _unpacked(self.held)
        return pool.digest == self.digest or np.isin(held, _distinct_names(pool, self.parts)).sum() > len(held) / 2

    def held_rows(self, pool: Pool, division: Division) -> np.ndarray | None:
        """The same rows as then, or None for other data. New files are trained on, with all that is related to them."""
        if pool.digest != self.digest and not self.is_of(pool):
            return None
        held = np.isin(_distinct_names(pool, self.parts), _unpacked(self.held))
        if pool.digest != self.digest:
            units = pool.units(division)[0]
            held = lowest(units, held)[units]
        return held if held.any() else None

    def trained_rows(self, table: Samples, held_from: Pool | None = None) -> np.ndarray:
        """A dataset's items have no marks, and are known only by their positions in the pool that they came from."""
        if self.marks:
            return Marks.of(table).among(_unpacked(self.marks))[0]
        if held_from is None or held_from.digest != self.digest:
            return np.zeros(0, int)
        return np.flatnonzero(~np.isin(_distinct_names(held_from, self.parts)[held_from.held], _unpacked(self.held)))


def _distinct_names(pool: Pool, parts: int) -> np.ndarray:
    """Rows with equal names are counted through, by their stores and then in order."""
    names = sample_names(pool.table, parts)
    ordered = names[order := np.lexsort([store_ranks(pool.table), names])]
    names[order] += (np.arange(len(order)) - ordered.searchsorted(ordered)).astype(np.uint64)
    return names


def _packed(hashes: np.ndarray) -> str:
    return base64.b64encode(np.sort(hashes).astype("<u8").tobytes()).decode()


def _unpacked(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<u8")
