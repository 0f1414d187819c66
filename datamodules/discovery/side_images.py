"""Images that lie among the samples without being samples: masks, depth maps and thumbnails."""

import heapq
import io
import posixpath
import re

from PIL import Image

from datamodules.discovery.drafts import Search
from datamodules.errors import MediaError
from datamodules.out_of_resources import check_machine
from datamodules.samples.places import Listing
from datamodules.storage.names import COMPANIONS, is_container, is_for_companions, stem, suffix, words
from datamodules.storage.stores import Store

_ROLE = "|".join([*sorted(COMPANIONS - {"alpha", "alphas"}), "(?:mask|depth)(?:crop|map|img|image)", "normals", "anno"])
MARK = re.compile(rf"[-_. ](?:{_ROLE})(?:[-_. ]?\d{{1,2}})?$|^(?:{_ROLE})[-_. ]", re.I)
_HINTS = [word for word in COMPANIONS if not any(word != other and other in word for other in COMPANIONS)] + ["normals"]
_FOLDER_WORDS = COMPANIONS | {"truth", "ann", "anno"}
LAST_WORD = re.compile(r"[-_. ][a-zA-Z][a-zA-Z0-9]*$")


def companions(store: Store, images: Listing, request: Search) -> Listing:
    """The images that go with another: they have its name, and a word, a folder or their pixels say what they are."""
    if request.linked or request.video or request.layout == "folders":
        return {}
    found = {folder: _beside(store, folder, names) for folder, names in images.items()}
    if apart := [folder for folder in images if not _FOLDER_WORDS.isdisjoint(words(folder))]:
        photos = {
            _base(name): posixpath.join(folder, name)
            for folder in sorted(images.keys() - set(apart))
            for name in images[folder]
        }
        found |= {folder: images[folder] for folder in apart if _goes_with(store, folder, images[folder], photos)}
    return {folder: names for folder, names in found.items() if names}


def _base(name: str) -> str:
    return LAST_WORD.sub("", MARK.sub("", stem(name))) or name


def _beside(store: Store, folder: str, names: list[str]) -> list[str]:
    joined = "/".join(names).lower()
    if not (".png" in joined and (".jp" in joined or ".webp" in joined)) and not any(w in joined for w in _HINTS):
        return []
    marked = {name: MARK.sub("", stem(name)) for name in names if MARK.search(stem(name))}
    plain = [name for name in names if name not in marked]
    bases = {base: name for name in plain for base in (LAST_WORD.sub("", stem(name)), stem(name))}
    found = [name for name, base in marked.items() if base in bases]
    # One `wine_label.jpg` beside `wine.jpg` is a photo, unless its pixels say otherwise.
    pairs = [(posixpath.join(folder, name), posixpath.join(folder, bases[marked[name]])) for name in sorted(found)]
    found = found if len(found) * 2 >= len(plain) or _are_maps(store, pairs, or_smaller=True) else []
    # `7.png` beside `7.jpg` says nothing by its name, so its pixels must.
    photos = {stem(name): name for name in plain if suffix(name) in ("jpg", "jpeg", "webp")}
    twins = {name: photos.get(stem(name)) or photos.get(_base(name)) for name in plain if suffix(name) == "png"}
    pairs = [(posixpath.join(folder, a), posixpath.join(folder, b)) for a, b in sorted(twins.items()) if b]
    by_chance = len(pairs) == 1 and len(names) > 3
    return found + ([name for name in twins if twins[name]] if not by_chance and _are_maps(store, pairs) else [])


def _goes_with(store: Store, folder: str, names: list[str], photos: dict[str, str]) -> bool:
    pairs = [(posixpath.join(folder, name), photos[_base(name)]) for name in sorted(names) if _base(name) in photos]
    if len(pairs) * 2 <= len(names):  # whatever they are called, drawings in a folder of masks are no photos
        others = heapq.nsmallest(3, photos.values())
        return _are_maps(store, [(posixpath.join(folder, a), b) for a, b in zip(sorted(names), others)], drawn=True)
    # A class may be called `mask` and number its files as the other classes do.
    own, other = folder.split("/"), pairs[0][1].split("/")[:-1]
    rival = len(own) == len(other) and not any(is_container(name) for name in other if name not in own)
    return (is_for_companions(folder) and not rival) or _are_maps(store, pairs, or_smaller=True)


def _are_maps(store: Store, pairs: list[tuple[str, str]], *, or_smaller: bool = False, drawn: bool = False) -> bool:
    """Whether, in a few pairs, the first has one channel or a handful of colours and the second is a photo.

    One that is `drawn` must have the handful, and may have any size.
    """

    def look(key: str) -> tuple[bool, tuple[int, int]]:
        with Image.open(io.BytesIO(store.read(key)), formats=("PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF")) as image:
            grey = len(image.getbands()) == 1 and image.mode != "P" and not drawn
            return grey or image.getcolors(32) is not None, image.size

    try:
        seen = [(look(first), look(second), "thumb" in first.lower()) for first, second in pairs[:3]]
    except (OSError, ValueError, SyntaxError, MediaError, Image.DecompressionBombError) as error:
        check_machine(error, 1)
        return False
    return bool(seen) and all(
        (first[0] and not second[0] and (drawn or first[1] == second[1]))
        or (or_smaller and thumb and first[1] < second[1])
        for first, second, thumb in seen
    )
