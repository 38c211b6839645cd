"""What the project's code declares: functions, crons, seeders and middleware."""

import inspect
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property, lru_cache
from hashlib import blake2b
from importlib import import_module
from importlib.util import find_spec
from json import dumps
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.utils.module_loading import autodiscover_modules, import_string

from django_ticker import options
from django_ticker.backoff import compute_backoff
from django_ticker.conf import conf
from django_ticker.exceptions import TickerValidationError, format_suggestion
from django_ticker.serialization.signature import Signature
from django_ticker.text import format_value, get_dotted_path

DEFAULT_QUEUE = "default"
FIRST_RETRY_SECONDS = 30
MAX_RETRY_SECONDS = 3600


def compute_hash(*parts: object) -> str:
    return blake2b(dumps(parts, sort_keys=True).encode(), digest_size=16).hexdigest()


@dataclass(frozen=True, kw_only=True)
class FunctionSpec:
    """Has a field for each of `FunctionOptions`. An `override` is a job's own value, or None."""

    name: str
    function: Callable[..., Any]
    queue_name: str = DEFAULT_QUEUE
    priority: int = 0
    retries: int = 0
    retry_intervals: Sequence[float] = ()
    timeout: timedelta | None = None
    atomic: bool = False
    at_most_once: bool = False
    isolated: bool = False
    concurrency: int | None = None
    rate: options.Rate | None = None
    limit_by: str | None = None
    # Set if `function` is an adapter that passes its arguments unchanged to this callable.
    adapted: Callable[..., Any] | None = None

    @cached_property
    def signature(self) -> Signature:
        # Built on first use, when names defined later in the function's module exist.
        return Signature(self.name, self.adapted or self.function)

    @cached_property
    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(self.function)

    @cached_property
    def is_limited(self) -> bool:
        return self.concurrency is not None or self.rate is not None

    def get_queue_fields(self, queue_name: str | None, priority: int | None) -> dict[str, Any]:
        """Replace each None with the function's value."""
        return {
            "queue_name": queue_name or self.queue_name,
            "priority": self.priority if priority is None else priority,
        }

    def get_retries(self, override: int | None) -> int:
        return 0 if self.at_most_once else self.retries if override is None else override

    def get_timeout(self, override: float | None) -> float | None:
        """Return a job's timeout in seconds."""
        if override:
            return float(override)
        return self.timeout.total_seconds() if self.timeout else None

    def check_retries(self, retries: int | None) -> None:
        if retries and self.at_most_once:
            message = f"Expected 0 because {self.name} is at_most_once, got {retries}."
            raise TickerValidationError({"retries": message})

    def get_retry_delay(self, retry_count: int, override: Sequence[float] | None) -> timedelta:
        if intervals := self.retry_intervals if override is None else override:
            return timedelta(seconds=intervals[min(retry_count, len(intervals) - 1)])
        seconds = compute_backoff(retry_count, FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS)
        if seconds < MAX_RETRY_SECONDS:
            return timedelta(seconds=seconds * random.uniform(1, 1.1))
        return timedelta(seconds=MAX_RETRY_SECONDS * random.uniform(0.9, 1))

    def compute_limit_key(self, arguments: Mapping[str, object]) -> str:
        """Jobs with the same key share this function's limits."""
        parameter = self.signature.parameters.get(self.limit_by or "")
        if parameter is None:
            return ""
        if parameter.name in arguments or parameter.default is inspect.Parameter.empty:
            return compute_hash(arguments.get(parameter.name))
        return compute_hash(parameter.encode(parameter.default))

    def find_problems(self) -> Iterator[str]:
        """Yield the options that contradict each other or the function."""
        if inspect.isgeneratorfunction(self.function) or inspect.isasyncgenfunction(self.function):
            yield "The function is a generator, so a call would not run its body. Remove the yield."
        if self.atomic and self.is_async:
            yield "atomic=True requires a sync function. Remove atomic or async."
        if self.at_most_once and self.retries:
            yield f"at_most_once=True can't be combined with retries={self.retries}. Remove one."
        if self.limit_by and not self.is_limited:
            yield f"limit_by={self.limit_by!r} has no limit to apply. Add concurrency or rate."
        if self.limit_by and self.limit_by not in self.signature.parameters:
            names = ", ".join(self.signature.parameters) or "none"
            yield f"limit_by={self.limit_by!r} names no parameter. The parameters are: {names}."


@dataclass(frozen=True, eq=False)
class CronSpec:
    """`fields` are those of `CronTicker`, and that model validates them."""

    name: str
    fields: Mapping[str, Any] = field(default_factory=dict)


class Registry:
    def __init__(self) -> None:
        self.functions: dict[str, FunctionSpec] = {}
        self.crons: dict[str, CronSpec] = {}
        self.seeders: list[Callable[..., object]] = []
        # Errors that `manage.py check` reports. Raising them would break every import.
        self.problems: list[str] = []
        # Checks that are too slow for every startup. Each yields its problems.
        self.deferred_checks: list[Callable[[], Iterable[str]]] = []
        # Called with an unregistered name. A finder that can resolve it registers the function.
        self.finders: list[Callable[[str], None]] = []

    def add_function(self, spec: FunctionSpec) -> None:
        existing = self.functions.get(spec.name)
        if existing is not None and existing.function is not spec.function:
            paths = f"{get_dotted_path(existing.function)} and {get_dotted_path(spec.function)}"
            self.problems.append(f"Two functions are named {spec.name!r}: {paths}. Rename one.")
        self.functions[spec.name] = spec

    def add_cron(self, spec: CronSpec) -> None:
        if spec.name in self.crons:
            self.problems.append(f"Two crons are named {spec.name!r}. Rename one.")
        self.crons[spec.name] = spec

    def find_function(self, name: str) -> FunctionSpec | None:
        """Look up the function of a stored job, trying the `finders` too."""
        if name not in self.functions:
            for finder in self.finders:
                finder(name)
        return self.functions.get(name)

    def get_function_or_raise(self, name: str) -> FunctionSpec:
        """Look up a name from user input. The `finders` are not tried."""
        if spec := self.functions.get(name):
            return spec
        hint = format_suggestion(name, self.functions)
        hint = hint or " Declare it with @ticker_function in a tickers.py."
        message = f"No function is named {format_value(name)}.{hint}"
        raise TickerValidationError({"function": message})

    def read_declaration(self, name: str, raw_options: Mapping[str, object]) -> dict[str, Any]:
        """Parse a declaration's options. An invalid `rate` or `time_zone` goes to `problems`."""
        parsed: dict[str, Any] = {}
        for option, value in raw_options.items():
            try:
                parsed |= options.read_options({option: value}, options.DECLARATION_OPTIONS)
            except TickerValidationError as error:
                if option not in ("rate", "time_zone"):
                    raise TickerValidationError(f"{name}: {error}") from None
                self.problems.append(f"{name}: {error}")
        return parsed

    def declare_function[S: FunctionSpec](
        self, build_spec: Callable[..., S], name: str, function: Any, cron: object, raw_options: Any
    ) -> S:
        """Register a decorated `function` and, unless `cron` is None, a cron of the same name."""
        parsed = self.read_declaration(name, raw_options)
        spec = build_spec(name=name, function=function, **select_function_options(parsed))
        self.add_function(spec)
        fields = {option: parsed[option] for option in options.CRON_OPTIONS if option in parsed}
        if cron is not None:
            self.add_cron(CronSpec(name, {"function": name, "expression": cron} | fields))
        elif unused := fields.keys() - {"description"}:
            self.problems.append(f"{name}: {min(unused)} is for a cron. Add cron=, or remove it.")
        return spec

    def discover(self) -> None:
        """Import each `tickers.py`, and the modules that the settings name."""
        autodiscover_modules("tickers")
        if find_spec("tickers") is not None:
            import_module("tickers")
        try:
            modules = conf.MODULES
        except TickerValidationError:
            return  # A system check reports it.
        for module in modules:
            try:
                import_module(module)
            except ImportError as error:
                raise ImproperlyConfigured(
                    f'TICKER["MODULES"] names {module!r}, which can\'t be imported: {error}'
                ) from error


def select_function_options(parsed: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `parsed` options that are fields of `FunctionSpec` and are not None."""
    return {name: parsed[name] for name in options.FUNCTION_OPTIONS if parsed.get(name) is not None}


registry = Registry()


def get_middleware_hooks(name: str) -> tuple[Callable[[Any], Any], ...]:
    """Return the methods called `name` (`on_enqueue` or `around`), in the setting's order."""
    return _get_hooks(paths, name) if (paths := conf.MIDDLEWARE) else ()


@lru_cache(maxsize=8)
def _get_hooks(paths: tuple[str, ...], name: str) -> tuple[Callable[[Any], Any], ...]:
    return tuple(getattr(each, name) for each in _get_instances(paths) if hasattr(each, name))


@lru_cache(maxsize=4)
def _get_instances(paths: tuple[str, ...]) -> tuple[object, ...]:
    return tuple(import_string(path)() for path in paths)


def find_middleware_problems() -> Iterator[str]:
    for path in conf.MIDDLEWARE:
        try:
            middleware_class = import_string(path)
        except ImportError as error:
            yield f'TICKER["MIDDLEWARE"] names {path!r}, which can\'t be imported: {error}'
        else:
            if not any(hasattr(middleware_class, hook) for hook in ("on_enqueue", "around")):
                yield f'TICKER["MIDDLEWARE"] names {path!r}, which has no on_enqueue or around.'
