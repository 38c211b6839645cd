"""Every option, declared once as `name: Annotated[accepted type, parser]` in a `TypedDict`.

The `*_OPTIONS` tuples and the parser table are derived from those classes. To add an option:

1. Declare it in the class that matches where it can be set. Document it in `docs/reference.md`
   and in the docstring of `ticker_function` or `TickerFunction.using`.
2. If a function can set it (`JobOptions`, `FunctionOptions`), add a field with its default to
   `registry.FunctionSpec`. Nothing is stored for an option that only a function sets.
3. If a job or a cron stores it, add a model field of the same name, and a migration: to `Ticker`
   for `JobOptions` (nullable: NULL means the function's value), to `CronTicker` for
   `CronOptions`, to `Job` for `EnqueueOptions`. Expose the field in the admin's fieldsets and in
   `api/serializers.py`. A job's row gets those in `jobs.enqueue._COPIED_OPTIONS`, which includes
   all `JobOptions`.
4. Read it where it takes effect, as `jobs.transitions` reads `spec.get_retries(job.retries)`.
   List a column that `compute_transition` reads in `TRANSITION_FIELDS`. Add one that an attempt
   reads to `db.types.Claim` and, at the same position, to `Dialect._build_claim_columns`.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime, timedelta, tzinfo
from typing import Annotated, Any, Literal, NamedTuple, TypedDict
from uuid import UUID

from django_ticker import clock, validators
from django_ticker.choices import Catchup, ClockGap, OnConflict, Overlap, RunCondition
from django_ticker.exceptions import TickerValidationError, format_suggestion
from django_ticker.serialization.json_values import NotJSONError, to_json_value
from django_ticker.validators import Duration, allow_empty, build_choice_parser, build_value_error

MIN_PRIORITY, MAX_PRIORITY = -100, 100
MAX_INTERVALS = 10_000

_RATE_PATTERN = (
    r"\s*(?P<starts>[0-9]{1,9})\s*(?:/|per)\s*(?P<count>[0-9]{0,6})\s*"
    r"(?P<unit>s|m|h|d|(?:sec|second|min|minute|hr|hour|day)s?)\s*"
)


class Rate(NamedTuple):
    starts: int
    period: timedelta


def _to_rate(value: object) -> Rate:
    match = re.fullmatch(_RATE_PATTERN, str(value).lower())
    seconds = match and validators.parse_seconds(f"{match['count'] or 1}{match['unit'][0]}")
    if not match or not seconds or not int(match["starts"]):
        raise build_value_error("a rate such as '100/m', '5/s' or '1000/12h'", value)
    return Rate(int(match["starts"]), validators.to_duration(seconds))


def _to_intervals(value: object) -> list[float]:
    if not isinstance(value, list | tuple) or len(value) > MAX_INTERVALS:
        raise build_value_error(f"a list of up to {MAX_INTERVALS:,} delays, like [30, 60]", value)
    seconds = (validators.to_duration(each).total_seconds() for each in value)
    return [int(each) if each.is_integer() else each for each in seconds]


def _to_run_after(value: object) -> datetime | timedelta:
    if isinstance(value, timedelta) and value < timedelta(0):
        return max(value, -validators.MAX_DURATION)
    # A number from 1e9 up is a Unix timestamp and not a delay. `to_datetime` rejects it.
    if isinstance(value, timedelta) or (isinstance(value, int | float) and value < 1e9):
        return validators.to_duration(value)
    return clock.to_datetime(value)


def _to_queue_name(value: object) -> str:
    if "," in (name := validators.to_name(value)):
        raise build_value_error("a name without a comma, which is the separator in --queues", name)
    return name


def _to_key(value: object) -> str:
    return validators.to_name(str(value) if isinstance(value, int | UUID) else value)


def _to_zone_name(value: object) -> str:
    return validators.to_time_zone(value).key if value else ""


def _to_metadata(value: object) -> object:
    if not isinstance(value, dict | None):
        raise build_value_error("a dict", value)
    try:
        return to_json_value(value or {})
    except NotJSONError:
        raise build_value_error("string keys and JSON values, such as str(id)", value) from None


def _build_range_parser(minimum: int, maximum: int = 1_000_000) -> validators.Parser[int | None]:
    return allow_empty(validators.build_integer_parser(minimum, maximum))


_Flag = Annotated[bool, validators.to_boolean]
_Text = Annotated[str, validators.to_text]
_Datetime = Annotated[datetime | None, allow_empty(clock.to_datetime)]
_PositiveDuration = Annotated[Duration | None, allow_empty(validators.to_positive_duration)]


class JobOptions(TypedDict, total=False):
    """Options that a function declares, and that a job or a cron can override."""

    queue_name: Annotated[str | None, allow_empty(_to_queue_name)]
    priority: Annotated[int | None, _build_range_parser(MIN_PRIORITY, MAX_PRIORITY)]
    retries: Annotated[int | None, _build_range_parser(0)]
    retry_intervals: Annotated[Sequence[Duration] | None, allow_empty(_to_intervals)]
    timeout: _PositiveDuration


class EnqueueOptions(JobOptions, total=False):
    """The options of `TickerFunction.using`."""

    run_after: Annotated[datetime | Duration | None, allow_empty(_to_run_after)]
    description: _Text
    key: Annotated[str | int | UUID | None, allow_empty(_to_key)]
    on_conflict: Annotated[Literal["keep", "replace"], build_choice_parser(OnConflict)]
    unique_for: _PositiveDuration


class FunctionOptions(JobOptions, total=False):
    """A function's options. Those that are added here apply to every job of the function."""

    atomic: _Flag
    at_most_once: _Flag
    isolated: _Flag
    concurrency: Annotated[int | None, _build_range_parser(1)]
    rate: Annotated[str | None, allow_empty(_to_rate)]
    limit_by: Annotated[str | None, allow_empty(validators.to_name)]


class CronOptions(TypedDict, total=False):
    """A cron's options. Each is a field of `CronTicker`."""

    description: _Text
    time_zone: Annotated[str | tzinfo | None, _to_zone_name]
    is_enabled: _Flag
    overlap: Annotated[Overlap | str, build_choice_parser(Overlap, Overlap.ALLOW)]
    catchup: Annotated[Catchup | str | None, allow_empty(build_choice_parser(Catchup))]
    missed_after: _PositiveDuration
    on_clock_gap: Annotated[ClockGap | str, build_choice_parser(ClockGap, ClockGap.SKIP)]
    start_at: _Datetime
    end_at: _Datetime
    jitter: Annotated[Duration | None, allow_empty(validators.to_duration)]
    expect_success_within: _PositiveDuration


class DeclarationOptions(FunctionOptions, CronOptions, total=False):
    """The options of `@ticker_function`, `@task` and `ScheduleEntry.using`."""


JOB_OPTIONS = tuple(JobOptions.__annotations__)
ENQUEUE_OPTIONS = tuple(EnqueueOptions.__annotations__)
FUNCTION_OPTIONS = tuple(FunctionOptions.__annotations__)
CRON_OPTIONS = tuple(CronOptions.__annotations__)
DECLARATION_OPTIONS = tuple(DeclarationOptions.__annotations__)

_PARSERS: dict[str, validators.Parser[Any]] = {
    name: hint.__metadata__[0]
    for name, hint in (EnqueueOptions.__annotations__ | DeclarationOptions.__annotations__).items()
} | {
    # Model fields that are parsed like options, but are not keywords of `using()`.
    "name": validators.to_name,
    "function": lambda value: validators.to_name(getattr(value, "ticker_name", value)),
    "metadata": _to_metadata,
    "run_condition": allow_empty(build_choice_parser(RunCondition)),
}


def read_option(name: str, value: object) -> Any:
    try:
        return _PARSERS[name](value)
    except TickerValidationError as error:
        raise TickerValidationError({name: error.messages}) from None


def read_options(
    options: Mapping[str, object], allowed: Collection[str] = ENQUEUE_OPTIONS
) -> dict[str, Any]:
    for name in options:
        if name not in allowed:
            hint = format_suggestion(name, allowed) or f" The options are {', '.join(allowed)}."
            raise TickerValidationError(f"There is no option {name!r} here.{hint}")
    return {name: read_option(name, value) for name, value in options.items()}
