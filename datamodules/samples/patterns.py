"""Patterns that choose files from a listing. `*` is any part of a name, `**` any folders, and `[*]` a star."""

import posixpath
import re
from collections.abc import Iterator, Sequence

from datamodules.samples.places import Listing


def escape(path: str) -> str:
    return path.replace("*", "[*]")


def _is_literal(pattern: str) -> bool:
    return "*" not in pattern.replace("[*]", "")


def _regex(pattern: str) -> re.Pattern[str]:
    meanings = {"[*]": r"\*", "**/": "(?:[^/]*/)*", "*": "[^/]*"}
    parts = re.split(r"(\[\*\]|\*\*/|\*)", pattern)
    return re.compile("".join(meanings.get(part) or re.escape(part) for part in parts))


def _fits(listing: Listing, pattern: str) -> Iterator[tuple[str, list[str]]]:
    """Folder by folder, so that a million names need no look unless the pattern speaks of them."""
    above, name = posixpath.split(f"{pattern}/*" if pattern.endswith("**") else pattern)
    if _is_literal(above):
        folders = [folder for folder in [above.replace("[*]", "*")] if folder in listing]
    else:
        fits = _regex(f"{above}/").fullmatch
        folders = [folder for folder in listing if fits(posixpath.join(folder, ""))]
    named = _regex(name).fullmatch
    for folder in folders:
        if names := listing[folder] if name == "*" else list(filter(named, listing[folder])):
            yield folder, names


def fits_any(listing: Listing, pattern: str) -> bool:
    return any(_fits(listing, pattern))


def select(listing: Listing, patterns: Sequence[str]) -> Listing:
    chosen: Listing = {}
    for pattern in patterns:
        for folder, names in _fits(listing, pattern):
            chosen[folder] = list(dict.fromkeys(chosen[folder] + names)) if folder in chosen else names
    return chosen


def without(listing: Listing, patterns: Sequence[str]) -> Listing:
    left = dict(listing)
    for folder, names in select(listing, patterns).items():
        gone = set(names)
        left[folder] = [name for name in left[folder] if name not in gone]
    return {folder: names for folder, names in left.items() if names}


def keys_of(listing: Listing) -> list[str]:
    return [
        prefix + name for folder, names in listing.items() for prefix in [posixpath.join(folder, "")] for name in names
    ]


def in_torchvisions_order(listing: Listing, pattern: str) -> list[str]:
    """By the first folder that `pattern` leaves open, then by the whole folder, and then by name."""
    depth = next((at for at, part in enumerate(pattern.split("/")) if not _is_literal(part)), 0) + 1
    folders = sorted(listing, key=lambda folder: (folder.split("/")[:depth], folder))
    return keys_of({folder: sorted(listing[folder]) for folder in folders})
