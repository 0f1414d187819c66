"""Resizing, with the window and the flip that usually follow it done in the same pass."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from datamodules import compiled
from datamodules.settings import Size

TORCH_INTERPOLATIONS = ("bicubic", "bilinear")
INTERPOLATIONS = (*TORCH_INTERPOLATIONS, "nearest", "lanczos", "box", "hamming")


def resize(frame: np.ndarray, size: Size, interpolation: str) -> np.ndarray:
    """8-bit pixels lose their fourth channel, unless the frame has that size already."""
    if frame.shape[:2] == size:
        return frame
    out = np.empty((*size, channels_of(frame)), frame.dtype)
    resize_into(out, frame, size, interpolation)
    return out


def resize_into(
    out: np.ndarray,
    frame: np.ndarray,
    size: tuple[float, float],
    interpolation: str,
    corner: Size = (0, 0),
    flip: bool = False,
) -> None:
    """Write the part of the resized frame that starts at `corner`, mirrored if `flip`.

    A fractional `size` sets the scale, and the last part of a pixel is left off.
    """
    (height, width, depth), (top, left) = frame.shape, corner
    if (height, width) == size:
        resized = frame
    elif frame.dtype != np.uint8:
        resized = resize_floats(frame, size, interpolation).clip(0, 255)
    elif interpolation not in TORCH_INTERPOLATIONS:
        sides = int(size[1]), int(size[0])
        resized = np.asarray(Image.fromarray(as_rgb(frame)).resize(sides, Image.Resampling[interpolation.upper()]))
    elif compiled.native is not None:
        frame = frame if frame.strides[1:] == (depth, 1) else frame.copy()
        return compiled.native.resize(frame, out, *native_resize((height, width), size, interpolation, corner, flip))
    else:  # PyTorch's antialiased kernel works on four channels, and widens three slowly
        wide = cv2.cvtColor(frame, cv2.COLOR_RGB2RGBA) if depth == 3 else np.ascontiguousarray(frame)
        planes = torch.from_numpy(wide.reshape(1, *wide.shape).transpose(0, 3, 1, 2))
        scales = _scales(frame.shape, size)
        resized = F.interpolate(planes, None, scales, interpolation, antialias=True).numpy()[0].transpose(1, 2, 0)
    part = resized[top : top + out.shape[0], left : left + out.shape[1]]
    if part.dtype != np.uint8:
        out[:] = part[:, ::-1] if flip else part
        return
    if part.shape[2] == 4:
        part = cv2.cvtColor(part, cv2.COLOR_RGBA2RGB, out)
    if flip:
        cv2.flip(part, 1, out)
    elif part is not out:
        out[:] = part


def _scales(stored: Sequence[int], size: tuple[float, float]) -> tuple[float, float]:
    return (size[0] + 1e-9) / stored[0], (size[1] + 1e-9) / stored[1]  # the nudge survives rounding down


def native_resize(stored: Size, size: tuple[float, float], interpolation: str, corner: Size, flip: bool) -> tuple:
    """`resize_into`'s arguments, as the C loops take them."""
    y, x = _scales(stored, size)
    return (int(size[0]), 1 / y, corner[0]), (int(size[1]), 1 / x, corner[1]), interpolation == "bicubic", flip


def resize_floats(frame: np.ndarray, size: tuple[float, float], interpolation: str) -> np.ndarray:
    """Any number of channels, as float32."""
    frame = np.require(frame, np.float32, "W")
    if interpolation not in TORCH_INTERPOLATIONS:
        sides, how = (int(size[1]), int(size[0])), Image.Resampling[interpolation.upper()]
        return np.dstack([np.asarray(Image.fromarray(band).resize(sides, how)) for band in frame.transpose(2, 0, 1)])
    scales = _scales(frame.shape, size)
    planes = torch.from_numpy(np.ascontiguousarray(frame.transpose(2, 0, 1)))[None]
    return F.interpolate(planes, None, scales, interpolation, antialias=True)[0].numpy().transpose(1, 2, 0)


def channels_of(frame: np.ndarray) -> int:
    return 3 if frame.dtype == np.uint8 else frame.shape[2]


def as_rgb(frame: np.ndarray) -> np.ndarray:
    """Without a fourth channel that means nothing."""
    return (
        cv2.cvtColor(frame, cv2.COLOR_RGBA2RGB) if frame.shape[2] > channels_of(frame) else np.ascontiguousarray(frame)
    )
