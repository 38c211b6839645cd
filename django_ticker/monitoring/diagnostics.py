"""`why`: explains why a job or a cron has not run, or ran late."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from django.db.models import Q
from django.utils.translation import gettext as _

from django_ticker import clock
from django_ticker.choices import UNFINISHED, Kind, Origin, RunCondition, SkipReason, Status
from django_ticker.exceptions import TickerValidationError
from django_ticker.jobs.limits import get_limit_usage
from django_ticker.jobs.outcomes import POSTPONED_PREFIX
from django_ticker.jobs.results import IS_SUPERSEDED, read_outcomes
from django_ticker.models import CronTicker, Gate, Job, Worker
from django_ticker.monitoring.access import FULL_ACCESS, Access
from django_ticker.monitoring.formatting import describe_datetime, format_datetime, format_duration
from django_ticker.monitoring.statistics import get_live_workers, get_paused_gates
from django_ticker.scheduling.overdue import iter_overdue_states

LATE_AFTER = timedelta(seconds=5)
# `Gate.resumed_at` comes from the operator's clock, and `Job.started_at` from the database's.
MAX_CLOCK_SKEW = timedelta(seconds=1)
_OCCURRENCE_LIMIT = 10  # How many of a cron's latest occurrences are explained.
# `_find_blockers` reports these for the cron, so its unstarted occurrences don't repeat them.
_BLOCKER_CAUSES = ("no-worker", "paused", "unknown-function", "limit")


class Finding(NamedTuple):
    cause: str
    message: str


def explain_ticker(subject: Job | CronTicker, access: Access = FULL_ACCESS) -> list[Finding]:
    """Rows other than `subject` are described only as far as `access` allows."""
    if isinstance(subject, Job):
        return list(dict.fromkeys(_explain_job(subject, clock.now(), access)))
    return list(dict.fromkeys(_explain_cron(subject, clock.now(), access)))


def _explain_job(job: Job, now: datetime, access: Access) -> Iterator[Finding]:
    if job.status == Status.WAITING:
        yield _explain_waiting(job, access)
    elif job.status in (Status.SCHEDULED, Status.READY):
        blockers = [*_find_blockers(job, now, job.limit_key), *_check_arguments(job)]
        if job.reason.startswith(POSTPONED_PREFIX):
            yield Finding("postponed", job.reason)
        elif clock.to_utc(job.run_after) > now:
            yield _explain_not_due(job)
        elif not blockers:
            yield Finding("queued", _("It is due, and is waiting for a worker to be free."))
        yield from blockers
    elif job.status == Status.SKIPPED:
        yield _explain_skip(job)
    else:
        yield _explain_returned_work(job, access) or _explain_status(job, now, access)
        yield from _explain_lateness(job)


def _explain_returned_work(job: Job, access: Access) -> Finding | None:
    """Return None unless the work that `job` returned changes its outcome."""
    outcome = read_outcomes([job])[job.pk]
    if outcome == job.status:
        return None
    message = {
        Status.RUNNING: _("Its function succeeded, and the work that it returned is unfinished."),
        Status.FAILED: _("Its function succeeded, but the work that it returned failed."),
        Status.CANCELLED: _("Its function succeeded, but the work that it returned was cancelled."),
    }[Status(outcome)]
    if outcome == Status.FAILED and (failure := _find_failed_member(job, access)):
        values = {"job": failure, "id": failure.pk, "reason": failure.reason}
        message += " " + _("%(job)s (%(id)s) failed: %(reason)s") % values
    return Finding(outcome, message)


def _find_failed_member(job: Job, access: Access) -> Job | None:
    """Return one job, at any depth, that caused the work returned by `job` to fail."""
    failed = access.get_jobs().filter(~IS_SUPERSEDED, status=Status.FAILED)
    member = job.children.filter(kind=Kind.RETURNED).first()
    while member and member.kind:
        member = next(iter(failed.filter(group_id=member.pk)[:1]), None)
    return member


def _explain_waiting(job: Job, access: Access) -> Finding:
    if job.kind and job.started_at:
        count = Job.objects.filter(group_id=job.pk, status__in=UNFINISHED).count()
        return Finding("group", _("It is a group, and %d of its jobs are unfinished.") % count)
    if job.parent is None:
        return Finding("overlap", _("It is waiting for an earlier occurrence of its cron to end."))
    if not access.allows_job(job.parent):
        return Finding("parent", _("It is waiting on its parent (%s).") % job.parent_id)
    state = job.parent.get_status_display().lower()
    if job.parent.is_finished:
        state = _("waiting for the work that it returned")
    message = _(
        "It is waiting on its parent, %(parent)s (%(id)s), which is %(state)s. Its condition: "
        "%(when)s."
    )
    condition = str(RunCondition(job.run_condition or RunCondition.ON_SUCCESS).label).lower()
    values = {"parent": job.parent, "id": job.parent_id, "state": state, "when": condition}
    return Finding("parent", message % values)


def _explain_not_due(job: Job) -> Finding:
    values = describe_datetime(job.run_after) | {"error": job.reason}
    if not job.retry_count:
        return Finding("not-due", _("It is not due until %(time)s, %(relative)s.") % values)
    message = _("It failed, and its retry is due at %(time)s, %(relative)s. The error: %(error)s")
    return Finding("retry", message % values)


def _find_blockers(ticker: Job | CronTicker, now: datetime, limit_key: str) -> Iterator[Finding]:
    """Yield each condition that would prevent a due job of `ticker` from starting."""
    spec, paused = ticker.spec, get_paused_gates()
    queue = ticker.queue_name or (spec.queue_name if spec else None)
    if (Gate.Scope.QUEUE, queue) in paused:
        yield Finding("paused", _("Queue %s is paused. Resume it.") % queue)
    if (Gate.Scope.FUNCTION, ticker.function) in paused:
        yield Finding("paused", _("Function %s is paused. Resume it.") % ticker.function)
    workers = get_live_workers(now)
    serving = [worker for worker in workers if queue is None or worker.serves_queue(queue)]
    if not workers:
        yield Finding("no-worker", _("No worker is alive. Start manage.py runticker."))
    elif not serving:
        yield Finding("no-worker", _("No worker serves queue %s. Start one that does.") % queue)
    elif all(worker.error for worker in serving):
        yield Finding("no-worker", _("No worker can run jobs. %s") % serving[0].error)
    is_known = any(ticker.function in worker.functions for worker in serving) if serving else spec
    if not is_known:
        message = _("Function %s is unknown: no live worker's code has it. Deploy code that does.")
        yield Finding("unknown-function", message % ticker.function)
    if spec and spec.is_limited:
        usage = get_limit_usage(spec, [limit_key], now)[limit_key]
        scope = _(" for this %s") % spec.limit_by if spec.limit_by else ""
        if spec.concurrency and usage.running >= spec.concurrency:
            message = _("It is held by a limit: concurrency=%(limit)d is used up%(scope)s.")
            yield Finding("limit", message % {"limit": spec.concurrency, "scope": scope})
        if spec.rate and usage.next_expiry and usage.starts >= spec.rate.starts:
            message = _(
                "It is held by a limit: its rate of %(starts)d per %(period)s is used "
                "up%(scope)s until %(time)s."
            )
            values = {"starts": spec.rate.starts, "period": format_duration(spec.rate.period)}
            values |= {"scope": scope, "time": format_datetime(usage.next_expiry)}
            yield Finding("limit", message % values)


def _check_arguments(job: Job) -> Iterator[Finding]:
    try:
        if job.spec:
            job.spec.signature.encode(job.arguments)
    except TickerValidationError as error:
        message = _(
            "It will fail, since its arguments no longer match its function's signature. %s"
        )
        yield Finding("arguments", message % error)


def _explain_skip(job: Job) -> Finding:
    slot = job.scheduled_for or job.run_after
    match job.reason:
        case SkipReason.OVERLAP:
            message = _("The slot at %s was skipped, to avoid overlap with an unfinished run.")
            return Finding("overlap", message % format_datetime(slot))
        case SkipReason.CLOCK_CHANGE:
            return Finding("clock-change", _("A clock change skipped it. %s") % job.description)
        case SkipReason.CATCHUP_SKIP if "missed" in job.metadata:
            message = _("The catch-up policy skipped slots after worker downtime. %s")
            return Finding("downtime", message % job.description)
        case SkipReason.CATCHUP_SKIP:
            message = _(
                "The slot at %s was skipped: no worker claimed it in time, because of downtime, a "
                "pause or a backlog."
            )
            return Finding("downtime", message % format_datetime(slot))
        case SkipReason.CONDITION if job.parent_id:
            message = _("It was skipped: its parent (%s) ended without meeting its condition.")
            return Finding("condition", message % job.parent_id)
    return Finding("skipped", _("It skipped itself. %s") % job.reason)


def _explain_status(job: Job, now: datetime, access: Access) -> Finding:
    if job.status != Status.RUNNING:
        message = {
            Status.SUCCEEDED: _("It succeeded at %(time)s. %(reason)s"),
            Status.FAILED: _("It failed at %(time)s. %(reason)s"),
            Status.CANCELLED: _("It was cancelled at %(time)s. %(reason)s"),
        }[Status(job.status)]
        values = {"time": format_datetime(job.finished_at or now), "reason": job.reason}
        return Finding(job.status, (message % values).strip())
    worker = job.worker_id and Worker.objects.filter_alive(now).filter(pk=job.worker_id).first()
    if not worker:
        return Finding("no-worker", _("Its worker has died. The next live worker will recover it."))
    duration = format_duration(now - clock.to_utc(job.started_at or now))
    values = {"worker": str(worker) if access.workers else _("a worker"), "duration": duration}
    return Finding("running", _("It has been running on %(worker)s for %(duration)s.") % values)


def _explain_lateness(job: Job) -> Iterator[Finding]:
    if job.started_at is None or job.kind:
        return
    due, started = clock.to_utc(job.run_after), clock.to_utc(job.started_at)
    slot = clock.to_utc(job.scheduled_for or job.run_after)
    if job.origin == Origin.SLOT and (delay := clock.to_utc(job.created_at) - slot) > LATE_AFTER:
        message = _("It caught up on its slot %s late, after downtime: no worker was planning.")
        yield Finding("downtime", message % format_duration(delay))
    elif job.origin == Origin.SLOT and not job.retry_count and due - slot > LATE_AFTER:
        message = _("It was due %s after its slot, because of jitter or to avoid an overlap.")
        cause = "overlap" if job.is_exclusive else "jitter"
        yield Finding(cause, message % format_duration(due - slot))
    if started - due <= LATE_AFTER:
        return
    # A UUIDv7 holds its creation time, in milliseconds.
    worker_start = job.worker_id.time / 1000 if job.worker_id and job.worker_id.version == 7 else 0
    if job.interruptions:
        cause, message = "interrupted", _("An earlier attempt was interrupted.")
    elif gate := _find_resumed_gate(job, due, started):
        values = {"gate": gate, "time": format_datetime(gate.resumed_at or started)}
        cause, message = "paused", _("The %(gate)s was paused until %(time)s.") % values
    elif worker_start > (due + (started - due) / 2).timestamp():
        message = _("That indicates downtime: the worker that ran it started only at %s.")
        cause, message = "downtime", message % format_datetime(clock.from_timestamp(worker_start))
    elif job.spec and job.spec.is_limited:
        cause, message = "limit", _("Its function has a limit, which may have delayed it.")
    else:
        cause, message = "backlog", _("The workers were busy, or an earlier pause delayed it.")
    lateness = _("It started %s late.") % format_duration(started - due)
    yield Finding(cause, f"{lateness} {message}")


def _find_resumed_gate(job: Job, due: datetime, started: datetime) -> Gate | None:
    """Only the latest resume of each gate is stored."""
    is_queue_gate = Q(scope=Gate.Scope.QUEUE, name=job.queue_name)
    is_job_gate = is_queue_gate | Q(scope=Gate.Scope.FUNCTION, name=job.function)
    gates = Gate.objects.filter(is_job_gate, resumed_at__range=(due, started + MAX_CLOCK_SKEW))
    return gates.order_by("resumed_at").last()


def _explain_cron(cron: CronTicker, now: datetime, access: Access) -> Iterator[Finding]:
    is_active, workers = cron.is_enabled and not cron.is_dormant, get_live_workers(now)
    is_planned = not (cron.is_declared and workers) or any(cron.name in w.crons for w in workers)
    if is_active and not is_planned:
        yield Finding("undeclared", _("No live worker's code declares it, so none plans it."))
    else:
        yield _explain_cron_state(cron, now)
    if is_active:
        spec = None if cron.error else cron.spec
        yield from _find_blockers(cron, now, spec.compute_limit_key(cron.arguments) if spec else "")
    if any(is_overdue for _cron, is_overdue in iter_overdue_states(now, pk=cron.pk)):
        message = _("It is overdue: it has had no success for longer than expected.")
        yield Finding("overdue", message)
    if access.occurrences:
        yield from _explain_occurrences(cron, now, access)


def _explain_occurrences(cron: CronTicker, now: datetime, access: Access) -> Iterator[Finding]:
    occurrences = cron.occurrences.filter(scheduled_for__isnull=False).order_by("-scheduled_for")
    latest = list(occurrences[:_OCCURRENCE_LIMIT])
    # The occurrence that the latest ones were skipped for may be older than all of them.
    active = Job.objects.filter(active_cron_id=cron.pk, finished_at=None)
    active_ids = set(active.values_list("parent_id", flat=True)[:_OCCURRENCE_LIMIT])
    latest += Job.objects.filter_ids(active_ids - {job.pk for job in latest})
    outcomes = read_outcomes(latest)
    last_run = next((job for job in latest if job.status != Status.SKIPPED), None)
    causes: set[str] = set()
    for job in latest:
        if job.status == Status.SKIPPED:
            findings = [_explain_skip(job)]
        else:
            prefix = _("Its run for %s:") % format_datetime(job.scheduled_for or job.run_after)
            is_current = job == last_run or outcomes[job.pk] in UNFINISHED
            explained = _explain_job(job, now, access) if is_current else _explain_lateness(job)
            findings = [
                Finding(cause, f"{prefix} {message}")
                for cause, message in explained
                if cause not in _BLOCKER_CAUSES or job.started_at
            ]
        yield from (finding for finding in findings if finding.cause not in causes)
        causes.update(finding.cause for finding in findings)


def _explain_cron_state(cron: CronTicker, now: datetime) -> Finding:
    if not cron.is_enabled:
        return Finding("paused", _("It is paused. Resume it."))
    if cron.error:
        return Finding("broken", _("It can't be planned: %s") % cron.error)
    if cron.is_retired:
        return Finding("retired", _("It is retired: the code no longer declares it."))
    if cron.is_dormant:
        return Finding("ended", _("It has no slot left before its end."))
    if cron.next_run_at is None:
        return Finding("unplanned", _("No worker has planned it yet."))
    values = describe_datetime(cron.next_run_at)
    if now - clock.to_utc(cron.next_run_at) > LATE_AFTER:
        message = _("It was due at %(time)s, %(relative)s, but no worker has planned it.")
        return Finding("downtime", message % values)
    message = _("Its next run is at %(time)s, %(relative)s.") % values
    if cron.next_gap_at:
        gap = _("Before that, a clock change at %s skips a slot.")
        return Finding("clock-change", f"{message} {gap % format_datetime(cron.next_gap_at)}")
    return Finding("not-due", message)
