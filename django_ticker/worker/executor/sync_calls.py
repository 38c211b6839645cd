"""Runs the `sync_to_async` calls of async jobs, and so their ORM queries."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from django_ticker.execution.connections import (
    ConnectionLimit,
    ConnectionScope,
    task_scope,
    thread_state,
)
from django_ticker.worker.executor.threads import ScopedThreadPool

# How many async jobs may hold a session, for each one that may be running a query.
SESSIONS_PER_THREAD = 4


class AsyncJobScope(ConnectionScope):
    """An async job's connections, and the thread that makes its calls."""

    thread: ThreadPoolExecutor | None = None
    pending_calls: tuple[Future[Any], ...] = ()
    has_ended = False


class SyncCallExecutor(Executor):
    """Gives a job a thread of its own from its first call until it ends.

    On a shared thread, a call that waits for a row lock could block the job that holds the lock.
    """

    def __init__(self, max_queries: int, request_replacement: Callable[[], None]) -> None:
        self._max_queries, self._request_replacement = max_queries, request_replacement
        self._ended_scopes: list[AsyncJobScope] = []  # Each has a call that is still running.
        self._limit = ConnectionLimit(max_queries, SESSIONS_PER_THREAD * max_queries)
        self._idle_threads: list[ThreadPoolExecutor] = []
        # For calls that are not thread-sensitive, and for tasks that outlive their job.
        self.shared_threads = ScopedThreadPool("calls", max_workers=None)

    def start_job(self) -> None:
        """Give the current task, and those that it creates, a new scope."""
        task_scope.set(AsyncJobScope(self._limit))

    def submit[T](self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        if thread_state.scope:
            return nested_calls.submit(fn, *args, **kwargs)
        scope = task_scope.get()
        if not isinstance(scope, AsyncJobScope) or scope.has_ended:
            return self.shared_threads.submit(fn, *args, **kwargs)  # type: ignore[no-any-return]
        call = self._get_thread(scope).submit(_call_in_scope, scope, partial(fn, *args, **kwargs))
        scope.pending_calls = (*(each for each in scope.pending_calls if not each.done()), call)
        return call

    async def end_job(self) -> bool:
        """Release the current job's resources. Return whether it left a transaction open."""
        scope = task_scope.get()
        assert isinstance(scope, AsyncJobScope)
        if scope.has_ended:
            return False
        scope.has_ended = True
        if scope.thread is None and not scope.by_alias:
            return False
        thread, has_transaction = self._get_thread(scope), False
        if not all(call.done() for call in scope.pending_calls):
            self._abandon(scope, thread)
            return False
        if scope.has_sessions:
            clearing = asyncio.wrap_future(thread.submit(_call_in_scope, scope, scope.clear))
            has_transaction = await asyncio.shield(clearing)
        elif scope.nested_call is None:
            scope.clear()  # It has nothing to wait for.
        self._idle_threads.append(thread)
        return has_transaction

    def _abandon(self, scope: AsyncJobScope, thread: ThreadPoolExecutor) -> None:
        """Leave a call running, as after a timeout. Only ending the process can stop it."""
        self._limit.pin(scope)
        thread.submit(_call_in_scope, scope, scope.clear)
        thread.shutdown(wait=False)
        self._ended_scopes = [each for each in (*self._ended_scopes, scope) if each.has_sessions]
        if len(self._ended_scopes) >= 2 * self._max_queries:
            self._request_replacement()

    def _get_thread(self, scope: AsyncJobScope) -> ThreadPoolExecutor:
        if scope.thread is None:
            idle = self._idle_threads
            scope.thread = idle.pop() if idle else ThreadPoolExecutor(1, "ticker-call")
        return scope.thread


def _call_in_scope[T](scope: ConnectionScope, call: Callable[[], T]) -> T:
    thread_state.scope = scope
    try:
        return call()
    finally:
        scope.release_unpinned()
        thread_state.scope = None


class _NestedCallExecutor(Executor, threading.local):
    """For an event loop that a job starts on its own thread, as with `asyncio.run()`.

    Its calls run on a second thread, and use that job's connections.
    """

    def __init__(self) -> None:
        self._thread = ScopedThreadPool("nested-call")

    def submit[T](self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        if (scope := thread_state.scope) is None:
            return self._thread.submit(fn, *args, **kwargs)  # type: ignore[no-any-return]

        def call_in_scope() -> T:
            thread_state.scope = scope
            return fn(*args, **kwargs)

        call = scope.nested_call = self._thread.submit(call_in_scope)
        return call  # type: ignore[no-any-return]


nested_calls = _NestedCallExecutor()
