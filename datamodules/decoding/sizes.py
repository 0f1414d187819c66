"""An image's size from its header alone."""

import contextlib
import io
import warnings
from typing import IO

from PIL import ExifTags, Image

from datamodules.decoding.jpeg import TURNS, read_header
from datamodules.decoding.pillow import FORMATS
from datamodules.decoding.pixels import Pixels
from datamodules.decoding.tiff import is_tiff
from datamodules.errors import MediaError
from datamodules.out_of_resources import check_machine
from datamodules.storage.stores import FileSystem, Store

_HEADS = 2**12, 2**18
"""Enough for most headers, and for one with a camera's preview. Over a network, a request costs more than bytes do."""
_Stored = tuple[int, int, int]
"""The stored height and width, and the EXIF orientation."""


def measure_image(store: Store, key: str, pixels: Pixels | None = None) -> tuple[int, ...]:
    """The upright height and width, and whether the stored pixels are transposed, flipped down and flipped across.

    All are 0 for a file that cannot be read.
    """
    pixels = pixels or Pixels()
    try:
        stored = None if pixels.reader else _from_header(store, key)
        height, width, orientation = stored or (*pixels.open(store.read(key)).size, 1)
    except MediaError:
        return 0, 0, 0, 0, 0
    turn = TURNS.get(orientation, (0, 0, 0))
    return (width, height, *turn) if turn[0] else (height, width, *turn)


def _from_header(store: Store, key: str) -> _Stored | None:
    for count in _HEADS[store.remote :]:
        head = _head(store, key, count)
        if is_tiff(head):
            extent = store.extent(key)
            return _of_tiff(extent.open(2**16) if extent.read else io.BytesIO(store.read(key)))
        if (stored := _of_picture(head)) or len(head) != count:
            return stored
    return _of_picture(store.read(key))


def _head(store: Store, key: str, count: int) -> bytes:
    """The whole file, if it cannot be read in parts."""
    if isinstance(store, FileSystem):
        store.local_path(key)  # so that a stored index notices a change
        return store.read_range(key, 0, count)
    size, _, read, _ = store.extent(key)
    return read(0, min(count, size)) if read else store.read(key)


def _of_picture(head: bytes) -> _Stored | None:
    if (header := read_header(head)) is not None:
        return *header.size, header.orientation
    with warnings.catch_warnings(action="ignore"):
        try:
            image = Image.open(io.BytesIO(head), formats=FORMATS)
        except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, Image.DecompressionBombError) as error:
            check_machine(error)
            return None
        with contextlib.suppress(Exception):  # damaged metadata
            exif = Image.Image.getexif(image)  # a PNG's own method would decode it
            return image.height, image.width, exif.get(ExifTags.Base.Orientation, 1)
    return image.height, image.width, 1


def _of_tiff(file: IO[bytes]) -> _Stored | None:
    import tifffile

    with contextlib.suppress(ValueError, IndexError):
        series = tifffile.TiffFile(file).series[0]
        if "Q" not in series.axes:  # a bare array does not say which axes are its sides
            page = series.keyframe
            return page.imagelength, page.imagewidth, page.tags.valueof("Orientation", 1)
    return None
