"""How paths and URLs are spelt. Paths have forward slashes on every platform."""

import os
import re

from datamodules.errors import SettingError

MAX_PATH = 8192
"""In characters, with room for a signed URL."""


def check_length(location: str) -> None:
    if len(location) > MAX_PATH:
        raise SettingError(
            f"The path {location[:80]!r}... has {len(location):,} characters, past the limit of {MAX_PATH:,}. "
            "Give a file's name, and not its content."
        )


def is_url(location: str) -> bool:
    return location.find("://") > len("C") and not location.startswith("file://")


def is_web(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def split_query(location: str) -> tuple[str, str]:
    """What names the file, and the query that signs a web address, with its question mark."""
    path, mark, query = location.partition("?") if is_web(location) else (location, "", "")
    return path, mark + query


def with_slashes(path: str) -> str:
    return path.replace(os.sep, "/")


def has_drives() -> bool:
    return bool(os.path.splitdrive("C:")[0])


def absolute(path: str) -> str:
    """It may be a `file://` URL."""
    path = re.sub("^file://(/(?=[a-zA-Z]:))?" if has_drives() else "^file://", "", path)
    return with_slashes(os.path.abspath(os.path.expanduser(path)))


def parent_and_name(location: str) -> tuple[str, str]:
    """A drive, a share or a bucket is its own parent. A query stays with the parent."""
    if not is_url(location):
        parent, name = os.path.split(absolute(location))
        return parent, name
    path, query = split_query(location)
    parent, _, name = path.rstrip("/").rpartition("/")
    return (location, "") if parent.endswith(":/") else (parent + query, name)
