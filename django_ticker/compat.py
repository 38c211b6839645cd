"""Every use of another package's private names. `tests/test_compat.py` fails when one changes."""

import atexit
import os
import subprocess
import sys
import weakref
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import Any

from asgiref.sync import SyncToAsync
from django.db.models import Model, QuerySet
from django.db.models.base import ModelState
from django.db.transaction import Atomic
from django.dispatch import Signal

# The `logging.Logger` method that passes a record to each of its handlers.
LOGGER_DISPATCH_METHOD = "callHandlers"
# The `TaskResult` field behind `return_value`.
TASK_RETURN_VALUE_FIELD = "_return_value"

# Takes a stack depth. It is an alias, because a wrapper would add a frame to each query.
get_caller_module_name = sys._getframemodulename
run_exit_functions = atexit._run_exitfuncs


def skip_finalizers_at_exit() -> None:
    """Keep the existing `weakref.finalize` callbacks from running when this process exits."""
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False


def get_interpreter_flags() -> list[str]:
    return subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined,no-any-return]


def get_python_without_launcher() -> tuple[str, dict[str, str]]:
    """Return an executable and its environment. A Windows venv's own starts a second process."""
    if sys.platform == "win32" and sys.prefix != sys.base_prefix:
        return sys._base_executable, os.environ | {"__PYVENV_LAUNCHER__": sys.executable}
    return sys.executable, dict(os.environ)


def set_default_sync_executor(executor: Executor) -> None:
    """Set the executor that `sync_to_async` uses outside any thread-sensitive context."""
    SyncToAsync.single_thread_executor = executor  # type: ignore[assignment]


def get_thread_target(thread: object) -> object:
    """Return the callable that a running `Thread` was given, if any."""
    return getattr(thread, "_target", None)


def is_connected(signal: Signal) -> bool:
    """Unlike `has_listeners()`, this counts receivers of any sender, and takes no lock."""
    return bool(signal.receivers)


def get_receiver_ids(signal: Signal) -> list[object]:
    """Return each receiver's `dispatch_uid`, or else its `id()`."""
    return [entry[0][0] for entry in signal.receivers]


def build_stored_instance[M: Model](model: type[M], values: dict[str, Any], alias: str) -> M:
    """Return an instance whose `__dict__` is `values`, without the cost of `Model.__init__`."""
    instance, state = model.__new__(model), ModelState()
    state.db, state.adding = alias, False
    values["_state"] = state
    instance.__dict__ = values
    return instance


def delete_without_cascade(rows: QuerySet[Any]) -> None:
    rows._raw_delete(rows.db)


def get_explicit_alias(rows: Any) -> str | None:
    """Return the alias that was passed to the QuerySet's `using()`, if any."""
    return rows._db  # type: ignore[no-any-return]


def is_sliced(rows: QuerySet[Any]) -> bool:
    return rows.query.is_sliced


def get_filter_condition(rows: QuerySet[Any]) -> Any:
    """Return the QuerySet's filters as one expression, which is falsy if it has none."""
    return rows.query.where


def is_subquery(compiler: Any) -> bool:
    return bool(compiler.query.subquery)


def is_mariadb(connection: Any) -> bool:
    return bool(connection.mysql_is_mariadb)


def make_first_column_descending(statement: Any) -> None:
    """Change a schema editor's statement that creates an index or a unique constraint."""
    statement.parts["columns"].col_suffixes = ["DESC"]


def get_atomic_depth(connection: Any) -> int:
    return len(connection.savepoint_ids)


def allow_durable_blocks(block: Atomic) -> None:
    """Let `atomic(durable=True)` nest in `block`, as it can in a `TestCase`'s transaction."""
    block._from_testcase = True  # type: ignore[attr-defined]


def count_commit_callbacks(connection: Any) -> int:
    return len(connection.run_on_commit)


@contextmanager
def defer_commit_callbacks(connection: Any, start_index: int) -> Iterator[None]:
    """Move the `on_commit` callbacks from `start_index` on behind those that this block adds."""
    deferred = connection.run_on_commit[start_index:]
    del connection.run_on_commit[start_index:]
    yield
    connection.run_on_commit += deferred


class SchemaHooksMixin:
    """Gives drf-spectacular's `AutoSchema` two hooks that it has no public form of."""

    def get_field_keywords(self, field: Any) -> dict[str, Any]:
        raise NotImplementedError

    def get_extra_responses(self) -> dict[str, Any]:
        raise NotImplementedError

    def _map_serializer_field(self, field: Any, *args: Any, **kwargs: Any) -> Any:
        schema = super()._map_serializer_field(field, *args, **kwargs)  # type: ignore[misc]
        return schema | keywords if (keywords := self.get_field_keywords(field)) else schema

    def _get_response_bodies(self, direction: Any = "response") -> Any:
        return super()._get_response_bodies(direction) | self.get_extra_responses()  # type: ignore[misc]
