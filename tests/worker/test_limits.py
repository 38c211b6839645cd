"""Limits and groups across three workers, checked against the event log."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from django.db import connection, transaction

from django_ticker import Status, group
from django_ticker.choices import UNFINISHED
from django_ticker.models import Job
from django_ticker.testing import run_due
from tests.project.app import tickers
from tests.support import event_log
from tests.support.waiting import wait_for_status, wait_until


@pytest.fixture
def three_workers(workers):
    started = [workers.start() for _ in range(3)]
    for worker in started:
        worker.wait_until_registered()
    yield
    assert not any("ERROR" in worker.output for worker in started)


def wait_until_all_finish():
    wait_until(lambda: not Job.objects.filter(status__in=UNFINISHED).exists(), 150, 0.1)


def get_shortest_span(entries, count):
    times = sorted(entry.time for entry in entries)
    return min(last - first for first, last in zip(times, times[count - 1 :], strict=False))


def test_concurrency_is_used_and_never_exceeded(three_workers):
    tickers.concurrency_limited.enqueue_many([{"seconds": n % 5 / 50} for n in range(120)])

    wait_until_all_finish()

    assert len(event_log.read_events("end")) == 120
    assert event_log.get_peak_overlap(event_log.read_events("start", "end")) == 3


def test_no_window_exceeds_the_rate(three_workers):
    tickers.twenty_per_second.enqueue_many([{}] * 90)

    wait_until_all_finish()

    assert len(event_log.read_events("start")) == 90
    assert get_shortest_span(event_log.read_events("start"), 21) >= 1


def test_each_tenant_has_its_own_limits_and_waits_for_no_other(three_workers):
    tickers.per_tenant.enqueue_many([{"label": "big", "seconds": 0.01}] * 200)
    tickers.per_tenant.enqueue_many([{"label": n, "seconds": 0.01} for n in range(5)])

    wait_until_all_finish()

    by_tenant = defaultdict(list)
    for entry in event_log.read_events("start", "end"):
        by_tenant[entry.label].append(entry)
    assert event_log.get_peak_overlap(by_tenant["big"]) <= 2
    assert get_shortest_span([each for each in by_tenant["big"] if each.event == "start"], 51) >= 1
    assert set(event_log.get_labels("start")[:150]) == {"big", *range(5)}


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_group_of_ten_thousand_runs_its_child_once(three_workers, is_cancelled):
    members = (tickers.sleep_for.step(seconds=0.002 * is_cancelled) for _ in range(10_000))
    root = group(members).with_child(tickers.mark.step("child"), when="on_any_completed").enqueue()

    if is_cancelled:
        wait_until(lambda: event_log.read_events("end"))
        root.cancel()
    wait_until_all_finish()

    wait_for_status(root, Status.CANCELLED if is_cancelled else Status.SUCCEEDED)
    (child,) = event_log.read_events("mark")
    assert child.time >= max(entry.time for entry in event_log.read_events("end"))


def test_eight_threads_with_one_key_make_one_job(three_workers):
    def enqueue(thread):
        later = tickers.mark.using(key="k", run_after=3600)
        with closing(connection):
            return {later.enqueue().pk for _ in range(1000)}

    with ThreadPoolExecutor(8) as threads:
        ids = set().union(*threads.map(enqueue, range(8)))

    job = Job.objects.get()
    job.run_now()
    wait_for_status(job, Status.SUCCEEDED)
    assert (ids, len(event_log.read_events("mark"))) == ({job.pk}, 1)


@pytest.mark.parametrize("on_conflict", ["keep", "replace"])
def test_a_key_is_enqueued_again_while_its_jobs_retry(three_workers, on_conflict):
    flaky = tickers.finish_with.using(
        key="k", on_conflict=on_conflict, retries=3, retry_intervals=[0]
    )
    ids = set()

    def enqueue_in_a_request():
        with transaction.atomic():  # Inside a transaction, a deadlock is not retried.
            ids.add(flaky.enqueue("failed", until_retry=3).pk)
        return len(ids) >= 25

    def enqueue_repeatedly():
        with closing(connection):
            wait_until(enqueue_in_a_request, 100, interval=0.02)

    with ThreadPoolExecutor() as threads:
        for future in [threads.submit(enqueue_repeatedly) for _ in range(3)]:
            future.result()
    wait_until_all_finish()

    outcomes = Job.objects.values_list("pk", "status", "retry_count")
    assert set(outcomes) == {(pk, Status.SUCCEEDED, 3) for pk in ids}


@pytest.mark.parametrize("state", ["new", "waiting", "finished"])
def test_large_batches_of_the_same_keys_in_opposite_orders_do_not_deadlock(transactional_db, state):
    steps = [tickers.noop.using(key=n).step() for n in range(1100)]
    stored = set() if state == "new" else set(tickers.noop.enqueue_many(steps))
    if state == "finished":
        Job.objects.update_unchecked(status=Status.SUCCEEDED)

    def enqueue(batch):
        with closing(connection), transaction.atomic():
            return set(tickers.noop.enqueue_many(batch))

    with ThreadPoolExecutor() as threads:
        forwards, backwards = threads.map(enqueue, [steps, steps[::-1]])

    assert forwards == backwards == set(Job.objects.filter(status=Status.READY))
    assert len(forwards) == len(steps)
    assert (forwards == stored) == (state == "waiting")


@pytest.mark.only_on("postgresql", "mariadb")
@pytest.mark.parametrize("has_run", [False, True])
def test_a_transaction_that_enqueues_a_duplicate_key_blocks_no_other_job(transactional_db, has_run):
    keyed = tickers.noop.using(key="k")
    keyed.enqueue()
    if has_run:
        run_due()

    def enqueue_another():
        with closing(connection):
            return tickers.noop.enqueue()

    with ThreadPoolExecutor() as other_request, transaction.atomic():
        keyed.enqueue()
        assert other_request.submit(enqueue_another).result(timeout=10)
