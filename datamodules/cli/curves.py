"""`logs/metrics.csv`. Lightning's CSVLogger deletes the file that it finds, and keeps rows in memory."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import Logger
from pytorch_lightning.utilities import rank_zero_only

from datamodules.lightning.namespaces import Callback
from datamodules.writing.files import writing

CURVES = "logs/metrics.csv"


class Curves(Logger):
    """Writes each row at once, and adds to the file of the run that it resumes."""

    name, version = "logs", ""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder, self._path = folder, folder / CURVES
        self._columns: list[str] = []

    @property
    def save_dir(self) -> str:
        return str(self._folder)

    @property
    def log_dir(self) -> str:
        return str(self._path.parent)

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """They are in config.yaml."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        row = {name: value.item() if hasattr(value, "item") else value for name, value in metrics.items()}
        row["step"] = step
        if not row.keys() <= set(self._columns):
            self._rewrite(self._rows(), *row)
        with open(self._path, "a", encoding="utf-8", newline="") as file:
            csv.DictWriter(file, self._columns).writerow(row)

    @rank_zero_only
    def go_back(self, step: int) -> None:
        """Drop what a lost attempt logged from this step on, and the older row of a validation that was run again."""
        rows = self._rows()
        kept = {(row["step"], *filter(row.get, row)): row for row in rows if int(row["step"]) < step}
        if len(kept) < len(rows):
            self._rewrite(list(kept.values()), *rows[0])

    def _rows(self) -> list[dict[str, str]]:
        text = self._path.read_text(encoding="utf-8") if self._path.exists() else ""
        return list(csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1])))  # a killed job may leave half a row

    def _rewrite(self, rows: list[dict[str, str]], *names: str) -> None:
        self._columns = sorted(set(names).union(*rows[:1]))
        with writing(self._path, sealed=False) as file:
            writer = csv.DictWriter(file, self._columns, extrasaction="ignore")
            writer.writeheader()
            writer.writerows(rows)


class Rewinding(Callback):
    """Lightning's count of steps is right only once the first batch starts. It comes before callbacks that log."""

    _done = False

    def on_train_batch_start(self, trainer: Any, *_: Any, **__: Any) -> None:
        for logger in () if self._done or not trainer.ckpt_path else trainer.loggers:
            if isinstance(logger, Curves):
                logger.go_back(trainer.fit_loop.epoch_loop.on_save_checkpoint()["_batches_that_stepped"])
        self._done = True

    on_train_end = on_train_batch_start
