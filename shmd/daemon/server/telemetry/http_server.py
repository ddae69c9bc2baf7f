"""The HTTP server for metrics. Anyone may connect, so what callers can tie up is bounded."""

import contextlib
import logging
import socket
import socketserver
import threading
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

import prometheus_client

log = logging.getLogger(__name__)

# Each costs a thread and a descriptor, which the server needs for its clients.
_MAX_CONNECTIONS = 32


def listen(host: str, port: int, registry: prometheus_client.CollectorRegistry) -> int:
    """Returns the port, which the kernel chooses if 0 is given."""
    family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    server = _Server(family, address)
    server.set_app(prometheus_client.make_wsgi_app(registry))
    threading.Thread(target=server.serve_forever, args=(3600,), daemon=True).start()
    return server.server_port


class _Handler(WSGIRequestHandler):
    def log_message(self, format: str, *args: Any) -> None:
        pass


class _Server(socketserver.ThreadingMixIn, WSGIServer):
    """One connection too many ends the oldest, so that idle ones cannot keep a scraper out."""

    daemon_threads = True
    request_queue_size = _MAX_CONNECTIONS

    def __init__(self, family: socket.AddressFamily, address: Any) -> None:
        self.address_family = family
        self._open: list[socket.socket] = []
        self._lock = threading.Lock()
        super().__init__(address, _Handler)

    def server_bind(self) -> None:
        # The inherited one looks up this host's name, and a slow DNS would hold up a restart.
        socketserver.TCPServer.server_bind(self)
        self.server_name, self.server_port = self.socket.getsockname()[:2]
        self.setup_environ()

    def process_request(self, request: Any, client_address: Any) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._open.append(request)
            if len(self._open) > _MAX_CONNECTIONS:
                self._open.pop(0).shutdown(socket.SHUT_RDWR)
        super().process_request(request, client_address)

    def close_request(self, request: Any) -> None:
        with self._lock:
            self._open = [other for other in self._open if other is not request]
            request.close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.debug("a scrape from %s broke off", client_address[0])
