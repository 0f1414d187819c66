"""Scores for each class, and the worst mistakes."""

from typing import Any

import numpy as np
import pyarrow as pa


def _table(columns: dict[str, Any]) -> pa.Table:
    return pa.table({name: pa.array(column, from_pandas=True) for name, column in columns.items()})  # NaN is null


def _counted(names: list[str], hits: np.ndarray, samples: np.ndarray, predicted: np.ndarray) -> dict[str, Any]:
    with np.errstate(invalid="ignore"):
        shares = {"precision": hits / predicted, "recall": hits / samples, "f1": 2 * hits / (samples + predicted)}
    return {"class": names, "samples": samples, "predicted": predicted} | shares


def of_confusion(names: list[str], matrix: np.ndarray) -> pa.Table:
    """For masks, whose samples are pixels."""
    hits, samples, predicted = matrix.diagonal(), matrix.sum(1), matrix.sum(0)
    with np.errstate(invalid="ignore"):
        return _table(_counted(names, hits, samples, predicted) | {"iou": hits / (samples + predicted - hits)})


def marks(truth: np.ndarray, count: int) -> np.ndarray:
    """`[N, most]` positions, filled with -1, as `[N, count]` booleans."""
    marked = np.zeros((len(truth), count + 1), bool)
    np.put_along_axis(marked, truth, True, 1)
    return marked[:, :count]


def of_classes(names: list[str], outputs: np.ndarray, truth: np.ndarray, threshold: float | None) -> pa.Table:
    """Without a threshold, the highest class is the one prediction."""
    true = marks(truth, len(names))
    chosen = marks(outputs.argmax(1)[:, None], len(names)) if threshold is None else outputs >= threshold
    precision, area = np.array([_ranked(*pair) for pair in zip(outputs.T, true.T)]).T
    counted = _counted(names, (true & chosen).sum(0), true.sum(0), chosen.sum(0))
    return _table(counted | {"average_precision": precision, "roc_auc": area})


def _ranked(scores: np.ndarray, true: np.ndarray) -> tuple[float, float]:
    """Average precision and the area under the ROC curve. Equal scores share a rank."""
    hits, misses = np.sort(scores[true]), np.sort(scores[~true])
    if not len(hits):
        return np.nan, np.nan
    hits_above, below = len(hits) - hits.searchsorted(hits), misses.searchsorted(hits)
    area = (below + misses.searchsorted(hits, "right")).mean() / (2 * len(misses)) if len(misses) else np.nan
    return (hits_above / (hits_above + len(misses) - below)).mean(), area


def of_values(names: list[str], outputs: np.ndarray, truth: np.ndarray) -> pa.Table:
    truth = truth.astype(float)
    count, errors = (~np.isnan(truth)).sum(0), outputs - truth
    with np.errstate(invalid="ignore", divide="ignore"):
        squares, spread = np.nansum(errors**2, 0), np.nansum((truth - np.nansum(truth, 0) / count) ** 2, 0)
        columns = {"mae": np.nansum(abs(errors), 0) / count, "rmse": np.sqrt(squares / count)}
        return _table(
            {"value": names, "samples": count} | columns | {"r2": np.where(spread, 1 - squares / spread, np.nan)}
        )


def mistakes(target: str, outputs: np.ndarray, truth: np.ndarray, threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """The wrong rows, the most confident first, each with the output that is most wrong."""
    if target == "class":
        columns = outputs.argmax(1)
        worst = np.where(columns == truth[:, 0], 0, outputs.max(1))
    else:
        if target == "value":  # in units of each value's spread, so that they can be compared
            spread = np.ma.masked_invalid(truth).std(0).filled(0)
            errors = np.nan_to_num(abs(outputs - truth)) / np.where(spread > 0, spread, 1)
        else:
            true = marks(truth, outputs.shape[1])
            errors = abs(outputs - true) * ((outputs >= threshold) != true)
        columns, worst = errors.argmax(1), errors.max(1)
    rows = np.argsort(-worst, kind="stable")[: np.count_nonzero(worst)]
    return rows, columns[rows]
