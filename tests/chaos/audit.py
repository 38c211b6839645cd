"""Compares the database with the event log that the jobs wrote.

Clock steps shift the stored times, so an event's time is compared only with another event's.
"""

import math
from collections import Counter, defaultdict
from datetime import timedelta
from itertools import pairwise

from django_ticker.models import CronTicker, Job
from tests.chaos.limit_audit import LimitAudit
from tests.project.app.models import Note
from tests.support import event_log
from tests.support.chains import find_stranded_jobs

_EVENT_VIOLATIONS = {
    "leak": "Saw another job's session state",
    "overrun": "Outlived its timeout",
    "duplicate-key": "Two unstarted jobs had one key",
    "unrepaired": "Slots still counted as missed after the clock stepped back",
}


def find_violations(enqueued):
    events = event_log.read_events()
    times = {"start": defaultdict(list), "end": defaultdict(list)}
    for entry in events:
        if entry.event in times:
            times[entry.event][entry.job].append(entry.time)
        elif entry.event in _EVENT_VIOLATIONS:
            yield f"{_EVENT_VIOLATIONS[entry.event]}: {entry}"
    jobs = {str(job.pk): job for job in Job.objects.prefetch_related("cron_ticker")}
    yield from (f"Lost: {pk}" for pk in enqueued if str(pk) not in jobs)
    yield from (f"Lost after it started: {pk}" for pk in times["start"] if pk not in jobs)
    yield from (f"Stranded: {job.pk}" for job in find_stranded_jobs())
    writes = Counter(Note.objects.values_list("text", flat=True))
    end_times = get_end_times(jobs, times["end"])
    for pk, job in jobs.items():
        start_times, parent_id = times["start"][pk], str(job.parent_id)
        for violation in find_job_violations(
            job, start_times, writes[pk], jobs.get(parent_id), end_times[parent_id]
        ):
            state = f"{job.status}, {len(start_times)} starts. {job.reason}"
            yield f"{violation}: {job.pk} {job} is {state}"
    yield from find_key_violations(events)
    yield from LimitAudit(events, jobs).find_violations()
    for cron in CronTicker.objects.all():
        yield from find_slot_violations(cron)


def get_end_times(jobs, logged_ends):
    """Return the earliest time at which each job, or each group's members, can have succeeded."""
    end_times = defaultdict(lambda: -math.inf)
    for pk, job in jobs.items():
        if job.status == "succeeded" and logged_ends[pk]:
            end_times[pk] = min(logged_ends[pk])
            if job.group_id:
                end_times[str(job.group_id)] = max(end_times[str(job.group_id)], end_times[pk])
    return end_times


def find_key_violations(events):
    """An enqueue may return the key's holder only if that job has yet to start."""
    last_starts = {entry.job: entry.time for entry in events if entry.event == "start"}
    for entry in events:
        if entry.event == "enqueue" and last_starts.get(entry.job, 0) < entry.requested_at:
            yield f"Did not start after it was enqueued by its key: {entry.job}"


def find_job_violations(job, start_times, writes, parent, parent_end_time):
    if job.kind:
        return
    if job.status == "succeeded" and not start_times:
        yield "Succeeded without running"
    if len(start_times) > 1 + job.retry_count + job.interruptions:
        yield "Ran again without a retry or an interruption"
    if job.function == "once" and len(start_times) > 1:
        yield "An at_most_once job started twice"
    if job.function == "exactly-once" and writes != 1:
        yield f"An atomic job wrote {writes} times"
    is_allowed_status = {
        "failed": job.function == "once",
        "cancelled": parent and parent.status == "cancelled",
        "skipped": job.cron_ticker_id or job.run_condition == "on_failure",
    }
    if job.status != "succeeded" and not is_allowed_status.get(job.status):
        yield "Did not succeed"
    runs_after_parent = parent and job.run_condition != "in_progress"
    if runs_after_parent and start_times and min(start_times) < parent_end_time:
        yield "Started before its parent had ended"


def find_slot_violations(cron):
    """Each second is covered once: by an occurrence, or by a summary of missed slots."""
    occurrences = list(cron.occurrences.order_by("scheduled_for"))
    for earlier, later in pairwise(occurrences):
        if later.scheduled_for - earlier.scheduled_for != timedelta(
            seconds=earlier.metadata.get("missed", 1)
        ):
            yield f"Cron {cron} doubled or lost a slot after {earlier.scheduled_for}"
