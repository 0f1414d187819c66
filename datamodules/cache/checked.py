"""The JPEGs that are known to be whole. A device's decoder does not notice one that ends early."""

import contextlib
from pathlib import Path

import xxhash

from datamodules.cache.slots import Slots
from datamodules.decoding.jpeg import Jpeg
from datamodules.storage.permissions import OWNER, narrow, usable

CHECKED = "checked-v2"


class CheckedJpegs:
    """Files are known by their content, so all of a user's ranks and jobs share one record, and it is never stale."""

    def __init__(self, root: Path) -> None:
        self._slots = Slots(usable(root / CHECKED))
        narrow(root / "checked-v1", OWNER)  # an earlier release's
        with contextlib.suppress(OSError):
            root.mkdir(parents=True, exist_ok=True)

    def check(self, jpeg: Jpeg) -> None:
        """Raises MediaError for a damaged file. A new one is decoded here, at the smallest scale."""
        if self._slots.get(key := xxhash.xxh3_128_digest(jpeg.data)) is None:
            next(jpeg.frames([0], jpeg.whole, (1, 1)))
            with contextlib.suppress(OSError):
                self._slots.path.touch(0o600)
                self._slots.put(key)
