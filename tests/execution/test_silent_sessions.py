"""An executor's open sessions stop answering, while new connections work."""

import psutil
import pytest

from django_ticker import Status
from django_ticker.db.session import PING_AFTER_SECONDS
from django_ticker.execution.connections.watchdog import ROUND_TRIP_TIMEOUT_SECONDS
from tests.project import pooled_jobs
from tests.support import event_log
from tests.support.proxy import Proxy
from tests.support.waiting import wait_for_status, wait_until

pytestmark = pytest.mark.only_on("postgresql", "mariadb")

SESSION_COUNT = 4


@pytest.fixture
def proxy(server, workers):
    with Proxy(server.port) as proxy:
        ticker_settings = {"MODULES": ["tests.project.pooled_jobs"]}
        database = {"PORT": proxy.port}
        workers.start("--threads", SESSION_COUNT, database=database, TICKER=ticker_settings)
        yield proxy


def start_jobs_and_silence_their_sessions(proxy, **arguments):
    jobs = pooled_jobs.keep_session_until_gate.enqueue_many([arguments] * SESSION_COUNT)
    wait_until(lambda: len(event_log.read_events("start")) == SESSION_COUNT)
    (pid,) = {entry.pid for entry in event_log.read_events("start")}
    client_ports = {each.laddr.port for each in psutil.Process(pid).net_connections()}
    assert len(proxy.silence_connections(client_ports)) == 2 * SESSION_COUNT
    event_log.open_gate()
    return jobs


def test_a_job_waits_for_only_one_silent_session(proxy):
    for job in start_jobs_and_silence_their_sessions(proxy):
        wait_for_status(job, Status.SUCCEEDED)

    job = pooled_jobs.time_first_query.using(run_after=PING_AFTER_SECONDS + 0.1).enqueue()

    query_seconds = wait_for_status(job, Status.SUCCEEDED).return_value
    assert 1 <= query_seconds / ROUND_TRIP_TIMEOUT_SECONDS < 2


def test_a_job_ends_although_its_session_cannot_be_reset(proxy):
    for job in start_jobs_and_silence_their_sessions(proxy, uses_raw_sql=True):
        assert wait_for_status(job, Status.SUCCEEDED).claims == 1

    job = wait_for_status(pooled_jobs.time_first_query.enqueue(), Status.SUCCEEDED)
    assert job.return_value < ROUND_TRIP_TIMEOUT_SECONDS
