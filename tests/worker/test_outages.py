import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection, transaction

from django_ticker import Status, sequence
from django_ticker.models import CronTicker, Job, Worker
from tests.project.app import tickers
from tests.project.app.models import Note
from tests.support import event_log
from tests.support.jobs import make_cron, reload_instance
from tests.support.probes import get_probe_arguments, get_probe_status
from tests.support.proxy import Proxy
from tests.support.servers import PgBouncer, get_free_port
from tests.support.waiting import wait_for_status, wait_until
from tests.support.workers import get_database_settings

on_servers = pytest.mark.only_on("postgresql", "mariadb")


@pytest.fixture
def proxy(server):
    with Proxy(server.port) as running:
        yield running


def test_probes(workers):
    workers.start(*get_probe_arguments(port := get_free_port()))

    wait_until(lambda: get_probe_status(port, "/ready") == 200)

    assert (get_probe_status(port, "/live"), get_probe_status(port, "/other")) == (200, 404)
    second_worker = workers.start(*get_probe_arguments(port))
    assert (second_worker.wait(), "can't be opened" in second_worker.output) == (1, True)


@on_servers
def test_a_restart_longer_than_the_lease_runs_nothing_twice(workers, server):
    workers.start("--threads", 1, TICKER={"LEASE": 2})
    probed = workers.start(
        "--threads", 1, *get_probe_arguments(port := get_free_port()), TICKER={"LEASE": 2}
    )
    jobs = tickers.gated.enqueue_many([{}] * 2)
    wait_until(lambda: len(event_log.read_events("start")) == 2)
    connection.close()

    server.stop()
    stopped_at = time.time()
    try:
        probed.wait_for_output("Waiting for the database")
        assert (get_probe_status(port, "/live"), get_probe_status(port, "/ready")) == (200, 503)
        late = workers.start(TICKER={"LEASE": 2})
        late.wait_for_output("Waiting for the database")
        wait_until(lambda: time.time() > stopped_at + 2.5)
    finally:
        server.start()
    wait_until(lambda: Worker.objects.filter_alive().count() == 3)
    event_log.open_gate()

    assert [wait_for_status(job, Status.SUCCEEDED).claims for job in jobs] == [1, 1]


@on_servers
def test_closed_connections_are_replaced_before_a_job_needs_them(workers, proxy):
    workers.start("--threads", 1, database={"PORT": proxy.port})

    for n in range(3):
        wait_for_status(tickers.write_atomically.enqueue(str(n)), Status.SUCCEEDED)
        wait_for_status(tickers.async_mark.enqueue(n), Status.SUCCEEDED)
        proxy.close_connections()

    assert Note.objects.count() == 6


@on_servers
def test_an_atomic_job_that_loses_its_connection_runs_again_without_using_a_retry(workers, proxy):
    workers.start(database={"PORT": proxy.port})
    job = tickers.write_atomically.enqueue("a", gate="gate")
    wait_until(lambda: event_log.read_events("start"))

    proxy.close_connections()
    event_log.open_gate()

    assert wait_for_status(job, Status.SUCCEEDED).retry_count == 0
    assert Note.objects.count() == 1


@on_servers
def test_a_database_that_stops_responding(workers, proxy):
    worker = workers.start(
        *get_probe_arguments(port := get_free_port()),
        database={"PORT": proxy.port},
        TICKER={"LEASE": 3},
    )
    plain, limited_job = (
        tickers.gated.enqueue("plain"),
        tickers.gated_single.enqueue("holder", "never"),
    )
    wait_until(lambda: len(event_log.read_events("start")) == 2)
    holder = next(entry.pid for entry in event_log.read_events("start") if entry.label == "holder")

    proxy.drop_traffic()
    wait_until(
        lambda: (
            holder
            not in [each.pid for each in worker.get_descendants() if each.status() != "zombie"]
        )
    )
    assert Worker.objects.filter_alive().exists(), "The limited job outlived the lease."
    event_log.open_gate()
    wait_until(lambda: get_probe_status(port, "/ready") == 503)
    worker.wait_for_output("Waiting for the database")
    proxy.restore_traffic()

    assert wait_for_status(plain, Status.SUCCEEDED).claims == 1
    wait_until(lambda: reload_instance(limited_job).interruptions == 1)


@on_servers
def test_rows_that_a_web_transaction_locks_block_nothing_else(workers):
    seconds = int(os.environ.get("TEST_HOLD_SECONDS", "4"))
    workers.start(TICKER={"LEASE": 2})
    running = sequence(tickers.gated.step(), tickers.noop.step()).enqueue()
    wait_until(lambda: event_log.read_events("start"))
    due, locked_cron = tickers.noop.using(run_after=0.5).enqueue(), make_cron("* * * * * *")

    def lock_rows():
        with transaction.atomic():
            for model, pk in ((Job, running.pk), (Job, due.pk), (CronTicker, locked_cron.pk)):
                model.objects.select_for_update().get(pk=pk)
            event_log.open_gate()
            wait_until(lambda: event_log.is_open("release"), seconds + 30)
        connection.close()

    with ThreadPoolExecutor() as web:
        lock_future = web.submit(lock_rows)
        wait_until(lambda: event_log.read_events("end"))
        unlocked_cron = make_cron("* * * * * *")
        runs = unlocked_cron.occurrences.filter(status=Status.SUCCEEDED)
        wait_until(lambda: runs.count() >= seconds, seconds + 20, interval=0.1)
        assert Worker.objects.filter_alive().exists()
        event_log.open_gate("release")
        lock_future.result()

    assert wait_for_status(running, Status.SUCCEEDED).claims == 1
    wait_for_status(running.children.get(), Status.SUCCEEDED)
    wait_for_status(due, Status.SUCCEEDED)


@on_servers
def test_children_that_a_web_transaction_locks_do_not_expire_the_lease(workers):
    workers.start("--threads", 40, TICKER={"LEASE": 8})
    tickers.noop.enqueue_many([tickers.gated.step().with_child(tickers.echo.step())] * 40)
    wait_until(lambda: len(event_log.read_events("start")) == 40)
    holder = connection.copy()
    holder.set_autocommit(False)
    with holder.cursor() as cursor:
        for child in Job.objects.filter(status=Status.WAITING):
            cursor.execute("UPDATE django_ticker_job SET retries = 1 WHERE id = %s", [child.pk.hex])
    event_log.open_gate()

    heartbeats = set()
    wait_until(lambda: heartbeats.add(Worker.objects.get().heartbeat_at) or len(heartbeats) > 3, 20)
    wait_for_status(tickers.noop.enqueue(), Status.SUCCEEDED)
    holder.close()

    wait_until(lambda: not Job.objects.exclude(status=Status.SUCCEEDED, claims=1).exists())


@on_servers
def test_a_job_that_reads_its_context_waits_for_the_database(workers, server):
    worker = workers.start()
    child = (
        sequence(tickers.echo.step(5), tickers.return_parent_result.step("gate"))
        .enqueue()
        .children.get()
    )
    wait_until(lambda: event_log.read_events("start"))
    connection.close()

    server.stop()
    try:
        event_log.open_gate()
        wait_until(lambda: event_log.read_events("end"))
        worker.wait_for_output("Waiting for the database")
    finally:
        server.start()

    assert wait_for_status(child, Status.SUCCEEDED).return_value == 5


@pytest.mark.only_on("postgresql")
def test_enqueue_outlives_its_prepared_statement(transactional_db):
    for _ in range(20):
        tickers.noop.enqueue()
    connection.cursor().execute("DEALLOCATE ALL")

    for _ in range(20):
        tickers.noop.enqueue()

    assert Job.objects.count() == 40


@pytest.mark.only_on("sqlite")
def test_web_requests_that_read_then_write_are_never_locked_out(workers):
    tickers.noop.enqueue_many([{}] * 50_000)
    workers.start()

    def serve_requests(thread):
        while Job.objects.filter_status(Status.READY).exists():
            with transaction.atomic():
                Note.objects.create(text=str(Note.objects.count()))
        connection.close()

    with ThreadPoolExecutor(3) as web:
        list(web.map(serve_requests, range(3)))

    assert Note.objects.values("text").distinct().count() == Note.objects.count() > 0


@pytest.mark.only_on("sqlite")
def test_a_write_lock_longer_than_the_lease_is_an_outage(workers):
    for _ in range(2):
        workers.start(TICKER={"LEASE": 2}).wait_until_registered()
    job = tickers.gated_single.enqueue()
    wait_until(lambda: event_log.read_events("start"))

    with transaction.atomic():
        wait_until(lambda: not Worker.objects.filter_alive().exists())
    wait_until(lambda: Worker.objects.filter_alive().count() == 2)
    event_log.open_gate()

    assert wait_for_status(job, Status.SUCCEEDED).interruptions == 0
    assert len(event_log.read_events("start")) == 1


def run_mixed_workload():
    cron = make_cron("* * * * * *", "mark", overlap="wait")
    root = sequence(
        tickers.write_atomically.step("a"),
        tickers.fan_out.step(["a", "b"]),
        tickers.return_parent_result.step(),
    )
    root = root.enqueue()
    tickers.async_mark.enqueue_many([{"label": n} for n in range(50)])
    retried = tickers.finish_with.using(retries=1, retry_intervals=[0.1], key="k").enqueue(
        "failed", 1
    )
    limited = tickers.per_tenant.enqueue("acme")

    assert wait_for_status(
        root.descendants().get(function="pass-on"), Status.SUCCEEDED
    ).return_value == ["a", "b"]
    for job in (retried, limited):
        wait_for_status(job, Status.SUCCEEDED)
    wait_until(lambda: cron.occurrences.filter(status=Status.SUCCEEDED).count() >= 2)
    wait_until(lambda: Note.objects.count() == 51)
    assert not Job.objects.filter(status=Status.FAILED).exists()


@pytest.mark.only_on("postgresql")
def test_behind_pgbouncer(workers, server):
    with PgBouncer(server.port) as bouncer:
        started = [workers.start(database={"PORT": bouncer.port}) for _ in range(2)]
        run_mixed_workload()
        for worker in started:
            worker.stop()
            assert "Waiting for" not in worker.output


@pytest.mark.only_on("postgresql")
@pytest.mark.parametrize(
    "options", [{"pool": {"min_size": 1, "max_size": 3}}, {"server_side_binding": True}], ids=str
)
def test_with_other_connection_options(workers, options):
    workers.start(database={"OPTIONS": options})

    run_mixed_workload()


def test_with_a_router_and_a_replica_that_cannot_be_reached(workers):
    primary, replica = get_database_settings(), {"ENGINE": "django.db.backends.dummy"}
    databases = {"default": primary, "jobs": primary, "replica": replica}
    worker = workers.start(
        DATABASES=databases, DATABASE_ROUTERS=["tests.project.routers.ReplicaRouter"]
    )

    job = sequence(
        tickers.report.step(), tickers.fan_out.step(["a"]), tickers.return_parent_result.step()
    ).enqueue()
    cron = make_cron("* * * * * *", "mark", overlap="wait")

    assert wait_for_status(
        job.descendants().get(function="pass-on"), Status.SUCCEEDED
    ).return_value == ["a"]
    wait_until(lambda: cron.occurrences.filter(status=Status.SUCCEEDED).exists())
    worker.stop()
    assert "ERROR" not in worker.output


def test_without_time_zone_support(workers):
    workers.start(USE_TZ=False, TIME_ZONE="Asia/Tokyo")

    run_mixed_workload()

    job = wait_for_status(tickers.noop.using(run_after=0.2).enqueue(), Status.SUCCEEDED)
    assert 0 <= (job.finished_at - job.run_after).total_seconds() < 60
