"""A folder on loopback with latency, as a web server or in moto's S3. Each counts its requests and bytes."""

import contextlib
import http.server
import logging
import multiprocessing
import re
import time

CREDENTIALS = {"key": "dummy", "secret": "dummy"}
BUCKET = "bucket"


class Served:
    """In a process of its own, so that it takes no turns with a loader's threads."""

    def __init__(self, kind, folder, latency):
        context = multiprocessing.get_context("fork")
        self._totals, (here, there) = context.Array("q", 2), context.Pipe()
        make = {"http": _web_server, "s3": _s3_server}[kind]

        def serve():
            server = make(folder, latency, self._count)
            there.send(server.server_port)
            server.serve_forever()

        self.process = context.Process(target=serve, daemon=True)
        self.process.start()
        there.close()
        endpoint = f"http://127.0.0.1:{here.recv()}"
        self.url = f"{endpoint}/{BUCKET}"
        self.place = f"s3://{BUCKET}" if kind == "s3" else self.url
        self.options = CREDENTIALS | {"endpoint_url": endpoint} if kind == "s3" else None

    def _count(self, requests, sent):
        with self._totals.get_lock():
            self._totals[0] += requests
            self._totals[1] += sent

    def take_totals(self):
        """The requests and bytes since the last call."""
        totals, self._totals[:] = self._totals[:], [0, 0]
        return totals

    def close(self):
        self.process.kill()
        self.process.join()


def _web_server(folder, latency, count):
    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def log_message(self, *_):
            pass

        def start(self, status, length, headers=()):
            self.send_response(status)
            for header in ("Content-Length", length), *headers:
                self.send_header(*header)
            self.end_headers()
            return self.command == "GET"

        def do_GET(self):
            count(1, 0)
            time.sleep(latency)
            path = folder / self.path.removeprefix(f"/{BUCKET}").lstrip("/")
            if ".." in path.parts or not path.exists():
                self.start(404, 0)
            elif path.is_dir():
                page = "".join(f'<a href="{each.name}{"/" * each.is_dir()}">.</a>' for each in path.iterdir()).encode()
                if self.start(200, len(page), [("Content-Type", "text/html")]):
                    count(0, self.wfile.write(page))
            else:
                self.send_file(path, path.stat())

        def send_file(self, path, status):
            span = [int(end) for end in re.findall(r"\d+", self.headers["Range"] or "")]
            first, last = span[0] if span else 0, min([*span[1:], status.st_size - 1])
            headers = [("ETag", f'"{status.st_mtime_ns}"')]
            headers += [("Content-Range", f"bytes {first}-{last}/{status.st_size}")] if span else []
            if self.start(206 if span else 200, last + 1 - first, headers):
                count(0, last + 1 - first)
                with path.open("rb") as file, contextlib.suppress(ConnectionError):
                    self.connection.sendfile(file, first, last + 1 - first)

        do_HEAD = do_GET

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 128

        def handle_error(self, *_):
            """Clients hang up."""

    return Server(("127.0.0.1", 0), Handler)


def _s3_server(folder, latency, count):
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    logging.disable()
    s3 = create_backend_app("s3")
    # The files are public, so that the peer can read them with curl, which is its quickest way.
    client, headers = s3.test_client(), {"x-amz-acl": "public-read", "Content-Type": "binary/octet-stream"}
    client.put(f"/{BUCKET}", headers=headers)
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        client.put(f"/{BUCKET}/{path.relative_to(folder)}", data=path.read_bytes(), headers=headers)

    def delayed(environ, respond):
        count(1, 0)
        time.sleep(latency)
        for piece in s3(environ, respond):
            count(0, len(piece))
            yield piece

    return make_server("127.0.0.1", 0, delayed, threaded=True)
