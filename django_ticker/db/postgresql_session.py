"""A PostgreSQL session: wakeups and reuse. Behind a pooler it has no state."""

import math
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

from django.db.backends.postgresql.base import Database  # type: ignore[attr-defined]
from django.db.backends.postgresql.psycopg_any import IsolationLevel, is_psycopg3

from django_ticker.db.postgresql_statements import get_session_state
from django_ticker.db.session import (
    LOCK_TIMEOUT_SECONDS,
    Session,
    shut_down_socket,
)
from django_ticker.models.base import get_database_alias

NOTIFY_SQL = "pg_notify('django_ticker', '')"
# NOTIFY serializes commits, so a burst sends few. Workers poll again shortly after each one.
_MIN_NOTIFY_INTERVAL_SECONDS = 0.005

_TRANSACTION_IDLE, _TRANSACTION_ABORTED = 0, 3
_TRANSACTION_MODES = ("isolation_level", "read_only", "deferrable")
_READ_ONLY_PARAMETERS = ("default_transaction_read_only", "in_hot_standby")


class PostgreSQLSession(Session):
    _last_notified_at = -math.inf  # Per process: each job has a new connection object.
    _is_listening = False
    _has_wakeup = False
    _backend_pid = 0
    _transaction_setup_sql = ""

    def get_worker_options(self, timeout: float) -> dict[str, Any]:
        return {
            "connect_timeout": math.ceil(timeout),
            "isolation_level": IsolationLevel.READ_COMMITTED,
            "pool": False,
        }

    def configure_worker_connection(self, timeout: float, *, listens: bool) -> None:
        driver_connection = self.connection.connection
        with self.connection.wrap_database_errors:
            is_direct = get_session_state(driver_connection).is_direct
        settings = {
            "lock_timeout": round(LOCK_TIMEOUT_SECONDS * 1000),
            # Release the locks of a worker that is suspended in a transaction.
            "idle_in_transaction_session_timeout": round(timeout * 1000),
            "jit": "off",
            # A plan that is cached while the table is small must stay fast when it has grown.
            "enable_seqscan": "off",
        }
        calls = (f"set_config('{name}', '{settings[name]}', {not is_direct})" for name in settings)
        statement = f"SELECT {', '.join(calls)}"
        # Behind a pooler, a session-level setting would leak to other clients.
        self._transaction_setup_sql = "" if is_direct else statement
        self._is_listening = listens and is_direct and is_psycopg3
        self.poll_seconds = 0.5 if self._is_listening else 0.25
        with self.connection.cursor() as cursor:
            if is_direct:
                cursor.execute(statement)
            if self._is_listening:
                self._backend_pid = driver_connection.info.backend_pid
                driver_connection.add_notify_handler(lambda each: self._record_wakeup(each.pid))
                cursor.execute("LISTEN django_ticker")

    def configure_transaction(self) -> None:
        if self._transaction_setup_sql:
            with self.connection.cursor() as cursor:
                cursor.execute(self._transaction_setup_sql)

    def acquire_notify_permit(self) -> bool:
        # In a transaction the commit may be much later, and the server deduplicates NOTIFY.
        if self.connection.in_atomic_block or not self.connection.autocommit:
            return True
        if time.monotonic() - self._last_notified_at < _MIN_NOTIFY_INTERVAL_SECONDS:
            return False
        PostgreSQLSession._last_notified_at = time.monotonic()
        return True

    def wake_workers(self) -> None:
        with self.connection.cursor() as cursor:
            cursor.execute(f"SELECT {NOTIFY_SQL}")

    def get_wakeup_socket(self) -> int | None:
        return self.connection.connection.pgconn.socket if self._is_listening else None

    def consume_wakeup(self) -> bool:
        if self._is_listening:
            with self.connection.wrap_database_errors:
                pgconn = self.connection.connection.pgconn
                pgconn.consume_input()
                while notification := pgconn.notifies():
                    self._record_wakeup(notification.be_pid)
        has_wakeup, self._has_wakeup = self._has_wakeup, False
        return has_wakeup

    def _record_wakeup(self, sender_pid: int) -> None:
        # A session knows what it has changed itself.
        self._has_wakeup |= sender_pid != self._backend_pid

    def abort_connection(self) -> None:
        with suppress(Exception):  # Another thread may be closing the connection.
            shut_down_socket(self.connection.connection.fileno())

    def is_in_transaction(self) -> bool:
        driver = self.connection.connection
        return not driver.closed and driver.info.transaction_status != _TRANSACTION_IDLE

    def is_reusable(self, driver_connection: Any) -> bool:
        if driver_connection.closed:
            return False
        # A session that was opened during a read-only period can stay read-only after it.
        is_read_only = "on" in map(driver_connection.info.parameter_status, _READ_ONLY_PARAMETERS)
        return not is_read_only or self.connection.alias != get_database_alias()

    def reset_state(self, driver_connection: Any) -> bool:
        # The driver keeps these itself, and `cursor.connection` gives a job access to them.
        options = self.connection.settings_dict["OPTIONS"]
        modes = {name: getattr(driver_connection, name, None) for name in _TRANSACTION_MODES}
        if any(value != options.get(name) for name, value in modes.items()):
            return False
        try:
            state = get_session_state(driver_connection)
            # A pooler could send DISCARD to another client's session. Reconnecting to it is cheap.
            if state.is_direct:
                with driver_connection.cursor() as cursor:
                    cursor.execute("DISCARD ALL")
                state.execute_statements.clear()
        except Database.Error:
            return False
        return state.is_direct

    def has_aborted(self) -> bool:
        return bool(self.connection.connection.info.transaction_status == _TRANSACTION_ABORTED)

    def get_oldest_snapshot(self) -> tuple[int, timedelta] | None:
        with self.connection.cursor() as cursor:
            cursor.execute(
                """SELECT pid, clock_timestamp() - xact_start FROM pg_stat_activity
                WHERE datname = current_database() AND backend_type = 'client backend'
                AND (backend_xmin IS NOT NULL OR backend_xid IS NOT NULL) AND xact_start IS NOT NULL
                ORDER BY xact_start LIMIT 1"""
            )
            return cursor.fetchone()  # type: ignore[no-any-return]
