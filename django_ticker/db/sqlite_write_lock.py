"""Serializes the `atomic` jobs of all workers on SQLite, and leaves gaps for other writers.

SQLite has no queue for its write lock: a waiting writer retries every 100 ms, so consecutive
transactions starve it. The jobs wait on a file beside the database instead.
"""

import os
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

try:
    import fcntl
except ImportError:
    fcntl = None  # type: ignore[assignment]

LOCK_FILE_SUFFIX = "-ticker-lock"
MAX_BUSY_SECONDS = 0.4
# Longer than the busy handler's interval, so that every waiting writer retries during the gap.
GAP_SECONDS = 0.12
# This much of each transaction is not counted. Jobs this short leave frequent gaps of their own.
_UNCOUNTED_SECONDS = 0.005

# The file's content: the busy seconds since the last gap, and the monotonic time of the release.
_STATE = struct.Struct("dd")


@contextmanager
def hold_write_lock(connection: Any) -> Iterator[Callable[[], None]]:
    """Enter this just before a long transaction. It yields a function that releases it early."""
    if (descriptor := _open_lock_file(connection)) is None:
        yield lambda: None
        return
    lock = _WriteLock(descriptor)
    try:
        with suppress(OSError):  # The file system may lack `flock`. SQLite's own lock suffices.
            lock.acquire()
        yield lock.release
    finally:
        lock.release()
        os.close(descriptor)


class _WriteLock:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._busy_seconds = 0.0
        self._acquired_at: float | None = None

    def acquire(self) -> None:
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)
        state = os.pread(self._descriptor, _STATE.size, 0).ljust(_STATE.size, b"\0")
        busy_seconds, released_at = _STATE.unpack(state)
        idle_seconds = time.monotonic() - released_at
        if 0 <= idle_seconds < GAP_SECONDS:  # It is negative after a reboot.
            if busy_seconds >= MAX_BUSY_SECONDS:
                time.sleep(GAP_SECONDS - idle_seconds)
            else:
                self._busy_seconds = busy_seconds
        self._acquired_at = time.monotonic()

    def release(self) -> None:
        if self._acquired_at is not None:
            now = time.monotonic()
            self._busy_seconds += max(0, now - self._acquired_at - _UNCOUNTED_SECONDS)
            self._acquired_at = None
            with suppress(OSError):  # A full disk must not fail a committed job.
                os.pwrite(self._descriptor, _STATE.pack(self._busy_seconds, now), 0)
        # Closing would not unlock it while a process that the job forked has the descriptor.
        with suppress(OSError):
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)


def _open_lock_file(connection: Any) -> int | None:
    if connection.vendor != "sqlite" or fcntl is None or connection.is_in_memory_db():
        return None
    if connection.in_atomic_block:  # It has SQLite's lock, which the file's holder may wait for.
        return None
    path = os.fspath(connection.settings_dict["NAME"])
    if path.startswith("file:"):
        path = url2pathname(urlsplit(path).path)
    try:
        return os.open(path + LOCK_FILE_SUFFIX, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError:
        return None
