"""`schedule`: a fluent API that declares crons in a `tickers.py`."""

import inspect
from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import replace
from datetime import time
from functools import wraps
from typing import Any, Self, Unpack

from django.core import management

from django_ticker.choices import Catchup, Overlap
from django_ticker.cron import Cron, Frequency
from django_ticker.declaration_checks import format_outer_decorator_problem
from django_ticker.decorators import TickerFunction
from django_ticker.exceptions import TickerValidationError, format_suggestion
from django_ticker.options import CRON_OPTIONS, JOB_OPTIONS, DeclarationOptions, read_option
from django_ticker.registry import CronSpec, FunctionSpec, registry, select_function_options
from django_ticker.scheduling.commands import run_scheduled_command
from django_ticker.text import format_value


class ScheduleEntry:
    """A declared cron. Each method modifies the entry and returns it, so calls can be chained."""

    is_command = False

    def __init__(self, name: str, fields: dict[str, Any], *, owns_function: bool) -> None:
        self.name = name
        self._fields = fields
        self._owns_function = owns_function
        registry.add_cron(CronSpec(name, fields))

    def repeat(
        self,
        when: Frequency | Cron | str,
        at: str | int | time | None = None,
        *,
        day: str | int | None = None,
    ) -> Self:
        """Set the schedule: an expression, a `Cron`, or a `Frequency` with its `at` and `day`."""
        try:
            if isinstance(when, Frequency):
                when = when.at(at, day=day)
            elif at is not None or day is not None:
                raise TickerValidationError(f"at and day require a Frequency, got {when!r}.")
        except TickerValidationError as error:
            registry.problems.append(f"{self.name}: {error}")
            registry.crons.pop(self.name, None)
            return self
        return self._set_fields(expression=when)

    def lock(self) -> Self:
        """Skip a slot while an earlier occurrence is unfinished. Sets `overlap` to `SKIP`."""
        return self.using(overlap=Overlap.SKIP)

    def recover(self, catchup: Catchup | str = Catchup.ONCE) -> Self:
        """Set `catchup`, which selects the missed slots that run after downtime."""
        return self.using(catchup=catchup)

    def using(self, **options: Unpack[DeclarationOptions]) -> Self:
        """Set options of `ticker_function`. Raises `TickerValidationError` for an invalid one.

        Per-function options, such as `atomic`, require a target that is not already registered.
        """
        parsed = registry.read_declaration(self.name, options)
        fields = {key: parsed.pop(key) for key in (*CRON_OPTIONS, *JOB_OPTIONS) if key in parsed}
        if parsed and not self._owns_function:
            raise TickerValidationError(
                f"{self.name}: {min(parsed)} applies to every job of a function. "
                f"Set it where {self._fields['function']} is declared."
            )
        if self.is_command and parsed.get("isolated") is False:
            raise TickerValidationError(
                f"{self.name}: A command always runs isolated. Remove isolated=False."
            )
        if parsed:
            spec = registry.functions[self.name]
            registry.functions[self.name] = replace(spec, **select_function_options(parsed))
        return self._set_fields(**fields)

    def _set_fields(self, **fields: Any) -> Self:
        self._fields = self._fields | fields
        if self.name in registry.crons:
            registry.crons[self.name] = CronSpec(self.name, self._fields)
        return self


class Schedule:
    """The type of `schedule`. Call `repeat()` on each entry that it returns."""

    def add(
        self, name: str, target: object, arguments: Mapping[str, Any] | None = None
    ) -> ScheduleEntry:
        """Declare the cron `name`, which calls `target` with the keyword `arguments`.

        `target` is a ticker function, a task, a callable, or a class with `__call__`, which is
        instantiated for each run. Raises `TickerValidationError` for any other target.
        """
        name = read_option("name", name)
        function = getattr(target, "ticker_name", None)
        if function is None:
            registry.add_function(_build_spec(name, target))
        fields = {"function": function or name, "arguments": arguments or {}}
        if isinstance(target, TickerFunction):
            fields |= {key: value for key, value in target.options.items() if key in JOB_OPTIONS}
        elif function and not hasattr(target, "get_backend"):
            # `functools.wraps` has copied `ticker_name` to a wrapper.
            registry.problems.append(format_outer_decorator_problem(name, "@ticker_function"))
        elif function and (spec := registry.functions.get(function)):  # A task, or its using().
            for key in ("queue_name", "priority"):
                if (value := getattr(target, key)) != getattr(spec, key):
                    fields[key] = value
        return ScheduleEntry(name, fields, owns_function=function is None)

    def command(
        self, name: str, command: str | management.BaseCommand, /, *args: Any, **options: Any
    ) -> ScheduleEntry:
        """Declare the cron `name`, which runs `call_command(command, *args, **options)`.

        It always runs isolated, since a command may change the state of its process.
        """

        def run_command() -> None:
            run_scheduled_command(command, args, options)

        registry.deferred_checks.append(
            lambda: _find_command_problems(name, command, args, options)
        )
        entry = self.add(name, run_command).using(isolated=True)
        entry.is_command = True
        return entry


def _find_command_problems(
    name: str, command: str | management.BaseCommand, args: Any, options: Any
) -> Iterator[str]:
    if isinstance(command, str):
        if (app := management.get_commands().get(command)) is None:
            hint = format_suggestion(command, management.get_commands())
            yield f"{name}: There is no command {command!r}.{hint}"
            return
        command = management.load_command_class(app, command)
    dry_run = copy(command)
    vars(dry_run)["execute"] = lambda *args, **options: None  # Only parses the arguments.
    try:
        management.call_command(dry_run, *args, **options)
    except (management.CommandError, TypeError) as error:
        yield f"{name}: {error}"


def _build_spec(name: str, target: Any) -> FunctionSpec:
    if hasattr(target, "get_backend"):  # A `django.tasks` task of another backend.
        if target.takes_context:
            raise TickerValidationError(f"{name}: takes_context=True requires TickerBackend.")
        return FunctionSpec(name=name, function=target.func)
    target_class = target if isinstance(target, type) else type(target)
    if not any("__call__" in vars(base) for base in target_class.__mro__):
        raise TickerValidationError(f"{name}: target must be callable, got {format_value(target)}.")
    if target is not target_class and not inspect.iscoroutinefunction(target_class.__call__):
        return FunctionSpec(name=name, function=target)

    def call_sync(*args: Any, **kwargs: Any) -> Any:
        return (target_class() if target is target_class else target)(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> object:
        return await call_sync(*args, **kwargs)

    method = target_class.__call__.__get__(object())  # Bound, so its signature omits `self`.
    adapter = wraps(method)(call_async if inspect.iscoroutinefunction(method) else call_sync)
    return FunctionSpec(name=name, function=adapter, adapted=method)


schedule = Schedule()
