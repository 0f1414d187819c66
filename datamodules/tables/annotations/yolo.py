"""YOLO's text files. Each line is a class and a box, or a class and a polygon, by its own length."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError
from datamodules.tables.annotations.columns import as_lists, outlines
from datamodules.tables.cells import NUMBER, TEXT, filled, matching, shown, text


def read_yolo(texts: Sequence[bytes], names: Sequence[str], *, keypoints: bool, shapes: bool) -> dict[str, Any]:
    """The columns for files with these `texts` and `names`. With `keypoints`, those are what follows a box."""
    by_file = pc.split_pattern(pa.array(texts, TEXT), "\n")
    lines = pc.utf8_trim_whitespace(by_file.flatten())
    places = np.flatnonzero(filled(lines) & ~np.asarray(pc.starts_with(lines, "#")))
    lines, files = lines.take(places), pc.list_parent_indices(by_file).to_numpy()[places]

    def check(faulty: np.ndarray, expected: str) -> None:
        for at in np.flatnonzero(faulty)[:1]:
            number = places[at] - by_file.offsets[files[at]].as_py() + 1
            raise DataError(f"{names[files[at]]}, line {number}: {shown(lines[at])} is not {expected}. Correct it.")

    words = pc.ascii_split_whitespace(_without_commas(lines))
    try:
        numbers = words.flatten().cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid:
        check(~matching(pc.binary_join(words, text(" ")), f"{NUMBER}( {NUMBER})*"), "numbers, as in a YOLO label")
        raise
    starts, lengths = words.offsets.to_numpy()[:-1], np.diff(words.offsets.to_numpy())
    forms = "`class x y width height`, or a class and a polygon (keypoints need a `kpt_shape` in data.yaml)"
    check((lengths < 5) | ((lengths % 2 == 0) & (not keypoints)), forms)
    classes = numbers[starts]
    check(~((classes >= 0) & (classes < 2**31) & (classes == classes.round())), "led by a class's number")
    boxes, polygons = numbers[starts[:, None] + np.arange(1, 5)], (lengths > 5) & (not keypoints)
    points = np.delete(numbers, starts)[polygons.repeat(lengths - 1)]
    if len(points):
        if len(set(lengths)) == 1 and _are_keypoints(points.reshape(len(lengths), -1)):
            raise DataError(f"{names[files[0]]} seems to have keypoints after its boxes. Give data.yaml a `kpt_shape`.")
        firsts = (lengths[polygons] // 2).cumsum() - lengths[polygons] // 2
        low, high = (each.reduceat(points.reshape(-1, 2), firsts) for each in (np.minimum, np.maximum))
        boxes[polygons] = np.hstack([(low + high) / 2, high - low])
    counts, lists = np.bincount(files, minlength=len(texts)), as_lists((lengths - 1) * polygons, points)
    columns = {"box": as_lists(counts * 4, boxes.ravel()), "label": as_lists(counts, classes.astype(np.int64))}
    if not shapes:  # the numbers tell repeats as well as their text would
        ends = lists.offsets.to_numpy().tolist()
        return columns | outlines([points[a:b] for a, b in itertools.pairwise(ends)], counts, shapes=False)
    inner = pc.binary_join(lists.cast(pa.large_list(TEXT)), text(",")).cast(pa.large_binary()).to_pylist()
    return columns | outlines([each and b"[[%b]]" % each for each in inner], counts, shapes=True)


def _are_keypoints(lines: np.ndarray) -> bool:
    """They have a flag as every third number, or else lie in a box whose size is no point among them."""
    centre, size, rest = lines[:, None, :2], lines[:, None, 2:4], lines[:, 4:]
    if rest.shape[1] % 3 == 0 and np.isin(rest[:, 2::3], (0, 1, 2)).all() and (rest[:, 2::3] == 2).any():
        return True
    points = np.concatenate([size, rest.reshape(len(rest), -1, 2)], axis=1)
    inside = (np.abs(points - centre) <= size * 0.55).all(2) | (points == 0).all(2)
    return len(lines) > 2 and (~inside[:, 0] & inside[:, 1:].all(1)).mean() > 0.7


def _without_commas(lines: Any) -> Any:
    """A comma is a decimal mark where spaces alone part the numbers, and else it parts them."""
    if not pc.match_substring(lines, ",").true_count:
        return lines
    decimal = matching(lines, r"\d+(\s+-?\d+(,\d+)?([eE]-?\d+)?)+")
    return pc.if_else(decimal, pc.replace_substring(lines, ",", "."), pc.replace_substring(lines, ",", " "))
