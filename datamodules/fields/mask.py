"""A class for each pixel."""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, Self

import numpy as np
from torch import Tensor

from datamodules.augment.mixup import Mix
from datamodules.augment.recipe import Recipe
from datamodules.augment.views import View
from datamodules.batch import Original
from datamodules.decoding.images import encoded
from datamodules.decoding.masks import distinct_values, palette_of, spell, stored_values
from datamodules.decoding.media import Box
from datamodules.decoding.scenes import Region, bands_of, open_mask_scene
from datamodules.discovery.layouts.segmentation import LAYOUTS
from datamodules.errors import DataError, MediaError, NoLabelsError, SettingError, some
from datamodules.fields import mask_codes
from datamodules.fields.base import Field, Sample, Source
from datamodules.fields.mask_codes import UNKNOWN, Lookup
from datamodules.fields.mask_tiles import classes_by_tile
from datamodules.out_of_resources import check_machine
from datamodules.samples.datasets import Items
from datamodules.samples.masks import MASK, from_run_lengths
from datamodules.samples.request import Request
from datamodules.samples.table import UNLABELLED, Note, Samples, Splits
from datamodules.samples.tiles import EMPTY, REGION, tile_of
from datamodules.seeds import kept_globals
from datamodules.storage.names import suffix
from datamodules.storage.stores import LocalFiles, Store

SURVEYED = 1000
"""The most masks that are read to count the classes."""
_GLANCED = 50
_labelled: weakref.WeakKeyDictionary[Samples, Samples] = weakref.WeakKeyDictionary()


class Mask(Field):
    """`folders` and `values` are SegmentationDataModule's `masks` and `mask_values`.

    `stored` keeps what was found in the masks' tiles, as `cache.measures.stored_measures` does.
    """

    is_file = True
    _lookup: Lookup

    def __init__(self, folders: Any, values: Any, ignore_index: int, stored: Callable[..., np.ndarray]) -> None:
        super().__init__(MASK)
        self.folders = dict(folders) if isinstance(folders, Mapping) else {} if folders is None else {None: folders}
        self.values, self.ignore_index, self.stored = values, ignore_index, stored

    def source(self, store: Store, key: str, table: Samples | None = None, row: int = 0) -> Source:
        colours = self._lookup.colours
        return lambda: open_mask_scene(store, key, colours=colours), [key], "\0colours" if colours else "\0values"

    def load(self, sample: Sample) -> np.ndarray:
        size = getattr(sample.media, "size", None)
        if not isinstance(size, tuple):
            raise SettingError("The dataset gives finished inputs, which no mask can follow. Remove its transform.")
        if (values := None if sample.row < 0 else self._joined(sample, size)) is None:
            if self.recipe.training:
                raise DataError(f"{sample.path} has no mask. Name the items' field with columns={{'mask': ...}}.")
            values = np.full(sample.media.whole[2:], self.ignore_index, np.int16)
        if len(sample.views) == 1 and not self.recipe.training and sample.row >= 0:
            sample.original = _original(self._counted(sample, values), sample.views[0].in_region())
        return values

    def _counted(self, sample: Sample, values: np.ndarray) -> np.ndarray:
        """A pixel that several tiles show is scored in only one of them."""
        if (tile := tile_of(sample.table, sample.row)) is None or tile.core == tile.region:
            return values
        core, counted = Box(*tile.core).within(Box(*tile.region)), np.full_like(values, self.ignore_index)
        core.cut(counted)[:] = core.cut(values)
        return counted

    def _joined(self, sample: Sample, size: tuple[int, int]) -> np.ndarray | None:
        """The image's masks as one. An image that the data gives none is all background."""
        table, row, box = sample.table, sample.row, sample.media.whole
        if "runs_down" in table.columns:
            runs = from_run_lengths(sample.cell(MASK), size, box, down=table.columns["runs_down"][row])
            return self._indices(sample, runs)
        masks = [sample.files[name] for name in _layers(table) if name in sample.files]
        if MASK not in table.linked and (masks := [sample.cell(MASK)])[0] is None:
            return None
        joined = None if masks else np.zeros(box[2:], np.int16)
        for mask in masks:
            values = self._indices(sample, mask)
            if (found := mask.size if isinstance(mask, Region) else values.shape) != size:
                turned = " If an EXIF orientation turns the image but not its mask, save all images and masks upright."
                raise DataError(
                    f"The mask {_name(table, row)} is {found[1]} x {found[0]} pixels, but its image "
                    f"{sample.path} is {size[1]} x {size[0]} when upright. Save both at one size, or `exclude` the "
                    f"image.{turned * (found == size[::-1])}"
                )
            if joined is not None and ((joined != 0) & (values != 0) & (joined != values)).any():
                raise DataError(f"The masks of {sample.path} give a pixel two classes. Correct them, or `exclude` it.")
            joined = values if joined is None else np.where(joined == 0, values, joined)
        return joined

    def label_unread(self, sample: Sample) -> None:
        with contextlib.suppress(MediaError):
            if (mask := sample.files.get(MASK) if sample.item is None else sample.cell(MASK)) is not None:
                sample.original = _original(self._counted(sample, self._indices(sample, mask)), None)

    def _indices(self, sample: Sample, mask: Any) -> np.ndarray:
        try:
            values = _stored(mask, colours=self._lookup.colours)
        except MediaError as error:
            raise MediaError(f"its mask {_name(sample.table, sample.row)}: {error}") from None
        indices = self._lookup(values)
        if indices.min() == UNKNOWN:
            found = some([spell(value) for value in np.unique(values[indices == UNKNOWN]).tolist()])
            raise DataError(
                f"The mask {_name(sample.table, sample.row)} has the value {found}, which is none of the "
                f"{len(self.recipe.classes)} classes nor ignore_index={self.ignore_index}. Name every class in "
                "`classes`, or say what each value means with `mask_values`."
            )
        return indices

    def follow(self, value: np.ndarray, view: View) -> np.ndarray:
        return view.mask(value, self.ignore_index)

    def combine(self, values: list[np.ndarray]) -> np.ndarray:
        return functools.reduce(lambda own, other: np.where(own == self.ignore_index, other, own), values)

    def mix(self, value: np.ndarray, other: np.ndarray, mix: Mix) -> np.ndarray:
        if mix.box is not None:
            value = value.copy()
            mix.box.cut(value)[:] = mix.box.cut(other)
        return value

    def pad(self, value: np.ndarray) -> np.ndarray:
        return np.full_like(value, self.ignore_index if self.recipe.pad_label is None else self.recipe.pad_label)

    def stack(self, values: list[np.ndarray]) -> np.ndarray:
        stacked = np.full((len(values), *np.max([each.shape for each in values], 0)), self.ignore_index, np.int16)
        for row, each in zip(stacked, values):
            row[: each.shape[0], : each.shape[1]] = each
        return stacked

    def finish(self, joined: Tensor) -> Tensor:
        return joined.long()

    def bound(self, recipe: Recipe) -> Self:
        if (mixup := recipe.mixup) and mixup.prob and mixup.mixup_alpha:
            raise SettingError(
                f"mixup_alpha={mixup.mixup_alpha} blends two images, and a mask cannot be blended. "
                "Use CutMix alone: Mixup(mixup_alpha=0, cutmix_alpha=1)."
            )
        return super().bound(recipe)

    def for_table(self, table: Samples) -> Self:
        self._lookup = Lookup(table.codes, table.names, self.ignore_index)
        return self

    def ask(self, request: Request) -> Request:
        named = {(key and request.split_named(str(key))) or key: folder for key, folder in self.folders.items()}
        given = {split: os.fspath(folder) for split, folder in named.items() if folder is not None}
        return replace(request, layouts=LAYOUTS, mask_folders=given)

    def arrange(self, splits: Splits, request: Request, classes: list[str] | None) -> Splits:
        if "predict" not in splits and "test" in splits and not any(map(_has_masks, splits["test"].values())):
            splits = {"predict" if split == "test" else split: sets for split, sets in splits.items()}
        tables = [table for split, sets in splits.items() if split != "predict" for table in sets.values()]
        if bare := [table for table in tables if not _has_masks(table)]:
            raise NoLabelsError(
                f"Found no masks for images such as {bare[0].path(0)}. Give their folder as `masks`, or a table with "
                "a `mask` column. For images that have none, pass data={'predict': ...}."
            )
        tables = tables or list(splits.get("predict", {}).values())
        for table in tables if set(splits) != {"predict"} else ():
            _check_items(table)
        codes, names, notes = self._meaning(tables, classes)
        lookup = Lookup(codes, names, self.ignore_index)  # so that a mistake shows now
        if self.values is not None:
            self._refuse_flattening(tables, lookup)
        changes: dict[str, Any] = {"codes": codes, "names": names, "naming": "given"}
        return {
            split: {name: replace(table.unlabelled(), **changes).noting(*notes) for name, table in sets.items()}
            for split, sets in splits.items()
        }

    def _meaning(self, tables: list[Samples], classes: list[str] | None) -> tuple[Any, list[str], list[Note]]:
        own = [table.codes for table in tables]
        if self.values is None and any(codes != own[0] for codes in own):
            raise DataError("The sources' layouts number their masks differently. Give one numbering as `mask_values`.")
        if codes := own[0] if self.values is None else mask_codes.as_codes(self.values):
            return codes, classes or mask_codes.names_in(codes, self.ignore_index), []
        chosen = _spread(tables, _GLANCED if classes else SURVEYED)
        if lossy := [_name(*at) for at in chosen if suffix(_name(*at)) in ("jpg", "jpeg")]:
            brightest = max(int(values.max(initial=0)) for values in _distinct(_spread(tables, _GLANCED)))
            raise DataError(
                f"{lossy[0]} is a JPEG, which blurs a mask's values. Use PNG. {mask_codes.threshold(brightest)}"
            )
        seen = {_name(*at): values for at, values in zip(chosen, _distinct(chosen)) if len(values)}
        mask_codes.check_palettes(
            {_name(*at): _palette(*at) for at in _spread(tables, _GLANCED) if MASK in at[0].linked}
        )
        if not seen:
            if classes is not None and len(classes) == 2 and any(table.stream is not None for table in tables):
                raise SettingError("Say how the stream's masks store two classes: mask_values=[0, 1] or [0, 255].")
            if classes is None and any(table.stream is not None for table in tables):
                raise DataError("A stream does not list its classes. Pass them as `classes`.")
            if classes is None and any(map(_has_masks, tables)):
                raise DataError("No mask could be read to count the classes. Check the masks, or pass `classes`.")
            return None, classes or ["0"], []
        codes, names = mask_codes.infer(seen, classes, self.ignore_index)
        meaning = (
            "0 and 255 are the two classes"
            if codes
            else f"values are class indices, and {self.ignore_index} is ignored"
        )
        return codes, names, [Note("read", f"{len(chosen):,} of the {sum(map(len, tables)):,} masks: {meaning}")]

    def _refuse_flattening(self, tables: list[Samples], lookup: Lookup) -> None:
        """A threshold meant for white puts red on black, or a palette's indices, all in one class."""
        chosen, meant, varied = _spread(tables, sum(map(len, tables)) or 1), set[int](), None
        parts = -(-len(chosen) // _GLANCED)
        for part in (chosen[start::parts] for start in range(parts)):  # a second class may be rare, and ends the search
            for at, values in zip(part, _distinct(part, colours=lookup.colours)):
                meant |= set(lookup(values).tolist()) - {self.ignore_index}
                varied = varied or ((at, values) if (lookup(values) != self.ignore_index).sum() > 1 else None)
            if len(meant) != 1 or UNKNOWN in meant or not varied:
                return
        if varied:
            raise SettingError(
                f"`mask_values` puts all pixels of the {len(chosen):,} masks in one class, though {_name(*varied[0])} "
                f"holds values from {spell(int(varied[1][0]))} to {spell(int(varied[1][-1]))}. Correct the mapping."
            )

    def labelled(self, table: Samples) -> Samples:
        """Each row's labels are the classes in its mask, the rarest first. It reads every mask once.

        A tile is empty if it has only the class "background", or else the first class, and ignored pixels.
        """
        if table not in _labelled:
            lookup = Lookup(table.codes, table.names, self.ignore_index)
            rows = ((table, row) for row in range(len(table) if _has_masks(table) else 0))
            if is_tiled := REGION in table.columns and _has_masks(table):
                found = classes_by_tile(table, _layers(table), lookup, self.stored)
            else:
                found = [np.unique(lookup(values)) for values in _distinct(rows, colours=lookup.colours)]
            present = [each[(each >= 0) & (each < len(table.names)) & (each != self.ignore_index)] for each in found]
            images = np.bincount(np.concatenate([np.zeros(0, int), *present]))
            labels = np.full((len(table), max([1, *map(len, present)])), UNLABELLED, np.int32)
            for row, each in zip(labels, present):
                row[: len(each)] = each[np.argsort(images[each], kind="stable")]
            _labelled[table] = replace(table, labels=labels)
            if is_tiled:  # one that cannot be read is not empty, so that it is drawn and reported
                names = [name.casefold() for name in table.names]
                nothing = {names.index("background") if "background" in names else 0, self.ignore_index}
                empty = [len(each) > 0 and nothing.issuperset(each.tolist()) for each in found]
                _labelled[table] = _labelled[table].with_columns(**{EMPTY: empty})
        return _labelled[table]


def _original(mask: np.ndarray, view: View | None) -> Original:
    """An evaluation view only resizes, cuts and pads, so each axis can be followed alone."""
    flat, places = mask.ravel(), [np.full(side, -1) for side in mask.shape]
    starts = np.flatnonzero(np.r_[True, flat[1:] != flat[:-1]])
    if view is not None:
        landed = np.floor(view.points(np.arange(max(mask.shape)).repeat(2) + 0.5)[0] + 1e-4).astype(int).T[::-1]
        for own, at, side in zip(places, landed, view.output_size):
            own[:] = np.where((at >= 0) & (at < side), at, -1)[: len(own)]
    return Original(flat[starts], np.diff(starts, append=len(flat)).astype(np.int32), *places)


def _has_masks(table: Samples) -> bool:
    return MASK in table.linked or "runs_down" in table.columns or isinstance(table.stores[0], Items)


def _layers(table: Samples) -> list[str]:
    return [name for name in table.linked if name.partition(" ")[0] == MASK]


def _palette(table: Samples, row: int) -> dict[int, int]:
    with contextlib.suppress(MediaError):
        return palette_of(table.linked[MASK].store(row).read(table.linked[MASK].key(row)))
    return {}


def _name(table: Samples, row: int) -> str:
    return table.linked[MASK].path(row) if MASK in table.linked else f"{table.store(row).root} item {row}"


def _spread(tables: list[Samples], most: int) -> list[tuple[Samples, int]]:
    rows = [(table, row) for table in tables if _has_masks(table) for row in range(len(table))]
    return rows[:: -(-len(rows) // most) or 1]


def _check_items(table: Samples) -> None:
    """A dataset whose first item has no usable mask is wrongly set up, and not just one with a bad file."""
    if not len(table) or MASK in table.linked or not isinstance(store := table.store(0), Items):
        return
    with kept_globals(), contextlib.suppress(OSError):
        item = store.read(table.key(0))
        if (mask := store.part(item, MASK)) is None:
            has = f"the fields {list(item)}" if isinstance(item, Mapping) else "no second part"
            raise NoLabelsError(
                f"The items of {store.root} have {has}, and no mask. Give (image, mask) items, name the field with "
                "columns={'mask': ...}, or pass data={'predict': ...}."
            )
        try:
            if encoded(mask) is None:
                stored_values(mask)
        except MediaError as error:
            raise DataError(f"The first mask of {store.root} cannot be used: {error}. Remove its transform.") from None


def _stored(mask: Any, *, colours: bool) -> np.ndarray:
    if isinstance(mask, Region):
        return mask.pixels[..., 0]
    file = encoded(mask)
    if isinstance(file, str):
        file = LocalFiles(os.path.dirname(file)).read(os.path.basename(file))
    return stored_values(mask if file is None else file, colours=colours)


def _distinct(rows: Iterable[tuple[Samples, int]], *, colours: bool = False) -> list[np.ndarray]:
    """The values in each of these masks. One that cannot be read has none, and is reported when it is loaded."""

    def read(at: tuple[Samples, int]) -> np.ndarray:
        table, row = at
        if "runs_down" in table.columns:
            return np.arange(1 + bool(table.cells[MASK][row].as_py()))
        layers = [table.linked[name] for name in _layers(table)] or [table]
        found = [read_one(files, row) for files in layers if files.key(row)]
        return functools.reduce(np.union1d, found) if found else np.zeros(1, np.uint8)

    def read_one(files: Samples, row: int) -> np.ndarray:
        try:
            store = files.store(row)
            if not isinstance(store, Items) and suffix(files.key(row)) in ("tif", "tiff"):  # it may be of any size
                bands = bands_of(open_mask_scene(store, files.key(row), colours=colours))
                return functools.reduce(np.union1d, (distinct_values(band[..., 0]) for band in bands))
            mask = store.read(files.key(row))
            if (mask := store.part(mask, MASK) if isinstance(store, Items) else mask) is not None:
                return distinct_values(_stored(mask, colours=colours))
        except (MediaError, OSError, MemoryError) as error:
            check_machine(error)
        return np.zeros(0, np.uint8)

    rows = list(rows)
    with kept_globals(), ThreadPoolExecutor(8) as threads:
        each: Callable[..., Any] = threads.map if all(MASK in table.linked for table, _ in rows) else map
        return list(each(read, rows))
