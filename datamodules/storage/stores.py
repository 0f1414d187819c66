"""Where bytes live. A store maps keys, which are paths relative to its root, to file contents."""

import errno
import functools
import io
import itertools
import os
import posixpath
import re
import stat
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol, TypeVar

import fsspec.utils
import numpy as np
import pyarrow as pa
import xxhash

from datamodules.errors import ChangedError, MediaError, StorageError, warn
from datamodules.out_of_resources import check_machine
from datamodules.storage import index_validity, parallel
from datamodules.storage.addresses import absolute, has_drives
from datamodules.storage.links import Trail
from datamodules.storage.names import MEDIA_SUFFIXES, suffix

T = TypeVar("T")
Listing = Iterator[tuple[str, list[str]]]
"""Folders relative to the root, each with the names of its files."""
Sleep = Callable[[float], None]

MAX_FILE_BYTES = 2**30
RETRY_WAITS = (0.25, 0.5, 1, 2, 4, 8, 16)
_PIECE_BYTES = 2**24
_NETWORK_ERRNOS = {errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN, errno.EHOSTUNREACH}


class Extent(NamedTuple):
    """A file as it is now. `read` gives the bytes from a start to a stop, or is None if it can only be read whole."""

    size: int
    version: str
    read: Callable[[int, int], bytes] | None
    remote: bool = False

    def open(self, ahead: int) -> IO[bytes]:
        """Each request takes `ahead` bytes or more."""
        assert self.read is not None
        return io.BufferedReader(_Ranges(self.read, self.size), ahead)


class _Ranges(io.RawIOBase):
    """A file for zipfile, tarfile, tifffile and Arrow. Each read is retried by itself, so they see no fault."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read, self._size, self._at = read, size, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (to := offset + (0, self._at, self._size)[whence]) < 0:
            raise OSError("the file is shorter than that")
        self._at = to
        return to

    def readinto(self, buffer: Any) -> int:
        stop = min(self._at + len(buffer), self._size)
        data = self._read(self._at, stop) if self._at < stop else b""
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)


class Receiver(Protocol):
    """Takes a file as it arrives. Each method may raise, to end the transfer."""

    def begin(self, start: int, version: str | None) -> None:
        """What follows is the file from `start` on. It is at `version`, if the reply tells."""

    def write(self, piece: bytes) -> None: ...

    def pulse(self) -> None:
        """Called often while nothing arrives."""


class Store(ABC):
    root: str
    """For messages and cache keys, so it holds no credentials."""
    remote = False
    lists_all = True
    """Whether a file that `folders` does not list is missing."""
    asks_since: float | None = None
    """Where each `version` is a request: the time from which a cache may go by an earlier answer."""

    @abstractmethod
    def read(self, key: str) -> Any:
        """The file's bytes. Raises MediaError if the file is at fault and StorageError if the storage is."""

    @abstractmethod
    def version(self, key: str) -> str:
        """A text that changes whenever the file does."""

    @abstractmethod
    def folders(self, only: Collection[str] | None = None) -> Listing:
        """Every visible folder, or at least those in `only`."""

    def extent(self, key: str) -> Extent:
        """For a file of which only parts may be needed."""
        return Extent(0, self.version(key), None)

    def version_as_read(self, key: str) -> str:
        """`version`, just after a `read`, which may have shown it."""
        return self.version(key)

    def locate(self, key: str) -> str:
        if key[1:3] in (":", ":/") and has_drives():
            return f"{key[:2]}/{key[3:]}"
        if key and key[0] != "/" and self.root[-1:] not in "/":  # the usual case, at a fraction of the cost
            return f"{self.root}/{key}"
        return posixpath.join(self.root, key) if key else self.root

    def local_path(self, key: str) -> str | None:
        """A path that a decoder may open itself."""
        return None

    def holder(self, key: str) -> str | None:
        """The local file that holds the key's bytes: itself, or its archive."""
        return None

    @property
    def is_anonymous(self) -> bool:
        """Whether it is remote, and read without credentials."""
        return False

    def origin(self, folder: str) -> str | None:
        """Where a listed folder really is, if a link leads to it: as a key, or else as an absolute path."""
        return None

    def changed(self, key: str, cause: object = None) -> ChangedError:
        return ChangedError(
            f"{self.locate(key)} has changed since it was indexed{f' ({cause})' if cause else ''}. "
            "Start again with a new DataModule, and leave the data as it is while it is read."
        )

    def check_unchanged(self, key: str, version: str) -> None:
        try:
            same = self.version(key) == version
        except MediaError as error:
            raise self.changed(key, error) from None
        if not same:
            raise self.changed(key) from None

    def for_caching(self, made: dict[object, Any]) -> "Store":
        """This store for one cached pass, in which `version` makes no request. A pass's stores share `made`."""
        return self

    @property
    def edition(self) -> object:
        """Differs between two results of `for_caching` if any `version` does."""
        return None


class FileSystem(Store):
    """A store whose files can be read in parts, as archives and long lists are."""

    replaces_whole = False
    """Whether a reply that states a version is all of that version, even if the file is written meanwhile."""

    def has_ranges(self, key: str) -> bool:
        """Whether a part can be read without downloading the file."""
        return True

    @abstractmethod
    def open(self, key: str, ahead: int = 2**20) -> IO[bytes]:
        """Over a network, each request takes `ahead` bytes or more."""

    @abstractmethod
    def read_range(self, key: str, start: int, stop: int) -> bytes: ...

    @abstractmethod
    def read_unchanged(self, key: str, start: int, stop: int, version: str) -> bytes:
        """A range of the file as it was at `version`, or else ChangedError."""

    def send(self, key: str, start: int, stop: int, receiver: Receiver) -> None:
        """One try at a sequential read to the file's end, `stop`. Without ranges, it starts at 0 instead."""
        receiver.begin(start, None)
        for at in range(start, stop, _PIECE_BYTES):
            receiver.write(piece := self.read_range(key, at, min(at + _PIECE_BYTES, stop)))
            if len(piece) < _PIECE_BYTES:
                return

    def states(self, keys: list[str]) -> Iterator[tuple[int, str] | None]:
        """Each file's size and version, or None for one that is missing."""

        def state(key: str) -> tuple[int, str] | None:
            try:
                return self.state(key)
            except MediaError:
                return None

        return parallel.each(state, keys, f"Looking at the files in {self.root}", waits=self.remote)

    def state(self, key: str) -> tuple[int, str]:
        return self.extent(key)[:2]

    @abstractmethod
    def kind(self, key: str) -> str | None:
        """ "file", "directory", or None if there is nothing."""

    def offers(self, key: str) -> bool:
        """Whether there is a file that the user did not name."""
        return self.kind(key) == "file"

    @abstractmethod
    def entries(self, folder: str) -> list[str]:
        """The names in one folder, where those of folders end in a slash. One that is named so must be there."""

    def glob(self, pattern: str) -> list[str]:
        """Not fsspec's, which takes a folder that it fails to list for an empty one."""
        if "**" in pattern:  # as in a shell, it follows no links
            folders = [(folder, names) for folder, names in self.folders() if self.origin(folder) is None]
            keys = _fitting(pattern, (posixpath.join(folder, name) for folder, names in folders for name in names))
        else:
            keys, (*above, last) = [""], pattern.split("/")
            for part in [*(f"{name}/" for name in above), last]:
                found = zip(keys, parallel.each(self.entries, keys, f"Listing {self.root}"))
                keys = [folder + name for folder, names in found for name in _fitting(part, names)]
        self.saw("glob", pattern, keys := sorted(keys))
        return keys

    def saw(self, method: str, key: str, answer: Any, *, sure: bool = True) -> None:
        index_validity.saw((self.root, method, key), answer, sure=sure)

    @abstractmethod
    def guarded(self, key: str, action: Callable[[], T], sleep: Sleep = time.sleep) -> T:
        """Run a read, retrying network faults."""


class LocalFiles(FileSystem):
    def __init__(self, root: str) -> None:
        self.root = absolute(root)
        self._origins: dict[str, str] = {}

    def guarded(self, key: str, action: Callable[[], T], sleep: Sleep = time.sleep) -> T:
        for wait in (*RETRY_WAITS, None):
            try:
                return action()
            except OSError as error:
                check_machine(error)
                if error.errno not in _NETWORK_ERRNOS:
                    raise MediaError(error.strerror or str(error)) from None
                back_off(wait, self.locate(key), str(error), sleep)
        raise AssertionError

    def _stat(self, key: str) -> os.stat_result:
        status = self.guarded(key, lambda: os.stat(self.locate(key)))
        if index_validity.is_watched():
            index_validity.saw(
                (self.root, "stamp", key), index_validity.stamp(status), sure=index_validity.has_settled(status)
            )
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would block for ever
            raise MediaError("it is not a regular file")
        return status

    def read(self, key: str) -> bytes:
        size = self._stat(key).st_size
        check_file_size(size)
        return self.read_range(key, 0, size)

    def read_range(self, key: str, start: int, stop: int) -> bytes:
        return self.guarded(key, lambda: _read(self.locate(key), start, stop))

    def read_unchanged(self, key: str, start: int, stop: int, version: str) -> bytes:
        path = self.locate(key)
        try:  # a write changes the times before the bytes, so the look comes after the read
            data, status = self.guarded(key, lambda: (_read(path, start, stop), os.stat(path)))
        except MediaError as error:
            raise self.changed(key, error) from None
        if index_validity.stamp(status) != version or len(data) != stop - start:
            raise self.changed(key)
        return data

    def open(self, key: str, ahead: int = 0) -> IO[bytes]:
        if index_validity.is_watched():
            self._stat(key)
        return open(self.locate(key), "rb")

    def stamp(self, key: str) -> str:
        return index_validity.stamp(os.stat(self.locate(key)))

    def version(self, key: str) -> str:
        return index_validity.stamp(self._stat(key))

    def extent(self, key: str) -> Extent:
        version = index_validity.stamp(status := self._stat(key))
        self.read_range(key, 0, 0)  # a file that cannot be opened is bad, and has not changed
        return Extent(status.st_size, version, functools.partial(self.read_unchanged, key, version=version))

    def local_path(self, key: str) -> str:
        self._stat(key)
        return self.locate(key)

    def holder(self, key: str) -> str:
        return self.locate(key)

    def kind(self, key: str) -> str | None:
        try:
            is_folder = stat.S_ISDIR(self.guarded(key, lambda: os.stat(self.locate(key))).st_mode)
            kind = "directory" if is_folder else "file"
        except (MediaError, ValueError):
            kind = None
        index_validity.saw((self.root, "kind", key), kind)
        return kind

    def glob(self, pattern: str) -> list[str]:
        return super().glob(pattern) if self.kind("") == "directory" else []

    def entries(self, folder: str) -> list[str]:
        folders, files = self._entries(folder.rstrip("/"))
        return [f"{name}/" for name in folders] + files

    def folders(self, only: Collection[str] | None = None) -> Listing:
        if only is None:
            return self._walk()
        found = parallel.each(self._files_if_there, names := list(only), "Listing folders")
        return ((name, files) for name, files in zip(names, found) if files is not None)

    def _files_if_there(self, folder: str) -> list[str] | None:
        return self._entries(folder)[1] if self.kind(folder) == "directory" else None

    def _entries(self, folder: str) -> tuple[list[str], list[str]]:
        path = self.locate(folder)
        try:
            status, entries = self.guarded(folder, lambda: (os.stat(path), list(os.scandir(path))))
        except MediaError as error:
            raise StorageError(f"Cannot list {path}: {error}. Check its permissions.") from None
        try:
            folders = [entry.name for entry in filter(os.DirEntry.is_dir, entries)]
        except OSError:
            folders = [entry.name for entry in entries if _is_folder(entry)]
        known = set(folders)
        for name in [entry.name for entry in filter(os.DirEntry.is_symlink, entries)]:
            # An image or video that cannot be reached is reported when it is read.
            may_be_folder = is_visible(name) and (suffix(name) not in MEDIA_SUFFIXES or name in known)
            if may_be_folder and self.link(posixpath.join(folder, name)) == "directory" and name not in known:
                folders.append(name)  # its storage has come back
        files = [entry.name for entry in entries]
        files = list(itertools.filterfalse(set(folders).__contains__, files)) if folders else files
        if index_validity.is_watched():
            if index_validity.dates_its_folders(status.st_dev) and index_validity.has_settled(status):
                index_validity.saw((self.root, "stamp", folder), index_validity.stamp(status))
            else:
                index_validity.saw((self.root, "names", folder), index_validity.digest(entry.name for entry in entries))
        return folders, files

    def link(self, key: str) -> str | None:
        """The `kind` of a link's target. A stored index asks again, so a folder is never lost in silence."""
        if (kind := self.kind(key)) is None and not re.search(r"\.[a-zA-Z]\w{1,3}$", key):  # else it is named as a file
            _report_lost(self.locate(key))
        index_validity.saw((self.root, "link", key), kind)
        return kind

    def names(self, folder: str) -> str:
        return index_validity.digest(os.listdir(self.locate(folder)))

    def origin(self, folder: str) -> str | None:
        return self._origins.get(folder)

    def _walk(self) -> Listing:
        """Each level's folders are listed together, and given with each parent before its children."""
        found: dict[str, tuple[list[str], list[str]]] = {}
        level, seen = {"": Trail()}, dict[str, list[str]]()

        def enter(folder: str) -> tuple[Trail, tuple[list[str], list[str]]] | None:
            trail = level[folder].into(self.locate(folder), seen)
            return trail and (trail, self._entries(folder))

        while level:
            below: dict[str, Trail] = {}
            for folder, entered in zip(level, list(parallel.each(enter, list(level), "Listing folders"))):
                if entered is not None:
                    trail, (folders, files) = entered
                    inner = [posixpath.join(folder, name) for name in filter(is_visible, folders)]
                    found[folder], seen[trail.folders[-1]] = (inner, list(filter(is_visible, files))), folders
                    below |= dict.fromkeys(inner, trail)
                    if trail.origin != folder:
                        self._origins[folder] = trail.origin
            level = below
        waiting_folders = [""]
        while waiting_folders:
            if (folder := waiting_folders.pop()) in found:
                yield folder, found[folder][1]
                waiting_folders += reversed(found.pop(folder)[0])


def _fitting(pattern: str, names: Iterable[str]) -> list[str]:
    """A pattern that ends in a slash fits only folders, and any other fits folders too."""
    names = names if pattern.endswith("/") else (name.rstrip("/") for name in names)
    return list(filter(re.compile(fsspec.utils.glob_translate(pattern)).match, names))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:
        return False


def _report_lost(link: str) -> None:
    """An error if there may be data behind the link. Only a warning if there is plainly none."""
    target = os.path.realpath(link)
    try:
        os.stat(link)
    except OSError as error:
        # A volume that is not mounted leaves an empty folder, or none.
        deleted = error.errno == errno.ENOENT and any(Path(target).parent.glob("*"))
        if not deleted and error.errno != errno.ELOOP:
            raise StorageError(
                f"Cannot follow the link {link} to {target}: {error.strerror}. "
                "Mount its storage, check its permissions, or remove the link."
            ) from None
        warn(f"Not following the link {link}: {error.strerror}. Correct or remove it.")


def _read(path: str, start: int, stop: int) -> bytes:
    with open(path, "rb", buffering=0) as file:
        file.seek(start)
        data = file.read(stop - start)
        while len(data) < stop - start and (more := file.read(stop - start - len(data))):
            data += more
        return data


def by_folder(keys: Iterable[str]) -> Listing:
    folders = defaultdict(list)
    for key in keys:
        if all(map(is_visible, key.split("/"))):
            folder, name = posixpath.split(key)
            folders[folder].append(name)
    return iter(folders.items())


def is_visible(name: str) -> bool:
    return bool(name) and not name.startswith(".") and name not in ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


def hash_keys(keys: Iterable[bytes]) -> np.ndarray:
    """Eight bytes a key: enough to look keys up without holding them as Python objects."""
    return np.fromiter(map(xxhash.xxh3_64_intdigest, keys), np.uint64)


class ByKey:
    """A text for each key, in arrays that forked workers share."""

    def __init__(self, hashes: np.ndarray, texts: Any) -> None:
        order = np.argsort(hashes)
        self._hashes, self._texts = hashes[order], pa.array(texts, pa.large_string()).take(order)

    def get(self, key: str) -> str | None:
        at = self._hashes.searchsorted(wanted := hash_keys([os.fsencode(key)])[0])
        return self._texts[at].as_py() if at < len(self._hashes) and self._hashes[at] == wanted else None


def check_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise MediaError(
            f"it holds at least {size:,} bytes, past the limit of {MAX_FILE_BYTES:,} for a file read whole"
        )


def back_off(wait: float | None, location: str, cause: str, sleep: Sleep) -> None:
    if wait is None:
        raise StorageError(
            f"Could not read {location} in {len(RETRY_WAITS) + 1} tries over at least {sum(RETRY_WAITS):.0f} s "
            f"({cause}). Check the storage, then resume from the last checkpoint."
        ) from None
    sleep(wait)


class Inside(Store):
    """A store inside one file, such as an archive. Its offsets hold for the file as it was indexed."""

    def __init__(self, files: Store, name: str, indexed: str) -> None:
        self.root, self.remote = files.locate(name), files.remote
        self.files, self.name, self.indexed = files, name, indexed

    def version(self, key: str) -> str:
        return self.indexed

    def holder(self, key: str) -> str | None:
        return self.files.holder(self.name)

    @property
    def is_anonymous(self) -> bool:
        return self.files.is_anonymous

    def for_caching(self, made: dict[object, Any]) -> "Store":
        self.files.check_unchanged(self.name, self.indexed)
        return self
