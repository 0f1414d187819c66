"""Prints a hash of some crops, so that processors can be compared. Its argument is the decoder that must be in use."""

import hashlib
import random
import sys

from datamodules import compiled
from datamodules.decoding.jpeg import Jpeg, read_header
from datamodules.decoding.media import Box
from jpegs import box_in, jpeg

assert sys.argv[1] == ("C" if compiled.native else "library")
rng = random.Random(0)
for data, size in (jpeg(rng) for _ in range(200)):
    (pixels,) = Jpeg(data, read_header(data)).frames([0], Box(*box_in(rng, size)))
    print(hashlib.sha256(pixels[..., :3].tobytes()).hexdigest())
