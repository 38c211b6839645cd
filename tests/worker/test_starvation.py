"""One function's behavior does not stop the others, and every resource has a bound."""

import os

import pytest

from django_ticker import Status
from django_ticker.jobs.limits import set_gate_paused
from django_ticker.models import Job, Worker
from django_ticker.monitoring.health import check_health
from django_ticker.testing import run_due
from django_ticker.worker.options import WorkerOptions
from tests.project import worker_jobs
from tests.project.app import tickers
from tests.support import event_log
from tests.support.jobs import make_cron, reload_instance
from tests.support.waiting import wait_for_status, wait_until

TICKER = {"MODULES": ["tests.project.worker_jobs"]}


def wait_for_starts(count):
    wait_until(lambda: len(event_log.read_events("start")) >= count)


def get_statuses():
    return set(Job.objects.values_list("status", flat=True))


def test_a_cron_misses_no_slot_while_every_ordinary_thread_is_busy(workers):
    seconds = int(os.environ.get("TEST_BUSY_SECONDS", "7"))
    event_log.open_gate("open")
    # One in a hundred is slow, and the cron's occurrences are behind the rest in their partition.
    tickers.gated.enqueue_many(
        {"label": "slow"} if n % 100 == 99 else {"gate": "open"} for n in range(2000)
    )
    workers.start()
    wait_until(lambda: event_log.get_labels("start").count("slow") == 8)

    cron = make_cron("* * * * * *", "gated", arguments={"gate": "open"})

    runs = cron.occurrences.filter(status=Status.SUCCEEDED)
    wait_until(lambda: runs.count() >= seconds, seconds + 20, interval=0.1)
    assert not cron.occurrences.filter(status=Status.SKIPPED).exists()
    assert event_log.get_labels("start").count("slow") == 8


def test_reserved_threads_take_only_jobs_above_every_running_priority(workers):
    workers.start("--threads", 2, "--reserved-threads", 2)
    tickers.gated.enqueue_many([{"label": "ordinary"}] * 3)
    wait_for_starts(2)

    tickers.gated.using(priority=5).enqueue("urgent")
    wait_for_starts(3)
    tickers.gated.using(priority=5).enqueue("as urgent")
    wait_for_status(tickers.noop.using(priority=6).enqueue(), Status.SUCCEEDED)
    tickers.gated.using(priority=7).enqueue("more urgent")
    wait_for_starts(4)
    tickers.gated.using(priority=8).enqueue("no thread left")
    wait_for_status(tickers.async_echo.enqueue(), Status.SUCCEEDED)

    assert event_log.get_labels("start") == ["ordinary", "ordinary", "urgent", "more urgent"]
    assert Job.objects.filter(status=Status.RUNNING).count() == 4


@pytest.mark.parametrize("seconds", [0.001, 0.05])
def test_a_queue_limit_caps_that_queue_alone(workers, seconds):
    limited = tickers.sleep_for.using(queue_name="reports", priority=1)
    limited.enqueue_many([{"label": "report", "seconds": seconds}] * int(1 / seconds))
    tickers.gated.enqueue_many([{"label": "other"}] * 5)
    workers.start("--queue-limit", " reports = 2 ")

    wait_until(lambda: Job.objects.filter(status=Status.SUCCEEDED).count() == int(1 / seconds))

    reports = [each for each in event_log.read_events("start", "end") if each.label == "report"]
    assert event_log.get_peak_overlap(reports) == 2
    assert event_log.get_labels("start")[:-1].count("other") == 5


def test_excluded_queues_are_not_served(workers):
    excluded = tickers.noop.using(queue_name="reports").enqueue()
    workers.start("--exclude-queues", "mail, reports")

    wait_for_status(tickers.noop.using(queue_name="other").enqueue(), Status.SUCCEEDED)

    assert reload_instance(excluded).status == Status.READY
    assert Worker.objects.get().describe_queues() == "All queues but mail, reports"
    assert [(p.code, p.subject) for p in check_health().problems] == [("unserved-queue", "reports")]


@pytest.mark.parametrize("is_inline", [False, True])
def test_a_tenants_urgent_job_is_not_hidden_by_other_tenants(workers, is_inline):
    tickers.mark.enqueue_many([{"label": "ordinary"}] * (8 if is_inline else 800))
    for tenant in range(20):
        tickers.per_tenant.using(priority=-10).enqueue(tenant)
    for tenant in "abc":
        tickers.per_tenant.using(priority=100).enqueue(tenant)

    run_due() if is_inline else workers.run_once("--threads", 1)

    labels = [entry.label for entry in event_log.read_events("mark", "start")]
    assert (labels[:3], set(labels[-20:])) == (list("abc"), set(range(20)))


@pytest.mark.parametrize(
    ("function", "count"), [(worker_jobs.async_measure, 300), (worker_jobs.measure, 400)], ids=repr
)
def test_jobs_with_large_arguments_are_not_prefetched_into_memory(workers, function, count):
    function.enqueue_many([{"text": "small"}] * 1000)
    for _ in range(count // 20):
        function.enqueue_many([{"text": "x" * 1_000_000}] * 20)

    workers.run_once(TICKER=TICKER)

    assert get_statuses() == {Status.SUCCEEDED}
    assert Job.objects.filter(return_value=1_000_000).count() == count
    sizes = event_log.get_labels("size")
    assert max(sizes) - min(sizes) < 280 * 2**20


@pytest.mark.parametrize("cause", ["unserved", "paused", "unknown"])
def test_jobs_run_beside_two_thousand_partitions_that_cannot(workers, cause):
    steps = [tickers.noop.using(queue_name=f"q{n}").step() for n in range(2000)]
    blocked = Job.objects.filter_ids([job.pk for job in tickers.noop.enqueue_many(steps)])
    if cause == "paused":
        set_gate_paused("function", "noop", True)
    elif cause == "unknown":
        blocked.update_unchecked(function="absent")
    workers.start(*["--queues", "default,late"] * (cause == "unserved"))

    for queue_name in ("default", "default", "late"):
        wait_for_status(tickers.echo.using(queue_name=queue_name).enqueue(), Status.SUCCEEDED)
    set_gate_paused("queue", "default", True)
    paused = tickers.echo.enqueue()
    wait_for_status(tickers.echo.using(queue_name="late").enqueue(), Status.SUCCEEDED)

    assert reload_instance(paused).claims == 0
    assert set(blocked.values_list("claims", flat=True)) == {0}


def test_async_jobs_that_block_their_loop_get_a_bounded_number_of_executors(workers):
    worker_jobs.block_loop.enqueue_many([{}] * 30)
    worker = workers.start("--threads", 4, TICKER=TICKER)

    wait_for_starts(5)

    wait_for_status(tickers.async_echo.enqueue(), Status.SUCCEEDED)
    wait_for_status(tickers.noop.using(timeout=60).enqueue(), Status.SUCCEEDED)
    assert len(event_log.read_events("start")) == 5
    assert len(event_log.read_events("executor")) <= 8 < WorkerOptions(threads=4).max_executors
    assert worker.output.count("a job blocks its event loop") == 1
    assert "Function block-loop blocked an event loop" in worker.output


def test_a_job_that_blocks_the_loop_after_an_await_is_identified(workers):
    worker = workers.start(TICKER=TICKER)
    tickers.async_gated.enqueue()
    wait_for_starts(1)

    worker_jobs.block_loop.enqueue(awaits_first=True)

    worker.wait_for_output("Function block-loop blocked an event loop")
    wait_for_status(tickers.async_echo.enqueue(), Status.SUCCEEDED)
    assert "async-gated" not in worker.output


def test_a_function_that_blocks_the_loop_briefly_but_often_starves_no_other(workers):
    worker_jobs.block_loop.enqueue_many([{"seconds": 1}] * 200)
    job = tickers.async_echo.enqueue()

    worker = workers.start(TICKER=TICKER)

    wait_for_status(job, Status.SUCCEEDED)
    worker.wait_for_output("Function block-loop blocked an event loop")


def test_an_executor_is_replaced_before_leaked_descriptors_fail_a_job(workers):
    worker_jobs.leak_descriptor.enqueue_many([{}] * 700)

    worker = workers.run_once(TICKER=TICKER)

    assert get_statuses() == {Status.SUCCEEDED}
    assert worker.output.count("its jobs have leaked file descriptors") >= 2
