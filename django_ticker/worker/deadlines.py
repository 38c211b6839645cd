"""Enforces the deadlines of an executor's jobs: their timeouts, and the grace after a cancel."""

import math
from collections.abc import Collection
from enum import Enum, auto

from django_ticker.conf import conf
from django_ticker.worker import protocol
from django_ticker.worker.executor.timeouts import TIMEOUT_SIGNAL
from django_ticker.worker.executor_process import ExecutorProcess, KillReason
from django_ticker.worker.pool import ExecutorPool

# How long a job has to unwind after its timeout, and after it is cancelled or stopped by force.
TIMEOUT_UNWIND_SECONDS = 2
FORCED_UNWIND_SECONDS = 1


class TimeoutAction(Enum):
    WAIT = auto()
    INTERRUPT = auto()
    KILL = auto()


def choose_timeout_action(deadline: float, now: float, loop_time: float | None) -> TimeoutAction:
    """`loop_time` is when the event loop of an async job last ran, and None for a sync job."""
    if not deadline or now < deadline:
        return TimeoutAction.WAIT
    if loop_time is not None:  # A loop that is running cancels the job itself.
        is_blocked = now >= max(deadline, loop_time) + TIMEOUT_UNWIND_SECONDS
        return TimeoutAction.KILL if is_blocked else TimeoutAction.WAIT
    is_stuck = now >= deadline + TIMEOUT_UNWIND_SECONDS
    return TimeoutAction.KILL if is_stuck else TimeoutAction.INTERRUPT


def enforce_timeouts(executor: ExecutorProcess, pool: ExecutorPool, now: float) -> None:
    """A slot starts no job after one has passed its deadline, so a kill can't hit the next job."""
    counters = executor.counters
    for running in executor.iter_batches():
        spec, deadline = running.batch.spec, counters.deadlines[running.slot]
        action = choose_timeout_action(
            deadline, now, counters.loop_time[0] if spec.is_async else None
        )
        if action is TimeoutAction.INTERRUPT and running.signaled_deadline != deadline:
            running.signaled_deadline = deadline
            if TIMEOUT_SIGNAL:
                executor.process.send_signal(TIMEOUT_SIGNAL)
        elif action is TimeoutAction.KILL and not executor.kill_reason:
            pool.retire_executor(executor, f"a job of {spec.name} did not end at its timeout.")
            executor.kill(KillReason.TIMEOUT)


def request_cancellation(executor: ExecutorProcess, job_ids: Collection[str], now: float) -> None:
    claims = [claim for running in executor.iter_batches() for claim in running.claims]
    new_keys = {claim.key for claim in claims if claim.job_id in job_ids} - {*executor.force_times}
    if new_keys:
        executor.force_times |= dict.fromkeys(new_keys, now + conf.CANCEL_GRACE.total_seconds())
        executor.channel.send(protocol.Cancel(frozenset(executor.force_times), frozenset()))


def enforce_cancellations(executor: ExecutorProcess, pool: ExecutorPool, now: float) -> bool:
    """A thread can't be stopped, so its process is retired, and killed once that harms no other.

    Return whether this has freed a slot.
    """
    overdue = frozenset(key for key, force_at in executor.force_times.items() if force_at <= now)
    if new_keys := overdue - executor.forced_keys:
        executor.channel.send(protocol.Cancel(frozenset(executor.force_times), new_keys))
    executor.forced_keys, batches = overdue, list(executor.iter_batches())
    for running in batches:
        force_at = executor.force_times.get(running.claims[0].key, math.inf)
        unwind_seconds = FORCED_UNWIND_SECONDS if running.batch.spec.is_async else 0
        if (
            len(running.claims) == 1
            and now >= force_at + unwind_seconds
            and not running.is_abandoned
        ):
            running.is_abandoned, new_keys = True, overdue
            pool.retire_executor(
                executor, f"a cancelled job of {running.batch.spec.name} has not ended."
            )
    if batches and all(running.is_abandoned for running in batches):
        executor.kill(KillReason.CANCEL)
    return bool(new_keys)
