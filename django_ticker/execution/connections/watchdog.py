"""Interrupts the pool's own round trips when the server does not answer them."""

import os
import socket
import threading
import time
from contextlib import suppress
from typing import Any

from django_ticker.db.session import shut_down_socket

ROUND_TRIP_TIMEOUT_SECONDS = 2


class SocketWatchdog:
    """Shuts down each socket that stays armed for the timeout.

    The drivers have no timeout for one call. All callers share a thread, since starting a timer
    would cost more than most checks.
    """

    _is_running: bool

    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def arm(self, driver_connection: Any) -> int | None:
        """Return the descriptor to pass to `disarm`, or None if there is no open socket."""
        try:
            # mysqlclient rejects `fileno()` during a call, and after an error a driver closes its
            # own descriptor, whose number another socket may then take.
            descriptor = socket.dup(driver_connection.fileno())
        except Exception:
            return None
        with self._lock:
            self._deadlines[descriptor] = time.monotonic() + ROUND_TRIP_TIMEOUT_SECONDS
            if not self._is_running:
                with suppress(RuntimeError):  # At the thread limit, the next call tries again.
                    threading.Thread(target=self._run, name="ticker-watchdog", daemon=True).start()
                    self._is_running = True
        return descriptor

    def disarm(self, descriptor: int) -> bool:
        """Return whether the timeout has expired."""
        with self._lock:
            has_expired = self._deadlines.pop(descriptor, None) is None
        socket.close(descriptor)
        return has_expired

    def _run(self) -> None:
        while True:
            with self._lock:
                now = time.monotonic()
                for descriptor, deadline in list(self._deadlines.items()):
                    if deadline <= now:
                        del self._deadlines[descriptor]
                        with suppress(OSError):
                            shut_down_socket(descriptor)
                if not self._deadlines:
                    self._is_running = False
                    return
                delay = min(self._deadlines.values()) - now
            time.sleep(delay)

    def _reset(self) -> None:
        self._deadlines: dict[int, float] = {}
        self._lock = threading.Lock()
        self._is_running = False


watchdog = SocketWatchdog()
