"""A running job whose `cancel()` returned true stops its chain, even if it succeeds."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Event
from types import SimpleNamespace

import pytest
from django.db import connection, transaction

from django_ticker import RunCondition, Status, clock, get_context, group, sequence, ticker_function
from django_ticker.jobs import actions
from django_ticker.jobs.complete import complete_jobs, complete_successes
from django_ticker.jobs.resolver import release_concurrent_children
from django_ticker.models import CancelRequest, Job
from tests.project.app.tickers import echo, fan_out, noop, write_atomically
from tests.support.chains import find_stranded_jobs
from tests.support.completion import call_on_new_connection, claim_successes
from tests.support.jobs import claim_next_job, create_live_worker, drain_jobs, reload_instance

pytestmark = pytest.mark.django_db

AFTER_END = [when for when in RunCondition if when != RunCondition.IN_PROGRESS]


def add_every_child(step):
    """Add a child for each condition on the end of `step`, each with such children of its own."""
    child = echo.step()
    for when in AFTER_END:
        child = child.with_child(echo.step(), when)
    for when in AFTER_END:
        step = step.with_child(child, when)
    return step.with_child(group(echo.step(), group()))


def get_statuses(jobs):
    return set(jobs.values_list("status", flat=True))


@pytest.mark.parametrize(
    "step",
    [
        noop.step(),
        write_atomically.step("a"),
        fan_out.step(["a", "b"]),
        fan_out.step(["a", "b"], True),
        fan_out.step([]),
    ],
    ids=["plain", "atomic", "returns a group", "returns a sequence", "returns an empty group"],
)
def test_a_cancelled_job_that_succeeds_cancels_its_descendants(step):
    job = add_every_child(step).enqueue()
    finish = claim_next_job()

    assert job.cancel()
    finish()

    assert (drain_jobs(), reload_instance(job).status) == ([], Status.SUCCEEDED)
    assert get_statuses(job.descendants().exclude(kind="returned")) == {Status.CANCELLED}
    assert (find_stranded_jobs(), CancelRequest.objects.count()) == ([], 0)


def test_a_child_that_is_added_after_the_cancel_is_cancelled():
    job = noop.enqueue()
    finish = claim_next_job()
    assert job.cancel()
    child = job.children.create(function="noop")

    finish()

    assert reload_instance(child).status == Status.CANCELLED


def test_a_descendant_that_has_started_finishes_without_its_later_steps():
    concurrent = sequence(echo.step("started"), echo.step("unstarted"))
    job = noop.step().with_child(concurrent, RunCondition.IN_PROGRESS).enqueue()
    finish = claim_next_job()
    release_concurrent_children([job.pk.hex], clock.now())
    finish_child = claim_next_job()

    assert job.cancel()
    finish()
    finish_child()

    assert [each.status for each in job.descendants()] == [Status.SUCCEEDED, Status.CANCELLED]


def test_a_cancelled_job_that_fails_runs_its_on_cancelled_child():
    @ticker_function
    def fail():
        raise ValueError

    job = fail.step().with_child(echo.step("cleanup"), RunCondition.ON_CANCELLED).enqueue()
    finish = claim_next_job()

    assert job.cancel()
    finish()

    assert [each.return_value for each in drain_jobs()] == ["cleanup"]


def test_a_cancelled_group_whose_members_all_succeed_cancels_its_descendants():
    root = add_every_child(group(noop.step(), group(noop.step()))).enqueue()
    finishes = [claim_next_job(), claim_next_job()]

    assert root.cancel()
    for finish in finishes:
        finish()

    assert (drain_jobs(), reload_instance(root).status, root.reason) == ([], Status.SUCCEEDED, "")
    assert get_statuses(Job.objects.filter(function="echo")) == {Status.CANCELLED}


def test_cancelled_returned_work_that_succeeds_cancels_the_jobs_descendants():
    job = add_every_child(fan_out.step(["a"])).enqueue()
    claim_next_job()()
    finish = claim_next_job()

    assert job.cancel()
    finish()

    assert (drain_jobs(), job.children.get(kind="returned").status) == ([], Status.SUCCEEDED)
    assert get_statuses(Job.objects.filter(function="echo")) == {Status.CANCELLED}


@pytest.mark.parametrize("target", ["job", "group"])
def test_a_retry_resumes_a_stopped_chain_by_its_run_conditions(target):
    steps = sequence(noop.step(), echo.step("second"), echo.step("third"))
    member = noop.step().with_child(steps).with_child(echo.step("handler"), "on_failure")
    root = group([member]).enqueue()
    finish, job = claim_next_job(), root.children.get()
    assert job.cancel()
    finish()

    assert (job if target == "job" else root).retry()

    assert [each.return_value for each in drain_jobs() if each.function == "echo"] == [
        "second",
        "third",
    ]
    assert reload_instance(root).status == Status.SUCCEEDED


def test_retrying_a_member_withdraws_the_cancellation_of_its_group():
    root = group(noop.step(), noop.step()).with_child(echo.step("after")).enqueue()
    finish = claim_next_job()
    assert root.cancel()

    assert root.children.get(status=Status.CANCELLED).retry()
    finish()

    assert drain_jobs()[-1].return_value == "after"


def test_a_request_that_commits_after_the_job_cancels_its_unstarted_descendants():
    job = sequence(noop.step(), noop.step(), noop.step()).enqueue()
    claim_next_job()()
    CancelRequest.objects.create(job=job)

    actions.process_cancel_requests(create_live_worker(), clock.now())

    assert get_statuses(job.descendants()) == {Status.CANCELLED}


@pytest.mark.only_on("postgresql", "mariadb")
@pytest.mark.django_db(transaction=True)
class TestConcurrentCompletion:
    @pytest.fixture(autouse=True)
    def _claim_parent(self):
        self.job = sequence(noop.step(), echo.step()).enqueue()
        for _ in range(2):
            sequence(noop.step(), echo.step()).enqueue()
        self.worker = create_live_worker()
        self.success, *self.other_successes = claim_successes(self.worker)

    def complete(self):
        """Return whether the success was stored."""
        outcomes = complete_successes([self.success], self.worker)
        return not outcomes or bool(complete_jobs(outcomes, self.worker, clock.now())[0])

    def test_cancel_returns_false_if_the_job_completes_just_after_it_was_read(self):
        results = []

        def complete_after_first_read(execute, sql, *args):
            result = execute(sql, *args)
            if sql.startswith("SELECT") and not results:
                results.append(call_on_new_connection(self.complete))
            return result

        with connection.execute_wrapper(complete_after_first_read):
            assert not self.job.cancel()

        assert (results, self.job.children.get().status) == ([True], Status.READY)

    def test_cancel_waits_for_a_completion_that_has_read_the_requests(self, monkeypatch):
        is_waiting, is_committed = Event(), Event()

        def wait_for_commit(seconds):
            is_waiting.set()
            assert is_committed.wait(30)

        fake_time = SimpleNamespace(sleep=wait_for_commit, monotonic=lambda: 0)
        monkeypatch.setattr(actions, "time", fake_time)
        with ThreadPoolExecutor(1) as thread:
            with transaction.atomic():
                assert self.complete()
                cancelling = thread.submit(call_on_new_connection, self.job.cancel)
                cancelling.add_done_callback(lambda _: is_waiting.set())
                assert is_waiting.wait(30)
            is_committed.set()

        assert (cancelling.result(), CancelRequest.objects.count()) == (False, 0)

    @pytest.mark.parametrize("is_row_locked", [False, True])
    def test_completion_is_postponed_until_a_cancel_has_committed(self, is_row_locked):
        def lock_row():
            transaction.set_autocommit(False)
            if is_row_locked:
                Job.objects.filter(pk=self.job.pk).update(description="Locked")

        with ThreadPoolExecutor(1) as thread, transaction.atomic():
            thread.submit(lock_row).result()
            assert self.job.cancel()
            thread.submit(lambda: connection.close()).result()
            assert not call_on_new_connection(self.complete)
            complete_others = partial(complete_successes, self.other_successes, self.worker)
            assert call_on_new_connection(complete_others) == []

        assert self.complete()
        assert self.job.children.get().status == Status.CANCELLED


@pytest.mark.only_on("postgresql", "mariadb")
@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("lock", ["update", "select_for_update"])
def test_cancel_returns_while_an_atomic_job_holds_its_own_locks(lock, monkeypatch):
    monkeypatch.setattr(actions, "COMPLETION_TIMEOUT_SECONDS", 600 if lock == "update" else 0)
    results = []

    @ticker_function(atomic=True)
    def lock_own_row():
        own_row = Job.objects.filter(pk=get_context().job_id)
        if lock == "update":
            own_row.update(description="Locked")
        else:
            own_row.select_for_update().get()
        results.append(call_on_new_connection(own_row.get().cancel))

    root = sequence(noop.step(), lock_own_row.step(), echo.step()).enqueue()
    drain_jobs()

    assert results == [True]
    assert [job.status for job in root.descendants()] == [Status.SUCCEEDED, Status.CANCELLED]
