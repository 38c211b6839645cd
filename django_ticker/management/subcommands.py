"""The handlers of `manage.py ticker`. Their parameters are named after the parsed arguments."""

import json
from contextlib import suppress
from typing import Any, NamedTuple

from django_ticker import clock, exceptions, operations
from django_ticker.choices import Status
from django_ticker.conf import conf
from django_ticker.db.transactions import iter_id_batches
from django_ticker.exceptions import TickerValidationError
from django_ticker.execution.foreground import run_in_foreground
from django_ticker.jobs.actions import cancel_by_key
from django_ticker.jobs.enqueue import enqueue_calls
from django_ticker.jobs.limits import set_gate_paused
from django_ticker.jobs.retention import prune_history
from django_ticker.management import lookup
from django_ticker.models import CronTicker, Gate, Job
from django_ticker.monitoring.diagnostics import explain_ticker
from django_ticker.monitoring.formatting import format_datetime
from django_ticker.monitoring.functions import find_function, resolve_function_name
from django_ticker.monitoring.health import MAX_WAIT, check_health
from django_ticker.monitoring.statistics import get_queue_names, select_last_outcome
from django_ticker.options import read_option, read_options
from django_ticker.registry import registry
from django_ticker.scheduling.reconciliation import add_declared_crons
from django_ticker.text import to_single_line
from django_ticker.validators import to_duration, to_time_zone

_JOB_FIELDS = ("id", "function", "status", "reason", "return_value")
# The message for a job that still has this status after it was cancelled.
_STATUS_MESSAGES: dict[str, str] = {
    Status.RUNNING: "is asked to stop",
    Status.SUCCEEDED: "has succeeded, and the work that it returned is cancelled",
}


class CommandResult(NamedTuple):
    text: str
    data: object  # Printed instead of `text` with --json.
    error: str = ""  # If set, the exit code is 1.


def _join_lines(*lines: str) -> str:
    return "\n".join(map(to_single_line, lines))


def _format_table(rows: list[list[str]]) -> str:
    rows = [[to_single_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)


def list_crons() -> CommandResult:
    add_declared_crons()
    columns = ("name", "function", "expression", "time_zone", "is_enabled", "next_run_at", "error")
    crons = CronTicker.objects.order_by("name").annotate(last_outcome=select_last_outcome())
    rows = list(crons.values(*columns, "is_retired", "undeclared_since", "last_outcome"))
    table = [["NAME", "EXPRESSION", "ZONE", "NEXT RUN", "LAST OUTCOME"]]
    for row in rows:
        row["time_zone"] = row["time_zone"] or conf.TIME_ZONE.key
        row["next_run_at"] = clock.to_utc(row["next_run_at"])
        row["undeclared_since"] = clock.to_utc(row["undeclared_since"])
        next_run, last_outcome = _format_next_run(row), row["last_outcome"] or "-"
        table.append([row["name"], row["expression"], row["time_zone"], next_run, last_outcome])
    return CommandResult(_format_table(table) if rows else "There are no crons.", rows)


def _format_next_run(row: dict[str, Any]) -> str:
    if not row["is_enabled"] or row["is_retired"]:
        return "retired" if row["is_enabled"] else "paused"
    if row["undeclared_since"]:
        return "gone from the code"
    with suppress(TickerValidationError):
        if (zone := to_time_zone(row["time_zone"])) and not row["error"]:
            return format_datetime(row["next_run_at"], zone) if row["next_run_at"] else "-"
    return "broken"


def explain_subject(subject: str) -> CommandResult:
    row = lookup.find_job(subject) or lookup.find_cron(subject) or lookup.find_latest_job(subject)
    if row is None and (spec := find_function(subject)):
        raise TickerValidationError(f"{spec.name} has no cron, and no job has been enqueued.")
    if row is None:
        raise lookup.build_not_found_error("job or cron", subject, registry.functions)
    findings = explain_ticker(row)
    title = f"Job {row.pk} ({row})" if isinstance(row, Job) else f"Cron {row}"
    text = _join_lines(title, *(f"  {finding.message}" for finding in findings))
    return CommandResult(text, {"id": row.pk, "findings": [item._asdict() for item in findings]})


def run_job(
    name: str,
    arguments: str | None,
    here: bool,
    key: str | None,
    on_conflict: str | None,
    unique_for: str | None,
) -> CommandResult:
    key_options = {"key": key, "on_conflict": on_conflict, "unique_for": unique_for}
    options = read_options({k: v for k, v in key_options.items() if v})
    cron, spec = lookup.find_cron(name), find_function(name)
    values = None if arguments is None else _parse_arguments(arguments)

    def enqueue_job() -> Job:
        if options and (here or (cron and not spec)):
            message = "--key, --on-conflict and --unique-for cannot be used with a cron or --here."
            raise TickerValidationError(message)
        if cron and not options:
            return operations.run_cron_or_raise(cron, values)
        if spec:
            call = spec.signature.encode({} if values is None else values)
            return enqueue_calls(spec, options, [call])[0]
        raise lookup.build_not_found_error("cron or function", name, registry.functions)

    job = run_in_foreground(enqueue_job) if here else enqueue_job()
    data = {field: getattr(job, field) for field in _JOB_FIELDS}
    if options:
        return CommandResult(f"Job {job.pk} holds the key, and is {job.status}.", data)
    if not job.started_at:
        return CommandResult(f"Enqueued job {job.pk}.", data)
    lines = [f"Job {job.pk} {job.status}. {job.reason}".strip()]
    if job.return_value is not None:
        lines.append(f"Return value: {json.dumps(job.return_value, ensure_ascii=False)}")
    text, is_success = _join_lines(*lines), job.status in (Status.SUCCEEDED, Status.SKIPPED)
    return CommandResult(text, data) if is_success else CommandResult("", data, text)


def _parse_arguments(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        message = f"""--arguments is not JSON ({error}). Pass an object: '{{"order_id": 7}}'."""
        raise TickerValidationError(message) from None


def set_paused(
    is_paused: bool, names: list[str], queue: str | None, function: str | None
) -> CommandResult:
    if not (names or queue or function):
        raise TickerValidationError("A cron name, --queue or --function is required.")
    crons, queue_names = [lookup.get_cron_or_raise(name) for name in names], get_queue_names()
    is_unknown_queue = is_paused and queue and queue.strip() not in queue_names
    gates = [(Gate.Scope.QUEUE, read_option("queue_name", queue))] if queue else []
    gates += [(Gate.Scope.FUNCTION, resolve_function_name(function))] if function else []
    changes = [("cron", cron.name, cron.pause() if is_paused else cron.resume()) for cron in crons]
    changes += [(kind.value, name, set_gate_paused(kind, name, is_paused)) for kind, name in gates]
    verb, state = ("Paused", "was paused already") if is_paused else ("Resumed", "was not paused")
    lines = [
        f"{verb} {kind} {name}." if changed else f"The {kind} {name} {state}."
        for kind, name, changed in changes
    ]
    if is_unknown_queue:
        hint = exceptions.format_suggestion(queue or "", queue_names)
        lines.append(f"No function or ready job names that queue.{hint}")
    data = [{"kind": kind, "name": name, "changed": changed} for kind, name, changed in changes]
    return CommandResult(_join_lines(*lines), data)


def cancel_jobs(ids: list[str], function: str | None, key: str | None) -> CommandResult:
    if not ids and function and key:
        count = cancel_by_key(resolve_function_name(function), read_option("key", key), clock.now())
        return CommandResult(f"Jobs cancelled: {count}.", {"changed": count})
    if not ids or function or key:
        raise TickerValidationError("Pass either job ids, or both --function and --key.")
    return _apply_action("cancel", ids)


def retry_jobs(ids: list[str], function: str | None) -> CommandResult:
    if function and not ids:
        jobs = Job.objects.filter_status(Status.FAILED)
        batches = iter_id_batches(jobs.filter(function=resolve_function_name(function)))
        count = sum(len(operations.ACTIONS["retry"](batch, clock.now())) for batch in batches)
        return CommandResult(f"Jobs that will run again: {count}.", {"changed": count})
    if not ids or function:
        raise TickerValidationError("Pass either job ids, or --function to retry its failed jobs.")
    return _apply_action("retry", ids)


def _apply_action(action: str, ids: list[str]) -> CommandResult:
    jobs = [lookup.get_job_or_raise(job_id) for job_id in ids]
    lines, errors = [], []
    for job in jobs:
        try:
            operations.perform_action_or_raise(action, job)
        except exceptions.InvalidStateError as error:
            errors.append(f"Job {job.pk}: {error}")
        else:
            lines.append(f"Job {job.pk} {_STATUS_MESSAGES.get(job.status, f'is {job.status}')}.")
    data = {"changed": len(lines), "jobs": [{"id": job.pk, "status": job.status} for job in jobs]}
    return CommandResult(_join_lines(*lines), data, " ".join(errors))


def backfill_cron(name: str, start: str, end: str | None, force: bool) -> CommandResult:
    jobs = lookup.get_cron_or_raise(name).backfill(start, end or clock.now(), force=force)
    data = [{"id": job.pk, "scheduled_for": clock.to_utc(job.scheduled_for)} for job in jobs]
    return CommandResult(f"Slots that will run: {len(jobs)}.", data)


def prune_jobs() -> CommandResult:
    count = sum(prune_history(clock.now()))
    return CommandResult(f"Jobs deleted: {count}.", {"deleted": count})


def report_health(max_wait: str | None) -> CommandResult:
    with exceptions.attach_field_error("--max-wait"):
        health = check_health(MAX_WAIT if max_wait is None else to_duration(max_wait))
    notices = [problem.message for problem in health.problems if problem.is_notice]
    errors = [problem.message for problem in health.problems if not problem.is_notice]
    summary = [f"Healthy. Live workers: {len(health.workers)}."] if health.ok else []
    return CommandResult(_join_lines(*summary, *notices), health.as_json(), " ".join(errors))
