"""The state machine of a job. No other module chooses or writes a job's next status.

Callers lock the jobs and name a `Transition`, or ask a `choose_*` or `compute_*` function for one.
Four transitions need no decision and are on the hot path, so `db` has fixed SQL for each:
`PROMOTE`, the claim (`ready` to `running`), a success with no cancel request (`running` to
`succeeded`), and `RELEASE`, which such a success applies to its `ON_SUCCESS` children.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from django_ticker import clock
from django_ticker.choices import FINISHED, UNCLAIMED, Result, RunCondition, Status
from django_ticker.conf import conf
from django_ticker.db import get_dialect
from django_ticker.db.completion import get_completion_writer
from django_ticker.db.transactions import iter_batches
from django_ticker.db.types import Row
from django_ticker.jobs.events import emit_event
from django_ticker.jobs.nodes import JobNode, update_nodes
from django_ticker.jobs.outcomes import Outcome
from django_ticker.registry import registry
from django_ticker.text import MAX_REASON_BYTES, to_storable_text


@dataclass(frozen=True, eq=False)  # Two transitions with equal fields are still distinct.
class Transition:
    """A change to `target`, for a job whose status is in `sources`. Other jobs are unchanged."""

    sources: tuple[Status, ...]
    target: Status

    def get_next_status(self, status: str) -> str:
        return self.target.value if status in self.sources else status

    def apply_to_row(self, row: Row, **values: object) -> None:
        """Apply this to a row that is not stored yet, and set `values` on it."""
        row.update(values, status=self.get_next_status(row["status"]))


# The job waits for its parent, or in its cron's overlap queue.
HOLD = Transition(UNCLAIMED, Status.WAITING)
# The wait is over. `mark_released` stops at `scheduled` if the job is not due yet.
RELEASE = Transition((Status.WAITING,), Status.READY)
PROMOTE = Transition((Status.SCHEDULED,), Status.READY)
# A worker must check the job again before it can be claimed.
DEMOTE = Transition((Status.READY,), Status.SCHEDULED)
CANCEL = Transition(UNCLAIMED, Status.CANCELLED)
SKIP = Transition(UNCLAIMED, Status.SKIPPED)
SUCCEED_GROUP = Transition((Status.WAITING,), Status.SUCCEEDED)
FAIL_GROUP = Transition((Status.WAITING,), Status.FAILED)
# The first step of a retry, and of restoring a skipped child or an ended group.
REOPEN = Transition(FINISHED, Status.WAITING)

# The columns that `compute_transition` reads.
TRANSITION_FIELDS = (
    *("function", "retries", "retry_intervals", "retry_count", "interruptions"),
    *("run_after", "key", "key_hash", "key_held_until"),
)
CANCELLED_REASON = "Cancelled on request."
# Stored rows depend on these two. The first marks a started group until its members have ended.
CANCELLING_REASON = "Its cancellation was requested."
CHAIN_STOPPED_REASON = "An earlier job in its chain succeeded after it was cancelled."

_OUTCOMES_BY_CONDITION: dict[str, set[str]] = {
    RunCondition.ON_SUCCESS: {Status.SUCCEEDED},
    RunCondition.ON_FAILURE: {Status.FAILED},
    RunCondition.ON_CANCELLED: {Status.CANCELLED},
    RunCondition.ON_FAILURE_OR_CANCELLED: {Status.FAILED, Status.CANCELLED},
    RunCondition.ON_ANY_COMPLETED: {Status.SUCCEEDED, Status.FAILED, Status.CANCELLED},
}


def choose_initial_status(*, is_claimable: bool = False, is_group: bool = False) -> str:
    """A job that is not known to be due is `scheduled`, so that the database's clock decides."""
    if is_group:
        return Status.WAITING.value
    return Status.READY.value if is_claimable else Status.SCHEDULED.value


def choose_replaced_status(holder_status: str, new_status: str) -> str:
    """Return the status of a key's holder whose time and arguments a new job replaces."""
    return holder_status if holder_status == Status.WAITING else new_status


def choose_child_transition(
    child: JobNode, parent_outcome: str, has_parent_started: bool
) -> Transition | None:
    """Return `RELEASE`, `SKIP`, or None while the child's run condition is undecided."""
    condition = child.run_condition or RunCondition.ON_SUCCESS
    if parent_outcome in _OUTCOMES_BY_CONDITION.get(condition, ()) or (
        condition == RunCondition.IN_PROGRESS and has_parent_started
    ):
        return RELEASE
    return SKIP if parent_outcome in FINISHED else None


def choose_group_transition(has_failed: bool, has_cancelled: bool) -> tuple[Transition, str]:
    """Return the transition and the reason for a group whose members have all ended."""
    if has_failed:
        return FAIL_GROUP, "A member failed."
    if has_cancelled:
        return CANCEL, "A member was cancelled."
    return SUCCEED_GROUP, ""


def apply_transition(
    transition: Transition, jobs: Iterable[JobNode], **values: Any
) -> list[JobNode]:
    """Store `transition` and `values` for the locked `jobs` that it applies to. Return those."""
    changed = [job for job in jobs if job.status in transition.sources]
    if transition is REOPEN:
        values |= {"reason": "", "finished_at": None}
    update_nodes(changed, status=transition.target, **values)
    return [job._replace(status=transition.target) for job in changed]


def mark_ended(
    jobs: Iterable[JobNode], transition: Transition, reason: str, now: datetime
) -> list[JobNode]:
    """Apply a transition to a final status, and emit its signal. Return the jobs that ended."""
    ended = apply_transition(transition, jobs, reason=reason, finished_at=now, active_cron_id=None)
    job_ids = [job.id for job in ended if not job.kind]
    if transition.target == Status.CANCELLED:
        emit_event("ticker_cancelled", job_ids)
    elif transition.target == Status.SKIPPED:
        emit_event("ticker_skipped", job_ids, reason=str(reason))
    return ended


def mark_released(jobs: Iterable[JobNode], now: datetime) -> list[JobNode]:
    """Apply `RELEASE`. A group stays `waiting` and counts as started: those are returned."""
    jobs = [job for job in jobs if job.status in RELEASE.sources]
    groups = [job._replace(started_at=now) for job in jobs if job.kind]
    update_nodes(groups, started_at=now)
    for batch in iter_batches(job.id.hex for job in jobs if not job.kind):
        get_completion_writer().release_jobs(batch, now)
    if len(groups) < len(jobs):
        get_dialect().session.wake_workers()
    return groups


def compute_transition(job: Any, outcome: Outcome, now: datetime, *, is_cancelled: bool) -> Row:
    """Return the column values that `outcome` gives the running `job`."""
    has_started = outcome.result != Result.UNSTARTED
    # A job whose key was taken while it was claimed counts as started from then on.
    has_ever_started = (
        has_started or job.retry_count or job.interruptions or (job.key and not job.key_hash)
    )
    row = {
        "id": job.id,
        "status": Status.READY,
        "reason": outcome.reason or (outcome.failure.error if outcome.failure else ""),
        "run_after": job.run_after,
        "retry_count": job.retry_count,
        "interruptions": job.interruptions,
        "started_at": get_start_time(job, outcome) if has_ever_started else None,
        "finished_at": None,
        "key_hash": None if has_started and not job.key_held_until else job.key_hash,
    }
    row |= _compute_changes(job, outcome, row["reason"], now)
    if is_cancelled and row["status"] not in (Status.SUCCEEDED, Status.SKIPPED):
        row.update(status=Status.CANCELLED, reason=CANCELLED_REASON, retry_count=job.retry_count)
    if row["status"] in FINISHED:
        row["finished_at"] = clock.from_timestamp(outcome.finished)
    row["status"] = row["status"].value
    row["reason"] = to_storable_text(row["reason"], MAX_REASON_BYTES)
    return row


def get_start_time(job: Any, outcome: Outcome) -> datetime:
    if outcome.started is None and job.started_at:
        return clock.to_utc(job.started_at)  # type: ignore[no-any-return]
    return clock.from_timestamp(outcome.started or outcome.finished)


def _compute_changes(job: Any, outcome: Outcome, reason: str, now: datetime) -> Row:
    spec = registry.functions.get(job.function)
    delay = None if outcome.delay is None else timedelta(seconds=outcome.delay)
    match outcome.result:
        case Result.SUCCEEDED | Result.SKIPPED:
            return {"status": Status(outcome.result.value)}
        case Result.CANCELLED:
            return {"status": Status.CANCELLED, "reason": CANCELLED_REASON}
        case Result.SNOOZED:
            return {"status": Status.SCHEDULED, "run_after": now + (delay or timedelta(0))}
        case Result.FAILED:
            is_final = outcome.failure is not None and outcome.failure.is_final
            if is_final or spec is None or job.retry_count >= spec.get_retries(job.retries):
                return {"status": Status.FAILED}
            if delay is None:
                delay = spec.get_retry_delay(job.retry_count, job.retry_intervals)
            count = job.retry_count + 1
            return {"status": Status.SCHEDULED, "run_after": now + delay, "retry_count": count}
        case Result.UNSTARTED:
            return {}
    # A worker without the function can't tell that it is at_most_once; the next to claim it can.
    count = job.interruptions + (outcome.result == Result.INTERRUPTED)
    if spec is not None and spec.at_most_once:
        reason = f"{reason} The function is at_most_once, so it was not started again."
    elif outcome.result == Result.INTERRUPTED and count >= conf.MAX_INTERRUPTIONS:
        reason = f"{reason} That was interruption {count}, the last that MAX_INTERRUPTIONS allows."
    else:
        return {"interruptions": count}
    return {"status": Status.FAILED, "interruptions": count, "reason": reason}
