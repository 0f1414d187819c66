"""Opens image files, and whatever a dataset gives in their place."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from datamodules.decoding.bands import is_deep_png, is_npy
from datamodules.decoding.grounds import is_measured
from datamodules.decoding.jpeg import Jpeg, read_header
from datamodules.decoding.media import Decoded, Loss, Media
from datamodules.decoding.pillow import UNKNOWN_RANGE, from_pillow, load_with_pillow, upright
from datamodules.decoding.tiff import Tiff, TiffHeader, is_tiff
from datamodules.errors import MediaError

_FEW_LEVELS = 64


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
        tiff = Tiff(data)
    except MediaError:  # a stack has a first page, and Pillow names any damage
        return open_pillow(load_with_pillow(data), background, Loss.BANDS)
    image = _tiff_image(tiff, data)
    values = (lambda: np.atleast_3d(np.asarray(image))) if tiff.ordinary else tiff.values
    return tiff_as_rgb(tiff, image, values, background)


def tiff_as_rgb(
    tiff: TiffHeader, image: Image.Image, values: Callable[[], np.ndarray], background: tuple[int, ...] | None
) -> Media:
    """`image` is the file or a part of it, and `values` gives the same as it is stored."""
    alpha = tiff.alpha and (bool(background) or not is_measured(np.asarray(image)[..., -1]))
    kept = 4 if image.mode == "CMYK" else Image.getmodebands(Image.getmodebase(image.mode)) + alpha
    pixels = from_pillow(image, background)
    pixels = 255 - pixels if tiff.inverted else pixels
    if tiff.no_data:  # zero is black already
        pixels[(values() == tiff.no_data).all(2)] = 0
    return _decoded(pixels, Loss.DEPTH * (tiff.dtype.itemsize > 1) | Loss.BANDS * (tiff.shape[2] > kept))


def _tiff_image(tiff: Tiff, data: bytes) -> Image.Image:
    image, bands = None, tiff.shape[2]
    if tiff.misread:
        values = (tiff.values() >> 8 * (tiff.dtype.itemsize - 1)).astype(np.uint8)
        image = Image.fromarray(values[..., 0] if bands == 1 else values)
    elif tiff.dtype != np.int8:  # it takes signed bytes for unsigned ones
        try:
            image = load_with_pillow(data)
        except MediaError:
            if tiff.ordinary:
                raise
    if image is None and bands in (1, 3) and tiff.dtype not in (np.uint8, np.uint16):
        raise MediaError(f"it has {tiff.dtype} pixels, {UNKNOWN_RANGE}")
    if image is None or sorted(image.size) != sorted(tiff.shape[:2]):
        raise MediaError(f"it has {bands} bands that are not RGB; read them with `pixels=Pixels(channels='all')`")
    return image


def open_pillow(image: Image.Image, background: tuple[int, ...] | None, loss: int = 0) -> Media:
    return _decoded(from_pillow(image, background), loss | Loss.DEPTH * (image.mode[0] == "I"))


def _decoded(pixels: np.ndarray, loss: int) -> Media:
    if loss & Loss.DEPTH and np.ptp(pixels) < _FEW_LEVELS:
        loss = loss & ~Loss.DEPTH | Loss.DARK
    return Decoded([pixels], loss=loss)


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
    if (values := as_bands(value)) is None:
        return None
    return np.repeat(values[..., :1], 3, axis=2) if values.shape[2] < 3 else np.array(values[..., :3], order="C")


def as_bands(value: Any) -> np.ndarray | None:
    """`[H, W, 1 to 4]` for a uint8 array; None for anything else."""
    if not isinstance(value, np.ndarray | Tensor) or str(value.dtype).removeprefix("torch.") != "uint8":
        return None
    pixels = np.asarray(value)
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    elif pixels.ndim != 3:
        return None
    elif pixels.shape[0] in (1, 3, 4) and (isinstance(value, Tensor) or pixels.shape[2] > 4):
        pixels = pixels.transpose(1, 2, 0)
    return pixels if pixels.shape[2] <= 4 else None


def bands_lost(values: np.ndarray) -> int:
    """An array does not say what its second or fourth band is. Only one that is full can be left out safely."""
    return Loss.BANDS * (values.shape[-1] in (2, 4) and int(values[..., -1].min()) < 255)
