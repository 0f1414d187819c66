"""Opens image files, and whatever a dataset gives in their place."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from datamodules.decoding.bands import is_deep_png, is_npy, is_tiff, read_bands, tiff_facts
from datamodules.decoding.jpeg import Jpeg, read_header
from datamodules.decoding.media import Decoded, Loss, Media
from datamodules.decoding.pillow import UNKNOWN_RANGE, from_pillow, load_with_pillow, lost_by, upright
from datamodules.errors import MediaError


def open_image(data: bytes, background: tuple[int, ...] | None = None) -> Media:
    """As 8-bit RGB."""
    if (header := read_header(data)) is not None:
        return Jpeg(data, header)
    if is_npy(data):
        raise MediaError("it is a NumPy array, which `pixels=Pixels(channels='all')` reads")
    if data[128:132] == b"DICM" and not is_tiff(data):
        raise MediaError("it is a DICOM file, which needs `pixels=Pixels(reader=...)`")
    if not is_tiff(data):
        return open_pillow(load_with_pillow(data), background, Loss.DEPTH * is_deep_png(data))
    try:
        facts = tiff_facts(data)
    except MediaError:  # a stack has a first page, and Pillow names any damage
        return open_pillow(load_with_pillow(data), background, Loss.BANDS)
    deep, image = facts.dtype.itemsize > 1, None
    if facts.misread:
        values = (read_bands(data).values >> 8 * deep).astype(np.uint8)
        image = Image.fromarray(values[..., 0] if facts.shape[2] == 1 else values)
    elif facts.dtype != np.int8:  # it takes signed bytes for unsigned ones
        try:
            image = load_with_pillow(data)
        except MediaError:
            if facts.ordinary:
                raise
    if image is None and facts.shape[2] in (1, 3) and facts.dtype not in (np.uint8, np.uint16):
        raise MediaError(f"it has {facts.dtype} pixels, {UNKNOWN_RANGE}")
    if image is None or sorted(image.size) != sorted(facts.shape[:2]):
        raise MediaError(
            f"it has {facts.shape[2]} bands that are not RGB; read them with `pixels=Pixels(channels='all')`"
        )
    kept = 4 if image.mode == "CMYK" else Image.getmodebands(Image.getmodebase(image.mode)) + facts.alpha
    return open_pillow(image, background, Loss.DEPTH * deep | Loss.BANDS * (facts.shape[2] > kept))


def open_pillow(image: Image.Image, background: tuple[int, ...] | None, loss: int = 0) -> Media:
    loss |= lost_by(image) & (Loss.DEPTH if background else Loss.DEPTH | Loss.ALPHA)
    return Decoded([from_pillow(image, background)], loss=loss)


def encoded(value: Any) -> bytes | str | None:
    """The file that a dataset's item is or names, if it is one."""
    if isinstance(value, Mapping) and value.keys() == {"bytes", "path"}:  # Hugging Face, undecoded
        value = value["bytes"] or value["path"]
    return value if isinstance(value, bytes) else os.fspath(value) if isinstance(value, str | os.PathLike) else None


def as_pixels(value: Any) -> np.ndarray | None:
    """`[H, W, 3]` RGB for a Pillow image or a uint8 array; None for anything else."""
    if isinstance(value, Image.Image):
        try:
            return from_pillow(upright(value))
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
