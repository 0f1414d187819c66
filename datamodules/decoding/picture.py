"""How a video's stored frames are shown."""

import contextlib
import struct
from typing import Any, NamedTuple

import numpy as np

from datamodules.decoding.media import check_pixels
from datamodules.errors import MediaError
from datamodules.settings import Size

_PROGRESSIVE = 1


class Picture(NamedTuple):
    """A frame is scaled to `stored`, turned left `turns` times, and then `mirrored`. `size` has square pixels."""

    stored: Size
    size: Size
    turns: int
    mirrored: bool
    interlaced: bool

    def upright(self, pixels: np.ndarray) -> np.ndarray:
        pixels = np.rot90(pixels, self.turns) if self.turns else pixels
        return pixels[:, ::-1] if self.mirrored else pixels


def measure(frame: Any, stream: Any) -> Picture:
    """By the video's first frame."""
    if stream.codec_context.name == "hevc" and stream.codec_context.codec_tag in ("dvh1", "dvhe"):
        raise MediaError("it is Dolby Vision without a base of ordinary colours (convert it to HDR10 or SDR)")
    degrees, mirrored, matrix = frame.rotation, False, None
    with contextlib.suppress(ValueError):  # PyAV shows no side data if any is of a kind that it does not know
        matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is not None:
        a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
        if mirrored := a * d < b * c:  # the mirror has negated the first column
            degrees = -np.degrees(np.arctan2(b, -a))
    turns, aspect = round(degrees / 90) % 4, stream.sample_aspect_ratio or stream.codec_context.sample_aspect_ratio
    size = frame.height, max(round(frame.width * (aspect or 1)), 1)
    check_pixels(size)
    interlaced = frame.interlaced_frame or stream.codec_context.field_order > _PROGRESSIVE
    return Picture((frame.height, frame.width), size[::-1] if turns % 2 else size, turns, mirrored, interlaced)
