"""Every speed target, beside the real peers. `docs/performance.md` gives the method."""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import harness
import loaders
import operations
import peers
import starts
from datamodules import compiled

TARGETS = {
    "recipe": ("Full recipe, JPEG folder", "timm", 4.7),
    "evaluation": ("Evaluation, JPEG folder", "timm", 4.2),
    "recipe_flowers": ("Full recipe, small JPEGs", "timm", 4.7),
    "evaluation_flowers": ("Evaluation, small JPEGs", "timm", 4.2),
    "crop": ("Crop and flip, JPEG folder", "DALI on the CPU", 3),
    "chunks": ("Crop and flip, JPEG folder", "litData, local chunks", 1),
    "crop_raw": ("Crop and flip, raw cache", "FFCV, raw", 2.7),
    "crop_compact": ("Crop and flip, compact cache", "FFCV, JPEG 90", 2.5),
    "recipe_raw": ("Full recipe, raw cache", "timm", 9),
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
EARLIER = "d001a9b"
"""The release that no row may be slower than."""
GAINS = {"recipe": 1.4, "evaluation": 1.4}
HEADLINES = "recipe", "evaluation", "recipe_raw"
COUNTED = {"cpu": "Full recipe", "device": 'Full recipe, `decode="device"`'}
RECIPE = {"augment": {"auto_augment": peers.POLICY, "erase_prob": peers.ERASE}, "mixup": peers.MIXUP}
UINT8 = {"normalize": False, "channels_last": True}  # as DALI and FFCV lay it out
ours = loaders.Ours


def large_photos(photos, folder, count=8):
    """4032 x 3024 mosaics of real photos at their own scale, so that every part has real detail."""
    tiles, rng = [Image.open(path).convert("RGB") for path in sorted(photos)], np.random.default_rng(0)
    for number in range(count):
        mosaic = Image.new("RGB", (4032, 3024))
        for corner in np.ndindex(12, 10):
            mosaic.paste(tiles[rng.integers(len(tiles))], (corner[0] * 336, corner[1] * 303))
        mosaic.save(folder / f"{number}.jpg", quality=90)
    return folder.glob("*.jpg")


def timm_loaders(folder, training):
    """timm finishes batches either in its workers or in its prefetcher. It gets whichever is quicker here."""
    return [peers.timm_loader(folder, training, prefetcher) for prefetcher in (False, True)]


def small(row, photos, compare):
    images = np.stack([Image.open(path).convert("RGB").resize((32, 32)) for path in sorted(photos)])
    images = np.resize(images, (50 * peers.SMALL_BATCH, 32, 32, 3))
    labels, training = np.arange(len(images)) % 10, row != "small_evaluation"
    own = row == "small_transform"
    how = {"transform": peers.small_transform(True)} if own else {"augment": {"crop": "padded"}, "image_size": 32}
    peer = peers.small(images, labels, training)
    return compare(peer, (images, labels), "train" if training else "val", batch_size=peers.SMALL_BATCH, **how)


def count_operations(data):
    print("\n| Work | Batch | Device operations | Uploads | Blocking |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = harness.linked((data / "imagenet-sample").glob("*.JPEG"), 256, Path(scratch, "data"))
        for (decode, work), size in itertools.product(COUNTED.items(), (64, 256)):
            dm = loaders.build(folder, batch_size=size, decode=decode, cache_dir=scratch, **RECIPE)
            print(f"| {work} | {size} | {' | '.join(map(str, operations.count(dm).values()))} |")


def measure(row, data, scratch, releases, rounds):
    def compare(peer, *arguments, **settings):
        for release, cache in zip(releases, ("cache", "earlier-cache")):
            release.ask("open", arguments, settings | {"cache_dir": scratch / cache})
        own = ours(*arguments, **settings, cache_dir=scratch / "cache")
        result = harness.compare(own, peer, scratch, rounds, releases)
        own.loader.close()
        for release in releases:
            release.ask("close")
        return result

    kind, _, variant = row.partition("_")
    cache = variant if variant in ("raw", "compact") else None
    photos = list(data.glob("flowers/*/*.jpg" if variant == "flowers" else "imagenet-sample/*.JPEG"))
    if kind == "start":
        first = variant == "first" and loaders.check_out(starts.FIRST_RELEASE, scratch / "release")
        return starts.measure(row, scratch, max(rounds // 3, 1), first)
    if kind == "small":
        return small(row, photos, compare)
    if kind in ("ucf101", "h264"):
        source, decode = ("ucf101", peers.by_decord) if kind == "ucf101" else ("kinetics-style", peers.by_torchcodec)
        folder = harness.linked((data / "video" / source).glob("*/*"), 80 if kind == "ucf101" else 40, scratch / "data")
        clip = {"num_frames": peers.FRAMES, "frame_stride": peers.STRIDE, "batch_size": peers.CLIP_BATCH}
        return compare(peers.clips(folder, decode), folder, task="VideoDataModule", cache=cache, **clip)
    if kind == "large":
        folder = harness.linked(large_photos(photos, scratch), 128, scratch / "data")
        return compare(timm_loaders(folder, True), folder, decode="reduced", **RECIPE)
    if kind == "dino":
        folder = harness.linked(photos, 2 * peers.BATCH, scratch / "data")
        return compare(peers.dino(folder), folder, views="dino")
    folder = harness.linked(photos, 24 * peers.BATCH, scratch / "data")
    if kind == "recipe":
        return compare(timm_loaders(folder, True), folder, cache=cache, **RECIPE)
    if kind == "evaluation":
        return compare(timm_loaders(folder, False), folder, "val")
    if kind == "chunks":
        return compare(peers.litdata(folder, scratch / "chunks"), folder, **UINT8)
    if not cache:
        return compare(peers.dali(folder), folder, **UINT8)
    peer, payload = peers.ffcv(folder, scratch / "data.beton", "raw" if cache == "raw" else "jpg")
    result = compare(peer, folder, cache=cache, **UINT8)
    return result | {"disk_mb": [round(size / 1e6, 1) for size in (harness.disk_bytes(scratch / "cache"), payload)]}


def measure_apart(row, data, releases, rounds):
    """In a forked process, so that no row inherits another's memory or threads. None if it fails."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "result.json")

        def run():
            os.dup2(2, 1)  # what the peers print stays out of the table
            file.write_text(json.dumps(measure(row, data, Path(scratch), releases, rounds)))

        (child := multiprocessing.get_context("fork").Process(target=run)).start()
        child.join()
        return json.loads(file.read_text()) if file.exists() else None


def table_row(row, result):
    work, peer, _ = TARGETS[row]
    work += " ({} / {} MB)".format(*result["disk_mb"]) if "disk_mb" in result else ""
    work += " ({} / {} s)".format(*result["seconds"]) if "seconds" in result else ""
    rates, cpu, memory = (
        "{:,} / {:,}".format(*result[name]) if name in result else ""
        for name in ("items_per_second", "cpu_ms", "worker_mb")
    )
    # DALI and FFCV work ahead inside the main process, where their time would count as ours.
    cap = f"{result['cap']:,}" if "cap" in result and not row.startswith("crop") else ""
    gain = "{}x ({} to {})".format(result["earlier"]["ratio"], *result["earlier"]["range"]) if memory else ""
    cells = work, peer, f"**{result['ratio']}x**", "{} to {}".format(*result["range"]), rates, cpu, cap, gain, memory
    return f"| {' | '.join(cells)} |"


def misses(row, result):
    if result is None:
        yield f"{row} (it failed)"
        return
    if result["ratio"] < TARGETS[row][2]:
        yield f"{row} (aim {TARGETS[row][2]}x)"
    if "earlier" in result and result["earlier"]["ratio"] < (gain := GAINS.get(row.removesuffix("_flowers"), 1)):
        yield f"{row} (aim {gain}x {EARLIER})"
    if "earlier" in result and result["worker_mb"][0] > 1.1 * result["worker_mb"][1]:
        yield f"{row} (a worker's memory)"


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
    parser.add_argument("data", type=Path, help="has imagenet-sample/, flowers/, video/ucf101/, video/kinetics-style/")
    parser.add_argument("--rows", nargs="+", choices=[*TARGETS, "operations"], default=[*TARGETS, "operations"])
    parser.add_argument("--quick", action="store_true", help="three rounds for the headline rows, and two for the rest")
    parser.add_argument("--chart", help="a picture to write")
    arguments, results = parser.parse_args(), {}
    torch.set_num_threads(1)  # the workers take both cores, and timm is slower without this
    print(f"{harness.machine()}; {compiled.describe()}. Pairs are ours / the peer's, or for memory / {EARLIER}'s.\n")
    names = (
        "Work",
        "Peer",
        "Speed-up",
        "Range",
        "Items a second",
        "CPU ms an item",
        "Cap",
        f"Over {EARLIER}",
        "Worker MB",
    )
    print(f"| {' | '.join(names)} |\n{'|---' * len(names)}|", flush=True)
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.closing(loaders.Release(Path(compiled.__file__).parent.parent)) as today,
        contextlib.closing(loaders.Release(loaders.installed(EARLIER, Path(scratch)))) as earlier,
    ):
        releases = today, earlier
        for row in filter(TARGETS.get, arguments.rows):
            rounds = (3 if row in HEADLINES else 2) if arguments.quick else harness.ROUNDS
            results[row] = measure_apart(row, arguments.data, releases, rounds)
            if results[row]:
                print(table_row(row, results[row]), flush=True)
    if "operations" in arguments.rows:
        count_operations(arguments.data)
    print(f"\nMissed: {', '.join(each for item in results.items() for each in misses(*item)) or 'none'}")
    if arguments.chart:
        chart({row: result for row, result in results.items() if result}, arguments.chart)


if __name__ == "__main__":
    main()
