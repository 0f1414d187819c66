"""Every other image format, and unusual JPEGs."""

import importlib.util
import io
import struct
import warnings

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps

from datamodules.decoding.grounds import on_ground
from datamodules.decoding.media import DECODING_BYTES, check_pixels
from datamodules.errors import MediaError
from datamodules.out_of_resources import check_machine

# Formats are named because Pillow hands others, such as EPS, to outside programs.
_AVIF = ("AVIF",) if importlib.util.find_spec("PIL._avif") else ()
FORMATS = ("JPEG", "PNG", "WEBP", *_AVIF, "GIF", "BMP", "TIFF", "PPM")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
UNKNOWN_RANGE = "whose range is unknown; give it as `pixels=Pixels(range=(low, high))`"


def decode_with_pillow(data: bytes) -> np.ndarray:
    return from_pillow(load_with_pillow(data))


def load_with_pillow(data: bytes) -> Image.Image:
    if not data:
        raise MediaError("the file is empty")
    if data[4:8] == b"ftyp" and data[8:12] in _HEIF_BRANDS and b"avif" not in data[:64]:
        return _decode_heic(data)
    with warnings.catch_warnings(action="ignore"):  # about metadata, and about sizes that are checked here
        needed = 1
        try:
            image = Image.open(io.BytesIO(data), formats=FORMATS)
            check_pixels((image.height, image.width))
            needed = DECODING_BYTES * image.height * image.width
            image.load()
        except Image.UnidentifiedImageError:
            if data[:2] == b"\xff\xd8":
                raise MediaError("the JPEG is damaged, or of a kind that is not supported, such as 12-bit") from None
            if not _AVIF and data[4:8] == b"ftyp" and b"avif" in data[:64]:
                raise MediaError("reading AVIF needs a newer Pillow; run: pip install 'pillow>=11.3'") from None
            raise MediaError(f"it is not an image (it starts with {data[:12]!r})") from None
        except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, Image.DecompressionBombError) as error:
            check_machine(error, needed)
            raise MediaError(str(error)) from None
        return upright(image)


def _decode_heic(data: bytes) -> Image.Image:
    try:
        import pillow_heif
    except ImportError:
        raise MediaError("reading HEIC needs an extra; run: pip install 'datamodules[heic]'") from None
    needed = 1
    try:
        file = pillow_heif.open_heif(data)
        check_pixels(file.size[::-1])
        needed = DECODING_BYTES * file.size[0] * file.size[1]
        # libheif has turned it upright already, so its EXIF orientation must not be applied again.
        return Image.fromarray(np.asarray(file.to_pillow()))
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        check_machine(error, needed)
        raise MediaError(str(error).strip()) from None


def orientation(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def upright(image: Image.Image) -> Image.Image:
    try:
        return ImageOps.exif_transpose(image) if orientation(image) != 1 else image
    except (SyntaxError, struct.error):  # damaged metadata
        image.load()
        return image


def from_pillow(image: Image.Image, background: tuple[int, ...] | None = None) -> np.ndarray:
    """8-bit RGB."""
    if image.mode[0] in "IF":  # Pillow would clip these to white
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() > 65535:
            raise MediaError(f"it has signed or 32-bit pixels, {UNKNOWN_RANGE}")
        image = Image.fromarray((values >> 8).astype(np.uint8))
    if image.has_transparency_data:
        values = np.asarray(image if image.mode == "RGBA" else image.convert("RGBA"))
        opaque = values[..., 3].min() == 255
        return cv2.cvtColor(values, cv2.COLOR_RGBA2RGB) if opaque else np.array(on_ground(values, background))
    return np.array(image.convert("RGB"))
