"""`decode="device"`: JPEGs are decoded, resized and augmented on the training device."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import simplejpeg
import torch
import torch.nn.functional as F
from torch import Tensor

from datamodules.augment import tensor_kernels
from datamodules.augment.resizing import TORCH_INTERPOLATIONS
from datamodules.augment.views import Erasure, View
from datamodules.decoding.jpeg import Jpeg
from datamodules.decoding.media import Media
from datamodules.errors import MediaError, SettingError

_MOST_REDUCTION = 32
"""CUDA's antialiased resize needs its filters to fit 48 KiB, which a bicubic one does up to 47."""
_LARGEST, _AT_ONCE = 2**25, 2**27
"""The most pixels of one file, which become floats, and of the files that are decoded together."""


@dataclass(slots=True)
class Encoded:
    """A view of a JPEG, for the training device to render."""

    data: bytes
    view: View

    @property
    def shape(self) -> tuple[int, ...]:
        return 1, *self.view.output_size

    @property
    def erasures(self) -> Sequence[Erasure]:
        return self.view.erasures


@dataclass(slots=True)
class _Files:
    """Their bytes, joined, stay on the CPU. Each has its end, and its view without the steps that are stages."""

    data: Any
    ends: list[int]
    views: list[View]


class Decoding(NamedTuple):
    """Files of one output size, and their `rows` in the batch."""

    files: _Files
    rows: Any
    fills: Any
    stages: list[tensor_kernels.Stage]


def suits_device(media: Media, views: Sequence[View]) -> bool:
    """Any other sample is rendered by its worker, as a detour to the CPU and back would stall the device."""
    if len(views) != 1 or not isinstance(media, Jpeg) or media.header.orientation != 1:
        return False
    reduction = max(side / new for side, new in zip(views[0].box[2:], views[0].size))
    if reduction > _MOST_REDUCTION or math.prod(media.size) > _LARGEST:
        return False
    steps = (*_after_window(views[0]), *views[0].ops)
    return views[0].interpolation in TORCH_INTERPOLATIONS and all(op[0] in tensor_kernels.KERNELS for op in steps)


def _after_window(view: View) -> Sequence[Any]:
    return view.moves[1:] if view.moves and view.moves[0][0] == "window" and view.moves[0][2] else view.moves


def make_decoding(files: dict[int, Encoded], data: Any) -> Decoding:
    views, ends = [each.view for each in files.values()], np.cumsum([len(each.data) for each in files.values()])
    windows = [view.moves[: len(view.moves) - len(_after_window(view))] for view in views]
    cuts = [
        View(view.box, view.size, view.interpolation, window, source=view.source)
        for view, window in zip(views, windows)
    ]
    fills = np.array([window[0][2] if window else (0, 0, 0) for window in windows], np.float32)
    stages = tensor_kernels.make_stages([(*_after_window(view), *view.ops) for view in views], views[0].output_size)
    return Decoding(_Files(data, ends.tolist(), cuts), np.array(list(files)), fills[..., None, None], stages)


def run(decoding: Decoding) -> Tensor:
    """`[files, 3, H, W]` uint8, on the device that the decoding's arrays are on."""
    files, views, placed = decoding.files.data.tensor_split(decoding.files.ends), decoding.files.views, list[Tensor]()
    for group in _groups(views):
        placed += map(_placed, _decode(list(files[group]), decoding.rows.device), views[group])
    values = torch.stack(placed)
    pixels = torch.where(values.isnan(), decoding.fills, values).round_().clamp_(0, 255).byte()
    tensor_kernels.apply(pixels, decoding.stages)
    return pixels


def _groups(views: Sequence[View]) -> Iterator[slice]:
    start = pixels = 0
    for at, view in enumerate(views):
        if (pixels := pixels + (own := math.prod(view.source or ()))) > _AT_ONCE and at > start:
            yield slice(start, at)
            start, pixels = at, own
    yield slice(start, len(views))


def _placed(image: Tensor, view: View) -> Tensor:
    """NaN marks what lies outside the picture."""
    values = F.interpolate(view.box.region(image)[None].float(), view.size, mode=view.interpolation, antialias=True)[0]
    for _, window, _ in view.moves:
        margins = (
            -window.left,
            window.left + window.width - view.size[1],
            -window.top,
            window.top + window.height - view.size[0],
        )
        values = F.pad(values, margins, value=torch.nan) if max(margins) > 0 else window.region(values)
    return values


def _decode(files: list[Tensor], device: torch.device) -> list[Tensor]:
    """Raises MediaError if a file is what the decoder refuses. The device's own errors pass through."""
    try:
        return jpeg_decoder()(files, device=device)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        sound = simplejpeg.encode_jpeg(np.zeros((64, 64, 3), np.uint8))
        jpeg_decoder()([torch.frombuffer(bytearray(sound), dtype=torch.uint8)], device=device)
        raise MediaError(str(error)) from None


def jpeg_decoder() -> Callable[..., Any]:
    try:
        from torchcodec.decoders import decode_jpeg
    except ImportError:
        raise SettingError("decode='device' needs TorchCodec. Run: pip install 'torchcodec>=1.0'") from None
    return decode_jpeg
