"""Makes `django.db.connections` return the connection objects of the running job."""

import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from django.db import connections
from django.db.utils import ConnectionHandler

from django_ticker.execution.connections.limit import ConnectionLimit
from django_ticker.execution.connections.wrapper import JobConnection, get_job_connection


class ConnectionScope:
    """The connection objects of one job, by alias. Each is created when it is first requested."""

    # The latest call that another thread makes in this scope, for an event loop inside the job.
    nested_call: Future[Any] | None = None

    def __init__(self, limit: ConnectionLimit | None = None) -> None:
        self.by_alias: dict[str, Any] = {}
        self.limit = limit
        self._created: list[JobConnection] = []

    def create_connection(self, alias: str) -> JobConnection:
        connection = self.by_alias[alias] = get_job_connection(alias, self._acquire_permit)
        self._created.append(connection)
        return connection

    @property
    def has_sessions(self) -> bool:
        return any(connection.connection is not None for connection in self._created)

    def release_unpinned(self) -> None:
        """Return the sessions that hold no state of the job's, between an async job's calls."""
        for connection in self._created:
            if not connection.is_pinned:
                connection.release_session()
        if self._created and self.limit:
            (self.limit.pin if self.has_sessions else self.limit.release)(self)

    def clear(self) -> bool:
        """Release and discard every connection. Return whether one had an open transaction."""
        if self.nested_call:
            with suppress(CancelledError):
                self.nested_call.exception()  # Blocks while the call may still use a connection.
            self.nested_call = None
        if not self.by_alias and not self._created:
            return False
        created, self._created, self.by_alias = self._created, [], {}
        has_transactions = [connection.release_session() for connection in created]
        for connection in created:
            connection.recycle()
        if self.limit:
            self.limit.release(self)
        return any(has_transactions)

    def _acquire_permit(self) -> None:
        # Only the job's own thread may block: the event loop runs the holders of the permits.
        if self.limit and thread_state.scope is self:
            self.limit.acquire(self)


class _ThreadState(threading.local):
    # The scope of the job that this thread runs.
    scope: ConnectionScope | None = None
    # This thread runs many async jobs, so `task_scope` applies to it.
    runs_event_loop = False


thread_state = _ThreadState()
task_scope: ContextVar[ConnectionScope | None] = ContextVar("django_ticker.scope", default=None)


def _get_scope() -> ConnectionScope | None:
    return thread_state.scope or (task_scope.get() if thread_state.runs_event_loop else None)


class _ScopedConnectionHandler(ConnectionHandler):
    """Outside a scope, as in a thread that a job starts, connections stay thread-local."""

    def __getitem__(self, alias: str) -> Any:
        if scope := _get_scope():
            if connection := scope.by_alias.get(alias):
                return connection
            if alias in self.settings:
                return scope.create_connection(alias)
        return super().__getitem__(alias)

    def __setitem__(self, alias: str, connection: Any) -> None:
        if scope := _get_scope():
            scope.by_alias[alias] = connection
        else:
            super().__setitem__(alias, connection)

    def __delitem__(self, alias: str) -> None:
        if scope := _get_scope():
            del scope.by_alias[alias]
        else:
            super().__delitem__(alias)

    def all(self, initialized_only: bool = False) -> Sequence[Any]:
        if initialized_only and (scope := _get_scope()):
            return list(scope.by_alias.values())
        return super().all(initialized_only)


def install_scoped_connections() -> None:
    """Enable scopes in this process. Modules hold `connections` itself, so it changes in place."""
    connections.__class__ = _ScopedConnectionHandler
