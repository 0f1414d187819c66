"""Keeps what has been measured of each file, such as a video's length or an image's size."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.cache.indexes import indexed
from datamodules.samples.table import Paths, Samples, Splits, no_labels


def stored_measures(
    root: Path, options: Mapping[str, Any], what: object, files: Samples, versions: list[Any], make: Callable[[], Any]
) -> np.ndarray:
    """The array that `make` gives, with a row for each file. A version of None keeps it from being stored."""

    def as_splits() -> Splits:
        return {"": {"": Samples((), None, no_labels(len(files)), columns={"measures": make()})}}

    about = repr((what, list(Paths(files)), versions))
    found = as_splits() if None in versions else indexed(root, options, about, as_splits)
    return found[""][""].columns["measures"]
