"""A mock Sentry server on loopback, which discards what it receives."""

import threading
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class DiscardingHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response_only(HTTPStatus.OK)
        self.end_headers()


@contextmanager
def serve_sentry_mock():
    """Yield the DSN of the running server."""
    with ThreadingHTTPServer(("127.0.0.1", 0), DiscardingHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://benchmarks@127.0.0.1:{server.server_port}/1"
        finally:
            server.shutdown()
