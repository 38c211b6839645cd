"""The health check: finds the problems that need an operator's attention."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from itertools import islice
from typing import NamedTuple

from django.db.models import Q
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from django_ticker import clock
from django_ticker.choices import Status
from django_ticker.db import get_dialect
from django_ticker.jobs.limits import is_limit_in_use
from django_ticker.jobs.outcomes import POSTPONED_PREFIX
from django_ticker.jobs.results import select_cron_id
from django_ticker.models import CronTicker, Job, Worker
from django_ticker.monitoring import statistics
from django_ticker.monitoring.access import FULL_ACCESS, Access
from django_ticker.monitoring.formatting import format_duration
from django_ticker.registry import registry
from django_ticker.scheduling.overdue import iter_overdue_states, select_last_success

MAX_WAIT = timedelta(minutes=5)
MAX_SNAPSHOT_AGE = timedelta(minutes=10)
_MAX_CRON_PROBLEMS = 20


class Problem(NamedTuple):
    code: str
    message: str
    subject: str = ""  # The name of the queue, function or cron.
    is_notice: bool = False  # A notice does not affect `Health.ok`.


class Health(NamedTuple):
    problems: list[Problem]
    workers: list[Worker]

    @property
    def ok(self) -> bool:
        return all(problem.is_notice for problem in self.problems)

    def as_json(self) -> dict[str, object]:
        problems = [problem._asdict() for problem in self.problems]
        return {"ok": self.ok, "workers": len(self.workers), "problems": problems}


def check_health(max_wait: timedelta = MAX_WAIT, access: Access = FULL_ACCESS) -> Health:
    """`ok` is the same for every `access`: a problem that it hides is reported by code only."""
    now = clock.now()
    workers = statistics.get_live_workers(now)
    problems = list(_find_problems(workers, now, max_wait, access))
    if access != FULL_ACCESS:
        all_problems = _find_problems(workers, now, max_wait, FULL_ACCESS)
        hidden = {code for code, _subject in _get_keys(all_problems) - _get_keys(problems)}
        message = _("There is a problem of type %s, which you don't have permission to view.")
        problems += [Problem(code, message % code) for code in sorted(hidden)]
    return Health(sorted(problems, key=lambda problem: problem.is_notice), workers)


def _get_keys(problems: Iterable[Problem]) -> set[tuple[str, str]]:
    return {(problem.code, problem.subject) for problem in problems if not problem.is_notice}


def _find_problems(
    workers: list[Worker], now: datetime, max_wait: timedelta, access: Access
) -> Iterator[Problem]:
    if workers:
        yield from _find_backlog_problems(access, workers, now, max_wait)
        yield from _find_postponed_jobs(access, now)
        yield from _find_worker_problems(workers) if access.workers else ()
    else:
        yield Problem("no-worker", _("No worker is alive. Start manage.py runticker."))
    if access.crons:
        yield from islice(_find_cron_problems(now), _MAX_CRON_PROBLEMS)
    yield from _find_notices(access)


def _find_backlog_problems(
    access: Access, workers: list[Worker], now: datetime, max_wait: timedelta
) -> Iterator[Problem]:
    groups: dict[tuple[str, str], list[statistics.Backlog]] = defaultdict(list)
    for partition in statistics.get_backlog(access):
        if not partition.is_paused:
            groups[_classify_backlog(partition, workers)].append(partition)
    for (code, subject), partitions in groups.items():
        wait = now - min(partition.oldest for partition in partitions)
        if wait <= max_wait and code in ("backlog", "limit"):
            continue
        count = sum(partition.jobs for partition in partitions)
        cause = {
            "unserved-queue": _("No live worker serves queue %s."),
            "unknown-function": _("No live worker has function %s."),
            "limit": _("Function %s is held back by its limits."),
            "backlog": _("Queue %s has fallen behind."),
        }[code]
        waiting = ngettext(
            "%(count)d job has waited %(wait)s.",
            "%(count)d jobs are waiting, the oldest for %(wait)s.",
            count,
        ) % {"count": count, "wait": format_duration(wait)}
        is_notice = code == "limit" or wait <= max_wait
        yield Problem(code, f"{cause % subject} {waiting}", subject, is_notice)
    overdue = access.get_jobs().filter(status=Status.SCHEDULED, run_after__lt=now - max_wait)
    if function := overdue.order_by("run_after").values_list("function", flat=True).first():
        message = _("A job of %s is long overdue, and no worker has claimed it.") % function
        yield Problem("backlog", message)


def _find_worker_problems(workers: list[Worker]) -> Iterator[Problem]:
    for worker in workers:
        if worker.error:
            message = _("Worker %(worker)s can't run jobs. %(error)s")
            values = {"worker": worker, "error": worker.error}
            yield Problem("worker-failing", message % values, str(worker))
    if len(versions := sorted({worker.version for worker in workers if worker.version})) > 1:
        message = _("Workers run versions %s. Use new options only when the older have stopped.")
        yield Problem("mixed-versions", message % ", ".join(versions), is_notice=True)


def _find_postponed_jobs(access: Access, now: datetime) -> Iterator[Problem]:
    """Each postponement resets `run_after`, so the backlog check never reports these jobs."""
    due_soon = Q(status=Status.SCHEDULED, run_after__range=(now - MAX_WAIT, now + MAX_WAIT))
    jobs = access.get_jobs().filter(due_soon, reason__startswith=POSTPONED_PREFIX)
    for function, reason in jobs.values_list("function", "reason")[:1]:
        message = _("A job of %(function)s can't start. %(reason)s")
        yield Problem("postponed", message % {"function": function, "reason": reason}, function)


def _classify_backlog(partition: statistics.Backlog, workers: list[Worker]) -> tuple[str, str]:
    serving = [worker for worker in workers if worker.serves_queue(partition.queue_name)]
    if not serving:
        return "unserved-queue", partition.queue_name
    if not any(partition.function in worker.functions for worker in serving):
        return "unknown-function", partition.function
    spec = registry.functions.get(partition.function)
    if spec and spec.is_limited and is_limit_in_use(spec, clock.now()):
        return "limit", partition.function
    return "backlog", partition.queue_name


def _find_cron_problems(now: datetime) -> Iterator[Problem]:
    for cron, is_overdue in iter_overdue_states(now):
        if is_overdue:
            values = {"name": cron.name, "span": format_duration(cron.expect_success_within)}
            message = _("Cron %(name)s is overdue: it has had no success within %(span)s.") % values
            yield Problem("cron-overdue", message, cron.name)
    broken = CronTicker.objects.filter(is_enabled=True).exclude(error="")
    for name, error in broken.values_list("name", "error")[:_MAX_CRON_PROBLEMS]:
        message = _("Cron %(name)s can't be planned: %(error)s") % {"name": name, "error": error}
        yield Problem("cron-broken", message, name)


def find_failing_crons(now: datetime) -> list[Problem]:
    """Report the crons that failed in the last 7 days and have not succeeded since."""
    failures = Job.objects.filter(status=Status.FAILED, finished_at__gte=now - timedelta(days=7))
    latest = failures.order_by("-finished_at").values_list(select_cron_id(), "finished_at")
    failed_at = {pk: at for pk, at in reversed(latest[: statistics.FAILURE_SAMPLE_SIZE]) if pk}
    crons = CronTicker.objects.filter_ids(list(failed_at)[-500:]).filter(is_enabled=True)
    rows = crons.order_by("name").values_list("pk", "name", select_last_success())
    message = _("Cron %s is failing: it has not succeeded since its last failure.")
    return [
        Problem("cron-failing", message % name, name)
        for pk, name, success in rows
        if success is None or success < failed_at[pk]
    ][:_MAX_CRON_PROBLEMS]


def _find_notices(access: Access) -> Iterator[Problem]:
    for scope, name in sorted(statistics.get_paused_gates()) if access.gates else ():
        message = _("Queue %s is paused.") if scope == "queue" else _("Function %s is paused.")
        yield Problem(f"paused-{scope}", message % name, name, is_notice=True)
    snapshot = get_dialect().session.get_oldest_snapshot() if access.workers else None
    pid, age = snapshot or (None, None)
    if age is not None and age > MAX_SNAPSHOT_AGE:
        message = _(
            "Database session %(pid)d has held a transaction open for %(age)s. That keeps dead "
            "rows from being removed, which slows claims. End it."
        ) % {"pid": pid, "age": format_duration(age)}
        yield Problem("old-snapshot", message, is_notice=True)
