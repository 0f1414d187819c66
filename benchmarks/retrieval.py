"""Search, re-ranking and distractors: CPU time on one thread and peak memory, or each refinement's effect on scores.

python benchmarks/retrieval.py reranking    # Market-1501's size; the dense method needs about 10 GB
python benchmarks/retrieval.py million
python benchmarks/retrieval.py effects flowers/
"""

import argparse
import multiprocessing
import resource
import time

import dense_reranking
import numpy as np
import torch

from datamodules import Augment, RetrievalDataModule
from datamodules.search import DatabaseAugmentation, QueryExpansion, Reranking, Whitening
from harness import machine

QUERIES, GALLERY = 3368, 15_913
SEARCHER = RetrievalDataModule("never read")


def people(dimensions):
    """751 people, seen through six cameras. The same structure at any length, of which a plain ranking finds most."""
    rng, count = torch.Generator().manual_seed(0), QUERIES + GALLERY
    parts = [torch.randn(kinds, 64, generator=rng)[torch.randint(kinds, (count,), generator=rng)] for kinds in (751, 6)]
    points = parts[0] + 0.4 * parts[1] + torch.randn(count, 64, generator=rng)
    points = points @ torch.linalg.qr(torch.randn(dimensions, 64, generator=rng))[0].T
    return points.div_(points.norm(dim=1, keepdim=True))


def timed(function, *arguments, **options):
    began = time.process_time()
    return function(*arguments, **options), time.process_time() - began


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def alone(function, *arguments):
    """In a process of its own, so that the peak of memory is its own."""
    with multiprocessing.get_context("spawn").Pool(1, torch.set_num_threads, (1,)) as pool:
        return pool.apply(function, arguments)


def ours(dimensions):
    points = people(dimensions)
    before = peak()
    distances, seconds = timed(SEARCHER.distances, points[:QUERIES], points[QUERIES:], refine=Reranking())
    return distances[::16].numpy(), seconds, peak(), peak() - before


def dense(lengths):
    """Only the matrix depends on the embeddings' length, so the rest runs once."""
    matrix_seconds = {}
    for dimensions in lengths:
        squared = None
        squared, matrix_seconds[dimensions] = timed(dense_reranking.squared_distances, people(dimensions), QUERIES)
    distances, seconds = timed(dense_reranking.rerank, squared, QUERIES)
    return distances[::16, QUERIES:], matrix_seconds, seconds, peak()


def reranking():
    lengths = 512, 2048
    expected, matrix_seconds, rest, memory = alone(dense, lengths)
    print(f"dense: {rest:.1f} s after the distance matrix, {memory:.1f} GB")
    for dimensions in lengths:
        found, seconds, most, added = alone(ours, dimensions)
        whole, differ = matrix_seconds[dimensions] + rest, (np.abs(found - expected) > 1e-4).mean()
        print(
            f"{dimensions} values: {seconds:.1f} s against {whole:.1f} s, {whole / seconds:.1f} times as fast; "
            f"{most:.2f} GB for the process, {added:.2f} GB of it added; {differ:.1e} of the distances differ by 1e-4"
        )


def with_distractors():
    rng, blank = torch.Generator().manual_seed(0), np.zeros((4993, 1, 1, 3), np.uint8)
    dm = RetrievalDataModule({"query": (blank[:70], np.arange(70) % 26), "gallery": (blank, np.arange(4993) % 26)})
    query, gallery, part = (torch.randn(count, 2048, generator=rng) for count in (70, 4993, 10_000))
    before = peak()
    return timed(dm.score, query, gallery, distractors=(part for _ in range(100)))[1], peak() - before


def plain_search():
    gallery = torch.randn(1_000_000, 128)
    before = peak()
    return timed(SEARCHER.search, gallery[:1000], gallery)[1], peak() - before


def million():
    print(
        "70 queries, a million distractors of 2,048 values: {:.1f} s, {:.2f} GB more".format(*alone(with_distractors))
    )
    print("1,000 queries in a million of 128 values: {:.1f} s, {:.2f} GB more".format(*alone(plain_search)))


def effects(folder, name="resnet18.a1_in1k"):
    """Every fifth image of each class is a query."""
    import timm

    model = timm.create_model(name, pretrained=True, num_classes=0)
    dm = RetrievalDataModule(folder, augment=Augment(model=model))
    embeddings, paths = dm.embed_split(model), np.array(dm.paths("gallery"))
    asks, labels = np.arange(len(paths)) % 5 == 0, np.array([path.split("/")[-2] for path in paths])
    dm.data = {role: (paths[r].tolist(), labels[r].tolist()) for role, r in (("query", asks), ("gallery", ~asks))}
    short, blends = Whitening(dimensions=16), [DatabaseAugmentation(), QueryExpansion()]
    print(dm.describe_scores())
    for refine in ([], [Whitening()], [Whitening(dimensions=128)], [short], blends[1:], blends[:1], [Reranking()],
                   [Reranking(k1=60, k2=15)], [short, *blends], [short, *blends, Reranking(k1=60, k2=15)]):  # fmt: skip
        scores = dm.score(embeddings[asks], embeddings[~asks], refine=refine)
        print(f"| `{refine}` | {100 * scores['mAP']:.1f} | {100 * scores['recall@1']:.1f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=["reranking", "million", "effects"])
    parser.add_argument("arguments", nargs="*", help="for effects: the class folders, and perhaps a timm model")
    chosen = parser.parse_args()
    print(machine())
    globals()[chosen.name](*chosen.arguments)
