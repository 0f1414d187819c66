"""Files on a web server.

Requests go through fsspec's session, but not through its methods: those hide a reply's status and headers, which tell
a busy server from a missing file, a range from a whole file, and a changed file from the one that was indexed.
"""

import functools
import html
import io
import posixpath
import re
import string
import time
import urllib.parse
import urllib.request
from collections.abc import Callable, Collection, Mapping
from typing import Any

import fsspec.asyn

from datamodules.errors import AccessError, MediaError, SettingError, StorageError
from datamodules.storage import index_validity, parallel, stores
from datamodules.storage.addresses import split_query
from datamodules.storage.downloads import Copy, copies, make_copy
from datamodules.storage.names import MEDIA_SUFFIXES, suffix
from datamodules.storage.network import NetworkFiles, receive, stated_version, version_of
from datamodules.storage.stores import ByKey, Extent, Listing, Receiver, check_file_size, is_visible

STALL_SECONDS = 30.0
_DEEPEST = 20
_Sink = Callable[[bytes], Any]


class WebFiles(NetworkFiles):
    """The query of `url` goes with every request. A file in `signed` has its own address instead."""

    lists_all = False

    def __init__(self, url: str, options: Mapping[str, Any], signed: ByKey | None = None) -> None:
        super().__init__(url, options)
        self._signed, self.is_public = signed, self.is_public and signed is None
        self._editions: dict[str, str] = {}
        """The version of each file that was opened for an index, which its copy goes by."""
        self._has_ranges: bool | None = None
        self.asks_since = time.time()

    @property
    def is_anonymous(self) -> bool:
        return self.is_public and not self.options and not _has_proxy()

    def client_options(self) -> dict[str, Any]:
        # To trust the environment costs each request a look at it, and at .netrc.
        session = {"trust_env": _has_proxy()} | self.options.get("client_kwargs", {})
        return {"get_client": _session} | self.options | {"client_kwargs": session}

    def _address(self, key: str) -> str:
        base, query = split_query((self._signed and self._signed.get(key)) or posixpath.join(*self._place(key)))
        origin, path = re.findall(r"(?s)(.*?//[^/]*)(.*)", base)[0]
        path = urllib.parse.quote(
            re.sub("%(?![0-9a-fA-F]{2})", "%25", path), "/%:@!$&'()*+,;=[]", errors="surrogateescape"
        )
        return origin + path + query

    def _place(self, key: str) -> tuple[str, str]:
        base, query = split_query(self.url)
        return base, key.replace("?", "%3F") + query

    def _ask(self, key: str, method: str = "GET", span: str = "", sink: _Sink | None = None) -> dict[str, Any]:
        """One request. Its body goes to `sink`, unless it is a whole file in place of the `span`."""
        system = self.connect("http://")[0]
        return fsspec.asyn.sync(system.loop, _request, system, method, self._address(key), span, sink)

    def send(self, key: str, start: int, stop: int, receiver: Receiver) -> None:
        def begin(facts: Mapping[str, Any]) -> None:
            receiver.begin(facts["start"] or 0, stated_version(facts))

        system, span = self.connect("http://")[0], f"{start}-{stop - 1}" if start else ""
        receive(system, _request(system, "GET", self._address(key), span, receiver.write, begin), receiver)

    def facts(self, key: str) -> Mapping[str, Any]:
        try:
            # A signature is for GET alone.
            facts = self._ask(key, "HEAD") if self.is_public else self._ask(key, span="0-0")
        except Exception as error:
            if not self.is_public or getattr(error, "status", 0) not in (400, 403, 405, 501):
                raise
            facts = self._ask(key, span="0-0")
        if facts["page"] and suffix(key) in MEDIA_SUFFIXES:  # some servers answer every address with their home page
            return facts | {"type": None}
        return facts | {"type": "directory" if facts["folder"] or (facts["page"] and "." not in key) else "file"}

    def offers(self, key: str) -> bool:
        try:
            return super().offers(key) and not self.guarded(key, lambda: self.facts(key))["page"]
        except AccessError:  # a signature is often for one file, and a bucket does not say what it lacks
            self.saw("kind", key, None, sure=False)
            return False

    def _download(self, key: str, sink: _Sink) -> Mapping[str, Any]:
        facts = self._ask(key, sink=sink)
        if facts["open_ended"] and (size := self.facts(key)["size"]) not in (None, facts["received"]):
            raise ConnectionError(f"{facts['received']:,} of {size:,} bytes arrived")
        return facts

    def _whole(self, key: str) -> bytes:
        body = io.BytesIO()

        def keep(piece: bytes) -> None:
            check_file_size(body.tell() + len(piece))  # a reply need not state its length, or ever end
            body.write(piece)

        self.arrived(key, self._download(key, keep))
        return body.getvalue()

    def read(self, key: str) -> bytes:
        self.witness(key)
        return self.guarded(key, lambda: self._whole(key))

    def extent(self, key: str) -> Extent:
        facts = self.guarded(key, lambda: self._ask(key, span="0-0"))
        extent = self.extent_by(key, facts)
        # Without ranges, a part is read from a copy on disk, and those would pile up.
        return extent if facts["start"] == 0 or extent.size > stores.MAX_FILE_BYTES else extent._replace(read=None)

    def version(self, key: str) -> str:
        version = super().version(key)
        if suffix(key) not in MEDIA_SUFFIXES:
            self._editions[key] = version
        return version

    def has_ranges(self, key: str) -> bool:
        if self._has_ranges is None:
            self._has_ranges = self.guarded(key, lambda: self._ask(key, span="0-0"))["start"] == 0
        return self._has_ranges

    def fetch(self, key: str, start: int, stop: int) -> tuple[bytes, Mapping[str, Any]]:
        if (copy := copies.get(self._copy_name(key))) is None:
            parts: list[bytes] = []
            facts = self._ask(key, span=f"{start}-{stop - 1}", sink=parts.append)
            if facts["start"] == start or facts["past_the_end"]:
                return b"".join(parts), facts
            if key not in self._editions:  # a glance at a list
                return self._whole(key)[start:stop], facts
            copy = self._copy(key)
        return copy.read(start, min(stop, copy.stop - copy.start)), copy.facts

    def _copy_name(self, key: str) -> tuple[str, str | None]:
        return self._address(key), self._editions.get(key)

    def _copy(self, key: str) -> Copy:
        return make_copy(self._copy_name(key), lambda sink: self._download(key, sink))

    def read_unchanged(self, key: str, start: int, stop: int, version: str) -> bytes:
        self._editions[key] = version
        return super().read_unchanged(key, start, stop, version)

    def size(self, key: str, facts: Mapping[str, Any]) -> int:
        if facts["size"] is not None:
            return facts["size"]
        self._editions[key] = version_of(facts)
        return self.guarded(key, lambda: self._copy(key)).facts["received"]

    def _links(self, folder: str, listed: bool) -> list[str] | None:
        """The names on a folder's index page, where those of folders end in a slash. None if it has no such page."""
        page = posixpath.join(folder, "")
        try:
            text = self.guarded(page, lambda: self._whole(page)).decode(errors="replace")
        except MediaError:
            if listed and folder:
                raise StorageError(
                    f"Cannot list {self.locate(page)}: its parent's page names it, but it has no page of its own. "
                    "Correct the server, or give a list of the files."
                ) from None
            return None
        base = urllib.parse.urlsplit(self._address(page))
        found = re.findall(r"""(?i)<a\s[^<>]*?href=(?:"([^"]*)"|'([^']*)')""", text)
        links = (urllib.parse.urlsplit(urllib.parse.urljoin(base.path, html.unescape("".join(to)))) for to in found)
        inside = _unquoted(base.path)
        paths = (_unquoted(link.path) for link in links if link.hostname in (None, base.hostname))
        names = {path.removeprefix(inside) for path in paths if path.startswith(inside)}
        return sorted(name for name in names if "/" not in name[:-1] and name != "/" and is_visible(name))

    def entries(self, folder: str) -> list[str]:
        return self._links(folder, listed=folder.endswith("/")) or []

    def folders(self, only: Collection[str] | None = None) -> Listing:
        level, links = [""] if only is None else list(only), functools.partial(self._links, listed=only is None)
        for _ in range(_DEEPEST if only is None else 1):
            below = []
            for folder, names in zip(level, parallel.each(links, level, f"Listing {self.root}")):
                self.saw("names", folder, index_validity.digest(names or ()))
                below += [posixpath.join(folder, name[:-1]) for name in names or () if name[-1] == "/"]
                if names is not None:
                    yield folder, [name for name in names if name[-1] != "/"]
            level = below
        if level and only is None:
            raise SettingError(f"{self.locate(level[0])} is over {_DEEPEST} folders deep. Give a list of the files.")


def _unquoted(path: str) -> str:
    """A percent sign that would pass for an escape stays escaped."""
    return urllib.parse.unquote(re.sub("%25(?=[0-9a-fA-F]{2})", "%2525", path), errors="surrogateescape")


def _has_proxy() -> bool:
    return bool(urllib.request.getproxies_environment().keys() & {"http", "https"})


async def _session(**options: Any) -> Any:
    """A redirect's address is signed byte for byte, so only what cannot be sent is escaped."""
    import aiohttp  # fsspec has found both, or said what to install
    import yarl

    class Request(aiohttp.ClientRequest):
        def __init__(self, method: str, url: Any, **others: Any) -> None:
            sendable = urllib.parse.quote(url.raw_path_qs, string.punctuation, errors="surrogateescape")
            if sendable != url.raw_path_qs:
                url = yarl.URL(f"{url.origin()}{sendable}", encoded=True)
            super().__init__(method, url, **others)

    options = {"requote_redirect_url": False, "request_class": Request, **options}
    return aiohttp.ClientSession(**options)


async def _request(
    system: Any, method: str, url: str, span: str, sink: _Sink | None, begin: Callable[[Any], None] | None = None
) -> dict[str, Any]:
    """`begin` gets the facts before `sink` gets the body, and so can take a whole file in place of the `span`."""
    import aiohttp
    import yarl

    options = dict(system.kwargs)
    options["headers"] = {**options.get("headers", {}), "Accept-Encoding": "identity"}
    options["headers"] |= {"Range": f"bytes={span}"} if span else {}
    if "timeout" not in system.client_kwargs:
        options.setdefault("timeout", aiohttp.ClientTimeout(sock_connect=STALL_SECONDS, sock_read=STALL_SECONDS))
    session = await system.set_session()
    try:
        request = session.request(method, yarl.URL(url, encoded=True), **options)
    except (TypeError, ValueError) as error:
        raise SettingError(f"Cannot ask for {url} ({error}). Correct the URL or `storage_options`.") from None
    async with request as reply:
        if reply.status != 416:
            reply.raise_for_status()
        headers = reply.headers
        start, size = re.findall(r"(?:(\d+)-\d+|\*)/(\d*)|$", headers.get("Content-Range", ""))[0]
        whole = reply.status not in (206, 416)
        plain = headers.get("Content-Encoding", "identity") == "identity"
        facts: dict[str, Any] = {name: headers.get(name) for name in ("ETag", "Last-Modified")} | {
            "size": (reply.content_length if plain else None) if whole else int(size) if size else None,
            "start": int(start) if start and not whole else None,
            "past_the_end": reply.status == 416,
            "received": 0,
            "open_ended": reply.content_length is None and "Transfer-Encoding" not in headers and plain,
            "page": reply.content_type == "text/html",
            "folder": reply.url.path.endswith("/"),
        }
        begin and begin(facts)
        if reply.status == 206 or (sink and whole and (begin or not span)):
            async for piece in reply.content.iter_any():
                facts["received"] += len(piece)
                sink and sink(piece)
        return facts
