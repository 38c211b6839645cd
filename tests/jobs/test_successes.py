"""The statements that store successes without `complete_jobs`."""

import pytest
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

from django_ticker import Status, clock, group, sequence, ticker_function
from django_ticker.jobs.complete import complete_jobs, complete_successes, store_report
from django_ticker.jobs.outcomes import Outcome
from django_ticker.models import Attempt, Job
from tests.project.app.models import Note
from tests.project.app.tickers import echo, noop, write_atomically
from tests.support.completion import call_on_new_connection, claim_successes
from tests.support.jobs import create_live_worker, drain_jobs, reload_instance
from tests.support.read_cost import measure_read_cost
from tests.support.sessions import run_sql

pytestmark = pytest.mark.django_db

CHAINS = {
    "plain": noop.step(),
    "sequence": sequence(noop.step(), echo.step()),
    "member": group([noop.step()]),
}
each_chain = pytest.mark.parametrize("chain", CHAINS.values(), ids=CHAINS)
with_concurrent_writers = pytest.mark.only_on("postgresql", "mariadb")


@pytest.fixture
def worker():
    return create_live_worker()


def dump_rows():
    attempts = [row | {"id": None} for row in Attempt.objects.order_by("job").values()]
    return list(Job.objects.order_by("pk").values()), attempts


@pytest.mark.parametrize("log", ["", "Café 😀 \"'\\%s\n"])
def test_successes_are_stored_as_complete_jobs_stores_them(worker, advance_clock, log):
    parent = noop.step().with_child(echo.using(run_after=3600).step())
    for when in ("on_success", "on_failure", "on_any_completed", "in_progress"):
        parent = parent.with_child(sequence(echo.step(), echo.step()), when)
    for chain in (
        *CHAINS.values(),
        parent,
        sequence(noop.step(), group(echo.step(), group())),
        group(noop.step(), noop.step()).with_child(echo.step()),
        group(noop.step(), noop.using(run_after=3600).step()),
        group([sequence(noop.step(), echo.step())]),
        group([noop.step().with_child(echo.step(), "on_failure")]),
    ):
        chain.enqueue()
    Job.objects.filter(status=Status.READY).update_unchecked(retry_count=2)
    advance_clock(seconds=60)
    successes = claim_successes(worker, '{"a":[1,"é"]}', log)
    with transaction.atomic():
        complete_jobs([Outcome(*each) for each in successes], worker, clock.now())
        expected = dump_rows()
        transaction.set_rollback(True)

    assert complete_successes(successes, worker) == []

    assert dump_rows() == expected
    assert len(expected[1]) == (len(successes) if log else 0)


@each_chain
@pytest.mark.parametrize("log", ["", "Logged"])
@pytest.mark.parametrize(
    "change", [{"claims": 7}, {"worker_id": None}, {"status": "ready"}], ids=str
)
def test_a_success_whose_claim_was_lost_stores_nothing(worker, chain, log, change):
    chain.enqueue()
    (success,) = claim_successes(worker, "1", log)
    Job.objects.filter(pk=success[0]).update_unchecked(**change)
    expected = dump_rows()

    assert complete_successes([success], worker) == [Outcome(*success)]

    assert dump_rows() == expected


@each_chain
def test_only_the_current_claim_of_a_job_is_stored_and_signaled(
    worker, chain, captured_signals, django_capture_on_commit_callbacks
):
    chain.enqueue()
    (success,) = claim_successes(worker, "1")
    stale = (success[0], success[1] - 1, *success[2:4], "2", *success[5:])

    with django_capture_on_commit_callbacks(execute=True):
        assert complete_successes([stale, success], worker) == [Outcome(*stale)]

    assert [(each["job"].return_value, each["duration_ms"]) for _, each in captured_signals] == [
        (1, 500.0)
    ]


@each_chain
def test_a_success_that_is_repeated_is_signaled_once(
    worker, chain, captured_signals, django_capture_on_commit_callbacks
):
    chain.enqueue()
    chain.enqueue()
    first, second = claim_successes(worker)

    with django_capture_on_commit_callbacks(execute=True):
        assert complete_successes([first], worker) == []
        assert complete_successes([first, second], worker) == [Outcome(*first)]

    assert [each["job"].pk.hex for _, each in captured_signals] == [first[0], second[0]]


def test_only_a_success_with_a_log_has_an_attempt(worker):
    _, logged = noop.enqueue(), noop.enqueue()
    first, second = claim_successes(worker, log="Logged")

    assert complete_successes([first[:5], second], worker) == []

    assert list(Attempt.objects.values_list("job", "log")) == [(logged.pk, "Logged")]


@each_chain
def test_the_statement_count_is_independent_of_the_batch_size(worker, chain):
    counts = []
    for size in (2, 30):
        Job.objects.all().delete()
        for _ in range(size):
            chain.enqueue()
        successes = claim_successes(worker, "1", "Logged")
        with CaptureQueriesContext(connection) as queries:
            assert complete_successes(successes, worker) == []
        counts.append(sum(not each["sql"].startswith("PREPARE") for each in queries))

    assert counts[0] == counts[1]


@each_chain
def test_the_rows_read_are_independent_of_the_number_of_other_jobs(worker, chain):
    group(CHAINS["sequence"] for _ in range(500)).enqueue()
    claim_successes(worker)
    chain.enqueue()
    successes = claim_successes(worker, "1", "Logged")

    cost = measure_read_cost(lambda: complete_successes(successes, worker))

    assert cost < (2000 if connection.vendor == "sqlite" else 50)


@pytest.mark.only_on("postgresql")
def test_a_value_that_the_database_rejects_does_not_abort_the_callers_transaction(worker):
    job = noop.enqueue()
    (success,) = claim_successes(worker, '"é\\u0000"')

    assert store_report(success, worker, clock.now())

    assert (reload_instance(job).status, job.return_value) == (Status.SUCCEEDED, None)


@with_concurrent_writers
@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("locked", ["root", "job"])
def test_a_success_is_returned_while_its_root_or_row_is_locked(worker, locked):
    root, other = (group([CHAINS["sequence"]]).enqueue() for _ in range(2))
    successes = claim_successes(worker)

    with transaction.atomic():
        Job.objects.filter(pk=root.pk if locked == "root" else successes[0][0]).lock_ids()
        outcomes = call_on_new_connection(lambda: complete_successes(successes, worker))

    assert outcomes == [Outcome(*successes[0])]
    assert [job.status for job in root.descendants()] == [Status.RUNNING, Status.WAITING]
    assert [job.status for job in other.descendants()] == [Status.SUCCEEDED, Status.READY]


@with_concurrent_writers
@pytest.mark.django_db(transaction=True)
def test_a_child_that_commits_while_the_locks_are_being_taken_is_released(worker, advance_clock):
    job = CHAINS["sequence"].enqueue()
    successes, children = claim_successes(worker), []

    def attach_child_before_lock(execute, sql, *args):
        if "SKIP LOCKED" in sql and not children:
            children.append(call_on_new_connection(lambda: job.children.create(function="noop")))
        return execute(sql, *args)

    connection.close()  # A prepared statement would hide its SQL.
    with connection.execute_wrapper(attach_child_before_lock):
        assert complete_successes(successes, worker) == []

    assert reload_instance(children[0]).status == Status.READY


@pytest.mark.only_on("postgresql")
@pytest.mark.django_db(transaction=True)
class TestDeallocatedStatements:
    @pytest.fixture(autouse=True)
    def _use_own_session(self):
        connection.close()
        yield
        connection.close()

    def deallocate_statements(self):
        assert run_sql("SELECT 1 FROM pg_prepared_statements WHERE statement LIKE '%succeeded%'")
        run_sql("DEALLOCATE ALL")

    def test_a_workers_transaction_is_repeated(self, worker):
        root = sequence(noop.step() for _ in range(20)).enqueue()

        for index in range(20):
            successes = claim_successes(worker)
            if index == 15:
                self.deallocate_statements()
            assert complete_successes(successes, worker) == []

        assert {job.status for job in root.descendants()} == {Status.SUCCEEDED}

    def test_an_atomic_job_still_commits(self):
        @ticker_function(atomic=True)
        def write_and_deallocate():
            write_atomically("last")
            self.deallocate_statements()

        for index in range(15):
            write_atomically.enqueue(str(index))
        job = write_and_deallocate.enqueue()
        drain_jobs()

        assert (reload_instance(job).status, Note.objects.count()) == (Status.SUCCEEDED, 16)
