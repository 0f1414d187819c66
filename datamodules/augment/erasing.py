"""Random erasing (Zhong et al., 2020), with timm's ranges.

Noise is a random stretch of one fixed sequence of normal values. So only a number travels to a device, and every
device gets the same noise.
"""

import functools
import math
import random
from statistics import NormalDist

import numpy as np

from datamodules.augment.views import Erasure
from datamodules.decoding.media import Box

MODES = ("pixel", "rand", "const")
_AREA = 0.02, 1 / 3
_LOG_ASPECT = math.log(0.3)
_QUANTILES = np.fromiter(map(NormalDist().inv_cdf, ((np.arange(2**16) + 0.5) / 2**16).tolist()), np.float32)
_STARTS = 2**20


def draw(shape: tuple[int, int, int, int], mode: str, most: int, rng: random.Random) -> list[Erasure]:
    """Up to `most` boxes in `[T, C, H, W]`, alike in every frame."""
    count, size = rng.randint(1, most), shape[2:]
    erasures = []
    for _ in range(count):
        for _ in range(10):
            area = rng.uniform(*_AREA) * size[0] * size[1] / count
            aspect = math.exp(rng.uniform(_LOG_ASPECT, -_LOG_ASPECT))
            height, width = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if height < size[0] and width < size[1]:
                box = Box(rng.randint(0, size[0] - height), rng.randint(0, size[1] - width), height, width)
                erasures.append(_filled(box, shape, mode, rng))
                break
    return erasures


def _filled(box: Box, shape: tuple[int, ...], mode: str, rng: random.Random) -> Erasure:
    if mode == "const":
        return Erasure(box, np.zeros((1, shape[1], 1, 1), np.float32))
    seed = rng.getrandbits(64)
    if mode == "rand":
        return Erasure(box, _normal((1, shape[1], 1, 1), seed))
    count, start = math.prod(shape), seed % _STARTS
    return Erasure(box, box.region(noise(noise_length(count))[start : start + count].reshape(shape)), start)


def noise_length(count: int) -> int:
    """Enough for any stretch of `count` values, rounded up so that sizes share a sequence."""
    return 1 << (_STARTS + count).bit_length()


@functools.cache
def noise(length: int) -> np.ndarray:
    return _normal((length,), 0)


def _normal(shape: tuple[int, ...], seed: int) -> np.ndarray:
    """Looking the values up is several times quicker than computing them."""
    count = math.prod(shape)
    bits = np.random.PCG64(seed).random_raw(count // 4 + 1)
    return _QUANTILES.take(bits.view(np.uint16)[:count], mode="wrap").reshape(shape)
