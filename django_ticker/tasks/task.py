"""Registers tasks as functions, when they are defined or when a stored job names one."""

import logging
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import lru_cache, partial
from importlib import import_module
from typing import Any

from django.tasks import Task

from django_ticker.declaration_checks import find_outer_decorator_problems
from django_ticker.registry import registry
from django_ticker.tasks.execution import build_job_function
from django_ticker.tasks.spec import TaskSpec
from django_ticker.text import to_single_line

logger = logging.getLogger("django_ticker")


@dataclass(frozen=True, slots=True, kw_only=True, init=False)
class TickerTask(Task):  # type: ignore[type-arg]
    """What `@task` returns. It also accepts `cron` and the options of `@ticker_function`."""

    options: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def __init__(self, *, options: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        task_fields = {f.name: kwargs.pop(f.name) for f in fields(Task) if f.name in kwargs}
        object.__setattr__(self, "options", kwargs if options is None else options)
        Task.__init__(self, **task_fields)
        register_task(self)

    @property
    def ticker_name(self) -> str:
        return self.module_path


def register_task(task: Any) -> TaskSpec:
    name, registered = task.module_path, registry.functions.get(task.module_path)
    if isinstance(registered, TaskSpec) and registered.task.func is task.func:
        return registered
    declared = {"queue_name": task.queue_name, "priority": task.priority}
    declared.update(getattr(task, "options", {}))
    cron = declared.pop("cron", None)
    build_spec = partial(TaskSpec, task=task)
    spec = registry.declare_function(build_spec, name, build_job_function(task), cron, declared)
    check = partial(find_outer_decorator_problems, name, task.func, task, "@task")
    registry.deferred_checks.append(check)
    return spec


@lru_cache(maxsize=1000)
def find_task(name: str) -> None:
    """Import and register the `Task` at the dotted path `name`. Ignore any other object."""
    parts = name.split(".")
    if parts[0] not in sys.stdlib_module_names and not any(part.startswith("__") for part in parts):
        module_name, _, attribute = name.rpartition(".")
        try:
            task = (
                getattr(import_module(module_name), attribute, None)
                if all(parts) and module_name
                else None
            )
            if isinstance(task, Task) and task.module_path == name:
                register_task(task)
        except (Exception, SystemExit) as error:
            is_absent = isinstance(error, ModuleNotFoundError) and name.startswith(f"{error.name}.")
            if not is_absent:
                logger.exception("Task %s can't be imported.", to_single_line(name))
