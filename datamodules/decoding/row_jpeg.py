"""JPEGs with a restart marker after each row of blocks, so that any rows can be cut out as a smaller valid JPEG."""

import math

import cv2
import numpy as np
import simplejpeg

from datamodules.decoding.jpeg import BLOCK, read_header
from datamodules.decoding.media import Box

QUALITY = 90
_FIRST_RESTART, _END = 0xD0, 0xD9


def encode(pixels: np.ndarray) -> bytes:
    """A table of little-endian uint32, then the JPEG. The table: where the height is, then where each row starts."""
    options = [cv2.IMWRITE_JPEG_QUALITY, QUALITY, cv2.IMWRITE_JPEG_OPTIMIZE, 1]
    options += [cv2.IMWRITE_JPEG_RST_INTERVAL, math.ceil(pixels.shape[1] / BLOCK)]
    jpeg = cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), options)[1].ravel()
    header = read_header(jpeg.tobytes())
    assert header is not None
    scan = jpeg[header.scan_at :]
    markers = np.flatnonzero((scan[:-1] == 0xFF) & (scan[1:] != 0)) + header.scan_at
    return np.array([header.height_at, header.scan_at, *(markers + 2)], "<u4").tobytes() + jpeg.tobytes()


def decode(data: np.ndarray, height: int, box: Box) -> np.ndarray:
    rows = math.ceil(height / BLOCK)
    table, jpeg = data[: 4 * (rows + 2)].view("<u4").tolist(), data[4 * (rows + 2) :]
    height_at, starts = table[0], table[1:]
    # One more line on each side, as colour is interpolated between lines.
    first, stop = max(box.top - 1, 0) // BLOCK, min((box.top + box.height) // BLOCK + 1, rows)
    part = np.concatenate([jpeg[: starts[0]], jpeg[starts[first] : starts[stop]]])
    patch = part.data
    patch[height_at : height_at + 2] = (min(stop * BLOCK, height) - first * BLOCK).to_bytes(2)
    shift = starts[0] - starts[first] - 1
    for number, start in enumerate(starts[first + 1 : stop]):
        patch[start + shift] = _FIRST_RESTART + number % 8
    patch[-1] = _END
    return box._replace(top=box.top - first * BLOCK).cut(simplejpeg.decode_jpeg(part, "RGBA"))
