"""Admin pages, registered on the default site. For a custom `AdminSite`, call `register()`."""

from django.contrib import admin

from django_ticker.admin.crons import CronTickerAdmin
from django_ticker.admin.jobs import CronOccurrenceAdmin, TimeTickerAdmin
from django_ticker.admin.workers import GateAdmin, WorkerAdmin
from django_ticker.models import CronOccurrence, CronTicker, Gate, TimeTicker, Worker

__all__ = [
    "CronOccurrenceAdmin",
    "CronTickerAdmin",
    "GateAdmin",
    "TimeTickerAdmin",
    "WorkerAdmin",
    "register",
]


def register(site: admin.AdminSite) -> None:
    """Register the time ticker, cron ticker, occurrence, worker and gate pages on `site`.

    The default `admin.site` has them already. Raises `AlreadyRegistered` if `site` does.
    """
    site.register(TimeTicker, TimeTickerAdmin)
    site.register(CronTicker, CronTickerAdmin)
    site.register(CronOccurrence, CronOccurrenceAdmin)
    site.register(Worker, WorkerAdmin)
    site.register(Gate, GateAdmin)


register(admin.site)
