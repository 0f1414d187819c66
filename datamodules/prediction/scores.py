"""Scores for each class, and the worst mistakes. A row of NaN is a sample without an answer, which counts as wrong.

Pairs are `[N, 3]`: a label, a prediction and how often it was made. Either is -1 where it is none of the classes.
"""

from typing import Any

import numpy as np
import pyarrow as pa


def _table(columns: dict[str, Any]) -> pa.Table:
    return pa.table({name: pa.array(column, from_pandas=True) for name, column in columns.items()})  # NaN is null


def _counted(names: list[str], hits: np.ndarray, samples: np.ndarray, predicted: np.ndarray) -> dict[str, Any]:
    with np.errstate(invalid="ignore"):
        shares = {"precision": hits / predicted, "recall": hits / samples, "f1": 2 * hits / (samples + predicted)}
    return {"class": names, "samples": samples, "predicted": predicted} | shares


def _unanswered(counts: np.ndarray) -> dict[str, Any]:
    return {"unanswered": counts} if counts.any() else {}


def totals(classes: np.ndarray, counts: np.ndarray, size: int) -> np.ndarray:
    return np.bincount(classes[classes >= 0], counts[classes >= 0], size).astype(np.int64)


def matrix(pairs: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """The counts among these classes alone, with a row for each label."""
    place = np.full(max(pairs[:, :2].max(initial=0), classes.max(initial=0)) + 2, -1)
    place[classes] = np.arange(len(classes))
    at, counts = place[pairs[:, :2]], np.zeros((len(classes), len(classes)), np.int64)
    np.add.at(counts, tuple(at[(at >= 0).all(1)].T), pairs[(at >= 0).all(1), 2])
    return counts


def of_pixels(names: list[str], pairs: np.ndarray) -> pa.Table:
    truth, guess, pixels = pairs.T
    hits, samples, lost = (totals(truth, pixels * kept, len(names)) for kept in (truth == guess, True, guess < 0))
    predicted = totals(guess, pixels, len(names))
    with np.errstate(invalid="ignore"):
        iou = hits / (samples + predicted - hits)
    return _table(_counted(names, hits, samples, predicted) | {"iou": iou} | _unanswered(lost))


def best(outputs: np.ndarray) -> np.ndarray:
    """Each row's highest class, or -1 where it has no answer."""
    return np.where(np.isnan(outputs).any(1), -1, outputs.argmax(1))


def marks(truth: np.ndarray, count: int) -> np.ndarray:
    """`[N, most]` positions, filled with -1, as `[N, count]` booleans."""
    marked = np.zeros((len(truth), count + 1), bool)
    np.put_along_axis(marked, truth, True, 1)
    return marked[:, :count]


def of_classes(names: list[str], outputs: np.ndarray, true: np.ndarray, threshold: float | None) -> pa.Table:
    """`true` marks each row's classes. Without a threshold, the highest class is the one prediction."""
    highest, ranked = best(outputs), np.full((2, len(names)), np.nan)
    lost = highest < 0
    chosen = marks(highest[:, None], len(names)) if threshold is None else (outputs >= threshold) & ~lost[:, None]
    for at in np.flatnonzero(true.any(0)):
        ranked[:, at] = _ranked(outputs[:, at], true[:, at], lost)
    counted = _counted(names, (true & chosen).sum(0), true.sum(0), chosen.sum(0))
    return _table(counted | {"average_precision": ranked[0], "roc_auc": ranked[1]} | _unanswered(true[lost].sum(0)))


def _ranked(scores: np.ndarray, true: np.ndarray, lost: np.ndarray) -> tuple[float, float]:
    """Average precision and the area under the ROC curve. Equal scores share a rank.

    A `lost` sample is never found, and every pair that it is in counts as in the wrong order.
    """
    hits, misses = np.sort(scores[true & ~lost]), np.sort(scores[~true & ~lost])
    hits_above, below = len(hits) - hits.searchsorted(hits), misses.searchsorted(hits)
    pairs = true.sum() * (~true).sum()
    area = (below + misses.searchsorted(hits, "right")).sum() / (2 * pairs) if pairs else np.nan
    return (hits_above / (hits_above + len(misses) - below)).sum() / true.sum(), area


def value_errors(outputs: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """`[N, K]` absolute errors, and NaN where the truth is missing.

    Without an answer it is the distance to the farthest true value, or the largest error if that is more. It is
    infinite if nothing has an answer.
    """
    truth = truth.astype(float)
    errors, answered = abs(outputs - truth), np.isfinite(outputs).all(1, keepdims=True)
    low, high = (extreme.reduce(truth, initial=np.nan) for extreme in (np.fmin, np.fmax))
    largest = np.fmax.reduce(errors[answered[:, 0]], initial=0 if answered.any() else np.inf)
    return np.where(answered, errors, np.maximum(np.maximum(truth - low, high - truth), largest))


def of_values(names: list[str], outputs: np.ndarray, truth: np.ndarray) -> pa.Table:
    truth, known = truth.astype(float), ~np.isnan(truth)
    count, errors = known.sum(0), value_errors(outputs, truth)
    with np.errstate(invalid="ignore", divide="ignore"):
        squares, spread = np.nansum(errors**2, 0), np.nansum((truth - np.nansum(truth, 0) / count) ** 2, 0)
        columns = {"mae": np.nansum(errors, 0) / count, "rmse": np.sqrt(squares / count)}
        columns["r2"] = np.where(spread, 1 - squares / spread, np.nan)
    return _table(
        {"value": names, "samples": count} | columns | _unanswered(known[~np.isfinite(outputs).all(1)].sum(0))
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
    worst = np.where(np.isnan(outputs).any(1), 0, worst)  # there is no answer to show
    rows = np.argsort(-worst, kind="stable")[: np.count_nonzero(worst)]
    return rows, columns[rows]
