"""An epoch from remote shards beside `webdataset`, from nothing stored to the last batch.

Both take a random crop to 224 px, bicubic, and a flip, and give uint8 images with their captions, from two workers.
"""

import argparse
import contextlib
import functools
import io
import itertools
import json
import os
import random
import resource
import statistics
import tarfile
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import aiohttp  # noqa: F401  (no import is timed, on either side)
import pandas  # noqa: F401  (pyarrow imports it at its first use)
import pyarrow as pa
import pyarrow.parquet
import s3fs  # noqa: F401
import torch
import webdataset
from shard_servers import Served
from torchvision.io import decode_image
from torchvision.transforms import v2

import harness
from datamodules import Augment, ImageTextDataModule, ShardSampler
from peers import BATCH, SIZE, WORKERS

PHOTOS = {"small": "flowers", "imagenet": "imagenet-sample"}
SPEED, REQUESTS, BYTES = 2.5, 6, 1.1
PARQUET_IMAGES = 300
COLUMNS = ["Photos", "Server", "Shards", "Speed-up", "Range", "Images a second", "CPU ms an image", "First batch, s"]
COLUMNS += ["Requests a shard", "Bytes over data"]


def write_shards(photos, folder, shards, samples):
    """As img2dataset writes them: `tar/` with sidecars, `bare/` without, and the same samples in `parquet/`."""
    rng, images = random.Random(0), [path.read_bytes() for path in sorted(photos)]
    for name in "tar", "bare", "parquet":
        (folder / name).mkdir()
    for number in range(shards):
        stem, keys = f"{number:05}", [f"{number:05}{row:04}" for row in range(samples)]
        rows = [{"key": key, "caption": f"photo number {key}", "status": "success"} for key in keys]
        jpegs = [rng.choice(images) + key.encode() for key in keys]  # no two alike, or Parquet would store one
        with tarfile.open(folder / "tar" / f"{stem}.tar", "w") as tar:
            for row, jpeg in zip(rows, jpegs):
                for ending, data in ("jpg", jpeg), ("json", json.dumps(row).encode()), ("txt", row["caption"].encode()):
                    member = tarfile.TarInfo(f"{row['key']}.{ending}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
        os.link(folder / "tar" / f"{stem}.tar", folder / "bare" / f"{stem}.tar")
        table = pa.Table.from_pylist(rows)
        pyarrow.parquet.write_table(table, folder / "tar" / f"{stem}.parquet")
        (folder / "tar" / f"{stem}_stats.json").write_text(json.dumps({"count": samples, "successes": samples}))
        table = table.append_column("jpg", pa.array(jpegs))
        pyarrow.parquet.write_table(table, folder / "parquet" / f"{stem}.parquet", row_group_size=100)


def ours(pattern, options, most=None, **sampler):
    with tempfile.TemporaryDirectory() as cache:
        dm = ImageTextDataModule(
            {"train": pattern},
            sampler=ShardSampler(drop_last=False, **sampler),
            augment=Augment(crop="resized", hflip=0.5, scale=(0.08, 1), interpolation="bicubic"),
            image_size=SIZE,
            batch_size=BATCH,
            num_workers=WORKERS,
            normalize=False,
            storage_options=options,
            cache_dir=cache,
        )
        with contextlib.closing(dm.train_dataloader()) as loader:
            yield from (batch.inputs for batch in itertools.islice(loader, most))


def peer(urls, decoder):
    crop = v2.RandomResizedCrop(SIZE, interpolation=v2.InterpolationMode.BICUBIC)
    transform = v2.Compose([crop, v2.RandomHorizontalFlip(), v2.PILToTensor()])
    data = webdataset.WebDataset(urls, shardshuffle=len(urls), select_files=lambda name: not name.endswith(".json"))
    data = data.shuffle(1000).decode(decoder).to_tuple("jpg", "txt").map_tuple(transform, None).batched(BATCH)
    yield from (inputs for inputs, _ in webdataset.WebLoader(data, batch_size=None, num_workers=WORKERS))


def by_torchvision(key, data):
    return decode_image(torch.frombuffer(data, dtype=torch.uint8), "RGB") if key.endswith("jpg") else None


def _timed(epoch):
    def cpu():
        return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))

    used, began, first, images = cpu(), time.perf_counter(), None, 0
    for inputs in epoch():
        assert (inputs.shape[1:], inputs.dtype) == ((3, SIZE, SIZE), torch.uint8)
        first, images = first or time.perf_counter() - began, images + len(inputs)
    rate, cpu_ms = images / (time.perf_counter() - began), 1000 * (cpu() - used) / images
    return {"images": images, "rate": rate, "first": first, "cpu_ms": cpu_ms}


def measure(server, epoch):
    """In a new process, which has no connection and remembers nothing."""
    server.take_totals()
    with ProcessPoolExecutor(1, get_context("fork")) as process:
        found = process.submit(_timed, epoch).result()
    return found | dict(zip(("requests", "bytes"), server.take_totals()))


def compare(server, folder, layouts, shards, rounds):
    """Each layout's table cells, and the aims that it misses. The peer reads the tars, with its quicker decoder."""
    urls = [f"{server.url}/tar/{number:05}.tar" for number in range(shards)]
    decoders = [functools.partial(peer, urls, decoder) for decoder in ("pil", by_torchvision)]
    epochs = {"peer": min(decoders, key=lambda epoch: measure(server, epoch)["cpu_ms"])}
    endings = {layout: "parquet" if layout == "parquet" else "tar" for layout in layouts}
    for layout, ending in endings.items():
        pattern = f"{server.place}/{layout}/{{00000..{shards - 1:05}}}.{ending}"
        epochs[layout] = functools.partial(ours, pattern, server.options)
    trials = [{name: measure(server, epoch) for name, epoch in epochs.items()} for _ in range(rounds)]
    assert len({each["images"] for trial in trials for each in trial.values()}) == 1
    for layout, ending in endings.items():
        own, other = (
            {fact: statistics.median(trial[name][fact] for trial in trials) for fact in trials[0][name]}
            for name in (layout, "peer")
        )
        ratios = [trial[layout]["rate"] / trial["peer"]["rate"] for trial in trials]
        ratio, requests = statistics.median(ratios), own["requests"] / shards
        share = own["bytes"] / sum(path.stat().st_size for path in (folder / layout).glob(f"*.{ending}"))
        cells = [f"**{ratio:.2f}x**", f"{min(ratios):.2f} to {max(ratios):.2f}"]
        for fact, form in ("rate", ",.0f"), ("cpu_ms", ".2f"), ("first", ".2f"):
            cells.append(f"{own[fact]:{form}} / {other[fact]:{form}}")
        missed = {"speed": ratio < SPEED, "requests": requests > REQUESTS, "bytes": share > BYTES}
        yield layout, [*cells, f"{requests:.1f}", f"{share:.3f}"], list(filter(missed.get, missed))


def parquet_bytes(server, folder, shards):
    """A few shuffled images, with the default sampler and with one shard open at a time."""
    pattern = f"{server.place}/parquet/{{00000..{shards - 1:05}}}.parquet"
    size = sum(path.stat().st_size for path in (folder / "parquet").iterdir())
    for sampler in {}, {"lanes": 1, "window": 1}:
        found = measure(server, functools.partial(ours, pattern, None, -(-PARQUET_IMAGES // BATCH), **sampler))
        what = f"{found['images']} images of {size / 1e6:.0f} MB of Parquet, {sampler or 'by default'}"
        yield f"{what}: {found['bytes'] / 1e6:.0f} MB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="has flowers/ and imagenet-sample/")
    parser.add_argument("--photos", nargs="+", choices=PHOTOS, default=["small"])
    parser.add_argument("--servers", nargs="+", choices=["http", "s3"], default=["http", "s3"])
    parser.add_argument("--layouts", nargs="+", choices=["tar", "bare", "parquet"], default=["tar", "bare", "parquet"])
    parser.add_argument("--shards", type=int, default=20)
    parser.add_argument("--samples", type=int, default=200, help="in each shard")
    parser.add_argument("--latency", type=float, default=0.02, help="seconds")
    parser.add_argument("--rounds", type=int, default=5)
    arguments, missed, notes = parser.parse_args(), [], []
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_DEFAULT_REGION="us-east-1", no_proxy="127.0.0.1")
    print(f"{harness.machine()}. Pairs are ours / webdataset's.\n")
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|", flush=True)
    for photos in arguments.photos:
        with tempfile.TemporaryDirectory() as scratch:
            files = (path for path in (arguments.data / PHOTOS[photos]).rglob("*") if path.suffix in (".jpg", ".JPEG"))
            write_shards(files, folder := Path(scratch), arguments.shards, arguments.samples)
            for kind in arguments.servers:
                with contextlib.closing(Served(kind, folder, arguments.latency)) as server:
                    rows = compare(server, folder, arguments.layouts, arguments.shards, arguments.rounds)
                    for layout, cells, aims in rows:
                        print(f"| {' | '.join([photos, kind, layout, *cells])} |", flush=True)
                        missed += [f"{aim} of {photos} {kind} {layout}" for aim in aims]
                    if kind == "http" and "parquet" in arguments.layouts:
                        notes += parquet_bytes(server, folder, arguments.shards)
    print("", *notes, f"Missed: {', '.join(missed) or 'none'}", sep="\n")


if __name__ == "__main__":
    main()
