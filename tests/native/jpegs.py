"""Seeded JPEGs of every kind that the C decoder takes. As a script: FOLDER COUNT writes inputs for the fuzzer."""

import io
import random
import sys
from pathlib import Path

import numpy as np
from PIL import Image

CHOICES = 16
"""The bytes before the JPEG in an input of the fuzzer."""
ADOBE = b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0\1"


def picture(rng, height, width):
    """Noise gives long codes, hard edges give the largest values, and smooth colour gives empty blocks."""
    noise, kind = np.random.default_rng(rng.getrandbits(32)), rng.randrange(4)
    grain = rng.choice((1, 1, 3, 8)) if kind < 2 else rng.choice((4, 16, 64))
    coarse = noise.integers(0, 256, (height // grain + 1, width // grain + 1, 3), np.uint8)
    how = Image.Resampling.NEAREST if kind < 2 else Image.Resampling.BICUBIC
    return Image.fromarray(coarse // 128 * 255 if kind == 0 else coarse).resize((width, height), how)


def jpeg(rng, longest=80):
    """The file and its size."""
    height, width = rng.randint(1, longest), rng.randint(8, longest)
    image, file = picture(rng, height, width), io.BytesIO()
    options = {"quality": rng.choice((rng.randint(1, 100), 75, 95, 100)), "subsampling": rng.randrange(3)}
    options |= rng.choice(({}, {}, {"restart_marker_blocks": rng.randint(1, 9)}, {"restart_marker_rows": 1}))
    optimize = rng.random() < 0.5 and options["quality"] < 90  # Pillow's buffer is too small for finer noise
    (image.convert("L") if rng.random() < 0.2 else image).save(file, "JPEG", optimize=optimize, **options)
    return file.getvalue(), (height, width)


def box_in(rng, size):
    top, left = (rng.choice((0, rng.randrange(side))) for side in size)
    height, width = (rng.choice((rest, rng.randint(1, rest))) for rest in (size[0] - top, size[1] - left))
    return top, left, height, width


if __name__ == "__main__":
    folder, rng = Path(sys.argv[1]), random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(int(sys.argv[2])):
        data = jpeg(rng, 40 if number % 8 else 160)[0]
        data = data if number % 10 else data[:2] + ADOBE + data[20:]  # in place of the JFIF segment
        (folder / f"seed-{number}").write_bytes(rng.randbytes(CHOICES) + data)
