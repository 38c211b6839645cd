"""The threads that run users' code in an executor."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from django_ticker.execution.connections import ConnectionScope, thread_state

logger = logging.getLogger("django_ticker")


def clear_connections() -> bool:
    """Release this thread's connections. Return whether one had an open transaction."""
    return (scope := thread_state.scope) is not None and scope.clear()


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Jobs would hang if this work stopped. Once the process has ended, they are run again."""
    try:
        yield
    except BaseException:
        try:
            logger.exception("An executor has failed.")
        finally:
            os._exit(1)


def start_thread(name: str, target: Callable[..., object], *args: object) -> None:
    threading.Thread(
        target=exit_on_error()(target), args=args, name=f"ticker-{name}", daemon=True
    ).start()


class ScopedThreadPool(ThreadPoolExecutor):
    """Gives each call its own connections, which are released when it returns."""

    def __init__(self, name: str, max_workers: int | None = 1) -> None:
        super().__init__(max_workers, f"ticker-{name}")

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def call_in_scope() -> Any:
            scope = thread_state.scope = ConnectionScope()
            try:
                return fn(*args, **kwargs)
            finally:
                scope.clear()

        return super().submit(call_in_scope)
