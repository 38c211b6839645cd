"""A loopback proxy in front of a test's database, which can delay or drop traffic."""

import socket
import threading
import time
from contextlib import suppress


class Proxy:
    def __init__(self, server_port, delay=0):
        self.server_port, self.delay = server_port, delay
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        self.sockets, self.dropped_sockets = [], set()
        self.pairs_by_client_port = {}
        self.is_dropping = False

    def __enter__(self):
        threading.Thread(target=self._accept_connections, daemon=True).start()
        return self

    def __exit__(self, *error):
        self._close_sockets([self.listener, *self.sockets])

    def drop_traffic(self):
        """Discard all data. Connections that are open meanwhile never recover."""
        self.is_dropping = True
        self.silence_connections()

    def silence_connections(self, client_ports=None):
        """Discard the data of the open connections, and return their sockets. New ones work."""
        pairs = self.pairs_by_client_port.copy()
        ports = pairs.keys() if client_ports is None else pairs.keys() & client_ports
        sockets = [sock for port in ports for sock in pairs[port]]
        self.dropped_sockets.update(sockets)
        return sockets

    def restore_traffic(self):
        self.is_dropping = False

    def close_connections(self, sockets=None):
        self._close_sockets(list(self.sockets) if sockets is None else sockets)

    def _close_sockets(self, sockets):
        for sock in sockets:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
            sock.close()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client = self.listener.accept()[0]
                try:
                    self._connect_client(client)
                except OSError:  # The server is restarting.
                    self._close_sockets([client])

    def _connect_client(self, client):
        pair = (client, socket.create_connection(("127.0.0.1", self.server_port)))
        self.sockets += pair
        self.pairs_by_client_port[client.getpeername()[1]] = pair
        if self.is_dropping:
            self.dropped_sockets.update(pair)
        for sock in pair:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for source, target in (pair, pair[::-1]):
            threading.Thread(target=self._forward_data, args=(source, target), daemon=True).start()

    def _forward_data(self, source, target):
        with suppress(OSError):
            while data := source.recv(1 << 20):
                if source not in self.dropped_sockets:
                    time.sleep(self.delay)
                    target.sendall(data)
        self._close_sockets([source, target])
