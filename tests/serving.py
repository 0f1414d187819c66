"""A folder on loopback, as a web server and as an S3 bucket, with faults on request."""

import collections
import contextlib
import email.utils
import hashlib
import html
import http.server
import re
import threading
import time
import urllib.parse
from pathlib import Path


class Server(http.server.ThreadingHTTPServer):
    """It serves the working directory, in which `bucket/` is the bucket."""

    request_queue_size = 128
    ranges = lists = heads = dates = True
    signature = retry_after = None

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.ended = f"http://127.0.0.1:{self.server_port}", threading.Event()
        self.reset()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def reset(self):
        self.root, self.requests = Path.cwd(), []
        self.redirects, self.markers = {}, ()  # the latter are empty objects that are named as folders
        self.s3 = {"anon": True, "endpoint_url": self.url}
        self.s3["config_kwargs"] = {"retries": {"max_attempts": 0}, "read_timeout": 5}
        self.fail()

    def fail(self, *faults, where=""):
        """Each distinct request that has `where` in it meets these in turn: a status, "cut", "drop" or "stall".

        A function is called when half of the body has been sent.
        """
        self.faults, self.where, self.tries = faults, where, collections.Counter()

    def close(self):
        self.ended.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients hang up."""


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        server, request = self.server, (self.command, self.path, self.headers["Range"])
        server.requests.append(request)
        server.tries[request] += 1
        faults = server.faults[server.tries[request] - 1 :] if server.where in " ".join(request[:2]) else ()
        fault = faults[0] if faults else None
        status, headers, body = self._answer()
        if isinstance(fault, int):
            status, headers, body = fault, {"Retry-After": server.retry_after} if server.retry_after else {}, b""
        self.close_connection = isinstance(fault, str) or callable(fault)
        if fault == "drop":
            return
        if self.command == "GET" or fault != "stall":
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            if fault == "cut":
                self.send_header("Connection", "close")
            self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(b"" if self.command == "HEAD" else body[: len(body) // 2] if fault else body)
            if callable(fault) and self.command == "GET":
                fault()
                self.wfile.write(body[len(body) // 2 :])
        if fault == "stall":
            server.ended.wait(30)

    do_HEAD = do_GET

    def _answer(self):
        server, (name, _, query) = self.server, self.path.partition("?")
        name = name.removeprefix(f"http://{self.headers['Host']}")  # as a proxy is asked
        path = server.root / urllib.parse.unquote(name[1:])
        if name in server.redirects:
            return 302, {"Location": server.redirects[name]}, b""
        if name.removeprefix("/bucket/") in server.markers:
            return 200, {"ETag": '"0"'}, b""
        if server.signature and query != server.signature(name):
            return 403, {}, b""
        if self.command == "HEAD" and (server.signature or not server.heads):
            return 403, {}, b""
        if "list-type" in query:
            return 200, {}, _objects(path, dict(urllib.parse.parse_qsl(query)), server.markers)
        if path.is_dir() and server.lists and "Botocore" not in self.headers["User-Agent"]:
            if not name.endswith("/"):
                return 301, {"Location": f"{name}/{'?' * bool(query)}{query}"}, b""
            links = (urllib.parse.quote(each.name) + "/" * each.is_dir() for each in path.iterdir())
            return 200, {"Content-Type": "text/html"}, "".join(f'<a href="{link}">.</a>' for link in links).encode()
        if not path.is_file():
            return 404, {}, b""
        body = path.read_bytes()
        dates = {"ETag": _tag(path), "Last-Modified": email.utils.formatdate(path.stat().st_mtime, usegmt=True)}
        headers = dates if server.dates else {}
        if not (server.ranges and self.headers["Range"]):
            return 200, headers, body
        start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        if start >= len(body):
            return 416, {"Content-Range": f"bytes */{len(body)}"}, b""
        last = min(last, len(body) - 1)
        return 206, headers | {"Content-Range": f"bytes {start}-{last}/{len(body)}"}, body[start : last + 1]


def _tag(path):
    return f'"{hashlib.md5(path.read_bytes()).hexdigest()}"'


def _objects(bucket, query, markers):
    prefix, parts = query.get("prefix", ""), {}
    for key in markers:
        if key.startswith(prefix) and not (query.get("delimiter") and "/" in key.removeprefix(prefix)):
            parts[key, 0] = f"<Contents><Key>{key}</Key><Size>0</Size></Contents>"
    for path in sorted(bucket.rglob("*")):
        if path.is_file() and (key := path.relative_to(bucket).as_posix()).startswith(prefix):
            top, slash, _ = key.removeprefix(prefix).partition("/")
            date = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(path.stat().st_mtime))
            facts = f"<Size>{path.stat().st_size}</Size><ETag>{_tag(path)}</ETag><LastModified>{date}</LastModified>"
            if slash and query.get("delimiter"):
                parts[top] = f"<CommonPrefixes><Prefix>{prefix}{top}/</Prefix></CommonPrefixes>"
            else:
                parts[key] = f"<Contents><Key>{html.escape(key)}</Key>{facts}</Contents>"
    return f"<ListBucketResult><KeyCount>{len(parts)}</KeyCount>{''.join(parts.values())}</ListBucketResult>".encode()
