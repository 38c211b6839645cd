"""The backend class, which enqueues tasks and reads their results."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any
from uuid import UUID

from django.tasks.backends.base import BaseTaskBackend
from django.tasks.exceptions import TaskResultDoesNotExist
from django.tasks.signals import task_enqueued
from django.utils.json import normalize_json

from django_ticker import signals
from django_ticker.jobs.enqueue import enqueue_calls
from django_ticker.models import Job
from django_ticker.options import read_options
from django_ticker.registry import registry
from django_ticker.serialization.json_values import build_depth_error
from django_ticker.tasks import results
from django_ticker.tasks.discovery import import_task_modules
from django_ticker.tasks.execution import send_task_finished
from django_ticker.tasks.task import TickerTask, find_task, register_task

_TASK_OPTIONS = ("queue_name", "priority", "run_after")


class TickerBackend(BaseTaskBackend):
    """Stores each task as a job that `runticker` runs. Name it as a `BACKEND` in `TASKS`.

    `@task` then also accepts `cron` and the options of `@ticker_function`. Any queue name is
    accepted unless `QUEUES` is set.
    """

    task_class = TickerTask
    supports_defer = supports_async_task = supports_get_result = supports_priority = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, {"QUEUES": []} | params)  # Workers serve any queue.

    @staticmethod
    def install_ticker() -> None:
        """Connect receivers and import task modules. `AppConfig.ready()` calls this."""
        if find_task not in registry.finders:
            registry.finders.append(find_task)
            for signal in (signals.ticker_failed, signals.ticker_cancelled, signals.ticker_skipped):
                signal.connect(send_task_finished)
            import_task_modules()

    def enqueue(self, task: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Return a `TaskResult`. Raises `TickerValidationError` for invalid arguments."""
        self.validate_task(task)
        spec = register_task(task)
        try:
            call: Any = normalize_json([args, kwargs])
        except RecursionError:
            raise build_depth_error() from None
        arguments = spec.signature.bind(*call)
        options = read_options({name: getattr(task, name) for name in _TASK_OPTIONS})
        call_info = {"backend": self.alias, "positional": len(args)}
        options["metadata"] = {results.METADATA_KEY: call_info}
        positional_count = spec.signature.count_positional(args)
        (job,) = enqueue_calls(spec, options, [spec.signature.encode(arguments)], positional_count)
        fields = results.get_result_fields(job, spec, ())
        result: Any = results.TickerTaskResult(task=task, **fields)
        task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> Any:
        """Return the `TaskResult` for `result_id`, or raise `TaskResultDoesNotExist`."""
        with suppress(ValueError, Job.DoesNotExist):
            if result := results.build_task_result(Job.objects.get(pk=UUID(str(result_id)))):
                return result
        raise TaskResultDoesNotExist(result_id)
