"""A read-only S3 server over a local folder, which can cut its replies short.

Unlike moto, it holds no file in memory, so its files may be large.
"""

import contextlib
import socket
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

BUCKET = "models"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        url = urlsplit(self.path)
        if key := unquote(url.path).removeprefix(f"/{BUCKET}").strip("/"):
            self._send_file(key)
        else:
            self._send_listing(parse_qs(url.query).get("prefix", [""])[0])

    def do_HEAD(self):
        path = self.server.folder / unquote(self.path).removeprefix(f"/{BUCKET}/")
        self._begin(200, path.stat().st_size) if path.is_file() else self._begin(404, 0)

    def log_message(self, *_):
        pass

    def _send_listing(self, prefix):
        folder = self.server.folder
        keys = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
        entries = "".join(
            f"<Contents><Key>{key}</Key><Size>{(folder / key).stat().st_size}</Size>"
            "<LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
            for key in sorted(keys)
            if key.startswith(prefix)
        )
        body = f"<ListBucketResult>{entries}</ListBucketResult>".encode()
        self._begin(200, len(body))
        self.wfile.write(body)

    def _send_file(self, key):
        path = self.server.folder / key
        first, _, last = self.headers.get("Range", "0-").removeprefix("bytes=").partition("-")
        start, size = int(first), path.stat().st_size
        count = min(size, int(last or size) + 1) - start
        cut = self.server.cut(key, start)
        self._begin(206 if "Range" in self.headers else 200, count)
        with path.open("rb") as file, contextlib.suppress(ConnectionError):
            self.connection.sendfile(file, start, count // 2 if cut else count)
        self.close_connection = bool(cut)
        if cut == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()

    def _begin(self, status, length):
        self.send_response(status)
        self.send_header("Content-Length", str(length))
        self.end_headers()


@contextlib.contextmanager
def serve_folder(folder, cut):
    """Serve a folder as the bucket BUCKET, and yield the endpoint.

    `cut(key, start)` says how a download ends halfway: "close", "reset", or None if it does not.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.folder, server.cut = folder, cut
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
