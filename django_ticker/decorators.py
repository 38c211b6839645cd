"""`@ticker_function` with the `TickerFunction` that it returns, and `@ticker_seeder`."""

import asyncio
import inspect
import logging
from annotationlib import Format
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial, update_wrapper
from typing import Any, Unpack, overload
from uuid import UUID

from asgiref.sync import async_to_sync

from django_ticker import clock
from django_ticker.cron import Cron, Frequency
from django_ticker.declaration_checks import find_outer_decorator_problems
from django_ticker.exceptions import TickerValidationError
from django_ticker.jobs.actions import cancel_by_key
from django_ticker.jobs.enqueue import enqueue_calls
from django_ticker.managers import build_async_method, cron_tickers, time_tickers
from django_ticker.models import TimeTicker
from django_ticker.options import DeclarationOptions, EnqueueOptions, read_option, read_options
from django_ticker.registry import FunctionSpec, registry
from django_ticker.serialization.wrappers import get_parameters
from django_ticker.template_safety import alters_data
from django_ticker.text import get_dotted_path
from django_ticker.validators import build_value_error
from django_ticker.workflows.builder import Chain, Step, enqueue_chains

logger = logging.getLogger("django_ticker")

_MANAGERS = {"time_tickers": time_tickers, "cron_tickers": cron_tickers}

type Calls = Iterable[Mapping[str, Any] | Chain]


class TickerFunction[**P, R]:
    """A registered function. `enqueue` stores a job; a direct call runs the function inline."""

    __qualname__: str

    def __init__(self, spec: FunctionSpec) -> None:
        update_wrapper(self, spec.function)
        self.spec = spec
        self.name = self.ticker_name = spec.name
        self.options: dict[str, Any] = {}
        if spec.is_async:
            inspect.markcoroutinefunction(self)

    def __repr__(self) -> str:
        return f"<ticker function {self.name}>"

    def __reduce__(self) -> str:
        return self.__qualname__  # Pickled by name, like any function.

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.spec.function(*args, **kwargs)  # type: ignore[no-any-return]

    def using(self, **options: Unpack[EnqueueOptions]) -> TickerFunction[P, R]:
        """Return a copy whose jobs have these options, or raise `TickerValidationError`.

        `queue_name`, `priority`, `retries`, `retry_intervals` and `timeout` override those of
        `ticker_function`. `run_after` is a datetime or a delay, and `description` a label.
        While a job with the same `key` has not started, enqueueing returns that job, and with
        `on_conflict="replace"` updates it. `unique_for` reserves the key for that duration.
        """
        merged = self.options | read_options(options)
        self.spec.check_retries(merged.get("retries"))
        clone = object.__new__(type(self))
        vars(clone).update(vars(self), options=merged)
        return clone

    @alters_data
    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> TimeTicker:
        """Store a job for this call in the current transaction, and return the job.

        Raises `TickerValidationError` if an argument violates the signature or can't be stored.
        """
        arguments, positional_count = self._encode_call(args, kwargs)
        return enqueue_calls(self.spec, self.options, [arguments], positional_count)[0]

    @alters_data
    def enqueue_many(self, calls: Calls) -> list[TimeTicker]:
        """Store and return a job for each of `calls`: dicts of arguments by name, or steps.

        Raises `TickerValidationError`, and stores nothing, if any call is invalid.
        """
        if isinstance(calls, Mapping | str) or not isinstance(calls, Iterable):
            actual = self.spec.signature.format_input(calls)
            raise TickerValidationError(f"calls must be a list of argument dicts, got {actual}.")
        encode = self.spec.signature.encode
        items: list[Any] = [call if isinstance(call, Chain) else encode(call) for call in calls]
        if not any(isinstance(item, Chain) for item in items):
            return enqueue_calls(self.spec, self.options, items)
        step = partial(Step, self.spec, self.options)
        return enqueue_chains([item if isinstance(item, Chain) else step(item) for item in items])

    def step(self, /, *args: P.args, **kwargs: P.kwargs) -> Step:
        """Validate this call like `enqueue`, and return it as an unstored `Step` for a chain."""
        return Step(self.spec, self.options, *self._encode_call(args, kwargs))

    @alters_data
    def cancel(self, *, key: str | int | UUID) -> int:
        """Cancel this function's unfinished jobs that have `key`, and return their count."""
        if not (parsed_key := read_option("key", key)):
            raise TickerValidationError({"key": f"Expected a non-empty key, got {key!r}."})
        return cancel_by_key(self.name, parsed_key, clock.now())

    aenqueue = build_async_method(enqueue)
    aenqueue_many = build_async_method(enqueue_many)
    acancel = build_async_method(cancel)

    def _encode_call(self, args: Any, kwargs: Any) -> tuple[dict[str, Any], int | None]:
        signature = self.spec.signature
        return signature.encode(signature.bind(args, kwargs)), signature.count_positional(args)


class Decorator:
    def __init__(self, name: object, cron: object, options: Mapping[str, object]) -> None:
        self.name, self.cron, self.options = name, cron, options

    def __call__[**P, R](self, function: Callable[P, R]) -> TickerFunction[P, R]:
        if isinstance(function, staticmethod):
            function = function.__func__
        if not callable(function) or isinstance(function, type | TickerFunction):
            raise build_value_error("a function below @ticker_function", function)
        if self.name is None and not hasattr(function, "__qualname__"):
            raise build_value_error("a callable with a __qualname__", function, " Pass name=.")
        name = read_option("name", get_dotted_path(function) if self.name is None else self.name)
        _reject_method(name, function)
        spec = registry.declare_function(FunctionSpec, name, function, self.cron, self.options)
        declared: TickerFunction[P, R] = TickerFunction(spec)
        registry.deferred_checks.append(
            partial(find_outer_decorator_problems, name, function, declared, "@ticker_function")
        )
        return declared


def _reject_method(name: str, function: Callable[..., object]) -> None:
    scope = getattr(function, "__qualname__", "").rpartition(".")[0]
    if not scope or scope.endswith("<locals>"):
        return
    parameters = get_parameters(function)
    if parameters and parameters[0].name in ("self", "cls"):
        raise TickerValidationError(
            f"{name}: @ticker_function cannot decorate a method, because a job does not store "
            f"{parameters[0].name!r}. Use a module-level function or a @staticmethod, and pass "
            "the object's id."
        )


@overload
def ticker_function[**P, R](name: Callable[P, R], /) -> TickerFunction[P, R]: ...
@overload
def ticker_function(
    name: str | None = None,
    cron: str | Cron | Frequency | None = None,
    **options: Unpack[DeclarationOptions],
) -> Decorator: ...
def ticker_function(name: Any = None, cron: Any = None, **options: Any) -> Any:
    """Register a function that workers can run, and return it as a `TickerFunction`.

    Durations are seconds or a `timedelta`. An invalid option raises `TickerValidationError`;
    an invalid `cron`, `rate` or `time_zone` is reported by `manage.py check`.

    Args:
        name: Identifies the function in stored jobs. Defaults to its dotted path.
        cron: A schedule for the function, which the options in `CronOptions` configure.
        queue_name: The queue of its jobs. Defaults to "default".
        priority: From -100 to 100; higher runs first. Defaults to 0.
        retries: The number of further attempts after a failure. Defaults to 0.
        retry_intervals: The delay before each retry. Defaults to backoff from 30 s to 1 h.
        timeout: The maximum duration of an attempt.
        atomic: Commit the function's writes and the job's success in one transaction.
        at_most_once: Never start a job twice, even after a crash. Excludes `retries`.
        isolated: Run each job in a process that runs no other job at the same time.
        concurrency: The maximum number of running jobs, across all workers.
        rate: The maximum number of starts in a period, such as "100/m".
        limit_by: A parameter's name. `concurrency` and `rate` apply to each of its values.
    """
    if callable(name):
        return Decorator(None, cron, options)(name)
    if cron is None and _is_schedule(name):
        raise build_value_error("a name as the first argument", name, " Pass a schedule as cron=.")
    return Decorator(name, cron, options)


def _is_schedule(name: object) -> bool:
    with suppress(TickerValidationError):
        return isinstance(name, Cron | Frequency) or (isinstance(name, str) and bool(Cron(name)))
    return False


def ticker_seeder[F: Callable[..., object]](seeder: F) -> F:
    """Register `seeder` to run at every worker's startup, and return it unchanged.

    It may be async, and receives the managers that it names as parameters: `time_tickers` and
    `cron_tickers`. Any other required parameter raises `TickerValidationError`.
    """
    try:
        inspect.signature(seeder, annotation_format=Format.STRING).bind(**_get_managers(seeder))
    except TypeError as error:
        raise TickerValidationError(
            f"A seeder may take only time_tickers and cron_tickers, but {seeder!r} is {error}."
        ) from None
    registry.seeders.append(seeder)
    return seeder


def run_seeders() -> None:
    """A seeder's exception is logged, and stops neither the other seeders nor the worker."""
    for seeder in registry.seeders:
        try:
            if inspect.isawaitable(result := seeder(**_get_managers(seeder))):
                async_to_sync(asyncio.wait_for)(result, timeout=None)
        except Exception, SystemExit:
            logger.exception("Seeder %s failed.", getattr(seeder, "__qualname__", seeder))


def _get_managers(seeder: Callable[..., object]) -> dict[str, object]:
    parameters = inspect.signature(seeder, annotation_format=Format.STRING).parameters
    return {name: manager for name, manager in _MANAGERS.items() if name in parameters}
