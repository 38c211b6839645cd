"""Checks `concurrency`, `rate` and overlap policies against the event log."""

import math
from collections import defaultdict
from dataclasses import dataclass

from django_ticker.registry import registry

# How long a worker may take to kill its jobs once it resumes, or to see a clock step.
REACTION_SECONDS = 1
# The most by which a start event may follow the start that the rate counted.
EVENT_DELAY_SECONDS = 0.05

_FAULT_EVENTS = ("step-", "suspend", "resume")


@dataclass
class LoggedAttempt:
    job: object
    pid: int
    started: float
    # An interrupted attempt has no end event, so it counts until its last event.
    last_seen: float


class LimitAudit:
    """`events` is the whole event log, and `jobs` has each `Job` by its id as a string."""

    def __init__(self, events, jobs):
        self.attempts, latest_attempts = [], {}
        for entry in events:
            if entry.event == "start" and entry.job in jobs:
                attempt = LoggedAttempt(jobs[entry.job], entry.pid, entry.time, entry.time)
                self.attempts.append(attempt)
                latest_attempts[entry.job, entry.pid] = attempt
            elif entry.event in ("heartbeat", "end") and entry.job in jobs:
                latest_attempts[entry.job, entry.pid].last_seen = entry.time
        self.suspensions = list(find_suspensions(events))
        self.faults = [entry for entry in events if entry.event.startswith(_FAULT_EVENTS)]
        self.step_times = [entry.time for entry in events if entry.event == "step-forward"]

    def find_violations(self):
        by_limit, by_cron = defaultdict(list), defaultdict(list)
        for attempt in self.attempts:
            job = attempt.job
            if (spec := registry.functions[job.function]).is_limited:
                by_limit[spec.name, job.arguments.get(spec.limit_by)].append(attempt)
            if job.cron_ticker and job.cron_ticker.overlap != "allow":
                by_cron[job.cron_ticker].append(attempt)
        for (name, tenant), attempts in by_limit.items():
            spec, label = registry.functions[name], f"{name} (tenant {tenant})"
            if spec.concurrency:
                yield from self.find_concurrency_violations(label, attempts, spec.concurrency)
            if spec.rate:
                yield from self.find_rate_violations(label, attempts, spec.rate)
        for cron, attempts in by_cron.items():
            yield from self.find_concurrency_violations(f"Cron {cron}", attempts, 1)

    def find_concurrency_violations(self, label, attempts, limit):
        running = []
        for attempt in sorted(attempts, key=lambda attempt: attempt.started):
            now = attempt.started
            running = [*(each for each in running if each.last_seen > now), attempt]
            counted = [each for each in running if not self.is_excused(each, now)]
            if len(counted) > limit:
                job_ids = ", ".join(str(each.job.pk) for each in counted)
                yield f"{label} exceeded its concurrency of {limit} at {now:.3f}: {job_ids}"

    def is_excused(self, attempt, now):
        """Whether the job was taken over from a suspended worker, which could not yet kill it."""
        return attempt.job.interruptions and any(
            attempt.pid in suspension.pids and suspension.time <= now <= resumed + REACTION_SECONDS
            for suspension, resumed in self.suspensions
        )

    def find_rate_violations(self, label, attempts, rate):
        times = sorted(each.started for each in attempts if not self.is_start_delayed(each))
        for first, last in zip(times, times[rate.starts :], strict=False):
            # A rate is measured by the database's clock, so a step forward ends the period.
            is_stepped = any(first - REACTION_SECONDS <= each <= last for each in self.step_times)
            if last - first < rate.period.total_seconds() - EVENT_DELAY_SECONDS and not is_stepped:
                nearby = [each for each in self.faults if abs(each.time - first) < 10]
                faults = ", ".join(f"{each.event} at {each.time - first:+.1f} s" for each in nearby)
                yield f"{label} started {rate.starts + 1} times in {last - first:.3f} s ({faults})"

    def is_start_delayed(self, attempt):
        """Whether the executor may have been suspended between the start and its event."""
        return any(
            suspension.includes_executors
            and attempt.pid in suspension.pids
            and resumed <= attempt.started <= resumed + REACTION_SECONDS
            for suspension, resumed in self.suspensions
        )


def find_suspensions(events):
    """Yield each "suspend" event, and the time at which its worker was next resumed."""
    resumes = [entry for entry in events if entry.event == "resume"]
    for entry in events:
        if entry.event == "suspend":
            times = (each.time for each in resumes if each.target == entry.target)
            yield entry, min((time for time in times if time >= entry.time), default=math.inf)
