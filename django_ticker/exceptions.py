"""Errors that django-ticker raises, and exceptions that a function raises to control its job."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from difflib import get_close_matches

from django.core.exceptions import NON_FIELD_ERRORS, ValidationError


class TickerValidationError(ValidationError):
    """The input is invalid and nothing was stored. `str()` prefixes each message with its field."""

    def __str__(self) -> str:
        if not hasattr(self, "error_dict"):
            return " ".join(self.messages)
        return " ".join(
            message if field == NON_FIELD_ERRORS else f"{field}: {message}"
            for field, messages in self.message_dict.items()
            for message in messages
        )


class InvalidStateError(TickerValidationError):
    """The input is valid, but the current state of the job or cron does not allow the operation."""


@contextmanager
def attach_field_error(field: str) -> Iterator[None]:
    """Attach a `TickerValidationError` to `field`, unless it already has a field."""
    try:
        yield
    except TickerValidationError as error:
        if hasattr(error, "error_dict"):
            raise
        raise TickerValidationError({field: error.messages}) from None


def format_suggestion(word: str, known: Iterable[str]) -> str:
    """Return a "Did you mean" sentence with a leading space, or "" if no name is similar."""
    by_lowercase = {name.lower(): name for name in known}
    word = word[:200].lower()
    matches = [name for name in by_lowercase if name.endswith(f".{word}")]
    matches = matches or get_close_matches(word, by_lowercase, n=1, cutoff=0.7)
    return f" Did you mean {by_lowercase[matches[0]]!r}?" if matches else ""


class _ExceptionWithReason(Exception):
    reason = ""  # The default for a subclass that does not call `__init__`.

    def __init__(self, reason: str = "") -> None:
        super().__init__(reason)
        self.reason = reason


class Skip(_ExceptionWithReason):
    """Raise in a job to end it as `skipped`. `reason` is stored in `job.reason`."""


class Fail(_ExceptionWithReason):
    """Raise in a job to end it as `failed` without a retry. `reason` is stored in `job.reason`."""


class Retry(Exception):
    """Raise in a job to use a retry. `after` (seconds or a timedelta) overrides the retry delay."""

    after: float | timedelta | None = None

    def __init__(self, after: float | timedelta | None = None) -> None:
        super().__init__(after)
        self.after = after

    def __str__(self) -> str:
        return "The function asked for a retry."


class Snooze(Exception):
    """Raise in a job to run it again after `delay` (seconds or a timedelta), using no retry."""

    def __init__(self, delay: float | timedelta) -> None:
        super().__init__(delay)
        self.delay = delay


class ResultNotStored(ValueError):
    """Raised on reading the result of a job whose return value could not be stored."""


class JobTimeout(TimeoutError):
    """The `exception` of `ticker_failed` when a job ran past its timeout."""

    @classmethod
    def from_seconds(cls, seconds: float) -> JobTimeout:
        return cls(f"The job timed out after {seconds:g} s.")


class JobInterrupted(Exception):
    """The `exception` of `ticker_failed` when a job's process died or lost its lease."""


class JobCancelled(BaseException):
    """Unwinds a cancelled job. Not an `Exception`, so `except Exception` does not catch it."""


class JobStopped(BaseException):
    """Unwinds a job when its worker is forced to stop. The job is released, and uses no retry."""
