"""Admin actions. Each works in batches, logs the rows it changed, and reports the rejected ones."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any
from uuid import UUID

from django.contrib import admin, messages
from django.contrib.admin import ActionLocation
from django.contrib.admin.models import CHANGE, DELETION, LogEntry
from django.db.models import ProtectedError, QuerySet, RestrictedError
from django.forms import Form
from django.http import HttpRequest, HttpResponse
from django.template.response import TemplateResponse
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from django_ticker import clock
from django_ticker.admin.forms import BackfillForm
from django_ticker.db.transactions import iter_id_batches
from django_ticker.exceptions import TickerValidationError
from django_ticker.jobs.limits import set_gate_paused
from django_ticker.jobs.retention import find_undeletable_ids
from django_ticker.models import CronTicker, Gate, Job
from django_ticker.operations import ACTIONS, describe_rejection, run_cron_or_raise

# Takes a batch of rows, and returns the reason for each one that it rejected, by primary key.
type BatchOperation = Callable[[list[Any]], dict[UUID, Any]]

_ALL_LOCATIONS = [ActionLocation.CHANGE_LIST, ActionLocation.CHANGE_FORM]
# The fields that `__str__` and the operations read.
_LOADED_FIELDS: dict[Any, tuple[str, ...]] = {
    Job: ("description", "function", "kind", "status", "root_id"),
    CronTicker: ("name",),
    Gate: ("scope", "name"),
}


def _run_in_batches(
    model_admin: Any,
    request: HttpRequest,
    queryset: QuerySet[Any],
    label: Any,
    operation: BatchOperation,
    action_flag: int = CHANGE,
) -> None:
    changed_count, reason_counts = 0, Counter[str]()
    field_names = _LOADED_FIELDS[model_admin.opts.concrete_model]
    for ids in iter_id_batches(queryset):
        rows = list(model_admin.model._default_manager.filter(pk__in=ids).only(*field_names))
        rejections = operation(rows)
        changed = [row for row in rows if row.pk not in rejections]
        LogEntry.objects.log_actions(str(request.user.pk), changed, action_flag, str(label))
        changed_count += len(changed)
        reason_counts.update(map(str, rejections.values()))
    summary = _("%(action)s: done for %(count)d.") % {"action": label, "count": changed_count}
    level = messages.SUCCESS if changed_count else messages.WARNING
    model_admin.message_user(request, summary, level)
    for reason, count in reason_counts.most_common(5):
        message = _("Left %(count)d unchanged: %(reason)s") % {"count": count, "reason": reason}
        model_admin.message_user(request, message, messages.WARNING)


def _apply_to_each(function: Callable[[Any], object], rows: list[Any]) -> dict[UUID, Any]:
    rejections: dict[UUID, Any] = {}
    for row in rows:
        try:
            function(row)
        except TickerValidationError as error:
            rejections[row.pk] = " ".join(error.messages)
        except ProtectedError, RestrictedError:
            rejections[row.pk] = _("A protected foreign key refers to the row.")
    return rejections


def _apply_to_tickers(name: str, tickers: list[Any]) -> dict[UUID, str]:
    changed_ids = ACTIONS[name]([ticker.pk for ticker in tickers], clock.now())
    rejected = [ticker for ticker in tickers if ticker.pk not in changed_ids]
    return {row.pk: describe_rejection(name, getattr(row, "status", "")) for row in rejected}


def _apply_to_gates(name: str, gates: list[Gate]) -> dict[UUID, str]:
    rejected = [row for row in gates if not set_gate_paused(row.scope, row.name, name == "pause")]
    return {row.pk: describe_rejection(name, "") for row in rejected}


def _build_action(name: str, label: Any, operation: BatchOperation | None = None) -> Any:
    def run_action(model_admin: Any, request: HttpRequest, queryset: QuerySet[Any]) -> None:
        default = partial(_apply_to_tickers, name)
        _run_in_batches(model_admin, request, queryset, label, operation or default)

    run_action.__name__ = name
    decorate = admin.action(permissions=["change"], description=label, location=_ALL_LOCATIONS)
    return decorate(run_action)


run_now = _build_action("run_now", _("Run now"))
cancel = _build_action("cancel", _("Cancel"))
retry = _build_action("retry", _("Retry"))
pause = _build_action("pause", _("Pause"))
resume = _build_action("resume", _("Resume"))
reset_to_code = _build_action("reset_to_code", _("Reset to code"))
run_cron = _build_action("run_cron_now", _("Run now"), partial(_apply_to_each, run_cron_or_raise))
pause_gates = _build_action("pause", _("Pause"), partial(_apply_to_gates, "pause"))
resume_gates = _build_action("resume", _("Resume"), partial(_apply_to_gates, "resume"))


@admin.action(permissions=["change"], description=_("Backfill"), location=_ALL_LOCATIONS)
def backfill(model_admin: Any, request: HttpRequest, queryset: QuerySet[Any]) -> Any:
    form = BackfillForm(request.POST if "confirmed" in request.POST else None)
    if not form.is_valid():
        note = _("Slots in this period that have not run will run, oldest first, one at a time.")
        return _render_confirmation(model_admin, request, queryset, _("Backfill"), note, form)

    def backfill_cron(cron: CronTicker) -> None:
        if not cron.backfill(**form.cleaned_data):
            raise TickerValidationError(_("The cron has no slot left to run in that period."))

    operation = partial(_apply_to_each, backfill_cron)
    return _run_in_batches(model_admin, request, queryset, _("Backfill"), operation)


@admin.action(permissions=["delete"], description=_("Delete"), location=ActionLocation.CHANGE_LIST)
def delete_selected(model_admin: Any, request: HttpRequest, queryset: QuerySet[Any]) -> Any:
    """Replaces Django's action, which loads every selected row and all its related rows."""
    if not {"confirmed", "post"} & request.POST.keys():
        note = model_admin.deletion_note
        return _render_confirmation(model_admin, request, queryset, _("Delete"), note)

    def delete_batch(rows: list[Any]) -> dict[UUID, Any]:
        ids = find_undeletable_ids(request.user, model_admin.model, [row.pk for row in rows])
        rejections = dict.fromkeys(ids, _("You lack permission to delete a related row."))
        deletable = [row for row in rows if row.pk not in rejections]
        try:
            model_admin.model.objects.filter(pk__in=[row.pk for row in deletable]).delete()
        except TickerValidationError, ProtectedError, RestrictedError:
            rejections |= _apply_to_each(lambda row: row.delete(), deletable)
        return rejections

    return _run_in_batches(model_admin, request, queryset, _("Delete"), delete_batch, DELETION)


def _render_confirmation(
    model_admin: Any,
    request: HttpRequest,
    queryset: QuerySet[Any],
    title: Any,
    note: Any,
    form: Form | None = None,
) -> HttpResponse:
    """Render a page that resubmits the action's request, with `form`'s fields added."""
    names = ("action", "CHANGE_FORM-action", "select_across", "index", "_selected_action")
    context = model_admin.admin_site.each_context(request) | {
        "title": title,
        "opts": model_admin.opts,
        "note": note,
        "form": form,
        "media": model_admin.media + form.media if form else model_admin.media,
        "count": queryset.count(),
        "examples": queryset[:5],
        "hidden_inputs": [(name, value) for name in names for value in request.POST.getlist(name)],
        "timezone_name": timezone.get_current_timezone_name(),
    }
    request.current_app = model_admin.admin_site.name
    return TemplateResponse(request, "admin/django_ticker/confirm.html", context)
