"""Query parameters of the list routes.

Each filter sets its lookup, because the default is the project's `FILTERS_DEFAULT_LOOKUP_EXPR`.
"""

from datetime import datetime
from typing import Any

from django import forms
from django_filters import rest_framework as filters

from django_ticker import clock
from django_ticker.choices import FINISHED, Status
from django_ticker.models import CronTicker


class DateTimeField(forms.CharField):
    def clean(self, value: str | None) -> datetime | None:
        # An offset's plus sign arrives as a space unless the client has escaped it.
        text = super().clean(value)
        return clock.to_datetime(text[:11] + text[11:].replace(" ", "+")) if text else None


class DateTimeFilter(filters.IsoDateTimeFilter):  # type: ignore[misc]
    field_class = DateTimeField


class StatusField(forms.MultipleChoiceField):
    def to_python(self, value: Any) -> list[str]:
        names = (name.strip().lower() for item in value or () for name in item.split(","))
        return [name for name in names if name]


class StatusFilter(filters.MultipleChoiceFilter):  # type: ignore[misc]
    field_class = StatusField

    def filter(self, jobs: Any, statuses: list[str]) -> Any:
        if len(statuses) == 1:
            return jobs.filter_status(statuses[0])
        return jobs.filter(status__in=statuses) if statuses else jobs


class JobFilter(filters.FilterSet):  # type: ignore[misc]
    status = StatusFilter(choices=Status.choices)
    function = filters.CharFilter(lookup_expr="exact")
    queue = filters.CharFilter("queue_name", "exact")
    key = filters.CharFilter(lookup_expr="exact")
    cron = filters.CharFilter(method="filter_cron", help_text="A cron's name or id.")
    parent = filters.UUIDFilter("parent_id", "exact")
    root = filters.UUIDFilter("root_id", "exact")
    group = filters.UUIDFilter("group_id", "exact")
    created_after = DateTimeFilter("created_at", "gte")
    created_before = DateTimeFilter("created_at", "lt")
    due_after = DateTimeFilter("run_after", "gte")
    due_before = DateTimeFilter("run_after", "lt")
    finished_after = DateTimeFilter("finished_at", method="filter_finished_after")
    finished_before = DateTimeFilter("finished_at", "lt")

    def filter_cron(self, jobs: Any, name: str, value: str) -> Any:
        cron = CronTicker.objects.find_by_name(value)
        return jobs.filter(cron_ticker=cron) if cron else jobs.none()

    def filter_finished_after(self, jobs: Any, name: str, value: datetime) -> Any:
        return jobs.filter(status__in=FINISHED, finished_at__gte=value)


class CronFilter(filters.FilterSet):  # type: ignore[misc]
    name = filters.CharFilter(lookup_expr="exact")
    function = filters.CharFilter(lookup_expr="exact")
    queue = filters.CharFilter("queue_name", "exact")
    is_enabled = filters.BooleanFilter(lookup_expr="exact")
    next_run_after = DateTimeFilter("next_run_at", "gte")
    next_run_before = DateTimeFilter("next_run_at", "lt")
