"""A 256 px tile of a 4096 px TIFF, against rasterio's window: `python benchmarks/tiles.py`.

Both read the same places, which do not follow the file's own tiles, and must give the same pixels. A worker of ours
keeps a few hundred tiled files open, while a dataset around rasterio usually opens the file for each tile.
"""

import statistics
import tempfile
import time
import warnings
from pathlib import Path

import cv2
import numpy as np
import psutil
import rasterio
import tifffile

import harness
from datamodules import Pixels
from datamodules.decoding.media import Box
from datamodules.decoding.scenes import Scene, open_scene
from datamodules.storage.stores import LocalFiles

SIDE, TILE, READS, ROUNDS = 4096, 256, 16, 5
TILED = {"tile": (256, 256), "compression": "zlib"}
ROWS = {
    "tiled, deflate": TILED,
    "tiled, LZW": TILED | {"compression": "lzw", "predictor": True},
    "tiled, uncompressed": {"tile": (256, 256)},
    "striped, deflate": {"rowsperstrip": 16, "compression": "zlib"},
}


def scene():
    """Smooth colour with grain, which deflate shrinks about as little as a photo."""
    rng = np.random.default_rng(0)
    smooth = cv2.resize(rng.integers(20, 220, (64, 64, 3), np.uint8), (SIDE, SIDE), interpolation=cv2.INTER_LINEAR)
    return smooth + rng.integers(0, 6, smooth.shape, np.uint8)


def ours(path, boxes):
    opened = Scene(open_scene(LocalFiles(str(path.parent)), path.name, Pixels(), in_order=False))
    return [opened.cut(box).pixels for box in boxes]


def theirs(path, boxes):
    with rasterio.open(path) as file:
        windows = (((box.top, box.top + TILE), (box.left, box.left + TILE)) for box in boxes)
        return [file.read(window=window).transpose(1, 2, 0) for window in windows]


def cost(read, path, boxes, together):
    """For a tile: milliseconds of the clock and of CPU, and MB read."""
    clocks = time.perf_counter, time.process_time, lambda: psutil.Process().io_counters().read_chars / 1e9
    before = [clock() for clock in clocks]
    for first in range(0, len(boxes), together):
        read(path, boxes[first : first + together])
    return [(clock() - start) * 1000 / len(boxes) for clock, start in zip(clocks, before)]


def main():
    warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)
    corners = np.random.default_rng(1).integers(0, SIDE - TILE, (READS, 2)).tolist()
    pixels, boxes = scene(), [Box(*corner, TILE, TILE) for corner in corners]
    print(f"{harness.machine()}. Ours, then rasterio's.\n")
    print("| File | Opened | ms | CPU ms | MB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name, options in ROWS.items():
            tifffile.imwrite(path := Path(folder, "scene.tif"), pixels, **options)
            assert all(np.array_equal(read(path, boxes), [box.cut(pixels) for box in boxes]) for read in (ours, theirs))
            for opened, together in ("once", READS), ("for each tile", 1):
                rounds = [[cost(read, path, boxes, together) for read in (ours, theirs)] for _ in range(ROUNDS)]
                medians = [map(statistics.median, zip(*own)) for own in zip(*rounds)]
                print(f"| {name} | {opened} |", *(f"{own:.2f}, {peer:.2f} |" for own, peer in zip(*medians)))


if __name__ == "__main__":
    main()
