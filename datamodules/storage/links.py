"""Which links to folders a listing follows."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from datamodules.storage.addresses import with_slashes


class Trail(NamedTuple):
    """The real folders from the root down to one, and how many links on the way led to a folder listed before."""

    folders: tuple[str, ...] = ()
    repeats: int = 0

    @property
    def origin(self) -> str:
        """The last folder, from the root if it is below it."""
        root = os.path.join(self.folders[0], "")
        return with_slashes(os.path.join(self.folders[-1], "").removeprefix(root)).rstrip("/")

    def into(self, path: str, seen: Mapping[str, list[str]]) -> "Trail | None":
        """None if following `path` would lead in circles. `seen` has the subfolders of each one listed so far."""
        if not self.folders:
            return Trail((os.path.realpath(path),))
        real = os.path.join(self.folders[-1], os.path.basename(path))
        if not os.path.islink(real) and os.name != "nt":  # which has junctions too
            return Trail((*self.folders, real), self.repeats)
        linked, real = real, os.path.realpath(real)
        repeats = self.repeats + (real != linked and real in seen)
        above_the_root = len(self.folders) > 1 and self.folders[0].startswith(os.path.join(real, ""))
        # Folders that all link to each other could be walked in every order.
        tangled = repeats > max(self.repeats, 1) and (
            repeats > 2 or any(os.path.islink(os.path.join(real, name)) for name in seen[real])
        )
        return None if real in self.folders or above_the_root or tangled else Trail((*self.folders, real), repeats)
