"""Opens image files, and whatever a dataset gives in their place."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from datamodules.decoding.jpeg import Jpeg, read_header
from datamodules.decoding.media import Decoded, Media
from datamodules.decoding.pillow import decode_with_pillow, from_pillow
from datamodules.errors import MediaError


def open_image(data: bytes) -> Media:
    header = read_header(data)
    return Decoded([decode_with_pillow(data)]) if header is None else Jpeg(data, header)


def encoded(value: Any) -> bytes | str | None:
    """The file that a dataset's item is or names, if it is one."""
    if isinstance(value, Mapping) and value.keys() == {"bytes", "path"}:  # Hugging Face, undecoded
        value = value["bytes"] or value["path"]
    return value if isinstance(value, bytes) else os.fspath(value) if isinstance(value, str | os.PathLike) else None


def as_pixels(value: Any) -> np.ndarray | None:
    """`[H, W, 3]` RGB for a Pillow image or a uint8 array; None for anything else."""
    if isinstance(value, Image.Image):
        try:
            return from_pillow(value)
        except OSError as error:
            raise MediaError(str(error)) from None
    if not isinstance(value, np.ndarray | Tensor) or str(value.dtype).removeprefix("torch.") != "uint8":
        return None
    pixels = np.asarray(value)
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    elif pixels.ndim != 3:
        return None
    elif pixels.shape[0] in (1, 3, 4) and (isinstance(value, Tensor) or pixels.shape[2] > 4):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.shape[2] > 4:
        return None
    return np.repeat(pixels[..., :1], 3, axis=2) if pixels.shape[2] < 3 else np.array(pixels[..., :3], order="C")
