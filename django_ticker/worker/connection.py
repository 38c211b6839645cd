"""The database connection of one of a coordinator's threads, and its recovery from errors."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from django import db

from django_ticker.backoff import Backoff
from django_ticker.conf import conf
from django_ticker.db import get_dialect
from django_ticker.db.errors import ErrorKind, classify_error
from django_ticker.db.schema import get_unapplied_migrations
from django_ticker.models.base import get_database_alias
from django_ticker.text import to_single_line
from django_ticker.worker.logs import log_repeated_error

logger = logging.getLogger("django_ticker")


class NotMigratedError(db.DatabaseError):
    pass


class ConnectionGroup:
    """What a coordinator's connections share: one outage message, and SQLite's one writer."""

    def __init__(self, on_outage_change: Callable[[], None]) -> None:
        self.connections: list[WorkerConnection] = []
        self._on_outage_change = on_outage_change
        self._errors: dict[object, str] = {}
        self._error_lock, self._turnstile, self._write_lock = (threading.Lock() for _ in range(3))

    def get_outage(self, excluded: object) -> str:
        """Return the error that a connection other than `excluded` is waiting on, if any."""
        with self._error_lock:
            return next((text for each, text in self._errors.items() if each is not excluded), "")

    def record_outage(self, connection: object, error: str) -> None:
        message = f"Waiting for the database: {error}"
        with self._error_lock:
            if message not in self._errors.values():
                logger.warning("%s", message)
                self._on_outage_change()
            self._errors[connection] = message

    def record_success(self, connection: object) -> None:
        with self._error_lock:
            if self._errors.pop(connection, None):
                self._on_outage_change()
                if not self._errors:
                    logger.warning("The database is ready.")

    @contextmanager
    def lock_writer(self) -> Iterator[None]:
        with self._turnstile:  # Otherwise a busy thread could take the lock again and again.
            self._write_lock.acquire()
        try:
            yield
        finally:
            self._write_lock.release()


class WorkerConnection:
    def __init__(
        self, group: ConnectionGroup, *, listens: bool = False, checks_migrations: bool = False
    ) -> None:
        self._group, self._listens = group, listens
        # Loading a project's migrations is slow, so a reconnection after an outage skips it.
        self._checks_migrations = checks_migrations
        # How long a server that does not answer is waited for.
        self.timeout = max(conf.LEASE.total_seconds() / 2, 5)
        self.is_open = False
        self.has_failed = False
        self.retry_at = 0.0
        self._statement_started_at: float | None = None
        self._backoff = Backoff(0.005, 0.5)
        self._connection = connection = db.connections[get_database_alias()].copy()
        self.session = get_dialect(connection).session
        connection.settings_dict["OPTIONS"].update(self.session.get_worker_options(self.timeout))
        connection.settings_dict.update(AUTOCOMMIT=True, CONN_HEALTH_CHECKS=False)
        # With DEBUG on, Django would keep thousands of large statements.
        vars(connection)["make_debug_cursor"] = connection.make_cursor
        connection.execute_wrappers.append(self._record_statement)
        connection.inc_thread_sharing()
        group.connections.append(self)

    def install(self) -> None:
        """Make this the calling thread's connection to the ticker's database."""
        db.connections[self._connection.alias] = self._connection

    @contextmanager
    def guard_statements(self) -> Iterator[None]:
        """Connect if necessary. In the block, a statement that takes too long can be aborted."""
        with nullcontext() if self.session.has_concurrent_writers else self._group.lock_writer():
            self._statement_started_at = time.monotonic()
            try:
                if not self.is_open:
                    self._open()
                yield
            finally:
                self._statement_started_at = None

    def run_queries(self, function: Callable[[], object]) -> bool:
        """Call `function`. After a database error, log it and return False."""
        try:
            with self.guard_statements():
                function()
        except db.Error as error:
            self.record_error(error)
            return False
        self._group.record_success(self)
        self._backoff.reset()
        return True

    def _open(self) -> None:
        self._connection.ensure_connection()
        self.session.configure_worker_connection(self.timeout, listens=self._listens)
        if self._checks_migrations and (names := get_unapplied_migrations(self._connection)):
            raise NotMigratedError(
                f"It is not migrated yet: django_ticker.{names[0]} is not applied. "
                "Run manage.py migrate."
            )
        self._checks_migrations, self.is_open = False, True

    def record_error(self, error: db.Error) -> None:
        self.retry_at = time.monotonic() + self._backoff.record_failure()
        if (kind := classify_error(error)) == ErrorKind.CONTENTION:
            return
        self.has_failed = True
        self.close()
        if kind == ErrorKind.UNAVAILABLE or isinstance(error, NotMigratedError):
            self._group.record_outage(self, to_single_line(" ".join(str(error).split())))
        else:
            self._checks_migrations = True
            log_repeated_error("A database statement failed, and will be retried:", error)

    def abort_slow_statement(self, timeout: float) -> None:
        """Call it from another thread."""
        if (since := self._statement_started_at) and time.monotonic() - since > timeout:
            self.session.abort_connection()

    def close(self) -> None:
        self.is_open = False
        with suppress(db.Error):
            self._connection.close()

    def _record_statement(self, execute: Callable[..., Any], *args: Any) -> Any:
        if self._statement_started_at is not None:
            self._statement_started_at = time.monotonic()
        return execute(*args)
