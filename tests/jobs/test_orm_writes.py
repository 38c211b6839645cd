"""Every ORM write keeps the scheduler's invariants, or raises and stores nothing."""

from datetime import timedelta
from functools import wraps
from uuid import uuid7

import pytest
from asgiref.sync import async_to_sync
from django.core.exceptions import FieldDoesNotExist, FieldError
from django.db import connection, transaction
from django.db.models import F, Max, Value
from django.db.models.functions import Concat

from django_ticker import (
    Status,
    TickerValidationError,
    clock,
    group,
    ticker_function,
    time_tickers,
)
from django_ticker.db.transactions import BATCH_SIZE, lock_jobs
from django_ticker.jobs import orm
from django_ticker.models import CronTicker, Job, TimeTicker
from django_ticker.testing import run_due
from tests.project.app import tickers
from tests.support.jobs import MONDAY, claim_next_job, drain_jobs, make_cron, reload_instance

pytestmark = pytest.mark.django_db


def load_instance(instance):
    return type(instance).objects.get(pk=instance.pk)


def assign_values(instance, values):
    instance = load_instance(instance)
    for name, value in values.items():
        setattr(instance, name, value)
    return instance


def select_row(instance):
    return type(instance).objects.filter(pk=instance.pk)


def write_by_update(instance, **values):
    select_row(instance).update(**values)


def write_by_aupdate(instance, **values):
    async_to_sync(select_row(instance).aupdate)(**values)


def write_by_expression(instance, **values):
    get_field = instance._meta.get_field
    select_row(instance).update(**{name: Value(values[name], get_field(name)) for name in values})


def write_by_bulk_update(instance, **values):
    type(instance).objects.bulk_update([assign_values(instance, values)], list(values))


def write_by_upsert(instance, **values):
    has_target = connection.features.supports_update_conflicts_with_target
    type(instance).objects.bulk_create(
        [assign_values(instance, values)],
        update_conflicts=True,
        update_fields=list(values),
        unique_fields=["id"] if has_target else None,
    )


def write_by_update_fields(instance, **values):
    assign_values(instance, values).save(update_fields=list(values))


def write_by_force_update(instance, **values):
    unloaded = type(instance)(pk=instance.pk, **values)
    unloaded.save(force_update=True, update_fields=list(values))


def write_by_update_or_create(instance, **values):
    type(instance).objects.update_or_create(pk=instance.pk, defaults=values)


@pytest.fixture(
    params=[
        write_by_update,
        write_by_aupdate,
        write_by_expression,
        write_by_bulk_update,
        write_by_upsert,
        write_by_update_fields,
        write_by_force_update,
        write_by_update_or_create,
    ]
)
def write(request):
    return request.param


def dump_rows():
    return [list(model.objects.order_by("pk").values()) for model in (Job, CronTicker)]


def assert_rejected(match, function, /, *args, **kwargs):
    before = dump_rows()
    with pytest.raises(TickerValidationError, match=match):
        function(*args, **kwargs)
    assert dump_rows() == before


def test_an_invalid_edit_of_a_job_is_rejected(write):
    parent = tickers.echo.using(key="k").step(1).with_child(tickers.noop.step()).enqueue()
    invalid = {
        "function": "noop",
        "status": "cancelled",
        "key": "other",
        "parent_id": parent.children.get().pk,
        "cron_ticker_id": make_cron().pk,
        "arguments": {"unknown": 1},
        "priority": 500,
        "queue_name": "q" * 300,
        "run_condition": "sometimes",
        "retry_count": 3,
        "key_hash": "0" * 32,
        "has_children": False,
        "finished_at": MONDAY,
    }

    for name, value in invalid.items():
        expected = "arguments" if name == "function" else Job._meta.get_field(name).name
        assert_rejected(f"^{expected}: ", write, parent, **{name: value})
    assert_rejected("^function: .*key 'k'", write, parent, function="async-echo")


def test_an_invalid_edit_of_a_cron_is_rejected(write):
    cron = make_cron()
    invalid = {"priority": 500, "expression": "sometimes", "is_declared": True, "has_line": True}

    for name, value in invalid.items():
        assert_rejected(f"^{name}: ", write, cron, **{name: value})


@pytest.mark.parametrize("status", ["running", "succeeded"])
def test_only_the_description_and_metadata_of_a_claimed_job_can_change(write, status):
    job = tickers.echo.enqueue(1)
    claim_next_job() if status == "running" else run_due()

    assert_rejected(f"{job.pk} is {status}", write, job, arguments={"value": 2})
    write(job, description="Noted", metadata={"a": 1}, priority=0)

    assert (reload_instance(job).status, job.description, job.metadata) == (
        status,
        "Noted",
        {"a": 1},
    )


def test_a_valid_edit_takes_effect(write, advance_clock):
    job = tickers.hourly_per_tenant.enqueue("a")
    due = MONDAY + timedelta(hours=1)

    write(job, arguments={"label": "b"}, run_after=due, timeout=timedelta(seconds=9))

    assert run_due() == []
    assert (reload_instance(job).scheduled_for, job.timeout.seconds) == (due, 9)
    assert job.limit_key == tickers.hourly_per_tenant.spec.compute_limit_key({"label": "b"})
    advance_clock(hours=1)
    assert run_due() == [job]


def test_queue_and_priority_follow_the_function_unless_overridden(write):
    ticker_function("urgent", queue_name="fast", priority=5)(lambda: None)
    inherited, overridden = tickers.noop.enqueue(), tickers.noop.using(priority=9).enqueue()
    named, unknown = tickers.noop.enqueue(), tickers.noop.enqueue()

    write(inherited, function="urgent")
    write(overridden, function="urgent")
    write(named, function="urgent", priority=0)
    write(unknown, function="from-newer-code")

    assert [
        (reload_instance(job).queue_name, job.priority) for job in (inherited, overridden, named)
    ] == [
        ("fast", 5),
        ("fast", 9),
        ("fast", 0),
    ]
    assert (reload_instance(unknown).queue_name, unknown.priority) == (None, None)


def return_call(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return [list(args), kwargs]

    return wrapper


@pytest.mark.parametrize(
    ("values", "expected_call"),
    [
        ({"arguments": {"a": 3, "b": 4}}, [[3, 4], {}]),
        ({"arguments": {"a": 3}}, [[3], {}]),
        ({"arguments": {"b": 4}}, [[], {"b": 4}]),
        ({"function": "swapped"}, [[], {"a": 1, "b": 2}]),
    ],
)
def test_an_edit_puts_no_argument_in_the_wrong_position(values, expected_call):
    ticker_function("swapped")(return_call(lambda b=0, a=0: None))
    job = ticker_function("pair")(return_call(lambda a=0, b=0: None)).enqueue(1, 2)

    select_row(job).update(**values)

    assert run_due()[0].return_value == expected_call


def test_a_waiting_child_is_released_if_its_new_condition_is_met(write):
    child = tickers.noop.step().with_child(tickers.echo.step()).enqueue().children.get()
    claim_next_job()

    write(child, run_condition="in_progress")

    assert reload_instance(child).status == Status.READY
    assert_rejected("^run_condition: .*'ready'", write, child, run_condition="on_failure")


def test_a_group_member_cannot_wait_for_its_group_to_end():
    tickers.noop.step().with_child(group(tickers.echo.step())).enqueue()

    assert_rejected(
        "member of a group", Job.objects.filter(function="echo").update, run_condition="on_success"
    )


def test_update_evaluates_expressions_for_each_row(advance_clock):
    low, high = (tickers.noop.using(priority=priority).enqueue() for priority in (1, 95))

    assert_rejected("^priority: .*105", Job.objects.update, priority=F("priority") + 10)
    row_count = Job.objects.update(
        priority=F("priority") + 1,
        run_after=F("run_after") + timedelta(hours=1),
        description=Concat("function", Value("!")),
    )
    low.priority, high.priority = F("priority") * 2, 7
    Job.objects.bulk_update([low, high], ["priority"])

    assert row_count == 2
    assert list(Job.objects.order_by("pk").values_list("priority", "run_after", "description")) == [
        (priority, MONDAY + timedelta(hours=1), "noop!") for priority in (4, 7)
    ]


def test_update_raises_djangos_own_errors():
    tickers.noop.enqueue()

    with pytest.raises(TypeError, match="slice"):
        Job.objects.all()[:1].update(priority=1)
    with pytest.raises(FieldDoesNotExist):
        Job.objects.update(color=1)
    with pytest.raises(FieldError, match="Aggregate"):
        Job.objects.update(priority=Max("priority"))
    with pytest.raises(ValueError, match="'replica'"):
        Job.objects.using("replica").delete()


def test_update_skips_a_job_that_stops_matching_before_it_is_locked(monkeypatch):
    claimed, ready = tickers.noop.enqueue(), tickers.noop.enqueue()

    def claim_then_lock(*args):
        claim_next_job()
        return lock_jobs(*args)

    monkeypatch.setattr(orm, "lock_jobs", claim_then_lock)

    assert Job.objects.filter(status="ready").update(priority=5) == 1
    assert (reload_instance(claimed).priority, reload_instance(ready).priority) == (0, 5)


def test_delete_removes_only_the_rows_that_matched_at_first():
    tickers.noop.enqueue_many([{}] * (BATCH_SIZE + 2))
    lowest_id = Job.objects.order_by("pk").values("pk")[:1]
    # The bound moves up once the first batch is gone.
    bound = Job.objects.order_by("pk").values("pk")[BATCH_SIZE : BATCH_SIZE + 1]

    Job.objects.filter(pk__gte=lowest_id, pk__lte=bound).delete()

    assert Job.objects.count() == 1


@pytest.mark.parametrize("bulk", [True, False])
def test_related_managers_cannot_move_a_job(bulk):
    parent = tickers.noop.step().with_child(tickers.noop.step()).enqueue()
    child, other, cron = parent.children.get(), tickers.noop.enqueue(), make_cron()
    occurrence = cron.run_now()

    for field, manager, member, nonmember in [
        ("parent", parent.children, child, other),
        ("cron_ticker", cron.occurrences, occurrence, make_cron().run_now()),
    ]:
        for method, args in [
            ("add", [nonmember]),
            ("remove", [member]),
            ("clear", []),
            ("set", [[]]),
        ]:
            # Django's own atomic(savepoint=False) would end the test's transaction.
            call = transaction.atomic(getattr(manager, method))
            assert_rejected(f"^{field}: ", call, *args, bulk=bulk)
        manager.add(member, bulk=bulk)


@pytest.mark.parametrize("save", [Job.save, lambda job: time_tickers.update(job).unwrap()])
def test_saving_a_stale_job_keeps_other_callers_edits(save):
    stale = tickers.echo.enqueue([1])
    select_row(stale).update(arguments={"value": [2]}, priority=7, metadata={"a": 1})

    stale.description = "Noted"
    save(stale)

    assert list(Job.objects.values_list("arguments", "priority", "metadata", "description")) == [
        ({"value": [2]}, 7, {"a": 1}, "Noted")
    ]


@pytest.fixture(params=["job", "cron"])
def ticker(request):
    if request.param == "job":
        return tickers.echo.enqueue([1])
    return make_cron(function="echo", arguments={"value": [1]})


def test_a_change_in_place_to_an_equal_value_of_another_type_is_saved(ticker):
    ticker.arguments["value"][0] = True

    ticker.save()

    assert load_instance(ticker).arguments["value"][0] is True


def test_a_save_that_was_rolled_back_can_be_repeated(ticker):
    ticker.priority = 5
    with transaction.atomic():
        ticker.save()
        transaction.set_rollback(True)

    ticker.save()

    assert load_instance(ticker).priority == 5


def test_a_save_after_bulk_update_does_not_repeat_it(ticker):
    ticker.priority = 5
    type(ticker).objects.bulk_update([ticker], ["priority"])
    select_row(ticker).update(priority=7)

    ticker.save()

    assert load_instance(ticker).priority == 7


def test_force_update_does_not_reopen_a_finished_job():
    job = tickers.noop.enqueue()
    run_due()

    assert_rejected("succeeded", Job(pk=job.pk, function="noop").save, force_update=True)


def test_a_copy_is_a_new_job():
    group(tickers.echo.step(1)).enqueue()
    tickers.echo.using(key="k").step(2).with_child(tickers.noop.step()).enqueue()
    make_cron("@yearly", "echo", arguments={"value": 3}).run_now()
    run_due()

    for job in list(Job.objects.filter(function="echo")):
        job.pk = None
        job.save()

    copies = run_due()
    assert sorted(job.return_value for job in copies) == [1, 2, 3]
    assert {(job.claims, job.has_children, job.group_id, job.origin) for job in copies} == {
        (1, False, None, "")
    }


def test_ignore_conflicts_skips_existing_ids_and_held_keys():
    running = tickers.echo.using(key="free").enqueue(1)
    claim_next_job()
    tickers.echo.using(key="held").enqueue(2)
    new_jobs = [Job(function="echo", key=key, arguments={"value": 3}) for key in ("held", "free")]

    Job.objects.bulk_create([load_instance(running), *new_jobs], None, True)

    assert sorted(job.return_value for job in run_due()) == [2, 3]
    assert reload_instance(running).status == Status.RUNNING


def test_an_upsert_inserts_new_jobs_and_rejects_a_held_key():
    existing = tickers.echo.using(key="k").enqueue(1)

    def upsert_jobs(*jobs):
        Job.objects.bulk_create(jobs, None, False, True, ["arguments"], ["id"])

    assert_rejected("^key: ", upsert_jobs, Job(function="echo", key="k"))
    assert_rejected(
        "key", upsert_jobs, Job(function="echo", key="x"), Job(function="echo", key="x")
    )
    upsert_jobs(
        Job(pk=existing.pk, arguments={"value": 2}), Job(function="echo", arguments={"value": 3})
    )

    assert sorted(job.return_value for job in run_due()) == [2, 3]


@pytest.mark.parametrize(
    "create", [Job.objects.create, lambda **values: time_tickers.add(Job(**values)).unwrap()]
)
def test_a_created_occurrence_obeys_its_cron(create, advance_clock):
    exclusive, free = make_cron("@yearly", overlap="wait"), make_cron("@yearly")
    exclusive.run_now()
    finish = claim_next_job()
    advance_clock(seconds=1)

    blocked = create(function="noop", cron_ticker=exclusive)
    waiting = create(function="noop", cron_ticker=free, status="waiting")

    assert run_due() == [waiting]
    finish()
    assert run_due() == [blocked]
    assert_rejected("^cron_ticker: ", create, function="noop", cron_ticker_id=uuid7())


def test_scheduler_fields_on_a_new_job_do_not_bypass_chains_or_keys():
    parent = tickers.noop.using(key="k", run_after=clock.now() + timedelta(days=1)).enqueue()

    TimeTicker.objects.create(function="noop", parent=parent, root_id=parent.pk)
    unkeyed = TimeTicker.objects.create(function="echo", key_hash=parent.key_hash)

    assert drain_jobs() == [unkeyed]
    assert_rejected("^group_id: ", Job.objects.create, function="noop", group_id=parent.pk)


def test_an_upsert_of_crons_with_positional_options_is_an_edit():
    cron = make_cron()
    occurrence, cron.is_enabled = cron.run_now(), False
    target = ["id"] if connection.features.supports_update_conflicts_with_target else None

    CronTicker.objects.bulk_create([cron], None, False, True, ["is_enabled"], target)

    assert reload_instance(occurrence).status == Status.CANCELLED


def test_pausing_a_cron_by_save_cancels_its_unclaimed_occurrences():
    cron = make_cron()
    occurrence = cron.run_now()

    cron.is_enabled = False
    cron.save()

    assert reload_instance(occurrence).status == Status.CANCELLED
