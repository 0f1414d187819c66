"""Reads part of a TIFF from only the tiles or strips that hold it."""

import itertools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from PIL import Image

from datamodules.decoding.arrays import check_shape, reporting, turned
from datamodules.decoding.jpeg import TURNS
from datamodules.decoding.media import Box
from datamodules.decoding.tiff import TiffHeader, is_tiff
from datamodules.errors import MediaError
from datamodules.storage.stores import Extent

_BLACK_IS_ZERO, _RGB, _PALETTE, _YCBCR = 1, 2, 3, 6
_UNCOMPRESSED, _JPEG = 1, 7
_PREMULTIPLIED = 1
_GAP = 64
"""Bytes that are read through to save a request. GDAL puts a few between one tile and the next."""
_HEADER_BYTES = 2**16
_USUAL_ROWS = 512


def open_parts(extent: Extent) -> "TiffParts | None":
    """None for any other file, and for a TIFF that only Pillow reads as it should be shown."""
    with extent.open(_HEADER_BYTES if extent.remote else 2**12) as file:
        if not is_tiff(file.read(4)):
            return None
        try:
            file.seek(0)
            header = TiffHeader(file)
            with reporting():
                pages = header.pages()
                parts = TiffParts(extent, header, pages) if _is_readable(header, pages) else None
        except MediaError:  # reading it whole names the damage
            return None
    if parts is not None and parts.end > extent.size:
        raise MediaError("the TIFF is truncated")
    return parts


def _is_readable(header: TiffHeader, pages: list[Any]) -> bool:
    from tifffile import TIFF

    page = header.page
    as_rgb = (page.photometric, page.compression, page.planarconfig) == (_YCBCR, _JPEG, 1)
    indexed = page.photometric == _PALETTE and header.shape[2] == 1 and header.dtype == np.uint8
    return (
        (page.photometric in (_BLACK_IS_ZERO, _RGB) or as_rgb or indexed)
        and header.shape == (page.imagelength, page.imagewidth, len(pages) * page.samplesperpixel)
        and page.bitspersample == (1 if header.dtype == bool else 8 * header.dtype.itemsize)
        and _PREMULTIPLIED not in page.extrasamples
        and page.compression in TIFF.DECOMPRESSORS
        and page.predictor in TIFF.UNPREDICTORS
        and all(each is not None and len(each.dataoffsets) == math.prod(page.chunked) for each in pages)
    )


class TiffParts:
    """It holds no open file, and threads may share it.

    Attributes:
        size: Upright.
        end: Where the last of its pixels should lie in the file.
        palette: `[256, 3]` colours, if its values are positions among them.
        picture: Whether it is grey or colour, with no further band but alpha.
    """

    def __init__(self, extent: Extent, header: TiffHeader, pages: list[Any]) -> None:
        assert extent.read is not None
        self._read, self.header, page = extent.read, header, header.page
        self._orientation = page.tags.valueof("Orientation")
        self._turn = TURNS.get(self._orientation, (0, 0, 0))
        height, width, _ = header.shape
        self.size = (width, height) if self._turn[0] else (height, width)
        self.palette = (np.asarray(page.colormap).T >> 8).astype(np.uint8) if page.photometric == _PALETTE else None
        self.picture = header.picture or page.photometric in (_PALETTE, _YCBCR)

        # A segment is a tile or a strip, of all bands or of one plane.
        self._segment = (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, page.imagewidth)
        self._bands = page.shaped[-1]
        grid = [math.ceil(side / step) for side, step in zip(header.shape, self._segment)]
        self._starts = np.array([each.dataoffsets for each in pages], np.int64).reshape(-1, *grid)
        self._lengths = np.array([each.databytecounts for each in pages], np.int64).reshape(-1, *grid)
        self.end = int((self._starts + self._lengths).max())
        self._decode: Callable[..., Any] = page.decode
        self._tables = {"jpegtables": page.jpegtables, "jpegheader": page.jpegheader}
        as_stored = (page.compression, page.predictor, page.fillorder) == (_UNCOMPRESSED, 1, 1)
        self._by_row = as_stored and not page.is_tiled and header.dtype != bool and bool(self._lengths.all())
        self._last: tuple[Box, np.ndarray] | None = None
        self._turn_at_strips = threading.Lock()

    @property
    def weight(self) -> int:
        """About the bytes that it holds: its tables, and the strips that were read last."""
        height, width, bands = self.header.shape
        rows = 0 if self.header.page.is_tiled else min(height, _USUAL_ROWS + self._segment[0] * (not self._by_row))
        return _HEADER_BYTES + 100 * self._starts.size + rows * width * bands * self.header.dtype.itemsize

    def values(self, box: Box) -> np.ndarray:
        """`[H, W, C]`, for a box of the upright image."""
        check_shape((box.height, box.width, self.header.shape[2]))
        stored = box.unturned(self.size, self._turn)
        if self.header.page.is_tiled:
            return turned(self._assembled(stored), self._orientation)
        with self._turn_at_strips:  # the boxes beside this one need the same strips, and often come next
            if self._last is None or self._last[0].shared(stored) != stored:
                rows = self._strips_around(stored)
                self._last = rows, self._assembled(rows)
            rows, values = self._last
        return turned(stored.within(rows).cut(values), self._orientation)

    def as_image(self, values: np.ndarray) -> Image.Image:
        """A picture's values as Pillow would have read them, at 8 bits."""
        values = (values >> 8 * (values.itemsize - 1)).astype(np.uint8) if values.itemsize > 1 else values
        image = Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)
        if self.palette is not None:
            image.putpalette(self.palette.tobytes())
        return image

    def _strips_around(self, box: Box) -> Box:
        (height, width, bands), step = self.header.shape, 1 if self._by_row else self._segment[0]
        top, bottom = box.top // step * step, min(math.ceil((box.top + box.height) / step) * step, height)
        check_shape((bottom - top, width, bands))
        return Box(top, 0, bottom - top, width)

    def _assembled(self, box: Box) -> np.ndarray:
        out = np.empty((box.height, box.width, self.header.shape[2]), self.header.dtype)
        (height, width), bands = self._segment, self._bands
        check_shape((1 if self._by_row else height, width, bands))
        rows = range(box.top // height, (box.top + box.height - 1) // height + 1)
        columns = range(box.left // width, (box.left + box.width - 1) // width + 1)
        places = list(itertools.product(range(len(self._starts)), rows, columns))
        segments = [Box(row * height, column * width, height, width) for _, row, column in places]
        spans = [(int(self._starts[place]), int(self._lengths[place])) for place in places]
        if self._by_row:  # such a strip may be the whole image, but each of its rows can be found
            stride, wanted = width * bands * out.itemsize, [segment.shared(box) for segment in segments]
            spans = [
                (start + (part.top - segment.top) * stride, part.height * stride)
                for (start, _), part, segment in zip(spans, wanted, segments)
            ]
            segments = wanted
        for at, data in self._fetched(spans):
            first, part = places[at][0] * bands, segments[at].shared(box)
            target = part.within(box).cut(out)[..., first : first + bands]
            with reporting():
                if data:
                    target[:] = part.within(segments[at]).cut(self._decoded(data, places[at]))
                else:  # a sparse file leaves out what has no data
                    target[:] = self.header.page.nodata
        return out

    def _decoded(self, data: bytes, place: tuple[int, ...]) -> np.ndarray:
        if self._by_row:
            kind = self.header.dtype.newbyteorder(self.header.page.parent.byteorder)
            return np.frombuffer(data, kind).reshape(-1, self._segment[1], self._bands)
        number = int(np.ravel_multi_index(place, self._starts.shape)) % len(self.header.page.dataoffsets)
        return self._decode(data, number, **self._tables)[0][0]

    def _fetched(self, spans: list[tuple[int, int]]) -> Iterator[tuple[int, Any]]:
        """The position and bytes of each (start, length). Those that adjoin take one request."""
        runs: list[list[int]] = []
        for at in sorted(range(len(spans)), key=spans.__getitem__):
            if not spans[at][1]:
                yield at, b""
            elif runs and 0 <= spans[at][0] - sum(spans[runs[-1][-1]]) <= _GAP:
                runs[-1].append(at)
            else:
                runs.append([at])
        for run in runs:
            first, end = spans[run[0]][0], sum(spans[run[-1]])
            if end > self.end:
                raise MediaError("the TIFF's strips are shorter than its rows")
            data = memoryview(self._read(first, end))
            yield from ((at, data[spans[at][0] - first : sum(spans[at]) - first]) for at in run)
