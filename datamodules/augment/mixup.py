"""Mixup (Zhang et al., 2018) and CutMix (Yun et al., 2019)."""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from datamodules.decoding.media import Box
from datamodules.errors import SettingError
from datamodules.seeds import derive
from datamodules.settings import Size, as_range, check_choice, check_count, check_number, settings


class Mix(NamedTuple):
    """A row keeps `weight` of its label. With a `box`, that part is its partner's; without, the two are blended."""

    weight: float = 1.0
    box: Box | None = None


@settings
class Mixup:
    """Mixes each training sample with its neighbour in the global batch, and makes the targets soft.

    The last row of an odd global batch has no partner and stays unmixed. Options and defaults are timm's.

    Args:
        mixup_alpha: Blending draws its weight from Beta(alpha, alpha). 0 turns it off.
        cutmix_alpha: Likewise for the area that CutMix keeps.
        cutmix_minmax: A range for each side of the box, as a share of the image's. It replaces `cutmix_alpha`.
        prob: The probability of mixing at all.
        switch_prob: The probability of CutMix when both kinds are on.
        mode: One draw for each "batch", "pair" or "elem".
        correct_lam: Weigh labels by the area really replaced, where the box reached past the edge.
        label_smoothing: The share of each target that is spread over all classes.
        off_epoch: The first epoch, counting from 0, without mixing. Targets stay smoothed.
    """

    mixup_alpha: float = 1.0
    cutmix_alpha: float = 0.0
    cutmix_minmax: Sequence[float] | None = None
    prob: float = 1.0
    switch_prob: float = 0.5
    mode: str = "batch"
    correct_lam: bool = True
    label_smoothing: float = 0.1
    off_epoch: int | None = None

    def __post_init__(self) -> None:
        check_number("mixup_alpha", self.mixup_alpha)
        check_number("cutmix_alpha", self.cutmix_alpha)
        for name in ("prob", "switch_prob", "label_smoothing"):
            check_number(name, getattr(self, name), 0, 1)
        check_choice("mode", self.mode, ("batch", "pair", "elem"))
        check_count("off_epoch", self.off_epoch, 0, optional=True)
        if self.cutmix_minmax is not None:
            self.cutmix_minmax = as_range("cutmix_minmax", self.cutmix_minmax, 0, 1)
        elif not (self.mixup_alpha or self.cutmix_alpha) and self.prob:
            raise SettingError("mixup_alpha and cutmix_alpha are both 0. Raise one, or set prob=0 for smoothing alone.")

    def draw(self, seed: int, epoch: int, first: int, count: int, size: Size) -> list[Mix]:
        # The mixes of `count` rows from the even row `first` of the global batch that has this seed.
        paired = 0 if self.off_epoch is not None and epoch >= self.off_epoch else count // 2 * 2
        keys = [{"batch": 0, "pair": row // 2, "elem": row}[self.mode] for row in range(first, first + paired)]
        drawn = {key: self._draw_one(size, random.Random(derive(seed, "mix", key))) for key in set(keys)}
        return [drawn[key] for key in keys] + [Mix()] * (count - paired)

    def _draw_one(self, size: Size, rng: random.Random) -> Mix:
        if rng.random() >= self.prob:
            return Mix()
        cuts = self.cutmix_alpha or self.cutmix_minmax
        if self.mixup_alpha and not (cuts and rng.random() < self.switch_prob):
            return Mix(rng.betavariate(self.mixup_alpha, self.mixup_alpha))
        spans = []
        if self.cutmix_minmax:
            for side in size:
                low, high = (int(side * share) for share in self.cutmix_minmax)
                length = rng.randint(low, max(high - 1, low))
                spans.append((rng.randint(0, side - length), length))
        else:
            weight = rng.betavariate(self.cutmix_alpha, self.cutmix_alpha)
            for side in size:
                length, centre = int(side * math.sqrt(1 - weight)), rng.randrange(side)
                start = max(centre - length // 2, 0)
                spans.append((start, min(centre + (length + 1) // 2, side) - start))
        (top, height), (left, width) = spans
        if self.correct_lam or self.cutmix_minmax:
            weight = 1 - height * width / math.prod(size)
        return Mix(weight, Box(top, left, height, width))


def mix_rows(rows: Tensor, mixes: Sequence[Mix]) -> None:
    """Mix neighbours in place. The last two axes are height and width, so a clip is cut in space alone."""
    paired = len(rows) // 2 * 2
    if paired and len(set(mixes[:paired])) == 1:
        _exchange(rows[0:paired:2], rows[1:paired:2], mixes[0], mixes[0])
        return
    for at in range(0, paired, 2):
        _exchange(rows[at], rows[at + 1], mixes[at], mixes[at + 1])


def region(pixels: Tensor, box: Box | None) -> Tensor:
    return pixels if box is None else box.region(pixels)


def _exchange(a: Tensor, b: Tensor, for_a: Mix, for_b: Mix) -> None:
    if for_a == for_b == Mix():
        return
    from_a = region(a, for_b.box).clone()
    for own, other, mix in ((a, region(b, for_a.box), for_a), (b, from_a, for_b)):
        if mix.box is None:
            own.lerp_(other, 1 - mix.weight)
        else:
            region(own, mix.box).copy_(other)
