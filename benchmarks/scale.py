"""Time and memory at sizes beyond ImageNet: planning, indexing, workers and retrieval scores."""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import psutil
import torch

import datamodules as d
import harness
import starts
from datamodules.samplers.feeds import TrainingFeed
from datamodules.samplers.plan import Job, Shape
from datamodules.world import World

SAMPLERS = {
    "shuffle": d.ShuffleSampler(),
    "multi_scale": d.MultiScaleSampler(),
    "repeated": d.RepeatedSampler(),
    "balanced": d.BalancedSampler(),
    "weighted": d.WeightedSampler(),
}
FILES, ROWS = 1_300_000, 13_000_000


def plan(name):
    """An epoch of 10 million samples for one rank of 1,024, then a fresh start at its first and last step."""

    def feed():
        labels = np.random.default_rng(0).integers(1000, size=10**7, dtype=np.int32)
        job = Job(labels, np.arange(10**7, dtype=np.int32), 32 * 1024, Shape((224, 224)), 0, devices=1024)
        return TrainingFeed(SAMPLERS[name], job, World(517, 1024))

    def resume(step):
        fresh = feed()
        fresh.resume(fresh.place(5, step))
        next(fresh.works(5, step))

    steps, seconds, peak = harness.cost(lambda: sum(1 for _ in feed().works(5, 0)))
    first, last = (harness.cost(lambda step=step: resume(step))[1] for step in (0, steps - 1))
    return {"seconds": seconds, "peak MB": peak, "resume at first step": first, "at last": last}


def index(data):
    dm = d.ClassificationDataModule(data, cache_dir=Path(data).with_name("cache"))
    count, seconds, peak = harness.cost(lambda: len(dm.paths("train")))
    return {"samples": count, "seconds": seconds, "peak bytes a sample": peak * 1e6 / count}


def worker_memory(data):
    """A worker's private memory through one epoch, in which it reads its share of every page of the table."""
    loader = d.ClassificationDataModule(
        data, batch_size=256, image_size=8, num_workers=2, cache_dir=Path(data).with_name("cache")
    ).train_dataloader()
    marks = {len(loader) // 50: "MB after 2%", len(loader) // 2: "at half", len(loader) - 1: "at the end"}
    return {
        marks[step]: max(child.memory_full_info().uss for child in psutil.Process().children()) / 1e6
        for step, _ in enumerate(loader)
        if step in marks
    }


def score(who):
    """60,000 queries against 60,000 images, in classes of five as in Stanford Online Products."""
    rng, labels = np.random.default_rng(0), np.arange(60_000) // 5
    centres = rng.standard_normal((12_000, 512), np.float32)[labels]
    query, gallery = (
        torch.nn.functional.normalize(torch.from_numpy(centres + 2.2 * rng.standard_normal(centres.shape, np.float32)))
        for _ in range(2)
    )
    del centres
    if who == "peer":
        from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator

        calculator = AccuracyCalculator(
            ("precision_at_1", "mean_average_precision_at_r"), k="max_bin_count", device=torch.device("cpu")
        )
        scores, seconds, peak = harness.cost(lambda: calculator.get_accuracy(query, labels, gallery, labels))
        scores = {"recall@1": scores["precision_at_1"], "MAP@R": scores["mean_average_precision_at_r"]}
    else:
        dm = d.RetrievalDataModule(
            {split: (np.zeros((60_000, 1, 1), np.uint8), labels) for split in ("query", "gallery")}
        )
        measures = ["recall", "MAP@R", "mAP"][: 2 + (who == "ours_with_mAP")]
        scores, seconds, peak = harness.cost(lambda: dm.score(query, gallery, measures=measures))
    return {"seconds": seconds, "peak MB with the embeddings": peak + 2 * query.nbytes / 1e6} | {
        name: scores[name] for name in ("recall@1", "MAP@R")
    }


MEASURES = {function.__name__: function for function in (plan, index, worker_memory, score)}


def report(title, function, argument):
    result = harness.in_own_process("--child", function.__name__, argument)
    print(
        f"{title}: "
        + ", ".join(f"{name} {value:,.0f}" if value > 99 else f"{name} {value:.3g}" for name, value in result.items()),
        flush=True,
    )


def run(part, scratch):
    if part == "planning":
        for name in SAMPLERS:
            report(f"Plan, {name}", plan, name)
    elif part == "indexing":
        starts.make_tree(scratch / "tree", FILES)
        report("Index a tree", index, scratch / "tree")
        for rows in (ROWS // 4, ROWS):
            report("Index a list", index, starts.make_list(scratch / "list.csv", rows, FILES))
        report("Start again", index, scratch / "list.csv")
        report("A worker's private memory", worker_memory, scratch / "tree")
    else:
        for who in ("ours", "peer", "ours_with_mAP"):
            report(f"Score, {who}", score, who)


if __name__ == "__main__":
    parts = ["planning", "indexing", "scoring"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        print(json.dumps(MEASURES[arguments.child[0]](arguments.child[1])))
    else:
        print(harness.machine())
        for part in arguments.parts:
            with tempfile.TemporaryDirectory() as scratch:
                run(part, Path(scratch))
