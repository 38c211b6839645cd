"""Prometheus metrics. They are read from the database, so one scrape covers every worker."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any

from django.contrib.auth.decorators import login_not_required
from django.db import connections, transaction
from django.http import HttpRequest, HttpResponse, HttpResponseForbidden
from django.utils.crypto import constant_time_compare
from django.views import View
from django.views.decorators.cache import never_cache
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import GaugeMetricFamily

from django_ticker import clock
from django_ticker.choices import FINISHED, Status
from django_ticker.models import CronTicker
from django_ticker.monitoring import statistics
from django_ticker.monitoring.access import FULL_ACCESS, Access
from django_ticker.scheduling.overdue import select_last_success

WINDOW = timedelta(minutes=5)
QUANTILES = (0.5, 0.95, 1.0)
SAMPLE_SIZE = 2000  # Quantiles cover at most this many of the latest jobs of each status.

# The help text and the label names of each gauge.
_GAUGES = {
    "workers": ("Live workers.", []),
    "running": ("Running jobs.", []),
    "backlog": ("Jobs that are due and unclaimed.", ["queue", "function"]),
    "oldest_wait_seconds": ("Wait of the oldest due, unclaimed job.", ["queue", "function"]),
    "outcomes": ("Jobs that ended in the last 5 minutes.", ["status"]),
    "lateness_seconds": ("Start delay, in the last 5 minutes.", ["function", "quantile"]),
    "duration_seconds": ("Run time, in the last 5 minutes.", ["function", "quantile"]),
    "cron_last_success_timestamp_seconds": ("A cron's last success.", ["cron"]),
}


class TickerCollector:
    """A collector of the `django_ticker_*` gauges. Pass an instance to `REGISTRY.register()`."""

    access = FULL_ACCESS

    def describe(self) -> list[GaugeMetricFamily]:
        return []  # Without this method, registering the collector would query the database.

    def collect(self) -> Iterator[GaugeMetricFamily]:
        now, access = clock.now(), self.access
        backlog = {(row.queue_name, row.function): row for row in statistics.get_backlog(access)}
        yield _build_gauge("workers", [[len(statistics.get_live_workers(now))]])
        yield _build_gauge("running", [[access.get_jobs().filter_status(Status.RUNNING).count()]])
        yield _build_gauge("backlog", ((*key, row.jobs) for key, row in backlog.items()))
        waits = ((*key, max(0, (now - row.oldest).total_seconds())) for key, row in backlog.items())
        yield _build_gauge("oldest_wait_seconds", waits)
        counts = statistics.count_visible_finished(FINISHED, [now - WINDOW], 2 * WINDOW, access)
        yield _build_gauge("outcomes", zip(FINISHED, counts, strict=True))
        lateness, duration = defaultdict(list), defaultdict(list)
        for job in statistics.iter_finished_jobs(now - WINDOW, SAMPLE_SIZE, access):
            if job.started_at:
                due, started = clock.to_utc(job.run_after), clock.to_utc(job.started_at)
                finished = clock.to_utc(job.finished_at)
                lateness[job.function].append(max(0, (started - due).total_seconds()))
                duration[job.function].append((finished - started).total_seconds())
        yield _build_gauge("lateness_seconds", _iter_quantiles(lateness))
        yield _build_gauge("duration_seconds", _iter_quantiles(duration))
        crons = CronTicker.objects.all() if access.crons else CronTicker.objects.none()
        rows = crons.values_list("name", select_last_success())
        successes = ((name, clock.to_utc(success).timestamp()) for name, success in rows if success)
        yield _build_gauge("cron_last_success_timestamp_seconds", successes)


def _build_gauge(name: str, rows: Iterable[Any]) -> GaugeMetricFamily:
    help_text, label_names = _GAUGES[name]
    gauge = GaugeMetricFamily(f"django_ticker_{name}", help_text, labels=label_names)
    for *label_values, value in rows:
        gauge.add_metric(label_values, value)
    return gauge


def _iter_quantiles(samples: dict[str, list[float]]) -> Iterator[tuple[str, str, float]]:
    for function, values in samples.items():
        values.sort()
        for quantile in QUANTILES:
            yield function, f"{quantile:g}", values[round(quantile * (len(values) - 1))]


class MetricsView(View):
    """Serves the metrics. Route to `MetricsView.as_view(token="...")`.

    A request with `Authorization: Bearer <token>` gets all of them. A staff user with the
    `view_worker` permission gets those that their permissions allow. Any other request gets 403.
    """

    token = ""

    @classmethod
    def as_view(cls, **initkwargs: Any) -> Any:
        view = never_cache(super().as_view(**initkwargs))
        for alias in connections:  # On SQLite, a transaction would hold the write lock.
            view = transaction.non_atomic_requests(alias)(view)
        return login_not_required(view)  # A scraper has no session.

    def get(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        user: Any = getattr(request, "user", None)
        authorization = request.headers.get("Authorization", "")
        has_token = self.token and constant_time_compare(authorization, f"Bearer {self.token}")
        is_staff = getattr(user, "is_staff", False)
        if not (has_token or (is_staff and user.has_perm("django_ticker.view_worker"))):
            return HttpResponseForbidden()
        collector = TickerCollector()
        collector.access = FULL_ACCESS if has_token else Access.from_user(user)
        return HttpResponse(generate_latest(collector), content_type=CONTENT_TYPE_LATEST)
