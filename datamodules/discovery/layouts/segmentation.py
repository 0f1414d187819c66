"""Pascal VOC, ADE20K and Cityscapes."""

import posixpath
import re
from dataclasses import replace
from typing import Any

from datamodules.discovery.drafts import Draft, Found, Search, each, remarking
from datamodules.discovery.folders import one_or_all
from datamodules.discovery.layouts.common import Layout, classes_in, files_beside, listed
from datamodules.discovery.masks import fitted
from datamodules.errors import DataError, DataNotFoundError, some
from datamodules.samples.patterns import escape
from datamodules.samples.table import unused
from datamodules.storage.names import stem
from datamodules.storage.stores import Store
from datamodules.tables.text import read_lines

_FIRST_NAME = r"(?:\S*/)?(?P<id>[^\s/]+?)(?:\.[A-Za-z]{3,4})?(?:\s.*)?"


def _top(store: Store, keys: list[str]) -> str:
    if len(tops := sorted({posixpath.dirname(key) for key in keys})) > 1:
        raise DataError(f"{store.root} holds several datasets: {some(tops)}. Pass one as `data`, or a list of them.")
    return tops[0]


def _media(store: Store, top: str, request: Search) -> dict[str, list[str]]:
    """The images below `top`, by the lower-case name of its folder that they are in."""
    found: dict[str, list[str]] = {}
    for folder, files in sorted(request.reader.media(store).items()):
        if f"{folder}/".startswith(prefix := posixpath.join(top, "")):
            keys = [f"{folder}/{name}" for name in sorted(files)]
            found.setdefault(folder.removeprefix(prefix).partition("/")[0].lower(), []).extend(keys)
    return found


def _needed(media: dict[str, list[str]], folder: str, store: Store) -> list[str]:
    if not media.get(folder.lower()):
        raise DataNotFoundError(f"{store.root} has no images in {folder}. Unpack them there, or pass layout='folders'.")
    return media[folder.lower()]


def _by_split(store: Store, keys: list[str], request: Search) -> Found:
    folders: dict[str | None, dict[str, None]] = {}
    for parts in (folder.split("/") for folder in dict.fromkeys(map(posixpath.dirname, keys))):
        at = max((at for at, name in enumerate(parts) if request.split_named(name)), default=None)
        pattern = f"{escape('/'.join(parts))}/*" if at is None else f"{escape('/'.join(parts[: at + 1]))}/**"
        folders.setdefault(None if at is None else request.split_named(parts[at]), {})[pattern] = None
    others = list(folders.pop(None, ())) if len(folders) > 1 else []
    found: Found = {s: [Draft({"root": store.root, "files": one_or_all(list(own))})] for s, own in folders.items()}
    return remarking(found, [unused(f"{some(others, 3)}: in no split.")] * bool(others))


def _masked(found: Found, masks: list[str], values: Any) -> Found:
    return each(found, lambda draft: replace(draft.but(mask_values=values), masks=masks))


def _voc(store: Store, keys: list[str], request: Search) -> Found:
    top = _top(store, keys)
    media, folder = _media(store, top, request), posixpath.join(top, "ImageSets/Segmentation")
    images = {stem(key): key for key in _needed(media, "JPEGImages", store)}
    lists = {stem(name): key for name, key in files_beside(store, f"{folder}/").items() if name.endswith(".txt")}
    # With `masks`, the augmented list is the one that goes with those extra masks.
    extra = [name for name in ("train_aug", "trainaug") if name in lists and request.mask_folders]
    names = request.without_second_val(list(lists))
    chosen: dict[str | None, str] = {split: lists[name] for name in names if (split := request.split_named(name))}
    chosen |= {"train": lists[extra[0]]} if extra else {}
    if not chosen and len(lists) > 1:
        raise DataError(f"{store.locate(folder)} has {some(sorted(lists))}. Name them train.txt, val.txt and test.txt.")
    place, endings = posixpath.dirname(next(iter(images.values()))), {key.rpartition(".")[2] for key in images.values()}
    path = {"text": f"{place}/{{id}}" + f".{min(endings)}" * (len(endings) == 1)}
    found: Found = {}
    for split, key in (chosen or dict.fromkeys([None] * len(lists), next(iter(lists.values()), ""))).items():
        if lines := read_lines(store, key):
            form = "(?P<id>.+)" if all(line in images for _, line in lines) else _FIRST_NAME
            found[split] = [listed(store, key, replace(request, root=None), lines=form, path=path)]
    found = found or {None: [Draft({"root": store.root, "files": f"{escape(place)}/**"})]}
    masks = media.get("segmentationclasspng") or _needed(media, "SegmentationClass", store)
    return _masked(found, masks, _voc_values(store, keys[0], masks, next(iter(images)), request))


def _voc_values(store: Store, key: str, masks: list[str], name: str, request: Search) -> Any:
    """CVAT and Labelme export this layout with classes of their own."""
    beside = files_beside(store, key)
    if "columns" in (rule := classes_in(store, beside.get("labelmap.txt"), request) or {}):
        return fitted(rule, store, masks, request) or rule
    if "class_names.txt" in beside:
        return classes_in(store, beside["class_names.txt"], request)
    is_voc = (
        request.layout == "voc" or re.search(r"(?i)VOC20\d\d", store.locate(key)) or re.fullmatch(r"20\d\d_\d{6}", name)
    )
    return "voc" if is_voc else None


def _is_ade20k(store: Store, key: str) -> bool:
    folders = [f"{key}/training", f"{key}/validation"]
    return key.lower().endswith(".txt") or any(
        n.startswith("ADE_") for _, names in store.folders(folders) for n in names
    )


def _ade20k(store: Store, keys: list[str], request: Search) -> Found:
    media = _media(store, _top(store, keys), request)
    return _masked(
        _by_split(store, _needed(media, "images", store), request), _needed(media, "annotations", store), "ade20k"
    )


def _cityscapes(store: Store, keys: list[str], request: Search) -> Found:
    media = _media(store, _top(store, keys), request)
    found, files = _by_split(store, _needed(media, "leftImg8bit", store), request), _needed(media, "gtFine", store)
    masks, values = [key for key in files if key.endswith("_labelIds.png")], "cityscapes"
    if not masks:
        masks, values = [key for key in files if key.endswith("_labelTrainIds.png")], "cityscapes_train_ids"
    test = {"test": found.pop("test")} if "test" in found else {}  # its published masks are blank
    return _masked(found, masks, values) | _masked(test, [], values)  # type: ignore[arg-type]


LAYOUTS = {
    "voc": Layout("SegmentationClass(PNG)?", _voc),
    "ade20k": Layout(r"objectInfo150\.txt|annotations", _ade20k, _is_ade20k),
    "cityscapes": Layout("gtFine", _cityscapes),
}
