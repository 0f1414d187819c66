"""A scene is an image or mask that is opened once, and then read a tile at a time."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from datamodules.decoding.arrays import numbers
from datamodules.decoding.bands import Bands
from datamodules.decoding.blocks import in_memory
from datamodules.decoding.grounds import ground_for, is_measured
from datamodules.decoding.images import tiff_as_rgb
from datamodules.decoding.jpeg import Jpeg
from datamodules.decoding.masks import stored_values
from datamodules.decoding.media import Box, Decoded, Loss, Media
from datamodules.decoding.pixels import WIDENED, Pixels, extremes
from datamodules.decoding.tiff_parts import TiffParts, open_parts
from datamodules.errors import MediaError
from datamodules.settings import Size
from datamodules.storage.stores import Store

_PATCH, _PATCHES = 128, 3
_BAND_PIXELS = 2**24


class Region(Decoded):
    """One tile of a scene. Sizes and boxes are the whole file's, but only `whole` is there.

    `levels` stand for the scene's values, so that all its tiles are scaled alike.
    """

    def __init__(self, pixels: np.ndarray, box: Box, source: Media, levels: np.ndarray | None = None) -> None:
        super().__init__([pixels], plain=source.bands is None, loss=source.loss)
        self.pixels, self.size, self.is_cached = pixels, source.size, source.is_cached
        self._box, self._levels = box, levels

    @property
    def whole(self) -> Box:
        return self._box

    @property
    def weight(self) -> int:
        return self.pixels.nbytes

    def levels(self) -> np.ndarray:
        return self.pixels if self._levels is None else self._levels

    def frames(self, indices: Sequence[int], box: Box, enough: Size | None = None) -> Iterator[np.ndarray]:
        return super().frames(indices, box.within(self._box))


class Scene:
    """`pixels` says how an image's values will be scaled. A mask has none."""

    def __init__(self, media: Media, pixels: Pixels | None = None) -> None:
        self.media, self._levels = media, None
        if pixels is None or media.bands is None:
            return
        if isinstance(pixels.range, str):
            ends = [end for band in bands_of(media) for end in extremes(band, otherwise=())]
            self._levels = np.array(ends, float)
        elif pixels.range is None and not media.loss & Loss.UINT8:
            values = glimpse(media.size, lambda box: next(media.frames([0], box)))
            self._levels = np.array(extremes(values), values.dtype)

    def cut(self, box: Box) -> Region:
        # A copy, or the tiles that wait for a batch would each keep a whole image in memory.
        return Region(np.array(next(self.media.frames([0], box)), order="C"), box, self.media, self._levels)


class _TiffScene(Media):
    """`convert` makes pixels of stored values, and `like` is what it makes of the file as a whole."""

    def __init__(self, parts: TiffParts, convert: Callable[[np.ndarray], Media], like: Media, held: int) -> None:
        self._parts, self._convert, self._held = parts, convert, held
        self.size, self.bands, self.loss = parts.size, like.bands, like.loss

    @property
    def weight(self) -> int:
        return self._parts.weight + self._held

    def frames(self, indices: Sequence[int], box: Box, enough: Size | None = None) -> Iterator[np.ndarray]:
        part = self._convert(self._parts.values(box))
        return part.frames(indices, part.whole)


def open_scene(store: Store, key: str, pixels: Pixels, *, in_order: bool) -> Media:
    """`in_order` says that all its tiles are read in turn. Otherwise a JPEG is decoded only as far as each needs."""
    parts, data = (None, None) if pixels.reader else _opened(store, key)
    if parts is not None and (parts.picture or not pixels.plain):
        return _image_scene(parts, pixels, len(data or b""))
    try:
        media = pixels.open(store.read(key) if data is None else data)
    except MediaError as error:
        raise _with_advice(error) from None
    return Decoded(list(media.frames([0], media.whole))) if in_order and isinstance(media, Jpeg) else media


def open_mask_scene(store: Store, key: str, *, colours: bool) -> Media:
    """With one band, which has what `stored_values` gives."""

    def as_media(mask: object) -> Media:
        return Decoded([stored_values(mask, colours=colours)[..., None]], plain=False)

    parts, data = _opened(store, key)
    if parts is not None and parts.header.shape[2] == 1 and not colours and parts.palette is None:
        return _TiffScene(parts, lambda values: as_media(values[..., 0]), as_media([[0]]), len(data or b""))
    if parts is not None and parts.picture and parts.header.dtype == np.uint8 and not parts.header.alpha:
        return _TiffScene(parts, lambda values: as_media(parts.as_image(values)), as_media([[0]]), len(data or b""))
    try:
        return as_media(store.read(key) if data is None else data)
    except MediaError as error:
        raise _with_advice(error) from None


def _opened(store: Store, key: str) -> tuple[TiffParts | None, bytes | None]:
    """The file as a TIFF, if it is one, and its bytes if its store gives them only whole."""
    if (extent := store.extent(key)).read is not None:
        return open_parts(extent), None
    data = store.read(key)
    return open_parts(in_memory(data)), data


def _with_advice(error: MediaError) -> MediaError:
    advice = ", or save it as a tiled TIFF; its bands may need `pixels`, and its compression datamodules[tiff]"
    return MediaError(f"{error}{advice * ('past the limit' in str(error))}")


def _image_scene(parts: TiffParts, pixels: Pixels, held: int) -> Media:
    """What reading infers from a whole image is inferred once, from a glimpse, so that all tiles are read alike."""
    tiff = parts.header
    is_telling = tiff.alpha or (pixels.plain and tiff.dtype.itemsize > 1)
    typical = glimpse(parts.size, parts.values) if is_telling else np.zeros((1, 1, tiff.shape[2]), tiff.dtype)
    alpha = None if tiff.alpha and is_measured(typical[..., -1]) else tiff.alpha
    ground = ground_for(typical) if tiff.alpha else None

    def convert(values: np.ndarray, ground: tuple[int, ...] | None = ground) -> Media:
        if pixels.plain and (values.shape[2], values.dtype) == (3, np.uint8) and not tiff.no_data:
            return Decoded([values])
        if pixels.plain:
            return tiff_as_rgb(tiff, parts.as_image(values), lambda: values, pixels.behind or ground)
        shown = values if parts.palette is None else parts.palette[values[..., 0]]
        return pixels.chosen(Bands(numbers(shown), alpha, tiff.no_data, ground=ground))

    like = convert(typical, None)
    if not pixels.plain:  # some tiles may have gaps, and so become floats
        like.loss |= WIDENED.get(numbers(typical).dtype, Loss(0))
    return _TiffScene(parts, convert, like, held)


def glimpse(size: Size, read: Callable[[Box], np.ndarray]) -> np.ndarray:
    """A few patches from all over an image, as one."""
    spans = []
    for side in size:
        count = math.ceil(side / _PATCH)
        starts = np.unique(((np.arange(_PATCHES) + 0.5) * count / _PATCHES).astype(int)) * _PATCH
        spans.append([(start, min(_PATCH, side - start)) for start in starts.tolist()])
    rows = [[read(Box(top, left, height, width)) for left, width in spans[1]] for top, height in spans[0]]
    return np.concatenate([np.concatenate(row, 1) for row in rows])


def bands_of(media: Media) -> Iterator[np.ndarray]:
    """All of a scene, some rows at a time."""
    height, width = media.size
    step = max(_BAND_PIXELS // (width * (media.bands or 3)), 1)
    return (next(media.frames([0], Box(top, 0, min(step, height - top), width))) for top in range(0, height, step))
