"""`get_context()`: a running function's access to its job."""

import asyncio
import sys
import time
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NamedTuple, TextIO
from uuid import UUID

from django_ticker.text import MAX_REASON_BYTES, to_storable_text
from django_ticker.validators import Duration, to_duration


class Progress(NamedTuple):
    """The value of `job.progress`: the latest arguments of `Context.progress`."""

    done: float
    total: float | None = None
    message: str = ""

    @classmethod
    def from_values(cls, done: float, total: float | None, message: str) -> Progress:
        """Clamp the numbers and escape `message`, so that any input can be stored."""
        message = to_storable_text(str(message), MAX_REASON_BYTES)
        return cls(_clamp_number(done), None if total is None else _clamp_number(total), message)


def _clamp_number(number: float) -> float:
    return min(float(number), 1e300) if number > 0 else 0.0


class Context:
    """The running job. This base class serves direct calls; `JobContext` overrides it in a job."""

    __slots__ = ()

    @property
    def job_id(self) -> UUID | None:
        """The id of the job, or None in a direct call."""
        return None

    @property
    def retry_count(self) -> int:
        """How many retries have been used: 0 on the first attempt."""
        return 0

    @property
    def is_last_attempt(self) -> bool:
        """Whether a failure now would be final."""
        return True

    @property
    def scheduled_for(self) -> datetime | None:
        """The slot, in the cron's zone. For a time ticker, the time it was first due."""
        return None

    @property
    def previous_success(self) -> datetime | None:
        """The latest earlier slot of this cron that succeeded, or None."""
        return None

    @property
    def parent_result(self) -> Any:
        """The parent's return value, in its JSON form. May raise `ResultNotStored`."""
        return None

    @property
    def cancelled(self) -> bool:
        """Whether cancellation of the job has been requested."""
        return False

    @property
    def is_stopping(self) -> bool:
        """Whether the worker has been asked to stop. A long job can use it to end early."""
        return False

    @property
    def output(self) -> TextIO:
        """A stream that writes to the job's log."""
        return sys.stdout

    def sleep(self, seconds: Duration) -> None:
        """Sleep for `seconds`. Raise, to end the job, if it is cancelled or stopped by force."""
        time.sleep(to_duration(seconds).total_seconds())

    async def asleep(self, seconds: Duration) -> None:
        """Async version of `sleep`."""
        deadline = time.monotonic() + to_duration(seconds).total_seconds()
        self.sleep(0)
        while (remaining := deadline - time.monotonic()) > 0:
            await asyncio.sleep(min(remaining, 0.1))
            self.sleep(0)

    def progress(self, done: float, total: float | None = None, message: str = "") -> None:
        """Report `done` units of `total`, with a `message`. Readable as `job.progress`."""


current_context: ContextVar[Context] = ContextVar("django_ticker.context", default=Context())  # noqa: B039


def get_context() -> Context:
    """Return the running job's `Context`. In a direct call, its `job_id` is None."""
    return current_context.get()
