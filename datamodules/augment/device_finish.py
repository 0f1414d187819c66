"""Normalising, erasing and mixing on a device, in a number of operations that no batch size changes.

A worker turns the draws into a few small arrays, which reach the device with the batch's other numbers.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from datamodules.augment import erasing
from datamodules.augment.finish import Finish
from datamodules.augment.views import Erasure
from datamodules.decoding.media import Box
from datamodules.settings import Size


class Orders(NamedTuple):
    """
    Attributes:
        layers: For every output's first erased box, then its second: the outputs, the rows and the columns inside the
            boxes, and each one's colour or the start of its noise.
        mixing: Each sample's partner, the partner's share in a blend, and the rows and columns of its box.
    """

    constants: Any
    layers: list[tuple[Any, ...]]
    mixing: tuple[Any, Any, Any, Any] | None
    unnormalized: bool
    bgr: bool


def make_orders(finish: Finish, views: int, size: Size) -> Orders:
    drawn = {sample * views + view: each for (sample, view), each in finish.erasures.items()}
    layers, mixing = [], None
    for layer in range(max(map(len, drawn.values()), default=0)):
        layers.append(_layer({at: each[layer] for at, each in drawn.items() if len(each) > layer}, size))
    if finish.mixed:
        partners = np.minimum(np.arange(len(finish.mixes)) ^ 1, len(finish.mixes) - 1)
        shares = np.array([0 if mix.box else 1 - mix.weight for mix in finish.mixes], np.float32)
        rows, columns = _inside([mix.box or Box(0, 0, 0, 0) for mix in finish.mixes], size)
        mixing = partners, shares.reshape(-1, 1, 1, 1, 1), rows, columns
    scale, shift = finish.constants
    constants = np.stack([scale, shift, 1 / scale, -shift / scale])[..., None, None]
    return Orders(constants, layers, mixing, finish.unnormalized, finish.bgr)


def _layer(erasures: dict[int, Erasure], size: Size) -> tuple[np.ndarray, ...]:
    boxes, colours, starts = zip(*erasures.values())
    return np.array(list(erasures)), *_inside(boxes, size), np.array(colours if starts[0] is None else starts)


def _inside(boxes: Sequence[Box], size: Size) -> tuple[np.ndarray, np.ndarray]:
    """Shaped to broadcast over `[boxes, T, 3, H, W]`."""
    top, left, height, width = np.array(boxes).T.reshape(4, -1, 1, 1, 1, 1)
    y, x = np.arange(size[0])[:, None], np.arange(size[1])
    return (top <= y) & (y < top + height), (left <= x) & (x < left + width)


@functools.cache
def _noise(length: int, device: torch.device) -> Tensor:
    return torch.from_numpy(erasing.noise(length)).to(device)


def carry_out(orders: Orders, pixels: Tensor, memory_order: tuple[int, ...]) -> Tensor:
    """`pixels` are `[samples, views, T, C, H, W]` from 0 to 255, and the orders' arrays are on their device."""
    out = torch.empty_permuted(pixels.shape, memory_order, dtype=torch.float32, device=pixels.device)
    scale, shift, unscale, unshift = orders.constants
    torch.addcmul(shift, pixels.flip(3) if orders.bgr else pixels, scale, out=out)
    outputs, count = out.flatten(0, 1), math.prod(out.shape[2:])
    for chosen, rows, columns, fills in orders.layers:
        if fills.ndim == 1:
            stretches = _noise(erasing.noise_length(count), out.device).unfold(0, count, 1)
            fills = stretches[fills].view(-1, *out.shape[2:])
        outputs[chosen] = torch.where(rows & columns, fills, outputs[chosen])
    if orders.mixing is not None:
        partners, shares, rows, columns = orders.mixing
        out.lerp_(out[partners], torch.addcmul(shares, rows, columns)[:, None])
    if not orders.unnormalized:
        return out
    torch.addcmul(unshift, out, unscale, out=out).clamp_(0, 255)
    return out.round_().byte() if pixels.dtype == torch.uint8 else out.div_(255)
