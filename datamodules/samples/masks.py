"""Each image's masks: none, one or several."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from datamodules.errors import DataError, MissingFilesError, some
from datamodules.samples import patterns
from datamodules.samples.places import Listing
from datamodules.samples.schema import Source, as_list, offering
from datamodules.sources.names import stem
from datamodules.sources.request import Request
from datamodules.sources.samples import Samples, from_names
from datamodules.sources.stores import Store

MASK = "mask"
NO_MASK = "If images without a mask are all background, add `no_mask: background` to the manifest."


def mask_files(listing: Listing, request: Request) -> Listing:
    found = {
        folder: [n for n in names if request.is_media(n) or n.endswith(".npy")] for folder, names in listing.items()
    }
    return {folder: names for folder, names in found.items() if names}


def plain_name(key: str, affix: str | None) -> str:
    return re.sub(affix, "", stem(key).casefold()) if affix else stem(key).casefold()


def masks_by_name(images: Samples, store: Store, listing: Listing, rule: Mapping[str, Any]) -> list[list[str]]:
    """A mask has its image's name but for the affixes, and its folders but for the neutral ones.

    Where no mask has all those folders, the last is enough, and so are none at all.
    """
    neutral = set(rule.get("neutral", ()))

    def folders(key: str) -> tuple[str, ...]:
        return tuple(name for name in posixpath.dirname(key).split("/") if name and name not in neutral)

    by_name: dict[object, list[str]] = defaultdict(list)
    for key in sorted(patterns.keys_of(patterns.select(listing, as_list(rule["files"])))):
        by_name[name := plain_name(key, rule.get("mask_affix"))].append(key)
        by_name[name, folders(key)].append(key)
    found = []
    for row in range(len(images)):
        name, own = plain_name(images.key(row), rule.get("image_affix")), folders(images.key(row))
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
        )
        error.files = dict.fromkeys(missing if any(masks) else (), "it has no mask")
        raise offering(error, "no_mask", "background") if any(masks) else error
    return {
        layer_name(at): from_names(store, [own[at] if at < len(own) else "" for own in masks], None)
        for at in range(max([1, *map(len, masks)]))
    }


def layer_name(at: int) -> str:
    return f"{MASK} {at + 1}" if at else MASK
