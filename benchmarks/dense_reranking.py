"""k-reciprocal re-ranking on full matrices, as published. The tests and `retrieval.py` compare the library with it.

It follows the paper's equations, with the costs of its authors' code: N by N arrays, a full sort of every row, a loop
over the images, and an inverted index for the Jaccard distance.
"""

import numpy as np
import torch


def squared_distances(points, queries):
    """From three products, as re-identification libraries make it."""

    def between(left, right):
        return torch.addmm(right.square().sum(1), left, right.T, alpha=-2).add_(left.square().sum(1)[:, None]).numpy()

    query, gallery = points[:queries], points[queries:]
    across = between(query, gallery)
    return np.block([[between(query, query), across], [across.T, between(gallery, gallery)]])


def rerank(squared, queries, k1=20, k2=6, original_weight=0.3):
    """`squared` is for the queries, then the gallery. Gives the distance from each query to every image."""
    original = squared / squared.max(1, keepdims=True)
    order = np.argsort(original, axis=1)

    def mutual(image, k):
        near = order[image, : k + 1]
        return near[(order[near, : k + 1] == image).any(1)]

    vectors = np.zeros_like(original)
    for image in range(len(order)):
        own = mutual(image, k1)
        theirs = [mutual(other, round(k1 / 2)) for other in own]
        agreed = [each for each in theirs if 3 * len(np.intersect1d(each, own)) > 2 * len(each)]
        members = np.unique(np.concatenate([own, *agreed]))
        weights = np.exp(-original[image, members])
        vectors[image, members] = weights / weights.sum()
    averaged = np.empty_like(vectors)
    for image, near in enumerate(order[:, :k2]):
        averaged[image] = vectors[near].mean(0)
    holders = [np.flatnonzero(column != 0) for column in averaged.T]
    smaller = np.zeros_like(original[:queries])
    for query in range(queries):
        for column in np.flatnonzero(averaged[query] != 0):
            smaller[query, holders[column]] += np.minimum(averaged[query, column], averaged[holders[column], column])
    return (1 - original_weight) * (1 - smaller / (2 - smaller)) + original_weight * original[:queries]
