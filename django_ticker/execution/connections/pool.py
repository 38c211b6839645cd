"""The idle database sessions of one process."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from django_ticker.execution.connections.watchdog import watchdog

# Connecting takes longer than most jobs, so an idle session stays open for this long.
MAX_IDLE_SECONDS = 10


@dataclass(eq=False, slots=True)
class PooledSession:
    """A driver's connection, outside any transaction."""

    driver_connection: Any
    # The alias and settings that it was opened with.
    key: object
    isolation_level: object
    idle_since: float = 0.0
    # Django has set its time zone, role and isolation level.
    is_initialized: bool = False
    # It holds state from connection set-up, which another job must not inherit.
    needs_reset: bool = False
    # Identifies the job that used it last.
    last_user: object = None

    def close(self) -> None:
        with suppress(Exception):  # Each driver raises its own errors for a broken connection.
            self.driver_connection.close()


class SessionPool:
    """Holds no more sessions than were in use at once, so its callers' limits bound it."""

    def __init__(self) -> None:
        self._idle: list[PooledSession] = []
        self._inherited: list[PooledSession] = []
        self._lock = threading.Lock()
        self._is_expiring = False
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._abandon_sessions)

    def take(self, key: object, user: object) -> PooledSession | None:
        """Remove the idle session with `key` that `user` used last, or else the newest one."""
        with self._lock:
            matches = [session for session in self._idle if session.key == key]
            if not matches:
                return None
            session = next((each for each in matches if each.last_user is user), matches[-1])
            self._idle.remove(session)
            return session

    def put(self, session: PooledSession) -> None:
        session.idle_since = time.monotonic()
        with self._lock:
            self._idle.append(session)
            if not self._is_expiring:
                self._is_expiring = True
                threading.Thread(target=self._expire, name="ticker-sessions", daemon=True).start()

    def call_with_timeout(self, session: PooledSession, call: Callable[[], bool]) -> bool:
        """Return the result of `call`, which uses `session`, or False if the server is silent."""
        if (descriptor := watchdog.arm(session.driver_connection)) is None:
            return call()
        try:
            result = call()
        finally:
            if has_timed_out := watchdog.disarm(descriptor):
                # The idle sessions took the same route, so each would probably time out too.
                self._discard_sessions(session.key)
        return result and not has_timed_out

    def _discard_sessions(self, key: object) -> None:
        with self._lock:
            discarded = [session for session in self._idle if session.key == key]
            self._idle = [session for session in self._idle if session.key != key]
        for session in discarded:
            session.close()

    def _expire(self) -> None:
        """Close each session when it has been idle too long, and return when none is left."""
        while True:
            with self._lock:
                if not self._idle:
                    self._is_expiring = False
                    return
                delay = self._idle[0].idle_since + MAX_IDLE_SECONDS - time.monotonic()
                expired = self._idle.pop(0) if delay <= 0 else None
            if expired:
                expired.close()
            else:
                time.sleep(delay)

    def _abandon_sessions(self) -> None:
        # A forked child shares its parent's sockets. It keeps references to the sessions, because
        # finalizing one would end it for the parent too.
        self._inherited += self._idle
        self._idle, self._lock, self._is_expiring = [], threading.Lock(), False


pool = SessionPool()
