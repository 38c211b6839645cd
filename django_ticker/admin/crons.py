"""Admin pages for cron tickers."""

from datetime import datetime
from typing import Any

from django.contrib import admin
from django.contrib.admin.views.main import ChangeList
from django.core.exceptions import ValidationError
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils import timezone
from django.utils.html import format_html, format_html_join
from django.utils.translation import gettext_lazy as _

from django_ticker import clock
from django_ticker.admin import actions
from django_ticker.admin.base import OPTIONS_FIELDSET, TickerAdmin
from django_ticker.choices import Status
from django_ticker.conf import conf
from django_ticker.exceptions import TickerValidationError
from django_ticker.models import CronTicker
from django_ticker.monitoring.access import Access
from django_ticker.monitoring.diagnostics import explain_ticker
from django_ticker.monitoring.formatting import format_datetime
from django_ticker.monitoring.html import format_json, render_badge, render_datetime
from django_ticker.monitoring.preview import preview_schedule
from django_ticker.monitoring.statistics import get_latest_occurrences
from django_ticker.scheduling.declarations import find_differences
from django_ticker.scheduling.reconciliation import add_declared_crons

_LIST_OUTCOME_COUNT, _DETAIL_OUTCOME_COUNT = 10, 30


class SourceFilter(admin.SimpleListFilter):
    title, parameter_name = _("source"), "source"

    def lookups(self, request: HttpRequest, model_admin: Any) -> Any:
        return [
            ("code", _("Code")),
            ("edited", _("Code, edited")),
            ("retired", _("Retired")),
            ("data", _("Data, created at run time")),
        ]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> Any:
        if self.value() == "edited":
            edits = queryset.filter(is_declared=True).values_list("pk", "edited_fields")
            return queryset.filter(pk__in=[pk for pk, fields in edits if fields])
        sources = {
            "code": Q(is_declared=True),
            "retired": Q(is_retired=True),
            "data": Q(is_declared=False),
        }
        return queryset.filter(sources.get(self.value() or "", Q()))


class CronChangeList(ChangeList):
    def get_results(self, request: HttpRequest) -> None:
        super().get_results(request)
        self.result_list = crons = list(self.result_list)
        _attach_latest_occurrences(crons, _LIST_OUTCOME_COUNT, Access.from_user(request.user))


def _attach_latest_occurrences(crons: list[Any], count: int, access: Access) -> None:
    latest = get_latest_occurrences([cron.pk for cron in crons if access.occurrences], count)
    for cron in crons:
        cron.latest_occurrences = latest.get(cron.pk, [])


class CronTickerAdmin(TickerAdmin):
    """The `ModelAdmin` for `CronTicker`."""

    change_form_template = "admin/django_ticker/cron.html"
    actions = [
        actions.run_cron,
        actions.pause,
        actions.resume,
        actions.backfill,
        actions.reset_to_code,
        actions.delete_selected,
    ]
    deletion_note = _(
        "Unclaimed occurrences are cancelled, and past ones are kept as history. "
        "A cron declared in code is created again: pause it instead."
    )
    list_display = ["name", "schedule", "next_run", "outcomes", "source"]
    list_filter = ["is_enabled", SourceFilter]
    search_fields = ["name", "function", "description"]
    ordering = ["name"]
    fragment_names = ["function", "preview"]

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> Any:
        add_declared_crons()
        return CronChangeList

    def get_list_display(self, request: HttpRequest) -> Any:
        access = Access.from_user(request.user)
        columns = super().get_list_display(request)
        return [column for column in columns if column != "outcomes" or access.occurrences]

    @admin.display(description=_("Schedule"))
    def schedule(self, cron: CronTicker) -> str:
        try:
            text = cron.cron.describe()
        except TickerValidationError as error:
            text = str(error)
        zone = cron.time_zone or conf.TIME_ZONE.key
        return format_html("{}<small><code>{}</code> {}</small>", text, cron.expression, zone)

    @admin.display(description=_("Next run"), ordering="next_run_at")
    def next_run(self, cron: CronTicker) -> str:
        if not cron.is_enabled:
            return render_badge("ready", _("Paused"))
        if cron.error:
            return render_badge("failed", _("Broken"))
        return render_datetime(cron.next_run_at)

    @admin.display(description=_("Latest outcomes"))
    def outcomes(self, cron: Any) -> str:
        url = self.get_admin_url("changelist").replace("/cronticker/", "/cronoccurrence/")
        links = []
        for job in cron.latest_occurrences:
            title = f"{format_datetime(job.scheduled_for)}: {Status(job.outcome).label}"
            links.append((url, job.id, job.outcome, title))
        link = '<a href="{0}{1}/change/" class="ticker-{2}" title="{3}" aria-label="{3}"></a>'
        strip = format_html_join("", link, links)
        return format_html('<span class="ticker-strip">{}</span>', strip)

    @admin.display(description=_("Source"))
    def source(self, cron: CronTicker) -> str:
        badges = [
            (cron.is_retired, "cancelled", _("Retired")),
            (cron.undeclared_since and not cron.is_retired, "failed", _("Gone from the code")),
            (cron.is_declared and not cron.undeclared_since, "plain", _("Code")),
            (not cron.is_declared, "plain", _("Data")),
            (cron.edited_fields, "ready", _("Edited")),
        ]
        rendered = ([render_badge(kind, label)] for applies, kind, label in badges if applies)
        return format_html_join(" ", "{}", rendered)

    def get_fieldsets(self, request: HttpRequest, obj: CronTicker | None = None) -> Any:
        title = _("Edit") if obj and self.has_change_permission(request, obj) else None
        name = [] if obj and obj.is_declared else ["name"]
        fields = ["expression", "time_zone", "function", "arguments", "description", "is_enabled"]
        policies = ["overlap", "catchup", "missed_after", "on_clock_gap", "jitter"]
        time_limits = ["expect_success_within", "start_at", "end_at"]
        return [
            (title, {"fields": name + fields}),
            (_("Policies"), {"classes": ["collapse"], "fields": policies + time_limits}),
            OPTIONS_FIELDSET,
        ]

    def formfield_for_dbfield(self, db_field: Any, request: HttpRequest, **kwargs: Any) -> Any:
        help_texts = {
            "name": _("Leave it empty to generate a name."),
            "expression": _("Five fields, or six with seconds first. Also @daily or @every 90m."),
            "time_zone": _("Leave it empty for %s.") % conf.TIME_ZONE.key,
        }
        extra = {"help_text": help_texts[db_field.name]} if db_field.name in help_texts else {}
        return super().formfield_for_dbfield(db_field, request, **kwargs | extra)

    def get_detail_context(self, request: HttpRequest, ticker: CronTicker) -> dict[str, Any]:
        cron: Any = CronTicker.objects.get(pk=ticker.pk)  # An invalid form has mutated `ticker`.
        access = Access.from_user(request.user)
        _attach_latest_occurrences([cron], _DETAIL_OUTCOME_COUNT, access)
        differences = [
            (cron._meta.get_field(name).verbose_name, *map(format_json, values))
            for name, values in find_differences(cron).items()
        ]
        toggle = "pause" if ticker.is_enabled else "resume"
        reset = ["reset_to_code"] if ticker.edited_fields else []
        return {
            "action_names": ["run_cron_now", toggle, "backfill", *reset],
            "access": access,
            "findings": explain_ticker(cron, access),
            "differences": differences,
            "summary": [
                (column.short_description, column(cron))  # type: ignore[union-attr]
                for column in (self.schedule, self.next_run, self.outcomes, self.source)
                if column != self.outcomes or access.occurrences
            ],
        }

    def preview_view(self, request: HttpRequest) -> HttpResponse:
        names = ("expression", "time_zone", "on_clock_gap")
        values = {name: request.GET.get(name, "") for name in names}
        try:
            bounds = {name: _parse_split_datetime(request, name) for name in ("start_at", "end_at")}
            context = preview_schedule(**values, **bounds)
        except ValidationError as error:
            context = {"error": " ".join(error.messages)}
        return self.render_fragment(request, "preview", **context)


def _parse_split_datetime(request: HttpRequest, name: str) -> datetime | None:
    text = f"{request.GET.get(f'{name}_0', '')} {request.GET.get(f'{name}_1', '')}".strip()
    return clock.to_datetime(text, timezone.get_current_timezone()) if text else None
