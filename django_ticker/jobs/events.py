"""Events on jobs and crons, which are sent as signals after their transaction commits."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple
from uuid import UUID

from django.db import transaction

from django_ticker import signals
from django_ticker.db.transactions import iter_batches
from django_ticker.jobs.loading import load_jobs
from django_ticker.models import CronTicker, Job
from django_ticker.models.base import get_database_alias


class Event(NamedTuple):
    signal: str  # Its name in `django_ticker.signals`.
    subject: UUID | str  # The id of a job or cron. In hex it is faster to build and to pickle.
    details: dict[str, Any]

    @property
    def subject_hex(self) -> str:
        return self.subject if isinstance(self.subject, str) else self.subject.hex

    @property
    def subject_id(self) -> UUID:
        return UUID(self.subject) if isinstance(self.subject, str) else self.subject

    def __reduce__(self) -> tuple[Any, ...]:
        return Event, (self.signal, self.subject_hex, self.details)


def is_signal_connected(signal: str) -> bool:
    return signals.has_receivers(getattr(signals, signal))


def get_connected_signals() -> list[str]:
    names = (name for name in vars(signals) if name.startswith(("ticker_", "cron_")))
    return list(filter(is_signal_connected, names))


def send_events(
    events: Sequence[Event],
    errors: Mapping[UUID, BaseException] = {},
    after_each: Callable[[], None] = lambda: None,
) -> None:
    """Call the receivers in this thread. `errors` has the original exceptions by job id."""
    for batch in iter_batches(events):
        subjects: dict[str, Job | CronTicker] = {}
        if job_ids := [event.subject for event in batch if event.signal.startswith("ticker_")]:
            subjects |= {job.id.hex: job for job in load_jobs(job_ids)}
        if cron_ids := [event.subject for event in batch if event.signal.startswith("cron_")]:
            subjects |= {cron.id.hex: cron for cron in CronTicker.objects.filter_ids(cron_ids)}
        for event in batch:
            if subject := subjects.get(event.subject_hex):
                name = "job" if type(subject) is Job else "cron_ticker"
                arguments = {name: subject, **event.details}
                if "exception" in arguments and subject.id in errors:
                    arguments["exception"] = errors[subject.id]
                signals.send_signal(getattr(signals, event.signal), type(subject), **arguments)
            after_each()


_deliver: ContextVar[Callable[[Sequence[Event]], None]] = ContextVar("deliver", default=send_events)


def redirect_events(deliver: Callable[[Sequence[Event]], None]) -> AbstractContextManager[object]:
    """Pass events to `deliver`, such as to an executor: a coordinator runs no user code."""
    return _deliver.set(deliver)


def emit_event(signal: str, subjects: Iterable[UUID], **details: Any) -> None:
    if is_signal_connected(signal):
        emit_events([Event(signal, subject_id, details) for subject_id in subjects])


def emit_events(events: Sequence[Event]) -> None:
    if events:
        transaction.on_commit(partial(_deliver.get(), events), using=get_database_alias())
