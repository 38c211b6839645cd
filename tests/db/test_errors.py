"""An outcome is never dropped, and one row never stops a worker."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from django.db import connection

from django_ticker import Status
from django_ticker.models import Attempt, Job, JobProgress, Worker
from tests.project import outcome_jobs
from tests.project.app import tickers
from tests.project.app.models import Note
from tests.support import event_log
from tests.support.jobs import reload_instance
from tests.support.sessions import get_unprivileged_login, read_only_period, run_sql
from tests.support.waiting import wait_for_status, wait_until
from tests.support.workers import run_command

TICKER = {"MODULES": ["tests.project.outcome_jobs"]}
on_servers = pytest.mark.only_on("postgresql", "mariadb")


@contextmanager
def renamed_column(table, column):
    run_sql(f"ALTER TABLE {table} RENAME COLUMN {column} TO missing")
    try:
        yield
    finally:
        run_sql(f"ALTER TABLE {table} RENAME COLUMN missing TO {column}")


@pytest.fixture(params=["latin1", "utf8mb3"])
def narrow_character_set(request, transactional_db):
    columns = [
        *((Job, name) for name in ("reason", "arguments", "return_value")),
        *((Attempt, name) for name in ("error", "traceback", "log")),
        (JobProgress, "message"),
    ]

    def set_character_set(name):
        for model, column in columns:
            field = model._meta.get_field(column)
            constraints = "" if field.null else "NOT NULL" + " DEFAULT ''" * field.has_db_default()
            run_sql(
                f"ALTER TABLE {model._meta.db_table} "
                f"MODIFY {column} longtext CHARACTER SET {name} {constraints}"
            )

    set_character_set(request.param)
    yield
    set_character_set("utf8mb4")


@on_servers
def test_a_read_only_period_runs_nothing_twice(workers):
    worker = workers.start(database=get_unprivileged_login())
    step = tickers.gated.step
    jobs = tickers.noop.enqueue_many(
        [tickers.gated_once.step("once"), step("plain"), step("parent").with_child(step("child"))]
    )
    wait_until(lambda: len(event_log.read_events("start")) == 3)

    with read_only_period():
        started_at = time.monotonic()
        event_log.open_gate()
        worker.wait_for_output("Waiting for the database")
        wait_until(lambda: time.monotonic() > started_at + 2)

    for job in (*jobs, jobs[-1].children.get()):
        assert wait_for_status(job, Status.SUCCEEDED).claims == 1
    assert sorted(event_log.get_labels("start")) == ["child", "once", "parent", "plain"]


@pytest.mark.only_on("mariadb")
def test_an_atomic_job_in_a_read_only_period_uses_no_retry(workers):
    worker = workers.start(database=get_unprivileged_login())
    job = tickers.write_atomically.enqueue("a", gate="gate")
    wait_until(lambda: event_log.read_events("start"))
    with read_only_period():
        event_log.open_gate()
        worker.wait_for_output("Waiting for the database")

    assert wait_for_status(job, Status.SUCCEEDED).retry_count == 0
    assert Note.objects.count() == 1


@pytest.mark.only_on("mariadb")
def test_a_commit_in_a_read_only_period_uses_no_retry(workers):
    worker = workers.start(database=get_unprivileged_login(), TICKER=TICKER)
    job = outcome_jobs.commit_after_gate.enqueue()
    wait_until(lambda: event_log.read_events("commit"))
    with read_only_period():
        event_log.open_gate()
        worker.wait_for_output("Waiting for the database")

    job = wait_for_status(job, Status.SUCCEEDED, Status.FAILED)
    assert (job.status, job.interruptions, Note.objects.count()) == (Status.SUCCEEDED, 1, 1)


@pytest.mark.only_on("postgresql")
@pytest.mark.parametrize(
    ("sqlstate", "expected"),
    [("40001", (Status.SUCCEEDED, 1, 1)), ("23514", (Status.FAILED, 0, 0))],
)
def test_a_rejected_commit_is_an_interruption_only_if_transient(workers, sqlstate, expected):
    run_sql(
        "CREATE SEQUENCE commits; "
        "CREATE FUNCTION reject_first_commit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN "
        f"IF nextval('commits') = 1 THEN RAISE SQLSTATE '{sqlstate}'; END IF; RETURN NULL; END $$; "
        f"CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON {Note._meta.db_table} "
        "INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION reject_first_commit()"
    )
    try:
        workers.start()
        job = wait_for_status(
            tickers.write_atomically.enqueue("a"), Status.SUCCEEDED, Status.FAILED
        )
    finally:
        run_sql("DROP FUNCTION reject_first_commit CASCADE; DROP SEQUENCE commits")

    assert (job.status, job.interruptions, Note.objects.count()) == expected


@pytest.mark.only_on("postgresql")
def test_a_session_that_was_opened_read_only_is_not_reused(workers):
    alter_database = f'ALTER DATABASE "{connection.settings_dict["NAME"]}"'
    workers.start("--threads", 1)
    wait_for_status(tickers.noop.enqueue(), Status.SUCCEEDED)
    run_sql(f"{alter_database} SET default_transaction_read_only = on")
    try:
        job = tickers.write_atomically.enqueue("a")
        wait_until(lambda: reload_instance(job).interruptions)
    finally:
        run_sql(f"{alter_database} RESET default_transaction_read_only")

    assert wait_for_status(job, Status.SUCCEEDED).retry_count == 0
    assert Note.objects.count() == 1


@pytest.mark.only_on("mariadb")
def test_a_character_that_the_database_lacks_changes_no_result(workers, narrow_character_set):
    workers.start(TICKER=TICKER)
    for function in (outcome_jobs.plain, outcome_jobs.atomic):
        calls = [{"what": what} for what in ("log", "error", "progress", "result", "work", "none")]
        log, error, progress, result, work, other = function.enqueue_many(calls)

        assert wait_for_status(log, Status.SUCCEEDED).return_value == "kept"
        assert log.attempt_logs.get().log == "\\U0001f389\n"
        assert wait_for_status(error, Status.FAILED).reason == "ValueError: \\U0001f389"
        assert "return value was not stored" in wait_for_status(result, Status.SUCCEEDED).reason
        assert "Incorrect string value" in wait_for_status(work, Status.FAILED).reason
        for job in (progress, other):
            wait_for_status(job, Status.SUCCEEDED)
    assert {job.claims for job in Job.objects.all()} == {1}
    assert sorted(note.text for note in Note.objects.all()) == ["log", "none", "progress", "result"]


@pytest.mark.only_on("mariadb")
def test_an_outcome_over_max_allowed_packet_ends_its_job(workers):
    run_sql("SET GLOBAL max_allowed_packet = 1024 * 1024")
    try:
        workers.start(TICKER=TICKER)
        for function in (outcome_jobs.plain, outcome_jobs.atomic):
            calls = [{"what": what} for what in ("large result", "large work", "log")]
            result, work, other = function.enqueue_many(calls)

            assert "max_allowed_packet" in wait_for_status(result, Status.SUCCEEDED).reason
            assert "max_allowed_packet" in wait_for_status(work, Status.FAILED).reason
            wait_for_status(other, Status.SUCCEEDED)
    finally:
        run_sql("SET GLOBAL max_allowed_packet = DEFAULT")


@pytest.mark.only_on("postgresql")
@pytest.mark.parametrize("limit", [1, 3], ids=["for the coordinator", "for the job"])
def test_a_job_that_gets_no_connection_is_explained(workers, tmp_path, limit):
    run_sql(
        "DROP ROLE IF EXISTS limited; "
        f"CREATE ROLE limited LOGIN CONNECTION LIMIT {limit} "
        "IN ROLE pg_read_all_data, pg_write_all_data"
    )
    worker = workers.start(database={"USER": "limited"})
    job = tickers.write_atomically.enqueue("a")
    cause = "too many connections"

    worker.wait_for_output(cause)
    wait_until(lambda: cause in run_command(tmp_path, "ticker", "why", str(job.pk)).stdout)
    wait_until(lambda: cause in run_command(tmp_path, "ticker", "health", check=False).stderr)
    run_sql("ALTER ROLE limited CONNECTION LIMIT -1")
    assert wait_for_status(job, Status.SUCCEEDED).retry_count == 0
    assert "Healthy" in run_command(tmp_path, "ticker", "health").stdout


@pytest.mark.parametrize(
    ("table", "column"),
    [("django_ticker_job", "return_value"), ("django_ticker_attempt", "log")],
)
def test_a_missing_column_is_logged_and_loses_no_outcome(workers, table, column):
    worker = workers.start().wait_until_registered()
    with renamed_column(table, column):
        function = tickers.report if column == "log" else tickers.echo
        job_id = function.enqueue(3).pk
        wait_until(lambda: "ERROR" in worker.output and column in worker.output)
        if column == "log":
            wait_for_status(tickers.noop.enqueue(), Status.SUCCEEDED)

    assert wait_for_status(Job.objects.get(pk=job_id), Status.SUCCEEDED).claims == 1
    assert "Waiting for the database" not in worker.output


def test_a_missing_column_in_a_claim_is_logged_as_an_error(workers):
    worker = workers.start().wait_until_registered()
    with renamed_column("django_ticker_job", "claims"):
        job_id = tickers.noop.enqueue().pk
        wait_until(lambda: "ERROR" in worker.output and "claims" in worker.output)

    wait_for_status(Job.objects.get(pk=job_id), Status.SUCCEEDED)
    assert "Waiting for the database" not in worker.output


@pytest.mark.only_on("postgresql")
def test_a_row_that_a_trigger_rejects_delays_no_other(workers):
    run_sql(
        """CREATE OR REPLACE FUNCTION reject() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN RAISE EXCEPTION ''rejected by a trigger''; END';
        CREATE TRIGGER reject BEFORE UPDATE ON django_ticker_job FOR EACH ROW
        WHEN (NEW.function = 'mark' AND OLD.status = 'running') EXECUTE FUNCTION reject()"""
    )
    try:
        rejected = tickers.mark.enqueue()
        tickers.noop.enqueue_many([{}] * 500)
        worker = workers.start(TICKER={"LEASE": 2})
        worker.wait_for_output("rejected by a trigger")
        wait_until(lambda: Job.objects.filter(status=Status.SUCCEEDED).count() == 500)
        heartbeats = set()
        wait_until(lambda: heartbeats.add(Worker.objects.get().heartbeat_at) or len(heartbeats) > 2)
    finally:
        run_sql("DROP TRIGGER reject ON django_ticker_job")

    assert wait_for_status(rejected, Status.SUCCEEDED).claims == 1


def test_a_worker_waits_for_a_migration_that_is_not_applied(workers, empty_database):
    empty_database.migrate("django_ticker", "0001")
    worker = workers.start("--once", database=empty_database.settings)
    worker.wait_for_output("django_ticker.0002_call_and_returned_work is not applied")

    empty_database.migrate()
    assert worker.wait() == 0


@on_servers
def test_run_here_keeps_its_outcome_through_a_read_only_period(transactional_db, tmp_path):
    arguments = ("ticker", "run", "gated", "--here")
    with ThreadPoolExecutor() as executor:
        command = executor.submit(
            run_command, tmp_path, *arguments, database=get_unprivileged_login()
        )
        wait_until(lambda: event_log.read_events("start"))
        with read_only_period():
            event_log.open_gate()
            wait_until(
                lambda: (
                    event_log.read_events("end")
                    and time.time() > event_log.read_events("end")[0].time + 1
                )
            )
        assert "succeeded" in command.result().stdout


@pytest.mark.only_on("postgresql")
def test_a_row_that_exceeds_statement_timeout_delays_no_other(workers):
    run_sql(
        """CREATE OR REPLACE FUNCTION delay() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN PERFORM pg_sleep(5); RETURN NEW; END';
        CREATE TRIGGER delay BEFORE UPDATE ON django_ticker_job FOR EACH ROW
        WHEN (NEW.function = 'mark' AND OLD.status = 'running') EXECUTE FUNCTION delay()"""
    )
    try:
        delayed = tickers.mark.enqueue()
        worker = workers.start(database={"OPTIONS": {"options": "-c statement_timeout=300"}})
        worker.wait_for_output("statement timeout")
        wait_for_status(tickers.noop.enqueue(), Status.SUCCEEDED)
    finally:
        run_sql("DROP TRIGGER delay ON django_ticker_job")

    assert wait_for_status(delayed, Status.SUCCEEDED).claims == 1
