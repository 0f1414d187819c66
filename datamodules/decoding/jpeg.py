"""The fast paths for ordinary JPEGs: our C decoder, or else libjpeg-turbo, stopped below the last needed row."""

import math
import struct
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image

from datamodules import compiled
from datamodules.decoding import jpeg_scans as scans
from datamodules.decoding.media import Box, Media, check_pixels
from datamodules.decoding.pillow import decode_with_pillow
from datamodules.errors import MediaError
from datamodules.settings import Size

BLOCK = 16
"""Rows that are decoded together when colour is subsampled."""
CHANNELS = "RGB" if compiled.native else "RGBA"
"""What the resize takes most quickly."""
_EXIF = 0xE1
# For each EXIF orientation: transpose, then flip top to bottom, then left to right.
TURNS = {2: (0, 0, 1), 3: (0, 1, 1), 4: (0, 1, 0), 5: (1, 0, 0), 6: (1, 0, 1), 7: (1, 1, 1), 8: (1, 1, 0)}


class Header(NamedTuple):
    size: Size
    height_at: int
    scan_at: int
    progressive: bool
    orientation: int
    restarts: bool


def read_header(data: bytes) -> Header | None:
    """None for anything but an 8-bit grey or colour JPEG."""
    orientation, frame, restarts = 1, None, False
    for marker, at, end in scans.segments(data):
        if marker in scans.FRAMES:
            bits, height, width, channels = struct.unpack_from(">BHHB", data, at + 4)
            if bits != 8 or channels not in (1, 3) or not height * width:
                return None
            frame = (height, width), at + 5, marker == scans.PROGRESSIVE
        elif marker == _EXIF and data[at + 4 : at + 10] == b"Exif\0\0":
            orientation = _orientation(data[at + 4 : end])
        elif marker == scans.INTERVAL:
            restarts = True
        elif marker == scans.SCAN:
            return frame and Header(frame[0], frame[1], end, frame[2], orientation, restarts)
    return None


def _orientation(segment: bytes) -> int:
    if b"\x01\x12" not in segment and b"\x12\x01" not in segment:  # the tag, in either byte order
        return 1
    exif = Image.Exif()
    with warnings.catch_warnings(action="ignore"):  # damaged metadata does not harm the pixels
        try:
            exif.load(segment)
            return exif.get(ExifTags.Base.Orientation, 1)
        except (SyntaxError, struct.error, ValueError):
            return 1


def decode_box(data: bytes, box: Box) -> np.ndarray | None:
    """By the C decoder. None if it is not built, or leaves this file to the library."""
    if compiled.native is None:
        return None
    pixels = np.empty((box.height, box.width, 3), np.uint8)
    return pixels if compiled.native.decode((data, box, pixels, ()))[0] else None


def _shrink(box: Box, enough: Size | None) -> int:
    return (
        next((n for n in (8, 4, 2) if box.height >= n * enough[0] and box.width >= n * enough[1]), 1) if enough else 1
    )


class Jpeg(Media):
    def __init__(self, data: bytes, header: Header) -> None:
        check_pixels(header.size)
        if data.rfind(b"\xff\xd9") < header.scan_at:
            raise MediaError("the JPEG is truncated")
        self.data, self.header = data, header
        self.turn = TURNS.get(header.orientation, (0, 0, 0))
        self.size = header.size[::-1] if self.turn[0] else header.size
        self.has_jpegs = not (any(self.turn) or header.progressive)

    @property
    def weight(self) -> int:
        return len(self.data)

    def as_jpeg(self, index: int, box: Box, enough: Size | None = None) -> tuple[bytes, Box] | None:
        return (self.data, box) if self.has_jpegs and _shrink(box, enough) == 1 else None

    def frames(self, indices: Sequence[int], box: Box, enough: Size | None = None) -> Iterator[np.ndarray]:
        shrink = _shrink(box, enough)
        transposed, flip_rows, flip_columns = self.turn
        stored = box.unturned(self.size, self.turn)
        if shrink > 1 or (pixels := decode_box(self.data, stored)) is None:
            if (rows := self._decode(stored.top + stored.height, shrink)) is None:
                yield box.cut(decode_with_pillow(self.data))
                return
            pixels = stored.scaled((rows.shape[0] * shrink, rows.shape[1] * shrink), rows.shape[:2]).cut(rows)
        if transposed:
            pixels = cv2.transpose(pixels)
        if flip_rows or flip_columns:
            pixels = cv2.flip(pixels, flip_columns - flip_rows * flip_columns * 2)
        yield pixels

    def _decode(self, bottom: int, shrink: int) -> np.ndarray | None:
        """The rows down to `bottom` at least, or None for an oddity that Pillow should judge."""
        (height, width), at = self.header.size, self.header.height_at
        data = self.data
        # Two more rows, as colour is interpolated from the row below. `c/jpeg_blocks.c` reads just as far.
        rows = height if self.header.progressive else min(math.ceil((bottom + 2 * shrink) / BLOCK) * BLOCK, height)
        if rows < 8 * shrink or width < 8 * shrink:
            rows = height
        if rows < height:
            end = scans.end_of_rows(data, rows) if self.header.restarts else len(data)
            data = b"".join((data[:at], rows.to_bytes(2), memoryview(data)[at + 2 : end], scans.END))
        pixels = np.empty((math.ceil(rows / shrink), math.ceil(width / shrink), len(CHANNELS)), np.uint8)
        smallest = {"min_height": pixels.shape[0], "min_width": pixels.shape[1]} if shrink > 1 else {}
        if scans.decode(data, CHANNELS, buffer=pixels, **smallest):
            return pixels
        scans.check(self.data)
        return None
