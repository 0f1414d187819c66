"""Reads an image as it is stored: every band, at its own depth."""

import io
import math
import re
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image

from datamodules.decoding.arrays import band_axis, check_shape, numbers, reporting, turned
from datamodules.decoding.grounds import is_measured
from datamodules.decoding.media import check_pixels
from datamodules.decoding.pillow import load_with_pillow, orientation
from datamodules.decoding.tiff import Tiff, is_tiff
from datamodules.errors import MediaError

_PNM = re.compile(rb"P([56])" + rb"(?:\s|#[^\r\n]*+)++(\d{1,9})" * 3 + rb"\s")


class Bands(NamedTuple):
    """`[H, W, C]` values, and what their file says of them.

    Attributes:
        alpha: Whether the last band is transparency. A bare array does not say.
        no_data: The value that stands for none.
        inverted: The least value is white.
        ground: For a part of an image, what `ground_for` gives for the whole.
    """

    values: np.ndarray
    alpha: bool | None = None
    no_data: float | None = None
    inverted: bool = False
    ground: tuple[int, ...] | None = None


def read_bands(data: bytes) -> Bands:
    if is_npy(data):
        with reporting():
            return from_array(np.load(io.BytesIO(data), allow_pickle=False))
    if is_deep_png(data):  # of colour, Pillow keeps 8 bits
        check_pixels((int.from_bytes(data[20:24]), int.from_bytes(data[16:20])))
        if (values := cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)) is None:
            raise MediaError("the PNG is damaged or truncated")
        order = [0, 3] if data[25] == 4 else [2, 1, 0, 3][: values.shape[2]]
        with reporting():
            turn = orientation(Image.open(io.BytesIO(data))) if b"eXIf" in data else 1
        return Bands(turned(values[..., order], turn), len(order) != 3)
    if (header := _PNM.match(data)) and int(header[4]) > 255:  # which Pillow would rescale
        check_shape(shape := (int(header[3]), int(header[2]), 1 if header[1] == b"5" else 3))
        with reporting():
            return Bands(numbers(np.frombuffer(data, ">u2", math.prod(shape), header.end()).reshape(shape)), False)
    return from_tiff(Tiff(data), data) if is_tiff(data) else from_image(load_with_pillow(data))


def from_tiff(tiff: Tiff, data: bytes) -> Bands:
    bands = from_image(load_with_pillow(data)) if tiff.ordinary else Bands(tiff.values(), tiff.alpha)
    alpha = None if tiff.alpha and is_measured(bands.values[..., -1]) else bands.alpha
    return bands._replace(alpha=alpha, no_data=tiff.no_data, inverted=tiff.inverted)


def is_npy(data: bytes) -> bool:
    return data[:6] == b"\x93NUMPY"


def is_deep_png(data: bytes) -> bool:
    return data[:4] == b"\x89PNG" and data[24:26] in (b"\x10\x02", b"\x10\x04", b"\x10\x06")


def from_image(image: Image.Image) -> Bands:
    if image.mode[0] not in "IF":
        mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
        image = image.convert(mode + "A" * image.has_transparency_data)
    values = np.atleast_3d(np.asarray(image))
    if image.mode == "I" and image.format in ("PNG", "PPM"):  # whose 16 bits Pillow may widen
        values = values.astype(np.uint16)
    return Bands(numbers(values), image.mode in ("LA", "RGBA"))


def from_array(array: Any, *, last: bool = False) -> Bands:
    """With `last`, bands come last wherever the shape leaves it open."""
    values = np.asarray(array)
    if np.ma.is_masked(array) and values.dtype.kind in "uif":  # as netCDF and rasterio mark where there is no data
        values = array.astype(np.result_type(values.dtype, np.float32)).filled(np.nan)
    if values.ndim not in (2, 3) or not values.size:
        raise MediaError(f"it holds {values.dtype}{list(values.shape)}, not numbers shaped [H, W] or [H, W, C]")
    values = np.atleast_3d(values) if values.ndim == 2 else np.moveaxis(values, band_axis(values.shape, last), 2)
    check_shape(values.shape)
    return Bands(numbers(values))
