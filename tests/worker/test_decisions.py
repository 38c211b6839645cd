"""The worker's decisions, as plain functions."""

import math
import time
from collections import Counter
from dataclasses import replace

import pytest

from django_ticker.backoff import get_resume_time
from django_ticker.choices import Result
from django_ticker.db.types import Claim, QueuePartition
from django_ticker.jobs.claimer import select_partitions
from django_ticker.jobs.limits import LimitUsage
from django_ticker.worker.batches import Batch, ExecutorKind, choose_executor_kind, get_permits
from django_ticker.worker.deadlines import TimeoutAction, choose_timeout_action
from django_ticker.worker.dispatcher import SlotUsage
from django_ticker.worker.executor_process import KillReason, build_kill_outcome
from django_ticker.worker.heartbeat import Lease
from django_ticker.worker.messages import Capacity, Load
from django_ticker.worker.options import WorkerOptions
from django_ticker.worker.prefetch import PrefetchController
from django_ticker.worker.quota import SlotQuota
from django_ticker.worker.tuner import SlotTuner
from tests.project.app import tickers

CLAIM = Claim._make([0] * len(Claim._fields))._replace(job_id="0" * 32, queue_name="default")


def build_partition(function="noop", queue_name="default", limit_key="", priority=0, run_after=0):
    return QueuePartition(function, queue_name, limit_key, priority, run_after)


def build_batch(function=tickers.noop, *, is_reserved=False, **claim_fields):
    claims, spec = (CLAIM._replace(**claim_fields),), function.spec
    kind, permits = choose_executor_kind(claims[0], spec), get_permits(claims, spec)
    return Batch(claims, spec, kind, False, is_reserved, permits, 0, math.inf)


def build_quota(seconds=None, capacity=None, limits=None, **load_fields):
    """`seconds` has the measured duration of each function."""
    prefetch = PrefetchController(1)
    for function, duration in (seconds or {}).items():
        prefetch.record_reports(function, [("", 1, 0.0, duration, None)])
    capacity = Capacity(8, 10, -101, 0, 0)._replace(**capacity or {})
    load = Load((capacity, capacity), 0, 8, Counter(), Counter(), {}, 0)._replace(**load_fields)
    options = WorkerOptions(queue_limits=limits or {})
    return SlotQuota(options=options, prefetch=prefetch, load=load, quarantined=(), is_async=False)


def allocate_jobs(quota, *partitions):
    allowances = quota.allocate_jobs(list(filter(quota.accepts_partition, partitions)))
    return [allowances[each].job_count if each in allowances else 0 for each in partitions]


def test_selection_is_by_priority_then_by_turn_then_by_due_time():
    served, late, early = (
        build_partition(name, priority=5, run_after=at)
        for name, at in (("served", 1), ("late", 3), ("early", 2))
    )
    lower = [build_partition(priority=priority) for priority in (-7, 2)]

    result = select_partitions([served, late, early, *lower], {("served", "default"): 10})

    assert result == ([[early], [late], [served]], 2)


def test_a_function_has_one_turn_however_many_limit_keys_it_has():
    first, second = (build_partition(limit_key=key) for key in "ab")

    groups, _ = select_partitions([first, second], {first.key: 1})

    assert groups == [[second, first]]


def test_unmeasured_functions_share_the_free_slots():
    partitions = [build_partition(name) for name in ("noop", "echo", "mark")]

    assert allocate_jobs(build_quota(), *partitions) == [3, 3, 2]


@pytest.mark.parametrize(
    ("seconds", "expected"), [(1e-6, 256), (2**-8, 96), (0.024, 16), (0.026, 8)]
)
def test_a_short_function_is_prefetched_for_fifty_milliseconds(seconds, expected):
    assert allocate_jobs(build_quota({"noop": seconds}), build_partition()) == [expected]


def test_prefetching_pauses_behind_a_backlog_or_a_window_that_is_over_half_full():
    behind = build_quota({"noop": 1e-6}, {"backlog_seconds": 0.06})
    full = build_quota({"noop": 1e-6}, prefetched=Counter({("noop", "default"): 129}))

    assert allocate_jobs(behind, build_partition()) == allocate_jobs(full, build_partition()) == [0]


def test_a_queue_limit_is_shared_by_its_functions():
    quota = build_quota(limits={"default": 3}, running_by_queue=Counter(default=1))
    other_queue = build_partition(queue_name="other")

    assert allocate_jobs(quota, other_queue, build_partition(), build_partition("echo")) == [
        3,
        2,
        0,
    ]


@pytest.mark.parametrize("idle_count", [0, 2])
def test_at_most_once_is_claimed_only_for_idle_executors(idle_count):
    quota = build_quota({"gated-once": 1e-6}, idle_isolated_count=idle_count)

    assert quota.accepts_partition(partition := build_partition("gated-once")) == bool(idle_count)
    assert sum(each.job_count for each in quota.allocate_jobs([partition]).values()) == idle_count


def test_reserved_slots_are_never_prefetched():
    quota = replace(build_quota({"noop": 1e-6}, {"free_reserved": 2}), is_reserved=True)

    assert allocate_jobs(quota, build_partition()) == [2]


@pytest.mark.parametrize(
    ("running", "own_running", "expected"), [(0, 0, 30), (12, 12, 18), (1, 0, 2), (12, 0, 0)]
)
def test_only_a_worker_with_every_permit_may_queue_jobs(running, own_running, expected):
    spec = tickers.concurrency_limited.spec

    assert LimitUsage(running, own_running).get_capacity(spec, depth=10) == expected


def test_batches_are_dispatched_within_concurrency_and_slots():
    usage = SlotUsage(WorkerOptions(threads=2, reserved_threads=1))
    for _ in range(2):
        usage.add_batch(build_batch(tickers.per_tenant, limit_key="a"))

    assert not usage.is_within_limits(build_batch(tickers.per_tenant, limit_key="a"))
    assert usage.is_within_limits(build_batch(tickers.per_tenant, limit_key="b"))
    assert not usage.has_slot_for(build_batch())
    assert usage.has_slot_for(build_batch(is_reserved=True))


@pytest.mark.parametrize(
    ("function", "claim_fields", "expected"),
    [
        (tickers.noop, {}, ExecutorKind.SHARED),
        (tickers.noop, {"timeout": 1}, ExecutorKind.ISOLATED),
        (tickers.noop, {"is_exclusive": True}, ExecutorKind.LEASE_BOUND),
        (tickers.async_echo, {"timeout": 1}, ExecutorKind.LOOP_TIMEOUT),
        (tickers.async_echo, {"interruptions": 1}, ExecutorKind.ISOLATED),
        (tickers.gated_once, {}, ExecutorKind.ISOLATED),
    ],
)
def test_executor_kind(function, claim_fields, expected):
    assert build_batch(function, **claim_fields).executor_kind is expected


@pytest.mark.parametrize(
    ("deadline", "now", "loop_time", "expected"),
    [
        (0, 99, None, TimeoutAction.WAIT),
        (10, 9.9, None, TimeoutAction.WAIT),
        (10, 11.9, None, TimeoutAction.INTERRUPT),
        (10, 12, None, TimeoutAction.KILL),
        (10, 12, 9, TimeoutAction.KILL),
        (10, 99, 98, TimeoutAction.WAIT),
    ],
)
def test_timeout_action(deadline, now, loop_time, expected):
    assert choose_timeout_action(deadline, now, loop_time) is expected


@pytest.mark.parametrize(
    ("reason", "is_overdue", "was_called", "expected"),
    [
        (KillReason.TIMEOUT, True, True, Result.FAILED),
        (KillReason.TIMEOUT, True, False, Result.SNOOZED),
        (KillReason.TIMEOUT, False, False, Result.UNSTARTED),
        (KillReason.TIMEOUT, False, True, Result.INTERRUPTED),
        (KillReason.SHUTDOWN, False, True, Result.STOPPED),
        (None, False, False, Result.INTERRUPTED),
    ],
)
def test_a_kill_times_out_only_the_job_that_is_overdue(reason, is_overdue, was_called, expected):
    batch = build_batch(tickers.write_atomically, timeout=1)

    outcome = build_kill_outcome(
        CLAIM, batch, reason, "", is_overdue=is_overdue, was_called=was_called
    )

    assert outcome.result == expected


@pytest.mark.parametrize(("pause", "step"), [(20, 0), (5, 40), (5, -40)])
def test_no_rescue_follows_an_outage_or_a_clock_step_for_one_lease(pause, step):
    lease = Lease(30).renew(0, 0, 1000, has_connection_failed=False)
    assert (lease.allows_rescue(1001, 1), lease.allows_rescue(1003, 3)) == (False, True)

    assert not lease.allows_rescue(1000 + pause + step, pause)
    allowed = []
    for now in range(pause, pause + 35, 5):
        lease = lease.renew(now, now, 1000 + now + step, has_connection_failed=False)
        allowed.append(lease.allows_rescue(1000 + now + step, now))
    assert allowed == [False] * 6 + [True]


def measure_narrowed_share(tuner, start, full_rate, narrow_rate):
    """Simulate 30 s of reports. Return the share of that time for which the slots were narrowed."""
    narrowed_count = 0
    for step in range(1, 3001):
        narrowed_count += tuner.is_narrowed
        tuner.record_jobs(narrow_rate if tuner.is_narrowed else full_rate, start + step / 100)
    return narrowed_count / 3000


def test_slots_are_narrowed_only_while_that_is_faster():
    tuner = SlotTuner(0)

    assert measure_narrowed_share(tuner, 0, full_rate=17, narrow_rate=22) > 0.95
    assert measure_narrowed_share(tuner, 30, full_rate=8, narrow_rate=2) < 0.05
    assert measure_narrowed_share(tuner, 60, full_rate=17, narrow_rate=22) > 0.6


def test_a_pause_is_bounded_after_a_stall():
    now = time.monotonic()

    assert now + 0.09 <= get_resume_time(now - 0.01, 9, max_pause=600)
    assert get_resume_time(now - 60, 9, max_pause=1) <= time.monotonic() + 1
