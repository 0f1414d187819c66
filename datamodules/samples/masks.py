"""Each image's masks: none, one or several."""

import functools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError, MediaError, MissingFilesError, some
from datamodules.samples import patterns, rules
from datamodules.samples.manifest import Manifest
from datamodules.samples.places import Listing
from datamodules.samples.schema import Source, as_list, offering
from datamodules.samples.table import COLOUR, Samples, Splits, from_names
from datamodules.storage.stores import Store
from datamodules.tables.cells import as_text, matching
from datamodules.tables.table import Table

MASK = "mask"
RUNS = r"\d{1,12} +\d{1,12}( +\d{1,12} +\d{1,12})*|-1|"
NO_MASK = "If images without a mask are all background, add `no_mask: background` to the manifest."


def plain_name(key: str, affix: str | None) -> str:
    name = key.rpartition("/")[2].casefold()
    name = name.rpartition(".")[0] or name
    return re.sub(affix, "", name) if affix else name


def masks_by_name(images: Samples, store: Store, listing: Listing, rule: Mapping[str, Any]) -> list[list[str]]:
    """A mask has its image's name but for the affixes, and its folders but for the neutral ones.

    Where no mask has all those folders, the last is enough, and so are none at all.
    """
    neutral = set(rule.get("neutral", ()))

    @functools.cache
    def telling(folder: str) -> tuple[str, ...]:
        return tuple(name for name in folder.split("/") if name and name not in neutral)

    def folders(key: str) -> tuple[str, ...]:
        return telling(key.rpartition("/")[0])

    by_name: dict[object, list[str]] = defaultdict(list)
    for key in sorted(patterns.keys_of(patterns.select(listing, as_list(rule.get("files", "**"))))):
        by_name[name := plain_name(key, rule.get("mask_affix"))].append(key)
        by_name[name, folders(key)].append(key)
    found = []
    for row in range(len(images)):
        name, own = plain_name(image := images.key(row), rule.get("image_affix")), folders(image)
        near = by_name.get((name, own)) or [
            key for key in by_name.get(name, ()) if not own or folders(key)[-1:] in (own[-1:], ())
        ]
        found.append([key for key in near if store.locate(key) != images.path(row)])
    return found


def linked_masks(
    images: Samples, masks: Sequence[list[str]], store: Store, source: Source, owners: dict[str, str]
) -> dict[str, Samples]:
    """`owners` has the image of each mask so far. Further masks are linked as `mask 2` and so on."""
    for row, own in enumerate(masks):
        path = images.path(row)
        if len(own) > 1 and source.get("repeats") != "join":
            several = DataError(
                f"The mask of {path} could be {some(own)} in {store.root}. Give the folder that holds only the right "
                "ones as `masks`, or a table with a `mask` column. If it has several masks, add `repeats: join` to "
                "the manifest."
            )
            raise offering(several, "repeats", "join")
        for mask in map(store.locate, own):
            if owners.setdefault(mask, path) != path:
                raise DataError(
                    f"{mask} could be the mask of {owners[mask]} or of {path}. Give `masks` a folder for each split, "
                    "`exclude` one of them, or give a table with a `mask` column."
                )
    missing = [images.path(row) for row, own in enumerate(masks) if not own]
    if missing and source.get("no_mask") != "background":
        error = MissingFilesError(
            f"{len(missing):,} of {len(images):,} images have no mask of their name in {store.root}: "
            f"{some(missing, 10)}. Add the masks, give their folder as `masks`, or name the images in `exclude`. "
            + NO_MASK
            * any(masks)
        )
        error.files = dict.fromkeys(missing if any(masks) else (), "it has no mask")
        raise offering(error, "no_mask", "background") if any(masks) else error
    return {
        layer_name(at): from_names(store, [own[at] if at < len(own) else "" for own in masks], None)
        for at in range(max([1, *map(len, masks)]))
    }


def layer_name(at: int) -> str:
    return f"{MASK} {at + 1}" if at else MASK


def is_run_lengths(source: Source) -> bool:
    return rules.steps_of(source.get(MASK, "")).get("as", "file") != "file"


def with_run_lengths(samples: Samples, rule: Mapping[str, Any], table: Table) -> Samples:
    """Each cell has pairs of a first pixel, counted from 1, and a length. An empty one, or -1, is all background."""
    cells = as_text(rules.as_cells(rules.value(rule, table)))
    if not (fits := matching(cells, RUNS)).all():
        raise table.fault(fits.argmin().item(), "the mask is not pairs of a start and a length. Correct it")
    cells = pa.chunked_array([pc.if_else(pc.equal(cells, "-1"), "", cells)])
    marked = replace(samples, cells=samples.cells | {MASK: cells}, codes={0: "background", 1: "foreground"})
    return marked.with_columns(runs_down=rule["as"] == "runs_down")


@functools.lru_cache(maxsize=2)  # for an image's next tile
def _run_edges(runs: str) -> tuple[np.ndarray, np.ndarray]:
    starts, lengths = np.array(runs.split(), np.int64).reshape(-1, 2).T
    return np.sort(starts - 1), np.sort(starts - 1 + lengths)


def from_run_lengths(runs: str, size: tuple[int, int], box: Sequence[int], *, down: bool) -> np.ndarray:
    """The (top, left, height, width) `box` of a mask that has this size."""
    starts, ends = _run_edges(runs)
    if starts.min(initial=0) < 0 or ends.max(initial=0) > size[0] * size[1]:
        raise MediaError(f"its run lengths do not lie within its {size[1]} x {size[0]} pixels, counted from 1")
    # A line is a row, or a column where runs go down.
    (first, start, lines, length), step = ((box[1], box[0], box[3], box[2]), size[0]) if down else (box, size[1])
    edges, beginnings = np.zeros((lines, length), np.int32), np.arange(first, first + lines) * step + start
    for places, sign in (starts, 1), (ends, -1):
        edges[:, 0] += sign * places.searchsorted(beginnings, "right")
        line, along = np.divmod(places, step)
        within = (line >= first) & (line < first + lines) & (along > start) & (along < start + length)
        np.add.at(edges, (line[within] - first, along[within] - start), np.int32(sign))
    inside = edges.cumsum(1, dtype=np.int32) > 0
    return np.ascontiguousarray(inside.T if down else inside, np.uint8)


def with_mask_values(manifest: Manifest, splits: Splits, *, given: bool) -> Manifest:
    """The manifest with what the masks' values were found to mean, so that it is not inferred again."""
    table = next(table for sets in splits.values() for table in sets.values())
    codes = table.codes or dict(enumerate(range(len(table.names))))
    names: dict[Any, str] = dict(enumerate(table.names))
    spelt = {
        f"#{value - COLOUR:06x}" if value >= COLOUR else str(value): names.get(to, to if isinstance(to, str) else None)
        for value, to in codes.items()
    }

    def told(source: Source) -> Source:
        stated = MASK not in source or (not given and "mask_values" in source)
        return source if stated else source | {"mask_values": {"values": spelt}}

    sources = {split: list(map(told, own)) for split, own in manifest.rules["splits"].items()}
    if sources == manifest.rules["splits"]:
        return manifest
    listed = {} if list(dict.fromkeys(filter(None, spelt.values()))) == table.names else {"class_names": table.names}
    return Manifest.of(listed | manifest.rules | {"splits": sources}, manifest.objects)
