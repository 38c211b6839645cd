"""Resolves command-line arguments to jobs and crons."""

from collections.abc import Iterable
from contextlib import suppress
from uuid import UUID

from django_ticker.exceptions import TickerValidationError, format_suggestion
from django_ticker.models import CronTicker, Job
from django_ticker.monitoring.functions import resolve_function_name
from django_ticker.scheduling.reconciliation import add_declared_crons
from django_ticker.text import format_value


def find_cron(text: str) -> CronTicker | None:
    add_declared_crons()
    return CronTicker.objects.find_by_name(text)


def find_job(text: str) -> Job | None:
    with suppress(ValueError):
        return Job.objects.filter(pk=UUID(text.strip())).first()  # type: ignore[no-any-return]
    return None


def find_latest_job(function: str) -> Job | None:
    """`function` may be a name that stored jobs have, but that is no longer registered."""
    with suppress(TickerValidationError):
        jobs = Job.objects.filter(function=resolve_function_name(function))
        return jobs.order_by("-pk").first()  # type: ignore[no-any-return]
    return None


def get_cron_or_raise(text: str) -> CronTicker:
    if cron := find_cron(text):
        return cron
    raise build_not_found_error("cron", text)


def get_job_or_raise(text: str) -> Job:
    if job := find_job(text):
        return job
    raise TickerValidationError(f"There is no job with the id {format_value(text)}.")


def build_not_found_error(kind: str, text: str, other_names: Iterable[str] = ()) -> Exception:
    names = [*CronTicker.objects.values_list("name", flat=True)[:5000], *other_names]
    hint = format_suggestion(text, names) or " See manage.py ticker list."
    return TickerValidationError(f"There is no {kind} {format_value(text)}.{hint}")
