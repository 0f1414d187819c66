"""The operations of `kernels` for many `[3, H, W]` uint8 images at once, each with its own parameters.

None waits for the device, and none uploads anything.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from datamodules.augment.views import Op
from datamodules.settings import Size


class Stage(NamedTuple):
    """One operation, on the images at `rows`."""

    name: str
    rows: Any
    arguments: tuple[Any, ...]


def make_stages(chains: Sequence[Sequence[Op]], size: Size) -> list[Stage]:
    """Images whose chains have the same operation in the same place share a stage."""
    groups: dict[tuple[int, str, str], dict[int, Op]] = defaultdict(dict)
    for row, chain in enumerate(chains):
        flips = sum(op[0] in _FLIPS for op in chain)
        for place, op in enumerate(chain):
            groups[-1 if op[0] in _FLIPS else place - flips, op[0], op[2] if op[0] == "affine" else ""][row] = op
    return [
        Stage(name, np.array(list(ops)), _arguments(name, list(ops.values()), size))
        for (_, name, _), ops in sorted(groups.items(), key=lambda group: group[0])
    ]


def _arguments(name: str, ops: list[Op], size: Size) -> tuple[Any, ...]:
    if len(ops[0]) == 1:
        return ()
    values = np.array([op[1] for op in ops])
    if name == "lookup":
        return (values.astype(np.uint8)[:, None],)
    if name != "affine":
        values = np.trunc(values * 255) / 255 if name == "hue" else values  # Pillow turns by whole levels
        return (values.astype(np.float32).reshape(-1, 1, 1, 1),)
    # To grid_sample's units, from -1 to 1. The nudge is the CPU's.
    matrices = (values.reshape(-1, 2, 3) + np.array([0, 0, 1e-4])) * 2 / np.array(size[::-1])[:, None] - (0, 0, 1)
    terms = matrices.astype(np.float32).transpose(2, 0, 1)[:, :, None, None]
    y, x = (np.arange(side, dtype=np.float32) + 0.5 for side in size)
    mode = ops[0][2] if ops[0][2] in ("nearest", "bilinear") else "bicubic"
    return terms, y[:, None, None], x[:, None], np.array([op[3] for op in ops], np.float32)[..., None, None], mode


def apply(images: Tensor, stages: Sequence[Stage]) -> None:
    for name, rows, arguments in stages:
        images[rows] = KERNELS[name](images[rows], *arguments)


def _truncated(values: Tensor) -> Tensor:
    return values.clamp_(0, 255).byte()


def _blend(base: Tensor, values: Tensor, factors: Tensor) -> Tensor:
    return _truncated(torch.lerp(base, values, factors))


def _grey(values: Tensor) -> Tensor:
    red, green, blue = values.split(1, 1)
    return (red * 0.299).add_(green, alpha=0.587).add_(blue, alpha=0.114).round_()


def _auto_contrast(images: Tensor) -> Tensor:
    low, high = images.flatten(2).aminmax(dim=2, keepdim=True)
    span = (high - low)[..., None]
    return torch.where(span > 0, _truncated((images - low[..., None]) * 255.0 / span), images)


def _sharpness(images: Tensor, factors: Tensor) -> Tensor:
    values = images.float()
    if min(images.shape[2:]) < 3:
        return images
    inner = values[..., 1:-1, 1:-1]
    smooth = F.avg_pool2d(values, 3, 1, divisor_override=13).add_(inner, alpha=4 / 13).round_()
    images[..., 1:-1, 1:-1] = _blend(smooth, inner, factors)
    return images


def _hue(images: Tensor, turns: Tensor) -> Tensor:
    values = images.float()
    (red, green, blue), (low, high) = values.split(1, 1), values.aminmax(dim=1, keepdim=True)
    chroma = high - low
    sixths = torch.where(green == high, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = torch.where(red == high, green - blue, sixths) / chroma.clamp(min=1) + 6 * turns
    phases = torch.cat([sixths + 5, sixths + 3, sixths + 1], 1) % 6
    return _truncated((high - chroma * torch.minimum(phases, 4 - phases).clamp_(0, 1)).round_())


def _affine(images: Tensor, terms: Tensor, y: Tensor, x: Tensor, fills: Tensor, mode: str) -> Tensor:
    grid = torch.addcmul(torch.addcmul(terms[2], terms[0], x), terms[1], y)
    moved = F.grid_sample(images.float(), grid, mode, padding_mode="border", align_corners=False)
    return _truncated(torch.where(grid.abs().amax(-1)[:, None] <= 1, moved.round_(), fills))


def _equalize(images: Tensor) -> Tensor:
    from torchvision.transforms.v2.functional import equalize  # not in workers, which only draw for it

    return equalize(images)


_FLIPS = ("hflip", "vflip")
KERNELS: dict[str, Callable[..., Tensor]] = {
    "hflip": lambda images: images.flip(3),
    "vflip": lambda images: images.flip(2),
    "lookup": lambda images, tables: tables.expand(-1, 3, -1).gather(2, images.flatten(2).long()).view(images.shape),
    "auto_contrast": _auto_contrast,
    "equalize": _equalize,
    "contrast": lambda images, factors: _blend(_grey(v := images.float()).mean((2, 3), True).round_(), v, factors),
    "saturation": lambda images, factors: _blend(_grey(v := images.float()), v, factors),
    "sharpness": _sharpness,
    "hue": _hue,
    "affine": _affine,
}
