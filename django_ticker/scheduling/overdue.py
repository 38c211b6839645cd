"""Detects crons that exceed `expect_success_within` with no success, and their recovery."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from django.db.models import OuterRef, Subquery

from django_ticker import clock
from django_ticker.db.transactions import atomic
from django_ticker.jobs.events import emit_event
from django_ticker.jobs.results import filter_successes, select_outcome_time
from django_ticker.models import CronTicker

_NEVER = datetime(9999, 1, 1, tzinfo=UTC)


def select_last_success() -> Subquery:
    """Select when the outer cron's latest success finished, including its returned work."""
    successes = filter_successes(OuterRef("pk"))
    return Subquery(successes.values_list(select_outcome_time())[:1])


def iter_overdue_states(now: datetime, **filters: object) -> Iterator[tuple[Any, bool]]:
    """Yield each cron that has `expect_success_within`, and whether it is overdue."""
    return ((cron, now > deadline) for cron, deadline in _iter_deadlines(**filters))


def _iter_deadlines(**filters: object) -> Iterator[tuple[Any, datetime]]:
    crons = CronTicker.objects.filter(expect_success_within__isnull=False, **filters)
    crons = crons.annotate(succeeded_at=select_last_success())
    starts = ("created_at", "counts_from", "start_at", "succeeded_at")
    columns = ("id", "name", "is_enabled", "is_dormant", "expect_success_within", "overdue_since")
    for cron in crons.values_list(*columns, *starts, named=True):
        since = max(clock.to_utc(start) for name in starts if (start := getattr(cron, name)))
        has_deadline = cron.is_enabled and not cron.is_dormant
        yield cron, since + cron.expect_success_within if has_deadline else _NEVER


def update_overdue_crons(now: datetime) -> datetime | None:
    """Return the next deadline (`_NEVER` if all have passed), or None if no cron has one."""
    crons = list(_iter_deadlines())
    for cron, deadline in crons:
        overdue_since, succeeded_at = map(clock.to_utc, (cron.overdue_since, cron.succeeded_at))
        if overdue_since is None and now > deadline:
            _set_overdue_since(cron, now, "cron_overdue")
        elif overdue_since and succeeded_at:
            is_recent = now - succeeded_at <= cron.expect_success_within
            if is_recent or succeeded_at >= overdue_since:
                _set_overdue_since(cron, None, "cron_recovered")
    return min((deadline if deadline >= now else _NEVER for _, deadline in crons), default=None)


def _set_overdue_since(cron: Any, overdue_since: datetime | None, signal: str) -> None:
    """Compare and set, so that only one of the workers that detect a change sends `signal`."""
    with atomic():
        row = CronTicker.objects.filter(pk=cron.id, overdue_since=cron.overdue_since)
        if row.lock_ids(skip=True):
            row.update_unchecked(overdue_since=overdue_since)
            emit_event(signal, [cron.id])
