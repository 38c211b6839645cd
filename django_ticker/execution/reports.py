"""Converts a function's return value or exception into a report that is safe to store."""

import time
import traceback
from collections.abc import Callable
from typing import Any

from django_ticker import clock
from django_ticker.choices import Result
from django_ticker.db.bulk import encode_json
from django_ticker.exceptions import (
    Fail,
    JobCancelled,
    JobStopped,
    Retry,
    Skip,
    Snooze,
    TickerValidationError,
)
from django_ticker.execution.context import JobContext
from django_ticker.jobs.outcomes import (
    STOPPED_FAILURE,
    Failure,
    Outcome,
    Report,
    build_postponed_outcome,
)
from django_ticker.jobs.results import NOT_STORED_REASON
from django_ticker.serialization.json_values import to_json_value
from django_ticker.text import MAX_REASON_BYTES, to_storable_text
from django_ticker.validators import to_duration
from django_ticker.workflows.builder import Chain, compile_returned_work

_CONTROL_FLOW_ERRORS = (JobCancelled, JobStopped, Skip, Snooze, Retry, Fail)
_MAX_ERROR_BYTES = 64 * MAX_REASON_BYTES


class NotStartedError(Exception):
    """The database failed before the function was called."""


def build_outcome(context: JobContext, started: float, **fields: Any) -> Outcome:
    log = context.log.get_text() if context.log else ""
    return Outcome(*context.claim.key, started, clock.get_timestamp(), log=log, **fields)


def build_return_report(context: JobContext, started: float, value: object) -> Report:
    claim, encoded = context.claim, None
    if value is not None:
        if isinstance(value, Chain):
            return build_outcome(context, started, returned=compile_returned_work(value))
        try:
            encoded = encode_json(to_json_value(value, convert=True))
        except Exception as error:
            reason = f"{NOT_STORED_REASON} {_format_value(error)}"
            return build_outcome(context, started, reason=reason)
    success = claim.job_id, claim.number, started, time.time() + clock.offset, encoded
    if context.log or claim.has_dependents:
        return *success, context.log.get_text() if context.log else "", claim.has_dependents
    return success


def build_error_outcome(context: JobContext, started: float, error: BaseException) -> Outcome:
    if isinstance(error, NotStartedError):
        return build_postponed_outcome(context.claim.key, error.__cause__)
    try:
        return build_outcome(context, started, **_classify_error(context, error))
    except Exception:  # A subclass of `Skip`, for example, may lack the attributes of its base.
        return build_outcome(context, started, result=Result.FAILED, failure=build_failure(error))


def _classify_error(context: JobContext, error: BaseException) -> dict[str, Any]:
    """Return the `Outcome` fields for `error`."""
    # A control-flow exception still applies when a `TaskGroup` has wrapped it.
    while isinstance(error, BaseExceptionGroup) and error.split(_CONTROL_FLOW_ERRORS)[1] is None:
        error = error.exceptions[0]
    if isinstance(error, JobCancelled):
        return {"result": Result.CANCELLED}
    if isinstance(error, JobStopped):
        return {"result": Result.STOPPED, "failure": STOPPED_FAILURE}
    if isinstance(error, Skip):
        return {"result": Result.SKIPPED, "reason": _format_value(error.reason)}
    fields: dict[str, Any] = {}
    try:
        if isinstance(error, Snooze):
            return {"result": Result.SNOOZED, "delay": to_duration(error.delay).total_seconds()}
        if isinstance(error, Retry) and error.after is not None:
            fields["delay"] = to_duration(error.after).total_seconds()
    except TickerValidationError as delay_error:
        error = delay_error
    context.runner.record_error(context, error)
    reason = _format_value(error.reason) if isinstance(error, Fail) else ""
    return fields | {"result": Result.FAILED, "reason": reason, "failure": build_failure(error)}


def build_failure(error: BaseException) -> Failure:
    error_class, message = type(error), _format_value(error, _MAX_ERROR_BYTES)
    return Failure(
        to_storable_text(f"{error_class.__name__}: {message}" if message else error_class.__name__),
        to_storable_text(f"{error_class.__module__}.{error_class.__qualname__}", MAX_REASON_BYTES),
        _format_value(error, _MAX_ERROR_BYTES, _format_traceback),
        is_final=isinstance(error, Fail),
    )


def _format_traceback(error: BaseException) -> str:
    """Omit this package's frames, so that the traceback starts in the job's function."""
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))


def _format_value(
    value: object, max_bytes: int = MAX_REASON_BYTES, formatter: Callable[[Any], str] = str
) -> str:
    try:
        return to_storable_text(formatter(value), max_bytes)
    except BaseException:  # `__str__` is user code.
        return "(Its text could not be read.)"
