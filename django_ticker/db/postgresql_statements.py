"""Runs frequent statements through PREPARE and EXECUTE, except behind a pooler.

psycopg's own preparation is about 10% faster, but once it has prepared anything, it sends
DEALLOCATE ALL after each rollback, which would drop the project's prepared statements.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

from django.db import DatabaseError
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.postgresql.psycopg_any import is_psycopg3

# A connection that lasts for one web request would gain nothing from a prepared statement.
_PREPARE_THRESHOLD = 10
_MAX_STATEMENTS = 100
_INVALID_STATEMENT_NAME = "26000"
_INCOMPATIBLE_OPTIONS = ("pool", "server_side_binding")

_statement_numbers = count()
_states: WeakKeyDictionary[Any, SessionState] = WeakKeyDictionary()
_use_counts: WeakKeyDictionary[Any, Counter[str]] = WeakKeyDictionary()


class SessionState:
    """What is known about one server session, which outlives a job's connection object."""

    def __init__(self, driver_connection: Any) -> None:
        with driver_connection.cursor() as cursor:
            cursor.execute("SELECT pg_backend_pid()")
            # A pooler reports a fake process id to its clients.
            self.is_direct: bool = cursor.fetchone()[0] == driver_connection.info.backend_pid
        self.can_prepare = self.is_direct
        self.execute_statements: dict[str, str] = {}


def get_session_state(driver_connection: Any) -> SessionState:
    if (state := _states.get(driver_connection)) is None:
        state = _states[driver_connection] = SessionState(driver_connection)
    return state


def is_deallocated(error: DatabaseError) -> bool:
    return getattr(error.__cause__, "sqlstate", None) == _INVALID_STATEMENT_NAME


class PreparedStatements:
    """A deallocated statement aborts an open transaction, so there preparation is opt-in."""

    def __init__(self, connection: BaseDatabaseWrapper, execute: Callable[..., list[Any]]) -> None:
        self._connection, self._execute = connection, execute
        self._can_abort = False
        # The caller's `enable_seqscan`, within `prepare_in_transactions()`.
        self._seqscan_setting: str | None = None

    @contextmanager
    def allow_abort(self) -> Iterator[None]:
        """Use no savepoint: the caller repeats its atomic block after an `is_deallocated` error."""
        previous, self._can_abort = self._can_abort, True
        try:
            yield
        finally:
            self._can_abort = previous

    @contextmanager
    def prepare_in_transactions(self) -> Iterator[None]:
        previous = self._seqscan_setting
        ((self._seqscan_setting,),) = self._execute("SHOW enable_seqscan")
        try:
            yield
        finally:
            self._seqscan_setting = previous

    def execute(
        self, sql: str, params: Sequence[object], *, in_transactions: bool = False
    ) -> list[Any]:
        """`in_transactions` opts in for this statement, as the context managers do for a block."""
        connection = self._connection
        connection.close_if_health_check_failed()
        if connection.in_atomic_block:
            # psycopg2 returns only the last result of several statements.
            if is_psycopg3 and (in_transactions or self._can_abort or self._seqscan_setting):
                return self._execute_prepared(sql, params)
        elif connection.get_autocommit():
            return self._execute_prepared(sql, params)
        return self._execute(sql, params)

    def _execute_prepared(self, sql: str, params: Sequence[object]) -> list[Any]:
        connection = self._connection
        state = _states.get(connection.connection)
        if not state or not (statement := state.execute_statements.get(sql)):
            # A new statement first runs on the next call, when `state` exists.
            self._prepare_statement(sql, len(params))
            return self._execute(sql, params)
        try:
            if connection.in_atomic_block:
                return self._execute_in_transaction(statement, params)
            return self._execute(statement, params)
        except DatabaseError as error:
            if is_deallocated(error):
                state.can_prepare = False
                state.execute_statements.clear()
            if not is_deallocated(error) or (connection.in_atomic_block and self._can_abort):
                if connection.in_atomic_block:
                    connection.set_rollback(True)
                raise
        if connection.in_atomic_block:
            self._execute("ROLLBACK TO django_ticker; RELEASE django_ticker")
        return self._execute(sql, params)

    def _execute_in_transaction(self, statement: str, params: Sequence[Any]) -> list[Any]:
        """Send the statement, its settings and its savepoint in one round trip."""
        before, after = list[str](), list[str]()
        if self._seqscan_setting or not self._can_abort:
            # Only a worker's own connections disable sequential scans. Without that, a plan that
            # is cached while the table is small would scan the table when it has grown.
            before = ["SET LOCAL enable_seqscan = off"]
            after = [f"SET LOCAL enable_seqscan TO {self._seqscan_setting or 'DEFAULT'}"]
        if not self._can_abort:
            before, after = ["SAVEPOINT django_ticker", *before], [*after, "RELEASE django_ticker"]
        with self._connection.cursor() as cursor:
            cursor.execute("; ".join([*before, statement, *after]), params)
            for _ in before:
                cursor.nextset()
            return [] if cursor.rownumber is None else list(cursor.fetchall())

    def _prepare_statement(self, sql: str, param_count: int) -> None:
        """Count a use of `sql`, and prepare it once it has `_PREPARE_THRESHOLD` uses."""
        connection = self._connection
        use_counts = _use_counts.setdefault(connection.connection, Counter())
        options = connection.settings_dict["OPTIONS"]
        if len(use_counts) > _MAX_STATEMENTS or any(map(options.get, _INCOMPATIBLE_OPTIONS)):
            return
        use_counts[sql] += 1
        if use_counts[sql] < _PREPARE_THRESHOLD:
            return
        with connection.wrap_database_errors:
            state = get_session_state(connection.connection)
        if not state.can_prepare or len(state.execute_statements) >= _MAX_STATEMENTS:
            return
        del use_counts[sql]  # Count again after a reset, which may come after every job.
        name = f"django_ticker_{next(_statement_numbers)}"
        self._execute(f"PREPARE {name} AS {sql % tuple(f'${n + 1}' for n in range(param_count))}")
        state.execute_statements[sql] = f"EXECUTE {name} ({', '.join(['%s'] * param_count)})"
