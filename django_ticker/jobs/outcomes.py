"""The outcome of an attempt, in a form that can be sent between processes and stored."""

from typing import Any, NamedTuple

from django_ticker import clock
from django_ticker.choices import Result
from django_ticker.db.completion.base import Success
from django_ticker.db.types import Row
from django_ticker.exceptions import JobInterrupted, JobTimeout
from django_ticker.text import MAX_REASON_BYTES, to_storable_text

POSTPONED_PREFIX = "It was postponed, because a database error kept it from starting:"
TIMEOUT_CLASS = f"{JobTimeout.__module__}.{JobTimeout.__name__}"
INTERRUPTED_CLASS = f"{JobInterrupted.__module__}.{JobInterrupted.__name__}"


class Failure(NamedTuple):
    error: str
    exception_class: str = ""
    traceback: str = ""
    is_final: bool = False  # No retry may follow.


STOPPED_FAILURE = Failure("Its worker was shut down by force.", INTERRUPTED_CLASS)


class Outcome(NamedTuple):
    """Times are Unix seconds. The first seven fields are those of a `Success`."""

    job_id: str
    claim: int
    started: float | None  # None means the time of the claim.
    finished: float
    value: str | None = None  # JSON
    log: str = ""
    has_dependents: bool = False  # It only selects the statements that store a `Success`.
    result: Result = Result.SUCCEEDED
    reason: str = ""
    failure: Failure | None = None
    delay: float | None = None  # From `Retry` or `Snooze`.
    returned: list[Row] | None = None  # The rows of a chain that the function returned.
    is_stored: bool = False  # An atomic job has stored it already.

    @property
    def key(self) -> tuple[str, int]:
        return self.job_id, self.claim

    @property
    def seconds(self) -> float:
        return 0 if self.started is None else self.finished - self.started


type Report = Success | Outcome


def build_interrupted_outcome(
    key: tuple[str, int], started: float | None, finished: float, cause: str
) -> Outcome:
    failure = Failure(cause, INTERRUPTED_CLASS)
    return Outcome(*key, started, finished, result=Result.INTERRUPTED, failure=failure)


def build_unstarted_outcome(
    key: tuple[str, int], result: Result = Result.UNSTARTED, **details: Any
) -> Outcome:
    now = clock.get_timestamp()
    return Outcome(*key, now, now, result=result, **details)


def build_postponed_outcome(key: tuple[str, int], cause: BaseException | None) -> Outcome:
    """Build the outcome of a job that a database error kept from starting. It uses no retry."""
    message = " ".join(str(cause).split())
    reason = to_storable_text(f"{POSTPONED_PREFIX} {message}", MAX_REASON_BYTES)
    return build_unstarted_outcome(key, Result.SNOOZED, delay=1.0, reason=reason)
