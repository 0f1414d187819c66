"""ShardSampler's order: how well it mixes shards that are sorted by class, and what 400 million samples cost to start.

python benchmarks/shard_order.py mixing
python benchmarks/shard_order.py start
"""

import argparse
import http.server
import io
import json
import multiprocessing
import re
import resource
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image

from datamodules import ClassificationDataModule, ShardSampler
from datamodules.samplers.plan import Job, Runs, Shape
from datamodules.world import World

CHOICES = (1, 4), (8, 4), (16, 4), (64, 1), (64, 2), (64, 4), (64, 8), (128, 4), (256, 1)
CLASSES, SHARDS, DEVICES = 1000, 1024, 8


def batches(choice, per_shard, size, epoch):
    """Of rows. Without a choice of lanes and window, they are shuffled freely."""
    total = SHARDS * per_shard
    if choice is None:
        return np.random.default_rng(epoch).permutation(total)[: total // size * size].reshape(-1, size)
    shards = Runs(np.arange(SHARDS) * per_shard, np.full(SHARDS, per_shard))
    plan = ShardSampler(lanes=choice[0], window=choice[1]).make_plan(Job(np.zeros(0), shards, size, Shape((1, 1)), 0))
    return np.array([plan.step(epoch, step).indices for step in range(len(plan))])


def distinct(labels):
    return 1 + (np.diff(np.sort(labels)) > 0).sum(1).mean()


def accuracy(choice, labels, epochs=2, size=256):
    """Of a linear classifier of points around a centre for each class, by SGD with a cosine schedule."""
    generator = torch.Generator().manual_seed(0)
    centres, labels = torch.randn(CLASSES, 16, generator=generator), torch.from_numpy(labels)
    tested = torch.arange(20 * CLASSES) % CLASSES
    points, tests = (centres[each] + 0.6 * torch.randn(len(each), 16, generator=generator) for each in (labels, tested))
    torch.manual_seed(0)
    model = torch.nn.Linear(16, CLASSES)
    optimizer = torch.optim.SGD(model.parameters(), 2, momentum=0.9)
    steps = np.concatenate([batches(choice, len(labels) // SHARDS, size, epoch) for epoch in range(epochs)])
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(steps))
    for rows in steps:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(points[rows]), labels[rows]).backward()
        optimizer.step()
        schedule.step()
    return (model(tests).argmax(1) == tested).float().mean().item()


def mixing(_):
    """ImageNet's size for the counts of classes, and a tenth of it for training."""
    print("| `lanes` | `window` | Classes in 1,024 | In a device's 128 | Accuracy, sorted | Accuracy, shuffled |")
    ordered = np.arange(SHARDS * 125) * CLASSES // (SHARDS * 125)
    for choice in (*CHOICES, None):
        labels = batches(choice, 1250, 1024, 0) * CLASSES // (SHARDS * 1250)
        counts = [f"{distinct(each):.0f}" for each in (labels, labels.reshape(-1, 1024 // DEVICES))]
        shuffled = (
            accuracy(choice, np.random.default_rng(0).permutation(ordered))
            if choice in ((1, 4), (64, 4), None)
            else None
        )
        scores = [f"{each:.1%}" if each else "" for each in (accuracy(choice, ordered), shuffled)]
        print("| " + " | ".join([*map(str, choice or ("free shuffle", "")), *counts, *scores]) + " |", flush=True)


def make_tar(count):
    """With a tiny image and a caption for each sample."""
    Image.new("RGB", (16, 16)).save(image := io.BytesIO(), "JPEG")
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
        for at in range(count):
            for ending, data in ("jpg", image.getvalue()), ("txt", b"a photograph of something, with a usual caption"):
                info = tarfile.TarInfo(f"{at:09}.{ending}")
                info.size = len(data)
                tar.addfile(info, io.BytesIO(data))
    return file.getvalue()


def serve(shards, latency, pipe):
    """Every shard is one of three tars, so that 400 million samples need no disk."""
    counts = 9_000, 10_000, 11_000
    tars = list(map(make_tar, counts))
    page = "".join(f'<a href="{at:05}{end}">.</a>' for at in range(shards) for end in (".tar", "_stats.json")).encode()

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def log_message(self, *_):
            pass

        def do_GET(self):
            time.sleep(latency)
            status, body = (200, page) if self.path.rstrip("/") == "/data" else (404, b"")
            if name := re.fullmatch(r"/data/(\d+)(\.tar|_stats\.json)", self.path):
                kind = int(name[1]) % len(counts)
                status, body = 200, tars[kind] if name[2] == ".tar" else b'{"successes": %d}' % counts[kind]
            self.send_response(status)
            for header in (
                ("Content-Length", len(body)),
                ("ETag", '"1"'),
                ("Content-Type", "x/y" if name else "text/html"),
            ):
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 128

        def handle_error(self, *_):
            """Clients hang up."""

    pipe.send((server := Server(("127.0.0.1", 0), Handler)).server_port)
    server.serve_forever()


def start(args):
    here, there = multiprocessing.Pipe()
    server = multiprocessing.get_context("fork").Process(
        target=serve, args=(args.shards, args.latency, there), daemon=True
    )
    server.start()
    url = f"http://127.0.0.1:{here.recv()}/data"
    with tempfile.TemporaryDirectory() as cache:
        for case in "count", "first_batch", "resume":
            subprocess.run([sys.executable, __file__, "one", case, url, cache, str(args.devices)], check=True)
            for copy in Path(cache).glob("*-shards-*/*"):  # each case is a node that has no shard yet
                copy.unlink()


def one(args):
    """One rank, with eight to a node. Time and memory are counted from the end of the imports."""
    began, worked, before = time.perf_counter(), time.process_time(), psutil.Process().memory_info().rss
    settings = {"target": "none", "batch_size": 512, "image_size": 16, "num_workers": 0, "cache_dir": args.cache}
    dm = ClassificationDataModule(args.url, sampler=ShardSampler(), **settings)
    dm.planner.find_world = lambda: World(args.devices // 2, args.devices, max(args.devices // 8, 1))
    dm.summary()
    loader = dm.train_dataloader()
    if args.case == "resume":
        state, step = loader.state_dict(), len(loader) * 3 // 4
        loader.load_state_dict(
            state | {"place": state["place"] | {"steps": [step], "positions": [step * 512 * args.devices]}}
        )
    if args.case != "count":
        next(iter(loader))
        dm.state_dict()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    found = {"case": args.case, "samples": len(dm.paths("train")), "s": round(time.perf_counter() - began, 1)}
    print(json.dumps(found | {"cpu_s": round(time.process_time() - worked, 1), "peak_MB": peak >> 20}), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = {}
    subparsers = parser.add_subparsers(required=True)
    for action in mixing, start, one:
        commands[action] = subparsers.add_parser(action.__name__)
        commands[action].set_defaults(action=action)
    commands[start].add_argument("--shards", type=int, default=40_000)
    commands[start].add_argument("--devices", type=int, default=64)
    commands[start].add_argument("--latency", type=float, default=0.02, help="seconds for each request")
    for name in "case", "url", "cache":
        commands[one].add_argument(name)
    commands[one].add_argument("devices", type=int)
    args = parser.parse_args()
    torch.set_num_threads(1)
    args.action(args)


if __name__ == "__main__":
    main()
