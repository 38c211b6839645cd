"""`load_jobs` returns what the ORM returns."""

from datetime import UTC, datetime
from uuid import uuid7

import pytest

from django_ticker import group
from django_ticker.jobs.loading import load_jobs
from django_ticker.models import Job
from tests.project.app.tickers import echo, noop
from tests.support.jobs import drain_jobs, make_cron, reload_instance

pytestmark = pytest.mark.django_db

# The second 02:30 of the clock change in Berlin.
AMBIGUOUS_TIME = datetime(2030, 10, 27, 1, 30, 0, 123456, tzinfo=UTC)


def describe_job(job):
    """`repr` distinguishes types, time zones and folds that compare as equal."""
    values = dict(vars(job))
    state, snapshot = values.pop("_state"), values.pop("loaded")
    fields = repr(sorted(values.items())), repr(sorted(snapshot.items()))
    return type(job), fields, state.db, state.adding, state.fetch_mode


@pytest.mark.parametrize("defer_arguments", [False, True])
@pytest.mark.parametrize("use_tz", [True, False])
def test_loaded_jobs_equal_those_of_the_orm(settings, use_tz, defer_arguments):
    settings.USE_TZ = use_tz
    values = [{"text": ["Café 😀", 1e30, None]}, "", 0, False, [], {}]
    group(map(echo.step, values)).enqueue()
    make_cron().run_now()
    drain_jobs()
    options = {"timeout": 1.5, "retries": 2, "retry_intervals": [1]}
    job = noop.using(key="k", run_after=AMBIGUOUS_TIME, **options).enqueue()
    Job.objects.filter(pk=job.pk).update_unchecked(
        key_held_until=AMBIGUOUS_TIME,
        positional_count=0,
        active_cron_id=uuid7(),
        is_exclusive=True,
        metadata={"a": [1]},
    )
    expected = list(Job.objects.defer(*["arguments"] * defer_arguments).order_by("pk"))

    jobs = load_jobs([job.pk for job in expected], defer_arguments=defer_arguments)

    jobs.sort(key=lambda job: job.pk)
    assert list(map(describe_job, jobs)) == list(map(describe_job, expected))
    assert [job.arguments for job in jobs] == [job.arguments for job in expected]
    # A field that is null in every row would leave its conversion untested.
    names = [field.attname for field in Job._meta.concrete_fields]
    assert [name for name in names if all(getattr(job, name) is None for job in jobs)] == []


def test_ids_may_be_text_repeated_or_missing(django_assert_num_queries):
    first, second = noop.enqueue(), noop.enqueue()

    with django_assert_num_queries(1):
        jobs = load_jobs([first.pk.hex, first.pk, str(second.pk), uuid7()])
        assert load_jobs([]) == []

    assert sorted(job.pk for job in jobs) == [first.pk, second.pk]


def test_saving_a_loaded_job_writes_only_its_own_changes():
    (job,) = load_jobs([echo.enqueue({"items": [1]}).pk])
    Job.objects.update(priority=7)

    job.arguments["value"]["items"].append(2)
    job.save()

    assert (reload_instance(job).priority, job.arguments) == (7, {"value": {"items": [1, 2]}})
