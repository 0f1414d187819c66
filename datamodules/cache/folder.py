"""One dataset's cache folder: what is read from it, and when it is filled."""

import contextlib
import functools
import io
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import xxhash

from datamodules.cache import entry as entries
from datamodules.cache.earlier import Unmoved, has_todays_pixels
from datamodules.cache.entry import Codec, Entry, Unstored
from datamodules.cache.files import Record, SharedFile
from datamodules.cache.packs import Packs
from datamodules.cache.slots import Slots
from datamodules.cache.stamps import Origin
from datamodules.decoding.media import Media
from datamodules.errors import MediaError, StorageError
from datamodules.out_of_resources import check_machine
from datamodules.storage.atomic_files import replacing
from datamodules.storage.permissions import OWNER, Readers, common, narrow, usable
from datamodules.storage.stores import Store

VERSION = 2
"""Of the folder. Each entry has a version of its own."""
COMPACT_MAX_SIDE = 1024
MAX_ENTRY_BYTES = 2**31 - 2**16
MAX_ENTRY_FRAMES = 10_000
_HELD_IN_MEMORY = 2**26
_FULL = "has reached its budget; raise `cache_gb` to hold more"
_EXPOSED = "cannot be closed to those who may not read the data; set `cache_dir` to a folder of your own"
_FOLDER = re.compile(r"v\d+-(raw|compact)(\d*)-[0-9a-f]{16}(-u\d+)?")
_FILE = re.compile(r"answers|index|lock|used|\d+\.pack|about\.json|(\.about\.json\.|\w\w/|unfinished/)[0-9a-f]{30}.*")


def name_for(data: str) -> str:
    """The part of a folder's name that stands for its data."""
    return xxhash.xxh3_64_hexdigest(os.fsencode(data))


def files_of(folder: Path) -> list[Path]:
    """Those in a cache's folder that we wrote. The description comes last, to be deleted last."""
    found = [*sorted(folder.iterdir()), *folder.glob("*/*")]
    ours = [path for path in found if _FILE.fullmatch(path.relative_to(folder).as_posix())]
    return sorted(ours, key=lambda path: path.name == "about.json")


def stored_caches(root: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Our folders under `root`, with what each holds. They are known by name, as anything in them may be damaged."""
    for folder in sorted(root.glob("v*-*-*")):
        with contextlib.suppress(OSError):  # another user's, or one that is being deleted
            if (name := _FOLDER.fullmatch(folder.name)) and ((files := files_of(folder)) or not os.listdir(folder)):
                about = {"data": "Unknown data", "mode": name[1], "max_side": int(name[2] or 0) or None}
                with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                    about["data"] = str(json.loads((folder / "about.json").read_bytes())["data"])
                loose = [path for path in files if len(path.parent.name) == 2]
                size = sum(path.stat().st_size for path in files if path.parent != folder or path.suffix == ".pack")
                yield folder, about | {"entries": Packs(folder).slots.count() + len(loose), "bytes": size}


class Cache:
    def __init__(self, root: Path, data: str, codec: Codec, budget_gb: float | None) -> None:
        mode = "compact" if codec.compact else "raw"
        name = f"{mode}{codec.max_side or ''}-{name_for(data)}"
        self.folder, first = usable(root / f"v{VERSION}-{name}"), root / f"v1-{name}"
        self._codec, self._budget_gb, self._packs = codec, budget_gb, Packs(self.folder)
        self._loose, self._loose_bytes = first if first.is_dir() else None, 0
        """Version 1 had a file for each entry. Those are read where they lie, and count towards the budget."""
        self._answers = Slots(self.folder / "answers")
        self._about = {"version": VERSION, "data": data, "mode": mode, "max_side": codec.max_side}
        self._readers, self._closed_for = Readers(root), set[int]()
        self._looked_at: set[object] = set()
        self.notice: str | None = None
        """Why filling has stopped, for the main process to report."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            if self._loose is None:
                raise StorageError(f"Cannot create the cache in {root}: {error.strerror}. Set `cache_dir`.") from None
        with contextlib.suppress(OSError, ValueError):
            self._loose_bytes = int((first / "used").read_text())

    @functools.cached_property
    def _unmoved(self) -> Unmoved:
        """No entry is older than its folder's description."""
        written = [path / "about.json" for path in (self.folder, self._loose) if path is not None]
        return Unmoved(min((path.stat().st_mtime for path in written if os.path.exists(path)), default=time.time()))

    def _readers_of(self, origin: Origin) -> int:
        return OWNER if origin.store is None else common(self._readers.of(origin.store, key) for key in origin.keys)

    def _close_for(self, readers: int) -> None:
        """What is stored already, in any mode, may be from a time when more users could read the source."""
        if readers not in self._closed_for:
            self._closed_for.add(readers)
            for folder in self.folder.parent.glob(f"v*-*-{name_for(str(self._about['data']))}*"):
                narrow(folder, readers)

    def _may_store(self, origin: Origin) -> bool:
        """This also makes a deleted folder again."""
        self.folder.mkdir(parents=True, exist_ok=True)
        self._close_for(readers := self._readers_of(origin))
        if not narrow(self.folder, readers) and os.path.isdir(self.folder):
            self.notice = _EXPOSED
            return False
        if not os.path.exists(about := self.folder / "about.json"):
            # Windows replaces no file that is open, as one that another process has just written may be.
            with contextlib.suppress(PermissionError), replacing(about) as file:
                file.write(json.dumps(self._about).encode())
        return True

    def refresh(self) -> None:
        """Let go of a folder that was deleted, so that its room is freed and it fills again."""
        if self._loose is not None and not os.path.isdir(self._loose):
            self._loose, self._loose_bytes, self.notice = None, 0, None
        self._answers.forget_if_replaced()
        if self._packs.forget_if_replaced():
            self.notice = None

    def open(self, origin: Origin, source: Callable[[], Media]) -> Media:
        key, stamp = origin.key, self._stamp(origin)

        def uncached() -> Media:
            return Unstored(source(), self._codec)

        def repair() -> Media:
            media = source()
            stored = self._store_media(media, origin, stamp)
            if stored and (entry := self._entry(self._packs.get(key), stamp, uncached)):
                media.close()
                return entry
            return Unstored(media, self._codec)

        for find in self._packs.get, self._loose_record:
            if (record := find(key)) is None:
                continue
            entry = self._entry(record, stamp, repair) or self._earlier_entry(record, origin, repair)
            if entry and has_todays_pixels(entry, origin):
                return entry
        return repair()

    def _stamp(self, origin: Origin) -> int:
        # A change to a file's own permissions changes its stamp. One to its folder's does not.
        store, keys = origin.store, origin.keys  # which share a folder
        if (folder := (store and store.root, keys[0].rpartition("/")[0] if keys else None)) not in self._looked_at:
            self._close_for(self._readers.at_most(store, keys[0]) if store and keys else OWNER)
            self._looked_at.add(folder)
        return origin.stamp(self._answers)

    def read(self, store: Store, name: str) -> bytes:
        """A file as it is, such as a remote mask."""
        origin = Origin(f"{store.locate(name)}\0bytes", store, [name])
        key, stamp = origin.key, self._stamp(origin)
        with contextlib.suppress(OSError):
            stored = record.read(0, record.size) if (record := self._packs.get(key)) else b""
            if stored[-8:] == xxhash.xxh3_64_digest(data := stored[:-8], stamp):
                return data
        data = store.read(name)
        with self._filling():
            if not self.notice and origin.is_still(stamp, self._answers) and self._may_store(origin):
                self._store(key, io.BytesIO(data + xxhash.xxh3_64_digest(data, stamp)))
        return data

    def _entry(self, record: Record | None, stamp: int, repair: Callable[[], Media]) -> Entry | None:
        try:
            return record and Entry(record, self._codec, stamp, repair)
        except (OSError, ValueError):
            return None

    def _earlier_entry(self, record: Record, origin: Origin, repair: Callable[[], Media]) -> Entry | None:
        if origin.store and (stamp := origin.earlier_stamp()) and (entry := self._entry(record, stamp, repair)):
            self._close_for(self._readers_of(origin))
            return entry if all(self._unmoved.holds(origin.store, key) for key in origin.keys) else None
        return None

    def _loose_record(self, key: bytes) -> Record | None:
        if self._loose is not None:
            with contextlib.suppress(OSError):
                file = SharedFile(f"{self._loose}/{key[:1].hex()}/{key[1:].hex()}")
                return Record(file, 0, file.seek(0, os.SEEK_END))
        return None

    def _store_media(self, media: Media, origin: Origin, stamp: int) -> bool:
        if self.notice or media.count > MAX_ENTRY_FRAMES:
            return False
        # The damage that a MediaError reports may lie outside the part that is wanted.
        with self._filling(), contextlib.suppress(MediaError):
            if not self._may_store(origin):
                return False
            old = self._packs.get(origin.key)
            room = max(self._budget() - sum(self._packs.sizes().values()), old.size if old else 0)
            with tempfile.SpooledTemporaryFile(_HELD_IN_MEMORY, dir=str(self.folder)) as file:
                if entries.write(file, media, self._codec, stamp, int(min(room, MAX_ENTRY_BYTES))):
                    return origin.is_still(stamp, self._answers) and self._store(origin.key, file)
            if room < MAX_ENTRY_BYTES:
                self.notice = _FULL
        return False

    def _store(self, key: bytes, content: IO[bytes]) -> bool:
        if not (stored := self._packs.put(key, content, self._budget())):
            self.notice = _FULL
        return stored

    def _budget(self) -> float:
        if self._budget_gb is not None:
            return self._budget_gb * 1e9 - self._loose_bytes
        return (shutil.disk_usage(self.folder).free + sum(self._packs.sizes().values()) - self._loose_bytes) // 2

    @contextlib.contextmanager
    def _filling(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, TimeoutError):
            pass  # the folder is being deleted, or another job has stalled: the next entry tries again
        except OSError as error:
            check_machine(error)
            self.notice = f"cannot be written ({error.strerror}); free some space or set `cache_dir`"
