"""Builds the template context of the admin's overview page, limited by the user's `Access`."""

from collections import Counter
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from django.utils import timezone
from django.utils.http import urlencode
from django.utils.translation import gettext as _

from django_ticker import clock
from django_ticker.choices import Status
from django_ticker.models import CronTicker
from django_ticker.monitoring import statistics
from django_ticker.monitoring.access import Access
from django_ticker.monitoring.health import Problem, check_health, find_failing_crons
from django_ticker.scheduling.reconciliation import add_declared_crons

_MAX_UPCOMING = 8


class Bar(NamedTuple):
    """Lengths are percentages of the chart, as strings so that templates don't localize them."""

    bucket: statistics.Bucket
    x: str
    width: str
    succeeded: str
    failed: str


class Chart(NamedTuple):
    title: str
    bars: list[Bar]
    succeeded: int
    failed: int
    peak: int
    ticks: list[str]


def build_overview(urls: dict[str, str], access: Access) -> dict[str, Any]:
    """`urls` has the changelist URL of each model that the user may view, by class name."""
    now, report = clock.now(), check_health(access=access)
    context: dict[str, Any] = {"urls": urls}
    problems = report.problems
    if "CronTicker" in urls:
        add_declared_crons()
        problems = [*problems, *find_failing_crons(now)]
        crons = CronTicker.objects.filter(is_enabled=True, is_dormant=False)
        planned = crons.filter(next_run_at__isnull=False)
        context["next_crons"] = planned.order_by("next_run_at")[:_MAX_UPCOMING]
    problems = sorted(problems, key=lambda problem: problem.is_notice)
    context["problems"] = [(problem, _get_problem_url(problem, urls)) for problem in problems]
    if "Worker" in urls:
        context["workers"] = report.workers
    if "TimeTicker" in urls:
        scheduled = access.get_jobs().filter(status=Status.SCHEDULED).order_by("run_after")
        context["next_jobs"] = scheduled.defer("arguments", "metadata")[:_MAX_UPCOMING]
    if {"TimeTicker", "CronOccurrence"} & urls.keys():
        totals = statistics.count_jobs_by_status(access)
        occurrences = statistics.count_occurrences_by_status() if access.occurrences else Counter()
        context["counts"] = [
            (status, totals[status], totals[status] - occurrences[status], occurrences[status])
            for status in Status
        ]
        context["charts"] = [
            _build_chart(_("Last hour"), now, timedelta(minutes=2), 30, access),
            _build_chart(_("Last day"), now, timedelta(hours=1), 24, access),
        ]
        groups = statistics.get_failure_groups(now - timedelta(days=1), access)
        list_urls = {False: urls.get("TimeTicker"), True: urls.get("CronOccurrence")}
        context["failures"] = [
            (group, url) for group in groups if (url := list_urls[group.is_occurrence])
        ]
    return context


def _get_problem_url(problem: Problem, urls: dict[str, str]) -> str:
    model, query = {
        "cron": ("CronTicker", {"q": problem.subject}),
        "paused": ("Gate", {"is_paused__exact": "1"}),
        "unknown": ("TimeTicker", {"status": "ready", "function": problem.subject}),
        "limit": ("TimeTicker", {"status": "ready", "function": problem.subject}),
        "unserved": ("TimeTicker", {"status": "ready", "queue_name": problem.subject}),
        "backlog": ("TimeTicker", {"status": "ready", "queue_name": problem.subject}),
    }.get(problem.code.partition("-")[0], ("", {}))
    return f"{urls[model]}?{urlencode(query)}" if problem.subject and model in urls else ""


def _build_chart(title: str, now: datetime, width: timedelta, count: int, access: Access) -> Chart:
    buckets = statistics.get_activity(now, width, count, access)
    peak = max(bucket.succeeded + bucket.failed for bucket in buckets)

    def format_height(job_count: int) -> str:
        # The minimum keeps one failure among thousands visible.
        return f"{job_count and max(2, 98 * job_count / peak):.1f}"

    bars = []
    for index, bucket in enumerate(buckets):
        heights = format_height(bucket.succeeded), format_height(bucket.failed)
        bars.append(Bar(bucket, f"{100 * index / count:.2f}", f"{80 / count:.2f}", *heights))
    zone = timezone.get_current_timezone()
    tick_times = (buckets[0].start, buckets[count // 2].start, now)
    ticks = [f"{time.astimezone(zone):%H:%M %Z}" for time in tick_times]
    succeeded = sum(bucket.succeeded for bucket in buckets)
    return Chart(title, bars, succeeded, sum(bucket.failed for bucket in buckets), peak, ticks)
