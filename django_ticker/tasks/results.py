"""Converts a job to a `TaskResult`."""

from collections.abc import Sequence
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

from django.tasks import TaskResult, TaskResultStatus
from django.tasks.base import TaskError

from django_ticker import compat
from django_ticker.choices import Result, Status
from django_ticker.exceptions import ResultNotStored
from django_ticker.jobs.results import get_result_error
from django_ticker.models import Attempt, Job
from django_ticker.registry import registry
from django_ticker.tasks.spec import TaskSpec

_STATUSES: dict[str, TaskResultStatus] = {
    Status.RUNNING: TaskResultStatus.RUNNING,
    Status.SUCCEEDED: TaskResultStatus.SUCCESSFUL,
    Status.SKIPPED: TaskResultStatus.SUCCESSFUL,
    Status.FAILED: TaskResultStatus.FAILED,
    Status.CANCELLED: TaskResultStatus.FAILED,
}
# The key in `Job.metadata` of the backend's alias and the count of positional arguments.
METADATA_KEY = "django.tasks"


class _TickerTaskError(TaskError):
    @property
    def exception_class(self) -> type[BaseException]:
        """Unlike Django's, this resolves a nested class, such as a model's `DoesNotExist`."""
        resolved = resolve_name(self.exception_class_path)
        if isinstance(resolved, type) and issubclass(resolved, BaseException):
            return resolved
        return super().exception_class


class TickerTaskResult(TaskResult):  # type: ignore[type-arg]
    """A result whose `return_value` raises `ResultNotStored` if the value was not stored."""

    @property
    def return_value(self) -> Any:
        # The error is held as the value, so that `refresh()` copies it.
        if isinstance(value := super().return_value, ResultNotStored):
            raise ResultNotStored(*value.args)
        return value


def build_task_result(job: Job) -> Any:
    if not isinstance(spec := registry.find_function(job.function), TaskSpec):
        return None
    fields = get_result_fields(job, spec, list(job.attempt_logs.all()) if job.claims else ())
    # Enqueueing without `run_after` stores the same instant in both fields.
    is_deferred = METADATA_KEY in job.metadata and job.scheduled_for != job.created_at
    task = replace(
        spec.task,
        **spec.get_queue_fields(job.queue_name, job.priority),
        run_after=job.scheduled_for if is_deferred else None,
        backend=fields["backend"],
    )
    result = TickerTaskResult(task=task, **fields)
    error = get_result_error(job.pk, job.status, job.reason)
    object.__setattr__(result, compat.TASK_RETURN_VALUE_FIELD, error or job.return_value)
    return result


def get_result_fields(job: Job, spec: TaskSpec, attempts: Sequence[Attempt]) -> dict[str, Any]:
    call = job.metadata.get(METADATA_KEY, {})
    args, kwargs = spec.signature.unbind(job.arguments, call.get("positional", 0))
    errors = [
        _TickerTaskError(exception_class_path=path, traceback=attempt.traceback or attempt.error)
        for attempt in attempts
        if (path := attempt.exception_class)
    ]
    worker_ids = [attempt.worker for attempt in attempts if attempt.result != Result.SNOOZED]
    has_attempt_row = any(attempt.claim == job.claims for attempt in attempts)
    if job.started_at and job.status in _STATUSES and not has_attempt_row:
        worker_ids.append(str(job.worker_id))
    return {
        "id": str(job.pk),
        "status": _STATUSES.get(job.status, TaskResultStatus.READY),
        "enqueued_at": job.created_at,
        "started_at": attempts[0].started_at if attempts else job.started_at,
        "last_attempted_at": job.started_at,
        "finished_at": job.finished_at,
        "args": args,
        "kwargs": kwargs,
        "backend": call.get("backend", spec.task.backend),
        "errors": errors,
        "worker_ids": worker_ids,
    }
