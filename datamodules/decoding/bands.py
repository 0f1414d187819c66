"""Reads an image as it is stored: every band, at its own depth."""

import contextlib
import io
import math
import operator
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image

from datamodules.decoding.jpeg import TURNS
from datamodules.decoding.media import MAX_PIXELS, check_pixels
from datamodules.decoding.pillow import load_with_pillow
from datamodules.errors import MediaError
from datamodules.exhaustion import check_machine

MAX_VALUES = 4 * MAX_PIXELS
MAX_BANDS = 4096
_FEW_BANDS = 16
_TIFF_STARTS = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2
_PNM = re.compile(rb"P([56])" + rb"(?:\s|#[^\r\n]*+)++(\d{1,9})" * 3 + rb"\s")


class Bands(NamedTuple):
    """`[H, W, C]` values. `alpha` says that the file calls its last band transparency; a bare array says nothing."""

    values: np.ndarray
    alpha: bool | None = None


class TiffFacts(NamedTuple):
    """
    Attributes:
        shape: `[H, W, C]`.
        ordinary: It is one page that Pillow reads whole, with any compression.
        misread: It is a grey or RGB picture, but in a layout that Pillow refuses or scrambles.
    """

    shape: tuple[int, ...]
    alpha: bool
    dtype: np.dtype
    ordinary: bool
    misread: bool


def read_bands(data: bytes) -> Bands:
    if is_npy(data):
        with _reporting():
            return from_array(np.load(io.BytesIO(data), allow_pickle=False))
    if is_deep_png(data):  # of colour, Pillow keeps 8 bits
        check_pixels((int.from_bytes(data[20:24]), int.from_bytes(data[16:20])))
        if (values := cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)) is None:
            raise MediaError("the PNG is damaged or truncated")
        order = [0, 3] if data[25] == 4 else [2, 1, 0, 3][: values.shape[2]]
        return Bands(values[..., order], len(order) != 3)
    if (header := _PNM.match(data)) and int(header[4]) > 255:  # which Pillow would rescale
        _check_shape(shape := (int(header[3]), int(header[2]), 1 if header[1] == b"5" else 3))
        with _reporting():
            return Bands(_numbers(np.frombuffer(data, ">u2", math.prod(shape), header.end()).reshape(shape)), False)
    if is_tiff(data) and not (facts := tiff_facts(data)).ordinary:
        return Bands(_read_tiff(data), facts.alpha)
    return from_image(load_with_pillow(data))


def is_npy(data: bytes) -> bool:
    return data[:6] == b"\x93NUMPY"


def is_deep_png(data: bytes) -> bool:
    return data[:4] == b"\x89PNG" and data[24:26] in (b"\x10\x02", b"\x10\x04", b"\x10\x06")


def is_tiff(data: bytes) -> bool:
    return data[:4] in _TIFF_STARTS


def from_image(image: Image.Image) -> Bands:
    if image.mode[0] not in "IF":
        mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
        image = image.convert(mode + "A" * image.has_transparency_data)
    values = np.atleast_3d(np.asarray(image))
    if image.mode == "I" and image.format in ("PNG", "PPM"):  # whose 16 bits Pillow may widen
        values = values.astype(np.uint16)
    return Bands(_numbers(values), image.mode in ("LA", "RGBA"))


def from_array(array: Any, *, last: bool = False) -> Bands:
    """With `last`, bands come last wherever the shape leaves it open."""
    values = np.asarray(array)
    if np.ma.is_masked(array) and values.dtype.kind in "uif":  # as netCDF and rasterio mark where there is no data
        values = array.astype(np.result_type(values.dtype, np.float32)).filled(np.nan)
    if values.ndim not in (2, 3) or not values.size:
        raise MediaError(f"it holds {values.dtype}{list(values.shape)}, not numbers shaped [H, W] or [H, W, C]")
    values = np.atleast_3d(values) if values.ndim == 2 else np.moveaxis(values, _band_axis(values.shape, last), 2)
    _check_shape(values.shape)
    return Bands(_numbers(values))


def _band_axis(shape: tuple[int, ...], last: bool = False) -> int:
    """The one beside a square, or else a short one."""
    first, middle, end = shape
    if first != end and middle in (first, end) and middle > 4:
        return 2 if middle == first else 0
    if first != end and min(first, end) <= _FEW_BANDS:
        return 0 if first < end else 2
    if not last:
        raise MediaError(
            f"the bands of its shape {list(shape)} could be first or last; "
            "give `pixels=Pixels(reader=...)` a function that returns [H, W, C]"
        )
    return 2


def _numbers(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind not in "buif" or values.dtype.itemsize > 8:
        raise MediaError(f"it holds {values.dtype} values, not real numbers")
    return values * np.uint8(255) if values.dtype == bool else values.astype(values.dtype.newbyteorder("="), copy=False)


def _check_shape(shape: tuple[int, ...]) -> None:
    check_pixels((shape[0], shape[1]))
    if math.prod(shape) > MAX_VALUES or shape[2] > MAX_BANDS:
        raise MediaError(
            f"its shape {list(shape)} is past the limit of {MAX_VALUES:,} values or {MAX_BANDS:,} bands; cut it up"
        )


@contextlib.contextmanager
def _reporting() -> Iterator[None]:
    try:
        yield
    except MediaError:
        raise
    except Exception as error:  # damage shows in many ways
        check_machine(error)
        hint = "; run: pip install 'datamodules[tiff]'" if "imagecodecs" in str(error) else ""
        raise MediaError(f"{error or type(error).__name__}{hint}") from None


@contextlib.contextmanager
def _first_image(data: bytes) -> Iterator[tuple[list[Any], list[int], int]]:
    """Its series, its shape in three axes, and which of them holds the bands. Pages written one by one are several."""
    import tifffile

    with _reporting(), tifffile.TiffFile(io.BytesIO(data)) as file:
        series = file.series[0]
        alike = [each for each in file.series if (each.shape, each.dtype) == (series.shape, series.dtype)]
        sides = zip((len(alike), *series.shape), "I" + series.axes)
        axes = [(side, axis) for side, axis in sides if side > 1 or axis in "YX"]
        shape, others = [side for side, _ in axes], [at for at, (_, axis) in enumerate(axes) if axis not in "YX"]
        if len(others) > 1:
            raise MediaError(
                f"it is a stack of {shape}; give `pixels=Pixels(reader=...)` a function that picks an image"
            )
        if not others:
            yield alike, [*shape, 1], 2
        else:  # tifffile stores a bare array as pages along its first axis, whatever that means
            yield alike, shape, _band_axis(tuple(shape)) if axes[others[0]][1] == "Q" else others[0]


def tiff_facts(data: bytes) -> TiffFacts:
    with _first_image(data) as ((series, *_), shape, axis):
        page, bands = series.keyframe, shape.pop(axis)
        _check_shape((*shape, bands))
        alpha = bool(page.extrasamples) and page.extrasamples[-1] != 0 and bands in (2, 4)
        colour = page.photometric == _RGB and series.dtype == np.uint8 and bands == 3 + alpha
        grey = bands == 1 and series.dtype in (np.uint8, np.uint16, np.float32, bool)
        ordinary = colour or grey or page.photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB)
        picture = series.dtype in (np.uint8, np.uint16) and page.photometric in (_BLACK_IS_ZERO, _RGB)
        picture = picture and bands == page.samplesperpixel == alpha + (3 if page.photometric == _RGB else 1)
        deep_planes = bands > 1 and series.dtype == np.uint16 and (page.planarconfig, page.compression) == (2, 1)
        big_endian = data[:4] == b"MM\0+"
        misread = picture and (deep_planes or big_endian)
        return TiffFacts((*shape, bands), alpha, series.dtype, ordinary and not misread, misread)


def _read_tiff(data: bytes) -> np.ndarray:
    with _first_image(data) as (alike, shape, axis):
        page = alike[0].keyframe
        if max(map(operator.add, page.dataoffsets, page.databytecounts), default=0) > len(data):
            raise MediaError("the TIFF is truncated")
        parts = [series.asarray(maxworkers=1) for series in alike]
        values = np.moveaxis((np.stack(parts) if len(parts) > 1 else parts[0]).reshape(shape), axis, 2)
        transposed, rows, columns = TURNS.get(page.tags.valueof("Orientation"), (0, 0, 0))
    values = _numbers(values)
    return (values.swapaxes(0, 1) if transposed else values)[:: 1 - 2 * rows, :: 1 - 2 * columns]
