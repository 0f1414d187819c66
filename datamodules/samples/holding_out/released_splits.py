"""The migration of checkpoints that do not list what they held out. It divides the data as their release did.

Nothing here may change: the result is checked against the checkpoint's digest, and stored as a list from then on.
"""

import itertools
import os
import posixpath
import re

import numpy as np

from datamodules.samples.datasets import Items
from datamodules.samples.holding_out.division import Division, Pool
from datamodules.samples.holding_out.grouping import group_names, joined, numbered
from datamodules.samples.request import Request
from datamodules.samples.table import Paths, Samples, iter_keys
from datamodules.seeds import generator
from datamodules.storage.stores import hash_keys

_VALUE_BINS = 20
_UCF101_GROUP = r"v_[A-Za-z]+_g\d\d(?=_c\d\d)"


def held_out(pool: Pool, division: Division, request: Request) -> np.ndarray:
    if division.folds:
        groups = _groups(pool.table, division, request)
        return _folds(division.labelled(pool.table), division.folds, groups) == division.fold
    tables = [pool.table] if division.group_by else pool.sets.values()
    return np.concatenate([_share(t, division, _groups(t, division, request), request) for t in tables])


def _groups(table: Samples, division: Division, request: Request) -> np.ndarray | None:
    group_by = division.group_by or (_recording if request.video else None)
    groups = numbered(group_names(table, group_by)) if group_by else None
    more = numbered(Paths(table)) if request.windows else table.first_labels if division.whole_classes else None
    return (
        more
        if groups is None
        else groups
        if more is None
        else joined(*((groups, more) if request.video else (more, groups)))
    )


def _recording(path: str) -> str:
    match = re.match(_UCF101_GROUP, posixpath.basename(path))
    return match[0] if match else path


def _share(table: Samples, division: Division, groups: np.ndarray | None, request: Request) -> np.ndarray:
    groups = np.arange(len(table)) if groups is None else groups
    if division.whole_classes:
        classes = np.array(sorted(table.used_labels(), key=table.names.__getitem__))
        count = min(max(round(len(classes) * division.share), 2), len(classes) - 2)
        return np.isin(groups, groups[np.isin(table.first_labels, generator("split").permutation(classes)[:count])])
    _, first, group_of = np.unique(groups, return_index=True, return_inverse=True)
    mixed = request.windows and np.unique([groups, table.first_labels], axis=1).shape[1] > len(first)
    labels = (table.first_labels[first] + 1) * (not mixed)
    order = generator("split").permutation(len(first))
    order = order[np.argsort(labels[order], kind="stable")]
    counts = np.bincount(labels)
    held_counts = np.minimum(np.maximum(np.floor(counts * division.share + 0.5), 1), counts - 1)
    held = np.zeros(len(order), bool)
    held[order] = np.arange(len(order)) - np.repeat(np.cumsum(counts) - counts, counts) < np.repeat(held_counts, counts)
    return held[group_of]


def _folds(table: Samples, count: int, groups: np.ndarray | None) -> np.ndarray:
    in_memory = any(isinstance(store, Items) for store in table.stores)
    keys = (os.fsencode("/".join(p.split(os.sep)[-2:])) for p in Paths(table)) if in_memory else iter_keys(table.keys)
    hashes = hash_keys(keys)
    if groups is not None:  # each takes its lowest hash, which no reordering changes
        groups = np.unique(groups, return_inverse=True)[1]
        lowest = np.full(groups.max() + 1, hashes.max())
        np.minimum.at(lowest, groups, hashes)
        hashes = lowest[groups]
    _, groups, sizes = np.unique(hashes, return_inverse=True, return_counts=True)
    strata = _strata(table, min(len(sizes) // (2 * count) + 1, _VALUE_BINS))
    if len(sizes) == len(table):
        folds = np.empty(len(table), np.int64)
        folds[np.lexsort((groups, strata))] = np.arange(len(table)) % count
        return folds
    return _dealt(groups, sizes, strata, count)[groups]


def _strata(table: Samples, bins: int) -> np.ndarray:
    """A row's class, its rarest class, or the bin of its first value."""
    if table.values is not None:
        values = table.values if table.values.ndim == 1 else table.values[:, 0]
        known = np.sort(values[~np.isnan(values)])
        return np.where(np.isnan(values), 0, 1 + known.searchsorted(values) * bins // max(len(known), 1))
    counts = table.label_counts().tolist()
    rarest = sorted(range(len(table.names)), key=lambda label: (counts[label], table.names[label]))
    ranks = np.append(np.argsort(rarest), len(rarest)).astype(np.int64)[table.labels]
    return ranks if ranks.ndim == 1 else ranks.min(1)


def _dealt(groups: np.ndarray, sizes: np.ndarray, strata: np.ndarray, count: int) -> np.ndarray:
    """Each group's fold. The largest go first, each to the fold that has least of its classes and of all rows."""
    totals = np.bincount(strata)
    pairs, amounts = np.unique(groups * len(totals) + strata, return_counts=True)
    classes = pairs % len(totals)
    shares = amounts / totals[classes]
    spans = list(itertools.pairwise((pairs // len(totals)).searchsorted(np.arange(len(sizes) + 1)).tolist()))
    held, rows, folds = np.zeros((count, len(totals))), np.zeros(count), np.empty(len(sizes), np.int64)
    for place, group in enumerate(np.argsort(-sizes, kind="stable").tolist()):
        own, share = slice(*spans[group]), sizes[group] / len(groups)
        costs = (held[:, classes[own]] * shares[own]).sum(1) / len(totals) + rows * share
        folds[group] = fold = place if place < count else costs.round(14).argmin()
        held[fold, classes[own]] += shares[own]
        rows[fold] += share
    return folds
