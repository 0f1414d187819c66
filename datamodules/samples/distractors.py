"""Further gallery images that match no query."""

import numpy as np
import pyarrow.compute as pc

from datamodules.errors import DataError, SettingError, some
from datamodules.samples.table import Samples


def check_distractors(distractors: Samples, gallery: Samples) -> None:
    if distractors.stream is not None:
        raise SettingError("`distractors` is an iterable dataset. Give files, or a map-style dataset.")
    # There may be a million, so only those whose names are also in the gallery are looked at.
    names = [pc.replace_substring_regex(table.keys, "(?s).*/", "") for table in (distractors, gallery)]
    alike = np.flatnonzero(pc.is_in(names[0], names[1].combine_chunks()).to_numpy()).tolist()
    files = {gallery.path(row) for row in range(len(gallery)) if not hasattr(gallery.store(row), "dataset")}
    if twice := [path for path in map(distractors.path, alike) if path in files]:
        raise DataError(f"{some(twice)} is both in the gallery and in `distractors`. Keep the two in separate folders.")
