"""The sizes of a table's images."""

import os

import numpy as np

from datamodules.samples.request import Request
from datamodules.samples.table import Samples, iter_keys
from datamodules.storage import parallel


def measured(files: Samples, request: Request) -> np.ndarray:
    """`[N, 5]`: the upright height and width, and the three flags of the turn that EXIF asks for. 0 if unreadable."""
    keys, stores = list(map(os.fsdecode, iter_keys(files.keys))), files.column("store").tolist()
    sizes = parallel.each(
        lambda row: request.measure(files.stores[stores[row]], keys[row]), range(len(files)), "Measuring images"
    )
    return np.array(list(sizes), np.int64).reshape(-1, 5)


def upright(points: np.ndarray, size: np.ndarray, turn: np.ndarray) -> np.ndarray:
    """Points `[..., 2]` of the stored pixels, on the upright image. `size` and `turn` are parts of `measured`."""
    points = np.where(turn[..., :1], points[..., ::-1], points)
    return np.where(turn[..., :0:-1], size[..., ::-1] - points, points)
