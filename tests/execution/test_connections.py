"""No job sees or undoes another job's database state."""

import pytest
from django.db import connection

from django_ticker import Status
from tests.project import session_jobs
from tests.project.app import tickers
from tests.project.app.models import Note
from tests.support import event_log
from tests.support.proxy import Proxy
from tests.support.servers import PgBouncer
from tests.support.sessions import run_sql
from tests.support.waiting import wait_for_status, wait_until
from tests.support.workers import run_command

COORDINATOR_SESSIONS = 3
TICKER = {"MODULES": ["tests.project.session_jobs"]}
TENANT_BACKEND = {"ENGINE": "django_tenants.postgresql_backend"}
on_servers = pytest.mark.only_on("postgresql", "mariadb")
on_postgresql = pytest.mark.only_on("postgresql")


def get_result(job):
    return wait_for_status(job, Status.SUCCEEDED).return_value


def count_sessions():
    """Count the sessions on the test database, apart from the test's own."""
    name = connection.settings_dict["NAME"]
    if connection.vendor == "postgresql":
        source = f"pg_stat_activity WHERE datname = '{name}' AND backend_type = 'client backend'"
    else:
        source = f"information_schema.processlist WHERE db = '{name}'"
    return run_sql(f"SELECT count(*) FROM {source}")[0] - 1


@pytest.fixture
def tenant_schemas(transactional_db):
    schemas = [f"tenant_{index}" for index in range(12)]
    for schema in schemas:
        run_sql(f"CREATE SCHEMA {schema}")
        run_sql(f"CREATE TABLE {schema}.app_note (LIKE app_note INCLUDING ALL)")
    yield schemas
    run_sql(f"DROP SCHEMA {', '.join(schemas)} CASCADE")


def get_notes(schema):
    return run_sql(f"SELECT array_agg(text) FROM {schema}.app_note")[0]


def test_an_async_rollback_undoes_no_other_jobs_write(workers):
    # One claim takes all of them, because on SQLite the open transaction blocks later claims.
    steps = [session_jobs.create_note.step(str(index), after="open") for index in range(12)]
    rolling_back, *creators = tickers.noop.enqueue_many([session_jobs.roll_back.step(), *steps])
    workers.start(TICKER=TICKER)
    wait_until(lambda: event_log.read_events("start"))
    event_log.open_gate("open")
    wait_until(
        lambda: (
            len(event_log.read_events("entered" if connection.vendor == "sqlite" else "created"))
            == 12
        )
    )
    event_log.open_gate()

    for job in (rolling_back, *creators):
        wait_for_status(job, Status.SUCCEEDED)
    assert sorted(int(note.text) for note in Note.objects.all()) == list(range(12))


@on_servers
def test_calls_that_wait_for_a_row_lock_do_not_block_its_holder(workers):
    Note.objects.create(text="locked")
    workers.start("--threads", 2, TICKER=TICKER)
    holder = session_jobs.roll_back.enqueue()
    wait_until(lambda: event_log.read_events("start"))
    waiters = session_jobs.update_locked_note.enqueue_many([{}] * 10)
    wait_until(lambda: len(event_log.read_events("entered")) == 10)
    event_log.open_gate()

    wait_for_status(holder, Status.SUCCEEDED)
    assert [get_result(job) for job in waiters] == [1] * 10


def test_concurrent_async_jobs_each_keep_their_own_session_state(workers):
    workers.start(TICKER=TICKER)
    jobs = session_jobs.keep_marker.enqueue_many({"marker": index} for index in range(1, 13))
    wait_until(lambda: len(event_log.read_events("start")) == 12)
    event_log.open_gate()

    assert [get_result(job) for job in jobs] == [[0, index] for index in range(1, 13)]
    assert get_result(session_jobs.keep_marker.enqueue(13)) == [0, 13]


def test_a_sync_job_inherits_no_session_state(workers):
    workers.start("--threads", 1, TICKER=TICKER)
    for method in ["cursor", "driver", *["expression"] * (connection.vendor != "sqlite")]:
        get_result(session_jobs.leave_marker.enqueue(method))
        assert get_result(session_jobs.read_marker.enqueue()) == [0, None], method


def test_calls_that_are_not_thread_sensitive_inherit_no_session_state(workers):
    workers.start(TICKER=TICKER)
    assert get_result(session_jobs.swap_marker_in_thread.enqueue()) == [0, 0, 0]


@pytest.mark.parametrize("method", ["atomic", "raw"])
def test_an_async_job_that_leaves_a_transaction_open_fails(workers, method):
    workers.start(TICKER=TICKER)
    job = wait_for_status(session_jobs.leave_transaction_open.enqueue(method), Status.FAILED)
    get_result(session_jobs.create_note.enqueue("next"))

    assert "left a transaction open" in job.reason
    assert [note.text for note in Note.objects.all()] == ["next"]


def test_an_open_cursor_survives_awaits(workers):
    Note.objects.bulk_create(Note(text=text) for text in "abc")
    workers.start("--threads", 1, TICKER=TICKER)
    jobs = session_jobs.iterate_notes.enqueue_many([{}] * 10)
    assert [get_result(job) for job in jobs] == [["a", "b", "c"]] * 10


def test_a_task_that_outlives_its_job_can_still_query(workers):
    workers.start(TICKER=TICKER)
    get_result(session_jobs.query_after_end.enqueue())
    event_log.open_gate()
    wait_until(Note.objects.filter(text="later").exists)


@on_servers
def test_a_hundred_async_jobs_overlap_on_a_few_sessions(workers):
    workers.start("--threads", 4, TICKER=TICKER)
    jobs = session_jobs.create_note.enqueue_many([{"text": "a", "gate": "gate"}] * 100)
    wait_until(lambda: len(event_log.read_events("created")) == 100)

    assert count_sessions() <= 4 + COORDINATOR_SESSIONS
    event_log.open_gate()
    for job in jobs:
        wait_for_status(job, Status.SUCCEEDED)


@on_servers
def test_jobs_that_keep_their_sessions_wait_at_the_documented_bound(workers):
    workers.start("--threads", 2, TICKER=TICKER)
    jobs = session_jobs.keep_marker.enqueue_many({"marker": index} for index in range(1, 31))
    wait_until(lambda: len(event_log.read_events("start")) >= 8)
    wait_for_status(tickers.async_echo.enqueue(), Status.SUCCEEDED)

    assert (len(event_log.read_events("start")), count_sessions()) == (8, 8 + COORDINATOR_SESSIONS)
    event_log.open_gate()
    assert [get_result(job) for job in jobs] == [[0, index] for index in range(1, 31)]


@on_postgresql
def test_a_reused_session_is_set_up_like_a_new_one(workers):
    run_sql("DROP ROLE IF EXISTS assumed; CREATE ROLE assumed SUPERUSER")
    database = {"TIME_ZONE": "America/Lima", "OPTIONS": {"assume_role": "assumed"}}
    workers.start(database=database, env={"TEST_STATEMENT_TIMEOUT": "1"}, TICKER=TICKER)

    first, second = (get_result(session_jobs.describe_session.enqueue()) for _ in range(2))

    assert first == second
    assert first[1:] == ["America/Lima", "assumed", "9s", '"$user", public', 0]


@on_postgresql
def test_no_reset_is_sent_through_a_pooler(workers, server):
    with PgBouncer(server.port) as bouncer:
        worker = workers.start(database={"PORT": bouncer.port}, TICKER=TICKER)
        get_result(session_jobs.read_marker.enqueue())
        worker.stop()
        reset_count = run_sql("SELECT count(*) FROM pg_stat_activity WHERE query = 'DISCARD ALL'")
    assert reset_count == (0,)


@on_postgresql
def test_a_forked_child_takes_no_session_from_the_pool(workers):
    workers.start(TICKER=TICKER)
    jobs = session_jobs.query_and_wait.enqueue_many([{}] * 2)
    wait_until(lambda: len(event_log.read_events("start")) == 2)
    event_log.open_gate()
    assert [get_result(job) for job in jobs] == [0, 0]
    pooled_pids = run_sql("SELECT array_agg(pid) FROM pg_stat_activity")[0]

    assert get_result(session_jobs.compare_forked_session.enqueue()) in pooled_pids
    assert event_log.get_labels("child")[0] not in pooled_pids


@on_postgresql
def test_djangos_pool_does_not_limit_or_break_jobs(workers, server):
    with Proxy(server.port) as proxy:
        database = {"PORT": proxy.port, "OPTIONS": {"pool": True}}
        workers.start(database=database, TICKER=TICKER)
        jobs = session_jobs.query_and_wait.enqueue_many([{}] * 8)
        wait_until(lambda: len(event_log.read_events("start")) == 8)
        event_log.open_gate()
        assert [get_result(job) for job in jobs] == [0] * 8

        proxy.close_connections()
        jobs = session_jobs.query_and_wait.enqueue_many([{}] * 8)
        assert [get_result(job) for job in jobs] == [0] * 8


@on_postgresql
@pytest.mark.parametrize("limits_set_calls", [False, True])
def test_a_django_tenants_schema_ends_with_its_job(workers, tenant_schemas, limits_set_calls):
    settings = {"TICKER": TICKER, "TENANT_LIMIT_SET_CALLS": limits_set_calls}
    workers.start("--threads", 1, database=TENANT_BACKEND, **settings)
    get_result(session_jobs.switch_tenant.enqueue("tenant_1"))
    get_result(session_jobs.switch_tenant.enqueue())

    assert (get_notes("tenant_1"), get_notes("public")) == (["tenant_1"], [""])


@on_postgresql
@pytest.mark.parametrize("limits_set_calls", [False, True])
def test_schema_context_middleware_applies_to_async_jobs(workers, tenant_schemas, limits_set_calls):
    middleware = {"MIDDLEWARE": ["tests.project.session_jobs.TenantSchemaMiddleware"]}
    settings = {"TICKER": TICKER | middleware, "TENANT_LIMIT_SET_CALLS": limits_set_calls}
    workers.start("--threads", 2, database=TENANT_BACKEND, **settings)
    calls = [{"text": schema, "gate": "gate"} for schema in tenant_schemas]
    jobs = session_jobs.create_note.enqueue_many(calls)
    wait_until(lambda: len(event_log.read_events("created")) == 12)
    event_log.open_gate()

    for job in jobs:
        wait_for_status(job, Status.SUCCEEDED)
    assert [get_notes(schema) for schema in tenant_schemas] == [[each] for each in tenant_schemas]
    assert get_notes("public") is None


@on_postgresql
def test_schema_context_middleware_applies_to_an_async_job_run_here(tenant_schemas, tmp_path):
    middleware = {"MIDDLEWARE": ["tests.project.session_jobs.TenantSchemaMiddleware"]}
    arguments = ("ticker", "run", "create-note", "--here", "--arguments", '{"text": "tenant_1"}')
    run_command(tmp_path, *arguments, database=TENANT_BACKEND, TICKER=TICKER | middleware)

    assert (get_notes("tenant_1"), get_notes("public")) == (["tenant_1"], None)


def test_an_event_loop_inside_a_job_uses_that_jobs_session(workers):
    workers.start("--threads", 1, TICKER=TICKER)
    for function in [session_jobs.swap_marker_in_own_loop, session_jobs.swap_marker_in_nested_loop]:
        assert [get_result(function.enqueue()) for _ in range(2)] == [[0, 7], [0, 7]]


def test_an_atomic_job_that_leaves_a_savepoint_open_fails_once(workers):
    workers.start(TICKER=TICKER)
    job = wait_for_status(session_jobs.leave_savepoint_open.enqueue(), Status.FAILED)

    assert (job.claims, Note.objects.count()) == (1, 0)
    assert "left a transaction open" in job.reason


def test_a_job_can_assign_an_alias(workers):
    workers.start(TICKER=TICKER)
    assert get_result(session_jobs.assign_alias.enqueue()) is True


@on_postgresql
def test_a_driver_attribute_is_not_inherited(workers):
    workers.start("--threads", 1, TICKER=TICKER)
    get_result(session_jobs.make_driver_read_only.enqueue())
    assert wait_for_status(tickers.write_atomically.enqueue("a"), Status.SUCCEEDED).claims == 1


@on_postgresql
def test_a_backends_own_set_up_survives_a_reset(workers, tmp_path):
    (tmp_path / "custom_backend").mkdir()
    (tmp_path / "custom_backend/base.py").write_text(
        "from django.db.backends.postgresql import base\n"
        "class DatabaseWrapper(base.DatabaseWrapper):\n"
        "    def get_new_connection(self, params):\n"
        "        connection = super().get_new_connection(params | {'autocommit': True})\n"
        "        connection.execute('SET ticker.marker = 5')\n"
        "        return connection\n"
    )
    workers.start("--threads", 1, database={"ENGINE": "custom_backend"}, TICKER=TICKER)
    assert [get_result(session_jobs.read_marker.enqueue())[0] for _ in range(2)] == [5, 5]


def test_a_call_that_waits_for_a_session_outlives_its_job(workers):
    workers.start("--threads", 1, TICKER=TICKER)
    session_jobs.hold_session.enqueue()
    wait_until(lambda: event_log.read_events("start"))
    get_result(session_jobs.create_note_in_background.enqueue())
    event_log.open_gate()
    wait_until(Note.objects.filter(text="background").exists)


@on_servers
def test_calls_that_outlive_their_timeouts_exhaust_no_sessions(workers):
    worker = workers.start("--threads", 1, TICKER=TICKER)
    for _ in range(5):
        wait_for_status(session_jobs.hold_session.using(timeout=0.2).enqueue(), Status.FAILED)

    get_result(session_jobs.create_note.enqueue("a"))
    assert "hold its connections" in worker.output
    wait_until(lambda: count_sessions() <= 3 + COORDINATOR_SESSIONS, timeout=5)
