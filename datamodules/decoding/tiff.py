"""A TIFF's first image: what its header says, and its values."""

import contextlib
import io
import operator
from typing import IO, Any

import numpy as np

from datamodules.decoding.arrays import band_axis, check_shape, numbers, reporting, turned
from datamodules.errors import MediaError

_STARTS = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2


def is_tiff(data: bytes) -> bool:
    return data[:4] in _STARTS


class TiffHeader:
    """Pages of one size are its bands.

    Attributes:
        shape: `[H, W, C]`.
        page: tifffile's first page.
        picture: It is one page of 8 or 16 bits, grey or RGB, with no further band but alpha.
        ordinary: It is one page that Pillow reads whole and as it should be shown, with any compression.
        misread: It is a grey or RGB picture, but in a layout that Pillow refuses or scrambles.
        inverted: It has one band, whose `values` are white at zero.
        no_data: The value that GDAL writes where nothing was measured.
    """

    def __init__(self, file: IO[bytes]) -> None:
        import tifffile

        with reporting():
            every = tifffile.TiffFile(file).series
            series = every[0]
            self._series = [each for each in every if (each.shape, each.dtype) == (series.shape, series.dtype)]
            self._stored, self._axis = _three_axes((len(self._series), *series.shape), "I" + series.axes)
        page, bands, dtype = series.keyframe, self._stored[self._axis], series.dtype
        self.shape, self.dtype = (*self._stored[: self._axis], *self._stored[self._axis + 1 :], bands), dtype
        self.page = page
        self.alpha = bool(page.extrasamples) and page.extrasamples[-1] != 0 and bands in (2, 4)
        self.inverted = page.photometric == _WHITE_IS_ZERO and bands == 1 and dtype not in (np.uint8, bool)
        colour = page.photometric == _RGB and dtype == np.uint8 and bands == 3 + self.alpha
        grey = bands == 1 and dtype in (np.uint8, np.uint16, np.float32, bool)
        measured = page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB)
        picture = dtype in (np.uint8, np.uint16) and page.photometric in (_BLACK_IS_ZERO, _RGB)
        self.picture = picture and bands == page.samplesperpixel == self.alpha + (3 if page.photometric == _RGB else 1)
        deep_planes = bands > 1 and dtype == np.uint16 and (page.planarconfig, page.compression) == (2, 1)
        self.misread = self.picture and (deep_planes or (page.parent.is_bigtiff and page.parent.byteorder == ">"))
        self.ordinary = (colour or grey or not measured) and not self.misread
        self.no_data: float | None = None
        with contextlib.suppress(TypeError, ValueError):
            self.no_data = float(page.tags.valueof("GDAL_NODATA")) if measured else None

    def pages(self) -> list[Any]:
        return [page for series in self._series for page in series.pages]


class Tiff(TiffHeader):
    """A file that is read whole."""

    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data))
        check_shape(self.shape)
        self._size = len(data)

    def values(self) -> np.ndarray:
        page = self.page
        if max(map(operator.add, page.dataoffsets, page.databytecounts), default=0) > self._size:
            raise MediaError("the TIFF is truncated")
        with reporting():
            parts = [series.asarray(maxworkers=1) for series in self._series]
            values = np.moveaxis((np.stack(parts) if len(parts) > 1 else parts[0]).reshape(self._stored), self._axis, 2)
        return turned(numbers(values), page.tags.valueof("Orientation"))


def _three_axes(sides: tuple[int, ...], names: str) -> tuple[list[int], int]:
    """The shape, and which of its axes holds the bands."""
    axes = [(side, name) for side, name in zip(sides, names) if side > 1 or name in "YX"]
    shape, others = [side for side, _ in axes], [at for at, (_, name) in enumerate(axes) if name not in "YX"]
    if len(others) > 1:
        raise MediaError(f"it is a stack of {shape}; give `pixels=Pixels(reader=...)` a function that picks an image")
    if not others:
        return [*shape, 1], 2
    # tifffile stores a bare array as pages along its first axis, whatever that means.
    return shape, band_axis(tuple(shape)) if axes[others[0]][1] == "Q" else others[0]
