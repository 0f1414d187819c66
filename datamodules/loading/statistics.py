"""The mean and deviation of a split's pixels."""

import contextlib
import itertools
from collections.abc import Iterator

import numpy as np

from datamodules.decoding.media import Media
from datamodules.decoding.pixels import Scaled
from datamodules.errors import DataError, MediaError, SettingError, warn
from datamodules.fields.base import Sample
from datamodules.loading.reading import Reader
from datamodules.samplers.plan import Shape
from datamodules.seeds import kept_globals

_FRAMES = 4


def measure(reader: Reader, most: int | None) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Over all pixels but NaN of the whole pictures, as they are from 0 to 1 before any crop."""
    with kept_globals():
        sums = sum(_sums_of_each(reader, most), np.zeros((3, 1)))
    if not sums[0].all():
        raise DataError("No training image with values in every channel could be read. Run `datamodules check`.")
    mean = sums[1] / sums[0]
    std = np.sqrt(np.maximum(sums[2] / sums[0] - mean**2, 0))
    # A constant channel, such as opaque alpha, must not be divided by zero.
    return tuple((mean / 255).tolist()), tuple(np.where(std < 1e-3, 1, std / 255).tolist())


def _samples(reader: Reader, most: int | None) -> Iterator[Sample]:
    table, shape = reader.table, Shape((1, 1))
    if table.stream is not None:
        return (Sample(table, 0, 0, shape, item=item) for item in itertools.islice(table.stream, most))
    rows = range(len(table)) if most is None else table.surveyed_rows()
    return (Sample(table, int(rows[at]), 0, shape) for at in _spread(len(rows), most or len(rows)))


def _spread(count: int, most: int) -> list[int]:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()


def _sums_of_each(reader: Reader, most: int | None) -> Iterator[np.ndarray]:
    for sample in _samples(reader, most):
        try:
            reader.open(sample)
            if not isinstance(sample.media, Media):
                raise SettingError("The dataset gives finished inputs, not pixels. Remove its transform to measure it.")
            with contextlib.closing(reader.image.recipe.pixels.scaled(sample.media, sample.path)) as media:
                reader.image.note(media.loss, sample.path)
                if isinstance(media, Scaled):
                    yield _sums(media.with_gaps(media.whole))
                else:
                    yield from (
                        _sums(frame[..., :3]) for frame in media.frames(_spread(media.count, _FRAMES), media.whole)
                    )
        except MediaError as error:
            if reader.raises:
                raise MediaError(f"Cannot read {sample.path}: {error}. Replace it, or name it in `exclude`.") from None
            warn(f"Cannot read {sample.path}: {error}. It is left out.")
    for notice in reader.image.notices.values():
        warn(notice)


def _sums(frame: np.ndarray) -> np.ndarray:
    """For each channel: the count, the sum and the sum of squares."""
    found = []
    for band in frame.transpose(2, 0, 1):
        values = (band if band.dtype == np.uint8 else band[~np.isnan(band)]).astype(float).ravel()
        found.append((len(values), values.sum(), np.einsum("i,i", values, values)))
    return np.array(found).T
