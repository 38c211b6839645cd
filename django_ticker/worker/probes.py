"""`--health-port`: `/live` and `/ready`, for a process manager or Kubernetes."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from django_ticker.worker.coordinator import Coordinator


@contextmanager
def serve_probes(coordinator: Coordinator, host: str, port: int) -> Iterator[None]:
    """An empty `host` means every IPv4 and IPv6 address."""
    host = host.strip("[]")
    is_dual_stack = not host and socket.has_dualstack_ipv6()

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if is_dual_stack or ":" in host else socket.AF_INET

        def server_bind(self) -> None:
            if is_dual_stack:
                self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            super().server_bind()

    class Handler(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            results = {"/live": coordinator.is_live, "/ready": coordinator.is_ready}
            status = HTTPStatus.NOT_FOUND
            if (path := self.path.partition("?")[0].rstrip("/")) in results:
                status = HTTPStatus.OK if results[path] else HTTPStatus.SERVICE_UNAVAILABLE
            self.send_response(status)
            self.send_header("Content-Type", "text/plain")
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(f"{status.phrase}\n".encode())

        do_HEAD = do_GET

        def log_message(self, *args: Any) -> None:
            """Probes come every few seconds, so none is logged."""

    with Server((host, port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.2], daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
