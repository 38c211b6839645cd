from itertools import product

import pytest

from django_ticker import (
    RunCondition,
    Status,
    TickerValidationError,
    clock,
    group,
    sequence,
    ticker_function,
)
from django_ticker.choices import UNFINISHED
from django_ticker.jobs.actions import process_cancel_requests
from django_ticker.models import CancelRequest, Job
from django_ticker.testing import run_due
from tests.project.app.tickers import echo, fan_out, finish_with, noop, return_parent_result
from tests.support.chains import RUNS_AFTER
from tests.support.jobs import claim_next_job, create_live_worker, drain_jobs, reload_instance

pytestmark = pytest.mark.django_db

OUTCOMES = ["succeeded", "failed", "skipped", "cancelled"]


def build_step(outcome):
    """A step that is to be cancelled is scheduled far in the future, so that it never starts."""
    return finish_with.using(run_after=10**6 if outcome == "cancelled" else None).step(outcome)


def run_or_cancel_all_jobs():
    while drain_jobs() or [job.cancel() for job in Job.objects.filter(status=Status.SCHEDULED)]:
        pass


def get_expected_status(job):
    if job.parent is None:
        return job.arguments["outcome"]
    if job.run_condition == RunCondition.IN_PROGRESS:
        runs = job.parent.started_at is not None
    else:
        runs = job.parent.status in RUNS_AFTER[job.run_condition]
    return job.arguments["outcome"] if runs else Status.SKIPPED


@pytest.mark.parametrize("outcome", OUTCOMES)
def test_every_outcome_against_every_condition_three_levels_deep(outcome):
    root = build_step(outcome)
    for middle_outcome, when in product(OUTCOMES, RunCondition):
        middle = build_step(middle_outcome)
        for leaf_when in RunCondition:
            middle = middle.with_child(build_step("succeeded"), leaf_when)
        root = root.with_child(middle, when)
    root.enqueue()

    run_or_cancel_all_jobs()

    jobs = Job.objects.select_related("parent")
    assert len(jobs) == 1 + 24 * 7
    assert [job.status for job in jobs] == list(map(get_expected_status, jobs))
    assert {job.reason for job in jobs if job.status == "skipped" and not job.started_at} <= {
        "condition"
    }


def test_a_failure_branch_waits_for_the_last_retry(advance_clock):
    first = finish_with.using(retries=1, retry_intervals=[60]).step("failed")
    child = first.with_child(noop.step(), when="on_failure").enqueue().children.get()

    drain_jobs()
    assert reload_instance(child).status == Status.WAITING
    advance_clock(seconds=60)
    drain_jobs()
    assert reload_instance(child).status == Status.SUCCEEDED


def test_retrying_a_parent_reopens_its_skipped_descendants():
    root = sequence(finish_with.step("failed"), noop.step(), noop.step()).enqueue()
    drain_jobs()

    root.retry()

    assert [job.status for job in root.descendants()] == [Status.WAITING] * 2
    Job.objects.filter(pk=root.pk).update(arguments={"outcome": "succeeded"})
    assert len(run_due()) == 3


def test_a_sequence_attaches_children_to_its_last_step():
    inner = sequence(echo.step(2), echo.step(3))
    root = sequence(echo.step(1), inner).with_child(return_parent_result.step()).enqueue()

    assert [job.return_value for job in run_due()] == [1, 2, 3, 3]
    assert root.children.get().descendants().count() == 2


def test_a_step_can_be_reused():
    base = noop.step()
    base.with_child(base).with_child(base).enqueue()

    assert base.enqueue().descendants().count() == 0
    assert Job.objects.count() == 4


def test_a_deep_chain_is_stored_skipped_and_deleted():
    root = sequence(noop.step() for _ in range(1000)).enqueue()

    root.cancel()
    assert root.descendants().filter(status=Status.SKIPPED).count() == 999
    assert root.children.get().descendants().count() == 998
    root.delete()
    assert not Job.objects.exists()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: sequence(noop.step() for _ in range(1001)), "1,000 deep"),
        (lambda: group(iter(noop.step, None)), "100,000 steps"),
        (lambda: sequence(), "at least one"),
        (lambda: noop.step().with_child(noop), "not a step"),
        (
            lambda: noop.step().with_child(noop.step(), when="later"),
            "run_condition: Expected one of 'on_success'",
        ),
        (lambda: noop.step().with_child(noop.using(key="k").step()), "first job"),
        (
            lambda: sequence(noop.using(key="k", on_conflict="replace").step(), noop.step()),
            "return",
        ),
    ],
)
def test_an_invalid_chain_stores_no_job(build, message):
    with pytest.raises(TickerValidationError, match=message):
        build().enqueue()

    assert not Job.objects.exists()


@pytest.mark.parametrize(
    ("outcomes", "status"),
    [
        ([], Status.SUCCEEDED),
        (["succeeded", "skipped"], Status.SUCCEEDED),
        (["succeeded", "cancelled"], Status.CANCELLED),
        (["cancelled", "failed", "succeeded"], Status.FAILED),
    ],
)
def test_a_group_status_follows_its_members(outcomes, status):
    root = (
        group(map(build_step, outcomes)).with_child(noop.step(), when="on_any_completed").enqueue()
    )

    run_or_cancel_all_jobs()

    assert reload_instance(root).status == status
    assert Job.objects.get(function="noop").status == Status.SUCCEEDED


def test_results_keep_their_structure_through_nested_groups():
    members = [
        return_parent_result.step(),
        sequence(echo.step(0), echo.step(2)),
        group(echo.step(3)),
        group(),
    ]
    sequence(echo.step("first"), group(members), return_parent_result.step()).enqueue()

    assert run_due()[-1].return_value == ["first", 2, [3], []]


def test_retrying_a_failed_member_reopens_its_group():
    root = (
        group(build_step("succeeded"), build_step("failed"))
        .with_child(return_parent_result.step())
        .enqueue()
    )
    drain_jobs()
    failed = root.children.get(status=Status.FAILED)

    failed.retry()

    assert reload_instance(root).status == Status.WAITING
    Job.objects.filter(pk=failed.pk).update(arguments={"outcome": "fixed"})
    assert run_due()[-1].return_value == ["succeeded", "fixed"]
    assert reload_instance(root).status == Status.SUCCEEDED


def test_retrying_a_group_runs_only_its_failures():
    root = group(build_step("succeeded"), build_step("failed")).enqueue()
    drain_jobs()

    assert root.retry()
    assert [job.arguments for job in drain_jobs()] == [{"outcome": "failed"}]


def test_a_cancelled_group_waits_for_its_running_member():
    root = (
        group(noop.step(n) for n in range(3)).with_child(echo.step(), when="on_cancelled").enqueue()
    )
    finish = claim_next_job()

    root.cancel()
    assert root.status == Status.WAITING
    finish()

    assert reload_instance(root).status == Status.CANCELLED
    assert [job.function for job in run_due()] == ["echo"]


@pytest.mark.parametrize(
    ("outcomes", "is_sequential", "expected_function", "result"),
    [
        (["a", "b"], False, "pass-on", ["a", "b"]),
        (["a", "b"], True, "pass-on", "b"),
        ([], False, "pass-on", []),
        (["a", "failed"], False, "noop", None),
        (["failed", "b"], True, "noop", None),
    ],
)
def test_children_depend_on_the_work_that_their_parent_returned(
    outcomes, is_sequential, expected_function, result
):
    parent = fan_out.step(outcomes, is_sequential).with_child(return_parent_result.step())
    root = parent.with_child(noop.step(), when=RunCondition.ON_FAILURE).enqueue()

    last = drain_jobs()[-1]

    assert (last.function, last.return_value) == (expected_function, result)
    assert reload_instance(root).status == Status.SUCCEEDED
    assert not Job.objects.filter(status__in=UNFINISHED).exists()


def test_descendants_has_no_depth_limit(django_assert_num_queries):
    root = noop.enqueue()
    jobs = [root]
    for _ in range(1600):
        jobs.append(Job(function="noop", parent=jobs[-1]))
    Job.objects.bulk_create([*jobs[1:], Job(function="noop", parent=jobs[700])])

    with django_assert_num_queries(0):
        descendants = jobs[1].descendants()

    assert descendants.count() == 1600
    assert descendants.filter(parent=jobs[-2]).get() == jobs[-1]


def test_descendants_reaches_the_end_of_deep_returned_work():
    @ticker_function
    def recurse(remaining: int):
        return sequence(*[noop.step()] * 998, recurse.step(0)) if remaining else noop.step()

    root = recurse.enqueue(1)
    claim_next_job()()
    Job.objects.filter(function="noop").update_unchecked(
        status=Status.SUCCEEDED, finished_at=clock.now()
    )
    Job.objects.filter(arguments__remaining=0).update_unchecked(status=Status.READY)
    last = Job.objects.get(status=Status.READY)
    claim_next_job()()
    last.children.get().children.get().children.create(function="noop")

    assert root.children.get().descendants().count() == 1002


def test_run_now_keeps_the_first_due_time_of_a_job_that_awaits_a_retry(advance_clock):
    job = finish_with.using(retries=1, retry_intervals=[600]).enqueue("failed")
    first_due = reload_instance(job).scheduled_for
    drain_jobs()
    advance_clock(seconds=60)

    assert job.run_now()

    assert (job.status, job.run_after, job.scheduled_for) == (Status.READY, clock.now(), first_due)


def test_a_group_waits_for_work_that_a_member_returned():
    group(fan_out.step(["a", "b"]), echo.step("c")).with_child(
        return_parent_result.step()
    ).enqueue()

    assert run_due()[-1].return_value == [["a", "b"], "c"]


def test_deleting_the_last_unfinished_member_ends_its_group():
    root = group(build_step("succeeded"), build_step("cancelled")).enqueue()
    drain_jobs()

    root.children.get(status=Status.SCHEDULED).delete()

    assert reload_instance(root).status == Status.SUCCEEDED


@pytest.mark.parametrize("how", ["while it runs", "afterwards", "by key"])
def test_cancelling_a_job_cancels_the_work_that_it_returns(how):
    @ticker_function
    def return_group():
        return group(noop.using(run_after=99).step() for _ in range(2))

    chain = return_group.using(key="k").step()
    job = chain.with_child(echo.step("cleanup"), when=RunCondition.ON_CANCELLED).enqueue()
    finish = claim_next_job()
    if how != "while it runs":
        finish()

    assert return_group.cancel(key="k") if how == "by key" else job.cancel()
    if how == "while it runs":
        finish()

    expected = [] if how == "while it runs" else ["cleanup"]
    assert [each.return_value for each in drain_jobs()] == expected
    assert Job.objects.filter(function="noop", status=Status.CANCELLED).count() == 2
    assert (job.cancel(), job.status, return_group.cancel(key="k")) == (False, Status.SUCCEEDED, 0)


def test_cancelling_a_group_stops_the_steps_after_one_that_still_succeeds():
    steps = sequence(noop.step(), echo.step("second"), echo.step("third"))
    root = group([steps]).enqueue()
    finish = claim_next_job()

    assert Job(pk=str(root.pk)).cancel()
    finish()

    assert (drain_jobs(), reload_instance(root).status) == ([], Status.CANCELLED)


def test_a_request_that_commits_after_the_job_still_cancels_its_returned_work():
    job = fan_out.enqueue(["succeeded"])
    claim_next_job()()
    CancelRequest.objects.create(job=job)

    process_cancel_requests(create_live_worker(), clock.now())

    assert (drain_jobs(), CancelRequest.objects.count()) == ([], 0)
