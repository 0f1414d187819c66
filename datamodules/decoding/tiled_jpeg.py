"""JPEGs with a restart marker every few blocks, so that any box can be cut out as a smaller valid JPEG.

Markers do not change a JPEG's pixels.
"""

import functools
import math

import cv2
import numpy as np
import simplejpeg

from datamodules.decoding.jpeg import BLOCK, CHANNELS, decode_box, read_header
from datamodules.decoding.media import Box
from datamodules.settings import Size

QUALITY = 90
_FIRST_RESTART, _END = 0xD0, 0xD9


@functools.cache
def _blocks_in_tile(width: int) -> int:
    """All tiles must be equally long, so a row whose blocks do not divide is one tile."""
    blocks = math.ceil(width / BLOCK)
    return next((count for count in (4, 3, 5, 2, 7) if blocks % count == 0), blocks)


def encode(pixels: np.ndarray) -> bytes:
    """A table of little-endian uint32, then the JPEG. The table: where the height is, then where each tile starts."""
    options = [cv2.IMWRITE_JPEG_QUALITY, QUALITY, cv2.IMWRITE_JPEG_OPTIMIZE, 1]
    options += [cv2.IMWRITE_JPEG_RST_INTERVAL, _blocks_in_tile(pixels.shape[1])]
    jpeg = cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), options)[1].ravel()
    header = read_header(jpeg.tobytes())
    assert header is not None
    scan = jpeg[header.scan_at :]
    markers = np.flatnonzero((scan[:-1] == 0xFF) & (scan[1:] != 0)) + header.scan_at
    return np.array([header.height_at, header.scan_at, *(markers + 2)], "<u4").tobytes() + jpeg.tobytes()


def decode(jpeg: bytes, box: Box) -> np.ndarray:
    """What `cut` gave."""
    return box.cut(simplejpeg.decode_jpeg(jpeg, CHANNELS)) if (pixels := decode_box(jpeg, box)) is None else pixels


def cut(data: np.ndarray, size: Size, box: Box, *, whole_rows: bool = False) -> tuple[bytes, Box]:
    """The tiles that the box touches as a JPEG, and the box in it.

    With `whole_rows`, each row of blocks is one tile.
    """
    (height, width), tile = size, size[1] if whole_rows else BLOCK * _blocks_in_tile(size[1])
    rows, across = math.ceil(height / BLOCK), math.ceil(width / tile)
    table = data[: 4 * (rows * across + 2)].view("<u4").tolist()
    jpeg, height_at = data.data[4 * len(table) :], table.pop(0)
    # One more pixel on each side, as colour is interpolated between them.
    top, bottom = max(box.top - 1, 0) // BLOCK, min((box.top + box.height) // BLOCK + 1, rows)
    left, right = max(box.left - 1, 0) // tile, min((box.left + box.width) // tile + 1, across)
    part, number = bytearray(jpeg[: table[0]]), 0
    sides = min(bottom * BLOCK, height) - top * BLOCK, min(right * tile, width) - left * tile
    part[height_at : height_at + 4] = sides[0].to_bytes(2) + sides[1].to_bytes(2)
    for row in range(top * across, bottom * across, across):
        start, *ends = table[row + left : row + right + 1]
        shift = len(part) - start - 1
        part += jpeg[start : ends[-1]]
        for end in ends:
            part[end + shift] = _FIRST_RESTART + number % 8
            number += 1
    part[-1] = _END
    return bytes(part), Box(box.top - top * BLOCK, box.left - left * tile, *box[2:])
