"""Runs one attempt: middleware, `ticker_started`, and the function, in a transaction if `atomic`.

Call `run_attempt` or `run_async_attempt` in a new `contextvars.Context`. Neither raises.
"""

import asyncio
import inspect
import json
import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from asgiref.sync import async_to_sync, sync_to_async
from django import db
from django.db import transaction

from django_ticker import clock, compat, signals
from django_ticker.context import current_context
from django_ticker.db import get_dialect
from django_ticker.db.errors import is_read_only, is_transient
from django_ticker.db.sqlite_write_lock import hold_write_lock
from django_ticker.exceptions import JobCancelled, JobStopped, JobTimeout
from django_ticker.execution import reports
from django_ticker.execution.context import JobContext
from django_ticker.jobs.complete import store_report
from django_ticker.jobs.outcomes import Report, build_interrupted_outcome
from django_ticker.models import Job
from django_ticker.registry import get_middleware_hooks

logger = logging.getLogger("django_ticker")

_decode_json = json.JSONDecoder().decode  # Without the option checks of `json.loads`.
_OPEN_TRANSACTION_MESSAGE = "The function left a transaction open, which was rolled back."


class _ClaimLostError(Exception):
    """Rolls back the transaction of an atomic job whose claim is no longer valid."""


def run_attempt(context: JobContext) -> Report:
    started = clock.get_timestamp()
    try:
        if _begin_attempt(context):
            with _enter_middleware(job := _load_job(context)):
                signals.send_signal(signals.ticker_started, Job, job=job)
                report = _run_function(context, started)
        else:
            report = _run_function(context, started)
    except BaseException as error:
        context.runner.release_connections()
        return reports.build_error_outcome(context, started, error)
    if context.runner.release_connections() and not context.spec.atomic:
        open_error = transaction.TransactionManagementError(_OPEN_TRANSACTION_MESSAGE)
        return reports.build_error_outcome(context, started, open_error)
    return report


async def run_async_attempt(
    context: JobContext, release_connections: Callable[[], Awaitable[bool]] | None = None
) -> Report:
    """`release_connections` returns whether the job left a transaction open."""
    started = clock.get_timestamp()
    try:
        if _begin_attempt(context):
            is_loaded = context.job_loader.has_loaded(context.claim)
            job = _load_job(context) if is_loaded else await sync_to_async(_load_job)(context)
            with _enter_middleware(job):
                if compat.is_connected(signals.ticker_started):
                    await sync_to_async(signals.send_signal)(signals.ticker_started, Job, job=job)
                value = await _await_function(context)
        else:
            value = await _await_function(context)
        if release_connections and await release_connections():
            raise transaction.TransactionManagementError(_OPEN_TRANSACTION_MESSAGE)
        return reports.build_return_report(context, started, value)
    except BaseException as error:
        if release_connections:
            with suppress(asyncio.CancelledError):
                await release_connections()
        if isinstance(error, asyncio.CancelledError) and context.cancelled:
            error = JobCancelled()
        elif isinstance(error, asyncio.CancelledError) and context.runner.is_stop_forced:
            error = JobStopped()
        return reports.build_error_outcome(context, started, error)


def _begin_attempt(context: JobContext) -> bool:
    """Activate `context`, and return whether middleware or a receiver needs the `Job` instance."""
    current_context.set(context)
    if context.runner.cancelled_keys and context.cancelled:
        raise JobCancelled
    return compat.is_connected(signals.ticker_started) or bool(get_middleware_hooks("around"))


def _load_job(context: JobContext) -> Job:
    try:
        return context.job_loader.pop_job(context.claim)
    except (db.Error, KeyError) as error:
        raise reports.NotStartedError from error


def _enter_middleware(job: Job) -> ExitStack:
    """Middleware receives the function's exception, but cannot suppress it."""
    with ExitStack() as stack:
        for around in get_middleware_hooks("around"):
            manager = around(job)
            manager.__enter__()
            stack.push(lambda *exc_info, manager=manager: manager.__exit__(*exc_info) and None)
        return stack.pop_all()


def _run_function(context: JobContext, started: float) -> Report:
    if context.spec.atomic:
        return _run_in_transaction(context, started)
    return reports.build_return_report(context, started, _call_function(context))


def _call_function(context: JobContext) -> object:
    claim, spec = context.claim, context.spec
    args, kwargs = _decode_arguments(context, claim.arguments or _read_arguments(context))
    if not (claim.timeout or spec.timeout):
        return _call_and_await(spec.function, args, kwargs)
    call = partial(_call_and_await, spec.function, args, kwargs)
    return context.runner.call_with_timeout(context, call, spec.get_timeout(claim.timeout) or 0)


def _call_and_await(function: Callable[..., object], args: Any, kwargs: Any) -> object:
    value = function(*args, **kwargs)
    # A sync wrapper around an async function returns a coroutine that has not started.
    if value is not None and inspect.isawaitable(value):
        return async_to_sync(asyncio.wait_for)(value, timeout=None)
    return value


async def _await_function(context: JobContext) -> object:
    arguments = context.claim.arguments or await sync_to_async(_read_arguments)(context)
    args, kwargs = _decode_arguments(context, arguments)
    if (timeout := context.spec.get_timeout(context.claim.timeout)) is None:
        return await context.spec.function(*args, **kwargs)
    context.runner.start_timer(context, timeout)
    try:
        async with asyncio.timeout(timeout) as timer:
            value = await context.spec.function(*args, **kwargs)
    except TimeoutError as error:
        if timer.expired():
            raise JobTimeout.from_seconds(timeout) from error.__cause__
        raise
    # The function blocked the loop past its timeout, so that nothing could cancel it.
    if not timer.expired() and asyncio.get_running_loop().time() > (timer.when() or math.inf):
        raise JobTimeout.from_seconds(timeout)
    return value


def _read_arguments(context: JobContext) -> str:
    """Read the arguments that were too large for the claim."""
    try:
        return get_dialect().read_arguments(context.claim.job_id)
    except (db.Error, IndexError) as error:
        raise reports.NotStartedError from error


def _decode_arguments(context: JobContext, text: str) -> tuple[Sequence[object], dict[str, Any]]:
    return context.spec.signature.decode(_decode_json(text), context.claim.positional_count)


def _run_in_transaction(context: JobContext, started: float) -> Report:
    """Commit the function's writes and the job's outcome together."""
    connection, worker = get_dialect().connection, context.runner.worker
    commits: list[bool] = []
    read_only_errors: list[Exception] = []
    has_returned = False

    def record_read_only_error(execute: Callable[..., object], *args: object) -> object:
        try:
            return execute(*args)
        except db.Error as error:
            if is_read_only(error):
                read_only_errors.append(error)
            raise

    try:
        with ExitStack() as stack:
            release_write_lock = stack.enter_context(hold_write_lock(connection))
            try:
                stack.enter_context(transaction.atomic(connection.alias))
            except db.Error as error:
                raise reports.NotStartedError from error
            stack.enter_context(connection.execute_wrapper(record_read_only_error))
            session = connection.connection
            transaction.on_commit(lambda: commits.append(True), connection.alias)
            transaction.on_commit(release_write_lock, connection.alias)
            callback_count = compat.count_commit_callbacks(connection)
            depth = compat.get_atomic_depth(connection)
            report = reports.build_return_report(context, started, _call_function(context))
            if compat.get_atomic_depth(connection) != depth:
                raise transaction.TransactionManagementError(_OPEN_TRANSACTION_MESSAGE)
            has_returned = True
            # Django drops the callbacks after one that raises, so the function's own go last.
            with compat.defer_commit_callbacks(connection, callback_count):
                is_stored = store_report(report, worker, clock.now(), may_fail=False)
            if not is_stored:
                raise _ClaimLostError
    except _ClaimLostError:
        pass  # Another worker owns the job now.
    except Exception as error:
        if commits:
            logger.exception("An on_commit callback of job %s raised.", context.job_id)
        elif is_transient(error) and (
            has_returned
            or error in read_only_errors
            or connection.connection is not session
            or not connection.is_usable()
        ):
            # The database, not the function, caused the error, so the job does not fail.
            # If the commit did succeed, the claim is no longer valid and this outcome is discarded.
            cause = f"The database could not commit it: {reports.build_failure(error).error}"
            finished = clock.get_timestamp()
            return build_interrupted_outcome(context.claim.key, started, finished, cause)
        else:
            raise
    return reports.build_outcome(context, started, is_stored=True)
