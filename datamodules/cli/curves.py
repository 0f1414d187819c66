"""`logs/metrics.csv`. Lightning's CSVLogger deletes the file that it finds, and keeps rows in memory."""

import csv
import io
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import Logger
from pytorch_lightning.utilities import rank_zero_only

from datamodules.answers.files import writing


class Curves(Logger):
    """Writes each row at once. A resumed run adds to the file, and a new run moves it aside."""

    name, version = "logs", ""

    def __init__(self, folder: Path, *, resumed: bool) -> None:
        super().__init__()
        self._folder, self._path, self._resumed = folder, folder / "logs/metrics.csv", resumed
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
        if not self._resumed and self._path.exists():
            names = (self._path.with_stem(f"metrics-{number}") for number in itertools.count(1))
            self._path.rename(next(name for name in names if not name.exists()))
        self._resumed = True
        if not row.keys() <= set(self._columns):
            self._widen(set(row))
        with open(self._path, "a", encoding="utf-8", newline="") as file:
            csv.DictWriter(file, self._columns).writerow(row)

    def _widen(self, names: set[str]) -> None:
        text = self._path.read_text(encoding="utf-8") if self._path.exists() else ""
        rows = csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1]))  # a job that was killed may leave half a row
        self._columns = sorted(names.union(rows.fieldnames or ()))
        with writing(self._path) as file:
            writer = csv.DictWriter(file, self._columns, extrasaction="ignore")
            writer.writeheader()
            writer.writerows(rows)
