"""Segmentation masks, as the numbers that they store."""

import contextlib
import io
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from datamodules.decoding.bands import is_npy, read_bands
from datamodules.decoding.media import DECODING_BYTES, check_pixels
from datamodules.decoding.tiff import Tiff, is_tiff
from datamodules.errors import MediaError
from datamodules.out_of_resources import check_machine
from datamodules.samples.table import COLOUR, pack


def spell(value: int) -> str:
    return repr(f"#{value - COLOUR:06x}") if value >= COLOUR else str(value)


def stored_values(mask: Any, *, colours: bool = False) -> np.ndarray:
    """`[H, W]` integers from a file's bytes, a Pillow image or an array.

    A palette gives its indices and grey its levels, unless `colours` are asked for. A file that can hold only black
    and white gives booleans, since white may stand for 1 or for 255.
    """
    if isinstance(mask, bytes) and _is_array(mask):
        mask = read_bands(mask).values
    elif isinstance(mask, bytes | Image.Image):
        mask = _decoded(mask, colours)
    try:
        values = np.asarray(mask)
    except ValueError:
        raise MediaError(f"it is a {type(mask).__name__} of unlike parts, not [H, W] whole numbers") from None
    if values.ndim == 3 and 1 in values.shape[::2]:
        values = values[0] if len(values) == 1 else values[..., 0]
    if values.dtype.kind == "f" and (values == values.round()).all():
        values = values.astype(np.int32)
    if values.ndim == 3 and not colours and values.dtype.kind in "iub" and values.max(initial=0) == 1:
        for axis in (2, 0):  # a plane for each class, of which every pixel has one
            if (values.sum(axis) == 1).all():
                return values.argmax(axis)
    if values.dtype.kind not in "iub" or not (values.ndim == 2 or (values.ndim == 3 and values.shape[2] in (3, 4))):
        raise MediaError(f"it is {values.dtype}{list(values.shape)}, not [H, W] whole numbers or [H, W, 3] colours")
    if values.ndim == 2:
        return values
    red, green, blue = (values[..., channel] for channel in range(3))
    if not colours and np.array_equal(red, green) and np.array_equal(red, blue):
        return red
    return pack(*(channel.astype(np.int32) for channel in (red, green, blue)))


def distinct_values(mask: np.ndarray) -> np.ndarray:
    """Masks are mostly long runs, so dropping repeats first spares most of the sort."""
    return np.union1d(mask[:, 0], mask[:, 1:][mask[:, 1:] != mask[:, :-1]])


def palette_of(mask: bytes) -> dict[int, int]:
    """The colour of each index that a palette mask uses. Black and white are told by their colour anyway."""
    with contextlib.suppress(OSError, ValueError, SyntaxError, EOFError, IndexError, Image.DecompressionBombError):
        image = Image.open(io.BytesIO(mask), formats=("PNG", "BMP", "TIFF", "GIF"))
        if image.mode == "P" and not _is_black_and_white(image):
            palette = np.reshape(image.getpalette() or (), (-1, 3)).tolist()
            return {index: pack(*palette[index]) for index in np.flatnonzero(image.histogram()).tolist()}
    return {}


def _is_array(data: bytes) -> bool:
    """NumPy's own format, or a TIFF of its default numbers, which have 64 bits and are past Pillow."""
    with contextlib.suppress(MediaError):
        return is_npy(data) or (is_tiff(data) and Tiff(data).dtype.itemsize == 8)
    return False


def _decoded(mask: bytes | Image.Image, colours: bool) -> np.ndarray:
    needed = 1
    try:
        formats = ("PNG", "BMP", "TIFF", "GIF", "WEBP", "PPM", "JPEG")
        image = Image.open(io.BytesIO(mask), formats=formats) if isinstance(mask, bytes) else mask
        check_pixels((image.height, image.width))
        needed = DECODING_BYTES * image.height * image.width
        lossy = image.format == "JPEG"
        ImageOps.exif_transpose(image := image if isinstance(mask, bytes) else image.copy(), in_place=True)
        if "A" in image.getbands() and image.getchannel("A").getextrema()[0] != 255 and not colours:
            plain = image.convert("RGB").getcolors(1) is not None  # a cut-out, drawn in alpha alone
            image = image.getchannel("A") if plain else image
        if image.mode == "P" and not colours and _is_black_and_white(image):
            return np.asarray(image.convert("L")) > 0
        mode = "RGB" if colours else "L" if lossy or image.mode == "LA" else image.mode
        return np.asarray(image if mode == image.mode else image.convert(mode))
    except Image.UnidentifiedImageError:
        raise MediaError("it is not an image or a .npy array, and a `reader` is not used for masks") from None
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        check_machine(error, needed)
        raise MediaError(str(error)) from None


def _is_black_and_white(image: Image.Image) -> bool:
    """Programs that shrink a file to a palette put the two colours in any order."""
    palette = np.reshape(image.getpalette() or (), (-1, 3)).sum(1)
    return bool(
        np.isin(palette, (0, 765)).all() and np.asarray(image).max() <= 1 and len(set(palette[:2])) == len(palette[:2])
    )
