"""Records in a few large files. A record is listed only once it is written, so a crash leaves no half one."""

import contextlib
import os
import re
import shutil
import struct
from pathlib import Path
from typing import IO, Any

from datamodules.cache.files import Record, SharedFile
from datamodules.cache.locks import locked
from datamodules.cache.slots import KEY, Slots

PACK_BYTES = 2**34
_PLACE = struct.Struct("<QII")
"""A record's start, size and pack. Its key follows it."""


class Packs:
    def __init__(self, folder: Path) -> None:
        self._folder, self.slots = folder, Slots(folder / "index")
        self._files: dict[int, SharedFile] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Packs, (self._folder,)

    def _path(self, number: int) -> Path:
        return self._folder / f"{number}.pack"

    def sizes(self) -> dict[int, int]:
        # Not a glob, which would take a folder that it cannot open for an empty one.
        numbers = [int(name[:-5]) for name in os.listdir(self._folder) if re.fullmatch(r"\d+\.pack", name)]
        return {number: self._path(number).stat().st_size for number in numbers}

    def _last_writes(self) -> list[int]:
        return [self._path(number).stat().st_mtime_ns for number in sorted(self.sizes())]

    def forget_if_replaced(self) -> bool:
        if replaced := self.slots.forget_if_replaced():
            self._files = {}
        return replaced

    def get(self, key: bytes) -> Record | None:
        if (place := self.slots.get(key)) is None:
            return None
        start, size, number = _PLACE.unpack(place)
        try:
            file = self._files.get(number) or self._files.setdefault(number, SharedFile(self._path(number)))
        except OSError:
            return None
        return Record(file, start, size) if start + size < 2 * PACK_BYTES + 2**32 else None

    def put(self, key: bytes, content: IO[bytes], budget: float) -> bool:
        """Store all of `content`, unless the packs would outgrow `budget`. TimeoutError if a writer has stalled."""
        size = content.seek(0, os.SEEK_END)
        with locked(self._folder / "lock", self._last_writes, 0.002):
            self.slots.forget_if_replaced()
            self._files = {}  # they may have been deleted too
            sizes = self.sizes()
            if (old := self.get(key)) and size <= old.size and old.file.read_at(old.start + old.size, KEY) == key:
                # A changed or damaged record's room is used again. Readers notice by its checksums.
                number, start = int(Path(old.file.name).stem), old.start + old.size - size
            elif sum(sizes.values()) + size + KEY > budget:
                return False
            else:
                number = max(sizes, default=0)
                number += sizes.get(number, 0) >= PACK_BYTES
                start = sizes.get(number, 0)
            self._write(number, start, key, content, sizes.get(number, 0))
            self.slots.put(key, _PLACE.pack(start, size, number))
        return True

    def _write(self, number: int, start: int, key: bytes, content: IO[bytes], before: int) -> None:
        self._path(number).touch()
        content.seek(0)
        try:
            with open(self._path(number), "r+b") as file:
                file.seek(start)
                shutil.copyfileobj(content, file, 2**22)
                file.write(key)
        except OSError:
            with contextlib.suppress(OSError):  # give a full disk its room back
                os.truncate(self._path(number), before)
            raise
