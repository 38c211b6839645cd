"""The first SIGTERM starts graceful shutdown. A second, or the end of the grace, forces it."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from django_ticker.worker.bootstrap import STOP_SIGNALS


class Shutdown:
    def __init__(self, grace: float | None) -> None:
        self._grace = math.inf if grace is None else grace
        self.is_requested = False
        self.is_signaled = False
        self.force_at = math.inf
        self.on_request: Callable[[], None] = lambda: None

    @property
    def is_forced(self) -> bool:
        return time.monotonic() >= self.force_at

    def request_stop(self) -> None:
        """Safe from any thread."""
        self.is_requested = True
        self.force_at = min(self.force_at, time.monotonic() + self._grace)
        self.on_request()

    def force_stop(self) -> None:
        self.force_at = min(self.force_at, time.monotonic())
        self.request_stop()

    @contextmanager
    def handle_signals(self) -> Iterator[None]:
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in STOP_SIGNALS:
                    previous = signal.signal(number, self._handle_signal)
                    stack.callback(signal.signal, number, previous)
            yield

    def _handle_signal(self, number: int, frame: object) -> None:
        if self.is_signaled:
            self.force_stop()
        self.is_signaled = True
        self.request_stop()
