"""A JPEG's segments, and damage in its scans.

libjpeg-turbo reports only its first warning. So after a harmless one, the file is decoded again without what is odd.
"""

import contextlib
import math
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import simplejpeg

from datamodules.errors import MediaError

PROGRESSIVE, INTERVAL, SCAN = 0xC2, 0xDD, 0xDA
FRAMES = 0xC0, 0xC1, PROGRESSIVE
END = b"\xff\xd9"
_TABLES = 0xC4, 0xDB
_RESTART = 0xD0
"""The first of eight markers, which take turns."""
_DAMAGE = ("premature end", "bad huffman code", "instead of rst")
_LEFT_OVER = "extraneous bytes before marker 0xd9"
_MOST_ACROSS = 2000
"""Units in a row that keep it within a JPEG's greatest width."""


def segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Each marker with its segment's start and end, as far as the first scan. Spare bytes are passed over."""
    at = 2 if data[:2] == b"\xff\xd8" else len(data)
    while 0 <= (at := data.find(b"\xff", at)) <= len(data) - 10:
        if (marker := data[at + 1]) in (0, 0xFF):
            at += 1
            continue
        start, at = at, at + 2 + (data[at + 2] << 8 | data[at + 3])
        yield marker, start, at
        if marker == SCAN:
            return


def decode(data: bytes, colours: str, **options: Any) -> bool:
    """False for an oddity. Data that is left at the very end is none, as nothing can hide behind it."""
    try:
        simplejpeg.decode_jpeg(data, colours, strict=True, **options)
    except ValueError as error:
        if any(sign in str(error).lower() for sign in _DAMAGE):
            raise MediaError(str(error)) from None
        return _LEFT_OVER in str(error)
    return True


class _Scan(NamedTuple):
    """The first one, with only the segments that it needs.

    Attributes:
        unit: The height and width of the blocks that are coded together.
        interval: The units between restart markers, or 0 unless this scan is the only one.
    """

    tables: bytes
    frame: bytes
    header: bytes
    start: int
    unit: tuple[int, int]
    interval: int

    def units(self, rows: int | None = None) -> int:
        height, width = struct.unpack_from(">HH", self.frame, 5)
        return math.ceil((rows or height) / self.unit[0]) * math.ceil(width / self.unit[1])

    def restarts(self, data: bytes) -> np.ndarray:
        """The places of the restart markers."""
        codes = np.frombuffer(data, np.uint8, offset=self.start)
        (places,) = (codes[:-1] == 0xFF).nonzero()
        return places[codes[1:].take(places) >> 3 == _RESTART >> 3] + self.start


def _first_scan(data: bytes) -> _Scan:
    tables, frame, interval, header, end = b"", b"", 0, b"", 0
    for marker, start, end in segments(data):
        header = data[start:end]
        tables += header if marker in (*_TABLES, INTERVAL) else b""
        frame = header if marker in FRAMES else frame
        interval = int.from_bytes(header[4:6]) if marker == INTERVAL else interval
    factors = frame[11::3] if frame[9] > 1 else b"\x11"
    unit = 8 * max((each & 15 for each in factors), default=0), 8 * max((each >> 4 for each in factors), default=0)
    if frame[1] != PROGRESSIVE:  # some cameras leave the last three numbers at zero
        header = header[:-3] + b"\0\x3f\0"
    alone = frame[1] != PROGRESSIVE and header[4:5] == frame[9:10] and all(unit)
    return _Scan(tables, frame, header, end, unit, interval * alone)


def end_of_rows(data: bytes, rows: int) -> int:
    """Where the restart interval ends that has the last of these rows. What follows would look like an oddity."""
    if (scan := _first_scan(data)).interval:
        with contextlib.suppress(IndexError):
            return int(scan.restarts(data)[(scan.units(rows) - 1) // scan.interval])
    return len(data)


def check(data: bytes) -> None:
    """Raises MediaError for damage. Each restart interval is decoded as a picture of its own."""
    scan, smallest = _first_scan(data), {"min_height": 1, "min_width": 1}
    if not scan.interval:
        decode(b"".join((data[:2], scan.tables, scan.frame, scan.header, data[scan.start :])), "GRAY", **smallest)
        return
    firsts, places = range(0, scan.units(), scan.interval), scan.restarts(data)
    if [data[at + 1] for at in places[: len(firsts) - 1]] != [_RESTART + at % 8 for at in range(len(firsts) - 1)]:
        raise MediaError("the JPEG is damaged: it lacks a restart marker")
    for first, start, end in zip(firsts, [scan.start, *places + 2], [*places, len(data)]):
        count = min(scan.interval, scan.units() - first)
        across = next(each for each in range(min(count, _MOST_ACROSS), 0, -1) if count % each == 0)
        sides = struct.pack(">HH", min(count // across, _MOST_ACROSS) * scan.unit[0], across * scan.unit[1])
        frame = scan.frame[:5] + sides + scan.frame[9:]
        decode(b"".join((data[:2], scan.tables, frame, scan.header, data[start:end], END)), "GRAY", **smallest)
