"""From boxes as a file has them to each image's objects: upright, checked against the images, and without repeats."""

import itertools
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError, NoLabelsError, some
from datamodules.samples import box_forms, rules
from datamodules.samples.box_cells import Boxes, fault, numbers_by_row, place_of, read_boxes
from datamodules.samples.label_files import ENDINGS, objects_rule, read_label_files
from datamodules.samples.objects import CELL, DRAWN, OBJECTS, OWN_ID, SIZE, as_cells, has_objects
from datamodules.samples.request import Request
from datamodules.samples.rules import Rows
from datamodules.samples.schema import Source, as_list
from datamodules.samples.sizes import measured, upright
from datamodules.samples.table import Note, Samples, Splits
from datamodules.samples.targets import MAX_CLASS_INDEX, WHOLE, padded
from datamodules.tables.annotations.columns import LABEL_FILE, OUTLINE
from datamodules.tables.cells import SEVERAL, all_match, as_flag, as_numbers, as_text, each_value, filled
from datamodules.tables.table import Table

_UNMEASURED = 1024
"""The side that an unreadable image is taken to have, so that its objects still count as missed."""
_BACKGROUND = re.compile("(?i)_*background_*")


class Annotated(NamedTuple):
    """
    Attributes:
        rows: One for each image.
        table: Has the boxes, in any number of rows for an image.
        images: The image of each row of `table`.
        sizes: What `measured` gives, or None if the table has no boxes.
    """

    rows: Rows
    table: Table
    images: np.ndarray
    sizes: np.ndarray | None


def read_annotated(rows: Rows, source: Source, request: Request) -> Annotated:
    files = rows.files
    names = files.keys.combine_chunks().dictionary_encode().indices.to_numpy() + files.column("store") * len(files)
    _, firsts, images = np.unique(names.astype(np.int64), return_index=True, return_inverse=True)
    images, each = np.argsort(np.argsort(firsts))[images], rows.take(np.sort(firsts))
    table = rows.table
    if source.get("format") in ENDINGS:
        table, images = read_label_files(each.files, source, request), np.arange(len(firsts))
    boxed = "box" in (table.columns if "format" in source else source["objects"])
    return Annotated(each, table, images, measured(each.files, request) if boxed else None)


def without_objects(samples: Samples) -> Samples:
    """With the cells that labelled images have, so that both kinds can be joined."""
    none = np.zeros(len(samples), np.int64)
    lists = pa.LargeListViewArray.from_arrays(none, none, pa.nulls(0, CELL.value_type), mask=pa.array(none == 0))
    cells = {OBJECTS: pa.chunked_array([lists]), OWN_ID: pa.chunked_array([pa.nulls(len(samples))])}
    return replace(samples, cells=samples.cells | cells).with_columns(**{SIZE: np.zeros((len(samples), 2), np.int64)})


def with_objects(samples: Samples, found: Annotated, source: Source, listed: list[str], request: Request) -> Samples:
    """`listed` are the source's `classes`."""
    table, rule = found.table, objects_rule(source) or {}
    for key in source.get("objects", {}).keys() & {"label", "label_id", "crowd", "difficult", "area", "shape", "id"}:
        rules.column(table, rule[key])  # a misspelt one is refused
    samples = replace(without_objects(samples), class_ids=table.class_ids)
    if rule.get("id") in found.rows.table.columns:
        ids = found.rows.table.columns[rule["id"]]
        samples = replace(samples, cells=samples.cells | {OWN_ID: pa.chunked_array([ids])})
    if found.sizes is None:
        return replace(samples, names=table.classes.get("label", []), naming="given")
    boxes = read_boxes(table, as_list(rule.get("box")))
    images = found.images[boxes.rows]
    corners, sizes, drawn = _placed(boxes, found, rule, trusted="box_format" in source.get("objects", {}))
    codes, classes = _classes(boxes, rule, listed)
    flags = {name: boxes.values(rule.get(name), _flags, "1 or 0", False) for name in ("crowd", "difficult")}
    shapes = boxes.shapes(rule.get("shape"))
    outlines = boxes.column(OUTLINE) if "format" in source and OUTLINE in table.columns else shapes.indices
    empty = box_forms.share_inside(corners, sizes[images]) == 0
    area = boxes.values(rule.get("area"), as_numbers, "a number", np.nan)
    area = np.where(area > 0, area, box_forms.areas(corners))
    repeated = _repeats([images, codes, outlines, area, *corners.T, *flags.values()]) & ~empty
    kept = np.flatnonzero(~empty & ~repeated)
    kept = kept[np.argsort(images[kept], kind="stable")]
    labels, places = _label_rows(images[kept], codes[kept], len(samples))
    if request.shapes == "all":
        _check_shapes(shapes, kept[~(flags["crowd"] | flags["difficult"])[kept]], images, drawn, found)
    samples = samples.with_columns(**{DRAWN: drawn}) if request.shapes else samples
    counts = np.bincount(images[kept], minlength=len(samples))
    cells = as_cells(
        counts,
        corners[kept],
        place=places,
        area=area[kept],
        shape=_storable(shapes.take(kept)) if request.shapes else pa.nulls(len(kept), CELL.value_type["shape"].type),
        **{name: values[kept] for name, values in flags.items()},
    )
    over = ~empty & ~repeated & ~box_forms.fit(corners, sizes[images])
    notes = _notes(found, counts, images[empty], images[repeated], images[over])
    samples = replace(samples, labels=labels, cells=samples.cells | {OBJECTS: cells}, **classes)
    return samples.with_columns(**{SIZE: sizes}).noting(*notes)


def _flags(cells: Any) -> np.ndarray:
    """Open Images has -1 where nobody has said."""
    return each_value(cells, lambda cell: cell != "-1" and as_flag(cell)).astype(bool)


# Where the boxes are


def _placed(boxes: Boxes, found: Annotated, rule: Mapping[str, Any], *, trusted: bool) -> tuple[np.ndarray, ...]:
    """Each box's corners on its upright image, each image's size, and its row of DRAWN."""
    assert found.sizes is not None
    images, unit = found.images[boxes.rows], rule.get("unit", "pixels")
    if "box_format" not in rule:
        raise DataError(f"The `objects` of {boxes.table.where} need a `box_format`: {', '.join(box_forms.FORMS)}.")
    corners = box_forms.as_corners(boxes.numbers, rule["box_format"])
    if first := rule.get("first_pixel", 0):  # the second corner is then the last pixel, which ends where it is counted
        corners = corners - [first, first, *[first * (rule["box_format"] != "xyxy")] * 2]
    sizes, sideways = upright_sizes(found, rule)
    if (unknown := sizes[:, 0] == 0).any():
        reach = corners[unknown[images]].max(initial=0) if unit == "pixels" else 0
        sizes[unknown] = max(_UNMEASURED, min(int(reach) + 1, 2**31))
    turn = found.sizes[:, 2:] * _drawn_as_stored(corners, images, sizes, sideways, found.sizes[:, 2:], unit)[:, None]
    frames = np.where(turn[:, :1], sizes[:, ::-1], sizes)
    scales = box_forms.scales(frames, unit)
    corners = corners * np.tile(scales[images], 2)
    _check_unit(boxes, found, unit)
    _check_form(boxes, corners, frames[images], scales[images], None if trusted else rule["box_format"], found)
    if len(at := np.flatnonzero(turn.any(1)[images] & (box_forms.areas(corners) > 0))):
        points = upright(corners[at].reshape(-1, 2, 2), sizes[images[at], None], turn[images[at], None])
        corners[at] = np.sort(points, axis=1).reshape(-1, 4)
    return corners, sizes, np.hstack([scales, turn])


def upright_sizes(found: Annotated, rule: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """Each image's upright size, and whether its stated size is that of its stored pixels instead."""
    assert found.sizes is not None
    table, sizes, sideways = found.table, found.sizes[:, :2].copy(), np.zeros(len(found.sizes), bool)
    stated = np.stack([numbers_by_row(table, rule.get(side)) for side in ("height", "width")], axis=1).round()
    real, transposed = sizes[found.images], found.sizes[found.images, 2] > 0
    differs = (stated > 0).all(1) & (real > 0).all(1) & (stated != real).any(1)
    if len(odd := np.flatnonzero(differs & ~(transposed & (stated == real[:, ::-1]).all(1)))):
        row, paths = odd[0], list(map(found.rows.files.key, np.unique(found.images[odd])))
        raise DataError(
            f"{place_of(table, row)} says that {found.rows.files.path(found.images[row])} is {stated[row, 1]:.0f} x "
            f"{stated[row, 0]:.0f}, but it is {real[row, 1]} x {real[row, 0]}, so its boxes would be in the wrong "
            f"place. Use the images that were labelled, correct the labels, or `exclude` such images: {some(paths)}."
        )
    sideways[found.images[differs]] = True
    unread = (real == 0).any(1) & (stated > 0).all(1)
    sizes[found.images[unread]] = stated[unread].clip(max=2**31)
    return sizes, sideways


def _drawn_as_stored(
    corners: np.ndarray, images: np.ndarray, sizes: np.ndarray, sideways: np.ndarray, turns: np.ndarray, unit: str
) -> np.ndarray:
    """Which images were labelled in a tool that ignores EXIF.

    A converter may have copied the sizes from the headers. The boxes then fit the upright images better.
    """
    own, size = corners[sideways[images]], sizes[images[sideways[images]]]
    if not sideways.any() or (
        unit == "pixels" and box_forms.fit(own, size).sum() > box_forms.fit(own, size[:, ::-1]).sum()
    ):
        return np.zeros(len(sizes), bool)
    # No size shows a half turn or a mirror, so those follow the other images, if these all agree.
    transposed = (turns[:, 0] > 0) & (sizes[:, 0] != sizes[:, 1])
    return sideways | (sideways == transposed).all()


def _check_unit(boxes: Boxes, found: Annotated, unit: str) -> None:
    largest, whole = np.abs(boxes.numbers).max(1), box_forms.WHOLES.get(unit)
    if whole and len(odd := np.flatnonzero(largest > whole * box_forms.MOST_OF_A_SIDE)):
        raise DataError(
            f"{_shown(boxes, odd[0], found)} looks like pixels, where {unit} of the image's sides belong. Divide by "
            "the width and height, or if all boxes are so, write `objects: {unit: pixels}` in the manifest."
        )
    if not whole and box_forms.are_shares(boxes.numbers):
        raise DataError(
            f"{_shown(boxes, 0, found)} looks like shares of the image's sides, as all boxes there do, where pixels "
            "belong. Multiply by the width and height, or write `objects: {unit: shares}` in the manifest."
        )


def _check_form(
    boxes: Boxes, corners: np.ndarray, sizes: np.ndarray, scales: np.ndarray, form: str | None, found: Annotated
) -> None:
    """Clipping and dropping must not hide that a whole file is misread. A `form` of None is one that was stated."""
    inside = box_forms.share_inside(corners, sizes)
    cut = np.flatnonzero(inside < 0.7)
    for other in box_forms.FORMS if form and len(cut) * 10 > len(inside) else ():
        # Any few boxes near a corner fit as centres too, but hardly as two corners.
        telling = other != form and (other == "xyxy" or len(cut) > 2)
        if telling and box_forms.fit(box_forms.as_corners(boxes.numbers * np.tile(scales, 2), other), sizes).all():
            raise DataError(
                f"{_shown(boxes, cut[0], found)} does not fit its image as {box_forms.FORMS[str(form)]} ({form}), nor "
                f"do {len(cut) - 1:,} others, but all {len(inside):,} fit as {box_forms.FORMS[other]} ({other}). Say "
                f"which they are with box_format={other!r} or box_format={form!r}."
            )
    if len(lost := np.flatnonzero(inside < 0.5)) * 2 > max(len(inside), 2):
        raise DataError(
            f"{_shown(boxes, lost[0], found)} is empty or mostly outside its image of {sizes[lost[0], 1]} x "
            f"{sizes[lost[0], 0]}, as {len(lost):,} of the {len(inside):,} boxes are. Use the images that were "
            "labelled, or say what the numbers mean with `box_format`."
        )


def _shown(boxes: Boxes, at: int, found: Annotated) -> str:
    row, numbers = boxes.rows[at], " ".join(f"{number:g}" for number in boxes.numbers[at])
    return f"{place_of(boxes.table, row)}: the box {numbers} of {found.rows.files.key(found.images[row])}"


# What they show


def _classes(boxes: Boxes, rule: Mapping[str, Any], listed: list[str]) -> tuple[np.ndarray, dict[str, Any]]:
    """Each object's position among the names, and what `Samples` needs to know of those."""
    table, column = boxes.table, boxes.column(rule.get("label"))
    known = table.classes.get(rule.get("label", ""), [])
    if column is None or not len(column):
        names = known or listed or ["object"] * bool(len(boxes.rows))
        return np.zeros(len(boxes.rows), np.int64), {"names": names, "naming": "given" if known or listed else "sorted"}
    codes, names = rules.as_names(column)
    if (codes < 0).any():
        raise fault(table, boxes.rows[codes.argmin()], f"a box has nothing in {rule['label']!r}")
    names = [rule.get("spellings", {}).get(name, name).removesuffix(SEVERAL) for name in names]  # or a list of one
    if several := [at for at, name in enumerate(names) if SEVERAL in name]:
        raise fault(
            table, boxes.rows[np.argmax(codes == several[0])], f"a box has several classes in {rule['label']!r}"
        )
    numbered = all_match(pa.array(names), WHOLE) and (
        pa.types.is_integer(column.type) or not set(names) <= {*known, *listed}
    )
    numbers = np.array([float(name) for name in names]) if numbered else np.array([np.inf])
    if numbered and (known := known or listed):
        if numbers.max() >= len(known):
            raise DataError(
                f"{place_of(table, boxes.rows[np.argmax(codes == numbers.argmax())])} has the class "
                f"{numbers.max():.0f}, but the {len(known)} classes ({some(known)}) count from 0 to {len(known) - 1}. "
                "If the labels count from 1, lower them all. Otherwise name every class."
            )
        ids = table.class_ids or {name: at for at, name in enumerate(known)}
        return numbers.astype(np.int64)[codes], {"names": known, "naming": "given", "class_ids": ids}
    if numbers.max() <= MAX_CLASS_INDEX:
        distinct, positions = np.unique(numbers.astype(np.int64), return_inverse=True)
        ids = {str(number): number for number in distinct.tolist()}
        return positions[codes], {"names": list(ids), "naming": "indices", "class_ids": ids}
    ids = table.class_ids
    if "label_id" in rule:
        own = boxes.values(rule["label_id"], lambda cells: each_value(cells, lambda c: int(float(c))), "a number", 0)
        ids = ids | dict(zip(names, own[np.unique(codes, return_index=True)[1]].tolist()))
        known = known or sorted(ids, key=ids.__getitem__)
    position = {name: at for at, name in enumerate(dict.fromkeys([*known, *sorted(names)]))}
    codes = np.array([position[name] for name in names])[codes]
    return codes, {"names": list(position), "naming": "given" if known else "sorted", "class_ids": ids}


def _label_rows(images: np.ndarray, codes: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The classes that each image shows, and each object's place among those of its image."""
    step = codes.max(initial=0) + 1
    pairs, which = np.unique(images * step + codes, return_inverse=True)
    places = which - np.searchsorted(pairs // step, images)
    return padded(pairs // step, pairs % step, count), places.astype(np.int32)


def _repeats(facts: list[Any]) -> np.ndarray:
    """Which objects are the same in all these as an earlier one."""
    names, count = list(map(str, range(len(facts)))), len(facts[0])
    table = pa.table([*facts, np.arange(count)], [*names, "at"])
    repeated = np.ones(count, bool)
    repeated[table.group_by(names, use_threads=False).aggregate([("at", "min")])["at_min"].to_numpy()] = False
    return repeated


def _check_shapes(shapes: Any, needed: np.ndarray, images: np.ndarray, drawn: np.ndarray, found: Annotated) -> None:
    def starting(pattern: str) -> np.ndarray:
        return np.asarray(pc.match_substring_regex(shapes.dictionary, pattern).take(shapes.indices))

    def keys(objects: np.ndarray) -> str:
        return some(list(map(found.rows.files.key, np.unique(images[objects]))), 10)

    if len(bare := np.setdiff1d(needed, np.flatnonzero(starting(r"^(\{|\[[\s\[]*[-\d])")))):
        raise DataError(
            f"{len(bare):,} objects in {found.table.where} have a box but no outline, in {keys(bare)}. Draw them, "
            "name those images in `exclude`, or set instance_masks=False."
        )
    if len(turned := np.flatnonzero(starting(r"^\{") & drawn[images, 2:].any(1))):
        raise DataError(
            f"{found.table.where} has run lengths that ignore the EXIF orientation of {keys(turned)}. Remove that "
            "orientation from the images, or name them in `exclude`."
        )


def _storable(shapes: Any) -> Any:
    """Packed run lengths can look like a URL's signature, which no index may hold. JSON can escape the `?`."""
    texts = shapes.dictionary
    if pc.match_substring_regex(texts, r"\?").true_count:
        texts = pc.replace_substring(texts, "?", r"\u003f")
    return pa.DictionaryArray.from_arrays(shapes.indices, texts)


def _notes(
    found: Annotated, counts: np.ndarray, empty: np.ndarray, repeated: np.ndarray, over: np.ndarray
) -> list[Note]:
    """The last three have the image of each such box."""
    where = found.table.where

    def keys(images: np.ndarray) -> str:
        return some(list(map(found.rows.files.key, np.unique(images))))

    bare = f", and none in {(counts == 0).sum():,} of those" * (not counts.all())
    notes = [Note("read", f"{where}: {counts.sum():,} objects in {len(counts):,} images{bare}")]
    for images, what in ((empty, "that are empty or outside their image"), (repeated, "that repeat another")):
        text = f"Dropped {len(images):,} boxes of {where} {what}, in {keys(images)}. The images are kept."
        notes += [Note("unused", text, serious=True)] * bool(len(images))
    notes += [Note("also", f"{len(over):,} boxes of {where} are clipped at the edge, in {keys(over)}.")] * bool(
        len(over)
    )
    if LABEL_FILE in found.table.columns and len(
        lacking := np.flatnonzero(~filled(as_text(found.table.columns[LABEL_FILE])))
    ):
        text = f"{len(lacking):,} images have no label file in {where}, and so have no objects: {keys(lacking)}."
        notes.append(Note("also", text, serious=len(lacking) * 2 > len(counts)))
    return notes


def with_objects_everywhere(splits: Splits) -> Splits:
    """Only images to predict may be unlabelled, and their results take the ids of the labelled ones."""
    if "test" in splits and not any(map(has_objects, splits["test"].values())):
        unlabelled = splits["test"] | splits.get("predict", {})
        splits = {split: sets for split, sets in splits.items() if split != "test"} | {"predict": unlabelled}
    labelled = [table for split in ("train", "test", "val") for table in splits.get(split, {}).values()]
    for table in labelled:
        if OBJECTS not in table.cells or table.cells[OBJECTS].null_count:
            row = pc.index(table.cells[OBJECTS].is_null(), True).as_py() if OBJECTS in table.cells else 0
            raise NoLabelsError(
                f"Found no boxes for images such as {table.path(row) if len(table) else table.stores[0].root}. Give a "
                "COCO file, a YOLO data.yaml, a folder with a label file for each image, or a table of boxes. For "
                "images that have none, pass data={'predict': ...}."
            )
    ids = next((table.class_ids for table in reversed(labelled) if table.class_ids), {})
    used = {table.names[label] for table in labelled for label in table.used_labels()}

    def completed(table: Samples) -> Samples:
        """Some tools list the background as a class, which the models that need one have already."""
        real = np.array([name in used or not _BACKGROUND.fullmatch(name) for name in table.names], bool)
        table = table.relabelled(list(itertools.compress(table.names, real)), np.where(real, real.cumsum() - 1, -1))
        return replace(table, class_ids=table.class_ids or ids)

    return {split: {name: completed(table) for name, table in sets.items()} for split, sets in splits.items()}
