"""Admin pages for workers and gates (the queues and functions that can be paused)."""

from typing import Any

from django.contrib import admin
from django.db.models import Count, OuterRef, QuerySet, Subquery
from django.http import HttpRequest
from django.utils.html import format_html_join
from django.utils.translation import gettext_lazy as _

from django_ticker.admin import actions
from django_ticker.admin.base import BaseAdmin, build_column
from django_ticker.choices import Status
from django_ticker.jobs.limits import ensure_gates
from django_ticker.models import Gate, Job, Worker
from django_ticker.monitoring import html
from django_ticker.monitoring.access import Access
from django_ticker.monitoring.statistics import get_function_names, get_queue_names


class ReadOnlyAdmin(BaseAdmin):
    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return obj is None and super().has_change_permission(request)


class WorkerAdmin(ReadOnlyAdmin):
    """The read-only `ModelAdmin` for `Worker`."""

    list_display = ["__str__", "state", "queue_names", "running", "heartbeat", "started"]
    status_fields = ("state", "queue_names", "heartbeat", "started")
    fields = readonly_fields = (
        *status_fields,
        "version",
        "processes",
        "threads",
        "error",
        "running_jobs",
    )
    ordering = ["-started_at"]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Worker]:
        jobs = Job.objects.filter(status=Status.RUNNING, worker_id=OuterRef("pk")).order_by()
        count = Subquery(jobs.values("worker_id").annotate(count=Count("*")).values("count"))
        return super().get_queryset(request).annotate(running_count=count)  # type: ignore[no-any-return]

    def get_object(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        if worker := super().get_object(request, *args, **kwargs):
            worker.visible_jobs = Access.from_user(request.user).get_jobs()
        return worker

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    @admin.display(description=_("Status"))
    def state(self, worker: Worker) -> str:
        kind, label = ("succeeded", _("Alive")) if worker.is_alive else ("failed", _("Lost"))
        return html.render_badge(kind, label)

    @admin.display(description=_("Queues"))
    def queue_names(self, worker: Worker) -> object:
        return worker.describe_queues()

    running = build_column(_("Running"), lambda row: row.running_count or 0)
    heartbeat = build_column(
        _("Last heartbeat"), lambda row: html.render_datetime(row.heartbeat_at)
    )
    started = build_column(_("Started"), lambda row: html.render_datetime(row.started_at))

    @admin.display(description=_("Running jobs"))
    def running_jobs(self, worker: Any) -> str:
        running = worker.visible_jobs.filter(status=Status.RUNNING, worker_id=worker.pk)
        site = self.admin_site.name
        links = [
            (html.get_job_url(job, site), job.function, html.format_job_duration(job))
            for job in running.order_by("started_at")[:50]
        ]
        return format_html_join("", '<div><a href="{}">{}</a>, {}</div>', links) or html.EMPTY_VALUE


class GateAdmin(ReadOnlyAdmin):
    """The `ModelAdmin` for `Gate`, which pauses and resumes queues and functions."""

    list_display = ["name", "scope", "state"]
    list_display_links = None
    list_filter = ["scope", "is_paused"]
    search_fields = ["name"]
    ordering = ["-is_paused", "-scope", "name"]
    actions = [actions.pause_gates, actions.resume_gates]

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> Any:
        if self.has_view_or_change_permission(request):
            ensure_gates(Gate.Scope.QUEUE, get_queue_names())
            ensure_gates(Gate.Scope.FUNCTION, get_function_names())
        return super().changelist_view(request, extra_context)

    @admin.display(description=_("Status"))
    def state(self, gate: Gate) -> str:
        kind, label = ("ready", _("Paused")) if gate.is_paused else ("succeeded", _("Open"))
        return html.render_badge(kind, label)
