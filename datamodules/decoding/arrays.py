"""Stored values as `[H, W, C]` arrays, whatever format they come from."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from datamodules.decoding.jpeg import TURNS
from datamodules.decoding.media import MAX_PIXELS, check_pixels
from datamodules.errors import DataModulesError, MediaError
from datamodules.out_of_resources import check_machine

MAX_VALUES = 4 * MAX_PIXELS
MAX_BANDS = 4096
_FEW_BANDS = 16


def turned(values: np.ndarray, orientation: Any) -> np.ndarray:
    """Upright, by an EXIF orientation."""
    transposed, rows, columns = TURNS.get(orientation, (0, 0, 0))
    return (values.swapaxes(0, 1) if transposed else values)[:: 1 - 2 * rows, :: 1 - 2 * columns]


def band_axis(shape: tuple[int, ...], last: bool = False) -> int:
    """The one beside a square, or else a short one."""
    first, middle, end = shape
    if first != end and middle in (first, end) and middle > 4:
        return 2 if middle == first else 0
    if first != end and min(first, end) <= _FEW_BANDS:
        return 0 if first < end else 2
    if not last:
        raise MediaError(
            f"the bands of its shape {list(shape)} could be first or last; "
            "give `pixels=Pixels(reader=...)` a function that returns [H, W, C]"
        )
    return 2


def numbers(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind not in "buif" or values.dtype.itemsize > 8:
        raise MediaError(f"it holds {values.dtype} values, not real numbers")
    return values * np.uint8(255) if values.dtype == bool else values.astype(values.dtype.newbyteorder("="), copy=False)


def check_shape(shape: tuple[int, ...]) -> None:
    check_pixels((shape[0], shape[1]))
    if math.prod(shape) > MAX_VALUES or shape[2] > MAX_BANDS:
        raise MediaError(
            f"its shape {list(shape)} is past the limit of {MAX_VALUES:,} values or {MAX_BANDS:,} bands; cut it up"
        )


@contextlib.contextmanager
def reporting() -> Iterator[None]:
    try:
        yield
    except DataModulesError:
        raise
    except Exception as error:  # damage shows in many ways
        check_machine(error)
        hint = "; run: pip install 'datamodules[tiff]'" if "imagecodecs" in str(error) else ""
        raise MediaError(f"{error or type(error).__name__}{hint}") from None
