"""Where to cut, and at what size."""

import math
import random
from collections.abc import Callable, Sequence

from datamodules.augment.kernels import Colour
from datamodules.augment.views import View
from datamodules.decoding.media import Box
from datamodules.settings import Size

_MOST_STRETCH = 8


def random_box(source: Size, scale: Sequence[float], ratio: Sequence[float], rng: random.Random) -> Box:
    """The random resized crop of Szegedy et al., with timm's ten tries and central fallback."""
    full_height, full_width = source
    for _ in range(10):
        area = rng.uniform(*scale) * full_height * full_width
        aspect = math.exp(rng.uniform(math.log(ratio[0]), math.log(ratio[1])))
        height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < height <= full_height and 0 < width <= full_width:
            return Box(rng.randint(0, full_height - height), rng.randint(0, full_width - width), height, width)
    aspect = min(max(full_width / full_height, ratio[0]), ratio[1])
    height = max(min(round(full_width / aspect), full_height), 1)
    width = max(min(round(full_height * aspect), full_width), 1)
    return Box((full_height - height) // 2, (full_width - width) // 2, height, width)


def rescaled_view(box: Box, size: Size, scale: float, interpolation: str, fill: Colour, rng: random.Random) -> View:
    """A random `size` crop of the picture at `scale`, padded where that is too small. Only the crop is resized."""
    spans = []
    for start, side, wanted in zip(box[:2], box[2:], size):
        kept = min(max(round(wanted / scale), 1), side)
        resized = wanted if kept < side else min(max(round(side * scale), 1), wanted)
        spans.append((start + rng.randint(0, side - kept), kept, resized, -rng.randint(0, wanted - resized)))
    corner, kept_size, resized_size, margin = zip(*spans)
    return View(
        Box._make(corner + kept_size), resized_size, interpolation, (("window", Box._make(margin + size), fill),)
    )


def filling(share: Sequence[float], size: Size, fill: Colour, crop: Callable[[Size], View]) -> View:
    """A crop that fills this share of each side, and is padded. So an image below a tile's size keeps its scale."""
    view = crop(part := (max(round(size[0] * share[0]), 1), max(round(size[1] * share[1]), 1)))
    if part != size:
        view.moves += (("window", Box(0, 0, *size), fill),)
    return view


def cover(source: Size, size: Size) -> Size:
    """The smallest size with the source's proportions that covers `size`, rounded as timm rounds it."""
    if size[0] == size[1]:
        return int(size[0] * source[0] / min(source)), int(size[0] * source[1] / min(source))
    ratio = min(source[0] / size[0], source[1] / size[1])
    return round(source[0] / ratio), round(source[1] / ratio)


def placed(outer: Size, inner: Size, along: float = 0.5) -> Box:
    """An `inner` box in the middle of `outer`, or `along` its roomier side. It may reach past the edges."""
    spare = outer[0] - inner[0], outer[1] - inner[1]
    shares = (along, 0.5) if spare[0] > spare[1] else (0.5, along)
    top, left = (round(room * share) if room > 0 else -(-room // 2) for room, share in zip(spare, shares))
    return Box(top, left, *inner)


def evaluation_view(
    box: Box, size: Size, outer: Size, mode: str, interpolation: str, fill: Colour, along: float = 0.5
) -> View:
    """Resize the picture to `outer` in the way that `mode` says, then cut `size` out."""
    if mode == "squash":
        resized = outer
    elif mode == "border":
        ratio = max(box.height / outer[0], box.width / outer[1])
        resized = max(round(box.height / ratio), 1), max(round(box.width / ratio), 1)
    else:
        # A sliver would become huge when resized, only to be cut again.
        most = min(box.height / outer[0], box.width / outer[1]) * _MOST_STRETCH
        kept = min(box.height, math.ceil(most * outer[0])), min(box.width, math.ceil(most * outer[1]))
        inner = placed(box[2:], kept, along)
        box = Box(box.top + inner.top, box.left + inner.left, *kept)
        resized = cover(kept, outer)
    return View(box, resized, interpolation, (("window", placed(resized, size, along), fill),))
