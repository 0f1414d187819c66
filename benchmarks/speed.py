"""Every speed target, beside the real peers. `docs/performance.md` gives the method."""

import argparse
import functools
import itertools
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import datamodules as d
import harness
import operations
import peers
import starts

TARGETS = {
    "recipe": ("Full recipe, JPEG folder", "timm", 3.2),
    "evaluation": ("Evaluation, JPEG folder", "timm", 2.9),
    "crop": ("Crop and flip, JPEG folder", "DALI on the CPU", 1.8),
    "chunks": ("Crop and flip, JPEG folder", "litData, local chunks", 1),
    "crop_raw": ("Crop and flip, raw cache", "FFCV, raw", 2.7),
    "crop_compact": ("Crop and flip, compact cache", "FFCV, JPEG 90", 2.5),
    "recipe_raw": ("Full recipe, raw cache", "timm", 8),
    "small_training": ("32 px arrays, padded crop and flip", "torchvision", 6),
    "small_evaluation": ("32 px arrays, evaluation", "torchvision", 6),
    "small_transform": ("32 px arrays, your own transform", "torchvision", 0.9),
    "large": ("Full recipe, 12 MP photos", "timm", 4),
    "dino": ("DINO's ten crops, JPEG folder", "torchvision", 2.5),
    "ucf101": ("UCF101 clips", "decord", 2.5),
    "h264": ("H.264 clips", "TorchCodec", 1),
    "h264_raw": ("H.264 clips, raw cache", "TorchCodec", 4),
    "start_list": ("Second start, a million-row list", "our first start", 10),
    "start_shards": ("Second start, 1,000 tar shards", "our first start", 10),
    "start_first": ("First start, a million-row list", "the first release", 3),
}
COUNTED = {"cpu": "Full recipe", "device": 'Full recipe, `decode="device"`'}
RECIPE = {"augment": d.Augment(auto_augment=peers.POLICY, erase_prob=peers.ERASE), "mixup": d.Mixup(**peers.MIXUP)}
UINT8 = {"normalize": False, "channels_last": True}  # as DALI and FFCV lay it out


def ours(folder, split="train", task=d.ClassificationDataModule, **settings):
    dm = task({split: folder}, **{"batch_size": peers.BATCH, "num_workers": peers.WORKERS} | settings)
    loader = getattr(dm, f"{split}_dataloader")()
    return lambda: (batch.inputs for batch in loader)


def large_photos(photos, folder, count=8):
    """4032 x 3024 mosaics of real photos at their own scale, so that every part has real detail."""
    tiles, rng = [Image.open(path).convert("RGB") for path in sorted(photos)], np.random.default_rng(0)
    for number in range(count):
        mosaic = Image.new("RGB", (4032, 3024))
        for corner in np.ndindex(12, 10):
            mosaic.paste(tiles[rng.integers(len(tiles))], (corner[0] * 336, corner[1] * 303))
        mosaic.save(folder / f"{number}.jpg", quality=90)
    return folder.glob("*.jpg")


def faster_timm(folder, training):
    """timm finishes batches either in its workers or in its prefetcher. It gets whichever is quicker here."""
    epochs = [peers.timm_loader(folder, training, prefetcher) for prefetcher in (False, True)]
    return min(epochs, key=lambda epoch: min(harness.time_epoch(epoch)[0] for _ in range(2)))


def small(row, photos):
    images = np.stack([Image.open(path).convert("RGB").resize((32, 32)) for path in sorted(photos)])
    images = np.resize(images, (50 * peers.SMALL_BATCH, 32, 32, 3))
    labels, training = np.arange(len(images)) % 10, row != "small_evaluation"
    own = row == "small_transform"
    how = {"transform": peers.small_transform(True)} if own else {"augment": d.Augment(crop="padded"), "image_size": 32}
    epoch = ours((images, labels), "train" if training else "val", batch_size=peers.SMALL_BATCH, **how)
    return epoch, peers.small(images, labels, training)


def count_operations(data):
    print("\n| Work | Batch | Device operations | Uploads | Blocking |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = harness.linked((data / "imagenet-sample").glob("*.JPEG"), 256, Path(scratch, "data"))
        for (decode, work), size in itertools.product(COUNTED.items(), (64, 256)):
            dm = d.ClassificationDataModule(folder, batch_size=size, decode=decode, cache_dir=scratch, **RECIPE)
            print(f"| {work} | {size} | {' | '.join(map(str, operations.count(dm).values()))} |")


def measure(row, data, scratch):
    kind, _, cache = row.partition("_")
    cached = {"cache": cache or None, "cache_dir": scratch / "cache"}
    compare = functools.partial(harness.compare, folder=scratch)
    photos = list((data / "imagenet-sample").glob("*.JPEG"))
    if kind == "start":
        return starts.measure(row, scratch)
    if kind == "small":
        return compare(*small(row, photos))
    if kind in ("ucf101", "h264"):
        source, decode = ("ucf101", peers.by_decord) if kind == "ucf101" else ("kinetics-style", peers.by_torchcodec)
        folder = harness.linked(
            (data / "video" / source).glob("*/*"), 160 if kind == "ucf101" else 40, scratch / "data"
        )
        clip = {"num_frames": peers.FRAMES, "frame_stride": peers.STRIDE, "batch_size": peers.CLIP_BATCH}
        return compare(ours(folder, task=d.VideoDataModule, **clip, **cached), peers.clips(folder, decode))
    if kind == "large":
        folder = harness.linked(large_photos(photos, scratch), 128, scratch / "data")
        return compare(ours(folder, decode="reduced", **RECIPE), faster_timm(folder, True))
    if kind == "dino":
        folder = harness.linked(photos, 6 * peers.BATCH, scratch / "data")
        views = ours(folder, views="dino")
        return compare(lambda: (inputs[-1] for inputs in views()), peers.dino(folder))
    folder = harness.linked(photos, 24 * peers.BATCH, scratch / "data")
    if kind == "recipe":
        return compare(ours(folder, **RECIPE, **cached), faster_timm(folder, True))
    if kind == "evaluation":
        return compare(ours(folder, "val"), faster_timm(folder, False))
    if kind == "chunks":
        return compare(ours(folder, **UINT8), peers.litdata(folder, scratch / "chunks"))
    if not cache:
        return compare(ours(folder, **UINT8), peers.dali(folder))
    peer, payload = peers.ffcv(folder, scratch / "data.beton", "raw" if cache == "raw" else "jpg")
    result = compare(ours(folder, **UINT8, **cached), peer)
    return result | {"disk_mb": [round(size / 1e6, 1) for size in (harness.disk_bytes(scratch / "cache"), payload)]}


def chart(results, path):
    from matplotlib.figure import Figure

    ratios = {row: result["ratio"] for row, result in results.items() if not row.startswith("start")}
    figure = Figure((8, 0.36 * len(ratios) + 0.9), layout="constrained")
    axes = figure.subplots()
    for row, ratio in reversed(ratios.items()):
        bar = axes.barh(f"{TARGETS[row][0]} (vs {TARGETS[row][1]})", ratio, color="#2f6fb3")
        axes.bar_label(bar, [f"{ratio:.1f}x"], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel(f"times the peer's speed, on {harness.machine()}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help="a folder with imagenet-sample/, video/ucf101/ and video/kinetics-style/"
    )
    parser.add_argument("--rows", nargs="+", choices=[*TARGETS, "operations"], default=[*TARGETS, "operations"])
    parser.add_argument("--chart", help="a picture to write")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        torch.set_num_threads(1)  # the workers take both cores, and timm is slower without this
        with tempfile.TemporaryDirectory() as scratch:
            print(json.dumps(measure(arguments.rows[0], arguments.data, Path(scratch))))
        return
    print(f"{harness.machine()}. Pairs are ours / the peer's.\n")
    print("| Work | Peer | Speed-up | Range | Items a second | CPU ms an item | Cap |\n|---|---|---|---|---|---|---|")
    results = {}
    for row in filter(TARGETS.get, arguments.rows):
        results[row] = result = harness.in_own_process(arguments.data, "--child", "--rows", row)
        work, peer, _ = TARGETS[row]
        work += " ({} / {} MB)".format(*result["disk_mb"]) if "disk_mb" in result else ""
        work += " ({} / {} s)".format(*result["seconds"]) if "seconds" in result else ""
        rates = [
            "{:,} / {:,}".format(*result[name]) if name in result else "" for name in ("items_per_second", "cpu_ms")
        ]
        # DALI and FFCV work ahead inside the main process, where their time would count as ours.
        cap = f"{result['cap']:,}" if "cap" in result and not row.startswith("crop") else ""
        cells = work, peer, f"**{result['ratio']}x**", "{} to {}".format(*result["range"]), *rates, cap
        print(f"| {' | '.join(cells)} |", flush=True)
    if "operations" in arguments.rows:
        count_operations(arguments.data)
    missed = [f"{row} (aim {TARGETS[row][2]}x)" for row in results if results[row]["ratio"] < TARGETS[row][2]]
    print(f"\nMissed: {', '.join(missed) or 'none'}")
    if arguments.chart:
        chart(results, arguments.chart)


if __name__ == "__main__":
    main()
