"""`JobConnection`: a Django connection that borrows a pooled session and tracks its use."""

import re
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from enum import IntEnum, auto
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from django.db import DatabaseError, connections
from django.db.utils import load_backend
from django.utils.functional import cached_property

from django_ticker import compat
from django_ticker.db import get_session
from django_ticker.db.errors import ErrorKind, classify_error
from django_ticker.execution.connections.pool import PooledSession, pool

if TYPE_CHECKING:
    from django.db.backends.base.base import BaseDatabaseWrapper as _Base
else:
    _Base = object

# The modules whose statements leave no state in a session.
_STATELESS_MODULE = re.compile(
    r"django_ticker\..*|django\.db\.(models\.sql\.compiler|backends\.\w+\.(?!schema|creation)\w+)"
)
# A `Func` or `RawSQL` expression can change a session from inside an ORM statement.
_STATEFUL_SQL = ("set_config", "advisory_lock", "get_lock", ":=")
_IDENTIFYING_SETTINGS = ("ENGINE", "NAME", "USER", "HOST", "PORT")
# Building a connection object and refilling its caches costs as much as a query, so each is
# reused, by alias, once its attributes have been restored.
_spare_connections: dict[str, list[JobConnection]] = {}


class SessionUse(IntEnum):
    """The most that has been done to a session, which decides what `release_session()` does."""

    # ORM statements only. Another job may use the session as it is.
    STATELESS = auto()
    # Set-up that is repeated on each connect or statement. It is reset for another job.
    SETUP = auto()
    # Raw SQL or a server-side cursor. The job keeps the session, which is reset at its end.
    RAW_SQL = auto()
    # The driver's connection was used directly, or has failed. It is closed at the job's end.
    DRIVER = auto()


class JobConnection(_Base):
    """Mixed into a backend's `DatabaseWrapper`. An instance belongs to one job at a time."""

    backend_class: Any
    before_connect: Callable[[], None]
    # The project's settings for the alias, and this object's attributes, when it was created.
    _source_settings: dict[str, Any]
    _initial_attributes: dict[str, Any]
    _mutable_names: list[str]

    _driver_connection: Any = None
    _session: PooledSession | None = None
    _session_use = SessionUse.STATELESS
    _is_connecting = False
    _chunked_cursors: tuple[Any, ...] = ()

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        # `connection_created` receivers filter on this, and Django copies connections with it.
        return self.backend_class

    @property
    def connection(self) -> Any:
        caller = compat.get_caller_module_name(1) or ""
        if self._driver_connection is not None and not _is_backend_code(self.backend_class, caller):
            self._record_use(SessionUse.DRIVER)
        return self._driver_connection

    @connection.setter
    def connection(self, driver_connection: Any) -> None:
        self._driver_connection = driver_connection

    def cursor(self) -> Any:
        is_stateless = _is_stateless_module(compat.get_caller_module_name(1) or "")
        cursor = super().cursor()
        if not is_stateless:
            self._record_use(SessionUse.RAW_SQL)
        elif len(self.execute_wrappers) > 1 and self._has_project_wrappers():
            self._record_use(SessionUse.SETUP)
        return cursor

    def chunked_cursor(self) -> Any:
        cursor = super().chunked_cursor()
        self._record_use(SessionUse.RAW_SQL)
        self._chunked_cursors = (*self._get_open_cursors(), cursor)
        return cursor

    def disable_constraint_checking(self) -> bool:
        self.ensure_connection()
        self._record_use(SessionUse.RAW_SQL)
        return super().disable_constraint_checking()

    def copy(self, alias: str | None = None) -> Any:
        return self.backend_class(deepcopy(self.settings_dict), alias or self.alias)

    def connect(self) -> None:
        self.before_connect()
        session = self._session = self._take_session()
        if session and session.last_user is self.before_connect:
            self._driver_connection = session.driver_connection
            return
        if session and session.needs_reset and not self._reset(session):
            session.close()
            session = self._session = None
        # A backend's cursors may run statements of their own, as those of django-tenants do.
        has_setup = _is_overridden(self.backend_class, "cursor", "_cursor")
        self._session_use = SessionUse.SETUP if has_setup else SessionUse.STATELESS
        self._is_connecting = True
        try:
            super().connect()
        except BaseException:
            self._session_use = SessionUse.DRIVER
            raise
        finally:
            self._is_connecting = False

    def get_new_connection(self, conn_params: Any) -> Any:
        if self._session is None:
            driver_connection = super().get_new_connection(conn_params)
            isolation_level = getattr(self, "isolation_level", None)
            self._session = PooledSession(driver_connection, self._get_key(), isolation_level)
        self.isolation_level = self._session.isolation_level  # PostgreSQL sets it on opening only.
        return self._session.driver_connection

    def init_connection_state(self) -> None:
        if self._session and not self._session.is_initialized:
            super().init_connection_state()
            self._session.is_initialized = True

    @property
    def is_pinned(self) -> bool:
        """Whether the job must keep its session until a later call."""
        if self._driver_connection is None:
            return False
        return self._session_use > SessionUse.SETUP or self.in_atomic_block or not self.autocommit

    def release_session(self) -> bool:
        """Return the session to the pool or close it. Return whether a transaction was open."""
        if self._driver_connection is None or (session := self._session) is None:
            return self.in_atomic_block
        has_transaction = self.in_atomic_block
        is_reusable = self._session_use < SessionUse.DRIVER and not self._get_open_cursors()
        session.needs_reset = self._session_use == SessionUse.SETUP
        session.last_user = self.before_connect
        if self.is_pinned and not has_transaction:
            with suppress(Exception):  # The job may have closed the driver's connection.
                has_transaction = pool.call_with_timeout(
                    session, get_session(self).is_in_transaction
                )
            session.last_user = None
            is_reusable = is_reusable and self.autocommit and not has_transaction
            is_reusable = is_reusable and self._reset(session)
        self._driver_connection = self._session = None
        self.close()  # A subclass may have cached something about the session.
        if is_reusable and not has_transaction:
            pool.put(session)
        else:
            session.close()
        return has_transaction

    def recycle(self) -> None:
        """Undo every change to this object, after `release_session()`, and keep it for reuse."""
        # An abandoned iterator may still close its cursor, whose name this object would reuse.
        if self._chunked_cursors or self._get_key() != _get_key(self.alias, self._source_settings):
            return
        attributes = vars(self)
        cached_names = _get_cached_names(self.backend_class).intersection(attributes)
        self._initial_attributes |= {name: attributes[name] for name in cached_names}
        self._restore_attributes()
        _spare_connections.setdefault(self.alias, []).append(self)

    def _restore_attributes(self) -> None:
        initial = self._initial_attributes
        self.__dict__ = initial | {name: initial[name].copy() for name in self._mutable_names}
        self.settings_dict["OPTIONS"] = self.settings_dict["OPTIONS"].copy()

    def _reset(self, session: PooledSession) -> bool:
        session.is_initialized = False
        if _is_overridden(self.backend_class, "get_new_connection"):
            return False  # Its set-up can be repeated only on a new session.
        reset_state = partial(get_session(self).reset_state, session.driver_connection)
        return pool.call_with_timeout(session, reset_state)

    def _take_session(self) -> PooledSession | None:
        operations = get_session(self)
        while session := pool.take(self._get_key(), self.before_connect):
            driver, idle_seconds = session.driver_connection, time.monotonic() - session.idle_since
            if operations.is_reusable(driver) and (
                not operations.needs_ping(driver, idle_seconds)
                or pool.call_with_timeout(session, partial(operations.ping_server, driver))
            ):
                return session
            session.close()
        return None

    def _get_key(self) -> object:
        return _get_key(self.alias, self.settings_dict)

    def _has_project_wrappers(self) -> bool:
        """Whether an execute wrapper is installed that may add statements of its own."""
        modules = (str(getattr(wrapper, "__module__", "")) for wrapper in self.execute_wrappers)
        return not all(map(_is_stateless_module, modules))

    def _get_open_cursors(self) -> list[Any]:
        return [cursor for cursor in self._chunked_cursors if not getattr(cursor, "closed", True)]

    def _record_use(self, use: SessionUse) -> None:
        self._session_use = max(self._session_use, SessionUse.SETUP if self._is_connecting else use)

    def _inspect_statement(self, execute: Callable[..., Any], sql: Any, *args: Any) -> Any:
        if self._session_use < SessionUse.RAW_SQL:
            text = str(sql).lower()
            if any(marker in text for marker in _STATEFUL_SQL):
                self._record_use(SessionUse.RAW_SQL)
        try:
            return execute(sql, *args)
        except DatabaseError as error:
            if classify_error(error) == ErrorKind.UNAVAILABLE:
                self._session_use = SessionUse.DRIVER  # It may lead to a demoted primary.
            raise


def get_job_connection(alias: str, before_connect: Callable[[], None]) -> JobConnection:
    """Return an unconnected `JobConnection`, which calls `before_connect` to take a session.

    `before_connect` also identifies the job, so it must be a new object for each.
    """
    # Django's pool would add a second, smaller bound, and it doesn't reset sessions.
    settings = connections.settings[alias]
    settings = settings | {"OPTIONS": settings["OPTIONS"].copy()}
    settings["OPTIONS"].pop("pool", None)
    try:
        connection = _spare_connections[alias].pop()
    except LookupError:
        connection = None
    if connection is None or connection._source_settings != settings:
        connection = _create_connection(alias, settings)
    connection.before_connect = before_connect
    return connection


def _create_connection(alias: str, settings: dict[str, Any]) -> JobConnection:
    connection = _get_connection_class(settings["ENGINE"])(settings.copy(), alias)
    connection.inc_thread_sharing()  # An async job uses it on the loop and on its own thread.
    connection.execute_wrappers.append(connection._inspect_statement)
    connection._source_settings = settings
    attributes = connection._initial_attributes = vars(connection)
    connection._mutable_names = [
        name for name, value in attributes.items() if type(value) in (dict, list, set, deque)
    ]
    connection._mutable_names.remove("_initial_attributes")
    connection._restore_attributes()
    return connection


def _get_key(alias: str, settings: dict[str, Any]) -> object:
    return alias, *map(settings.get, _IDENTIFYING_SETTINGS), settings["OPTIONS"].copy()


@cache
def _get_connection_class(engine: str) -> type[JobConnection]:
    backend_class = load_backend(engine).DatabaseWrapper
    namespace = {"backend_class": backend_class}
    return type(backend_class.__name__, (JobConnection, backend_class), namespace)


@cache
def _get_cached_names(backend_class: type) -> frozenset[str]:
    names = {
        name
        for base in backend_class.__mro__
        if base.__module__.startswith("django.")
        for name, value in vars(base).items()
        if isinstance(value, cached_property)
    }
    return frozenset({*names, "ticker_dialect"})


@cache
def _is_overridden(backend_class: type, *method_names: str) -> bool:
    bases = (base for base in backend_class.__mro__ if not base.__module__.startswith("django."))
    return any(name in vars(base) for base in bases for name in method_names)


@cache
def _is_stateless_module(module_name: str) -> bool:
    return _STATELESS_MODULE.fullmatch(module_name) is not None


@cache
def _is_backend_code(backend_class: type, module_name: str) -> bool:
    return module_name.startswith(("django.db.", "django.contrib.", "django_ticker.")) or any(
        base.__module__ == module_name for base in backend_class.__mro__
    )
