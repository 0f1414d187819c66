"""What all stores behind a URL share: the connection, the retries, and whose fault an error is."""

import asyncio
import contextlib
import datetime
import functools
import os
import re
import time
from abc import abstractmethod
from collections.abc import Callable, Coroutine, Iterator, Mapping
from typing import IO, Any

import fsspec
import fsspec.asyn

from datamodules.errors import AccessError, DataModulesError, MediaError, SettingError, StorageError, redact
from datamodules.out_of_resources import check_machine
from datamodules.storage import index_validity, stores
from datamodules.storage.addresses import split_query
from datamodules.storage.faults import asked_wait, status_of
from datamodules.storage.stores import Extent, FileSystem, Receiver, Sleep, T, back_off

SECRET_NAMES = re.compile("key|secret|token|pass|auth|connection", re.I)
_FACTS = ("size", "etag", "lastmodified", "mtime", "updated", "created")
_PULSE_SECONDS = 0.05
_MOST_IN_FLIGHT = 1024
_INSTALLS = {"s3": "s3fs", "http": "aiohttp"}
# A forked worker that let go of its parent's clients would close connections that the parent still uses.
_clients: dict[int, Any] = {}

if hasattr(os, "register_at_fork"):  # older fsspec would wait in a forked worker for its parent's thread
    os.register_at_fork(after_in_child=fsspec.asyn.reset_lock)


def version_of(info: Mapping[str, Any]) -> str:
    facts = {name.lower(): value for name, value in info.items()}
    if facts.get("etag") and isinstance(facts.get("lastmodified"), datetime.datetime):
        # A listing's date is spelt as S3 gives it for one object, which is what version 1 caches were stamped with.
        facts["lastmodified"] = facts["lastmodified"].astimezone(datetime.UTC).replace(microsecond=0)
        return str([facts.get(name) for name in _FACTS]).replace("datetime.timezone.utc", "tzutc()")
    if not facts.get("etag") and facts.get("last-modified"):
        facts["lastmodified"] = facts["last-modified"]
    return str([facts.get(name) for name in _FACTS])


def is_dated(version: str) -> bool:
    """A size alone does not show every change."""
    return not version.endswith(", None" * (len(_FACTS) - 1) + "]")


def stated_version(facts: Mapping[str, Any]) -> str | None:
    """That of a reply, if it says enough to be compared with another."""
    return version if is_dated(version := version_of(facts)) and facts.get("size") is not None else None


def receive(system: Any, transfer: Coroutine[Any, Any, Any], receiver: Receiver) -> None:
    """Run a transfer on fsspec's loop, so that the receiver can end it even while the server is silent."""

    async def pulsed() -> None:
        task = asyncio.ensure_future(transfer)
        try:
            while not (await asyncio.wait([task], timeout=_PULSE_SECONDS))[0]:
                receiver.pulse()
        except BaseException:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
            raise
        task.result()

    fsspec.asyn.sync(system.loop, pulsed)


class NetworkFiles(FileSystem):
    """`url` may hold credentials, so only `root` is ever shown or stored."""

    remote = True

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.root = redact(split_query(url)[0]).rstrip("/")
        self.url, self.options, self.is_public = url, dict(options), url.rstrip("/") == self.root
        self._connection: tuple[int, Any, str] | None = None
        self._arrived: dict[str, str] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_connection": None}

    @abstractmethod
    def facts(self, key: str) -> Mapping[str, Any]:
        """The file's size and whatever dates it, as they are now. One try."""

    @abstractmethod
    def fetch(self, key: str, start: int, stop: int) -> tuple[bytes, Mapping[str, Any]]:
        """A range, and those of the file's `facts` that came with it. One try."""

    @abstractmethod
    def client_options(self) -> dict[str, Any]:
        """The user's options over our own."""

    def connect(self, url: str) -> tuple[Any, str]:
        if self._connection is None or self._connection[0] != os.getpid():  # clients do not survive a fork
            try:
                system, path = fsspec.url_to_fs(url, **self.client_options())
            except (ImportError, ValueError, TypeError) as error:
                check_machine(error)
                needs = [name for start, name in _INSTALLS.items() if url.startswith(start)]
                fix = f" Run: pip install {needs[0]}" if isinstance(error, ImportError) and needs else ""
                raise SettingError(f"Cannot open {self.root}: {self._scrub(error)}.{fix}") from None
            self._connection = os.getpid(), _clients.setdefault(id(system), system), path.rstrip("/")
        return self._connection[1:]

    def _scrub(self, error: BaseException) -> str:
        text = redact(f"{type(error).__name__}: {error}".removesuffix(": "))
        for secret in _secrets(self.options):
            text = text.replace(secret, "***")
        return text

    def guarded(self, key: str, action: Callable[[], T], sleep: Sleep = time.sleep) -> T:
        for wait in (*stores.RETRY_WAITS, None):
            began = time.monotonic()
            try:
                return action()
            except DataModulesError:
                raise
            except Exception as error:  # every backend has its own kinds of network error
                cause, asked = self._judge(key, error)
            back_off(wait and max(wait - (time.monotonic() - began), asked, 0.01), self.locate(key), cause, sleep)
        raise AssertionError

    def _judge(self, key: str, error: BaseException) -> tuple[str, float]:
        """Raises unless another try could help. Gives the cause, and the seconds that the server asks to wait."""
        check_machine(error)
        status = status_of(error)
        # A web server's error would repeat the address.
        cause = f"HTTP {status}" if status and hasattr(error, "request_info") else self._scrub(error)
        if status in (404, 410):
            raise MediaError("it does not exist") from None
        expired = status == 400 and not self.is_public  # as Google's storage says it
        if status in (401, 403) or expired:
            raise AccessError(
                f"No access to {self.locate(key)} ({cause}). Check the credentials"
                + (" in `storage_options`." if self.is_public else " in its URL, which may have expired.")
            ) from None
        if 400 <= status < 500 and status not in (408, 425, 429):
            raise StorageError(f"The server refused {self.locate(key)} ({cause}). Check the URL.") from None
        return cause, asked_wait(error)

    def saw(self, method: str, key: str, answer: Any, *, sure: bool = True) -> None:
        # A stored index cannot check again behind a URL whose credentials it must not keep.
        super().saw(method, key, answer, sure=sure and self.is_public)

    def witness(self, key: str) -> None:
        """Before a file is read for an index."""
        if not index_validity.has_seen((self.root, "version", key)) and not self.is_vouched_for():
            self.version(key)

    def is_vouched_for(self) -> bool:
        return index_validity.has_seen((self.root, "dated_listing", ""))

    def version(self, key: str) -> str:
        return self._seen(key, self.guarded(key, lambda: self.facts(key)))

    def arrived(self, key: str, facts: Mapping[str, Any]) -> None:
        """A whole file has come with these facts, which saves `version_as_read` a request."""
        if len(self._arrived) > _MOST_IN_FLIGHT:
            self._arrived.clear()
        self._arrived[key] = version_of(facts)

    def version_as_read(self, key: str) -> str:
        return self._arrived.pop(key, None) or self.version(key)

    def _seen(self, key: str, facts: Mapping[str, Any]) -> str:
        version = version_of(facts)
        if not self.is_vouched_for():
            self.saw("version", key, version, sure=is_dated(version))
        return version

    def state(self, key: str) -> tuple[int, str]:
        facts = self.guarded(key, lambda: self.facts(key))
        if facts["size"] is None:
            raise StorageError(
                f"The server does not say how large {self.locate(key)} is. Let it send Content-Length, without "
                "compressing the file, or download the data."
            )
        return facts["size"], self._seen(key, facts)

    def kind(self, key: str) -> str | None:
        kind = None
        with contextlib.suppress(MediaError):
            kind = self.guarded(key, lambda: self.facts(key))["type"]
        if not self.is_vouched_for():
            self.saw("kind", key, kind)
        return kind

    def names(self, folder: str) -> str:
        return index_validity.digest(self.entries(folder))

    def read_range(self, key: str, start: int, stop: int) -> bytes:
        return self.guarded(key, lambda: self.fetch(key, start, stop))[0] if start < stop else b""

    def read_unchanged(self, key: str, start: int, stop: int, version: str) -> bytes:
        def attempt() -> tuple[bytes, str]:
            data, facts = self.fetch(key, start, stop)
            seen = version_of(facts)
            seen = seen if seen == version or is_dated(seen) else version_of(self.facts(key))
            if seen == version and len(data) != stop - start:
                raise ConnectionError(f"{len(data):,} of {stop - start:,} bytes arrived")
            return data, seen

        try:
            data, seen = self.guarded(key, attempt)
        except MediaError as error:
            raise self.changed(key, error) from None
        if seen != version:
            raise self.changed(key)
        return data

    def open(self, key: str, ahead: int = 2**20) -> IO[bytes]:
        self.witness(key)
        facts = self.guarded(key, lambda: self.facts(key))
        return self.extent_by(key, facts)._replace(size=self.size(key, facts)).open(ahead)

    def extent(self, key: str) -> Extent:
        return self.extent_by(key, self.guarded(key, lambda: self.facts(key)))

    def extent_by(self, key: str, facts: Mapping[str, Any]) -> Extent:
        size, version = facts.get("size") or 0, version_of(facts)
        return Extent(size, version, functools.partial(self.read_unchanged, key, version=version), remote=True)

    def size(self, key: str, facts: Mapping[str, Any]) -> int:
        return facts["size"]


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and value and SECRET_NAMES.search(name):
            yield value
