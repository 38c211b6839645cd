"""Bounds how many async jobs hold database sessions at once."""

import threading


class ConnectionLimit:
    """A first-in, first-out semaphore with two bounds.

    A holder is *active* during a synchronous call, and *pinned* if it keeps its session while it
    awaits. Pinned holders don't count against `max_active`, so open transactions delay no query.
    """

    def __init__(self, max_active: int, max_total: int) -> None:
        self._max_active, self._max_total = max_active, max_total
        self._active: set[object] = set()
        self._pinned: set[object] = set()
        self._waiting: dict[object, threading.Lock] = {}
        self._lock = threading.Lock()

    def acquire(self, holder: object) -> None:
        """Block until `holder` has a permit."""
        with self._lock:
            if holder in self._active or holder in self._pinned:
                return
            wakeup = self._waiting[holder] = threading.Lock()
            wakeup.acquire()
            self._admit_waiting()
        wakeup.acquire()

    def pin(self, holder: object) -> None:
        with self._lock:
            if holder in self._active:
                self._active.remove(holder)
                self._pinned.add(holder)
                self._admit_waiting()

    def release(self, holder: object) -> None:
        with self._lock:
            self._active.discard(holder)
            self._pinned.discard(holder)
            self._admit_waiting()

    def _admit_waiting(self) -> None:
        max_active = min(self._max_active, self._max_total - len(self._pinned))
        while self._waiting and len(self._active) < max_active:
            self._active.add(holder := next(iter(self._waiting)))
            self._waiting.pop(holder).release()
