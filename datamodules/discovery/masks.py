"""Which files are masks, how they are named after their images, and which table says what their values mean."""

import contextlib
import io
import itertools
import os
import posixpath
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from datamodules.discovery.class_tables import class_rule
from datamodules.discovery.drafts import Draft, Search, doubt
from datamodules.discovery.folders import one_or_all
from datamodules.discovery.side_images import LAST_WORD, MARK
from datamodules.discovery.unused_files import as_patterns
from datamodules.errors import DataError, MediaError, SettingError, some
from datamodules.out_of_resources import check_machine
from datamodules.samples import patterns
from datamodules.samples.classes import read_classes, read_mask_values
from datamodules.samples.masks import MASK, masks_by_name, plain_name
from datamodules.samples.places import Listing, open_root
from datamodules.samples.table import Samples, iter_keys, pack
from datamodules.storage.names import is_container, is_for_companions, stem, suffix
from datamodules.storage.opening import open_files
from datamodules.storage.stores import Store, by_folder

_SHORT_FOLDER = re.compile(r"(?:^|/)(?:train|val|test)?_?(?:anns?|annots?)(?:_dir)?(?:/|$)", re.I)
_OTHER_KINDS = re.compile("depth|disparity|thumb", re.I)
_WORD = r"[-_. ][a-z][a-z0-9]*"
# What may be dropped from a name, the least first: `7_mask`, `7_gtFine_labelIds` and `mask_7` all go with `7`.
_AFFIXES = (None, f"{_WORD}$", f"(?:{_WORD}){{2}}$", r"^[a-z]+[-_. ]")
_NUMBERED = rf"{_WORD}(?:[-_. ]\d{{1,2}})?$"
_CLASS_FILE = re.compile(r"(?i).*(class|label|colou?r|categor|palette).*\.(csv|tsv|txt|json)")
_TRIED = 200
_OPENED = 8


class Masks(NamedTuple):
    """`keys` could be masks. `apart` are all the images that are no samples, such as depth maps too."""

    keys: list[str]
    apart: Listing


def masks_among(store: Store, images: Listing, request: Search) -> Masks:
    given = [open_files(folder, request.storage_options).root for folder in request.mask_folders.values()]
    given = [] if store.root in given else given  # they lie among the images, where their names tell them apart
    files = request.reader.mask_files(store)
    found = {
        folder: names
        for folder, names in files.items()
        if _is_for_masks(folder) or any(f"{store.locate(folder)}/".startswith(f"{root}/") for root in given)
    }
    masked = {stem(name) for names in found.values() for name in names}
    found |= {folder: _beside(names, masked) for folder, names in files.items() if folder not in found}
    apart = {folder: own for folder, names in found.items() if (own := list(filter(request.is_media, names)))}
    return Masks([key for key in sorted(patterns.keys_of(found)) if not _OTHER_KINDS.search(key)], apart)


def _beside(names: list[str], masked: set[str]) -> list[str]:
    """The masks among a folder's images. A photo called `wine_label.jpg` that has a mask elsewhere is none."""
    photos = {stem(name) for name in names if suffix(name) in ("jpg", "jpeg")}
    twins = {n for n in names if suffix(n) in ("png", "npy") and {stem(n), LAST_WORD.sub("", stem(n))} & photos}
    twins -= {name for name in twins if stem(name) in masked and stem(name) not in photos}
    return sorted(twins | {name for name in names if MARK.search(stem(name)) and stem(name) not in masked})


def _is_for_masks(folder: str) -> bool:
    return is_for_companions(folder) or bool(_SHORT_FOLDER.search(folder))


def with_masks(draft: Draft, split: str, request: Search, *, needed: bool) -> Draft:
    """Link a source to its folder in the `masks` setting, or to the masks beside it. A test split may have none."""
    if MASK not in request.linked or split == "predict":
        return draft
    places, folder = request.reader.places, request.mask_folders.get(split, request.mask_folders.get(None))
    if folder is not None and (MASK in draft.source or draft.source.get("format") == "dataset"):
        raise SettingError(f"masks={folder!r} is given, but the {split} split has its own. Remove one of the two.")
    if folder is None and (not draft.masks or MASK in draft.source):
        return draft
    own = places.store(draft.source["root"])
    store = own if folder is None else places.keep(open_root(folder, request.storage_options))
    files = request.reader.mask_files(store)
    keys = draft.masks if store.root == own.root and draft.masks else sorted(patterns.keys_of(files))
    images = request.reader.rows(draft.source).files
    images = images.take(request.reader.wanted(images))
    keys, meant = _of_the_split(keys, images, split, request)
    chosen = dict(by_folder(keys))
    others = {at: sorted(set(names) - set(chosen.get(at, ()))) for at, names in files.items()}
    rule = {"root": store.root} if store.root != own.root else {}
    rule |= {"files": one_or_all(as_patterns(chosen, others) if any(others.values()) else ["**"] * bool(keys))}
    rule |= _affixes(images, keys) | _neutral_folders(images, keys, request)
    optional = split == "test" and not (needed or meant or split in request.mask_folders)
    if optional and not any(masks_by_name(images, store, files, rule)):
        return draft
    return _with_values(draft.but(mask=rule), own, store, keys, request)


def _of_the_split(keys: Sequence[str], images: Samples, split: str, request: Search) -> tuple[list[str], bool]:
    """The masks in folders of the images' split, or else of no split. With them, whether this split has a folder."""

    def said(folder: str) -> str | None:
        return request.split_of_file(f"{folder.replace('annot', '_')}/")

    folders = [key.rpartition("/")[0] for key in keys]
    splits = {folder: said(folder) for folder in set(folders)}
    own = (
        said(posixpath.dirname(images.key(0))) or said(posixpath.basename(images.stores[0].root))
        if len(images)
        else None
    )
    exact = [key for key, folder in zip(keys, folders) if splits[folder] == (own or split)]
    if not own and split != "test":  # a list may divide the images otherwise than the folders divide the masks
        names = {plain_name(key, affix) for key in exact for affix in _AFFIXES}
        covered = all(plain_name(images.key(row), None) in names for row in range(len(images)))
        return exact if covered else list(keys), bool(exact)
    return exact or [key for key, folder in zip(keys, folders) if not splits[folder]], split in splits.values()


def _affixes(images: Samples, keys: Sequence[str]) -> dict[str, Any]:
    """The one way of shortening names, for images and for masks, under which most images have a mask."""
    tried = [images.key(row) for row in range(0, len(images), len(images) // _TRIED + 1)]
    stems = [plain_name(key, None) for key in keys]
    known = {affix: {re.sub(affix, "", name) for name in stems} if affix else set(stems) for affix in _AFFIXES}
    pairs = itertools.product(_AFFIXES, _AFFIXES)
    image, mask = max(pairs, key=lambda pair: len({plain_name(key, pair[0]) for key in tried} & known[pair[1]]))
    further = (name for name in stems if re.search(r"[-_. ]\d{1,2}$", name) and MARK.search(name))
    if mask == _AFFIXES[1] and any(re.sub(_NUMBERED, "", name) in known[mask] for name in further):
        mask = _NUMBERED  # `7_mask_1` follows `7_mask`
    return {name: affix for name, affix in (("image_affix", image), ("mask_affix", mask)) if affix}


def _neutral_folders(images: Samples, keys: Sequence[str], request: Search) -> dict[str, Any]:
    """The folders that say only what kind of file, or which split, they hold."""
    paths = map(os.fsdecode, iter_keys(images.keys))
    first, second = (
        {name for at in {key.rpartition("/")[0] for key in own} for name in at.split("/")} for own in (paths, keys)
    )
    numbered = {name for name in first & second if re.search(r"\d", name)}  # as `video_001` is
    names = sorted((first | second) - numbered - {""})
    neutral = [name for name in names if request.split_in(name) or is_container(name) or _is_for_masks(name)]
    return {"neutral": neutral} if neutral else {}


def _with_values(draft: Draft, own: Store, store: Store, keys: Sequence[str], request: Search) -> Draft:
    """A table of classes beside the images says what the masks' values mean, if it has those that they hold."""
    if "mask_values" in draft.source:
        return draft
    listing, images = request.listing(own), request.reader.mask_files(own)
    mixed = {at: names for at, names in listing.items() if at.count("/") < 2 and len(names) > len(images.get(at, ()))}
    files = [key for key in patterns.keys_of(mixed) if _CLASS_FILE.fullmatch(posixpath.basename(key))]
    tables: dict[str, dict[str, Any]] = {}
    for key in sorted(files)[:_OPENED]:
        with contextlib.suppress(DataError):
            rule = class_rule(own, key, request.reader.places)
            names = read_classes(rule, request.reader.places).names
            numbered = not set(rule.get("columns", ())) <= {"name", "unused", "rest"} and not request.is_media(names[0])
            if numbered and set(names) <= set(request.classes or names) and (fit := fitted(rule, store, keys, request)):
                tables.setdefault(repr(read_mask_values(fit, request.reader.places)), fit)
    if len(tables) > 1:
        text = f"{some(files)} give the masks different classes. Pass `classes`."
        return draft.remarking(doubt("mask_values", list(tables.values()), text))
    return draft.but(mask_values=next(iter(tables.values()), None))


def fitted(rule: dict[str, Any], store: Store, keys: Sequence[str], request: Search) -> dict[str, Any] | None:
    """The table with its colours or its numbers, whichever a few masks hold. None if they hold neither."""
    table, colours, numbers = read_classes(rule, request.reader.places), set(), set()
    for key in keys[:: len(keys) // _OPENED + 1]:
        try:
            with Image.open(io.BytesIO(store.read(key)), formats=("PNG", "BMP", "TIFF", "GIF", "WEBP")) as image:
                found = image.convert("RGB").getcolors(1000) or [(0, (1, 2, 3))]
                colours |= {pack(*colour) for _, colour in found}  # type: ignore[misc]
                grey = all(len(set(colour)) == 1 for _, colour in found)  # type: ignore[arg-type]
                plain = image if len(image.getbands()) == 1 else image.convert("L") if grey else [-1]
                numbers |= set(np.unique(np.asarray(plain)).tolist())
        except (OSError, ValueError, SyntaxError, MediaError, Image.DecompressionBombError) as error:
            check_machine(error, 1)
    if table.colours and (colours <= table.colours.keys() or -1 in numbers):
        return rule
    columns = ["unused" if name in ("colour", "red", "green", "blue") else name for name in rule["columns"]]
    rule = rule | {"columns": columns}
    known = read_mask_values(rule, request.reader.places).keys()
    return rule if numbers - {255} <= known and (numbers != {0, 255} or 255 in known) else None
