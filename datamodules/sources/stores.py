"""Where bytes live. A store maps keys, which are paths relative to its root, to file contents."""

import errno
import os
import posixpath
import re
import stat
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import IO, Any, TypeVar

import fsspec
import numpy as np
import xxhash

from datamodules.errors import DataModulesError, MediaError, SettingError, StorageError

T = TypeVar("T")
Listing = Iterator[tuple[str, list[str]]]
"""Folders relative to the root, each with the names of its files."""

MAX_FILE_BYTES = 2**30
RETRY_WAITS = (0.25, 0.5, 1, 2, 4, 8, 16)
SECRET_NAMES = re.compile("key|secret|token|pass|auth|connection", re.I)
_NETWORK_ERRNOS = {errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN, errno.EHOSTUNREACH}


class Store(ABC):
    root: str
    """For messages and cache keys, so it holds no credentials."""
    remote = False

    @abstractmethod
    def read(self, key: str) -> Any:
        """The file's bytes. Raises MediaError if the file is at fault and StorageError if the storage is."""

    @abstractmethod
    def version(self, key: str) -> str:
        """A text that changes whenever the file does."""

    @abstractmethod
    def folders(self, only: Collection[str] | None = None) -> Listing:
        """Every visible folder, or at least those in `only`."""

    def locate(self, key: str) -> str:
        return posixpath.join(self.root, key) if key else self.root

    def local_path(self, key: str) -> str | None:
        """A path that a decoder may open itself."""
        return None


class FileSystem(Store):
    """A store whose files can be read in parts, as archives and long lists are."""

    @abstractmethod
    def open(self, key: str) -> IO[bytes]: ...

    @abstractmethod
    def read_range(self, key: str, start: int, stop: int) -> bytes: ...

    @abstractmethod
    def kind(self, key: str) -> str | None:
        """ "file", "directory", or None if there is nothing."""

    @abstractmethod
    def glob(self, pattern: str) -> list[str]: ...

    @abstractmethod
    def guarded(self, key: str, action: Callable[[], T]) -> T:
        """Run a read, retrying network faults."""


class LocalFiles(FileSystem):
    def __init__(self, root: str) -> None:
        self.root = os.path.abspath(os.path.expanduser(root)).replace(os.sep, "/")

    def guarded(self, key: str, action: Callable[[], T]) -> T:
        for wait in (*RETRY_WAITS, None):
            try:
                return action()
            except OSError as error:
                if error.errno not in _NETWORK_ERRNOS:
                    raise MediaError(error.strerror or str(error)) from None
                _back_off(wait, self.locate(key), str(error))
        raise AssertionError

    def _stat(self, key: str) -> os.stat_result:
        status = self.guarded(key, lambda: os.stat(self.locate(key)))
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would block for ever
            raise MediaError("it is not a regular file")
        return status

    def read(self, key: str) -> bytes:
        size = self._stat(key).st_size
        check_file_size(size)
        return self.read_range(key, 0, size)

    def read_range(self, key: str, start: int, stop: int) -> bytes:
        def action() -> bytes:
            with self.open(key) as file:
                file.seek(start)
                return file.read(stop - start)

        return self.guarded(key, action)

    def open(self, key: str) -> IO[bytes]:
        return open(self.locate(key), "rb")

    def version(self, key: str) -> str:
        # The change time catches copies that keep the size and the modification time.
        status = self._stat(key)
        return f"{status.st_size}/{status.st_mtime_ns}/{status.st_ctime_ns}"

    def local_path(self, key: str) -> str:
        self._stat(key)
        return self.locate(key)

    def kind(self, key: str) -> str | None:
        path = self.locate(key)
        return "directory" if os.path.isdir(path) else "file" if os.path.exists(path) else None

    def glob(self, pattern: str) -> list[str]:
        return sorted(
            posixpath.relpath(path, self.root) for path in fsspec.filesystem("file").glob(self.locate(pattern))
        )

    def folders(self, only: Collection[str] | None = None) -> Listing:
        if only is None:
            return self._walk("", ())
        return ((name, self._entries(name)[1]) for name in only if self.kind(name) == "directory")

    def _entries(self, folder: str) -> tuple[list[str], list[str]]:
        folders: list[str] = []
        files: list[str] = []
        try:
            with os.scandir(self.locate(folder)) as entries:
                for entry in entries:
                    (folders if entry.is_dir() else files).append(entry.name)
        except OSError as error:
            raise StorageError(f"Cannot list {self.locate(folder)}: {error.strerror}. Check its permissions.") from None
        return folders, files

    def _walk(self, folder: str, above: tuple[str, ...]) -> Listing:
        real = os.path.realpath(self.locate(folder))
        if real in above:  # a link back to a parent
            return
        folders, files = self._entries(folder)
        yield folder, [name for name in files if is_visible(name)]
        for name in filter(is_visible, folders):
            yield from self._walk(posixpath.join(folder, name), (*above, real))


class RemoteFiles(FileSystem):
    remote = True

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.root = redact(url).rstrip("/")
        self._url, self._options = url, dict(options)
        self._connection: tuple[int, Any, str] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_connection": None}

    def _connect(self, key: str) -> tuple[Any, str]:
        if self._connection is None or self._connection[0] != os.getpid():  # clients do not survive a fork
            try:
                system, path = fsspec.url_to_fs(self._url, **self._options)
            except (ImportError, ValueError, TypeError) as error:
                fix = " Run: pip install s3fs" if isinstance(error, ImportError) and "s3" in self._url[:3] else ""
                raise SettingError(f"Cannot open {self.root}: {self._scrub(error)}.{fix}") from None
            self._connection = os.getpid(), system, path.rstrip("/")
        _, system, path = self._connection
        return system, posixpath.join(path, key) if key else path

    def _scrub(self, error: BaseException) -> str:
        text = redact(f"{type(error).__name__}: {error}")
        for secret in _secrets(self._options):
            text = text.replace(secret, "***")
        return text

    def guarded(self, key: str, action: Callable[[], T]) -> T:
        for wait in (*RETRY_WAITS, None):
            began = time.monotonic()
            try:
                return action()
            except DataModulesError:
                raise
            except FileNotFoundError:
                raise MediaError("it does not exist") from None
            except Exception as error:  # every backend has its own kinds of network error
                cause = self._scrub(error)
                if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
                    raise StorageError(f"No access to {self.locate(key)} ({cause}). Check the credentials.") from None
            _back_off(wait and max(wait - (time.monotonic() - began), 0.01), self.locate(key), cause)
        raise AssertionError

    def _call(self, key: str, method: str, *args: Any, **kwargs: Any) -> Any:
        system, path = self._connect(key)
        return self.guarded(key, lambda: getattr(system, method)(path, *args, **kwargs))

    def read(self, key: str) -> bytes:
        return self._call(key, "cat_file")

    def read_range(self, key: str, start: int, stop: int) -> bytes:
        return self._call(key, "cat_file", start=start, end=stop)

    def open(self, key: str) -> IO[bytes]:
        system, path = self._connect(key)
        return system.open(path, "rb")

    def version(self, key: str) -> str:
        system, path = self._connect(key)
        system.invalidate_cache(posixpath.dirname(path))
        info = {name.lower(): value for name, value in self._call(key, "info").items()}
        return str([info.get(name) for name in ("size", "etag", "lastmodified", "mtime", "updated", "created")])

    def kind(self, key: str) -> str | None:
        try:
            return self._call(key, "info")["type"]
        except MediaError:
            return None

    def _relative(self, paths: Iterable[str]) -> list[str]:
        base = self._connect("")[1]
        return sorted(path.removeprefix(base).lstrip("/") for path in paths)

    def glob(self, pattern: str) -> list[str]:
        return self._relative(self._call(pattern, "glob"))

    def folders(self, only: Collection[str] | None = None) -> Listing:
        self._connect("")[0].invalidate_cache()
        folder, depth = (next(iter(only)), 1) if only is not None and len(only) == 1 else ("", None)
        return by_folder(self._relative(self._call(folder, "find", maxdepth=depth)))


def open_files(location: str, options: Mapping[str, Any] | None = None) -> FileSystem:
    """The folder or URL prefix at `location`."""
    if "://" in location and not location.startswith("file://"):
        return RemoteFiles(location, options or {})
    return LocalFiles(location.removeprefix("file://"))


def by_folder(keys: Iterable[str]) -> Listing:
    folders = defaultdict(list)
    for key in keys:
        if all(is_visible(part) for part in key.split("/")):
            folder, name = posixpath.split(key)
            folders[folder].append(name)
    return iter(folders.items())


def is_visible(name: str) -> bool:
    return bool(name) and not name.startswith(".") and name not in ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


def hash_keys(keys: Iterable[bytes]) -> np.ndarray:
    """Eight bytes a key: enough to look keys up without holding them as Python objects."""
    return np.fromiter(map(xxhash.xxh3_64_intdigest, keys), np.uint64)


def check_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise MediaError(f"it holds {size:,} bytes, past the limit of {MAX_FILE_BYTES:,} for a file read whole")


def redact(text: str) -> str:
    """Remove passwords and signed queries from the URLs in `text`."""
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*", r"\1", re.sub(r"(?<=://)[^/\s]*@", "", text))


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and value and SECRET_NAMES.search(name):
            yield value


def _back_off(wait: float | None, location: str, cause: str) -> None:
    if wait is None:
        raise StorageError(
            f"Could not read {location} in {len(RETRY_WAITS) + 1} tries over at least {sum(RETRY_WAITS):.0f} s "
            f"({cause}). Check the storage, then resume from the last checkpoint."
        ) from None
    time.sleep(wait)
