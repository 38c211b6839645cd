"""Reading a result that was not stored raises an error that names the cause."""

import pytest

from django_ticker import ResultNotStored, Status, get_context, group, ticker_function
from django_ticker.models import Job
from django_ticker.testing import run_due
from tests.project import calls
from tests.project.app import tickers
from tests.support.jobs import drain_jobs, reload_instance

pytestmark = pytest.mark.django_db

PARENTS = {
    "parent": lambda step: step,
    "member": lambda step: group(tickers.noop.step(), group(step)),
    "returned": lambda step: ticker_function("returner")(lambda: step).step(),
}


@pytest.mark.parametrize("build_parent", PARENTS.values(), ids=PARENTS)
@pytest.mark.parametrize(
    ("value", "cause"), [("x" * 2**21, "1 MiB"), (object(), "no JSON form")], ids=["large", "type"]
)
def test_only_children_that_read_the_result_fail(build_parent, value, cause):
    @ticker_function
    async def ignore_result():
        pass

    chain = build_parent(ticker_function("producer")(lambda: value).step())
    readers = [
        ticker_function("read")(lambda: get_context().parent_result),
        calls.read_parent_result,
    ]
    for child in (*readers, ignore_result):
        chain = chain.with_child(child.step())
    chain.enqueue()

    drain_jobs()

    producer = Job.objects.get(function="producer")
    assert producer.status == Job.objects.get(function=ignore_result.name).status == "succeeded"
    for reader in readers:
        job = Job.objects.get(function=reader.name)
        assert job.status == Status.FAILED
        assert job.reason.startswith(f"ResultNotStored: The return value of job {producer.pk}")
        assert cause in job.reason


def test_reason_stored_by_the_first_release_is_recognized(workers):
    parent = tickers.noop.enqueue()
    run_due()
    Job.objects.update_unchecked(
        reason="Its return value was not stored. It is over the limit of 1 MiB."
    )
    child = Job.objects.create(function=calls.read_parent_result.name, parent=parent)

    workers.run_once(TICKER={"MODULES": ["tests.project.calls"]})

    assert reload_instance(child).status == Status.FAILED
    assert "1 MiB" in child.reason


def test_task_result_raises_when_its_value_is_read():
    result = calls.repeat_text.enqueue(2**21)

    run_due()
    result.refresh()

    for each in (result, calls.repeat_text.get_result(result.id)):
        assert each.status == "SUCCESSFUL"
        with pytest.raises(ResultNotStored, match="1 MiB"):
            _ = each.return_value
