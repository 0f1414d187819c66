"""The setting that says which of a file's values a model gets."""

import io
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import numpy as np
from PIL import Image, ImageColor
from torch import Tensor

from datamodules.callables import fingerprint
from datamodules.decoding.bands import Bands, from_array, from_image, read_bands
from datamodules.decoding.grounds import like, on_ground
from datamodules.decoding.images import as_bands, as_pixels, bands_lost, open_image, open_pillow
from datamodules.decoding.media import Box, Decoded, Loss, Media
from datamodules.decoding.pillow import upright
from datamodules.errors import DataModulesError, MediaError, SettingError
from datamodules.out_of_resources import check_machine
from datamodules.settings import Size, settings
from datamodules.storage.names import IMAGE_SUFFIXES

LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_FOR_READERS = "dcm dicom ima nii nii.gz mha nrrd fits fit npz h5 hdf5 exr jp2 pfm dng cr2 nef arw raw bin".split()  # noqa: SIM905
_DARK = 2**14
_RANGE = "Give the data's own range, as in `pixels=Pixels(range=(0, 4095))` for 12 bits"
LOSSES = {
    Loss.DEPTH: "has 16 bits a value, of which the top 8 are kept. `pixels=Pixels(range=(0, 65535))` keeps them all.",
    Loss.DARK: f"uses under a quarter of its 16 bits' range, so it comes out dark or flat. {_RANGE}, or (0, 65535) to "
    "confirm.",
    Loss.BANDS: "has further bands or pages, which are left out. Read them with `pixels=Pixels(channels='all')`, "
    "or pick some, as in channels=[0, 1, 2]. If the last band is transparency, give a `background` instead.",
}
WIDENED = {np.dtype(np.uint8): Loss.UINT8, np.dtype(np.uint16): Loss.UINT16}


@settings
class Pixels:
    """How files become channels. The default is 8-bit RGB; with `channels`, `range` or `reader`, all depth is kept.

    Args:
        channels: 3 for RGB, 1 for grey, "all" for every band that is stored, or a list of bands counted from 0.
        range: The `(low, high)` that map to 0 and 1, one such pair for each channel, or "image" for each image's own
            least and greatest value. Values beyond it are clipped, and NaN becomes 0. By default, all that 8 or 16
            unsigned bits can hold, and 0 to 1 for floats.
        reader: Turns an open binary file into an `[H, W]` or `[H, W, C]` array, for any other format.
        background: The colour behind transparent pixels: a name such as "white", or (red, green, blue) up to 255.
            By default white, or black or grey for a drawing that white would hide.
        suffixes: The extensions of the files to read, with "" for none. By default those of images, of `.npy`
            arrays where depth is kept, and with a `reader` of usual scientific formats too.

    Example:
        dm = ClassificationDataModule("scans/", pixels=Pixels(channels=1, range=(0, 4095)))
    """

    channels: int | str | Sequence[int] = 3
    range: Sequence[float] | Sequence[Sequence[float]] | str | None = None
    reader: Callable[[IO[bytes]], Any] | None = None
    background: str | Sequence[int] | None = None
    suffixes: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.channels, str) and hasattr(self.channels, "__iter__"):
            self.channels = tuple(self.channels)
            fits = self.channels and all(
                isinstance(band, numbers.Integral) and int(band) >= 0 for band in self.channels
            )
        else:
            fits = self.channels in (1, 3, "all")
        if not fits:
            raise SettingError(f"channels={self.channels!r} must be 3, 1, 'all', or a list of bands counted from 0.")
        if self.range is not None and not (isinstance(self.range, str) and self.range == "image"):
            self.range = _as_ranges(self.range, self.count)
        if self.reader is not None and not callable(self.reader):
            raise SettingError(f"reader={self.reader!r} must be a function that takes an open binary file.")
        self._behind = None if self.background is None else _as_colour(self.background)
        if self.suffixes is not None:
            given = [self.suffixes] if isinstance(self.suffixes, str) else self.suffixes
            self.suffixes = tuple(str(end).lower().lstrip("*.") for end in given)

    @property
    def plain(self) -> bool:
        # Whether pixels are 8-bit RGB. Any others are rendered as float32, on the same scale from 0 to 255.
        return self.channels == 3 and self.range is None and self.reader is None

    @property
    def count(self) -> int | None:
        # The channels, unless only the files can tell.
        return (
            None
            if isinstance(self.channels, str)
            else len(self.channels)
            if isinstance(self.channels, Sequence)
            else self.channels
        )

    @property
    def behind(self) -> tuple[int, ...] | None:
        # The background as red, green and blue.
        return self._behind

    @property
    def formats(self) -> tuple[str, ...]:
        return tuple(self.suffixes or (*IMAGE_SUFFIXES, *["npy"] * (not self.plain), *_FOR_READERS * bool(self.reader)))

    def edition(self) -> str:
        # All that `open` depends on, for the name of a cache. The range is applied later, so it may change.
        if self.plain and self._behind is None:
            return ""
        reader = f", reader {fingerprint(self.reader)}" if self.reader else ""
        return f" ({'8-bit' if self.plain else 'stored'} channels {self.channels}, background {self._behind}{reader})"

    def open(self, data: bytes) -> Media:
        # The chosen channels, as they are stored.
        if self.plain:
            return open_image(data, self._behind)
        if self.reader is None:
            return self.chosen(read_bands(data))
        try:
            result = self.reader(io.BytesIO(data))
        except (DataModulesError, ImportError, NameError):  # the reader's own mistakes
            raise
        except Exception as error:
            check_machine(error)
            hint = "; it is given an open file, not a path" if "BytesIO" in str(error) else ""
            raise MediaError(f"the reader raised {type(error).__name__}: {error}{hint}") from None
        if not isinstance(result, Image.Image | np.ndarray | Tensor):
            raise SettingError(f"`reader` returned {type(result).__name__}. Return the pixels, as an array.")
        return self.chosen(
            from_image(upright(result)) if isinstance(result, Image.Image) else from_array(result, last=True)
        )

    def take(self, value: Any) -> Media | None:
        # As `open`, for what a dataset gives. None if that is a finished input.
        if isinstance(value, Image.Image):
            try:
                value = upright(value)
                return open_pillow(value, self._behind) if self.plain else self.chosen(from_image(value))
            except OSError as error:
                raise MediaError(str(error)) from None
        if self.plain:
            if (values := as_bands(value)) is None:
                return None
            if self._behind is not None and values.shape[2] in (2, 4):
                value = values = on_ground(values, self._behind)
            return Decoded([as_pixels(value)], loss=bands_lost(values))  # type: ignore[list-item]
        if not isinstance(value, np.ndarray | Tensor):
            raise SettingError(f"`pixels` needs images or arrays, but the dataset gives {type(value).__name__}.")
        return self.chosen(from_array(value))

    def chosen(self, bands: Bands) -> Media:
        (values, alpha, no_data, inverted, ground), loss = bands, Loss(0)
        gaps = None if no_data is None else _holds(values, no_data)
        kept = self._behind is None and self.channels not in (1, 3)
        if (alpha or (alpha is None and self._behind)) and not kept and values.shape[2] in (2, 4):
            values, gaps = on_ground(values, self.behind or ground), None if gaps is None else gaps[..., :-1]
        if gaps is not None and gaps.any():
            loss = WIDENED.get(values.dtype, loss)
            values = np.where(gaps, np.nan, values.astype(np.result_type(values.dtype, np.float32)))
        if isinstance(self.channels, tuple):
            if max(self.channels) >= values.shape[2]:
                raise MediaError(f"it has {values.shape[2]} bands, counted from 0, but channels={list(self.channels)}")
            values = values[..., list(self.channels)]
        elif self.channels != "all":
            if values.shape[2] not in (1, 3):
                raise MediaError(f"it has {values.shape[2]} bands; give `Pixels` channels='all', or a list of some")
            if values.shape[2] != self.channels:
                values = values.repeat(3, 2) if self.channels == 3 else like(values @ LUMA[:, None], values)
        return Decoded([values], plain=False, loss=loss | Loss.INVERTED * inverted)

    def scaled(self, media: Media, name: str) -> Media:
        return media if media.bands is None else Scaled(media, self.range, name)


class Scaled(Media):
    """Stored values as float32 from 0 to 255. Only the part that is asked for is converted."""

    def __init__(self, source: Media, span: Any, name: str) -> None:
        self._source, self.size, self.bands = source, source.size, source.bands
        if span is None or isinstance(span, str):
            whole = source.levels()
            span = extremes(whole) if span else self._usual(whole, name)
        low, high = np.array(span, float).reshape(-1, 2).T
        if len(low) not in (1, self.bands):
            raise MediaError(f"it has {self.bands} bands, but `range` has {len(low)} pairs")
        self._low, self._gain = low, 255 / np.where(high > low, high - low, np.inf)
        if source.loss & Loss.INVERTED:
            self._low, self._gain = high, -self._gain

    def _usual(self, whole: np.ndarray, name: str) -> tuple[float, float]:
        stored: Any = next((kind for kind, sign in WIDENED.items() if sign & self._source.loss), whole.dtype)
        if stored == np.uint16 and 0 < extremes(whole)[1] < _DARK:
            self.loss = Loss.DARK
        elif stored not in WIDENED:
            low, high = extremes(whole)
            if whole.dtype.kind != "f" or low < -1e-3 or high > 1 + 1e-3:
                raise SettingError(
                    f"{name} has {whole.dtype} values from {low:g} to {high:g}, so what is black and white is unknown. "
                    "Give `Pixels` a range=(low, high), or range='image' for each image's own."
                )
        return 0, np.iinfo(stored).max if stored in WIDENED else 1

    @property
    def whole(self) -> Box:
        return self._source.whole

    def with_gaps(self, box: Box) -> np.ndarray:
        """NaN is still NaN."""
        (part,) = self._source.frames([0], box)
        kind = np.result_type(part.dtype, np.float32)  # wide values lose their offset before they lose digits
        values = np.subtract(part, self._low.astype(kind), dtype=kind, order="C")
        values *= self._gain.astype(kind)
        return values.clip(0, 255, out=values).astype(np.float32, copy=False)

    def frames(self, indices: Sequence[int], box: Box, enough: Size | None = None) -> Iterator[np.ndarray]:
        values = self.with_gaps(box)
        yield np.fmax(values, 0, out=values)

    def close(self) -> None:
        self._source.close()


def _holds(values: np.ndarray, number: float) -> np.ndarray:
    """A float32 file states its no-data value with more digits than it stores."""
    with np.errstate(over="ignore"):
        return values == (values.dtype.type(number) if values.dtype.kind == "f" else number)


def extremes(values: np.ndarray, otherwise: Any = (0, 1)) -> tuple[float, float]:
    finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values
    return (float(finite.min()), float(finite.max())) if finite.size else otherwise


def _as_ranges(given: Any, count: int | None) -> Any:
    try:
        pairs = np.array(given, float)
    except (TypeError, ValueError):
        pairs = np.zeros(0)
    if pairs.shape[-1:] != (2,) or pairs.ndim > 2 or not np.isfinite(pairs).all() or (np.diff(pairs) <= 0).any():
        raise SettingError(f"range={given!r} must be (low, high) with low < high, a pair for each channel, or 'image'.")
    if pairs.ndim == 2 and count not in (None, len(pairs)):
        raise SettingError(f"`range` has {len(pairs)} pairs, for {count} channels. Give one pair, or one for each.")
    return tuple(pairs.tolist()) if pairs.ndim == 1 else tuple(map(tuple, pairs.tolist()))


def _as_colour(given: Any) -> tuple[int, ...]:
    try:
        colour = ImageColor.getrgb(given) if isinstance(given, str) else tuple(np.broadcast_to(given, 3).tolist())
    except ValueError:
        colour = ()
    if len(colour) != 3 or not all(isinstance(value, int) and 0 <= value <= 255 for value in colour):
        raise SettingError(f"background={given!r} must be a colour's name, or (red, green, blue) from 0 to 255.")
    return colour
