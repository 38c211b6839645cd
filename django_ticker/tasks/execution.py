"""Wraps a task as a job function, which passes its `TaskContext` and sends Django's signals."""

import dataclasses
import inspect
import logging
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from asgiref.sync import sync_to_async
from django.conf import settings
from django.dispatch import Signal
from django.tasks import TaskContext, TaskResult, TaskResultStatus, task_backends
from django.tasks.signals import log_task_finished, log_task_started, task_finished, task_started
from django.utils.json import normalize_json
from django.utils.log import RequireDebugTrue

from django_ticker import compat, signals
from django_ticker.context import Context, current_context
from django_ticker.models import Job
from django_ticker.tasks.results import TickerTaskResult, build_task_result

_LOGGING_RECEIVER_IDS = {id(log_task_started), id(log_task_finished)}
_RESULT_FIELDS = [field.name for field in dataclasses.fields(TaskResult)]
_NO_JOB = Context()
_task_logger = logging.getLogger("django.tasks")


def _has_project_receivers(signal: Signal) -> bool:
    """Django's own receivers only log a result's id, path and status, and need no query."""
    return not _LOGGING_RECEIVER_IDS.issuperset(compat.get_receiver_ids(signal))


def _is_info_discarded() -> bool:
    """Whether no handler would emit the records of Django's receivers, as by its defaults."""
    if not _task_logger.isEnabledFor(logging.INFO):
        return True
    if _task_logger.filters:
        return False
    logger: logging.Logger | None = _task_logger
    while logger:
        for handler in logger.handlers:
            needs_debug = handler.filters and type(handler.filters[0]) is RequireDebugTrue
            if handler.level <= logging.INFO and (not needs_debug or settings.DEBUG):
                return False
        logger = logger.parent if logger.propagate else None
    return True


class _RunningResult(TickerTaskResult):
    """Loads the job on the first access to a field that was not passed to `__init__`."""

    def __init__(self, status: TaskResultStatus, **fields: Any) -> None:
        self._context: Any
        context = current_context.get()
        for name, value in {"id": str(context.job_id), "status": status, **fields}.items():
            object.__setattr__(self, name, value)
        object.__setattr__(self, "_context", context)

    def __getattr__(self, name: str) -> Any:
        if name not in _RESULT_FIELDS:
            raise AttributeError(name)
        runner, job_id = self._context.runner, self._context.job_id
        stored = runner.run_query(lambda: build_task_result(Job.objects.get(pk=job_id)))
        for field in _RESULT_FIELDS:
            try:
                object.__getattribute__(self, field)
            except AttributeError:
                object.__setattr__(self, field, getattr(stored, field))
        return getattr(stored, name)


def build_job_function(task: Any) -> Callable[..., Any]:
    def send_signal(signal: Signal, result: _RunningResult) -> None:
        with current_context.set(_NO_JOB):  # Keep Django's log records out of the job's log.
            signals.send_signal(signal, type(task_backends[task.backend]), task_result=result)

    def start_task(args: tuple[Any, ...]) -> tuple[_RunningResult, tuple[Any, ...]]:
        # `task` has the declared options. Reading the enqueued options needs a query.
        loads_task = task.takes_context or _has_project_receivers(task_started)
        result = _RunningResult(TaskResultStatus.RUNNING, **{} if loads_task else {"task": task})
        send_signal(task_started, result)
        return result, (TaskContext(task_result=result), *args) if task.takes_context else args

    def finish_task(value: object) -> None:
        fields = {"task": task, compat.TASK_RETURN_VALUE_FIELD: value}
        send_signal(task_finished, _RunningResult(TaskResultStatus.SUCCESSFUL, **fields))

    # Building a log record that is then discarded takes longer than the rest of a job.
    def is_start_observed() -> bool:
        return (
            task.takes_context or _has_project_receivers(task_started) or not _is_info_discarded()
        )

    def is_finish_only_logged() -> bool:
        """If the project has receivers, `send_task_finished` sends the signal after the commit."""
        return not (_is_info_discarded() or _has_project_receivers(task_finished))

    def run_task(*args: Any, **kwargs: Any) -> object:
        if is_start_observed():
            _, args = start_task(args)
        value = normalize_json(task.func(*args, **kwargs))
        if is_finish_only_logged():
            finish_task(value)
        return value

    async def run_async_task(*args: Any, **kwargs: Any) -> object:
        if is_start_observed():
            result, args = await sync_to_async(start_task)(args)
            if task.takes_context:  # Load the lazy fields outside the event loop.
                await sync_to_async(lambda: result.worker_ids)()
        value = normalize_json(await task.func(*args, **kwargs))
        if is_finish_only_logged():
            await sync_to_async(finish_task)(value)
        return value

    return wraps(task.func)(run_async_task if inspect.iscoroutinefunction(task.func) else run_task)


def send_task_finished(job: Job, exception: BaseException | None = None, **details: Any) -> None:
    """Send `task_finished` for an outcome that has been committed."""
    if details.get("will_retry") or not (result := build_task_result(job)):
        return None
    sender = type(task_backends[result.backend])
    if exception is None:
        return signals.send_signal(task_finished, sender, task_result=result)
    try:
        raise exception  # Receivers expect to find it in `sys.exc_info()`.
    except BaseException:
        return signals.send_signal(task_finished, sender, task_result=result)


# A connected receiver would make workers reload every succeeded job. A relay is conditional.
signals.conditional_receivers[signals.ticker_finished] = signals.ConditionalReceiver(
    send_task_finished, partial(_has_project_receivers, task_finished)
)
