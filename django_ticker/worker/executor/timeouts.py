"""Unwinds a sync job, on its process's main thread, when it passes its timeout."""

import math
import signal
import time
from collections.abc import Callable

from django_ticker.exceptions import JobTimeout

# Not SIGALRM or SIGUSR1, which projects use. Windows has no such signal, so it only kills.
TIMEOUT_SIGNAL: int | None = getattr(signal, "SIGRTMAX", None) or getattr(signal, "SIGUSR2", None)


class _TimeoutInterrupt(KeyboardInterrupt):
    """For a `KeyboardInterrupt`, psycopg cancels its query, so `finally` can use the connection."""


class TimeoutInterrupter:
    """The supervisor sends `TIMEOUT_SIGNAL`, so that a job that ends in time costs no timer."""

    def __init__(self) -> None:
        self._deadline = math.inf
        if TIMEOUT_SIGNAL:
            signal.signal(TIMEOUT_SIGNAL, self._handle_signal)

    def call_function[T](self, function: Callable[[], T], timeout: float, deadline: float) -> T:
        """Raise `JobTimeout` if `function` ends after `deadline`, whichever way it ends."""
        try:
            try:
                self._deadline = deadline
                value = function()
            finally:
                self._deadline = math.inf
        except BaseException as error:
            if time.monotonic() < deadline:
                raise
            raise JobTimeout.from_seconds(timeout).with_traceback(error.__traceback__) from None
        if time.monotonic() >= deadline:
            raise JobTimeout.from_seconds(timeout)
        return value

    def _handle_signal(self, number: int, frame: object) -> None:
        if time.monotonic() >= self._deadline:
            self._deadline = math.inf
            raise _TimeoutInterrupt
