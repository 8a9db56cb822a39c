"""A web server on the loopback interface that holds one image, and misbehaves on request."""

import contextlib
import http.server
import threading
from collections.abc import Iterator
from urllib.parse import unquote


class ImageHost(http.server.ThreadingHTTPServer):
    def __init__(self, image: bytes) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.image = image
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.url = f"http://{self.address}"
        self.paths: list[str] = []
        self.closing = threading.Event()


class Handler(http.server.BaseHTTPRequestHandler):
    server: ImageHost

    def do_GET(self) -> None:
        self.server.paths.append(self.path)
        path, _, target = self.path.partition("?")
        self.send_response({"/to": 302, "/loop": 307, "/missing": 404}.get(path, 200))
        if path in ("/to", "/loop"):
            self.send_header("Location", unquote(target) or "/loop")
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            if path == "/image":
                self.wfile.write(self.server.image)
            while path == "/endless":
                self.wfile.write(bytes(1 << 20))
            while path == "/slow" and not self.server.closing.wait(0.5):
                self.wfile.write(b".")

    def log_message(self, *_: object) -> None:
        pass


@contextlib.contextmanager
def host_image(image: bytes) -> Iterator[ImageHost]:
    with ImageHost(image) as host:
        threading.Thread(target=host.serve_forever, daemon=True).start()
        try:
            yield host
        finally:
            host.closing.set()
            host.shutdown()
