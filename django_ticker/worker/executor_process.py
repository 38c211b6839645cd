"""An executor as its supervisor sees it: a process, and the batches that it is running."""

import math
import socket
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from django_ticker import clock
from django_ticker.choices import Result
from django_ticker.db.types import Claim
from django_ticker.exceptions import JobTimeout
from django_ticker.execution.context import ClaimKey
from django_ticker.jobs.outcomes import (
    STOPPED_FAILURE,
    TIMEOUT_CLASS,
    Failure,
    Outcome,
    build_interrupted_outcome,
    build_postponed_outcome,
    build_unstarted_outcome,
)
from django_ticker.worker import protocol
from django_ticker.worker.batches import Batch, ExecutorKind
from django_ticker.worker.counters import SharedCounters
from django_ticker.worker.launcher import ChildProcess

# A job that has not started this long after it was sent is released.
START_SECONDS = 0.25
# By this long after that, an executor that did start it has updated its counter.
COUNTER_LAG_SECONDS = 0.05
_LOOP_STALL_SECONDS = 1


class KillReason(Enum):
    TIMEOUT = auto()
    CANCEL = auto()
    LEASE = auto()
    SHUTDOWN = auto()


@dataclass(eq=False, slots=True)
class RunningBatch:
    batch: Batch
    slot: int
    sent_at: float
    start_by: float
    # The claims that have neither been reported nor released, in order.
    claims: Sequence[Claim]
    # Its `IN_PROGRESS` children are to be released once it has started.
    holds_children: bool
    reported_count: int = 0
    is_past_deadline: bool = False
    # Its job was cancelled and can't be stopped yet, so another may use its capacity.
    is_abandoned: bool = False
    signaled_deadline: float = 0

    @property
    def is_long_running(self) -> bool:
        return self.is_past_deadline or not self.batch.is_prefetched

    def estimate_remaining_seconds(self, now: float) -> float:
        """Call it after a report."""
        return (now - self.sent_at) * len(self.claims) / self.reported_count


class ExecutorProcess:
    def __init__(
        self,
        kind: ExecutorKind,
        process: ChildProcess,
        connection: socket.socket,
        counters: SharedCounters,
    ) -> None:
        self.kind, self.process, self.counters = kind, process, counters
        self.channel = protocol.Channel(connection)
        # By slot. A slot is reused only after its last report, since a late job could write to it.
        self.batches: dict[int, RunningBatch] = {}
        self._free_slots = list(range(len(counters.started)))[::-1]
        self.logs: dict[ClaimKey, str] = {}
        # Its cancelled jobs, and when each is stopped by force.
        self.force_times: dict[ClaimKey, float] = {}
        self.forced_keys: frozenset[ClaimKey] = frozenset()
        # Its failed jobs, whose exceptions it keeps for `ticker_failed`.
        self.failed_job_ids: set[str] = set()
        # Events and functions that it has yet to process, and when it last made progress.
        self.request_count, self.request_progress_at = 0, 0.0
        self.is_ready = self.is_retired = self.is_seeding = self.has_run_jobs = False
        self.kills_subprocesses = False
        self.read_after = 0.0  # Until then, its messages can wait in the socket.
        self.created_at = self.last_active_at = time.monotonic()
        # By `is_async`: since when it has let jobs of that type pass their start deadline.
        self.unresponsive_since: list[float | None] = [None, None]
        self.blocking_function: str | None = None  # Its reply to the latest `FindBlockingJob`.
        self.kill_reason: KillReason | None = None
        self.killed_at = self.exit_requested_at = math.inf

    def __str__(self) -> str:
        return f"executor {self.process.pid}"

    @property
    def is_usable(self) -> bool:
        return self.is_ready and not self.is_retired

    @property
    def is_idle(self) -> bool:
        return not (self.has_jobs or self.is_seeding or self.request_count)

    @property
    def has_jobs(self) -> bool:
        return any(running.claims for running in self.batches.values())

    def accepts_jobs(self, is_async: bool) -> bool:
        is_responsive = not (self.unresponsive_since[False] or self.unresponsive_since[is_async])
        return self.is_usable and is_responsive and bool(self._free_slots)

    def iter_batches(self) -> Iterator[RunningBatch]:
        """Yield the batches that still have jobs."""
        return (running for running in list(self.batches.values()) if running.claims)

    def send_batch(self, batch: Batch, now: float) -> None:
        slot, start_by = self._free_slots.pop(), min(batch.start_by, now + START_SECONDS)
        self.counters.reset_slot(slot)
        self.batches[slot] = RunningBatch(
            batch, slot, now, start_by, batch.claims, bool(batch.claims[0].starts_children)
        )
        rows = list(map(tuple, batch.claims))
        self.channel.send(
            protocol.RunBatch(slot, batch.spec.is_async, start_by, clock.offset, rows)
        )
        self.has_run_jobs = True

    def remove_claims(self, running: RunningBatch, start: int, stop: int) -> Sequence[Claim]:
        """Remove and return the first or the last claims of `running`."""
        removed = running.claims[start:stop]
        running.claims = running.claims[:start] if start else running.claims[stop:]
        if self.logs or self.force_times:
            for claim in removed:
                self.logs.pop(claim.key, None)
                self.force_times.pop(claim.key, None)
        self.last_active_at = time.monotonic()
        return removed

    def free_slot(self, slot: int) -> None:
        is_async = self.batches.pop(slot).batch.spec.is_async
        self._free_slots.append(slot)
        self.unresponsive_since[False] = self.unresponsive_since[is_async] = None

    def check_event_loop(self, now: float) -> None:
        """A loop that has stopped is unresponsive if a second job is waiting for it."""
        batches = [each for each in self.batches.values() if each.batch.spec.is_async]
        if now - self.counters.loop_time[0] < _LOOP_STALL_SECONDS:
            if all(each.claims for each in batches):
                self.unresponsive_since[True] = None
        elif sum(each.is_past_deadline for each in batches) > 1:
            self.mark_unresponsive(True, now)

    def mark_unresponsive(self, is_async: bool, now: float) -> None:
        if not self.unresponsive_since[is_async]:
            self.unresponsive_since[is_async] = now
            if is_async:
                self.blocking_function = None
                self.channel.send(protocol.FindBlockingJob())

    def count_started(self, running: RunningBatch) -> int:
        """Return how many of `running.claims` have started."""
        return max(0, int(self.counters.started[running.slot]) - running.reported_count)

    def kill(self, reason: KillReason) -> None:
        if self.kill_reason is None:
            self.kill_reason, self.killed_at, self.is_retired = reason, time.monotonic(), True
            self.process.kill()

    def build_final_outcomes(self, running: RunningBatch, exit_description: str) -> list[Outcome]:
        """Return an outcome for each remaining job of a batch, after the process has ended."""
        started_count, counters, slot = self.count_started(running), self.counters, running.slot
        outcomes = []
        for index, claim in enumerate(running.claims):
            if index >= started_count:
                outcome = build_unstarted_outcome(claim.key)
            else:
                is_latest = index == started_count - 1
                outcome = build_kill_outcome(
                    claim,
                    running.batch,
                    self.kill_reason,
                    exit_description,
                    is_overdue=is_latest and 0 < counters.deadlines[slot] <= self.killed_at,
                    was_called=not is_latest or counters.called[slot] == counters.started[slot],
                )
            outcomes.append(outcome._replace(log=self.logs.get(claim.key, "")))
        return outcomes

    def close(self) -> None:
        for each in (self.channel.socket, self.process.pipe, self.counters):
            each.close()


def build_kill_outcome(
    claim: Claim,
    batch: Batch,
    reason: KillReason | None,
    exit_description: str,
    *,
    is_overdue: bool,
    was_called: bool,
) -> Outcome:
    """Return the outcome of a job that had started when its executor died or was killed."""
    now = clock.get_timestamp()
    outcome = Outcome(*claim.key, None, now)
    match reason:
        case KillReason.TIMEOUT if is_overdue and batch.spec.atomic and not was_called:
            cause = TimeoutError("Its transaction did not begin in time.")
            return build_postponed_outcome(claim.key, cause)
        case KillReason.TIMEOUT if is_overdue and batch.timeout:
            failure = Failure(
                f"JobTimeout: {JobTimeout.from_seconds(batch.timeout)}", TIMEOUT_CLASS
            )
            return outcome._replace(result=Result.FAILED, failure=failure)
        case KillReason.TIMEOUT if not was_called:  # It followed the job that timed out.
            return build_unstarted_outcome(claim.key)
        case KillReason.TIMEOUT:
            description = "Its process was killed, because another job blocked it past a timeout."
        case KillReason.CANCEL:
            return outcome._replace(result=Result.CANCELLED)
        case KillReason.SHUTDOWN:
            return outcome._replace(result=Result.STOPPED, failure=STOPPED_FAILURE)
        case KillReason.LEASE:
            description = "It was stopped, because its worker could not renew its lease."
        case None:
            description = f"Its process died ({exit_description})."
    return build_interrupted_outcome(claim.key, None, now, description)
