"""Operations on a connection that differ between databases: options, wakeups and reuse."""

import select
import selectors
import socket
from contextlib import closing
from datetime import timedelta
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper

# The longest that a worker waits for a row that another transaction has locked.
LOCK_TIMEOUT_SECONDS = 0.25
# A session that was idle for longer is tested with a round trip: the server may be unreachable.
PING_AFTER_SECONDS = 1
# Unlike epoll, poll costs nothing to set up; unlike select, it takes any descriptor.
Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class Session:
    # The interval between an idle worker's polls. A wakeup only shortens it.
    poll_seconds = 0.5
    # The interval between calls of `consume_wakeup`, if there is no socket to wait on.
    wakeup_check_seconds: float | None = None
    # Whether other workers can write while this one is blocked.
    has_concurrent_writers = True

    def __init__(self, connection: BaseDatabaseWrapper) -> None:
        self.connection = connection

    def apply_defaults(self) -> None:
        """Adjust the project's settings for this database, at start-up."""

    def get_worker_options(self, timeout: float) -> dict[str, Any]:
        """Return a coordinator's `OPTIONS`. `timeout` is in seconds, for an unresponsive server."""
        return {}

    def configure_worker_connection(self, timeout: float, *, listens: bool) -> None:
        """Configure a coordinator's new connection. With `listens`, subscribe it to wakeups."""

    def configure_transaction(self) -> None:
        """Apply the settings that last for one transaction. `atomic` calls this after BEGIN."""

    def wake_workers(self) -> None:
        """Make idle workers poll when the current transaction commits."""

    def get_wakeup_socket(self) -> int | None:
        """Return a file descriptor that becomes readable on a wakeup."""
        return None

    def consume_wakeup(self) -> bool:
        return False

    def abort_connection(self) -> None:
        """From another thread, interrupt a call that is blocked on an unresponsive server."""

    def is_in_transaction(self) -> bool:
        """Return whether the open connection is in a transaction, even one begun by raw SQL."""
        return False

    def is_reusable(self, driver_connection: Any) -> bool:
        """Return whether an idle, pooled session can be used again, as far as is known locally."""
        return False

    def needs_ping(self, driver_connection: Any, idle_seconds: float) -> bool:
        try:
            return idle_seconds > PING_AFTER_SECONDS or is_readable(driver_connection.fileno())
        except Exception:  # It is closed, or is of PyMySQL, which has no `fileno()`.
            return True

    def ping_server(self, driver_connection: Any) -> bool:
        try:
            with closing(driver_connection.cursor()) as cursor:
                cursor.execute("SELECT 1")
        except Exception:  # Each driver raises its own errors.
            return False
        return True

    def reset_state(self, driver_connection: Any) -> bool:
        """Discard a session's state. Return False if it must be closed instead."""
        return False

    def has_aborted(self) -> bool:
        """Return whether a failed statement has aborted the open transaction."""
        return False

    def get_oldest_snapshot(self) -> tuple[int, timedelta] | None:
        """Return the process id and age of the oldest transaction that holds back vacuuming."""
        return None


def is_readable(file_descriptor: int) -> bool:
    """Return whether an idle socket has data, which means that the server has closed it."""
    if not hasattr(select, "poll"):
        return bool(select.select([file_descriptor], [], [], 0)[0])
    (poller := select.poll()).register(file_descriptor, select.POLLIN)
    return bool(poller.poll(0))


def shut_down_socket(file_descriptor: int) -> None:
    """From another thread, make a call that is blocked on the socket fail."""
    connection_socket = socket.socket(fileno=file_descriptor)
    try:
        connection_socket.shutdown(socket.SHUT_RDWR)
    finally:
        connection_socket.detach()
