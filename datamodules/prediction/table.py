"""A model's answers for a split, one row for each sample."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from datamodules.errors import DataError, SettingError, some, suggest
from datamodules.prediction import scores
from datamodules.writing.files import write_csv, writing

SUFFIXES = (".csv", ".parquet", ".npz")
VERSION = 1
_ARRAYS = {"class": "probabilities", "multilabel": "probabilities", "value": "values", "features": "embeddings"}


def suffixes(target: str) -> tuple[str, ...]:
    """The formats in which such a table can be saved."""
    return {"masks": (".csv", ".parquet"), "boxes": (".csv", ".parquet", ".json")}.get(target, SUFFIXES)


@dataclass(eq=False, repr=False)
class PredictionTable:
    """What `DataModule.predict` gives: a row for each of `dm.paths(split)`, in that order. `table[name]` is a column.

    The columns are `path`; `set`, `start` and `end` where they apply; the labels, if there are any; the answers; the
    `extras`; and `error`, which says why a file has no answer.

    Attributes:
        outputs: `[N, K]` float32 probabilities, values or features. NaN where a file has no answer.
        classes: What the K outputs are: the class names, or the names of the regressed values.
        target: "class", "multilabel", "value" or "features". For "boxes" and "masks", `outputs` has no columns.
        split: The split that was predicted.
        threshold: For multi-label data, the probability from which a class is predicted. You may change it.
        truth: Where the data has them, the `[N, K]` values, or the labels as `[N, most]` positions in `classes`.
    """

    outputs: np.ndarray
    classes: list[str]
    target: str
    split: str
    places: dict[str, pa.Array]
    errors: pa.Array
    labels: pa.Array | None = None
    truth: np.ndarray | None = None
    extras: dict[str, Any] = field(default_factory=dict)
    threshold: float = 0.5
    maker: str = ""
    """For features, the model that gave them, as JSON."""
    answers: dict[str, pa.Array] = field(default_factory=dict)
    """For boxes and masks, the columns that hold them."""

    def __len__(self) -> int:
        return len(self.outputs)

    @property
    def readable(self) -> np.ndarray:
        """Which rows have an answer."""
        return self.errors.is_null().to_numpy(zero_copy_only=False)

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in (columns := self._columns(False)) and name not in (columns := self._columns(True)):
            raise KeyError(
                f"There is no column {name!r}.{suggest(str(name), columns)} There are {some([*columns], 9)}."
            )
        return columns[name].to_numpy(zero_copy_only=False)

    def _columns(self, every_output: bool) -> dict[str, Any]:
        missing, columns = ~self.readable, dict(self.places)

        def each_of(values: np.ndarray, pattern: str, names: Sequence[object], mask: Any) -> dict[str, pa.Array]:
            masks = np.isnan(values.T) if mask is None else [mask] * len(names)
            return {pattern.format(n): pa.array(column, mask=m) for n, column, m in zip(names, values.T, masks)}

        if self.labels is not None:
            columns["label"] = self.labels
        columns |= self.answers
        if self.target == "value":
            known = {} if self.truth is None else each_of(self.truth, "{}", self.classes, None)
            columns |= _apart(known, columns, "label") | each_of(self.outputs, "predicted {}", self.classes, missing)
        elif self.target == "multilabel":
            rows = ("|".join(self.classes[at] for at in np.flatnonzero(row >= self.threshold)) for row in self.outputs)
            columns["prediction"] = pa.array(list(rows), pa.string(), mask=missing)
        elif self.target == "class":
            best = pa.array(highest := scores.best(self.outputs), mask=missing | (highest < 0))
            columns["prediction"] = pa.array(self.classes, pa.string()).take(best)
            columns["confidence"] = pa.array(self.outputs.max(1), mask=missing)
        if every_output and self.target == "features":
            columns |= each_of(self.outputs, "feature {}", range(self.outputs.shape[1]), missing)
        elif every_output and self.target in ("class", "multilabel"):
            columns |= each_of(self.outputs, "probability {}", self.classes, missing)
        last = {"error": self.errors}
        return columns | _apart(self.extras, columns | last, "extra") | last

    def to_arrow(self, *, every_output: bool = True) -> pa.Table:
        """As a PyArrow table. `every_output=False` leaves out the column for each class or feature."""
        return pa.table(self._columns(every_output))

    def to_pandas(self, *, every_output: bool = True) -> Any:
        """As a DataFrame, which needs pandas. `every_output=False` leaves out the column for each class or feature."""
        return self.to_arrow(every_output=every_output).to_pandas()

    def save(self, path: str | os.PathLike, *, every_output: bool = True) -> None:
        """Write a .csv, .parquet or .npz file, which appears whole or not at all."""
        path = Path(path).expanduser()
        if path.suffix.lower() not in (endings := suffixes(self.target)):
            raise SettingError(f"{path} must end in {' or '.join(endings)}.")
        if path.suffix.lower() == ".csv":
            return write_csv(path, self.to_arrow(every_output=every_output))
        with writing(path, "wb") as file:
            if path.suffix.lower() == ".npz":
                return np.savez(file, **self._arrays())
            import pyarrow.parquet

            table = self.to_arrow(every_output=every_output)
            pyarrow.parquet.write_table(table.replace_schema_metadata({"datamodules version": str(VERSION)}), file)

    def _arrays(self) -> dict[str, Any]:
        """Without Python objects, which NumPy would pickle."""
        columns = {"paths" if name == "path" else name: column for name, column in self.places.items()}
        columns |= {"errors": self.errors} | ({} if self.labels is None else {"labels": self.labels})
        columns |= {f"extra_{name}": column for name, column in self.extras.items()}
        arrays = {name: column.to_numpy(zero_copy_only=False) for name, column in columns.items()}
        for name in [name for name, array in arrays.items() if array.dtype == object]:
            arrays[name] = np.array(["" if cell is None else str(cell) for cell in columns[name].to_pylist()])
        arrays |= {"labels": self.truth} if self.target == "value" and self.truth is not None else {}
        arrays |= {"maker": self.maker} if self.maker else {}
        return arrays | {"version": VERSION, _ARRAYS[self.target]: self.outputs, "classes": np.array(self.classes, str)}

    @staticmethod
    def mean(tables: Sequence["PredictionTable"], weights: Sequence[float] | None = None) -> "PredictionTable":
        """Average several models' probabilities or values for the same files, such as those of each fold."""
        tables = list(tables)
        shares = np.ones(len(tables)) if weights is None else np.asarray(weights, float)
        if shares.shape != (len(tables),) or not (shares >= 0).all() or not 0 < shares.sum() < np.inf:
            raise SettingError(f"Cannot average {len(tables)} tables with weights={weights!r}. Give one for each.")
        first, total, errors = tables[0], np.zeros_like(tables[0].outputs), tables[0].errors
        for table, share in zip(tables, shares / shares.sum()):
            if table.places != first.places:
                raise DataError("The tables are of different files, so they cannot be averaged. Predict the same data.")
            if table.answers:
                raise DataError(
                    f"Tables of {table.target} cannot be averaged. Average the models' outputs in one model."
                )
            if table.target == "features" and len(tables) > 1:
                raise DataError("Different models' features mean different things, so they cannot be averaged.")
            if (table.target, sorted(table.classes)) != (first.target, sorted(first.classes)):
                odd = some(sorted({*table.classes} ^ {*first.classes})) or f"{first.target} and {table.target}"
                raise DataError(
                    f"The tables differ in their targets: {odd}. Train every model with the same `classes`."
                )
            position = {name: at for at, name in enumerate(table.classes)}
            total += np.float32(share) * table.outputs[:, [position[name] for name in first.classes] or slice(None)]
            errors = errors.fill_null(table.errors) if errors.null_count else errors
        return replace(first, outputs=total, errors=errors)

    def scored_rows(self) -> np.ndarray:
        # Those with a label, even one that the model does not know, and whether or not they have an answer.
        if self.truth is None:
            return np.zeros(0, int)
        if self.target == "value":
            return np.flatnonzero(~np.isnan(self.truth).all(1))
        named = False if self.labels is None else self.labels.is_valid().to_numpy(zero_copy_only=False)
        # Among several labels, having none is a label too.
        return np.flatnonzero((self.truth[:, 0] >= 0) | named | (self.target == "multilabel"))

    def scored(self) -> tuple[np.ndarray, np.ndarray]:
        # Their outputs and their truth.
        if self.truth is None or not self.has_scores:
            raise DataError(
                f"The {self.split} split has nothing to score: no file has a label that the model knows. "
                "Predict a labelled split, as with split='val'."
            )
        return self.outputs[rows := self.scored_rows()], self.truth[rows]

    @property
    def has_scores(self) -> bool:
        # Whether some label is one that the model knows.
        return self.truth is not None and bool(
            (self.target == "value" or (self.truth >= 0).any()) and len(self.scored_rows())
        )

    def class_scores(self) -> pa.Table:
        """A row for each class, over all files with labels. A score with nothing to count is null.

        Returns:
            A PyArrow table of `class`, `samples`, `predicted`, `precision`, `recall`, `f1`, `average_precision` and
            `roc_auc`. For regression, of `value`, `samples`, `mae`, `rmse` and `r2`. Files without an answer count as
            wrong, and if there are any, `unanswered` says how many.
        """
        outputs, truth = self.scored()
        if self.target == "value":
            return scores.of_values(self.classes, outputs, truth)
        threshold = self.threshold if self.target == "multilabel" else None
        return scores.of_classes(self.classes, outputs, scores.marks(truth, len(self.classes)), threshold)

    def pairs(self) -> np.ndarray:
        # The confusion matrix without its zeros, as `scores` takes it.
        if self.target != "class":
            raise SettingError(
                f"A confusion matrix needs one class for each sample, but the target is {self.target!r}."
            )
        outputs, truth = self.scored()
        found = np.stack([truth[:, 0].clip(-1), scores.best(outputs)], 1)
        return np.column_stack(np.unique(found, axis=0, return_counts=True))

    def confusion(self) -> np.ndarray:
        """`[K, K]` counts, with a row for each label and a column for each prediction.

        A file without an answer is in no column, so take the totals from `class_scores`.
        """
        return scores.matrix(self.pairs(), np.arange(len(self.classes)))

    def __repr__(self) -> str:
        unread = f", {count:,} without an answer" if (count := int((~self.readable).sum())) else ""
        return f"PredictionTable({len(self):,} rows{unread}: {some(list(self._columns(False)), 8)})"


def _apart(columns: dict[str, Any], taken: dict[str, Any], prefix: str) -> dict[str, Any]:
    """A user's column may be called `path` or `error` too."""
    clash = {*taken, "error"}
    return {f"{prefix} {name}" if name in clash else name: column for name, column in columns.items()}
