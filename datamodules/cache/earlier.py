"""Which of the entries that earlier releases stored can still be trusted."""

import contextlib
import os
import stat

import PIL.Image

from datamodules.cache.entry import Entry
from datamodules.cache.stamps import Origin
from datamodules.storage.names import IMAGE_SUFFIXES, VIDEO_SUFFIXES, suffix
from datamodules.storage.stores import Store


def has_todays_pixels(entry: Entry, origin: Origin) -> bool:
    """Before version 3, transparent files had no ground, and deep files and TIFFs were read in other ways."""
    if entry.version >= 3:
        return True
    kind = suffix(origin.keys[0]) if origin.keys else ""
    if kind in ("tif", "tiff") or entry.loss:
        return False
    if entry.version == 2:
        return entry.bands is None or kind in IMAGE_SUFFIXES + VIDEO_SUFFIXES
    return kind in ("jpg", "jpeg", "jfif", *VIDEO_SUFFIXES) or _is_plain(origin)  # version 1 recorded no loss


def _is_plain(origin: Origin) -> bool:
    """Whether its header shows an opaque 8-bit picture."""
    with contextlib.suppress(OSError, ValueError, PIL.Image.DecompressionBombError):
        if origin.store and (path := origin.store.local_path(origin.keys[0])):
            with PIL.Image.open(path) as image:
                deep = ";16" in str(image.tile)
                return image.mode in ("RGB", "L", "P") and not deep and "transparency" not in image.info
    return False


class Unmoved:
    """Earlier releases knew a file by its path, size and times, which another may have once a folder is renamed."""

    def __init__(self, since: float) -> None:
        self._since = since
        self._moved: dict[str, bool] = {}

    def holds(self, store: Store, key: str) -> bool:
        """Whether `key` leads where it led at the time `since`."""
        return (path := store.holder(key)) is None or not self._has_moved(path, store.root, remember=False)

    def _has_moved(self, path: str, root: str, *, remember: bool = True) -> bool:
        if (above := os.path.dirname(path)) == path or path in self._moved:
            return self._moved.get(path, False)
        try:
            own = os.lstat(path)
            # Renaming changes an entry and its parent. Folders above the data change all the time, but in both times.
            renamed = path.startswith(f"{root}/") or own.st_ctime_ns != own.st_mtime_ns or stat.S_ISLNK(own.st_mode)
            moved = renamed and not stat.S_ISREG(own.st_mode)  # which its stamp shows
            moved = moved and own.st_ctime > self._since and os.stat(above).st_ctime > self._since
            if stat.S_ISLNK(own.st_mode):
                moved = moved or self._has_moved(os.path.realpath(path), root, remember=False)
        except OSError:
            moved = True
        moved = moved or self._has_moved(above, root)
        if remember:
            self._moved[path] = moved
        return moved
