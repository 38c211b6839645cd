"""Admin pages for time tickers and occurrences."""

from typing import Any

from django.contrib import admin, messages
from django.contrib.admin.utils import unquote
from django.core.exceptions import PermissionDenied, ValidationError
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponseRedirect
from django.template.defaultfilters import truncatechars
from django.utils.html import format_html
from django.utils.translation import gettext_lazy as _

from django_ticker.admin import actions, job_list
from django_ticker.admin.base import OPTIONS_FIELDSET, TickerAdmin, build_column
from django_ticker.admin.forms import NewJobForm, TickerForm
from django_ticker.choices import FINISHED, UNCLAIMED, OnConflict, RunCondition, Status
from django_ticker.db.transactions import atomic, lock_jobs
from django_ticker.jobs.orm import add_or_replace_job
from django_ticker.jobs.results import read_outcomes
from django_ticker.jobs.uniqueness import REPLACE_CHAIN_MESSAGE
from django_ticker.models import Job, TimeTicker
from django_ticker.monitoring import html
from django_ticker.monitoring.access import Access
from django_ticker.monitoring.chain_tree import build_chain_tree
from django_ticker.monitoring.diagnostics import explain_ticker
from django_ticker.registry import DEFAULT_QUEUE

_MAX_ATTEMPTS_SHOWN = 20


class JobAdmin(TickerAdmin):
    change_form_template = "admin/django_ticker/job.html"
    actions = [actions.run_now, actions.cancel, actions.retry, actions.delete_selected]
    deletion_note = _("Descendants and attempts are deleted too. This can't be undone.")
    list_display = ["title", "state", "due", "late_by", "run_duration"]
    list_filter = [
        job_list.StatusFilter,
        job_list.FinishedFilter,
        job_list.FunctionFilter,
        job_list.QueueFilter,
        job_list.CronFilter,
        job_list.GroupFilter,
        job_list.WorkerFilter,
    ]
    search_fields = ["description"]
    search_help_text = _("An id, a key, or part of a function's name or of a description.")
    paginator = job_list.JobPaginator
    ordering = ["-id"]
    sortable_by = []
    list_max_show_all = 0

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> Any:
        return job_list.JobChangeList

    def get_search_results(self, request: HttpRequest, queryset: Any, search_term: str) -> Any:
        return job_list.search_jobs(queryset, search_term), False

    @admin.display(description=_("Job"))
    def title(self, job: Any) -> str:
        name = job.cron_name or job.function or job.get_kind_display()
        queue_name = job.queue_name != DEFAULT_QUEUE and job.queue_name
        notes = filter(None, [truncatechars(job.description, 80), queue_name])
        return format_html("<span>{}</span><small>{}</small>", name, " \N{MIDDLE DOT} ".join(notes))

    @admin.display(description=_("Status"))
    def state(self, job: Any) -> str:
        note = html.render_progress_bar(job.latest_progress) or truncatechars(job.reason, 60)
        if job.outcome != job.status:
            note = str(_("Returned work"))
        return format_html("{}<small>{}</small>", html.render_badge(job.outcome), note)

    @admin.display(description=_("Due"))
    def due(self, job: Job) -> str:
        return html.render_datetime((job.origin and job.scheduled_for) or job.run_after)

    late_by = build_column(_("Late by"), html.format_lateness)
    run_duration = build_column(_("Duration"), html.format_job_duration)

    def is_editable(self, job: Job) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Job | None = None) -> bool:
        return super().has_change_permission(request, obj) and (not obj or self.is_editable(obj))

    def get_fieldsets(self, request: HttpRequest, obj: Job | None = None) -> Any:
        return []

    def get_detail_context(self, request: HttpRequest, ticker: Job) -> dict[str, Any]:
        attempts = ticker.attempt_logs.order_by("-claim")
        access = Access.from_user(request.user)
        nodes, is_truncated = build_chain_tree(ticker, access)
        outcome = read_outcomes([ticker])[ticker.pk]
        unfinished = ["run_now", "cancel"] if ticker.status == Status.SCHEDULED else ["cancel"]
        return {
            "action_names": ["retry"] if outcome in FINISHED else unfinished,
            "job": ticker,
            "access": access,
            "outcome": outcome,
            "findings": explain_ticker(ticker, access),
            "attempts": attempts[:_MAX_ATTEMPTS_SHOWN],
            "earlier_attempts": max(0, attempts.count() - _MAX_ATTEMPTS_SHOWN),
            "nodes": nodes,
            "is_tree_truncated": is_truncated,
            "retries": ticker.spec.get_retries(ticker.retries) if ticker.spec else ticker.retries,
        }


class ChildForm(TickerForm):
    retry_intervals: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fields["run_condition"].choices = RunCondition.choices  # type: ignore[attr-defined]
        self.initial["run_condition"] = RunCondition.ON_SUCCESS
        self.fields["arguments"].widget.attrs.update({"rows": 1, "class": "ticker-code"})

    def clean(self) -> dict[str, Any]:
        if self.data.get("on_conflict") == OnConflict.REPLACE:
            raise ValidationError(REPLACE_CHAIN_MESSAGE)
        return super().clean()


class ChildInline(admin.TabularInline):  # type: ignore[type-arg]
    """Only adds children. The chain tree shows the existing ones."""

    model, fk_name, form = TimeTicker, "parent", ChildForm
    fields = ["function", "arguments", "run_condition"]
    verbose_name, verbose_name_plural = _("child"), _("New children")
    extra, can_delete = 0, False

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        return TimeTicker.objects.none()  # type: ignore[no-any-return]


class TimeTickerAdmin(JobAdmin):
    """The `ModelAdmin` for `TimeTicker`. A job is editable until it is claimed."""

    def is_editable(self, job: Job) -> bool:
        return job.status in UNCLAIMED and not job.kind

    def get_fieldsets(self, request: HttpRequest, obj: Job | None = None) -> Any:
        if obj and not self.has_change_permission(request, obj):
            return []
        call = {"fields": ["function", "arguments", "description", "run_after"]}
        if obj:
            return [(_("Edit"), call), OPTIONS_FIELDSET]
        policy = ["on_conflict"] if self.has_change_permission(request) else []
        key = {"classes": ["collapse"], "fields": ["key", *policy, "unique_for"]}
        return [(None, call), (_("Key"), key), OPTIONS_FIELDSET]

    def get_form(self, request: Any, obj: Any = None, change: bool = False, **kwargs: Any) -> Any:
        return super().get_form(request, obj, change, form=self.form if obj else NewJobForm)

    def save_model(self, request: HttpRequest, obj: Job, form: Any, change: bool) -> None:
        if form.cleaned_data.get("on_conflict") != OnConflict.REPLACE:
            super().save_model(request, obj, form, change)
        elif self.has_change_permission(request):
            vars(obj).update(vars(add_or_replace_job(obj)))
        else:
            raise PermissionDenied

    def get_inlines(self, request: HttpRequest, obj: Job | None) -> Any:
        # A POST without the management form adds no children.
        has_formset = request.method != "POST" or "children-TOTAL_FORMS" in request.POST
        is_allowed = obj is None or self.has_change_permission(request, obj)
        return [ChildInline] if has_formset and is_allowed else []

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> Any:
        is_save = request.method == "POST" and "CHANGE_FORM-action" not in request.POST
        job = self.get_object(request, unquote(object_id)) if is_save else None
        if job is None or not self.has_change_permission(request):
            return super().change_view(request, object_id, *args, **kwargs)
        with atomic():
            rows = lock_jobs([job.pk], "status", "claims")
            if all(
                row.status in UNCLAIMED and request.POST.get("claims") in (None, str(row.claims))
                for row in rows
            ):
                return super().change_view(request, object_id, *args, **kwargs)
        message = _("Nothing was saved: the job was claimed or finished after the form was opened.")
        self.message_user(request, message, messages.ERROR)
        return HttpResponseRedirect(request.get_full_path())


class CronOccurrenceAdmin(JobAdmin):
    """The `ModelAdmin` for `CronOccurrence`. It has actions, but no add or edit form."""

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False
